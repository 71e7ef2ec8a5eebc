"""The codecs: how each encodes, and which of them decodes a content type."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import msgspec

from actors.model import Message, Value
from eventbus._codecs import _cloudevents, _media, _objects
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON, MSGPACK, REFERENCE, TEXT, media_type
from eventbus._codecs._objects import deep_json, deep_msgpack, guarded
from eventbus._errors import ConfigError, EncodeError
from eventbus._headers import check_text
from eventbus._validation import suggest

Decode: TypeAlias = Callable[[Any], Any]

_BINARY = (bytes, bytearray, memoryview)


class Codec(Protocol):
    """A format of your own. Subclass this, or just have these members.

    Both methods are called from many threads at once.
    """

    @property
    @abstractmethod
    def content_type(self) -> str:
        """Sent with each event, and how a subscriber knows it. A class attribute will do."""

    @abstractmethod
    def encode(self, data: Any, /) -> bytes:
        """Runs on the publisher's thread, and never for `bytes`, which go as they are.

        An exception reaches the publisher as `EncodeError`.
        """

    @abstractmethod
    def decode(self, body: bytes, /) -> object:
        """Runs on a worker. An exception makes the event a dead letter, as `undecodable`."""


class Format(Value, frozen=True):
    """Holds the functions with which `publish` encodes data for one codec."""

    name: str
    content_type: str
    """That of the bodies from `fast`: for cloudevents, that of the data inside the envelope."""
    encode: Callable[[object], tuple[Any, str]]
    """Gives the body and its content type, or raises `EncodeError`."""
    fast: Callable[[object], bytes] | None = None
    """Gives the same body for a dict or a list. If it raises, `encode` gives the error."""
    wrap: Callable[[Message, str | None], Message] | None = None
    """Puts a finished message in its envelope, given the bus's name."""
    custom: Codec | None = None


def resolve(codec: str | Codec) -> Format:
    """The format for a codec or its name. Raises `ConfigError`."""
    if not isinstance(codec, str):
        return _custom(codec)
    if codec not in _BUILT_IN:
        hint = suggest(codec, _BUILT_IN)
        raise ConfigError(f"There is no codec {codec!r}. {hint} Or pass a Codec.")
    return _BUILT_IN[codec]


def _structured(name: str, content_type: str, encoder: Callable[..., Any]) -> Format:
    fast = encoder(enc_hook=_objects.plain).encode

    def encode(data: object) -> tuple[bytes, str]:
        if isinstance(data, _BINARY):
            return bytes(data), BYTES
        try:
            return fast(data), content_type
        except RecursionError:
            raise EncodeError("The data holds itself, or is nested too deep. Flatten it.") from None
        except Exception as error:
            where, cause = _objects.locate(data, fast), str(error).rstrip(".")
            raise EncodeError(f"Cannot encode {where} as {name}: {cause}.") from error

    return Format(name, content_type, encode, fast)


def _encode_text(data: object) -> tuple[bytes, str]:
    if isinstance(data, _BINARY):
        return bytes(data), BYTES
    if not isinstance(data, str):
        kind = type(data).__name__
        raise EncodeError(f"The text codec takes a str as data, not {kind}. Use codec='json'.")
    try:
        return data.encode(), TEXT
    except UnicodeEncodeError as error:
        raise EncodeError(
            f"The data has a surrogate at position {error.start}, which is not text. Send bytes."
        ) from None


def _encode_bytes(data: object) -> tuple[bytes, str]:
    if data is None:
        return b"", BYTES
    if not isinstance(data, _BINARY):
        fix = "Encode it, or use codec='json' or codec='text'."
        raise EncodeError(f"The bytes codec takes bytes as data, not {type(data).__name__}. {fix}")
    return bytes(data), BYTES


def _custom(codec: Codec) -> Format:
    name = type(codec).__name__
    if isinstance(codec, type):
        raise ConfigError(f"codec is the class {codec.__name__}. Pass one: {codec.__name__}().")
    missing = [m for m in ("encode", "decode") if not callable(getattr(codec, m, None))]
    missing += [] if hasattr(codec, "content_type") else ["content_type"]
    if missing:
        raise ConfigError(
            f"codec must be a name such as 'json', or a Codec; {name} has no {', '.join(missing)}."
        )
    content_type = check_text(f"{name}.content_type", codec.content_type)
    if _media.is_pickle(media := media_type(content_type)) or media == REFERENCE:
        raise ConfigError(f"The bus never decodes {content_type!r}. Give {name} another format.")

    def encode(data: object) -> tuple[bytes, str]:
        if isinstance(data, _BINARY):
            return bytes(data), BYTES
        try:
            body: object = codec.encode(data)
        except Exception as error:
            kind = type(data).__name__
            raise EncodeError(f"{name} cannot encode data of type {kind}: {error!r}") from error
        if not isinstance(body, _BINARY):
            raise EncodeError(f"{name}.encode must return bytes, not {type(body).__name__}.")
        return bytes(body), content_type

    return Format(name, content_type, encode, custom=codec)


_JSON = _structured("json", JSON, msgspec.json.Encoder)
_BUILT_IN = {
    "json": _JSON,
    "msgpack": _structured("msgpack", MSGPACK, msgspec.msgpack.Encoder),
    "text": Format("text", TEXT, _encode_text),
    "bytes": Format("bytes", BYTES, _encode_bytes),
    "cloudevents": _JSON._replace(name="cloudevents", wrap=_cloudevents.wrap),
    "reference": Format("reference", REFERENCE, lambda data: (data, REFERENCE)),
}


class _Decoders(NamedTuple):
    """The functions that give the type that a handler wants, from each kind of body."""

    json: Decode
    msgpack: Decode
    convert: Decode
    """Converts a value that is already decoded."""


class Reader:
    """Chooses the decoder for each content type, for a handler that wants `type_`.

    `forced` decodes every event. Otherwise the content type chooses, first among `known`.
    Raises `ConfigError` if nothing can be decoded to `type_`.
    """

    def __init__(
        self, forced: Format | None, known: Sequence[Format] = (), type_: object | None = None
    ) -> None:
        self._enveloped = forced is not None and forced.wrap is not None
        # These two only say how the data is carried. Its content type still says what it is.
        carrier = forced is not None and (self._enveloped or forced.content_type == REFERENCE)
        self._forced = None if carrier else forced
        self._known = {media_type(f.content_type): f.custom for f in known if f.custom is not None}
        self._type = None if type_ is Any or type_ is object else type_
        self._decoders = _decoders_for(self._type)

    def decoder(self, content_type: str | None) -> Decode:
        """The function that decodes such a body. Any exception that it raises means undecodable."""
        media = media_type(content_type)
        if _media.is_pickle(media):
            return partial(_fail, f"{content_type} can run code, so it is never decoded.")
        if self._forced is None:
            return self._by_media(media, content_type)
        if self._forced.custom is not None:
            decode = self._converted(self._forced.custom.decode)
        else:
            decode = self._built_in(self._forced.content_type, content_type)
        if media == REFERENCE:
            convert = self._decoders.convert
            return lambda body: decode(body) if isinstance(body, bytes) else convert(body)
        return decode

    def wraps(self, content_type: str | None, body: object) -> bool:
        """Whether to `unwrap` this message, and then decode by the content type that it gives."""
        if content_type == JSON:
            return self._enveloped
        if self._forced is not None or not isinstance(body, bytes):
            return False
        media = media_type(content_type)
        if self._enveloped:
            return not _media.is_pickle(media)
        return media == CLOUDEVENTS if media else _cloudevents.looks_wrapped(body)

    def unwrap(self, message: Message) -> Message:
        """The message inside a CloudEvents envelope. Any exception means undecodable."""
        return _cloudevents.unwrap(message)

    def _by_media(self, media: str, content_type: str | None) -> Decode:
        if media in self._known:
            return self._converted(self._known[media].decode)
        if media or self._type is bytes:
            return self._built_in(media, content_type)
        json = guarded(self._decoders.json, deep_json)
        if self._type is None:
            return partial(_json_or, json, _identity)
        return partial(_json_or, json, bytes.decode) if self._type is str else json

    def _built_in(self, claim: str, content_type: str | None) -> Decode:
        media = media_type(claim)
        if self._type is bytes:
            return self._decoders.convert
        if _media.is_msgpack(media):
            return guarded(self._decoders.msgpack, deep_msgpack)
        if not _media.is_json(media) and media != "text/plain":
            return self._decoders.convert
        encoding = _media.charset(content_type)
        if encoding is None and self._forced is None:
            return partial(_fail, f"The character set in {content_type!r} is unknown.")
        text = partial(str, encoding=encoding or "utf_8")
        if media == "text/plain":
            return self._converted(text)
        json = guarded(self._decoders.json, deep_json)
        return json if encoding in (None, "utf_8") else lambda body: json(text(body).encode())

    def _converted(self, decode: Decode) -> Decode:
        convert = self._decoders.convert
        return decode if self._type is None else lambda body: convert(decode(body))


def _decoders_for(kind: Any) -> _Decoders:
    unpack = msgspec.msgpack.Decoder().decode
    if kind is None:
        return _Decoders(msgspec.json.Decoder().decode, unpack, _identity)
    if _objects.is_model(kind):
        return _pydantic(kind.model_validate_json, kind.model_validate, unpack)
    try:
        return _Decoders(
            msgspec.json.Decoder(kind, dec_hook=_objects.build_from_json).decode,
            msgspec.msgpack.Decoder(kind, dec_hook=_objects.build_from_msgpack).decode,
            partial(_convert, kind),
        )
    except (TypeError, NameError) as error:
        cause = str(error).rstrip(".")
    # msgspec takes no union of several classes, which pydantic's users write.
    if (pydantic := sys.modules.get("pydantic")) and _holds_model(kind):
        adapter = pydantic.TypeAdapter(kind)
        return _pydantic(adapter.validate_json, adapter.validate_python, unpack)
    raise ConfigError(f"Events cannot be decoded as {kind!r}: {cause}. Annotate another type.")


def _holds_model(kind: Any) -> bool:
    return _objects.is_model(kind) or any(map(_holds_model, getattr(kind, "__args__", ())))


def _pydantic(from_json: Decode, from_value: Callable[..., Any], unpack: Decode) -> _Decoders:
    return _Decoders(from_json, lambda body: from_value(unpack(body), strict=False), from_value)


def _convert(kind: Any, value: object) -> object:
    return value if type(value) is kind else msgspec.convert(value, kind, dec_hook=_objects.build)


def _json_or(json: Decode, otherwise: Decode, body: bytes) -> object:
    try:
        return json(body)
    except (ValueError, RecursionError):
        return otherwise(body)


def _identity(body: object) -> object:
    return body


def _fail(why: str, body: object) -> NoReturn:
    raise ValueError(why)

"""The codecs: their names, and how each encodes."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from actors.model import Message, Value
from eventbus._codecs import _cloudevents, _media, _objects
from eventbus._codecs._media import BYTES, JSON, MSGPACK, REFERENCE, TEXT, media_type
from eventbus._errors import ConfigError, EncodeError
from eventbus._headers import check_text
from eventbus._validation import suggest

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
    """The content type of the bodies from `fast`. For cloudevents, that of the data inside."""
    encode: Callable[[object], tuple[Any, str]]
    """Gives the body and its content type, or raises `EncodeError`."""
    fast: Callable[[object], bytes] | None = None
    """Gives `encode`'s body faster, for a dict or list. If it raises, `encode` gives the error."""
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

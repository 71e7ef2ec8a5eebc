"""Choosing how one subscription decodes each content type."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import msgspec

from eventbus._codecs import _cloudevents
from eventbus._codecs._depth import deep_json, deep_msgpack, guarded
from eventbus._codecs._media import (
    CLOUDEVENTS,
    JSON,
    REFERENCE,
    charset,
    is_json,
    is_msgpack,
    is_pickle,
    media_type,
)
from eventbus._codecs._objects import build, build_from_json, build_from_msgpack, is_model
from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.values import Message
    from eventbus._codecs._formats import Format

Decode: TypeAlias = "Callable[[Any], Any]"


class _Shape(NamedTuple):
    """The ways to get the type that a handler wants."""

    json: Decode
    msgpack: Decode
    convert: Decode
    """From a value that is already decoded."""


class Reader:
    """`forced` decodes every event. Otherwise the content type chooses, first among `known`.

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
        self._shape = _shape(self._type)

    def decoder(self, content_type: str | None) -> Decode:
        """From a body to data. Any exception that it raises means undecodable."""
        media = media_type(content_type)
        if is_pickle(media):
            return partial(_fail, f"{content_type} can run code, so it is never decoded.")
        if self._forced is None:
            return self._by_media(media, content_type)
        if self._forced.custom is not None:
            decode = self._converted(self._forced.custom.decode)
        else:
            decode = self._built_in(self._forced.content_type, content_type)
        if media == REFERENCE:
            convert = self._shape.convert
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
            return not is_pickle(media)
        return media == CLOUDEVENTS if media else _cloudevents.looks_wrapped(body)

    def unwrap(self, message: Message) -> Message:
        """The message inside a CloudEvents envelope. Any exception means undecodable."""
        return _cloudevents.unwrap(message)

    def _by_media(self, media: str, content_type: str | None) -> Decode:
        if media in self._known:
            return self._converted(self._known[media].decode)
        if media or self._type is bytes:
            return self._built_in(media, content_type)
        json = guarded(self._shape.json, deep_json)
        if self._type is None:
            return partial(_json_or, json, _same)
        return partial(_json_or, json, bytes.decode) if self._type is str else json

    def _built_in(self, claim: str, content_type: str | None) -> Decode:
        media = media_type(claim)
        if self._type is bytes or media == REFERENCE:
            return self._shape.convert
        if is_msgpack(media):
            return guarded(self._shape.msgpack, deep_msgpack)
        if not is_json(media) and media != "text/plain":
            return self._shape.convert
        encoding = charset(content_type)
        if encoding is None and self._forced is None:
            return partial(_fail, f"The character set in {content_type!r} is unknown.")
        text = partial(str, encoding=encoding or "utf_8")
        if media == "text/plain":
            return self._converted(text)
        json = guarded(self._shape.json, deep_json)
        return json if encoding in (None, "utf_8") else lambda body: json(text(body).encode())

    def _converted(self, decode: Decode) -> Decode:
        convert = self._shape.convert
        return decode if self._type is None else lambda body: convert(decode(body))


def _shape(kind: Any) -> _Shape:
    unpack = msgspec.msgpack.Decoder().decode
    if kind is None:
        return _Shape(msgspec.json.Decoder().decode, unpack, _same)
    if is_model(kind):
        return _pydantic(kind.model_validate_json, kind.model_validate, unpack)
    try:
        return _Shape(
            msgspec.json.Decoder(kind, dec_hook=build_from_json).decode,
            msgspec.msgpack.Decoder(kind, dec_hook=build_from_msgpack).decode,
            partial(_convert, kind),
        )
    except (TypeError, NameError) as error:
        cause = str(error).rstrip(".")
    # msgspec takes no union of several classes, which pydantic's users write.
    if (pydantic := sys.modules.get("pydantic")) and any(map(is_model, _members(kind))):
        adapter = pydantic.TypeAdapter(kind)
        return _pydantic(adapter.validate_json, adapter.validate_python, unpack)
    raise ConfigError(f"Events cannot be decoded as {kind!r}: {cause}. Annotate another type.")


def _members(kind: Any) -> list[Any]:
    return [kind, *(m for inner in getattr(kind, "__args__", ()) for m in _members(inner))]


def _pydantic(from_json: Decode, from_value: Callable[..., Any], unpack: Decode) -> _Shape:
    return _Shape(from_json, lambda body: from_value(unpack(body), strict=False), from_value)


def _convert(kind: Any, value: object) -> object:
    return value if type(value) is kind else msgspec.convert(value, kind, dec_hook=build)


def _json_or(json: Decode, otherwise: Decode, body: bytes) -> object:
    try:
        return json(body)
    except (ValueError, RecursionError):
        return otherwise(body)


def _same(body: object) -> object:
    return body


def _fail(why: str, body: object) -> NoReturn:
    raise ValueError(why)

"""Chooses how a body is decoded, by its content type and the type that the handler wants."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import msgspec

from actors.cloudevents import binary_attributes
from actors.model import EMPTY, Message
from eventbus._codecs import _cloudevents, _media
from eventbus._codecs._formats import Format
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON, REFERENCE, media_type
from eventbus._codecs._objects import deep_json, deep_msgpack, guarded, loads
from eventbus._codecs._typed import Decode, decoders_for

_DOCUMENT = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\0{0,2}\xfe\xff)?[\s\0]*[\[{]").match
"""Matches the start of a JSON object or array, in any encoding that JSON may have."""
_parse = msgspec.json.Decoder().decode
_AS_IT_IS = "annotate the handler with Event[bytes]"
_NOT_JSON = f"The body is not JSON. Subscribe with the codec= that fits it, or {_AS_IT_IS}."
_NOT_TEXT = f"Have the publisher name the charset in the content type, or {_AS_IT_IS}."


class Reader:
    """Chooses the decoder for each content type, for a handler that wants `type_`.

    `forced` decodes every event. Otherwise the content type chooses, first among `known`.
    Raises `ConfigError` if nothing can be decoded to `type_`.
    """

    def __init__(
        self, forced: Format | None, known: Sequence[Format] = (), type_: object | None = None
    ) -> None:
        self._enveloped = forced is not None and forced.wrap is not None
        # cloudevents and reference only carry the data. Its content type still says what it is.
        carrier = forced is not None and (self._enveloped or forced.content_type == REFERENCE)
        self._forced = None if carrier else forced
        self._known = {media_type(f.content_type): f.custom for f in known if f.custom is not None}
        self._type = None if type_ is Any or type_ is object else type_
        self._decoders = decoders_for(self._type)
        self.convert = self._decoders.convert
        """Gives the handler's type for data that is decoded already."""

    def decoder(self, content_type: str | None) -> Decode:
        """The function that decodes such a body. If it raises, call `recover`."""
        media = media_type(content_type)
        if _media.is_pickle(media):
            fix = "Have the publisher send JSON or msgpack."
            return partial(_fail, f"{content_type} can run code, so it is never decoded. {fix}")
        if self._forced is None:
            if media in self._known:
                return self._converted(self._known[media].decode)
            return self._built_in(media, content_type)
        if self._forced.custom is not None:
            decode = self._converted(self._forced.custom.decode)
        else:
            decode = self._built_in(media_type(self._forced.content_type), content_type)
        if media == REFERENCE:
            return lambda body: decode(body) if isinstance(body, bytes) else self.convert(body)
        return decode

    def recover(self, decode: Decode, body: Any, error: Exception) -> object:
        """The data in a body for which `decode` has raised `error`. Raises if there is none.

        JSON goes straight to the quickest parser, so what only `json.loads` takes is read here.
        """
        if decode is not self._decoders.json:
            raise error
        return self._loose_json(body, error)

    def passes_on(self, content_type: str | None) -> bool:
        """Whether the application takes such a body as it is, in its handler or its own codec."""
        if self._forced is None:
            return self._type is bytes or media_type(content_type) in self._known
        raw = self._forced.content_type == BYTES and self._type is None
        return raw or self._type is bytes or self._forced.custom is not None

    def opened(self, message: Message) -> Message:
        """The event in a CloudEvent, or else the message. Any exception means undecodable."""
        if self._forced is not None:
            return message
        content_type, body = message.content_type, message.body
        attributes = None if message.headers is EMPTY else binary_attributes(message.headers)
        if attributes is None or media_type(content_type) == CLOUDEVENTS:
            return self.unwrap(message) if self.wraps(content_type, body) else message
        if not content_type and _cloudevents.looks_wrapped(body):
            return self.unwrap(message)
        # A handler that passes headers on gives them to an event with another id.
        if not self._enveloped and message.id not in (None, attributes["id"]):
            attributes["id"] = message.id
            attributes |= {} if message.time is None else {"time": None}
        return _cloudevents.from_binary(message, attributes)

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
        try:
            return _cloudevents.unwrap(message)
        except ValueError as error:
            error.add_note("To take the body whole, subscribe with codec='json' or codec='bytes'.")
            raise

    def _built_in(self, media: str, content_type: str | None) -> Decode:
        convert, json = self.convert, guarded(self._decoders.json, deep_json)
        if self._type is bytes:
            return convert
        if _media.is_msgpack(media):
            return guarded(self._decoders.msgpack, deep_msgpack)
        encoding = _media.charset(content_type)
        is_json, is_text = _media.is_json(media), media == "text/plain"
        if encoding is None and self._forced is None and (is_json or is_text):
            why = f"The character set in {content_type!r} is unknown."
            return partial(_fail, f"{why} Subscribe with codec='text' for UTF-8, or codec='bytes'.")
        text = partial(_text, encoding or "utf_8")
        if is_json and json is self._decoders.json and encoding in (None, "utf_8"):
            return json
        any_json = partial(self._any_json, json, encoding or "utf_8")
        if is_json:
            return any_json
        if self._type is None:
            if not media:
                return partial(_json_or_bytes, json if encoding == "utf_8" else any_json, any_json)
            return text if is_text else convert

        def whole(body: bytes) -> object:
            return convert(text(body))

        def word(body: bytes) -> object:
            return convert(text(body).lstrip("\ufeff").strip())

        # Where the content type does not say how data is laid out, the handler's type does.
        if is_text:
            return partial(_first_that_decodes, (whole, any_json, word), any_json, "")
        if not media:
            return partial(_first_that_decodes, (any_json, convert, whole, word), any_json, "")
        if media == BYTES:
            return partial(_first_that_decodes, (convert, whole, any_json, word), any_json, "")
        if media == REFERENCE:
            return convert
        why = f"No codec of this bus reads {media}. Subscribe with codec=, or {_AS_IT_IS}."
        return partial(_first_that_decodes, (convert, whole), convert, why)

    def _any_json(self, json: Decode, encoding: str, body: bytes) -> object:
        if encoding != "utf_8":
            body = _text(encoding, body).encode()
        try:
            return json(body)
        except ValueError as error:
            return self._loose_json(body, error)

    def _loose_json(self, body: bytes, error: Exception) -> object:
        """Read JSON with a BOM, with NaN or in UTF-16. For other JSON the first error stands."""
        try:
            guarded(_parse, deep_json)(body)
        except ValueError:
            pass
        else:
            raise error
        try:
            value = loads(body)
        except ValueError as cause:
            error.add_note(_NOT_TEXT if isinstance(cause, UnicodeError) else _NOT_JSON)
            raise error from None
        return self._decoders.parsed(value)

    def _converted(self, decode: Decode) -> Decode:
        return decode if self._type is None else lambda body: self.convert(decode(body))


def _text(encoding: str, body: bytes) -> str:
    try:
        return str(body, encoding)
    except UnicodeError as error:
        error.add_note(_NOT_TEXT)
        raise


def _first_that_decodes(
    decoders: Sequence[Decode], main: Decode, advice: str, body: bytes
) -> object:
    """What the first decoder that takes the body gives. If none does, the most telling error."""
    errors = {}
    for decode in decoders:
        try:
            return decode(body)
        except (ValueError, RecursionError) as error:
            errors[decode] = error
    found = errors[main]
    if _NOT_JSON in getattr(found, "__notes__", ()) and not _DOCUMENT(body):
        found, advice = errors[decoders[-1]], _NOT_JSON
    if advice:
        found.add_note(advice)
    raise found


def _json_or_bytes(json: Decode, any_json: Decode, body: bytes) -> object:
    try:
        return json(body)
    except (ValueError, RecursionError):
        pass
    try:
        # Many short binary bodies are a number in UTF-16, so only an object or an array counts.
        return any_json(body) if _DOCUMENT(body) else body
    except (ValueError, RecursionError):
        return body


def _fail(why: str, body: object) -> NoReturn:
    raise ValueError(why)

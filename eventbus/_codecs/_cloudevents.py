"""Puts messages into CloudEvents 1.0 envelopes, in structured JSON, and takes them out."""

import re
from base64 import b64encode
from binascii import a2b_base64
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import msgspec

from actors.model import EMPTY, Message
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON, charset, is_json, media_type
from eventbus._codecs._objects import deep_json, deep_msgpack, guarded, plain
from eventbus._headers import MAX_BYTES, MAX_HEADERS, freeze

_PACKED = "eventbusheaders"
"""Holds the headers that cannot be extensions, as base64 of a msgpack map to keep their types."""
_REQUIRED = ("specversion", "id", "source", "type")
_TEXTS = (*_REQUIRED, "time", "datacontenttype", "data_base64", "correlationid", "replyto", _PACKED)
_RESERVED = frozenset((*_TEXTS, "data", "subject", "dataschema"))
_EXTENSION_NAME = re.compile("[a-z0-9]{1,20}")
_NO_TOPIC = "eventbus.reply"

_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder(enc_hook=plain).encode
_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode
_raw_json = msgspec.json.Decoder(msgspec.Raw).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_MAX_BESIDE_DATA = 16 * MAX_BYTES


class _DataMembers(msgspec.Struct):
    """The members of an envelope that may be of any size."""

    data: msgspec.Raw = msgspec.Raw()
    data_base64: msgspec.Raw = msgspec.Raw()


_data = msgspec.json.Decoder(_DataMembers).decode


def wrap(message: Message, source: str | None) -> Message:
    """The message with its body, and a copy of its properties, in an envelope."""
    envelope: dict[str, Any] = {
        "specversion": "1.0",
        "id": message.id,
        "source": quote(source or "eventbus", errors="replace"),
        "type": message.topic or _NO_TOPIC,
    }
    if message.time is not None:
        envelope["time"] = datetime.fromtimestamp(message.time, UTC)
    if message.content_type is not None:
        envelope["datacontenttype"] = message.content_type
    if message.correlation_id is not None:
        envelope["correlationid"] = message.correlation_id
    if message.reply_to is not None:
        envelope["replyto"] = message.reply_to
    if message.headers is not EMPTY:
        packed: dict[str, Any] = {}
        for name, value in message.headers.items():
            (envelope if _is_extension(name, value) else packed)[name] = value
        if packed:
            envelope[_PACKED] = b64encode(_pack(packed)).decode()
    if _is_utf8_json(message.content_type) and _is_bare_json(message.body):
        envelope["data"] = msgspec.Raw(message.body)
    else:
        envelope["data_base64"] = b64encode(message.body).decode()
    return message._replace(body=_encode(envelope), content_type=CLOUDEVENTS)


def looks_wrapped(body: bytes) -> bool:
    """Whether a body with no content type is an envelope, as all are on MQTT 3.1.1."""
    if b'"specversion"' not in body:
        return False
    try:
        _parse(body)
    except (ValueError, RecursionError):
        return False
    return True


def unwrap(message: Message) -> Message:
    """Undo `wrap`, or read another producer's envelope. Any exception means undecodable."""
    texts, members = _parse(message.body)
    body, content_type = _content(texts, members.pop("data", None))
    if len(members) > MAX_HEADERS or sum(map(len, members.values())) > 6 * MAX_BYTES:
        raise ValueError("The CloudEvent's extensions are over the limits for headers.")
    decode = guarded(msgspec.json.decode, deep_json)
    found = ((name, decode(bytes(raw))) for name, raw in members.items())
    extensions = {name: value for name, value in found if value is not None}
    if (packed := texts.get(_PACKED)) is not None:
        if len(packed) > 2 * MAX_BYTES:
            raise ValueError(f"The CloudEvent's {_PACKED!r} is over the limit for headers.")
        extensions |= guarded(_unpack, deep_msgpack)(a2b_base64(packed, strict_mode=True))
    headers = freeze(extensions)
    if message.headers is not EMPTY:
        # The envelope keeps types that MQTT's own properties lose, so its values win.
        headers = message.headers.update(headers)
    return message._replace(
        body=body,
        content_type=content_type,
        id=texts["id"],
        time=_seconds(texts["time"]) if "time" in texts else message.time,
        headers=headers,
        correlation_id=texts.get("correlationid", message.correlation_id),
        reply_to=texts.get("replyto", message.reply_to),
    )


def _is_extension(name: str, value: object) -> bool:
    if name in _RESERVED or not _EXTENSION_NAME.fullmatch(name):
        return False
    if isinstance(value, int):
        return -(2**31) <= value < 2**31
    return isinstance(value, str) and value.isprintable()


def _is_utf8_json(content_type: str | None) -> bool:
    return is_json(media_type(content_type)) and charset(content_type) == "utf_8"


def _is_bare_json(body: bytes) -> bool:
    """Whether the body can stand inside the envelope and come out byte for byte."""
    try:
        body.decode()  # A raw decode does not check the text inside strings.
        return len(guarded(_raw_json, deep_json)(body)) == len(body)
    except (ValueError, RecursionError):
        return False


def _parse(body: bytes) -> tuple[dict[str, str], dict[str, msgspec.Raw]]:
    """The attributes that have a meaning here, and the other members, still encoded."""
    if len(body) > _MAX_BESIDE_DATA:  # Millions of members would each take memory.
        found = guarded(_data, deep_json)(body)
        if len(body) - len(found.data) - len(found.data_base64) > _MAX_BESIDE_DATA:
            raise ValueError("The CloudEvent's extensions are over the limits for headers.")
    members = guarded(_members, deep_json)(body)
    texts = {}
    for name in _TEXTS:
        if name in members:
            try:
                text = msgspec.json.decode(members.pop(name), type=str | None)
            except msgspec.ValidationError:
                raise ValueError(f"The CloudEvent's {name!r} is not a string.") from None
            if text is not None:
                texts[name] = text
    if missing := [name for name in _REQUIRED if not texts.get(name)]:
        raise ValueError(f"The body is not a CloudEvent: it has no {', '.join(missing)}.")
    if texts["specversion"] != "1.0":
        raise ValueError(f"The CloudEvent's specversion is {texts['specversion'][:20]!r}, not 1.0.")
    return texts, members


def _content(texts: dict[str, str], data: msgspec.Raw | None) -> tuple[bytes, str]:
    content_type = texts.get("datacontenttype")
    if "data_base64" in texts:
        return a2b_base64(texts["data_base64"], strict_mode=True), content_type or BYTES
    if data is None:
        return b"null", JSON
    body = bytes(data)
    if content_type and _is_utf8_json(content_type):
        return body, content_type
    if not content_type or is_json(media_type(content_type)) or not body.startswith(b'"'):
        return body, JSON
    return msgspec.json.decode(body).encode(charset(content_type) or "utf_8"), content_type


def _seconds(text: str) -> float | None:
    """An RFC 3339 time as seconds. None if it cannot be read, so that the event is not lost."""
    try:
        moment = datetime.fromisoformat(text.upper())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None

"""Puts messages into CloudEvents 1.0 envelopes, and reads CloudEvents in either content mode."""

import json
import re
from base64 import b64encode
from binascii import a2b_base64
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import msgspec
from pyrsistent import pmap

from actors.cloudevents import REQUIRED
from actors.headers import property_headers, take_properties
from actors.model import EMPTY, NO_PROPERTIES, Message
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON, charset, is_json, media_type
from eventbus._codecs._objects import deep_json, deep_msgpack, guarded, loads, plain
from eventbus._headers import MAX_BYTES, MAX_HEADERS, freeze

_PACKED = "eventbusheaders"
"""Holds the headers that cannot be extensions, as base64 of a msgpack map to keep their types."""
_TEXTS = (*REQUIRED, "time", "datacontenttype", "data_base64", "correlationid", "replyto", _PACKED)
_RESERVED = frozenset((*_TEXTS, "data"))
_OPTIONAL = {
    "subject": re.compile(".+"),
    "dataschema": re.compile("[A-Za-z][A-Za-z0-9+.-]*:[!-~]+"),
}
"""The optional attributes that headers of the same name give, and the form that each must have."""
_EXTENSION_NAME = re.compile("[a-z0-9]{1,20}")
_NO_TOPIC = "eventbus.reply"
_STRING = rb'(?:[^"\\]++|\\.)++'
_OWN_LAYOUT = re.compile(
    rb'{"specversion":"1\.0","id":"(?:([0-9a-f]{32})|%b)","source":"[\w.~/%%-]++","type":"%b",'
    rb'(?:"time":"[^"Z]++Z",)?"datacontenttype":' % (_STRING, _STRING)
).match
"""Matches how `wrap` begins an envelope. Its group is an id that the bus made."""
_MAX_SECONDS = 10**11

_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder(enc_hook=plain).encode
_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode
_raw_json = msgspec.json.Decoder(msgspec.Raw).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_MAX_BESIDE_DATA = 16 * MAX_BYTES
_TOO_MANY = "The CloudEvent's extensions are over the limits for headers."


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
        "type": message.properties.type or message.topic or _NO_TOPIC,
    }
    if message.time is not None:
        envelope["time"] = datetime.fromtimestamp(message.time, UTC)
    if message.content_type is not None:
        envelope["datacontenttype"] = message.content_type
    if message.correlation_id is not None:
        envelope["correlationid"] = message.correlation_id
    if message.reply_to is not None:
        envelope["replyto"] = message.reply_to
    if message.headers is not EMPTY or message.properties is not NO_PROPERTIES:
        packed = property_headers(message.properties)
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
    encoding = "utf_8" if message.content_type == CLOUDEVENTS else charset(message.content_type)
    envelope = message.body
    if encoding not in (None, "utf_8") and not (envelope.isascii() and b"\0" not in envelope):
        envelope = envelope.decode(encoding).encode()
    texts, members = _parse(envelope)
    body, content_type = _content(texts, members.pop("data", None))
    if len(members) > MAX_HEADERS or sum(map(len, members.values())) > 6 * MAX_BYTES:
        raise ValueError(_TOO_MANY)
    decode = guarded(msgspec.json.decode, deep_json)
    found = ((name, decode(bytes(raw))) for name, raw in members.items())
    extensions = {name: value for name, value in found if value is not None}
    if (packed := texts.get(_PACKED)) is not None:
        if len(packed) > 2 * MAX_BYTES:
            raise ValueError(f"The CloudEvent's {_PACKED!r} is over the limit for headers.")
        extensions |= guarded(_unpack, deep_msgpack)(a2b_base64(packed, strict_mode=True))
    # The bus writes the topic as the type of an event that has none.
    own = _OWN_LAYOUT(envelope)
    properties = message.properties
    if not (own and (own[1] or texts["type"] == (message.topic or _NO_TOPIC))):
        properties = properties._replace(type=texts["type"])
    if extensions:
        properties = take_properties(properties, extensions)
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
        properties=properties,
    )


def from_binary(message: Message, attributes: dict[str, Any]) -> Message:
    """The message of a CloudEvent in binary mode, with its attributes where `unwrap` puts them."""
    texts = {k: v for k, v in attributes.items() if k in _TEXTS and isinstance(v, str)}
    extensions = {k: v for k, v in attributes.items() if k not in _RESERVED}
    time = attributes.get("time")
    if isinstance(time, int):  # A timestamp has seconds on AMQP 0-9-1, and milliseconds on 1.0.
        time = float(time) if abs(time) < _MAX_SECONDS else time / 1000
    else:
        time = _seconds(texts.get("time", ""))
    return message._replace(
        content_type=message.content_type or texts.get("datacontenttype"),
        id=texts["id"],
        time=message.time if time is None else time,
        headers=pmap({**extensions, **message.headers}),
        correlation_id=message.correlation_id or texts.get("correlationid"),
        reply_to=message.reply_to or texts.get("replyto"),
        properties=message.properties._replace(type=message.properties.type or texts["type"]),
    )


def _is_extension(name: str, value: object) -> bool:
    if name in _RESERVED or not _EXTENSION_NAME.fullmatch(name):
        return False
    if name in _OPTIONAL and not (isinstance(value, str) and _OPTIONAL[name].fullmatch(value)):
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


def _split(body: bytes) -> dict[str, msgspec.Raw]:
    """The members of an envelope, still encoded."""
    try:
        if len(body) > _MAX_BESIDE_DATA:  # Millions of members would each take memory.
            found = guarded(_data, deep_json)(body)
            if len(body) - len(found.data) - len(found.data_base64) > _MAX_BESIDE_DATA:
                raise ValueError(_TOO_MANY)
        return guarded(_members, deep_json)(body)
    except msgspec.DecodeError:  # It may have a BOM or NaN, or be in UTF-16.
        members = loads(body)
    if not isinstance(members, dict):
        raise ValueError("The body is not a CloudEvent: it is not a JSON object.")
    if len(members) > MAX_HEADERS + len(_RESERVED):
        raise ValueError(_TOO_MANY)
    return {name: msgspec.Raw(json.dumps(value).encode()) for name, value in members.items()}


def _parse(body: bytes) -> tuple[dict[str, str], dict[str, msgspec.Raw]]:
    """The attributes that have a meaning here, and the other members, still encoded."""
    members = _split(body)
    texts = {}
    for name in _TEXTS:
        if name in members:
            try:
                text = msgspec.json.decode(members.pop(name), type=str | None)
            except msgspec.ValidationError:
                raise ValueError(f"The CloudEvent's {name!r} is not a string.") from None
            if text is not None:
                texts[name] = text
    if missing := [name for name in REQUIRED if not texts.get(name)]:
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

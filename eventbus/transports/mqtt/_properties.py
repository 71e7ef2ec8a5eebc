"""Encodes a message as version 5 properties, or in an envelope that either version can carry.

Reading takes bounded time and memory, and returns a message or raises `MalformedPacket`.

User properties hold nothing but text. A header with any other value goes as JSON or, if it holds
bytes, as MessagePack in base64, and one more property says which. Brokers store this form, so it
never changes.
"""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from pyrsistent import pmap

from actors import headers as reserved_headers
from actors.model import EMPTY, NO_PROPERTIES, Message, Properties
from actors.supervision._clock import monotonic
from eventbus._errors import EncodeError, TooLarge
from eventbus._headers import MAX_HEADERS
from eventbus._topics import UNFIT
from eventbus.transports._native import Native, unpacked
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt._packets import CONTENT_TYPE, CORRELATION, EXPIRY, RESPONSE_TOPIC

ID = "eventbus-id"
TIME = "eventbus-time"
ENCODING = "eventbus-content-encoding"
TYPES = "eventbus-types"
RESERVED = frozenset((ID, TIME, ENCODING, TYPES))

_ENVELOPE_1 = b"EVB\x01"
_BINARY = "eventbus-hex:"
_DEEPEST = 8
_HAS_CONTROL = "holds a control character, over which MQTT brokers hang up. Remove it."
_ID_OF_32 = b"\x26\x00\x0beventbus-id\x00\x20"
_TIME_OF_17 = b"\x26\x00\x0deventbus-time\x00\x11"
_usual = re.compile(
    rb"\x03\x00([\x01-\x7f])([ -%'-~]+)"
    + re.escape(_ID_OF_32)
    + rb"([0-9a-f]{32})"
    + re.escape(_TIME_OF_17)
    + rb"([0-9]{10}\.[0-9]{6})"
).fullmatch


class _MqttFields(Native, frozen=True, tag="mqtt"):
    """The parts of a message that only MQTT 5 can express."""

    is_text: bool = False
    """The payload format indicator."""
    repeated: tuple[str, ...] = ()
    """The names that occur in more than one user property."""


def is_usual(message: Message) -> bool:
    """Whether a message has only what the bus gives every event, and so takes the fast path."""
    id_, time = message.id, message.time
    return (
        message.headers is EMPTY
        and message.correlation_id is message.reply_to is message.content_encoding is None
        and message.expires is None
        and message.properties is NO_PROPERTIES
        and not message.attempt
        and id_ is not None
        and len(id_) == 32
        and id_.isascii()
        and id_.isalnum()
        and time is not None
        and 1e9 <= time < 9e9
    )


def write(message: Message, routed_as: str) -> bytes:
    """Encode a message's property block, with its length. Raises `EncodeError` or `TooLarge`."""
    if routed_as == message.topic and is_usual(message):
        return usual_format(message.content_type) % (str(message.id).encode(), message.time)
    block = b"".join(_each_property(message, routed_as))
    return _packets.varint(len(block)) + block


@lru_cache(maxsize=64)
def usual_format(content_type: str | None) -> bytes:
    """A `%` format that makes a usual message's block from its id and time. Raises as `write`."""
    start = b"" if content_type is None else _text(CONTENT_TYPE, content_type, "content_type")
    start += _ID_OF_32
    start = _packets.varint(len(start) + 32 + len(_TIME_OF_17) + 17) + start
    return start.replace(b"%", b"%%") + b"%b" + _TIME_OF_17 + b"%.6f"


def read(topic: str, data: bytes, at: int, persist: bool) -> Message:
    """The message whose property block starts at `at`, with its body after that."""
    at, end = _packets.block_at(data, at)
    if (usual := _usual(data, at, end)) is not None:
        size, kind, id_, time = usual.groups()
        if size[0] == len(kind):
            body = data[end:]
            return Message(topic, body, kind.decode(), id_.decode(), float(time), persist=persist)
    if at == end:
        return Message(topic, data[end:], persist=persist)
    known, user = _packets.read_properties(data, at, end)
    headers = from_pairs([(_decoded(name), _decoded(value)) for name, value in user])
    is_text, properties = known.get(_packets.PAYLOAD_FORMAT) == b"\1", NO_PROPERTIES
    repeated = _repeated(user) if len(headers) < len(user) <= MAX_HEADERS else ()
    if is_text or repeated:
        properties = Properties(native=_MqttFields(is_text, repeated).packed())
    id_, time, encoding = (headers.pop(name, None) for name in (ID, TIME, ENCODING))
    message = Message(
        topic,
        data[end:],
        content_type=_decoded(known[CONTENT_TYPE]) if CONTENT_TYPE in known else None,
        id=id_ if isinstance(id_, str) else None,
        time=_seconds(time),
        correlation_id=_correlation_id(known[CORRELATION]) if CORRELATION in known else None,
        reply_to=_decoded(known[RESPONSE_TOPIC]) if RESPONSE_TOPIC in known else None,
        persist=persist,
        # Brokers count in whole seconds, so 0 means that the last one is still running.
        expires=monotonic() + (int.from_bytes(known[EXPIRY]) or 1) if EXPIRY in known else None,
        content_encoding=encoding if isinstance(encoding, str) else None,
        properties=properties,
    )
    return reserved_headers.from_wire(message, headers)


def wrap(message: Message) -> bytes:
    """The envelope: "EVB", the format's version, a version 5 property block, and the body."""
    block = b"".join(_each_property(message, None))
    return b"".join((_ENVELOPE_1, _packets.varint(len(block)), block, message.body))


def unwrap(data: bytes, at: int) -> Message:
    """The message in the envelope that starts at `at`."""
    if not data.startswith(_ENVELOPE_1, at):
        raise _packets.MalformedPacket(
            "its envelope is damaged, or from a newer version of eventbus"
        )
    return read("", data, at + len(_ENVELOPE_1), persist=True)


def _each_property(message: Message, routed_as: str | None) -> Iterator[bytes]:
    if message.content_type is not None:
        yield _text(CONTENT_TYPE, message.content_type, "content_type")
    if message.reply_to is not None:
        yield _text(RESPONSE_TOPIC, message.reply_to, "reply_to")
    if message.correlation_id is not None:
        data = _correlation_data(message.correlation_id)
        yield CORRELATION.to_bytes() + _field(data, "correlation_id")
    if message.expires is not None:
        left = min(max(message.expires - monotonic(), 1), 2**32 - 1)
        yield EXPIRY.to_bytes() + math.ceil(left).to_bytes(4)
    headers = reserved_headers.wire_headers(message, routed_as or "")
    if message.attempt:
        headers[reserved_headers.ATTEMPT] = str(message.attempt)
    repeated: Collection[str] = ()
    if (properties := message.properties) is not NO_PROPERTIES:
        headers |= reserved_headers.property_headers(properties)
        if native := unpacked(properties, _MqttFields):
            del headers[reserved_headers.NATIVE]
            repeated = native.repeated
            yield bytes((_packets.PAYLOAD_FORMAT, 1)) * native.is_text
    time = None if message.time is None else f"{message.time:.6f}"
    own = {ID: message.id, TIME: time, ENCODING: message.content_encoding}
    headers.update((name, value) for name, value in own.items() if value is not None)
    for name, value in to_pairs(headers, repeated):
        what = f"header {name[:40]!r}"
        yield _packets.USER.to_bytes() + _field(name.encode(), what) + _field(value.encode(), what)


def _text(kind: int, text: str, what: str) -> bytes:
    if UNFIT.search(text):
        raise EncodeError(f"The {what} {_HAS_CONTROL}")
    return kind.to_bytes() + _field(text.encode(), what)


def _field(data: bytes, what: str) -> bytes:
    if len(data) > _packets.LARGEST_FIELD:
        raise TooLarge(
            f"The {what} takes {len(data)} bytes as an MQTT property, and the limit is "
            f"{_packets.LARGEST_FIELD}. Put it in the data."
        )
    return _packets.counted(data)


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")


def _seconds(text: object) -> float | None:
    try:
        seconds = float(text) if isinstance(text, str) else math.nan
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None


def _correlation_id(data: bytes) -> str:
    """Decode correlation data reversibly: other clients use any bytes, and expect them back."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _BINARY + data.hex()


def _correlation_data(text: str) -> bytes:
    if text.startswith(_BINARY):
        with suppress(ValueError):
            if _correlation_id(data := bytes.fromhex(text.removeprefix(_BINARY))) == text:
                return data
    return text.encode(errors="replace")


def _repeated(pairs: list[tuple[bytes, bytes]]) -> tuple[str, ...]:
    return tuple(
        _decoded(name) for name, count in Counter(name for name, _ in pairs).items() if count > 1
    )


def _are_texts(value: object) -> bool:
    """Whether a header's value can be sent as a user property for each of its items."""
    if not (isinstance(value, tuple) and 1 < len(value) <= MAX_HEADERS):
        return False
    return all(isinstance(item, str) and not UNFIT.search(item) for item in value)


def to_pairs(headers: Mapping[str, Any], repeated: Collection[str] = ()) -> list[tuple[str, str]]:
    """The user properties for these headers. Raises `EncodeError`."""
    pairs: list[tuple[str, str]] = []
    types = {}
    for name, value in headers.items():
        if UNFIT.search(name):
            raise EncodeError(f"The header name {name!r} {_HAS_CONTROL}")
        if name in repeated and _are_texts(value):
            pairs += ((name, item) for item in value)
            continue
        if not isinstance(value, str) or UNFIT.search(value):
            types[name], value = _as_text(name, value)
        pairs.append((name, value))
    if types:
        pairs.append((TYPES, _to_json(types)))
    return pairs


def from_pairs(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """The headers in these user properties. A name that repeats has a tuple of its values."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    types = _from_text("json", values.pop(TYPES)[-1]) if TYPES in values else None
    if not isinstance(types, Mapping):
        types = {}
    return {
        name: tuple(texts) if len(texts) > 1 else _from_text(types.get(name), texts[0])
        for name, texts in values.items()
    }


def _as_text(name: str, value: object) -> tuple[str, str]:
    try:
        return "json", _to_json(value)
    except TypeError:
        pass
    try:
        packed = msgspec.msgpack.encode(value, enc_hook=_thawed)
    except (TypeError, ValueError, OverflowError) as error:
        raise EncodeError(f"The header {name!r} cannot be encoded: {error}.") from None
    return "msgpack", base64.b64encode(packed).decode()


def _from_text(kind: object, text: str) -> Any:
    """Decode a header's value. It stays text if it is not of the type that its sender gave."""
    try:
        if kind == "json":
            return _frozen(json.loads(text), 0)
        if kind == "msgpack":
            return _frozen(msgspec.msgpack.decode(base64.b64decode(text, validate=True)), 0)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        pass
    return text


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_thawed)


def _thawed(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    raise TypeError(f"{type(value).__name__} has no place in a header")


def _frozen(value: object, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if depth < _DEEPEST:
        if isinstance(value, list):
            return tuple(_frozen(item, depth + 1) for item in value)
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return pmap({key: _frozen(item, depth + 1) for key, item in value.items()})
    raise ValueError("not a header's value")

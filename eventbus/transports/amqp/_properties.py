"""Encodes and decodes the properties of an AMQP 0-9-1 message. No I/O."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from actors import headers as reserved_headers
from actors.model import EMPTY, NO_PROPERTIES, Message, Properties
from eventbus.transports._amqp_common import Malformed
from eventbus.transports._native import Native, unpacked
from eventbus.transports.amqp._frames import check_size, decode_table, encode_table, short

LONGEST_TTL = 10 * 365 * 86_400  # RabbitMQ closes the channel for more.

# Each property has a flag, and they follow each other from the highest flag down.
_TYPE, _ENCODING, _HEADERS, _MODE, _PRIORITY = 0x8000, 0x4000, 0x2000, 0x1000, 0x0800
_CORRELATION, _REPLY_TO, _EXPIRATION, _ID, _TIMESTAMP = 0x0400, 0x0200, 0x0100, 0x0080, 0x0040
_KIND, _USER, _APP, _CLUSTER = 0x0020, 0x0010, 0x0008, 0x0004
_FIELDS = (
    (_TYPE, "content_type"),
    (_ENCODING, "content_encoding"),
    (_HEADERS, "headers"),
    (_MODE, "delivery_mode"),
    (_PRIORITY, "priority"),
    (_CORRELATION, "correlation_id"),
    (_REPLY_TO, "reply_to"),
    (_EXPIRATION, "expiration"),
    (_ID, "message_id"),
    (_TIMESTAMP, "timestamp"),
    (_KIND, "type"),
    (_USER, "user_id"),
    (_APP, "app_id"),
    (_CLUSTER, "cluster_id"),
)
_RARE = _PRIORITY | _KIND | _USER | _APP | _CLUSTER
YEAR_5000 = 10**11
_WIDTHS = {_MODE: 1, _PRIORITY: 1, _TIMESTAMP: 8}


class _AmqpFields(Native, frozen=True, tag="amqp"):
    """What only AMQP 0-9-1 can say of a message."""

    retyped: dict[str, bytes]
    """The encoded values of the headers that would be written again as another type."""
    timestamp: Annotated[int, Meta(ge=0)] | None = None
    """The timestamp as it came, if it is too large to be in seconds."""
    cluster_id: str | None = None


_NO_NATIVE = _AmqpFields({})


class AmqpProperties(NamedTuple):
    """A message's basic properties."""

    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] | None = None
    delivery_mode: int = 1
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: str | None = None
    message_id: str | None = None
    timestamp: int | None = None
    problem: str | None = None
    """Why some properties could not be read."""
    others: Properties = NO_PROPERTIES


def decode_properties(data: bytes) -> AmqpProperties:
    """Decode all that can be read. Never raises: a broken property spoils only itself."""
    found: dict[str, Any] = {}
    retyped: dict[str, bytes] = {}
    flags = int.from_bytes(data[:2])
    end = 2
    for flag, name in _FIELDS:
        if not flags & flag:
            continue
        width = _WIDTHS.get(flag)
        start = end if width else end + (4 if flag == _HEADERS else 1)
        end = start + (width or int.from_bytes(data[end:start]))
        field = data[start:end]
        try:
            if flag == _HEADERS:
                check_size(end - start)
            if end > len(data):
                continue
            if width:
                found[name] = int.from_bytes(field)
            else:
                found[name] = decode_table(field, retyped) if flag == _HEADERS else field.decode()
        except UnicodeDecodeError:
            if not flag & _RARE:  # An event is still of use without a rare property.
                found["problem"] = f"Its {name} {field!r} is not UTF-8."
        except Malformed as error:
            found["problem"] = f"Its headers cannot be read: {error}."
    if end != len(data) or flags & 3:
        found.setdefault("problem", "Its properties do not match their flags.")
    if retyped or flags & _RARE or found.get("timestamp", 0) >= YEAR_5000:
        found["others"] = _take_others(found, retyped)
    return AmqpProperties(**found)


def _take_others(found: dict[str, Any], retyped: dict[str, bytes]) -> Properties:
    stamp = found.get("timestamp", 0)
    native = _AmqpFields(
        retyped, stamp if stamp >= YEAR_5000 else None, found.pop("cluster_id", None)
    )
    named = {name: found.pop(name, None) for name in ("priority", "type", "app_id", "user_id")}
    return Properties(**named, native=None if native == _NO_NATIVE else native.packed())


def encode_properties(
    message: Message, headers: Mapping[str, Any], ttl: float | None, user: str | None = None
) -> bytes:
    """Encode a message's properties. Raises `ValueError` for what AMQP cannot carry.

    `user` is the connection's login. RabbitMQ refuses a message with another user id.
    """
    flags = _MODE
    parts = []
    others, native = message.properties, _NO_NATIVE
    if (
        others.native is not None
        and (native := unpacked(others, _AmqpFields) or native) is _NO_NATIVE
    ):
        headers = {**headers, reserved_headers.NATIVE: others.native}
    if message.content_type is not None:
        flags |= _TYPE
        parts.append(short(message.content_type))
    if message.content_encoding is not None:
        flags |= _ENCODING
        parts.append(short(message.content_encoding))
    if headers:
        flags |= _HEADERS
        table = encode_table(headers, native.retyped or EMPTY)
        parts += len(table).to_bytes(4), table
    parts.append(b"\2" if message.persist else b"\1")
    if others.priority is not None:
        flags |= _PRIORITY
        parts.append(others.priority.to_bytes())
    if message.correlation_id is not None:
        flags |= _CORRELATION
        parts.append(short(message.correlation_id))
    if message.reply_to is not None:
        flags |= _REPLY_TO
        parts.append(short(message.reply_to))
    if ttl is not None:
        flags |= _EXPIRATION
        parts.append(short(str(max(math.ceil(min(ttl, LONGEST_TTL) * 1000), 1))))
    if message.id is not None:
        flags |= _ID
        parts.append(short(message.id))
    if native.timestamp or (message.time is not None and 0 <= message.time < 2**63):
        flags |= _TIMESTAMP
        parts.append((native.timestamp or int(message.time or 0)).to_bytes(8))
    if others is not NO_PROPERTIES:
        texts = (
            others.type,
            user if others.user_id == user else None,
            others.app_id,
            native.cluster_id,
        )
        for flag, text in zip((_KIND, _USER, _APP, _CLUSTER), texts, strict=True):
            if text is not None:
                flags |= flag
                parts.append(short(text))
    return flags.to_bytes(2) + b"".join(parts)


def ends_with_stamp(data: bytes) -> bool:
    """Whether the last two properties are an id and a timestamp."""
    return len(data) > 1 and data[1] == _ID | _TIMESTAMP

"""A message's properties, as they follow the body's size in a content header. Pure."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from eventbus.transports._amqp_limits import Malformed
from eventbus.transports.amqp import _tables
from eventbus.transports.amqp._tables import short

if TYPE_CHECKING:
    from collections.abc import Mapping

    from actors.values import Message

LONGEST_TTL = 10 * 365 * 86_400  # RabbitMQ closes the channel for more.

_HEADERS, _MODE, _PRIORITY, _TIMESTAMP = 0x2000, 0x1000, 0x0800, 0x0040
_ID = 0x0080
_FIELDS = (
    (0x8000, "content_type"),
    (0x4000, "content_encoding"),
    (_HEADERS, "headers"),
    (_MODE, "delivery_mode"),
    (_PRIORITY, None),
    (0x0400, "correlation_id"),
    (0x0200, "reply_to"),
    (0x0100, "expiration"),
    (_ID, "message_id"),
    (_TIMESTAMP, "timestamp"),
    (0x0020, None),
    (0x0010, None),
    (0x0008, None),
    (0x0004, None),
)
_WIDTHS = {_MODE: 1, _PRIORITY: 1, _TIMESTAMP: 8}


class AmqpProperties(NamedTuple):
    """Those that the bus has a use for."""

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
    """Why some were left out."""


def decode(data: bytes) -> AmqpProperties:
    """All that can be read. Never raises: a broken property spoils only itself."""
    found: dict[str, Any] = {}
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
                _tables.check_size(end - start)
            if name is None or end > len(data):
                continue
            if width:
                found[name] = int.from_bytes(field)
            else:
                found[name] = _tables.decode(field) if flag == _HEADERS else field.decode()
        except UnicodeDecodeError:
            found["problem"] = f"Its {name} {field!r} is not UTF-8."
        except Malformed as error:
            found["problem"] = f"Its headers cannot be read: {error}."
    if end != len(data) or flags & 3:
        found.setdefault("problem", "Its properties do not match their flags.")
    return AmqpProperties(**found)


def encode(message: Message, headers: Mapping[str, Any], ttl: float | None) -> bytes:
    """Raises `ValueError` for what cannot travel."""
    flags = _MODE
    parts = []
    if message.content_type is not None:
        flags |= 0x8000
        parts.append(short(message.content_type))
    if message.content_encoding is not None:
        flags |= 0x4000
        parts.append(short(message.content_encoding))
    if headers:
        flags |= _HEADERS
        table = _tables.encode(headers)
        parts += len(table).to_bytes(4), table
    parts.append(b"\2" if message.persist else b"\1")
    if message.correlation_id is not None:
        flags |= 0x0400
        parts.append(short(message.correlation_id))
    if message.reply_to is not None:
        flags |= 0x0200
        parts.append(short(message.reply_to))
    if ttl is not None:
        flags |= 0x0100
        parts.append(short(str(max(math.ceil(min(ttl, LONGEST_TTL) * 1000), 1))))
    if message.id is not None:
        flags |= _ID
        parts.append(short(message.id))
    if message.time is not None and 0 <= message.time < 2**63:
        flags |= _TIMESTAMP
        parts.append(int(message.time).to_bytes(8))
    return flags.to_bytes(2) + b"".join(parts)


def ends_with_stamp(data: bytes) -> bool:
    """Whether the last two properties are an id and a timestamp."""
    return len(data) > 1 and data[1] == _ID | _TIMESTAMP

"""Encodes and decodes AMQP 0-9-1's field tables, frames and methods. No I/O."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias

from amqp import spec
from amqp.serialization import dumps
from pyrsistent import pmap

from actors.headers import HASH_BITS
from actors.model import EMPTY
from eventbus.transports._amqp_common import (
    BROKER_HEADERS,
    MOST_DEPTH,
    MOST_HEADERS,
    ROUTING_HEADERS,
    Malformed,
)

# Field tables

_MOST_BYTES = 96 * 1024

_LENGTH = struct.Struct(">I")
_DECIMAL = struct.Struct(">Bi")
_NUMBERS = {
    ord(kind): struct.Struct(f">{code}")
    for kind, code in zip("tbBsUuIilLfdT", "?bBhhHiIqqfdQ", strict=True)
}
_TEXT, _BYTES, _ARRAY, _TABLE, _VOID, _FIXED_POINT = b"SxAFVD"
_AS_WRITTEN = frozenset(b"tIdVx")
"""The types that `_encoded` surely gives back to the values that they are read as."""
_HASH_BIT_NAMES = [len(name).to_bytes() + name.encode() for name in HASH_BITS]
_FIRST_HASH_BIT = _HASH_BIT_NAMES[0]
_HASH_BITS = re.compile(b"".join(name + b"S\0\0\0\1[01]" for name in _HASH_BIT_NAMES)).match
_HASH_BITS_SIZE = sum(len(name) + 6 for name in _HASH_BIT_NAMES)


def check_size(size: int) -> None:
    """Raise `Malformed` if a message's headers may not take so many bytes."""
    if size > _MOST_BYTES:
        raise Malformed(f"they take {size} bytes, and the limit is {_MOST_BYTES}")


def decode_table(data: bytes, retyped: dict[str, bytes] | None = None) -> dict[str, Any]:
    """Decode a table that is given without its length. Raises only `Malformed`.

    Arrays become tuples, tables pmaps, decimals floats and timestamps ints. Text that is not UTF-8
    stays bytes, since some clients send bytes that way. `retyped` is given the encoded value of
    each entry that `encode_table` would write as another type.
    """
    check_size(len(data))
    try:
        return _entries(data, 0, retyped)
    except (IndexError, struct.error):
        raise Malformed("a value is cut short") from None
    except UnicodeDecodeError:
        raise Malformed("a name is not UTF-8") from None


def encode_table(table: Mapping[str, Any], retyped: Mapping[str, bytes] = EMPTY) -> bytes:
    """Encode a table without its length. Raises `ValueError`, naming an entry it cannot send."""
    parts: list[bytes] = []
    for name, value in table.items():
        try:
            as_read = retyped is not EMPTY and _encodes(retyped.get(name), value)
            parts += short(name), retyped[name] if as_read else _encoded(value)
        except ValueError as error:
            raise ValueError(f"{name!r} cannot be sent: {error}") from None
    return b"".join(parts)


def short(text: str) -> bytes:
    """Encode a short string: one byte of length, then the text."""
    data = text.encode()
    if len(data) > 255:
        raise ValueError(f"{text[:20]!r}... takes {len(data)} bytes, and AMQP allows 255")
    return len(data).to_bytes() + data


def _entries(data: bytes, depth: int, retyped: dict[str, bytes] | None = None) -> dict[str, Any]:
    table: dict[str, Any] = {}
    at = 0
    while at < len(data):
        if not depth and data.startswith(_FIRST_HASH_BIT, at) and _HASH_BITS(data, at):
            at += _HASH_BITS_SIZE  # They are only for the broker, and most of what a key costs.
            continue
        end = at + 1 + data[at]
        name = data[at + 1 : end].decode()
        value, at = _value(data, end, depth)
        table[name] = value
        if (
            retyped is not None
            and type(value) is not str
            and _is_retyped(name, value, data[end:at])
        ):
            retyped[name] = data[end:at]
        if (
            len(table) > MOST_HEADERS
            and not depth
            and len(table.keys() - ROUTING_HEADERS) > MOST_HEADERS
        ):
            raise Malformed(f"there are too many, and the limit is {MOST_HEADERS}")
    return table


def _is_retyped(name: str, value: object, data: bytes) -> bool:
    if data[0] in _AS_WRITTEN or name in BROKER_HEADERS:
        return False
    # The bytes are sorted, since a table inside may be written in another order.
    return sorted(_encoded(value)) != sorted(data)


def _encodes(data: bytes | None, value: object) -> bool:
    with contextlib.suppress(ValueError, IndexError, struct.error):
        return data is not None and _value(data, 0, 0) == (value, len(data))
    return False


def _value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    kind = data[at]
    at += 1
    if number := _NUMBERS.get(kind):
        return number.unpack_from(data, at)[0], at + number.size
    if kind == _VOID:
        return None, at
    if kind == _FIXED_POINT:
        places, digits = _DECIMAL.unpack_from(data, at)
        return digits / 10**places, at + _DECIMAL.size
    if kind not in (_TEXT, _BYTES, _ARRAY, _TABLE):
        raise Malformed(f"a value has the unknown type {bytes([kind])!r}")
    end = at + 4 + _LENGTH.unpack_from(data, at)[0]
    if end > len(data):
        raise Malformed("a value is cut short")
    inner = data[at + 4 : end]
    if kind == _TEXT:
        try:
            return inner.decode(), end
        except UnicodeDecodeError:
            return inner, end
    if kind == _BYTES:
        return inner, end
    if depth == MOST_DEPTH:
        raise Malformed(f"they are nested more than {MOST_DEPTH} deep")
    if kind == _TABLE:
        return pmap(_entries(inner, depth + 1)), end
    items = []
    at = 0
    while at < len(inner):
        item, at = _value(inner, at, depth + 1)
        items.append(item)
    return tuple(items), end


def _encoded(value: object) -> bytes:
    if isinstance(value, str):
        return _sized(b"S", value.encode())
    if isinstance(value, bool):
        return b"t\1" if value else b"t\0"
    if isinstance(value, int):
        if -(2**31) <= value < 2**31:
            return struct.pack(">ci", b"I", value)
        if -(2**63) <= value < 2**63:
            return struct.pack(">cq", b"l", value)
        raise ValueError("AMQP's integers have 64 bits")
    if isinstance(value, float):
        return struct.pack(">cd", b"d", value)
    if value is None:
        return b"V"
    if isinstance(value, bytes):
        return _sized(b"x", value)
    if isinstance(value, tuple | list):
        return _sized(b"A", b"".join(map(_encoded, value)))
    if isinstance(value, Mapping):
        return _sized(b"F", encode_table(value))
    raise ValueError(f"AMQP has no place for a {type(value).__name__}")


def _sized(kind: bytes, data: bytes) -> bytes:
    return kind + _LENGTH.pack(len(data)) + data


# Frames and methods

METHOD, HEADER, BODY, BEAT = 1, 2, 3, 8
END = b"\xce"
OVERHEAD = 8
"""What a frame adds to its payload."""
HEAD = struct.Struct(">BHI")
HEARTBEAT = HEAD.pack(BEAT, 0, 0) + END

_SETTLEMENT = struct.Struct(">BHIHHQBc")
_PASSIVE, _DURABLE, _EXCLUSIVE = 1, 2, 4  # The flags of queue.declare.
_NO_ACK = 2
_AUTO_DELETE, _INTERNAL = 4, 8  # The flags of exchange.declare, after passive and durable.


def _code(signature: tuple[int, int]) -> bytes:
    return struct.pack(">HH", *signature)


CONNECTION_CLOSE = _code(spec.Connection.Close)
CONNECTION_CLOSE_OK = _code(spec.Connection.CloseOk)
BLOCKED = _code(spec.Connection.Blocked)
UNBLOCKED = _code(spec.Connection.Unblocked)
CHANNEL_CLOSE = _code(spec.Channel.Close)
CHANNEL_CLOSE_OK = _code(spec.Channel.CloseOk)
EXCHANGE_DECLARE = _code(spec.Exchange.Declare)
QUEUE_DECLARE = _code(spec.Queue.Declare)
QUEUE_DECLARE_OK = _code(spec.Queue.DeclareOk)
CONSUME = _code(spec.Basic.Consume)
PUBLISH = _code(spec.Basic.Publish)
DELIVER = _code(spec.Basic.Deliver)
RETURN = _code(spec.Basic.Return)
GET_OK = _code(spec.Basic.GetOk)
ACK = _code(spec.Basic.Ack)
NACK = _code(spec.Basic.Nack)
CANCEL = _code(spec.Basic.Cancel)


class CloseReason(NamedTuple):
    """Why the broker closed a channel or a connection. Each broker has its own texts."""

    code: int
    text: str
    method: bytes = b""
    """The method that it refused: its first four bytes, or all of it if an admin job sent it."""

    @classmethod
    def of(cls, method: bytes) -> CloseReason:
        """Read the reason from a channel.close or a connection.close."""
        text = short_strings(method, 6, 1)[0].decode(errors="replace")
        return cls(int.from_bytes(method[4:6]), text, method[-4:])

    def is_forbidden(self) -> bool:
        """Whether the user lacks a permission, or a queue has an exclusive consumer."""
        return self.code == 403

    def is_not_found(self) -> bool:
        """Whether a queue or an exchange is missing, or its node is down."""
        return self.code == 404

    def is_locked(self) -> bool:
        """Whether another connection has this exclusive queue."""
        return self.code == 405

    def is_mismatch(self) -> bool:
        """Whether a call is invalid, or a declaration differs from what exists."""
        return self.code == 406


Comparison: TypeAlias = Generator["AmqpCall", CloseReason | None, CloseReason | None]
"""Checks whether a queue or an exchange that differs from its declaration can be used.

It yields calls, and is sent each one's refusal or None. It returns None if so, or else the refusal.
"""


class AmqpCall(NamedTuple):
    """An encoded method that is sent as a request to the broker."""

    method: bytes
    tolerates: Callable[[CloseReason], bool] | None = None
    """Tells whether a refusal does no harm, so that an admin job goes on to the next call."""
    nowait: bool = False
    """The broker sends no reply. A call with a reply must follow."""
    compare: Callable[[CloseReason], Comparison] | None = None
    """Decides in place of `tolerates` if the refusal is a mismatch."""


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    """Wrap a payload in a frame."""
    return HEAD.pack(kind, channel, len(payload)) + payload + END


def short_strings(method: bytes, at: int, count: int) -> list[bytes]:
    """Read `count` short strings in a row, from `at`. Raises `Malformed`."""
    found = []
    for _ in range(count):
        if at >= len(method) or (end := at + 1 + method[at]) > len(method):
            raise Malformed("a method is cut short")
        found.append(method[at + 1 : end])
        at = end
    return found


def ready_count(replies: list[bytes]) -> int:
    """Add up the ready messages that the queue.declare-ok methods among the replies report."""
    return sum(int.from_bytes(reply[-8:-4]) for reply in replies if reply[:4] == QUEUE_DECLARE_OK)


def queues_with_messages(replies: list[bytes]) -> set[str]:
    """Name the queues for which a queue.declare-ok among the replies reports ready messages."""
    full = (reply for reply in replies if ready_count([reply]))
    return {short_strings(reply, 4, 1)[0].decode(errors="replace") for reply in full}


def left_after_get(reply: bytes) -> int:
    """Read how many messages the reply to a basic.get says are still ready."""
    return int.from_bytes(reply[-4:]) if reply.startswith(GET_OK) else 0


def consumer_count(reply: bytes) -> int:
    """Read how many consumers a queue.declare-ok reports."""
    return int.from_bytes(reply[-4:])


def ack(channel: int, tag: int, *, multiple: bool = False) -> bytes:
    """Build a basic.ack frame."""
    return _SETTLEMENT.pack(METHOD, channel, 13, 60, 80, tag, multiple, END)


def reject(channel: int, tag: int, *, requeue: bool) -> bytes:
    """Build a basic.reject frame."""
    return _SETTLEMENT.pack(METHOD, channel, 13, 60, 90, tag, requeue, END)


def _call(signature: tuple[int, int], layout: str, *values: object) -> AmqpCall:
    # A table is laid out as a byte array is, so `x` takes the ones that `encode_table` makes.
    return AmqpCall(_code(signature) + dumps(layout, values))


CLOSE_CONNECTION = _call(spec.Connection.Close, "BsBB", 200, "", 0, 0)
OPEN_CHANNEL = _call(spec.Channel.Open, "s", "")
CLOSE_CHANNEL = _call(spec.Channel.Close, "BsBB", 200, "", 0, 0)
CONFIRM = _call(spec.Confirm.Select, "b", False)
SYNC = _call(spec.Basic.Qos, "lBb", 0, 1, False)
"""A call whose reply shows that all earlier calls are done. Existing consumers are unaffected."""


def declare_exchange(
    name: str, kind: str, *, durable: bool = True, arguments: Mapping[str, Any] = EMPTY
) -> AmqpCall:
    """Declare an exchange."""
    table = encode_table(arguments)
    return _call(spec.Exchange.Declare, "Bssox", 0, name, kind, _DURABLE * durable, table)


def bind_exchange(
    destination: str, source: str, key: str = "", arguments: Mapping[str, Any] = EMPTY
) -> AmqpCall:
    """Have one exchange pass on to another what it routes by a key."""
    table = encode_table(arguments)
    return _call(spec.Exchange.Bind, "Bsssbx", 0, destination, source, key, False, table)


def declare_canary(name: str, exchange: str) -> list[AmqpCall]:
    """Declare an internal exchange that is deleted with its one binding, to `exchange`."""
    flags = _DURABLE | _AUTO_DELETE | _INTERNAL
    declare = _call(spec.Exchange.Declare, "Bssox", 0, name, "fanout", flags, b"")
    return [declare, bind_exchange(exchange, name)]


def find_exchange(name: str) -> AmqpCall:
    """Declare an exchange passively."""
    return _call(spec.Exchange.Declare, "Bssox", 0, name, "", _PASSIVE, b"")


def delete_exchange(name: str) -> AmqpCall:
    """Delete an exchange, if nothing is bound to it."""
    return _call(spec.Exchange.Delete, "Bsbb", 0, name, True, False)


def declare_queue(name: str, arguments: Mapping[str, Any], *, exclusive: bool) -> AmqpCall:
    """Declare a queue, which is durable unless it is exclusive."""
    flags = _EXCLUSIVE if exclusive else _DURABLE
    return _call(spec.Queue.Declare, "Bsox", 0, name, flags, encode_table(arguments))


def find_queue(name: str) -> AmqpCall:
    """Declare a queue passively."""
    return _call(spec.Queue.Declare, "Bsox", 0, name, _PASSIVE, b"")


def bind_queue(queue: str, exchange: str, key: str, arguments: Mapping[str, Any]) -> AmqpCall:
    """Bind a queue. It asks for no reply, so that a thousand bindings wake this process once."""
    call = _call(spec.Queue.Bind, "Bsssbx", 0, queue, exchange, key, True, encode_table(arguments))
    return AmqpCall(call.method, nowait=True)


def unbind_queue(queue: str, exchange: str, key: str) -> AmqpCall:
    """Remove a binding that has no arguments."""
    return _call(spec.Queue.Unbind, "Bsssx", 0, queue, exchange, key, encode_table({}))


def unbind_exchange(destination: str, source: str, key: str) -> AmqpCall:
    """Remove a binding between exchanges that has no arguments."""
    return _call(spec.Exchange.Unbind, "Bsssbx", 0, destination, source, key, False, b"")


def delete_queue(name: str) -> AmqpCall:
    """Delete a queue with its messages. RabbitMQ does not mind if it is missing."""
    return _call(spec.Queue.Delete, "Bso", 0, name, 0)


def qos(window: int) -> AmqpCall:
    """Set the prefetch of each consumer that starts later on this channel."""
    return _call(spec.Basic.Qos, "lBb", 0, min(window, 65535), False)


def consume(queue: str, tag: str, arguments: Mapping[str, Any], *, acks: bool = True) -> AmqpCall:
    """Start a consumer, with manual acks or with none."""
    flags = 0 if acks else _NO_ACK
    return _call(spec.Basic.Consume, "Bssox", 0, queue, tag, flags, encode_table(arguments))


def consume_nothing(queue: str, tag: str) -> AmqpCall:
    """Start a consumer with no credit, on RabbitMQ 3. That ignores a credit of under 64 bits."""
    credit = short("credit") + struct.pack(">cq", b"l", 0) + encode_table({"drain": False})
    table = short("x-credit") + _sized(b"F", credit)
    return _call(spec.Basic.Consume, "Bssox", 0, queue, tag, 0, table)


def get(queue: str) -> AmqpCall:
    """Take the message at the head of a queue, with a manual ack."""
    return _call(spec.Basic.Get, "Bsb", 0, queue, False)


def cancel(tag: str) -> AmqpCall:
    """Cancel a consumer. What it was given stays unsettled."""
    return _call(spec.Basic.Cancel, "sb", tag, False)


def consume_exclusively(queue: str) -> AmqpCall:
    """Start a consumer with manual acks, which is refused unless it is the queue's only one."""
    return _call(spec.Basic.Consume, "Bssbbbbx", 0, queue, "", False, False, True, False, b"")

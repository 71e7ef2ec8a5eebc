"""Frames, and the methods that the bus calls. py-amqp marshals all but those sent per event."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from amqp import spec
from amqp.serialization import dumps

from eventbus.transports._amqp_limits import Malformed
from eventbus.transports.amqp import _tables

if TYPE_CHECKING:
    from collections.abc import Mapping

METHOD, HEADER, BODY, BEAT = 1, 2, 3, 8
END = b"\xce"
OVERHEAD = 8
"""What a frame adds to its payload."""
HEAD = struct.Struct(">BHI")
HEARTBEAT = HEAD.pack(BEAT, 0, 0) + END

_SETTLEMENT = struct.Struct(">BHIHHQBc")


def _code(signature: tuple[int, int]) -> bytes:
    return struct.pack(">HH", *signature)


CONNECTION_CLOSE = _code(spec.Connection.Close)
CONNECTION_CLOSE_OK = _code(spec.Connection.CloseOk)
BLOCKED = _code(spec.Connection.Blocked)
UNBLOCKED = _code(spec.Connection.Unblocked)
CHANNEL_CLOSE = _code(spec.Channel.Close)
CHANNEL_CLOSE_OK = _code(spec.Channel.CloseOk)
QUEUE_DECLARE_OK = _code(spec.Queue.DeclareOk)
PUBLISH = _code(spec.Basic.Publish)
DELIVER = _code(spec.Basic.Deliver)
RETURN = _code(spec.Basic.Return)
GET_OK = _code(spec.Basic.GetOk)
ACK = _code(spec.Basic.Ack)
NACK = _code(spec.Basic.Nack)
CANCEL = _code(spec.Basic.Cancel)


class CloseReason(NamedTuple):
    """Why the broker closed a channel or a connection, in its words."""

    code: int
    text: str

    @classmethod
    def of(cls, method: bytes) -> CloseReason:
        """From a close or a return."""
        return cls(int.from_bytes(method[4:6]), texts(method, 6, 1)[0].decode(errors="replace"))


class AmqpCall(NamedTuple):
    """A method that the broker answers."""

    method: bytes
    excused: str | None = None
    """A regular expression for the text of a fault that does no harm."""
    silent: bool = False
    """True if it is not answered after all. An answered call must follow, and no excused one."""


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    """One whole frame."""
    return HEAD.pack(kind, channel, len(payload)) + payload + END


def texts(method: bytes, at: int, count: int) -> list[bytes]:
    """The short strings that follow each other from `at`. Raises `Malformed`."""
    found = []
    for _ in range(count):
        if at >= len(method) or (end := at + 1 + method[at]) > len(method):
            raise Malformed("a method is cut short")
        found.append(method[at + 1 : end])
        at = end
    return found


def waiting(replies: list[bytes]) -> int:
    """How many ready messages the queues that were declared hold, in all."""
    return sum(int.from_bytes(reply[-8:-4]) for reply in replies if reply[:4] == QUEUE_DECLARE_OK)


def ack(channel: int, tag: int, *, multiple: bool = False) -> bytes:
    """A whole frame."""
    return _SETTLEMENT.pack(METHOD, channel, 13, 60, 80, tag, multiple, END)


def reject(channel: int, tag: int, *, requeue: bool) -> bytes:
    """A whole frame."""
    return _SETTLEMENT.pack(METHOD, channel, 13, 60, 90, tag, requeue, END)


def _call(signature: tuple[int, int], layout: str, *values: object) -> AmqpCall:
    # A table is laid out as a byte array is, so `x` takes the ones that `_tables` encodes.
    return AmqpCall(_code(signature) + dumps(layout, values))


GOODBYE = _call(spec.Connection.Close, "BsBB", 200, "", 0, 0)
OPEN = _call(spec.Channel.Open, "s", "")
CLOSE = _call(spec.Channel.Close, "BsBB", 200, "", 0, 0)
CONFIRM = _call(spec.Confirm.Select, "b", False)
SYNC = _call(spec.Basic.Qos, "lBb", 0, 1, False)
"""Does nothing to consumers that exist, and is answered after all calls before it."""


def declare_exchange(name: str, kind: str, *, canary: bool = False) -> AmqpCall:
    """Durable. A canary takes no publishes, and goes with its last binding."""
    flags = (False, True, canary, canary, False)
    return _call(spec.Exchange.Declare, "Bssbbbbbx", 0, name, kind, *flags, b"")


def find_exchange(name: str) -> AmqpCall:
    """A passive declare."""
    return _call(spec.Exchange.Declare, "Bssox", 0, name, "", 1, b"")


def delete_exchange(name: str) -> AmqpCall:
    """Only if nothing is bound to it."""
    return _call(spec.Exchange.Delete, "Bsbb", 0, name, True, False)


def bind_exchange(queue_spec: str, destination: str) -> AmqpCall:
    """With an empty key."""
    return _call(spec.Exchange.Bind, "Bsssbx", 0, destination, queue_spec, "", False, b"")


def declare_queue(name: str, arguments: Mapping[str, Any], *, exclusive: bool) -> AmqpCall:
    """Durable unless it is exclusive."""
    flags = (False, not exclusive, exclusive, False, False)
    return _call(spec.Queue.Declare, "Bsbbbbbx", 0, name, *flags, _tables.encode(arguments))


def find_queue(name: str) -> AmqpCall:
    """A passive declare."""
    return _call(spec.Queue.Declare, "Bsox", 0, name, 1, b"")


def bind_queue(queue: str, exchange: str, key: str, arguments: Mapping[str, Any]) -> AmqpCall:
    """Silent, so that a thousand of them wake this process once. Binding twice does no harm."""
    table = _tables.encode(arguments)
    call = _call(spec.Queue.Bind, "Bsssbx", 0, queue, exchange, key, True, table)
    return AmqpCall(call.method, silent=True)


def delete_queue(name: str) -> AmqpCall:
    """With its messages. RabbitMQ does not mind if it is missing."""
    return _call(spec.Queue.Delete, "Bso", 0, name, 0)


def qos(window: int) -> AmqpCall:
    """The window of each consumer that starts later on this channel."""
    return _call(spec.Basic.Qos, "lBb", 0, min(window, 65535), False)


def consume(queue: str, tag: str, arguments: Mapping[str, Any]) -> AmqpCall:
    """With acks."""
    return _call(spec.Basic.Consume, "Bssox", 0, queue, tag, 0, _tables.encode(arguments))


def cancel(tag: str) -> AmqpCall:
    """What the consumer was given stays unsettled."""
    return _call(spec.Basic.Cancel, "sb", tag, False)


def get(queue: str) -> AmqpCall:
    """One message, to be settled."""
    return _call(spec.Basic.Get, "Bsb", 0, queue, False)

"""What the bus carries, where it sends it and where it takes it from, on any transport."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import msgspec
from pyrsistent import pmap

if TYPE_CHECKING:
    from pyrsistent.typing import PMap

    from actors.ports import ChannelHandle
    from actors.promise import Promise

EMPTY: PMap[str, Any] = pmap()
"""Shared by all messages without headers: hot paths test `headers is EMPTY`."""

Overflow: TypeAlias = Literal["block", "drop_oldest", "dead_letter"]
Reason: TypeAlias = Literal[
    "failed", "rejected", "undecodable", "unmatched", "timeout", "overflow", "refused"
]


class Value(msgspec.Struct, frozen=True):
    """For what is made or read for every event: several times quicker than a `NamedTuple`."""

    def _replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


class Message(Value, frozen=True, gc=False):
    """One event, encoded. Bytes cannot refer back to it, so the collector need not see it."""

    topic: str
    """In the dotted spelling; a routing key or a queue's name where there is no topic."""
    body: Any
    """Bytes, or in an `ObjectMessage` the object itself, under the reference codec."""
    content_type: str | None = None
    id: str | None = None
    time: float | None = None
    """Seconds since the epoch."""
    headers: PMap[str, Any] = EMPTY
    correlation_id: str | None = None
    reply_to: str | None = None
    persist: bool = True
    expires: float | None = None
    """A deadline on `time.monotonic`."""
    retain: bool = False
    attempt: int = 0
    """0 for an original. A retry or a replay says here which attempt it is for."""
    content_encoding: str | None = None


class ObjectMessage(Message, frozen=True, gc=True):
    """A message whose body is the application's own object, which may come to refer to it."""


class Binding(NamedTuple):
    """Which events a source collects."""

    key: str
    """A dotted pattern, or the key for a named exchange."""
    exchange: ToExchange | None = None
    """None stands for the bus's own topic space."""
    match: PMap[str, Any] = EMPTY


class QueueSpec(NamedTuple):
    """A queue or session to take events from."""

    kind: Literal["transient", "group", "queue", "replies"]
    name: str
    """The group's or queue's name; the subscription's if transient; the address for replies."""
    bindings: tuple[Binding, ...] = ()
    limit: int | None = None
    max_bytes: int | None = None
    overflow: Overflow | None = None
    """What happens to the oldest event past a limit. None only where no limit was asked for."""
    owned: bool = True
    """False for somebody else's queue: nothing is declared for it."""
    arguments: PMap[str, Any] = EMPTY
    consume: bool = True
    """False to declare it and take nothing."""
    dead: bool = False
    """True to take its dead letters in place of its events."""
    prefetch: int = 1000
    """The largest window that will be asked for, for protocols that fix it when they connect."""
    retained: bool = True
    member: int = 0
    """Tells apart the subscriptions of one bus that share a group: 0, 1, 2 and so on."""
    delays: tuple[float, ...] = ()
    """Every `ToRetry.step` that may be used with it."""

    @property
    def dedicated(self) -> bool:
        """Whether it outlives its consumer, and hands out again what was not settled."""
        return self.kind in ("group", "queue")


class ToTopic(NamedTuple):
    """To everything whose pattern matches the message's topic."""


class ToExchange(NamedTuple):
    """To a named exchange, with the message's topic as the routing key."""

    name: str
    type: Literal["direct", "fanout", "topic", "headers"]


class ToQueue(NamedTuple):
    """To one queue, declared first if it is owned. The message keeps its own topic."""

    queue: QueueSpec


class ToRetry(NamedTuple):
    """Back to one dedicated source alone, after `delay` seconds."""

    queue: QueueSpec
    delay: float
    step: float
    """The delay before jitter: one of `queue.delays`."""


class ToDead(NamedTuple):
    """Among the dead letters of one dedicated source."""

    queue: QueueSpec


class ToReply(NamedTuple):
    """To a request's `reply_to`, as it stands. Nobody listening there is no failure."""

    address: str


Target: TypeAlias = ToTopic | ToExchange | ToQueue | ToRetry | ToDead | ToReply
"""Tuples compare by content alone, so tell these apart by type."""

TOPIC = ToTopic()


class Outgoing(Value, frozen=True):
    """A message on its way to a broker."""

    target: Target
    message: Message
    promise: Promise
    mandatory: bool = False
    spool: bool = False
    """Whether an outbox's store may answer for it in place of the broker."""


class DeadLetterCause(NamedTuple):
    """Why an event becomes a dead letter."""

    reason: Reason
    error: str


class Delivery(Value, frozen=True):
    """A message from a broker, which waits to be settled on the channel that it came by."""

    handle: ChannelHandle
    tag: int
    """Counts up from 1 on each channel."""
    message: Message
    redelivered: bool = False
    retained: bool = False
    cause: DeadLetterCause | None = None
    """Set by a transport on what must go straight to the dead letters."""


class Failure(NamedTuple):
    """Why a message did not become safe."""

    kind: Literal["refused", "unroutable", "too_large", "expired", "lost", "store", "closed"]
    text: str

"""The frozen values that the bus carries: messages, queues, targets, deliveries and rows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextvars import Context
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import msgspec
from pyrsistent import pmap
from pyrsistent.typing import PMap

from actors.promise import Promise
from actors.supervision import Ref

EMPTY: PMap[str, Any] = pmap()
"""Shared by all messages without headers: hot paths test `headers is EMPTY`."""

Overflow: TypeAlias = Literal["block", "drop_oldest", "dead_letter"]
Reason: TypeAlias = Literal[
    "failed", "rejected", "undecodable", "unmatched", "timeout", "overflow", "refused", "crashed"
]


class Value(msgspec.Struct, frozen=True):
    """The base of values that are made for every event. It builds quicker than a `NamedTuple`."""

    def _replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


class Properties(Value, frozen=True, gc=False):
    """The message properties that are rarely set, kept apart so that most messages share one."""

    priority: int | None = None
    type: str | None = None
    app_id: str | None = None
    user_id: str | None = None
    """The publisher's login, as the broker saw it. A copy keeps it only under the same login."""
    native: bytes | None = None
    """Fields that only the message's own protocol can express. Others pass them on unread."""
    due: float | None = None
    """The end of the delay that the event was published with, in seconds since the epoch."""
    key: str | None = None
    """The key by which a partitioned group keeps events in order."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "NO_PROPERTIES" if self is NO_PROPERTIES else super().__reduce__()


NO_PROPERTIES = Properties()
"""Shared by all messages without any: hot paths test `properties is NO_PROPERTIES`."""


class Message(Value, frozen=True, gc=False):
    """One encoded event. It is in no reference cycle, so the garbage collector skips it."""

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
    properties: Properties = NO_PROPERTIES


class ObjectMessage(Message, frozen=True, gc=True):
    """A message whose body is the application's own object, and so may be in a reference cycle."""


class Binding(NamedTuple):
    """A rule that says which events a queue collects."""

    key: str
    """A dotted pattern, or the key for a named exchange."""
    exchange: ToExchange | None = None
    """None stands for the bus's own topic space."""
    match: PMap[str, Any] = EMPTY


class QueueSpec(NamedTuple):
    """Describes a queue, or an MQTT session, that collects events."""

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
    """False to declare the queue and take nothing from it."""
    dead: bool = False
    """True to consume the queue's dead letters in place of its events."""
    prefetch: int = 1000
    """The largest window that will be asked for, for protocols that fix it when they connect."""
    retained: bool = True
    member: int = 0
    """Tells apart the subscriptions of one bus that share a group: 0, 1, 2 and so on."""
    delays: tuple[float, ...] = ()
    """Every `ToRetry.step` that may be used with this queue."""
    partitions: int | None = None
    """How many partitions a group has."""
    partition: int | None = None
    """The partition to take from. None for the channel that joins the group as a member."""

    @property
    def dedicated(self) -> bool:
        """Whether the queue outlives its consumer, and redelivers what was not settled."""
        return self.kind in ("group", "queue")

    @property
    def rebinds(self) -> bool:
        """Whether the queue opens with no bindings, and follows its subscription's `patterns`."""
        return self.kind == "transient" and not self.bindings


class ToTopic(NamedTuple):
    """A target: everything whose pattern matches the message's topic."""


class ToExchange(NamedTuple):
    """A target: a named exchange, with the message's topic as the routing key."""

    name: str
    type: str


class ToQueue(NamedTuple):
    """A target: one queue, declared first if it is owned. The message keeps its own topic."""

    queue: QueueSpec


class ToRetry(NamedTuple):
    """A target: back to one dedicated queue alone, after `delay` seconds."""

    queue: QueueSpec
    delay: float
    step: float | None
    """The delay before jitter: one of `queue.delays`. None if the handler has chosen the delay."""

    @property
    def deferred(self) -> bool:
        """Whether the handler has chosen the delay, so that no retry queue exists for it."""
        return self.step is None


class ToDead(NamedTuple):
    """A target: the dead letters of one dedicated queue."""

    queue: QueueSpec


class ToReply(NamedTuple):
    """A target: a request's `reply_to`, as it stands. Nobody listening there is no failure."""

    address: str


class Delayed(NamedTuple):
    """A target: `target`, at a time in seconds since the epoch. The event is routed only then."""

    target: ToTopic | ToExchange | ToQueue
    due: float
    replace: bool = False
    """Whether the event replaces the delayed events that have its id."""
    scope: str = ""
    """In a database, which buses can cancel or replace the event."""


Target: TypeAlias = ToTopic | ToExchange | ToQueue | ToRetry | ToDead | ToReply | Delayed
"""Tuples compare by content alone, so tell these apart by type."""

TOPIC = ToTopic()


def undelayed(target: Target) -> Target:
    """The target that an event reaches after any delay."""
    return target.target if isinstance(target, Delayed) else target


class Outgoing(Value, frozen=True):
    """A message on its way to a broker."""

    target: Target
    message: Message
    promise: Promise
    mandatory: bool = False
    spool: bool = False
    """Whether the event is written to the store, and is safe there before any broker has it."""


class Caught(NamedTuple):
    """An exception from the application's code, for the log."""

    exception: BaseException
    variables: Context
    """The context variables of its call, such as the trace. Only copies of it are entered."""


class DeadLetterCause(NamedTuple):
    """Why an attempt has failed, and so why its event may become a dead letter."""

    reason: Reason
    error: str
    error_type: str | None = None
    """The name of the exception's class, if one was raised."""
    caught: Caught | None = None
    traceback: str | None = None
    """Only after a last attempt. A worker formats it, since that runs the application's code."""


class Capabilities(NamedTuple):
    """What can be done with the deliveries of one channel. The defaults suit a transient queue."""

    redelivers: bool = False
    """Deliveries that are unsettled when the channel ends are delivered again."""
    requeue: bool = False
    """A delivery can be handed back while the channel stays open."""
    parking: bool = False
    """A retry can wait in the retry store, outside the prefetch window."""
    dead_letter_target: Literal["memory", "retry_store", "owner", "none"] = "memory"
    """Where an event goes after its last failure. "none" is for dead letters, which stay put."""
    retry_store: tuple[str, QueueSpec] | None = None
    """The broker to which retries and dead letters are published, and for which queue."""
    keyed: bool = False
    """The subscription orders events by key, so order matters more than a prompt start."""
    manual: bool = False
    """The application settles by hand."""
    pulled: bool = False
    """The application takes events when it likes, perhaps only after it has published them all."""
    counts_returns: bool = False
    """The broker gives up on a delivery that is handed back often, so a nack stays in memory."""
    ack_span: float = math.inf
    """How many deliveries can come, counting from the oldest unsettled one.

    This is finite only where acks must keep their order.
    """
    usual_spans: frozenset[int] = frozenset()
    """Common limits on unacked events that a broker does not announce, to explain a stall."""


class Origin(Value, frozen=True, eq=False):
    """Where deliveries come from: one incarnation of a Channel, by which origins are compared."""

    broker: str
    queue: QueueSpec | None
    """What the Channel consumes or declares; None for the one that publishes."""
    channel: Ref | None
    capabilities: Capabilities = Capabilities()

    @property
    def holds_dead_letters(self) -> bool:
        """Whether its deliveries are dead letters already, which can fail no further."""
        return self.capabilities.dead_letter_target == "none"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.channel is other.channel

    def __ne__(self, other: object) -> bool:
        return not self == other  # A struct's own would compare by identity.

    def __hash__(self) -> int:
        return id(self.channel)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "NOWHERE" if self is NOWHERE else super().__reduce__()


NOWHERE = Origin("", None, None)
"""The origin of a delivery that no broker waits for."""


class Delivery(Value, frozen=True):
    """A message from a broker, which must be settled on the channel that it came by."""

    origin: Origin
    tag: int
    """Counts up from 1 on each channel."""
    message: Message
    redelivered: bool = False
    exchange: str | None = None
    """The exchange that the broker says it came through. The default one's name is empty."""
    retained: bool = False
    cause: DeadLetterCause | None = None
    """Why the delivery must go straight to the dead letters, if it must."""
    key: Hashable = None
    """What the subscription's `key` function returned for the event."""
    unwrapped: Message | None = None
    """The message inside, where its id and reply address travel in an envelope."""
    envelope: Message | None = None
    """Only in an `Event`'s delivery: the CloudEvent that `message` was taken out of."""
    fence: tuple[str | None, str] | None = None
    """The database, and the token of the partition's lease there, which a commit checks."""
    key_failure: DeadLetterCause | None = None
    """Why the event's key could not be found. `key` is then a unique placeholder."""

    @property
    def size(self) -> int:
        """The size of the body in bytes; 0 for an object that is handed over by reference."""
        body = self.message.body
        return len(body) if type(body) is bytes else 0


class MatchedDelivery(Delivery, frozen=True):
    """A delivery from a broker that may send one copy for each pattern of a queue that rebinds."""

    patterns: tuple[str, ...] = ()
    """The patterns that this copy is for."""

    @classmethod
    def of(cls, delivery: Delivery, patterns: tuple[str, ...]) -> MatchedDelivery:
        """The same delivery, for these patterns alone."""
        return cls(**msgspec.structs.asdict(delivery), patterns=patterns)


Job: TypeAlias = tuple[int, Delivery]
"""One attempt at a delivery, with the serial by which its subscription knows the attempt."""


class GroupMember(NamedTuple):
    """One subscription to a partitioned group, as the broker describes it to the members."""

    name: str
    active: bool = True
    """Whether the member takes a share of the partitions. A paused or stopping one does not."""
    held: frozenset[int] = frozenset()
    """The partitions whose locks the member has."""


class Row(Value, frozen=True):
    """A stored event. The owner of a stored queue numbers its rows, upwards from 1."""

    seq: int
    message: Message
    target: Target | None = None
    """For an event that waits for its broker, the target that it was published to."""
    mandatory: bool = False
    due: float | None = None
    """When a parked retry is due, on `time.monotonic`."""


class Change(NamedTuple):
    """Changes to the store that happen together or not at all, in the order of these fields."""

    clear: tuple[str, ...] = ()
    put: tuple[tuple[str, tuple[Row, ...]], ...] = ()
    remove: tuple[tuple[str, tuple[int, ...]], ...] = ()
    notes: tuple[tuple[str, QueueSpec | None], ...] = ()
    """Dedicated queues to remember by name, or with None to forget."""


class TransportFeatures(NamedTuple):
    """What a transport can do. The bus asks this, and never which transport it is."""

    system: str
    """The value of `messaging.system` in telemetry."""
    requeue: bool = True
    """A delivery can be handed back while its channel stays open."""
    ordered_acks: bool = False
    """Acks must go out in the order of arrival."""
    parking: bool = True
    """The transport can send to a `ToRetry` target."""
    dead_letters: bool = True
    """The transport can send to `ToDead`. If not, a last failure is rejected to the broker."""
    prefers_store: bool = False
    """Where there is a store, retries and dead letters are kept there."""
    in_process: bool = False
    """The queues are in this process, and events are routed on the publisher's own thread."""
    database: str | None = None
    """If transactions can write to the queues, a name that tells their tables from all others."""
    delays: bool = False
    """The transport can send to a `Delayed` target, with no database."""
    counts: bool = True
    """The broker may be able to tell how many events wait."""
    partitions: bool = False
    """The transport supports partitioned groups."""
    routing_keys: bool = False
    """Spans have the `rabbitmq` attributes, and a queue is reached through the default exchange."""
    topic_filters: bool = False
    """In spans, topics have slashes. A publish is named after its broker, a consumer its filter."""
    settles_all: bool = True
    """Every event is acknowledged. If not, only persistent ones are, and have a settle span."""

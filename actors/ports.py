"""The ports that a transport must offer. The actors know a transport by these alone."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import msgspec

from actors import headers
from actors.messages import Acks, ChannelHandle
from actors.model import Message, Outgoing, QueueSpec, TransportFeatures
from actors.promise import Failure, Promise
from actors.store import StoreClient
from actors.supervision import Backoff, Setback

UNBOUNDED = 1 << 60
"""A `reserve` with which a producer accepts an event whatever room it has."""
EVENT_BYTES = 5 << 10
"""The size up to which a body counts as small.

A producer's bound of N events is also a bound of N times this many bytes, so a producer need count
the bytes of larger bodies only.
"""


class Outage(Setback):
    """The broker or the network has gone away. The bus tries again soon, and for ever."""

    backoff = Backoff(first=0.05, most=2.0)


class TopologyLost(Outage):
    """An exchange is gone, and its bindings with it: every consumer on this broker binds again."""


class Poisoned(Outage):
    """The broker hung up over something that was published. The publisher finds out what."""

    backoff = Backoff(first=0.002, most=2.0)
    _is_progress = True


class PartitionTaken(Outage):
    """Another member has the lock of the partition that a channel was to take from."""


class Refusal(Setback):
    """The broker said no: a password, a permission, a mismatched queue. Tried again slowly."""

    backoff = Backoff(first=4.0, most=15.0)


class LoginRefusal(Refusal):
    """The broker said no to the login itself: to its credentials, or to its virtual host."""


class Wait(NamedTuple):
    """What a driver waits for until its next turn. A message to its Connection ends the wait."""

    timeout: float | None
    read: bool = True
    write: bool = False


class DriverListener(Protocol):
    """The Connection actor, as its driver sees it. Thread-safe."""

    def wake(self) -> None:
        """Ask for a call of the driver's `turn`."""

    def set_blocked(self, why: str | None) -> None:
        """Say why the connection is up but not ready (an alarm), or None when that ends."""

    def dropped(self, count: int, reason: str) -> None:
        """Count events that the transport had to drop."""

    def warn(self, counter: str, text: str) -> None:
        """Log a warning about the broker, and count it in the connection's status."""


class ConnectionDriver(Protocol):
    """Speaks the protocol of one connection, on its Connection actor's thread. Never used twice.

    Only `connect` and `disconnect` may block. Any method may raise a `Setback`, which ends the
    connection and all its channels; any other exception is a bug. Calls about a channel that has
    ended are ignored. Text in setbacks and failures is shown to users, so it holds no secret.
    """

    def connect(self) -> str:
        """Try each host once, in order, reading secrets anew. Returns the host that it reached."""

    def abort(self) -> None:
        """From any thread: make a blocked `connect` or `disconnect` end at once."""

    def fileno(self) -> int | None:
        """The socket to wait on, once connected. None if there is none."""

    def turn(self) -> Wait:
        """Read what is there, keep the heartbeat, and write what the calls below have queued."""

    def open(self, handle: ChannelHandle) -> None:
        """Open a channel. Answered by `handle.opened` or `handle.ended`.

        For a partitioned group, the channel with no `partition` joins as a member, active unless
        its window is 0, and is told `handle.members`. One with a `partition` has that partition's
        lock until it is closed, and gets first, in order, what an earlier owner left unsettled.
        """

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        """Send the events in order, numbered from `first`, each once its target is declared.

        Each number is answered by `handle.confirm` or `handle.decline`, in any order. The driver
        leaves the promises alone. A `ToRetry`, `ToDead` or `ToQueue` that reaches no queue is never
        confirmed.
        """

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        """Pass on settlements, in the order of the fields of `acks`."""

    def resize(self, handle: ChannelHandle, window: int) -> None:
        """Change how many unsettled deliveries the channel takes, as nearly as the protocol can.

        At 0 the broker keeps its events, or gives them to other members. The channel stays open.
        While it holds more than a window above 0, a driver that finds other consumers on the
        queue calls `handle.shared`, at least once a second.
        """

    def count_members(self, handle: ChannelHandle) -> None:
        """Look for other consumers of an open channel's queue. Answered by `handle.counted`."""

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        """Add or remove one pattern of an open queue that rebinds, and disturb none of the others.

        Answered by `handle.bound`, before which there is no further call for that channel.
        """

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        """Close a channel: what is unsettled goes back, a transient queue is removed, a dedicated
        one keeps collecting. Answered by `handle.ended()` once the broker has done so.

        With `last_tag`, the Channel has crashed, and later deliveries reached no subscription.
        """

    def probe(self, answer: Callable[[float | None], None]) -> None:
        """Make a round trip, so that what the broker had ready has been delivered.

        Then answer when more is due, on `time.monotonic`: 0 if events wait now, infinity if they
        wait only for a channel whose window is 0, None if there are none or it cannot be known.
        """

    def disconnect(self, *, graceful: bool) -> None:
        """Release everything, after any failure too. If `graceful`, first write what is queued
        and close the connection properly, within a second. Never raises.
        """


class Producer(Protocol):
    """Takes the events that are published to one broker. Thread-safe.

    It is a `PublishBuffer` for a remote broker, and a `MemoryProducer` in this process. The methods
    that do nothing here matter to only one of the two.
    """

    down: bool = False
    """Whether the broker is known to be away."""
    routing_locks: Sequence[threading.RLock] = ()
    """The locks under which the producer routes events on the caller's thread, if it does."""

    @property
    def pending(self) -> int:
        """How many accepted events the broker has not confirmed."""

    @property
    def overflowed(self) -> int:
        """How many events the producer's own full queues have moved to their dead letters."""
        return 0

    def offer(self, message: Message) -> bool:
        """Make an event for a topic safe at once, if that is quicker than `put`. Never blocks."""
        return False

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        """Accept an event if there is room, and resolve its promise now or later. Never blocks.

        `reserve` allows that many events past the usual bound. Only handlers have a reserve.
        """

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        """Block until `put` would accept the event. Returns False if `timeout` passes first."""

    def unread_queue(self, outgoing: Outgoing) -> str | None:
        """The name of a queue of the producer's own that has no room for this, and no consumer."""
        return None

    def waits_for_store(self, outgoing: Outgoing) -> bool:
        """Whether the producer would put this event in the store, and that has no room for it."""
        return False

    def drains_store(self) -> bool:
        """Whether most events in the producer's own stored queues have a consumer."""
        return False

    def flush(self, promise: Promise, *, final: bool = False) -> None:
        """Resolve the promise once everything accepted so far is confirmed or has failed.

        A `final` flush also ends when the broker is away, and the store has all that persists.
        """

    def expect(self, key: str, queue: QueueSpec, /) -> None:
        """Events accepted from now on must reach this consumer, whose channel has yet to open."""

    def rebind(self, key: str, patterns: Sequence[str], /) -> None:
        """Give a consumer's queue these patterns. Only a producer that routes needs to know."""
        return

    def admit(self, key: str) -> None:
        """Stop holding events back for a consumer, since its queue is bound or was refused."""
        return

    def hold(self, key: str) -> None:
        """Hold events back for a consumer again, until its queue is bound anew."""
        return

    def forget(self, key: str) -> None:
        """Stop expecting a consumer, which is being unsubscribed."""

    def shed(self) -> None:
        """Make room by dropping events that other brokers have confirmed."""
        return

    def recover(self) -> None:
        """Free this thread's locks and wake the actors, after a signal handler raised in a call."""
        return

    def open(self, store: StoreClient | None, /) -> None:
        """Get ready for events as the bus starts, perhaps not for the first time."""

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        """The bus has stopped. Fail and return what is neither confirmed nor stored."""


class Delete(NamedTuple):
    """Remove a dedicated queue with its events, retries and dead letters. The result is 0."""

    queue: QueueSpec


class LetterFilter(NamedTuple):
    """Selects the dead letters that meet all of its conditions. By default it selects all."""

    ids: frozenset[str | None] | None = None
    reason: str | None = None
    error: str | None = None
    """Text that the error contains."""
    since: float | None = None
    """The earliest time, in seconds since the epoch. A letter with no time is not selected."""

    def matches(self, letter: Message) -> bool:
        """Whether the filter selects a dead letter, as `headers.as_dead` makes them."""
        return (
            (self.ids is None or letter.id in self.ids)
            and (self.reason is None or self.reason == headers.reason_of(letter))
            and (self.error is None or self.error in headers.error_of(letter))
            and (
                self.since is None
                or ((at := headers.time_of(letter)) is not None and at >= self.since)
            )
        )


ALL_LETTERS = LetterFilter()


class ListDead(NamedTuple):
    """List the oldest dead letters, as `headers.as_dead` makes them, and leave them in order."""

    queue: QueueSpec
    limit: int
    only: LetterFilter = ALL_LETTERS


class MoveDead(NamedTuple):
    """Discard the dead letters that are there now, or replay them. The result is how many.

    A replay (`headers.replayed`) goes to the letter's queue alone, and is safe before the letter is
    removed.
    """

    queue: QueueSpec
    action: Literal["replay", "discard"]
    only: LetterFilter


class Unbind(NamedTuple):
    """Stop a dedicated queue collecting a dotted pattern, if it does. The result is 0.

    Raises `LookupError` if there is no such queue.
    """

    queue: QueueSpec
    pattern: str


class QueueInfo(msgspec.Struct, frozen=True):
    """What a group or a queue holds at one moment. What its broker cannot tell is None."""

    name: str
    waiting: int | None = None
    """The events that no consumer has been handed yet."""
    retrying: int | None = None
    """The events that are parked until their next attempt."""
    dead: int | None = None
    consumers: int | None = None
    patterns: tuple[str, ...] | None = None
    """The patterns that the queue collects, sorted and in the dotted spelling."""
    oldest: float | None = None
    """The age in seconds of the first event that waits. None if none does."""

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        patterns = None if self.patterns is None else list(self.patterns)
        return msgspec.structs.asdict(self) | {"patterns": patterns}


class Inspect(NamedTuple):
    """Get a `QueueInfo` for each of these dedicated queues, unless it surely does not exist.

    This changes nothing, and uses one connection however many queues there are.
    """

    queues: tuple[QueueSpec, ...]
    """A queue that this bus consumes has `consume` set, and the `delays` of its retries."""
    survey: bool = False
    """Whether to add all others that the broker can list. A survey is repeated often, so it may
    rely on what an earlier one has found out about the layout."""


class CountDelayed(NamedTuple):
    """Count the delayed events that wait in a broker whose features have `delays`."""


AdminOperation: TypeAlias = Delete | ListDead | MoveDead | Unbind | Inspect | CountDelayed
"""An operation's queue may have nothing but a name, if this bus never declared it."""
AdminResult: TypeAlias = Sequence[Message] | Sequence[QueueInfo] | int


class CrashLog(Protocol):
    """Keeps crash counts for the events of dedicated queues, through the death of this process.

    An event is named by a fingerprint of 32 hex digits. One actor uses a log. Its methods block,
    for a few seconds at most, and raise a `Setback`: a `Refusal` if the queue has no place for it.
    """

    def read(self, queue: QueueSpec, /) -> Mapping[str, int]:
        """The last count that any member has written for each event, where that is above 0."""

    def write(self, queue: QueueSpec, counts: Mapping[str, int], /) -> None:
        """Set these counts, after all earlier ones. They are safe from a crash on return."""

    def close(self) -> None:
        """Release what the log holds open, as it has been idle. It may be used again."""


class Transport(Protocol):
    """The protocol and settings of one broker. Making one does no I/O and starts no thread."""

    @property
    def features(self) -> TransportFeatures:
        """What the transport can do."""

    @property
    def carries_properties(self) -> bool:
        """Whether ids, headers and content types travel beside the body."""

    def queue_problems(self, queue: QueueSpec, /) -> list[str]:
        """What the transport cannot promise about a queue: a sentence for each, with the fix."""

    def check(self, outgoing: Outgoing) -> None:
        """Raise `ConfigError`, `EncodeError` or `TooLarge` if an event cannot be sent as asked.

        This runs for every publish, on the caller's thread. An id, time or content type that
        cannot travel is no error here, since the bus sets those unasked.
        """

    def reply_address(self, token: str) -> str:
        """The name for a queue of replies, which is also the `reply_to` of requests."""

    def connection_name(self, queue: QueueSpec, /) -> str:
        """Which connection consumes this queue: "" for the shared one, or a name for its own."""

    def driver(self, listener: DriverListener, queue: QueueSpec | None, /) -> ConnectionDriver:
        """An unconnected driver: for publishing, or for the connection that consumes `queue`."""

    def lacks(self, queue: QueueSpec, /) -> bool:
        """Whether a queue surely does not exist, on a broker that would not refuse events for it.

        This may block, and raise a `Setback`.
        """

    def crash_log(self) -> CrashLog | None:
        """A new log that is kept on the broker, if the protocol has a place for one. No I/O."""

    def perform(self, operation: AdminOperation) -> AdminResult:
        """Do an operation on a connection of its own, blocking. Raises a `Setback` if it cannot."""


class BrokerClient(NamedTuple):
    """The live objects through which a bus uses one broker or connector."""

    name: str
    transport: Transport
    producer: Producer

    @property
    def in_process(self) -> bool:
        """Whether the broker's queues are in this process."""
        return self.transport.features.in_process

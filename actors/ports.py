"""What a transport and a store must offer. The actors know them by these shapes alone."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

from actors.messages import Confirmed, Declined, Delivered, Ended, Opened
from actors.model import Value
from actors.supervision import Backoff, Setback

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from actors.messages import Acks
    from actors.model import Delivery, Failure, Message, Outgoing, QueueSpec, Target
    from actors.promise import Promise


class Outage(Setback):
    """The broker or the link went away. Tried again soon and for ever."""

    backoff = Backoff(first=0.05, most=2.0)


class TopologyLost(Outage):
    """An exchange is gone, and its bindings with it: every consumer on this broker binds again."""


class Poisoned(Outage):
    """The broker hung up over something that was published. The publisher actor finds out what."""

    backoff = Backoff(first=0.002, most=2.0)


class Refusal(Setback):
    """The broker said no: a password, a permission, a mismatched queue. Tried again slowly."""

    backoff = Backoff(first=4.0, most=15.0)


class Capabilities(NamedTuple):
    """What can be done with the deliveries of one channel. The defaults suit a transient one."""

    redelivers: bool = False
    """What is unsettled when the channel ends comes again."""
    requeue: bool = False
    parking: bool = False
    dead_letter_target: Literal["memory", "keeper", "owner", "none"] = "memory"
    """Who takes a last failure. Dead letters themselves have none, and stay where they are."""
    retry_store: tuple[Producer, QueueSpec] | None = None
    """Where retries and dead letters are published, and for which source."""
    keyed: bool = False
    """Order matters more than a prompt start."""


class ChannelHandle:
    """One incarnation of a Channel, as a driver sees it. Its methods only tell that Channel."""

    __slots__ = ("_tell", "broker", "capabilities", "moving", "over", "queue", "reached", "window")

    def __init__(
        self, broker: str, queue: QueueSpec | None, window: int, tell: Callable[[object], None]
    ) -> None:
        self.broker = broker
        self.queue = queue
        """What it consumes or declares; None for the channel that publishes."""
        self.capabilities = Capabilities()
        """Its driver may narrow them, before the first delivery."""
        self.window = window
        """How many unsettled deliveries it takes at first. It may be 0."""
        self.moving: deque[None] = deque()
        """An item for each batch of deliveries or settlements that is between two actors."""
        self.over = False
        """Whether `ended` has been called."""
        self.reached: int | None = None
        """Once its Channel has ended: the last tag that it passed on to the Subscription."""
        self._tell = tell

    def opened(self) -> None:
        """All that it needs is declared and bound, and the broker has said so."""
        self._tell(Opened())

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """All that one read brought, in order. May come before `opened`."""
        self.moving.append(None)
        self._tell(Delivered(tuple(deliveries)))

    def confirm(self, numbers: Sequence[int]) -> None:
        """These publishes are safe, or were handed over if they do not persist."""
        self._tell(Confirmed(tuple(numbers)))

    def decline(self, number: int, failure: Failure) -> None:
        """This publish has failed for good, and the channel goes on."""
        self._tell(Declined(number, failure))

    def ended(self, cause: Setback | None = None) -> None:
        """The channel is over and the connection lives. No cause answers
        `ConnectionDriver.close`.
        """
        self.over = True
        self._tell(Ended(cause))


NOWHERE = ChannelHandle("", None, 0, lambda _: None)
"""The channel of a delivery that no broker waits for."""


class Wait(NamedTuple):
    """What a driver waits for until its next turn. A message to its Connection also ends the
    wait.
    """

    timeout: float | None
    read: bool = True
    write: bool = False


class DriverListener(Protocol):
    """The Connection actor, as its driver sees it. Safe from any thread."""

    def wake(self) -> None:
        """Ask for a turn."""

    def hindered(self, why: str | None) -> None:
        """Say why the connection is up but not ready (an alarm), or None when that ends."""

    def dropped(self, count: int, reason: str) -> None:
        """Count events that the transport had to drop."""


class ConnectionDriver(Protocol):
    """One connection, driven by one Connection actor on its thread. Never used twice.

    Only `connect` and `disconnect` may block. Any method may raise a `Setback`, which ends the
    connection and all its channels; any other exception is a bug. Calls about a channel that has
    ended
    are ignored. Text in setbacks and failures is shown to users, so it holds no secret.
    """

    def connect(self) -> str:
        """Try each host once, in order, reading secrets anew. Returns where it got through."""

    def abort(self) -> None:
        """From any thread: make a blocked `connect` or `disconnect` end at once."""

    def fileno(self) -> int | None:
        """The socket to wait on, once connected. None if there is none."""

    def turn(self) -> Wait:
        """Read what is there, keep the heartbeat, and write what the calls below have queued."""

    def open(self, handle: ChannelHandle) -> None:
        """Start a channel. Answered by `handle.opened` or `handle.ended`."""

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        """Send these in order, numbered from `first`, each once what it needs is declared.

        Each number is answered by `handle.confirm` or `handle.decline`, in any order. Promises are
        not
        the driver's to touch. `ToRetry`, `ToDead` and `ToQueue` copies that reach no queue are
        never
        confirmed.
        """

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        """Pass on settlements, in the order of the fields of `acks`."""

    def resize(self, handle: ChannelHandle, window: int) -> None:
        """Change how many unsettled deliveries the channel takes, as nearly as the protocol can.

        At 0 the broker keeps its events, or gives them to other members. The channel stays open.
        """

    def close(self, handle: ChannelHandle) -> None:
        """End a channel: what is unsettled goes back, a transient queue is removed, a dedicated one
        keeps collecting. Answered by `handle.ended()` once the broker has done so.
        """

    def probe(self, answer: Callable[[float | None], None]) -> None:
        """Make a round trip, so that what the broker had ready for these channels has been
        delivered.

        Then answer when more is due, on `time.monotonic`: 0 if events wait now, infinity if they
        wait only for a channel whose window is 0, None if there are none or it cannot be known.
        """

    def disconnect(self, *, graceful: bool) -> None:
        """Release everything, after any failure too. If `graceful`, first write what is queued
        and take leave, within a second. Never raises.
        """


class Producer(Protocol):
    """Where publishers hand over their events. Safe from any thread."""

    @property
    def pending(self) -> int:
        """How many accepted events the broker has not confirmed."""

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        """Accept it if there is room, and resolve its promise now or later. Never blocks.

        `reserve` lets it go that many events past the usual bound; `UNBOUNDED` is always accepted.
        """

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        """Block until `put` would accept it, for at most `timeout`. Returns whether it would."""

    def flush(self, promise: Promise) -> None:
        """Resolve the promise once everything accepted so far is confirmed or has failed."""

    def expect(self, key: str, queue: QueueSpec) -> None:
        """Events accepted from now on must reach this source, whose channel has yet to open."""

    def admit(self, key: str) -> None:
        """That source is bound, or refused: there is no more reason to wait for it."""

    def forget(self, key: str) -> None:
        """That source is being unsubscribed."""

    def open(self, store: StoreClient | None) -> None:
        """The bus starts, perhaps not for the first time."""

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        """The bus has stopped. Fail and return what is neither confirmed nor stored."""


UNBOUNDED = 1 << 60


class TransportFeatures(NamedTuple):
    """What a transport can do. The actors ask this, and never which transport it is."""

    system: str
    """Its `messaging.system` in telemetry."""
    requeue: bool = True
    """A delivery can be handed back while its channel stays open."""
    ordered_acks: bool = False
    """Acks must go out in the order of arrival."""
    parking: bool = True
    """It takes `ToRetry`."""
    dead_letters: bool = True
    """It takes `ToDead`. If not, a last failure is rejected to the broker."""
    prefers_store: bool = False
    """Where there is a store, retries and dead letters are kept there."""


class Delete(NamedTuple):
    """Remove a dedicated source with its events, retries and dead letters. Gives 0."""

    queue: QueueSpec


class ListDead(NamedTuple):
    """Gives the oldest dead letters, as `reserved_headers.as_dead` makes them, and leaves them in
    order.
    """

    queue: QueueSpec
    limit: int


class MoveDead(NamedTuple):
    """Discard the dead letters that are there now, or replay them (`reserved_headers.replayed`) to
    their
    source alone, each safe before it is removed. Gives how many.
    """

    queue: QueueSpec
    action: Literal["replay", "discard"]
    ids: frozenset[str] | None


AdminOperation: TypeAlias = Delete | ListDead | MoveDead
"""Its source may hold nothing but a name, if this bus never declared it."""


class Transport(Protocol):
    """One broker. Making one does no I/O and starts no thread."""

    @property
    def features(self) -> TransportFeatures:
        """What it can do."""

    def connection_name(self, queue: QueueSpec) -> str:
        """Which connection takes this source: "" for the shared one, or a name for its own."""

    def driver(self, host: DriverListener, queue: QueueSpec | None) -> ConnectionDriver:
        """An unconnected driver: for publishing, or for the lane that `queue` is the first of."""

    def perform(self, operation: AdminOperation) -> Sequence[Message] | int:
        """Do an admin operation on a connection of its own, blocking. Raises a `Setback` if it
        cannot.
        """


class Row(Value, frozen=True):
    """A stored event. Whoever owns a stored queue numbers its rows, upwards from 1."""

    seq: int
    message: Message
    target: Target | None = None
    """`ToTopic`, `ToExchange` or `ToQueue`, for an outbox."""
    mandatory: bool = False
    due: float | None = None
    """For a parked retry, on `time.monotonic`."""


class Change(NamedTuple):
    """Changes to the store that happen together or not at all, in the order of these fields."""

    clear: tuple[str, ...] = ()
    put: tuple[tuple[str, tuple[Row, ...]], ...] = ()
    remove: tuple[tuple[str, tuple[int, ...]], ...] = ()
    notes: tuple[tuple[str, QueueSpec | None], ...] = ()
    """Dedicated sources to remember by name, or with None to forget."""


class QueueStatistics(NamedTuple):
    """What a stored queue held when the store was opened."""

    rows: int = 0
    size: int = 0
    """The bodies' bytes."""
    last: int = 0
    """The highest `seq`."""


class Inventory(NamedTuple):
    """What the store held when it was opened."""

    statistics: Mapping[str, QueueStatistics]
    queues: Mapping[str, QueueSpec]


class Storage(Protocol):
    """A store file. After `open`, only the Store actor uses it. Errors name the file and a fix."""

    @property
    def room(self) -> int:
        """How many bytes are left under its limit. Cheap, and safe from any thread."""

    def open(self) -> Inventory:
        """Take the file for this process."""

    def commit(self, changes: Sequence[Change]) -> None:
        """Apply them in one transaction, synced to disk if any adds something."""

    def read(self, stored_queue: str, after: int, through: int, limit: int) -> Sequence[Row]:
        """The first rows with `after < seq <= through`: at most `limit`, and fewer if they are
        large, but at least one if there is one.
        """

    def close(self) -> None:
        """Release the file."""


class StoreClient(Protocol):
    """The Store actor, as others see it. Safe from any thread; nothing blocks.

    Requests are served in order. Callbacks run on the Store's thread and must not block.
    """

    @property
    def inventory(self) -> Inventory:
        """What the store held when the bus started."""

    def has_room(self, size: int) -> bool:
        """Whether a body of this size fits, beside those that are claimed."""

    def claim(self, size: int) -> int:
        """Count a body as on its way to the store. Returns the amount to pass to `write`."""

    def write(
        self, change: Change, done: Callable[[Failure | None], None] | None, claimed: int = 0
    ) -> None:
        """Commit a change, in a group with whatever else is waiting."""

    def read(
        self,
        stored_queue: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """As `Storage.read`, after all earlier writes."""

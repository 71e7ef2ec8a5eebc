"""What a transport and a store must offer. The actors know them by these shapes alone."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

from actors.messages import Confirmed, Declined, Delivered, Ended, Opened
from actors.supervision import Backoff, Setback
from actors.values import Value

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from actors.messages import Acks
    from actors.ticket import Ticket
    from actors.values import Delivery, Failure, Message, Outgoing, Source, Target


class Outage(Setback):
    """The broker or the link went away. Tried again soon and for ever."""

    backoff = Backoff(first=0.05, most=2.0)


class TopologyLost(Outage):
    """An exchange is gone, and its bindings with it: every consumer on this broker binds again."""


class Poisoned(Outage):
    """The broker hung up over something that was published. The Outbox finds out what."""

    backoff = Backoff(first=0.002, most=2.0)


class Refusal(Setback):
    """The broker said no: a password, a permission, a mismatched queue. Tried again slowly."""

    backoff = Backoff(first=4.0, most=15.0)


class Terms(NamedTuple):
    """What can be done with the deliveries of one flow. The defaults suit a transient one."""

    redelivers: bool = False
    """What is unsettled when the flow ends comes again."""
    requeue: bool = False
    parking: bool = False
    graveyard: Literal["memory", "keeper", "owner", "none"] = "memory"
    """Who takes a last failure. Dead letters themselves have none, and stay where they are."""
    keeper: tuple[Inlet, Source] | None = None
    """Where retries and dead letters are published, and for which source."""
    keyed: bool = False
    """Order matters more than a prompt start."""


class Flow:
    """One incarnation of a Channel, as a wire sees it. Its methods only tell that Channel."""

    __slots__ = ("_tell", "link", "moving", "over", "reached", "source", "terms", "window")

    def __init__(
        self, link: str, source: Source | None, window: int, tell: Callable[[object], None]
    ) -> None:
        self.link = link
        self.source = source
        """What it consumes or declares; None for the flow that publishes."""
        self.terms = Terms()
        """Its wire may narrow them, before the first delivery."""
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
        """This publish has failed for good, and the flow goes on."""
        self._tell(Declined(number, failure))

    def ended(self, cause: Setback | None = None) -> None:
        """The flow is over and the connection lives. No cause answers `Wire.close`."""
        self.over = True
        self._tell(Ended(cause))


NOWHERE = Flow("", None, 0, lambda _: None)
"""The flow of a delivery that no broker waits for."""


class Wait(NamedTuple):
    """What a wire waits for until its next turn. A message to its Connection also ends the wait."""

    timeout: float | None
    read: bool = True
    write: bool = False


class Host(Protocol):
    """The Connection actor, as its wire sees it. Safe from any thread."""

    def wake(self) -> None:
        """Ask for a turn."""

    def hindered(self, why: str | None) -> None:
        """Say why the connection is up but not ready (an alarm), or None when that ends."""

    def dropped(self, count: int, reason: str) -> None:
        """Count events that the transport had to drop."""


class Wire(Protocol):
    """One connection, driven by one Connection actor on its thread. Never used twice.

    Only `connect` and `disconnect` may block. Any method may raise a `Setback`, which ends the
    connection and all its flows; any other exception is a bug. Calls about a flow that has ended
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

    def open(self, flow: Flow) -> None:
        """Start a flow. Answered by `flow.opened` or `flow.ended`."""

    def publish(self, flow: Flow, first: int, batch: Sequence[Outgoing]) -> None:
        """Send these in order, numbered from `first`, each once what it needs is declared.

        Each number is answered by `flow.confirm` or `flow.decline`, in any order. Tickets are not
        the wire's to touch. `ToRetry`, `ToDead` and `ToQueue` copies that reach no queue are never
        confirmed.
        """

    def settle(self, flow: Flow, acks: Acks) -> None:
        """Pass on settlements, in the order of the fields of `acks`."""

    def resize(self, flow: Flow, window: int) -> None:
        """Change how many unsettled deliveries the flow takes, as nearly as the protocol can.

        At 0 the broker keeps its events, or gives them to other members. The flow stays open.
        """

    def close(self, flow: Flow) -> None:
        """End a flow: what is unsettled goes back, a transient queue is removed, a dedicated one
        keeps collecting. Answered by `flow.ended()` once the broker has done so.
        """

    def probe(self, answer: Callable[[float | None], None]) -> None:
        """Make a round trip, so that what the broker had ready for these flows has been delivered.

        Then answer when more is due, on `time.monotonic`: 0 if events wait now, infinity if they
        wait only for a flow whose window is 0, None if there are none or it cannot be known.
        """

    def disconnect(self, *, graceful: bool) -> None:
        """Release everything, after any failure too. If `graceful`, first write what is queued
        and take leave, within a second. Never raises.
        """


class Inlet(Protocol):
    """Where publishers hand over their events. Safe from any thread."""

    @property
    def pending(self) -> int:
        """How many accepted events the broker has not confirmed."""

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        """Accept it if there is room, and resolve its ticket now or later. Never blocks.

        `reserve` lets it go that many events past the usual bound; `UNBOUNDED` is always accepted.
        """

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        """Block until `put` would accept it, for at most `timeout`. Returns whether it would."""

    def flush(self, ticket: Ticket) -> None:
        """Resolve the ticket once everything accepted so far is confirmed or has failed."""

    def expect(self, key: str, source: Source) -> None:
        """Events accepted from now on must reach this source, whose flow has yet to open."""

    def admit(self, key: str) -> None:
        """That source is bound, or refused: there is no more reason to wait for it."""

    def forget(self, key: str) -> None:
        """That source is being unsubscribed."""

    def open(self, shelves: Shelves | None) -> None:
        """The bus starts, perhaps not for the first time."""

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        """The bus has stopped. Fail and return what is neither confirmed nor stored."""


UNBOUNDED = 1 << 60


class Features(NamedTuple):
    """What a transport can do. The actors ask this, and never which transport it is."""

    system: str
    """Its `messaging.system` in telemetry."""
    requeue: bool = True
    """A delivery can be handed back while its flow stays open."""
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

    source: Source


class ListDead(NamedTuple):
    """Gives the oldest dead letters, as `marks.as_dead` makes them, and leaves them in order."""

    source: Source
    limit: int


class MoveDead(NamedTuple):
    """Discard the dead letters that are there now, or replay them (`marks.revived`) to their
    source alone, each safe before it is removed. Gives how many.
    """

    source: Source
    action: Literal["replay", "discard"]
    ids: frozenset[str] | None


Errand: TypeAlias = Delete | ListDead | MoveDead
"""Its source may hold nothing but a name, if this bus never declared it."""


class Transport(Protocol):
    """One broker. Making one does no I/O and starts no thread."""

    @property
    def features(self) -> Features:
        """What it can do."""

    def lane(self, source: Source) -> str:
        """Which connection takes this source: "" for the shared one, or a name for its own."""

    def wire(self, host: Host, source: Source | None) -> Wire:
        """An unconnected wire: for publishing, or for the lane that `source` is the first of."""

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        """Do an errand on a connection of its own, blocking. Raises a `Setback` if it cannot."""


class Row(Value, frozen=True):
    """A stored event. Whoever owns a shelf numbers its rows, upwards from 1."""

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
    notes: tuple[tuple[str, Source | None], ...] = ()
    """Dedicated sources to remember by name, or with None to forget."""


class Stock(NamedTuple):
    """What a shelf held when the store was opened."""

    rows: int = 0
    size: int = 0
    """The bodies' bytes."""
    last: int = 0
    """The highest `seq`."""


class Inventory(NamedTuple):
    """What the store held when it was opened."""

    shelves: Mapping[str, Stock]
    sources: Mapping[str, Source]


class Storage(Protocol):
    """A store file. After `open`, only the Store actor uses it. Errors name the file and a fix."""

    @property
    def room(self) -> int:
        """How many bytes are left under its limit. Cheap, and safe from any thread."""

    def open(self) -> Inventory:
        """Take the file for this process."""

    def commit(self, changes: Sequence[Change]) -> None:
        """Apply them in one transaction, synced to disk if any adds something."""

    def read(self, shelf: str, after: int, through: int, limit: int) -> Sequence[Row]:
        """The first rows with `after < seq <= through`: at most `limit`, and fewer if they are
        large, but at least one if there is one.
        """

    def close(self) -> None:
        """Release the file."""


class Shelves(Protocol):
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
        shelf: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """As `Storage.read`, after all earlier writes."""

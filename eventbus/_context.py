"""What the bus knows about the code that calls it: whether that is a handler, and in which
process.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from actors.messages import Decided
from actors.model import Message, Target
from actors.promise import SAFE, Promise
from actors.subscription.control import SubscriptionControl
from eventbus._event import Receipt


class HandlerContext:
    """Ties what a handler publishes to the events that it is handling, and settles those events."""

    __slots__ = ("calling", "control", "receipts")

    def __init__(self, control: SubscriptionControl | None) -> None:
        self.control = control
        """None in a worker process, whose subscription is in its parent."""
        self.calling: tuple[int, ...] = ()
        """The serials of the running call; none between calls."""
        self.receipts: list[Receipt] = []
        """What the running call has published that was not safe at once."""

    def pending_publishes(self) -> tuple[Receipt, ...]:
        """What must be safe before an ack. A failure that the handler has caught is its own."""
        return tuple(r for r in self.receipts.copy() if r._outcome is not SAFE and not r._told)

    def decide(self, decision: Decided) -> None:
        """Send the Subscription a settlement. From any thread."""
        assert self.control is not None
        if (pending := self.pending_publishes()) and decision.serial in self.calling:
            decision = decision._replace(publishes=pending)
        self.control.send(decision)


current: ContextVar[HandlerContext | None] = ContextVar("eventbus_handler", default=None)

overfilled: ContextVar[dict[str, Callable[[], bool]] | None] = ContextVar(
    "eventbus_overfilled", default=None
)
"""Set under a coroutine handler, which must not block when it publishes to a full queue. For each
topic on which it has gone past the limit, a function that says whether there is room again."""


def in_handler() -> bool:
    """Whether this code runs under a handler, where waiting for handlers would never end."""
    context = current.get()
    return context is not None and bool(context.calling)


class RelayedEvent(NamedTuple):
    """An event that a worker process has encoded, for its parent to publish."""

    brokers: tuple[str, ...] | None
    """None for the bus's own brokers."""
    target: Target
    message: Message
    mandatory: bool
    timeout: float | None


class RelayingBus(Protocol):
    """What passing a publish from a worker process to its parent needs of a bus, on either side."""

    modules: tuple[str, ...]
    """In a worker process, the modules whose code made the bus."""

    @property
    def was_started(self) -> bool:
        """Whether it has ever been started or stopped."""

    def broker_labels(self) -> tuple[str, ...]:
        """Where it publishes, without secrets."""

    def publish_relayed(self, event: RelayedEvent) -> Receipt:
        """Publish an event of a worker process. Raises as `publish` does."""


class BusBase:
    """The base of `Bus` and `AsyncBus`, by which one is recognised in a global variable."""

    _publisher: RelayingBus


class ParentProcess(Protocol):
    """The parent of a worker process, which publishes for the buses that do not run there."""

    context: HandlerContext

    def publish(self, bus: RelayingBus, event: RelayedEvent, receipt: Promise) -> None:
        """Return once the parent has accepted the event. Its outcome resolves `receipt` later."""


class ThisProcess:
    """Only a worker process ever changes these."""

    is_worker = False
    parent: ParentProcess | None = None
    """Set once the handler is loaded."""
    importing_handler = False
    """A bus that started now would take events, and start workers of its own without end."""


def parent_process() -> ParentProcess | None:
    """In a worker process, its parent; but not under a handler of a bus that runs in the worker."""
    parent = ThisProcess.parent
    return parent if parent is not None and current.get() in (None, parent.context) else None

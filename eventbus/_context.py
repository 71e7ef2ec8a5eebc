"""The context of the code that calls the bus: its handler, transaction and process."""

import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from actors.messages import Decided
from actors.model import Message, Outgoing, Target
from actors.ports import BrokerClient
from actors.promise import SAFE, Promise
from actors.subscription.control import SubscriptionControl
from actors.supervision._threads import Lock
from eventbus._errors import BusError, ConfigError
from eventbus._event import Receipt


class HandlerContext:
    """Ties what a handler publishes to the events that it is handling, and settles those events."""

    __slots__ = ("calling", "control", "deadline", "receipts")

    def __init__(self, control: SubscriptionControl | None) -> None:
        self.control = control
        """The subscription's control; None in a worker process, as the parent has it."""
        self.calling: tuple[int, ...] = ()
        """The serials of the events in the running call; empty between calls."""
        self.deadline = math.inf
        """When the running call times out, if it went through `Invoker.begin`."""
        self.receipts: list[Receipt] = []
        """The receipts of the running call's publishes that were not safe at once."""

    def pending_publishes(self) -> tuple[Receipt, ...]:
        """The receipts that an ack must wait for, except failures that the handler has seen."""
        return tuple(r for r in self.receipts.copy() if r._outcome is not SAFE and not r._reported)

    def mark_reported(self, unsent: Iterable[Outgoing]) -> None:
        """Keep these events from failing the ack: the handler got them from a stop, as `Unsent`."""
        promises = {one.promise._combined or one.promise for one in unsent}
        for receipt in self.receipts:
            if receipt in promises:
                receipt._reported = True

    def decide(self, decision: Decided) -> None:
        """Send the Subscription a settlement. From any thread."""
        assert self.control is not None
        if (pending := self.pending_publishes()) and decision.serial in self.calling:
            decision = decision._replace(publishes=pending)
        self.control.send(decision)


current: ContextVar[HandlerContext | None] = ContextVar("eventbus_handler", default=None)

emitting: ContextVar[tuple[object, HandlerContext | None] | None] = ContextVar(
    "eventbus_emitting", default=None
)
"""During `emit`: the bus, and the value of `current` when it began.

If `current` has changed since, the code runs in a queued handler that only inherited this variable.
"""

in_lifespan: ContextVar[object] = ContextVar("eventbus_lifespan", default=None)
"""The runtime whose lifespan is being entered or left by this code."""

overfilled: ContextVar[dict[str, Callable[[], bool]] | None] = ContextVar(
    "eventbus_overfilled", default=None
)
"""The topics on which a coroutine handler has published past a full queue's limit.

Such a handler must not block, so it waits after its call. Each topic has a function that says
whether there is room again. None outside a coroutine handler.
"""


def in_handler() -> bool:
    """Whether this code runs under a handler of any bus. See also `Runtime.in_own_handler`."""
    context = current.get()
    return context is not None and bool(context.calling)


class HandlerLock(Lock):
    """The lock that a handler's transaction holds, on a database with one writer at a time."""

    deadline = math.inf
    """The monotonic time at which the call that holds the lock times out."""

    def release(self) -> None:
        self.deadline = math.inf
        super().release()


class OpenTransaction:
    """The transaction in which a handler is being called.

    A write enters it as a context manager. The transaction does not end while there are `writers`.
    """

    def __init__(self, given: object, database: str | None, *, locks: bool) -> None:
        self.given = given
        """The application's connection or session."""
        self.database = database
        self.locks = locks
        """Whether the transaction blocks all other writers to the database, as on SQLite."""
        self.is_open = True
        """False once it has ended: a task or a thread that the handler starts may outlive it."""
        self.deferred: list[Callable[..., Any]] = []
        """The async writes that plain code could not await. The commit makes them."""
        self.after_commit: list[Callable[[], object]] = []
        self.writers: list[None] = []
        """One item for each write in progress: unlike a count, a list needs no lock."""

    def __enter__(self) -> None:
        self.writers.append(None)
        if not self.is_open:
            self.writers.pop()
            raise BusError(
                "The transaction of the handler that started this thread has just ended, so "
                "nothing was written. Have the handler wait for the thread."
            )

    def __exit__(self, *_: object) -> None:
        self.writers.pop()


in_transaction: ContextVar[OpenTransaction | None] = ContextVar(
    "eventbus_transaction", default=None
)


def check_may_wait_for(brokers: Iterable[BrokerClient], what: str) -> None:
    """Raise `ConfigError` if the caller's own transaction blocks one of these brokers' writes."""
    held = in_transaction.get()
    if held is None or not (held.is_open and held.locks):
        return
    if any(one.transport.features.database == held.database for one in brokers):
        raise ConfigError(
            f"{what} would wait for ever: this handler's transaction holds SQLite's only write "
            "lock. Do that in a handler with no transaction=, or use PostgreSQL."
        )


class RelayedEvent(NamedTuple):
    """An event that a worker process has encoded, for its parent to publish."""

    brokers: tuple[str, ...] | None
    """The names of the brokers to publish to; None for the bus's own."""
    target: Target
    message: Message
    mandatory: bool
    timeout: float | None


class RelayingBus(Protocol):
    """The part of a bus that relays publishes from a worker process to its parent."""

    modules: tuple[str, ...]
    """In a worker process, the modules whose code made the bus."""
    copier: Callable[[], Callable[[], object]]
    """Gives a picklable function that makes a bus which encodes and routes as this one does."""

    @property
    def was_started(self) -> bool:
        """Whether the bus has ever been started or stopped."""

    def broker_labels(self) -> tuple[str, ...]:
        """The URLs of the bus's own brokers, without secrets."""

    def publish_relayed(self, event: RelayedEvent) -> Receipt:
        """Publish an event of a worker process. Raises as `publish` does."""

    def cancel(self, id: str) -> bool:
        """Do `Bus.cancel`, outside any transaction."""


class BusBase:
    """The base of `Bus` and `AsyncBus`, by which a bus is found among a module's globals."""

    _publisher: RelayingBus


class ParentProcess(Protocol):
    """The parent of a worker process, which publishes for the buses that do not run there."""

    context: HandlerContext
    copy_bus: Callable[[], object]
    """Gives the one unstarted copy of the `Bus` that runs this process's handler."""

    def publish(self, bus: RelayingBus, event: RelayedEvent, receipt: Promise) -> None:
        """Return once the parent has accepted the event. Its outcome resolves `receipt` later."""

    def cancel(self, bus: RelayingBus, id: str) -> bool:
        """Have the parent cancel delayed events."""


class ThisProcess:
    """Process-wide flags, which only a worker process ever changes."""

    is_worker = False
    parent: ParentProcess | None = None
    """The link to the parent process, set once the handler is loaded."""
    importing_handler = False
    """True while the handler is imported. A bus started then would spawn workers without end."""


def parent_process() -> ParentProcess | None:
    """The parent, if this is a worker process and the caller is no handler of a bus run here."""
    parent = ThisProcess.parent
    return parent if parent is not None and current.get() in (None, parent.context) else None

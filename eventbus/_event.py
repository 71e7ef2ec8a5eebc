"""The values that a bus gives the application: events, dead letters and receipts."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol

import msgspec
from pyrsistent.typing import PMap

from actors import promise as promises
from actors.messages import Decided
from actors.model import Delivery, Reason
from actors.ports import QueueInfo as QueueInfo
from actors.promise import Failure
from eventbus._errors import BusError, NotReady, error_for
from eventbus._validation import delay, seconds

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")


NOT_STARTED = "The bus is not started. Call start(), or use `with bus:`."
START_GRACE = 5.0
"""How long a wait with no timeout gives another thread to start the bus."""


class Settler(Protocol):
    """Takes an event's settlement to its Subscription."""

    def decide(self, decision: Decided) -> None:
        """Send a settlement. Safe from any thread."""


class Event(msgspec.Struct, Generic[T], frozen=True, eq=False):
    """One delivery of an event. A property that the publishing client left out is None."""

    topic: str
    """The topic, with dots or slashes as in the subscription's pattern."""
    data: T
    _delivery: Delivery
    _serial: int = 0
    _settler: Settler | None = None
    subscription: str | None = None
    """The name of the subscription that the event is delivered to."""
    _readings: tuple[tuple[str] | tuple[str, Any], ...] = ()
    """In a router's group, how each matching handler after the first sees the event.

    Each entry has the topic in that handler's spelling, and the data too if that handler wants
    another type.
    """
    transaction: Any = None
    """With `subscribe(transaction=)`, the session or connection of the handler's transaction."""

    @property
    def body(self) -> bytes:
        """The encoded data; empty under the reference codec."""
        body = self._delivery.message.body
        return body if isinstance(body, bytes) else b""

    @property
    def content_type(self) -> str | None:
        """The body's media type, as the publisher gave it."""
        return self._delivery.message.content_type

    @property
    def id(self) -> str | None:
        """The event's id, which is the same in every copy, retry and redelivery."""
        return self._delivery.message.id

    @property
    def time(self) -> float | None:
        """When the event was published, in seconds since the epoch."""
        return self._delivery.message.time

    @property
    def headers(self) -> PMap[str, Any]:
        """The event's headers, as an immutable map."""
        return self._delivery.message.headers

    @property
    def correlation_id(self) -> str | None:
        """The id that the publisher gave to tie this event to others."""
        return self._delivery.message.correlation_id

    @property
    def reply_to(self) -> str | None:
        """On a request, the address to which the handler's return value is sent."""
        return self._delivery.message.reply_to

    @property
    def priority(self) -> int | None:
        """The priority, 0 to 255. It affects order only in a broker's queue with priorities."""
        return self._delivery.message.properties.priority

    @property
    def type(self) -> str | None:
        """The publisher's name for this kind of event."""
        return self._delivery.message.properties.type

    @property
    def key(self) -> str | None:
        """The event's key, as text. Partitions keep the events of one key in order."""
        return self._delivery.message.properties.key

    @property
    def attempt(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._delivery.message.attempt or 1

    @property
    def redelivered(self) -> bool:
        """Whether this attempt may have been handed out before."""
        return self._delivery.redelivered

    @property
    def retained(self) -> bool:
        """Whether an MQTT broker retained the event from before the subscription."""
        return self._delivery.retained

    def ack(self, multiple: bool = False) -> None:
        """Ack the event; with `multiple`, also this subscription's earlier unsettled events."""
        self._settle("ack", multiple, False, "")

    def nack(self, requeue: bool = True, multiple: bool = False) -> None:
        """Requeue the event, at no cost in attempts; without `requeue`, dead-letter it."""
        self._settle("nack", multiple, requeue, "The handler called nack(requeue=False).")

    def reject(self, reason: str = "") -> None:
        """Dead-letter the event without retries."""
        self._settle("reject", False, False, str(reason))

    def _settle(
        self, verb: Literal["ack", "nack", "reject"], multiple: bool, requeue: bool, reason: str
    ) -> None:
        if self._settler is None:
            raise BusError(
                "This event is not being delivered from a queue, so it cannot be settled. In an "
                "inline handler, return or raise. For a dead letter, use bus.replay or bus.discard."
            )
        self._settler.decide(Decided(self._serial, verb, bool(multiple), bool(requeue), reason))

    def __repr__(self) -> str:
        return f"Event(topic={self.topic!r}, id={self.id!r}, data={self.data!r})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("topic", self.topic), ("id", self.id), ("data", self.data)]


class Defer(BusError):
    """Raise this in a handler to have its event come again later, at no cost in attempts."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = delay("Defer's delay", seconds)
        super().__init__(self.seconds)


class DeadLetter(msgspec.Struct, frozen=True):
    """An event that was given up, and why."""

    event: Event[Any]
    group: str
    reason: Reason
    error: str
    attempts: int
    time: float | None = None
    """When the event was given up, in seconds since the epoch. None if that was not recorded."""
    traceback: str | None = None
    """The exception's traceback, if there was one. The middle of a very long one is left out."""


class Receipt(promises.Promise):
    """The result of `publish`, which tells when the event is safe: confirmed or stored."""

    id: str
    """The event's id."""
    _reported = False
    """Whether the failure was raised to a caller, so that a handler's ack need not wait on it."""
    _unstarted: bool = False
    """Whether the event waits for the first start of its bus."""
    _check_wait: Callable[[], None] | None = None
    """A check that raises if waiting for this receipt would be meaningless or endless."""

    @property
    def done(self) -> bool:
        """Whether `wait` would return, or raise its failure, at once."""
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> None:
        """Return once the event is confirmed by the broker, or committed to the store.

        Raises `Refused`, `Unroutable`, `StoreError`, or `Closed` if the bus stopped first. After
        `TimeoutError` the event may still go out, as after `NotReady` from a bus that is not
        started.
        """
        if self._check_wait is not None:
            self._check_wait()
        while self._outcome is None:
            promises.wait(self, self._next_wait(timeout))
            self._check_waited(timeout)
        if isinstance(outcome := self._outcome, Failure):
            self._reported = True
            raise error_for(outcome)

    def _next_wait(self, timeout: float | None) -> float:
        limit = seconds(timeout)
        return START_GRACE if self._unstarted and limit == math.inf else limit

    def _check_waited(self, timeout: float | None) -> None:
        """After one wait, raise if there is still no outcome, unless the caller should wait on."""
        if self._outcome is None and seconds(timeout) < math.inf:
            why = NOT_STARTED if self._unstarted else "bus.status() says what it waits for."
            raise TimeoutError(
                f"Event {self.id!r} is not safe after {timeout:g} s, and may still go out. {why}"
            )
        if self._outcome is None and self._unstarted:
            raise NotReady(f"Event {self.id!r} cannot go out. {NOT_STARTED}")

    def __repr__(self) -> str:
        outcome = self._outcome
        state = outcome.kind if isinstance(outcome, Failure) else "safe" if outcome else "pending"
        return f"<Receipt {self.id!r} {state}>"

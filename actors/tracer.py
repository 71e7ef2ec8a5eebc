"""The Tracer actor: it ends spans and makes settle spans, so that no exporter slows an ack."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from actors.supervision import Timer
from actors.supervision._actor import DurableActor
from actors.supervision._mailbox import Mailbox

if TYPE_CHECKING:
    from actors.subscription.tracker import Kind

log = logging.getLogger("eventbus")

MOST_WAITING = 20_000
MOST_UNSETTLED = 100_000
BEHIND = 200
"""With more messages than this in its mailbox, the Tracer is not keeping up."""
_LINGER = 0.01
_SWEEP_PAUSE = 0.05


class Began(NamedTuple):
    """A deliver span has started, and a settle span may follow until `deadline`."""

    owner: Hashable
    serial: int
    deadline: float
    """On `time.monotonic`."""
    delivery: Any
    """What the port wants to be given back."""


class Over(NamedTuple):
    """A publish or deliver span is over."""

    span: Any
    at: int
    """Nanoseconds since the epoch, as in all spans."""


class Settlement(NamedTuple):
    """Some deliveries of one subscription were settled in the same way."""

    owner: Hashable
    serials: tuple[int, ...]
    kind: Kind
    requeue: bool
    together: bool
    """Whether one decision covers them all."""
    decided: float
    """On `time.monotonic`."""
    start: int
    end: int


class Sweep(NamedTuple):
    """The oldest unsettled delivery may be past its deadline."""


class Spans(Protocol):
    """The tracing library. It is called on the Tracer's thread, and may block or raise."""

    def end(self, span: Any, at: int) -> None:
        """End a span that another thread has started."""

    def settle(self, settlement: Settlement, deliveries: Sequence[Any]) -> None:
        """Make the settle spans for these, as they came in `Began`."""


class TraceBuffer:
    """Puts a bound on the Tracer's mailbox, since an exporter may hang. Thread-safe."""

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.dropped = 0

    def offer(self, message: Began | Over | Settlement) -> None:
        """Send a message, or drop and count it."""
        if len(self.mailbox) < MOST_WAITING:
            self.mailbox.put(message)
        else:
            self.drop()

    def drop(self) -> None:
        """Count something that will be missing from the traces."""
        self.dropped += 1
        if self.dropped == 1:
            log.warning(
                "Spans are being dropped, as tracing cannot keep up. "
                "Use a BatchSpanProcessor, or sample fewer."
            )


class Tracer(DurableActor):
    """Reads its mailbox in order, so a settlement always comes after its delivery.

    Its messages carry their own times, so it can let them gather: waking a thread costs as much
    as making a span.
    """

    def __init__(self, buffer: TraceBuffer, spans: Spans) -> None:
        super().__init__(buffer.mailbox)
        self._buffer = buffer
        self._spans = spans
        self._unsettled: OrderedDict[tuple[Hashable, int], Began] = OrderedDict()
        self._sweep: Timer | None = None
        self._complained = False

    def on_receive(self, message: object) -> None:
        match message:
            case Began():
                self._remember(message)
            case Over(span, at):
                self._attempt(self._spans.end, span, at)
            case Settlement():
                self._settle(message)
            case Sweep():
                self._sweep = None
                self._forget_overdue()
            case _:
                raise TypeError(f"Tracer has no case for {message!r}")

    def on_turn(self) -> None:
        if self._unsettled and self._sweep is None:
            wait = next(iter(self._unsettled.values())).deadline - monotonic()
            self._sweep = self.after(max(wait, _SWEEP_PAUSE), Sweep())

    def _wait(self, timeout: float | None) -> bool:
        if super()._wait(timeout) and 0 < len(self._mailbox) < BEHIND:
            sleep(_LINGER)
        return True

    def _remember(self, began: Began) -> None:
        self._unsettled[began.owner, began.serial] = began
        if len(self._unsettled) > MOST_UNSETTLED:
            self._unsettled.popitem(last=False)
            self._buffer.drop()

    def _settle(self, settlement: Settlement) -> None:
        pop, owner = self._unsettled.pop, settlement.owner
        found = filter(None, [pop((owner, serial), None) for serial in settlement.serials])
        known = [one.delivery for one in found if settlement.decided <= one.deadline]
        if not settlement.together:
            for delivery in known:
                self._attempt(self._spans.settle, settlement, (delivery,))
        elif known:
            self._attempt(self._spans.settle, settlement, known)

    def _forget_overdue(self) -> None:
        now, unsettled = monotonic(), self._unsettled
        while unsettled and next(iter(unsettled.values())).deadline < now:
            unsettled.popitem(last=False)
        if not unsettled:  # A table never gives back the room that it has grown to.
            self._unsettled = OrderedDict()

    def _attempt(self, call: Any, *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception:
            if not self._complained:
                log.exception("A span could not be recorded. Further failures are not logged.")
            self._complained = True

"""The Tracer actor: it ends spans and makes settle spans, so that no exporter slows an ack."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from actors.model import Value
from actors.subscription.effects import Kind
from actors.supervision import Timer
from actors.supervision._actor import DurableActor
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox

log = logging.getLogger("eventbus")

MOST_WAITING = 20_000
MOST_UNSETTLED = 100_000
BEHIND = 200
"""With more messages than this in its mailbox, the Tracer is not keeping up."""
_LINGER = 0.01
_SWEEP_PAUSE = 0.05


class SpanBegan(Value, frozen=True, gc=False):
    """A deliver span has started. A settle span may follow until `deadline`, on `monotonic`."""

    record: int
    delivery: tuple[int, int]
    """The number of the delivery's subscription, and its serial there."""
    deadline: float


class SpanEnded(Value, frozen=True, gc=False):
    """A publish span, or the deliver span of `delivery`, ended at `at`, on `time_ns`."""

    span: int
    at: int
    delivery: tuple[int, int] | None


class Settlement(Value, frozen=True, gc=False):
    """Some deliveries were settled in the same way.

    `decided` is the time of that on `monotonic`, and `start` is the same moment on `time_ns`.
    """

    subscription: int
    serials: tuple[int, ...]
    kind: Kind
    requeue: bool
    together: bool
    """Whether one decision covers all the deliveries."""
    decided: float
    start: int
    end: int


class Sweep(NamedTuple):
    """A timer: the oldest unsettled delivery may be past its deadline."""


@dataclass(slots=True)
class Unacked:
    """The Tracer's own state for a delivery: its record, and when its call returned, if it has."""

    record: Any
    deadline: float
    returned: int = 0


class TraceBuffer:
    """The Tracer's mailbox, and the spans and records that its messages name by `id`.

    Both are bounded, since an exporter may hang. Thread-safe.
    """

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.dropped = 0
        self._named: dict[int, object] = {}
        self._lock = threading.RLock()

    def offer(self, message: SpanBegan | SpanEnded | Settlement, named: object = None) -> bool:
        """Send a message, and keep the object that it names. False if both are dropped."""
        if len(self.mailbox) >= MOST_WAITING:
            self.drop()
            return False
        if named is not None:
            self._named[id(named)] = named
        self.mailbox.put(message)
        return True

    def take(self, name: int) -> Any:
        """Remove and return the object that a message names."""
        return self._named.pop(name, None)

    def drop(self) -> None:
        """Count something that will be missing from the traces."""
        with self._lock:
            dropped = self.dropped = self.dropped + 1
        if dropped == 1:
            log.warning(
                "Spans are being dropped, as tracing cannot keep up. "
                "Use a BatchSpanProcessor, or sample fewer."
            )


class Tracer(DurableActor):
    """Calls the tracing library, which may block or raise. `settle` makes the settle spans.

    Messages carry their own times, so the Tracer lets them gather: waking a thread costs as much as
    a span.
    """

    def __init__(
        self, buffer: TraceBuffer, settle: Callable[[Settlement, Sequence[Unacked]], None]
    ) -> None:
        super().__init__(buffer.mailbox)
        self._buffer = buffer
        self._settle = settle
        self._unsettled: OrderedDict[object, Unacked] = OrderedDict()
        self._sweep: Timer | None = None
        self._failure_logged = False

    def on_receive(self, message: object) -> None:
        buffer, unsettled = self._buffer, self._unsettled
        match message:
            case SpanEnded():
                if (one := unsettled.get(message.delivery)) is not None:
                    one.returned = message.at
                self._attempt(lambda: buffer.take(message.span).end(message.at))
            case SpanBegan():
                unsettled[message.delivery] = Unacked(buffer.take(message.record), message.deadline)
                if len(unsettled) > MOST_UNSETTLED:
                    unsettled.popitem(last=False)
                    buffer.drop()
            case Settlement(subscription, serials):
                found = map(unsettled.pop, zip(repeat(subscription), serials), repeat(None))
                known = [one for one in found if one and message.decided <= one.deadline]
                for covered in [known] if message.together else [[one] for one in known]:
                    self._attempt(self._settle, message, covered)
            case Sweep():
                self._sweep, now = None, monotonic()
                while unsettled and next(iter(unsettled.values())).deadline < now:
                    unsettled.popitem(last=False)
                if not unsettled:  # A table never gives back the room that it has grown to.
                    self._unsettled = OrderedDict()
            case _:
                raise TypeError(f"Tracer has no case for {message!r}")

    def on_turn(self) -> None:
        if self._unsettled and self._sweep is None:
            wait = next(iter(self._unsettled.values())).deadline - monotonic()
            self._sweep = self.after(max(wait, _SWEEP_PAUSE), Sweep())

    def _wait(self, timeout: float | None) -> bool:
        if super()._wait(timeout) and 0 < len(self._mailbox) < BEHIND:
            time.sleep(_LINGER)  # Looked up now, as gevent may have replaced it.
        return True

    def _attempt(self, call: Callable[..., object], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception:
            if not self._failure_logged:
                log.exception("A span could not be recorded. Further failures are not logged.")
            self._failure_logged = True

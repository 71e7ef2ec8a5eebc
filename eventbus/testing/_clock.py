"""The clock of a `TestBus`, which stands still until `advance` moves it."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator

from eventbus._errors import BusError
from eventbus._timing.assembly import Timing
from eventbus._timing.clock import Clock
from eventbus._timing.database import DatabaseTimers
from eventbus.transports.sql._backend import SqlBackend
from eventbus.transports.sql._timers import CLOCK_STEP

_ROUNDING = 1e-5
"""What is due within so many seconds is due now, as times since the epoch are not exact."""


class SteppedClock(Clock):
    """A clock that starts at the real time and moves in steps. It also holds deferred calls."""

    runs = False

    def __init__(self) -> None:
        self.advanced = 0.0
        self._began = time.time()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._calls: list[tuple[float, int, Callable[[], object]]] = []

    def now(self) -> float:
        return self._began + self.advanced

    def own(self, due: float, published: float) -> float:
        return self.now() + round(due - published, 5)

    def call_later(self, delay: float, function: Callable[[], object]) -> bool:
        """Call `function` after `delay` on this clock, as `InvokerPort.wait_on_test_clock`."""
        with self._lock:
            heapq.heappush(self._calls, (self.now() + delay, next(self._numbers), function))
        return True

    def forget_calls(self) -> None:
        """Drop the deferred calls, when the bus stops."""
        with self._lock:
            self._calls.clear()

    def steps(self, timing: Timing, seconds: float) -> Iterator[None]:
        """Move to each due time, and then to the end. The caller waits until idle at each yield."""
        end = self.advanced + seconds
        while True:
            yield
            wait = min(self._waits(timing))
            if wait > end - self.advanced + _ROUNDING:
                break
            self._move(timing, max(wait, 0))
        self._move(timing, max(end - self.advanced, 0))
        yield

    def _waits(self, timing: Timing) -> Iterator[float]:
        now = self.now()
        yield self._calls[0][0] - now if self._calls else math.inf
        yield math.inf if timing.scheduler is None else timing.scheduler.next_due() - now
        if timing.database is None:
            yield timing.in_memory().next_due() - now
        else:
            yield _move_timers(timing.database, 0.0)

    def _move(self, timing: Timing, seconds: float) -> None:
        self.advanced += seconds + (_ROUNDING / 20 if seconds else 0)
        if timing.database is None:
            timing.in_memory().release()
        else:
            _move_timers(timing.database, seconds + 2 * CLOCK_STEP)
        while self._calls and self._calls[0][0] <= self.now():
            with self._lock:
                function = heapq.heappop(self._calls)[2]
            function()
        if timing.scheduler is not None:
            timing.scheduler.tick()
            if problem := timing.scheduler.problem():
                raise BusError(problem)


def _move_timers(timers: DatabaseTimers, seconds: float) -> float:
    """Bring a database's timers forward, as its clock cannot move. Returns the next one's wait."""
    own, scope = "WHERE scope = :scope", timers.attached.writer.scope

    def move(backend: SqlBackend) -> float:
        if seconds:
            backend.run(f"UPDATE {{t}}timers SET due = due - :by {own}", by=seconds, scope=scope)
        ((wait,),) = backend.run(f"SELECT min(due) - {{now}} FROM {{t}}timers {own}", scope=scope)
        return math.inf if wait is None else wait - CLOCK_STEP

    return timers.connection.use(move)

"""The one lock, and what publishers and the store leave under it for the driver."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.ports import DriverListener
    from eventbus.transports.local._journal import Journal
    from eventbus.transports.local._queue import MemoryQueue


class Monitor:
    """`with monitor:` guards all state of the transport.

    What a block writes to the journal is committed together, and the driver is woken as it ends.
    """

    def __init__(self) -> None:
        # Re-entrant, since a signal handler or a finalizer may publish in the middle of a publish.
        self.lock = threading.RLock()
        self.room = threading.Condition(self.lock)
        self.journal: Journal | None = None
        self.listener: DriverListener | None = None
        self.changed: dict[MemoryQueue, None] = {}
        self.drops: Counter[str] = Counter()
        self.troubles: dict[str, str] = {}
        """Why a stored queue cannot be read, by its name."""
        self.woken = False
        """The driver has a turn coming."""
        self.must_wake = False
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            if self.journal is not None:
                self.journal.send_if_idle()
        finally:
            self.lock.release()
        if self.must_wake:
            self.wake()

    def wake(self) -> None:
        """Call this outside the lock, which is the first thing that the driver will want."""
        self.must_wake = False
        if (listener := self.listener) is not None:
            listener.wake()

    def want_turn(self) -> None:
        if not self.woken:
            self.must_wake = self.woken = True

    def touch(self, queue: MemoryQueue) -> None:
        """Have the driver look at this queue."""
        self.changed[queue] = None
        self.want_turn()
        queue.noticed = True

    def drop(self, reason: str, count: int = 1) -> None:
        self.drops[reason] += count
        self.want_turn()

    def report(self, stored_queue: str, trouble: str | None) -> None:
        """Say why a stored queue cannot be read, or with None that it can."""
        if self.troubles.get(stored_queue) != trouble:
            if trouble is None:
                del self.troubles[stored_queue]
            else:
                self.troubles[stored_queue] = trouble
            self.want_turn()

    def at(self, due: float, action: Callable[[], None]) -> None:
        """Have the driver call `action` under the lock. It is never cancelled, so it must check."""
        if not self._timers or due < self._timers[0][0]:
            self.want_turn()
        heapq.heappush(self._timers, (due, next(self._serial), action))

    def run_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()

    @property
    def next_timer(self) -> float | None:
        return self._timers[0][0] if self._timers else None

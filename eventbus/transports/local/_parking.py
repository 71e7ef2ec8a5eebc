"""The retries of a queue that are not due yet."""

from __future__ import annotations

import heapq
import math
import time
from functools import partial
from typing import TYPE_CHECKING

from actors.ports import Row
from actors.values import Failure
from eventbus.transports.local._journal import REREAD_AFTER, is_storable
from eventbus.transports.local._stored_queue import PAGE

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.ports import QueueStatistics
    from actors.values import Message
    from eventbus.transports.local._journal import Journal
    from eventbus.transports.local._monitor import Monitor

_MOST_READS = 64


class Parking:
    """Calls `release` with each event when it is due. Of a stored one it keeps only the number."""

    def __init__(self, name: str, monitor: Monitor, release: Callable[[Message], None]) -> None:
        self.name = name
        self._monitor = monitor
        self._release = release
        self._journal: Journal | None = None
        self._heap: list[tuple[float, int, Message | None]] = []
        self._last = 0
        self._uncommitted = 0
        self._reads = 0
        self._alarm = math.inf

    @property
    def due(self) -> float | None:
        """When the next one comes back. 0 while the store is being asked."""
        if self._reads or self._uncommitted:
            return 0
        return self._heap[0][0] if self._heap else None

    def attach(self, journal: Journal | None, statistics: QueueStatistics) -> None:
        """Start again from what the store holds, or with None let go of it."""
        self._journal = journal
        self._heap = sorted(parked for parked in self._heap if parked[2] is not None)
        self._last = max(self._last, statistics.last)
        self._reads = self._uncommitted = 0
        self._monitor.report(self.name, None)
        if journal is not None and statistics.rows:
            self._scan(journal, 0, statistics.last)

    def clear(self) -> None:
        self._heap.clear()

    def park(self, message: Message, delay: float) -> None:
        due = time.monotonic() + delay
        self._last += 1
        if self._journal is not None and is_storable(message):
            self._uncommitted += 1
            self._journal.put(self, Row(self._last, message, due=due))
        else:
            self._push(due, self._last, message)

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        if self._journal is not None:
            self._uncommitted -= len(rows)
            for row in rows if failure is None else ():
                self._push(row.due or 0, row.seq)

    def _push(self, due: float, seq: int, message: Message | None = None) -> None:
        heapq.heappush(self._heap, (due, seq, message))
        self._set_alarm()

    def _set_alarm(self) -> None:
        if self._heap and self._heap[0][0] < self._alarm:
            self._alarm = self._heap[0][0]
            self._monitor.at(self._alarm, partial(self._notify, self._alarm))

    def _notify(self, alarm: float) -> None:
        if alarm != self._alarm:
            return
        self._alarm = math.inf
        now = time.monotonic()
        while self._heap and self._heap[0][0] <= now:
            if self._reads >= _MOST_READS:
                return
            _, seq, message = heapq.heappop(self._heap)
            if message is not None:
                self._release(message)
            elif self._journal is not None:
                self._reads += 1
                self._journal.read(self.name, seq - 1, seq, 1, partial(self._row_came, seq))
        self._set_alarm()

    def _row_came(self, seq: int, rows: Sequence[Row] | Failure) -> None:
        if self._journal is None:
            return
        self._reads -= 1
        if isinstance(rows, Failure):
            self._monitor.report(self.name, rows.text)
            self._put_off(seq)
        elif rows:
            self._monitor.report(self.name, None)
            self._release(rows[0].message)
            self._journal.move(self.name, (seq,), partial(self._put_off, seq))
        self._set_alarm()

    def _put_off(self, seq: int) -> None:
        self._push(time.monotonic() + REREAD_AFTER, seq)

    def _scan(self, journal: Journal, after: int, through: int) -> None:
        """Learn when the retries of an earlier run are due."""

        def page_came(rows: Sequence[Row] | Failure) -> None:
            if journal is not self._journal:
                return
            self._reads -= 1
            if isinstance(rows, Failure):
                self._monitor.report(self.name, rows.text)
                again = partial(self._scan, journal, after, through)
                self._monitor.at(time.monotonic() + REREAD_AFTER, again)
                return
            self._monitor.report(self.name, None)
            for row in rows:
                self._push(row.due or 0, row.seq)
            if rows and rows[-1].seq < through:
                self._scan(journal, rows[-1].seq, through)

        if journal is self._journal:
            self._reads += 1
            journal.read(self.name, after, through, PAGE, page_came)

"""The waiting events of a durable queue: rows in the store, of which the oldest are in memory."""

from __future__ import annotations

import heapq
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from actors.ports import QueueStatistics, Row
from actors.values import Failure
from eventbus.transports.local._backlog import weight
from eventbus.transports.local._journal import REREAD_AFTER, is_storable

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from actors.values import Message
    from eventbus.transports.local._backlog import Entry
    from eventbus.transports.local._journal import Journal
    from eventbus.transports.local._monitor import Monitor

PAGE = 1000
_HEAD_ROWS = 4 * PAGE
_HEAD_BYTES = 4 << 20


class StoredQueue:
    """Stands in for a `MemoryBacklog`. A row is handed out only once it is committed."""

    def __init__(self, name: str, monitor: Monitor, changed: Callable[[bool], None]) -> None:
        """`changed` is told of each answer of the store, and whether it was a good one."""
        self.name = name
        self.loose: deque[Entry] = deque()
        """Events that are not to be stored. They are numbered among the rows, to keep order."""
        self.returned: list[Entry] = []
        self.size = 0
        self.safe = 0
        """The store has answered for every row up to this one."""
        self._monitor = monitor
        self._changed = changed
        self._journal: Journal | None = None
        self._head: deque[Entry] = deque()
        self._head_bytes = 0
        self._last = 0
        self._loaded = 0
        """Rows after this one are in the store alone, and `_spilled` counts them."""
        self._spilled = 0
        self._inherited = 0
        """Rows up to this one may have been handed out by an earlier run."""
        self._reading: object | None = None

    def __len__(self) -> int:
        return len(self._head) + self._spilled + len(self.loose) + len(self.returned)

    def attach(self, journal: Journal | None, statistics: QueueStatistics) -> None:
        """Start again from what the store holds, or with None let go of it."""
        self._journal = journal
        self._reading = None
        self._head.clear()
        self.returned = sorted(entry for entry in self.returned if not is_storable(entry[1]))
        self.size = statistics.size + sum(
            weight(entry[1]) for entry in (*self.returned, *self.loose)
        )
        self._head_bytes = self._loaded = 0
        self._spilled = statistics.rows
        self._inherited = statistics.last
        self.safe = self._last = max(self._last, statistics.last)
        self._monitor.report(self.name, None)

    def weigh(self) -> None:
        """`size` is always kept."""

    def append(self, message: Message) -> None:
        self._last = seq = self._last + 1
        size = weight(message)
        self.size += size
        if self._journal is None or not is_storable(message):
            self.loose.append((seq, message))
            return
        self._journal.put(self, Row(seq, message))
        if self._spilled or len(self._head) >= _HEAD_ROWS or self._head_bytes >= _HEAD_BYTES:
            self._spilled += 1
        else:
            self._head.append((seq, message))
            self._head_bytes += size
            self._loaded = seq

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        if self._journal is None:
            return
        self.safe = rows[-1].seq
        if failure is not None:
            self.withdraw(rows)
        self._changed(failure is None)

    def peek(self) -> Message | None:
        if self.returned:
            return self.returned[0][1]
        line = self._next_line()
        if line is None:
            self._read_ahead()
        return None if line is None else line[0][1]

    def take(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        entries: list[Entry] = []
        if again := bool(self.returned):
            entries = [heapq.heappop(self.returned) for _ in range(min(most, len(self.returned)))]
        else:
            while len(entries) < most and (line := self._next_line()) is not None:
                inherited = line is self._head and line[0][0] <= self._inherited
                if entries and inherited != again:
                    break
                again = inherited
                entries.append(line.popleft())
                if line is self._head:
                    self._head_bytes -= len(entries[-1][1].body)
        self._read_ahead()
        messages = [message for _, message in entries]
        self.size -= sum(map(weight, messages))
        return [seq for seq, _ in entries], messages, again

    def give_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.size += weight(entry[1])
            if entry[0] > self._loaded and is_storable(entry[1]):
                self._spilled += 1
            else:
                heapq.heappush(self.returned, entry)

    def finish(self, entries: Iterable[Entry], *, moved: bool = False) -> None:
        rows = [entry for entry in entries if is_storable(entry[1])]
        if not rows or self._journal is None:
            return
        seqs = [seq for seq, _ in rows]
        if moved:
            self._journal.move(self.name, seqs, partial(self.give_back, rows))
        else:
            self._journal.remove(self.name, seqs)

    def waiting_among(self, rows: Sequence[Row]) -> list[Entry]:
        """Those of these stored rows that no consumer has."""
        here = {seq for seq, _ in (*self._head, *self.returned)}
        return [(row.seq, row.message) for row in rows if row.seq > self._loaded or row.seq in here]

    def withdraw(self, rows: Sequence[Row]) -> list[Entry]:
        """Take those of these rows that wait, wherever they stand."""
        entries = self.waiting_among(rows)
        seqs = {seq for seq, _ in entries}
        self._head = deque(entry for entry in self._head if entry[0] not in seqs)
        self._head_bytes = sum(weight(message) for _, message in self._head)
        self.returned = sorted(entry for entry in self.returned if entry[0] not in seqs)
        self._spilled -= sum(seq > self._loaded for seq in seqs)
        self.size -= sum(weight(message) for _, message in entries)
        # A page that is on its way may hold some of them.
        self._reading = None
        return entries

    def oldest(self, most: int) -> list[Message]:
        """The first events that are not in the store."""
        entries = (*sorted(self.returned), *self.loose)
        return [message for _, message in entries if not is_storable(message)][:most]

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Remove the wanted events that are not in the store."""

        def stays(entry: Entry) -> bool:
            return is_storable(entry[1]) or not wanted(entry[1])

        found = list(filter(wanted, self.oldest(len(self))))
        self.returned = sorted(filter(stays, self.returned))
        self.loose = deque(filter(stays, self.loose))
        self.size -= sum(map(weight, found))
        return found

    def _next_line(self) -> deque[Entry] | None:
        head, loose = self._head, self.loose
        if head and not (loose and loose[0][0] < head[0][0]):
            return head if head[0][0] <= self.safe else None
        if loose and (head or not self._spilled or loose[0][0] <= self._loaded):
            return loose
        return None

    def _read_ahead(self) -> None:
        if (
            self._spilled
            and self._reading is None
            and self._journal is not None
            and self._loaded < self.safe
            and len(self._head) < PAGE
            and self._head_bytes < _HEAD_BYTES
        ):
            self._reading = object()
            done = partial(self._page_came, self._reading, self.safe)
            self._journal.read(self.name, self._loaded, self.safe, PAGE, done)

    def _page_came(self, reading: object, through: int, rows: Sequence[Row] | Failure) -> None:
        if reading is not self._reading:
            return
        if isinstance(rows, Failure):
            self._monitor.report(self.name, rows.text)
            self._monitor.at(time.monotonic() + REREAD_AFTER, partial(self._read_again, reading))
            return
        self._monitor.report(self.name, None)
        self._reading = None
        self._head.extend((row.seq, row.message) for row in rows)
        self._head_bytes += sum(len(row.message.body) for row in rows)
        self._spilled -= len(rows)
        self._loaded = rows[-1].seq if rows else through
        self._changed(True)

    def _read_again(self, reading: object) -> None:
        if reading is self._reading:
            self._reading = None
            self._read_ahead()

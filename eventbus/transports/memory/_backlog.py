"""The events of a queue that wait: in memory, in the store, or parked until a retry is due."""

from __future__ import annotations

import heapq
import math
import time
from collections import deque
from functools import partial
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, TypeAlias

from actors.model import Failure, Message
from actors.ports import QueueStatistics, Row
from eventbus.transports.memory._journal import REREAD_AFTER, is_storable

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from eventbus.transports.memory._journal import Journal, Monitor

Entry: TypeAlias = tuple[int, Message]
"""An event with its place in the queue."""


def weight(message: Message) -> int:
    """The bytes of its body. An object handed over by reference weighs nothing."""
    body = message.body
    return len(body) if type(body) is bytes else 0


class MemoryBacklog:
    """First what was given back, in its first order, and then what was never handed out."""

    def __init__(self) -> None:
        self.fresh: deque[Message] = deque()
        self.returned: list[Entry] = []
        self.size = 0
        """The bodies' bytes, if `weighed`."""
        self.weighed = False
        self._taken = 0

    def __len__(self) -> int:
        return len(self.fresh) + len(self.returned)

    def weigh(self) -> None:
        """Keep `size` from now on. Nobody may then append to `fresh` directly."""
        if not self.weighed:
            self.weighed = True
            self.size = sum(map(weight, self.oldest(len(self))))

    def append(self, message: Message) -> None:
        self.fresh.append(message)
        self.size += weight(message)

    def peek(self) -> Message | None:
        """The event that `take` would give first."""
        if self.returned:
            return self.returned[0][1]
        return self.fresh[0] if self.fresh else None

    def take(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        """Some of the oldest events with their places, and whether they were handed out before."""
        seqs: Sequence[int]
        messages: Sequence[Message]
        if again := bool(self.returned):
            entries = [heapq.heappop(self.returned) for _ in range(min(most, len(self.returned)))]
            seqs, messages = zip(*entries, strict=True)
        else:
            messages = list(map(deque.popleft, repeat(self.fresh, min(most, len(self.fresh)))))
            seqs = range(self._taken, self._taken + len(messages))
            self._taken += len(messages)
        if self.weighed:
            # An event that was being offered as `weigh` began was never added.
            self.size = max(self.size - sum(map(weight, messages)), 0)
        return seqs, messages, again

    def give_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            heapq.heappush(self.returned, entry)
            self.size += weight(entry[1])

    def finish(self, entries: Iterable[Entry], *, moved: bool = False) -> None:
        """These taken events are done with, or have just been `moved` to another queue."""

    def oldest(self, most: int) -> list[Message]:
        """The first events, which stay."""
        returned = (message for _, message in sorted(self.returned))
        return list(islice(chain(returned, self.fresh), most))

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Remove the events that are wanted, wherever they stand."""
        found = list(filter(wanted, self.oldest(len(self))))
        self.returned = sorted(entry for entry in self.returned if not wanted(entry[1]))
        kept = [message for message in self.fresh if not wanted(message)]
        self.fresh.clear()
        self.fresh.extend(kept)
        self.size -= sum(map(weight, found))
        return found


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

"""The events of a queue that wait: in memory, in the store, or parked until a retry is due."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice, repeat

from actors.model import Message, Row
from actors.ports import EVENT_BYTES
from actors.promise import Failure
from actors.store import QueueStatistics
from actors.supervision._clock import monotonic
from eventbus.transports.memory._consumer import Numbered
from eventbus.transports.memory._journal import Journal, Monitor, Page

PAGE = 1000
_HEAD_ROWS = 4 * PAGE
_HEAD_BYTES = 4 << 20
_MAX_READS = 64
_BYTES_A_READ = 64 << 10
"""A retry counts as one more read towards `_MAX_READS` for each time that it has this size."""
_REREAD_AFTER = 5.0
"""Seconds until a failed read is tried again."""


def body_size(message: Message) -> int:
    """The size of a message's body in bytes. An object that is passed by reference counts as 0."""
    body = message.body
    return len(body) if type(body) is bytes else 0


def is_storable(message: Message) -> bool:
    return message.persist and type(message.body) is bytes


class MemoryBacklog:
    """Holds a queue's events in memory. Requeued ones go out first, in their original order."""

    def __init__(self) -> None:
        self.fresh: deque[Message] = deque()
        self.requeued: list[Numbered] = []
        self.size = 0
        """The bodies' bytes. Counting costs time, so this is right only if `tracks_size`."""
        self.tracks_size = False
        self.large_bytes = 0
        """The sum of `large_size` over the waiting events."""
        self._last = 0

    def __len__(self) -> int:
        return len(self.fresh) + len(self.requeued)

    def track_size(self) -> None:
        if not self.tracks_size:
            self.tracks_size = True
            self.size = sum(map(body_size, self.oldest(len(self))))

    def large_size(self, message: Message) -> int:
        """The size of a body over `EVENT_BYTES` that would wait only in memory, or else 0."""
        return size if (size := body_size(message)) > EVENT_BYTES else 0

    def append(self, message: Message) -> None:
        self.size += (size := body_size(message))
        if size > EVENT_BYTES:
            self.large_bytes += size
        self.fresh.append(message)

    def peek(self) -> Message | None:
        """The event that `take` would give first."""
        return self.requeued[0][1] if self.requeued else self._peek_fresh()

    def take(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        """Remove up to `most` of the oldest events. Returns (numbers, messages, redelivered)."""
        seqs: Sequence[int]
        messages: Sequence[Message]
        if redelivered := bool(self.requeued):
            entries = [heapq.heappop(self.requeued) for _ in range(min(most, len(self.requeued)))]
            seqs, messages = zip(*entries, strict=True)
        else:
            seqs, messages, redelivered = self._take_fresh(most)
        if self.tracks_size:
            # An event that was being offered as `track_size` began was never counted.
            self.size = max(self.size - sum(map(body_size, messages)), 0)
        if self.large_bytes:
            self.large_bytes -= sum(map(self.large_size, messages))
        return seqs, messages, redelivered

    def requeue(self, entries: Iterable[Numbered]) -> None:
        for entry in entries:
            heapq.heappush(self.requeued, entry)
            self.size += body_size(entry[1])
            self.large_bytes += self.large_size(entry[1])

    def finish(self, entries: Iterable[Numbered], *, moved: bool = False) -> None:
        """Forget taken events, which are done with or have just been `moved` to another queue."""

    def oldest(self, most: int) -> list[Message]:
        """Return the first events that are only in memory, without removing them."""
        requeued = (message for _, message in sorted(self.requeued))
        return list(islice(chain(requeued, self.fresh), most))

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Remove the wanted events that are only in memory, wherever they stand."""
        found = list(filter(wanted, self.oldest(len(self))))
        self.requeued = sorted(entry for entry in self.requeued if not wanted(entry[1]))
        self.fresh = deque(message for message in self.fresh if not wanted(message))
        self.size -= sum(map(body_size, found))
        self.large_bytes -= sum(map(self.large_size, found))
        return found

    def _peek_fresh(self) -> Message | None:
        return self.fresh[0] if self.fresh else None

    def _take_fresh(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        messages = list(map(deque.popleft, repeat(self.fresh, min(most, len(self.fresh)))))
        self._last += len(messages)
        return range(self._last - len(messages), self._last), messages, False


class StoredQueue(MemoryBacklog):
    """Holds a queue's events in the store, and hands out a row only once it is committed.

    In place of `fresh` it has the first rows in `_head`, and the events that are `unstored`.
    """

    def __init__(self, name: str, monitor: Monitor, answered: Callable[[bool], None]) -> None:
        """`answered` is called when the store answers a commit or a read, with True for success."""
        super().__init__()
        self.name = name
        self.tracks_size = True
        self.unstored: deque[Numbered] = deque()
        """Events that are not to be stored. They are numbered among the rows, to keep order."""
        self.last_committed = 0
        self._monitor = monitor
        self._answered = answered
        self._journal: Journal | None = None
        self._head: deque[Numbered] = deque()
        self._head_bytes = 0
        self._loaded = 0
        """Rows after this one are in the store alone, and `_spilled` counts them."""
        self._spilled = 0
        self._inherited = 0
        """Rows up to this one may have been handed out by an earlier run."""
        self._reading: object | None = None
        """A token for the page that is being read. The answer to any other read is stale."""

    def __len__(self) -> int:
        return len(self._head) + self._spilled + len(self.unstored) + len(self.requeued)

    def attach(self, journal: Journal | None, statistics: QueueStatistics) -> None:
        """Start again from what the store holds. With no journal, forget the stored rows."""
        self._journal = journal
        self._reading = None
        self._head.clear()
        self.requeued = sorted(entry for entry in self.requeued if not is_storable(entry[1]))
        in_memory = (*self.requeued, *self.unstored)
        self.size = statistics.size + sum(body_size(message) for _, message in in_memory)
        self._head_bytes = self._loaded = 0
        self._spilled = statistics.rows
        self._inherited = statistics.last
        self.last_committed = self._last = max(self._last, statistics.last)
        self._monitor.report_read(self.name)

    def large_size(self, message: Message) -> int:
        return 0 if message.persist else super().large_size(message)

    def append(self, message: Message) -> None:
        self._last = seq = self._last + 1
        size = body_size(message)
        if self._journal is None or not is_storable(message):
            self.size += size
            self.unstored.append((seq, message))
            self.large_bytes += self.large_size(message)
            return
        spills = self._spilled or len(self._head) >= _HEAD_ROWS or self._head_bytes >= _HEAD_BYTES
        self._journal.put(self, Row(seq, message))  # No call may follow: see `Journal`.
        self.size += size
        if spills:
            self._spilled += 1
        else:
            self._head += ((seq, message),)
            self._head_bytes += size
            self._loaded = seq

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        if self._journal is not None:
            self.last_committed = rows[-1].seq
            if failure is not None:
                self.withdraw(rows)
            self._answered(failure is None)

    def requeue(self, entries: Iterable[Numbered]) -> None:
        for entry in entries:
            self.size += body_size(entry[1])
            self.large_bytes += self.large_size(entry[1])
            if entry[0] > self._loaded and is_storable(entry[1]):
                self._spilled += 1
            else:
                heapq.heappush(self.requeued, entry)

    def finish(self, entries: Iterable[Numbered], *, moved: bool = False) -> None:
        rows = [entry for entry in entries if is_storable(entry[1])]
        if not rows or self._journal is None:
            return
        seqs = [seq for seq, _ in rows]
        if moved:
            self._journal.move(self.name, seqs, partial(self.requeue, rows))
        else:
            self._journal.remove(self.name, seqs)

    def first(self) -> Message | tuple[int, int] | None:
        """The first event that waits; or, if that is not read yet, the range of rows it is in."""
        if self.requeued or self._head or not self._spilled:
            firsts = [*self.requeued[:1], *islice(self._head, 1), *islice(self.unstored, 1)]
            return min(firsts)[1] if firsts else None
        return self._loaded, self.last_committed

    def waiting_among(self, rows: Sequence[Row]) -> list[Numbered]:
        """Return the rows among `rows` that no consumer holds."""
        here = {seq for seq, _ in (*self._head, *self.requeued)}
        return [(row.seq, row.message) for row in rows if row.seq > self._loaded or row.seq in here]

    def withdraw(self, rows: Sequence[Row]) -> list[Numbered]:
        """Remove and return the rows among `rows` that no consumer holds, wherever they stand."""
        entries = self.waiting_among(rows)
        seqs = {seq for seq, _ in entries}
        self._head = deque(entry for entry in self._head if entry[0] not in seqs)
        self._head_bytes = sum(body_size(message) for _, message in self._head)
        self.requeued = sorted(entry for entry in self.requeued if entry[0] not in seqs)
        self._spilled -= sum(seq > self._loaded for seq in seqs)
        self.size -= sum(body_size(message) for _, message in entries)
        # A page that is on its way may hold some of them.
        self._reading = None
        return entries

    def oldest(self, most: int) -> list[Message]:
        entries = (*sorted(self.requeued), *self.unstored)
        return [message for _, message in entries if not is_storable(message)][:most]

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        found = super().extract(lambda message: not is_storable(message) and wanted(message))
        self.unstored = deque(e for e in self.unstored if is_storable(e[1]) or not wanted(e[1]))
        return found

    def _peek_fresh(self) -> Message | None:
        if (source := self._next_source()) is not None:
            return source[0][1]
        self._read_ahead()
        return None

    def _take_fresh(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        entries: list[Numbered] = []
        redelivered = False
        while len(entries) < most and (source := self._next_source()) is not None:
            inherited = source is self._head and source[0][0] <= self._inherited
            if entries and inherited != redelivered:
                break
            redelivered = inherited
            entries.append(source.popleft())
            if source is self._head:
                self._head_bytes -= len(entries[-1][1].body)
        self._read_ahead()
        return [seq for seq, _ in entries], [message for _, message in entries], redelivered

    def _next_source(self) -> deque[Numbered] | None:
        """`_head` or `unstored`, whichever has the next event. None if it is not ready yet."""
        head, unstored = self._head, self.unstored
        if head and not (unstored and unstored[0][0] < head[0][0]):
            return head if head[0][0] <= self.last_committed else None
        if unstored and (head or not self._spilled or unstored[0][0] <= self._loaded):
            return unstored
        return None

    def _read_ahead(self) -> None:
        unread = self._spilled and self._loaded < self.last_committed
        has_room = len(self._head) < PAGE and self._head_bytes < _HEAD_BYTES
        if unread and has_room and self._reading is None and self._journal is not None:
            self._reading = object()
            done = partial(self._on_page, self._reading, self.last_committed)
            self._journal.read(self.name, self._loaded, self.last_committed, PAGE, done)

    def _on_page(self, reading: object, through: int, rows: Page) -> None:
        if reading is not self._reading:
            return
        self._monitor.report_read(self.name, rows)
        if isinstance(rows, Failure):
            self._monitor.call_at(monotonic() + _REREAD_AFTER, partial(self._reread, reading))
            return
        self._reading = None
        self._head.extend((row.seq, row.message) for row in rows)
        self._head_bytes += sum(len(row.message.body) for row in rows)
        self._spilled -= len(rows)
        self._loaded = rows[-1].seq if rows else through
        self._answered(True)

    def _reread(self, reading: object) -> None:
        if reading is self._reading:
            self._reading = None
            self._read_ahead()


class ParkedRetries:
    """Holds a queue's retries, and calls `release` with each when it is due.

    Of a stored retry, only its number, its time and its weight as a read stay in memory.
    """

    def __init__(self, name: str, monitor: Monitor, release: Callable[[Message], None]) -> None:
        self.name = name
        self._monitor = monitor
        self._release = release
        self._journal: Journal | None = None
        self._heap: list[tuple[float, int, Message | int]] = []
        self._last = 0
        self._uncommitted = 0
        self._reads = 0
        self._timer = math.inf

    def __len__(self) -> int:
        return len(self._heap) + self._uncommitted

    @property
    def due(self) -> float | None:
        """When the next retry is released. 0 while a read or a commit is under way."""
        if self._reads or self._uncommitted:
            return 0
        return self._heap[0][0] if self._heap else None

    def attach(self, journal: Journal | None, statistics: QueueStatistics) -> None:
        """Start again from what the store holds. With no journal, forget the stored retries."""
        self._journal = journal
        self._heap = sorted(parked for parked in self._heap if isinstance(parked[2], Message))
        self._last = max(self._last, statistics.last)
        self._reads = self._uncommitted = 0
        self._monitor.report_read(self.name)
        if journal is not None and statistics.rows:
            self._scan(journal, 0, statistics.last)

    def clear(self) -> None:
        self._heap.clear()

    def park(self, message: Message, delay: float) -> None:
        due = monotonic() + delay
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
                self._push_row(row)

    def _push_row(self, row: Row) -> None:
        self._push(row.due or 0, row.seq, 1 + len(row.message.body) // _BYTES_A_READ)

    def _push(self, due: float, seq: int, retry: Message | int) -> None:
        heapq.heappush(self._heap, (due, seq, retry))
        self._set_timer()

    def _set_timer(self) -> None:
        if self._heap and self._heap[0][0] < self._timer:
            self._timer = self._heap[0][0]
            self._monitor.call_at(self._timer, partial(self._on_timer, self._timer))

    def _on_timer(self, timer: float) -> None:
        if timer != self._timer:
            return
        self._timer = math.inf
        now = monotonic()
        while self._heap and self._heap[0][0] <= now:
            if self._reads >= _MAX_READS:
                return  # The next answer sets the timer again.
            _, seq, retry = heapq.heappop(self._heap)
            if isinstance(retry, Message):
                self._release(retry)
            elif self._journal is not None:
                self._reads += retry
                self._journal.read(self.name, seq - 1, seq, 1, partial(self._on_row, seq, retry))
        self._set_timer()

    def _on_row(self, seq: int, weight: int, rows: Page) -> None:
        if self._journal is None:
            return
        self._reads -= weight
        if rows:
            self._monitor.report_read(self.name, rows)
        if isinstance(rows, Failure):
            self._postpone(seq, weight)
        elif rows:
            self._release(rows[0].message)
            self._journal.move(self.name, (seq,), partial(self._postpone, seq, weight))
        self._set_timer()

    def _postpone(self, seq: int, weight: int) -> None:
        self._push(monotonic() + _REREAD_AFTER, seq, weight)

    def _scan(self, journal: Journal, after: int, through: int) -> None:
        """Learn when the retries of an earlier run are due."""

        def on_page(rows: Page) -> None:
            if journal is not self._journal:
                return
            self._reads -= 1
            self._monitor.report_read(self.name, rows)
            if isinstance(rows, Failure):
                again = partial(self._scan, journal, after, through)
                self._monitor.call_at(monotonic() + _REREAD_AFTER, again)
                return
            for row in rows:
                self._push_row(row)
            if rows and rows[-1].seq < through:
                self._scan(journal, rows[-1].seq, through)

        if journal is self._journal:
            self._reads += 1
            journal.read(self.name, after, through, PAGE, on_page)

"""The publisher actor's state machine: accepted events, until a broker has answered for each."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from actors import promise as promises
from actors.messages import Flush
from actors.model import Outgoing, Row, ToDead, ToReply, ToRetry
from actors.ports import EVENT_BYTES
from actors.store import QueueStatistics

WINDOW = 1000
"""The most publishes that may wait for a broker's answer."""
_WINDOW_BYTES = 8 << 20
_OUTSIDE_WINDOW_BYTES = 32 << 20
_CACHE_BYTES = 8 << 20
"""How much of what is in the store is also kept in memory."""
_NEVER = 1 << 62
_PRIORITY = frozenset((ToRetry, ToDead, ToReply))


class Gap(NamedTuple):
    """A run of events that are only in the store: those with `after < seq <= through`."""

    after: int
    through: int


class _LargeBodies:
    """The sizes of the large bodies among some events. A bound on the count covers small ones."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.total = 0

    def add(self, seqs: Iterable[int], entries: dict[int, Outgoing]) -> None:
        for seq in seqs:
            if (size := len(entries[seq].message.body)) > EVENT_BYTES and seq not in self.sizes:
                self.sizes[seq] = size
                self.total += size

    def remove(self, seqs: Iterable[int]) -> None:
        if self.sizes:
            self.total -= sum(self.sizes.pop(seq, 0) for seq in seqs)


class Backlog:
    """Keeps accepted events in order, and decides which to send. Has no thread, clock or socket.

    Events are numbered upwards from 1. Retries, dead letters and replies have priority, and are
    numbered downwards from -1: an unacked delivery waits for each, which a long backlog would
    hold up.
    """

    def __init__(self, stored: QueueStatistics, cache: int) -> None:
        self.entries: dict[int, Outgoing] = {}
        self.stored: set[int] = set()
        """The numbers of the `entries` that have a row in the store."""
        self.spilled = stored.rows
        """How many events are only in the store."""
        self.fetching: Gap | None = None
        """The gap that the store has been asked to read."""
        self.flushes: list[tuple[int, Flush]] = []
        """The flushes that wait, each with the number of the first event after it."""
        self._cache = cache
        self._first = self._next = stored.last + 1
        self._next_priority = -1
        self._committing: deque[range] = deque()
        self._waiting: deque[int | Gap] = deque([Gap(0, stored.last)] if stored.rows else [])
        self._priority: deque[int] = deque()
        self._in_flight: dict[int, None] = {}
        self._outside_window: set[int] = set()
        """Events in flight that wait for their address. Up to `cache` are outside the window."""
        self._suspects: set[int] = set()
        """Events in flight when the broker hung up over one of them. They are resent one by one."""
        self._confirmed_elsewhere: set[int] = set()
        """Unanswered events that other brokers have confirmed. The window bounds them."""
        self._deferred: set[int] = set()
        """Stored events whose receipts wait for the broker, so that they cannot leave memory."""
        self._large_held = _LargeBodies()
        self._large_cached = _LargeBodies()
        self._large_in_flight = _LargeBodies()
        self._large_outside_window = _LargeBodies()
        self._expected: dict[str, int] = {}
        self._holds: dict[str, int] = {}

    @property
    def held(self) -> int:
        """How many events have to stay in memory."""
        return (
            len(self.entries)
            - len(self.stored)
            - len(self._confirmed_elsewhere)
            + len(self._deferred)
        )

    @property
    def held_bytes(self) -> int:
        """The total size of the large bodies that have to stay in memory."""
        return self._large_held.total

    @property
    def in_flight(self) -> int:
        """How many events wait for the broker's answer."""
        return len(self._in_flight)

    @property
    def sends_large_bodies(self) -> bool:
        """Whether any event that waits for the broker's answer is large."""
        return bool(self._large_in_flight.sizes)

    @property
    def next_seq(self) -> int:
        """The number that the next event will get."""
        return self._next

    def accept(self, batch: Sequence[Outgoing], *, commit: bool) -> range:
        """Add new events. Returns the numbers of the events that have no priority.

        With `commit`, these wait for `committed` before they can be sent.
        """
        if not _PRIORITY.isdisjoint([type(entry.target) for entry in batch]):
            for entry in batch:
                if type(entry.target) in _PRIORITY:
                    self.entries[self._next_priority] = entry
                    self._large_held.add([self._next_priority], self.entries)
                    self._priority.append(self._next_priority)
                    self._next_priority -= 1
            batch = [entry for entry in batch if type(entry.target) not in _PRIORITY]
        seqs = range(self._next, self._next + len(batch))
        self._next = seqs.stop
        self.entries.update(zip(seqs, batch, strict=True))
        if [entry for entry in batch if len(entry.message.body) > EVENT_BYTES]:
            self._large_held.add(seqs, self.entries)
        if commit:
            self._committing.append(seqs)
        else:
            self._waiting.extend(seqs)
        return seqs

    def committed(self, *, saved: bool, keep_mandatory: bool) -> list[Outgoing]:
        """The store has answered for the oldest batch. Returns the events to resolve by that.

        Events leave memory if they were not saved, or if too many wait already. With
        `keep_mandatory`, mandatory ones stay and are not returned, since the broker decides their
        outcome.
        """
        answered, waiting, large = [], self._waiting, self._large_held.sizes
        for seq in self._committing.popleft():
            entry = self.entries[seq]
            if not entry.spool:
                waiting.append(seq)
                continue
            if deferred := saved and keep_mandatory and entry.mandatory:
                self._deferred.add(seq)
            else:
                answered.append(entry)
            fits = len(self.stored) < self._cache
            if seq in large and not deferred:
                self._large_held.remove([seq])
                if fits := fits and saved and self._large_cached.total < _CACHE_BYTES:
                    self._large_cached.add([seq], self.entries)
            if not saved:
                del self.entries[seq]
            elif deferred or fits:
                self.stored.add(seq)
                waiting.append(seq)
            else:
                self.spilled += 1  # First, so that other threads see it in at least one place.
                del self.entries[seq]
                last = waiting[-1] if waiting else None
                if isinstance(last, Gap):
                    waiting[-1] = Gap(last.after, seq)
                else:
                    waiting.append(Gap(seq - 1, seq))
        return answered

    def stop_deferring(self) -> list[Outgoing]:
        """The broker is away. Returns the stored events whose receipts waited for it."""
        seqs, self._deferred = sorted(self._deferred), set()
        self._large_held.remove(seqs)
        self._large_cached.add(seqs, self.entries)
        return [self.entries[seq] for seq in seqs]

    def gap(self) -> Gap | None:
        """The events that must be read from the store before more can be sent, if any."""
        head = self._waiting[0] if self._waiting else None
        return head if isinstance(head, Gap) else None

    def fetched(self, asked: Gap, rows: Sequence[Row]) -> None:
        """Put the first rows of a gap in its place. With no rows, the gap is used up."""
        at, gap = next((i, item) for i, item in enumerate(self._waiting) if isinstance(item, Gap))
        after = rows[-1].seq if rows else asked.through
        self._waiting.rotate(-at)
        self._waiting.popleft()
        if after < gap.through:
            self._waiting.appendleft(Gap(after, gap.through))
        settled = promises.resolved()
        for row in reversed(rows):
            assert row.target is not None
            self.entries[row.seq] = Outgoing(row.target, row.message, settled, row.mandatory, True)
            self.stored.add(row.seq)
            self._waiting.appendleft(row.seq)
        self._waiting.rotate(at)
        self._large_cached.add([row.seq for row in rows], self.entries)
        self.spilled -= len(rows)

    def hold(self, key: str, *, first: bool) -> None:
        """Send nothing that came after a consumer was first expected, until it is released."""
        if first:
            # What an earlier run left in the store is for this run's first subscriptions too.
            self._expected[key] = 0 if self._next == self._first else self._next
        if key in self._expected:
            self._holds[key] = self._expected[key]

    def release(self, key: str, *, for_good: bool) -> None:
        """Stop waiting for a consumer."""
        self._holds.pop(key, None)
        if for_good:
            self._expected.pop(key, None)

    def sendable(self) -> list[int]:
        """The events to send now, which count as in flight from here on."""
        window = 1 if self._suspects else WINDOW + min(len(self._outside_window), self._cache)
        room = window - len(self._in_flight)
        if large := self._large_held.sizes or self._large_cached.sizes or self.sends_large_bodies:
            room = self._room_in_bytes(room)
        seqs = [self._priority.popleft() for _ in range(min(room, len(self._priority)))]
        waiting = self._waiting
        if waiting and room > len(seqs):
            limit = min(self._holds.values(), default=_NEVER)
            for _ in range(min(room - len(seqs), len(waiting))):
                seq = waiting.popleft()
                if isinstance(seq, Gap) or seq >= limit:
                    waiting.appendleft(seq)
                    break
                seqs.append(seq)
        self._in_flight.update(dict.fromkeys(seqs))
        if large:
            self._large_in_flight.add(seqs, self.entries)
        return seqs

    def exempt_from_window(self, seqs: Iterable[int]) -> None:
        """Let other events be sent in the place of these, which stay in flight."""
        seqs = [seq for seq in seqs if seq in self._in_flight]
        self._outside_window.update(seqs)
        self._large_outside_window.add(seqs, self.entries)

    def _room_in_bytes(self, most: int) -> int:
        """How many of the next events start within the window's bytes."""
        outside = min(self._large_outside_window.total, _OUTSIDE_WINDOW_BYTES)
        count, total = 0, self._large_in_flight.total - outside
        for seq in islice(chain(self._priority, self._waiting), max(most, 0)):
            if total >= _WINDOW_BYTES or isinstance(seq, Gap):
                break
            count += 1
            total += len(self.entries[seq].message.body)
        return count

    def finish(self, seqs: Iterable[int]) -> tuple[list[Outgoing], list[int]]:
        """Remove these events. Returns them, and the numbers of those with a row in the store."""
        seqs = [seq for seq in seqs if seq in self.entries]
        for seq in seqs:
            self._in_flight.pop(seq, None)
        if self._suspects:
            self._suspects.difference_update(seqs)
        if self._outside_window:
            self._outside_window.difference_update(seqs)
            self._large_outside_window.remove(seqs)
        if self._confirmed_elsewhere:
            self._confirmed_elsewhere.difference_update(seqs)
        if self._deferred:
            self._deferred.difference_update(seqs)
        for large in (self._large_held, self._large_cached, self._large_in_flight):
            large.remove(seqs)
        rows = [seq for seq in seqs if seq in self.stored] if self.stored else []
        self.stored.difference_update(rows)
        return list(map(self.entries.pop, seqs)), rows

    def rewind(self, *, blame: bool) -> tuple[list[int], list[int]]:
        """Queue the events in flight again, since the channel has ended.

        Returns the event that made the broker hang up, if that is known, and the events that do not
        persist and so are never sent twice. The caller must `finish` both.
        """
        self._large_held.add(self._confirmed_elsewhere, self.entries)
        self._large_in_flight, self._large_outside_window = _LargeBodies(), _LargeBodies()
        in_flight, self._in_flight, self._confirmed_elsewhere = list(self._in_flight), {}, set()
        self._outside_window.clear()
        if blame and len(in_flight) == 1 and in_flight[0] in self._suspects:
            return in_flight, []
        again = [seq for seq in in_flight if self.entries[seq].message.persist]
        self._priority.extendleft(seq for seq in reversed(again) if seq < 0)
        self._waiting.extendleft(seq for seq in reversed(again) if seq > 0)
        if blame:
            self._suspects.update(again)
        return [], [seq for seq in in_flight if not self.entries[seq].message.persist]

    def shed(self, most: int) -> list[int]:
        """Take out of the queue the oldest events that other brokers have confirmed.

        Events in flight cannot be taken back, so they only stop counting as held.
        """
        unstored = self._in_flight.keys() - self.stored - self._confirmed_elsewhere
        self._confirmed_elsewhere.update(
            seq for seq in unstored if promises.is_safe_elsewhere(self.entries[seq].promise)
        )
        self._large_held.remove(self._confirmed_elsewhere)
        most += max(self.held - self._cache, 0)
        shed: list[int] = []
        kept: list[int | Gap] = []
        while self._waiting and len(shed) < most:
            seq = self._waiting.popleft()
            if isinstance(seq, int) and seq not in self.stored:
                covered = promises.is_safe_elsewhere(self.entries[seq].promise)
                (shed if covered else kept).append(seq)
            else:
                kept.append(seq)
        self._waiting.extendleft(reversed(kept))
        return shed

    def oldest(self) -> int:
        """The lowest number of an event that the broker has not answered for."""
        head = self._waiting[0] if self._waiting else self._next
        return min(
            head.after + 1 if isinstance(head, Gap) else head,
            next((seq for seq in self._in_flight if seq > 0), self._next),
            self._committing[0].start if self._committing else self._next,
        )

    def unsafe(self) -> list[Outgoing]:
        """The persistent events that are only in memory, in order."""
        entries = self.entries
        seqs = sorted(seq for seq in entries.keys() - self.stored if seq > 0)
        return [entries[seq] for seq in seqs if entries[seq].message.persist]

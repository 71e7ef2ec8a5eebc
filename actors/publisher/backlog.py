"""The publisher actor's state machine: accepted events, in order, until a broker has answered for
each.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from actors import promise as promises
from actors.model import Outgoing

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.ports import QueueStatistics, Row

WINDOW = 1000
"""The most publishes that a broker has not answered."""
_NEVER = 1 << 62


class Gap(NamedTuple):
    """A run of events that are only in the store: those with `after < seq <= through`."""

    after: int
    through: int


class Backlog:
    """Has no thread, clock or socket. Events count up from 1, and copies down from -1.

    Copies (retries, dead letters, replies) go first and wait for nothing: an unacked delivery
    stands behind each, and would be held up by a long backlog.
    """

    def __init__(self, statistics: QueueStatistics, cache: int) -> None:
        self.entries: dict[int, Outgoing] = {}
        self.stored: set[int] = set()
        """Those of `entries` that have a row in the store."""
        self.spilled = statistics.rows
        self._cache = cache
        self._first = self._next = statistics.last + 1
        self._next_copy = -1
        self._committing: deque[range] = deque()
        self._waiting: deque[int | Gap] = deque(
            [Gap(0, statistics.last)] if statistics.rows else []
        )
        self._copies: deque[int] = deque()
        self._flying: dict[int, None] = {}
        self._suspects: set[int] = set()
        self._excused: set[int] = set()
        """Unanswered events that other brokers have confirmed. The window bounds them."""
        self._expected: dict[str, int] = {}
        self._holds: dict[str, int] = {}

    @property
    def held(self) -> int:
        """How many events have no place but memory."""
        return len(self.entries) - len(self.stored) - len(self._excused)

    @property
    def mark(self) -> int:
        """The number that the next event will get."""
        return self._next

    def accept(self, batch: Sequence[Outgoing], *, commit: bool) -> range:
        """Number new events. With `commit`, they wait for `committed` before they can be sent."""
        seqs = range(self._next, self._next + len(batch))
        self._next = seqs.stop
        self.entries.update(zip(seqs, batch, strict=True))
        if commit:
            self._committing.append(seqs)
        else:
            self._waiting.extend(seqs)
        return seqs

    def accept_copy(self, copy: Outgoing) -> None:
        """Put a copy ahead of all events."""
        self.entries[self._next_copy] = copy
        self._copies.append(self._next_copy)
        self._next_copy -= 1

    def committed(self, *, saved: bool, keep_mandatory: bool) -> list[Outgoing]:
        """The store has answered for the oldest batch. Returns the events that it spoke of.

        They leave memory if they were not saved, or if too many wait already. With
        `keep_mandatory`, mandatory ones stay and are not returned: the broker has the last word.
        """
        answered, waiting = [], self._waiting
        for seq in self._committing.popleft():
            entry = self.entries[seq]
            if not entry.spool:
                waiting.append(seq)
                continue
            deferred = saved and keep_mandatory and entry.mandatory
            if not deferred:
                answered.append(entry)
            if not saved:
                del self.entries[seq]
            elif deferred or len(self.stored) < self._cache:
                self.stored.add(seq)
                waiting.append(seq)
            else:
                del self.entries[seq]
                self.spilled += 1
                last = waiting[-1] if waiting else None
                if isinstance(last, Gap):
                    waiting[-1] = Gap(last.after, seq)
                else:
                    waiting.append(Gap(seq - 1, seq))
        return answered

    def gap(self) -> Gap | None:
        """What must be read from the store before more can be sent."""
        head = self._waiting[0] if self._waiting else None
        return head if isinstance(head, Gap) else None

    def fetched(self, asked: Gap, rows: Sequence[Row]) -> None:
        """Put the first rows of a gap in its place. No rows means that it is used up."""
        at, gap = next((i, item) for i, item in enumerate(self._waiting) if isinstance(item, Gap))
        after = rows[-1].seq if rows else asked.through
        self._waiting.rotate(-at)
        self._waiting.popleft()
        if after < gap.through:
            self._waiting.appendleft(Gap(after, gap.through))
        settled = promises.Promise()
        promises.resolve(settled)
        for row in reversed(rows):
            assert row.target is not None
            self.entries[row.seq] = Outgoing(row.target, row.message, settled, row.mandatory, True)
            self.stored.add(row.seq)
            self._waiting.appendleft(row.seq)
        self._waiting.rotate(at)
        self.spilled -= len(rows)

    def hold(self, key: str, *, first: bool) -> None:
        """Send nothing that came after a source was first expected, until it is released."""
        if first:
            # What an earlier run left in the store is for this run's first subscriptions too.
            self._expected[key] = 0 if self._next == self._first else self._next
        if key in self._expected:
            self._holds[key] = self._expected[key]

    def release(self, key: str, *, for_good: bool) -> None:
        """Stop waiting for a source."""
        self._holds.pop(key, None)
        if for_good:
            self._expected.pop(key, None)

    def launch(self) -> list[int]:
        """What to send now."""
        room = (1 if self._suspects else WINDOW) - len(self._flying)
        seqs = [self._copies.popleft() for _ in range(min(room, len(self._copies)))]
        waiting = self._waiting
        if waiting and room > len(seqs):
            fence = min(self._holds.values(), default=_NEVER)
            for _ in range(min(room - len(seqs), len(waiting))):
                seq = waiting.popleft()
                if isinstance(seq, Gap) or seq >= fence:
                    waiting.appendleft(seq)
                    break
                seqs.append(seq)
        self._flying.update(dict.fromkeys(seqs))
        return seqs

    def finish(self, seqs: Iterable[int]) -> tuple[list[Outgoing], list[int]]:
        """Forget these. Returns them, and the numbers of those that have a row."""
        seqs = [seq for seq in seqs if seq in self.entries]
        for seq in seqs:
            self._flying.pop(seq, None)
        if self._suspects:
            self._suspects.difference_update(seqs)
        if self._excused:
            self._excused.difference_update(seqs)
        rows = [seq for seq in seqs if seq in self.stored] if self.stored else []
        self.stored.difference_update(rows)
        return list(map(self.entries.pop, seqs)), rows

    def rewind(self, *, blame: bool) -> tuple[list[int], list[int]]:
        """The channel has ended. Returns the culprit, if known, and what is never sent twice."""
        flying, self._flying, self._excused = list(self._flying), {}, set()
        if blame and len(flying) == 1 and flying[0] in self._suspects:
            return flying, []
        again = [seq for seq in flying if self.entries[seq].message.persist]
        self._copies.extendleft(seq for seq in reversed(again) if seq < 0)
        self._waiting.extendleft(seq for seq in reversed(again) if seq > 0)
        if blame:
            self._suspects.update(again)
        return [], [seq for seq in flying if not self.entries[seq].message.persist]

    def shed(self, most: int) -> list[int]:
        """Take out of the queue the oldest events that other brokers have confirmed.

        Those on the wire cannot be taken back, so they stop counting as held.
        """
        unstored = self._flying.keys() - self.stored - self._excused
        self._excused.update(
            seq for seq in unstored if promises.is_covered(self.entries[seq].promise)
        )
        most += max(self.held - self._cache, 0)
        shed: list[int] = []
        kept: list[int | Gap] = []
        while self._waiting and len(shed) < most:
            seq = self._waiting.popleft()
            if isinstance(seq, int) and seq not in self.stored:
                covered = promises.is_covered(self.entries[seq].promise)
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
            next((seq for seq in self._flying if seq > 0), self._next),
            self._committing[0].start if self._committing else self._next,
        )

    def unsafe(self) -> list[Outgoing]:
        """The persistent events, in order, that have no place but memory."""
        entries = self.entries
        seqs = sorted(seq for seq in entries.keys() - self.stored if seq > 0)
        return [entries[seq] for seq in seqs if entries[seq].message.persist]

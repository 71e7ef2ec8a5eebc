"""Gathers the transport's changes to the store into group commits."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
from collections import Counter, deque
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol

from actors.ports import Change
from actors.promise import SAFE, resolve, when_resolved

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.model import Failure, Message, Outgoing, QueueSpec
    from actors.ports import DriverListener, Row, StoreClient
    from actors.promise import Promise
    from eventbus.transports.memory._queue import MemoryQueue

log = logging.getLogger("eventbus")

REREAD_AFTER = 5.0
"""Seconds until a failed read is tried again."""

_MOST_PENDING = 10_000
_MOST_PENDING_BYTES = 4 << 20


def is_storable(message: Message) -> bool:
    return message.persist and type(message.body) is bytes


class RowOwner(Protocol):
    """Whoever numbers the rows of a stored queue."""

    @property
    def name(self) -> str:
        """The stored queue's."""

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        """The store has answered for these rows. Called under the lock."""


class _Commit:
    def __init__(self) -> None:
        self.clear: tuple[str, ...] = ()
        self.put: dict[RowOwner, list[Row]] = {}
        self.remove: dict[str, list[int]] = {}
        self.notes: dict[str, QueueSpec | None] = {}
        self.undo: list[Callable[[], None]] = []
        self.events: list[Outgoing] = []
        self.watchers: list[Promise] = []
        self.flushes: list[Promise] = []
        self.claimed = 0


class Journal:
    """One run's access to the store. A batch grows for as long as the last one is being written.

    Everything here is called under the monitor's lock.
    """

    def __init__(self, monitor: Monitor, store: StoreClient) -> None:
        self.store = store
        self.pending = 0
        self._monitor = monitor
        self._claimed = 0
        self._growing: _Commit | None = None
        self._sent: deque[_Commit] = deque()
        self._unsaved_notes: dict[str, QueueSpec | None] = {}
        self._closed = False

    def has_room(self, size: int, reserve: int) -> bool:
        return (
            self.pending < _MOST_PENDING + reserve
            and self._claimed < _MOST_PENDING_BYTES + reserve * size
            and self.store.has_room(size)
        )

    def put(self, owner: RowOwner, row: Row) -> None:
        rows = (self._growing or self._begin()).put
        if owner in rows:
            rows[owner].append(row)
        else:
            rows[owner] = [row]

    def answer_for(self, outgoing: Outgoing, size: int) -> None:
        """Resolve its promise with the commit of the rows that were just put."""
        batch = self._growing or self._begin()
        claimed = self.store.claim(size)
        batch.events.append(outgoing)
        batch.claimed += claimed
        self._claimed += claimed
        self.pending += 1

    def remove(self, stored_queue: str, seqs: Sequence[int]) -> None:
        """Remove committed rows. This waits for no batch, so a stop cannot overtake it."""
        self.store.write(Change(remove=((stored_queue, tuple(seqs)),)), None)

    def move(self, stored_queue: str, seqs: Sequence[int], undo: Callable[[], None]) -> None:
        """Remove rows in the same commit as their copies were just put in."""
        batch = self._growing or self._begin()
        batch.remove.setdefault(stored_queue, []).extend(seqs)
        batch.undo.append(undo)

    def note(self, spec: QueueSpec) -> None:
        (self._growing or self._begin()).notes[spec.name] = spec

    def erase(self, name: str, store: tuple[str, ...]) -> None:
        # A change clears before it puts, so earlier rows need a change of their own.
        self.send()
        batch = self._begin()
        batch.clear = store
        batch.notes[name] = None

    def watch(self, promise: Promise) -> None:
        """Give the promise the outcome of what was just written, and send that now."""
        (self._growing or self._begin()).watchers.append(promise)
        self.send()

    def flush(self, promise: Promise) -> bool:
        """Resolve the promise after the last commit. False if there is none to wait for."""
        last = self._growing or (self._sent[-1] if self._sent else None)
        if last is not None:
            last.flushes.append(promise)
        return last is not None

    def read(
        self,
        stored_queue: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """As `StoreClient.read`, but `done` runs under the lock, and only during this run."""

        def deliver(result: Sequence[Row] | Failure) -> None:
            with self._monitor:
                if not self._closed:
                    done(result)

        self.store.read(stored_queue, after, through, limit, deliver)

    def send_if_idle(self) -> None:
        if not self._sent and self._growing is not None:
            self.send()

    def send(self) -> None:
        batch, self._growing = self._growing, None
        if batch is not None:
            change = Change(
                batch.clear,
                tuple((owner.name, tuple(rows)) for owner, rows in batch.put.items()),
                tuple((stored_queue, tuple(seqs)) for stored_queue, seqs in batch.remove.items()),
                tuple(batch.notes.items()),
            )
            self._sent.append(batch)
            self.store.write(change, partial(self._written, batch), batch.claimed)

    def close(self) -> tuple[list[Outgoing], list[Promise]]:
        """Give up on the store. Returns the events and other promises that wait for it."""
        self._closed = True
        batches = [*self._sent, *([self._growing] if self._growing else [])]
        return (
            [event for batch in batches for event in batch.events],
            [promise for batch in batches for promise in (*batch.watchers, *batch.flushes)],
        )

    def _begin(self) -> _Commit:
        batch = self._growing = _Commit()
        batch.notes, self._unsaved_notes = self._unsaved_notes, {}
        return batch

    def _written(self, batch: _Commit, failure: Failure | None) -> None:
        result: Failure | Literal[True] = failure or SAFE
        with self._monitor:
            if self._closed:
                return
            self._sent.remove(batch)
            self.pending -= len(batch.events)
            self._claimed -= batch.claimed
            # Whoever finds nothing pending must find these done. Attaching a callback, below,
            # then runs those that wait, outside the lock.
            for event in batch.events:
                event.promise._outcome = result
            if failure is not None:
                self._recover(batch)
            for owner, rows in batch.put.items():
                owner.committed(rows, failure)
            self._monitor.room.notify_all()
        if failure is not None and batch.events:
            first = batch.events[0].message
            more = f" and {len(batch.events) - 1} more" if len(batch.events) > 1 else ""
            log.warning(
                "Event %r on %r%s was not stored: %s", first.id, first.topic, more, failure.text
            )
        for event in batch.events:
            if event.promise._callbacks:
                when_resolved(event.promise, lambda: None)
        for promise in batch.watchers:
            resolve(promise, result)
        for promise in batch.flushes:
            resolve(promise)

    def _recover(self, batch: _Commit) -> None:
        for undo in batch.undo:
            undo()
        notes = self._unsaved_notes if self._growing is None else self._growing.notes
        for name, spec in batch.notes.items():
            if spec is not None and not any(name in later.notes for later in self._sent):
                notes.setdefault(name, spec)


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

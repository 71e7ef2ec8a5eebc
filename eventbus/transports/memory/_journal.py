"""The lock that guards the transport, and the group commits that are gathered under it."""

import heapq
import itertools
import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

from actors.log import WarningLimiter, log_event
from actors.model import Change, Outgoing, QueueSpec, Row
from actors.ports import EVENT_BYTES, DriverListener
from actors.promise import SAFE, Failure, Outcome, Promise, resolve, resolve_deferred
from actors.store import StoreClient
from actors.supervision._clock import monotonic
from actors.supervision._threads import Condition

Page: TypeAlias = Sequence[Row] | Failure
"""The store's answer to a read."""

_MAX_PENDING = 10_000
_MAX_PENDING_BYTES = 4 << 20


class Monitor:
    """Guards all state of the transport, and collects the work for the driver's next turn.

    What a `with monitor:` block writes to the journal is committed together, and the driver is
    woken as the block ends.
    """

    def __init__(self) -> None:
        # Re-entrant, since a signal handler or a finalizer may publish in the middle of a publish.
        self.lock = threading.RLock()
        self.room = Condition(self.lock)
        self.journal: Journal | None = None
        self.listener: DriverListener | None = None
        self.changed: dict[Any, None] = {}
        """The queues that the next turn dispatches, as an ordered set."""
        self.drops: Counter[str] = Counter()
        self.overflowed = 0
        """How many events full queues have moved to their dead letters in this run."""
        self.warnings = WarningLimiter()
        self.stall_causes: dict[str, str] = {}
        """Why consuming is stalled, by unreadable stored queue or blocked partitioned group."""
        self.turn_coming = False
        self.must_wake = False
        self.timers: list[tuple[float, int, Callable[[], None]]] = []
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
        """Wake the driver. Call this outside the lock, since the driver takes that first."""
        self.must_wake = False
        if (listener := self.listener) is not None:
            listener.wake()

    def request_turn(self) -> None:
        if not self.turn_coming:
            self.must_wake = self.turn_coming = True

    def report_read(self, stored_queue: str, page: Page = ()) -> None:
        """Note why a stored queue cannot be read, or that it can."""
        if isinstance(page, Failure):
            self.stall_causes[stored_queue] = page.text
            self.request_turn()
        elif self.stall_causes.pop(stored_queue, None) is not None:
            self.request_turn()

    def call_at(self, due: float, action: Callable[[], None]) -> None:
        """Have the driver call `action` under the lock at the time `due`.

        Timers cannot be cancelled, so `action` must check that it is still wanted.
        """
        if not self.timers or due < self.timers[0][0]:
            self.request_turn()
        heapq.heappush(self.timers, (due, next(self._serial), action))

    def run_timers(self) -> None:
        now = monotonic()
        while self.timers and self.timers[0][0] <= now:
            heapq.heappop(self.timers)[2]()


class RowOwner(Protocol):
    """The backlog or set of retries that numbers the rows of the stored queue `name`."""

    name: str

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        """The store has answered for these rows. Called under the lock."""


class _GroupCommit:
    """The parts of one `Change`, and all that waits for its outcome."""

    def __init__(self, notes: dict[str, QueueSpec | None]) -> None:
        self.clear: tuple[str, ...] = ()
        self.put: dict[RowOwner, list[Row]] = defaultdict(list)
        self.remove: dict[str, list[int]] = defaultdict(list)
        self.notes = notes
        self.undo: list[Callable[[], None]] = []
        self.events: list[Outgoing] = []
        self.watchers: list[Promise] = []
        self.flushes: list[Promise] = []
        self.claimed = 0


class Journal:
    """Writes to the store for one run of the bus. Used only under the monitor's lock.

    A batch grows for as long as the one before it is being written.

    Publishers call it, and Python can raise `KeyboardInterrupt` at any call. So no call comes
    between changes that belong together: `+=` stands for `append`.
    """

    def __init__(self, monitor: Monitor, store: StoreClient) -> None:
        self.store = store
        self.pending = 0
        self._monitor = monitor
        self._claimed = 0
        self._growing: _GroupCommit | None = None
        self._sent: deque[_GroupCommit] = deque()
        self._unsaved_notes: dict[str, QueueSpec | None] = {}

    def has_room(self, reserve: int) -> bool:
        """Whether another event may wait for a commit."""
        return (
            self.pending < _MAX_PENDING + reserve
            and self._claimed < _MAX_PENDING_BYTES + reserve * EVENT_BYTES
        )

    def put(self, owner: RowOwner, row: Row) -> None:
        (self._growing or self._begin()).put[owner] += (row,)

    def confirm_on_commit(self, outgoing: Outgoing, size: int) -> None:
        """Resolve the event's promise with the commit of the rows that were just put."""
        batch = self._growing or self._begin()
        claimed = self.store.claim(size)
        batch.events += (outgoing,)
        batch.claimed += claimed
        self._claimed += claimed
        self.pending += 1

    def remove(self, stored_queue: str, seqs: Sequence[int]) -> None:
        """Remove committed rows. This waits for no batch, so a stop cannot overtake it."""
        self.store.write(Change(remove=((stored_queue, tuple(seqs)),)), None)

    def move(self, stored_queue: str, seqs: Sequence[int], undo: Callable[[], None]) -> None:
        """Remove rows in the commit that adds their copies. If that fails, `undo` is called."""
        batch = self._growing or self._begin()
        batch.remove[stored_queue] += seqs
        batch.undo.append(undo)

    def save_spec(self, spec: QueueSpec) -> None:
        (self._growing or self._begin()).notes[spec.name] = spec

    def delete(self, name: str, stored_queues: tuple[str, ...]) -> None:
        # A change clears before it puts, so earlier rows need a change of their own.
        self._send()
        batch = self._begin()
        batch.clear = stored_queues
        batch.notes[name] = None

    def commit(self) -> Promise:
        """Send what was just written at once. The promise gets the outcome."""
        (self._growing or self._begin()).watchers.append(promise := Promise())
        self._send()
        return promise

    def flush(self, promise: Promise) -> bool:
        """Resolve the promise after the last commit. False if there is none to wait for."""
        last = self._growing or (self._sent[-1] if self._sent else None)
        if last is not None:
            last.flushes.append(promise)
        return last is not None

    def read(
        self, name: str, after: int, through: int, limit: int, done: Callable[[Page], None]
    ) -> None:
        """As `StoreClient.read`, but `done` runs under the lock, and only during this run."""

        def deliver(page: Page) -> None:
            with self._monitor:
                if self._monitor.journal is self:
                    done(page)

        self.store.read(name, after, through, limit, deliver)

    def send_if_idle(self) -> None:
        if not self._sent and self._growing is not None:
            self._send()

    def unanswered(self) -> tuple[list[Outgoing], list[Promise]]:
        """The events that still wait for the store, and all waiting promises, the events' first."""
        batches = list(filter(None, (*self._sent, self._growing)))
        events = [event for batch in batches for event in batch.events]
        others = [promise for batch in batches for promise in (*batch.watchers, *batch.flushes)]
        return events, [event.promise for event in events] + others

    def _begin(self) -> _GroupCommit:
        self._growing, self._unsaved_notes = _GroupCommit(self._unsaved_notes), {}
        return self._growing

    def _send(self) -> None:
        if (batch := self._growing) is not None:
            change = Change(
                batch.clear,
                tuple((owner.name, tuple(rows)) for owner, rows in batch.put.items()),
                tuple((stored_queue, tuple(seqs)) for stored_queue, seqs in batch.remove.items()),
                tuple(batch.notes.items()),
            )
            done = partial(self._on_written, batch)
            request = self.store.write_request(change, done, batch.claimed)
            if self._growing is batch:  # Unless a signal handler has published, and sent it.
                self._growing = None
                self._sent += (batch,)
                self.store.mailbox.append(request)
                self.store.mailbox.wake()

    def _on_written(self, batch: _GroupCommit, failure: Failure | None) -> None:
        result: Outcome = failure or SAFE
        with self._monitor:
            if self._monitor.journal is not self:
                return
            self._sent.remove(batch)
            self.pending -= len(batch.events)
            self._claimed -= batch.claimed
            # Resolve under the lock, so that a caller who sees nothing pending finds the promises
            # done. Their callbacks run after the lock is released.
            run_callbacks = resolve_deferred([event.promise for event in batch.events], result)
            if failure is not None:
                self._recover(batch)
            for owner, rows in batch.put.items():
                owner.committed(rows, failure)
            self._monitor.room.notify_all()
        if failure is not None and batch.events:
            first, why = batch.events[0].message, failure.text
            more = f" and {len(batch.events) - 1} more" if len(batch.events) > 1 else ""
            text = "Event %r on %r%s was not stored: %s"
            log_event(logging.WARNING, first, None, text, first.id, first.topic, more, why)
        run_callbacks()
        for promise in batch.watchers:
            resolve(promise, result)
        for promise in batch.flushes:
            resolve(promise)

    def _recover(self, batch: _GroupCommit) -> None:
        """Undo the moves of a failed batch, and keep its queue specs for the next one."""
        for undo in batch.undo:
            undo()
        notes = self._unsaved_notes if self._growing is None else self._growing.notes
        for name, spec in batch.notes.items():
            if spec is not None and not any(name in later.notes for later in self._sent):
                notes.setdefault(name, spec)

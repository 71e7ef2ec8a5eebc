"""Gathers the transport's changes to the store into group commits."""

from __future__ import annotations

import logging
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol

from actors.ports import Change
from actors.ticket import SAFE, resolve, when_resolved

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.ports import Row, Shelves
    from actors.ticket import Ticket
    from actors.values import Failure, Message, Outgoing, Source
    from eventbus.transports.local._monitor import Monitor

log = logging.getLogger("eventbus")

REREAD_AFTER = 5.0
"""Seconds until a failed read is tried again."""

_MOST_PENDING = 10_000
_MOST_PENDING_BYTES = 4 << 20


def is_storable(message: Message) -> bool:
    return message.persist and type(message.body) is bytes


class Owner(Protocol):
    """Whoever numbers the rows of a shelf."""

    @property
    def name(self) -> str:
        """The shelf's."""

    def committed(self, rows: Sequence[Row], failure: Failure | None) -> None:
        """The store has answered for these rows. Called under the lock."""


class _Batch:
    def __init__(self) -> None:
        self.clear: tuple[str, ...] = ()
        self.put: dict[Owner, list[Row]] = {}
        self.remove: dict[str, list[int]] = {}
        self.notes: dict[str, Source | None] = {}
        self.undo: list[Callable[[], None]] = []
        self.events: list[Outgoing] = []
        self.watchers: list[Ticket] = []
        self.flushes: list[Ticket] = []
        self.claimed = 0


class Journal:
    """One run's access to the store. A batch grows for as long as the last one is being written.

    Everything here is called under the monitor's lock.
    """

    def __init__(self, monitor: Monitor, shelves: Shelves) -> None:
        self.shelves = shelves
        self.pending = 0
        self._monitor = monitor
        self._claimed = 0
        self._growing: _Batch | None = None
        self._sent: deque[_Batch] = deque()
        self._unsaved_notes: dict[str, Source | None] = {}
        self._closed = False

    def has_room(self, size: int, reserve: int) -> bool:
        return (
            self.pending < _MOST_PENDING + reserve
            and self._claimed < _MOST_PENDING_BYTES + reserve * size
            and self.shelves.has_room(size)
        )

    def put(self, owner: Owner, row: Row) -> None:
        rows = (self._growing or self._begin()).put
        if owner in rows:
            rows[owner].append(row)
        else:
            rows[owner] = [row]

    def answer_for(self, outgoing: Outgoing, size: int) -> None:
        """Resolve its ticket with the commit of the rows that were just put."""
        batch = self._growing or self._begin()
        claimed = self.shelves.claim(size)
        batch.events.append(outgoing)
        batch.claimed += claimed
        self._claimed += claimed
        self.pending += 1

    def remove(self, shelf: str, seqs: Sequence[int]) -> None:
        """Remove committed rows. This waits for no batch, so a stop cannot overtake it."""
        self.shelves.write(Change(remove=((shelf, tuple(seqs)),)), None)

    def move(self, shelf: str, seqs: Sequence[int], undo: Callable[[], None]) -> None:
        """Remove rows in the same commit as their copies were just put in."""
        batch = self._growing or self._begin()
        batch.remove.setdefault(shelf, []).extend(seqs)
        batch.undo.append(undo)

    def note(self, source: Source) -> None:
        (self._growing or self._begin()).notes[source.name] = source

    def erase(self, name: str, shelves: tuple[str, ...]) -> None:
        # A change clears before it puts, so earlier rows need a change of their own.
        self.send()
        batch = self._begin()
        batch.clear = shelves
        batch.notes[name] = None

    def watch(self, ticket: Ticket) -> None:
        """Give the ticket the outcome of what was just written, and send that now."""
        (self._growing or self._begin()).watchers.append(ticket)
        self.send()

    def flush(self, ticket: Ticket) -> bool:
        """Resolve the ticket after the last commit. False if there is none to wait for."""
        last = self._growing or (self._sent[-1] if self._sent else None)
        if last is not None:
            last.flushes.append(ticket)
        return last is not None

    def read(
        self,
        shelf: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """As `Shelves.read`, but `done` runs under the lock, and only during this run."""

        def deliver(result: Sequence[Row] | Failure) -> None:
            with self._monitor:
                if not self._closed:
                    done(result)

        self.shelves.read(shelf, after, through, limit, deliver)

    def send_if_idle(self) -> None:
        if not self._sent and self._growing is not None:
            self.send()

    def send(self) -> None:
        batch, self._growing = self._growing, None
        if batch is not None:
            change = Change(
                batch.clear,
                tuple((owner.name, tuple(rows)) for owner, rows in batch.put.items()),
                tuple((shelf, tuple(seqs)) for shelf, seqs in batch.remove.items()),
                tuple(batch.notes.items()),
            )
            self._sent.append(batch)
            self.shelves.write(change, partial(self._written, batch), batch.claimed)

    def close(self) -> tuple[list[Outgoing], list[Ticket]]:
        """Give up on the store. Returns the events and other tickets that wait for it."""
        self._closed = True
        batches = [*self._sent, *([self._growing] if self._growing else [])]
        return (
            [event for batch in batches for event in batch.events],
            [ticket for batch in batches for ticket in (*batch.watchers, *batch.flushes)],
        )

    def _begin(self) -> _Batch:
        batch = self._growing = _Batch()
        batch.notes, self._unsaved_notes = self._unsaved_notes, {}
        return batch

    def _written(self, batch: _Batch, failure: Failure | None) -> None:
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
                event.ticket._outcome = result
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
            if event.ticket._callbacks:
                when_resolved(event.ticket, lambda: None)
        for ticket in batch.watchers:
            resolve(ticket, result)
        for ticket in batch.flushes:
            resolve(ticket)

    def _recover(self, batch: _Batch) -> None:
        for undo in batch.undo:
            undo()
        notes = self._unsaved_notes if self._growing is None else self._growing.notes
        for name, source in batch.notes.items():
            if source is not None and not any(name in later.notes for later in self._sent):
                notes.setdefault(name, source)

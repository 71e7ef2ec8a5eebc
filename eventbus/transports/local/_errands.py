"""Deleting queues, and listing and moving dead letters. These run on the caller's thread."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from actors.marks import revived
from actors.ports import Delete, ListDead, Refusal
from actors.ticket import Ticket, resolve, wait
from actors.values import Failure
from eventbus.transports.local._shelf import PAGE, Shelf

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from actors.ports import Errand, MoveDead, Row
    from actors.values import Message
    from eventbus.transports.local._hub import Hub
    from eventbus.transports.local._journal import Journal
    from eventbus.transports.local._queue import Queue

_PATIENCE = 60.0
_STOPPED = "The store is closed while the bus is stopped. Start the bus first."


class Errands:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._monitor = hub.monitor
        # A page of dead letters stays true only while no other errand moves them.
        self._one_at_a_time = threading.Lock()

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        with self._one_at_a_time:
            with self._monitor:
                queue = self._hub.dedicated.get(errand.source.name)
                if queue is not None and queue.durable:
                    self._journal()
            if isinstance(errand, Delete):
                return self._delete(errand.source.name)
            if queue is None or queue.dead is None:
                return [] if isinstance(errand, ListDead) else 0
            if isinstance(errand, ListDead):
                return self._list(queue.dead, errand.limit)
            return self._move(queue, queue.dead, errand)

    def _delete(self, name: str) -> int:
        with self._monitor:
            self._hub.delete(name)
            written = self._watch()
        _await(written)
        return 0

    def _list(self, dead: Queue, limit: int) -> list[Message]:
        found: list[Message] = []
        for shelf, rows in self._pages(dead):
            with self._monitor:
                found += [message for _, message in shelf.waiting_among(rows)]
            if len(found) >= limit:
                return found[:limit]
        with self._monitor:
            return found + dead.backlog.oldest(limit - len(found))

    def _move(self, queue: Queue, dead: Queue, errand: MoveDead) -> int:
        def wanted(message: Message) -> bool:
            return errand.ids is None or message.id in errand.ids

        def pass_on(messages: Sequence[Message]) -> int:
            for message in messages if errand.action == "replay" else ():
                queue.add(revived(message))
            self._monitor.touch(dead)
            return len(messages)

        moved = 0
        for shelf, rows in self._pages(dead):
            if chosen := [row for row in rows if wanted(row.message)]:
                with self._monitor:
                    self._journal()
                    entries = shelf.withdraw(chosen)
                    shelf.finish(entries, moved=True)
                    moved += pass_on([message for _, message in entries])
                    written = self._watch()
                _await(written)
        with self._monitor:
            return moved + pass_on(dead.backlog.extract(wanted))

    def _pages(self, dead: Queue) -> Iterator[tuple[Shelf, Sequence[Row]]]:
        """The dead letters that are in the store now."""
        shelf = dead.backlog
        if not isinstance(shelf, Shelf):
            return
        # The first commit may be of events that overflow, and the second of their dead letters.
        for _ in range(2):
            with self._monitor:
                settled = Ticket()
                if not self._journal().flush(settled):
                    break
            _await(settled)
        after, through = 0, shelf.safe
        while after < through and (rows := self._read(shelf.name, after, through)):
            yield shelf, rows
            after = rows[-1].seq

    def _read(self, shelf: str, after: int, through: int) -> Sequence[Row]:
        ticket = Ticket()
        page: list[Row] = []

        def done(result: Sequence[Row] | Failure) -> None:
            if isinstance(result, Failure):
                resolve(ticket, result)
            else:
                page.extend(result)
                resolve(ticket)

        self._journal().shelves.read(shelf, after, through, PAGE, done)
        _await(ticket)
        return page

    def _watch(self) -> Ticket:
        ticket = Ticket()
        if self._monitor.journal is None:
            resolve(ticket)
        else:
            self._monitor.journal.watch(ticket)
        return ticket

    def _journal(self) -> Journal:
        if (journal := self._monitor.journal) is None:
            raise Refusal(_STOPPED)
        return journal


def _await(ticket: Ticket) -> None:
    result = wait(ticket, _PATIENCE)
    if result is None:
        raise Refusal(f"The store has not answered in {_PATIENCE:.0f} s. Check its disk.")
    if isinstance(result, Failure):
        raise Refusal(result.text)

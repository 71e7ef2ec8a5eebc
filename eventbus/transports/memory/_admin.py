"""Inspecting and changing queues, and listing and moving dead letters. All of it blocks."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from actors.headers import replayed
from actors.model import Binding, Message, Row
from actors.ports import (
    UNBOUNDED,
    AdminOperation,
    AdminResult,
    CountDelayed,
    Delete,
    Inspect,
    ListDead,
    MoveDead,
    QueueInfo,
    Refusal,
    Unbind,
)
from actors.promise import Failure, Promise, ValuePromise, wait
from actors.supervision._threads import Lock
from eventbus.transports.memory._backlog import PAGE, StoredQueue
from eventbus.transports.memory._journal import Journal, Page
from eventbus.transports.memory._queue import MemoryQueue
from eventbus.transports.memory._topology import MemoryBroker, MemoryExchange

_TIMEOUT = 60.0


class MemoryAdmin:
    """Performs admin operations, and blocks until the store has committed what they change."""

    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker
        self._monitor = broker.monitor
        # A page of dead letters stays true only while no other admin operation moves them.
        self._one_at_a_time = Lock()

    def perform(self, operation: AdminOperation) -> AdminResult:
        assert not isinstance(operation, CountDelayed)
        if isinstance(operation, Inspect):
            return self._inspect(operation)
        with self._one_at_a_time:
            with self._monitor:
                queue = self._broker.dedicated.get(operation.queue.name)
                if queue is not None and queue.durable:
                    self._journal()
            if isinstance(operation, Delete):
                return self._delete(operation.queue.name)
            if isinstance(operation, Unbind):
                return self._unbind(operation.queue.name, Binding(operation.pattern))
            if queue is None or queue.dead is None:
                return [] if isinstance(operation, ListDead) else 0
            if isinstance(operation, ListDead):
                return self._list(queue.dead, operation)
            return self._move(queue, queue.dead, operation)

    def _inspect(self, operation: Inspect) -> list[QueueInfo]:
        with self._monitor:
            queues = self._broker.dedicated.copy()
        names = queues if operation.survey else [spec.name for spec in operation.queues]
        return [self._describe(queues[name]) for name in names if name in queues]

    def _describe(self, queue: MemoryQueue) -> QueueInfo:
        with self._monitor:
            backlog, spec = queue.backlog, queue.spec
            first = backlog.first() if isinstance(backlog, StoredQueue) else backlog.peek()
            counts = queue.waiting, len(queue.retries), queue.dead.unsettled if queue.dead else 0
            consumers = sum(one.handle.member is None for one in queue.consumers)
            first = (queue.partitions and queue.partitions.first()) or first
        if isinstance(first, tuple):
            first = next((row.message for row in self._read(queue.stored_name, *first, 1)), None)
        since = None if first is None else first.properties.due or first.time
        patterns = tuple(one.key for one in spec.bindings if one.exchange is None)
        age = None if since is None else max(time.time() - since, 0.0)
        return QueueInfo(spec.name, *counts, consumers, patterns, age)

    def _unbind(self, name: str, binding: Binding) -> int:
        with self._monitor:
            queue, topics = self._broker.dedicated[name], self._broker.exchange(None)
            assert isinstance(topics, MemoryExchange)
            if binding in queue.spec.bindings:
                topics.unbind(binding, queue)
                self._broker.routes.clear()
                rest = tuple(one for one in queue.spec.bindings if one != binding)
                queue.configure(queue.spec._replace(bindings=rest))
            if self._monitor.journal is None:
                return 0
            self._monitor.journal.save_spec(queue.spec)
            written = self._monitor.journal.commit()
        _await(written)
        return 0

    def _delete(self, name: str) -> int:
        with self._monitor:
            self._broker.delete(name)
            if self._monitor.journal is None:
                return 0
            written = self._monitor.journal.commit()
        _await(written)
        return 0

    def _list(self, dead: MemoryQueue, operation: ListDead) -> list[Message]:
        _, limit, only = operation
        found: list[Message] = []
        for stored_queue, rows in self._pages(dead):
            chosen = [row for row in rows if only.matches(row.message)]
            with self._monitor:
                found += [message for _, message in stored_queue.waiting_among(chosen)]
            if len(found) >= limit:
                return found[:limit]
        with self._monitor:
            unstored = dead.backlog.oldest(UNBOUNDED)
        return [*found, *islice(filter(only.matches, unstored), min(limit, UNBOUNDED) - len(found))]

    def _move(self, queue: MemoryQueue, dead: MemoryQueue, operation: MoveDead) -> int:
        wanted = operation.only.matches

        def pass_on(messages: Sequence[Message]) -> int:
            for message in messages if operation.action == "replay" else ():
                queue.add(replayed(message))
            dead.schedule()
            return len(messages)

        moved = 0
        for stored_queue, rows in self._pages(dead):
            if chosen := [row for row in rows if wanted(row.message)]:
                with self._monitor:
                    journal = self._journal()
                    entries = stored_queue.withdraw(chosen)
                    stored_queue.finish(entries, moved=True)
                    moved += pass_on([message for _, message in entries])
                    written = journal.commit()
                _await(written)
        with self._monitor:
            return moved + pass_on(dead.backlog.extract(wanted))

    def _pages(self, dead: MemoryQueue) -> Iterator[tuple[StoredQueue, Sequence[Row]]]:
        """Yield the dead letters that are in the store now, a page at a time."""
        stored_queue = dead.backlog
        if not isinstance(stored_queue, StoredQueue):
            return
        # The first commit may be of events that overflow, and the second of their dead letters.
        for _ in range(2):
            with self._monitor:
                if not self._journal().flush(settled := Promise()):
                    break
            _await(settled)
        after, through = 0, stored_queue.last_committed
        while after < through:
            if not (rows := self._read(stored_queue.name, after, through, PAGE)):
                return
            yield stored_queue, rows
            after = rows[-1].seq

    def _read(self, stored_queue: str, after: int, through: int, limit: int) -> Sequence[Row]:
        page: ValuePromise[Page] = ValuePromise()
        self._journal().store.read(stored_queue, after, through, limit, page.fulfil)
        _await(page)
        if isinstance(rows := page.value, Failure):
            raise Refusal(rows.text)
        return rows

    def _journal(self) -> Journal:
        """The journal of this run. Raises a `Refusal` while the bus is stopped."""
        if (journal := self._monitor.journal) is None:
            raise Refusal("The store is closed while the bus is stopped. Start the bus first.")
        return journal


def _await(promise: Promise) -> None:
    result = wait(promise, _TIMEOUT)
    if result is None:
        raise Refusal(f"The store has not answered in {_TIMEOUT:.0f} s. Check its disk.")
    if isinstance(result, Failure):
        raise Refusal(result.text)

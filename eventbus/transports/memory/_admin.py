"""Deleting queues, and listing and moving dead letters. These run on the caller's thread."""

from collections.abc import Iterator, Sequence

from actors.headers import replayed
from actors.model import Message, Row
from actors.ports import AdminOperation, Delete, ListDead, MoveDead, Refusal
from actors.promise import Failure, Promise, ValuePromise, wait
from actors.supervision._threads import Lock
from eventbus.transports.memory._backlog import PAGE, StoredQueue
from eventbus.transports.memory._journal import Journal, Page
from eventbus.transports.memory._queue import MemoryQueue
from eventbus.transports.memory._topology import MemoryBroker

_TIMEOUT = 60.0


class MemoryAdmin:
    """Performs admin operations, and blocks until the store has committed what they change."""

    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker
        self._monitor = broker.monitor
        # A page of dead letters stays true only while no other admin operation moves them.
        self._one_at_a_time = Lock()

    def perform(self, operation: AdminOperation) -> Sequence[Message] | int:
        with self._one_at_a_time:
            with self._monitor:
                queue = self._broker.dedicated.get(operation.queue.name)
                if queue is not None and queue.durable:
                    self._journal()
            if isinstance(operation, Delete):
                return self._delete(operation.queue.name)
            if queue is None or queue.dead is None:
                return [] if isinstance(operation, ListDead) else 0
            if isinstance(operation, ListDead):
                return self._list(queue.dead, operation.limit)
            return self._move(queue, queue.dead, operation)

    def _delete(self, name: str) -> int:
        with self._monitor:
            self._broker.delete(name)
            if self._monitor.journal is None:
                return 0
            written = self._monitor.journal.commit()
        _await(written)
        return 0

    def _list(self, dead: MemoryQueue, limit: int) -> list[Message]:
        found: list[Message] = []
        for stored_queue, rows in self._pages(dead):
            with self._monitor:
                found += [message for _, message in stored_queue.waiting_among(rows)]
            if len(found) >= limit:
                return found[:limit]
        with self._monitor:
            return found + dead.backlog.oldest(limit - len(found))

    def _move(self, queue: MemoryQueue, dead: MemoryQueue, operation: MoveDead) -> int:
        def wanted(message: Message) -> bool:
            return operation.ids is None or message.id in operation.ids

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
        """The dead letters that are in the store now."""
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
            page: ValuePromise[Page] = ValuePromise()
            self._journal().store.read(stored_queue.name, after, through, PAGE, page.fulfil)
            _await(page)
            if isinstance(rows := page.value, Failure):
                raise Refusal(rows.text)
            if not rows:
                return
            yield stored_queue, rows
            after = rows[-1].seq

    def _journal(self) -> Journal:
        """Raises a `Refusal` while the bus is stopped."""
        if (journal := self._monitor.journal) is None:
            raise Refusal("The store is closed while the bus is stopped. Start the bus first.")
        return journal


def _await(promise: Promise) -> None:
    result = wait(promise, _TIMEOUT)
    if result is None:
        raise Refusal(f"The store has not answered in {_TIMEOUT:.0f} s. Check its disk.")
    if isinstance(result, Failure):
        raise Refusal(result.text)

"""Where events enter: they are routed into queues on the publisher's own thread."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Literal

from actors.model import TOPIC, Failure, ToDead, ToReply, ToRetry
from actors.ports import UNBOUNDED
from actors.promise import SAFE, resolve
from eventbus.transports.memory._backlog import weight
from eventbus.transports.memory._journal import is_storable

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.model import Message, Outgoing, QueueSpec
    from actors.ports import StoreClient
    from actors.promise import Promise
    from eventbus.transports.memory._queue import MemoryQueue
    from eventbus.transports.memory._topology import MemoryBroker

_RECHECK = 0.05
"""Room also comes unannounced: events expire, the store shrinks, a long queue drains slowly."""

_COPIES = (ToRetry, ToDead)
"""They take the place of an original that waits for them, so they need no room."""

_BY_REFERENCE = Failure(
    "store",
    "An object that is handed over by reference cannot be written to the store. "
    "Publish it with another codec, or with persist=False.",
)


class MemoryProducer:
    """See `Producer`."""

    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker
        self._monitor = broker.monitor
        self.lock = broker.monitor.lock
        self._routes = broker.router.cache
        """Empty unless the producer is open, so that `put` need not ask."""
        self._closed: Failure | None = Failure("closed", "The bus is not started.")

    @property
    def pending(self) -> int:
        with self.lock:
            journal = self._monitor.journal
            return 0 if journal is None else journal.pending

    def offer(self, message: Message) -> bool:
        """The short way for a known topic and plain queues with room. If True, the event is safe.

        This is the hottest path of the library, and for one queue it takes no lock. So threads
        that race for a queue's last place may each get it.
        """
        queues = self._routes.get(message.topic)
        if not queues:
            return False
        if len(queues) > 1:
            return self._offer_to_all(message, queues)
        queue = queues[0]
        if len(queue.fresh) >= queue.shortcut:
            return False
        queue.fresh.append(message)
        if not queue.noticed:
            with self._monitor:
                self._monitor.touch(queue)
        return True

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        with self._monitor:
            if outgoing.target is TOPIC and self.offer(outgoing.message):
                result: Failure | bool | None = SAFE
            else:
                result = self._closed or self._accept(outgoing, reserve)
        if result:
            resolve(outgoing.promise, result)
        return result is not False

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            with self._monitor:
                if self._closed is not None:
                    return True
                queues = self._broker.route(outgoing.target, outgoing.message)
                if isinstance(queues, Failure):
                    return True
                copies = _stored_copies(outgoing.message, queues)
                if self._has_room(outgoing, queues, copies, reserve):
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                full = [queue for queue in queues if not queue.has_room(outgoing.message, reserve)]
                for queue in full:
                    queue.blocked += 1
                try:
                    self._monitor.room.wait(min(left, _RECHECK))
                finally:
                    for queue in full:
                        queue.blocked -= 1

    def flush(self, promise: Promise) -> None:
        with self._monitor:
            if self._monitor.journal is not None and self._monitor.journal.flush(promise):
                return
        resolve(promise)

    def expect(self, key: str, spec: QueueSpec) -> None:
        with self._monitor:
            self._broker.expect(key, spec)

    def admit(self, key: str) -> None:
        """Nothing waits for it: `expect` has bound the queue."""

    def forget(self, key: str) -> None:
        with self._monitor:
            self._broker.forget(key)

    def open(self, store: StoreClient | None) -> None:
        with self._monitor:
            self._closed = None
            if store is not None:
                self._broker.open(store)

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        with self._monitor:
            self._closed, journal = failure, self._monitor.journal
            unsent, promises = ([], []) if journal is None else journal.close()
            self._broker.close()
            self._monitor.room.notify_all()
        for promise in (*(outgoing.promise for outgoing in unsent), *promises):
            resolve(promise, failure)
        return unsent

    def _offer_to_all(self, message: Message, queues: Sequence[MemoryQueue]) -> bool:
        """In one step, or what one queue's handler publishes could overtake it in another."""
        with self.lock:
            for queue in queues:
                if len(queue.fresh) >= queue.shortcut:
                    return False
            for queue in queues:
                queue.fresh.append(message)
                if not queue.noticed:
                    self._monitor.touch(queue)
        if self._monitor.must_wake:
            self._monitor.wake()
        return True

    def _accept(self, outgoing: Outgoing, reserve: int) -> Failure | Literal[True, False] | None:
        """Returns the promise's outcome, None if the store will give it, or False for no room."""
        target, message = outgoing.target, outgoing.message
        queues = self._broker.route(target, message)
        if isinstance(queues, Failure):
            return queues
        if not queues:
            if outgoing.mandatory and type(target) is not ToReply:
                return Failure("unroutable", f"Nobody listens to {message.topic!r}.")
            return SAFE
        copies = _stored_copies(message, queues)
        if not self._has_room(outgoing, queues, copies, reserve):
            return False
        if copies and not is_storable(message):
            if type(target) not in _COPIES:
                return _BY_REFERENCE
            copies = 0
        for queue in queues:
            if type(target) is ToRetry:
                queue.park(message, target.delay)
            else:
                queue.add(message)
        if not copies or self._monitor.journal is None:
            return SAFE
        self._monitor.journal.answer_for(outgoing, copies * len(message.body))
        return None

    def _has_room(
        self, outgoing: Outgoing, queues: Sequence[MemoryQueue], copies: int, reserve: int
    ) -> bool:
        if reserve >= UNBOUNDED or type(outgoing.target) in _COPIES:
            return True
        message = outgoing.message
        for queue in queues:
            if not queue.has_room(message, reserve):
                return False
        journal = self._monitor.journal
        return not copies or journal is None or journal.has_room(copies * weight(message), reserve)


def _stored_copies(message: Message, queues: Sequence[MemoryQueue]) -> int:
    copies = 0
    if message.persist:
        for queue in queues:
            copies += queue.durable
    return copies

"""Publishing in this process: events are routed into queues on the publisher's own thread."""

from collections.abc import Sequence

from actors.model import TOPIC, Message, Outgoing, QueueSpec, ToDead, ToReply, ToRetry
from actors.ports import EVENT_BYTES, UNBOUNDED, Producer
from actors.promise import SAFE, Failure, Outcome, Promise, resolve
from actors.store import StoreClient
from actors.supervision._clock import monotonic
from actors.supervision._threads import release_if_held
from eventbus.transports.memory._backlog import body_size, is_storable
from eventbus.transports.memory._queue import MemoryQueue
from eventbus.transports.memory._topology import MemoryBroker

_POLL_INTERVAL = 0.05
"""How often a blocked publisher looks for room. Nothing notifies it when events expire, the store
shrinks, or a long queue drains slowly."""

_REPUBLISHES = (ToRetry, ToDead)
"""Retries and dead letters need no room, since each replaces an original that waits for it."""

_BY_REFERENCE = Failure(
    "store",
    "An object that is handed over by reference cannot be written to the store. "
    "Publish it with another codec, or with persist=False.",
)


class MemoryProducer(Producer):
    """The `Producer` of the in-process broker. `offer` is its fast route, `put` the general one."""

    def __init__(self, broker: MemoryBroker) -> None:
        self.lock = broker.monitor.lock
        self.routing_locks = (self.lock,)
        self._broker = broker
        self._monitor = broker.monitor
        self._closed: Failure | None = Failure("closed", "The bus is not started.")

    @property
    def pending(self) -> int:
        with self.lock:
            journal = self._monitor.journal
            return 0 if journal is None else journal.pending

    @property
    def overflowed(self) -> int:
        """How many events full queues have moved to their dead letters. It takes no lock."""
        return self._monitor.overflowed

    def offer(self, message: Message) -> bool:
        """Accept a small event for a recent topic whose queues are all in memory and have room.

        If True, the event is safe; otherwise use `put`. This is the hottest path of the library.
        """
        queues = self._broker.routes.get(message.topic)
        if not queues or (type(message.body) is bytes and len(message.body) > EVENT_BYTES):
            return False
        if len(queues) > 1:
            return self._offer_to_all(message, queues)
        # A deque is thread-safe, and a lock here makes several publishers form a convoy that is
        # many times slower. So threads that race for a queue's last place may each get it.
        queue = queues[0]
        fresh = queue.backlog.fresh
        if len(fresh) >= queue.offer_limit:
            return False
        fresh.append(message)
        if not queue.scheduled:
            with self._monitor:
                queue.schedule()
        return True

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        result: Outcome | None = SAFE
        if outgoing.target is not TOPIC or not self.offer(outgoing.message):
            with self._monitor:
                queues = self._closed or self._broker.route(outgoing.target, outgoing.message)
                if isinstance(queues, Failure):
                    result = queues
                else:
                    copies = _stored_copies(outgoing.message, queues)
                    if not self._has_room(outgoing, queues, copies, reserve):
                        return False
                    result = self._enqueue(outgoing, queues, copies)
        if result is not None:
            resolve(outgoing.promise, result)
        return True

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        message, deadline = outgoing.message, monotonic() + timeout
        while True:
            with self._monitor:
                queues = self._closed or self._broker.route(outgoing.target, message)
                if isinstance(queues, Failure):
                    return True
                if self._has_room(outgoing, queues, _stored_copies(message, queues), reserve):
                    return True
                if (left := deadline - monotonic()) <= 0:
                    return False
                full = [queue for queue in queues if not queue.has_room(message, reserve)]
                if reserve and not full:  # A handler waits on a full store until its queues shrink.
                    full = list(queues)
                for queue in full:
                    queue.blocked_publishers += 1
                try:
                    self._monitor.room.wait(min(left, _POLL_INTERVAL))
                finally:
                    for queue in full:
                        queue.blocked_publishers -= 1

    def unread_queue(self, outgoing: Outgoing) -> str | None:
        with self._monitor:
            for queue in self._queues_for(outgoing):
                if not (queue.is_consumed or queue.has_room(outgoing.message, 0)):
                    return queue.spec.name
        return None

    def waits_for_store(self, outgoing: Outgoing) -> bool:
        with self._monitor:
            message, journal = outgoing.message, self._monitor.journal
            copies = _stored_copies(message, self._queues_for(outgoing))
            return bool(
                copies and journal and not journal.store.has_room(copies * body_size(message))
            )

    def drains_store(self) -> bool:
        events = {True: 0, False: 0}
        with self._monitor:
            for live in self._broker.dedicated.values():
                for queue in filter(None, (live, live.dead)):
                    events[queue.is_consumed] += queue.unsettled + len(queue.retries)
        return events[True] > events[False]

    def flush(self, promise: Promise, *, final: bool = False) -> None:
        with self._monitor:
            if self._monitor.journal is not None and self._monitor.journal.flush(promise):
                return
        resolve(promise)

    def expect(self, key: str, spec: QueueSpec) -> None:
        with self._monitor:
            self._broker.expect(key, spec)

    def rebind(self, key: str, patterns: Sequence[str]) -> None:
        with self._monitor:
            self._broker.rebind(key, patterns)

    def forget(self, key: str) -> None:
        with self._monitor:
            self._broker.forget(key)

    def recover(self) -> None:
        release_if_held(self.lock)
        with self._monitor:
            for queue in self._broker.queues():
                if len(queue.backlog):
                    queue.schedule()
        self._monitor.wake()

    def open(self, store: StoreClient | None) -> None:
        with self._monitor:
            self._closed, self._monitor.overflowed = None, 0
            if store is not None:
                self._broker.open(store)

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        with self._monitor:
            self._closed, journal = failure, self._monitor.journal
            unsent, promises = ([], []) if journal is None else journal.unanswered()
            self._broker.close()
            self._monitor.room.notify_all()
        for promise in promises:
            resolve(promise, failure)
        return unsent

    def _queues_for(self, outgoing: Outgoing) -> Sequence[MemoryQueue]:
        queues = self._closed or self._broker.route(outgoing.target, outgoing.message)
        return () if isinstance(queues, Failure) else queues

    def _offer_to_all(self, message: Message, queues: Sequence[MemoryQueue]) -> bool:
        # In one step, or what one queue's handler publishes could overtake it in another.
        with self.lock:
            for queue in queues:
                if len(queue.backlog.fresh) >= queue.offer_limit:
                    return False
            for queue in queues:
                queue.backlog.fresh.append(message)
                if not queue.scheduled:
                    queue.schedule()
        if self._monitor.must_wake:
            self._monitor.wake()
        return True

    def _has_room(
        self, outgoing: Outgoing, queues: Sequence[MemoryQueue], copies: int, reserve: int
    ) -> bool:
        if reserve >= UNBOUNDED or type(outgoing.target) in _REPUBLISHES:
            return True
        message, journal = outgoing.message, self._monitor.journal
        for queue in queues:
            if not queue.has_room(message, reserve):
                return False
        if not copies or journal is None:
            return True
        if not journal.has_room(reserve):
            return False
        if journal.store.has_room(size := copies * body_size(message)):
            return True
        longest = max(queue.unsettled for queue in queues if queue.durable)
        return reserve > 0 and journal.store.has_room_for_handler(size, longest)

    def _enqueue(
        self, outgoing: Outgoing, queues: Sequence[MemoryQueue], copies: int
    ) -> Outcome | None:
        """Add an event to its queues. Returns its outcome, or None if a commit will give that."""
        target, message = outgoing.target, outgoing.message
        if not queues and outgoing.mandatory and type(target) is not ToReply:
            return Failure("unroutable", f"Nobody listens to {message.topic!r}.")
        if copies and not is_storable(message):
            if type(target) not in _REPUBLISHES:
                return _BY_REFERENCE
            copies = 0
        for queue in queues:
            if type(target) is ToRetry:
                queue.retries.park(message, target.delay)
                queue.schedule()
            else:
                queue.add(message)
        if not copies or self._monitor.journal is None:
            return SAFE
        self._monitor.journal.confirm_on_commit(outgoing, copies * len(message.body))
        return None


def _stored_copies(message: Message, queues: Sequence[MemoryQueue]) -> int:
    copies = 0
    if message.persist:
        for queue in queues:
            copies += queue.durable
    return copies

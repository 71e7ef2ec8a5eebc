"""Which queues exist, and which of them a source or a target stands for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.values import Failure, QueueSpec, ToDead, ToExchange, ToQueue, ToReply, ToTopic
from eventbus.transports.local._journal import Journal
from eventbus.transports.local._monitor import Monitor
from eventbus.transports.local._queue import DEAD, LIVE, RETRY, MemoryQueue
from eventbus.transports.local._routing import RoutingTable

if TYPE_CHECKING:
    from collections.abc import Iterator

    from actors.ports import StoreClient
    from actors.values import Message, Target


class MemoryBroker:
    """Used only under its monitor's lock."""

    def __init__(self) -> None:
        self.monitor = Monitor()
        self.router: RoutingTable[MemoryQueue] = RoutingTable()
        self.dedicated: dict[str, MemoryQueue] = {}
        self.busy: set[MemoryQueue] = set()
        """The queues in which the driver last left events or retries."""
        self._transient: dict[int, MemoryQueue] = {}
        """By the identity of the source, since a name can come again before its channel has closed.
        """
        self._replies: dict[str, MemoryQueue] = {}
        self._expected: dict[str, QueueSpec] = {}
        self._expected_ids: set[int] = set()
        self._limited: set[str] = set()
        """The dedicated queues whose limits this bus has stated, or stated to be none."""

    def expect(self, key: str, spec: QueueSpec) -> None:
        if self._expected.get(key, spec) is not spec:
            self.forget(key)
        self._expected[key] = spec
        self._expected_ids.add(id(spec))
        if not spec.dedicated and id(spec) not in self._transient:
            created = self._transient[id(spec)] = MemoryQueue(self.monitor, spec)
            for binding in spec.bindings:
                self.router.bind(binding, created)
            if spec.kind == "replies":
                self._replies[spec.name] = created
        if (queue := self.declare(spec)) is not None and spec.consume:
            queue.awaited.add(id(spec))

    def forget(self, key: str) -> None:
        spec = self._expected.pop(key, None)
        if spec is None:
            return
        self._expected_ids.discard(id(spec))
        if spec.dedicated:
            if (queue := self._find(spec)) is not None:
                queue.awaited.discard(id(spec))
        elif (queue := self._transient.pop(id(spec), None)) is not None:
            if self._replies.get(spec.name) is queue:
                del self._replies[spec.name]
            self._remove(queue)

    def is_expected(self, spec: QueueSpec) -> bool:
        return id(spec) in self._expected_ids

    def declare(self, spec: QueueSpec, *, in_passing: bool = False) -> MemoryQueue | None:
        """A source's queue. None if it is forgotten, or somebody else's and missing.

        A source that is only met `in_passing` can set limits, and cannot lift them.
        """
        if not spec.dedicated:
            return self._transient.get(id(spec))
        if spec.owned:
            limited = _limits(spec) != (None, None, None)
            limits = limited or not (in_passing or spec.dead)
            self._define(spec, limits=limits)
            if limits:
                self._limited.add(spec.name)
        return self._find(spec)

    def delete(self, name: str) -> None:
        if (queue := self.dedicated.pop(name, None)) is not None:
            self._limited.discard(name)
            self._remove(queue)
        if self.monitor.journal is not None:
            store = (LIVE + name, DEAD + name, RETRY + LIVE + name, RETRY + DEAD + name)
            self.monitor.journal.erase(name, store)

    def route(self, target: Target, message: Message) -> tuple[MemoryQueue, ...] | Failure:
        if type(target) is ToQueue:
            known = self.dedicated.get(target.queue.name)
            if known is not None and known.satisfies is target.queue:
                return (known,)
        if isinstance(target, ToTopic):
            return self.router.by_topic(message.topic)
        if isinstance(target, ToExchange):
            if conflict := self.router.conflict(target):
                return Failure("refused", conflict)
            return self.router.by_exchange(target, message)
        if isinstance(target, ToReply):
            return (self._replies[target.address],) if target.address in self._replies else ()
        queue = self.declare(target.queue, in_passing=True)
        if queue is None:
            return Failure("unroutable", missing(target.queue))
        queue.satisfies = target.queue
        return (queue.dead or queue,) if isinstance(target, ToDead) else (queue,)

    def open(self, store: StoreClient) -> None:
        """Make the dedicated queues durable, and bring back those that the store remembers."""
        statistics, remembered = store.inventory
        for name, spec in remembered.items():
            self._define(spec, limits=name not in self._limited)
        for stored_queue in statistics:
            kind, colon, name = stored_queue.removeprefix(RETRY).partition(":")
            if kind + colon in (LIVE, DEAD):
                self._define(QueueSpec("queue", name), limits=False)
        journal = self.monitor.journal = Journal(self.monitor, store)
        for name, queue in self.dedicated.items():
            queue.attach(journal, statistics)
            if remembered.get(name) != queue.spec:
                journal.note(queue.spec)
        for key, spec in self._expected.items():
            if not spec.owned:
                self.expect(key, spec)

    def close(self) -> None:
        """Keep only the dedicated queues, and of durable ones only what is not in the store."""
        for key in list(self._expected):
            self.forget(key)
        for queue in self._all_dedicated():
            queue.awaited.clear()
            for consumer in list(queue.consumers):
                consumer.leave()
        if self.monitor.journal is not None:
            self.monitor.journal = None
            for queue in self.dedicated.values():
                queue.attach(None, {})
        self.router.cache.clear()

    def _all_dedicated(self) -> Iterator[MemoryQueue]:
        for queue in self.dedicated.values():
            yield queue
            if queue.dead is not None:
                yield queue.dead

    def _find(self, spec: QueueSpec) -> MemoryQueue | None:
        queue = self.dedicated.get(spec.name)
        return queue.dead if queue is not None and spec.dead else queue

    def _define(self, spec: QueueSpec, *, limits: bool) -> None:
        journal = self.monitor.journal
        queue = self.dedicated.get(spec.name)
        new = queue is None
        if queue is None:
            queue = self.dedicated[spec.name] = MemoryQueue(
                self.monitor, QueueSpec(spec.kind, spec.name)
            )
            if journal is not None:
                queue.attach(journal, {})
        old = queue.spec
        added = [binding for binding in spec.bindings if binding not in old.bindings]
        stated = spec if limits else old
        if not (new or added or _limits(stated) != _limits(old)):
            return
        for binding in added:
            self.router.bind(binding, queue)
        queue.configure(
            old._replace(
                bindings=(*old.bindings, *added),
                limit=stated.limit,
                max_bytes=stated.max_bytes,
                overflow=stated.overflow,
            )
        )
        if journal is not None:
            journal.note(queue.spec)

    def _remove(self, queue: MemoryQueue) -> None:
        for binding in queue.spec.bindings:
            self.router.unbind(binding, queue)
        queue.remove()
        self.busy -= {queue, queue.dead}


def missing(spec: QueueSpec) -> str:
    return (
        f"There is no queue named {spec.name!r}, and declare=False forbids making it. "
        "Declare it first, or leave out declare=False."
    )


def _limits(spec: QueueSpec) -> tuple[object, ...]:
    return spec.limit, spec.max_bytes, spec.overflow

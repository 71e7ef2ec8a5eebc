"""Which queues exist, and which of them a source or a target stands for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.values import Failure, Source, ToDead, ToExchange, ToQueue, ToReply, ToTopic
from eventbus.transports.local._journal import Journal
from eventbus.transports.local._monitor import Monitor
from eventbus.transports.local._queue import DEAD, LIVE, RETRY, Queue
from eventbus.transports.local._routing import Router

if TYPE_CHECKING:
    from collections.abc import Iterator

    from actors.ports import Shelves
    from actors.values import Message, Target


class Hub:
    """Used only under its monitor's lock."""

    def __init__(self) -> None:
        self.monitor = Monitor()
        self.router: Router[Queue] = Router()
        self.dedicated: dict[str, Queue] = {}
        self.busy: set[Queue] = set()
        """The queues in which the wire last left events or retries."""
        self._transient: dict[int, Queue] = {}
        """By the identity of the source, since a name can come again before its flow has closed."""
        self._replies: dict[str, Queue] = {}
        self._expected: dict[str, Source] = {}
        self._expected_ids: set[int] = set()
        self._limited: set[str] = set()
        """The dedicated queues whose limits this bus has stated, or stated to be none."""

    def expect(self, key: str, source: Source) -> None:
        if self._expected.get(key, source) is not source:
            self.forget(key)
        self._expected[key] = source
        self._expected_ids.add(id(source))
        if not source.dedicated and id(source) not in self._transient:
            created = self._transient[id(source)] = Queue(self.monitor, source)
            for binding in source.bindings:
                self.router.bind(binding, created)
            if source.kind == "replies":
                self._replies[source.name] = created
        if (queue := self.declare(source)) is not None and source.consume:
            queue.awaited.add(id(source))

    def forget(self, key: str) -> None:
        source = self._expected.pop(key, None)
        if source is None:
            return
        self._expected_ids.discard(id(source))
        if source.dedicated:
            if (queue := self._find(source)) is not None:
                queue.awaited.discard(id(source))
        elif (queue := self._transient.pop(id(source), None)) is not None:
            if self._replies.get(source.name) is queue:
                del self._replies[source.name]
            self._remove(queue)

    def is_expected(self, source: Source) -> bool:
        return id(source) in self._expected_ids

    def declare(self, source: Source, *, in_passing: bool = False) -> Queue | None:
        """A source's queue. None if it is forgotten, or somebody else's and missing.

        A source that is only met `in_passing` can set limits, and cannot lift them.
        """
        if not source.dedicated:
            return self._transient.get(id(source))
        if source.owned:
            limited = _limits(source) != (None, None, None)
            limits = limited or not (in_passing or source.dead)
            self._define(source, limits=limits)
            if limits:
                self._limited.add(source.name)
        return self._find(source)

    def delete(self, name: str) -> None:
        if (queue := self.dedicated.pop(name, None)) is not None:
            self._limited.discard(name)
            self._remove(queue)
        if self.monitor.journal is not None:
            shelves = (LIVE + name, DEAD + name, RETRY + LIVE + name, RETRY + DEAD + name)
            self.monitor.journal.erase(name, shelves)

    def route(self, target: Target, message: Message) -> tuple[Queue, ...] | Failure:
        if type(target) is ToQueue:
            known = self.dedicated.get(target.source.name)
            if known is not None and known.satisfies is target.source:
                return (known,)
        if isinstance(target, ToTopic):
            return self.router.by_topic(message.topic)
        if isinstance(target, ToExchange):
            if conflict := self.router.conflict(target):
                return Failure("refused", conflict)
            return self.router.by_exchange(target, message)
        if isinstance(target, ToReply):
            return (self._replies[target.address],) if target.address in self._replies else ()
        queue = self.declare(target.source, in_passing=True)
        if queue is None:
            return Failure("unroutable", missing(target.source))
        queue.satisfies = target.source
        return (queue.dead or queue,) if isinstance(target, ToDead) else (queue,)

    def open(self, shelves: Shelves) -> None:
        """Make the dedicated queues durable, and bring back those that the store remembers."""
        stocks, remembered = shelves.inventory
        for name, source in remembered.items():
            self._define(source, limits=name not in self._limited)
        for shelf in stocks:
            kind, colon, name = shelf.removeprefix(RETRY).partition(":")
            if kind + colon in (LIVE, DEAD):
                self._define(Source("queue", name), limits=False)
        journal = self.monitor.journal = Journal(self.monitor, shelves)
        for name, queue in self.dedicated.items():
            queue.attach(journal, stocks)
            if remembered.get(name) != queue.source:
                journal.note(queue.source)
        for key, source in self._expected.items():
            if not source.owned:
                self.expect(key, source)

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

    def _all_dedicated(self) -> Iterator[Queue]:
        for queue in self.dedicated.values():
            yield queue
            if queue.dead is not None:
                yield queue.dead

    def _find(self, source: Source) -> Queue | None:
        queue = self.dedicated.get(source.name)
        return queue.dead if queue is not None and source.dead else queue

    def _define(self, source: Source, *, limits: bool) -> None:
        journal = self.monitor.journal
        queue = self.dedicated.get(source.name)
        new = queue is None
        if queue is None:
            queue = self.dedicated[source.name] = Queue(
                self.monitor, Source(source.kind, source.name)
            )
            if journal is not None:
                queue.attach(journal, {})
        old = queue.source
        added = [binding for binding in source.bindings if binding not in old.bindings]
        stated = source if limits else old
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
            journal.note(queue.source)

    def _remove(self, queue: Queue) -> None:
        for binding in queue.source.bindings:
            self.router.unbind(binding, queue)
        queue.remove()
        self.busy -= {queue, queue.dead}


def missing(source: Source) -> str:
    return (
        f"There is no queue named {source.name!r}, and declare=False forbids making it. "
        "Declare it first, or leave out declare=False."
    )


def _limits(source: Source) -> tuple[object, ...]:
    return source.limit, source.max_bytes, source.overflow

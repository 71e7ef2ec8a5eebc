"""Which queues exist, and which of them a source or a target stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actors.model import Failure, QueueSpec, ToDead, ToExchange, ToQueue, ToReply, ToTopic
from eventbus._topics import Trie
from eventbus.transports.memory._journal import Journal, Monitor
from eventbus.transports.memory._queue import DEAD, LIVE, RETRY, MemoryQueue

if TYPE_CHECKING:
    from collections.abc import Iterator

    from actors.model import Binding, Message, Target
    from actors.ports import StoreClient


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


T = TypeVar("T")

_CACHED_TOPICS = 4096


class RoutingTable(Generic[T]):
    """The bus's topic space and its named exchanges."""

    def __init__(self) -> None:
        self.cache: dict[str, tuple[T, ...]] = {}
        """Recent answers of `by_topic`. It is emptied and never replaced."""
        self._topics: Trie[T] = Trie()
        self._exchanges: dict[str, _Exchange[T]] = {}

    def conflict(self, exchange: ToExchange) -> str | None:
        """Declare an exchange, or say why that cannot be."""
        known = self._exchange(exchange).type
        if known == exchange.type:
            return None
        return (
            f"Exchange {exchange.name!r} is a {known} exchange, so it cannot be used as a "
            f"{exchange.type} exchange. Give it one type everywhere, or use another name."
        )

    def bind(self, binding: Binding, queue: T) -> None:
        if binding.exchange is None:
            self._topics.add(binding.key, queue)
            self.cache.clear()
        elif self.conflict(binding.exchange) is None:
            self._exchange(binding.exchange).bind(binding, queue)

    def unbind(self, binding: Binding, queue: T) -> None:
        if binding.exchange is None:
            self._topics.remove(binding.key, queue)
            self.cache.clear()
        elif self.conflict(binding.exchange) is None:
            self._exchange(binding.exchange).unbind(binding, queue)

    def by_topic(self, topic: str) -> tuple[T, ...]:
        queues = self.cache.get(topic)
        if queues is None:
            if len(self.cache) >= _CACHED_TOPICS:
                self.cache.clear()
            queues = self.cache[topic] = tuple(self._topics.match(topic))
        return queues

    def by_exchange(self, exchange: ToExchange, message: Message) -> tuple[T, ...]:
        return tuple(self._exchange(exchange).route(message))

    def _exchange(self, exchange: ToExchange) -> _Exchange[T]:
        if exchange.name not in self._exchanges:
            self._exchanges[exchange.name] = _Exchange(exchange.type)
        return self._exchanges[exchange.name]


class _Exchange(Generic[T]):
    def __init__(self, type: str) -> None:
        self.type = type
        self._patterns: Trie[T] = Trie()
        self._by_key: dict[str, set[tuple[Binding, T]]] = {}

    def bind(self, binding: Binding, queue: T) -> None:
        if self.type == "topic":
            self._patterns.add(binding.key, queue)
        else:
            self._by_key.setdefault(self._key(binding.key), set()).add((binding, queue))

    def unbind(self, binding: Binding, queue: T) -> None:
        key = self._key(binding.key)
        if self.type == "topic":
            self._patterns.remove(binding.key, queue)
        elif key in self._by_key:
            self._by_key[key].discard((binding, queue))
            if not self._by_key[key]:
                del self._by_key[key]

    def route(self, message: Message) -> set[T]:
        if self.type == "topic":
            return self._patterns.match(message.topic)
        return {
            queue
            for binding, queue in self._by_key.get(self._key(message.topic), ())
            if self.type != "headers" or headers_match(binding.match, message.headers)
        }

    def _key(self, key: str) -> str:
        return key if self.type == "direct" else ""


def headers_match(match: Mapping[str, Any], headers: Mapping[str, Any]) -> bool:
    """Whether a headers exchange passes `headers`. A wanted value of None asks for presence."""
    mode = str(match.get("x-match", "all"))
    hits = (
        name in headers and (wanted is None or _as_sent(wanted) == _as_sent(headers[name]))
        for name, wanted in match.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    )
    return any(hits) if mode.startswith("any") else all(hits)


def _as_sent(value: object) -> object:
    """A header as RabbitMQ 4 compares it: text is its bytes, and 1, 1.0 and True all differ."""
    return _typed(value.encode(errors="surrogatepass") if isinstance(value, str) else value)


def _typed(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_typed, value))
    if isinstance(value, Mapping):
        return {name: _typed(item) for name, item in value.items()}
    return type(value), value

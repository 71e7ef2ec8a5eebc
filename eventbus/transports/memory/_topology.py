"""The queues and exchanges of the in-process broker, and the routing of events to queues."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from actors.model import (
    Binding,
    Delayed,
    Message,
    QueueSpec,
    Target,
    ToDead,
    ToExchange,
    ToQueue,
    ToReply,
    ToTopic,
)
from actors.promise import Failure
from actors.store import StoreClient
from eventbus._topics import Trie
from eventbus.transports.memory._journal import Journal, Monitor
from eventbus.transports.memory._queue import CRASHES, DEAD, LIVE, RETRY, MemoryQueue

_CACHED_TOPICS = 4096


class MemoryBroker:
    """Declares, finds and deletes queues. Used only under its monitor's lock."""

    def __init__(self) -> None:
        self.monitor = Monitor()
        self.dedicated: dict[str, MemoryQueue] = {}
        self.expected: dict[str, QueueSpec] = {}
        self.nonempty: set[MemoryQueue] = set()
        """The queues in which the driver last left events or retries."""
        self.routes: dict[str, tuple[MemoryQueue, ...]] = {}
        """The queues of recent topics. It is empty while the bus is stopped."""
        self._transient: dict[int, MemoryQueue] = {}
        """Keyed by the spec's identity, as a name can be reused before its channel has closed."""
        self._replies: dict[str, MemoryQueue] = {}
        self._limited: set[str] = set()
        """The dedicated queues whose limits this bus has stated, or stated to be none."""
        self._topics = MemoryExchange("topic")
        self._exchanges: dict[str, MemoryExchange] = {}

    def queues(self) -> list[MemoryQueue]:
        return [*self.dedicated.values(), *self._transient.values()]

    def expect(self, key: str, spec: QueueSpec) -> None:
        if self.expected.get(key, spec) is not spec:
            self.forget(key)
        self.expected[key] = spec
        if not spec.dedicated and id(spec) not in self._transient:
            created = self._transient[id(spec)] = MemoryQueue(self.monitor, spec)
            self._set_bound(created, spec.bindings, bound=True)
            if spec.kind == "replies":
                self._replies[spec.name] = created
        if (queue := self.declare(spec)) is not None and spec.consume:
            queue.expected.add(id(spec))

    def rebind(self, key: str, patterns: Iterable[str]) -> None:
        if key in self.expected and (queue := self._find(self.expected[key])) is not None:
            old, new = set(queue.spec.bindings), set(map(Binding, patterns))
            self._set_bound(queue, old - new, bound=False)
            self._set_bound(queue, new - old, bound=True)
            queue.configure(queue.spec._replace(bindings=tuple(new)))

    def forget(self, key: str) -> None:
        spec = self.expected.pop(key, None)
        if spec is None or (queue := self._find(spec)) is None:
            return
        if spec.dedicated:
            queue.expected.discard(id(spec))
            return
        del self._transient[id(spec)]
        if self._replies.get(spec.name) is queue:
            del self._replies[spec.name]
        self._remove(queue)

    def declare(self, spec: QueueSpec, *, implicit: bool = False) -> MemoryQueue | None:
        """The queue for a spec. None if it is forgotten, or somebody else's and missing.

        An `implicit` declaration, which a publish makes, can set limits but not lift them.
        """
        if spec.dedicated and spec.owned:
            limits = _limits(spec) != (None, None, None) or not (implicit or spec.dead)
            self._define(spec, limits=limits)
            if limits:
                self._limited.add(spec.name)
        return self._find(spec)

    def delete(self, name: str) -> None:
        if (queue := self.dedicated.pop(name, None)) is not None:
            self._limited.discard(name)
            self._remove(queue)
        if self.monitor.journal is not None:
            stored = (LIVE + name, DEAD + name, RETRY + LIVE + name, RETRY + DEAD + name)
            self.monitor.journal.delete(name, (*stored, CRASHES + name))

    def exchange(self, named: ToExchange | None) -> MemoryExchange | Failure:
        """Declare an exchange, which keeps its first type. None is the bus's own topic space."""
        if named is None:
            return self._topics
        if named.type.startswith("x-"):
            text = f"Only a broker's plugin has {named.type} exchanges. Use a standard type here."
            return Failure("refused", text)
        if (known := self._exchanges.get(named.name)) is None:
            known = self._exchanges[named.name] = MemoryExchange(named.type)
        if known.type == named.type:
            return known
        return Failure(
            "refused",
            f"Exchange {named.name!r} is a {known.type} exchange, so it cannot be used as a "
            f"{named.type} exchange. Give it one type everywhere, or use another name.",
        )

    def route(self, target: Target, message: Message) -> tuple[MemoryQueue, ...] | Failure:
        if type(target) is ToQueue:
            known = self.dedicated.get(target.queue.name)
            if known is not None and known.declared_by is target.queue:
                return (known,)
        if isinstance(target, ToTopic):
            if (queues := self.routes.get(message.topic)) is None:
                if len(self.routes) >= _CACHED_TOPICS:
                    self.routes.clear()
                queues = self.routes[message.topic] = tuple(self._topics.route(message))
            return queues
        if isinstance(target, ToExchange):
            exchange = self.exchange(target)
            return exchange if isinstance(exchange, Failure) else tuple(exchange.route(message))
        if isinstance(target, ToReply):
            return (self._replies[target.address],) if target.address in self._replies else ()
        assert not isinstance(target, Delayed)
        queue = self.declare(target.queue, implicit=True)
        if queue is None:
            return Failure("unroutable", no_such_queue(target.queue), unavailable=True)
        queue.declared_by = target.queue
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
                journal.save_spec(queue.spec)
        for key, spec in self.expected.items():
            if not spec.owned:
                self.expect(key, spec)

    def close(self) -> None:
        """Keep only the dedicated queues, and of durable ones only what is not in the store."""
        for key in list(self.expected):
            self.forget(key)
        for live in self.dedicated.values():
            for queue in filter(None, (live, live.dead)):
                queue.expected.clear()
                for consumer in list(queue.consumers):
                    queue.cancel(consumer)
        if self.monitor.journal is not None:
            self.monitor.journal = None
            for queue in self.dedicated.values():
                queue.attach(None, {})
        self.routes.clear()

    def _find(self, spec: QueueSpec) -> MemoryQueue | None:
        if not spec.dedicated:
            return self._transient.get(id(spec))
        queue = self.dedicated.get(spec.name)
        return queue.dead if queue is not None and spec.dead else queue

    def _define(self, spec: QueueSpec, *, limits: bool) -> None:
        """Create a dedicated queue if need be, add these bindings, and perhaps set these limits."""
        journal = self.monitor.journal
        if new := spec.name not in self.dedicated:
            queue = MemoryQueue(self.monitor, QueueSpec(spec.kind, spec.name))
            if journal is not None:  # First, or Ctrl-C could leave a queue that is not stored.
                queue.attach(journal, {})
            self.dedicated[spec.name] = queue
        queue = self.dedicated[spec.name]
        old = queue.spec
        added = [binding for binding in spec.bindings if binding not in old.bindings]
        limit, max_bytes, overflow = stated = _limits(spec if limits else old)
        if not (new or added or stated != _limits(old)):
            return
        self._set_bound(queue, added, bound=True)
        bindings = (*old.bindings, *added)
        queue.configure(QueueSpec(old.kind, old.name, bindings, limit, max_bytes, overflow))
        if journal is not None:
            journal.save_spec(queue.spec)

    def _set_bound(self, queue: MemoryQueue, bindings: Iterable[Binding], *, bound: bool) -> None:
        for binding in bindings:
            if isinstance(exchange := self.exchange(binding.exchange), MemoryExchange):
                change = exchange.bind if bound else exchange.unbind
                change(binding, queue)
            if exchange is self._topics:
                self.routes.clear()

    def _remove(self, queue: MemoryQueue) -> None:
        self._set_bound(queue, queue.spec.bindings, bound=False)
        queue.remove()
        self.nonempty -= {queue, queue.dead}


def no_such_queue(spec: QueueSpec) -> str:
    return (
        f"There is no queue named {spec.name!r}, and declare=False forbids making it. "
        "Declare it first, or leave out declare=False."
    )


def _limits(spec: QueueSpec) -> tuple[Any, ...]:
    return spec.limit, spec.max_bytes, spec.overflow


class MemoryExchange:
    """Routes events to the queues that are bound to it, as a RabbitMQ exchange of its type does."""

    def __init__(self, type: str) -> None:
        self.type = type
        self._patterns: Trie[MemoryQueue] = Trie()
        self._by_key: dict[str, set[tuple[Binding, MemoryQueue]]] = {}

    def bind(self, binding: Binding, queue: MemoryQueue) -> None:
        if self.type == "topic":
            self._patterns.add(binding.key, queue)
        else:
            self._by_key.setdefault(self._key(binding.key), set()).add((binding, queue))

    def unbind(self, binding: Binding, queue: MemoryQueue) -> None:
        key = self._key(binding.key)
        if self.type == "topic":
            self._patterns.remove(binding.key, queue)
        elif key in self._by_key:
            self._by_key[key].discard((binding, queue))
            if not self._by_key[key]:
                del self._by_key[key]

    def route(self, message: Message) -> set[MemoryQueue]:
        if self.type == "topic":
            return self._patterns.match(message.topic)
        return {
            queue
            for binding, queue in self._by_key.get(self._key(message.topic), ())
            if self.type != "headers" or _headers_match(binding.match, message.headers)
        }

    def _key(self, key: str) -> str:
        return key if self.type == "direct" else ""


def _headers_match(match: Mapping[str, Any], headers: Mapping[str, Any]) -> bool:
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

"""Which queues an event reaches, by RabbitMQ's rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from eventbus._topics import Trie

if TYPE_CHECKING:
    from actors.values import Binding, Message, ToExchange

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

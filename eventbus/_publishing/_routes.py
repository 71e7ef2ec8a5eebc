"""What an address to publish to means: which target, on which links, and by how short a way."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.values import TOPIC, ToExchange, ToQueue, Value
from eventbus._addresses import GLOBAL_DLQ, Exchange, Queue
from eventbus._brokers._links import adapter, is_system
from eventbus._errors import ConfigError, raise_problems
from eventbus._subscribing._queues import resolve_queue
from eventbus._topics import parse_topic
from eventbus.transports.local._producer import MemoryProducer

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.plan import BrokerClient
    from actors.values import Message, Outgoing, Target
    from eventbus._brokers._links import BrokerRegistry
    from eventbus._subscribing._queues import ResolvedQueue

_MOST = 4096


class Route(Value, frozen=True):
    """An address, resolved."""

    target: Target
    topic: str
    brokers: tuple[BrokerClient, ...]
    check: Callable[[Outgoing], None] | None = None
    """With `put`, the short way, for one link that takes a message as it is."""
    put: Callable[[Outgoing], bool] | None = None
    offer: Callable[[Message], bool] | None = None
    """A shorter way yet, for a topic in this process."""


class Routes:
    """Safe from any thread."""

    def __init__(
        self, brokers: BrokerRegistry, know: Callable[[ResolvedQueue], ResolvedQueue]
    ) -> None:
        self.known: dict[object, Route] = {}
        """Recent answers of `find`. It is emptied and never replaced."""
        self._brokers = brokers
        self._know = know

    def find(self, address: object) -> Route:
        """Raises `ConfigError`."""
        if isinstance(address, Route):  # A request goes to each of several brokers by itself.
            return address
        if isinstance(address, str | Queue | Exchange) and (route := self.known.get(address)):
            return route
        target, topic, where = self._locate(address)
        route, producer = Route(target, topic, where), where[0].producer
        if len(where) == 1 and adapter(where[0]).carries_properties:
            offer = (
                producer.offer if target is TOPIC and isinstance(producer, MemoryProducer) else None
            )
            route = route._replace(check=adapter(where[0]).check, put=producer.put, offer=offer)
        if len(self.known) >= _MOST:
            self.known.clear()
        self.known[address] = route
        return route

    def forget(self) -> None:
        """Connectors or queues have changed, and an address may mean something else now."""
        self.known.clear()

    def _locate(self, address: object) -> tuple[Target, str, tuple[BrokerClient, ...]]:
        if isinstance(address, Queue):
            where, queue = self._know(resolve_queue(address, self._brokers))
            raise_problems(p for broker in where for p in adapter(broker).queue_problems(queue))
            return ToQueue(queue), queue.name, where
        if isinstance(address, Exchange):
            where, name = self._brokers.locate(address.name)
            if address.match:
                raise ConfigError("match is for subscribing. To publish, give headers= instead.")
            return ToExchange(name, address.type), address.key, where
        if not isinstance(address, str) or address == GLOBAL_DLQ:
            raise ConfigError(
                "The address to publish to must be a topic such as 'orders.created', a Queue or "
                f"an Exchange, and is {address!r}."
            )
        where, rest = self._brokers.locate(address)
        if is_system(topic := parse_topic(rest)):
            raise ConfigError(f"The topic {address!r} is the bus's own. Choose another.")
        return TOPIC, topic, where

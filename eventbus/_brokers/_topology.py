"""`Bus.topology`: gathers what a bus uses, for the transport that can describe it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from eventbus._life._engine import Engine
    from eventbus._publishing._publisher import Publisher
    from eventbus._subscribing._subscriber import Subscriber


def topology_of(engine: Engine, subscriber: Subscriber, publisher: Publisher) -> dict[str, Any]:
    """The definitions for the bus's first RabbitMQ."""
    broker = next(
        (one for one in engine.brokers.main if hasattr(one.transport, "definitions")), None
    )
    if broker is None:
        raise ConfigError("topology() describes a RabbitMQ, and this bus has no amqp:// broker.")
    with engine.lock:
        consumers = [
            consumer for one in engine.plan.subscriptions.values() for consumer in one.consumers
        ]
        queues = [consumer.queue for consumer in consumers if consumer.broker == broker.name]
        named = {queue.name for queue in queues}
        queues += [
            resolved.queue._replace(consume=False)
            for resolved in subscriber.registry.known.values()
            if broker in resolved.brokers and resolved.queue.name not in named
        ]
    routes = [route for route in publisher.routes.known.copy().values() if broker in route.brokers]
    published = [(route.target, route.topic) for route in routes]
    requests = True  # Definitions are mostly drawn up before the first request.
    definitions: dict[str, Any] = broker.transport.definitions(queues, published, requests)  # type: ignore[attr-defined]
    return definitions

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
    link = next((one for one in engine.links.main if hasattr(one.transport, "definitions")), None)
    if link is None:
        raise ConfigError("topology() describes a RabbitMQ, and this bus has no amqp:// broker.")
    with engine.lock:
        feeds = [feed for one in engine.plan.subscriptions.values() for feed in one.feeds]
        sources = [feed.source for feed in feeds if feed.link == link.name]
        named = {source.name for source in sources}
        sources += [
            place.source._replace(consume=False)
            for place in subscriber.directory.known.values()
            if link in place.links and place.source.name not in named
        ]
    routes = [route for route in publisher.routes.known.copy().values() if link in route.links]
    published = [(route.target, route.topic) for route in routes]
    requests = True  # Definitions are mostly drawn up before the first request.
    definitions: dict[str, Any] = link.transport.definitions(sources, published, requests)  # type: ignore[attr-defined]
    return definitions

"""Where an event is sent or taken, in terms that keep the number of distinct values small."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from actors.values import ToExchange, ToQueue
from eventbus._topics import slashed

if TYPE_CHECKING:
    from actors.plan import BrokerClient
    from actors.ports import ChannelHandle
    from actors.values import QueueSpec, Target
    from eventbus._core import Core

TEMPORARY = "(temporary)"


class Site(NamedTuple):
    """It holds no topic, id or credential."""

    system: str
    destination: str
    """Empty for RabbitMQ's default exchange, which each convention names in its own way."""
    host: str = ""
    port: int = 0
    exchange: str = ""
    queue: str = ""


def publishing(core: Core, broker: BrokerClient, target: Target) -> Site:
    """The site of a publish."""
    site = _on(core, broker)
    if site.system == "mqtt":
        return site._replace(destination=broker.name.removeprefix("$"))
    if broker.buffer is None:
        return site._replace(destination=core.name or "eventbus")
    if isinstance(target, ToQueue):
        name = "" if site.system == "rabbitmq" else target.queue.name
        return site._replace(destination=name, exchange="")
    exchange = target.name if isinstance(target, ToExchange) else site.exchange
    return site._replace(destination=exchange, exchange=exchange)


def consuming(core: Core, subscription: str, handle: ChannelHandle) -> Site:
    """The site of what a subscription gets by a channel."""
    name, spec = _origin(core, subscription, handle)
    broker = core.engine.plan.brokers.get(name)
    if broker is None or spec is None:
        return Site("eventbus", subscription)
    site = _on(core, broker)
    queue = f"{spec.name}.dead" if spec.dead else spec.name
    if site.system == "mqtt" or broker.buffer is None:
        keys = [] if spec.dead else [binding.key for binding in spec.bindings]
        if site.system == "mqtt":
            keys = [slashed(key, pattern=True) for key in keys]
        return site._replace(destination=",".join(keys) or queue, exchange="")
    exchange = site.exchange if spec.bindings and not spec.dead else ""
    if exchange and (named := spec.bindings[0].exchange) is not None:
        exchange = named.name
    queue = queue if spec.dedicated else ""
    return site._replace(destination=queue or TEMPORARY, exchange=exchange, queue=queue)


def _origin(core: Core, subscription: str, handle: ChannelHandle) -> tuple[str, QueueSpec | None]:
    """A retry from the store, or a replay from memory, counts where its event first came from."""
    control = core.subscriber.controls.get(subscription)
    spec = None if control is None else core.engine.plan.subscriptions.get(control.key)
    for consumer in spec.consumers if spec else ():
        retry_store = consumer.retry_store
        kept = retry_store is not None and (retry_store.broker, retry_store.queue) == (
            handle.broker,
            handle.queue,
        )
        if kept or handle.queue is None:
            return consumer.broker, consumer.queue
    return handle.broker, handle.queue


def _on(core: Core, client: BrokerClient) -> Site:
    system, broker = client.transport.features.system, core.engine.brokers.settings.get(client.name)
    if broker is None:
        return Site(system, "")
    endpoint = broker._endpoints[0]
    return Site(system, "", endpoint.host, endpoint.port, broker.exchange)

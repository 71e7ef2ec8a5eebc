"""Where an event is sent or taken, in terms that keep the number of distinct values small."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from actors.values import ToExchange, ToQueue
from eventbus._topics import slashed

if TYPE_CHECKING:
    from actors.plan import Link
    from actors.ports import Flow
    from actors.values import Source, Target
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


def publishing(core: Core, link: Link, target: Target) -> Site:
    """The site of a publish."""
    site = _on(core, link)
    if site.system == "mqtt":
        return site._replace(destination=link.name.removeprefix("$"))
    if link.gate is None:
        return site._replace(destination=core.name or "eventbus")
    if isinstance(target, ToQueue):
        name = "" if site.system == "rabbitmq" else target.source.name
        return site._replace(destination=name, exchange="")
    exchange = target.name if isinstance(target, ToExchange) else site.exchange
    return site._replace(destination=exchange, exchange=exchange)


def consuming(core: Core, subscription: str, flow: Flow) -> Site:
    """The site of what a subscription gets by a flow."""
    name, source = _origin(core, subscription, flow)
    link = core.engine.plan.links.get(name)
    if link is None or source is None:
        return Site("eventbus", subscription)
    site = _on(core, link)
    queue = f"{source.name}.dead" if source.dead else source.name
    if site.system == "mqtt" or link.gate is None:
        keys = [] if source.dead else [binding.key for binding in source.bindings]
        if site.system == "mqtt":
            keys = [slashed(key, pattern=True) for key in keys]
        return site._replace(destination=",".join(keys) or queue, exchange="")
    exchange = site.exchange if source.bindings and not source.dead else ""
    if exchange and (named := source.bindings[0].exchange) is not None:
        exchange = named.name
    queue = queue if source.dedicated else ""
    return site._replace(destination=queue or TEMPORARY, exchange=exchange, queue=queue)


def _origin(core: Core, subscription: str, flow: Flow) -> tuple[str, Source | None]:
    """A retry from the store, or a replay from memory, counts where its event first came from."""
    desk = core.subscriber.desks.get(subscription)
    listening = None if desk is None else core.engine.plan.subscriptions.get(desk.key)
    for feed in listening.feeds if listening else ():
        keeper = feed.keeper
        kept = keeper is not None and (keeper.link, keeper.source) == (flow.link, flow.source)
        if kept or flow.source is None:
            return feed.link, feed.source
    return flow.link, flow.source


def _on(core: Core, link: Link) -> Site:
    system, broker = link.transport.features.system, core.engine.links.brokers.get(link.name)
    if broker is None:
        return Site(system, "")
    endpoint = broker._endpoints[0]
    return Site(system, "", endpoint.host, endpoint.port, broker.exchange)

"""Works out what a set of connectors and forwarders means on their transports. Changes nothing."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

from eventbus import _checks as checks
from eventbus._addresses import Group, Queue
from eventbus._brokers._links import Remote, adapter
from eventbus._errors import ConfigError, raise_problems
from eventbus._subscribing._options import Options
from eventbus._subscribing._queues import ResolvedQueue, locate
from eventbus._topics import dotted
from eventbus.bridges._rules import at, broker_of, place_of, problems_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.plan import BrokerClient
    from eventbus._brokers._links import BrokerRegistry
    from eventbus._subscribing._registry import QueueRegistry
    from eventbus.bridges._model import Connector, Forwarder


class Way(NamedTuple):
    """Where one forwarder takes events, and where it puts them."""

    source: ResolvedQueue
    brokers: tuple[BrokerClient, ...]
    queue: ResolvedQueue | None
    pattern: str | None
    """With no queue, the dotted pattern that events are published under."""


def draft(
    brokers: BrokerRegistry, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]
) -> BrokerRegistry:
    """A copy of `brokers` with these connectors, if the set is sound. Raises `ConfigError`."""
    own = [brokers.settings[client.name] for client in brokers.main if client.buffer is not None]
    raise_problems(problems_of(connectors, forwarders, own))
    drafted, remotes, problems = copy.copy(brokers), {}, []
    drafted.settings = dict(brokers.settings)
    for index, connector in enumerate(connectors):
        name, broker = connector.name, broker_of(connector)
        try:
            if name not in brokers.connectors:
                client = drafted.to_broker(name, broker)
            elif broker != brokers.settings[name]:
                client = drafted.moved(brokers.connectors[name].broker, broker)
            else:
                client = brokers.connectors[name].broker
            remotes[name] = Remote(client, connector._check)
        except ConfigError as error:
            problems += at(place_of("connectors", index, name), error.problems)
    raise_problems(problems)
    for name in brokers.connectors.keys() - remotes.keys():
        del drafted.settings[name]
    drafted.connectors = remotes
    return drafted


def ways_of(
    forwarders: Sequence[Forwarder],
    brokers: BrokerRegistry,
    registry: QueueRegistry,
    bus_name: str | None,
) -> dict[str, Way]:
    """Enters each forwarder in `registry`, which is a scratch one. Raises `ConfigError`."""
    ways: dict[str, Way] = {}
    problems: list[str] = []
    for index, forwarder in enumerate(forwarders):
        try:
            ways[forwarder.name] = _way(forwarder, brokers, registry, bus_name)
        except ConfigError as error:
            problems += at(place_of("forwarders", index, forwarder.name), error.problems)
    raise_problems(problems)
    return ways


def place_for(
    address: Queue | Group, brokers: BrokerRegistry, registry: QueueRegistry
) -> ResolvedQueue:
    """Where a queue or a group is, if its transport and its other users allow it."""
    first, *others = locate(address, Options(), brokers, None).resolved_queues
    if others or first.brokers == (brokers.system,):
        raise ConfigError(f"The patterns of {address.name!r} must all be on one broker.")
    resolved = registry.agreed(first, subscribing=isinstance(address, Group))
    raise_problems(
        p for broker in resolved.brokers for p in adapter(broker).queue_problems(resolved.queue)
    )
    return resolved


def _way(
    forwarder: Forwarder, brokers: BrokerRegistry, registry: QueueRegistry, bus_name: str | None
) -> Way:
    remote, inward = forwarder.remote, forwarder.direction == "in"
    if not inward:
        taken = forwarder.local
    elif isinstance(remote, Queue):
        taken = remote
    else:
        # The remote broker keeps this name, so it depends on nothing that may change.
        group = f"{bus_name or 'eventbus'}.{forwarder.name}"
        raise_problems(checks.name("The name of its group on the remote broker", group))
        taken = Group(group, remote)
    source = place_for(taken, brokers, registry)
    member = source.queue._replace(member=registry.join(source.identity))
    raise_problems(p for broker in source.brokers for p in adapter(broker).queue_problems(member))
    registry.note(source)
    given = forwarder.local if inward else remote
    if isinstance(given, str):
        return Way(source, brokers.locate(given)[0], None, dotted(forwarder._rest))
    queue = place_for(given, brokers, registry)
    if inward:
        registry.note(queue)
    return Way(source, queue.brokers, queue, None)

"""Works out what a set of connectors and forwarders means on their transports. Changes nothing."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

from eventbus import _checks as checks
from eventbus._addresses import Group, Queue
from eventbus._brokers._links import Remote, adapter
from eventbus._errors import ConfigError, raise_problems
from eventbus._subscribing._options import Options
from eventbus._subscribing._places import Place, locate
from eventbus._topics import dotted
from eventbus.bridges._rules import at, broker_of, place_of, problems_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.plan import Link
    from eventbus._brokers._links import Links
    from eventbus._subscribing._directory import Directory
    from eventbus.bridges._model import Connector, Forwarder


class Way(NamedTuple):
    """Where one forwarder takes events, and where it puts them."""

    source: Place
    links: tuple[Link, ...]
    queue: Place | None
    pattern: str | None
    """With no queue, the dotted pattern that events are published under."""


def draft(links: Links, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]) -> Links:
    """A copy of `links` with these connectors, if the set is sound. Raises `ConfigError`."""
    own = [links.brokers[link.name] for link in links.main if link.gate is not None]
    raise_problems(problems_of(connectors, forwarders, own))
    drafted, remotes, problems = copy.copy(links), {}, []
    drafted.brokers = dict(links.brokers)
    for index, connector in enumerate(connectors):
        name, broker = connector.name, broker_of(connector)
        try:
            if name not in links.connectors:
                link = drafted.to_broker(name, broker)
            elif broker != links.brokers[name]:
                link = drafted.moved(links.connectors[name].link, broker)
            else:
                link = links.connectors[name].link
            remotes[name] = Remote(link, connector._check)
        except ConfigError as error:
            problems += at(place_of("connectors", index, name), error.problems)
    raise_problems(problems)
    for name in links.connectors.keys() - remotes.keys():
        del drafted.brokers[name]
    drafted.connectors = remotes
    return drafted


def ways_of(
    forwarders: Sequence[Forwarder], links: Links, directory: Directory, bus_name: str | None
) -> dict[str, Way]:
    """Enters each forwarder in `directory`, which is a scratch one. Raises `ConfigError`."""
    ways: dict[str, Way] = {}
    problems: list[str] = []
    for index, forwarder in enumerate(forwarders):
        try:
            ways[forwarder.name] = _way(forwarder, links, directory, bus_name)
        except ConfigError as error:
            problems += at(place_of("forwarders", index, forwarder.name), error.problems)
    raise_problems(problems)
    return ways


def place_for(address: Queue | Group, links: Links, directory: Directory) -> Place:
    """Where a queue or a group is, if its transport and its other users allow it."""
    first, *others = locate(address, Options(), links, None).places
    if others or first.links == (links.system,):
        raise ConfigError(f"The patterns of {address.name!r} must all be on one broker.")
    place = directory.agreed(first, subscribing=isinstance(address, Group))
    raise_problems(p for link in place.links for p in adapter(link).source_problems(place.source))
    return place


def _way(forwarder: Forwarder, links: Links, directory: Directory, bus_name: str | None) -> Way:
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
    source = place_for(taken, links, directory)
    member = source.source._replace(member=directory.join(source.identity))
    raise_problems(p for link in source.links for p in adapter(link).source_problems(member))
    directory.note(source)
    given = forwarder.local if inward else remote
    if isinstance(given, str):
        return Way(source, links.locate(given)[0], None, dotted(forwarder._rest))
    queue = place_for(given, links, directory)
    if inward:
        directory.note(queue)
    return Way(source, queue.links, queue, None)

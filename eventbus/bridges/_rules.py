"""What makes a set of connectors and forwarders sound, on any transport. Pure."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from actors.ports import BrokerClient
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._broker import Broker
from eventbus._errors import ConfigError, raise_problems
from eventbus._options import SubscribeOptions
from eventbus._runtime.brokers import BrokerRegistry, ConnectorClient
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue, locate
from eventbus._topics import dotted, parse_pattern, parse_topic
from eventbus._validation import suggest
from eventbus.bridges import Address, Connector, Forwarder, patterns_of

_PLAIN = re.compile("[A-Za-z0-9_-]{1,64}")

TOLD: Any = object()
"""Stands for a value that a file's reader has complained of already."""


def place_of(section: str, index: int, name: object) -> str:
    """How a problem names where it is: `connectors[0] (east)`."""
    plain = isinstance(name, str) and _PLAIN.fullmatch(name)
    return f"{section}[{index}] ({name})" if plain else f"{section}[{index}]"


def at(place: str, problems: Iterable[str]) -> list[str]:
    """These problems, each with its place."""
    return [f"{place}: {problem}" for problem in problems]


def broker_of(connector: Connector) -> Broker:
    """Raises `ConfigError` for a bad URL."""
    broker = connector.broker
    return broker if isinstance(broker, Broker) else Broker(broker)


def problems_of(
    connectors: Sequence[Connector], forwarders: Sequence[Forwarder], own: Sequence[Broker]
) -> list[str]:
    """All that is wrong with the set, for a bus whose own brokers are `own`."""
    problems: list[str] = []
    named: dict[str, Connector | None] = {}
    for place, connector in _each("connectors", connectors, Connector, problems):
        ranges = list(_range_problems(place, connector.addresses))
        problems += at(place, _broker_problems(connector)) + ranges
        if isinstance(connector.name, str):
            known = not ranges and connector.addresses is not TOLD
            known = known and all(TOLD not in (a, *vars(a).values()) for a in connector.addresses)
            named.setdefault(connector.name, connector if known else None)
    sound = []
    for place, forwarder in _each("forwarders", forwarders, Forwarder, problems):
        found = [*_local_problems(forwarder, named), *_remote_problems(forwarder, named)]
        if not found and TOLD not in vars(forwarder).values():
            found += _match_problems(forwarder)
            sound.append(forwarder)
        problems += at(place, found)
    real = (one for one in connectors if isinstance(one, Connector))
    sites = {one.name: _site(one) for one in real if isinstance(one.name, str)}
    return problems + cycle_problems(sound, sites, {_endpoint(one) for one in own} or {"here"})


def _each(
    section: str, items: Sequence[Any], kind: type, problems: list[str]
) -> Iterator[tuple[str, Any]]:
    """The items that are of this kind, with their places. Checks their names on the way."""
    seen: dict[str, int] = {}
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            found = type(item).__name__
            problems.append(f"{section}[{index}]: must be {kind.__name__}(...), not {found}.")
            continue
        name = vars(item)["name"]
        place = place_of(section, index, name)
        if name is TOLD:
            pass
        elif not isinstance(name, str) or not _PLAIN.fullmatch(name):
            problems.append(
                f"{place}: the name {name!r} must be 1 to 64 letters, digits, '-' and '_'."
            )
        elif seen.setdefault(name, index) != index:
            problems.append(
                f"{place}: the name {name!r} is used twice, first at [{seen[name]}]. "
                "Names must be unique: rename one."
            )
        yield place, item


def _broker_problems(connector: Connector) -> list[str]:
    broker: object = connector.broker
    if broker is TOLD:
        return []
    if not isinstance(broker, str | Broker):
        return [f"broker must be a URL or a Broker, not {type(broker).__name__}."]
    return checks.caught(lambda: broker_of(connector))


def _range_problems(connector: str, addresses: object) -> Iterator[str]:
    if addresses is TOLD:
        return
    if not isinstance(addresses, tuple) or not addresses:
        yield (
            f"{connector}: addresses must list what may be used there, each with a name and a "
            "pattern or a prefix. The pattern '#' allows everything."
        )
        return
    problems: list[str] = []
    for place, address in _each(f"{connector}.addresses", addresses, Address, problems):
        problems += at(place, _address_problems(address))
    yield from problems


def _address_problems(address: Address) -> list[str]:
    pattern, prefix = address.pattern, address.prefix
    if TOLD in (pattern, prefix):
        return []
    if (pattern is None) == (prefix is None):
        has = "neither a pattern nor" if pattern is None else "both a pattern and"
        return [f"it has {has} a prefix. Give exactly one."]
    if pattern is not None:
        return checks.caught(lambda: parse_pattern(pattern))
    if isinstance(prefix, str) and {"*", "#"}.union("+" * ("/" in prefix)).intersection(prefix):
        return [f"the prefix {prefix!r} is plain text, with no wildcard. Give it as a pattern."]
    # A prefix may end where a word does.
    words = prefix.removesuffix(".") if isinstance(prefix, str) else prefix
    return checks.caught(lambda: parse_topic(words, "prefix"))


def _local_problems(forwarder: Forwarder, connectors: Mapping[str, object]) -> Iterator[str]:
    local: object = forwarder.local
    if forwarder.direction is not TOLD:
        yield from checks.choice("direction", forwarder.direction, ("in", "out"))
    if not isinstance(local, Queue | Group):
        if local is not TOLD:
            yield f"local must be a Queue or a Group, where events can wait, and is {local!r}."
        return
    if isinstance(local, Group) and forwarder.direction == "in":
        yield (
            f"the group {local.name!r} only collects topics, so its direction must be 'out'. "
            "To forward inward, use a queue."
        )
    for text in patterns_of(local) if isinstance(local, Group) else (local.name,):
        first, slash, _ = text.partition("/")
        if slash and first in connectors:
            yield f"local {text!r} is on the connector {first!r}. It must be on the bus itself."
        elif isinstance(local, Group):
            yield from checks.caught(lambda: parse_pattern(text))  # noqa: B023


def _remote_problems(
    forwarder: Forwarder, connectors: Mapping[str, Connector | None]
) -> Iterator[str]:
    remote: object = forwarder.remote
    if not isinstance(remote, str | Queue):
        if remote is not TOLD:
            yield f"remote must be like 'east/orders.#' or Queue('east/jobs'), and is {remote!r}."
        return
    text, name, rest = forwarder._remote_text, forwarder._connector, forwarder._rest
    if "://" in text:
        yield "remote must be like 'east/orders.#', not a URL. The URL belongs in a connector."
    elif "/" not in text or name not in connectors:
        fix = suggest(name, connectors) if connectors else "Add a connector."
        yield f"remote {text!r} must start with a connector's whole name and a slash. {fix}"
    elif isinstance(remote, str) and (causes := checks.caught(lambda: parse_pattern(rest))):
        yield from causes
    elif (connector := connectors[name]) is not None:
        yield from checks.caught(lambda: connector._check(rest))


def _match_problems(forwarder: Forwarder) -> Iterator[str]:
    local, remote = forwarder.local, forwarder.remote
    if not isinstance(local, Group) or not isinstance(remote, str):
        return
    if not any(overlap(dotted(text), dotted(forwarder._rest)) for text in patterns_of(local)):
        yield (
            f"an event keeps its topic, and none that the group {local.name!r} collects matches "
            f"{remote!r}. Make the patterns agree, or forward to a queue."
        )


def _endpoint(broker: Broker) -> object:
    return broker._endpoints[0][:3], broker.exchange


def _site(connector: Connector) -> object:
    """Equal for two connectors that plainly reach one broker."""
    unknown = connector.broker is TOLD or _broker_problems(connector)
    return (connector.name,) if unknown else _endpoint(broker_of(connector))


def cycle_problems(
    forwarders: Sequence[Forwarder], sites: Mapping[str, object], home: set[object]
) -> list[str]:
    """`sites` says which broker each connector reaches, and `home` which are the bus's own."""
    from graphlib import CycleError, TopologicalSorter

    def where(one: Forwarder, *, remote: bool) -> set[object]:
        return {sites[one._connector]} if remote else home

    def consumers(first: Forwarder, second: Forwarder) -> bool:
        sends_out, takes_in = first.direction == "out", second.direction == "in"
        if not where(first, remote=sends_out) & where(second, remote=takes_in):
            return False
        if sends_out and isinstance(first.remote, str):
            wanted = _topics_taken(second)
            sent = _topics_taken(first) or ["#"]
            return any(
                overlap(dotted(first._rest), one) and any(overlap(one, own) for own in sent)
                for one in wanted
            )
        queue = first._rest if sends_out else first.local.name
        if takes_in:
            return isinstance(second.remote, Queue) and second._rest == queue
        return second.local.name == queue

    numbers = range(len(forwarders))
    graph = {j: [i for i in numbers if consumers(forwarders[i], forwarders[j])] for j in numbers}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        circle = [forwarders[index] for index in error.args[1]]
        steps = " -> ".join(f"{one.name} (from {_source_text(one)})" for one in circle[:-1])
        return [
            f"forwarders: they form a cycle: {steps} -> {circle[-1].name}. "
            "Remove one, or keep their addresses apart."
        ]
    return []


def _topics_taken(forwarder: Forwarder) -> list[str]:
    if forwarder.direction == "in":
        return [dotted(forwarder._rest)] if isinstance(forwarder.remote, str) else []
    local = forwarder.local
    return [dotted(text) for text in patterns_of(local)] if isinstance(local, Group) else []


def _source_text(forwarder: Forwarder) -> str:
    return forwarder._remote_text if forwarder.direction == "in" else forwarder.local.name


def overlap(one: str, other: str) -> bool:
    """Whether some topic matches both of two dotted patterns."""
    left, right = one.split("."), other.split(".")

    @cache
    def meet(i: int, j: int) -> bool:
        if i == len(left) or j == len(right):
            return all(word == "#" for word in (*left[i:], *right[j:]))
        if "#" in (left[i], right[j]):
            return meet(i + 1, j) or meet(i, j + 1)
        return (left[i] == right[j] or "*" in (left[i], right[j])) and meet(i + 1, j + 1)

    return meet(0, 0)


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
    own = [brokers.settings[client.name] for client in brokers.main if not client.in_process]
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
            remotes[name] = ConnectorClient(client, connector._check)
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
    first, *others = locate(address, SubscribeOptions(), brokers, None).queues
    if others or first.brokers == (brokers.system,):
        raise ConfigError(f"The patterns of {address.name!r} must all be on one broker.")
    resolved = registry.agreed(first, subscribing=isinstance(address, Group))
    raise_problems(
        p for broker in resolved.brokers for p in broker.transport.queue_problems(resolved.queue)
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
    raise_problems(p for broker in source.brokers for p in broker.transport.queue_problems(member))
    registry.note(source)
    given = forwarder.local if inward else remote
    if isinstance(given, str):
        return Way(source, brokers.locate(given)[0], None, dotted(forwarder._rest))
    queue = place_for(given, brokers, registry)
    if inward:
        registry.note(queue)
    return Way(source, queue.brokers, queue, None)

"""Checks a set of connectors and forwarders, and resolves its addresses. Does no I/O."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from actors.ports import BrokerClient
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._broker import Broker
from eventbus._errors import ConfigError, raise_problems
from eventbus._options import SubscribeOptions
from eventbus._runtime.brokers import BrokerRegistry, ConnectorClient
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue, locate
from eventbus._topics import dotted, parse_pattern, parse_topic
from eventbus.bridges import Address, Connector, Forwarder

T = TypeVar("T")

_NAME = re.compile("[A-Za-z0-9_-]{1,64}")

INVALID: Any = object()
"""Stands for a value of a file whose problem has been reported already."""


def place_of(section: str, index: int, name: object) -> str:
    """How a problem names where it is: `connectors[0] (east)`."""
    plain = isinstance(name, str) and _NAME.fullmatch(name)
    return f"{section}[{index}] ({name})" if plain else f"{section}[{index}]"


def at(place: str, problems: Iterable[str]) -> list[str]:
    """These problems, each with its place."""
    return [f"{place}: {problem}" for problem in problems]


def problems_of(
    connectors: Sequence[Connector], forwarders: Sequence[Forwarder], own: Sequence[Broker]
) -> list[str]:
    """All that is wrong with the set, for a bus whose own brokers are `own`."""
    problems: list[str] = []
    named: dict[str, Connector | None] = {}  # None where its addresses cannot be relied on.
    reaches: dict[str, object] = {}
    for place, connector in _each("connectors", connectors, Connector, problems):
        name, broker, addresses = connector.name, connector.broker, connector.addresses
        found, ranges = _broker_problems(broker), _addresses_problems(place, addresses)
        problems += at(place, found) + ranges
        if isinstance(name, str):
            usable = not ranges and addresses is not INVALID and all(map(_is_complete, addresses))
            named.setdefault(name, connector if usable else None)
            reaches[name] = (name,) if found or broker is INVALID else _endpoint(_broker(broker))
    valid = []
    for place, forwarder in _each("forwarders", forwarders, Forwarder, problems):
        found = [*_local_problems(forwarder, named), *_remote_problems(forwarder, named)]
        if not found and _is_complete(forwarder):
            found += _match_problems(forwarder)
            valid.append(forwarder)
        problems += at(place, found)
    return problems + _cycle_problems(valid, reaches, set(map(_endpoint, own)) or {"here"})


def _is_complete(item: Address | Forwarder) -> bool:
    return INVALID not in vars(item).values()


def _broker(given: str | Broker) -> Broker:
    return given if isinstance(given, Broker) else Broker(given)


def _endpoint(broker: Broker) -> object:
    """Equal for two that plainly reach one broker."""
    return broker._endpoints[0][:3], broker.exchange


def _each(
    section: str, items: Sequence[Any], kind: type[Any], problems: list[str]
) -> Iterator[tuple[str, Any]]:
    """The items that are of this kind, with their places. Checks their names on the way."""
    seen: dict[str, int] = {}
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            found = type(item).__name__
            problems.append(f"{section}[{index}]: must be {kind.__name__}(...), not {found}.")
            continue
        place = place_of(section, index, name := item.name)
        if isinstance(name, str) and _NAME.fullmatch(name):
            if seen.setdefault(name, index) != index:
                twice = f"the name {name!r} is used twice, first at [{seen[name]}]."
                problems.append(f"{place}: {twice} Names must be unique: rename one.")
        elif name is not INVALID:
            rule = "1 to 64 letters, digits, '-' and '_'"
            problems.append(f"{place}: the name {name!r} must be {rule}.")
        yield place, item


def _broker_problems(broker: object) -> list[str]:
    if isinstance(broker, str | Broker):
        return checks.caught(lambda: _broker(broker))
    found = type(broker).__name__
    return [] if broker is INVALID else [f"broker must be a URL or a Broker, not {found}."]


def _addresses_problems(connector: str, addresses: object) -> list[str]:
    problems: list[str] = []
    if isinstance(addresses, tuple) and addresses:
        for place, address in _each(f"{connector}.addresses", addresses, Address, problems):
            problems += at(place, _address_problems(address.pattern, address.prefix))
    elif addresses is not INVALID:
        problems.append(
            f"{connector}: addresses must list what may be used there, each with a name and a "
            "pattern or a prefix. The pattern '#' allows everything."
        )
    return problems


def _address_problems(pattern: object, prefix: object) -> list[str]:
    if INVALID in (pattern, prefix):
        return []
    if (pattern is None) == (prefix is None):
        has = "neither a pattern nor" if pattern is None else "both a pattern and"
        return [f"it has {has} a prefix. Give exactly one."]
    if pattern is not None:
        return checks.caught(lambda: parse_pattern(pattern))
    if isinstance(prefix, str) and set(prefix) & set("*#+" if "/" in prefix else "*#"):
        return [f"the prefix {prefix!r} is plain text, with no wildcard. Give it as a pattern."]
    # A prefix may end where a word does.
    words = prefix.removesuffix(".") if isinstance(prefix, str) else prefix
    return checks.caught(lambda: parse_topic(words, "prefix"))


def _local_problems(forwarder: Forwarder, connectors: Mapping[str, object]) -> Iterator[str]:
    local: object = forwarder.local
    if forwarder.direction is not INVALID:
        yield from checks.choice("direction", forwarder.direction, ("in", "out"))
    if not isinstance(local, Queue | Group):
        if local is not INVALID:
            yield f"local must be a Queue or a Group, where events can wait, and is {local!r}."
        return
    if isinstance(local, Group) and forwarder.direction == "in":
        yield (
            f"the group {local.name!r} only collects topics, so its direction must be 'out'. "
            "To forward inward, use a queue."
        )
    for text in _patterns(local) if isinstance(local, Group) else (local.name,):
        first, slash, _ = text.partition("/")
        if slash and first in connectors:
            yield f"local {text!r} is on the connector {first!r}. It must be on the bus itself."
        elif isinstance(local, Group):
            yield from checks.caught(partial(parse_pattern, text))


def _remote_problems(
    forwarder: Forwarder, connectors: Mapping[str, Connector | None]
) -> Iterator[str]:
    remote: object = forwarder.remote
    if not isinstance(remote, str | Queue):
        if remote is not INVALID:
            yield f"remote must be like 'east/orders.#' or Queue('east/jobs'), and is {remote!r}."
        return
    text, name, rest = forwarder._remote_text, forwarder._connector, forwarder._remote_name
    if "://" in text:
        yield "remote must be like 'east/orders.#', not a URL. The URL belongs in a connector."
    elif "/" not in text or name not in connectors:
        fix = checks.suggest(name, connectors) if connectors else "Add a connector."
        yield f"remote {text!r} must start with a connector's whole name and a slash. {fix}"
    elif isinstance(remote, str) and (causes := checks.caught(lambda: parse_pattern(rest))):
        yield from causes
    elif (connector := connectors[name]) is not None:
        yield from checks.caught(lambda: connector._check(rest))


def _match_problems(forwarder: Forwarder) -> Iterator[str]:
    local, remote = forwarder.local, forwarder.remote
    by_topic = isinstance(local, Group) and isinstance(remote, str)
    if by_topic and not any(overlap(one, forwarder._remote_name) for one in _consumed(forwarder)):
        yield (
            f"an event keeps its topic, and none that the group {local.name!r} collects matches "
            f"{remote!r}. Make the patterns agree, or forward to a queue."
        )


def _cycle_problems(
    forwarders: Sequence[Forwarder], reaches: Mapping[str, object], own: set[object]
) -> list[str]:
    """`reaches` has the broker of each connector, and `own` has those of the bus itself."""
    from graphlib import CycleError, TopologicalSorter

    def feeds(first: Forwarder, second: Forwarder) -> bool:
        sends_out, takes_in = first.direction == "out", second.direction == "in"
        targets = {reaches[first._connector]} if sends_out else own
        if targets.isdisjoint({reaches[second._connector]} if takes_in else own):
            return False
        if sends_out and isinstance(first.remote, str):
            taken = [one for one in _consumed(second) if overlap(first._remote_name, one)]
            return any(overlap(one, sent) for one in taken for sent in _consumed(first) or ["#"])
        queue = first._remote_name if sends_out else first.local.name
        if takes_in:
            return isinstance(second.remote, Queue) and second._remote_name == queue
        return second.local.name == queue

    numbers = range(len(forwarders))
    graph = {j: [i for i in numbers if feeds(forwarders[i], forwarders[j])] for j in numbers}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        *cycle, last = (forwarders[index] for index in error.args[1])
        steps = "".join(
            f"{one.name} (from {one._remote_text if one.direction == 'in' else one.local.name}) -> "
            for one in cycle
        )
        fix = "Remove one, or keep their addresses apart."
        return [f"forwarders: they form a cycle: {steps}{last.name}. {fix}"]
    return []


def _patterns(group: Group) -> Sequence[str]:
    return (group.pattern,) if isinstance(group.pattern, str) else group.pattern


def _consumed(forwarder: Forwarder) -> Sequence[str]:
    """The patterns that it subscribes to. There are none if it consumes a queue."""
    if forwarder.direction == "in":
        return [forwarder._remote_name] if isinstance(forwarder.remote, str) else []
    return _patterns(forwarder.local) if isinstance(forwarder.local, Group) else []


def overlap(one: str, other: str) -> bool:
    """Whether some topic matches both of two patterns."""
    left, right = dotted(one).split("."), dotted(other).split(".")

    @cache
    def meet(i: int, j: int) -> bool:
        if i == len(left) or j == len(right):
            return all(word == "#" for word in (*left[i:], *right[j:]))
        if "#" in (left[i], right[j]):
            return meet(i + 1, j) or meet(i, j + 1)
        return (left[i] == right[j] or "*" in (left[i], right[j])) and meet(i + 1, j + 1)

    return meet(0, 0)


class ResolvedForwarder(NamedTuple):
    """Where one forwarder takes events, and where it puts them."""

    forwarder: Forwarder
    source: ResolvedQueue
    brokers: tuple[BrokerClient, ...]
    queue: ResolvedQueue | None
    pattern: str | None
    """With no queue, the dotted pattern that events are published under."""


def with_connectors(
    brokers: BrokerRegistry, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]
) -> BrokerRegistry:
    """A copy of `brokers` with these connectors, if the set is valid. Raises `ConfigError`."""
    own = {one.name: brokers.settings[one.name] for one in brokers.main if not one.in_process}
    raise_problems(problems_of(connectors, forwarders, list(own.values())))
    wanted = copy.copy(brokers)
    wanted.settings = own

    def connect(connector: Connector) -> ConnectorClient:
        name, broker = connector.name, _broker(connector.broker)
        if name not in brokers.connectors:
            client = wanted.to_broker(name, broker)
        elif broker != brokers.settings[name]:
            client = wanted.moved(brokers.connectors[name].broker, broker)
        else:
            client, wanted.settings[name] = brokers.connectors[name].broker, brokers.settings[name]
        return ConnectorClient(client, connector._check)

    wanted.connectors = _by_name("connectors", connectors, connect)
    return wanted


def resolve_forwarders(
    forwarders: Sequence[Forwarder],
    brokers: BrokerRegistry,
    registry: QueueRegistry,
    bus_name: str | None,
) -> dict[str, ResolvedForwarder]:
    """Enters each forwarder in `registry`, which is a scratch one. Raises `ConfigError`."""

    def resolve(forwarder: Forwarder) -> ResolvedForwarder:
        local, remote, inward = forwarder.local, forwarder.remote, forwarder.direction == "in"
        origin, target = (remote, local) if inward else (local, remote)
        if isinstance(origin, str):
            # The remote broker keeps this name, so it depends on nothing that may change.
            group = f"{bus_name or 'eventbus'}.{forwarder.name}"
            raise_problems(checks.name("The name of its group on the remote broker", group))
            origin = Group(group, origin)
        source = resolve_address(origin, brokers, registry)
        member = source.queue._replace(member=registry.join(source.identity))
        source._replace(queue=member).check()
        registry.note(source)
        if isinstance(target, str):
            where, pattern = brokers.locate(target)
            return ResolvedForwarder(forwarder, source, where, None, dotted(pattern))
        queue = resolve_address(target, brokers, registry)
        if inward:
            registry.note(queue)
        return ResolvedForwarder(forwarder, source, queue.brokers, queue, None)

    return _by_name("forwarders", forwarders, resolve)


def resolve_address(
    address: Queue | Group, brokers: BrokerRegistry, registry: QueueRegistry
) -> ResolvedQueue:
    """Where a queue or a group is, if its transport and its other users allow it."""
    first, *others = locate(address, SubscribeOptions(), brokers, None).queues
    if others or first.brokers == (brokers.system,):
        raise ConfigError(f"The patterns of {address.name!r} must all be on one broker.")
    found = registry.agreed(first, subscribing=isinstance(address, Group))
    found.check()
    return found


def _by_name(section: str, items: Sequence[Any], resolve: Callable[[Any], T]) -> dict[str, T]:
    """Resolve each item. Raises one `ConfigError` with the problems of all."""
    resolved, problems = {}, []
    for index, item in enumerate(items):
        try:
            resolved[item.name] = resolve(item)
        except ConfigError as error:
            problems += at(place_of(section, index, item.name), error.problems)
    raise_problems(problems)
    return resolved

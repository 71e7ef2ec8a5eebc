"""Checks a set of connectors and forwarders, and resolves its addresses. Does no I/O."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from actors.model import TOPIC, Binding, Message, Outgoing, QueueSpec, Target
from actors.ports import BrokerClient
from actors.promise import Promise
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._broker import Broker
from eventbus._errors import ConfigError, raise_problems
from eventbus._options import SubscribeOptions
from eventbus._runtime.brokers import BrokerRegistry, ConnectorClient
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue, locate
from eventbus._topics import parse_pattern, parse_topic
from eventbus.bridges import Address, Connector, Forwarder

T = TypeVar("T")

_NAME = re.compile("[A-Za-z0-9_-]{1,64}")
_EXPOSE = ("out", "in", "both")
_UNROUTABLE = ("dead_letter", "wait", "drop")
_USE_5 = "Use mqtt_version='5'"

INVALID: Any = object()
"""Stands for a value of a file whose problem has been reported already."""


@dataclass(frozen=True)
class Exposure(Forwarder):
    """The forwarder that serves `expose` for one connector, in one direction.

    It forwards topics to topics, by `patterns`. `local` and `remote` only name the brokers.
    """

    patterns: tuple[str, ...] = ()
    """The exposed patterns, dotted, as the remote broker sees them."""

    @property
    def _remote_patterns(self) -> Sequence[str]:
        return self.patterns

    @property
    def _consumed(self) -> Sequence[str]:
        prefix = f"{self._connector}." if self.direction == "out" else ""
        return [prefix + pattern for pattern in self.patterns]

    @property
    def _opposite(self) -> str:
        return f"{self._connector}.{'in' if self.direction == 'out' else 'out'}"


def exposures(connector: Connector) -> Iterator[Exposure]:
    """A connector's forwarders for `expose`: one for each direction, as addresses may overlap."""
    name = connector.name
    ends = Group(f"{name}.#", f"{name}.#"), f"{name}/#"
    if patterns := _exposed(connector, "out"):
        yield Exposure(f"{name}.out", *ends, "out", strip_prefix=name, patterns=patterns)
    if patterns := _exposed(connector, "in"):
        yield Exposure(
            f"{name}.in", *ends, "in", add_prefix=name, unroutable="drop", patterns=patterns
        )


def _exposed(connector: Connector, direction: str) -> tuple[str, ...]:
    chosen = (one for one in connector.addresses if one.expose in (direction, "both"))
    return tuple(sorted({one._topics for one in chosen}))


def reports_unroutable(brokers: Iterable[BrokerClient], target: Target = TOPIC) -> bool:
    """Whether all these brokers can say that nobody listens."""
    probe = Outgoing(target, Message("probe", b""), Promise(), mandatory=True)
    return not any(checks.caught(partial(to.transport.check, probe)) for to in brokers)


def place_of(section: str, index: int, name: object) -> str:
    """An item's place in the settings, as a problem names it: `connectors[0] (east)`."""
    plain = isinstance(name, str) and _NAME.fullmatch(name)
    return f"{section}[{index}] ({name})" if plain else f"{section}[{index}]"


def at(place: str, problems: Iterable[str]) -> list[str]:
    """The problems, each prefixed with the place."""
    return [f"{place}: {problem}" for problem in problems]


def problems_of(
    connectors: Sequence[Connector], forwarders: Sequence[Forwarder], own: Sequence[Broker]
) -> list[str]:
    """Every problem of these connectors and forwarders, on a bus whose own brokers are `own`."""
    from eventbus.bridges._cycles import copies_of, cycle_problems

    problems: list[str] = []
    valid: list[Forwarder] = []
    named: dict[str, Connector | None] = {}  # None where its addresses cannot be relied on.
    reaches: dict[str, object] = {}
    for place, connector in _each("connectors", connectors, Connector, problems):
        name, broker, addresses = connector.name, connector.broker, connector.addresses
        found, ranges = _broker_problems(broker), _addresses_problems(place, addresses)
        problems += at(place, found) + ranges
        if isinstance(name, str):
            usable = not ranges and addresses is not INVALID and all(map(_is_complete, addresses))
            named.setdefault(name, connector if usable else None)
            valid += exposures(connector) if usable and _NAME.fullmatch(name) else ()
            reaches[name] = (name,) if found or broker is INVALID else _endpoint(_broker(broker))
    for place, forwarder in _each("forwarders", forwarders, Forwarder, problems):
        found = [*_local_problems(forwarder, named), *_remote_problems(forwarder, named)]
        found += _option_problems(forwarder)
        if not found and _is_complete(forwarder):
            found += [] if copies_of(forwarder) else [_no_match(forwarder)]
            valid.append(forwarder)
        problems += at(place, found)
    return problems + cycle_problems(valid, reaches, set(map(_endpoint, own)) or {"here"})


def _is_complete(item: Address | Forwarder) -> bool:
    return INVALID not in vars(item).values()


def _broker(given: str | Broker) -> Broker:
    return given if isinstance(given, Broker) else Broker(given)


def _endpoint(broker: Broker) -> object:
    """A value that is equal for two settings that plainly reach the same broker and exchange."""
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
            if address.expose not in (None, INVALID):
                problems += at(place, checks.choice("expose", address.expose, _EXPOSE))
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
    return _prefix_problems("prefix", prefix)


def _prefix_problems(field: str, prefix: object) -> list[str]:
    # A prefix may end where a word does.
    words = prefix.removesuffix(".") if isinstance(prefix, str) else prefix
    return checks.caught(lambda: parse_topic(words, field))


def _option_problems(forwarder: Forwarder) -> Iterator[str]:
    for field in ("strip_prefix", "add_prefix"):
        if (prefix := getattr(forwarder, field)) is not None:
            yield from _prefix_problems(field, prefix)
    yield from checks.choice("unroutable", forwarder.unroutable, _UNROUTABLE)
    stamp: object = forwarder.stamp
    if not isinstance(stamp, bool):
        yield f"stamp must be true or false, with no quotes, and is {stamp!r}."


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


def _no_match(forwarder: Forwarder) -> str:
    if any(forwarder._prefixes):
        return (
            f"after strip_prefix and add_prefix, no topic of {forwarder.local.name!r} fits "
            f"{forwarder._remote_text!r}. remote must name topics as the remote broker sees them."
        )
    return (
        f"an event keeps its topic, and none that the group {forwarder.local.name!r} collects "
        f"matches {forwarder.remote!r}. Make the patterns agree, or forward to a queue."
    )


def _patterns(group: Group) -> Sequence[str]:
    return (group.pattern,) if isinstance(group.pattern, str) else group.pattern


class ResolvedForwarder(NamedTuple):
    """Where one forwarder takes events, and where it puts them."""

    forwarder: Forwarder
    source: ResolvedQueue
    brokers: tuple[BrokerClient, ...]
    queue: ResolvedQueue | None
    """None if copies are published to their topics."""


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
    connectors: Sequence[Connector],
    forwarders: Sequence[Forwarder],
    brokers: BrokerRegistry,
    registry: QueueRegistry,
    bus_name: str | None,
) -> dict[str, ResolvedForwarder]:
    """Resolve the forwarders, and those that the connectors' `expose` stands for.

    Enters each in `registry`, which is a scratch one. Raises `ConfigError`.
    """

    def group_of(forwarder: Forwarder) -> str:
        # The broker keeps this name, so it depends on nothing that may change.
        group = f"{bus_name or 'eventbus'}.{forwarder.name}"
        raise_problems(checks.name("The name of its group", group))
        return group

    def join(source: ResolvedQueue) -> ResolvedQueue:
        member = source.queue._replace(member=registry.join(source.identity))
        source._replace(queue=member).check()
        registry.note(source)
        return source

    def resolve(forwarder: Forwarder) -> ResolvedForwarder:
        local, remote, inward = forwarder.local, forwarder.remote, forwarder.direction == "in"
        origin, target = (remote, local) if inward else (local, remote)
        if isinstance(origin, str):
            origin = Group(group_of(forwarder), origin)
        source, queue = join(resolve_address(origin, brokers, registry)), None
        if isinstance(target, str):
            where, _ = brokers.locate(target)
        else:
            where, _ = queue = resolve_address(target, brokers, registry)
            if inward:
                registry.note(queue)
        resolved = ResolvedForwarder(forwarder, source, where, queue)
        raise_problems(_target_problems(resolved))
        return resolved

    def expose(connector: Connector) -> dict[str, ResolvedForwarder]:
        remote, found = (brokers.connectors[connector.name].broker,), {}
        raise_problems(_echo_problems(connector, (*remote, *brokers.main)))
        for one in exposures(connector):
            near, far = (brokers.main, remote) if one.direction == "out" else (remote, brokers.main)
            spec = QueueSpec("group", group_of(one), tuple(map(Binding, one._consumed)))
            source = join(registry.merge_with_known(ResolvedQueue(near, spec), subscribing=True))
            found[one.name] = ResolvedForwarder(one, source, far, None)
        return found

    resolved = _by_name("forwarders", forwarders, resolve)
    for exposed in _by_name("connectors", connectors, expose).values():
        resolved |= exposed
    return resolved


def _target_problems(resolved: ResolvedForwarder) -> Iterator[str]:
    """A problem for each option of a forwarder that its target brokers cannot honour."""
    forwarder, _, brokers, queue = resolved
    if forwarder.stamp and not all(to.transport.carries_properties for to in brokers):
        yield f"MQTT 3.1.1 carries no id or time. {_USE_5} for the target, or leave out stamp."
    if forwarder.unroutable != "dead_letter" and queue is None and not reports_unroutable(brokers):
        yield f"MQTT 3.1.1 does not say that nobody listens. {_USE_5}, or leave out unroutable."


def _echo_problems(connector: Connector, brokers: Sequence[BrokerClient]) -> Iterator[str]:
    from eventbus.bridges._cycles import overlap

    sent, received = _exposed(connector, "out"), _exposed(connector, "in")
    both = next((one for one in sent for other in received if overlap(one, other)), None)
    if both and not all(one.transport.carries_properties for one in brokers):
        yield (
            f"{both!r} is exposed in both directions, and MQTT 3.1.1 has no header by which to "
            f"know an echo. {_USE_5} on both brokers, or expose 'out' and 'in' for separate topics."
        )


def resolve_address(
    address: Queue | Group, brokers: BrokerRegistry, registry: QueueRegistry
) -> ResolvedQueue:
    """Where a queue or a group is, if its transport and its other users allow it."""
    first, *others = locate(address, SubscribeOptions(), brokers, None).queues
    if others or first.brokers == (brokers.system,):
        raise ConfigError(f"The patterns of {address.name!r} must all be on one broker.")
    found = registry.merge_with_known(first, subscribing=isinstance(address, Group))
    if found.queue.partitions is not None:
        raise ConfigError(
            f"A forwarder cannot share the partitions of {address.name!r}. Give it a group with "
            "none: it forwards in order, and events keep their keys."
        )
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

"""What makes a set of connectors and forwarders sound, on any transport. Pure."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from eventbus import _checks as checks
from eventbus._addresses import Group, Queue
from eventbus._brokers._broker import Broker
from eventbus._topics import dotted, parse_pattern, parse_topic
from eventbus._wording import suggest
from eventbus.bridges._cycles import cycle_problems, overlap
from eventbus.bridges._model import Address, Connector, Forwarder, patterns_of

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence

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

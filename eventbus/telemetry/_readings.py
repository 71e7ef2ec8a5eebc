"""The bus's own instruments, which are read from its status at each collection."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.metrics import Observation

from eventbus._status._picture import status_of

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from opentelemetry.metrics import Meter

    from eventbus.telemetry._recorder import Recorder

Labels: TypeAlias = tuple[tuple[str, str], ...]
Reading: TypeAlias = "Callable[[Recorder], Iterator[tuple[Labels, int]]]"

_MESSAGE = "{message}"


def _ready(section: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, component in getattr(status_of(bus.core.engine), section).items():
        yield (("name", name),), int(component.ready)


def _counted(section: str, counter: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, component in getattr(status_of(bus.core.engine), section).items():
        if counter in component.counters:
            yield (("name", name),), component.counters[counter]


def _restarts(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    if (runtime := bus.core.engine.runtime) is not None:
        for role, count in dict(runtime.health.restarts).items():
            yield (("name", role),), count


def _dropped(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    status = status_of(bus.core.engine)
    for section in (status.connections, status.subscriptions, status.forwarders):
        for name, component in section.items():
            for counter, count in component.counters.items():
                if count and counter.startswith("dropped_"):
                    yield (("name", name), ("reason", counter.removeprefix("dropped_"))), count
    if bus.buffer.dropped:
        yield (("name", "Tracer"), ("reason", "overflow")), bus.buffer.dropped


class _Own(NamedTuple):
    name: str
    kind: str
    unit: str
    description: str
    read: Reading


def _gauge(name: str, section: str, description: str) -> _Own:
    return _Own(name, "gauge", "", description, partial(_ready, section))


def _count(
    name: str, section: str, counter: str, text: str, kind: str = "counter", unit: str = _MESSAGE
) -> _Own:
    return _Own(name, kind, unit, text, partial(_counted, section, counter))


_LEVEL = "up_down_counter"
_OWN = (
    _gauge("connection.up", "connections", "Whether a connection is ready."),
    _gauge("connector.ready", "connectors", "Whether a connector is ready."),
    _gauge("forwarder.ready", "forwarders", "Whether a forwarder is ready."),
    _count("connection.reconnects", "connections", "reconnects", "Reconnects.", unit="{reconnect}"),
    _count("publishes.pending", "connections", "pending", "Unconfirmed publishes.", _LEVEL),
    _count("deliveries.in_flight", "subscriptions", "in_flight", "Unsettled deliveries.", _LEVEL),
    _count("retries", "subscriptions", "retried", "Failed attempts that are tried again."),
    _count("dead_letters", "subscriptions", "dead", "Events that were given up."),
    _count("forwarder.forwarded", "forwarders", "forwarded", "Events forwarded."),
    _count("forwarder.failed", "forwarders", "failed", "Events that could not be forwarded."),
    _Own("actor.restarts", "counter", "{restart}", "Actors that ended unasked.", _restarts),
    _Own("dropped", "counter", _MESSAGE, "What was dropped, and why.", _dropped),
)

_BUSES: WeakKeyDictionary[Meter, WeakSet[Recorder]] = WeakKeyDictionary()
"""A meter ignores a second callback under one name, so each callback reports all its buses."""


def report(meter: Meter, bus: Recorder) -> None:
    """Have a bus's own instruments read whenever it runs, for as long as it exists."""
    fresh: WeakSet[Recorder] = WeakSet()
    buses = _BUSES.setdefault(meter, fresh)
    buses.add(bus)
    for own in _OWN if buses is fresh else ():
        create = getattr(meter, f"create_observable_{own.kind}")
        create(f"eventbus.{own.name}", [partial(_observe, own, buses)], own.unit, own.description)


def _observe(own: _Own, buses: WeakSet[Recorder], _options: object) -> list[Observation]:
    """Parts of one name in several buses are added up, or are ready if all are."""
    found: dict[Labels, list[int]] = {}
    for bus in buses.copy():
        if bus.core.engine.state in ("running", "stopping"):
            for labels, value in own.read(bus):
                found.setdefault(labels, []).append(value)
    combine = min if own.kind == "gauge" else sum
    return [Observation(combine(values), dict(labels)) for labels, values in found.items()]

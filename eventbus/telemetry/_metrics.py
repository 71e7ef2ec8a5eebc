"""The four standard messaging instruments, and the bus's own, which are read from its status."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.metrics import Observation

from eventbus._status import status_of
from eventbus.telemetry._conventions import LOST

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from opentelemetry.metrics import Meter

    from actors.effects import Kind
    from eventbus.telemetry._conventions import Shape
    from eventbus.telemetry._recorder import Recorder

Labels: TypeAlias = tuple[tuple[str, str], ...]
Reading: TypeAlias = "Callable[[Recorder], Iterator[tuple[Labels, int]]]"

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_MESSAGE = "{message}"


class Meters:
    """Points are recorded where they happen: that involves no exporter, and drops none."""

    def __init__(self, meter: Meter) -> None:
        self._sent = meter.create_counter(
            "messaging.client.sent.messages", _MESSAGE, "Finished attempts to send a message."
        )
        self._consumed = meter.create_counter(
            "messaging.client.consumed.messages", _MESSAGE, "Messages delivered to a handler."
        )
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_BUCKETS)
        self._operation = histogram(
            "messaging.client.operation.duration", "s", "How long a publish or settlement took."
        )
        self._process = histogram("messaging.process.duration", "s", "How long a handler took.")

    def published(self, shape: Shape, seconds: float, error: str | None) -> None:
        """A publish has its outcome."""
        self._sent.add(1, shape.labels("publish", error))
        self._operation.record(seconds, shape.labels("publish", error, "send"))

    def processed(self, shape: Shape, seconds: float, error: str | None) -> None:
        """A handler is done with one delivery."""
        labels = shape.labels("process", error)
        self._consumed.add(1, labels)
        self._process.record(seconds, labels)

    def settled(self, shape: Shape, seconds: float, kind: Kind) -> None:
        """A settlement was handed to the transport."""
        self._operation.record(
            seconds, shape.labels(kind, kind if kind in LOST else None, "settle")
        )


def _ready(section: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, part in getattr(status_of(bus.core.engine), section).items():
        yield (("name", name),), int(part.ready)


def _counted(section: str, counter: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, part in getattr(status_of(bus.core.engine), section).items():
        if counter in part.counters:
            yield (("name", name),), part.counters[counter]


def _restarts(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    if (runtime := bus.core.engine.runtime) is not None:
        for role, count in dict(runtime.board.restarts).items():
            yield (("name", role),), count


def _dropped(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    status = status_of(bus.core.engine)
    for section in (status.connections, status.subscriptions, status.forwarders):
        for name, part in section.items():
            for counter, count in part.counters.items():
                if count and counter.startswith("dropped_"):
                    yield (("name", name), ("reason", counter.removeprefix("dropped_"))), count
    if bus.trail.dropped:
        yield (("name", "Tracer"), ("reason", "overflow")), bus.trail.dropped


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

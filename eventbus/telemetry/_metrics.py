"""The standard messaging instruments, and the bus's own, which are read from its status."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.metrics import Observation

from eventbus._runtime.runtime import BusState
from eventbus._status import status_of
from eventbus.telemetry._conventions import LOST

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from opentelemetry.metrics import Meter

    from actors.subscription.tracker import Kind
    from eventbus.telemetry._conventions import Attributes, Shape
    from eventbus.telemetry._recorder import Recorder

# The four standard messaging instruments.
#
# A point costs the SDK more than an event costs the bus. So the two counters are kept here and
# observed at each collection; a histogram can only be given its points one by one.

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


@dataclass(slots=True)
class _Series:
    """One set of labels on a counter, and on the histogram that goes with it."""

    counted: Attributes
    timed: Attributes
    count: int = 0


_Tally: TypeAlias = dict[tuple[object, str | None], _Series]

_TALLIES: WeakKeyDictionary[Meter, tuple[_Tally, _Tally]] = WeakKeyDictionary()
"""A meter ignores a second callback under one name, so its buses count together."""


class Meters:
    """Safe from any thread. Recording involves no exporter, and drops nothing."""

    def __init__(self, meter: Meter) -> None:
        fresh: tuple[_Tally, _Tally] = {}, {}
        self._sent, self._consumed = tallies = _TALLIES.setdefault(meter, fresh)
        if tallies is fresh:
            for name, tally, description in (
                ("sent", self._sent, "Finished attempts to send a message."),
                ("consumed", self._consumed, "Messages delivered to a handler."),
            ):
                callbacks = [partial(_observe, tally)]
                meter.create_observable_counter(
                    f"messaging.client.{name}.messages", callbacks, "{message}", description
                )
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_BUCKETS)
        self._operation = histogram(
            "messaging.client.operation.duration", "s", "How long a publish or settlement took."
        )
        self._process = histogram("messaging.process.duration", "s", "How long a handler took.")

    def published(self, shape: Shape, seconds: float, error: str | None) -> None:
        """A publish has its outcome."""
        self._operation.record(seconds, _count(self._sent, shape, error, "publish", "send"))

    def processed(self, shape: Shape, seconds: float, error: str | None) -> None:
        """A handler is done with one delivery."""
        self._process.record(seconds, _count(self._consumed, shape, error, "process", None))

    def settled(self, shape: Shape, seconds: float, kind: Kind, times: int) -> None:
        """So many settlements were handed to the transport."""
        labels = shape.labels(kind, kind if kind in LOST else None, "settle")
        for _ in range(times):
            self._operation.record(seconds, labels)


def _count(
    tally: _Tally, shape: Shape, error: str | None, operation: str, kind: str | None
) -> Attributes:
    """Count one message. Returns the labels for its duration."""
    key = shape.common_labels, error
    if (series := tally.get(key)) is None:
        labels = shape.labels(operation, error), shape.labels(operation, error, kind)
        series = tally.setdefault(key, _Series(*labels))
    series.count += 1  # The interpreter does not switch threads within this.
    return series.timed


def _observe(tally: _Tally, _options: object) -> list[Observation]:
    return [Observation(series.count, series.counted) for series in tally.copy().values()]


Labels: TypeAlias = tuple[tuple[str, str], ...]
Reading: TypeAlias = "Callable[[Recorder], Iterator[tuple[Labels, int]]]"

_MESSAGE = "{message}"


def _ready(section: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, component in getattr(status_of(bus.core.runtime), section).items():
        yield (("name", name),), int(component.ready)


def _counted(section: str, counter: str, bus: Recorder) -> Iterator[tuple[Labels, int]]:
    for name, component in getattr(status_of(bus.core.runtime), section).items():
        if counter in component.counters:
            yield (("name", name),), component.counters[counter]


def _restarts(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    if (health := bus.core.runtime.health) is not None:
        for role, count in dict(health.restarts).items():
            yield (("name", role),), count


def _dropped(bus: Recorder) -> Iterator[tuple[Labels, int]]:
    status = status_of(bus.core.runtime)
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


def _reading(
    name: str, section: str, counter: str, text: str, kind: str = "counter", unit: str = _MESSAGE
) -> _Own:
    return _Own(name, kind, unit, text, partial(_counted, section, counter))


_LEVEL = "up_down_counter"
_OWN = (
    _gauge("connection.up", "connections", "Whether a connection is ready."),
    _gauge("connector.ready", "connectors", "Whether a connector is ready."),
    _gauge("forwarder.ready", "forwarders", "Whether a forwarder is ready."),
    _reading(
        "connection.reconnects", "connections", "reconnects", "Reconnects.", unit="{reconnect}"
    ),
    _reading("publishes.pending", "connections", "pending", "Unconfirmed publishes.", _LEVEL),
    _reading("deliveries.in_flight", "subscriptions", "in_flight", "Unsettled deliveries.", _LEVEL),
    _reading("retries", "subscriptions", "retried", "Failed attempts that are tried again."),
    _reading("dead_letters", "subscriptions", "dead", "Events that were given up."),
    _reading("forwarder.forwarded", "forwarders", "forwarded", "Events forwarded."),
    _reading("forwarder.failed", "forwarders", "failed", "Events that could not be forwarded."),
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
        create(
            f"eventbus.{own.name}", [partial(_observe_own, own, buses)], own.unit, own.description
        )


def _observe_own(own: _Own, buses: WeakSet[Recorder], _options: object) -> list[Observation]:
    """Parts of one name in several buses are added up, or are ready if all are."""
    found: dict[Labels, list[int]] = {}
    for bus in buses.copy():
        if bus.core.runtime.state in (BusState.RUNNING, BusState.STOPPING):
            for labels, value in own.read(bus):
                found.setdefault(labels, []).append(value)
    combine = min if own.kind == "gauge" else sum
    return [Observation(combine(values), dict(labels)) for labels, values in found.items()]

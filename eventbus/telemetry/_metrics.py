"""The standard instruments, and the bus's own, which are read from its status and queues.

A point costs the SDK more than an event costs the bus. So the two standard counters are observed
at each collection, from the number of durations that the histograms have.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from opentelemetry.metrics import Meter, Observation

from actors.subscription.effects import Kind
from actors.tracer import TraceBuffer
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._status import Status, status_of
from eventbus.telemetry._conventions import LOST, Convention
from eventbus.telemetry._depth import Depth, DepthReader
from eventbus.telemetry._globals import depth_methods
from eventbus.telemetry._histograms import DurationProducer, Durations, Series

_MESSAGES = "{message}"
_RUNNING = BusState.RUNNING, BusState.STOPPING

Readings: TypeAlias = Iterator[tuple[dict[str, str], float]]
"""The values of one instrument on one bus, each with its labels."""


class _MeterMetrics:
    """One meter's instruments. Each reports all buses, as a meter ignores a second callback."""

    def __init__(self, meter: Meter, producers: Sequence[DurationProducer]) -> None:
        self.buses: WeakValueDictionary[int, BusMetrics] = WeakValueDictionary()
        histogram = partial(Durations, meter=meter, producers=producers)
        self.operation = histogram(
            "messaging.client.operation.duration", "How long a publish or settlement took."
        )
        self.process = histogram("messaging.process.duration", "How long a handler took.")
        for verb, durations, operation, description in (
            ("sent", self.operation, "publish", "Finished attempts to send a message."),
            ("consumed", self.process, "process", "Messages delivered to a handler."),
        ):
            name, count = f"messaging.client.{verb}.messages", partial(_count, durations, operation)
            meter.create_observable_counter(name, [count], _MESSAGES, description)
        for name, one in _INSTRUMENTS.items():
            create = getattr(meter, f"create_observable_{one.kind}")
            observe = partial(one.observe, self.buses)
            create(f"eventbus.{name}", [observe], one.unit, one.description)


def _count(durations: Durations, operation: str, _options: object) -> list[Observation]:
    found = []
    for series in durations.series.copy().values():
        labels = series.labels.copy()
        labels.pop("messaging.operation.type", None)
        if labels["messaging.operation.name"] == operation and (count := series.count()):
            found.append(Observation(count, labels))
    return found


_SHARED: WeakKeyDictionary[Meter, _MeterMetrics] = WeakKeyDictionary()
_SHARED_LOCK = threading.Lock()


class BusMetrics:
    """The metrics of one bus. Thread-safe. Recording involves no exporter, and drops nothing."""

    def __init__(
        self,
        meter: Meter,
        runtime: Runtime,
        buffer: TraceBuffer,
        producers: Sequence[DurationProducer] = (),
    ) -> None:
        self.depth = DepthReader(depth_methods[runtime]() or Depth)
        self.runtime = runtime
        self.buffer = buffer
        with _SHARED_LOCK:
            if (shared := _SHARED.get(meter)) is None:
                shared = _SHARED[meter] = _MeterMetrics(meter, producers)
        self._operation, self._process = shared.operation, shared.process
        shared.buses[id(self)] = self

    @cached_property
    def status(self) -> Status:
        """The status that the instruments of one collection share."""
        return status_of(self.runtime)

    def renew_status(self) -> None:
        """Read the status again, as a collection begins."""
        self.status = status_of(self.runtime)

    def published(self, convention: Convention, error: str | None) -> Series:
        """The durations of the publishes that have this outcome."""
        key = convention.common_labels, "publish", error
        return self._operation.series.get(key) or self._operation.new_series(
            key, convention.labels("publish", error, "send")
        )

    def processed(self, convention: Convention, error: str | None) -> Series:
        """The durations of the calls that have this outcome, one for each delivery."""
        key = convention.common_labels, error
        return self._process.series.get(key) or self._process.new_series(
            key, convention.labels("process", error)
        )

    def settled(self, convention: Convention, kind: Kind) -> Series:
        """The durations of the settlements of one kind."""
        key = convention.common_labels, kind
        return self._operation.series.get(key) or self._operation.new_series(
            key, convention.labels(kind, kind if kind in LOST else None, "settle")
        )


class _Instrument(NamedTuple):
    """One of the bus's own instruments."""

    description: str
    read: Callable[[BusMetrics], Readings]
    kind: str = "counter"
    unit: str = _MESSAGES
    combine: Callable[[Sequence[float]], float] = sum
    """Makes one value of those that several buses have for one set of labels."""
    begin: Callable[[BusMetrics], None] | None = None
    """Called for all the buses before any is read."""

    def observe(
        self, buses: WeakValueDictionary[int, BusMetrics], _options: object
    ) -> list[Observation]:
        """Read the instrument on every running bus."""
        found: dict[tuple[tuple[str, str], ...], list[float]] = {}
        known = (reference() for reference in buses.valuerefs())  # Copied in one step.
        running = [bus for bus in known if bus and bus.runtime.state in _RUNNING]
        for bus in running:
            if self.begin is not None:
                self.begin(bus)
        for bus in running:
            for labels, value in self.read(bus):
                found.setdefault(tuple(labels.items()), []).append(value)
        return [Observation(self.combine(values), dict(labels)) for labels, values in found.items()]


def _readiness(component: str) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        for name, status in getattr(bus.status, f"{component}s").items():
            yield {"name": name}, int(status.ready)

    return _Instrument(f"Whether a {component} is ready.", read, "gauge", "", min)


def _counter(
    section: str, counter: str, description: str, kind: str = "counter", unit: str = _MESSAGES
) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        for name, status in getattr(bus.status, section).items():
            if counter in status.counters:
                yield {"name": name}, status.counters[counter]

    return _Instrument(description, read, kind, unit)


def _restarts(bus: BusMetrics) -> Readings:
    if (health := bus.runtime.health) is not None:
        for role, count in dict(health.restarts).items():
            yield {"name": role}, count


def _dropped(bus: BusMetrics) -> Readings:
    status = bus.status
    for section in (status.connections, status.subscriptions, status.forwarders):
        for name, component in section.items():
            for counter, count in component.counters.items():
                if count and counter.startswith("dropped_"):
                    yield {"name": name, "reason": counter.removeprefix("dropped_")}, count
    if bus.buffer.dropped:
        yield {"name": "Tracer", "reason": "overflow"}, bus.buffer.dropped


def _queue(field: str, description: str, unit: str = _MESSAGES) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        for info in bus.depth.latest().queues:
            if (value := getattr(info, field)) is not None:
                yield {"name": info.name}, value

    # Buses that share a queue each see all of it.
    return _Instrument(description, read, "gauge", unit, max)


def _delayed(bus: BusMetrics) -> Readings:
    if (count := bus.depth.latest().delayed) is not None:
        yield {"name": bus.runtime.name or ""}, count


def _store(field: str, description: str) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        if (store := bus.runtime.store) is not None:
            yield {"name": bus.runtime.name or ""}, getattr(store.storage, field)

    return _Instrument(description, read, "gauge", "By")


_LEVEL = "up_down_counter"
_INSTRUMENTS = {
    # Instruments are collected in this order, so the first begins a reading that later ones share.
    "connection.up": _readiness("connection")._replace(begin=BusMetrics.renew_status),
    "connector.ready": _readiness("connector"),
    "forwarder.ready": _readiness("forwarder"),
    "connection.reconnects": _counter(
        "connections", "reconnects", "Reconnects.", "counter", "{reconnect}"
    ),
    "publishes.pending": _counter("connections", "pending", "Unconfirmed publishes.", _LEVEL),
    "deliveries.in_flight": _counter("subscriptions", "in_flight", "Unsettled deliveries.", _LEVEL),
    "retries": _counter("subscriptions", "retried", "Failed attempts that are tried again."),
    "dead_letters": _counter("subscriptions", "dead", "Events that were given up."),
    "forwarder.forwarded": _counter("forwarders", "forwarded", "Events forwarded."),
    "forwarder.failed": _counter("forwarders", "failed", "Events that could not be forwarded."),
    "forwarder.echoes": _counter("forwarders", "echoes", "Copies that came back, and were acked."),
    "overflowed": _counter("connections", "overflowed", "Dead letters of full queues."),
    "store.full": _counter("connections", "store_full", "Times it filled.", "counter", "{time}"),
    "actor.restarts": _Instrument("Actors that ended unasked.", _restarts, unit="{restart}"),
    "dropped": _Instrument("What was dropped, and why.", _dropped),
    "queue.waiting": _queue("waiting", "Events that wait for a consumer.")._replace(
        begin=lambda bus: bus.depth.begin()
    ),
    "queue.retrying": _queue("retrying", "Events that are parked until their next attempt."),
    "queue.dead": _queue("dead", "Dead letters that are kept."),
    "queue.oldest_age": _queue("oldest", "The age of the first event that waits.", "s"),
    "delayed": _Instrument("Delayed events that are not due.", _delayed, "gauge", combine=max),
    "store.used": _store("used", "What the store holds."),
    "store.limit": _store("max_bytes", "The store's max_bytes."),
}

"""The standard instruments, and the bus's own, which are read from its status and queues.

A point costs the SDK more than an event costs the bus. So the two standard counters are kept here
and observed at each collection; a histogram can only be given its points one by one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.metrics import Meter, Observation

from actors.subscription.effects import Kind
from actors.tracer import TraceBuffer
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._status import status_of
from eventbus.telemetry._conventions import LOST, Attributes, Convention
from eventbus.telemetry._depth import Depth, DepthReader
from eventbus.telemetry._globals import depth_methods

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_MESSAGES = "{message}"
_RUNNING = BusState.RUNNING, BusState.STOPPING

Readings: TypeAlias = Iterator[tuple[dict[str, str], float]]
"""The values of one instrument on one bus, each with its labels."""


@dataclass(slots=True)
class _Series:
    """One set of labels on a counter, and on the histogram that goes with it."""

    counted: Attributes
    timed: Attributes
    count: int = 0


class _Counter:
    """One of the two standard counters."""

    def __init__(self, operation: str, kind: str | None) -> None:
        self._operation = operation
        self._kind = kind
        self._lock = threading.Lock()
        self._series: dict[object, _Series] = {}

    def add(self, convention: Convention, error: str | None) -> Attributes:
        """Count one message. Returns the labels for its duration."""
        key = convention.common_labels, error
        if (series := self._series.get(key)) is None:
            labels = partial(convention.labels, self._operation, error)
            series = self._series.setdefault(key, _Series(labels(), labels(self._kind)))
        with self._lock:
            series.count += 1
        return series.timed

    def observe(self, _options: object) -> list[Observation]:
        return [Observation(one.count, one.counted) for one in self._series.copy().values()]


_SHARED: WeakKeyDictionary[Meter, tuple[_Counter, _Counter, WeakSet[BusMetrics]]]
_SHARED = WeakKeyDictionary()
"""A meter ignores a second callback under one name, so each callback reports all its buses."""


class BusMetrics:
    """The metrics of one bus. Thread-safe. Recording involves no exporter, and drops nothing."""

    def __init__(self, meter: Meter, runtime: Runtime, buffer: TraceBuffer) -> None:
        self.depth = DepthReader(depth_methods[runtime]() or Depth)
        self.runtime = runtime
        self.buffer = buffer
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_BUCKETS)
        self._operation = histogram(
            "messaging.client.operation.duration", "s", "How long a publish or settlement took."
        )
        self._process = histogram("messaging.process.duration", "s", "How long a handler took.")
        buses: WeakSet[BusMetrics] = WeakSet()
        fresh = _Counter("publish", "send"), _Counter("process", None), buses
        self._sent, self._consumed, buses = shared = _SHARED.setdefault(meter, fresh)
        buses.add(self)
        if shared is not fresh:
            return
        for verb, counter, description in (
            ("sent", self._sent, "Finished attempts to send a message."),
            ("consumed", self._consumed, "Messages delivered to a handler."),
        ):
            name = f"messaging.client.{verb}.messages"
            meter.create_observable_counter(name, [counter.observe], _MESSAGES, description)
        for name, one in _INSTRUMENTS.items():
            create = getattr(meter, f"create_observable_{one.kind}")
            create(f"eventbus.{name}", [partial(one.observe, buses)], one.unit, one.description)

    def published(self, convention: Convention, seconds: float, error: str | None) -> None:
        """A publish has its outcome."""
        self._operation.record(seconds, self._sent.add(convention, error))

    def processed(self, convention: Convention, seconds: float, error: str | None) -> None:
        """A handler is done with one delivery."""
        self._process.record(seconds, self._consumed.add(convention, error))

    def settled(self, convention: Convention, seconds: float, kind: Kind, times: int) -> None:
        """So many settlements were handed to the transport."""
        labels = convention.labels(kind, kind if kind in LOST else None, "settle")
        for _ in range(times):
            self._operation.record(seconds, labels)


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

    def observe(self, buses: WeakSet[BusMetrics], _options: object) -> list[Observation]:
        """Read it on all the buses that run."""
        found: dict[tuple[tuple[str, str], ...], list[float]] = {}
        running = [bus for bus in buses.copy() if bus.runtime.state in _RUNNING]
        for bus in running:
            if self.begin is not None:
                self.begin(bus)
        for bus in running:
            for labels, value in self.read(bus):
                found.setdefault(tuple(labels.items()), []).append(value)
        return [Observation(self.combine(values), dict(labels)) for labels, values in found.items()]


def _gauge(component: str) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        for name, status in getattr(status_of(bus.runtime), f"{component}s").items():
            yield {"name": name}, int(status.ready)

    return _Instrument(f"Whether a {component} is ready.", read, "gauge", "", min)


def _counter(
    section: str, counter: str, description: str, kind: str = "counter", unit: str = _MESSAGES
) -> _Instrument:
    def read(bus: BusMetrics) -> Readings:
        for name, status in getattr(status_of(bus.runtime), section).items():
            if counter in status.counters:
                yield {"name": name}, status.counters[counter]

    return _Instrument(description, read, kind, unit)


def _restarts(bus: BusMetrics) -> Readings:
    if (health := bus.runtime.health) is not None:
        for role, count in dict(health.restarts).items():
            yield {"name": role}, count


def _dropped(bus: BusMetrics) -> Readings:
    status = status_of(bus.runtime)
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
    "connection.up": _gauge("connection"),
    "connector.ready": _gauge("connector"),
    "forwarder.ready": _gauge("forwarder"),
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
    # Instruments are collected in this order, so the first begins the reading that all share.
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

"""The four standard messaging instruments.

A point costs the SDK more than an event costs the bus. So the two counters are kept here and
observed at each collection; a histogram can only be given its points one by one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

from opentelemetry.metrics import Observation

from eventbus.telemetry._conventions import LOST

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

    from actors.effects import Kind
    from eventbus.telemetry._conventions import Attributes, Shape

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

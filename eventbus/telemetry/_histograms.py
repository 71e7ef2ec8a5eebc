"""Durations counted in buckets, and the `MetricProducer` that hands them to the SDK."""

from __future__ import annotations

import logging
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import inf
from time import time_ns
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import Meter

from eventbus.telemetry._conventions import Attributes
from eventbus.telemetry._globals import producers_by_reader

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import HistogramDataPoint, ScopeMetrics

log = logging.getLogger("eventbus")

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_MAX_UNSORTED = 256


class Series:
    """The durations that have one set of labels. Thread-safe, with or without the GIL.

    A duration is appended to a list, which needs no lock. The list is sorted into the buckets
    when it is long, and before each reading.
    """

    def __init__(self, labels: Attributes) -> None:
        self.labels = labels
        self._began = time_ns()
        self._lock = threading.Lock()
        self._unsorted: list[float] = []
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum, self._min, self._max = 0.0, inf, -inf

    def add(self, seconds: float, times: int = 1) -> None:
        """Count a duration `times` times."""
        unsorted = self._unsorted
        if times == 1:
            unsorted.append(seconds)
        else:
            unsorted.extend([seconds] * times)
        # It never waits, since a signal handler may publish while its thread holds the lock.
        if len(unsorted) > _MAX_UNSORTED and self._lock.acquire(blocking=False):
            try:
                self._sort()
            finally:
                self._lock.release()

    def count(self) -> int:
        """How many durations there have been."""
        with self._lock:
            return sum(self._counts) + len(self._unsorted)

    def point(self) -> HistogramDataPoint:
        """A cumulative data point of all the durations so far."""
        from opentelemetry.sdk.metrics.export import HistogramDataPoint

        with self._lock:
            self._sort()
            return HistogramDataPoint(
                attributes=dict(self.labels),
                start_time_unix_nano=self._began,
                time_unix_nano=time_ns(),
                count=sum(self._counts),
                sum=self._sum,
                bucket_counts=tuple(self._counts),
                explicit_bounds=_BUCKETS,
                min=self._min,
                max=self._max,
            )

    def _sort(self) -> None:
        """Move the list into the buckets. Hold the lock. What is appended meanwhile stays."""
        if not (taken := self._unsorted.copy()):
            return
        del self._unsorted[: len(taken)]
        taken.sort()
        self._sum += sum(taken)
        self._min, self._max = min(self._min, taken[0]), max(self._max, taken[-1])
        done = 0
        while done < len(taken):
            bucket = bisect_left(_BUCKETS, taken[done])
            end = bisect_right(taken, _BUCKETS[bucket]) if bucket < len(_BUCKETS) else len(taken)
            self._counts[bucket] += end - done
            done = end


class _ForwardedSeries(Series):
    """A series that also gives each duration to the SDK's own histogram."""

    def __init__(self, labels: Attributes, histogram: Any) -> None:
        super().__init__(labels)
        self._histogram = histogram

    def add(self, seconds: float, times: int = 1) -> None:
        super().add(seconds, times)
        for _ in range(times):
            self._histogram.record(seconds, self.labels)


class Durations:
    """One histogram. With no producer to report it, each duration is a call of the SDK."""

    def __init__(
        self, name: str, description: str, meter: Meter, producers: Sequence[DurationProducer]
    ) -> None:
        self.name = name
        self.description = description
        self.series: dict[object, Series] = {}
        self._histogram = None
        if not producers:
            self._histogram = meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
            )
        for producer in producers:
            producer.histograms.append(self)

    def new_series(self, key: object, labels: Attributes) -> Series:
        """Add a series. Two threads that race for one key get the same series."""
        if self._histogram is None:
            return self.series.setdefault(key, Series(labels))
        return self.series.setdefault(key, _ForwardedSeries(labels, self._histogram))


class DurationProducer:
    """A `MetricProducer`. It is no subclass, since `--listen` also uses it on SDKs without one."""

    def __init__(self) -> None:
        self.histograms: list[Durations] = []

    def produce(self, timeout_millis: float = 10_000) -> list[ScopeMetrics]:
        """The cumulative histograms of the buses that use its reader's provider."""
        from opentelemetry.sdk.metrics import export
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        metrics = []
        for one in self.histograms.copy():
            points = [series.point() for series in one.series.copy().values()]
            if points := [point for point in points if point.count]:
                data = export.Histogram(points, export.AggregationTemporality.CUMULATIVE)
                metrics.append(export.Metric(one.name, one.description, "s", data))
        # The OTLP encoder keeps one of two equal scopes, and the meter has this one with no
        # version. An empty version is unequal to none, and the same on the wire.
        scope = InstrumentationScope("eventbus", "")
        return [export.ScopeMetrics(scope, metrics, scope.schema_url or "")] if metrics else []


own_producers: WeakKeyDictionary[object, DurationProducer] = WeakKeyDictionary()
"""The producer of each provider that this library has made itself."""


def producers_of(provider: object) -> list[DurationProducer]:
    """The producers on a provider's readers; none if some reader would then lack the histograms."""
    for known, producer in own_producers.items():
        if known is provider:
            return [producer]
    readers, found = producers_by_reader(provider), []
    for given in readers:
        found += [one for one in given if isinstance(one, DurationProducer)][:1]
    if found and len(found) < len(readers):
        log.warning(
            "metric_producer() is not used, since another reader of its MeterProvider has none. "
            "Give one to each reader."
        )
        return []
    return list(dict.fromkeys(found))

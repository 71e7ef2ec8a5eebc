"""Metrics in Prometheus's format."""

import threading
from dataclasses import replace
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricsData
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from actors.tracer import TraceBuffer
from eventbus._bus import Bus
from eventbus.telemetry._histograms import DurationProducer, own_producers
from eventbus.telemetry._metrics import BusMetrics


class _ProducingReader(PrometheusMetricReader):
    """Adds the bus's histograms to each reading, as Prometheus's reader takes no producers."""

    def __init__(self, **options: Any) -> None:
        self.producer = DurationProducer()
        super().__init__(**options)

    def _receive_metrics(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **options: Any
    ) -> None:
        if metrics_data is not None:
            [read] = metrics_data.resource_metrics
            scopes = [*read.scope_metrics, *self.producer.produce()]
            whole = MetricsData([replace(read, scope_metrics=scopes)])
            super()._receive_metrics(whole, timeout_millis, **options)


class Metrics:
    """A meter provider, and what it has measured in Prometheus's format."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._lock = threading.Lock()
        try:
            reader = _ProducingReader(registry=self._registry)
        except TypeError:  # Older exporters know only the process's own registry.
            reader, self._registry = _ProducingReader(), REGISTRY
        self.provider = MeterProvider([reader])
        own_producers[self.provider] = reader.producer

    def page(self) -> bytes:
        """The text of `/metrics`."""
        with self._lock:  # Two scrapes at once would take each other's readings.
            return generate_latest(self._registry)


class StatusMetrics(Metrics):
    """Only the metrics that are read from a bus at each scrape, which cost an event nothing."""

    def __init__(self, bus: Bus) -> None:
        super().__init__()
        meter = self.provider.get_meter("eventbus")
        # Kept here, as the meter's callbacks hold it only weakly.
        self._instruments = BusMetrics(meter, bus._runtime, TraceBuffer())

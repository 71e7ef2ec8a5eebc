"""Metrics in Prometheus's format."""

import threading

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from actors.tracer import TraceBuffer
from eventbus._bus import Bus
from eventbus.telemetry._metrics import BusMetrics


class Metrics:
    """A meter provider, and what it has measured in Prometheus's format."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._lock = threading.Lock()
        try:
            reader = PrometheusMetricReader(registry=self._registry)
        except TypeError:  # Older exporters know only the process's own registry.
            reader, self._registry = PrometheusMetricReader(), REGISTRY
        self.provider = MeterProvider([reader])

    def page(self) -> bytes:
        """The text of `/metrics`."""
        with self._lock:  # Two scrapes at once would take each other's readings.
            return generate_latest(self._registry)


class StatusMetrics(Metrics):
    """Only the metrics that are read from a bus at each scrape, which cost an event nothing."""

    def __init__(self, bus: Bus) -> None:
        super().__init__()
        meter = self.provider.get_meter("eventbus")
        # The meter holds them only weakly.
        self._instruments = BusMetrics(meter, bus._runtime, TraceBuffer())

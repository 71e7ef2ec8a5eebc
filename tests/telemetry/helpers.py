"""The real SDK, collecting in memory."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from eventbus import Bus, Telemetry
from tests.support import wait_until

TIMEOUT = 30
ROOT = Path(__file__).parents[2]


class Collector:
    def __init__(self, exporter=None, **options):
        self.exporter = exporter or InMemorySpanExporter()
        self.tracing = TracerProvider(shutdown_on_exit=False, **options)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.tracing.get_tracer("test")
        self.reader = InMemoryMetricReader()
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)

    def bus(self, broker=None, *, name="shop", settings=None, **options):
        telemetry = Telemetry(self.tracing, self.metering, **(settings or {}))
        return Bus(broker, name=name, telemetry=telemetry, **options)

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def _of(self, kind, count):
        def found():
            return [span for span in self.spans if span.kind is kind]

        wait_until(lambda: len(found()) >= count, TIMEOUT, lambda: [s.name for s in self.spans])
        assert len(found()) == count
        return found()

    def publishes(self, count):
        return self._of(SpanKind.PRODUCER, count)

    def delivers(self, count):
        return self._of(SpanKind.CONSUMER, count)

    def settles(self, count):
        return self._of(SpanKind.CLIENT, count)

    def named(self, name):
        return wait_until(lambda: [span for span in self.spans if span.name == name], TIMEOUT)[0]

    def metrics(self):
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else ()
        return {metric.name: metric for scope in scopes for metric in scope.metrics}

    def points(self, name):
        metric = self.metrics().get(name)
        return list(metric.data.data_points) if metric else []

    def by_name(self, name):
        return {point.attributes["name"]: point.value for point in self.points(name)}


def linked(span):
    return [link.context.span_id for link in span.links]


def ident(span):
    return span.context.span_id


def settle_types(spans):
    return [span.attributes["eventbus.settle.type"] for span in spans]


def ignore(event):
    pass


def fail_once(event):
    if event.attempt == 1:
        raise RuntimeError("not yet")


def run_python(*arguments, env=None):
    done = subprocess.run(
        [sys.executable, *arguments],
        check=False,
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_program(text, *arguments, env=None):
    """Global providers can be set once in a process, so each such test has its own."""
    return run_python("-c", dedent(text), *arguments, env=env)

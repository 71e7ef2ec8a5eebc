"""Trace one event as it fans out to two groups, one of which retries.

    python examples/tracing.py [BROKER_URL]

Spans are printed. With OTEL_EXPORTER_OTLP_ENDPOINT set, spans and metrics also go to that
collector, which needs `pip install opentelemetry-exporter-otlp-proto-http`.
"""

import os
import sys

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from eventbus import Bus, Event, Retry


def one_line(span: ReadableSpan) -> str:
    parent = f"{span.parent.span_id:016x}" if span.parent else "none"
    links = ", ".join(f"{link.context.span_id:016x}" for link in span.links) or "none"
    own = f"{span.context.span_id:016x}" if span.context else ""
    return (
        f"{own} {span.name:<18} {span.status.status_code.name:<5} parent {parent}; links {links}\n"
    )


def set_up_the_sdk() -> None:
    resource = Resource.create({"service.name": "shop"})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(formatter=one_line)))
    if "OTEL_EXPORTER_OTLP_ENDPOINT" in os.environ:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        metrics.set_meter_provider(MeterProvider([reader], resource))
    trace.set_tracer_provider(provider)


def email(event: Event) -> None:
    print("Mailed a confirmation of order", event.data["id"])


def bill(event: Event) -> None:
    with trace.get_tracer("shop").start_as_current_span("charge card"):
        if event.attempt == 1:
            raise ConnectionError("The bank did not answer.")


if __name__ == "__main__":
    set_up_the_sdk()
    with Bus(sys.argv[1] if len(sys.argv) > 1 else None, name="shop") as bus:
        bus.subscribe("orders.#", email, group="email")
        bus.subscribe("orders.#", bill, group="billing", retry=Retry(delay=0.1))
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            bus.publish("orders.created", {"id": 7})
        bus.wait_idle(30)

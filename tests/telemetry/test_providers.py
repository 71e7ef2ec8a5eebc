"""The global providers, and the example."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.telemetry.helpers import run_program, run_python


def test_with_no_sdk_nothing_is_imported_started_or_added():
    run_program("""
        import sys
        from eventbus import Bus

        events = []
        with Bus() as bus:
            bus.subscribe("a", events.append)
            bus.publish("a", 1)
            bus.wait_idle(30)
            assert "opentelemetry" not in sys.modules
            from opentelemetry import metrics, trace

            trace.get_tracer("x"), metrics.get_meter("x")
            bus.publish("a", 2)
            assert "Tracer" not in str(bus.status())
        assert [dict(event.headers) for event in events] == [{}, {}]
    """)


def test_global_providers_serve_from_the_moment_that_they_are_set():
    """This also fails if OpenTelemetry moves the private names that hold them."""
    run_program("""
        from eventbus import Bus

        with Bus() as bus:
            bus.subscribe("a", lambda event: None)
            bus.publish("a", 0)
            bus.wait_idle(30)

            from opentelemetry import metrics, trace
            from tests.telemetry.helpers import Collector

            otel = Collector()
            trace.set_tracer_provider(otel.tracing)
            bus.publish("a", 1)
            otel.settles(1)
            assert "Tracer: running" in str(bus.status())
            metrics.set_meter_provider(otel.metering)
            bus.publish("a", 2)
        with bus:
            bus.publish("a", 3)
        otel.publishes(3), otel.delivers(3), otel.settles(3)
        assert otel.points("messaging.client.sent.messages")[0].value == 2
    """)


HAS_TRACER = """
    from eventbus import Bus

    with Bus() as bus:
        print("Tracer" in str(bus.status()))
"""


def test_a_provider_named_by_the_environment_serves_unless_the_sdk_is_disabled():
    env = os.environ | {"OTEL_PYTHON_TRACER_PROVIDER": "sdk_tracer_provider"}
    assert run_program(HAS_TRACER, env=env) == "True\n"
    assert run_program(HAS_TRACER, env=env | {"OTEL_SDK_DISABLED": "true"}) == "False\n"


def test_the_example_prints_a_fan_out_with_a_retry():
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    printed = run_python("examples/tracing.py", env=env)
    names = ("shop publish", "orders.# deliver", "orders.# settle", "charge card")
    assert [printed.count(name) for name in names] == [1, 3, 3, 2]


def test_the_example_sends_its_spans_and_metrics_to_an_otlp_collector():
    got = {"/v1/traces": ExportTraceServiceRequest(), "/v1/metrics": ExportMetricsServiceRequest()}

    class Collecting(BaseHTTPRequestHandler):
        def do_POST(self):
            got[self.path].MergeFromString(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with HTTPServer(("127.0.0.1", 0), Collecting) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        try:
            run_python("examples/tracing.py", env=env | {"no_proxy": "127.0.0.1"})
        finally:
            server.shutdown()
    scopes = [one for part in got["/v1/traces"].resource_spans for one in part.scope_spans]
    links = sorted((span.name, len(span.links)) for one in scopes for span in one.spans)
    assert links == [
        *[("charge card", 0)] * 2,
        ("checkout", 0),
        *[("orders.# deliver", 1)] * 3,
        *[("orders.# settle", 2)] * 3,
        ("shop publish", 0),
    ]
    scopes = [one for part in got["/v1/metrics"].resource_metrics for one in part.scope_metrics]
    metrics = {metric.name: metric for one in scopes for metric in one.metrics}
    consumed = metrics["messaging.client.consumed.messages"].sum.data_points
    assert sum(point.as_int for point in consumed) == 3

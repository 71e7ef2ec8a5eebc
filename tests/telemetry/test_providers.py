"""The global providers, and the example."""

import os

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

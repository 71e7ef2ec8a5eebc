import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import View

from eventbus import Bus, Retry, Telemetry
from tests.core.helpers import in_background
from tests.support import wait_until
from tests.telemetry.helpers import TIMEOUT, fail_once, ignore, run_program


def by_outcome(points, figure):
    return {
        (p.attributes["messaging.operation.name"], p.attributes.get("error.type")): getattr(
            p, figure
        )
        for p in points
    }


@pytest.mark.parametrize("convention", ["links", "semconv"])
def test_the_standard_instruments_need_no_tracer_and_hold_no_topic(otel, convention):
    events = []
    telemetry = Telemetry(meter_provider=otel.metering, convention=convention)
    with Bus(name="shop", telemetry=telemetry) as bus:
        bus.subscribe("a.#", lambda e: fail_once(events.append(e) or e), retry=Retry(delay=0))
        for n in range(3):
            bus.publish(f"a.{n}", n)
        bus.publish("nobody", 0, mandatory=True)
        bus.wait_idle(TIMEOUT)
        assert "Tracer" not in str(bus.status())
    assert not events[0].headers
    sent = otel.points("messaging.client.sent.messages")
    assert by_outcome(sent, "value") == {("publish", None): 3, ("publish", "Unroutable"): 1}
    assert sent[0].attributes == {
        "messaging.system": "eventbus",
        "messaging.operation.name": "publish",
        "messaging.destination.template": "shop",
    }
    calls = {("process", None): 3, ("process", "RuntimeError"): 3}
    assert by_outcome(otel.points("messaging.client.consumed.messages"), "value") == calls
    assert by_outcome(otel.points("messaging.process.duration"), "count") == calls
    operations = otel.points("messaging.client.operation.duration")
    assert by_outcome(operations, "count") == {
        ("publish", None): 3,
        ("publish", "Unroutable"): 1,
        ("nack", None): 3,
        ("ack", None): 3,
    }
    assert operations[0].explicit_bounds[:2] == (0.005, 0.01)


def test_the_buses_of_one_provider_are_all_reported_while_they_run(otel):
    def fail(event):
        raise ValueError

    with otel.bus() as first:
        first.subscribe("a", fail, retry=Retry(attempts=3, delay=0))
        first.publish("a", 1)
        first.wait_idle(TIMEOUT)
        with otel.bus() as second:
            second.subscribe("b", ignore, settle="manual")
            second.publish("b", 1)
            wait_until(lambda: otel.by_name("eventbus.deliveries.in_flight") == {"a": 0, "b": 1})
        assert otel.by_name("eventbus.retries") == {"a": 2}
        assert otel.by_name("eventbus.dead_letters") == {"a": 1}


def test_counts_outlive_their_buses_and_suit_deltas_and_views(otel):
    sent = "messaging.client.sent.messages"
    otel.reader = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    view = View(instrument_name=sent, attribute_keys={"messaging.system"})
    otel.metering = MeterProvider([otel.reader], views=[view], shutdown_on_exit=False)
    for count in (3, 2):
        for name in ("shop", "shop", "bank"):
            with otel.bus(name=name) as bus:
                for n in range(count):
                    bus.publish("a", n)
        assert [point.value for point in otel.points(sent)] == [3 * count]


def test_buses_that_were_given_the_global_stand_in_are_all_counted():
    program = """
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from eventbus import Bus, Telemetry

        telemetry = Telemetry(meter_provider=metrics.get_meter_provider())
        buses, reader = [Bus(telemetry=telemetry) for _ in range(2)], InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        for bus in buses:
            with bus:
                bus.publish("a")
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        print(*[m.data.data_points[0].value for m in scope.metrics if "sent" in m.name])
    """
    assert run_program(program) == "2\n"


def test_an_outage_shows_in_the_connections_instruments(otel, mosquitto, proxy):
    link = proxy(mosquitto.url)

    def reads(name, value):
        wait_until(lambda: otel.by_name(f"eventbus.{name}").get("broker/out") == value, TIMEOUT)

    with otel.bus(link.url) as bus:
        reads("connection.up", 1)
        link.refuse()
        link.cut()
        reads("connection.up", 0)
        bus.publish("a", 1)
        reads("publishes.pending", 1)
        link.accept()
        reads("publishes.pending", 0)
        reads("connection.reconnects", 1)
        assert otel.by_name("eventbus.actor.restarts")["Connection"] >= 1


def test_what_is_dropped_is_counted_with_its_reason(otel):
    with otel.bus() as bus:
        subscription = bus.subscribe("a", ignore, limit=1, overflow="drop_oldest")
        subscription.pause()
        for n in range(50):
            bus.publish("a", n)
        [point] = wait_until(lambda: otel.points("eventbus.dropped"), TIMEOUT)
        assert point.attributes["reason"] == "overflow"


def test_buses_that_start_during_a_collection_cost_it_no_reading(otel, launch, caplog):
    def start_a_bus(frame, event, _):
        """Another thread could run at each call that goes through the weakly held buses."""
        if event == "call" and "weakref" in frame.f_globals["__name__"] and len(late) < 10:
            late.append(in_background(launch, otel.bus(name=f"late{len(late)}"))())

    late, bus = [], launch(otel.bus())
    bus.subscribe("a", ignore, group="g")
    bus.publish("a")
    bus.wait_idle(TIMEOUT)
    bus.wait_ready(TIMEOUT)
    before, profile = otel.by_name("eventbus.deliveries.in_flight"), sys.getprofile()
    sys.setprofile(start_a_bus)
    try:
        during = otel.by_name("eventbus.deliveries.in_flight")
    finally:
        sys.setprofile(profile)
    assert {type(one) for one in late} == {Bus}
    assert before and during.keys() == before.keys()
    assert "Callback failed" not in caplog.text

"""Telemetry never harms an event, leaks a secret or grows without bound."""

import gc
import threading
import weakref
from time import monotonic

import msgspec
import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from actors import tracer
from actors.tracer import SpanBegan, TraceBuffer, Tracer
from eventbus import Bus, Event, Group, Telemetry
from eventbus.telemetry._conventions import DeliveryRecord
from tests.support import wait_until
from tests.telemetry.helpers import TIMEOUT, Collector, ignore, linked

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def deliver_untraced(otel, tmp_path, headers):
    """The store hands a traced bus an event whose headers an untraced one wrote."""
    events, store = [], tmp_path / "bus.db"
    with Bus(store=store) as bus:
        bus.declare(Group("g", "a"))
        bus.publish("a", 1, headers=headers, id="m1")
    with otel.bus(store=store) as bus:
        bus.subscribe("a", events.append, group="g")
        assert otel.settles(1)[0].status.is_unset
    assert [event.data for event in events] == [1]
    return otel.delivers(1)[0]


@pytest.mark.parametrize(
    "headers",
    [
        None,
        {"traceparent": "garbage", "tracestate": "=,=", "baggage": "%%%;;"},
        {"traceparent": 7, "tracestate": [1, 2], "baggage": {"a": None}},
        {"traceparent": b"\xff\xfe"},
    ],
)
def test_a_useless_trace_header_gives_an_invalid_link_with_the_messages_id(otel, tmp_path, headers):
    [link] = deliver_untraced(otel, tmp_path, headers).links
    assert not link.context.is_valid
    assert link.attributes["messaging.message_id"] == "m1"


def test_a_trace_header_is_read_in_bytes_and_in_capitals(otel, tmp_path):
    deliver = deliver_untraced(otel, tmp_path, {"TraceParent": TRACEPARENT.encode()})
    assert linked(deliver) == [0xB7AD6B7169203331]


def test_context_gives_way_where_headers_are_at_their_limit(otel):
    events = []
    with otel.bus() as bus:
        bus.subscribe("a", events.append)
        token = context.attach(baggage.set_baggage("tenant", "acme"))
        for count in (126, 127, 128):
            bus.publish("a", count, headers={f"h{n}": n for n in range(count)})
        context.detach(token)
    added = [{"traceparent", "baggage"} & set(event.headers) for event in events]
    assert added == [{"traceparent", "baggage"}, {"traceparent"}, set()]


class Raising(SpanExporter):
    def export(self, *arguments):
        raise RuntimeError("broken")

    should_sample = export


@pytest.mark.parametrize("part", ["exporter", "sampler"])
def test_delivery_goes_on_when_a_part_of_the_sdk_raises(part, caplog):
    otel = Collector(**{part: Raising()})
    events = []
    with otel.bus() as bus:
        bus.subscribe("a", events.append)
        for n in range(20):
            bus.publish("a", n)
        bus.wait_idle(TIMEOUT)
        assert bus.status().subscriptions["a"].counters["acked"] == 20
    assert [event.data for event in events] == list(range(20))
    ours = [record for record in caplog.records if record.name == "eventbus"]
    assert len(ours) == (part == "sampler")  # The SDK logs for its exporters.


class Hanging(SpanExporter):
    def __init__(self):
        self.entered, self.release = threading.Event(), threading.Event()

    def export(self, spans):
        self.entered.set()
        self.release.wait(4 * TIMEOUT)


def test_an_exporter_that_hangs_holds_up_neither_acks_nor_stop(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_WAITING", 50)
    otel = Collector(exporter := Hanging())
    try:
        with otel.bus() as bus:
            bus.subscribe("a", lambda _: None)
            bus.publish("a", 0)
            assert exporter.entered.wait(TIMEOUT)
            for n in range(299):
                bus.publish("a", n)
            bus.wait_idle(TIMEOUT)
            assert bus.status().subscriptions["a"].counters["acked"] == 300
            assert otel.by_name("eventbus.dropped")["Tracer"] > 500
            stopping = monotonic()
        assert monotonic() - stopping < TIMEOUT / 2
    finally:
        exporter.release.set()


def test_100_000_unsettled_deliveries_are_forgotten_after_the_timeout(monkeypatch):
    class Kept:
        pass

    monkeypatch.setattr(tracer, "MOST_WAITING", 200_000)
    buffer, alive = TraceBuffer(), weakref.WeakSet()
    actor = Tracer(buffer, settle=None)
    deadline = monotonic() + 1
    for serial in range(100_000):
        alive.add(kept := Kept())
        buffer.offer(SpanBegan(id(kept), (0, serial), deadline), kept)
    del kept
    assert len(alive) == 100_000
    actor.spawn()
    try:
        wait_until(lambda: not alive, TIMEOUT)
    finally:
        actor.stop()
    assert actor.join(TIMEOUT)
    assert buffer.dropped == 0


def test_a_running_bus_keeps_nothing_for_tracing_of_what_is_never_settled(otel):
    def kept():
        gc.collect()  # Without the GIL, what an idle thread has made is freed only by a collection.
        return sum(type(one) is DeliveryRecord and one.topic == "never" for one in gc.get_objects())

    counts = []
    with otel.bus(settings={"settle_timeout": 0.2}) as bus:
        bus.subscribe(
            "never", lambda e: e.data or counts.append(kept()), settle="manual", prefetch=100
        )
        for n in range(100):
            bus.publish("never", n)
        otel.delivers(100)
        wait_until(lambda: not kept(), TIMEOUT)
        assert counts == [1]
        assert bus.status().subscriptions["never"].counters["in_flight"] == 100
    otel.settles(0)


def test_100_000_deliveries_that_a_bus_never_settles_leave_nothing_for_tracing(caplog):
    class Counting(SpanProcessor):
        ended = 0

        def on_end(self, span):
            self.ended += span.name == "many deliver"

    def kept():
        gc.collect()  # Without the GIL, what an idle thread has made is freed only by a collection.
        return sum(type(one) is DeliveryRecord and one.topic == "many" for one in gc.get_objects())

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(counting := Counting())
    with Bus(telemetry=Telemetry(provider, settle_timeout=0.2)) as bus:
        for _ in range(20):
            bus.subscribe("many", ignore, settle="manual", prefetch=5000)
        for step in range(1, 21):  # In steps that the Tracer's mailbox can hold.
            for _ in range(250):
                bus.publish("many")
            wait_until(lambda done=5000 * step: counting.ended == done, TIMEOUT)
        wait_until(lambda: not kept(), TIMEOUT)
        parts = bus.status().subscriptions.values()
        assert sum(part.counters["in_flight"] for part in parts) == 100_000
        assert "being dropped" not in caplog.text


def test_an_undecodable_body_is_not_quoted(otel):
    class Order(msgspec.Struct, forbid_unknown_fields=True):
        pass

    def handle(event: Event[Order]):
        pass

    with otel.bus() as bus:
        bus.subscribe("a", handle)
        bus.publish("a", {"hunter2": 1})
    [deliver] = otel.delivers(1)
    assert deliver.attributes["error.type"] == "ValidationError"
    assert "hunter2" not in "".join(span.to_json() for span in otel.spans)

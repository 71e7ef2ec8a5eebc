"""Tracing through child processes, streams, forwarders and AMQP 1.0."""

import asyncio

import pytest
from opentelemetry import baggage, context, trace

from eventbus import Address, Bus, Connector, Forwarder, Full, Group, Queue, Telemetry
from eventbus.aio import AsyncBus
from tests.support import wait_until
from tests.telemetry.helpers import TIMEOUT, ident, ignore, linked

childs_bus = Bus()


def report_context(event):
    seen = trace.get_current_span().get_span_context().span_id
    childs_bus.publish("seen", [str(seen), baggage.get_baggage("tenant")])
    if event.data == "fail":
        raise KeyError("no good")


def test_a_child_process_with_no_sdk_runs_and_publishes_under_the_deliver_span(otel):
    reports = []
    with otel.bus() as bus:
        bus.subscribe("a", report_context, processes=True)
        bus.subscribe("seen", reports.append)
        token = context.attach(baggage.set_baggage("tenant", "acme"))
        bus.publish("a", "work")
        context.detach(token)
        otel.settles(2)
        deliver, relayed = otel.named("a deliver"), otel.publishes(2)[1]
        assert reports[0].data == [str(ident(deliver)), "acme"]
        assert reports[0].headers["baggage"] == "tenant=acme"
        assert relayed.parent.span_id == ident(deliver)
        assert linked(otel.named("seen deliver")) == [ident(relayed)]
        bus.publish("a", "fail")
    errors = [span.attributes.get("error.type") for span in otel.delivers(4)]
    assert errors == [None, None, "KeyError", None]
    assert otel.points("messaging.client.sent.messages")[0].value == 4


def test_an_event_read_from_a_stream_has_its_spans(otel):
    with otel.bus() as bus, bus.stream("a") as events:
        bus.publish("a", 1)
        bus.publish("a", 2)
        events = iter(events)
        assert [next(events).data, next(events).data] == [1, 2]
        settle = otel.named("a settle")
    assert linked(settle) == [ident(otel.publishes(2)[0]), ident(otel.delivers(2)[0])]


def test_a_forwarder_passes_context_on_and_has_metrics(otel, mqtt_url):
    connector = Connector("plant", mqtt_url, [Address("all", pattern="#")])
    forwarder = Forwarder("out", Group("leaving", "orders.#"), "plant/orders.#", "out")
    with (
        otel.bus(mqtt_url, name="far") as far,
        otel.bus(connectors=[connector], forwarders=[forwarder]) as near,
    ):
        far.subscribe("#", ignore).wait_ready(TIMEOUT)
        near.wait_ready(TIMEOUT)
        near.publish("orders.created", 1)
        [deliver] = otel.delivers(1)
        wait_until(lambda: otel.by_name("eventbus.forwarder.forwarded") == {"out": 1}, TIMEOUT)
        assert otel.by_name("eventbus.forwarder.failed") == {"out": 0}
        assert otel.by_name("eventbus.forwarder.ready") == {"out": 1}
        assert otel.by_name("eventbus.connector.ready") == {"plant": 1}
    assert linked(deliver) == [ident(otel.publishes(1)[0])]


def test_on_amqp_1_spans_are_named_after_the_address(otel, proton_broker):
    with otel.bus(proton_broker.url) as bus:
        bus.subscribe(Queue("jobs"), ignore)
        bus.publish(Queue("jobs"), 1)
        [settle] = otel.settles(1)
    assert linked(settle) == [ident(otel.named("jobs publish")), ident(otel.named("jobs deliver"))]
    assert settle.attributes["messaging.system"] == "amqp"


def test_an_async_publish_that_finds_no_room_is_named_after_what_it_raised(otel):
    async def main():
        async with AsyncBus(telemetry=Telemetry(otel.tracing, otel.metering)) as bus:
            stream = bus.stream("a", limit=1, overflow="block", prefetch=1)
            async with stream:
                await stream.wait_ready(TIMEOUT)
                with pytest.raises(Full):
                    for _ in range(100):
                        await bus.publish("a", timeout=0.2)
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.2):
                        while True:
                            await bus.publish("a")

    asyncio.run(main())
    spans = {span.attributes.get("error.type") for span in otel.spans}
    sent = {p.attributes.get("error.type") for p in otel.points("messaging.client.sent.messages")}
    assert spans == sent == {None, "Full", "CancelledError"}

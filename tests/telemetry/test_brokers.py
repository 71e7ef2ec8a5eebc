"""Span trees on real brokers."""

import pika
import pytest

from eventbus import Broker, Exchange, Queue, Retry
from tests.support import wait_until
from tests.telemetry.helpers import (
    TIMEOUT,
    fail_once,
    ident,
    ignore,
    linked,
    run_program,
    settle_types,
)

SEMCONV = {"convention": "semconv"}
ROUTES = {
    "<default>": (Queue("jobs"), Queue("jobs"), "jobs"),
    "events": ("orders.created", "orders.#", "orders.created"),
    "d": (Exchange("d", "direct", "k"), Exchange("d", "direct", "k"), "k"),
    "f": (Exchange("f", "fanout"), Exchange("f", "fanout"), None),
    "t": (Exchange("t", "topic", "a.b"), Exchange("t", "topic", "a.*"), "a.b"),
    "h": (Exchange("h", "headers"), Exchange("h", "headers", match={"kind": "x"}), None),
}


def test_every_kind_of_exchange_traces_alike(otel, vhost4):
    with otel.bus(vhost4.url) as bus:
        for _, source, _ in ROUTES.values():
            bus.subscribe(source, ignore)
        bus.wait_ready(TIMEOUT)
        for target, _, _ in ROUTES.values():
            bus.publish(target, "hunter2", headers={"kind": "x"})
        settles = otel.settles(len(ROUTES))
        everything = "".join(s.to_json() for s in otel.spans) + str(otel.metrics())
    for exchange, (_, _, key) in ROUTES.items():
        publish, named = otel.named(f"{exchange} publish"), exchange == "<default>"
        [deliver] = [s for s in otel.delivers(len(ROUTES)) if linked(s) == [ident(publish)]]
        [settle] = [s for s in settles if s.parent.span_id == ident(deliver)]
        queue = "jobs" if named else "(temporary)"
        assert (deliver.name, settle.name) == (f"{queue} deliver", f"{queue} settle")
        assert deliver.attributes.get("messaging.temp_destination", False) is not named
        assert linked(settle) == [ident(publish), ident(deliver)]
        for about in (publish.attributes, deliver.links[0].attributes):
            assert about.get("messaging.rabbitmq.routing_key") == key
            assert about.get("messaging.rabbitmq.exchange_name", "<default>") == exchange
        for span in (publish, deliver, settle):
            assert span.attributes["messaging.system"] == "rabbitmq"
            assert f"{span.attributes['server.address']}:{span.attributes['server.port']}" in (
                vhost4.url
            )
    assert "guest" not in everything
    assert "hunter2" not in everything


def test_one_event_fans_out_to_two_queues_of_which_one_retries(otel, vhost4):
    with otel.bus(vhost4.url, settings=SEMCONV) as bus:
        bus.subscribe("orders.#", ignore, group="email")
        bus.subscribe("orders.#", fail_once, group="billing", retry=Retry(delay=0.1))
        bus.subscribe("orders.#", ignore)
        bus.publish("orders.created", 1)
        settles = otel.settles(4)
    [publish], delivers = otel.publishes(1), otel.delivers(4)
    assert publish.name == "publish events"
    assert publish.attributes["messaging.destination.name"] == "events:orders.created"
    assert sorted(s.name for s in settles) == ["ack", "ack billing", "ack email", "nack billing"]
    assert [linked(span) for span in delivers] == [[ident(publish)]] * 4
    assert len({span.context.trace_id for span in delivers}) == 4
    billing = [span.attributes for span in delivers if span.name == "process billing"]
    assert [one["eventbus.attempt"] for one in billing] == [1, 2]
    for one in billing:
        assert one["messaging.destination.name"] == "events:orders.created:billing"
        assert one["rabbitmq.destination.routing_key"] == "orders.created"
        assert one["messaging.rabbitmq.message.delivery_tag"] >= 1
    assert otel.named("process").attributes["messaging.destination.temporary"] is True


def test_a_lost_channel_is_an_error_and_the_redelivery_is_a_new_span(otel, vhost4, proxy):
    link = proxy(vhost4.url)
    with otel.bus(link.url) as bus:
        bus.subscribe(Queue("jobs"), lambda e: e.redelivered and e.ack(), settle="manual")
        bus.publish(Queue("jobs"), 1).wait(TIMEOUT)
        otel.delivers(1)
        link.cut()
        lost, acked = otel.settles(2)
    first, second = otel.delivers(2)
    assert settle_types([lost, acked]) == ["channelError", "ack"]
    assert lost.attributes["error.type"] == "channelError"
    assert [lost.parent.span_id, acked.parent.span_id] == [ident(first), ident(second)]
    assert linked(first) == linked(second) == [ident(otel.publishes(1)[0])]
    assert second.attributes["eventbus.redelivered"] is True


def test_semconv_has_no_link_for_an_event_that_came_with_no_context(otel, vhost4):
    with otel.bus(vhost4.url, settings=SEMCONV) as bus:
        bus.subscribe(Queue("jobs"), ignore).wait_ready(TIMEOUT)
        with pika.BlockingConnection(pika.URLParameters(vhost4.url)) as connection:
            connection.channel().basic_publish("", "jobs", b"1")
        [settle] = otel.settles(1)
    assert not settle.links
    assert not otel.delivers(1)[0].links
    assert settle.attributes["messaging.destination.name"] == "jobs"


INSTRUMENTED_PIKA = """
    import sys, pika
    from opentelemetry import trace
    from opentelemetry.instrumentation.pika import PikaInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    def relay(channel, method, properties, body):
        print(trace.get_current_span().get_span_context().trace_id)
        channel.basic_publish("", "back", body)
        channel.stop_consuming()

    PikaInstrumentor().instrument(tracer_provider=TracerProvider())
    with pika.BlockingConnection(pika.URLParameters(sys.argv[1])) as connection:
        channel = connection.channel()
        channel.basic_consume("there", relay, auto_ack=True)
        channel.start_consuming()
"""


def test_a_trace_passes_through_pika_under_its_official_instrumentation(otel, vhost4):
    with otel.bus(vhost4.url) as bus:
        bus.subscribe(Queue("back"), ignore)
        bus.publish(Queue("there"), 1).wait(TIMEOUT)
        seen_by_pika = int(run_program(INSTRUMENTED_PIKA, vhost4.url))
        [deliver] = otel.delivers(1)
    [publish], [link] = otel.publishes(1), deliver.links
    assert seen_by_pika == link.context.trace_id == publish.context.trace_id
    assert link.context.span_id != ident(publish)


@pytest.mark.parametrize(
    ("version", "codec", "travels"),
    [("5", "json", True), ("3.1.1", "cloudevents", True), ("3.1.1", "json", False)],
)
def test_on_mqtt_context_travels_wherever_there_is_room(otel, mqtt_url, version, codec, travels):
    with otel.bus(Broker(mqtt_url, mqtt_version=version), codec=codec) as bus:
        bus.subscribe("orders.*", ignore)
        receipt = bus.publish("orders.created", 1)
        [settle] = otel.settles(1)
    [publish], [deliver] = otel.publishes(1), otel.delivers(1)
    assert [publish.name, deliver.name] == ["broker publish", "orders/+ deliver"]
    assert settle.attributes["messaging.system"] == "mqtt"
    assert linked(deliver) == [ident(publish) if travels else 0]
    about = deliver.links[0].attributes
    assert about.get("messaging.message_id") == (receipt.id if travels else None)


def test_qos_0_has_no_settle_span(otel, mqtt_url):
    with otel.bus(mqtt_url) as bus:
        bus.subscribe("a", ignore).wait_ready(TIMEOUT)
        bus.publish("a", 1, persist=False)
        otel.delivers(1)
    otel.settles(0)


def test_an_mqtt_retry_that_waits_in_the_store_is_traced_as_mqtt(otel, mqtt_url, tmp_path):
    with otel.bus(mqtt_url, store=tmp_path / "bus.db") as bus:
        bus.subscribe("orders.#", fail_once, group="billing", retry=Retry(delay=1))
        bus.publish("orders.created", 1)
        otel.settles(2)
    [publish] = otel.publishes(1)
    for span in otel.delivers(2):
        assert (span.name, span.attributes["messaging.system"]) == ("orders/# deliver", "mqtt")
        assert linked(span) == [ident(publish)]


def test_a_publish_span_lasts_until_the_confirm(otel, mosquitto, proxy):
    link = proxy(mosquitto.url)
    with otel.bus(link.url) as bus:
        bus.wait_ready(TIMEOUT)
        link.silence()
        bus.publish("a", 1)
        wait_until(lambda: bus.status().pending)
        with otel.tracer.start_as_current_span("silence") as silence:
            pass
        link.cut()
        link.resume()
        [publish] = otel.publishes(1)
    assert publish.start_time < silence.end_time < publish.end_time

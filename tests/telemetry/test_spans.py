"""Span trees in one process, under the default convention unless a test says otherwise."""

import asyncio
import threading

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

from eventbus import Batch, ConfigError, Full, Queue, Retry, Telemetry, Unsent
from tests.support import wait_until
from tests.telemetry.helpers import (
    TIMEOUT,
    Collector,
    fail_once,
    ident,
    ignore,
    linked,
    settle_types,
)

SEMCONV = {"convention": "semconv"}


def test_publish_deliver_and_settle_are_joined_by_links(otel):
    with otel.bus() as bus, otel.tracer.start_as_current_span("caller") as caller:
        bus.subscribe("orders.#", ignore)
        bus.publish("orders.created", 1, id="m1", correlation_id="c1")
    [publish], [deliver], [settle] = otel.publishes(1), otel.delivers(1), otel.settles(1)
    about = {
        "messaging.message_id": "m1",
        "messaging.conversation_id": "c1",
        "eventbus.topic": "orders.created",
    }
    assert (publish.name, publish.parent.span_id) == ("shop publish", ident(caller))
    assert publish.instrumentation_scope.name == "eventbus"
    assert publish.attributes == about | {
        "messaging.system": "eventbus",
        "messaging.destination": "shop",
        "messaging.destination_kind": "topic",
        "messaging.operation": "send",
    }
    base = {
        "messaging.system": "eventbus",
        "messaging.destination": "orders.#",
        "messaging.destination_kind": "queue",
    }
    assert (deliver.name, deliver.parent) == ("orders.# deliver", None)
    assert deliver.attributes == base | {
        "messaging.operation": "deliver",
        "eventbus.attempt": 1,
        "eventbus.redelivered": False,
    }
    assert linked(deliver) == [ident(publish)]
    assert deliver.links[0].attributes == about | {"messaging.operation": "send"}
    assert (settle.name, settle.parent.span_id) == ("orders.# settle", ident(deliver))
    assert settle.attributes == base | {
        "messaging.operation": "settle",
        "eventbus.settle.type": "ack",
    }
    assert linked(settle) == [ident(publish), ident(deliver)]
    assert [link.attributes for link in settle.links] == [
        {"messaging.operation": "send"},
        about | {"messaging.operation": "deliver"},
    ]
    assert deliver.end_time <= settle.start_time <= settle.end_time
    assert all(span.status.is_unset for span in otel.spans)


def test_semconv_puts_the_message_on_the_spans_and_has_no_error_for_a_nack(otel):
    with otel.bus(settings=SEMCONV) as bus:
        bus.subscribe("orders.#", fail_once)
        bus.publish("orders.created", 1, id="m1")
    [publish], [deliver], [settle] = otel.publishes(1), otel.delivers(1), otel.settles(1)
    assert [publish.name, deliver.name] == ["publish shop", "process orders.#"]
    assert publish.attributes == {
        "messaging.system": "eventbus",
        "messaging.system.name": "eventbus",
        "messaging.destination.template": "shop",
        "messaging.destination.name": "orders.created",
        "messaging.message.id": "m1",
        "eventbus.topic": "orders.created",
        "messaging.operation.name": "publish",
        "messaging.operation.type": "send",
    }
    for span in (deliver, settle):
        assert span.attributes["messaging.message.id"] == "m1"
        assert linked(span) == [ident(publish)]
        assert not span.links[0].attributes
    assert deliver.status.status_code is StatusCode.ERROR
    assert (settle.name, settle.status.is_unset) == ("reject orders.#", True)
    assert settle.attributes["messaging.operation.type"] == "settle"


@pytest.mark.parametrize("convention", ["links", "semconv"])
def test_with_parent_deliver_is_a_child_of_publish_and_keeps_its_link(otel, convention):
    with otel.bus(settings={"convention": convention, "parent": True}) as bus:
        bus.subscribe("a", ignore)
        bus.publish("a", 1)
    [publish], [deliver] = otel.publishes(1), otel.delivers(1)
    assert [deliver.parent.span_id] == linked(deliver) == [ident(publish)]
    assert len({span.context.trace_id for span in otel.spans}) == 1


@pytest.mark.parametrize("coroutine", [False, True])
def test_a_handler_runs_under_its_deliver_span_with_the_publishers_baggage(otel, coroutine):
    tenants = []

    def handle(event):
        tenants.append(baggage.get_baggage("tenant"))
        otel.tracer.start_span("inside").end()
        bus.publish("next", 2, headers=event.headers)

    async def handle_later(event):
        await asyncio.sleep(0)
        handle(event)

    with otel.bus() as bus:
        bus.subscribe("a", handle_later if coroutine else handle)
        bus.subscribe("next", lambda _: tenants.append(baggage.get_baggage("tenant")))
        token = context.attach(baggage.set_baggage("tenant", "acme"))
        bus.publish("a", 1)
        context.detach(token)
        otel.settles(2)
    deliver, second = otel.named("a deliver"), otel.publishes(2)[1]
    assert otel.named("inside").parent.span_id == second.parent.span_id == ident(deliver)
    assert linked(otel.named("next deliver")) == [ident(second)]
    assert tenants == ["acme", "acme"]


def test_retries_dead_letters_and_replays_keep_the_original_context(otel, tmp_path):
    def fail(event):
        raise ValueError("no good")

    with otel.bus(store=tmp_path / "bus.db") as bus:
        bus.subscribe("a", fail, group="g", retry=Retry(attempts=2, delay=0.01))
        bus.publish("a", 1)
        wait_until(lambda: bus.dead_letters("g"), TIMEOUT)
    with otel.bus(store=tmp_path / "bus.db") as bus:
        bus.subscribe("a", ignore, group="g")
        bus.replay("g")
        settles = otel.settles(3)
    [publish], delivers = otel.publishes(1), otel.delivers(3)
    assert [linked(span) for span in delivers] == [[ident(publish)]] * 3
    assert [span.attributes["eventbus.attempt"] for span in delivers] == [1, 2, 1]
    assert delivers[0].attributes["error.type"] == "ValueError"
    assert delivers[0].events[0].attributes["exception.message"] == "no good"
    assert settle_types(settles) == ["nack", "reject", "ack"]
    assert [s.attributes.get("eventbus.settle.requeue") for s in settles] == [True, False, None]
    assert [s.attributes.get("error.type") for s in settles] == ["nack", "reject", None]
    assert [s.status.is_unset for s in settles] == [False, False, True]


def test_acks_that_travel_together_each_have_a_settle_span(otel):
    with otel.bus() as bus:
        bus.subscribe("a", ignore)
        for n in range(200):
            bus.publish("a", n)
    settles = otel.settles(200)
    assert set(settle_types(settles)) == {"ack"}
    assert {s.parent.span_id for s in settles} == set(map(ident, otel.delivers(200)))


def test_a_batch_has_a_deliver_span_for_each_event_and_a_settle_span_for_each_64(otel):
    with otel.bus() as bus:
        bus.subscribe("a", ignore, batch=Batch(70, wait=TIMEOUT))
        for n in range(70):
            bus.publish("a", n)
        settles = otel.settles(2)
    assert sorted(s.attributes["messaging.batch.message_count"] for s in settles) == [6, 64]
    assert [(s.parent, s.dropped_links) for s in settles] == [(None, 0)] * 2
    expected = map(ident, otel.publishes(70) + otel.delivers(70))
    assert sorted(linked(settles[0]) + linked(settles[1])) == sorted(expected)


def test_an_undecodable_event_of_a_batch_fails_its_own_span_alone(otel):
    with otel.bus() as bus:
        bus.subscribe("a", ignore, batch=Batch(2, wait=TIMEOUT))
        bus.publish("a", 1)
        bus.publish("a", b"{", content_type="application/json", codec="bytes")
        assert sorted(settle_types(otel.settles(2))) == ["ack", "reject"]
    assert [span.status.is_unset for span in otel.delivers(2)] == [True, False]


@pytest.mark.parametrize(
    ("settle", "kind"),
    [
        (lambda event: event.ack(multiple=True), "ackAll"),
        (lambda event: event.nack(requeue=False, multiple=True), "nackAll"),
    ],
)
def test_a_late_settlement_of_several_is_one_root_span(otel, settle, kind):
    events = []
    with otel.bus() as bus:
        bus.subscribe("a", events.append, settle="manual", prefetch=10)
        for n in range(3):
            bus.publish("a", n)
        delivers = otel.delivers(3)
        otel.settles(0)
        settle(events[-1])
        [span] = otel.settles(1)
    assert (span.parent, settle_types([span])) == (None, [kind])
    assert span.attributes["eventbus.settle.all_up_to"] is True
    assert linked(span)[1::2] == list(map(ident, delivers))
    assert span.status.is_unset == (kind == "ackAll")


def test_a_settlement_inside_the_handler_finds_its_deliver_span(otel):
    def handle(event):
        event.ack()
        otel.settles(1)

    with otel.bus() as bus:
        bus.subscribe("a", handle, settle="manual")
        bus.publish("a", 1)
        [deliver] = otel.delivers(1)
    assert deliver.status.is_unset
    assert otel.settles(1)[0].parent.span_id == ident(deliver)


def test_what_is_unsettled_when_a_bus_stops_ends_in_channel_close(otel):
    with otel.bus() as bus:
        bus.subscribe(Queue("jobs"), ignore, settle="manual")
        bus.publish(Queue("jobs"), 1)
        otel.delivers(1)
    assert settle_types(otel.settles(1)) == ["channelClose"]


def test_a_settlement_after_the_timeout_has_no_span_and_is_still_counted(otel):
    with otel.bus(settings={"settle_timeout": 1e-9}) as bus:
        bus.subscribe("a", ignore)
        bus.publish("a", 1)
    assert otel.delivers(1)[0].status.is_unset
    otel.settles(0)
    points = otel.points("messaging.client.operation.duration")
    assert {p.attributes["messaging.operation.name"] for p in points} == {"publish", "ack"}


def test_a_publish_that_fails_has_an_error_span(otel):
    release = threading.Event()
    with otel.bus() as bus:
        bus.publish("nobody", 1, mandatory=True)
        bus.subscribe("a", lambda _: release.wait(TIMEOUT), limit=1, prefetch=1)
        with pytest.raises(Full):
            for n in range(10):
                bus.publish("a", n, timeout=0)
        release.set()
    failed = [span for span in otel.spans if span.status.status_code is StatusCode.ERROR]
    assert [span.attributes["error.type"] for span in failed] == ["Unroutable", "Full"]


def test_a_publish_that_a_stop_fails_still_ends_its_span(otel, mosquitto, proxy):
    link = proxy(mosquitto.url)
    link.refuse()
    bus = otel.bus(link.url)
    bus.start()
    bus.publish("a", 1)
    with pytest.raises(Unsent):
        bus.stop(0)
    assert otel.publishes(1)[0].attributes["error.type"] == "Closed"


def test_an_unsampled_event_has_no_spans_and_still_carries_its_context():
    otel, events = Collector(sampler=ALWAYS_OFF), []
    with otel.bus() as bus:
        bus.subscribe("a", events.append)
        bus.publish("a", 1)
    assert not int(events[0].headers["traceparent"][-2:], 16) & 1
    assert not otel.spans
    assert otel.points("messaging.client.consumed.messages")[0].value == 1


def test_announcements_and_replies_are_not_traced(otel):
    bus = otel.bus()
    bus.subscribe("$bus.#", ignore)
    bus.subscribe("double", lambda event: event.data * 2)
    with bus:
        assert bus.request("double", 2, timeout=TIMEOUT) == 4
    assert [span.name for span in otel.spans] == ["shop publish", "double deliver", "double settle"]


def test_wrong_settings_are_all_told_at_once():
    with pytest.raises(ConfigError) as raised:
        Telemetry(object(), "meter", convention="link", parent=1, settle_timeout=0)
    assert len(raised.value.problems) == 5

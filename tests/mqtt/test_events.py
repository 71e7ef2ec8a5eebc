"""What travels, what is filtered, and what is refused at the call."""

import threading

import pytest
from pyrsistent import pmap

from actors.messages import Delivered
from actors.model import TOPIC, Message, Outgoing, QueueSpec
from actors.promise import Promise
from eventbus import (
    Broker,
    Bus,
    ConfigError,
    EncodeError,
    Exchange,
    Group,
    Queue,
    Refused,
    Retry,
    TooLarge,
    Unroutable,
    Will,
)
from eventbus.transports.mqtt import _consumer, create
from tests.mqtt.helpers import Seen, listen, restarts, says, send
from tests.support import Mosquitto, wait_until
from tests.support.handles import handle_for


def test_headers_keep_their_types_beside_id_and_correlation(connect, any_url, name):
    headers = {"s": "7", "i": 7, "f": 7.0, "b": True, "n": None, "raw": b"\0\xff", "line": "a\nb"}
    headers["deep"] = (1, pmap({"k": (b"x", "\ufeff")}))
    bus = connect(any_url)
    seen = listen(bus, name)
    send(bus, name, [1], headers=headers, id="my-id", correlation_id="c", content_type="x/y+json")
    seen.wait(1)
    event = seen[0]
    assert {k: (v, type(v)) for k, v in event.headers.items()} == {
        k: (v, type(v)) for k, v in headers.items()
    }
    assert (event.id, event.correlation_id, event.content_type) == ("my-id", "c", "x/y+json")


def test_cloudevents_carry_ids_and_headers_over_3_1_1(connect, mqtt_url):
    bus = connect(mqtt_url, "3.1.1", codec="cloudevents")
    seen = listen(bus, "a")
    send(bus, "a", [1], id="my-id", headers={"tenant": "t"})
    assert seen.wait(1) == [1]
    assert (seen[0].id, seen[0].headers["tenant"]) == ("my-id", "t")


@pytest.mark.parametrize("group", [False, True])
def test_overlapping_and_widened_patterns_give_one_copy(connect, any_url, version, name, group):
    bus = connect(any_url, version)
    patterns = [f"{name}.#.z", f"{name}.b.*", f"{name}.*.z"]
    seen = listen(bus, patterns, group=name if group else None, prefetch=2)
    other = listen(bus, f"{name}.b.z")
    send(bus, f"{name}.unwanted", range(60))
    for topic in ("b.z", "z", "c.d", "b.y", "c.d.z"):
        send(bus, f"{name}.{topic}", [topic])
    assert seen.wait(4) == ["b.z", "z", "b.y", "c.d.z"]
    assert other.wait(1) == ["b.z"]


def test_acks_wait_for_the_events_before_them(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    seen = listen(bus, "a", group="g", settle="manual", prefetch=10)
    send(bus, "a", range(4))
    seen.wait(4)
    for index in (0, 2, 3):
        seen[index].ack()
    bus.stop(timeout=0.5)
    assert listen(connect(mqtt_url, version), "a", group="g").wait(3) == [1, 2, 3]


def test_a_retry_that_waits_holds_up_no_more_than_the_brokers_window(connect, mqtt_url, version):
    bus, handled = connect(mqtt_url, version), Seen()
    retry = Retry(attempts=2, delay=600, max_delay=600)
    bus.subscribe("a", lambda e: handled(e) if e.data else 1 / 0, group="g", retry=retry, rate=50)
    send(bus, "a", range(20))
    assert handled.wait(19) == list(range(1, 20))


@pytest.mark.parametrize("group", [None, "g"])
def test_a_retained_event_comes_once_and_not_at_each_reconnect(
    connect, mosquitto, proxy, version, group
):
    link = proxy(mosquitto.url)
    publisher, bus = connect(mosquitto.url, version), connect(link.url, version)
    send(publisher, "a.x", ["kept"], retain=True)
    seen = listen(bus, "a.#", group=group)
    without = listen(bus, "a.#", group=group and "other", retained=False)
    seen.wait(1)
    bus.wait_idle(20)
    link.cut()
    wait_until(lambda: restarts(bus) >= 3)
    bus.wait_ready(20)
    send(publisher, "a.x", ["live"])
    assert seen.wait(2) == ["kept", "live"]
    assert [event.retained for event in seen] == [True, False]
    assert without.wait(1) == ["live"]


def test_the_will_goes_out_once_if_the_bus_vanishes_and_not_if_it_stops(
    connect, mosquitto, proxy, version
):
    watcher, link = connect(mosquitto.url, version), proxy(mosquitto.url)
    seen = listen(watcher, "gone.#")
    connect(mosquitto.url, version, will=Will("gone.x", "stopped")).stop()
    listen(connect(link.url, version, will=Will("gone.x", "cut"), client_id="c"), "a", group="g")
    link.refuse()
    link.cut()
    seen.wait(1)
    send(watcher, "gone.x", ["last"])
    assert seen.wait(2) == ["cut", "last"]


def test_a_mandatory_event_that_nobody_hears_is_unroutable(connect, any_url, name):
    bus = connect(any_url)
    for persist in (True, False):
        with pytest.raises(Unroutable):
            send(bus, f"${name}", [1], mandatory=True, persist=persist)
    listen(bus, name)
    send(bus, name, [1], mandatory=True)


def test_a_publish_that_the_broker_refuses_by_reason_code_is_refused(connect, launch):
    bus = connect(launch(Mosquitto(acl="topic readwrite open/#")).url)
    seen = listen(bus, "open.#")
    receipts = [bus.publish(topic, topic) for topic in ("open.a", "closed.b", "open.c")]
    with pytest.raises(Refused, match="Not authorized"):
        receipts[1].wait(20)
    assert seen.wait(2) == ["open.a", "open.c"]
    assert restarts(bus) == 0


@pytest.mark.parametrize(
    ("version", "limit"),
    [("5", "max_packet_size"), ("5", "message_size_limit"), ("3.1.1", "max_packet_size")],
)
def test_an_event_over_the_brokers_size_limit_fails_alone(connect, launch, version, limit):
    url = launch(Mosquitto(config=[f"{limit} 1000"])).url
    bus, seen = connect(url, version), listen(connect(url, version), "a")
    receipts = [bus.publish("a", data) for data in (1, "x" * 2000, 2)]
    with pytest.raises(Refused):
        receipts[1].wait(20)
    receipts[2].wait(20)
    wait_until(lambda: 2 in seen.data)
    assert set(seen.data) == {1, 2}
    assert restarts(bus) <= (0 if version == "5" else 12)


def test_what_the_broker_says_it_cannot_do_is_refused(connect, launch):
    bus = connect(launch(Mosquitto(config=["retain_available false"])).url)
    seen = listen(bus, "a", group="g")
    with pytest.raises(Refused, match="retained"):
        send(bus, "a", [1], retain=True)
    send(bus, "a", [2])
    assert seen.wait(1) == [2]
    assert restarts(bus) == 0


def test_an_incoming_event_over_max_size_is_a_dead_letter(connect, mqtt_url, version):
    bus = connect(mqtt_url, version, max_size=1000)
    seen = listen(bus, "a", group="g")
    send(connect(mqtt_url, version), "a", [bytes(2_000_000), 1])
    assert seen.wait(1) == [1]
    (letter,) = wait_until(lambda: bus.dead_letters("g"))
    assert (letter.reason, letter.event.body) == ("undecodable", b"")
    assert "max_size" in letter.error


def test_a_flood_at_qos_0_is_shed_and_counted_and_spares_qos_1(connect, mqtt_url, monkeypatch):
    monkeypatch.setattr(_consumer, "MOST_HELD", 100_000)
    bus, go, seen = connect(mqtt_url), threading.Event(), Seen()
    bus.subscribe("a", lambda event: (go.wait(20), seen(event)), prefetch=1).wait_ready(20)
    send(bus, "a", ["first", "second"])
    send(bus, "a", [bytes(1000)] * 500, persist=False)

    def dropped():
        parts = bus.status().connections.values()
        return sum(part.counters.get("dropped_overflow", 0) for part in parts)

    wait_until(lambda: dropped() >= 400)
    go.set()
    wait_until(lambda: len(seen) + dropped() == 502)
    assert {"first", "second"} <= set(seen.data)


def test_a_backlog_beyond_the_memory_bound_waits_at_the_broker(connect, mqtt_url, monkeypatch):
    monkeypatch.setattr(_consumer, "MOST_HELD", 100_000)
    bus = connect(mqtt_url)
    seen = listen(bus, "a", group="g")
    seen.subscription.pause()
    bodies = [bytes([n]) * 50_000 for n in range(100)]
    send(bus, "a", bodies)
    seen.subscription.resume()
    assert seen.wait(100) == bodies


def publishing(address="a", **options):
    return lambda bus: bus.publish(address, 1, **options)


def subscribing(address="a", times=1, **options):
    return lambda bus: [bus.subscribe(address, print, **options) for _ in range(times)]


@pytest.mark.parametrize(
    ("version", "call", "error", "text"),
    [
        ("3.1.1", publishing(headers={"a": "b"}), ConfigError, "headers"),
        ("3.1.1", publishing(ttl=5), ConfigError, "ttl"),
        ("3.1.1", publishing(correlation_id="c"), ConfigError, "correlation_id"),
        ("3.1.1", publishing(mandatory=True), ConfigError, "mandatory"),
        ("3.1.1", publishing(id="x"), ConfigError, "id"),
        ("3.1.1", subscribing(times=2, group="g"), ConfigError, "only one member"),
        ("5", publishing(Exchange("x", "fanout")), ConfigError, "no exchanges"),
        ("5", subscribing(Exchange("x", "fanout")), ConfigError, "no exchanges"),
        ("5", subscribing(limit=5), ConfigError, "max_queued_messages"),
        ("5", subscribing(Group("g", "a", max_bytes=5)), ConfigError, "limit"),
        ("5", publishing(Queue("q", limit=5)), ConfigError, "limit"),
        ("5", subscribing(Queue("q", declare=False)), ConfigError, "declare=False"),
        ("5", subscribing(Queue("q", arguments={"x": 1})), ConfigError, "arguments"),
        ("5", publishing(Queue("q"), retain=True), ConfigError, "retain"),
        ("5", publishing("$eventbus.g.home"), ConfigError, "reserved"),
        ("5", subscribing("$share/g/a"), ConfigError, "reserved"),
        ("5", publishing(headers={"eventbus-id": "x"}), EncodeError, "eventbus-id"),
        ("5", publishing(headers={"big": bytes(60_000)}), TooLarge, "big"),
    ],
)
def test_what_mqtt_cannot_do_fails_at_the_call(version, call, error, text):
    with pytest.raises(error, match=text):
        call(Bus(Broker("mqtt://127.0.0.1:1", mqtt_version=version)))


def test_a_word_that_only_starts_like_a_reserved_one_is_allowed(connect, mqtt_url):
    bus = connect(mqtt_url)
    seen = listen(bus, "eventbus-queued.#")
    send(bus, "eventbus-queued.a", [1])
    assert seen.wait(1) == [1]


def test_a_broker_that_offers_only_qos_0_refuses_what_must_persist(connect, launch):
    broker = Mosquitto()
    with (broker.folder / "mosquitto.conf").open("a") as config:
        config.write("max_qos 0\n")  # It belongs to the listener before it.
    bus = connect(launch(broker).url)
    seen = listen(bus, "a")
    with pytest.raises(Refused, match="only QoS 0"):
        send(bus, "a", [1])
    send(bus, "a", [2], persist=False)
    assert seen.wait(1) == [2]
    bus.subscribe("a", print, group="g")
    says(bus, "grants only QoS 0")


def test_an_event_whose_ttl_ran_out_in_an_outage_is_not_sent(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    link.refuse()
    bus, seen = connect(link.url, ready=False), listen(connect(mosquitto.url), "a")
    bus.publish("a", "late", ttl=0.001)
    bus.publish("a", "in time", ttl=600)
    wait_until(lambda: restarts(bus) >= 2)
    link.accept()
    assert seen.wait(1) == ["in time"]


def test_a_source_of_replies_gets_the_answer_by_its_correlation_id(connect, any_url, name):
    bus, told = connect(any_url), []
    bus.subscribe(name, lambda event: event.data * 2).wait_ready(20)
    adapter = create(Broker(any_url), None)
    source = QueueSpec("replies", adapter.reply_address(name))
    drivers = adapter.driver(None, source), adapter.driver(None, None)
    handles = handle_for(source, 10, told.append), handle_for(None, 0, told.append)

    def answers():
        for driver in drivers:
            driver.turn()
        return [news.deliveries[0].message for news in told if isinstance(news, Delivered)]

    try:
        for driver, handle in zip(drivers, handles, strict=True):
            driver.connect()
            driver.open(handle)
        request = Message(name, b"21", correlation_id="c", reply_to=source.name, persist=False)
        drivers[1].publish(handles[1], 1, [Outgoing(TOPIC, request, Promise(), mandatory=True)])
        (answer,) = wait_until(answers)
    finally:
        for driver in drivers:
            driver.disconnect(graceful=True)
    assert (answer.body, answer.correlation_id) == (b"42", "c")


def test_a_publish_is_not_refused_over_an_mqtt_subscription_that_has_just_gone(rabbit4):
    with Bus(rabbit4.mqtt_url) as bus:
        for _ in range(40):
            with bus.subscribe("gone.t", lambda _: None) as subscription:
                subscription.wait_ready(30)
            bus.publish("gone.t").wait(30)

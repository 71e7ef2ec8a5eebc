"""A subscription goes on past what blocks one event, or says why it cannot."""

import asyncio
import contextlib
import logging
import math
import threading
import uuid

import pytest

from actors import stall
from actors.messages import Classified
from actors.subscription.actor import SubscriptionActor
from eventbus import Batch, Broker, Bus, Closed, ConfigError, Full, Queue, Retry, Store
from eventbus.aio import AsyncBus
from eventbus.transports.memory._publisher import MemoryProducer
from tests.core.helpers import LONG
from tests.support import Mosquitto, Proxy, wait_until

EVERYWHERE = pytest.mark.parametrize("url", ["local", "mqtt", "amqp"], indirect=True)


@pytest.fixture
def mosquitto(launch):
    return launch(Mosquitto(config=["max_queued_messages 0"]))


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def checks(monkeypatch):
    """Makes a stall take half a second, and counts the times that one was looked for in vain."""
    found, report = [], stall.StallDetector.report
    monkeypatch.setattr(stall, "CHECK_EVERY", 0.05)
    monkeypatch.setattr(
        stall.StallDetector, "report", lambda self, what: (found.append(what), report(self, what))
    )
    return lambda: found.count(None)


def started(bus):
    bus.start()
    bus.wait_ready(LONG)
    return bus


def first(event):
    return event.data[0]


def stalled(bus, name):
    wait_until(lambda: not bus.status().subscriptions[name].ready, LONG, bus.status)
    return bus.status().subscriptions[name].message


def warnings(caplog):
    return [r for r in caplog.records if r.levelno == logging.WARNING and "stalled" in r.message]


@EVERYWHERE
@pytest.mark.parametrize("how", ["hangs", "times out", "retries"])
def test_other_keys_go_on_past_one_that_is_blocked(make_bus, url, gate, checks, how):
    bus, handled = make_bus(url, name="keys"), []

    def handle(event):
        if event.data == ["hot", 0] and not gate.is_set():
            if how == "retries":
                raise RuntimeError("not yet")
            gate.wait()
        handled.append(tuple(event.data))

    timeout = 0.2 if how == "times out" else None
    retry = Retry(attempts=1000, delay=0.3, factor=1)
    bus.subscribe("a", handle, group="g", workers=8, key=first, timeout=timeout, retry=retry)
    started(bus)
    hot, others = [("hot", n) for n in range(5001)], [(n % 19, n) for n in range(200)]
    for data in hot + others:
        bus.publish("a", data)

    wait_until(lambda: len(handled) == len(others), LONG, bus.status)
    if how != "retries":
        wait_until(checks, LONG)
    assert bus.status().ready
    gate.set()
    wait_until(lambda: hot[-1] in handled, LONG, bus.status)
    assert list(dict.fromkeys(one for one in handled if one[0] == "hot")) == hot


def test_a_window_that_is_about_to_grow_is_no_stall(make_bus, gate, monkeypatch, caplog):
    monkeypatch.setattr(stall, "_CHECKS", 1)
    bus = make_bus()
    control = bus.subscribe("a", lambda _: gate.wait(), group="g", workers=2, key=first)._control

    def check_in_the_same_turn(actor, message, receive=SubscriptionActor.on_receive):
        receive(actor, message)
        if type(message) is Classified:
            receive(actor, stall.CheckProgress())

    monkeypatch.setattr(SubscriptionActor, "on_receive", check_in_the_same_turn)
    for _ in range(3000):
        bus.publish("a", ["hot"])
    bus.start()
    wait_until(lambda: control.counters["in_flight"] == 3000, LONG, bus.status)
    gate.set()
    bus.wait_idle(LONG)
    assert not warnings(caplog)


@EVERYWHERE
@pytest.mark.parametrize(("count", "size"), [(11_100, 0), (70, 1_000_000)], ids=["count", "bytes"])
def test_a_blocked_key_is_a_stall_once_it_stops_the_others(
    make_bus, url, gate, checks, caplog, count, size
):
    bus, handled = make_bus(url, name="keys"), []

    def handle(event):
        if first(event) == "hot":
            gate.wait()
        handled.append(first(event))

    bus.subscribe("a", handle, group="g", workers=2, key=first)
    started(bus)
    for _ in range(count):
        bus.publish("a", ["hot", "x" * size])
    bus.publish("a", ["other"]).wait(LONG)

    wait_until(lambda: "blocked key" in bus.status().subscriptions["g"].message, LONG, bus.status)
    assert bus.status().live and not bus.status().ready and not handled
    gate.set()
    wait_until(lambda: len(handled) == count + 1 and bus.status().ready, LONG, bus.status)
    assert len(warnings(caplog)) == 1


@pytest.mark.parametrize("how", ["retries", "nacks", "is slow"])
def test_a_key_that_hardly_moves_is_a_stall_once_it_stops_the_others(make_bus, gate, checks, how):
    bus = make_bus()

    def handle(event):
        if not gate.wait(0.05) and how == "retries":
            raise RuntimeError("not yet")
        if not gate.is_set() and how == "nacks":
            event.nack()

    retry = Retry(attempts=1000, delay=0.05, factor=1)
    bus.subscribe("a", handle, group="g", workers=2, key=first, retry=retry)
    started(bus)
    for _ in range(12_000):
        bus.publish("a", ["hot"])
    assert "blocked key" in stalled(bus, "g")
    gate.set()
    bus.wait_idle(LONG)
    assert bus.status().ready


def test_a_batch_of_large_bodies_is_filled(make_bus):
    bus, sizes = make_bus(), []
    bus.subscribe("a", lambda events: sizes.append(len(events)), batch=Batch(100, wait=600))
    started(bus)
    for _ in range(200):
        bus.publish("a", bytes(300_000))
    wait_until(lambda: sizes == [100, 100], LONG, bus.status)


@pytest.mark.parametrize("behind", [0, 1])
@pytest.mark.parametrize(
    ("broker", "version"), [("mosquitto", "3.1.1"), ("rabbit4", "3.1.1"), ("rabbit4", "5")]
)
def test_a_blocked_key_is_a_stall_past_the_window_of_an_mqtt_broker(
    make_bus, request, gate, checks, broker, version, behind
):
    server, name = request.getfixturevalue(broker), uuid.uuid4().hex
    url = getattr(server, "mqtt_url", server.url)
    bus = make_bus(Broker(url, mqtt_version=version), name=name)
    bus.subscribe(
        name, lambda e: e.data == ["hot"] and gate.wait(), group=name, workers=2, key=first
    )
    started(bus)
    for data in [["hot"]] * (1 + behind) + [[n] for n in range(100 - behind)]:
        bus.publish(name, data)
    assert "blocked key" in stalled(bus, name)
    gate.set()
    wait_until(lambda: bus.status().subscriptions[name].counters["acked"] == 101, LONG, bus.status)
    assert bus.status().ready


@pytest.mark.parametrize("limit_is", ["measured", "presumed"])
@pytest.mark.parametrize(("limit", "before"), [(50, 0), (150, 0), (20, 5)])
def test_a_blocked_key_is_a_stall_whatever_the_window_of_an_mqtt_broker(
    make_bus, launch, gate, checks, monkeypatch, limit, before, limit_is
):
    """Once it has had acks, Mosquitto sends more than its limit."""
    url, prefix = launch(Mosquitto(config=[f"max_inflight_messages {limit}"])).url, "plant"
    if limit_is == "measured":
        monkeypatch.setattr("actors.subscription.progress._UNKNOWN_SPAN_CHECKS", math.inf)
        prefix = "$eventbus"
    bus = make_bus(Broker(url, mqtt_version="3.1.1", private_prefix=prefix), name="keys")
    bus.subscribe("a", lambda e: first(e) == "hot" and gate.wait(), group="g", workers=2, key=first)
    started(bus)
    events = [[n] for n in range(before)] + [["hot"]] * 2 + [[n] for n in range(200)]
    for data in events:
        bus.publish("a", data)
    assert "blocked key" in stalled(bus, "g")
    gate.set()
    wait_until(lambda: bus.status().subscriptions["g"].counters["acked"] == len(events), LONG)
    assert bus.status().ready


def test_a_blocked_key_is_a_stall_in_the_end_at_an_mqtt_broker_s_limit_in_bytes(
    make_bus, launch, gate, checks, monkeypatch
):
    monkeypatch.setattr("actors.subscription.progress._UNKNOWN_SPAN_CHECKS", 150)  # Once measured.
    limits = ["max_inflight_messages 200", "max_inflight_bytes 30000"]
    bus = make_bus(Broker(launch(Mosquitto(config=limits)).url, mqtt_version="3.1.1"), name="keys")
    bus.subscribe("a", lambda e: first(e) == "hot" and gate.wait(), group="g", workers=2, key=first)
    started(bus)
    for key in ("hot", "hot", *range(300)):
        bus.publish("a", [key, "x" * 1000])
    assert "blocked key" in stalled(bus, "g")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 1000])
def test_a_blocked_key_is_no_stall_within_a_large_mqtt_3_window(
    make_bus, launch, gate, monkeypatch, limit
):
    """Both 20 and 100 unacked events would otherwise pass for a full window."""
    causes, report = [], stall.StallDetector.report
    monkeypatch.setattr(
        stall.StallDetector, "report", lambda self, what: (causes.append(what), report(self, what))
    )
    url = launch(Mosquitto(config=[f"max_inflight_messages {limit}"])).url
    bus = make_bus(Broker(url, mqtt_version="3.1.1"), name="keys")
    bus.subscribe("a", lambda e: first(e) == "hot" and gate.wait(), group="g", workers=2, key=first)
    started(bus).publish("a", ["hot"])
    for first_key, keys in ((0, 19), (19, 99)):
        for n in range(first_key, keys):
            bus.publish("a", [n])
        counters = lambda: bus.status().subscriptions["g"].counters  # noqa: E731
        wait_until(lambda: counters().get("acked") == keys, LONG, bus.status)  # noqa: B023
        assert not any(causes)
        causes.clear()
        wait_until(lambda: causes, LONG)
    assert not any(causes)


@pytest.mark.parametrize(
    "options",
    [{}, {"timeout": 60}, {"rate": 0.01}, {"batch": Batch(50, wait=60)}, {"key": lambda _: 1}],
    ids=",".join,
)
def test_a_long_call_or_a_wait_that_was_asked_for_is_no_stall(make_bus, gate, checks, options):
    bus = make_bus()
    bus.subscribe("a", lambda _: "rate" in options or gate.wait(), **options)
    started(bus)
    for n in range(40):
        bus.publish("a", n)
    wait_until(lambda: checks() >= 3, LONG, bus.status)
    assert bus.status().ready


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(stall, "STALL_AFTER", 0.2)


def fill(bus, queue, data=None, **options):
    with pytest.raises(Full):
        while True:
            bus.publish(queue, data, timeout=0, **options)


def publishing(bus, *args, **options):
    def publish():
        with contextlib.suppress(Closed):
            bus.publish(*args, **options)

    thread = threading.Thread(target=publish, daemon=True)
    thread.start()
    return thread


def test_a_publish_that_waits_for_a_queue_with_no_consumer_is_a_stall(make_bus, soon, caplog):
    bus, queue, handled, announced = make_bus(), Queue("q"), [], []
    bus.subscribe("$bus.*", lambda event: announced.append(event.topic))
    fill(started(bus), queue)
    publishers = [publishing(bus, queue) for _ in range(3)]
    wait_until(lambda: "'q', which nothing consumes" in bus.status().message, LONG, bus.status)
    assert bus.status().live and not bus.status().ready and "Publish" in str(bus.status())
    bus.subscribe(queue, handled.append)
    for publisher in publishers:
        publisher.join(LONG)
    wait_until(lambda: len(handled) == 10_003 and bus.status().ready, LONG, bus.status)
    wait_until(lambda: announced[-2:] == ["$bus.unready", "$bus.ready"], LONG, lambda: announced)
    assert len(wait_until(lambda: warnings(caplog), LONG)) == 1


def test_an_awaited_publish_is_stalled_until_it_is_cancelled(soon):
    async def main():
        async with AsyncBus() as bus:
            for _ in range(10_000):
                await bus.publish(Queue("q"))
            publisher = asyncio.ensure_future(bus.publish(Queue("q")))
            await asyncio.to_thread(wait_until, lambda: "'q'" in bus.status().message, LONG)
            publisher.cancel()
            await asyncio.wait([publisher])
            assert bus.status().ready

    asyncio.run(main())


@pytest.mark.parametrize("url", ["local", "amqp"], indirect=True)
def test_a_publish_that_waits_for_a_store_that_nothing_drains_is_a_stall(
    make_bus, url, soon, tmp_path
):
    store, queue = Store(tmp_path / "store", max_bytes=1 << 20), Queue("q")
    with Bus(store=store) as first_run:
        fill(first_run, queue, bytes(10_000))
    bus = started(make_bus(url, name="full", store=store))
    publisher = publishing(bus, Queue("other"), bytes(500_000))
    wait_until(lambda: "room in the store" in bus.status().message, LONG, bus.status)
    assert publisher.is_alive() and not bus.status().ready


def test_a_few_events_with_a_consumer_do_not_hide_that_nothing_drains_the_store(
    make_bus, soon, tmp_path
):
    bus = make_bus(store=Store(tmp_path / "store", max_bytes=1 << 20))
    bus.subscribe(Queue("paused"), print).pause()
    started(bus).publish(Queue("paused"))
    fill(bus, Queue("q"), bytes(10_000))
    publishing(bus, Queue("q"), bytes(500_000))
    wait_until(lambda: "room in the store" in bus.status().message, LONG, bus.status)


@pytest.mark.parametrize(
    "why", ["beside a full store", "timeout", "paused", "slow handler", "slow handler and store"]
)
def test_a_wait_for_room_that_will_end_is_no_stall(
    make_bus, gate, soon, monkeypatch, tmp_path, why
):
    store = Store(tmp_path / "store", max_bytes=1 << 20) if "store" in why else None
    bus, queue, waits = make_bus(store=store), Queue("q"), []
    persist = why != "beside a full store"
    if why != "timeout":
        subscription = bus.subscribe(queue, lambda _: gate.wait(), prefetch=1)
    if why == "paused":
        subscription.pause()
    started(bus).publish(queue)
    if why not in ("timeout", "paused"):
        wait_until(lambda: bus.status().subscriptions["q"].counters["in_flight"], LONG)
    if not persist:
        fill(bus, Queue("unread"), bytes(10_000))
    fill(bus, queue, bytes(1000), persist=persist)

    def count_waits(*arguments, wait=MemoryProducer.wait_for_room):
        waits.append(found := wait(*arguments))
        return found

    monkeypatch.setattr(MemoryProducer, "wait_for_room", count_waits)
    timeout = LONG if why == "timeout" else None
    publisher = publishing(bus, queue, bytes(500_000), persist=persist, timeout=timeout)
    wait_until(lambda: waits.count(False) > 4 or not publisher.is_alive(), LONG)
    assert bus.status().ready and publisher.is_alive()
    gate.set()
    bus.subscribe(queue, lambda _: None)
    publisher.join(LONG)


def test_a_broker_that_is_behind_with_acks_is_a_stall(make_bus, launch, vhost4, gate, checks):
    proxy = launch(Proxy(vhost4.url))
    bus, handled, acking = make_bus(Broker(proxy.url, heartbeat=600)), [], threading.Event()

    def handle(event):
        (gate if first(event) == "hot" else acking).wait()
        handled.append(event)

    bus.subscribe("a", handle, group="g", workers=2, key=first, prefetch=3000)
    started(bus)
    for data in [["hot"]] * 2000 + [["other"]]:
        bus.publish("a", data)
    wait_until(lambda: bus.status().subscriptions["g"].counters["in_flight"] == 2001, LONG)
    proxy.silence()
    acking.set()
    assert "neither delivers nor answers" in stalled(bus, "g")
    proxy.resume()
    wait_until(lambda: bus.status().ready, LONG, bus.status)
    assert len(handled) == 1


def test_a_key_function_that_hangs_is_a_stall(make_bus, gate):
    bus, handled = make_bus(), []
    bus.subscribe("a", handled.append, group="g", key=lambda _: gate.wait())
    started(bus).publish("a")
    assert "key function" in stalled(bus, "g")
    gate.set()
    wait_until(lambda: handled and bus.status().ready, LONG, bus.status)


def test_a_handler_that_never_finds_room_is_stalled_until_there_is_some(make_bus, checks, caplog):
    bus, handled = make_bus(), []
    second = bus.subscribe("b", handled.append, limit=1)
    second.pause()
    bus.subscribe("a", lambda _: bus.publish("b", timeout=0.01), group="g")
    started(bus)
    for _ in range(2100):
        bus.publish("a")
    assert "no room" in stalled(bus, "g")
    assert bus.status().subscriptions["b"].ready
    second.resume()
    wait_until(lambda: len(handled) == 2100 and bus.status().ready, LONG, bus.status)
    assert len(warnings(caplog)) == 1


def test_acks_that_wait_for_an_absent_broker_are_a_stall(make_bus, proxy, mosquitto, checks):
    link = proxy(mosquitto.url)
    bus = make_bus(link.url, name="relay")
    bus.subscribe("$bus.connection.down", lambda _: bus.publish("alarm"))
    started(bus)
    link.refuse()
    link.cut()
    assert "'broker' does not confirm" in stalled(bus, "$bus.connection.down")
    link.accept()
    bus.wait_ready(LONG)


def test_a_dead_letter_that_is_refused_is_a_stall(make_bus, vhost4, rabbit4, checks):
    rabbit4.add_user("narrow", "secret")
    vhost4.grant("narrow", write="^(events|g)$")
    bus = make_bus(vhost4.url.replace("guest:guest", "narrow:secret"))
    bus.subscribe("a", lambda _: 1 / 0, group="g")
    started(bus).publish("a")
    assert "dead letter cannot be kept" in stalled(bus, "g")


@EVERYWHERE
def test_a_batch_of_one_key_is_full_and_in_order_through_a_retry(make_bus, url):
    bus, batches = make_bus(url, name="batches"), []

    def handle(events):
        batches.append([event.data[1] for event in events])
        if len(batches) == 2:
            raise RuntimeError("once")

    options = {"batch": Batch(50, wait=LONG), "retry": Retry(delay=0.05), "workers": 3}
    bus.subscribe("a", handle, group="g", key=first, **options)
    started(bus)
    for n in range(200):
        bus.publish("a", ["one", n])
    wait_until(lambda: len(batches) == 5, LONG, lambda: batches)
    assert batches == [list(range(n, n + 50)) for n in (0, 50, 50, 100, 150)]


@pytest.mark.parametrize("url", ["local", "amqp"], indirect=True)
def test_a_member_that_joins_gets_a_share_of_slow_jobs(make_bus, url, gate):
    bus, calls = make_bus(url), []

    def member(name):
        return lambda event: event.data == "slow" and (calls.append(name), gate.wait())

    bus.subscribe(Queue("jobs"), member("first"))
    started(bus)
    for data in ["quick"] * 1000 + ["slow"] * 20:
        bus.publish(Queue("jobs"), data)
    wait_until(lambda: calls, LONG)
    bus.flush(LONG)
    bus.subscribe(Queue("jobs"), member("second"))
    wait_until(lambda: "second" in calls, LONG, bus.status)
    gate.set()
    bus.wait_idle(LONG)
    assert len(calls) == 20


def test_a_key_that_cannot_be_compared_costs_one_dead_letter(make_bus, gate):
    class Key:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise RuntimeError("no")

    bus = make_bus()
    bus.subscribe("a", lambda _: gate.wait(), group="g", key=lambda e: Key() if e.data else "fine")
    started(bus)
    for data in (1, 2, None):
        bus.publish("a", data)
    [letter] = wait_until(lambda: bus.dead_letters("g"), LONG, bus.status)
    gate.set()
    bus.wait_idle(LONG)
    assert (letter.event.data, bus.status().subscriptions["g"].counters["acked"]) == (2, 2)


@pytest.mark.parametrize("again", ["subscribe", "start"])
def test_a_timed_out_call_keeps_its_key_when_the_subscription_is_made_again(make_bus, gate, again):
    bus, calls = make_bus(), []

    def handle(event):
        calls.append(event.data)
        if event.data == ["k", 1]:
            gate.wait()
            calls.append("ended")

    def subscribe():
        return bus.subscribe("a", handle, group="g", key=first, timeout=0.1)

    subscription = subscribe()
    started(bus).publish("a", ["k", 1])
    wait_until(lambda: bus.dead_letters("g"), LONG)
    if again == "subscribe":
        subscription.unsubscribe()
        subscribe()
    else:
        bus.stop()
        bus.start()
    bus.publish("a", ["k", 2])
    bus.publish("a", ["other", 3])
    wait_until(lambda: ["other", 3] in calls, LONG)
    gate.set()
    wait_until(lambda: ["k", 2] in calls, LONG)
    assert calls == [["k", 1], ["other", 3], "ended", ["k", 2]]


@pytest.mark.parametrize(
    ("retry", "least", "most"),
    [
        (Retry(delay=3600), 3600, 3600),
        (Retry(delay=280), 280, 300),
        (Retry(delay=3600, max_delay=300), 300, 300),
    ],
)
def test_a_retry_waits_its_delay_unless_a_lower_cap_is_given(make_bus, retry, least, most):
    bus = make_bus()
    bus.subscribe("a", print, retry=retry)
    [spec] = bus._runtime.plan.subscriptions.values()
    delays = [spec.policy.delay(attempt, chance) for attempt in (1, 4) for chance in (0, 1)]
    assert (min(delays), max(delays)) == (least, most)


def test_a_delay_past_the_limit_is_refused():
    with pytest.raises(ConfigError, match="delay is at most 30 days"):
        Retry(delay=31 * 86_400)

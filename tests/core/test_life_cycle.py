"""Starting, stopping and waiting, from outside and from inside handlers."""

import threading
import time

import pytest

from actors import promise as promises
from actors.health import HealthRegistry
from actors.model import TOPIC, Message, Outgoing
from actors.promise import Promise
from actors.publisher.actor import PublisherActor
from actors.publisher.buffer import PublishBuffer
from eventbus import Batch, BusError, Closed, Full, NotReady, Retry, Unsent
from eventbus._runtime import backpressure
from tests.core.helpers import LONG, actors, end, in_background
from tests.support import free_port, wait_until

here_and_on_a_broker = pytest.mark.parametrize("url", ["local", "mqtt"], indirect=True)


def nowhere():
    return f"mqtt://127.0.0.1:{free_port()}"


@here_and_on_a_broker
def test_a_stopped_bus_is_closed_until_it_starts_again_with_its_subscriptions(url, make_bus):
    bus, got = make_bus(url), []
    bus.subscribe("t", lambda event: got.append(event.data))
    bus.publish("t", "early")
    for run in range(3):
        with bus:
            bus.publish("t", run)
            wait_until(lambda run=run: run in got, LONG, bus.status)
        for call in (lambda: bus.publish("t"), bus.flush, lambda: bus.subscribe("t", print)):
            with pytest.raises(Closed, match="stopped"):
                call()
        assert not bus.status().ready and bus.status().live
    assert got == ["early", 0, 1, 2]


def test_stop_delivers_what_was_published_and_what_that_publishes(make_bus):
    bus, got = make_bus(), []
    bus.subscribe("down", lambda e: bus.publish("down" if e.data else "end", e.data - 1))
    bus.subscribe("end", got.append)
    threads = set(threading.enumerate())
    with bus:
        for _ in range(10):
            bus.publish("down", 20)
    assert len(got) == 10
    wait_until(lambda: set(threading.enumerate()) <= threads, LONG, threading.enumerate)


def test_stop_delivers_a_batch_that_is_still_gathering(make_bus):
    bus, got = make_bus(), []
    bus.subscribe("t", got.extend, batch=Batch(size=10, wait=600))
    with bus:
        bus.publish("t")
    assert len(got) == 1


def test_the_bus_is_idle_as_soon_as_a_batch_has_filled(make_bus):
    bus, got = make_bus(), []
    sub = bus.subscribe("t", got.extend, batch=Batch(size=2, wait=600))
    bus.start()
    bus.publish("t")
    wait_until(lambda: bus.status().subscriptions[sub.name].counters["in_flight"], LONG)
    bus.publish("t")
    bus.wait_idle(LONG)
    assert len(got) == 2


def test_the_backoff_of_an_event_that_went_back_does_not_keep_the_bus_busy(make_bus):
    bus, calls = make_bus(), []

    def handle(event):
        calls.append(event)
        assert event.redelivered

    retry = Retry(attempts=2, delay=200)
    sub = bus.subscribe("t", handle, group="g", key=lambda _: 0, retry=retry)
    bus.start()
    bus.publish("t")
    wait_until(lambda: bus.status().subscriptions[sub.name].counters["retried"], LONG)
    sub.pause()
    end("ConsumeChannel")
    bus.subscribe("t", handle, group="g")
    bus.wait_idle(LONG)
    assert len(calls) == 2


@here_and_on_a_broker
def test_flush_and_wait_idle_never_return_early(url, make_bus):
    bus, got = make_bus(url), []
    bus.subscribe("a", lambda event: bus.publish("b", event.data))
    bus.subscribe("b", lambda event: got.append(event.data))
    bus.start()
    for n in range(5 if url else 100):
        receipt = bus.publish("a", n)
        bus.flush(LONG)
        assert receipt.done
        bus.wait_idle(LONG)
        assert got[-1:] == [n]


def test_an_event_that_the_publisher_actor_has_just_taken_is_still_pending():
    buffer = PublishBuffer("link", 1, None)
    outgoing = Outgoing(TOPIC, Message("t", b""), Promise())
    assert buffer.put(outgoing)
    PublisherActor("out", buffer, HealthRegistry(print))._take()
    assert buffer.pending == 1 and not buffer.put(outgoing)


def test_stop_hands_back_what_no_broker_confirmed_and_wakes_all_who_wait(make_bus):
    bus = make_bus(nowhere())
    bus.start()
    receipts = [bus.publish("t", n, persist=n != 1) for n in range(3)]
    results = [in_background(wait) for wait in (receipts[0].wait, bus.flush, bus.wait_ready)]
    with pytest.raises(Unsent) as caught:
        bus.stop(0.1)
    assert [event.data for event in caught.value.events] == [0, 2]
    assert [type(result()) for result in results] == [Closed] * 3
    bus.stop()


@pytest.mark.parametrize("subscribed", [False, True])
def test_a_publish_that_fails_in_this_process_is_counted(subscribed, make_bus):
    bus = make_bus()
    if subscribed:
        bus.subscribe("other", print)
    bus.start()
    bus.wait_ready(LONG)
    bus.publish("t", mandatory=True)
    assert bus.status().connections["local/in"].counters["failed"] == 1


def test_a_bus_that_never_started_hands_back_its_events(make_bus):
    bus = make_bus()
    receipt = bus.publish("t", 1)
    with pytest.raises(NotReady):
        bus.flush()
    with pytest.raises(Unsent):
        bus.stop()
    with pytest.raises(Closed):
        receipt.wait(0)


@here_and_on_a_broker
def test_each_event_that_races_with_stop_is_refused_confirmed_or_handed_back(url, make_bus):
    bus, receipts = make_bus(url), []

    def publish():
        while True:
            receipts.append(bus.publish("t"))

    bus.start()
    results = [in_background(publish) for _ in range(3)]
    wait_until(lambda: len(receipts) > 100, LONG)
    unsent = set()
    try:
        bus.stop(0)
    except Unsent as error:
        unsent = {event.id for event in error.events}
    assert [type(result()) for result in results] == [Closed] * 3
    for receipt in receipts:
        if receipt.id not in unsent:
            receipt.wait(0)


def test_stop_leaves_no_actor_behind_when_the_broker_is_silent(make_bus, mqtt_url, proxy):
    broker = proxy(mqtt_url)
    bus = make_bus(broker.url)
    bus.subscribe("t", print)
    bus.start()
    bus.wait_ready(LONG)
    broker.silence()
    began = time.monotonic()
    bus.stop(0)
    assert time.monotonic() - began < 6
    assert not actors("Connection") + actors("ConsumeChannel") + actors("BusSupervisor")


@pytest.mark.parametrize("when", ["before start", "after a restart", "stopping", "stopped"])
def test_unsubscribe_holds_at_every_stage(when, make_bus):
    bus, got, kept = make_bus(), [], []
    sub = bus.subscribe("t", got.append)
    bus.subscribe("t", kept.append)
    bus.subscribe("bye", lambda _: (bus.stop(), sub.unsubscribe()))
    if when != "before start":
        with bus:
            if when == "stopping":
                bus.publish("bye")
    if when == "after a restart":
        bus.start()
    if when != "stopping":
        sub.unsubscribe()
    with bus:
        bus.publish("t")
        bus.wait_ready(LONG)
    assert (len(got), len(kept)) == (0, 1)
    assert sub.name not in bus.status().subscriptions


@here_and_on_a_broker
def test_a_handler_may_publish_and_wait_subscribe_unsubscribe_and_stop(url, make_bus):
    bus, steps, heard = make_bus(url), [], threading.Event()

    def handle(event):
        inner = bus.subscribe("inner", lambda _: heard.set())
        inner.wait_ready(LONG)
        bus.publish("inner").wait(LONG)
        bus.flush(LONG)
        steps.append(heard.wait(LONG))
        inner.unsubscribe()
        sub.unsubscribe()
        with pytest.raises(BusError, match="wait_idle"):
            bus.wait_idle()
        bus.stop(None)
        with pytest.raises(Closed, match="stopping"):
            bus.start()
        bus.publish("last words").wait(LONG)
        steps.append("done")

    bus.subscribe("t", lambda _: wait_until(lambda: "done" in steps, LONG))
    sub = bus.subscribe("t", handle)
    bus.start()
    bus.publish("t")
    wait_until(lambda: bus.status().message == "stopped", LONG, bus.status)
    assert steps == [True, "done"]


def test_a_handler_may_restart_another_bus(make_bus):
    bus, other, got = make_bus(), make_bus(), []
    other.subscribe("t", got.append)
    bus.subscribe("t", lambda _: (other.stop(), other.start(), other.publish("t")))
    with other, bus:
        bus.publish("t")
    assert len(got) == 1


def test_two_handlers_that_consumer_each_other_go_on_with_both_backlogs_full(make_bus):
    bus, ends = make_bus(), []

    def bounce(event):
        if event.data:
            bus.publish("pong" if event.topic == "ping" else "ping", event.data - 1)
        else:
            ends.append(event)

    subs = [bus.subscribe(topic, bounce, limit=5) for topic in ("ping", "pong")]
    for sub in subs:
        sub.pause()
    bus.start()
    for topic in ("ping", "pong"):
        for _ in range(5):
            bus.publish(topic, 20)
        with pytest.raises(Full):
            bus.publish(topic, 20, timeout=0)
    for sub in subs:
        sub.resume()
    bus.wait_idle(LONG)
    assert len(ends) == 10


def test_handlers_that_multiply_events_for_ever_stay_within_the_reserve(make_bus, monkeypatch):
    monkeypatch.setattr(backpressure, "RESERVE", 20)
    monkeypatch.setattr(backpressure, "HANDLER_TIMEOUT", 0.01)
    bus, made = make_bus(), []

    def multiply(event):
        for _ in range(2):
            made.append(bus.publish("pong" if event.topic == "ping" else "ping"))

    for topic in ("ping", "pong"):
        bus.subscribe(topic, multiply, limit=5)
    bus.start()
    bus.publish("ping")

    def total(counter):
        return sum(part.counters.get(counter, 0) for part in bus.status().subscriptions.values())

    wait_until(lambda: total("requeued") > 20, LONG, bus.status)
    assert len(made) - total("acked") < 100 and total("dead") == 0
    bus.stop(0)


def test_unsent_spells_a_topic_as_a_handler_would_see_it(make_bus):
    bus, topic = make_bus(f"mqtt://127.0.0.1:{free_port()}"), "files/a%2Fb"
    bus.publish(topic)
    with pytest.raises(Unsent, match="1 event that") as caught:
        bus.stop()
    assert [event.topic for event in caught.value.events] == [topic]


def test_closing_an_idle_transient_subscription_takes_no_thread(make_bus):
    """A stop closes them all at once, and a thousand threads would outlast its timeout."""
    bus, got = make_bus(None), []
    control = bus.subscribe("a", got.append)._control
    bus.start()
    bus.wait_ready(LONG)
    wait_until(lambda: control.mailbox.hibernating, LONG)
    woken = []
    control.send, send = woken.append, control.send
    assert promises.wait(control.close(), 0) and not woken
    control.send = send
    bus.publish("a")
    wait_until(lambda: control.counters["dropped_unsubscribed"], LONG)
    assert not got

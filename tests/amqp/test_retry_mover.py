"""Retries that the bus returns from classic retry queues itself."""

import logging
import threading
import time

import pika
import pytest

from eventbus import Broker, Bus, Retry
from eventbus.transports.amqp import _retry_mover
from eventbus.transports.amqp._batch_publisher import BatchPublisher
from tests.amqp.helpers import Inbox, as_user, fail
from tests.support import wait_until

FULL = {"max-length": 0, "overflow": "reject-publish"}
DUE = "eventbus-retry-due"


@pytest.fixture
def never_expiring(monkeypatch):
    """Only the bus can return a retry within the test."""
    monkeypatch.setattr(_retry_mover, "_GRACE", 3600)


class FailsOnce:
    """A handler that keeps the second attempts."""

    def __init__(self):
        self.again = Inbox()

    def __call__(self, event):
        (fail if event.attempt == 1 else self.again)(event)


def parked(vhost):
    return sum(row["messages"] for name, row in vhost.queues().items() if ".retry." in name)


def test_retries_outlast_a_policy_that_fills_their_queue_and_retry_queue(vhost, start, caplog):
    vhost.set_policy("^g", FULL | {"max-length": 20})
    bus, handler = start(vhost.url), FailsOnce()
    subscription = bus.subscribe("a", handler, group="g", retry=Retry(2, delay=4))
    for n in range(20):
        bus.publish("a", n)
    wait_until(lambda: parked(vhost) == 20)
    subscription.pause()
    wait_until(lambda: not vhost.consumers())
    for n in range(20, 40):
        bus.publish("a", n).wait(10)
    wait_until(lambda: "Retries cannot return to 'g'" in caplog.text)
    subscription.resume()
    handler.again.wait(40, 60)
    bus.wait_idle(30)
    assert sorted(handler.again.data) == list(range(40))
    assert caplog.text.count("cannot return") == 1


@pytest.mark.slow
def test_retries_outlast_a_queue_that_stays_full_past_their_expiry(vhost4, start, peer):
    bus, handler = start(vhost4.url), FailsOnce()
    bus.subscribe("a", handler, group="g", retry=Retry(2, delay=2))
    bus.publish("a", 1)
    wait_until(lambda: parked(vhost4))
    vhost4.set_policy("^g$", FULL)
    channel = peer(vhost4.url)
    channel.queue_declare("timer", durable=True)
    channel.basic_publish("", "timer", b"", pika.BasicProperties(expiration="10000"))
    wait_until(lambda: not channel.queue_declare("timer", passive=True).method.message_count, 30)
    vhost4.set_policy("^g$", {"max-length": 1000})
    handler.again.wait(1)


def test_a_retry_behind_many_others_expires_later(vhost4, start, peer):
    """Or the broker would drop it, while the bus offers those others to a full queue."""
    bus = start(vhost4.url)
    bus.subscribe("a", fail, group="g", retry=Retry(2, delay=60))
    for n in range(1000):
        bus.publish("a", n)
    wait_until(lambda: parked(vhost4) == 1000)
    bus.stop()
    channel = peer(vhost4.url)
    expiries = [int(channel.basic_get("g.retry.64000ms")[1].expiration) for _ in range(1000)]
    assert expiries[0] == 72_000
    assert max(expiries) > 77_000


def test_a_retry_queue_over_its_own_limit_is_warned_of(vhost4, start, caplog):
    bus = start(vhost4.url)
    vhost4.set_policy("^g", FULL | {"max-length": 1000})
    bus.subscribe("a", fail, group="g", retry=Retry(2, delay=3))
    bus.publish("a", 1)
    wait_until(lambda: parked(vhost4))
    vhost4.set_policy("^g", FULL)
    wait_until(lambda: "cannot wait again in 'g.retry.3000ms'" in caplog.text)


def test_a_delay_of_weeks_does_not_overflow_the_wait_for_the_socket(vhost4, start, caplog):
    bus, handler = start(Broker(vhost4.url, heartbeat=0)), FailsOnce()
    bus.subscribe("a", fail, group="g", retry=Retry(2, delay=26 * 86_400))
    bus.subscribe("a", handler, group="h", retry=Retry(2, delay=2))
    bus.publish("a", 1)
    handler.again.wait(1)
    bus.publish("b", 1).wait(10)
    bus.stop()
    assert "OverflowError" not in caplog.text


def test_a_moved_retry_is_unchanged_and_not_early(vhost, start, peer, never_expiring):
    bus, calls = start(vhost.url), []

    def handle(event):
        calls.append((time.monotonic(), event))
        fail(event)

    bus.subscribe("a.*", handle, group="g", retry=Retry(2, delay=1)).wait_ready(10)
    properties = pika.BasicProperties(
        "application/json", message_id="7", priority=3, type="T", timestamp=5, headers={"h": [1]}
    )
    peer(vhost.url).basic_publish("events", "a.b", b"[1]", properties)
    wait_until(lambda: len(calls) == 2)
    fields = ("id", "topic", "data", "headers", "priority", "type", "time")
    first, second = ([getattr(event, name) for name in fields] for _, event in calls)
    assert first == second
    assert calls[1][1].attempt == 2
    assert calls[1][0] - calls[0][0] >= 1


def test_a_retry_past_its_ttl_is_not_handled(vhost4, start, never_expiring):
    bus, handler = start(vhost4.url), FailsOnce()
    bus.subscribe("a", handler, group="g", retry=Retry(2, delay=3)).wait_ready(10)
    bus.publish("a", "short", ttl=2)
    bus.publish("a", "long", ttl=60)
    handler.again.wait(1)
    bus.wait_idle(30)
    assert handler.again.data == ["long"]


@pytest.mark.parametrize("joins", ["before", "after"])
def test_a_member_moves_the_retries_of_one_that_is_gone(vhost4, start, never_expiring, joins):
    handler, staying, leaving = FailsOnce(), Bus(vhost4.url), Bus(vhost4.url)
    subscription = staying.subscribe("a", handler, group="g", retry=Retry(2, delay=3))
    leaving.subscribe("a", fail, group="g", retry=Retry(2, delay=3))
    if joins == "before":
        start(staying)
        subscription.pause()
        wait_until(lambda: not vhost4.consumers())
    start(leaving).publish("a", 1)
    wait_until(lambda: parked(vhost4))
    leaving.stop()
    subscription.resume()
    start(staying)
    handler.again.wait(1)


def on_move(monkeypatch, action):
    """Call `action` as the mover is about to publish."""
    send = BatchPublisher.send
    monkeypatch.setattr(BatchPublisher, "send", lambda *arguments: (action(), send(*arguments)))


def test_wait_idle_waits_for_a_retry_that_is_being_moved(vhost4, start, monkeypatch):
    bus, handler = start(vhost4.url), FailsOnce()
    moving, go_on = threading.Event(), threading.Event()
    on_move(monkeypatch, lambda: (moving.set(), go_on.wait(30)))
    bus.subscribe("a", handler, group="g", retry=Retry(2, delay=0.5))
    bus.publish("a", 1)
    assert moving.wait(30)
    with pytest.raises(TimeoutError):
        bus.wait_idle(1)
    go_on.set()
    bus.wait_idle(30)
    assert handler.again.data == [1]


def test_a_stop_finishes_a_move_and_leaves_no_second_copy(vhost4, start, proxy, peer, monkeypatch):
    link, moving, stop = proxy(vhost4.url), threading.Event(), _retry_mover.RetryMover.stop
    on_move(monkeypatch, lambda: (link.silence("down"), moving.set()))
    monkeypatch.setattr(_retry_mover.RetryMover, "stop", lambda it: (stop(it), link.resume()))
    bus = start(link.url)
    subscription = bus.subscribe("a", fail, group="g", retry=Retry(2, delay=3))
    bus.publish("a", 1)
    wait_until(lambda: parked(vhost4))
    subscription.unsubscribe()
    assert moving.wait(30)
    bus.stop(1)
    link.resume()
    wait_until(lambda: not vhost4.connections())
    channel = peer(vhost4.url)
    counts = (channel.queue_declare(name, passive=True) for name in ("g", "g.retry.3000ms"))
    assert [one.method.message_count for one in counts] == [1, 0]


def test_members_move_a_burst_once_through_a_stop(vhost, start, never_expiring):
    handler, buses = FailsOnce(), [start(vhost.url), start(vhost.url)]
    for bus in buses:
        bus.subscribe("a", handler, group="g", retry=Retry(2, delay=1)).wait_ready(10)
    for n in range(3000):
        buses[0].publish("a", n)
    handler.again.wait(500)
    buses[1].stop()
    wait_until(lambda: len(handler.again) >= 3000, 60)
    buses[0].wait_idle(30)
    assert sorted(handler.again.data) == list(range(3000))


def test_a_retry_of_the_last_release_is_not_moved_by_a_stale_header(vhost4, start, peer):
    """That release passes the header on from an earlier wait, and its retry expires when due."""
    bus, seen = start(vhost4.url), []
    retry = Retry(2, delay=3)
    bus.subscribe("a", lambda _: seen.append(time.monotonic()), group="g", retry=retry)
    bus.wait_ready(10)
    headers = {DUE: "1.0 2", "eventbus-attempt": 3, "eventbus-topic": "a"}
    channel, sent = peer(vhost4.url), time.monotonic()
    properties = pika.BasicProperties(expiration="3000", headers=headers)
    channel.basic_publish("", "g.retry.3000ms", b"1", properties)
    assert wait_until(lambda: seen)[0] - sent >= 2.99


@pytest.mark.parametrize("why", ["quorum", "forbidden", "channels"])
def test_a_retry_that_the_bus_will_not_move_expires_when_due(vhost4, start, peer, caplog, why):
    caplog.set_level(logging.INFO, "eventbus")
    with Bus(Broker(vhost4.url, queue_type="quorum" if why == "quorum" else "classic")) as owner:
        owner.subscribe("a", fail, group="g", retry=Retry(2, delay=60)).wait_ready(10)
    vhost4.broker.add_user("app", "pw")
    vhost4.grant("app", read="^(g|events)$" if why == "forbidden" else ".*")
    bus = start(as_user(vhost4, "app", "pw") + "?channel_max=3" * (why == "channels"))
    bus.subscribe("a", fail, group="g", retry=Retry(2, delay=60)).wait_ready(10)
    wait_until(lambda: why != "forbidden" or "without confirms" in caplog.text)
    bus.publish("a", 1)
    channel = peer(vhost4.url)
    properties = wait_until(lambda: channel.basic_get("g.retry.64000ms")[1])
    assert DUE not in properties.headers
    assert 60_000 <= int(properties.expiration) <= 72_000

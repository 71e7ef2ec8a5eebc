"""A stop does not wait for the broker to delete transient queues."""

import logging
import time
from unittest.mock import Mock

import pytest

from actors.channel import AckFolder
from actors.messages import Acks
from actors.model import QueueSpec
from eventbus import Broker, Bus, Queue
from eventbus.transports.amqp._topology import Layout
from eventbus.transports.amqp._window import Window
from tests.support import wait_until


@pytest.mark.slow
@pytest.mark.parametrize(("count", "silent"), [(1000, False), (50, True)])
def test_many_transient_subscriptions_stop_without_a_warning(
    vhost4, proxy, start, caplog, count, silent
):
    link = proxy(vhost4.url)
    bus = Bus(link.url)
    for n in range(count):
        bus.subscribe(f"a.{n}", print)
    start(bus, timeout=90)
    if silent:
        link.silence()
    bus.stop(10 if silent else 1)
    assert [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING] == []
    link.cut()
    wait_until(lambda: not vhost4.queues(), 60)


@pytest.mark.slow
@pytest.mark.xfail(reason="`stop_actors` adds 5 ms for each subscription")
def test_a_stop_takes_at_most_2_s_past_its_timeout_however_many_subscriptions(vhost4, proxy, start):
    """The broker is silent, so the time is that of the stop's own waits."""
    link = proxy(vhost4.url)
    bus = Bus(link.url)
    for n in range(1000):
        bus.subscribe(f"a.{n}", print)
    start(bus, timeout=90)
    link.silence()
    began = time.monotonic()
    bus.stop(1)
    took = time.monotonic() - began
    link.cut()
    wait_until(lambda: not vhost4.queues(), 60)
    assert took <= 3


@pytest.mark.parametrize("round", range(3))
def test_an_ack_behind_many_requeues_counts_on_a_quorum_queue(vhost, start, monkeypatch, round):
    """The broker holds back settlements while it is busy, and a close would drop them."""
    monkeypatch.setattr("eventbus.transports.amqp._window._POSTPONE_FOR", 60)
    broker, queue, handled, rest = Broker(vhost.url, queue_type="quorum"), Queue("jobs"), [], []
    bus = start(broker)

    def handle_one(event):
        wait_until(lambda: bus.status().subscriptions["jobs"].counters["received"] == 300)
        subscription.unsubscribe()
        handled.append(event.data)

    subscription = bus.subscribe(queue, handle_one, prefetch=300)
    for n in range(300):
        bus.publish(queue, n)
    wait_until(lambda: handled)
    bus.stop()
    with start(broker) as bus:
        bus.publish(queue, 300).wait(30)
        bus.subscribe(queue, lambda event: rest.append(event.data))
        wait_until(lambda: 300 in rest)
        bus.wait_idle(30)
    assert sorted(handled + rest) == list(range(301))


def test_a_slow_call_does_not_keep_the_rest_of_a_quorum_queue_from_others(vhost4, start):
    broker, queue, rest = Broker(vhost4.url, queue_type="quorum"), Queue("jobs"), []
    bus = start(broker)

    def handle_one(event):
        wait_until(lambda: bus.status().subscriptions["jobs"].counters["received"] == 100)
        subscription.unsubscribe()
        start(broker).subscribe(queue, lambda event: rest.append(event.data))
        wait_until(lambda: len(rest) == 99, 60)

    subscription = bus.subscribe(queue, handle_one, prefetch=100)
    for n in range(100):
        bus.publish(queue, n)
    wait_until(lambda: len(rest) == 99, 30)
    assert sorted(rest) == list(range(1, 100))


def test_postponed_requeues_keep_their_order_and_are_never_acked():
    session, sent, folder = Mock(), [], AckFolder(ordered=False)
    spec = QueueSpec("queue", "q")
    window = Window(session, Mock(closing=False), Mock(), spec, Layout("q"), sent.append)
    window.resize(100)
    window.delivered(100)
    window.resize(0)
    rest = [tag for tag in range(1, 101) if tag not in (1, 50)]
    for acks, requeues in ([], rest[:-3]), ([], rest[-3:]), ([1], []), ([50], []):
        window.settle(folder.settle(acks, requeues, []))
    assert [one for one in sent if any(one)] == [Acks((), (), 1, ()), Acks((), (), 0, (50,))]
    window._requeue_postponed()
    assert sent[-1] == Acks(tuple(rest), (), 0, ())

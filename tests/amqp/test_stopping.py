"""A stop does not wait for the broker to delete transient queues."""

import logging
from unittest.mock import Mock

import pytest

from actors.channel import AckFolder, ConsumeChannel
from actors.messages import Acks
from actors.model import QueueSpec
from actors.subscription.actor import SubscriptionActor
from actors.supervision import Actor
from eventbus import Broker, Bus, Queue
from eventbus._runtime.runtime import Runtime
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


@pytest.mark.parametrize(("timeout", "least", "most"), [(0, 0.5, 1), (1, 0.5, 2), (25, 8, 25)])
def test_many_subscriptions_get_more_time_to_close_but_little_past_the_timeout(
    monkeypatch, timeout, least, most
):
    given, stop_actors = [], Runtime.stop_actors
    monkeypatch.setattr(
        Runtime, "stop_actors", lambda self, grace: given.append(grace) or stop_actors(self, grace)
    )
    bus = Bus()
    for n in range(1000):
        bus.subscribe(f"a.{n}", print)
    bus.start()
    bus.wait_ready(90)
    bus.stop(timeout)
    assert least <= given[0] <= most


def test_a_stop_starts_one_thread_for_each_idle_actor(vhost4, start, monkeypatch):
    """Starting threads is most of what a stop of many subscriptions costs."""
    actors, resumed, launch = set(), [], Actor._launch

    def note_launch(actor, *, fresh=True):
        if isinstance(actor, ConsumeChannel | SubscriptionActor):
            actors.add(actor) if fresh else resumed.append(actor)
        launch(actor, fresh=fresh)

    monkeypatch.setattr(Actor, "_launch", note_launch)
    for kind in ConsumeChannel, SubscriptionActor:
        monkeypatch.setattr(kind, "hibernate_after", 0)
    bus = Bus(vhost4.url)
    for n in range(20):
        bus.subscribe(f"a.{n}", print)
    start(bus)
    wait_until(lambda: all(actor.actor_inbox.hibernating for actor in actors))
    resumed.clear()
    bus.stop()
    assert len(resumed) == len(actors) == 40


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

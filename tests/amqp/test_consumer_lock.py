"""How long a keyed subscription waits for the events of a lost connection."""

import threading

import pytest

from eventbus import Broker, Queue
from eventbus.transports.amqp import _consumer, _consumer_lock
from eventbus.transports.amqp._consumer import AmqpConsumer
from eventbus.transports.amqp._frames import CloseReason
from tests.amqp.helpers import Inbox
from tests.amqp.stand_in import ForbiddenLookups
from tests.core.helpers import end
from tests.support import wait_until

_FREEZE_CHANNEL = """
    [Consumer] = rabbit_amqqueue:consumers_all(<<"%s">>),
    Channel = proplists:get_value(channel_pid, Consumer),
    register(freezer, spawn(fun() -> erlang:suspend_process(Channel), receive thaw -> ok end end))
"""


@pytest.fixture
def refusals(monkeypatch):
    """A list that grows whenever a keyed subscription is made to wait for a lost consumer."""
    seen, check = [], AmqpConsumer._start_if_requeued

    def record(consumer, found):
        check(consumer, found)
        if isinstance(consumer._cause, _consumer_lock.LockHeld):
            seen.append(consumer.spec.name)

    monkeypatch.setattr(AmqpConsumer, "_start_if_requeued", record)
    return seen


@pytest.fixture
def alone(monkeypatch):
    """Whether each bus, in the order of their first subscriptions, thinks that it is alone."""
    latest, note = {}, _consumer_lock.ConsumerLock.note

    def record(lock, connection, queue, *, alone):
        note(lock, connection, queue, alone=alone)
        latest[lock] = alone

    monkeypatch.setattr(_consumer_lock.ConsumerLock, "note", record)
    return lambda: list(latest.values())


def join(bus, handler=print, **options):
    subscription = bus.subscribe("t", handler, group="g", key=lambda _: 0, **options)
    subscription.wait_ready(30)
    return subscription


def reconnect(bus, link):
    accepted = link.accepted
    link.cut()
    wait_until(lambda: link.accepted >= accepted + 2)
    bus.wait_ready(30)


def test_order_is_kept_if_the_broker_requeues_late(vhost4, proxy, start, refusals):
    def handle(event):
        inbox(event)
        assert release.wait(60)

    link, inbox, release = proxy(vhost4.url), Inbox(), threading.Event()
    bus, publisher = start(link.url), start(vhost4.url)
    name = join(bus, handle, prefetch=5).name
    for n in range(20):
        publisher.publish("t", n)
    wait_until(lambda: bus.status().subscriptions[name].counters["received"] == 5)
    vhost4.broker.eval(_FREEZE_CHANNEL % vhost4.name)
    try:
        link.cut()
        wait_until(lambda: refusals or bus.status().subscriptions[name].counters["received"] > 5)
        release.set()
        wait_until(lambda: "keys in order" in str(bus.status()) or len(inbox.data) > 5)
    finally:
        vhost4.broker.eval("freezer ! thaw")
    wait_until(lambda: len(set(inbox.data)) == 20, 30)
    assert list(dict.fromkeys(inbox.data)) == list(range(20))


def test_a_member_that_has_just_joined_causes_a_bounded_wait(
    vhost4, proxy, start, refusals, monkeypatch
):
    monkeypatch.setattr(_consumer_lock, "_LONGEST_REQUEUE_WAIT", 0.5)
    monkeypatch.setattr(AmqpConsumer, "_note_others", lambda *_: None)
    link = proxy(vhost4.url)
    join(bus := start(link.url))
    join(start(vhost4.url))
    assert not refusals
    reconnect(bus, link)
    assert refusals


def test_members_learn_of_each_other(vhost4, proxy, start, refusals, alone, monkeypatch):
    monkeypatch.setattr(_consumer, "_COUNT_EVERY", 0.05)
    link = proxy(vhost4.url)
    join(bus := start(link.url))
    other = join(start(vhost4.url))
    wait_until(lambda: alone() == [False, False])
    reconnect(bus, link)
    wait_until(lambda: alone() == [False, False])
    assert not refusals
    other.unsubscribe()
    wait_until(lambda: alone() == [True, False])


def test_a_user_who_may_not_look_the_queue_up_still_reconnects(vhost4, proxy, start, peer):
    peer(vhost4.url).queue_declare("q", durable=True)
    with ForbiddenLookups(vhost4, "q") as broker:
        link, inbox = proxy(broker.url), Inbox()
        bus = start(link.url)
        bus.subscribe(Queue("q", declare=False), inbox, key=lambda _: 0).wait_ready(30)
        reconnect(bus, link)
        start(vhost4.url).publish(Queue("q", declare=False), 1)
        assert inbox.wait(1).data == [1]


def test_only_a_lost_connection_causes_a_wait(vhost4, proxy, start, refusals):
    link = proxy(vhost4.url)
    bus = start(link.url)
    join(bus).unsubscribe()
    join(start(vhost4.url))
    reconnect(bus, link)
    join(bus)
    assert not refusals


def test_only_time_spent_locked_out_counts_towards_giving_up(monkeypatch):
    now = 0.0
    monkeypatch.setattr(_consumer_lock, "monotonic", lambda: now)
    lock = _consumer_lock.ConsumerLock("bus.", heartbeat=10)
    held = lock.call()
    lock.acquired()
    # Another subscription is refused for a reason of its own, and tries again much later.
    lock.call()
    assert not lock.blocks(CloseReason(406, "PRECONDITION_FAILED - inequivalent arg"))
    now = 100.0
    assert lock.call() == held
    assert lock.blocks(CloseReason(405, "Exclusive queue", held.method))
    now = 110.0
    assert lock.call() == held
    now = 200.0
    assert lock.call() != held


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_a_restarted_channel_waits_until_the_last_has_given_its_events_back(
    vhost, proxy, start, queue_type
):
    """Closing can take more round trips than opening, and a slow link makes that plain."""
    link, seen, go_on = proxy(vhost.url), [], threading.Event()
    bus = start(Broker(link.url, queue_type=queue_type))

    def handle(event):
        seen.append(event.data)
        go_on.wait(30)

    bus.subscribe("a", handle, group="g", key=lambda _: 1, prefetch=5)
    for n in range(30):
        bus.publish("a", n)
    bus.flush(30)
    wait_until(lambda: seen and vhost.queues()["g"]["messages_unacknowledged"] == 5)
    link.delay(0.1)
    end("ConsumeChannel")
    wait_until(lambda: not bus.status().ready)
    bus.wait_ready(30)
    go_on.set()
    link.delay(0)
    wait_until(lambda: len(set(seen)) == 30, 30)
    assert list(dict.fromkeys(seen)) == list(range(30))

"""Queues that others have declared, in a virtual host whose default type is quorum."""

import dataclasses
import pickle
import threading

import pika
import pytest

from eventbus import Broker, Group, NotReady, Queue, Refused, Retry
from tests.amqp.helpers import Inbox, dead_letters, fail, listen, says
from tests.support import wait_until

JOBS, WARNING = Queue("jobs"), "delivery limit"


@pytest.fixture
def host(vhost4):
    vhost4.set_default_queue_type("quorum")
    return vhost4


@pytest.fixture
def other(host, peer):
    """A plain client, which has declared the queue `jobs` with no arguments."""
    channel = peer(host.url)
    channel.queue_declare("jobs", durable=True)
    return channel


def types(host):
    return {name: row["type"] for name, row in host.queues().items()}


@pytest.mark.parametrize("address", [JOBS, Group("jobs", "a")], ids=["queue", "group"])
def test_a_plain_client_s_queue_is_used_with_one_warning(host, other, start, caplog, address):
    bus = start(host.url)
    for _ in range(2):
        bus.subscribe(address, fail, retry=Retry(2, delay=0.5)).wait_ready(10)
    bus.publish(JOBS if address is JOBS else "a", 1).wait(10)
    assert dead_letters(bus, "jobs", 1)[0].attempts == 2
    bus.stop()
    classic = dict.fromkeys(("jobs.dead", "jobs.retry.500ms"), "classic")
    assert types(host) == {"jobs": "quorum", **classic}
    (warning,) = [line for line in caplog.messages if WARNING in line]
    assert "'jobs'" in warning


def test_failover_is_warned_of_where_only_the_dead_letters_are_classic(host, other, start, caplog):
    bus = start(Broker(host.url, failover=[host.url]))
    listen(bus, JOBS)
    bus.stop()
    assert "'jobs.dead' is a classic queue" in caplog.text


def test_a_plain_client_s_classic_queue_is_used_in_silence(vhost, peer, start, caplog):
    other = peer(vhost.url)
    other.queue_declare("jobs", durable=True)
    other.basic_publish("", "jobs", b"1")
    bus = start(vhost.url)
    assert listen(bus, JOBS).wait(1).data == [1]
    bus.stop()
    assert WARNING not in caplog.text


@pytest.mark.parametrize("limit", [None, 5])
def test_the_quorum_queues_of_another_bus_are_used_in_silence(vhost, start, caplog, limit):
    queue, retry = Queue("jobs", limit=limit), Retry(2, delay=0.5)
    first = start(Broker(vhost.url, queue_type="quorum"))
    listen(first, queue, retry=retry)
    first.stop()
    before = {name: row["arguments"] for name, row in vhost.queues().items()}
    bus = start(Broker(vhost.url, failover=[vhost.url]))
    bus.publish(queue, 1).wait(10)
    bus.subscribe(queue, fail, retry=retry)
    assert dead_letters(bus, "jobs", 1)[0].attempts == 2
    bus.stop()
    assert {name: row["arguments"] for name, row in vhost.queues().items()} == before
    assert "quorum" not in caplog.text


def test_a_plain_client_s_queue_for_dead_letters_is_used(host, other, start):
    other.queue_declare("jobs.dead", durable=True)
    bus = start(host.url)
    bus.subscribe(JOBS, fail)
    bus.publish(JOBS, 1)
    assert dead_letters(bus, "jobs", 1)[0].event.data == 1


def test_a_retry_queue_that_returns_nothing_is_refused(host, other, start):
    other.queue_declare("jobs.retry.500ms", durable=True)
    bus = start(host.url)
    bus.subscribe(JOBS, fail, retry=Retry(2, delay=0.5))
    says(bus, "for queue 'jobs.retry.500ms'")


def test_the_bus_creates_classic_queues_which_others_declare_by_type(host, peer, start):
    bus = start(host.url)
    inboxes = listen(bus, JOBS), listen(bus, "a", limit=5, overflow="dead_letter")
    bus.publish(JOBS, 1)
    bus.publish("a", 1)
    assert [inbox.wait(1).data for inbox in inboxes] == [[1], [1]]
    assert set(types(host).values()) == {"classic"}
    peer(host.url).queue_declare("jobs", durable=True, arguments={"x-queue-type": "classic"})
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="x-queue-type"):
        peer(host.url).queue_declare("jobs", durable=True)


def test_an_argument_of_quorum_queues_creates_none(host, start):
    bus, queue = start(host.url), Queue("jobs", arguments={"x-delivery-limit": 5})
    bus.subscribe(queue, print)
    says(bus, "invalid arg 'x-delivery-limit'")
    with pytest.raises(Refused, match="invalid arg"):
        bus.publish(queue).wait(10)
    assert "jobs" not in types(host)


def test_other_arguments_must_still_match(host, peer, start):
    arguments = {"x-delivery-limit": 5}
    peer(host.url).queue_declare("jobs", durable=True, arguments=arguments)
    bus = start(host.url)
    bus.subscribe(JOBS, print)
    says(bus, "inequivalent arg 'x-delivery-limit'")
    listen(start(host.url), Queue("jobs", arguments=arguments))


@pytest.mark.parametrize("given", ["argument", "URL", "Queue"])
def test_a_type_that_is_given_must_match(host, other, start, given):
    options = {"queue_type": "classic"} if given == "argument" else {}
    bus = start(Broker(host.url + "?queue_type=classic" * (given == "URL"), **options))
    queue = Queue("jobs", arguments={"x-queue-type": "classic"} if given == "Queue" else None)
    subscription = bus.subscribe(queue, print)
    says(bus, "inequivalent arg 'x-queue-type'")
    with pytest.raises(NotReady):
        subscription.wait_ready(0.1)


def test_a_copy_of_a_broker_has_no_type_given(host, other, start):
    broker = pickle.loads(pickle.dumps(dataclasses.replace(Broker(host.url), heartbeat=5)))
    assert broker.queue_type == "classic"
    listen(start(broker), JOBS)


def test_no_nack_counts_towards_the_delivery_limit(host, other, start):
    host.set_policy("^jobs$", {"delivery-limit": 0})

    def handle(event):
        inbox(event)
        if len(inbox) < 30:
            event.nack(requeue=True)

    bus, inbox = start(host.url), Inbox()
    bus.subscribe(JOBS, handle)
    bus.publish(JOBS)
    assert [event.attempt for event in inbox.wait(30)] == [1] * 30


def test_keys_keep_their_order_through_clean_ends(host, other, start):
    bus, firsts = start(host.url), {}
    for n in range(1500):
        bus.publish(JOBS, n)
    bus.flush(60)

    def take(count):
        def handle(event):
            firsts.setdefault(event.data)
            if len(firsts) >= goal:
                subscribed.wait(20)
                subscription.pause()

        goal, subscribed = min(len(firsts) + count, 1500), threading.Event()
        subscription = bus.subscribe(JOBS, handle, key=lambda _: 0)
        subscribed.set()
        wait_until(lambda: len(firsts) >= goal, 30, bus.status)
        subscription.unsubscribe()

    for count in (400, 3, 3, 300, 1, 2, 1500):
        take(count)
    assert list(firsts) == list(range(1500))

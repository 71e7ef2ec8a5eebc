"""What the bus learns by asking RabbitMQ about a queue: its type, and its other consumers."""

import threading
import time
from unittest.mock import Mock

import proton

from actors.messages import ChannelHandle, Ended
from actors.model import QueueSpec
from eventbus import Queue
from eventbus.transports.amqp1 import _topology
from eventbus.transports.amqp1._connection import ErrorCondition
from eventbus.transports.amqp1._consumer import Amqp1Consumer
from tests.amqp1.helpers import JOBS, TIMEOUT, listen, says
from tests.support import wait_until


def test_a_stream_is_refused(site, start):
    site.provision("log", **{"x-queue-type": "stream"})
    bus = start(site.url)
    bus.subscribe(Queue("log"), print)
    says(bus, "'log' is a stream")


def test_nacks_do_not_use_up_the_delivery_limit_of_a_quorum_queue(site, start):
    def handle(event):
        attempts.append(event.attempt)
        if len(attempts) < 30:
            event.nack(requeue=True)

    site.provision("work", **{"x-queue-type": "quorum"})
    bus, attempts = start(site.url), []
    bus.subscribe(Queue("work"), handle)
    bus.publish(Queue("work"))
    wait_until(lambda: attempts == [1] * 30, 10, lambda: attempts)


def test_a_member_that_joins_gets_a_share_of_slow_jobs(site, start):
    first, handled = start(site.url), []
    first.subscribe(JOBS, lambda event: (time.sleep(event.data), handled.append(event.data)))
    for seconds in [0] * 1000 + [0.5] * 20:
        first.publish(JOBS, seconds)
    wait_until(lambda: 0.5 in handled, TIMEOUT)
    second = listen(start(site.url), JOBS)
    wait_until(lambda: second, 10, first.status)


def test_a_queue_is_consumed_where_the_broker_forbids_asking_about_it(site, start, monkeypatch):
    forbidden = ("DELETE", "/queues/jobs", None)
    monkeypatch.setattr(_topology, "lookup_call", lambda name: forbidden)
    site.vhost.broker.add_user(name := site.vhost.name, "word")
    site.vhost.grant(name, configure="^$", write="^amq.default$", read="^jobs$")
    bus = start(site.url.replace("guest:guest", f"{name}:word"))
    inbox = listen(bus, JOBS)
    bus.publish(JOBS, 1)
    assert inbox.wait() == [1]


def test_keys_keep_their_order_on_a_quorum_queue_through_clean_ends(site, start):
    site.provision("work", **{"x-queue-type": "quorum"})
    bus, firsts = start(site.url), {}
    for n in range(2500):
        bus.publish(Queue("work"), n)
    bus.flush(60)

    def take(count):
        def handle(event):
            firsts.setdefault(event.data)
            if len(firsts) >= goal:
                subscribed.wait(20)
                subscription.pause()

        goal, subscribed = min(len(firsts) + count, 2500), threading.Event()
        subscription = bus.subscribe(Queue("work"), handle, key=lambda _: 0)
        subscribed.set()
        wait_until(lambda: len(firsts) >= goal, 30, bus.status)
        subscription.unsubscribe()

    for count in (400, 3, 3, 300, 1, 2, 2500):
        take(count)
    assert list(firsts) == list(range(2500))


def test_a_link_lost_while_a_close_fetches_returned_events_ends_the_channel_once():
    connection, channel = Mock(artemis=False, allows_lookups=False, link_names=iter("a")), Mock()
    link = connection.session().receiver()
    link.credit = 0
    link.flow = lambda more: setattr(link, "credit", link.credit + more)
    returned = proton.Message(body=b"1", delivery_count=1).encode()
    connection.receive.side_effect = [(Mock(), bytes(returned)), None]
    handle = ChannelHandle("main", QueueSpec("queue", "jobs"), channel, window=10)
    consumers = {}
    consumer = consumers[handle] = Amqp1Consumer(connection, handle, {}, consumers.pop)
    consumer.open()
    consumer.on_attached(link)
    consumer.on_activity(link)
    consumer.close()
    assert consumers
    consumer.on_detached(link, ErrorCondition("amqp:resource-deleted", "deleted"))
    assert [type(call.args[0]) for call in channel.tell.call_args_list].count(Ended) == 1

"""A quorum queue hands out returned events in the order of their return. Keys keep theirs."""

import threading

import pytest

from eventbus import Queue
from tests.amqp.helpers import Inbox
from tests.support import Proxy, wait_until

_RETURNED, _ALL = 400, 500


def take_and_die(channel, count):
    """Leave these many events returned, as a killed member does."""
    taken = []
    channel.basic_qos(prefetch_count=count)
    channel.basic_consume("q", lambda *delivery: taken.append(delivery))
    wait_until(lambda: channel.connection.process_data_events(0.05) or len(taken) == count)
    channel.close()


@pytest.fixture
def backlog(vhost, start, peer):
    """`backlog(**arguments)` fills a quorum queue, of which a killed member has held most."""

    def fill(**arguments):
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        queue = Queue("q", arguments={"x-queue-type": "quorum", **arguments})
        bus = start(vhost.url)
        for n in range(_ALL):
            bus.publish(queue, n)
        bus.flush(60)
        take_and_die(peer(vhost.url), _RETURNED)
        wait_until(lambda: vhost.queues()["q"]["consumers"] == 0)
        return queue

    return fill


class HeldUp:
    """A keyed subscription whose first call waits, so that it fetches only a few events."""

    def __init__(self, start, proxy, queue, **options):
        self.bus = start(proxy.url)
        self.inbox, self.release = Inbox(), threading.Event()
        self._proxy = proxy
        self.bus.subscribe(queue, self._handle, key=lambda _: 0, **options)
        self.inbox.wait(1)

    def _handle(self, event):
        self.inbox(event)
        assert self.release.wait(60)

    def counter(self, name):
        (subscription,) = self.bus.status().subscriptions.values()
        return subscription.counters[name]

    def lose_its_link(self):
        received = self.counter("received")
        self._proxy.cut()
        wait_until(lambda: self.counter("received") > received, 30, self.bus.status)

    def finish(self):
        """The events in the order of their first calls."""
        self.release.set()
        wait_until(lambda: len(set(self.inbox.data)) == _ALL, 60, self.bus.status)
        return list(dict.fromkeys(self.inbox.data))


@pytest.fixture
def proxy(vhost):
    with Proxy(vhost.url) as proxy:
        yield proxy


@pytest.mark.parametrize("losses", [1, 3])
@pytest.mark.parametrize("declare", [True, False])
def test_a_channel_that_is_lost_before_it_has_fetched_all_returned_events(
    start, proxy, backlog, losses, declare
):
    queue = backlog()
    held = HeldUp(start, proxy, queue if declare else Queue("q", declare=False))
    for _ in range(losses):
        held.lose_its_link()
    assert held.finish() == list(range(_ALL))


def test_returned_events_are_fetched_all_at_once_only_after_such_a_loss(
    vhost, start, proxy, backlog
):
    """To hold them all may take longer than `consumer_timeout`."""
    held = HeldUp(start, proxy, backlog())
    wait_until(lambda: 0 < vhost.queues()["q"]["messages_unacknowledged"] < 100)
    assert held.counter("received") < 100
    assert held.finish() == list(range(_ALL))


def test_a_given_prefetch_is_never_exceeded(start, proxy, backlog):
    held = HeldUp(start, proxy, backlog(), prefetch=5)
    wait_until(lambda: held.counter("received") == 5)
    held.lose_its_link()
    wait_until(lambda: held.counter("received") == 10)
    assert len(held.finish()) == _ALL


def test_a_window_that_cannot_grow_does_not_wait_for_the_rest(start, proxy, backlog):
    held = HeldUp(start, proxy, backlog(x_single_active_consumer=True))
    held.lose_its_link()
    assert len(held.finish()) == _ALL

"""A quorum queue hands out returned events in the order of their return. Keys keep theirs."""

import threading

import pytest

from eventbus import Broker, Queue
from tests.amqp.helpers import Inbox
from tests.amqp.stand_in import ForbiddenLookups
from tests.support import Proxy, wait_until

_RETURNED, _ALL = 400, 500
_WINDOW = 16


def take_and_die(channel, count):
    """Leave these many events returned, as a killed member does."""
    taken = []
    channel.basic_qos(prefetch_count=count)
    channel.basic_consume("q", lambda *delivery: taken.append(delivery))
    wait_until(lambda: channel.connection.process_data_events(0.05) or len(taken) == count)
    channel.close()


@pytest.fixture
def backlog(vhost, start, peer, member):
    """`backlog()` fills a quorum queue, of which a killed member has held the first events.

    The bus `member` has consumed the queue before, and left nothing unfetched.
    """

    def fill(returned=_RETURNED, **arguments):
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        queue = Queue("q", arguments={"x-queue-type": "quorum", **arguments})
        bus, channel = start(vhost.url), peer(vhost.url)
        with member.subscribe(queue, earlier := Inbox(), key=lambda _: 0):
            member.publish(queue, "earlier")
            earlier.wait(1)
        for n in range(_ALL):
            bus.publish(queue, n)
        bus.flush(60)
        if returned:
            take_and_die(peer(vhost.url), returned)
        wait_until(lambda: channel.queue_declare("q", passive=True).method.message_count == _ALL)
        return queue

    return fill


class HeldUp:
    """A keyed subscription whose first call waits, so that it asks for only a few events."""

    def __init__(self, bus, proxy, queue, **options):
        self.bus, self.inbox, self.release = bus, Inbox(), threading.Event()
        self._proxy = proxy
        self.subscription = bus.subscribe(queue, self._handle, key=lambda _: 0, **options)
        self.inbox.wait(1)

    def _handle(self, event):
        self.inbox(event)
        assert self.release.wait(60)

    @property
    def received(self):
        (subscription,) = self.bus.status().subscriptions.values()
        return subscription.counters["received"]

    def lose_its_link(self, after):
        """Cut the link once it has brought this many events in all."""
        self.wait_for(after)
        self._proxy.cut()

    def wait_for(self, count):
        wait_until(lambda: self.received >= count, 30, self.bus.status)
        return self.received

    def finish(self):
        """The events in the order of their first calls."""
        self.release.set()
        wait_until(lambda: len(set(self.inbox.data)) == _ALL, 60, self.bus.status)
        return list(dict.fromkeys(self.inbox.data))


@pytest.fixture
def proxy(vhost):
    with Proxy(vhost.url) as proxy:
        yield proxy


@pytest.fixture
def member(start, proxy):
    return start(proxy.url)


@pytest.fixture
def held_up(member, proxy):
    return lambda queue, **options: HeldUp(member, proxy, queue, **options)


def test_a_process_that_dies_before_it_has_fetched_all_returned_events(vhost, start, peer, backlog):
    queue, inbox = backlog(), Inbox()
    take_and_die(peer(vhost.url), _WINDOW)
    start(vhost.url).subscribe(queue, inbox, key=lambda _: 0)
    assert inbox.wait(_ALL, 60).data == list(range(_ALL))


def test_a_new_process_does_not_gather_in_a_crash_loop(vhost, start, peer, proxy, backlog):
    """All that it fetched would pass a `delivery-limit` policy of 3 at its next crash."""
    queue = backlog()
    for _ in range(2):
        take_and_die(peer(vhost.url), _RETURNED)
    held = HeldUp(start(proxy.url), proxy, queue)
    assert held.wait_for(_WINDOW) == _WINDOW
    assert held.finish() == list(range(_ALL))


def test_gathering_ends_on_a_queue_that_may_not_be_counted(vhost, start, backlog, caplog):
    queue, inbox = backlog(_ALL), Inbox()
    with ForbiddenLookups(vhost, "q") as broker:
        bus = start(Broker(broker.url, topology="assume", queue_type="quorum"))
        bus.subscribe(queue, inbox, key=lambda _: 0)
        wait_until(lambda: len(set(inbox.data)) == _ALL, 30, bus.status)
        assert caplog.text.count("The broker closed its channel") == 1


@pytest.mark.parametrize("losses", [1, 3])
def test_a_channel_that_is_lost_before_it_has_fetched_all_returned_events(held_up, backlog, losses):
    held = held_up(backlog())
    received = _WINDOW
    for _ in range(losses):
        held.lose_its_link(received)
        received = held.wait_for(received + _RETURNED)
    assert held.finish() == list(range(_ALL))


def test_the_queue_may_have_nothing_but_returned_events(held_up, backlog):
    held = held_up(backlog(_ALL))
    held.lose_its_link(_WINDOW)
    held.wait_for(_WINDOW + _ALL)
    assert held.finish() == list(range(_ALL))


def test_a_pause_does_not_lose_the_order(held_up, backlog):
    held = held_up(backlog())
    held.wait_for(_WINDOW)
    held.subscription.pause()
    held.lose_its_link(_WINDOW)
    held.subscription.resume()
    held.wait_for(_WINDOW + _RETURNED)
    assert held.finish() == list(range(_ALL))


@pytest.mark.parametrize(
    ("returned", "options", "window"),
    [
        pytest.param(0, {}, _WINDOW, id="all were fetched"),
        pytest.param(_RETURNED, {"prefetch": 5}, 5, id="a given prefetch"),
    ],
)
def test_losses_do_not_widen_the_window(held_up, backlog, returned, options, window):
    held = held_up(backlog(returned), **options)
    for losses in range(1, 5):
        held.lose_its_link(losses * window)
    assert held.wait_for(5 * window) == 5 * window
    assert len(held.finish()) == _ALL


def test_gathering_does_not_use_up_the_delivery_limit(held_up, backlog):
    held = held_up(backlog(x_delivery_limit=2))
    for losses in range(1, 4):
        held.lose_its_link(losses * _WINDOW)
    assert held.wait_for(4 * _WINDOW) == 4 * _WINDOW
    assert len(held.finish()) == _ALL


def test_two_members_on_one_bus_share_the_returned_events(start, vhost, backlog):
    bus, queue, inbox = start(vhost.url), backlog(), Inbox()
    for _ in range(2):
        bus.subscribe(queue, inbox, key=lambda event: event.data)
    inbox.wait(_ALL, 60)
    assert [one.counters["reconnects"] for one in bus.status().connections.values()] == [0, 0]


def test_a_window_that_cannot_grow_does_not_wait_for_the_rest(held_up, backlog):
    held = held_up(backlog(x_single_active_consumer=True))
    held.lose_its_link(1)
    assert len(held.finish()) == _ALL


def test_order_is_kept_past_half_of_the_usual_delivery_limit(held_up, backlog, vhost, peer):
    queue = backlog()
    for _ in range(10):
        take_and_die(peer(vhost.url), _RETURNED)
    held = held_up(queue)
    held.lose_its_link(_WINDOW)
    held.wait_for(_WINDOW + 1)
    assert held.finish() == list(range(_ALL))

"""The prefetch window grows and shrinks, keeps order, and stays with a single active consumer."""

import threading

import pytest

from actors.subscription.flow_control import FlowControl
from eventbus import Broker, Bus, ConfigError, Group, Queue
from eventbus.transports.amqp._window import Window
from tests.amqp.helpers import Inbox, fetch, listen, says
from tests.support import wait_until

both_types = pytest.mark.parametrize("queue_type", ["classic", "quorum"])


def theirs(channel, queue_type, **arguments):
    """A queue that another client has declared."""
    arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
    channel.queue_declare("q", durable=True, arguments={"x-queue-type": queue_type, **arguments})
    return Queue("q", declare=False)


def fill(bus, address, values):
    for value in values:
        bus.publish(address, value)
    bus.flush(60)


@pytest.fixture
def windows(monkeypatch):
    """The latest `Window` of each queue."""
    found, init = {}, Window.__init__

    def note(window, *arguments):
        init(window, *arguments)
        found[window._queue] = window

    monkeypatch.setattr(Window, "__init__", note)
    return found


@pytest.mark.parametrize("declared", [True, False])
def test_keys_keep_their_order_on_a_quorum_queue_through_clean_ends(vhost, start, peer, declared):
    broker = Broker(vhost.url, queue_type="quorum" if declared else "classic")
    queue = Queue("q") if declared else theirs(peer(vhost.url), "quorum")
    bus, firsts = start(broker), {}
    fill(bus, queue, range(2500))

    def take(count, bus, **options):
        def handle(event):
            firsts.setdefault(event.data)
            if len(firsts) >= goal:
                subscribed.wait(20)
                subscription.pause()

        goal, subscribed = len(firsts) + count, threading.Event()
        subscription = bus.subscribe(queue, handle, key=lambda _: 0, **options)
        subscribed.set()
        wait_until(lambda: len(firsts) >= goal, 90, bus.status)
        return subscription

    # After a long run, more goes back than the first window of a short one takes.
    for count in (400, 3, 3, 300, 1):
        take(count, bus).unsubscribe()
        with Bus(broker) as other:
            take(2, other)
    take(2500 - len(firsts), bus)
    assert list(firsts) == list(range(2500))


@both_types
@pytest.mark.parametrize("declared", [True, False])
def test_a_single_active_consumer_stays_while_its_window_changes(
    vhost, start, peer, queue_type, declared
):
    if declared:
        queue = Queue("q", arguments={"x-single-active-consumer": True, "x-queue-type": queue_type})
    else:
        queue = theirs(peer(vhost.url), queue_type, x_single_active_consumer=True)
    bus, active = start(vhost.url), Inbox()
    subscription = bus.subscribe(queue, active)
    subscription.wait_ready(20)
    standby = listen(start(vhost.url), queue)
    for workers, values in ((1, range(200)), (20, range(200, 300)), (1, range(300, 400))):
        subscription.resize(workers)
        fill(bus, queue, values)
        wait_until(lambda: len(active) + len(standby) >= values.stop, 30)  # noqa: B023
    assert (sorted(active.data), standby.data) == (list(range(400)), [])
    subscription.unsubscribe()
    fill(bus, queue, [400])
    assert standby.wait(1).data == [400]


@pytest.mark.slow
def test_a_blocked_key_that_fills_a_fixed_window_is_a_stall(vhost4, start):
    bus, release = start(vhost4.url), threading.Event()
    queue = Queue("q", arguments={"x-single-active-consumer": True})
    bus.subscribe(queue, lambda _: release.wait(30), key=lambda _: 0, workers=2)
    fill(bus, queue, range(150))
    says(bus, "blocked key")
    release.set()


@both_types
@pytest.mark.parametrize("declared", [True, False])
def test_the_window_grows_behind_a_blocked_key(vhost, start, peer, queue_type, declared):
    bus = start(Broker(vhost.url, queue_type=queue_type if declared else "classic"))
    queue = Queue("q") if declared else theirs(peer(vhost.url), queue_type)
    release, inbox = threading.Event(), Inbox()

    def handle(event):
        if event.data < 0:
            release.set()
        release.wait(60)
        inbox(event)

    bus.subscribe(queue, handle, key=lambda event: event.data < 0, workers=2).wait_ready(20)
    fill(bus, queue, [*range(1500), -1])
    assert [n for n in inbox.wait(1501, 30).data if n >= 0] == list(range(1500))


def test_the_window_grows_behind_a_blocked_key_after_another_has_recovered(vhost4, start):
    bus, inbox, gates = start(vhost4.url), Inbox(), {key: threading.Event() for key in "ab"}

    def handle(event):
        if event.data in gates:
            gates[event.data].wait(60)
        inbox(event)

    bus.subscribe(Queue("q"), handle, key=lambda event: event.data, workers=4).wait_ready(20)
    fill(bus, Queue("q"), "baa" * 140)
    wait_until(lambda: bus.status().subscriptions["q"].counters["received"] == 420)
    gates["b"].set()
    inbox.wait(140)
    fill(bus, Queue("q"), "a" * 1000 + "c")
    try:
        assert inbox.wait(141, 30).data[-1] == "c"
    finally:
        gates["a"].set()


@pytest.mark.parametrize("declared", [True, False])
def test_a_single_active_consumer_may_gather_many_before_it_acks(vhost4, start, peer, declared):
    if declared:
        queue = Queue("q", arguments={"x-single-active-consumer": True})
    else:
        queue = theirs(peer(vhost4.url), "quorum", x_single_active_consumer=True)
    bus, inbox = start(vhost4.url), Inbox()
    fill(bus, queue, range(600))
    bus.subscribe(queue, inbox, settle="manual")
    assert inbox.wait(600, 30).data == list(range(600))


def test_a_paused_keyed_member_takes_no_more_from_a_queue_of_others(vhost4, start, peer):
    queue, bus, held = theirs(peer(vhost4.url), "classic"), start(vhost4.url), Inbox()
    subscription = bus.subscribe(queue, held, key=lambda _: 0, settle="manual")
    fill(bus, queue, [0])
    held.wait(1)
    subscription.pause()
    wait_until(lambda: not vhost4.consumers())
    other = listen(start(vhost4.url), queue)
    fill(bus, queue, range(1, 41))
    assert other.wait(40).data == list(range(1, 41))


def test_a_queue_of_others_is_watched_with_no_reconnect(vhost4, start, peer):
    bus = start(vhost4.url)
    listen(bus, theirs(peer(vhost4.url), "classic"))
    listen(bus, "a", group="g")
    vhost4.delete_queue("g.dead")
    wait_until(lambda: "g.dead" in vhost4.queues())
    assert not any(one.counters["reconnects"] for one in bus.status().connections.values())


@both_types
def test_a_wide_window_shrinks_though_it_is_not_full(vhost, start, queue_type):
    bus, release, inbox = (
        start(Broker(vhost.url, queue_type=queue_type)),
        threading.Event(),
        Inbox(),
    )
    bus.subscribe(Queue("q"), lambda event: (event.data >= 0 or release.wait(30), inbox(event)))
    fill(bus, Queue("q"), range(1000))
    inbox.wait(1000)
    fill(bus, Queue("q"), [-1] * 20)
    # Any change of the window leaves the queue without a consumer for a moment.
    wait_until(lambda: not any(vhost.consumers() for _ in range(3)))
    fill(bus, Queue("q"), range(30))
    wait_until(lambda: vhost.queues()["q"]["messages_ready"] >= 30)
    release.set()
    assert inbox.wait(1050).data[1000:] == [-1] * 20 + list(range(30))


def test_with_keys_a_quorum_consumer_is_not_cancelled_before_it_is_full(
    vhost4, start, windows, monkeypatch
):
    size, grants, on_counted = 200, [], Window._on_counted

    def note_grant(window, *counts):
        on_counted(window, *counts)
        grants.append(window.granted)

    monkeypatch.setattr(FlowControl, "window", lambda *_: size)
    monkeypatch.setattr(Window, "_on_counted", note_grant)
    bus = start(Broker(vhost4.url, queue_type="quorum"))
    held = listen(bus, Queue("q"), key=lambda event: event.data, settle="manual")
    fill(bus, Queue("q"), range(79))
    held.wait(79)
    size = 16
    fill(bus, Queue("q"), [79])  # The subscription sizes its window as it takes this one.
    wait_until(lambda: len(grants) >= 2 or 0 in grants, 20, bus.status)
    assert (windows["q"].size, grants[:2]) == (16, [200, 200])
    fill(bus, Queue("q"), range(80, 210))
    wait_until(lambda: not windows["q"].granted, 20, bus.status)
    assert held.wait(200).data == list(range(200))


def test_refills_end_while_a_quorum_queue_still_takes_all_back_in_order(
    vhost, start, proxy, peer, windows, monkeypatch
):
    """Each refill leaves a cancelled consumer that holds events. Past 32, their order is lost."""
    size, acked, total = 100, 150, 600
    monkeypatch.setattr(FlowControl, "window", lambda *_: size)
    monkeypatch.setattr("eventbus.transports.amqp._window._MOST_EXCESS", 2)
    link, other = proxy(vhost.url), peer(vhost.url)
    bus = start(Broker(link.url, queue_type="quorum"))
    held = listen(bus, Queue("q"), key=lambda event: event.data, settle="manual")
    fill(bus, Queue("q"), range(total))
    held.wait(size)
    size, window = 200, windows["q"]

    def is_full_again(gone):
        unsettled = len(window._unsettled)
        return size <= unsettled == len(held) - gone and window._full and not window._busy

    for n in range(acked):
        held[n].ack()
        wait_until(lambda: is_full_again(n + 1), 20, bus.status)  # noqa: B023
    assert 10 < len(window._unsettled.holders()) <= 32
    link.refuse()
    link.cut()
    wait_until(lambda: not other.queue_declare("q", passive=True).method.consumer_count)
    waiting = other.queue_declare("q", passive=True).method.message_count
    order = [int(fetch(other, "q")[2]) for _ in range(waiting)]
    # The last acks may have been lost with the link.
    assert [n for n in order if n >= acked] == list(range(acked, total))


@both_types
def test_a_member_that_joins_gets_a_share_of_slow_jobs(vhost, start, queue_type):
    broker, release, quick = Broker(vhost.url, queue_type=queue_type), threading.Event(), Inbox()
    bus = start(broker)
    bus.subscribe("a", lambda e: quick(e) if e.data >= 0 else release.wait(30), group="g")
    fill(bus, "a", range(1000))
    quick.wait(1000)
    fill(bus, "a", [-1] * 20)
    try:
        listen(start(broker), Group("g", "a")).wait(10)
    finally:
        release.set()


@pytest.mark.parametrize("declared", [True, False])
def test_a_nack_does_not_count_towards_a_delivery_limit(vhost, start, peer, declared):
    limit = {"x-queue-type": "quorum", "x-delivery-limit": 20}
    other = peer(vhost.url)
    queue = Queue("q", arguments=limit) if declared else theirs(other, "quorum", **limit)
    bus, inbox = start(vhost.url), Inbox()

    def handle(event):
        inbox(event)
        event.nack() if len(inbox) < 30 else event.ack()

    bus.subscribe(queue, handle, settle="manual").wait_ready(20)
    bus.publish(queue, 1)
    assert {event.attempt for event in inbox.wait(30)} == {1}


def test_a_stream_is_refused_at_the_call():
    stream = Queue("q", arguments={"x-queue-type": "stream"})
    with pytest.raises(ConfigError, match="cannot consume streams"):
        Bus("amqp://localhost").subscribe(stream, print)


@pytest.mark.parametrize("declare", [True, False])
def test_an_existing_stream_is_refused(vhost, start, peer, declare):
    theirs(peer(vhost.url), "stream")
    bus = start(vhost.url)
    bus.subscribe(Queue("q", declare=declare), print)
    says(bus, "cannot consume streams")
    assert not bus.status().ready and not vhost.consumers()


@both_types
def test_little_is_fetched_beside_a_full_window_that_drains_slowly(vhost4, start, queue_type):
    bus, turns = start(Broker(vhost4.url, queue_type=queue_type)), threading.Semaphore(0)
    fill(bus, Queue("q"), range(24_000))
    subscription = bus.subscribe(Queue("q"), lambda _: turns.acquire(), key=lambda _: 0, workers=2)

    def in_flight_after_a_call():
        turns.release()
        return bus.status().subscriptions[subscription.name].counters["in_flight"]

    try:
        wait_until(lambda: in_flight_after_a_call() > 11_000, 60, bus.status)
        assert max(one["prefetch_count"] for one in vhost4.consumers()) < 8000
    finally:
        subscription.pause()
        turns.release(24_000)

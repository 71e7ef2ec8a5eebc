"""A subscription listens on all brokers, and handles the copies of an event once."""

import threading

import pytest

from eventbus import ConfigError, Group, Queue, Retry
from tests.multi.helpers import LONG, count, data, listen, take_away
from tests.support import wait_until


def fail_once(event):
    if event.attempt == 1:
        raise ValueError("not yet")


def test_events_from_each_broker_alone_are_heard(start, urls):
    events = listen(start(urls), "orders.*")
    for n, url in enumerate(urls):
        start(url).publish("orders.new", n)
    assert sorted(data(events, 2)) == [0, 1]


@pytest.mark.parametrize(
    ("target", "source"),
    [("orders", "orders"), ("orders", Group("orders", "orders")), (Queue("orders"),) * 2],
    ids=["transient", "group", "queue"],
)
def test_copies_are_handled_once_in_order_and_all_are_acked(start, urls, target, source):
    bus = start(urls)
    events = listen(bus, source)
    for n in range(300):
        bus.publish(target, n)
    wait_until(lambda: count(bus, "orders", "duplicates") == 300, LONG, bus.status)
    assert data(events, 300) == list(range(300))
    bus.stop()
    for url in urls:
        left = listen(alone := start(url), source)
        alone.publish(target, "end")
        assert data(left, 1) == ["end"]


def test_a_copy_waits_while_another_copy_is_being_handled(start, urls):
    bus, gate = start(urls), threading.Event()
    events = listen(bus, "orders", lambda _: gate.wait(LONG), workers=4, group="billing")
    bus.publish("orders", 7)
    wait_until(lambda: count(bus, "billing", "received") == 2, LONG)
    assert count(bus, "billing", "duplicates") == 0
    gate.set()
    wait_until(lambda: count(bus, "billing", "duplicates") == 1, LONG)
    assert data(events, 1) == [7]


def test_a_copy_that_comes_late_is_not_handled(start, urls, links):
    bus = start(urls)
    events = listen(bus, "orders", group="billing")
    take_away(bus, links[0])
    bus.publish("orders", 7)
    assert data(events, 1) == [7]
    links[0].accept()
    wait_until(lambda: count(bus, "billing", "duplicates") == 1, LONG, bus.status)
    assert data(events, 1) == [7]


@pytest.mark.parametrize("delay", [0.01, 0.5], ids=["in memory", "parked"])
@pytest.mark.parametrize("stored", [False, True], ids=["no store", "store"])
def test_a_retry_is_not_taken_for_a_copy(start, urls, delay, stored, tmp_path):
    bus = start(urls, store=tmp_path / "events.db" if stored else None)
    events = listen(bus, "orders", fail_once, group="billing", retry=Retry(delay=delay))
    for n in range(20):
        bus.publish("orders", n)
    data(events, 40)
    bus.wait_idle(LONG)
    assert sorted((e.data, e.attempt) for e in events) == [
        (n, a) for n in range(20) for a in (1, 2)
    ]


@pytest.mark.parametrize("group", [None, "orders"], ids=["transient", "group"])
def test_a_failure_is_one_dead_letter_and_its_replay_is_handled(start, urls, group):
    bus, well = start(urls), threading.Event()
    events = listen(bus, "orders", lambda _: well.is_set() or 1 / 0, group=group)
    for n, publisher in enumerate((bus, start(urls[0]), start(urls[1]))):
        publisher.publish("orders", n)
    data(events, 3)
    bus.wait_idle(LONG)
    assert sorted(letter.event.data for letter in bus.dead_letters("orders")) == [0, 1, 2]
    well.set()
    assert bus.replay("orders") == 3
    assert sorted(data(events, 6)[3:]) == [0, 1, 2]
    assert bus.dead_letters("orders") == []


def test_a_nacked_event_comes_again_once(start, urls):
    bus = start(urls)
    events = listen(bus, "orders", lambda e: len(events) > 1 or e.nack(), group="billing")
    bus.publish("orders", 7)
    wait_until(lambda: count(bus, "billing", "duplicates") == 1, LONG, bus.status)
    bus.wait_idle(LONG)
    assert data(events, 2) == [7, 7]


def test_cut_links_lose_nothing_and_repeat_nothing(start, urls, links):
    bus = start(urls, confirm="any")
    events = listen(bus, "orders", group="billing")
    for n in range(1200):
        receipt = bus.publish("orders", n)
        if n % 200 == 100:
            receipt.wait(LONG)
            links[n // 200 % 2].cut()
    wait_until(lambda: len({event.data for event in events[:]}) == 1200, LONG, bus.status)
    wait_until(lambda: count(bus, "billing", "duplicates") >= 1200, LONG, bus.status)
    assert len(events) == 1200


def test_mqtt_311_needs_cloudevents_to_tell_copies_apart(start, urls):
    mixed = [urls[0], f"{urls[1]}?mqtt_version=3.1.1"]
    with pytest.raises(ConfigError, match="cloudevents"):
        start(mixed).subscribe("orders", print)
    bus = start(mixed, codec="cloudevents")
    events = listen(bus, "orders")
    bus.publish("orders", 7)
    wait_until(lambda: count(bus, "orders", "duplicates") == 1, LONG, bus.status)
    assert data(events, 1) == [7]

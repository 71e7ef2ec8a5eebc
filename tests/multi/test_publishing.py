"""Events go to all brokers, and `confirm` says how many must answer."""

import time

import pytest

from eventbus import ConfigError, Exchange, Full, Group, Unroutable, Unsent
from tests.multi.helpers import LONG, data, listen, take_away
from tests.support import wait_until

each_broker = pytest.mark.parametrize("away", [0, 1], ids=["rabbitmq", "mosquitto"])


def test_every_broker_gets_the_same_event(start, urls):
    heard = [listen(start(url), "orders.*") for url in urls]
    receipt = start(urls).publish("orders.new", 7, headers={"n": 1})
    receipt.wait(LONG)
    for events in heard:
        assert data(events, 1) == [7]
        assert (events[0].id, events[0].headers["n"]) == (receipt.id, 1)


@each_broker
def test_under_all_a_receipt_waits_for_the_broker_that_is_away(start, urls, links, away):
    bus, heard = start(urls), listen(start(urls[1 - away]), "orders")
    bus.wait_ready(LONG)
    take_away(bus, links[away])
    receipt = bus.publish("orders", 7)
    assert data(heard, 1) == [7]
    with pytest.raises(TimeoutError):
        bus.flush(0.1)
    assert (receipt.done, bus.status().pending) == (False, 1)
    links[away].accept()
    receipt.wait(LONG)


@each_broker
def test_under_any_one_broker_is_enough_and_the_other_catches_up(start, urls, links, away):
    bus = start(urls, confirm="any")
    bus.declare(Group("audit", "orders"))
    bus.wait_ready(LONG)
    take_away(bus, links[away])
    for n in range(5):
        bus.publish("orders", n).wait(LONG)
    bus.flush(LONG)
    assert bus.status().pending == 0
    links[away].accept()
    assert data(listen(start(urls[away]), "orders", group="audit"), 5) == [0, 1, 2, 3, 4]


def test_under_any_a_broker_that_never_came_holds_up_nothing(start, urls, links):
    links[0].refuse()
    bus, events = start(urls, confirm="any"), []
    bus.subscribe("orders", events.append, group="billing")
    bus.publish("orders", 7).wait(LONG)
    assert data(events, 1) == [7]
    bus.wait_idle(LONG)
    began = time.monotonic()
    bus.stop(LONG)
    assert time.monotonic() - began < LONG / 2


@pytest.mark.parametrize("fault", ["cut", "silent"])
def test_under_any_an_absent_brokers_full_backlog_is_shed(start, urls, links, fault):
    bus, heard = start(urls, confirm="any", max_pending=50), listen(start(urls[1]), "orders")
    bus.wait_ready(LONG)
    if fault == "cut":
        take_away(bus, links[0])
    else:
        links[0].silence()
    for n in range(1500):
        bus.publish("orders", n, timeout=10)
    assert data(heard, 1500) == list(range(1500))
    absent, present = (bus.status().connections[f"{n}/out"].counters for n in ("broker", "broker2"))
    most = 50 if fault == "cut" else 50 + 1000  # What is on the wire cannot be taken back.
    assert absent["pending"] <= most and absent["shed"] >= 1500 - most
    assert not present.get("shed")


def test_under_any_a_broker_that_is_only_slower_misses_nothing(start, urls, links):
    bus = start(urls, confirm="any", max_pending=1200)
    bus.declare(Group("audit", "orders"))
    bus.wait_ready(LONG)
    links[0].delay(0.05)
    for n in range(4000):
        bus.publish("orders", n)
    assert not bus.status().connections["broker/out"].counters.get("shed")
    links[0].delay(0)
    assert data(listen(start(urls[0]), "orders", group="audit"), 4000) == list(range(4000))


def test_under_any_nothing_is_shed_that_no_broker_has(start, urls, links):
    for link in links:
        link.refuse()
    bus, events = start(urls, confirm="any", max_pending=20), []
    bus.subscribe("orders", events.append)
    for n in range(20):
        bus.publish("orders", n)
    with pytest.raises(Full):
        bus.publish("orders", "refused", timeout=0.3)
    links[1].accept()
    assert data(events, 20) == list(range(20))


def test_under_all_an_event_without_room_on_one_broker_goes_to_none(start, urls, links):
    bus, heard = start(urls, max_pending=5), listen(start(urls[0]), "orders")
    bus.wait_ready(LONG)
    take_away(bus, links[1])
    for n in range(5):
        bus.publish("orders", n)
    with pytest.raises(Full):
        bus.publish("orders", "refused", timeout=0.1)
    links[1].accept()
    bus.publish("orders", 5)
    assert data(heard, 6) == [0, 1, 2, 3, 4, 5]


def test_stop_names_once_each_event_that_is_not_safe(start, urls, links):
    for link in links:
        link.refuse()
    bus = start(urls)
    for n in range(3):
        bus.publish("orders", n)
    with pytest.raises(Unsent) as raised:
        bus.stop(0.1)
    assert [event.data for event in raised.value.events] == [0, 1, 2]


def test_mandatory_needs_a_listener_on_as_many_brokers_as_must_confirm(start, urls):
    listen(start(urls[1]), "orders")
    lenient = start(urls, confirm="any")
    lenient.publish("orders", mandatory=True).wait(LONG)
    for bus, topic in ((start(urls), "orders"), (lenient, "void")):
        with pytest.raises(Unroutable):
            bus.publish(topic, mandatory=True).wait(LONG)


def test_what_one_broker_cannot_do_is_refused_for_all(start, urls):
    bus = start(urls)
    events = listen(bus, "orders")
    with pytest.raises(ConfigError, match="retain"):
        bus.publish("orders", "refused", retain=True)
    with pytest.raises(ConfigError, match="no exchanges"):
        bus.publish(Exchange("amq.fanout", "fanout"))
    with pytest.raises(ConfigError, match="limit"):
        bus.subscribe("orders", print, limit=5)
    bus.publish("orders", "plain")
    assert data(events, 1) == ["plain"]


def test_a_store_keeps_each_brokers_backlog_for_the_next_run(start, urls, links, tmp_path):
    first = start(urls, store=tmp_path / "events.db")
    first.declare(Group("audit", "orders"))
    first.wait_ready(LONG)
    take_away(first, links[1])
    for n in range(3):
        first.publish("orders", n).wait(LONG)
    wait_until(lambda: first.status().connections["broker/out"].counters["pending"] == 0, LONG)
    first.stop(0.2)
    links[1].accept()
    second = start(urls, store=tmp_path / "events.db")
    second.publish("orders", 3)
    second.flush(LONG)
    for url in urls:
        assert data(listen(start(url), "orders", group="audit"), 4) == [0, 1, 2, 3]


@each_broker
def test_status_shows_each_broker(start, urls, links, away):
    bus = start(urls)
    listen(bus, "orders")
    bus.wait_ready(LONG)
    take_away(bus, links[away])
    gone, there = (f"{name}/out" for name in ("broker", "broker2")[:: -1 if away else 1])
    wait_until(lambda: not bus.status().connections[gone].ready, LONG)
    wait_until(lambda: not bus.status().subscriptions["orders"].ready, LONG)
    assert bus.status().connections[there].ready and bus.status().live
    links[away].accept()
    bus.wait_ready(LONG)

"""A source that may keep no dead letters keeps the events that cannot be forwarded."""

import pytest

from eventbus import Bus, Forwarder, Queue
from tests.bridges.conftest import PATIENCE, amqp1, collect, counters, data, east
from tests.support import wait_until

LOOPED = {"eventbus-path": ",".join("x" * 16)}


def filled(url, events, headers=None):
    with Bus(url) as owner:
        for event in events:
            owner.publish(Queue("theirs"), event, headers=headers)


@pytest.mark.parametrize("protocol", ["amqp", "amqp1"])
def test_a_refused_event_is_held_and_goes_out_when_the_target_takes_it(protocol, vhost4, remote):
    filled(vhost4.url, [1])
    source = Queue("theirs", declare=protocol == "amqp1")
    url = amqp1(vhost4) if protocol == "amqp1" else vhost4.url
    tell = Forwarder("tell", source, "east/news", "out")
    with Bus(url, connectors=[east(remote.url)], forwarders=[tell]) as bus, Bus(remote.url) as far:
        wait_until(lambda: counters(bus, "tell")["failed"], PATIENCE, bus.status)
        status = bus.status()
        assert status.ready
        assert status.forwarders["tell"].message.startswith("running, and holds 1 event that")
        got = collect(far, "news")
        wait_until(lambda: counters(bus, "tell")["forwarded"], PATIENCE, bus.status)
        assert (counters(bus, "tell")["held"], counters(bus, "tell")["failed"]) == (0, 1)
        assert data(wait_until(lambda: got, PATIENCE)) == [1]


def test_a_looped_event_never_goes_on_and_is_still_at_its_source_after_a_stop(vhost4):
    filled(vhost4.url, [1], LOOPED)
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/theirs", declare=False), "in")
    with Bus(connectors=[east(vhost4.url)], forwarders=[fetch]) as bus:
        wait_until(lambda: counters(bus, "fetch")["retried"] >= 3, PATIENCE, bus.status)
        counts = counters(bus, "fetch")
        assert (counts["forwarded"], counts["looped"], counts["held"]) == (0, 1, 1)
    with Bus(vhost4.url) as owner:
        got = collect(owner, Queue("theirs"))
        assert data(wait_until(lambda: got, PATIENCE)) == [1]


def test_a_forwarder_that_holds_all_it_may_take_is_not_ready(vhost4):
    filled(vhost4.url, range(1001), LOOPED)
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/theirs", declare=False), "in")
    with Bus(connectors=[east(vhost4.url)], forwarders=[fetch]) as bus:
        wait_until(lambda: counters(bus, "fetch")["held"] == 1000, PATIENCE, bus.status)
        status = bus.status()
    assert not (status.ready or status.forwarders["fetch"].ready)
    assert "forwarder fetch: takes no more, as it holds 1,000 events" in status.message


def test_a_connector_that_moves_to_a_protocol_with_no_dead_letters_begins_to_hold(vhost4):
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/theirs"), "in")
    with Bus(connectors=[east(vhost4.url)], forwarders=[fetch]) as bus:
        bus.wait_ready(PATIENCE)
        bus.configure(connectors=[east(amqp1(vhost4))])
        filled(vhost4.url, [1], LOOPED)
        wait_until(lambda: counters(bus, "fetch")["held"], PATIENCE, bus.status)

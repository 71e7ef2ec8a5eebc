"""Changing connectors and forwarders in a running bus, and what its status says of them."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventbus import Address, Bus, ConfigError, Connector, Forwarder, Group, Queue
from tests.bridges.conftest import TIMEOUT, collect, counters, data, east
from tests.support import free_port, wait_until

SHIP = Forwarder("ship", Queue("jobs"), Queue("east/work"), "out")


def test_changes_under_load_lose_nothing_and_leave_the_rest_connected(new_mosquitto, proxy):
    first, second = new_mosquitto(), new_mosquitto()
    steady = proxy(new_mosquitto().url)
    west, done = east(steady.url, "west"), threading.Event()
    north = Forwarder("ship", Queue("jobs"), Queue("north/work"), "out")

    def load():
        n = 0
        while not done.is_set():
            bus.publish(Queue("jobs"), n)
            n += 1
        return n

    with (
        Bus(first.url) as one,
        Bus(second.url) as two,
        Bus(connectors=[west]) as bus,
        ThreadPoolExecutor() as pool,
    ):
        here, there = collect(one, Queue("work")), collect(two, Queue("work"))
        bus.wait_ready(TIMEOUT)
        accepted, sent = steady.accepted, pool.submit(load)
        try:
            for connector, forwarder, got in [
                (east(first.url), SHIP, here),
                (east(second.url), SHIP, there),
                (east(first.url, "north"), north, here),
                (east(second.url), SHIP, there),
            ]:
                wanted = len(got) + 1500
                bus.configure(connectors=[west, connector], forwarders=[forwarder])
                wait_until(lambda: len(got) > wanted, TIMEOUT, bus.status)  # noqa: B023
        finally:
            done.set()
        total = sent.result(TIMEOUT)
        wait_until(lambda: len(set(data(here + there))) == total, TIMEOUT, bus.status)
        bus.configure(connectors=[west], forwarders=[])
        status = bus.status()
        assert (status.ready, set(status.connectors), set(status.forwarders)) == (
            True,
            {"west"},
            set(),
        )
        assert set(status.connections) == {"west/out", "local/in"}
        assert steady.accepted == accepted


def test_a_bad_set_changes_nothing(remote):
    with Bus(connectors=[east(remote.url)], forwarders=[SHIP]) as bus:
        limited = Forwarder("other", Queue("more"), Queue("west/work", limit=5), "out")
        with pytest.raises(
            ConfigError, match=r"forwarders\[0\] \(other\): MQTT cannot set a limit"
        ):
            bus.configure(connectors=[east(remote.url, "west")], forwarders=[limited])
        with pytest.raises(ConfigError, match="Add a connector"):
            bus.configure(connectors=[])
        bus.publish(Queue("jobs"), 1)
        wait_until(lambda: counters(bus, "ship")["forwarded"] == 1, TIMEOUT)
        assert set(bus.status().connectors) == {"east"}


def test_pending_events_stop_a_removal_and_follow_a_change(remote):
    with Bus(connectors=[east(f"mqtt://127.0.0.1:{free_port()}")]) as bus, Bus(remote.url) as other:
        got = collect(other, "a")
        receipt = bus.publish("east/a", 1)
        with pytest.raises(ConfigError, match=r"yet to send 1 published event\."):
            bus.configure(connectors=[])
        bus.publish("east/a", 2)
        bus.configure(connectors=[east(remote.url)])
        receipt.wait(TIMEOUT)
        wait_until(lambda: data(got) == [1, 2], TIMEOUT)


def test_a_subscription_stops_a_removal_and_follows_a_change(new_mosquitto):
    first, second = new_mosquitto(), new_mosquitto()
    with Bus(connectors=[east(first.url)]) as bus:
        got = []
        subscription = bus.subscribe("east/a.#", got.append, group="g")
        with pytest.raises(ConfigError, match=r"'g' uses the connector 'east'\. Unsubscribe"):
            bus.configure(connectors=[])
        with pytest.raises(ConfigError, match="outside the addresses"):
            bus.configure(connectors=[Connector("east", first.url, [Address("b", prefix="b")])])
        bus.configure(connectors=[east(second.url)])
        first.kill()
        bus.publish("east/a.b", 1)
        wait_until(lambda: got, TIMEOUT, bus.status)
        assert bus.dead_letters("g") == []
        subscription.unsubscribe()
        bus.configure(connectors=[])
        assert (bus.status().ready, dict(bus.status().connectors)) == (True, {})


def test_a_connector_that_carried_requests_can_be_removed_and_added_again(remote):
    with Bus(connectors=[east(remote.url)]) as bus, Bus(remote.url) as other:
        other.subscribe("double", lambda event: event.data * 2).wait_ready(TIMEOUT)
        for n in (1, 2):
            assert bus.request("east/double", n, TIMEOUT) == 2 * n
            bus.configure(connectors=[])
            assert (bus.status().ready, dict(bus.status().connections)) == (True, {})
            bus.configure(connectors=[east(remote.url)])


def test_removing_an_absent_connector_leaves_its_forwarders_events_at_the_source(remote, proxy):
    link = proxy(remote.url)
    with Bus(connectors=[east(link.url)], forwarders=[SHIP]) as bus:
        bus.wait_ready(TIMEOUT)
        link.silence()
        for n in range(50):
            bus.publish(Queue("jobs"), n)
        wait_until(lambda: bus.status().pending == 50, TIMEOUT)
        link.refuse()
        link.cut()
        wait_until(lambda: not bus.status().ready, TIMEOUT)
        bus.configure(connectors=[], forwarders=[])
        got = collect(bus, Queue("jobs"))
        bus.wait_idle(TIMEOUT)
    assert data(got) == list(range(50))


def test_a_forwarder_may_change_its_groups_pattern(remote):
    def tell(pattern):
        return [Forwarder("tell", Group("g", pattern), "east/#", "out")]

    with Bus(connectors=[east(remote.url)], forwarders=tell("a")) as bus, Bus(remote.url) as other:
        got = collect(other, "#")
        bus.configure(forwarders=tell("b"))
        bus.publish("a", 1)
        bus.publish("b", 2)
        assert data(wait_until(lambda: got, TIMEOUT)) == [2]


def test_status_and_events_tell_of_a_connector_and_its_forwarder(remote, proxy):
    link, told = proxy(remote.url), []
    bus = Bus(connectors=[east(link.url)], forwarders=[SHIP])
    bus.subscribe("$bus.#", lambda event: told.append((event.topic, event.data["name"])))
    assert bus.status().forwarders["ship"].message == "not started"
    with bus:
        wait_until(lambda: ("$bus.forwarder.up", "ship") in told, TIMEOUT)
        assert ("$bus.connector.up", "east") in told
        assert list(bus.status().subscriptions) == ["$bus.#"]
        link.refuse()
        link.cut()
        wait_until(lambda: ("$bus.forwarder.down", "ship") in told, TIMEOUT)
        status = wait_until(lambda: "refused" in str(now := bus.status()) and now, TIMEOUT)
    assert ("$bus.connector.down", "east") in told
    assert not (status.ready or status.connectors["east"].ready or status.forwarders["ship"].ready)
    assert str(link.port) in status.connectors["east"].message
    assert status.forwarders["ship"].message.startswith("connector east: ")
    assert "Forwarder ship: connector east" in str(status)


def test_a_connector_that_carried_requests_can_move_to_a_protocol_without_them(remote):
    with Bus(connectors=[east(remote.url)]) as bus, Bus(remote.url) as other:
        other.subscribe("double", lambda event: event.data * 2).wait_ready(TIMEOUT)
        assert bus.request("east/double", 1, TIMEOUT) == 2
        bus.configure(connectors=[east(f"{remote.url}?mqtt_version=3.1.1")])
        assert set(bus.status().connections) == {"east/out"}
        bus.configure(connectors=[east(remote.url)])
        assert bus.request("east/double", 2, TIMEOUT) == 4


def test_a_request_that_meets_the_removal_of_its_connector_leaves_the_bus_ready(remote):
    class Overtaken:
        """A reply type is looked up after the address is, and before anything is sent."""

        def __hash__(self):
            bus.configure(connectors=[])
            return hash(None)

        def __eq__(self, other):
            return other is None

    with Bus(connectors=[east(remote.url)]) as bus, Bus(remote.url) as other:
        other.subscribe("double", lambda event: event.data * 2).wait_ready(TIMEOUT)
        assert bus.request("east/double", 1, TIMEOUT) == 2
        with pytest.raises(ConfigError, match="'east' was removed"):
            bus.request("east/double", 1, TIMEOUT, reply_type=Overtaken())
        bus.wait_ready(TIMEOUT)


def test_a_forwarder_follows_its_connector_while_another_is_still_leaving(remote, proxy):
    slow = proxy(remote.url)
    west, stuck = east(slow.url, "west"), Forwarder("stuck", Queue("b"), Queue("west/b"), "out")
    old = east(f"{remote.url}?mqtt_version=3.1.1")
    with (
        Bus(connectors=[old, west], forwarders=[SHIP, stuck]) as bus,
        Bus(remote.url) as other,
        ThreadPoolExecutor() as pool,
    ):
        got = collect(other, Queue("work"))
        bus.wait_ready(TIMEOUT)
        slow.silence()
        bus.publish(Queue("b"), 0)
        wait_until(lambda: bus.status().pending, TIMEOUT)
        changed = pool.submit(bus.configure, connectors=[east(remote.url), west], forwarders=[SHIP])
        wait_until(lambda: "stuck" not in bus.status().forwarders, TIMEOUT)
        bus.declare(Queue("c"))  # Waits for the lock that the change holds.
        bus.publish(Queue("jobs"), 1, headers={"a": "b"})
        wait_until(lambda: got, TIMEOUT)
        slow.refuse()
        slow.cut()
        changed.result(TIMEOUT)
    assert got[0].headers.get("a") == "b"


def test_ctrl_c_ends_the_wait_for_a_change_and_not_the_change(remote, proxy):
    slow = proxy(remote.url)
    north = Forwarder("other", Queue("more"), Queue("north/work"), "out")

    def interrupt():
        # The old forwarder has gone, and the new one waits for the old one's copy.
        wait_until(lambda: not bus.status().forwarders, TIMEOUT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Bus(connectors=[east(slow.url)], forwarders=[SHIP]) as bus, ThreadPoolExecutor() as pool:
        bus.wait_ready(TIMEOUT)
        slow.silence()
        bus.publish(Queue("jobs"), 1)
        wait_until(lambda: bus.status().pending, TIMEOUT)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            bus.configure(connectors=[east(remote.url, "north")], forwarders=[north])
        slow.refuse()
        slow.cut()
        wait_until(lambda: "east/out" not in bus.status().connections, TIMEOUT, bus.status)
        status = bus.status()
        assert (list(status.connectors), list(status.forwarders)) == (["north"], ["other"])


def test_a_signal_handler_may_configure_in_the_middle_of_a_publish(remote):
    def hang_up(frame, kind, _):
        if kind == "call" and frame.f_code.co_name == "_enqueue":  # Under the queues' lock.
            sys.setprofile(None)
            signal.raise_signal(signal.SIGHUP)

    with Bus(connectors=[east(remote.url)]) as bus, Bus(remote.url) as far:
        got = collect(far, Queue("work"))
        before = signal.signal(signal.SIGHUP, lambda *_: bus.configure(forwarders=[SHIP]))
        sys.setprofile(hang_up)
        try:
            bus.publish(Queue("jobs"), 1)
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGHUP, before)
        wait_until(lambda: data(got) == [1], TIMEOUT, bus.status)


def test_removing_a_forwarder_in_an_outage_leaves_the_copies_of_another(remote, proxy):
    link, other = proxy(remote.url), Forwarder("other", Queue("more"), Queue("east/more"), "out")
    with Bus(connectors=[east(link.url)], forwarders=[SHIP, other]) as bus, Bus(remote.url) as far:
        got = collect(far, Queue("work"))
        bus.wait_ready(TIMEOUT)
        link.silence()
        for n in range(20):
            bus.publish(Queue("jobs"), n)
            bus.publish(Queue("more"), n)
        wait_until(lambda: bus.status().connectors["east"].counters["pending"] == 40, TIMEOUT)
        link.refuse()
        link.cut()
        wait_until(lambda: "refused" in bus.status().message, TIMEOUT, bus.status)
        bus.configure(forwarders=[SHIP])
        assert bus.status().connectors["east"].counters["pending"] == 20
        link.resume()
        link.accept()
        wait_until(lambda: len(got) >= 20, TIMEOUT, bus.status)
        assert (data(got), counters(bus, "ship")["retried"]) == (list(range(20)), 0)


def test_a_forwarder_is_removed_at_the_first_news_of_an_outage(remote, proxy, caplog, monkeypatch):
    link, removed = proxy(remote.url), threading.Event()
    # The supervisor logs an outage just after it reports it, so this holds it at that point.
    monkeypatch.setattr(
        caplog.handler, "emit", lambda one: "east/out" in one.getMessage() and removed.wait(1)
    )
    with Bus(connectors=[east(link.url)], forwarders=[SHIP]) as bus:
        bus.wait_ready(TIMEOUT)
        link.refuse()  # Declaring the queue fails, and each reconnect then fails in the same words.
        bus.publish(Queue("jobs"), 1)
        wait_until(lambda: "refused" in bus.status().message, TIMEOUT, bus.status)
        bus.configure(forwarders=[])
        removed.set()
        assert bus.status().connectors["east"].counters["pending"] == 0

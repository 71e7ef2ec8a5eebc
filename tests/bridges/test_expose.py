"""`expose`, with buses as the clients. tests/cli/test_exposed_bridge.py has plain ones."""

import re

import pytest

from eventbus import Address, Broker, Bus, ConfigError, Connector, Forwarder, Group, Queue
from tests.bridges.conftest import TIMEOUT, collect, counters, data
from tests.mqtt.helpers import mosquitto_pub
from tests.support import wait_until

URL, OTHER = "mqtt://127.0.0.1:1", "mqtt://127.0.0.1:2"
OLD = "?mqtt_version=3.1.1"


def exposing(url, expose="both", pattern="orders.#", name="east"):
    return Connector(name, url, [Address("orders", pattern, expose=expose)])


def heard(events):
    return sorted((event.data, event.topic) for event in events)


def wait_for_echoes(bus, outward, inward):
    def echoes():
        return counters(bus, "east.out")["echoes"], counters(bus, "east.in")["echoes"]

    wait_until(lambda: echoes() == (outward, inward), TIMEOUT, bus.status)
    bus.wait_idle(TIMEOUT)


@pytest.mark.parametrize("near", ["process", "mosquitto", "vhost4"])
def test_the_buss_own_process_gets_each_event_once_by_either_name(near, request, remote, caplog):
    own = None if near == "process" else request.getfixturevalue(near).url
    with Bus(own, connectors=[exposing(remote.url)]) as bus, Bus(remote.url) as other:
        direct, local = collect(bus, "east/orders.#"), collect(bus, "east.orders.#")
        theirs = collect(other, "#")
        bus.wait_ready(TIMEOUT)
        bus.publish("east/orders.a", 1)
        bus.publish("east.orders.b", 2)
        other.publish("orders.c", 3)
        wait_for_echoes(bus, 2, 1)
        other.wait_idle(TIMEOUT)
        assert bus.dead_letters("eventbus.east.out") == bus.dead_letters("eventbus.east.in") == []
    assert heard(direct) == heard(theirs) == [(1, "orders.a"), (2, "orders.b"), (3, "orders.c")]
    assert heard(local) == [(n, f"east.{topic}") for n, topic in heard(direct)]
    assert not caplog.records


@pytest.mark.parametrize("version", ["", OLD])
def test_each_address_is_exposed_once_and_only_in_its_direction(version, remote, mosquitto):
    addresses = [
        Address("orders", prefix="orders", expose="out"),
        Address("new", "orders.new", expose="out"),
        Address("prices", prefix="prices/", expose="in"),
        Address("doors", "/home/+", expose="in"),
        Address("hidden", "hidden.#"),
    ]
    bridge = Bus(
        mosquitto.url + version, connectors=[Connector("east", remote.url + version, addresses)]
    )
    with bridge, Bus(mosquitto.url) as near, Bus(remote.url) as far:
        here, there = collect(near, "east/#"), collect(far, "+/#")
        bridge.wait_ready(TIMEOUT)
        for topic in ("hidden.a", "prices.tea", "orders.new"):
            near.publish(f"east.{topic}", "near")
        for topic in ("hidden.a", "orders.new", "prices.tea", "/home/door"):
            far.publish(topic, "far")
        wait_until(lambda: len(here) >= 5 and len(there) >= 5, TIMEOUT, bridge.status)
        for bus in (bridge, near, far):
            bus.wait_idle(TIMEOUT)
    assert [one.topic for one in there if one.data == "near"] == ["orders/new"]
    assert [one.topic for one in here if one.data == "far"] == [
        "east/prices/tea",
        "east//home/door",
    ]


def test_an_answer_that_copies_the_headers_is_no_echo(remote):
    with Bus(connectors=[exposing(remote.url)]) as bus, Bus(remote.url) as other:
        answer = lambda event: other.publish("orders.done", 2, headers=event.headers)  # noqa: E731
        other.subscribe("orders.new", answer).wait_ready(TIMEOUT)
        got = collect(bus, "east.orders.done")
        bus.wait_ready(TIMEOUT)
        bus.publish("east.orders.new", 1)
        wait_for_echoes(bus, 1, 1)
    assert data(got) == [2]


def test_replicas_know_each_others_echoes(remote, mosquitto, launch, monkeypatch):
    def replica(host):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        near, far = (Broker(one.url, client_id=host) for one in (mosquitto, remote))
        launch(bus := Bus(near, name="edge", connectors=[exposing(far)])).wait_ready(TIMEOUT)
        return bus

    replicas = [replica("one"), replica("two")]
    with Bus(mosquitto.url) as near:
        got = collect(near, "east.#")
        for n in range(41):
            near.publish("east.orders.new", n)
        wait_until(lambda: sum(counters(b, "east.in")["echoes"] for b in replicas) == 41, TIMEOUT)
        near.wait_idle(TIMEOUT)
    assert data(got) == list(range(41))


def test_an_event_passes_a_chain_of_bridges_that_have_one_name(new_mosquitto, launch):
    first, second, third = (new_mosquitto().url for _ in range(3))
    for near, far in ((first, second), (second, third)):
        launch(Bus(near, connectors=[exposing(far, pattern="#")])).wait_ready(TIMEOUT)
    with Bus(first) as start, Bus(third) as end:
        here, there = collect(start, "east.east.b"), collect(end, "a")
        start.publish("east.east.a", 1)
        end.publish("b", 2)
        wait_until(lambda: here and there, TIMEOUT)
    assert (data(there), data(here)) == ([1], [2])


def test_with_no_listener_an_event_is_kept_on_the_way_out_and_dropped_on_the_way_in(remote):
    addresses = [Address("a", "a", expose="out"), Address("b", "b", expose="in")]
    bus = Bus(name="edge", connectors=[Connector("east", remote.url, addresses)])
    with bus, Bus(remote.url) as other:
        bus.wait_ready(TIMEOUT)
        bus.publish("east.a", 1)
        other.publish("b", 2)
        wait_until(lambda: counters(bus, "east.in")["dropped_unroutable"] == 1, TIMEOUT)
        wait_until(lambda: bus.dead_letters("edge.east.out"), TIMEOUT)
        got = collect(other, "a")
        bus.replay("edge.east.out")
        assert data(wait_until(lambda: got, TIMEOUT)) == [1]


def test_a_bus_with_two_brokers_hears_a_plain_clients_event_once(new_mosquitto, remote):
    own = [new_mosquitto().url, new_mosquitto().url]
    with Bus(own, connectors=[exposing(remote.url, "in")]) as bus:
        got = collect(bus, "east.#")
        bus.wait_ready(TIMEOUT)
        mosquitto_pub(remote, "orders/new", "-q", "1", "-m", "1")
        wait_until(lambda: bus.status().subscriptions["east.#"].counters.get("duplicates"), TIMEOUT)
        bus.wait_idle(TIMEOUT)
    assert data(got) == [1]


def test_configure_adds_keeps_and_removes_an_exposure(remote):
    ship = Forwarder("ship", Queue("jobs"), Queue("east/orders.jobs"), "out")
    with Bus(connectors=[exposing(remote.url, None)]) as bus, Bus(remote.url) as other:
        got = collect(other, "orders.#")
        bus.configure(connectors=[exposing(remote.url, "out")])
        bus.publish("east.orders.a", 1)
        wait_until(lambda: counters(bus, "east.out")["forwarded"] == 1, TIMEOUT)
        bus.configure(forwarders=[ship])
        assert counters(bus, "east.out")["forwarded"] == 1
        bus.configure(connectors=[exposing(remote.url, "both", "orders.*")])
        assert set(bus.status().forwarders) == {"east.in", "east.out", "ship"}
        bus.publish("east.orders.b", 2)
        wait_until(lambda: data(got) == [1, 2], TIMEOUT, bus.status)
        bus.configure(connectors=[], forwarders=[])
        bus.delete(Group("eventbus.east.out", "east.#"))
        assert (bus.status().ready, dict(bus.status().forwarders)) == (True, {})


@pytest.mark.parametrize(("near", "far"), [(OLD, ""), ("", OLD)])
@pytest.mark.parametrize(
    "addresses",
    [
        [Address("a", "a.#", expose="both")],
        [Address("a", "a.#", expose="out"), Address("b", "*.b", expose="in")],
    ],
)
def test_both_directions_are_refused_on_mqtt_311(addresses, near, far):
    with pytest.raises(ConfigError, match=r"connectors\[0\] \(east\): .*both .*MQTT 3\.1\.1"):
        Bus(URL + near, connectors=[Connector("east", OTHER + far, addresses)])


@pytest.mark.parametrize("value", ["outward", True, ["in"]])
def test_a_wrong_value_is_named(value):
    with pytest.raises(ConfigError, match=r"addresses\[0\] \(orders\): expose cannot be"):
        Bus(connectors=[exposing(URL, value)])


def test_cycles_through_an_exposure_are_found():
    assert Bus(URL, connectors=[exposing(OTHER, pattern="#")]).status().forwarders
    with pytest.raises(ConfigError, match=r"cycle: east\."):
        Bus(URL, connectors=[exposing(URL, pattern="#")])
    back = Forwarder("back", Group("g", "east.#"), "east/orders.#", "out", strip_prefix="east")
    with pytest.raises(ConfigError, match=r"cycle: east\.in .* -> back"):
        Bus(URL, connectors=[exposing(OTHER, "in")], forwarders=[back])


def test_the_topology_has_what_an_exposure_needs():
    def definitions(expose):
        return Bus("amqp://127.0.0.1:1", name="edge", connectors=[exposing(URL, expose)]).topology()

    bindings = {(row["destination"], row["routing_key"]) for row in definitions("out")["bindings"]}
    assert ("edge.east.out", "east.orders.#") in bindings
    inward = definitions("in")
    assert re.search(inward["permissions"][0]["write"], "events")
    assert re.search(inward["topic_permissions"][0]["write"], "east.orders.new")


def test_the_exported_permissions_cover_the_topics_that_are_exposed_inward():
    bus = Bus("amqp://shop:secret@127.0.0.1:1", connectors=[exposing(URL, "in")])
    bus.publish("invoices.sent", persist=False)
    (granted,) = bus.topology()["topic_permissions"]
    assert re.search(granted["write"], "east.orders.new")
    bus.stop()

"""The four uses, between each kind of bus and each kind of remote broker."""

import itertools

import pytest

from eventbus import Address, Bus, Connector, Forwarder, Group, Queue, Unroutable
from tests.bridges.conftest import TIMEOUT, amqp1, collect, counters, data, east
from tests.support import wait_until

HEADERS = {"tenant": "a", "count": 3, "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
NUMBERS = list(range(50))


@pytest.fixture(
    params=itertools.product(["process", "rabbit", "mqtt"], ["mqtt", "amqp", "amqp1"]),
    ids="-".join,
)
def sides(request, new_mosquitto):
    """The bus's own broker, the connector's URL, and the URL by which others use that broker."""
    near, far = request.param
    own = new_mosquitto().url if near == "mqtt" else None
    if near == "rabbit":
        own = request.getfixturevalue("vhost3").url
    if far == "mqtt":
        return own, (url := new_mosquitto().url), url
    vhost = request.getfixturevalue("vhost4")
    return own, amqp1(vhost) if far == "amqp1" else vhost.url, vhost.url


def test_all_four_uses_work(sides):
    own, url, theirs = sides
    forwarders = [
        Forwarder("ship", Queue("jobs"), Queue("east/work"), "out"),
        Forwarder("tell", Group("audit", "orders.#"), "east/orders.#", "out"),
        Forwarder("fetch", Queue("results"), Queue("east/done"), "in"),
        Forwarder("watch", Queue("prices"), "east/prices.#", "in"),
    ]
    with Bus(theirs) as other:
        work, orders, alerts = (collect(other, a) for a in (Queue("work"), "orders.#", "alerts.#"))
        other.declare(Queue("done"), Group("edge.watch", "prices.#"))
        other.wait_ready(TIMEOUT)
        with Bus(own, name="edge", connectors=[east(url)], forwarders=forwarders) as bus:
            results, prices = collect(bus, Queue("results")), collect(bus, Queue("prices"))
            news = collect(bus, "east/news.*")
            bus.wait_ready(TIMEOUT)
            for n in NUMBERS:
                bus.publish(Queue("jobs"), n)
                bus.publish("orders.created", n, id=f"order-{n}", headers=HEADERS)
                bus.publish("east/alerts.fire", n)
                other.publish(Queue("done"), n)
                other.publish("prices.tea", n)
                other.publish("news.today", n)
            everything = work, orders, alerts, results, prices, news
            wait_until(lambda: all(len(got) >= 50 for got in everything), TIMEOUT, bus.status)
            assert [data(got) for got in everything] == [NUMBERS] * 6
            wait_until(
                lambda: [counters(bus, f.name)["forwarded"] for f in forwarders] == [50] * 4,
                TIMEOUT,
            )
    assert (orders[7].topic, orders[7].id) == ("orders.created", "order-7")
    assert dict(orders[7].headers.remove("eventbus-path")) == HEADERS
    assert (prices[0].topic, news[0].topic) == ("prices.tea", "news.today")


def test_a_body_passes_undecoded(remote):
    ship = Forwarder("ship", Queue("jobs"), Queue("east/jobs"), "out")
    with Bus(remote.url) as other:
        got = collect(other, Queue("jobs"), codec="bytes")
        with Bus(connectors=[east(remote.url)], forwarders=[ship]) as bus:  # Stopping delivers it.
            bus.publish(
                Queue("jobs"), b"{\xff", content_type="application/json", correlation_id="c"
            )
        (event,) = wait_until(lambda: got, TIMEOUT)
    assert (event.body, event.content_type) == (b"{\xff", "application/json")
    assert event.correlation_id == "c"


def test_remote1_and_remote10_each_reach_their_own(new_mosquitto):
    one, ten = new_mosquitto(), new_mosquitto()
    with (
        Bus(connectors=[east(one.url, "remote1"), east(ten.url, "remote10")]) as bus,
        Bus(one.url) as first,
        Bus(ten.url) as tenth,
    ):
        got = [collect(each, "#") for each in (first, tenth, bus)]
        for name in ("remote1", "remote10", "remote100"):
            bus.publish(f"{name}/x", name).wait(TIMEOUT)
        wait_until(lambda: all(got), TIMEOUT)
    assert [data(events) for events in got] == [["remote1"], ["remote10"], ["remote100"]]


def test_a_receipt_by_prefix_is_the_remote_brokers(remote):
    with Bus(connectors=[east(remote.url)]) as bus:
        collect(bus, "#")
        with pytest.raises(Unroutable):
            bus.publish("east/nobody", 1, mandatory=True).wait(TIMEOUT)


@pytest.mark.parametrize("topic", ["devices/10.0.0.1/up", "devices/a%2Fb/up", "devices//x"])
def test_a_word_with_a_dot_or_a_slash_crosses_to_amqp_and_back(topic, new_mosquitto, vhost4):
    start, end = new_mosquitto(), new_mosquitto()
    there = Forwarder("there", Group("out", "devices/#"), "east/devices/#", "out")
    back = [
        Forwarder("fetch", Queue("in"), "east/devices.#", "in"),
        Forwarder("back", Queue("in"), "west/devices.#", "out"),
    ]
    connector = Connector("east", vhost4.url, [Address("devices", prefix="devices/")])
    with (
        Bus(start.url, connectors=[connector], forwarders=[there]) as first,
        Bus(connectors=[connector, east(end.url, "west")], forwarders=back) as second,
        Bus(end.url) as last,
    ):
        got = collect(last, "devices/#")
        first.wait_ready(TIMEOUT)
        second.wait_ready(TIMEOUT)
        first.publish(topic, 1)
        assert wait_until(lambda: got, TIMEOUT)[0].topic == topic


def test_a_queue_goes_to_the_one_topic_that_is_named(remote):
    ship = Forwarder("ship", Queue("jobs"), "east/jobs.new", "out")
    with Bus(remote.url) as other, Bus(connectors=[east(remote.url)], forwarders=[ship]) as bus:
        got = collect(other, "jobs.#")
        bus.publish(Queue("jobs"), 1)
        assert wait_until(lambda: got, TIMEOUT)[0].topic == "jobs.new"


def test_mqtt_311_gets_the_body_and_the_loss_of_headers_is_logged(remote, caplog):
    url = f"{remote.url}?mqtt_version=3.1.1"
    ship = Forwarder("ship", Group("all", "a.#"), "east/a.#", "out")
    with Bus(remote.url) as other, Bus(connectors=[east(url)], forwarders=[ship]) as bus:
        got = collect(other, "a.#")
        bus.publish("a.b", {"n": 1}, headers=HEADERS)
        assert data(wait_until(lambda: got, TIMEOUT)) == [{"n": 1}]
    assert "headers are left behind" in caplog.text


def test_a_remote_queue_and_a_stored_one_of_one_name_stay_apart(remote, tmp_path):
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/jobs"), "in")
    with Bus(store=tmp_path / "db", connectors=[east(remote.url)], forwarders=[fetch]) as bus:
        bus.wait_ready(TIMEOUT)
        for n in NUMBERS:
            bus.publish(Queue("east/jobs"), n)
        wait_until(lambda: counters(bus, "fetch")["forwarded"] >= 50, TIMEOUT)
        bus.wait_idle(TIMEOUT)
        got = collect(bus, Queue("jobs"))
        bus.wait_idle(TIMEOUT)
        assert (data(got), counters(bus, "fetch")["looped"]) == (NUMBERS, 0)


def test_a_bus_with_two_brokers_forwards_each_event_once_and_fetches_to_both(new_mosquitto):
    one, two, far = (new_mosquitto().url for _ in range(3))
    forwarders = [
        Forwarder("tell", Group("all", "a.#"), "east/a.#", "out"),
        Forwarder("fetch", Queue("in"), "east/a.#", "in"),
    ]
    with (
        Bus([one, two], connectors=[east(far)], forwarders=forwarders) as bus,
        Bus(one) as first,
        Bus(two) as second,
    ):
        got = collect(first, Queue("in")), collect(second, Queue("in"))
        bus.wait_ready(TIMEOUT)
        for n in NUMBERS:
            bus.publish("a.b", n)
        wait_until(lambda: all(len(events) >= 50 for events in got), TIMEOUT)
        bus.wait_idle(TIMEOUT)
    assert [sorted(data(events)) for events in got] == [NUMBERS, NUMBERS]


def test_queues_cross_a_plain_amqp1_broker_in_both_directions(proton_broker, remote):
    pytest.importorskip("proton")
    connectors = [east(proton_broker.url)]
    ship = Forwarder("ship", Queue("jobs"), Queue("east/work"), "out")
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/work"), "in")
    with (
        Bus(remote.url, connectors=connectors, forwarders=[ship]) as first,
        Bus(connectors=connectors, forwarders=[fetch]) as second,
    ):
        got = collect(second, Queue("jobs"))
        for n in NUMBERS:
            first.publish(Queue("jobs"), n, headers=HEADERS)
        wait_until(lambda: len(got) >= 50, TIMEOUT, second.status)
    assert data(got) == NUMBERS
    assert dict(got[0].headers.remove("eventbus-path")) == HEADERS

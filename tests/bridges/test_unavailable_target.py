"""A target queue that is missing, forbidden or full holds events back, and is blamed on none."""

import logging

import pika
import pytest

from eventbus import Broker, Bus, Forwarder, Group, Queue
from tests.bridges.conftest import TIMEOUT, amqp1, collect, counters, data, east
from tests.support import Mosquitto, wait_until

JOBS, WORK = Queue("jobs"), Queue("work", declare=False)
SHIP = Forwarder("ship", JOBS, Queue("east/work", declare=False), "out")
FULL_AT_FIVE = {"x-max-length": 5, "x-overflow": "reject-publish"}
EVENTS = list(range(60))


def declare(vhost, name="work", arguments=None, topic=None):
    with pika.BlockingConnection(pika.URLParameters(vhost.url)) as connection:
        channel = connection.channel()
        channel.queue_declare(name, durable=True, arguments=arguments)
        if topic:
            channel.queue_bind(name, "events", topic)


def publish(bus, address=JOBS):
    for n in EVENTS:
        bus.publish(address, n)


def stalled(bus, name="ship"):
    """The message of a forwarder, once it has reported a stall."""
    wait_until(lambda: "wait at the source" in bus.status().forwarders[name].message, TIMEOUT)
    status = bus.status()
    assert (status.ready, status.live, status.forwarders[name].ready) == (False, True, False)
    return status.forwarders[name].message


def assert_all_arrive(bus, got, name="ship"):
    wait_until(lambda: counters(bus, name)["forwarded"] == len(EVENTS), TIMEOUT, bus.status)
    wait_until(lambda: len(got) >= len(EVENTS), TIMEOUT)
    bus.wait_ready(TIMEOUT)
    assert data(got) == EVENTS
    assert (counters(bus, name)["failed"], counters(bus, name)["retried"]) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["amqp", "amqp1"])
def test_events_wait_for_a_queue_that_is_missing_forbidden_or_full(
    protocol, rabbit4, launch, caplog
):
    # All three at once, since each takes as long as a stall does to be reported.
    missing, forbidden, full = vhosts = [launch(rabbit4.vhost()) for _ in range(3)]
    rabbit4.add_user("edge", "secret")
    for vhost in vhosts:
        vhost.grant("edge", write="^events$" if vhost is forbidden else ".*")
    declare(forbidden)
    declare(full, arguments=FULL_AT_FIVE)
    buses = []
    for vhost in vhosts:
        url = (amqp1(vhost) if protocol == "amqp1" else vhost.url).replace("guest:guest@", "")
        connector = east(Broker(url, username="edge", password="secret"))
        buses.append(launch(Bus(connectors=[connector], forwarders=[SHIP])))
        publish(buses[-1])
    causes = [stalled(bus).lower() for bus in buses]
    assert "queue" in causes[0] and "access" in causes[1] and "full" in causes[2]
    declare(missing)
    forbidden.grant("edge")
    for vhost, bus in zip(vhosts, buses, strict=True):
        assert_all_arrive(bus, collect(launch(Bus(vhost.url)), WORK))
    warnings = [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING]
    assert sum("is stalled" in text for text in warnings) == 3
    assert not any("did not reach" in text for text in warnings)


@pytest.mark.slow
def test_events_wait_for_an_mqtt_acl_and_for_queues_in_this_process(new_mosquitto, launch):
    remote, buses = new_mosquitto(), {}
    acl = "topic read #\ntopic readwrite $eventbus/#\ntopic read $share/#\n"
    strict = launch(Mosquitto(acl=acl))  # With no queue limit, it hangs up after a refusal.
    ship = Forwarder("ship", JOBS, Queue("east/work"), "out")
    publish(shipper := launch(Bus(connectors=[east(strict.url)], forwarders=[ship])))
    for name, local in {"missing": WORK, "full": Queue("work")}.items():
        fetch = Forwarder(name, local, Queue(f"east/{name}"), "in")
        buses[name] = bus = launch(Bus(connectors=[east(remote.url)], forwarders=[fetch]))
        bus.wait_ready(TIMEOUT)
        for _ in range(10_000 * (name == "full")):
            bus.publish(local, None)
        publish(bus, Queue(f"east/{name}"))
    assert "no queue named 'work'" in stalled(buses["missing"], "missing")
    assert "is full" in stalled(buses["full"], "full")
    assert "authorized" in stalled(shipper)
    assert shipper.dead_letters(JOBS) == []
    for name, bus in buses.items():
        got = []
        bus.subscribe(Queue("work"), lambda e, got=got: e.data is None or got.append(e))
        assert_all_arrive(bus, got, name)


@pytest.mark.parametrize("end", ["stop", "configure"])
def test_a_forwarder_that_holds_events_back_ends_at_once_and_returns_them(end, vhost4, tmp_path):
    with Bus(store=tmp_path / "db", connectors=[east(vhost4.url)], forwarders=[SHIP]) as bus:
        publish(bus)
        wait_until(lambda: bus.status().connectors["east"].counters["failed"] > 0, TIMEOUT)
        if end == "stop":
            bus.stop(1000)  # Far beyond the time that a test may take.
            bus.start()
        bus.configure(forwarders=[])
        got = collect(bus, JOBS)
        wait_until(lambda: len(got) >= len(EVENTS), TIMEOUT, bus.status)
        assert (data(got), bus.dead_letters(JOBS)) == (EVENTS, [])


def test_only_the_broker_that_refused_a_copy_gets_it_again(rabbit4, remote, launch):
    roomy, full = launch(rabbit4.vhost()), launch(rabbit4.vhost())
    declare(roomy)
    declare(full, arguments=FULL_AT_FIVE)
    fetch = Forwarder("fetch", WORK, Queue("east/jobs"), "in")
    urls, connectors = [roomy.url, full.url], [east(remote.url)]
    with Bus(urls, confirm="all", connectors=connectors, forwarders=[fetch]) as bus:
        bus.wait_ready(TIMEOUT)
        publish(bus, Queue("east/jobs"))
        failed = lambda: bus.status().connections["broker2/out"].counters["failed"]  # noqa: E731
        wait_until(lambda: failed() > 0, TIMEOUT)
        wait_until(lambda: counters(bus, "fetch")["in_flight"] == 55, TIMEOUT, bus.status)
        before = failed()
        wait_until(lambda: failed() > before + 1, TIMEOUT)
        assert_all_arrive(bus, collect(launch(Bus(full.url)), WORK), "fetch")
    assert roomy.queues()["work"]["messages"] == len(EVENTS)


def test_a_copy_on_a_topic_that_a_full_queue_refuses_is_a_dead_letter(vhost4):
    tell = Forwarder("tell", Group("all", "a.#"), "east/a.#", "out")
    with Bus(connectors=[east(vhost4.url)], forwarders=[tell]) as bus:
        bus.wait_ready(TIMEOUT)
        declare(vhost4, arguments=FULL_AT_FIVE | {"x-max-length": 0}, topic="a.b")
        bus.publish("a.b", 1)
        (letter,) = wait_until(lambda: bus.dead_letters("all"), TIMEOUT)
    assert (letter.reason, letter.attempts) == ("refused", 5)

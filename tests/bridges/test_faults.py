"""Outages, refusals, loops and kills."""

import json
import sys
import time

import pika
import pytest

from eventbus import Broker, Bus, Forwarder, Group, Queue, Secret, Tls
from tests.bridges.conftest import TIMEOUT, amqp1, collect, counters, data, east
from tests.support import Certificates, Process, wait_until

SHIP = Forwarder("ship", Queue("jobs"), Queue("east/work"), "out")


def away(bus, link):
    link.refuse()
    link.cut()
    wait_until(lambda: not bus.status().connectors["east"].ready, TIMEOUT)


def test_an_outage_leaves_events_at_the_source_also_with_a_store(vhost4, remote, proxy, tmp_path):
    link = proxy(remote.url)
    bus = Bus(vhost4.url, store=tmp_path / "db", connectors=[east(link.url)], forwarders=[SHIP])
    with bus, Bus(remote.url) as other:
        got = collect(other, Queue("work"))
        bus.wait_ready(TIMEOUT)
        away(bus, link)
        for n in range(300):
            bus.publish(Queue("jobs"), n)
        bus.flush(TIMEOUT)
        wait_until(lambda: vhost4.queues()["jobs"]["messages"] == 300, TIMEOUT)
        assert counters(bus, "ship")["forwarded"] == 0
        link.accept()
        wait_until(lambda: len(got) >= 300, TIMEOUT, bus.status)
        wait_until(lambda: vhost4.queues()["jobs"]["messages"] == 0, TIMEOUT)
    assert data(got) == list(range(300))


def test_stopping_in_an_outage_is_prompt_and_loses_nothing(remote, proxy, tmp_path):
    link = proxy(remote.url)
    bus = Bus(store=tmp_path / "db", connectors=[east(link.url)], forwarders=[SHIP])
    with Bus(remote.url) as other:
        got = collect(other, Queue("work"))
        bus.start()
        bus.wait_ready(TIMEOUT)
        link.silence()
        for n in range(100):
            bus.publish(Queue("jobs"), n)
        wait_until(lambda: bus.status().connectors["east"].counters["pending"] == 100, TIMEOUT)
        away(bus, link)
        began = time.monotonic()
        bus.stop(TIMEOUT)
        assert time.monotonic() - began < TIMEOUT / 3
        link.resume()
        link.accept()
        with Bus(store=tmp_path / "db", connectors=[east(link.url)], forwarders=[SHIP]):
            wait_until(lambda: len(got) >= 100, TIMEOUT)
    assert data(got) == list(range(100))


def test_events_collect_on_the_remote_while_the_bus_is_away(remote):
    def edge():
        watch = Forwarder("watch", Queue("prices"), "east/prices.#", "in")
        return Bus(name="edge", connectors=[east(remote.url)], forwarders=[watch])

    with edge() as bus:
        bus.wait_ready(TIMEOUT)
    with Bus(remote.url) as other:
        other.publish("prices.tea", 3).wait(TIMEOUT)
    with edge() as bus:
        got = collect(bus, Queue("prices"))
        assert data(wait_until(lambda: got, TIMEOUT)) == [3]


def test_a_full_outbox_holds_events_back_in_order(remote):
    with (
        Bus(remote.url) as other,
        Bus(max_pending=3, connectors=[east(remote.url)], forwarders=[SHIP]) as bus,
    ):
        got = collect(other, Queue("work"))
        for n in range(300):
            bus.publish(Queue("jobs"), n)
        wait_until(lambda: len(got) >= 300, TIMEOUT, bus.status)
    assert data(got) == list(range(300))


@pytest.mark.parametrize("near", ["process", "rabbit"])
def test_a_queue_that_fills_in_an_outage_overflows_to_the_global_dlq(near, request, remote, proxy):
    own = request.getfixturevalue("vhost4").url if near == "rabbit" else None
    link, jobs = proxy(remote.url), Queue("jobs", limit=20)
    ship = Forwarder("ship", jobs, Queue("east/work"), "out")
    with Bus(own, connectors=[east(link.url)], forwarders=[ship]) as bus, Bus(remote.url) as other:
        arrived, dead = collect(other, Queue("work")), collect(bus, "!!GLOBAL_DLQ")
        bus.wait_ready(TIMEOUT)
        away(bus, link)
        for n in range(200):
            bus.publish(jobs, n)
        wait_until(lambda: len(dead) >= 170, TIMEOUT)
        link.accept()
        wait_until(lambda: len(arrived) + len(dead) >= 200, TIMEOUT, bus.status)
    assert sorted(data(arrived + dead)) == list(range(200))
    assert len(arrived) >= 20
    assert {event.headers["eventbus-dead-reason"] for event in dead} == {"overflow"}


@pytest.mark.parametrize("protocol", ["amqp", "amqp1", "mqtt"])
def test_a_copy_that_is_returned_or_released_is_a_dead_letter(protocol, request, remote):
    url = theirs = remote.url
    if protocol != "mqtt":
        vhost = request.getfixturevalue("vhost4")
        url, theirs = amqp1(vhost) if protocol == "amqp1" else vhost.url, vhost.url
    tell = Forwarder("tell", Group("all", "a.#"), "east/a.#", "out")
    with Bus(theirs) as other:
        got = collect(other, "a.heard")
        with Bus(connectors=[east(url)], forwarders=[tell]) as bus:
            for n in range(20):
                bus.publish("a.heard" if n % 10 else "a.unheard", n)
            wait_until(lambda: len(bus.dead_letters("all")) == 2 and len(got) >= 18, TIMEOUT)
            letters = bus.dead_letters("all")
            assert (counters(bus, "tell")["forwarded"], counters(bus, "tell")["failed"]) == (18, 2)
    assert sorted((one.event.data, one.reason) for one in letters) == [
        (0, "refused"),
        (10, "refused"),
    ]
    assert data(got) == [n for n in range(20) if n % 10]


def test_what_is_refused_from_somebody_elses_queue_goes_to_its_owners_dead_letters(vhost4, remote):
    with pika.BlockingConnection(pika.URLParameters(vhost4.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("graves", durable=True)
        buried = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "graves"}
        channel.queue_declare("theirs", durable=True, arguments=buried)
    tell = Forwarder("tell", Queue("theirs", declare=False), "east/unheard", "out")
    with Bus(vhost4.url, connectors=[east(remote.url)], forwarders=[tell]) as bus:
        got = collect(bus, Queue("graves", declare=False))
        bus.publish(Queue("theirs", declare=False), 1)
        assert data(wait_until(lambda: got, TIMEOUT, bus.status)) == [1]


def test_what_the_remote_can_never_take_is_a_dead_letter_at_once(remote):
    tell = Forwarder("tell", Group("all", "#"), "east/a.#", "out")
    with Bus(connectors=[east(remote.url)], forwarders=[tell]) as bus:
        bus.publish("b.c", 1)
        bus.publish("a.b", 2, headers={"eventbus-id": "the transport's own"})
        bus.wait_idle(TIMEOUT)
        letters = [(one.reason, one.attempts) for one in bus.dead_letters("all")]
    assert letters == [("unmatched", 1), ("refused", 1)]


def test_two_bridges_that_forward_to_each_other_do_not_circle(vhost4, remote, caplog):
    ship = Forwarder("ship", Queue("jobs"), Queue("east/jobs"), "out")
    with (
        Bus(vhost4.url, connectors=[east(remote.url)], forwarders=[ship]) as first,
        Bus(remote.url, connectors=[east(vhost4.url)], forwarders=[ship]) as second,
    ):
        first.wait_ready(TIMEOUT)
        second.wait_ready(TIMEOUT)
        first.publish(Queue("jobs"), 1)
        (letter,) = wait_until(lambda: first.dead_letters("jobs"), TIMEOUT)
        first.wait_idle(TIMEOUT)
        second.wait_idle(TIMEOUT)
        counts = [counters(bus, "ship") for bus in (first, second)]
    assert [(one["forwarded"], one["looped"]) for one in counts] == [(1, 1), (1, 0)]
    assert len(letter.event.headers["eventbus-path"].split(",")) == 2
    assert "A loop" in letter.error
    assert "A loop" in caplog.text


def test_the_hop_limit_stops_an_event_and_a_replay_lets_it_go_on(remote):
    with Bus(remote.url) as other, Bus(connectors=[east(remote.url)], forwarders=[SHIP]) as bus:
        got = collect(other, Queue("work"))
        for hops in (16, 15):
            bus.publish(Queue("jobs"), hops, headers={"eventbus-path": ",".join("x" * hops)})
        wait_until(lambda: got and bus.dead_letters("jobs"), TIMEOUT)
        assert (data(got), counters(bus, "ship")["looped"]) == ([15], 1)
        bus.replay("jobs")
        wait_until(lambda: data(got) == [15, 16], TIMEOUT)


def test_mutual_tls_names_a_wrong_ca_or_host_and_picks_up_a_rotated_secret(
    new_mosquitto, certificates, tmp_path, monkeypatch
):
    remote = new_mosquitto(tls=certificates, require_client_cert=True, users={"edge": "s3cret"})
    (ca := tmp_path / "ca").write_bytes(Certificates(tmp_path / "other").ca_cert.read_bytes())
    monkeypatch.setenv("EAST_KEY", certificates.client_key.read_text())
    monkeypatch.setenv("EAST_PASSWORD", "stale")

    def connector(name, url, ca):
        tls = Tls(Secret.file(ca), Secret.file(certificates.client_cert), Secret.env("EAST_KEY"))
        return east(
            Broker(url, username="edge", password=Secret.env("EAST_PASSWORD"), tls=tls), name
        )

    by_address = connector("host", f"mqtts://127.0.0.1:{remote.tls_port}", certificates.ca_cert)
    with Bus(connectors=[connector("east", remote.tls_url, ca), by_address]) as bus:

        def said(name):
            return bus.status().connectors[name].message

        wait_until(lambda: "certificate" in said("east"), TIMEOUT, bus.status)
        wait_until(
            lambda: "127.0.0.1" in said("host") and "mismatch" in said("host"), TIMEOUT, bus.status
        )
        ca.write_bytes(certificates.ca_cert.read_bytes())
        monkeypatch.setenv("EAST_PASSWORD", "s3cret")
        bus.publish("east/a", 1).wait(TIMEOUT)
        assert "s3cret" not in json.dumps(bus.status().as_dict())


def test_a_connector_fails_over(new_mosquitto):
    first, second = new_mosquitto(), new_mosquitto()
    connector = east(Broker(first.url, failover=[second.url]))
    with Bus(connectors=[connector], forwarders=[SHIP]) as bus, Bus(second.url) as other:
        got = collect(other, Queue("work"))
        bus.wait_ready(TIMEOUT)
        first.kill()
        bus.publish(Queue("jobs"), 1)
        assert data(wait_until(lambda: got, TIMEOUT)) == [1]


DAEMON = "import sys, eventbus; eventbus.Bus.from_file(sys.argv[1]).run()"
FILE = """
broker = "{source}"
queues = [{{ name = "jobs" }}]

[[connectors]]
name = "east"
url = "{target}"
addresses = [{{ name = "work", prefix = "work" }}]

[[forwarders]]
name = "ship"
local = "jobs"
remote.queue = "east/work"
direction = "out"
"""


@pytest.mark.timeout(600)
def test_50_000_events_survive_the_killing_of_each_broker_and_the_daemon(
    vhost3, vhost4, launch, tmp_path
):
    total, seen = 50_000, set()
    (file := tmp_path / "bridge.toml").write_text(FILE.format(source=vhost3.url, target=vhost4.url))

    def daemon():
        return launch(Process([sys.executable, "-c", DAEMON, file], log=tmp_path / "log"))

    def held(vhost, queue):
        with pika.BlockingConnection(pika.URLParameters(vhost.url)) as connection:
            return connection.channel().queue_declare(queue, passive=True).method.message_count

    def in_mid_stream():
        before = held(vhost4, "work")
        wait_until(lambda: held(vhost4, "work") > before + 1000, 2 * TIMEOUT)
        assert held(vhost3, "jobs") > 0

    with Bus(vhost4.url) as bus:
        bus.declare(Queue("work"))
        bus.wait_ready(TIMEOUT)
    with Bus(vhost3.url) as bus:
        for n in range(total):
            bus.publish(Queue("jobs"), n)
        bus.flush(2 * TIMEOUT)
    process = daemon()
    in_mid_stream()
    process.kill()
    daemon()
    for vhost in (vhost4, vhost3):
        in_mid_stream()
        vhost.broker.restart(kill=True)
    with Bus(vhost4.url) as bus:
        bus.subscribe(Queue("work"), lambda event: seen.add(event.data))
        wait_until(lambda: len(seen) == total, 3 * TIMEOUT, lambda: f"{len(seen)} arrived")
    assert seen == set(range(total))


def test_a_store_keeps_what_an_inward_forwarder_gives_up_on(remote, tmp_path):
    fetch = Forwarder("fetch", Queue("jobs"), Queue("east/jobs"), "in")
    with Bus(store=tmp_path / "db", connectors=[east(remote.url)], forwarders=[fetch]) as bus:
        got = collect(bus, Queue("jobs"))
        bus.publish(Queue("east/jobs"), 1, headers={"eventbus-path": ",".join("x" * 16)})
        wait_until(lambda: bus.dead_letters(Queue("east/jobs")), TIMEOUT)
        assert (got, bus.dead_letters(Queue("jobs"))) == ([], [])
        assert bus.replay(Queue("east/jobs")) == 1
        wait_until(lambda: data(got) == [1], TIMEOUT)
        wait_until(lambda: counters(bus, "fetch")["forwarded"] == 1, TIMEOUT)

"""A forwarder's prefixes, `unroutable` and `stamp`."""

import itertools
import logging
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from actors.model import TOPIC, Message, Outgoing, Properties
from actors.promise import Promise
from eventbus import Bus, ConfigError, Forwarder, Group, Queue, Telemetry
from eventbus._topics import matches
from eventbus.bridges._cycles import copies_of
from tests.bridges.conftest import TIMEOUT, amqp1, collect, counters, data, east, points
from tests.mqtt.helpers import mosquitto_pub
from tests.support import wait_until

URL = "mqtt://127.0.0.1:1"
JOBS, ALL = Queue("jobs"), Group("all", "#")


def topics(events):
    return [event.topic for event in events]


@pytest.fixture(params=["amqp", "amqp1", "mqtt"])
def far(request):
    """The URL of a remote broker for a connector, and one for its other clients."""
    if request.param == "mqtt":
        return (request.getfixturevalue("remote").url,) * 2
    vhost = request.getfixturevalue("vhost4")
    return amqp1(vhost) if request.param == "amqp1" else vhost.url, vhost.url


@pytest.mark.parametrize(
    ("strip", "add"), [("a.b", "x.y"), ("a/b", "x/y"), ("a.b.", "x.y."), ("a/b/", "x/y/")]
)
def test_whole_words_are_stripped_and_added_on_the_way_out(strip, add, remote):
    tell = Forwarder("tell", ALL, "east/x.y.#", "out", strip_prefix=strip, add_prefix=add)
    with Bus(remote.url) as other, Bus(connectors=[east(remote.url)], forwarders=[tell]) as bus:
        got = collect(other, "#")
        for topic in ("a.b.c", "a.bc.d", "a.b", "a/b/10.0.0.1", "a.b.a.b"):
            bus.publish(topic)
        wait_until(lambda: len(got) == 5, TIMEOUT, bus.status)
    assert topics(got) == ["x.y.c", "x.y.a.bc.d", "x.y", "x.y.10%2E0%2E0%2E1", "x.y.a.b"]


def test_inward_remote_is_what_is_subscribed_to_and_the_queue_has_the_new_topic(far):
    url, theirs = far
    if url != theirs:
        with Bus(theirs) as operator:
            operator.declare(Group("eventbus.fetch", "sites.7.#"))
    fetch = Forwarder("fetch", JOBS, "east/sites/7/#", "in", "sites/7", "here")
    with Bus(theirs) as other, Bus(connectors=[east(url)], forwarders=[fetch]) as bus:
        got = collect(bus, JOBS)
        bus.wait_ready(TIMEOUT)
        other.publish("sites.8.temp")
        other.publish("sites.7.temp")
        assert topics(wait_until(lambda: got, TIMEOUT)) == ["here.temp"]


def test_a_topic_that_cannot_be_rewritten_is_a_dead_letter_as_it_came(remote):
    long = "b" * 254
    strip = Forwarder("strip", Group("g", "a.#"), "east/*", "out", strip_prefix="a")
    add = Forwarder("add", Group("h", long), "east/#", "out", add_prefix="x")
    with Bus(connectors=[east(remote.url)], forwarders=[strip, add]) as bus:
        for topic in ("a", "a.b.c", long):
            bus.publish(topic)
        bus.wait_idle(TIMEOUT)
        letters = bus.dead_letters("g") + bus.dead_letters("h")
    assert [(one.event.topic, one.reason) for one in letters] == [
        (topic, "unmatched") for topic in ("a", "a.b.c", long)
    ]
    assert "becomes 'b.c', which is outside '*'" in letters[1].error
    assert "over 255 bytes" in letters[2].error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strip_prefix": "a.*"}, "strip_prefix 'a.*' holds the wildcard"),
        ({"add_prefix": ""}, "add_prefix is empty"),
        ({"add_prefix": 7}, "add_prefix must be a str"),
        ({"add_prefix": "b"}, "as the remote broker sees them"),
        ({"strip_prefix": "a.b"}, "as the remote broker sees them"),
        ({"unroutable": "dead-letter"}, "Did you mean 'dead_letter'"),
        ({"stamp": "true"}, "stamp must be true or false"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    tell = Forwarder("tell", Group("g", "a.b.c"), "east/a.#", "out", **options)
    with pytest.raises(ConfigError) as caught:
        Bus(connectors=[east(URL)], forwarders=[tell])
    (problem,) = caught.value.problems
    assert problem.startswith("forwarders[0] (tell): ") and words in problem


@pytest.mark.parametrize(
    "options", [{"stamp": True}, {"unroutable": "wait"}, {"unroutable": "drop"}]
)
def test_what_mqtt_311_cannot_do_is_refused(options):
    tell = Forwarder("tell", ALL, "east/#", "out", **options)
    with pytest.raises(ConfigError, match=r"MQTT 3\.1\.1 .* mqtt_version='5'"):
        Bus(connectors=[east(f"{URL}?mqtt_version=3.1.1")], forwarders=[tell])


@pytest.mark.parametrize(
    ("taken", "inward", "sent", "outward", "circles"),
    [
        ("a.#", {"add_prefix": "b"}, "#", {}, False),
        ("a.#", {}, "b.#", {"add_prefix": "b"}, False),
        ("a.#", {"strip_prefix": "a"}, "#", {"add_prefix": "b"}, False),
        ("a.#", {"add_prefix": "b"}, "a.#", {"strip_prefix": "b"}, True),
        ("a/#", {"strip_prefix": "a/"}, "#", {"add_prefix": "a/"}, True),
        ("#", {"add_prefix": "b"}, "#", {}, True),
        ("a.#", {"add_prefix": "b"}, "a.fixed", {}, True),
    ],
)
def test_a_cycle_is_judged_by_the_rewritten_topics(taken, inward, sent, outward, circles):
    forwarders = [
        Forwarder("go", JOBS, f"east/{sent}", "out", **outward),
        Forwarder("back", JOBS, f"east/{taken}", "in", **inward),
    ]
    if circles:
        with pytest.raises(ConfigError, match=r"cycle: go .* -> back .* -> go"):
            Bus(connectors=[east(URL)], forwarders=forwarders)
    else:
        assert len(Bus(connectors=[east(URL)], forwarders=forwarders).status().forwarders) == 2


def test_rewriting_on_the_buss_own_broker_is_a_cycle_only_if_the_group_gets_the_copy():
    def make(add):
        move = Forwarder("move", Group("g", "a.#"), "east/#", "out", "a", add)
        return Bus(URL, connectors=[east(URL)], forwarders=[move])

    assert make("b").status().forwarders
    with pytest.raises(ConfigError, match="cycle"):
        make("a.b")


def test_the_cycle_check_misses_no_topic_that_a_copy_can_have():
    def spelled(words, most):
        return [".".join(w) for n in range(1, most + 1) for w in itertools.product(words, repeat=n)]

    for pattern, strip in itertools.product(spelled("ab*#", 3), spelled("ab", 2)):
        found = copies_of(Forwarder("f", JOBS, f"east/{pattern}", "in", strip, "x"))
        for topic in spelled("ab", 4):
            copy = "x." + f"{topic}.".removeprefix(f"{strip}.")
            if matches(pattern, topic):
                assert all(any(matches(p, copy[:-1]) for p in some) for some in found)


@pytest.mark.slow
def test_events_wait_in_order_until_somebody_listens(far, caplog):
    url, theirs = far
    tell = Forwarder("tell", ALL, "east/#", "out", unroutable="wait")
    with Bus(theirs) as other, Bus(connectors=[east(url)], forwarders=[tell]) as bus:
        collect(other, "other")  # This declares the exchange.
        for n in range(1500):
            bus.publish("a.b", n)
        wait_until(lambda: "a.b" in bus.status().forwarders["tell"].message, TIMEOUT, bus.status)
        status = bus.status()
        assert (status.ready, status.live, status.forwarders["tell"].ready) == (False, True, False)
        got = collect(other, "a.#")
        wait_until(lambda: len(got) >= 1500, TIMEOUT, bus.status)
        bus.wait_ready(TIMEOUT)
        assert (data(got), bus.dead_letters("all")) == (list(range(1500)), [])
    assert len([one for one in caplog.records if one.levelno >= logging.WARNING]) == 1


def test_events_that_wait_for_a_listener_outlast_a_stop(remote, tmp_path):
    tell = Forwarder("tell", ALL, "east/#", "out", unroutable="wait")
    bus = Bus(store=tmp_path / "db", connectors=[east(remote.url)], forwarders=[tell])
    with bus:
        for n in range(20):
            bus.publish("a", n)
        wait_until(lambda: bus.status().connectors["east"].counters["failed"], TIMEOUT)
    with Bus(remote.url) as other:
        got = collect(other, "a")
        with bus:
            wait_until(lambda: len(got) >= 20, TIMEOUT, bus.status)
    assert data(got) == list(range(20))


def test_copies_that_nobody_hears_are_dropped_and_counted(far, caplog):
    (url, theirs), reader = far, InMemoryMetricReader()
    telemetry = Telemetry(meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    tell = Forwarder("tell", ALL, "east/#", "out", unroutable="drop")
    bus = Bus(connectors=[east(url)], forwarders=[tell], telemetry=telemetry)
    with Bus(theirs) as other, bus:
        got = collect(other, "heard")
        for n in range(40):
            bus.publish("heard" if n % 4 else "unheard", n)
        bus.wait_idle(TIMEOUT)
        wait_until(lambda: len(got) >= 30, TIMEOUT)
        found = counters(bus, "tell")
        assert (found["forwarded"], found["dropped_unroutable"], found["retried"]) == (30, 10, 0)
        assert points(reader, "dropped") == [({"name": "tell", "reason": "unroutable"}, 10)]
        assert (bus.status().ready, bus.dead_letters("all")) == (True, [])
    assert data(got) == [n for n in range(40) if n % 4]
    assert "did not reach" not in caplog.text


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize("stamp", [True, False])
def test_stamp_gives_a_plain_clients_events_ids_and_times(stamp, version, remote):
    fetch = Forwarder("fetch", JOBS, "east/a", "in", stamp=stamp)
    connector = east(f"{remote.url}?mqtt_version={version}")
    with Bus(connectors=[connector], forwarders=[fetch]) as bus:
        got = collect(bus, JOBS)
        bus.wait_ready(TIMEOUT)
        began = time.time()
        mosquitto_pub(remote, "a", "-q", "1", "-m", "7", "--repeat", "3")
        wait_until(lambda: len(got) == 3, TIMEOUT)
    if stamp:
        assert len({event.id for event in got} - {None}) == 3
        assert all(began <= event.time <= time.time() for event in got)
    else:
        assert {(event.id, event.time) for event in got} == {(None, None)}


def test_stamp_keeps_the_id_of_a_cloudevent_in_binary_mode(remote):
    fetch = Forwarder("fetch", JOBS, "east/a", "in", stamp=True)
    attributes = {"specversion": "1.0", "id": "ce-2", "source": "shop", "type": "T"}
    options = [
        one for pair in attributes.items() for one in ("-D", "publish", "user-property", *pair)
    ]
    with Bus(connectors=[east(remote.url)], forwarders=[fetch]) as bus:
        got = collect(bus, JOBS)
        bus.wait_ready(TIMEOUT)
        mosquitto_pub(remote, "a", "-q", "1", "-m", "7", *options)
        assert wait_until(lambda: got, TIMEOUT)[0].id == "ce-2"


def test_stamp_keeps_what_an_event_has_and_a_replay_keeps_the_stamp(remote, mosquitto):
    tell = Forwarder("tell", ALL, "east/#", "out", stamp=True)
    bus = Bus(mosquitto.url, connectors=[east(remote.url)], forwarders=[tell])
    with bus, Bus(remote.url) as other:
        originals = collect(bus, "a")
        bus.wait_ready(TIMEOUT)
        bus.publish("a", 1)
        mosquitto_pub(mosquitto, "a", "-q", "1", "-m", "2")
        wait_until(lambda: len(bus.dead_letters("all")) == 2, TIMEOUT)
        stamps = {one.event.data: (one.event.id, one.event.time) for one in bus.dead_letters("all")}
        got = collect(other, "a")
        bus.replay("all")
        wait_until(lambda: len(got) == 2, TIMEOUT)
    assert {one.data: (one.id, one.time) for one in got} == stamps
    assert stamps[1] == next((one.id, one.time) for one in originals if one.data == 1)
    assert None not in stamps[2]


def test_properties_that_mqtt_311_leaves_behind_are_logged(remote, caplog):
    tell = Forwarder("tell", ALL, "east/#", "out")
    with Bus(connectors=[east(f"{remote.url}?mqtt_version=3.1.1")], forwarders=[tell]) as bus:
        bus.publish("a")
        bus.wait_idle(TIMEOUT)
        assert not caplog.records
        message = Message("a", b"1", properties=Properties(app_id="shop"))
        bus._core.runtime.brokers.local.producer.put(Outgoing(TOPIC, message, Promise()))
        wait_until(lambda: "properties and headers are left behind" in caplog.text, TIMEOUT)

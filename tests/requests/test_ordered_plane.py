"""`ControlPlaneManager(ordered=True)`, on every transport."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from eventbus import Broker, Bus, Closed, ConfigError, ControlPlaneManager
from tests.core.helpers import actors, end
from tests.support import Mosquitto, wait_until

TIMEOUT = 30
MQTT = ["mqtt5", "mqtt3"]
RABBIT = ["amqp", "amqp1"]


@pytest.fixture(params=["local", *MQTT, *RABBIT])
def broker(request):
    if request.param in MQTT:
        version = "5" if request.param == "mqtt5" else "3.1.1"
        server = request.getfixturevalue("launch")(Mosquitto(config=["max_queued_messages 0"]))
        return Broker(server.url, mqtt_version=version)
    if request.param in RABBIT:
        url = request.getfixturevalue("vhost4").url
        with Bus(url) as bus:  # AMQP 1.0 declares no exchange.
            bus.publish("declared").wait(TIMEOUT)
        return Broker(url.replace("amqp:", f"{request.param}:"))
    return None


def on(*names):
    return pytest.mark.parametrize("broker", names, indirect=True)


@pytest.fixture
def make():
    """Make ordered managers that disconnect with the test."""
    planes = []

    def make(broker, name="pump"):
        planes.append(ControlPlaneManager(broker, name, ordered=True))
        return planes[-1]

    yield make
    for plane in planes:
        plane.bus.stop(timeout=2)


def collect(plane, *channels, **options):
    """Add channels, and return what each hears."""
    heard = {channel: [] for channel in channels}
    for channel in channels:
        plane.add_subscription_channel(channel, heard[channel].append, **options)
    return list(heard.values())


def drain(plane):
    """Wait until the transient channels have had all that this manager has published."""
    [heard] = collect(plane, "end")
    plane.publish_message("end", b"")
    wait_until(lambda: heard, TIMEOUT, plane.bus.status)
    plane.remove_subscription_channel("end")


def crash_channel():
    """Crash the Channel actor of the shared queue, and wait until there is a new one."""
    end("RebindChannel")
    wait_until(lambda: any(ref.is_alive() for ref in actors("RebindChannel")), TIMEOUT)


def through(link, broker):
    options = {"mqtt_version": broker.mqtt_version} if link.url.startswith("mqtt") else {}
    return Broker(link.url, **options)


def numbers(*bounds):
    return [b"%d" % number for number in range(*bounds)]


def test_channels_keep_the_order_in_which_one_publisher_sent(broker, make):
    plane, heard, channels = make(broker), [], ["a.x", "b/x", "c"]
    for channel in channels:
        plane.add_subscription_channel(channel, heard.append)
    for channel, payload in zip(itertools.cycle(channels), numbers(900)):
        plane.publish_message(channel, payload)
    plane.connect()
    drain(plane)
    assert heard == numbers(900)


def test_overlapping_channels_each_get_an_event_once(broker, make):
    plane = make(broker)
    heard = collect(plane, "a.*.c", "a/b/*", "a.#", "a.#.c", "a.b.c", "a/b/c")
    plane.connect(TIMEOUT)
    for topic in ("a.b.c", "a.x.c", "a.b.c", "a.b.x", "a.x.x"):
        plane.publish_message(topic, topic[2:])
    drain(plane)
    assert [b" ".join(one).decode() for one in heard] == [
        "b.c x.c b.c",
        "b.c b.c b.x",
        "b.c x.c b.c b.x x.x",
        "b.c x.c b.c",
        "b.c b.c",
        "b.c b.c",
    ]


def test_changing_channels_costs_the_others_no_event_and_doubles_none(broker, make):
    plane, heard, done = make(broker), [], threading.Event()
    [older] = collect(plane, "a.#")
    plane.add_subscription_channel("a.x", heard.append)
    plane.add_subscription_channel("b.x", heard.append)
    plane.connect(TIMEOUT)
    sender = plane
    if broker is not None:
        (sender := make(broker, "sender")).connect(TIMEOUT)

    def send():
        count = 0
        while not done.is_set():
            for channel in ["a.x", "b.x"] * 10:
                sender.publish_message(channel, b"%d" % count)
                count += 1
            wait_until(lambda: len(heard) > count - 200, TIMEOUT)  # noqa: B023
        return count

    with ThreadPoolExecutor(1) as pool:
        sending, visitors = pool.submit(send), [older]
        try:
            for channel in ["*.x", "a.*", "#", "other", "a/x"] * 4:
                visitors += collect(plane, channel)
                wait_until(lambda: channel == "other" or visitors[-1], TIMEOUT)  # noqa: B023
                plane.remove_subscription_channel("a.#")
                assert plane.remove_subscription_channel(channel)
        finally:
            done.set()
    wait_until(lambda: len(heard) >= sending.result(), TIMEOUT)
    drain(plane)
    assert heard == numbers(sending.result())
    assert all(one == sorted(set(one), key=int) for one in visitors)


def test_a_callback_adds_and_removes_channels_and_publishes(broker, make):
    plane, heard = make(broker), []

    def step(payload):
        heard.append(number := int(payload))
        assert plane.remove_subscription_channel(f"step.{number}")
        if number < 20:
            plane.add_subscription_channel(f"step.{number + 1}", step)
            plane.publish_message(f"step.{number}", b"-1")
            plane.publish_message(f"step.{number + 1}", b"%d" % (number + 1))

    plane.connect(TIMEOUT)
    plane.add_subscription_channel("step.0", step)
    plane.publish_message("step.0", b"0")
    wait_until(lambda: len(heard) > 20, TIMEOUT, lambda: heard)
    drain(plane)
    assert heard == list(range(21))
    assert plane.bus.dead_letters("channels") == []


@on("local", *MQTT, "amqp")
def test_callbacks_of_all_channels_run_one_at_a_time(broker, make):
    plane, running, alone = make(broker), threading.Lock(), []

    def callback(payload):
        if free := running.acquire(blocking=False):
            threading.Event().wait(0.001)  # Another callback would start now, if it could.
            running.release()
        alone.append(free)

    for channel in "abc":
        plane.add_subscription_channel(channel, callback, persist=channel != "a")
    plane.connect(TIMEOUT)
    for channel in "abc" * 50:
        plane.publish_message(channel, b"")
    wait_until(lambda: len(alone) == 150, TIMEOUT)
    assert all(alone)


@on("local", *MQTT, "amqp")
def test_a_persistent_channel_removed_while_it_waits_for_its_turn_keeps_its_event(broker, make):
    plane = make(broker)
    [before] = collect(plane, "kept", queue_name="kept")
    control = plane.bus._subscriber.controls["kept"]

    def remove(payload):
        plane.publish_message("kept", b"one")
        wait_until(lambda: any(one.in_call() for one in control.leases.copy().values()), TIMEOUT)
        plane.remove_subscription_channel("kept")

    plane.add_subscription_channel("remove", remove)
    plane.connect(TIMEOUT)
    plane.publish_message("remove", b"")
    drain(plane)
    [after] = collect(plane, "kept", queue_name="kept")
    wait_until(lambda: after, TIMEOUT, plane.bus.status)
    assert (before, after) == ([], [b"one"])


def test_removing_waits_for_a_running_callback_and_drops_what_is_queued(make):
    plane, log, removing = make(None), [], threading.Event()

    def slow(payload):
        log.append("began")
        removing.wait(TIMEOUT)
        wait_until(lambda: "a" not in plane._channels, TIMEOUT)
        log.append("ended")

    plane.add_subscription_channel("a", slow)
    plane.publish_message("a", b"1")
    plane.publish_message("a", b"2")
    plane.connect()
    wait_until(lambda: log, TIMEOUT)
    removing.set()
    plane.remove_subscription_channel("a")
    assert log == ["began", "ended"]
    drain(plane)
    assert log == ["began", "ended"]


def test_a_failing_callback_costs_other_channels_nothing(make):
    plane = make(None)
    plane.add_subscription_channel("a.*", lambda payload: 1 / 0)
    [heard] = collect(plane, "a.b")
    plane.connect()
    plane.publish_message("a.b", b"1")
    plane.bus.wait_idle(TIMEOUT)
    assert heard == [b"1"]
    assert [letter.event.body for letter in plane.bus.dead_letters("channels")] == [b"1"]


def test_channels_stay_through_a_crash_and_a_disconnect(broker, make):
    plane = make(broker)
    removed, first = collect(plane, "a", "b")
    plane.connect(TIMEOUT)
    [second] = collect(plane, "c")
    crash_channel()
    plane.bus.wait_ready(TIMEOUT)
    plane.publish_message("c", b"1")
    drain(plane)
    plane.disconnect()
    plane.remove_subscription_channel("a")
    with pytest.raises(Closed):
        collect(plane, "d")
    plane.connect()
    for channel in "abc":
        plane.publish_message(channel, b"2")
    drain(plane)
    assert (removed, first, second) == ([], [b"2"], [b"1", b"2"])


@on(*MQTT, *RABBIT)
def test_a_channel_added_in_an_outage_gets_what_is_published_next(broker, proxy, make):
    link = proxy(broker.url)
    plane = make(through(link, broker))
    [first] = collect(plane, "a")
    plane.connect(TIMEOUT)
    link.refuse()
    link.cut()
    wait_until(lambda: not plane.bus.status().subscriptions["channels"].ready, TIMEOUT)
    [second] = collect(plane, "b")
    plane.publish_message("a", b"1")
    plane.publish_message("b", b"2")
    assert not plane.considered_unrecoverable()
    link.accept()
    drain(plane)
    assert (first, second) == ([b"1"], [b"2"])


@on(*MQTT)
def test_a_retained_event_reaches_each_channel_once(broker, proxy, make):
    plane = make(through(link := proxy(broker.url), broker))
    [live] = collect(plane, "a.b")
    plane.connect(TIMEOUT)
    plane.bus.publish("a.b", b"on", retain=True)
    drain(plane)
    later = collect(plane, "a.*", "a.#", "a.#.b")
    drain(plane)
    assert [live, *later] == [[b"on"]] * 4
    [before] = actors("RebindChannel")
    link.cut()
    wait_until(lambda: actors("RebindChannel") not in ([], [before]), TIMEOUT)
    drain(plane)
    assert [live, *later] == [[b"on"]] * 4


@on(*RABBIT)
def test_rabbitmq_has_one_queue_with_just_the_channels_bindings(broker, vhost4, make):
    def keys():
        rows = [row for row in vhost4.bindings() if row["destination_kind"] == "queue"]
        assert len({row["destination_name"] for row in rows}) == 1
        return sorted(row["routing_key"] for row in rows)

    plane = make(broker)
    collect(plane, "a/*/c", "a.b.*", "é.#")
    plane.connect(TIMEOUT)
    assert keys() == ["a.*.c", "a.b.*", "é.#"]
    collect(plane, "d")
    plane.remove_subscription_channel("a/+/c")
    plane.remove_subscription_channel("é.#")
    assert keys() == ["a.b.*", "d"]


@on("amqp")
def test_channels_are_bound_again_after_their_exchange_is_deleted(broker, vhost4, make):
    plane = make(broker)
    collect(plane, "a", "b")
    plane.connect(TIMEOUT)
    plane.remove_subscription_channel("a")
    vhost4.delete_exchange("events")
    wait_until(lambda: "b" in [row["routing_key"] for row in vhost4.bindings()], TIMEOUT)
    assert "a" not in [row["routing_key"] for row in vhost4.bindings()]


def test_the_topology_grants_reading_the_channels(make):
    plane = make("amqp://broker.invalid")
    collect(plane, "a", "b")
    assert [one["read"] for one in plane.bus.topology()["topic_permissions"]] == ["^(a|b)$"]


def check_a_refusal_costs_the_others_nothing(plane):
    """The user may read `a.*.c`, `a.b.*` and `end`."""
    first, _ = collect(plane, "a.*.c", "a.b.*")
    plane.connect(TIMEOUT)
    collect(plane, "secret")
    assert not plane.is_connected() and "refused 'secret'" in plane.bus.status().message
    assert not plane.considered_unrecoverable()
    plane.publish_message("a.b.c", b"1")
    drain(plane)
    crash_channel()
    wait_until(lambda: "refused 'secret'" in plane.bus.status().message, TIMEOUT)
    plane.publish_message("a.b.c", b"2")
    drain(plane)
    assert first == [b"1", b"2"]
    plane.remove_subscription_channel("secret")
    plane.bus.wait_ready(TIMEOUT)


@on(*RABBIT)
def test_a_channel_that_rabbitmq_refuses(broker, vhost4, make):
    def allow(read):
        rights = {"user": "guest", "vhost": vhost4.name, "exchange": "events", "write": ".*"}
        vhost4.broker.import_definitions({"topic_permissions": [rights | {"read": read}]})

    allow(r"^(a\.\*\.c|a\.b\.\*|end)$")
    check_a_refusal_costs_the_others_nothing(plane := make(broker))
    collect(plane, "secret")
    assert not plane.is_connected()
    allow(".*")
    plane.bus.wait_ready(TIMEOUT)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_a_channel_that_mosquitto_refuses(launch, tmp_path, version, make):
    plugin = next(Path("/usr/lib").glob("*/mosquitto_dynamic_security.so"), None)
    if plugin is None:
        pytest.skip("Only Mosquitto's dynamic security plugin refuses a SUBSCRIBE.")
    acls = [
        {"acltype": "subscribeLiteral", "topic": text, "allow": True}
        for text in ("a/+/c", "a/b/+", "end")
    ]
    rules = {
        "defaultACLAccess": {
            "publishClientSend": True,
            "publishClientReceive": True,
            "unsubscribe": True,
        },
        "roles": [{"rolename": "pump", "acls": acls}],
        "groups": [{"groupname": "all", "roles": [{"rolename": "pump"}]}],
        "anonymousGroup": "all",
    }
    (file := tmp_path / "rules.json").write_text(json.dumps(rules))
    server = launch(Mosquitto(config=[f"plugin {plugin}", f"plugin_opt_config_file {file}"]))
    check_a_refusal_costs_the_others_nothing(make(Broker(server.url, mqtt_version=version)))


def test_overlapping_channels_on_rabbitmqs_mqtt(rabbit4, make):
    plane = make(rabbit4.mqtt_url)
    heard = collect(plane, "a.*", "*.b", "a.b")
    plane.connect(TIMEOUT)
    plane.publish_message("a.b", b"1")
    drain(plane)
    assert heard == [[b"1"]] * 3


def test_several_brokers_give_each_channel_an_event_once(launch, make):
    plane = make([launch(Mosquitto()).url for _ in range(2)])
    heard = collect(plane, "a.*", "*.b")
    plane.connect(TIMEOUT)
    for payload in numbers(50):
        plane.publish_message("a.b", payload)
    plane.bus.wait_idle(TIMEOUT)
    assert heard == [numbers(50)] * 2


def test_another_amqp1_broker_has_a_link_for_each_channel(proton_broker, make):
    plane = make(proton_broker.url)
    first, removed = collect(plane, "a", "b")
    plane.connect(TIMEOUT)
    [second] = collect(plane, "c")
    plane.remove_subscription_channel("b")
    for payload in numbers(50):
        for channel in "abc":
            plane.publish_message(channel, payload)
    wait_until(lambda: len(first + second) == 100, TIMEOUT, plane.bus.status)
    assert (first, removed, second) == (numbers(50), [], numbers(50))


def test_the_bus_own_topics_can_be_a_channel(make):
    plane = make(None)
    [heard] = collect(plane, "$bus.ready")
    plane.connect()
    assert json.loads(wait_until(lambda: heard, TIMEOUT)[0])["ready"]


@pytest.mark.parametrize("channel", ["a..b", "a/b*", "", 7, "$share/a/b"])
def test_a_wrong_channel_is_refused_at_the_call_and_leaves_nothing(channel, make):
    plane = make("mqtt://broker.invalid")
    with pytest.raises(ConfigError):
        collect(plane, channel)
    assert not plane.remove_subscription_channel(channel)

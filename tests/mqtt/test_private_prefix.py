"""The bus's own topics under a prefix that the user chose."""

import pytest

from eventbus import Broker, ConfigError, Queue, Refused, Will
from tests.mqtt.helpers import Seen, listen, mosquitto_pub, restarts, says, send
from tests.mqtt.stand_in import DollarBan
from tests.mqtt.test_dead_letters import listed, make_dead_letters
from tests.support import Mosquitto, wait_until

PREFIX = "plant/line 1/bus"
RULES = ["drop", "close", "reset", "reason", "subscribe"]


@pytest.fixture
def plant(launch):
    return launch(Mosquitto(acl="topic readwrite plant/#"))


def use_every_private_topic(bus, version):
    make_dead_letters(bus, "plant.a", "plant.a", [1, 2], "g")
    assert listed(bus, "g") == [1, 2]
    assert bus.replay("g") == 2
    assert listen(bus, "plant.a", group="g").wait(2) == [1, 2]
    send(bus, Queue("jobs"), [3])
    assert listen(bus, Queue("jobs")).wait(1) == [3]
    if version == "5":
        bus.subscribe("plant.double", lambda event: event.data * 2).wait_ready(20)
        assert bus.request("plant.double", 21, timeout=20) == 42
    assert restarts(bus) == 0


def test_one_acl_line_covers_all(connect, plant, version):
    bus = connect(plant.url, version, private_prefix=PREFIX, client_id="one")
    use_every_private_topic(bus, version)
    assert "refuses" not in str(bus.status())


def test_the_topics_are_as_the_manual_names_them(connect, mosquitto):
    bus = connect(mosquitto.url, private_prefix="a/b")
    outsider = listen(connect(mosquitto.url), "a/#", codec="bytes")
    make_dead_letters(bus, Queue("jobs"), Queue("jobs"), [1])
    bus.wait_idle(20)
    topics = {"a/b/jobs/home", "a/b/~queues/jobs", "a/b/jobs/dead", "a/b/jobs/dead/in/wrapped"}
    wait_until(lambda: topics <= {event.topic for event in outsider})
    mosquitto_pub(mosquitto, "a/b/~queues/jobs", "-q", "1", "-m", "2")
    assert listen(bus, Queue("jobs")).wait(1) == [2]


def test_it_cures_a_stalled_group_which_keeps_its_events(connect, plant, version):
    def handle(event):
        assert event.data
        seen.append(event.data)

    seen, stalled = [], connect(plant.url, version)
    stalled.subscribe("plant.#", handle, group="g").wait_ready(20)
    assert "set a private_prefix" in str(stalled.status())
    send(stalled, "plant.a", range(101))
    says(stalled, "private_prefix")
    stalled.stop(1)
    cured = connect(plant.url, version, private_prefix=PREFIX)
    cured.subscribe("plant.#", handle, group="g")
    wait_until(lambda: listed(cured, "g") == [0])
    wait_until(lambda: set(seen) == set(range(1, 101)))


def test_what_was_collected_under_the_default_prefix_is_still_read(connect, mqtt_url, version):
    before = connect(mqtt_url, version)
    make_dead_letters(before, Queue("jobs"), Queue("jobs"), ["replayed"])
    before.replay("jobs")
    make_dead_letters(before, "a", "a", ["dead"], "g")
    send(before, Queue("jobs"), ["queued"])
    before.stop()
    after = connect(mqtt_url, version, private_prefix=PREFIX)
    assert listed(after, "g") == ["dead"]
    assert listen(after, Queue("jobs")).wait(2) == ["replayed", "queued"]


@pytest.mark.parametrize("order", [("w1", "w2"), ("w2", "w1")])
def test_each_member_of_a_group_finds_its_session_under_a_new_prefix(connect, mqtt_url, order):
    members = [connect(mqtt_url, client_id=name) for name in ("w1", "w2")]
    for bus in members:
        listen(bus, "a", group="g")
    for bus in members:
        bus.stop()
    publisher, seen = connect(mqtt_url), Seen()
    send(publisher, "a", range(20))
    for name in order:
        bus = connect(mqtt_url, client_id=name, private_prefix=PREFIX)
        bus.subscribe("a", seen, group="g").wait_ready(20)
    send(publisher, "a", range(20, 50))
    wait_until(lambda: set(seen.data) == set(range(50)), 20, lambda: seen.data)


@pytest.mark.parametrize("pattern", ["#", "plant.#", "*.*.*.*.*", "plant.#.wrapped"])
def test_wildcards_see_no_private_traffic(connect, mqtt_url, version, pattern):
    watcher = connect(mqtt_url, version, private_prefix=PREFIX)
    inboxes = {None: Seen(), "watch": Seen()}
    for group, seen in inboxes.items():  # They may hear the request too, and so answer it alike.
        watcher.subscribe([pattern, "plant.end"], lambda e, seen=seen: seen(e) or 42, group=group)
    watcher.wait_ready(20)
    bus = connect(mqtt_url, version, private_prefix=PREFIX, client_id="one")
    use_every_private_topic(bus, version)
    send(connect(mqtt_url, version), Queue("default"), [4])
    send(bus, "plant.end", ["end"])
    wait_until(lambda: all("end" in seen.data for seen in inboxes.values()))
    for seen in inboxes.values():
        assert {event.topic for event in seen} <= {"plant.a", "plant.double", "plant.end"}
    assert listed(watcher, "watch") == []


@pytest.mark.parametrize(("version", "members"), [("3.1.1", 1), ("5", 1), ("5", 2)])
@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize("pattern", ["plant.#", "plant.a"])
def test_a_replay_comes_once_and_leaves_the_groups_filters_alone(
    connect, plant, version, members, present, pattern
):
    def join():
        return [listen(bus, pattern, group="g") for _ in range(members)]

    def received():
        return sorted(data for seen in inboxes for data in seen.data)

    bus = connect(plant.url, version, private_prefix=PREFIX)
    make_dead_letters(bus, pattern, "plant.a", range(6), "g")
    inboxes = join()
    for seen in [] if present else inboxes:
        seen.subscription.unsubscribe()
    assert connect(plant.url, version, private_prefix=PREFIX).replay("g") == 6
    send(bus, "plant.a", [6, 7])
    inboxes = inboxes if present else join()
    wait_until(lambda: {6, 7} <= set(received()), message=received)
    bus.wait_idle(20)
    assert received() == list(range(8))


def test_the_consumers_of_a_queue_share_it(connect, plant):
    bus = connect(plant.url, private_prefix=PREFIX)
    one, other = listen(bus, Queue("jobs")), listen(bus, Queue("jobs"))
    send(bus, Queue("jobs"), range(10))
    assert sorted(one.wait(5) + other.wait(5)) == list(range(10))


def test_a_queue_under_a_dollar_refuses_a_second_member(connect, mqtt_url):
    bus = connect(mqtt_url, private_prefix="$plant")
    seen = listen(bus, Queue("jobs"))
    bus.subscribe(Queue("jobs"), Seen().__call__)
    says(bus, "private_prefix must not start with '$'")
    send(bus, Queue("jobs"), [1])
    assert seen.wait(1) == [1]


@pytest.mark.parametrize("prefix", ["plant/bus", "plant.bus", " plant/bus/ "])
def test_the_topics_under_it_are_refused(connect, mqtt_url, prefix):
    bus = connect(mqtt_url, private_prefix=prefix)
    for topic in ("plant.bus", "plant/bus/g/home", "plant.bus.~queues.jobs"):
        with pytest.raises(ConfigError, match="'plant/bus' are reserved by private_prefix"):
            bus.publish(topic)
    with pytest.raises(ConfigError, match="reserved by private_prefix"):
        bus.subscribe("plant.bus.#", print)
    seen = listen(bus, "plant.#")
    send(bus, "plant.business", [1])
    assert seen.wait(1) == [1]


def test_no_reply_goes_to_a_lock(connect, mosquitto):
    bus, outsider = (
        connect(mosquitto.url, private_prefix="p"),
        listen(connect(mosquitto.url), "p/#"),
    )
    bus.subscribe("echo", lambda event: event.data).wait_ready(20)
    for number, reply_to in enumerate(("p/g/home", "p/~replies/x")):
        options = ["-D", "publish", "response-topic", reply_to]
        mosquitto_pub(mosquitto, "echo", "-q", "1", "-m", str(number), *options)
    assert outsider.wait(1) == [1]


@pytest.mark.parametrize("scheme", ["mqtt", "ws"])
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"private_prefix": "plant/#"}, "private_prefix 'plant/#' holds the wildcard"),
        ({"private_prefix": "+/bus"}, "wildcard"),
        ({"private_prefix": "/"}, "private_prefix is empty"),
        ({"private_prefix": ""}, "private_prefix must be"),
        ({"private_prefix": 7}, "private_prefix must be"),
        ({"private_prefix": "$share/a"}, "reserved"),
        ({"private_prefix": "$SYS"}, "reserved"),
        ({"private_prefix": "eventbus-queue/a"}, "reserved"),
        ({"private_prefix": "a/b", "will": Will("a.b.gone")}, "will's topic is under"),
    ],
)
def test_a_prefix_that_cannot_work_is_refused(scheme, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Broker(f"{scheme}://broker", **options)


@pytest.mark.parametrize("rule", RULES)
def test_a_broker_that_bans_dollar_topics_works_with_it(connect, launch, mosquitto, version, rule):
    url = launch(DollarBan(mosquitto, rule, v5=version == "5")).url
    plain = connect(url, version)
    plain.subscribe("a", print, group="plain")
    wait_until(lambda: "private_prefix" in str(plain.status()), message=plain.status)
    use_every_private_topic(connect(url, version, private_prefix="bus"), version)


@pytest.mark.parametrize("rule", ["drop", "close"])
def test_there_a_publish_to_a_queue_is_refused_and_names_it(connect, launch, mosquitto, rule):
    bus = connect(launch(DollarBan(mosquitto, rule, v5=True)).url, heartbeat=1)
    with pytest.raises(Refused, match="private_prefix"):
        send(bus, Queue("jobs"), [1])
    send(bus, "a", [2])

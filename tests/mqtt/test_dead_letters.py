"""Dead letters in a session of their own, which is where they are without a store."""

import pytest

from eventbus import NotReady, Queue, Reject
from tests.mqtt.helpers import MosquittoSub, Seen, listen, mosquitto_pub, restarts, send
from tests.support import Mosquitto, wait_until


def make_dead_letters(bus, address, topic, values, group=None):
    """Make dead letters of these values, and leave the group without a consumer."""
    rejected = Seen()

    def handler(event):
        rejected(event)
        raise Reject("no")

    with bus.subscribe(address, handler, group=group) as subscription:
        subscription.wait_ready(20)
        send(bus, topic, values)
        rejected.wait(len(values))


def listed(bus, group, limit=1000):
    return [letter.event.data for letter in bus.dead_letters(group, limit)]


def test_listing_more_than_the_brokers_window_loses_and_reorders_nothing(
    connect, any_url, version, name
):
    bus = connect(any_url, version)
    make_dead_letters(bus, f"{name}.#", f"{name}.x", range(45), name)
    assert listed(bus, name, 3) == [0, 1, 2]
    assert listed(bus, name, 30) == list(range(30))
    assert listed(bus, name) == list(range(45))
    assert bus.replay(name) == 45
    assert listen(bus, f"{name}.#", group=name).wait(45) == list(range(45))
    assert listed(bus, name) == []


def test_a_dead_letter_keeps_its_topic_and_says_why_on_either_version(connect, mqtt_url, version):
    make_dead_letters(connect(mqtt_url, version), "a.#", "a/10.0.0.1", [{"n": 1}], "g")
    for reader in ("5", "3.1.1"):
        (letter,) = connect(mqtt_url, reader).dead_letters("g")
        assert (letter.reason, letter.error, letter.attempts) == ("rejected", "no", 1)
        assert (letter.event.topic, letter.event.data) == ("a.10%2E0%2E0%2E1", {"n": 1})


def test_chosen_letters_go_and_the_rest_keep_their_order(connect, any_url, name):
    bus = connect(any_url)
    make_dead_letters(bus, name, name, range(30), name)
    ids = [letter.event.id for letter in bus.dead_letters(name)]
    assert bus.discard(name, ["unknown"]) == 0
    assert bus.discard(name, ids[5:10]) == 5
    assert bus.replay(name, [ids[29], ids[0]]) == 2
    assert listed(bus, name) == [1, 2, 3, 4, *range(10, 29)]
    seen = listen(bus, name, group=name)
    assert seen.wait(2) == [0, 29]
    assert [event.id for event in seen] == [ids[0], ids[29]]


def test_a_replay_reaches_its_group_alone_and_no_wildcard(connect, mosquitto, version):
    bus = connect(mosquitto.url, version)
    make_dead_letters(bus, "a.#", "a.x", [1], "g")
    outsider, other = MosquittoSub(mosquitto, "#"), listen(bus, "#", group="other")
    seen = listen(bus, "a.#", group="g")
    assert bus.replay("g") == 1
    assert seen.wait(1) == [1] and seen[0].topic == "a.x"
    send(bus, "b", [2])
    assert other.wait(1) == [2]
    assert outsider.read(1) == ["b 2"]
    assert restarts(bus) == 0


def test_a_replay_that_fails_again_ends(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    make_dead_letters(bus, Queue("jobs"), Queue("jobs"), range(60))
    bus.subscribe(Queue("jobs"), lambda event: 1 / 0).wait_ready(20)
    assert bus.replay("jobs") == 60
    wait_until(lambda: bus.status().subscriptions["jobs"].counters["dead"] == 60)
    bus.wait_idle(20)
    assert listed(bus, "jobs") == list(range(60))


def test_members_put_their_dead_letters_in_one_place(connect, mqtt_url):
    buses = [connect(mqtt_url, client_id=who) for who in "ab"]
    for bus in buses:
        bus.subscribe("a", lambda event: 1 / 0, group="g").wait_ready(20)
    send(buses[0], "a", range(20))
    wait_until(lambda: sorted(listed(buses[0], "g")) == list(range(20)), 20)


def test_listing_is_refused_while_the_letters_are_being_taken(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    make_dead_letters(bus, "a", "a", range(30), "g")
    taken = listen(bus, "!!GLOBAL_DLQ")
    assert taken.wait(30) == list(range(30))
    assert (taken[0].topic, taken[0].headers["eventbus-dead-attempts"]) == ("a", 1)
    with pytest.raises(NotReady, match="GLOBAL_DLQ"):
        connect(mqtt_url, version).dead_letters("g")
    make_dead_letters(bus, "a", "a", [30], "g")
    assert taken.wait(31)[-1] == 30
    assert restarts(bus) == 0


@pytest.mark.parametrize("filled_while", ["absent", "connected"])
def test_listing_a_full_session_loses_nothing(connect, launch, filled_while):
    bus = connect(launch(Mosquitto(config=["max_queued_messages 30"])).url, "3.1.1")
    if filled_while == "connected":
        make_dead_letters(bus, "a", "a", [], "g")
        taker = listen(bus, "!!GLOBAL_DLQ").subscription
        taker.pause()
    for start in range(0, 60, 20):
        make_dead_letters(bus, "a", "a", range(start, start + 20), "g")
    if filled_while == "connected":
        taker.unsubscribe()
    held = listed(bus, "g")
    assert held == list(range(50 if filled_while == "connected" else 30))
    assert sorted(listed(bus, "g")) == held


def test_listing_the_first_few_takes_no_room_in_the_session(connect, launch):
    bus = connect(launch(Mosquitto(config=["max_queued_messages 30"])).url, "3.1.1")
    make_dead_letters(bus, "a", "a", range(25), "g")
    for _ in range(6):
        assert listed(bus, "g", 2) == [0, 1]
    make_dead_letters(bus, "a", "a", range(25, 30), "g")
    assert listed(bus, "g") == list(range(30))


def test_with_a_store_no_session_is_made_for_dead_letters(connect, mosquitto, version, tmp_path):
    bus = connect(mosquitto.url, version, store=tmp_path / "bus.db")
    make_dead_letters(bus, "a", "a", [1], "g")
    assert listed(bus, "g") == [1]
    assert "eventbus:g:dead" not in mosquitto.log()


def test_asking_after_an_unknown_group_leaves_nothing_on_the_broker(connect, launch, version):
    broker = launch(Mosquitto(persistence=True))
    bus = connect(broker.url, version)
    listen(bus, "a", group="billing")
    assert (listed(bus, "biling"), bus.replay("biling"), bus.discard("biling")) == ([], 0, 0)
    bus.stop()
    broker.stop()
    saved = (broker.folder / "mosquitto.db").read_bytes()
    assert b"eventbus:billing" in saved and b"$eventbus/billing/home" in saved
    assert b"biling" not in saved


@pytest.mark.parametrize("lost", [["dead", "home"], ["dead"]])
def test_dead_letters_are_found_though_their_mark_is_gone(connect, mosquitto, version, lost):
    bus = connect(mosquitto.url, version)
    make_dead_letters(bus, "a", "a", [1, 2], "g")
    bus.stop()
    for session in lost:
        mosquitto_pub(mosquitto, f"$eventbus/g/{session}", "-q", "1", "-r", "-n")
    assert listed(connect(mosquitto.url, version), "g") == [1, 2]

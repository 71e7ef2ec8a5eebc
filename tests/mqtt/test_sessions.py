"""Groups and queues as sessions: finding them again, sharing them, and never fighting over them."""

import signal
import subprocess
import sys
import threading

import pytest

from eventbus import Group, NotReady, Queue, Refused, Unroutable
from tests.mqtt.helpers import MosquittoSub, Seen, listen, restarts, says, send
from tests.support import Mosquitto, wait_until


def test_a_group_collects_after_stop_and_its_backlog_is_handled(connect, any_url, version, name):
    first = connect(any_url, version)
    listen(first, f"{name}.#", group=name)
    first.stop()
    send(connect(any_url, version), f"{name}.x", range(50))
    assert listen(connect(any_url, version), f"{name}.#", group=name).wait(50) == list(range(50))


def test_unsubscribing_stops_delivery_and_the_session_collects(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    before = listen(bus, "a.#", group="g")
    send(bus, "a.x", [1])
    before.wait(1)
    before.subscription.unsubscribe()
    send(bus, "a.x", [2])
    assert listen(bus, "a.#", group="g").wait(1) == [2]
    assert before.data == [1]


def test_delete_removes_every_members_session(connect, mqtt_url):
    members = [connect(mqtt_url, client_id=who) for who in "abc"]
    for bus in members:
        listen(bus, "a.#", group="g")
    for bus in members:
        bus.stop()
    bus = connect(mqtt_url)
    send(bus, "a.x", range(6), mandatory=True)
    bus.delete(Group("g", "a.#"))
    with pytest.raises(Unroutable):
        send(bus, "a.x", [0], mandatory=True)


def test_a_lost_session_is_subscribed_again(connect, mosquitto, version):
    bus = connect(mosquitto.url, version)
    bus.declare(Group("idle", "a.#"))
    group, transient = listen(bus, "a.#", group="g"), listen(bus, "a.#")
    mosquitto.stop()
    wait_until(lambda: not any(part.ready for part in bus.status().connections.values()))
    mosquitto.start()
    send(bus, "a.x", [1])
    assert group.wait(1) == transient.wait(1) == [1]
    assert listen(connect(mosquitto.url, version), "a.#", group="idle").wait(1) == [1]


def test_an_event_comes_again_when_the_process_dies_in_its_handler(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    bus.declare(Group("g", "a.#"))
    send(bus, "a.x", [1, 2, 3])
    program = f"""
import os, eventbus
bus = eventbus.Bus("{mqtt_url}?mqtt_version={version}")
bus.subscribe("a.#", lambda event: os.kill(os.getpid(), 9), group="g")
bus.run()
"""
    child = subprocess.run([sys.executable, "-c", program], timeout=60, check=False)
    assert child.returncode == -signal.SIGKILL
    seen = listen(bus, "a.#", group="g")
    assert seen.wait(3) == [1, 2, 3]
    assert seen[0].redelivered


def test_members_that_start_together_share_the_events(connect, mqtt_url):
    buses = [connect(mqtt_url, client_id=who) for who in "abc"]
    members = [Seen() for _ in range(4)]
    for bus, seen in zip([*buses, buses[0]], members, strict=True):
        bus.subscribe(["a.*.c", "a.b.*"], seen.__call__, group="g")
    for bus in buses:
        bus.wait_ready(20)
    send(buses[0], "a.b.c", range(40))
    wait_until(lambda: sum(map(len, members)) >= 40)
    assert sorted(n for seen in members for n in seen.data) == list(range(40))
    assert all(members)
    assert not any(map(restarts, buses))


def test_a_members_share_waits_for_its_return(connect, mqtt_url):
    one, other = connect(mqtt_url, client_id="a"), connect(mqtt_url, client_id="b")
    stays = listen(one, "a.#", group="g")
    listen(other, "a.#", group="g")
    other.stop()
    send(one, "a.x", range(10))
    returned = listen(connect(mqtt_url, client_id="b"), "a.#", group="g")
    assert sorted(stays.wait(5) + returned.wait(5)) == list(range(10))


def test_a_group_that_nobody_consumes_outlives_a_restart_of_the_broker(connect, launch, version):
    broker = launch(Mosquitto(persistence=True))
    consumer = connect(broker.url, version, client_id="worker")
    listen(consumer, "a.#", group="g")
    consumer.stop()
    broker.restart()
    send(connect(broker.url, version), "a.x", [1])
    assert listen(connect(broker.url, version, client_id="worker"), "a.#", group="g").wait(1) == [1]


def test_a_publisher_that_declares_a_shared_group_loses_nothing_to_a_restart(connect, launch):
    broker, group = launch(Mosquitto(persistence=True)), Group("g", "a.#")
    members = [connect(broker.url, client_id=who) for who in "ab"]
    for bus in members:
        listen(bus, group)
    for bus in members:
        bus.stop()
    publisher = connect(broker.url)
    publisher.declare(group)
    publisher.wait_ready(20)
    broker.stop()
    wait_until(lambda: not any(part.ready for part in publisher.status().connections.values()))
    for number in range(10):
        publisher.publish("a.x", number)
    broker.start()
    publisher.flush(20)
    one, other = (listen(connect(broker.url, client_id=who), group) for who in "ab")
    wait_until(lambda: sorted(one.data + other.data) == list(range(10)), 20)


def test_members_still_share_after_the_first_one_has_crashed(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    listen(connect(link.url, client_id="a"), "a.#", group="g")
    other = connect(mosquitto.url, client_id="b")
    listen(other, "a.#", group="g").subscription.unsubscribe()
    link.refuse()
    link.cut()
    second = listen(other, "a.#", group="g")
    send(other, "a.x", range(10))
    first = listen(connect(mosquitto.url, client_id="a"), "a.#", group="g")
    assert sorted(first.wait(5) + second.wait(5)) == list(range(10))


def test_what_a_declaration_collected_reaches_a_member_of_any_name(connect, mqtt_url, version):
    publisher = connect(mqtt_url, version, client_id="publisher")
    publisher.declare(Group("g", "a.#"))
    send(publisher, "a.x", range(30))
    seen = listen(connect(mqtt_url, version, client_id="worker"), "a.#", group="g")
    send(publisher, "a.x", range(30, 60))
    assert seen.wait(60) == list(range(60))


def test_declaring_leaves_a_live_consumer_alone(connect, any_url, version, name):
    consumer, group = connect(any_url, version), Group(name, f"{name}.#")
    consumer.declare(group)
    seen = listen(consumer, group)
    publisher = connect(any_url, version, client_id=name)
    publisher.declare(group)
    send(publisher, f"{name}.x", range(20))
    assert seen.wait(20) == list(range(20))
    assert restarts(consumer) == 0


def test_a_paused_consumer_with_a_backlog_is_not_taken_over(connect, mqtt_url, version):
    consumer = connect(mqtt_url, version)
    seen = listen(consumer, "a.#", group="g", prefetch=5)
    seen.subscription.pause()
    send(consumer, "a.x", range(100))
    publisher = connect(mqtt_url, version)
    publisher.declare(Group("g", "a.#"))
    publisher.wait_ready(20)
    seen.subscription.resume()
    assert seen.wait(100) == list(range(100))
    assert restarts(consumer) == 0


@pytest.mark.parametrize("what", ["group", "client_id"])
def test_two_processes_with_one_client_id_both_say_so(connect, mosquitto, proxy, version, what):
    link = proxy(mosquitto.url)
    options = {"client_id": "twin"} if what == "client_id" else {}
    first = connect(link.url, version, **options)
    seen = listen(first, "a.#", group="g")
    second = connect(link.url, version, ready=False, **options)
    if what == "group":
        second.subscribe("a.#", lambda event: None, group="g")
    says(second, "client id")
    says(first, "client id")
    connects = link.accepted
    send(first, "a.x", range(200))
    assert seen.wait(200) == list(range(200))
    assert restarts(first) == 0
    assert link.accepted <= connects + 2


def test_the_second_process_takes_over_when_the_first_has_gone(connect, any_url, name):
    first, second, seen = connect(any_url), connect(any_url), Seen()
    listen(first, name, group=name)
    second.subscribe(name, seen.__call__, group=name)
    says(second, "client id")
    first.stop()
    send(second, name, [1])
    assert seen.wait(1) == [1]


def test_a_fight_with_another_kind_of_client_is_noticed_and_slowed(connect, mosquitto, version):
    bus = connect(mosquitto.url, version, client_id="twin")
    rival = ["mosquitto_pub", "-h", mosquitto.host, "-p", str(mosquitto.port), "-i", "twin"]

    def noticed():
        subprocess.run([*rival, "-t", "x", "-n"], check=False, timeout=20, capture_output=True)
        return "taking over the client id 'twin'" in bus.status().message

    wait_until(noticed, 20, bus.status)
    assert restarts(bus) < 20


def test_a_mark_left_by_a_crash_of_the_broker_blocks_nobody(connect, launch, proxy):
    saving = ["autosave_interval 1", "autosave_on_changes true"]
    broker = launch(Mosquitto(persistence=True, config=saving))
    link = proxy(broker.url)
    first = connect(link.url)
    listen(first, "a.#", group="g").subscription.pause()
    send(first, "a.x", [1, 2])
    MosquittoSub(broker, "saved")
    link.refuse()
    broker.restart(kill=True)
    assert listen(connect(broker.url), "a.#", group="g").wait(2) == [1, 2]


def test_a_changed_pattern_brings_no_second_copies(connect, mqtt_url, version):
    bus = connect(mqtt_url, version)
    listen(bus, "a.*", group="g").subscription.unsubscribe()
    send(bus, "a.x", [0])
    seen = listen(bus, "a.#", group="g")
    send(bus, "a.x", [1, 2])
    assert seen.wait(3) == [0, 1, 2]


def test_a_queue_keeps_what_is_sent_before_anybody_consumes(connect, any_url, version, name):
    publisher, consumer = connect(any_url, version), connect(any_url, version)
    everything = listen(consumer, "#")
    send(publisher, Queue(f"{name}/a.b"), range(30))
    seen = listen(consumer, Queue(f"{name}/a.b"))
    send(publisher, Queue(f"{name}/a.b"), [30])
    assert seen.wait(31) == list(range(31))
    send(publisher, name, ["last"])
    assert everything.wait(1) == ["last"]


def test_the_consumers_of_a_queue_share_it(connect, mqtt_url):
    bus = connect(mqtt_url)
    one, other = listen(bus, Queue("jobs")), listen(bus, Queue("jobs"))
    send(connect(mqtt_url), Queue("jobs"), range(10))
    assert sorted(one.wait(5) + other.wait(5)) == list(range(10))


def test_a_queue_address_reaches_the_group_of_that_name(connect, mqtt_url, version):
    seen = listen(connect(mqtt_url, version), "#", group="g")
    send(connect(mqtt_url, version), Queue("g"), [1])
    assert seen.wait(1) == [1]


def test_a_queue_that_another_process_deleted_is_made_again(connect, mqtt_url):
    publisher, other = connect(mqtt_url), connect(mqtt_url)
    send(publisher, Queue("jobs"), [0])
    other.delete(Queue("jobs"))
    send(publisher, Queue("jobs"), range(1, 50))
    assert listen(other, Queue("jobs")).wait(49) == list(range(1, 50))


def test_a_second_member_is_refused_where_the_broker_cannot_share(connect, rabbit4, name):
    bus = connect(rabbit4.mqtt_url)
    seen = listen(bus, name, group=name)
    with pytest.raises(NotReady, match="only one member"):
        bus.subscribe(name, lambda event: None, group=name).wait_ready(1)
    send(bus, name, range(5))
    assert seen.wait(5) == list(range(5))


def test_groups_work_without_the_private_topics_and_queues_say_what_they_lack(
    connect, launch, version
):
    broker = launch(Mosquitto(acl="topic readwrite a/#"))
    bus = connect(broker.url, version)
    listen(bus, "a.#", group="g").subscription.unsubscribe()
    send(bus, "a.x", [1])
    assert listen(bus, "a.#", group="g").wait(1) == [1]
    with pytest.raises(Refused, match=r"Allow '\$eventbus/#'"):
        send(bus, Queue("jobs"), [1])


def test_stopping_gives_back_only_what_was_not_handled(connect, mqtt_url, version):
    bus, running, go, first = connect(mqtt_url, version), threading.Event(), threading.Event(), []

    def handler(event):
        first.append(event.data)
        if event.data == 5:
            running.set()
            go.wait(20)

    bus.subscribe("a.#", handler, group="g").wait_ready(20)
    send(bus, "a.x", range(40))
    assert running.wait(20)
    stopping = threading.Thread(target=bus.stop)
    stopping.start()
    says(bus, "stopping")
    go.set()
    stopping.join()
    rest = listen(connect(mqtt_url, version), "a.#", group="g").wait(40 - len(first))
    assert first + rest == list(range(40))


def test_a_takeover_that_the_broker_announces_twice_is_a_refusal(connect, rabbit4, name):
    bus = connect(rabbit4.mqtt_url, client_id=name)
    rival = ["mosquitto_pub", "-h", rabbit4.host, "-p", str(rabbit4.mqtt_port), "-i", name]
    for count in (1, 2):
        bus.wait_ready(20)
        subprocess.run([*rival, "-u", "guest", "-P", "guest", "-t", name, "-n"], check=True)
        wait_until(lambda count=count: restarts(bus) == count)
    says(bus, f"another client is taking over the client id {name!r}")

"""Links that fail, hosts that refuse, TLS and WebSockets, and the process around the bus."""

import gc
import logging
import operator
import os
import random
import resource
import subprocess
import sys
import threading
import time

import psutil
import pytest

from eventbus import Broker, Bus, Group, NotReady, Secret, Tls, Unroutable
from eventbus.transports.mqtt._connection import MqttClient
from tests.mqtt.helpers import Seen, listen, restarts, says, send
from tests.support import Mosquitto, wait_until


@pytest.mark.parametrize("kind", ["tls", "ws", "wss"])
def test_small_and_large_events_cross_tls_and_websockets(
    connect, launch, certificates, version, kind
):
    broker = launch(Mosquitto(tls=certificates, websockets=True, require_client_cert=True))
    tls = Tls(certificates.ca_cert, certificates.client_cert, certificates.client_key)
    bus = connect(getattr(broker, f"{kind}_url"), version, tls=None if kind == "ws" else tls)
    seen, large = listen(bus, "a", group="g"), os.urandom(6_000_000)
    values = [*range(300), os.urandom(100), os.urandom(9000), "last"]
    send(bus, "a", values)
    assert seen.wait(len(values)) == values
    # Over a WebSocket, Mosquitto sends a large event at 40 kB a second.
    seen = listen(bus if kind == "tls" else connect(broker.url), "large")
    send(bus, "large", [large])
    assert seen.wait(1) == [large]
    assert restarts(bus) == 0


@pytest.mark.parametrize(
    ("scheme", "host", "trusted", "text"),
    [
        ("mqtts", "localhost", False, "not trusted"),
        ("mqtts", "127.0.0.1", True, "not trusted"),
        ("mqtts", "localhost", True, "certificate"),
        ("wss", "localhost", False, "not trusted"),
    ],
    ids=["unknown authority", "wrong name", "no client certificate", "websocket"],
)
def test_a_certificate_that_does_not_do_is_named(
    connect, launch, certificates, scheme, host, trusted, text
):
    broker = launch(Mosquitto(tls=certificates, websockets=True, require_client_cert=True))
    port = broker.tls_port if scheme == "mqtts" else broker.wss_port
    tls = Tls(certificates.ca_cert) if trusted else None
    says(connect(f"{scheme}://{host}:{port}", ready=False, tls=tls), text)


def test_a_port_that_speaks_no_websocket_is_named(connect, mosquitto):
    says(connect(f"ws://{mosquitto.host}:{mosquitto.port}", ready=False), "WebSocket")


def test_a_wrong_password_is_named_never_shown_and_read_anew(
    connect, launch, version, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    broker, file = launch(Mosquitto(users={"ann": "right-secret"})), tmp_path / "password"
    file.write_text("wrong-secret")
    bus = connect(broker.url, version, ready=False, username="ann", password=Secret.file(file))
    says(bus, "Not authorized")
    with pytest.raises(NotReady, match="password") as caught:
        bus.wait_ready(0)
    assert "-secret" not in f"{caught.value} {bus.status()} {bus!r} {caplog.text}"
    file.write_text("right-secret")
    bus.stop()
    with bus:
        bus.wait_ready(20)


def test_a_broker_that_is_absent_at_start_is_waited_for(connect, mosquitto, version):
    mosquitto.kill()
    bus, seen = connect(mosquitto.url, version, ready=False), Seen()
    bus.subscribe("a", seen.__call__)
    bus.publish("a", 1)
    says(bus, "refused")
    mosquitto.start()
    assert seen.wait(1) == [1]


def test_the_first_publish_after_start_is_delivered_every_time(mqtt_url, version):
    for number in range(100):
        bus, seen = Bus(Broker(mqtt_url, mqtt_version=version)), Seen()
        bus.subscribe(f"t{number}", seen.__call__, group=f"g{number}" if number % 2 else None)
        with bus:
            bus.publish(f"t{number}", number)
            assert seen.wait(1) == [number]


def test_the_first_host_is_preferred_again_once_it_is_back(connect, mosquitto, proxy):
    first, second = proxy(mosquitto.url), proxy(mosquitto.url)
    first.refuse()
    bus = connect(first.url, failover=[second.url])
    seen = listen(bus, "a", group="g")
    first.accept()
    second.cut()
    wait_until(lambda: restarts(bus) >= 2)
    send(bus, "a", [1])
    assert seen.wait(1) == [1]
    assert second.connections == 0


def test_a_handler_may_run_for_five_heartbeats(connect, mqtt_url):
    bus, seen = connect(mqtt_url, heartbeat=1), Seen()
    bus.subscribe("a", lambda event: (time.sleep(5), seen(event)), group="g")
    send(bus, "a", [1])
    assert seen.wait(1) == [1]
    bus.wait_idle(20)
    assert (len(seen), restarts(bus)) == (1, 0)


def test_a_silent_link_is_noticed_within_three_heartbeats(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    bus = connect(link.url, heartbeat=1, client_id="me")
    group, transient = listen(bus, "a", group="g"), listen(bus, "a")
    link.silence(new_links=False)
    wait_until(lambda: restarts(bus) >= 3, 3, bus.status)
    send(bus, "a", [1])
    assert group.wait(1) == transient.wait(1) == [1]


def test_a_wall_clock_that_jumps_moves_no_heartbeat_and_no_ttl(mosquitto):
    program = f"""
import itertools, os, queue, signal, time
real, jumps = time.time, itertools.cycle([86_400, -86_400, -time.time(), 10**10, 0])
time.time = lambda: real() + next(jumps)  # Before any import takes the real one.
import eventbus

bus, got = eventbus.Bus("{mosquitto.url}?heartbeat=1"), queue.SimpleQueue()
bus.subscribe("a", lambda event: (time.sleep(0.25), got.put(event.data)), group="g")
bus.start()
for number in range(10):
    bus.publish("a", number, ttl=600 if number % 2 else None)
assert [got.get(timeout=20) for _ in range(10)] == list(range(10))
assert not any(part.counters["reconnects"] for part in bus.status().connections.values())

os.kill({mosquitto.pid}, signal.SIGSTOP)
deadline = time.monotonic() + 20
while "stopped reading" not in bus.status().message:
    assert time.monotonic() < deadline
    time.sleep(0.01)
os.kill({mosquitto.pid}, signal.SIGCONT)
"""
    subprocess.run([sys.executable, "-c", program], timeout=60, check=True)


def test_a_connection_that_the_broker_still_holds_delays_nothing(connect, any_url, proxy, name):
    link = proxy(any_url)
    bus = connect(link.url, client_id=name)
    group, transient = listen(bus, name, group=name), listen(bus, name)
    link.cut(keep_server_side=True)
    wait_until(lambda: restarts(bus) >= 3)
    send(bus, name, [1])
    assert group.wait(1) == transient.wait(1) == [1]
    assert restarts(bus) == 3


@pytest.mark.usefixtures("prompt_reconnects")
def test_ready_is_never_true_while_nothing_is_received_after_cuts_in_mid_reconnect(
    connect, mosquitto, proxy, version
):
    link, chance = proxy(mosquitto.url), random.Random(1)
    bus, publisher = connect(link.url, version), connect(mosquitto.url, version)
    group, transient = listen(bus, "a.#", group="g"), listen(bus, "a.#")
    for number in range(8):
        before = restarts(bus)
        link.cut_twice(chance.randrange(1, 700))
        wait_until(lambda before=before: restarts(bus) >= before + 4)
        wait_until(lambda: link.connections == 3 and bus.status().ready, 20, bus.status)
        send(publisher, "a.x", [number])
        wait_until(lambda number=number: number in group.data and number in transient.data)
    assert transient.data == list(range(8))


def test_an_ack_never_reaches_the_next_connection(connect, mosquitto, proxy, version):
    link, go, seen = proxy(mosquitto.url), threading.Event(), Seen()
    bus, publisher = connect(link.url, version), connect(mosquitto.url, version)
    bus.subscribe("a", lambda event: (seen(event), go.wait(20)), group="g").wait_ready(20)
    send(publisher, "a", [0])
    seen.wait(1)
    link.cut()
    send(publisher, "a", [1, 2])
    wait_until(lambda: restarts(bus) >= 2)
    bus.wait_ready(20)
    go.set()
    wait_until(lambda: 2 in seen.data)
    assert seen.data[-2:] == [1, 2]
    assert restarts(bus) == 2


def test_unconfirmed_events_are_sent_again_in_order_with_their_ids(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    bus, seen = connect(link.url), listen(connect(mosquitto.url), "a")
    link.silence("down", new_links=False)
    receipts = [bus.publish("a", number) for number in range(100)]
    seen.wait(20)
    assert not any(receipt.done for receipt in receipts)
    link.cut()
    assert seen.wait(120) == [*range(20), *range(100)], "the broker allows 20 at a time"
    assert [event.id for event in seen[20:]] == [receipt.id for receipt in receipts]


def test_a_transient_subscription_stays_gone_after_a_reconnect(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    bus = connect(link.url)
    listen(bus, "a").subscription.unsubscribe()
    link.cut()
    with pytest.raises(Unroutable):
        send(bus, "a", [1], mandatory=True)


@pytest.mark.slow
@pytest.mark.usefixtures("prompt_reconnects")
def test_no_event_is_lost_through_50_cuts_and_3_restarts(connect, launch, proxy, version):
    broker = launch(Mosquitto(persistence=True, config=["max_queued_messages 0"]))
    link, got, total = proxy(broker.url), set(), 50_000
    consumer, publisher = connect(link.url, version), connect(link.url, version)
    consumer.subscribe("a", lambda event: got.add(event.data), group="g").wait_ready(20)
    receipts, batch = [], total // 53 + 1
    for fault in range(53):
        numbers = range(fault * batch, min((fault + 1) * batch, total))
        receipts += [publisher.publish("a", number) for number in numbers]
        wait_until(lambda numbers=numbers: numbers[0] in got, 30, consumer.status)
        if fault % 17 == 16:
            broker.restart()
        else:
            link.cut()
    for receipt in receipts:
        receipt.wait(30)
    wait_until(lambda: len(got) == total, 30, lambda: f"{total - len(got)} are missing")
    assert restarts(consumer) >= 53


def test_reconnects_and_subscriptions_leave_nothing_behind(connect, mosquitto, proxy):
    link, process = proxy(mosquitto.url), psutil.Process()

    def use():
        gc.collect()
        return threading.active_count(), process.num_fds()

    gc.disable()  # A socket must be closed, not collected.
    try:
        before = use()
        bus = connect(link.url)
        bus.declare(Group("d", "a"))
        for number in range(40):
            listen(bus, "a", group="g" if number % 2 else None).subscription.unsubscribe()
            if number % 8 == 0:
                link.cut()
        bus.stop()
        wait_until(lambda: link.connections == 0)
        wait_until(lambda: process.num_fds() <= before[1])
        wait_until(lambda: use()[0] <= before[0], message=threading.enumerate)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.usefixtures("prompt_reconnects")
def test_a_thousand_reconnects_leave_nothing_behind(connect, mosquitto, proxy, caplog):
    caplog.set_level(logging.ERROR, "eventbus")  # A kept record would keep its connection.
    link, process = proxy(mosquitto.url), psutil.Process()
    bus = connect(link.url)
    listeners = [listen(bus, "a", group=f"g{n}" if n < 5 else None) for n in range(142)]

    def use():
        gc.collect()
        clients = sum(issubclass(type(one), MqttClient) for one in gc.get_objects())
        return clients, threading.active_count(), process.num_fds()

    before = use()
    for cut in range(1, 8):
        link.cut()
        wait_until(
            lambda cut=cut: restarts(bus) >= 143 * cut and bus.status().ready,
            60,
            lambda: (restarts(bus), bus.status().message),
        )
    wait_until(lambda: all(map(operator.le, use(), before)), 20, lambda: f"{before}, {use()}")
    send(bus, "a", [1])
    assert all(seen.wait(1) == [1] for seen in listeners)


def test_descriptors_above_1023_work(connect, launch, certificates):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2048, hard)), hard))
    broker = launch(Mosquitto(tls=certificates, websockets=True))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        bus = connect(broker.wss_url, tls=Tls(certificates.ca_cert))
        seen = listen(bus, "a", group="g")
        send(bus, "a", [1])
        assert seen.wait(1) == [1]
    finally:
        for file in files:
            os.close(file)


def test_stop_is_prompt_while_a_host_accepts_and_says_nothing(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    link.silence()
    bus = connect(link.url, ready=False)
    bus.subscribe("a", print, group="g")
    wait_until(lambda: link.connections >= 2)
    began = time.monotonic()
    bus.stop()
    assert time.monotonic() - began < 5


def test_forked_copies_of_a_bus_do_not_share_a_client_id_and_exit_without_stop(connect, mqtt_url):
    seen = listen(connect(mqtt_url), "a")
    program = f"""
import os, eventbus
bus = eventbus.Bus("{mqtt_url}")
child = os.fork()
bus.start()

for _ in range(200):
    bus.publish("a", 0).wait(20)
assert not any(part.counters["reconnects"] for part in bus.status().connections.values())
bus.publish("a", "last")
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], timeout=60, check=True)
    assert seen.wait(402).count("last") == 2

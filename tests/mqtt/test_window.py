"""Publishing within the broker's window, and to a broker that takes no more."""

import contextlib
import os
import signal
import socket
import threading

import pytest

from actors.messages import Confirmed
from actors.model import TOPIC, Message, Outgoing
from eventbus import Broker, Bus, BusError, Full, Queue
from eventbus.transports.mqtt import create
from tests.mqtt.helpers import CONNACK, listen, says, scripted, send
from tests.support import wait_until
from tests.support.handles import handle_for


@contextlib.contextmanager
def frozen(broker):
    os.kill(broker.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(broker.pid, signal.SIGCONT)


def test_events_of_every_kind_keep_their_order_behind_a_full_window(connect, mosquitto):
    bus = connect(mosquitto.url)
    seen = listen(bus, "a")
    kinds = [{}] * 30 + [{"ttl": 600}, {}, {"headers": {"h": 1}}, {"persist": False}]
    with frozen(mosquitto):
        receipts = [bus.publish("a", n, **kinds[n % len(kinds)]) for n in range(340)]
    for receipt in receipts:
        receipt.wait(20)
    assert sorted(seen.wait(340)) == list(range(340))
    persistent = [n for n in range(340) if "persist" not in kinds[n % len(kinds)]]
    assert [n for n in seen.data if n in persistent] == persistent


def test_a_ttl_that_runs_out_behind_a_full_window_is_honoured(connect, mosquitto, proxy):
    link = proxy(mosquitto.url)
    bus, seen = connect(link.url), listen(connect(mosquitto.url), "a")
    link.silence("down")
    for number in range(25):
        bus.publish("a", number)
    late = bus.publish("a", "late", ttl=0.2)
    with pytest.raises(TimeoutError):
        bus.publish("a", "last").wait(0.3)
    link.resume()
    assert seen.wait(26) == [*range(25), "last"]
    with pytest.raises(BusError, match="ttl"):
        late.wait(20)


def test_a_queue_that_is_made_again_gets_no_other_queues_events(connect, mosquitto):
    publisher, other = connect(mosquitto.url), connect(mosquitto.url)
    send(publisher, Queue("old"), [0])
    other.delete(Queue("old"))
    with frozen(mosquitto):
        receipts = [publisher.publish(Queue(name), name) for name in ("old", "new")]
        wait_until(lambda: any(t.name == "Declaration" for t in threading.enumerate()))
    for receipt in receipts:
        receipt.wait(20)
    assert listen(other, Queue("new")).wait(1) == ["new"]
    assert listen(other, Queue("old")).wait(1) == ["old"]


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="Only Linux has TCP_QUICKACK.")
def test_the_last_answers_of_a_burst_do_not_wait_for_a_delayed_tcp_ack():
    def answer_one(link, _):
        link.sendall(CONNACK)
        link.recv(4096)
        link.sendall(b"\x40\x02\0\x01")

    told, quick = [], (socket.IPPROTO_TCP, socket.TCP_QUICKACK)
    with scripted(answer_one) as port:
        driver = create(Broker(f"mqtt://127.0.0.1:{port}"), None).driver(None, None)
        driver.connect()
        with socket.socket(fileno=os.dup(driver.fileno())) as sock:
            sock.setsockopt(*quick, 0)
            driver.open(handle := handle_for(None, 0, told.append))
            driver.publish(handle, 1, [Outgoing(TOPIC, Message("a", b""), None)] * 2)
            wait_until(lambda: driver.turn() and Confirmed((1,)) in told)
            assert sock.getsockopt(*quick)
        driver.disconnect(graceful=False)


def test_a_broker_that_stops_reading_blocks_publishers_and_loses_nothing(
    connect, mosquitto, version
):
    seen = listen(connect(mosquitto.url, version), "a", group="g")
    bodies = [bytes([number]) * 1_000_000 for number in range(16)]  # More than sockets hold.
    with Bus(Broker(mosquitto.url, mqtt_version=version, heartbeat=1), max_pending=16) as bus:
        bus.wait_ready(20)
        with frozen(mosquitto):
            receipts = [bus.publish("a", body) for body in bodies]
            with pytest.raises(Full):
                bus.publish("a", b"no room", timeout=0.1)
            says(bus, "stopped reading")
            assert not bus.status().ready
            assert not any(receipt.done for receipt in receipts)
        for receipt in receipts:
            receipt.wait(20)
    wait_until(lambda: bodies[-1] in seen.data, 20)
    assert list(dict.fromkeys(seen.data)) == bodies


def test_a_memory_alarm_blocks_publishers_while_consumers_drain(connect, rabbit4, name):
    groups = [listen(connect(rabbit4.mqtt_url, v), name, group=name + v) for v in ("5", "3.1.1")]
    for seen in groups:
        seen.subscription.pause()
    with Bus(Broker(rabbit4.mqtt_url, heartbeat=1), max_pending=5) as bus:
        send(bus, name, range(40))
        rabbit4.memory_alarm()
        says(bus, "stopped reading")
        receipts = [bus.publish(name, number) for number in range(40, 45)]
        with pytest.raises(Full):
            bus.publish(name, "no room", timeout=0.1)
        for seen in groups:
            seen.subscription.resume()
            assert seen.wait(40) == list(range(40))
        rabbit4.memory_alarm(False)
        for receipt in receipts:
            receipt.wait(20)
    assert all(seen.wait(45) == list(range(45)) for seen in groups)

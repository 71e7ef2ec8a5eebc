"""Events of 1 MB take bounded memory, wherever they wait."""

import contextlib
import sqlite3
import subprocess
import sys
import threading

import pytest

from eventbus import Bus, Full, Queue
from tests.support import free_port
from tests.support.peak_memory import peak_megabytes

TIMEOUT = 60
BODY = bytes(1_000_000)

PROGRAM = """
import os, sys, threading, time
from eventbus import *

case, url, store = sys.argv[1:]
jobs, options = Queue("jobs"), {}
if case == "forwarder":
    east = Connector("east", url, [Address("all", pattern="#")])
    options = {"connectors": [east], "forwarders": [Forwarder("f", jobs, "east/t", "out")]}
handled = threading.Semaphore(0)

def slow(event):
    if case == "retries" and event.attempt == 1:
        raise ValueError
    time.sleep(0.003)
    handled.release()

count = 300 if case == "outbox" else 200
with Bus(url if case == "outbox" else None, store=store or None, codec="bytes", **options) as bus:
    if case in ("handler", "retries"):
        subscription = bus.subscribe(jobs, slow, retry=Retry(delay=2))
        subscription.wait_ready(60)
    for _ in range(count):
        receipt = bus.publish("t" if case == "outbox" else jobs, os.urandom(1000) * 1000)
    receipt.wait(60)
    print(flush=True)
    if case in ("outbox", "forwarder"):
        wait = lambda: [one.counters.get("confirmed") for one in bus.status().connections.values()]
        while count not in wait():
            time.sleep(0.05)
    else:
        assert all(handled.acquire(timeout=60) for _ in range(count))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(autouse=True)
def freed_memory_is_returned_at_once(monkeypatch):
    """As the manual advises for free-threaded Python, whose allocator keeps it for a while."""
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "0")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("case", ["outbox", "forwarder", "handler", "retries"])
def test_a_backlog_of_large_events_takes_under_150_mb(case, request, proxy, tmp_path):
    link, store = None, "" if case == "handler" else tmp_path / "events.db"
    if case in ("outbox", "forwarder"):
        link = proxy(request.getfixturevalue("vhost4").url)
        link.refuse()
    if case == "forwarder":
        with Bus(request.getfixturevalue("vhost4").url) as other:
            other.subscribe("t", print, group="g", limit=1, overflow="drop_oldest").wait_ready(30)
    command = [sys.executable, "-c", PROGRAM, case, link.url if link else "", store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        try:
            child.stdout.readline()
            if link:
                link.accept()
            peak = int(child.communicate(timeout=2 * TIMEOUT)[0]) * 1024
        finally:
            child.kill()
    print(f"{case}: {peak / 1e6:.0f} MB")
    assert peak < 150e6


def accepted(bus, address, most, **options):
    """How many large events go in without a wait."""
    for count in range(most):
        try:
            bus.publish(address, BODY, timeout=0, **options)
        except Full:
            return count
    return most


@pytest.mark.parametrize(("max_pending", "least"), [(1000, 45), (10_000, 45), (30_000, 135)])
def test_the_publish_buffer_holds_50_mb_for_each_10_000_of_max_pending(max_pending, least):
    bus = Bus(f"mqtt://127.0.0.1:{free_port()}", codec="bytes", max_pending=max_pending)
    bus.start()
    try:
        assert least < accepted(bus, "t", 500, persist=False) < 1.25 * least
    finally:
        bus.stop(0)


@pytest.mark.parametrize("stored", [False, True])
def test_a_queue_behind_a_busy_handler_blocks_at_50_mb_until_it_is_paused(stored, tmp_path):
    gate, seen = threading.Event(), []
    with Bus(store=tmp_path / "db" if stored else None, codec="bytes") as bus:
        subscription = bus.subscribe(Queue("q"), lambda _: seen.append(gate.wait()), prefetch=1)
        subscription.wait_ready(TIMEOUT)
        for _ in range(2):  # The bytes are counted off again.
            gate.clear()
            count = accepted(bus, Queue("q"), 500, persist=False)
            subscription.pause()
            for _ in range(100):
                bus.publish(Queue("q"), BODY, persist=False, timeout=TIMEOUT)
            gate.set()
            subscription.resume()
            bus.wait_idle(TIMEOUT)
            assert (45 < count < 60, len(seen)) == (True, count + 100)
            seen.clear()


def test_a_queue_that_nobody_reads_yet_takes_large_events_without_a_wait():
    with Bus(codec="bytes") as bus:
        assert accepted(bus, Queue("unread"), 200) == 200
        with bus.stream("t"):
            bus.wait_ready(TIMEOUT)
            assert accepted(bus, "t", 200) == 200


def test_a_handler_can_put_more_than_50_mb_in_its_own_queue(monkeypatch):
    monkeypatch.setattr("eventbus.transports.memory._queue._HANDLER_WAIT", 0.05)
    seen = []

    def split(event):
        seen.append(len(event.data))
        for _ in range(0 if event.data else 200):
            bus.publish("t", BODY)

    with Bus(codec="bytes") as bus:
        bus.subscribe("t", split)
        bus.publish("t", b"")
        bus.wait_idle(TIMEOUT)
    assert seen == [0] + [len(BODY)] * 200


def test_mandatory_events_that_wait_for_a_silent_broker_take_room(mqtt_url, proxy, tmp_path):
    link = proxy(mqtt_url)
    with Bus(link.url, store=tmp_path / "db", codec="bytes", max_pending=10) as bus:
        bus.wait_ready(TIMEOUT)
        link.silence()
        receipts = []
        with pytest.raises(Full):
            for _ in range(100):
                receipts.append(bus.publish("t", b"", mandatory=True, timeout=0.2))
        link.refuse()
        link.cut()
        receipts.append(bus.publish("t", b"", mandatory=True, timeout=TIMEOUT))
        for receipt in receipts:
            receipt.wait(TIMEOUT)


RELAY = """
import sys, time
from eventbus import Bus

with Bus(sys.argv[1], database=sys.argv[2], name="shop", codec="bytes") as bus:
    while 200 not in [one.counters.get("confirmed") for one in bus.status().connections.values()]:
        time.sleep(0.05)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_database_s_outbox_of_large_events_takes_under_150_mb(mqtt_url, tmp_path):
    database = f"sqlite:///{tmp_path}/shop.db"
    bus = Bus(mqtt_url, database=database, name="shop", codec="bytes")
    bus.migrate()
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        for _ in range(200):
            with connection:
                connection.execute("begin")
                bus.publish("t", BODY, transaction=connection)
    command = [sys.executable, "-c", RELAY, mqtt_url, database]
    peak = int(subprocess.check_output(command, timeout=2 * TIMEOUT)) * 1024
    print(f"{peak / 1e6:.0f} MB")
    assert peak < 150e6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("broker", ["rabbitmq", "sqlite"])
def test_large_events_behind_a_slow_handler_stay_with_the_broker(broker, request, tmp_path):
    url = (
        request.getfixturevalue("vhost4").url
        if broker == "rabbitmq"
        else f"sqlite:///{tmp_path}/db"
    )
    with Bus(url) as bus:
        for _ in range(200):
            bus.publish(Queue("jobs"), BODY, codec="bytes")
        bus.flush(TIMEOUT)
    print(f"{(peak := peak_megabytes(url, 80)):.0f} MB")
    assert peak < 150

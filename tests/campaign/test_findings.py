"""What campaigns have found, each in its smallest form."""

import gc
import itertools
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.sdk.trace import TracerProvider

from actors.messages import ChannelHandle
from eventbus import Broker, Bus, Group, Telemetry
from tests.support import wait_until

SIGNALLED_ELSEWHERE = """
import signal, threading, time
from eventbus import Bus

def signal_this_thread(event):
    time.sleep(0.3)  # Nothing tells when the main thread has blocked.
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

bus = Bus()
bus.subscribe("go", signal_this_thread)
bus.publish("go")
bus.run()
"""


def test_run_stops_when_the_kernel_gives_its_signal_to_another_thread():
    subprocess.run([sys.executable, "-c", SIGNALLED_ELSEWHERE], timeout=15, check=True)


def test_a_key_keeps_its_order_while_the_broker_holds_a_lost_connection(vhost4, proxy):
    link, seen = proxy(vhost4.url), []
    with Bus(Broker(link.url, heartbeat=2)) as pool, Bus(vhost4.url) as publisher:
        pool.subscribe("t", lambda event: seen.append(event.data), group="g", key=lambda _: 0)
        pool.wait_ready(30)
        link.cut(keep_server_side=True)
        wait_until(lambda: link.accepted == 4)
        pool.wait_ready(30)
        for n in range(10):
            publisher.publish("t", n)
        wait_until(lambda: len(seen) == 10, timeout=30)
    assert seen == list(range(10))


def test_a_keyed_group_does_not_wait_for_ever_for_a_lost_connection(vhost4, proxy, monkeypatch):
    monkeypatch.setattr("eventbus.transports.amqp._consumer_lock._LONGEST_LOCK_WAIT", 2.0)
    link, seen = proxy(vhost4.url), []
    with Bus(Broker(link.url, heartbeat=600)) as bus:
        keyed = bus.subscribe("t", print, group="g", key=lambda _: 0)
        bus.subscribe("other", seen.append)
        bus.wait_ready(30)
        link.cut(keep_server_side=True)
        wait_until(lambda: "keys in order" in bus.status().subscriptions[keyed.name].message)
        bus.publish("other")
        wait_until(lambda: seen)
        bus.wait_ready(30)


def test_a_traced_subscription_keeps_nothing_of_its_lost_connections(vhost4, proxy):
    link, seen = proxy(vhost4.url), set()
    with Bus(link.url, telemetry=Telemetry(TracerProvider())) as bus:
        bus.subscribe("t", lambda event: seen.add(event.data), group="kept")
        for n in range(8):
            bus.publish("t", n)
            wait_until(lambda n=n: n in seen)
            link.cut()
        gc.collect()
        handles = [one for one in gc.get_objects() if type(one) is ChannelHandle and one.queue]
    assert sum(handle.queue.name == "kept" for handle in handles) <= 4


def test_a_key_keeps_its_order_on_a_quorum_queue_through_unsubscribes(vhost4):
    def handle(event):
        firsts.setdefault(event.data)

    def publish():
        while not done.is_set():
            receipts.append(bus.publish("t", next(numbers)))
            if len(receipts) > 100:
                receipts.popleft().wait(30)

    firsts, numbers, receipts, done = {}, itertools.count(), deque(), threading.Event()
    with Bus(Broker(vhost4.url, queue_type="quorum")) as bus, ThreadPoolExecutor(1) as pool:
        bus.declare(Group("g", "t"))
        publishing = pool.submit(publish)
        try:
            for _ in range(25):
                with bus.subscribe("t", handle, group="g", key=lambda e: e.data % 8, prefetch=1000):
                    goal = len(firsts) + 300
                    wait_until(lambda goal=goal: len(firsts) > goal, 30)
        finally:
            done.set()
        publishing.result()
    for key in range(8):
        order = [n for n in firsts if n % 8 == key]
        assert order == sorted(order)

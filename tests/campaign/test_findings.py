"""What campaigns have found, each in its smallest form."""

import gc
import subprocess
import sys

from opentelemetry.sdk.trace import TracerProvider

from actors.ports import Flow
from eventbus import Broker, Bus, Telemetry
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
    monkeypatch.setattr("eventbus.transports.amqp._fence._LONGEST", 2.0)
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
        flows = [one for one in gc.get_objects() if type(one) is Flow and one.source]
    assert sum(flow.source.name == "kept" for flow in flows) <= 4

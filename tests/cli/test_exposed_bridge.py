"""Plain clients of a local broker talk to a remote one through `eventbus bridge`."""

import json
import signal

import pika
import pytest

from tests.mqtt.helpers import MosquittoSub, mosquitto_pub
from tests.support import Mosquitto, wait_until

FILE = """
name = "edge"
broker = "{local}"
listen = 0

[[connectors]]
name = "east"
url = "{remote}"
addresses = [{{ name = "orders", pattern = "orders.#", expose = "{expose}" }}]
"""


class PikaClient:
    def __init__(self, launch, request):
        self.url = launch(request.getfixturevalue("rabbit4").vhost()).url
        connection = launch(pika.BlockingConnection(pika.URLParameters(f"{self.url}?heartbeat=0")))
        self._channel = connection.channel()
        self._channel.confirm_delivery()
        self._channel.exchange_declare("events", "topic", durable=True)

    def listen(self, pattern):
        self._channel.queue_declare("plain", durable=True)
        self._channel.queue_bind("plain", "events", pattern)

    def send(self, topic, body):
        self._channel.basic_publish("events", topic, body, pika.BasicProperties(delivery_mode=2))

    def read(self, count):
        def one():
            method, _, body = self._channel.basic_get("plain", auto_ack=True)
            return method and f"{method.routing_key} {body.decode()}"

        return [wait_until(one, 60) for _ in range(count)]


class MosquittoClient:
    def __init__(self, launch, request):
        self._broker = launch(Mosquitto())
        self.url = self._broker.url

    def listen(self, pattern):
        self._session = MosquittoSub(self._broker, pattern.replace(".", "/"))

    def send(self, topic, body):
        mosquitto_pub(self._broker, topic.replace(".", "/"), "-q", "1", "-m", body)

    def read(self, count):
        return [line.replace("/", ".") for line in self._session.read(count)]


def forwarder(daemon, name):
    return json.loads(daemon.get("/status")[1])["forwarders"][name]


@pytest.mark.slow
@pytest.mark.parametrize("far_kind", [PikaClient, MosquittoClient])
@pytest.mark.parametrize("near_kind", [PikaClient, MosquittoClient])
def test_what_plain_clients_send_waits_out_an_outage_and_restarts(
    near_kind, far_kind, launch, request, proxy, spawn, tmp_path
):
    near, far = near_kind(launch, request), far_kind(launch, request)
    link, file = proxy(far.url), tmp_path / "bridge.toml"
    near.listen("east.#")
    far.listen("orders.#")

    def write(expose):
        file.write_text(FILE.format(local=near.url, remote=link.url, expose=expose))

    def start_in_the_outage():
        daemon = spawn("bridge", "bridge.toml")
        wait_until(lambda: "refused" in forwarder(daemon, "east.out")["message"], 60)
        return daemon

    def wait_for_echoes(name, count):
        wait_until(lambda: forwarder(daemon, name)["counters"]["echoes"] == count, 60)

    write("out")
    daemon = spawn("bridge", "bridge.toml")
    daemon.wait_ready()
    write("Both")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.says("Reloaded")
    daemon.wait_ready()

    link.refuse()
    link.cut()
    wait_until(lambda: not forwarder(daemon, "east.out")["ready"], 60)
    near.send("east.orders.new", "1")
    far.send("orders.done", "a")
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait(60) == 0
    near.send("east.orders.new", "2")
    daemon = start_in_the_outage()
    near.send("east.orders.new", "3")
    daemon.process.kill()
    daemon.process.wait()
    daemon = start_in_the_outage()
    link.accept()
    wait_for_echoes("east.in", 3)
    wait_for_echoes("east.out", 1)
    assert 'eventbus_forwarder_echoes_total{name="east.in"' in daemon.get("/metrics")[1]

    # Anything that came twice would stand before this last event.
    near.send("east.orders.end", ".")
    sent = [f"orders.new {n}" for n in "123"]
    assert far.read(5) == ["orders.done a", *sent, "orders.end ."]
    assert near.read(5) == [f"east.{line}" for line in (*sent, "orders.done a", "orders.end .")]


@pytest.mark.parametrize("near_kind", [PikaClient, MosquittoClient])
def test_a_bridge_that_first_starts_in_an_outage_collects(
    near_kind, launch, request, proxy, spawn, tmp_path
):
    near, far = near_kind(launch, request), MosquittoClient(launch, request)
    link = proxy(far.url)
    link.refuse()
    far.listen("orders.#")
    (tmp_path / "b.toml").write_text(FILE.format(local=near.url, remote=link.url, expose="out"))
    daemon = spawn("bridge", "b.toml")
    wait_until(lambda: "'forwarder east.out': open" in daemon.get("/status")[1], 60)
    near.send("east.orders.new", "1")
    link.accept()
    assert far.read(1) == ["orders.new 1"]

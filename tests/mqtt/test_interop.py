"""Other clients read what the bus writes, and the bus reads what they write."""

import json

import pika
import pytest

from eventbus import Queue
from tests.mqtt.helpers import MosquittoSub, listen, mosquitto_pub, restarts, send
from tests.support import wait_until


def user_property(name, value):
    return "-D", "publish", "user-property", name, value


def test_mosquitto_sub_reads_a_plain_body_at_the_qos_asked_for(connect, mosquitto, version):
    outsider = MosquittoSub(mosquitto, "orders/#", version)
    send(connect(mosquitto.url, version), "orders.created", [{"id": 7}])
    assert outsider.read(1, "%t %q %p") == ['orders/created 1 {"id":7}']


def test_mosquitto_sub_reads_the_protocols_own_properties(connect, mosquitto):
    outsider = MosquittoSub(mosquitto, "a")
    options = {"headers": {"tenant": "t"}, "id": "i", "correlation_id": "c", "ttl": 100}
    send(connect(mosquitto.url), "a", [1], **options)
    told = json.loads(outsider.read(1, "%j")[0])["properties"]
    assert (told["content-type"], told["correlation-data"]) == ("application/json", "c")
    assert 50 < told["message-expiry-interval"] <= 100
    assert told["user-properties"].keys() == {"tenant", "eventbus-id", "eventbus-time"}
    assert told["user-properties"]["tenant"] == "t"


@pytest.mark.parametrize("qos", "012")
def test_the_bus_reads_mosquitto_pub_at_every_qos(connect, mosquitto, version, qos):
    seen = listen(connect(mosquitto.url, version), "devices/+/up", group="g")
    mosquitto_pub(mosquitto, "devices/10.0.0.1/up", "-q", qos, "-m", '{"t": 1}', version=version)
    assert seen.wait(1) == [{"t": 1}]
    assert (seen[0].topic, seen[0].id, seen[0].time) == ("devices/10.0.0.1/up", None, None)


def test_odd_properties_from_another_client_harm_nothing(connect, mosquitto):
    bus = connect(mosquitto.url)
    seen = listen(bus, "a", group="g")
    odd = [("bom", "\ufeff"), ("twice", "1"), ("twice", "2"), ("eventbus-topic", "b")]
    odd += [("eventbus-time", "soon"), ("eventbus-types", "[")]
    many = [(f"h{n}", "x") for n in range(200)]
    for data, pairs in enumerate((many, odd)):
        options = [word for pair in pairs for word in user_property(*pair)]
        mosquitto_pub(mosquitto, "a", "-q", "1", "-m", str(data), *options)
    assert seen.wait(1) == [1]
    assert (seen[0].topic, seen[0].time) == ("a", None)
    assert dict(seen[0].headers) == {"bom": "\ufeff", "twice": ("1", "2")}
    (letter,) = wait_until(lambda: bus.dead_letters("g"))
    assert (letter.reason, letter.event.body) == ("undecodable", b"0")
    assert restarts(bus) == 0


def test_another_clients_request_is_answered_on_its_response_topic(connect, mosquitto):
    bus = connect(mosquitto.url)
    bus.subscribe("double", lambda event: event.data * 2).wait_ready(20)
    answers = listen(connect(mosquitto.url), "answers/me")
    for reply_to in ("$eventbus/g/home", "answers/me"):
        options = ["-D", "publish", "response-topic", reply_to]
        options += ["-D", "publish", "correlation-data", "c1"]
        mosquitto_pub(mosquitto, "double", "-q", "1", "-m", "21", *options)
    assert answers.wait(1) == [42]
    assert answers[0].correlation_id == "c1"
    assert restarts(bus) == 0


def test_another_client_can_send_to_a_queue(connect, mosquitto, version):
    seen = listen(connect(mosquitto.url, version), Queue("jobs"))
    mosquitto_pub(mosquitto, "eventbus-queue/jobs", "-q", "1", "-m", "1", version=version)
    assert seen.wait(1) == [1]
    assert seen[0].topic == "jobs"


def test_pika_and_the_bus_exchange_events_through_rabbitmq(connect, rabbit4, version, name):
    bus = connect(rabbit4.mqtt_url, version)
    seen = listen(bus, f"{name}.in.#", group=name)
    extras = {"headers": {"tenant": "t"}, "correlation_id": "c"} if version == "5" else {}
    with pika.BlockingConnection(pika.URLParameters(rabbit4.url)) as connection:
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, "amq.topic", f"{name}.out.#")
        send(bus, f"{name}.out.a", [{"n": 1}], **extras)
        method, told, body = next(channel.consume(queue, True, inactivity_timeout=20))
        assert (method.routing_key, json.loads(body)) == (f"{name}.out.a", {"n": 1})
        properties = pika.BasicProperties("application/json", delivery_mode=2, **extras)
        channel.basic_publish("amq.topic", f"{name}.in.b", b'{"n": 2}', properties)
    assert seen.wait(1) == [{"n": 2}]
    assert seen[0].topic == f"{name}.in.b"
    if version == "5":
        assert (told.content_type, told.headers["tenant"]) == ("application/json", "t")
        assert (seen[0].headers["tenant"], seen[0].correlation_id) == ("t", "c")

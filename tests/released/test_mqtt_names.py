"""What an operator and other clients see on an MQTT broker."""

import base64
import json
import re
import time

import paho.mqtt.client as paho
import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from eventbus import Broker, Bus, Group, Queue
from tests.released.helpers import PATIENCE, Like, assert_includes, fail, ignore
from tests.support import Mosquitto, wait_until

EVENT = {"id": "one", "correlation_id": "cart", "headers": {"shop": "north"}}
MESSAGE = {
    "body": b'{"id":7}',
    "ContentType": "application/json",
    "CorrelationData": b"cart",
    "user": {"eventbus-id": "one", "eventbus-time": Like(r"\d{10}\.\d+"), "shop": "north"},
}
CAUSE = {
    "eventbus-dead-group": "billing",
    "eventbus-dead-reason": "failed",
    "eventbus-dead-error": Like("RuntimeError: no good.*"),
    "eventbus-dead-attempts": "1",
}


def described(properties, body):
    user = dict(getattr(properties, "UserProperty", ()))
    return vars(properties) | {"user": user, "body": body}


def unwrapped(payload):
    """Read the envelope: `EVB`, the version 1, an MQTT 5 property block, and the body."""
    assert payload[:4] == b"EVB\x01"
    properties, size = Properties(PacketTypes.PUBLISH).unpack(payload[4:])
    return described(properties, payload[4 + size :])


class Observer:
    """A paho client that sees every message on the broker."""

    def __init__(self, broker):
        self._messages = []
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        self.client.on_message = lambda _, __, message: self._messages.append(message)
        subscribed = []
        self.client.on_subscribe = lambda *_: subscribed.append(True)
        self.client.connect(broker.host, broker.port)
        options = paho.SubscribeOptions(qos=1, retainAsPublished=True)
        self.client.subscribe([("#", options), ("$eventbus/#", options)])
        self.client.loop_start()
        wait_until(lambda: subscribed, PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.disconnect()
        self.client.loop_stop()

    def wait_for(self, topic, wanted=lambda message: True):
        """The first message on a topic, with its properties, as one dictionary."""

        def first():
            for one in list(self._messages):
                fields = {"topic": one.topic, "qos": one.qos, "retain": one.retain}
                message = described(one.properties, one.payload) | fields
                if one.topic == topic and wanted(message):
                    return message
            return None

        return wait_until(first, PATIENCE, lambda: {one.topic for one in self._messages})

    def wait_for_mark(self, topic, state):
        def wanted(message):
            return message["retain"] and json.loads(message["body"] or "{}").get("state") == state

        return json.loads(self.wait_for(topic, wanted)["body"])


@pytest.fixture
def broker(launch):
    return launch(Mosquitto(config=["log_type notice", "log_type subscribe"]))


@pytest.fixture
def observer(broker, launch):
    return launch(Observer(broker))


@pytest.fixture(params=["5", "3.1.1"])
def version(request):
    return request.param


def wait_for_subscriptions(broker, *expected):
    """Each is a client id and a filter, which Mosquitto's log must show at QoS 1."""

    def missing():
        return set(expected) - set(re.findall(r"^\d+: (\S+) 1 (\S+)$", broker.log(), re.MULTILINE))

    wait_until(lambda: not missing(), PATIENCE, lambda: f"{missing()} not in {broker.log()}")


def test_sessions_and_their_marks(broker, observer, version):
    with Bus(Broker(broker.url, mqtt_version=version, client_id="worker-1"), name="shop") as bus:
        bus.subscribe("orders.*.paid", ignore, group="billing")
        bus.subscribe(Queue("jobs"), ignore)
        bus.subscribe("news.*", ignore, persist=True)
        bus.declare(Group("long" * 20, "orders.#"))
        bus.publish("orders.created").wait(PATIENCE)
        bus.wait_ready(PATIENCE)

        wait_for_subscriptions(
            broker,
            ("eventbus:billing", "orders/+/paid"),
            ("eventbus:billing", "$eventbus/billing/home/in/#"),
            ("eventbus:jobs", "eventbus-queue/jobs/#"),
            ("eventbus:shop%2Enews%2E%2A", "news/+"),
            (f"eventbus:{('long' * 10)[:39]}~5aa1dce72836fe4d935f7142", "orders/#"),
        )
        assert re.search(r" as eventbus:billing \(p\d, c0,", broker.log())  # No clean start.
        assert " as worker-1 (" in broker.log()
        mark = observer.wait_for_mark("$eventbus/billing/home", "held")
        assert_includes(mark, {"token": Like(".+"), "member": "worker-1:0" * (version == "5")})
        assert "orders/+/paid" in mark["filters"]
        observer.wait_for_mark("$eventbus/~clients/worker-1", "held")
    observer.wait_for_mark("$eventbus/billing/home", "free")


def test_the_sessions_of_a_group_with_two_members(broker, observer, launch):
    for client_id in ("worker-1", "worker-2"):
        bus = launch(Bus(Broker(broker.url, client_id=client_id)))
        bus.subscribe("orders.#", ignore, group="billing").wait_ready(PATIENCE)
    wait_for_subscriptions(
        broker,
        ("eventbus:billing", "$share/billing/orders/#"),
        ("eventbus:billing:worker-2:0", "$share/billing/orders/#"),
        ("eventbus:billing:worker-2:0", "$eventbus/billing/worker-2:0/in/#"),
    )
    observer.wait_for_mark("$eventbus/billing/worker-2:0", "held")


def test_an_event_on_version_5(broker, observer):
    with Bus(broker.url) as bus:
        bus.publish("orders.created", {"id": 7}, ttl=600, **EVENT)
        bus.publish("devices.10%2E0%2E0%2E1.up", headers={"n": 3, "raw": b"\xff"}, persist=False)
        bus.publish(Queue("jobs"), {"id": 7}, **EVENT)
        bus.publish("plain", 1, retain=True)

    message = observer.wait_for("orders/created")
    assert_includes(message, MESSAGE | {"qos": 1, "retain": False})
    assert float(message["user"]["eventbus-time"]) == pytest.approx(time.time(), abs=120)
    assert 480 < message["MessageExpiryInterval"] <= 600

    message = observer.wait_for("devices/10.0.0.1/up")
    raw = base64.b64encode(b"\xc4\x01\xff").decode()
    assert_includes(message, {"qos": 0, "user": {"n": "3", "raw": raw}})
    assert_includes(json.loads(message["user"]["eventbus-types"]), {"n": "json", "raw": "msgpack"})

    assert_includes(observer.wait_for("eventbus-queue/jobs"), MESSAGE)
    user = {"eventbus-id": Like("[0-9a-f]{32}"), "eventbus-time": Like(r"\d{10}\.\d+")}
    assert_includes(observer.wait_for("plain"), {"body": b"1", "retain": True, "user": user})


def test_an_event_on_version_311(broker, observer):
    with Bus(Broker(broker.url, mqtt_version="3.1.1"), name="shop") as bus:
        bus.publish("orders.bare", {"id": 7})
        bus.publish(Queue("jobs"), {"id": 7})
        event = EVENT | {"headers": {"shop": "north", "Not-An-Extension": 1}}
        bus.publish("orders.created", {"id": 7}, codec="cloudevents", **event)

    for topic in ("orders/bare", "eventbus-queue/jobs"):
        assert_includes(observer.wait_for(topic), {"body": b'{"id":7}', "qos": 1})
    assert_includes(
        json.loads(observer.wait_for("orders/created")["body"]),
        {
            "specversion": "1.0",
            "id": "one",
            "time": Like(r"\d{4}-.+"),
            "source": "shop",
            "type": "orders.created",
            "datacontenttype": "application/json",
            "data": {"id": 7},
            "correlationid": "cart",
            "shop": "north",
            "eventbusheaders": base64.b64encode(b"\x81\xb0Not-An-Extension\x01").decode(),
        },
    )


def test_a_dead_letter_and_its_replay_are_in_an_envelope(broker, observer, version):
    event, message = (EVENT, MESSAGE) if version == "5" else ({}, {"body": MESSAGE["body"]})
    with Bus(Broker(broker.url, mqtt_version=version)) as bus:
        subscription = bus.subscribe("orders.#", fail, group="billing")
        bus.publish("orders.created", {"id": 7}, **event)
        letter = unwrapped(observer.wait_for("$eventbus/billing/dead/in/wrapped")["body"])
        subscription.unsubscribe()
        assert bus.replay("billing") == 1
        replay = unwrapped(observer.wait_for("$eventbus/billing/home/in/wrapped")["body"])

    wait_for_subscriptions(broker, ("eventbus:billing:dead", "$eventbus/billing/dead/in/#"))
    assert_includes(letter, message)
    assert_includes(letter["user"], CAUSE | {"eventbus-topic": "orders.created"})
    assert_includes(
        json.loads(letter["user"]["eventbus-types"]), {"eventbus-dead-attempts": "json"}
    )
    assert_includes(replay, message)
    assert_includes(replay["user"], {"eventbus-topic": "orders.created", "eventbus-attempt": "1"})
    assert CAUSE.keys().isdisjoint(replay["user"])


def test_requests_and_replies(broker, observer):
    with Bus(broker.url) as bus:
        bus.subscribe("double", lambda event: event.data * 2)
        assert bus.request("double", 21) == 42
        request = observer.wait_for("double")
        assert request["ResponseTopic"] == Like(r"\$eventbus/~replies/[^/]+")
        answer = {"body": b"42", "CorrelationData": request["CorrelationData"]}
        assert_includes(observer.wait_for(request["ResponseTopic"]), answer)

        properties = Properties(PacketTypes.PUBLISH)
        properties.ResponseTopic, properties.CorrelationData = "back", b"\xff"
        observer.client.publish("double", b"null", qos=1, properties=properties)
        error = {"CorrelationData": b"\xff", "user": {"eventbus-error": Like(".*TypeError.*")}}
        assert_includes(observer.wait_for("back"), error)

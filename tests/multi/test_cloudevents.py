"""CloudEvents from other producers, on a bus with two brokers."""

import json
from urllib.parse import urlsplit

import paho.mqtt.publish
import pika
from paho.mqtt.client import MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.multi.helpers import LONG, count, data, listen
from tests.support import wait_until

STRUCTURED = "application/cloudevents+json"


def send_amqp(url, body, **properties):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("events", "orders", body, pika.BasicProperties(**properties))


def send_mqtt(url, body, content_type, user=()):
    properties, where = Properties(PacketTypes.PUBLISH), urlsplit(url)
    properties.ContentType = content_type
    for pair in user:
        properties.UserProperty = pair
    message = {"topic": "orders", "payload": body, "qos": 1, "properties": properties}
    paho.mqtt.publish.multiple([message], where.hostname, where.port, protocol=MQTTv5)


def attributes(source):
    return {"specversion": "1.0", "id": "1", "source": source, "type": "com.example.order"}


def test_sources_that_share_an_id_are_each_handled_once(start, urls):
    bus = start(urls)
    events = listen(bus, "orders", codec="cloudevents")
    for source, id in (("/a", None), ("/b", None), ("/c", "1"), ("/d", "1")):
        body = json.dumps(attributes(source) | {"data": source})
        send_amqp(urls[0], body, content_type=STRUCTURED, message_id=id)
        send_mqtt(urls[1], body, STRUCTURED)
    for source in ("/e", "/f"):
        headers = {f"cloudEvents_{name}": value for name, value in attributes(source).items()}
        send_amqp(urls[0], json.dumps(source), content_type="application/json", headers=headers)
        send_mqtt(urls[1], json.dumps(source), "application/json", attributes(source).items())
    wait_until(lambda: count(bus, "orders", "duplicates") >= 6, LONG, bus.status)
    assert sorted(data(events, 6)) == ["/a", "/b", "/c", "/d", "/e", "/f"]
    assert {(event.id, event.type) for event in events} == {("1", "com.example.order")}

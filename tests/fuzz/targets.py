"""The project's own parsers. Each takes any bytes, and may raise only the error that it states."""

import contextlib
import tempfile
from pathlib import Path

from actors.ports import NOWHERE
from actors.values import Message
from eventbus import Broker, ConfigError, _topics
from eventbus._headers import freeze
from eventbus.transports.amqp import _decoder, _frames
from eventbus.transports.amqp import _properties as amqp_properties
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt import _properties as mqtt_properties

_MESSAGE = Message(
    "orders.created",
    b'{"id": 7}',
    "application/json",
    "0" * 32,
    1.7e9,
    freeze({"n": 1, "nested": {"list": [1.5, None, b"x"]}}),
    correlation_id="c",
)
_FILE = b"""name = "edge"
broker = "amqp://localhost"
listen = "127.0.0.1:9464"
[[connectors]]
name = "east"
url = "mqtts://east.example.com"
password = { env = "EAST_PASSWORD" }
username = "edge"
addresses = [{ name = "orders", pattern = "orders.#" }, { name = "jobs", prefix = "jobs" }]
[[queues]]
name = "jobs"
limit = 10
[[forwarders]]
name = "ship"
local = "jobs"
remote = { queue = "east/jobs" }
direction = "out"
"""


def topics(data):
    text = data.decode(errors="replace")
    with contextlib.suppress(ConfigError):
        _topics.matches(_topics.parse_pattern(text), "a.b.c")
    try:
        topic = _topics.parse_topic(text)
    except ConfigError:
        return
    assert _topics.from_slashed(_topics.slashed(topic)) == topic
    assert _topics.matches("#", topic)


def urls(data):
    with contextlib.suppress(ConfigError):
        repr(Broker(data.decode(errors="replace")))


def amqp(data):
    """A publisher chooses the routing key and the properties; the broker frames them."""
    key, _, properties = data.partition(b"\n")
    key, body = key[:255], b"body"
    method = _frames.DELIVER + b"\1c" + (1).to_bytes(8) + b"\0\1x" + bytes([len(key)]) + key
    header = b"\0\x3c\0\0" + len(body).to_bytes(8) + properties
    frames = _frames.frame(1, 1, method) + _frames.frame(2, 1, header) + _frames.frame(3, 1, body)
    decoder, quickly = _decoder.Decoder(), []
    slowly = decoder.one(NOWHERE, 1, method, properties, body)
    assert slowly.message.body == body
    decoder.many(NOWHERE, 0, frames, 0, quickly)
    for delivery in quickly:
        assert (delivery.message[:5], delivery.flaw) == (slowly.message[:5], slowly.flaw)


def mqtt(data):
    splitter = _packets.Splitter(1024)
    with contextlib.suppress(_packets.Malformed):
        for first, body in splitter.feed(data[:7]) + splitter.feed(data[7:]):
            with contextlib.suppress(_packets.Malformed):
                _packets.read_puback(body)
            at = _packets.read_publish(first, body)[2]
            with contextlib.suppress(_packets.Malformed):
                mqtt_properties.unwrap(body, at)
            mqtt_properties.read("t", body, at, True)


def configuration(data):
    from eventbus.bridges._file import load

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(ConfigError):
        (path := Path(folder, "bridge.toml")).write_bytes(data)
        load(path)


def _publish(rest):
    return _packets.frame(0x32, _packets.counted(b"a/b") + b"\0\1" + rest)


SEEDS = {
    topics: [b"orders.*.#", b"/devices/10.0.0.1/up", b"a%2Eb.c", b"sensors/+/temp"],
    urls: [b"amqps://u:p%40@[::1]:5671/v?heartbeat=2", b"mqtt://h?mqtt_version=3.1.1"],
    amqp: [
        b"orders.created\n" + amqp_properties.encode(_MESSAGE, _MESSAGE.headers, 1.5),
        b"a\n" + amqp_properties.encode(_MESSAGE._replace(correlation_id=None), {}, None),
    ],
    mqtt: [
        _publish(mqtt_properties.write(_MESSAGE, "other") + b"body"),
        _publish(mqtt_properties.wrap(_MESSAGE)),
        _packets.puback(7),
    ],
    configuration: [_FILE],
}

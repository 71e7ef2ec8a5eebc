"""The first inputs of each target: valid ones, which between them use all of its format."""

import msgspec

from actors.model import EMPTY, Message
from eventbus._codecs import _cloudevents
from eventbus._headers import freeze
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp import _properties as amqp_properties
from eventbus.transports.amqp1 import _codec
from eventbus.transports.backend import _codec as backend_codec
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt import _properties as mqtt_properties

_HEADERS = {
    "n": 1,
    "big": 2**40,
    "yes": True,
    "text": "é\n",
    "CC": "x",
    "x-opt-a": "b",
    "nested": {"list": [1.5, None, b"x"]},
}
_PLAIN = Message("orders.created", b'{"id": 7}', "application/json", "0" * 32, 1.7e9)
_FULL = _PLAIN._replace(
    headers=freeze(_HEADERS),
    correlation_id="c",
    reply_to="r",
    expires=1.0,
    attempt=2,
    content_encoding="identity",
)
_DEATH = {"x-death": [{"reason": "maxlen", "routing-keys": ["a.b"]}]}
_RETRY = {"eventbus-attempt": 2, "eventbus-topic": "a.b", "eventbus-ttl": 5, "eventbus-cc": "x"}
_CONTENT = (
    _frames.frame(2, 2, b"\0\x3c\0\0" + (4).to_bytes(8) + b"\0\0")
    + _frames.frame(3, 2, b"bo")
    + _frames.frame(3, 2, b"dy")
)
_OPENED = _frames.frame(1, 2, b"\0\x14\0\x0b\0\0\0\0")
_FAULT = (404).to_bytes(2) + b"\4gone\0\0\0\0"
_AMQP1_VALUES = [
    *(b"\x98" + bytes(16), b"\x73\0\0\0a", b"\x74" + bytes(4), b"\x72" + bytes(4), b"\x45"),
    *(b"\xe0\4\2\x50\1\2", b"\0\x53\1\x43", b"\xc1\3\2\x43\x41", b"\xb1\0\0\0\1a"),
]
_BRIDGE = b"""name = "edge"
broker = "amqp://localhost"
listen = "127.0.0.1:9464"
[[connectors]]
name = "east"
url = "mqtts://east.example.com"
password = { env = "EAST_PASSWORD" }
username = "edge"
tls = { ca_cert = { file = "ca.pem" } }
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
_GATEWAY = b"""broker = ["amqp://a", { url = "amqp://b", heartbeat = 2, failover = ["amqp://c"] }]
store = { path = "edge.db", max_bytes = 10000000 }
codec = "msgpack"
max_pending = 5
confirm = "any"
connectors = [{ name = "w", url = "amqp1://w", addresses = [{ name = "o", pattern = "o.#" }] }]
groups = [{ name = "audit", pattern = ["o.#"], max_bytes = 9 }]
queues = [{ name = "q", declare = true, arguments = { x-max-priority = 3 } }]
forwarders = [
  { name = "out", local = "audit", remote = "w/o.#", direction = "out" },
  { name = "in", local = "q", remote = "w/o.a", direction = "in" },
]
"""


def _publish(rest, first=0x32):
    return _packets.frame(first, _packets.counted(b"a/b") + b"\0\1" + rest)


def _delivery(n):
    message = _PLAIN._replace(id=f"{n:032}", body=b"b" * n)
    method = _frames.DELIVER + b"\1c" + n.to_bytes(8) + b"\0\1x\1k"
    header = b"\0\x3c\0\0" + n.to_bytes(8) + amqp_properties.encode_properties(message, EMPTY, None)
    parts = enumerate((method, header, message.body), 1)
    return b"".join(_frames.frame(kind, 2, payload) for kind, payload in parts)


def _amqp1(message, rabbit):
    return _codec.encode_message(message, "a.b", "", rabbit=rabbit)


SEEDS = {
    "topics": [
        b"orders.*.#\norders.a.b",
        b"#.up.#\n/devices/10.0.0.1/up",
        b"a%2Eb.*\na%2Eb.c%2F%2A",
        b"sensors/+/temp\nsensors//temp",
        b"#\n$bus%25",
    ],
    "urls": [
        b"amqps://u:p%40@[::1]:5671/v?heartbeat=2&queue_type=quorum&topology=verify&exchange=e",
        b"mqtt://h?mqtt_version=3.1.1&client_id=c&max_size=1000",
        b"wss://h:1/path",
        b"amqp1://h?max_frame_size=4096&failover=amqp1://i",
    ],
    "amqp_frames": [
        b"".join(map(_delivery, range(1, 10))),
        _OPENED + _frames.frame(1, 2, _frames.DELIVER + b"\1c" + bytes(9) + b"\1x\1k") + _CONTENT,
        _OPENED + _frames.frame(1, 2, _frames.GET_OK + bytes(9) + b"\1x\1k\0\0\0\0") + _CONTENT,
        _frames.ack(2, 1) + _frames.HEARTBEAT + _frames.frame(1, 2, _frames.CHANNEL_CLOSE + _FAULT),
        _frames.frame(1, 0, _frames.BLOCKED + b"\3low") + _frames.frame(1, 0, _frames.UNBLOCKED),
        _frames.frame(1, 0, _frames.CONNECTION_CLOSE + _FAULT),
        _frames.frame(1, 2, _frames.CHANNEL_CLOSE_OK)
        + _frames.frame(1, 0, _frames.CONNECTION_CLOSE_OK),
    ],
    "amqp_properties": [
        b"a.b\n" + amqp_properties.encode_properties(_PLAIN, EMPTY, None),
        *(
            b"a\n" + amqp_properties.encode_properties(_FULL, one, 1.5)
            for one in (_HEADERS, _DEATH, _RETRY)
        ),
    ],
    "amqp_tables": [
        _frames.encode_table(_HEADERS),
        b"\1dD\2\0\0\0\7\1tT" + bytes(8) + b"\1ff" + bytes(4),
    ],
    "amqp1": [
        _amqp1(_PLAIN, False),
        _amqp1(_FULL._replace(id="urn:uuid:" + "-".join("0" * n for n in (8, 4, 4, 4, 12))), True),
        _codec.encode_management_call(1, "PUT", "/queues/q", {"durable": True}),
        b"\0\x53\x74" + _codec.map_of([_codec.encode("k"), _codec.list_of(_AMQP1_VALUES)]),
        b"\0" + _codec.symbol("amqp:amqp-value:*") + _codec.encode("text") + b"\0\x53\x78\x40",
    ],
    "mqtt_packets": [
        _publish(b"\0body") + _packets.puback(7) + _publish(b"\0", 0x31),
        _publish(bytes(250)) + _packets.frame(0x40, b"\0\7\x87\5\x1f\0\2no"),
    ],
    "mqtt_properties": [
        mqtt_properties.write(_PLAIN, _PLAIN.topic) + b"body",
        mqtt_properties.write(_FULL, "other") + b"body",
        mqtt_properties.wrap(_FULL),
        b"\x0b\1\1\x0b\5\x23\0\1\x09\0\1\xff",
    ],
    "headers": [msgspec.msgpack.encode(_HEADERS), msgspec.msgpack.encode({"a": [[[[[[[[]]]]]]]]})],
    "cloudevents": [
        _cloudevents.wrap(_FULL, "shop").body,
        _cloudevents.wrap(_PLAIN._replace(content_type=None), None).body,
        b'{"specversion":"1.0","id":"1","source":"s","type":"t","data":"text","ext":{"a":[null]},'
        b'"datacontenttype":"text/plain; charset=latin-1","time":"2020-01-01t00:00:00"}',
    ],
    "backend_properties": [
        backend_codec.encode(_FULL).properties.encode(),
        b'{"packed_headers":"gQEC"}',  # A header whose name is a number.
        b'{"headers":{"a":[18446744073709551616]}}',  # MessagePack has no such integer.
        b'{"hash":7,"key":"k","headers":{"a":1},"attempt":2,"priority":3,"due":1.5}',
    ],
    "reserved_headers": [
        msgspec.msgpack.encode([2, "k", "1.5", "1.0 2.0", "3"]),
        msgspec.msgpack.encode(["1", 7, None, None, None, "failed", "no", "1.5", "a%0Ab"]),
    ],
    "schedules": [b"30 2 * * MON-FRI\nEurope/Berlin", b"*/5 0 0 L 2 *", b"0 0 * * 5#2\nUTC"],
    "configuration": [_BRIDGE, _GATEWAY, 'name = "é"\r\n'.encode("utf-16")],
}

"""Input far past the stated limits. As a program, it prints what becomes of each, under caps."""

import json
import resource
import signal
import time
from pathlib import Path

from actors.model import Message
from eventbus import Broker, Bus, BusError
from eventbus._codecs import _cloudevents
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp1 import _codec as amqp1_codec
from eventbus.transports.mqtt import _packets, _properties
from tests.fuzz.targets import read_configuration, read_frames

HUGE = 16 << 20
"""The largest event that a broker passes on by default."""
ROOM = 8 * HUGE
"""For one input and all that is made of it."""
CPU_SECONDS = 2
"""For one input. A refusal takes a small part of that, and reading it all takes much more."""


def nested(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


def publish(topic="t", data=None, **options):
    Bus(Broker("amqp://127.0.0.1:1")).publish(topic, data, **options)  # It is never started.


def amqp(table):
    return _codec.parse(b"t", b"\x20\0" + len(table).to_bytes(4) + table, b"")[2]


def amqp1(data):
    return amqp1_codec.decode(data, "t", rabbit=True)[2]


def amqp1_headers(*items):
    return amqp1(b"\0\x53\x74" + amqp1_codec.map_of(list(items)))


def mqtt(block):
    _properties.read("t", _packets.varint(len(block)) + block, 0, True)


def mqtt_stream():
    splitter = _packets.Splitter(HUGE)
    packets = splitter.feed(b"\x30" + _packets.varint(_packets.LARGEST_PACKET))
    for _ in range(_packets.LARGEST_PACKET >> 18):
        packets += splitter.feed(bytes(1 << 18))
    return ["clipped" for first, _ in packets if first & _packets.CLIPPED]


def cloudevent(members):
    start = b'{"specversion":"1.0","id":"1","source":"s","type":"t",'
    _cloudevents.unwrap(Message("t", start + members + b"}"))


def numbered(form, count):
    return b"".join(
        b"".join([form % n for n in range(start, min(start + 1000, count))])
        for start in range(0, count, 1000)
    )


CASES = {
    "a long topic": (lambda: publish("a." * (HUGE // 2)), "255"),
    "a long pattern": (lambda: Bus().subscribe("#/" * (HUGE // 2), print), "255"),
    "a long id": (lambda: publish(id="a" * HUGE), "255"),
    "a large body": (lambda: publish(data=bytes(HUGE + 1)), "TooLarge"),
    "deep data": (lambda: publish(data=nested(400_000, lambda one: [one], 0)), "EncodeError"),
    "many headers": (lambda: publish(headers=dict.fromkeys(map(str, range(10**5)))), "128"),
    "a large header": (lambda: publish(headers={"a": "a" * HUGE}), "64 KiB"),
    "a wide header": (lambda: publish(headers={"a": nested(8, lambda x: [x] * 99, 0)}), "64 KiB"),
    "a deep header": (lambda: publish(headers={"a": nested(10**5, lambda x: [x], 0)}), "8 deep"),
    "amqp: a large frame": (
        lambda: read_frames(_frames.HEAD.pack(1, 2, 2**32 - 1) + b"a"),
        "frame",
    ),
    "amqp: large headers": (lambda: amqp(b"\0V" * (HUGE // 2)), "limit"),
    "amqp: many headers": (lambda: amqp(numbered(b"\5%05dV", 10_000)), "limit"),
    "amqp: a false length": (lambda: amqp(b"\1aA\xff\xff\xff\xff"), "cut short"),
    "amqp: a deep header": (
        lambda: amqp(b"\1a" + nested(9000, lambda x: b"A" + len(x).to_bytes(4) + x, b"V")),
        "8 deep",
    ),
    "amqp1: large headers": (
        lambda: amqp1_headers(b"\x40", amqp1_codec.encode(bytes(HUGE))),
        "limit",
    ),
    "amqp1: many headers": (
        lambda: amqp1_headers(*(amqp1_codec.encode(n // 2) for n in range(10_000))),
        "limit",
    ),
    "amqp1: a false count": (
        lambda: amqp1_headers(b"\x40", b"\xf0\0\0\0\5\xff\xff\xff\xff\x40"),
        "values",
    ),
    "amqp1: a deep header": (
        lambda: amqp1_headers(b"\x40", nested(9000, lambda x: amqp1_codec.list_of([x]), b"\x40")),
        "8 deep",
    ),
    "amqp1: deep descriptors": (lambda: amqp1(bytes(HUGE)), "8 deep"),
    "amqp1: many sections": (lambda: amqp1(b"\0\x53\x77\x40" * (HUGE // 4)), "undecodable"),
    "amqp1: many footers": (lambda: amqp1(b"\0\x53\x78\x40" * (HUGE // 4)), "undecodable"),
    "mqtt: a large packet": (mqtt_stream, "clipped"),
    "mqtt: large properties": (lambda: mqtt(b"\x26\0\0\0\0" * (HUGE // 5)), "bytes"),
    "mqtt: many headers": (lambda: mqtt(b"\x26\0\0\0\0" * 100_000), "properties"),
    "cloudevents: many headers": (
        lambda: cloudevent(numbered(b'"%x":0,', HUGE // 11) + b'"a":0'),
        "limit",
    ),
    "cloudevents: a large header": (lambda: cloudevent(b'"a":"%s"' % (b"a" * HUGE)), "limit"),
    "cloudevents: a deep header": (lambda: cloudevent(b'"a":' + b"[" * HUGE), "RecursionError"),
    "configuration: a large file": (lambda: read_configuration(b"#" * HUGE), "too large"),
    "configuration: deep arrays": (lambda: read_configuration(b"a=" + b"[" * 10**6), "ConfigError"),
    "configuration: deep tables": (
        lambda: read_configuration(b"[" + b"a." * 2000 + b"a]"),
        "ConfigError",
    ),
    "configuration: a long dotted key": (
        lambda: read_configuration(b"a." * 10**5 + b"a=1"),
        "ConfigError",
    ),
}
"""Each with some words of its refusal."""


def cap(kind, limit):
    resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def main():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap(resource.RLIMIT_AS, pages * resource.getpagesize() + ROOM)
    for name, (feed, _) in CASES.items():
        cap(resource.RLIMIT_CPU, int(time.process_time()) + 1 + CPU_SECONDS)
        try:
            outcome = repr(feed())
        except (BusError, ValueError, RecursionError, MemoryError, TimeoutError) as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([name, outcome[:500]]), flush=True)


def out_of_time(*_):
    raise TimeoutError


if __name__ == "__main__":
    signal.signal(signal.SIGXCPU, out_of_time)
    main()

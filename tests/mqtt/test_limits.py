"""Input past the limits is refused at once, in little memory."""

import base64
import contextlib
import hashlib
import re
import tracemalloc

import pytest

from eventbus.transports.mqtt import _packets, _properties
from eventbus.transports.mqtt._packets import MalformedPacket, Splitter, counted, frame, varint
from eventbus.transports.mqtt._paho import ConnectOptions, PahoProtocol
from tests.mqtt.helpers import CONNACK, listen, says, scripted, send


@contextlib.contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size


def test_a_huge_event_is_passed_over_in_little_memory():
    splitter, chunk = Splitter(limit=1_000_000), bytes(250_000)
    with at_most(4_000_000):
        found = splitter.feed(b"\x30" + varint(800 * len(chunk)))
        for _ in range(800):
            found += splitter.feed(chunk)
    assert [first for first, _ in found] == [0x30 | _packets.CLIPPED]
    assert splitter.feed(b"\xd0\x00") == [(0xD0, b"")]


def test_a_length_of_five_bytes_is_malformed():
    with pytest.raises(MalformedPacket):
        Splitter(100).feed(b"\x30\x80\x80\x80\x80\x01")


@pytest.mark.parametrize("first", [0x20, 0x40, 0x90, 0xE0], ids=hex)
def test_any_other_large_packet_is_refused_by_its_length_alone(connect, first):
    with scripted(lambda link, _: link.sendall(bytes([first]) + varint(16_385))) as port:
        says(connect(f"mqtt://127.0.0.1:{port}", ready=False), "the limit is 16384")


@pytest.mark.parametrize("one", [b"&\0\2ab\0\2cd", b"\x01\x01"], ids=["user", "repeated"])
def test_properties_are_not_read_past_their_limit(one):
    def block(count):
        return varint(len(one) * count) + one * count

    assert _properties.read("t", block(160) + b"body", 0, True).body == b"body"
    for data in (block(161), block(50_000)):
        with at_most(100_000), pytest.raises(MalformedPacket, match="over 160 properties"):
            _properties.read("t", data, 0, True)


def test_the_most_headers_that_can_be_published_arrive(connect, mqtt_url):
    bus, headers = connect(mqtt_url), {f"h{number}": number for number in range(128)}
    seen = listen(bus, "a")
    send(bus, "a", [1], headers=headers, correlation_id="c", ttl=600)
    seen.wait(1)
    assert seen[0].headers == headers


def test_an_answer_that_nobody_asked_for_is_not_kept():
    engine = PahoProtocol(bytearray(), ConnectOptions("me"), v5=False)
    engine.connect(10, (None, None))
    engine.feed(b"\x20\x02\0\0")
    engine.feed(b"\x90\x03\0\x07\0")
    assert engine.answers == {}


def test_a_websocket_handshake_without_end_is_given_up(connect):
    with scripted(lambda link, _: link.sendall(b"HTTP/1.1 101 " + b"x" * 20_000)) as port:
        bus = connect(f"ws://127.0.0.1:{port}", ready=False)
        says(bus, "did not accept a WebSocket")


def test_a_huge_websocket_frame_is_passed_over_in_little_memory(connect):
    chunk, count = bytes(100_001), 200
    start = CONNACK + b"\x30" + varint(4 + count * len(chunk)) + counted(b"a") + b"\0"
    goodbye = frame(0xE0, b"\x8b\0")

    def serve(link, request):
        key = re.search(rb"Key: (\S+)", request)[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key).digest())
        link.sendall(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: ")
        link.sendall(accept + b"\r\n\r\n\x82\x7f" + (len(start) + count * len(chunk)).to_bytes(8))
        link.sendall(start)
        for _ in range(count):
            link.sendall(chunk)
        link.sendall(bytes([0x82, len(goodbye)]) + goodbye)

    with scripted(serve) as port:
        bus = connect(f"ws://127.0.0.1:{port}", ready=False, max_size=1000)
        with at_most(8_000_000):
            says(bus, "hung up")

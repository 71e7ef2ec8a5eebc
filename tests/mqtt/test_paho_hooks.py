"""paho's private hooks still do what the transport relies on."""

import socket

import pytest

from eventbus.transports.mqtt._paho import ConnectOptions, Filter, PahoProtocol, WebSocket


def test_paho_talks_through_the_pipe_and_opens_no_socket(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", None)
    written = bytearray()
    engine = PahoProtocol(written, ConnectOptions("me", durable=True), v5=False)
    engine.connect(10, (None, None))
    assert written == b"\x10\x0e\x00\x04MQTT\x04\x00\x00\x0a\x00\x02me"
    engine.feed(b"\x20\x02\x01\x00")
    assert engine.connack.session_present
    written.clear()
    packet_id = engine.subscribe([Filter("a")])
    engine.ping()
    assert written == b"\x82\x06\x00\x01\x00\x01a\x01" + b"\xc0\x00"
    engine.feed(b"\x90\x03\x00\x01\x80")
    assert engine.answers == {packet_id: [0x80]}


@pytest.mark.parametrize("v5", [True, False])
def test_a_broker_of_the_other_version_is_understood(v5):
    engine = PahoProtocol(bytearray(), ConnectOptions("me"), v5=v5)
    engine.connect(10, (None, None))
    engine.feed(b"\x20\x02\x00\x01")
    assert engine.connack.text == "Unsupported protocol version"


@pytest.mark.parametrize(("size", "head"), [(0, 2), (5, 2), (126, 4), (70_001, 10)])
def test_every_websocket_frame_is_masked(size, head):
    data = bytes(n % 251 for n in range(size))
    frame = WebSocket.__new__(WebSocket)._create_frame(WebSocket.OPCODE_PONG, bytearray(data), 0)
    key, masked = frame[head : head + 4], frame[head + 4 :]
    assert frame[1] & 0x80
    assert bytes(byte ^ key[n % 4] for n, byte in enumerate(masked)) == data

"""A connection's reading, against a socket on which the test plays the broker."""

import socket
import struct
import time
import tracemalloc

import pytest

from actors.ports import Outage
from eventbus.transports.amqp import _codec, _connection, _frames
from eventbus.transports.amqp._connection import (
    MIN_BURST,
    MIN_WINDOW,
    READ_DELAY,
    AmqpConnection,
    Listener,
    Login,
    ReadCoalescer,
)
from eventbus.transports.amqp._frames import BODY, HEAD, HEADER, METHOD, frame

FRAME_SIZE = 8192
ACK = _frames.ACK + bytes(9)
DELIVER = _frames.DELIVER + b"\1c" + bytes(9) + b"\1x\1a"


class Line(Listener):
    """A connection with one channel, and what has come on it."""

    def __init__(self, ours, theirs):
        self.broker, self.heard = theirs, []
        self.connection = AmqpConnection(Login(ours, "the broker", 0, FRAME_SIZE, 10), print)
        self.number = self.connection.open(self).number
        self.connection.exchange()

    def on_confirm(self, method):
        self.heard.append(method)

    def on_content(self, method, properties, body):
        self.heard.append((properties, body))

    def feed(self, data):
        for at in range(0, len(data), 32_768):
            self.broker.sendall(data[at : at + 32_768])
            self.connection.exchange()


@pytest.fixture
def line():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Line(ours, theirs)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (HEAD.pack(METHOD, 2, FRAME_SIZE + 1) + b"x", "8193 bytes, and 8192 were agreed"),
        (HEAD.pack(BODY, 2, 2**32 - 1) + b"x", "8192 were agreed"),
        (
            frame(METHOD, 2, DELIVER) + frame(HEADER, 2, struct.pack(">IQH", 0, 2**29 + 1, 0)),
            "a body has 536870913 bytes",
        ),
        (frame(METHOD, 2, ACK)[:-1] + b"x", "does not end"),
        (frame(BODY, 2, b"x"), "out of turn"),
        (frame(METHOD, 2, DELIVER) * 2, "out of turn"),
        (frame(METHOD, 2, _frames.ACK), "wrong size"),
        (frame(METHOD, 2, _frames.CHANNEL_CLOSE), "cut short"),
        (frame(METHOD, 0, _frames.BLOCKED + b"\7low"), "cut short"),
    ],
    ids=range(9),
)
def test_what_breaks_the_protocol_is_an_outage_at_once(line, data, words):
    assert line.number == 2
    with pytest.raises(Outage, match=words):
        line.feed(data)


def test_an_enormous_header_frame_is_skipped_and_its_body_is_kept(line):
    table = b"\1ax" + (20_000_000).to_bytes(4) + bytes(20_000_000)
    header = struct.pack(">IQHI", 0, 4, 0x2000, len(table)) + table
    data = frame(METHOD, 2, DELIVER) + frame(HEADER, 2, header) + frame(BODY, 2, b"body")
    data += frame(METHOD, 2, ACK)
    tracemalloc.start()
    try:
        line.feed(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (properties, body), following = line.heard
    assert (body, following) == (b"body", ACK) and peak < 4_000_000
    assert "20000007 bytes, and the limit" in _codec.parse(b"a", properties, body)[2].error


def test_writing_puts_reading_off_for_one_turn_only(line):
    line.broker.sendall(frame(METHOD, line.number, ACK))
    for expected in ([], [ACK]):
        line.connection.out.append(_frames.HEARTBEAT)
        line.connection.exchange()
        assert line.heard == expected


def test_a_burst_is_left_in_the_socket_until_its_delay_is_over(line, monkeypatch):
    monkeypatch.setattr(_connection, "READ_DELAY", 60)
    line.connection.coalescer.note(MIN_BURST, MIN_WINDOW, time.monotonic())
    line.feed(frame(METHOD, line.number, ACK))
    wait = line.connection.wait(None)
    assert (line.heard, wait.read) == ([], False) and 0 < wait.timeout <= 60
    line.connection.coalescer.next_read = time.monotonic()
    line.connection.exchange()
    assert (line.heard, line.connection.wait(None).read) == ([ACK], True)


@pytest.mark.parametrize(
    ("count", "window", "gap", "rests"),
    [
        (4, MIN_WINDOW, READ_DELAY / MIN_BURST, True),
        (1, MIN_WINDOW, READ_DELAY / 4, False),
        (MIN_BURST - 1, MIN_WINDOW, 2 * READ_DELAY, False),
        (MIN_BURST, MIN_WINDOW - 1, READ_DELAY / MIN_BURST, False),
    ],
    ids=["burst", "trickle", "small bursts", "narrow window"],
)
def test_only_a_burst_into_a_wide_window_waits(count, window, gap, rests):
    coalescer = ReadCoalescer()
    for read in range(1000):
        coalescer.note(count, window, 1 + read * gap)
    assert (coalescer.next_read > 0) == rests

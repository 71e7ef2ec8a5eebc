"""A connection's reading, against a socket on which the test plays the broker."""

import socket
import time

import pytest

from eventbus.transports.amqp import _frames, _rush
from eventbus.transports.amqp._channel import Listener
from eventbus.transports.amqp._frames import METHOD, frame
from eventbus.transports.amqp._kombu import Login
from eventbus.transports.amqp._link import Link
from eventbus.transports.amqp._rush import MANY, REST, WIDE, Rush

FRAME_SIZE = 8192
ACK = _frames.ACK + bytes(9)


class Line(Listener):
    """A link with one channel, and what has come on it."""

    def __init__(self, ours, theirs):
        self.broker, self.heard = theirs, []
        self.link = Link(Login(ours, "the broker", 0, FRAME_SIZE, 10), print)
        self.number = self.link.open(self).number
        self.link.exchange()

    def on_notice(self, method):
        self.heard.append(method)

    def on_content(self, method, properties, body):
        self.heard.append((properties, body))

    def feed(self, data):
        for at in range(0, len(data), 32_768):
            self.broker.sendall(data[at : at + 32_768])
            self.link.exchange()


@pytest.fixture
def line():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Line(ours, theirs)


def test_writing_puts_reading_off_for_one_turn_only(line):
    line.broker.sendall(frame(METHOD, line.number, ACK))
    for expected in ([], [ACK]):
        line.link.out.append(_frames.HEARTBEAT)
        line.link.exchange()
        assert line.heard == expected


def test_a_rush_is_left_in_the_socket_until_its_rest_is_over(line, monkeypatch):
    monkeypatch.setattr(_rush, "REST", 60)
    line.link.rush.note(MANY, WIDE, time.monotonic())
    line.feed(frame(METHOD, line.number, ACK))
    wait = line.link.wait(None)
    assert (line.heard, wait.read) == ([], False) and 0 < wait.timeout <= 60
    line.link.rush.rest_until = time.monotonic()
    line.link.exchange()
    assert (line.heard, line.link.wait(None).read) == ([ACK], True)


@pytest.mark.parametrize(
    ("count", "window", "gap", "rests"),
    [
        (4, WIDE, REST / MANY, True),
        (1, WIDE, REST / 4, False),
        (MANY - 1, WIDE, 2 * REST, False),
        (MANY, WIDE - 1, REST / MANY, False),
    ],
    ids=["rush", "trickle", "small bursts", "narrow window"],
)
def test_only_a_rush_into_a_wide_window_waits(count, window, gap, rests):
    rush = Rush()
    for read in range(1000):
        rush.note(count, window, 1 + read * gap)
    assert (rush.rest_until > 0) == rests

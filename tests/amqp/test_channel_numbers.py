"""RabbitMQ can still write a channel's deliveries after it has closed that channel."""

import socket

import pytest
from pika import spec

from eventbus import Queue
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._connection import AmqpConnection, Listener, Login
from tests.amqp.helpers import listen
from tests.amqp.stand_in import StandIn
from tests.support import wait_until


class Recorder(Listener):
    def __init__(self):
        self.bodies = []

    def on_content(self, method, properties, body):
        self.bodies.append(body)


def closing(number):
    reason = (406).to_bytes(2) + b"\x07timeout" + bytes(4)
    return _frames.frame(_frames.METHOD, number, _frames.CHANNEL_CLOSE + reason)


def delivery(number, body):
    method = _frames.DELIVER + b"\1c" + (1).to_bytes(8) + b"\0\1x\1k"
    header = b"\0\x3c\0\0" + len(body).to_bytes(8) + bytes(2)
    parts = (_frames.METHOD, method), (_frames.HEADER, header), (_frames.BODY, body)
    return b"".join(_frames.frame(kind, number, payload) for kind, payload in parts)


@pytest.fixture
def link():
    """A connection with two channels for consumers, and a function that sends it frames."""
    ours, brokers = socket.socketpair()
    with ours, brokers:
        connection = AmqpConnection(Login(ours, "The broker", 0, 4096, 3), lambda _: None)

        def send(frames):
            brokers.sendall(frames)
            connection.exchange()
            connection.exchange()  # A turn that writes may skip its read.

        yield connection, send


def test_a_late_delivery_of_a_closed_channel_does_not_reach_the_next(link):
    """It would shift that channel's tags, so that each ack settled another event."""
    connection, send = link
    old = connection.open(Recorder())
    send(closing(old.number))
    new = connection.open(recorder := Recorder())
    send(delivery(old.number, b"late") + delivery(new.number, b"own"))
    assert recorder.bodies == [b"own"]


def test_the_number_is_used_again_when_no_other_is_left(link):
    connection, send = link
    old = connection.open(Recorder())
    send(closing(old.number))
    assert connection.open(Recorder()).number != old.number
    assert connection.open(Recorder()).number == old.number
    assert connection.open(Recorder()) is None


class ShiftedTag(StandIn):
    """The third delivery seems to be one of an earlier channel with the same number."""

    seen = 0

    def change(self, method):
        self.seen += isinstance(method, spec.Basic.Deliver)
        if shifted := isinstance(method, spec.Basic.Deliver) and self.seen == 3:
            method.delivery_tag += 1000
        return shifted


def test_a_tag_out_of_turn_ends_the_channel_and_loses_nothing(vhost4, start, caplog):
    with ShiftedTag(vhost4.url) as broker:
        bus = start(broker.url)
        inbox = listen(bus, Queue("q"))
        for n in range(10):
            bus.publish(Queue("q"), n)
        wait_until(lambda: set(inbox.data) == set(range(10)), 20, bus.status)
        bus.stop()
    assert "The broker sent delivery 1003 where 3 was due" in caplog.text

"""Keeps quorum queues from expiring, without touching their messages.

A quorum queue counts as used only when it has a consumer or is asked for a message, and taking a
message would count towards its delivery limit. So each queue briefly gets a consumer with no
credit. RabbitMQ 3 offers that as an argument of basic.consume, and 4 only over AMQP 1.0.
"""

import logging
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote

from actors.supervision import Actor, Setback
from eventbus._broker import Broker, Endpoint
from eventbus.transports._amqp1_values import NULL, TRUE, encode, list_of, symbol
from eventbus.transports._amqp_common import FRAME_SIZE
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _blocking, _frames, _kombu
from eventbus.transports.amqp._connection import Listener

log = logging.getLogger("eventbus")

_FIRST_AFTER, _EVERY = 10.0, 60.0
"""Each renewal adds to the queue's log, which is not truncated past its oldest message."""
_CONSUMER = "renewal"

# AMQP 1.0: the protocol headers, the frame types, and the codes of described lists.
_SASL_HEADER, _AMQP_HEADER = b"AMQP\3\1\0\0", b"AMQP\0\1\0\0"
_AMQP, _SASL = 0, 1
_OPEN, _BEGIN, _ATTACH, _END, _CLOSE, _SOURCE, _TARGET = 0x10, 0x11, 0x12, 0x17, 0x18, 0x28, 0x29
_MECHANISMS, _INIT, _OUTCOME = 0x40, 0x41, 0x44
_ZERO, _ONE = b"\x43", b"\x52\1"  # As unsigned integers.
_FRAME_HEAD = struct.Struct(">IBBH")


class QuorumRenewer:
    """Renews queues for one consuming connection, on whose thread it runs."""

    def __init__(self, broker: Broker, name: str, version: tuple[int, ...], now: float) -> None:
        self._broker, self._name, self._version = broker, name, version
        self._renewal: _Renewal | None = None
        self.due = now + _FIRST_AFTER
        """When to call `renew` next."""

    def renew(self, queues: Collection[str], now: float) -> None:
        """Start to renew these queues. One that is missing or forbidden is passed over."""
        self.due = now + _EVERY
        if queues and self._version >= (3, 10):
            self.close()
            self._renewal = _Renewal(self._broker, self._name, queues, amqp1=self._version >= (4,))
            with suppress(RuntimeError):  # No thread is left.
                self._renewal.spawn()

    def close(self) -> None:
        """Call off a renewal that is under way."""
        if self._renewal:
            self._renewal.interrupt()


class _Renewal(Actor):
    """Consumes from each queue in turn, on a connection of this name, and ends."""

    def __init__(self, broker: Broker, name: str, queues: Collection[str], *, amqp1: bool) -> None:
        super().__init__()
        self._broker, self._name, self._queues = broker, name, queues
        self._dialer = Dialer(broker)
        self._amqp1 = amqp1
        self._interrupted = False

    def on_start(self) -> None:
        try:
            if self._amqp1:
                self._dialer.first(self._attach_to_each)
            else:
                self._consume_from_each()
        except Setback as setback:
            if not self._interrupted:
                log.info("Quorum queues cannot be kept from an `expires` policy: %s", setback)
        self.stop()

    def interrupt(self) -> None:
        self._interrupted = True
        self._dialer.abort()

    def _consume_from_each(self) -> None:
        connection = _blocking.connect(self._broker, self._dialer, self._name)
        try:
            for queue in self._queues:
                channel = _blocking.open_channel(connection, Listener())
                replies = channel.call([_frames.consume_nothing(queue, _CONSUMER)])
                # RabbitMQ 3.13 drops the connection if the consumer ends before its consume-ok.
                connection.wait_for(lambda: replies or not connection.channels)  # noqa: B023
                channel.close()
                connection.wait_for(lambda: not connection.channels)
        finally:
            _blocking.disconnect(connection)

    def _attach_to_each(self, endpoint: Endpoint) -> None:
        with self._dialer.dial(endpoint) as sock:
            _greet(sock, _SASL_HEADER)
            offered = _read(sock, _MECHANISMS)
            mechanism, response = _kombu.sasl_login(self._broker, endpoint, offered)
            sock.sendall(_frame(_SASL, _INIT, symbol(mechanism), encode(response)))
            _read(sock, _OUTCOME)  # After a refusal, the broker hangs up.
            _greet(sock, _AMQP_HEADER)
            host = f"vhost:{endpoint.path or '/'}"
            sock.sendall(_frame(_AMQP, _OPEN, encode(self._name), encode(host)))
            _read(sock, _OPEN)
            for queue in self._queues:  # Each has a session, since a refusal can end that.
                source = _described(_SOURCE, encode(f"/queues/{quote(queue, safe='')}"))
                link = encode(_CONSUMER), _ZERO, TRUE, NULL, NULL, source, _described(_TARGET)
                begin = _frame(_AMQP, _BEGIN, NULL, _ZERO, _ONE, _ONE)
                sock.sendall(begin + _frame(_AMQP, _ATTACH, *link) + _frame(_AMQP, _END))
                _read(sock, _END)
            sock.sendall(_frame(_AMQP, _CLOSE))
            _read(sock, _CLOSE)


def _described(code: int, *fields: bytes) -> bytes:
    return b"\0\x53" + bytes([code]) + list_of(list(fields))


def _frame(kind: int, code: int, *fields: bytes) -> bytes:
    body = _described(code, *fields)
    return _FRAME_HEAD.pack(_FRAME_HEAD.size + len(body), 2, kind, 0) + body


def _greet(sock: socket.socket, header: bytes) -> None:
    sock.sendall(header)
    if _receive(sock, len(header)) != header:
        raise ConnectionError("it does not speak AMQP 1.0")


def _read(sock: socket.socket, code: int) -> bytes:
    """Skip to the next frame of this kind, and return its body."""
    while True:
        size = _FRAME_HEAD.unpack(_receive(sock, _FRAME_HEAD.size))[0]
        if size > FRAME_SIZE:
            raise ConnectionError(f"it sent a frame of {size} bytes")
        if (body := _receive(sock, size - _FRAME_HEAD.size)).startswith(_described(code)[:3]):
            return body


def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the broker hung up")
        data += more
    return data

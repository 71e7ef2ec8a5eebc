"""Logging in, through kombu and py-amqp. Every use of their private hooks is here."""

from __future__ import annotations

import contextlib
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import amqp
from amqp import sasl
from amqp.transport import TCPTransport
from kombu.connection import Connection
from kombu.transport import pyamqp

from actors.ports import Outage, Refusal
from eventbus.transports._amqp_common import FRAME_SIZE

if TYPE_CHECKING:
    import socket

    from eventbus._broker import Broker, Endpoint
    from eventbus.transports._network import Dialer

_REFUSALS = {
    403: "Check the user name and password.",
    530: "Check the virtual host, and the user's permissions in it.",
}


class Login(NamedTuple):
    """An open connection, and what was agreed for it. The socket is the caller's to close."""

    sock: socket.socket
    label: str
    heartbeat: int
    frame_size: int
    channel_max: int


class _NotAmqp(Exception):
    pass


class _SocketTransport(TCPTransport):  # type: ignore[misc]
    """Runs on our socket, which has TLS done and can be aborted. It reads no byte too many."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__("broker")
        self.sock = sock

    def connect(self) -> None:
        self._setup_transport()
        self._write(b"AMQP\x00\x00\x09\x01")
        self.connected = True

    def close(self) -> None:
        self.connected = False

    def _read(self, n: int, initial: bool = False) -> Any:
        # Another protocol's greeting reads as the start of an enormous frame.
        if n > FRAME_SIZE:
            raise _NotAmqp
        return super()._read(n, initial)


class _Connection(pyamqp.Connection):
    def __init__(self, *, dialled: socket.socket, **options: Any) -> None:
        super().__init__(**options)
        self._dialled = dialled

    def Transport(self, *_: object, **__: object) -> _SocketTransport:
        return _SocketTransport(self._dialled)

    def _on_tune(self, channel_max: int, frame_max: int, heartbeat: int) -> None:
        # py-amqp takes the broker's frame size even if ours is smaller.
        super()._on_tune(channel_max, min(frame_max or self.frame_max, self.frame_max), heartbeat)


class _Transport(pyamqp.Transport):
    Connection = _Connection


def log_in(broker: Broker, dialer: Dialer, endpoint: Endpoint, name: str) -> Login:
    """Connect to one host. Raises a `Setback` or an `OSError`."""
    mechanisms = _mechanisms(broker, endpoint)
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(dialer.dial(endpoint))
        client = Connection(  # type: ignore[no-untyped-call]
            transport=_Transport,
            virtual_host=endpoint.path or "/",
            heartbeat=broker.heartbeat,
            connect_timeout=dialer.timeout,
            transport_options={
                "dialled": sock,
                "authentication": mechanisms,
                "frame_max": broker.max_frame_size or FRAME_SIZE,
                "client_properties": {"connection_name": name, "product": "eventbus"},
            },
        )
        try:
            agreed = client.transport.establish_connection()
        except amqp.AMQPError as error:
            raise _setback(error, endpoint) from None
        except (_NotAmqp, struct.error, LookupError, ValueError, TypeError, RecursionError):
            raise _not_amqp(endpoint) from None
        undo.pop_all()
    agreed.collect()
    return Login(sock, endpoint.label, agreed.heartbeat, agreed.frame_max, agreed.channel_max)


def _mechanisms(broker: Broker, endpoint: Endpoint) -> tuple[object, ...]:
    username, password = broker._credentials(endpoint)
    if username is not None:
        return (sasl.PLAIN(username, password or ""),)
    guest = sasl.PLAIN("guest", "guest" if password is None else password)
    return (sasl.EXTERNAL(), guest) if broker.tls and broker.tls.client_cert else (guest,)


def _setback(error: Any, endpoint: Endpoint) -> Outage | Refusal:
    if isinstance(error, amqp.UnexpectedFrame):
        return _not_amqp(endpoint)
    words = str(error.reply_text or error).rstrip(".")
    if hint := _REFUSALS.get(error.reply_code):
        return Refusal(f"{endpoint.label} refused the login: {words}. {hint}")
    return Outage(f"Cannot connect to {endpoint.label}: {words}.")


def _not_amqp(endpoint: Endpoint) -> Refusal:
    return Refusal(f"{endpoint.label} does not speak AMQP 0-9-1. Check the scheme and port.")

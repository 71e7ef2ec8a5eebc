"""Logs in and deletes queues through kombu. Every use of its or py-amqp's private hooks is here."""

import re
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import amqp
from amqp import sasl, spec
from amqp.transport import TCPTransport
from kombu.connection import Connection
from kombu.entity import Exchange, Queue
from kombu.transport import pyamqp

from actors.ports import LoginRefusal, Outage, Refusal
from actors.supervision._clock import monotonic
from eventbus._broker import Broker, Endpoint
from eventbus.transports._amqp_common import CLOSE_TIMEOUT, FRAME_SIZE
from eventbus.transports._network import Dialer, lost, silent
from eventbus.transports.amqp._connection import REPLY_TIMEOUT, ConnectionClosed, Login, unanswered
from eventbus.transports.amqp._frames import CloseReason, short, short_strings

_REFUSALS = {
    403: "Check the user name and password.",
    530: "Check the virtual host, and the user's permissions in it.",
}
_GARBLED = (amqp.UnexpectedFrame, struct.error, LookupError, ValueError, TypeError, RecursionError)
"""What py-amqp raises over bytes that break the protocol."""
_HEARTBEAT_POLL = 0.25


class _SocketTransport(TCPTransport):  # type: ignore[misc]
    """Runs py-amqp on our socket, which has TLS done and can be aborted. It never reads ahead."""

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
            raise ValueError(f"a frame has {n} bytes, and {FRAME_SIZE} were agreed")
        return super()._read(n, initial)


class _KombuConnection(pyamqp.Connection):
    """A py-amqp connection on a socket that a `Dialer` has connected."""

    def __init__(self, *, dialled: socket.socket, label: str, **options: Any) -> None:
        super().__init__(**options)
        self.dialled, self.label = dialled, label
        self.reply_timeout = REPLY_TIMEOUT

    def Transport(self, *_: object, **__: object) -> _SocketTransport:
        return _SocketTransport(self.dialled)

    def _on_start(self, major: int, minor: int, about: Any, offered: Any, locales: Any) -> None:
        # py-amqp's own error has no reply code, so it would pass for an outage.
        names = (offered if isinstance(offered, str) else offered.decode()).split()
        if not any(one.mechanism.decode() in names for one in self.authentication):
            raise LoginRefusal(
                f"{self.label} offers only these ways to log in: {', '.join(names)}. Check the "
                "URL's auth_mechanism. EXTERNAL needs a client certificate, and no user name."
            )
        super()._on_start(major, minor, about, offered, locales)

    def _on_tune(self, channel_max: int, frame_max: int, heartbeat: int) -> None:
        # py-amqp takes the broker's limits even if ours are smaller.
        channel_max = min(channel_max or self.channel_max, self.channel_max)
        super()._on_tune(channel_max, min(frame_max or self.frame_max, self.frame_max), heartbeat)

    def drain_events(self, timeout: float | None = None) -> None:
        if timeout is not None:  # Only the login gives one.
            super().drain_events(timeout)
            return
        # py-amqp would wait for a reply for ever, and send no heartbeat meanwhile.
        deadline = monotonic() + self.reply_timeout
        while monotonic() < deadline:
            with suppress(TimeoutError):
                if self.blocking_read(_HEARTBEAT_POLL):
                    return
            try:
                self.heartbeat_tick()
            except amqp.ConnectionForced:
                raise silent(self.label, 2 * self.heartbeat) from None
        raise unanswered(self.label)

    def on_inbound_method(self, channel: int, method: Any, payload: bytes, content: Any) -> Any:
        if method == spec.Channel.Close:
            # RabbitMQ cuts a long text within a character, and py-amqp could not decode that.
            text = short_strings(payload, 6, 1)[0].decode(errors="ignore")
            payload = payload[:6] + short(text) + payload[-4:]
        return super().on_inbound_method(channel, method, payload, content)


class _KombuTransport(pyamqp.Transport):
    """The kombu transport whose connections are `_KombuConnection`s."""

    Connection = _KombuConnection


def connect(broker: Broker, dialer: Dialer, name: str) -> Login:
    """Log in at the first host that accepts, and take the socket over from kombu.

    `name` is the connection name that the broker's operator sees.
    """
    login = dialer.first(partial(_log_in, broker, dialer, name))
    login.collect()
    agreed = login.heartbeat, login.frame_max, login.channel_max
    first = login.authentication[0]
    user = first.username if isinstance(first, sasl.PLAIN) else None
    about = login.server_properties
    numbers = re.findall(r"\d+", str(about.get("version")))[:2]
    version = tuple(map(int, numbers)) if about.get("product") == "RabbitMQ" else ()
    return Login(login.dialled, login.label, *agreed, user, version)


def sasl_login(broker: Broker, endpoint: Endpoint, offered: bytes) -> tuple[str, bytes]:
    """Return the mechanism that `connect` would choose among those named, and its response."""
    ways = _mechanisms(broker, endpoint)
    way = next((one for one in ways if one.mechanism in offered), ways[0])
    return way.mechanism.decode(), bytes(way.start(None))


def delete_queues(
    broker: Broker,
    name: str,
    queues: list[str],
    if_permitted: list[str],
    exchanges: Sequence[str] = (),
) -> None:
    """Delete exchanges and queues on a connection of this name, blocking. Raises a `Setback`."""
    dialer = Dialer(broker)
    connection = dialer.first(partial(_log_in, broker, dialer, name))
    try:
        channel = connection.channel()
        for exchange in exchanges:
            Exchange(exchange, channel=channel).delete()  # type: ignore[no-untyped-call]
        _delete(channel, queues, if_permitted)
    except amqp.ChannelError as error:
        raise Refusal(f"The broker refused it: {error.reply_text}") from None
    except _GARBLED as error:
        raise Outage(f"{connection.label} broke the protocol: {error}.") from None
    except amqp.AMQPError as error:
        reason = CloseReason(error.reply_code, error.reply_text)
        raise ConnectionClosed(connection.label, reason) from None
    except OSError as error:
        # py-amqp's error for the end of the stream has no number.
        cause = error if error.errno else ConnectionResetError("the broker hung up")
        raise lost(connection.label, cause) from None
    finally:
        connection.reply_timeout = CLOSE_TIMEOUT
        with connection.dialled, suppress(Outage, OSError, amqp.AMQPError, *_GARBLED):
            connection.close()


def _delete(channel: Any, queues: list[str], if_permitted: list[str]) -> None:
    queue: Callable[[str], Any] = partial(Queue, channel=channel)
    for name in queues:
        queue(name).delete()
    try:
        # There are many, so only the last waits for a reply.
        for name in if_permitted:
            queue(name).delete(nowait=name != if_permitted[-1])
    except amqp.AccessRefused:
        # The broker has ignored those after the refused one. py-amqp opens the channel again.
        for name in if_permitted:
            with suppress(amqp.AccessRefused):
                queue(name).delete()


def _log_in(broker: Broker, dialer: Dialer, name: str, endpoint: Endpoint) -> _KombuConnection:
    """Connect to one host. Raises a `Setback` or an `OSError`."""
    label, mechanisms = endpoint.label, _mechanisms(broker, endpoint)
    with ExitStack() as undo:
        sock = undo.enter_context(dialer.dial(endpoint))
        client = Connection(  # type: ignore[no-untyped-call]
            transport=_KombuTransport,
            virtual_host=endpoint.path or "/",
            heartbeat=broker.heartbeat,
            connect_timeout=dialer.timeout,
            transport_options={
                "dialled": sock,
                "label": label,
                "authentication": mechanisms,
                "frame_max": broker.max_frame_size or FRAME_SIZE,
                "channel_max": broker._channel_max,
                "client_properties": {"connection_name": name, "product": "eventbus"},
            },
        )
        try:
            connection: _KombuConnection = client.transport.establish_connection()
        except _GARBLED:
            text = f"{label} does not speak AMQP 0-9-1. Check the scheme and port."
            raise Refusal(text) from None
        except amqp.AMQPError as error:
            words = str(error.reply_text or error).rstrip(".")
            if hint := _REFUSALS.get(error.reply_code):
                hint += broker._login_hint(endpoint)
                raise LoginRefusal(f"{label} refused the login: {words}. {hint}") from None
            raise Outage(f"Cannot connect to {label}: {words}.") from None
        undo.pop_all()
    return connection


def _mechanisms(broker: Broker, endpoint: Endpoint) -> tuple[Any, ...]:
    username, password = broker._credentials(endpoint)
    names = broker._mechanisms or ("PLAIN",)
    if username is None:
        username, password = "guest", "guest" if password is None else password
        if not broker._mechanisms and broker.tls and broker.tls._may_identify:
            names = ("EXTERNAL", "PLAIN")
    login = (username, password or "")
    ways = (sasl.PLAIN(*login), sasl.AMQPLAIN(*login), sasl.EXTERNAL())
    return tuple(way for name in names for way in ways if way.mechanism == name.encode())

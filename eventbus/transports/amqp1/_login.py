"""Connecting to one host: TLS, SASL and the open frames."""

from __future__ import annotations

import secrets
import time
from typing import TYPE_CHECKING

import proton

from actors.ports import Outage, Refusal
from eventbus.transports._amqp_limits import FRAME_SIZE
from eventbus.transports._dial import setback_for
from eventbus.transports.amqp1._peer import Peer, words

if TYPE_CHECKING:
    from actors.supervision import Setback
    from eventbus._brokers._broker import Broker, Endpoint
    from eventbus.transports._dial import Dialer

_GREETINGS = (b"AMQP\3\1\0\0", b"AMQP\0\1\0\0")
_REFUSALS = ("amqp:unauthorized-access", "amqp:not-allowed", "amqp:not-found", "amqp:invalid-field")
_ANSWERED = proton.Endpoint.REMOTE_ACTIVE | proton.Endpoint.REMOTE_CLOSED


class _OtherBroker(Exception):
    """It is not RabbitMQ, and so has not understood which virtual host is meant."""


def log_in(broker: Broker, dialer: Dialer, endpoint: Endpoint, name: str) -> Peer:
    """An open connection. Raises a `Setback` or an `OSError`."""
    if not endpoint.path:
        return _open(broker, dialer, endpoint, name, endpoint.host)
    # The client speaks first, so it has to guess whose spelling is wanted.
    try:
        return _open(broker, dialer, endpoint, name, f"vhost:{endpoint.path}")
    except _OtherBroker:
        return _open(broker, dialer, endpoint, name, endpoint.path)


def _open(broker: Broker, dialer: Dialer, endpoint: Endpoint, name: str, hostname: str) -> Peer:
    username, password = broker._credentials(endpoint)
    if username is None and password is not None:
        username = "guest"
    if "\0" in f"{username}{password}":
        raise Refusal("The user name or the password holds a NUL character. Remove it.")
    peer = Peer(dialer.dial(endpoint), endpoint.label)
    try:
        _introduce(peer, broker, name, hostname)
        _authenticate(peer, broker, username, password)
        peer.transport.bind(peer.connection)
        peer.connection.open()
        peer.persist(lambda: peer.connection.state & _ANSWERED, time.monotonic() + dialer.timeout)
        about = peer.connection.remote_properties or {}
        peer.rabbit = about.get("product") == "RabbitMQ"
        guessed = endpoint.path and hostname != endpoint.path
        if guessed and not peer.rabbit and _is_stranger(peer):
            raise _OtherBroker
        if peer.ended or not peer.connection.state & _ANSWERED:
            raise _setback(peer, endpoint)
        if peer.rabbit and str(about.get("version")).startswith("3."):
            raise Refusal(f"{endpoint.label} is RabbitMQ 3. Use amqp://, or RabbitMQ 4.")
    except BaseException:
        peer.close()
        raise
    return peer


def _introduce(peer: Peer, broker: Broker, name: str, hostname: str) -> None:
    peer.connection.container = f"eventbus-{secrets.token_hex(8)}"
    peer.connection.hostname = hostname
    peer.connection.properties = {
        proton.symbol("product"): "eventbus",
        proton.symbol("connection_name"): name,
    }
    peer.transport.max_frame_size = broker.max_frame_size or FRAME_SIZE
    # Proton asks the broker for a frame in half of this time.
    peer.transport.idle_timeout = 2 * broker.heartbeat


def _authenticate(peer: Peer, broker: Broker, username: str | None, password: str | None) -> None:
    sasl = peer.transport.sasl()
    # TLS is done beneath Proton, which takes every connection for a plain one.
    sasl.allow_insecure_mechs = True
    if username is not None:
        peer.connection.user = username
        peer.connection.password = password or ""
        sasl.allowed_mechs("PLAIN")
    elif broker.tls and broker.tls.client_cert:
        sasl.allowed_mechs("EXTERNAL ANONYMOUS")
    else:
        sasl.allowed_mechs("ANONYMOUS")


def _is_stranger(peer: Peer) -> bool:
    """Whether the broker has sent an open frame. RabbitMQ's does not always name the product."""
    container = peer.connection.remote_container
    return container is not None and not container.startswith("rabbit")


def _setback(peer: Peer, endpoint: Endpoint) -> Setback:
    label, refusal, failure = peer.label, peer.connection.remote_condition, peer.transport.condition
    if not any(greeting.startswith(peer.greeting) for greeting in _GREETINGS):
        return Refusal(f"{label} does not speak AMQP 1.0. Check the scheme and port.")
    if refusal is not None and refusal.name in _REFUSALS:
        return Refusal(
            f"{label} refused the connection: {words(refusal)}. Check the virtual host, and the "
            "user's permissions in it."
        )
    if failure is not None and failure.name == "amqp:unauthorized-access":
        return Refusal(
            f"{label} refused the login: {words(failure)}. Check the user name and password."
        )
    if refusal is None and peer.error is not None:
        if peer.transport.sasl().outcome == proton.SASL.OK:
            # It may as well be a broken link or a broker that is starting, so this is no refusal.
            return Outage(
                f"{label} hung up after the login, as RabbitMQ does over a virtual host that is "
                "missing or closed to the user. Check the virtual host."
            )
        return setback_for(peer.error, endpoint)
    return peer.outage() if peer.ended else Outage(f"Cannot connect to {label}: timed out.")

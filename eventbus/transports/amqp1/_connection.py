"""One connection: Proton's engine on a socket, the login, and the sessions that links share."""

from __future__ import annotations

import itertools
import secrets
import time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import proton
from proton import Delivery, Event

from actors.ports import Outage, Refusal, Wait
from eventbus.transports._amqp_common import FRAME_SIZE
from eventbus.transports._network import SocketStream, lost, setback_for, silent

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

    from actors.supervision import Setback
    from eventbus._broker import Broker, Endpoint
    from eventbus.transports._network import Dialer


def words(condition: Any) -> str:
    """What an error condition says, without a full stop."""
    if condition is None:
        return "no reason was given"
    text = str(condition.description or "").strip().rstrip(".")
    return f"{text} ({condition.name})" if text else str(condition.name)


class Peer:
    """One connection. Proton's objects are not safe to share, so they never leave its thread."""

    def __init__(self, sock: socket.socket, label: str) -> None:
        self.sock = sock
        self.label = label
        self.connection = proton.Connection()
        self.transport = proton.Transport()
        self.events = proton.Collector()
        self.connection.collect(self.events)
        self.rabbit = False
        """Whether the broker is RabbitMQ, once it has said."""
        self.error: OSError | None = None
        """What ended the socket."""
        self.greeting = b""
        """The first bytes that the broker sent."""
        self._stream = SocketStream(sock)
        self._tick_due = 0.0

    @property
    def unwritten(self) -> bool:
        """Whether the socket has yet to take something."""
        return bool(self._stream.unwritten)

    @property
    def ended(self) -> bool:
        """Whether nothing more will come."""
        closed = self.connection.state & proton.Endpoint.REMOTE_CLOSED
        return bool(closed or self.error or self.transport.condition)

    def read(self) -> None:
        """Give the engine what has arrived, and the time."""
        try:
            data = self._stream.read()
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return
        self.greeting = self.greeting or bytes(data[:8])
        while data and (room := self.transport.capacity()) > 0:
            self.transport.push(bytes(data[:room]))
            data = data[room:]
        self._tick_due = self.transport.tick(time.monotonic())

    def write(self) -> None:
        """As much of the engine's output as the socket takes."""
        try:
            self._stream.write(self._output)
        except OSError as error:
            self.read()  # The broker may have said why.
            self.error = self.error or error.with_traceback(None)

    def wait(self, due: float | None) -> Wait:
        """How long to wait: until `due` at the latest."""
        dues = [one for one in (due, self._tick_due or None) if one is not None]
        # The engine counts whole milliseconds, and must find its deadline past.
        timeout = max(min(dues) - time.monotonic() + 0.001, 0) if dues else None
        return Wait(0 if self._stream.unread or due == 0 else timeout, True, self.unwritten)

    def persist(self, done: Callable[[], object], deadline: float) -> bool:
        """Block, and go on exchanging, until `done`, the end or the deadline."""
        while True:
            self.write()
            self.read()
            self.write()
            if done():
                return True
            if self.ended or time.monotonic() >= deadline:
                return False
            self._stream.block(self.wait(deadline))

    def outage(self) -> Outage:
        """Why it has ended."""
        if self.connection.state & proton.Endpoint.REMOTE_CLOSED:
            why = words(self.connection.remote_condition)
            return Outage(f"{self.label} closed the connection: {why}.")
        if self.error is not None:
            return lost(self.label, self.error)
        if "local-idle-timeout" in (why := words(self.transport.condition)):
            return silent(self.label, self.transport.idle_timeout)
        return Outage(f"Lost the connection to {self.label}: {why}.")

    def close(self) -> None:
        """Release the socket and the engine, here and now."""
        self._stream.close()
        self.events.release()
        self.transport.unbind()
        del self.events, self.transport, self.connection

    def _output(self) -> bytes:
        if (size := self.transport.pending()) <= 0:
            return b""
        data = self.transport.peek(size) or b""
        self.transport.pop(size)
        return data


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


NOT_FOUND = "amqp:not-found"
UNAUTHORIZED = "amqp:unauthorized-access"
_TIMEOUT = 10.0


class DetachReason(NamedTuple):
    """Why the broker ended a link."""

    name: str
    text: str


class LinkOwner(Protocol):
    """Whoever attached a link."""

    def on_attached(self, link: Any) -> None:
        """The broker has a node at the link's other end."""

    def on_activity(self, link: Any) -> None:
        """The link has new credit, deliveries or outcomes. Once for each read."""

    def on_detached(self, link: Any, fault: DetachReason) -> None:
        """The link is over, at either end's wish."""


def conclude(delivery: Any, outcome: int) -> None:
    """Settle a received delivery. RabbitMQ ends the session over one without an outcome."""
    delivery.update(outcome)
    delivery.settle()


class LinkDispatcher:
    """Keeps owners here and not on Proton's objects, where the garbage collector cannot look."""

    def __init__(self, peer: Peer, largest: int) -> None:
        self.peer = peer
        self._largest = largest
        self.rabbit = peer.rabbit
        self._sessions: dict[Any, dict[Any, LinkOwner]] = {}
        self._owners: dict[Any, LinkOwner] = {}
        self._echoes: dict[Any, Callable[[], None]] = {}
        self._unanswered: dict[Any, float] = {}
        self._names = (f"link-{number}" for number in itertools.count(1))

    @property
    def is_quiet(self) -> bool:
        """Whether every session has ended."""
        return not self._sessions

    @property
    def due(self) -> float | None:
        """When the broker must have answered the oldest begin. Raises `Outage` after that."""
        due = next(iter(self._unanswered.values()), None)
        if due is not None and time.monotonic() > due:
            raise Outage(f"{self.peer.label} did not begin a session in {_TIMEOUT:g} s.")
        return due

    def session(self) -> Any:
        """A session, to attach to at once. None if none is to be had.

        A broker ends a whole session over one missing permission, so each channel has its own for
        as
        long as the broker allows more. One that falls idle is kept: Proton would reuse its channel
        before the broker has answered the end, and RabbitMQ ignores a begin that comes so soon.
        """
        usable = (session for session in self._sessions if session not in self._echoes)
        least = min(usable, key=lambda session: len(self._sessions[session]), default=None)
        if (least is None or self._sessions[least]) and self._has_room():
            return self._begin()
        return least

    def name(self) -> str:
        """A fresh name for a link."""
        return next(self._names)

    def attach(self, link: Any, owner: LinkOwner) -> None:
        """Open a link, whose events go to `owner` until `on_detached`."""
        self._owners[link] = self._sessions[link.session][link] = owner
        link.open()

    def receive(self, link: Any) -> tuple[Any, bytes] | None:
        """The next delivery that is whole, and its bytes. Raises `Outage` for an endless one."""
        while (delivery := link.current) is not None:
            if delivery.aborted:
                delivery.settle()
            elif not delivery.partial:
                data = bytes(link.recv(delivery.pending) or b"")
                link.advance()
                return delivery, data
            elif delivery.pending > self._largest:
                raise Outage(
                    f"{self.peer.label} sends a message of over {self._largest} bytes. Remove it, "
                    "or raise Broker(max_size=...)."
                )
            else:
                break
        return None

    def echo(self, done: Callable[[], None]) -> None:
        """Make a round trip, if there is room for one. Not for RabbitMQ: see `session`."""
        if self._has_room():
            self._echoes[self._begin()] = done
        else:
            done()

    def dispatch(self) -> None:
        """Act on all that the engine has to tell."""
        events: Any = self.peer.events
        active: dict[Any, None] = {}
        while (event := events.peek()) is not None:
            kind = event.type
            if kind is Event.DELIVERY or kind is Event.LINK_FLOW:
                active[event.link] = None
            elif kind is Event.LINK_REMOTE_OPEN:
                self._on_attach(event.link)
            elif kind is Event.LINK_REMOTE_CLOSE or kind is Event.LINK_REMOTE_DETACH:
                self._tell(active)
                self._on_detach(event.link)
            elif kind is Event.SESSION_REMOTE_CLOSE:
                self._tell(active)
                self._on_end(event.session)
            elif kind is Event.SESSION_REMOTE_OPEN:
                self._unanswered.pop(event.session, None)
                if event.session in self._echoes:
                    event.session.close()
            events.pop()
        self._tell(active)

    def end_sessions(self) -> None:
        """Closing the connection first would cut off what they have yet to work through."""
        self._owners.clear()
        for session, links in self._sessions.items():
            links.clear()
            session.close()

    def clear(self) -> None:
        """Let go of Proton's objects."""
        self._sessions.clear()
        self._owners.clear()
        self._echoes.clear()
        self._unanswered.clear()

    def _begin(self) -> Any:
        session = self.peer.connection.session()
        session.open()
        self._sessions[session] = {}
        self._unanswered[session] = time.monotonic() + _TIMEOUT
        return session

    def _has_room(self) -> bool:
        return bool(len(self._sessions) <= self.peer.transport.remote_channel_max)

    def _tell(self, active: dict[Any, None]) -> None:
        for link in active:
            if owner := self._owners.get(link):
                owner.on_activity(link)
        active.clear()

    def _on_attach(self, link: Any) -> None:
        node = link.remote_target if link.is_sender else link.remote_source
        # A broker refuses a link by attaching with no node, and then detaching with the reason.
        found = node.type != node.UNSPECIFIED
        if (
            found
            and link.state & proton.Endpoint.REMOTE_ACTIVE
            and (owner := self._owners.get(link))
        ):
            owner.on_attached(link)

    def _on_detach(self, link: Any) -> None:
        if link in self._owners:
            self._drop(link, self._sessions[link.session], _fault(link.remote_condition))

    def _on_end(self, session: Any) -> None:
        links = self._sessions.pop(session, {})
        fault = _fault(session.remote_condition)
        for link in list(links):
            self._drop(link, links, fault)
        if done := self._echoes.pop(session, None):
            done()
        session.close()
        session.free()

    def _drop(self, link: Any, links: dict[Any, LinkOwner], fault: DetachReason) -> None:
        del links[link]
        self._owners.pop(link).on_detached(link, fault)
        while link.is_receiver and (delivery := link.current) is not None:
            conclude(delivery, Delivery.RELEASED)
        link.close()
        link.free()


def _fault(condition: Any) -> DetachReason:
    return DetachReason(str(condition.name) if condition else "", words(condition))

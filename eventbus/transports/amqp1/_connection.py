"""One connection: Proton's engine on a socket, the sessions that its links share, and the login."""

from __future__ import annotations

import itertools
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import proton
from proton import Event, symbol

from actors.ports import LoginRefusal, Outage, Refusal, Wait
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker, Endpoint
from eventbus.transports._amqp_common import FRAME_SIZE, LARGEST_BODY
from eventbus.transports._network import Dialer, SocketStream, lost, setback_for, silent

NOT_FOUND, UNAUTHORIZED = "amqp:not-found", "amqp:unauthorized-access"
REFUSALS = (NOT_FOUND, UNAUTHORIZED, "amqp:invalid-field", "amqp:not-allowed")
"""The errors that trying again at once will not cure."""
ILLEGAL_STATE = "amqp:illegal-state"
"""How Artemis refuses a queue at a topic's address. In other cases the error may be temporary."""
SERVER_BUSY = "com.microsoft:server-busy"
"""How Azure Service Bus throttles."""
NO_SESSIONS = "The broker allows no more sessions on this connection."

_PROTOCOL_HEADERS = (b"AMQP\3\1\0\0", b"AMQP\0\1\0\0")
_ANSWERED = proton.Endpoint.REMOTE_ACTIVE | proton.Endpoint.REMOTE_CLOSED
_BEGIN_TIMEOUT = 10.0


class ErrorCondition(NamedTuple):
    """An AMQP error: its symbolic name, "" if there is none, and its text without a full stop."""

    name: str
    text: str

    @classmethod
    def of(cls, condition: proton.Condition | None) -> ErrorCondition:
        """Read one of Proton's conditions."""
        if condition is None:
            return cls("", "no reason was given")
        name, text = str(condition.name), str(condition.description or "").strip().rstrip(".")
        return cls(name, f"{text} ({name})" if text else name)


class LinkOwner:
    """Receives the events of the links that it has attached."""

    def on_attached(self, link: Any) -> None:
        """The broker has a node at the link's other end."""

    def on_activity(self, link: Any) -> None:
        """The link has new credit, deliveries or outcomes. Called once for each read."""

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        """Either side has ended the link."""


def settle_with(delivery: Any, outcome: int) -> None:
    """Settle a received delivery. RabbitMQ ends the session over one without an outcome."""
    delivery.update(outcome)
    delivery.settle()


def ask_for(node: Any, *capabilities: str) -> None:
    """Say what kind of node a link's source or target is to be."""
    undescribed: Any = proton.UNDESCRIBED  # Proton's own hints do not allow for it.
    symbols = proton.Array(undescribed, proton.Data.SYMBOL, *map(symbol, capabilities))
    node.capabilities.put_object(symbols)


def end(link: Any) -> None:
    """End a link. A durable subscription's link is only detached, since a close would delete it."""
    if link.source.durability == proton.Terminus.NONDURABLE:
        link.close()
    else:
        link.detach()


class Amqp1Connection:
    """Moves bytes between a socket and Proton's engine, and hands link events to their owners.

    Proton's objects are not thread-safe, so they never leave the connection's thread.
    """

    def __init__(self, sock: socket.socket, broker: Broker, endpoint: Endpoint) -> None:
        self.broker, self.endpoint = broker, endpoint
        self.stream = SocketStream(sock)
        self.rabbit = False
        """Whether the broker's open frame says that it is RabbitMQ."""
        self.user: str | None = None
        self.artemis = False
        """Whether the open frame says that the broker is Artemis."""
        self.allows_lookups = True
        """False once the broker has ended a session over a question about a queue."""
        self.link_names = (f"link-{number}" for number in itertools.count(1))
        self._amqp, self._transport = proton.Connection(), proton.Transport()
        self._events: Any = proton.Collector()
        self._amqp.collect(self._events)
        self._largest = max(broker.max_size, LARGEST_BODY)
        self._socket_error: OSError | None = None
        self._first_bytes = b""
        self._tick_due = 0.0
        # Owners are kept here, since the garbage collector cannot look inside Proton's objects.
        self._owners: dict[Any, LinkOwner] = {}
        self._sessions: dict[Any, dict[Any, None]] = {}
        """The links of each session, as an ordered set."""
        self._round_trips: dict[Any, Callable[[], None]] = {}
        self._begin_deadlines: dict[Any, float] = {}

    @property
    def ended(self) -> bool:
        """Whether nothing more will come from the broker."""
        closed = self._amqp.state & proton.Endpoint.REMOTE_CLOSED
        return bool(closed or self._socket_error or self._transport.condition)

    @property
    def close_error(self) -> ErrorCondition:
        """The error in the broker's close frame."""
        return ErrorCondition.of(self._amqp.remote_condition)

    def outage(self) -> Outage:
        """Why the connection has ended."""
        label = self.endpoint.label
        if self._amqp.state & proton.Endpoint.REMOTE_CLOSED:
            return Outage(f"{label} closed the connection: {self.close_error.text}.")
        if self._socket_error is not None:
            return lost(label, self._socket_error)
        # Proton names this error only as an exceeded resource limit, so its text has to tell.
        if "local-idle-timeout" in (why := ErrorCondition.of(self._transport.condition).text):
            return silent(label, self._transport.idle_timeout)
        return Outage(f"Lost the connection to {label}: {why}.")

    # Opening and closing.

    def open(self, name: str, hostname: str, login: tuple[str | None, str | None]) -> None:
        """Queue the SASL exchange and the open frame."""
        self._amqp.container, self._amqp.hostname = f"eventbus-{secrets.token_hex(8)}", hostname
        self._amqp.properties = {symbol("product"): "eventbus", symbol("connection_name"): name}
        self._transport.max_frame_size = self.broker.max_frame_size or FRAME_SIZE
        # Proton asks the broker for a frame in half of this time.
        self._transport.idle_timeout = 2 * self.broker.heartbeat
        sasl, (username, password) = self._transport.sasl(), login
        # TLS is done beneath Proton, which takes every connection for a plain one.
        sasl.allow_insecure_mechs = True
        if username is not None or password is not None:
            self._amqp.user = self.user = "guest" if username is None else username
            self._amqp.password = password or ""
            sasl.allowed_mechs("PLAIN")
        elif self.broker.tls and self.broker.tls._may_identify:
            sasl.allowed_mechs("EXTERNAL ANONYMOUS")
        else:
            sasl.allowed_mechs("ANONYMOUS")
        self._transport.bind(self._amqp)
        self._amqp.open()

    def wait_open(self, deadline: float, *, needs_rabbit: bool) -> bool:
        """Block until the broker's open frame comes, or raise a `Setback`.

        Returns False if `needs_rabbit` is set and the broker is not RabbitMQ.
        """
        self.exchange_until(lambda: self._amqp.state & _ANSWERED, deadline)
        about = self._amqp.remote_properties or {}
        self.rabbit = about.get("product") == "RabbitMQ"
        self.artemis = "artemis" in str(about.get("product")).lower()
        if needs_rabbit and not self.rabbit:
            # RabbitMQ's open frame does not always name the product.
            container = self._amqp.remote_container
            if container is not None and not container.startswith("rabbit"):
                return False
        if self.ended or not self._amqp.state & _ANSWERED:
            raise self._login_setback()
        if self.rabbit and str(about.get("version")).startswith("3."):
            raise Refusal(f"{self.endpoint.label} is RabbitMQ 3. Use amqp://, or RabbitMQ 4.")
        return True

    def close(self, deadline: float) -> None:
        """End the sessions, then the connection, whose close would cut off their pending work."""

        def sessions_ended() -> bool:
            self.dispatch()
            return not self._sessions

        self._owners.clear()
        for session, links in self._sessions.items():
            links.clear()
            session.close()
        self.exchange_until(sessions_ended, deadline)
        self._amqp.close()
        self.exchange_until(lambda: self.ended, deadline)

    def release(self) -> None:
        """Free the socket and Proton's objects now, on this thread."""
        for table in (self._sessions, self._owners, self._round_trips, self._begin_deadlines):
            table.clear()
        self.stream.close()
        self._events.release()
        self._transport.unbind()
        del self._events, self._transport, self._amqp

    def exchange_until(self, done: Callable[[], object], deadline: float) -> None:
        """Block, and go on reading and writing, until `done`, the end or the deadline."""
        while True:
            self.write()
            self.read()
            self.write()
            if done() or self.ended or monotonic() >= deadline:
                return
            self.stream.block(self.wait([deadline]))

    def _login_setback(self) -> Setback:
        label, refusal = self.endpoint.label, self.close_error
        if not any(header.startswith(self._first_bytes) for header in _PROTOCOL_HEADERS):
            return Refusal(f"{label} does not speak AMQP 1.0. Check the scheme and port.")
        if refusal.name in REFUSALS:
            return LoginRefusal(
                f"{label} refused the connection: {refusal.text}. Check the virtual host, and the "
                "user's permissions in it."
            )
        if (failure := ErrorCondition.of(self._transport.condition)).name == UNAUTHORIZED:
            hint = f"Check the user name and password.{self.broker._login_hint(self.endpoint)}"
            return LoginRefusal(f"{label} refused the login: {failure.text}. {hint}")
        if self._amqp.remote_condition is None and self._socket_error is not None:
            if self._transport.sasl().outcome != proton.SASL.OK:
                return setback_for(self._socket_error, self.endpoint)
            # It may as well be a broken network or a broker that is starting, so it is no refusal.
            return Outage(
                f"{label} hung up after the login, as RabbitMQ does over a virtual host that is "
                "missing or closed to the user. Check the virtual host."
            )
        return self.outage() if self.ended else Outage(f"Cannot connect to {label}: timed out.")

    # The socket.

    def read(self) -> None:
        """Give the engine what has arrived, and the time."""
        try:
            data = self.stream.read()
        except OSError as error:
            self._socket_error = self._socket_error or error.with_traceback(None)
            return
        self._first_bytes = self._first_bytes or bytes(data[:8])
        while data and (room := self._transport.capacity()) > 0:
            self._transport.push(bytes(data[:room]))
            data = data[room:]
        self._tick_due = self._transport.tick(monotonic())

    def write(self) -> None:
        """Write as much of the engine's output as the socket takes."""
        try:
            self.stream.write(self._output)
        except OSError as error:
            self.read()  # The broker may have said why.
            self._socket_error = self._socket_error or error.with_traceback(None)

    def wait(self, deadlines: list[float | None]) -> Wait:
        """What to wait for, until the engine's deadline or the earliest of these. 0 means now."""
        dues = [due for due in (*deadlines, self._tick_due or None) if due is not None]
        # The engine counts whole milliseconds, and must find its deadline past.
        timeout = max(min(dues) - monotonic() + 0.001, 0) if dues else None
        return Wait(0 if self.stream.unread else timeout, True, bool(self.stream.unwritten))

    def _output(self) -> bytes:
        if (size := self._transport.pending()) <= 0:
            return b""
        data = self._transport.peek(size) or b""
        self._transport.pop(size)
        return data

    # Sessions and links.

    def session(self) -> Any:
        """A session that links can attach to at once, or None if the broker allows no more.

        A broker ends a whole session over one missing permission, so each channel has its own
        while the broker allows more. One that falls idle is kept: Proton would reuse its channel
        before the broker has answered the end, and RabbitMQ ignores a begin that comes so soon.
        """
        usable = (session for session in self._sessions if session not in self._round_trips)
        least = min(usable, key=lambda session: len(self._sessions[session]), default=None)
        if (least is None or self._sessions[least]) and self._can_begin():
            return self._begin()
        return least

    def round_trip(self, done: Callable[[], None]) -> None:
        """Begin and end a session, if one more is allowed. Not for RabbitMQ: see `session`."""
        if self._can_begin():
            self._round_trips[self._begin()] = done
        else:
            done()

    def begin_deadline(self) -> float | None:
        """When the broker must have answered the oldest begin. Raises `Outage` after that."""
        due = next(iter(self._begin_deadlines.values()), None)
        if due is not None and monotonic() > due:
            raise Outage(f"{self.endpoint.label} did not begin a session in {_BEGIN_TIMEOUT:g} s.")
        return due

    def attach(self, link: Any, owner: LinkOwner) -> None:
        """Open a link, whose events go to `owner` until `on_detached`."""
        self._owners[link] = owner
        self._sessions[link.session][link] = None
        link.open()

    def receive(self, link: Any) -> tuple[Any, bytes] | None:
        """The next complete delivery and its bytes. Raises `Outage` for one that is too large."""
        while (delivery := link.current) is not None:
            if delivery.aborted:
                delivery.settle()
            elif not delivery.partial:
                data = bytes(link.recv(delivery.pending) or b"")
                link.advance()
                return delivery, data
            elif delivery.pending > self._largest:
                raise Outage(
                    f"{self.endpoint.label} sends a message of over {self._largest} bytes. "
                    "Remove it, or raise Broker(max_size=...)."
                )
            else:
                break
        return None

    def dispatch(self) -> None:
        """Handle all of the engine's events. Owners hear of a link's activity before its end."""
        events = self._events
        active: dict[Any, None] = {}
        while (event := events.peek()) is not None:
            kind = event.type
            if kind is Event.DELIVERY or kind is Event.LINK_FLOW:
                active[event.link] = None
            elif kind is Event.LINK_REMOTE_OPEN:
                self._on_attach(event.link)
            elif kind is Event.LINK_REMOTE_CLOSE or kind is Event.LINK_REMOTE_DETACH:
                self._notify(active)
                if event.link in self._owners:
                    del self._sessions[event.link.session][event.link]
                    self._on_detach(event.link, ErrorCondition.of(event.link.remote_condition))
            elif kind is Event.SESSION_REMOTE_CLOSE:
                self._notify(active)
                self._on_end(event.session)
            elif kind is Event.SESSION_REMOTE_OPEN:
                self._begin_deadlines.pop(event.session, None)
                if event.session in self._round_trips:
                    event.session.close()
            events.pop()
        self._notify(active)

    def _can_begin(self) -> bool:
        return bool(len(self._sessions) <= self._transport.remote_channel_max)

    def _begin(self) -> Any:
        session = self._amqp.session()
        session.open()
        self._sessions[session] = {}
        self._begin_deadlines[session] = monotonic() + _BEGIN_TIMEOUT
        return session

    def _notify(self, active: dict[Any, None]) -> None:
        for link in active:
            if owner := self._owners.get(link):
                owner.on_activity(link)
        active.clear()

    def _on_attach(self, link: Any) -> None:
        node = link.remote_target if link.is_sender else link.remote_source
        # A broker refuses a link by attaching with no node, and then detaching with the reason.
        accepted = node.type != node.UNSPECIFIED and link.state & proton.Endpoint.REMOTE_ACTIVE
        if accepted and (owner := self._owners.get(link)):
            owner.on_attached(link)

    def _on_detach(self, link: Any, error: ErrorCondition) -> None:
        self._owners.pop(link).on_detached(link, error)
        while link.is_receiver and (delivery := link.current) is not None:
            settle_with(delivery, proton.Delivery.RELEASED)
        end(link)
        link.free()

    def _on_end(self, session: Any) -> None:
        for link in self._sessions.pop(session, {}):
            self._on_detach(link, ErrorCondition.of(session.remote_condition))
        if done := self._round_trips.pop(session, None):
            done()
        session.close()
        session.free()


def log_in(
    broker: Broker, dialer: Dialer, name: str, endpoint: Endpoint, *, try_rabbit: bool = True
) -> Amqp1Connection:
    """Connect to one host, and return the open connection. Raises a `Setback` or an `OSError`."""
    login = broker._credentials(endpoint)
    if any(text and "\0" in text for text in login):
        raise Refusal("The user name or the password holds a NUL character. Remove it.")
    # The client speaks first, so it has to guess how the broker spells a virtual host.
    prefix = "vhost:" if endpoint.path and try_rabbit else ""
    connection = Amqp1Connection(dialer.dial(endpoint), broker, endpoint)
    with ExitStack() as undo:
        undo.callback(connection.release)
        connection.open(name, prefix + (endpoint.path or endpoint.host), login)
        if connection.wait_open(monotonic() + dialer.timeout, needs_rabbit=bool(prefix)):
            undo.pop_all()
            return connection
    return log_in(broker, dialer, name, endpoint, try_rabbit=False)

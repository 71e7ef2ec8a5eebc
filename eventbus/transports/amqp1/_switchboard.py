"""Shares a connection's sessions among channels, and hands each event to the owner of its link."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from proton import Delivery, Endpoint, Event

from actors.ports import Outage
from eventbus.transports.amqp1._peer import words

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus.transports.amqp1._peer import Peer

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
        if found and link.state & Endpoint.REMOTE_ACTIVE and (owner := self._owners.get(link)):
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

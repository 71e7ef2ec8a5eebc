"""The channel that publishes: sends as credit allows, and answers each publish by its outcome."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import proton

from actors.messages import ChannelHandle
from actors.model import Outgoing, ToQueue, ToReply, ToRetry
from actors.ports import DriverListener, Outage, Poisoned, Refusal
from actors.promise import Failure
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports._throttle import Throttle
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import (
    ILLEGAL_STATE,
    NO_SESSIONS,
    NOT_FOUND,
    REFUSALS,
    SERVER_BUSY,
    UNAUTHORIZED,
    Amqp1Connection,
    ErrorCondition,
    LinkOwner,
    ask_for,
)


class _Destination(NamedTuple):
    """The target of a link. A topic and a `Queue` of one name do not share a link."""

    address: str
    is_queue: bool = False


_ANONYMOUS = _Destination("")
"""The anonymous relay: a link with no target, on which each message names one."""
_MOST_LINKS = 64
_MOST_DEFERRED = 128
"""How many more links there may be, for addresses whose events are deferred."""
_DEFER_AFTER = 0.5
"""For so many seconds an event without credit holds up those for other addresses too."""
_MOST_BUFFERED = 1024 * 1024
_UNAVAILABLE = (NOT_FOUND, UNAUTHORIZED, "amqp:resource-deleted", "amqp:resource-limit-exceeded")
"""The errors that are about an address, and not about an event."""
_BLOCKED_AFTER = 2.0  # Seconds without credit or outcomes.
_POLL_INTERVAL = 0.05
_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED, _MODIFIED = proton.Delivery.RELEASED, proton.Delivery.MODIFIED


@dataclass(slots=True)
class _SendingLink:
    """One of Proton's senders, with its unsettled deliveries by their publish numbers."""

    node: _Destination
    link: Any
    opened_for: int
    """The number of the publish that fails if the broker refuses the link."""
    attached: bool = False
    max_size: int = 0
    unsettled: dict[int, tuple[Any, Outgoing]] = field(default_factory=dict)


@dataclass(slots=True)
class _WaitingAddress:
    """The events for an address that has had no credit `since` that time, in order."""

    since: float
    events: deque[tuple[int, Outgoing]] = field(default_factory=deque)


class Amqp1Publisher(LinkOwner):
    """Publishes over one link on RabbitMQ, and elsewhere over one for each address.

    Events go out in order. Only when an address stays without credit are its events deferred, so
    that those for other addresses can pass.
    """

    def __init__(
        self,
        connection: Amqp1Connection,
        handle: ChannelHandle,
        replies: _topology.ReplyNodes,
        listener: DriverListener,
    ) -> None:
        self._connection, self._handle = connection, handle
        self._replies, self._listener = replies, listener
        self._rabbit, self._exchange = connection.rabbit, connection.broker.exchange
        self._session: Any = None
        self._senders: dict[_Destination, _SendingLink] = {}
        """The links by target, the least recently used first."""
        self._by_link: dict[Any, _SendingLink] = {}
        """The links by Proton's object. An evicted one stays until the broker has detached it."""
        self._backlog: deque[tuple[int, Outgoing]] = deque()
        self._requests: list[tuple[int, Outgoing]] = []
        """The requests that wait for the broker to name the node for their replies."""
        self._deferred: dict[_Destination, _WaitingAddress] = {}
        self._first_waiting = (0, 0.0)
        """The number of the latest event that had to wait in `_backlog`, and since when."""
        self._throttle = Throttle()
        self._send_at: float | None = None
        """When a timer lets `send_backlog` go on."""
        self._stalled_since: float | None = None
        self._blocked: str | None = None
        self._out_of_space = self._opened = self._closed = False

    def open(self) -> None:
        """Attach on RabbitMQ. Elsewhere that waits until an event names an address."""
        if not self._rabbit:
            self._set_opened()
        elif self._sender_for(_ANONYMOUS) and self._connection.broker.topology == "verify":
            self._sender_for(_Destination(_topology.of_exchange(self._exchange, "")))

    def publish(self, first: int, batch: Sequence[Outgoing]) -> None:
        self._backlog.extend(enumerate(batch, first))

    def send_backlog(self) -> None:
        """Send, in order, until the next has to wait."""
        backlog, self._send_at, self._out_of_space = self._backlog, None, False
        if self._requests:
            backlog.extendleft(reversed(self._requests))
            self._requests.clear()
        if self._throttle.active:
            self._send_at = self._throttle.resend(self._try_send, self._has_unsettled)
            if self._throttle.active:
                return
        if self._deferred:
            self._send_deferred()
        numbers = []
        while backlog:
            if self._deferred and (deferred := self._deferred.get(self._node(backlog[0]))):
                numbers.append(backlog[0][0])
                deferred.events.append(backlog.popleft())
            elif self._try_send(*backlog[0]):
                backlog.popleft()
            elif not self._start_deferring(backlog[0]):
                break
        if numbers and not self._closed:
            self._handle.defer(numbers)

    def due(self) -> float | None:
        """When to send again, now that the socket has taken what it can."""
        if self._closed:
            return None
        now, unwritten = monotonic(), self._connection.stream.unwritten
        buffered = self._session.outgoing_bytes if self._session else 0
        if self._out_of_space and buffered < _MOST_BUFFERED and not unwritten:
            return 0
        waiting = (self._backlog or buffered or self._throttle.active) and not unwritten
        self._stalled_since = (self._stalled_since or now) if waiting else None
        self._set_blocked(self._obstacle(now))
        if self._requests:
            return now + _POLL_INTERVAL
        return self._send_at or (now + _BLOCKED_AFTER if waiting or self._deferred else None)

    def close(self, cause: Setback | None = None) -> None:
        """Detach all links. The publisher actor sends again what is unanswered."""
        if not self._closed:
            self._closed = True
            self._set_blocked(None)
            for link in self._by_link:
                link.close()
            self.release()
            self._handle.ended(cause)

    def release(self) -> None:
        """Let go of Proton's objects."""
        self._session = None
        self._senders.clear()
        self._by_link.clear()

    def on_attached(self, link: Any) -> None:
        if sender := self._by_link.get(link):
            sender.attached, sender.max_size = True, link.remote_max_message_size
            if not self._opened and all(one.attached for one in self._senders.values()):
                self._set_opened()

    def on_activity(self, link: Any) -> None:
        if (sender := self._by_link.get(link)) is None:
            return
        confirmed, throttle = [], self._throttle
        for number, (delivery, outgoing) in list(sender.unsettled.items()):
            outcome = delivery.remote_state
            if outcome == _ACCEPTED:
                confirmed.append(number)
                if throttle.since is not None:
                    throttle.accepted(outgoing)
            elif outcome not in (_REJECTED, _RELEASED, _MODIFIED) and not delivery.settled:
                continue
            elif (why := _throttled(delivery)) and throttle.hold(number, outgoing, why):
                pass
            elif failure := self._failure(delivery, outgoing):
                self._handle.decline(number, failure)
            else:
                confirmed.append(number)
            delivery.settle()
            del sender.unsettled[number]
            self._stalled_since = None
        if confirmed:
            self._handle.confirm(confirmed)

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        if (sender := self._by_link.pop(link, None)) is None:
            return
        if not self._by_link:
            self._session = None
        if self._senders.get(sender.node) is not sender:
            return
        del self._senders[sender.node]
        text = f"The broker ended the link for publishing: {error.text}."
        deferred = self._deferred.get(sender.node)
        waiting = deferred.events if deferred else self._backlog
        addresses = {self._address(outgoing)[0] for _, outgoing in sender.unsettled.values()}
        refused = error.name in REFUSALS or (sender.node.is_queue and error.name == ILLEGAL_STATE)
        if not self._opened and refused:
            self.close(Refusal(f"The broker refused publishing: {error.text}."))
        elif error.name in _UNAVAILABLE and len(addresses) == 1:
            for number, (_, outgoing) in sender.unsettled.items():
                self._answer(number, _refusal(outgoing, error))
        elif sender.unsettled:
            over_content = error.name not in ("", SERVER_BUSY) and "forced" not in error.name
            self.close(Poisoned(text) if over_content else Outage(text))
        elif sender.node == _ANONYMOUS or not (sender.attached or refused):
            self.close(Outage(text))
        elif not sender.attached and waiting and waiting[0][0] == sender.opened_for:
            number, outgoing = waiting.popleft()
            self._answer(number, _refusal(outgoing, error))

    def _answer(self, number: int, failure: Failure | None) -> None:
        if failure is None:
            self._handle.confirm([number])
        else:
            self._handle.decline(number, failure)

    def _set_opened(self) -> None:
        self._opened = True
        self._handle.opened()

    def _obstacle(self, now: float) -> str | None:
        """Why events have been waiting for long, if they have."""
        if cause := self._throttle.cause:
            return cause
        for (address, _), deferred in self._deferred.items():
            if now - deferred.since >= _BLOCKED_AFTER:
                return (
                    f"The broker gives no credit for {address!r}, so the events for it wait. Check "
                    "that it has a consumer, and that neither it nor the broker is full."
                )
        if self._stalled_since and now - self._stalled_since >= _BLOCKED_AFTER:
            return "Publishing is blocked: the broker gives no credit, as in an alarm."
        return None

    def _set_blocked(self, why: str | None) -> None:
        if why != self._blocked:
            self._blocked = why
            self._listener.set_blocked(why)

    def _has_unsettled(self) -> bool:
        return any(sender.unsettled for sender in self._senders.values())

    def _start_deferring(self, event: tuple[int, Outgoing]) -> bool:
        """Defer an event's address once it has held up the others too long. True if deferred."""
        node, now = self._node(event), monotonic()
        if self._rabbit or self._out_of_space or node not in self._senders:
            return False
        if self._first_waiting[0] != event[0]:
            self._first_waiting = event[0], now
        since = self._first_waiting[1]
        if now < since + _DEFER_AFTER:
            self._send_at = since + _DEFER_AFTER
        elif len(self._deferred) < _MOST_DEFERRED:
            self._deferred[node] = _WaitingAddress(since)
        return node in self._deferred

    def _send_deferred(self) -> None:
        for node, deferred in list(self._deferred.items()):
            while deferred.events and self._try_send(*deferred.events[0]):
                deferred.events.popleft()
                deferred.since = monotonic()
            if not deferred.events:
                del self._deferred[node]

    def _node(self, event: tuple[int, Outgoing]) -> _Destination:
        """The target of an event's link, on brokers other than RabbitMQ, if it has an address."""
        with suppress(ValueError):
            return _Destination(self._address(event[1])[0], isinstance(event[1].target, ToQueue))
        return _ANONYMOUS

    def _address(self, outgoing: Outgoing) -> tuple[str, str]:
        target, topic = outgoing.target, outgoing.message.topic
        return _topology.of_target(target, topic, self._exchange, rabbit=self._rabbit)

    def _can_send(self, sender: _SendingLink) -> bool:
        if not (sender.attached and sender.link.credit > 0):
            return False
        self._out_of_space = self._session.outgoing_bytes >= _MOST_BUFFERED
        return not self._out_of_space

    def _try_send(self, number: int, outgoing: Outgoing) -> bool:
        """Send an event, fail it or set it aside. Returns False if it has to wait."""
        if self._closed:
            return False
        message, rabbit = outgoing.message, self._rabbit
        if message.expires is not None and message.expires <= monotonic():
            return self._fail(number, Failure("expired", "Its ttl ran out before it was sent."))
        if message.reply_to and (reply_to := self._replies.get(message.reply_to)) is not None:
            if isinstance(reply_to, Failure):
                return self._fail(number, reply_to)
            if not reply_to:
                self._requests.append((number, outgoing))
                return True
            message = message._replace(reply_to=reply_to)
        try:
            address, routed_as = self._address(outgoing)
            node = (
                _ANONYMOUS
                if rabbit
                else _Destination(address, isinstance(outgoing.target, ToQueue))
            )
            sender = self._sender_for(node, number)
            if not (sender and self._can_send(sender)):
                return False
            user = self._connection.user
            data = _codec.encode_message(message, address, routed_as, rabbit=rabbit, user=user)
        except ValueError as error:
            return self._fail(number, Failure("refused", f"The event cannot be sent: {error}."))
        if 0 < sender.max_size < (size := len(data)):
            text = f"The event has {size} bytes, and the broker takes {sender.max_size}. Send less."
            return self._fail(number, Failure("too_large", text))
        link = sender.link
        sender.unsettled[number] = link.delivery(str(number)), outgoing
        link.stream(data)
        link.advance()
        return True

    def _sender_for(self, node: _Destination, number: int = 0) -> _SendingLink | None:
        """The link to a target, attached if need be. None if there is no room for one."""
        senders = self._senders
        if (sender := senders.pop(node, None)) is None:
            if len(senders) >= _MOST_LINKS + len(self._deferred):
                others = (one for one in senders.values() if one.node not in self._deferred)
                idle = next((one for one in others if not one.unsettled), None)
                if idle is None:
                    return None
                senders.pop(idle.node).link.close()
            self._session = self._session or self._connection.session()
            if self._session is None:
                self.close(Outage(NO_SESSIONS))
                return None
            link = self._session.sender(next(self._connection.link_names))
            link.snd_settle_mode = proton.Link.SND_UNSETTLED
            link.target.address = node.address or None
            if node.is_queue:  # Or Artemis makes a topic, and accepts events that it then drops.
                ask_for(link.target, "queue")
            sender = self._by_link[link] = _SendingLink(node, link, number)
            self._connection.attach(link, self)
        senders[node] = sender
        return sender

    def _fail(self, number: int, failure: Failure) -> bool:
        self._handle.decline(number, failure)
        return True

    def _failure(self, delivery: Any, outgoing: Outgoing) -> Failure | None:
        """What an outcome other than accepted means. None if nobody had to receive the event."""
        outcome, target = delivery.remote_state, outgoing.target
        if outcome == _REJECTED:
            if condition := delivery.remote.condition:
                return _refusal(outgoing, ErrorCondition.of(condition))
            text = "The broker rejected it: a queue may be full or down."
            return Failure("refused", text, unavailable=True)
        if outcome == _RELEASED and isinstance(target, ToReply):
            return None
        if outcome != _RELEASED or not self._rabbit:
            return Failure("refused", "The broker handed it back without accepting it.")
        if isinstance(target, ToQueue | ToRetry):
            fix = _topology.what_to_provision(target.queue, self._exchange)
            return Failure("unroutable", f"The broker has no such queue. {fix}", unavailable=True)
        if outgoing.mandatory:
            return Failure("unroutable", f"No queue is bound for {outgoing.message.topic!r}.")
        return None


def _throttled(delivery: Any) -> str | None:
    """The broker's words, if it has rejected this delivery only because it is busy."""
    rejected = delivery.remote_state == _REJECTED
    error = ErrorCondition.of(delivery.remote.condition if rejected else None)
    return error.text if error.name == SERVER_BUSY else None


def _refusal(outgoing: Outgoing, error: ErrorCondition) -> Failure | None:
    """The failure for a refused event. None for a reply whose requester has gone."""
    if error.name == NOT_FOUND and isinstance(outgoing.target, ToReply):
        return None
    hint = f" {_topology.CREATE_IT}" if error.name == NOT_FOUND else ""
    return Failure(
        "refused", f"The broker refused it: {error.text}.{hint}", error.name in _UNAVAILABLE
    )

"""The channel that publishes: sends as credit allows, and answers each publish by its outcome."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import proton

from actors.messages import ChannelHandle
from actors.model import Outgoing, ToQueue, ToReply
from actors.ports import DriverListener, Outage, Poisoned, Refusal
from actors.promise import Failure
from actors.supervision import Setback
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import (
    NO_SESSIONS,
    NOT_FOUND,
    REFUSALS,
    Amqp1Connection,
    ErrorCondition,
    LinkOwner,
)

_ANONYMOUS = ""
"""The address of the anonymous relay: a link with no target, on which each message names one."""
_MOST_LINKS = 64
_MOST_BUFFERED = 1024 * 1024
_BLOCKED_AFTER = 2.0  # Seconds without credit or outcomes.
_POLL_INTERVAL = 0.05
_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED, _MODIFIED = proton.Delivery.RELEASED, proton.Delivery.MODIFIED


@dataclass(slots=True)
class _SendingLink:
    """One of Proton's senders, with its unsettled deliveries by their publish numbers."""

    address: str
    link: Any
    opened_for: int
    """The number of the publish that fails if the broker refuses the link."""
    attached: bool = False
    max_size: int = 0
    unsettled: dict[int, tuple[Any, Outgoing]] = field(default_factory=dict)


class Amqp1Publisher(LinkOwner):
    """Publishes over one link on RabbitMQ, and elsewhere over one for each address."""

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
        self._senders: dict[str, _SendingLink] = {}
        """By address, the least recently used first."""
        self._by_link: dict[Any, _SendingLink] = {}
        """This also holds the evicted links, until the broker has detached them."""
        self._backlog: deque[tuple[int, Outgoing]] = deque()
        self._requests: list[tuple[int, Outgoing]] = []
        """The requests that wait for the broker to name the node for their replies."""
        self._stalled_since: float | None = None
        self._blocked = self._opened = self._closed = False

    def open(self) -> None:
        """Attach on RabbitMQ. Elsewhere that waits until an event names an address."""
        if not self._rabbit:
            self._set_opened()
        elif self._sender_for(_ANONYMOUS) and self._connection.broker.topology == "verify":
            self._sender_for(_topology.of_exchange(self._exchange, ""))

    def publish(self, first: int, batch: Sequence[Outgoing]) -> None:
        self._backlog.extend(enumerate(batch, first))

    def send_backlog(self) -> None:
        """Send, in order, until the next has to wait."""
        backlog = self._backlog
        if self._requests:
            backlog.extendleft(reversed(self._requests))
            self._requests.clear()
        while backlog and not self._closed and self._try_send(*backlog[0]):
            backlog.popleft()

    def due(self) -> float | None:
        """When to send again, now that the socket has taken what it can."""
        now = time.monotonic()
        waiting = self._backlog or (self._session and self._session.outgoing_bytes)
        if self._closed or not waiting or self._connection.stream.unwritten:
            self._unblock()
            return now + _POLL_INTERVAL if self._requests else None
        if self._backlog:
            address = _ANONYMOUS if self._rabbit else self._address(self._backlog[0][1])[0]
            if (sender := self._senders.get(address)) and self._can_send(sender):
                return 0
        self._stalled_since = self._stalled_since or now
        if now - self._stalled_since >= _BLOCKED_AFTER and not self._blocked:
            self._blocked = True
            why = "Publishing is blocked: the broker gives no credit, as in an alarm."
            self._listener.set_blocked(why)
        return now + (_POLL_INTERVAL if self._requests else _BLOCKED_AFTER)

    def close(self, cause: Setback | None = None) -> None:
        """Detach all links. The publisher actor sends again what is unanswered."""
        if not self._closed:
            self._closed = True
            self._unblock()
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
        confirmed = []
        for number, (delivery, outgoing) in list(sender.unsettled.items()):
            outcome = delivery.remote_state
            if outcome == _ACCEPTED:
                confirmed.append(number)
            elif outcome not in (_REJECTED, _RELEASED, _MODIFIED) and not delivery.settled:
                continue
            elif failure := self._failure(delivery, outgoing):
                self._handle.decline(number, failure)
            else:
                confirmed.append(number)
            delivery.settle()
            del sender.unsettled[number]
            self._unblock()
        if confirmed:
            self._handle.confirm(confirmed)

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        if (sender := self._by_link.pop(link, None)) is None:
            return
        if not self._by_link:
            self._session = None
        if self._senders.get(sender.address) is not sender:
            return
        del self._senders[sender.address]
        text = f"The broker ended the link for publishing: {error.text}."
        if not self._opened and error.name in REFUSALS:
            self.close(Refusal(f"The broker refused publishing: {error.text}."))
        elif sender.unsettled:
            over_content = error.name and "forced" not in error.name
            self.close(Poisoned(text) if over_content else Outage(text))
        elif sender.address == _ANONYMOUS or not (sender.attached or error.name in REFUSALS):
            self.close(Outage(text))
        elif not sender.attached and self._backlog and self._backlog[0][0] == sender.opened_for:
            number, outgoing = self._backlog.popleft()
            if failure := _refusal(outgoing, error):
                self._handle.decline(number, failure)
            else:
                self._handle.confirm([number])

    def _set_opened(self) -> None:
        self._opened = True
        self._handle.opened()

    def _unblock(self) -> None:
        self._stalled_since = None
        if self._blocked:
            self._blocked = False
            self._listener.set_blocked(None)

    def _address(self, outgoing: Outgoing) -> tuple[str, str]:
        target, topic = outgoing.target, outgoing.message.topic
        return _topology.of_target(target, topic, self._exchange, rabbit=self._rabbit)

    def _can_send(self, sender: _SendingLink) -> bool:
        has_credit = sender.attached and sender.link.credit > 0
        return bool(has_credit and self._session.outgoing_bytes < _MOST_BUFFERED)

    def _try_send(self, number: int, outgoing: Outgoing) -> bool:
        """Send an event, fail it or set it aside. Returns False if it has to wait."""
        message, rabbit = outgoing.message, self._rabbit
        if message.expires is not None and message.expires <= time.monotonic():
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
            sender = self._sender_for(_ANONYMOUS if rabbit else address, number)
            if not (sender and self._can_send(sender)):
                return False
            preamble = _codec.preamble(message, address, routed_as, rabbit=rabbit)
        except ValueError as error:
            return self._fail(number, Failure("refused", f"The event cannot be sent: {error}."))
        if 0 < sender.max_size < (size := len(preamble) + len(message.body)):
            text = f"The event has {size} bytes, and the broker takes {sender.max_size}. Send less."
            return self._fail(number, Failure("too_large", text))
        link = sender.link
        sender.unsettled[number] = link.delivery(str(number)), outgoing
        link.stream(preamble + message.body)
        link.advance()
        return True

    def _sender_for(self, address: str, number: int = 0) -> _SendingLink | None:
        """The link to an address, attached if need be. None if there is no room for one."""
        senders = self._senders
        if (sender := senders.pop(address, None)) is None:
            if len(senders) >= _MOST_LINKS:
                idle = next((one for one in senders.values() if not one.unsettled), None)
                if idle is None:
                    return None
                senders.pop(idle.address).link.close()
            self._session = self._session or self._connection.session()
            if self._session is None:
                self.close(Outage(NO_SESSIONS))
                return None
            link = self._session.sender(next(self._connection.link_names))
            link.snd_settle_mode = proton.Link.SND_UNSETTLED
            link.target.address = address or None
            sender = self._by_link[link] = _SendingLink(address, link, number)
            self._connection.attach(link, self)
        senders[address] = sender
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
            return Failure("refused", "The broker rejected it: a queue may be full or down.")
        if outcome == _RELEASED and isinstance(target, ToReply):
            return None
        if outcome != _RELEASED or not self._rabbit:
            return Failure("refused", "The broker handed it back without accepting it.")
        if isinstance(target, ToQueue):
            fix = _topology.what_to_provision(target.queue, self._exchange)
            return Failure("unroutable", f"The broker has no such queue. {fix}")
        if outgoing.mandatory:
            return Failure("unroutable", f"No queue is bound for {outgoing.message.topic!r}.")
        return None


def _refusal(outgoing: Outgoing, error: ErrorCondition) -> Failure | None:
    """The failure for a refused event. None for a reply whose requester has gone."""
    if error.name == NOT_FOUND and isinstance(outgoing.target, ToReply):
        return None
    hint = f" {_topology.CREATE_IT}" if error.name == NOT_FOUND else ""
    return Failure("refused", f"The broker refused it: {error.text}.{hint}")

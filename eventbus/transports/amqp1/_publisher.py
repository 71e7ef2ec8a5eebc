"""The channel that publishes: sends as credit allows, and answers each publish by its outcome."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, Any, TypeAlias

import proton

from actors.model import Failure, Outgoing, ToQueue, ToReply
from actors.ports import Outage, Poisoned, Refusal
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import NOT_FOUND, UNAUTHORIZED, words

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.ports import ChannelHandle
    from actors.supervision import Setback
    from eventbus._broker import Broker
    from eventbus.transports.amqp1._connection import DetachReason, LinkDispatcher

Entry: TypeAlias = tuple[int, Outgoing]
"""A publish, with the number that its channel gave it."""

_RELAY = ""
"""Stands for the link with no target, on which each message names its own address."""
_MOST_LINKS = 64
_MOST_BUFFERED = 1024 * 1024
_TIMEOUT = 2.0  # Without credit or outcomes, before that counts as blocked.
_POLL = 0.05
_FOR_GOOD = (NOT_FOUND, UNAUTHORIZED, "amqp:invalid-field", "amqp:not-allowed")
_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED, _MODIFIED = proton.Delivery.RELEASED, proton.Delivery.MODIFIED


class _Sender:
    """One sending link."""

    __slots__ = ("address", "asker", "attached", "largest", "link", "sent")

    def __init__(self, address: str, link: Any, asker: int) -> None:
        self.address, self.link = address, link
        self.asker = asker
        """The number of the publish that fails if the broker refuses the link."""
        self.attached = False
        self.largest = 0
        self.sent: dict[int, tuple[Any, Outgoing]] = {}


class Amqp1Publisher:
    """RabbitMQ takes all on one link. Other brokers get a link for each address in recent use."""

    def __init__(
        self,
        dispatcher: LinkDispatcher,
        handle: ChannelHandle,
        broker: Broker,
        replies: _topology.ReplyNodes,
        hindered: Callable[[str | None], None],
    ) -> None:
        self._dispatcher, self._handle, self._broker = dispatcher, handle, broker
        self._replies, self._hindered = replies, hindered
        self._session: Any = None
        self._outlets: dict[str, _Sender] = {}
        """The least recently used first."""
        self._by_link: dict[Any, _Sender] = {}
        self._backlog: deque[Entry] = deque()
        self._requests: list[Entry] = []
        """Those whose replies have nowhere to go as yet."""
        self._stalled_since: float | None = None
        self._blocked = self._opened = False
        self.over = False

    def open(self) -> None:
        """On other brokers there is nothing to attach to until an event names an address."""
        if not self._dispatcher.rabbit:
            self._ready()
        elif self._outlet(_RELAY) and self._broker.topology == "verify":
            self._outlet(_topology.of_exchange(self._broker.exchange, ""))

    def publish(self, first: int, batch: Sequence[Outgoing]) -> None:
        """They go out in `pump`."""
        self._backlog.extend(enumerate(batch, first))

    def pump(self) -> None:
        """Send, in order, until the next has to wait."""
        backlog = self._backlog
        if self._requests:
            backlog.extendleft(reversed(self._requests))
            self._requests.clear()
        while backlog and not self.over and self._offer(*backlog[0]):
            backlog.popleft()

    def due(self) -> float | None:
        """When to pump again, now that the socket has taken what it can."""
        now = time.monotonic()
        waiting = self._backlog or (self._session and self._session.outgoing_bytes)
        if self.over or not waiting or self._dispatcher.peer.unwritten:
            self._moved()
            return now + _POLL if self._requests else None
        if self._backlog and self._has_room() and self._can_send(self._backlog[0][1]):
            return 0
        self._stalled_since = self._stalled_since or now
        if now - self._stalled_since >= _TIMEOUT and not self._blocked:
            self._blocked = True
            self._hindered("Publishing is blocked: the broker gives no credit, as in an alarm.")
        return now + (_POLL if self._requests else _TIMEOUT)

    def close(self, cause: Setback | None = None) -> None:
        """Detach. The publisher actor sends again what is unanswered."""
        if not self.over:
            self.over = True
            self._moved()
            for link in self._by_link:
                link.close()
            self.clear()
            self._handle.ended(cause)

    def clear(self) -> None:
        """Let go of Proton's objects."""
        self._session = None
        self._outlets.clear()
        self._by_link.clear()

    def on_attached(self, link: Any) -> None:
        """See `LinkOwner`."""
        if outlet := self._by_link.get(link):
            outlet.attached, outlet.largest = True, link.remote_max_message_size
            if not self._opened and all(one.attached for one in self._outlets.values()):
                self._ready()

    def on_activity(self, link: Any) -> None:
        """See `LinkOwner`."""
        if (outlet := self._by_link.get(link)) is None:
            return
        confirmed = []
        for number, (delivery, outgoing) in list(outlet.sent.items()):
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
            del outlet.sent[number]
            self._moved()
        if confirmed:
            self._handle.confirm(confirmed)

    def on_detached(self, link: Any, fault: DetachReason) -> None:
        """See `LinkOwner`."""
        if (outlet := self._by_link.pop(link, None)) is None:
            return
        if not self._by_link:
            self._session = None
        if self._outlets.get(outlet.address) is not outlet:
            return
        del self._outlets[outlet.address]
        text = f"The broker ended the link for publishing: {fault.text}."
        if not self._opened and fault.name in _FOR_GOOD:
            self.close(Refusal(f"The broker refused publishing: {fault.text}."))
        elif outlet.sent:
            self.close(
                Poisoned(text) if fault.name and "forced" not in fault.name else Outage(text)
            )
        elif outlet.address == _RELAY or not (outlet.attached or fault.name in _FOR_GOOD):
            self.close(Outage(text))
        elif not outlet.attached and self._backlog and self._backlog[0][0] == outlet.asker:
            self._refuse(*self._backlog.popleft(), fault)

    def _ready(self) -> None:
        self._opened = True
        self._handle.opened()

    def _moved(self) -> None:
        self._stalled_since = None
        if self._blocked:
            self._blocked = False
            self._hindered(None)

    def _address(self, outgoing: Outgoing) -> tuple[str, str]:
        target, topic = outgoing.target, outgoing.message.topic
        return _topology.of_target(
            target, topic, self._broker.exchange, rabbit=self._dispatcher.rabbit
        )

    def _has_room(self) -> bool:
        return self._session is None or self._session.outgoing_bytes < _MOST_BUFFERED

    def _can_send(self, outgoing: Outgoing) -> bool:
        outlet = self._outlets.get(
            _RELAY if self._dispatcher.rabbit else self._address(outgoing)[0]
        )
        return outlet is not None and outlet.attached and outlet.link.credit > 0

    def _offer(self, number: int, outgoing: Outgoing) -> bool:
        """Send it, fail it or set it aside. False if it has to wait."""
        message, rabbit = outgoing.message, self._dispatcher.rabbit
        if message.expires is not None and message.expires <= time.monotonic():
            return self._fail(number, Failure("expired", "Its ttl ran out before it was sent."))
        if message.reply_to and message.reply_to in self._replies.addresses:
            if refusal := self._replies.refusals.get(message.reply_to):
                return self._fail(number, Failure("refused", f"No reply could come. {refusal}"))
            if not (reply_to := self._replies.addresses[message.reply_to]):
                self._requests.append((number, outgoing))
                return True
            message = message._replace(reply_to=reply_to)
        try:
            address, routed_as = self._address(outgoing)
            outlet = self._outlet(_RELAY if rabbit else address, number)
            if not (outlet and outlet.attached and outlet.link.credit > 0 and self._has_room()):
                return False
            preamble = _codec.preamble(message, address, routed_as, rabbit=rabbit)
        except ValueError as error:
            return self._fail(number, Failure("refused", f"The event cannot be sent: {error}."))
        if 0 < outlet.largest < (size := len(preamble) + len(message.body)):
            text = f"The event has {size} bytes, and the broker takes {outlet.largest}. Send less."
            return self._fail(number, Failure("too_large", text))
        link = outlet.link
        outlet.sent[number] = link.delivery(str(number)), outgoing
        link.stream(preamble + message.body)
        link.advance()
        return True

    def _outlet(self, address: str, asker: int = 0) -> _Sender | None:
        outlets = self._outlets
        if (outlet := outlets.pop(address, None)) is None:
            if len(outlets) >= _MOST_LINKS:
                idle = next((one for one in outlets.values() if not one.sent), None)
                if idle is None:
                    return None
                outlets.pop(idle.address).link.close()
            self._session = self._session or self._dispatcher.session()
            if self._session is None:
                self.close(Outage("The broker allows no more sessions on this connection."))
                return None
            link = self._session.sender(self._dispatcher.name())
            link.snd_settle_mode = proton.Link.SND_UNSETTLED
            link.target.address = address or None
            outlet = self._by_link[link] = _Sender(address, link, asker)
            self._dispatcher.attach(link, self)
        outlets[address] = outlet
        return outlet

    def _fail(self, number: int, failure: Failure) -> bool:
        self._handle.decline(number, failure)
        return True

    def _refuse(self, number: int, outgoing: Outgoing, fault: DetachReason) -> None:
        if isinstance(outgoing.target, ToReply) and fault.name == NOT_FOUND:
            self._handle.confirm([number])
        else:
            self._handle.decline(number, _refusal(fault.name, fault.text))

    def _failure(self, delivery: Any, outgoing: Outgoing) -> Failure | None:
        """What an outcome other than accepted means. None if nobody had to receive the event."""
        outcome, target = delivery.remote_state, outgoing.target
        if outcome == _REJECTED:
            if condition := delivery.remote.condition:
                gone = isinstance(target, ToReply) and condition.name == NOT_FOUND
                return None if gone else _refusal(condition.name, words(condition))
            return Failure("refused", "The broker rejected it: a queue may be full or down.")
        if outcome == _RELEASED and isinstance(target, ToReply):
            return None
        if outcome != _RELEASED or not self._dispatcher.rabbit:
            return Failure("refused", "The broker handed it back without accepting it.")
        if isinstance(target, ToQueue):
            fix = _topology.what_to_provision(target.queue, self._broker.exchange)
            return Failure("unroutable", f"The broker has no such queue. {fix}")
        if outgoing.mandatory:
            return Failure("unroutable", f"No queue is bound for {outgoing.message.topic!r}.")
        return None


def _refusal(name: str, text: str) -> Failure:
    hint = " AMQP 1.0 declares nothing: create it on the broker." if name == NOT_FOUND else ""
    return Failure("refused", f"The broker refused it: {text}.{hint}")

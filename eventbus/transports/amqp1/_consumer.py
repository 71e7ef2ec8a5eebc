"""The channel that consumes a queue: its links, their credit, and its deliveries' outcomes."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import proton

from actors.messages import Acks, ChannelHandle
from actors.model import Delivery, QueueSpec
from actors.ports import Outage, Refusal
from actors.promise import Failure
from actors.supervision import Setback
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import (
    NO_SESSIONS,
    NOT_FOUND,
    UNAUTHORIZED,
    Amqp1Connection,
    ErrorCondition,
    LinkOwner,
    settle_with,
)

_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED = proton.Delivery.RELEASED
_UNDESCRIBED: Any = proton.UNDESCRIBED  # Proton's own hints do not allow for it.
_TEMPORARY_QUEUE = proton.Array(_UNDESCRIBED, proton.Data.SYMBOL, proton.symbol("temporary-queue"))
_TRANSIENT_ERRORS = ("", "amqp:internal-error", "amqp:link:detach-forced", "amqp:illegal-state")


@dataclass(slots=True)
class _ReceivingLink:
    """The state of one of Proton's receivers."""

    address: str
    attached: bool = False
    draining: bool = False
    unsettled: int = 0


class Amqp1Consumer(LinkOwner):
    """Consumes one queue, or only checks that it exists."""

    def __init__(
        self,
        connection: Amqp1Connection,
        handle: ChannelHandle,
        replies: _topology.ReplyNodes,
        on_ended: Callable[[ChannelHandle], object],
    ) -> None:
        assert handle.queue is not None
        self._connection, self._handle = connection, handle
        self._replies, self._on_ended = replies, on_ended
        self._rabbit, self._exchange = connection.rabbit, connection.broker.exchange
        self._spec: QueueSpec = handle.queue
        self._window = handle.window
        self._receivers: dict[Any, _ReceivingLink] = {}
        self._unsettled: OrderedDict[int, tuple[Any, _ReceivingLink]] = OrderedDict()
        self._tag = 0
        self._reply_to = ""
        self._opened = self._closing = False
        self._cause: Setback | None = None
        self._drains: list[tuple[int, Callable[[float | None], None]]] = []
        """The probes that wait for a drain: the last tag when each began, and its `answer`."""

    def open(self) -> None:
        spec = self._spec
        if not self._rabbit and any(binding.exchange for binding in spec.bindings):
            self.close(Refusal(_topology.NO_EXCHANGES))
        elif (session := self._connection.session()) is None:
            self.close(Outage(NO_SESSIONS))
        elif self._rabbit and not spec.consume:
            # A consumer that comes and goes would be the end of an auto-delete queue.
            lookup = ("GET", _topology.queue(spec.name), None)
            ManagementClient(self._connection, session, [lookup], self._on_ready)
        else:
            for address in _topology.of_queue(spec, rabbit=self._rabbit):
                self._attach(session, address)

    def settle(self, acks: Acks) -> None:
        unsettled = self._unsettled
        for tag in acks.requeues:
            self._settle(tag, _RELEASED)
        for tag in acks.rejects:
            self._settle(tag, _REJECTED)
        while unsettled and (tag := next(iter(unsettled))) <= acks.through:
            self._settle(tag, _ACCEPTED)
        for tag in acks.singles:
            self._settle(tag, _ACCEPTED)
        self._update_credit()

    def resize(self, window: int) -> None:
        """Change the window. Credit that the broker already has is taken back by a drain."""
        self._window = window
        self._update_credit()

    def close(self, cause: Setback | None = None) -> None:
        """Detach, and end the channel once no link is left. Unsettled deliveries go back."""
        if not self._closing:  # The first cause stands.
            self._closing, self._cause = True, cause
            self._withdraw_reply_node()
            if isinstance(cause, Refusal) and self._spec.kind == "replies":
                self._replies[self._spec.name] = Failure("refused", f"No reply could come. {cause}")
            # RabbitMQ requeues at the detach; sooner, it would only deliver them here again.
            for tag in () if self._rabbit else list(self._unsettled):
                self._settle(tag, _RELEASED)
            for link in self._receivers:
                link.close()
            self._update_credit()
        if not self._receivers:
            self._on_ended(self._handle)
            self._handle.ended(self._cause)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        """Drain the credit. If that brings anything, more events may wait."""
        self._drains.append((self._tag, answer))
        self._update_credit()

    def release(self) -> None:
        """Let go of Proton's objects, and of the node for replies."""
        self._receivers.clear()
        self._unsettled.clear()
        self._withdraw_reply_node()

    def on_attached(self, link: Any) -> None:
        spec, receiver, node = self._spec, self._receivers[link], link.remote_source
        receiver.attached, receiver.address = True, receiver.address or node.address or ""
        if self._closing:
            return
        if spec.dedicated and node.distribution_mode == node.DIST_MODE_COPY:
            problem = f"The broker keeps nothing at {receiver.address!r} while nobody listens."
            self.close(Refusal(f"{problem} Name a queue, or leave out group and persist."))
        elif self._rabbit and spec.kind == "transient" and spec.bindings:
            name = _topology.queue_name(receiver.address)
            calls = _topology.binding_calls(name, spec, self._exchange)
            ManagementClient(self._connection, link.session, calls, self._on_ready)
        elif all(receiver.attached for receiver in self._receivers.values()):
            if spec.kind == "replies":
                self._replies[spec.name] = self._reply_to = receiver.address
            self._on_ready(None)

    def on_activity(self, link: Any) -> None:
        if self._closing:
            return
        handle, receiver, rabbit = self._handle, self._receivers[link], self._rabbit
        deliveries = []
        while received := self._connection.receive(link):
            transfer, data = received
            self._tag += 1
            self._unsettled[self._tag] = transfer, receiver
            message, redelivered, cause = _codec.decode(data, receiver.address, rabbit=rabbit)
            deliveries.append(Delivery(handle, self._tag, message, redelivered, False, cause))
        if deliveries:
            receiver.unsettled += len(deliveries)
            handle.deliver(deliveries)
        self._update_credit()

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        receiver = self._receivers.pop(link)
        for tag in [tag for tag, (_, its) in self._unsettled.items() if its is receiver]:
            self._settle(tag, _RELEASED)
        # A channel that only checks its queue detaches once it has opened, and stays open.
        if self._closing or self._spec.consume or not self._opened:
            self.close(self._setback(error))

    def _attach(self, session: Any, address: str | None) -> None:
        link = session.receiver(next(self._connection.link_names))
        link.snd_settle_mode = proton.Link.SND_UNSETTLED
        node = link.source
        if address is None:
            node.dynamic = True
            node.expiry_policy = node.EXPIRE_WITH_LINK
            node.capabilities.put_object(_TEMPORARY_QUEUE)
        else:
            node.address = address
            if self._spec.dedicated:
                node.distribution_mode = node.DIST_MODE_MOVE
        self._receivers[link] = _ReceivingLink(address or "")
        self._connection.attach(link, self)

    def _on_ready(self, error: ErrorCondition | None) -> None:
        if self._closing:
            return
        if error is not None:
            self.close(self._setback(error))
            return
        self._opened = True
        self._handle.opened()
        if self._spec.consume:
            self._update_credit()
        else:
            for link in self._receivers:
                link.close()

    def _update_credit(self) -> None:
        """Share the window among the links, and answer the drains that have finished."""
        live = self._opened and self._spec.consume and not self._closing
        receivers = self._receivers if live else {}
        if self._drains and not any(link.credit > 0 for link in receivers):
            drains, self._drains = self._drains, []
            for tag, answer in drains:
                answer(0.0 if self._tag > tag else None)
        for link, receiver in receivers.items():
            share = 0 if self._drains else -(-self._window // len(receivers))
            more = max(share - receiver.unsettled, 0) - link.credit
            # Proton miscounts credit that is taken back while transfers are under way.
            if more < 0 and not receiver.draining:
                link.drain(0)
            elif more > 0 or (more == 0 and receiver.draining):
                link.flow(more)
            receiver.draining = more < 0

    def _settle(self, tag: int, outcome: int) -> None:
        if found := self._unsettled.pop(tag, None):
            settle_with(found[0], outcome)
            found[1].unsettled -= 1

    def _setback(self, error: ErrorCondition) -> Setback:
        spec = self._spec
        if self._opened or error.name in _TRANSIENT_ERRORS:
            return Outage(f"The broker ended the link to {spec.name!r}: {error.text}.")
        hint = ""
        if error.name == UNAUTHORIZED:
            hint = " Check the user's permissions."
        elif error.name == NOT_FOUND and self._rabbit and spec.dedicated:
            hint = " " + _topology.what_to_provision(spec, self._exchange)
        elif error.name == NOT_FOUND:
            hint = " " + _topology.CREATE_IT
        elif not spec.dedicated:
            hint = " If it makes no temporary queues, subscribe to a Queue that exists."
        return Refusal(f"The broker refused {spec.name!r}: {error.text}.{hint}")

    def _withdraw_reply_node(self) -> None:
        if self._replies.get(self._spec.name) == self._reply_to:
            self._replies[self._spec.name] = ""


class ManagementClient(LinkOwner):
    """Calls RabbitMQ's management node in turn, up to the first error."""

    def __init__(
        self,
        connection: Amqp1Connection,
        session: Any,
        calls: Iterable[_topology.ManagementCall],
        done: Callable[[ErrorCondition | None], None],
    ) -> None:
        self._connection = connection
        self._calls = deque(calls)
        self._done: Callable[[ErrorCondition | None], None] | None = done
        self._awaiting_answer = False
        name = next(connection.link_names)
        self._sender, self._receiver = session.sender(name), session.receiver(name)
        for link in (self._sender, self._receiver):
            link.source.address = link.target.address = "/management"
            link.snd_settle_mode = proton.Link.SND_SETTLED
            link.properties = {proton.symbol("paired"): True}
            connection.attach(link, self)
        self._receiver.flow(len(self._calls))

    def on_activity(self, link: Any) -> None:
        while self._done and (received := self._connection.receive(self._receiver)):
            received[0].settle()
            self._awaiting_answer = False
            status, text = _codec.answer(received[1])
            if not status.startswith("2"):
                self._finish(ErrorCondition(NOT_FOUND if status == "404" else status, text))
            elif not self._calls:
                self._finish(None)
        if self._done and not self._awaiting_answer and self._sender.credit > 0:
            self._awaiting_answer = True
            delivery = self._sender.delivery(str(len(self._calls)))
            self._sender.stream(_codec.call(len(self._calls), *self._calls.popleft()))
            self._sender.advance()
            delivery.settle()

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        self._finish(error)

    def _finish(self, error: ErrorCondition | None) -> None:
        done, self._done = self._done, None
        if done is not None:
            self._sender.close()
            self._receiver.close()
            del self._sender, self._receiver
            done(error)

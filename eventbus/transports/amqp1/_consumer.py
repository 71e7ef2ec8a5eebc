"""The channel that consumes a queue: its links, their credit, and its deliveries' outcomes."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import proton

from actors.messages import Acks, ChannelHandle
from actors.model import Delivery, QueueSpec
from actors.ports import Outage, Refusal
from actors.promise import Failure
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import (
    ILLEGAL_STATE,
    NO_SESSIONS,
    NOT_FOUND,
    SERVER_BUSY,
    UNAUTHORIZED,
    Amqp1Connection,
    ErrorCondition,
    LinkOwner,
    ask_for,
    end,
    settle_with,
)
from eventbus.transports.amqp1._management import ManagementClient, ManagementResult

_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED = proton.Delivery.RELEASED
_TRANSIENT_ERRORS = ("", "amqp:internal-error", "amqp:link:detach-forced", ILLEGAL_STATE)
_LOOKUP_PERIOD = 0.9
_LEAST_FETCH = 32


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
        self._opened = self._closing = self._looking_up = False
        self._returned_may_wait = self._fetching = False
        self._next_lookup = 0.0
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
            lookup = _topology.lookup_call(spec.name)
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

    def count_members(self) -> None:
        """Look for other consumers of the queue, which only RabbitMQ can be asked about.

        Elsewhere each pattern has a link, and so its own members.
        """

        def on_answer(result: ManagementResult) -> None:
            count = result.get("consumer_count", 1) if isinstance(result, dict) else 1
            self._handle.counted(others=isinstance(count, int) and count > 1)

        if self._can_look_up() and self._receivers:
            call, link = _topology.lookup_call(self._spec.name), next(iter(self._receivers))
            ManagementClient(self._connection, link.session, [call], on_answer)
        else:
            self._handle.counted(others=False)

    def tick(self) -> float | None:
        """Keep up the lookups of the queue. Returns when to call again, or None until a resize."""
        if self._closing or not (self._looking_up or self._can_look_up()):
            return None
        credit = sum(link.credit for link in self._receivers)
        if self._opened and not 0 < self._window < len(self._unsettled) + credit:
            return None
        if (now := monotonic()) >= self._next_lookup:
            self._next_lookup = now + _LOOKUP_PERIOD
            if self._looking_up and not self._opened:
                self._on_ready({})  # In an alarm RabbitMQ takes no question, and must be drained.
            elif self._has_surplus() and not self._looking_up:
                self._look_up()
        return self._next_lookup

    def close(self, cause: Setback | None = None) -> None:
        """Detach, and end the channel once no link is left. Unsettled deliveries go back."""
        if self._returned_may_wait and cause is None and not (self._closing or self._fetching):
            self._fetching, self._window = True, 0
            self._fetch_returned(0.0)
            return
        if not self._closing:  # The first cause stands.
            self._closing, self._cause = True, cause
            self._withdraw_reply_node()
            if isinstance(cause, Refusal) and self._spec.kind == "replies":
                self._replies[self._spec.name] = Failure("refused", f"No reply could come. {cause}")
            # RabbitMQ requeues at the detach; sooner, it would only deliver them here again.
            for tag in () if self._rabbit else list(self._unsettled):
                self._settle(tag, _RELEASED)
            for link in self._receivers:
                end(link)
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
        elif self._can_look_up():
            self._look_up()
        elif all(receiver.attached for receiver in self._receivers.values()):
            if spec.kind == "replies":
                self._replies[spec.name] = self._reply_to = receiver.address
            self._on_ready({})

    def on_activity(self, link: Any) -> None:
        if self._closing:
            return
        handle, receiver, rabbit = self._handle, self._receivers[link], self._rabbit
        deliveries = []
        while received := self._connection.receive(link):
            transfer, data = received
            self._tag += 1
            self._unsettled[self._tag] = transfer, receiver
            message, again, cause, exchange = _codec.decode(data, receiver.address, rabbit=rabbit)
            deliveries.append(Delivery(handle, self._tag, message, again, exchange, False, cause))
        if deliveries:
            receiver.unsettled += len(deliveries)
            self._returned_may_wait = deliveries[-1].redelivered and not handle.capabilities.requeue
            if not self._fetching:
                self._deliver(deliveries, receiver.address)
        self._update_credit()

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        self._drop(link)
        if self._looking_up and error.name == UNAUTHORIZED:
            self._connection.allows_lookups = False
        # A channel that only checks its queue detaches once it has opened, and stays open.
        if self._closing or self._spec.consume or not self._opened:
            self.close(self._setback(error))

    def _deliver(self, deliveries: list[Delivery], address: str) -> None:
        self._handle.deliver(deliveries)

    def _drop(self, link: Any) -> None:
        receiver = self._receivers.pop(link)
        for tag in [tag for tag, (_, its) in self._unsettled.items() if its is receiver]:
            self._settle(tag, _RELEASED)

    def _attach(self, session: Any, address: str | None) -> None:
        spec, name = self._spec, next(self._connection.link_names)
        # Artemis would give each member of a group a copy, and keep nothing while none listens.
        if shared := self._connection.artemis and spec.kind == "group":
            name = f"{_topology.subscription_name(spec.name, address or '')}|{name}"
        link = session.receiver(name)
        link.snd_settle_mode = proton.Link.SND_UNSETTLED
        node = link.source
        if address is None:
            node.dynamic = True
            node.expiry_policy = node.EXPIRE_WITH_LINK
            ask_for(node, "temporary-queue")
        else:
            node.address = address
            if spec.dedicated:
                node.distribution_mode = node.DIST_MODE_MOVE
            if shared:
                node.durability, node.expiry_policy = node.DELIVERIES, node.EXPIRE_NEVER
                ask_for(node, "shared", "global")
            elif spec.kind == "queue" and not self._rabbit:
                ask_for(node, "queue")
        self._receivers[link] = _ReceivingLink(address or "")
        self._connection.attach(link, self)

    def _fetch_returned(self, more: float | None) -> None:
        """Fetch all the events that were returned earlier, and then close.

        Otherwise the queue would put them ahead of the ones that this channel returns.
        """
        if self._closing:  # A lost link has begun the close, which also ends the channel.
            return
        if more is None or not self._returned_may_wait:
            self.close()
            return
        for link in self._receivers:
            link.flow(max(len(self._unsettled) // 4, _LEAST_FETCH))
        self.probe(self._fetch_returned)

    def _can_look_up(self) -> bool:
        allowed = self._rabbit and self._connection.allows_lookups
        return allowed and self._spec.dedicated and self._spec.consume and not self._closing

    def _has_surplus(self) -> bool:
        return 0 < self._window < len(self._unsettled)

    def _look_up(self) -> None:
        self._looking_up, self._next_lookup = True, monotonic() + _LOOKUP_PERIOD
        call, session = _topology.lookup_call(self._spec.name), next(iter(self._receivers)).session
        ManagementClient(self._connection, session, [call], self._on_looked_up)

    def _on_looked_up(self, result: ManagementResult) -> None:
        """Act on RabbitMQ's description of the queue. Consuming can do without one."""
        self._looking_up = False
        if self._closing:
            return
        queue = result if isinstance(result, dict) else {}
        if queue.get("type") == "stream":
            problem = f"{self._spec.name!r} is a stream, whose events a reconnect would skip."
            self.close(Refusal(f"{problem} Streams are not supported: use a queue."))
            return
        if queue.get("type") == "quorum":
            # It hands out returned events in the order of their return, so keys return together.
            given = self._handle.capabilities
            capabilities = given._replace(counts_returns=True, requeue=not given.keyed)
            self._handle = self._handle._replace(capabilities=capabilities)
        if not self._opened:
            self._on_ready(queue)
        elif self._has_surplus() and queue.get("consumer_count", 1) != 1:
            self._handle.shared()

    def _on_ready(self, result: ManagementResult) -> None:
        if self._closing:
            return
        if isinstance(result, ErrorCondition):
            self.close(self._setback(result))
            return
        self._opened = True
        self._handle.opened()
        if self._spec.consume:
            self._update_credit()
        else:
            for link in self._receivers:
                end(link)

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
        if (
            error.name == ILLEGAL_STATE
            and spec.kind == "queue"
            and not (self._opened or self._rabbit)
        ):
            hint = "A Queue needs an anycast address: change that one, or use another name."
            return Refusal(f"The broker refused {spec.name!r}: {error.text}. {hint}")
        if self._opened or error.name in (*_TRANSIENT_ERRORS, SERVER_BUSY) or self._looking_up:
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

"""One source's channel: its links, their credit, and the outcomes of their deliveries."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any, NamedTuple

import proton

from actors.model import Delivery
from actors.ports import Outage, Refusal
from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._codec import decode
from eventbus.transports.amqp1._connection import NOT_FOUND, UNAUTHORIZED, DetachReason, conclude

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from actors.messages import Acks
    from actors.model import Binding, QueueSpec
    from actors.ports import ChannelHandle
    from actors.supervision import Setback
    from eventbus.transports.amqp1._connection import LinkDispatcher

_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED = proton.Delivery.RELEASED
_PASSING = ("", "amqp:internal-error", "amqp:link:detach-forced", "amqp:illegal-state")


class _Receiver:
    """What is known about one receiving link."""

    __slots__ = ("address", "attached", "draining", "held")

    def __init__(self, address: str) -> None:
        self.address = address
        self.attached = False
        self.draining = False
        self.held = 0


class Amqp1Consumer:
    """See `ConnectionDriver` for the calls, and `LinkOwner` for the events."""

    def __init__(
        self,
        dispatcher: LinkDispatcher,
        handle: ChannelHandle,
        exchange: str,
        replies: _topology.ReplyNodes,
        on_over: Callable[[ChannelHandle], object],
    ) -> None:
        assert handle.queue is not None
        self._dispatcher, self._handle, self._exchange = dispatcher, handle, exchange
        self._replies, self._on_over = replies, on_over
        self._spec: QueueSpec = handle.queue
        self._window = handle.window
        self._taps: dict[Any, _Receiver] = {}
        self._unsettled: OrderedDict[int, tuple[Any, _Receiver]] = OrderedDict()
        self._tag = 0
        self._reply_to = ""
        self._opened = self._closing = self._over = False
        self._cause: Setback | None = None
        self._sweeps: list[tuple[int, Callable[[bool], None]]] = []

    def open(self) -> None:
        """Attach to the source's nodes."""
        dispatcher, spec = self._dispatcher, self._spec
        if not dispatcher.rabbit and any(binding.exchange for binding in spec.bindings):
            self._end(Refusal(_topology.NO_EXCHANGES))
        elif (session := dispatcher.session()) is None:
            self._end(Outage("The broker allows no more sessions on this connection."))
        elif dispatcher.rabbit and not spec.consume:
            # A consumer that comes and goes would be the end of an auto-delete queue.
            look = ManagementCall("GET", _topology.queue(spec.name))
            ManagementClient(dispatcher, session, [look], self._on_provided)
        else:
            for address in _topology.of_queue(spec, rabbit=dispatcher.rabbit):
                self._attach(session, address)

    def settle(self, acks: Acks) -> None:
        """Give each delivery its outcome, and the broker as much new credit."""
        unsettled = self._unsettled
        for tag in acks.requeues:
            self._conclude(tag, _RELEASED)
        for tag in acks.rejects:
            self._conclude(tag, _REJECTED)
        while unsettled and (tag := next(iter(unsettled))) <= acks.through:
            self._conclude(tag, _ACCEPTED)
        for tag in acks.singles:
            self._conclude(tag, _ACCEPTED)
        self._grant()

    def resize(self, window: int) -> None:
        """Credit that is out already is called in by a drain."""
        self._window = window
        self._grant()

    def close(self) -> None:
        """Detach. The broker takes back what is unsettled."""
        self._end(None)

    def sweep(self, done: Callable[[bool], None]) -> None:
        """Drain the credit, and then say whether that brought anything."""
        self._sweeps.append((self._tag, done))
        self._grant()

    def clear(self) -> None:
        """Let go of Proton's objects, and of the node for replies."""
        self._taps.clear()
        self._unsettled.clear()
        self._withdraw()

    def on_attached(self, link: Any) -> None:
        """See `LinkOwner`."""
        spec, tap, node = self._spec, self._taps[link], link.remote_source
        tap.attached, tap.address = True, tap.address or node.address or ""
        if self._closing:
            return
        if spec.dedicated and node.distribution_mode == node.DIST_MODE_COPY:
            problem = f"The broker keeps nothing at {tap.address!r} while nobody listens."
            self._end(Refusal(f"{problem} Name a queue, or leave out group and persist."))
        elif self._dispatcher.rabbit and spec.kind == "transient" and spec.bindings:
            name = _topology.queue_name(tap.address)
            calls = binding_calls(name, spec.bindings, self._exchange)
            ManagementClient(self._dispatcher, link.session, calls, self._on_provided)
        elif all(tap.attached for tap in self._taps.values()):
            if spec.kind == "replies":
                self._replies.addresses[spec.name] = self._reply_to = tap.address
                self._replies.refusals.pop(spec.name, None)
            self._on_provided(None)

    def on_activity(self, link: Any) -> None:
        """See `LinkOwner`."""
        if self._closing:
            return
        handle, tap, rabbit = self._handle, self._taps[link], self._dispatcher.rabbit
        deliveries = []
        while received := self._dispatcher.receive(link):
            self._tag += 1
            self._unsettled[self._tag] = received[0], tap
            message, redelivered, cause = decode(received[1], tap.address, rabbit=rabbit)
            deliveries.append(Delivery(handle, self._tag, message, redelivered, False, cause))
        if deliveries:
            tap.held += len(deliveries)
            handle.deliver(deliveries)
        self._grant()

    def on_detached(self, link: Any, fault: DetachReason) -> None:
        """See `LinkOwner`."""
        tap = self._taps.pop(link)
        for tag in [tag for tag, (_, its) in self._unsettled.items() if its is tap]:
            self._conclude(tag, _RELEASED)
        if self._closing:
            self._end(None)
        elif self._spec.consume or not self._opened:
            self._end(self._setback(fault))

    def _attach(self, session: Any, address: str | None) -> None:
        link = session.receiver(self._dispatcher.name())
        link.snd_settle_mode = proton.Link.SND_UNSETTLED
        node = link.source
        if address is None:
            node.dynamic = True
            node.expiry_policy = node.EXPIRE_WITH_LINK
            capabilities = node.capabilities
            capabilities.put_array(False, proton.Data.SYMBOL)
            capabilities.enter()
            capabilities.put_symbol("temporary-queue")
            capabilities.exit()
        else:
            node.address = address
            if self._spec.dedicated:
                node.distribution_mode = node.DIST_MODE_MOVE
        self._taps[link] = _Receiver(address or "")
        self._dispatcher.attach(link, self)

    def _on_provided(self, fault: DetachReason | None) -> None:
        if self._closing:
            return
        if fault is not None:
            self._end(self._setback(fault))
            return
        self._opened = True
        self._handle.opened()
        if self._spec.consume:
            self._grant()
        else:
            for link in self._taps:
                link.close()

    def _grant(self) -> None:
        live = self._opened and self._spec.consume and not self._closing
        taps = self._taps if live else {}
        if self._sweeps and not any(link.credit > 0 for link in taps):
            sweeps, self._sweeps = self._sweeps, []
            for tag, done in sweeps:
                done(self._tag > tag)
        for link, tap in taps.items():
            share = 0 if self._sweeps else -(-self._window // len(taps))
            more = max(share - tap.held, 0) - link.credit
            # Proton miscounts credit that is taken back while transfers are under way.
            if more < 0 and not tap.draining:
                link.drain(0)
            elif more > 0 or (more == 0 and tap.draining):
                link.flow(more)
            tap.draining = more < 0

    def _conclude(self, tag: int, outcome: int) -> None:
        if found := self._unsettled.pop(tag, None):
            conclude(found[0], outcome)
            found[1].held -= 1

    def _setback(self, fault: DetachReason) -> Setback:
        spec = self._spec
        if self._opened or fault.name in _PASSING:
            return Outage(f"The broker ended the link to {spec.name!r}: {fault.text}.")
        hint = ""
        if fault.name == UNAUTHORIZED:
            hint = " Check the user's permissions."
        elif fault.name == NOT_FOUND and self._dispatcher.rabbit and spec.dedicated:
            hint = " " + _topology.what_to_provision(spec, self._exchange)
        elif fault.name == NOT_FOUND:
            hint = " AMQP 1.0 declares nothing: create it on the broker."
        elif not spec.dedicated:
            hint = " If it makes no temporary queues, subscribe to a Queue that exists."
        return Refusal(f"The broker refused {spec.name!r}: {fault.text}.{hint}")

    def _end(self, cause: Setback | None) -> None:
        if not self._closing:
            self._closing, self._cause = True, cause
            self._withdraw()
            if isinstance(cause, Refusal) and self._spec.kind == "replies":
                self._replies.refusals[self._spec.name] = str(cause)
            # RabbitMQ requeues at the detach; sooner, it would only deliver them here again.
            for tag in () if self._dispatcher.rabbit else list(self._unsettled):
                self._conclude(tag, _RELEASED)
            for link in self._taps:
                link.close()
            self._grant()
        if not self._taps and not self._over:
            self._over = True
            self._on_over(self._handle)
            self._handle.ended(self._cause)

    def _withdraw(self) -> None:
        if self._replies.addresses.get(self._spec.name) == self._reply_to:
            self._replies.addresses[self._spec.name] = ""


_NODE = "/management"


class ManagementCall(NamedTuple):
    """One request, in the manner of HTTP."""

    method: str
    path: str
    body: object = None


def binding_calls(queue: str, bindings: Iterable[Binding], exchange: str) -> list[ManagementCall]:
    """Each exchange is looked up by the broker, which says so if it is missing."""
    return [
        ManagementCall(
            "POST",
            "/bindings",
            {
                "source": bound.name if bound else exchange,
                "destination_queue": queue,
                "binding_key": key,
                "arguments": match,
            },
        )
        for key, bound, match in bindings
    ]


class ManagementClient:
    """Makes calls one at a time on a pair of links, detaches, and reports the first fault."""

    def __init__(
        self,
        dispatcher: LinkDispatcher,
        session: Any,
        calls: Iterable[ManagementCall],
        done: Callable[[DetachReason | None], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._calls = deque(calls)
        self._done: Callable[[DetachReason | None], None] | None = done
        self._asked = False
        name = dispatcher.name()
        self._sender, self._receiver = session.sender(name), session.receiver(name)
        for link in (self._sender, self._receiver):
            link.source.address = link.target.address = _NODE
            link.snd_settle_mode = proton.Link.SND_SETTLED
            link.properties = {proton.symbol("paired"): True}
            dispatcher.attach(link, self)
        self._receiver.flow(len(self._calls))

    def on_attached(self, link: Any) -> None:
        """See `LinkOwner`."""

    def on_activity(self, link: Any) -> None:
        """See `LinkOwner`."""
        while self._done and (received := self._dispatcher.receive(self._receiver)):
            received[0].settle()
            self._asked = False
            status, text = _codec.answer(received[1])
            if not status.startswith("2"):
                self._finish(DetachReason(NOT_FOUND if status == "404" else status, text))
            elif not self._calls:
                self._finish(None)
        if self._done and not self._asked and self._sender.credit > 0:
            self._asked = True
            delivery = self._sender.delivery(str(len(self._calls)))
            self._sender.stream(_codec.call(len(self._calls), *self._calls.popleft()))
            self._sender.advance()
            delivery.settle()

    def on_detached(self, link: Any, fault: DetachReason) -> None:
        """See `LinkOwner`."""
        self._finish(fault)

    def _finish(self, fault: DetachReason | None) -> None:
        done, self._done = self._done, None
        if done is not None:
            self._sender.close()
            self._receiver.close()
            del self._sender, self._receiver
            done(fault)

"""One source's flow: its links, their credit, and the outcomes of their deliveries."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import proton

from actors.ports import Outage, Refusal
from actors.values import Delivery
from eventbus.transports.amqp1 import _addresses, _management
from eventbus.transports.amqp1._decoder import decode
from eventbus.transports.amqp1._switchboard import NOT_FOUND, UNAUTHORIZED, conclude

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.messages import Acks
    from actors.ports import Flow
    from actors.supervision import Setback
    from actors.values import Source
    from eventbus.transports.amqp1._switchboard import Fault, Switchboard

_ACCEPTED, _REJECTED = proton.Delivery.ACCEPTED, proton.Delivery.REJECTED
_RELEASED = proton.Delivery.RELEASED
_PASSING = ("", "amqp:internal-error", "amqp:link:detach-forced", "amqp:illegal-state")


class _Tap:
    """What is known about one receiving link."""

    __slots__ = ("address", "attached", "draining", "held")

    def __init__(self, address: str) -> None:
        self.address = address
        self.attached = False
        self.draining = False
        self.held = 0


class Intake:
    """See `Wire` for the calls, and `Owner` for the events."""

    def __init__(
        self,
        board: Switchboard,
        flow: Flow,
        exchange: str,
        replies: _addresses.ReplyNodes,
        on_over: Callable[[Flow], object],
    ) -> None:
        assert flow.source is not None
        self._board, self._flow, self._exchange = board, flow, exchange
        self._replies, self._on_over = replies, on_over
        self._source: Source = flow.source
        self._window = flow.window
        self._taps: dict[Any, _Tap] = {}
        self._unsettled: OrderedDict[int, tuple[Any, _Tap]] = OrderedDict()
        self._tag = 0
        self._reply_to = ""
        self._opened = self._closing = self._over = False
        self._cause: Setback | None = None
        self._sweeps: list[tuple[int, Callable[[bool], None]]] = []

    def open(self) -> None:
        """Attach to the source's nodes."""
        board, source = self._board, self._source
        if not board.rabbit and any(binding.exchange for binding in source.bindings):
            self._end(Refusal(_addresses.NO_EXCHANGES))
        elif (session := board.session()) is None:
            self._end(Outage("The broker allows no more sessions on this connection."))
        elif board.rabbit and not source.consume:
            # A consumer that comes and goes would be the end of an auto-delete queue.
            look = _management.Call("GET", _addresses.queue(source.name))
            _management.Inquiry(board, session, [look], self._on_provided)
        else:
            for address in _addresses.of_source(source, rabbit=board.rabbit):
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
        """See `Owner`."""
        source, tap, node = self._source, self._taps[link], link.remote_source
        tap.attached, tap.address = True, tap.address or node.address or ""
        if self._closing:
            return
        if source.dedicated and node.distribution_mode == node.DIST_MODE_COPY:
            problem = f"The broker keeps nothing at {tap.address!r} while nobody listens."
            self._end(Refusal(f"{problem} Name a queue, or leave out group and persist."))
        elif self._board.rabbit and source.kind == "transient" and source.bindings:
            name = _addresses.queue_name(tap.address)
            calls = _management.binding_calls(name, source.bindings, self._exchange)
            _management.Inquiry(self._board, link.session, calls, self._on_provided)
        elif all(tap.attached for tap in self._taps.values()):
            if source.kind == "replies":
                self._replies.addresses[source.name] = self._reply_to = tap.address
                self._replies.refusals.pop(source.name, None)
            self._on_provided(None)

    def on_activity(self, link: Any) -> None:
        """See `Owner`."""
        if self._closing:
            return
        flow, tap, rabbit = self._flow, self._taps[link], self._board.rabbit
        deliveries = []
        while received := self._board.receive(link):
            self._tag += 1
            self._unsettled[self._tag] = received[0], tap
            message, redelivered, flaw = decode(received[1], tap.address, rabbit=rabbit)
            deliveries.append(Delivery(flow, self._tag, message, redelivered, False, flaw))
        if deliveries:
            tap.held += len(deliveries)
            flow.deliver(deliveries)
        self._grant()

    def on_detached(self, link: Any, fault: Fault) -> None:
        """See `Owner`."""
        tap = self._taps.pop(link)
        for tag in [tag for tag, (_, its) in self._unsettled.items() if its is tap]:
            self._conclude(tag, _RELEASED)
        if self._closing:
            self._end(None)
        elif self._source.consume or not self._opened:
            self._end(self._setback(fault))

    def _attach(self, session: Any, address: str | None) -> None:
        link = session.receiver(self._board.name())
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
            if self._source.dedicated:
                node.distribution_mode = node.DIST_MODE_MOVE
        self._taps[link] = _Tap(address or "")
        self._board.attach(link, self)

    def _on_provided(self, fault: Fault | None) -> None:
        if self._closing:
            return
        if fault is not None:
            self._end(self._setback(fault))
            return
        self._opened = True
        self._flow.opened()
        if self._source.consume:
            self._grant()
        else:
            for link in self._taps:
                link.close()

    def _grant(self) -> None:
        live = self._opened and self._source.consume and not self._closing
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

    def _setback(self, fault: Fault) -> Setback:
        source = self._source
        if self._opened or fault.name in _PASSING:
            return Outage(f"The broker ended the link to {source.name!r}: {fault.text}.")
        hint = ""
        if fault.name == UNAUTHORIZED:
            hint = " Check the user's permissions."
        elif fault.name == NOT_FOUND and self._board.rabbit and source.dedicated:
            hint = " " + _addresses.what_to_provision(source, self._exchange)
        elif fault.name == NOT_FOUND:
            hint = " AMQP 1.0 declares nothing: create it on the broker."
        elif not source.dedicated:
            hint = " If it makes no temporary queues, subscribe to a Queue that exists."
        return Refusal(f"The broker refused {source.name!r}: {fault.text}.{hint}")

    def _end(self, cause: Setback | None) -> None:
        if not self._closing:
            self._closing, self._cause = True, cause
            self._withdraw()
            if isinstance(cause, Refusal) and self._source.kind == "replies":
                self._replies.refusals[self._source.name] = str(cause)
            # RabbitMQ requeues at the detach; sooner, it would only deliver them here again.
            for tag in () if self._board.rabbit else list(self._unsettled):
                self._conclude(tag, _RELEASED)
            for link in self._taps:
                link.close()
            self._grant()
        if not self._taps and not self._over:
            self._over = True
            self._on_over(self._flow)
            self._flow.ended(self._cause)

    def _withdraw(self) -> None:
        if self._replies.addresses.get(self._source.name) == self._reply_to:
            self._replies.addresses[self._source.name] = ""

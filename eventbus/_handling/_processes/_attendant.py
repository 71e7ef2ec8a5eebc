"""Does in the parent what a child asks for: it publishes, and settles events."""

from __future__ import annotations

import contextlib
import sys
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from actors import ticket as tickets
from actors.messages import Decided
from actors.supervision._threads import Thread
from actors.values import EMPTY, Outgoing, ToQueue
from eventbus._core import Core
from eventbus._errors import BusError, Closed, ConfigError
from eventbus._handling._calls import describe
from eventbus._handling._processes._pipe import Answer, Publish, Resolved, Settle, pack, unpack
from eventbus._handling._scope import current
from eventbus._links import adapter
from eventbus._places import Place
from eventbus._receipt import Receipt

if TYPE_CHECKING:
    from collections.abc import Iterable

    from eventbus._engine import Engine
    from eventbus._handling._processes._pipe import BusName
    from eventbus._handling._processes._process import Process
    from eventbus._handling._scope import Scope
    from eventbus._publisher import Publisher


class Attendant:
    """Has a thread of its own, since a child may settle an event long after its call."""

    def __init__(self, process: Process, scope: Scope, publisher: Publisher | None) -> None:
        self.process = process
        self.receipts: dict[int, Receipt] = {}
        """What the running call has published, by the number of its request."""
        self.unsettled: set[int] = set()
        """The serials that only this child can settle."""
        self._scope = scope
        self._publisher = publisher
        self._outgoing: SimpleQueue[Answer | Resolved | None] = SimpleQueue()
        self._writer: Thread | None = None
        self._reader = Thread(target=self._serve, name="Attendant", daemon=True)
        self._reader.start()

    def guards(self, numbers: Iterable[int]) -> tuple[Receipt, ...]:
        """The receipts of these publishes."""
        return tuple(r for number in numbers if (r := self.receipts.get(number)) is not None)

    def dismiss(self, grace: float = 0) -> int:
        """End the child, and give back the events that it kept. Returns its exit status."""
        self.process.calls.shut()
        self.process.ended.wait(grace)
        status = self.process.reap()
        self.process.calls.close()
        self._reader.join(1)
        self._give_back()
        return status

    def _serve(self) -> None:
        current.set(self._scope)
        try:
            with contextlib.suppress(EOFError):
                while True:
                    frame = self.process.requests.receive()
                    self._answer(int.from_bytes(frame[:8]), frame[8:])
        finally:
            self.process.reap()
            if not self._scope.calling:  # Otherwise the Worker fails its call first.
                self._give_back()
            self._outgoing.put(None)
            if self._writer is not None:
                self._writer.join()
            self.process.requests.close()

    def _answer(self, number: int, frame: bytes) -> None:
        if self._writer is None:
            # Receipts resolve on the actors' threads, which must never wait for a child.
            self._writer = Thread(target=self._write, name="Attendant", daemon=True)
            self._writer.start()
        failure: BusError | None = None
        try:
            match unpack(frame):
                case Publish() as request:
                    self._publish(number, request)
                case Settle(decision, guards):
                    self._settle(decision._replace(tickets=self.guards(guards)))
        except Exception as error:
            failure = error if isinstance(error, BusError) else BusError(describe(error))
        self._outgoing.put(Answer(number, failure))

    def _write(self) -> None:
        with contextlib.suppress(EOFError):
            while (message := self._outgoing.get()) is not None:
                self.process.requests.send(pack(message))

    def _settle(self, decision: Decided) -> None:
        self._scope.desk.send(decision)
        self.unsettled.discard(decision.serial)
        if decision.multiple:
            self.unsettled.difference_update(
                [serial for serial in self.unsettled.copy() if serial < decision.serial]
            )

    def _give_back(self) -> None:
        for serial in sorted(self.unsettled.copy()):
            self._settle(Decided(serial, "nack", requeue=True))

    def _publish(self, number: int, request: Publish) -> None:
        publisher = self._publisher_for(request.bus)
        engine, target, message = publisher._engine, request.target, request.message
        links = engine.links.main
        if request.links is not None:
            if missing := [name for name in request.links if name not in engine.plan.links]:
                raise ConfigError(f"The parent's bus has no connector {missing[0]!r}. Add it.")
            links = tuple(engine.plan.links[name] for name in request.links)
        if isinstance(target, ToQueue):
            target = ToQueue(publisher._know(Place(links, target.source)).source)
        message = message._replace(headers=message.headers or EMPTY)
        receipt = Receipt()
        receipt.id = message.id or ""
        spool = message.persist and engine.links.stored
        outgoing = Outgoing(target, message, receipt, request.mandatory, spool)
        for link in links:
            adapter(link).check(outgoing)
        publisher.send_relayed(links, outgoing, request.timeout)
        publisher.follow(receipt, links, persist=False)  # The child says what guards its event.
        if self._scope.calling and receipt._outcome is not tickets.SAFE:
            self.receipts[number] = receipt
        tell = self._outgoing.put
        tickets.when_resolved(receipt, lambda: tell(Resolved(number, receipt._outcome or True)))

    def _publisher_for(self, bus: BusName) -> Publisher:
        """The started bus in the same global variable, or else the subscription's own."""
        for module, name in bus.variables:
            core = core_of(getattr(sys.modules.get(module), name, None))
            if core is not None and core.engine.state != "new":
                return core.publisher
        own = self._publisher
        if own is None or bus.brokers not in ((), brokers_of(own._engine)):
            raise Closed(
                "The handler published on a bus that runs neither in its worker process nor in the "
                "parent. Keep that bus in a global variable, and start it in the parent."
            )
        return own


def core_of(value: Any) -> Core | None:
    """The parts of a bus, or of a front on one. None for any other value, which is not touched."""
    if not any(str(kind.__module__).startswith("eventbus.") for kind in type(value).__mro__):
        return None
    core = getattr(getattr(value, "_bus", value), "_core", None)
    return core if isinstance(core, Core) else None


def brokers_of(engine: Engine) -> tuple[str, ...]:
    """Where a bus publishes, without secrets."""
    return tuple(engine.links.brokers[one.name]._label for one in engine.links.main if one.gate)

"""Does in the parent what a child asks for: it publishes, and settles events."""

from __future__ import annotations

import contextlib
from queue import SimpleQueue
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.messages import Decided
from actors.supervision._threads import Thread
from actors.values import EMPTY, Outgoing, ToQueue
from eventbus._brokers._links import adapter
from eventbus._errors import BusError, ConfigError
from eventbus._handling._calls import Calls, describe
from eventbus._handling._processes._buses import named
from eventbus._handling._processes._pipe import Answer, Publish, Resolved, Settle, pack, unpack
from eventbus._handling._scope import current
from eventbus._publishing._receipt import Receipt
from eventbus._subscribing._places import Place

if TYPE_CHECKING:
    from collections.abc import Iterable

    from eventbus._handling._processes._process import Process
    from eventbus._handling._scope import Scope


class Attendant:
    """Has a thread of its own, since a child may settle an event long after its call."""

    def __init__(self, process: Process, scope: Scope, calls: Calls) -> None:
        self.process = process
        self.receipts: dict[int, Receipt] = {}
        """What the running call has published, by the number of its request."""
        self.unsettled: set[int] = set()
        """The serials that only this child can settle."""
        self._scope = scope
        self._calls = calls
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
        core, target, message = named(request.bus, self._calls), request.target, request.message
        engine, publisher, links = core.engine, core.publisher, core.engine.links.main
        if request.links is not None:
            if missing := [name for name in request.links if name not in engine.plan.links]:
                raise ConfigError(f"The parent's bus has no connector {missing[0]!r}. Add it.")
            links = tuple(engine.plan.links[name] for name in request.links)
        if isinstance(target, ToQueue):
            target = ToQueue(core.subscriber.know(Place(links, target.source)).source)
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

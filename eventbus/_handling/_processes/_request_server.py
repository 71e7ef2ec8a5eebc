"""Does in the parent what a child asks for: it publishes, and settles events."""

from __future__ import annotations

import contextlib
from queue import SimpleQueue
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.messages import Decided
from actors.supervision._threads import Thread
from actors.values import EMPTY, Outgoing, ToQueue
from eventbus._brokers._links import adapter
from eventbus._errors import BusError, ConfigError
from eventbus._handling._context import current
from eventbus._handling._invoker import Invoker, describe
from eventbus._handling._processes._buses import named
from eventbus._handling._processes._pipe import (
    Answer,
    PublishRequest,
    Resolved,
    Settle,
    pack,
    unpack,
)
from eventbus._publishing._receipt import Receipt
from eventbus._subscribing._queues import ResolvedQueue

if TYPE_CHECKING:
    from collections.abc import Iterable

    from eventbus._handling._context import HandlerContext
    from eventbus._handling._processes._process import Process


class RequestServer:
    """Has a thread of its own, since a child may settle an event long after its call."""

    def __init__(self, process: Process, handler_context: HandlerContext, invoker: Invoker) -> None:
        self.process = process
        self.receipts: dict[int, Receipt] = {}
        """What the running call has published, by the number of its request."""
        self.unsettled: set[int] = set()
        """The serials that only this child can settle."""
        self._handler_context = handler_context
        self._invoker = invoker
        self._outgoing: SimpleQueue[Answer | Resolved | None] = SimpleQueue()
        self._writer: Thread | None = None
        self._reader = Thread(target=self._serve, name="Attendant", daemon=True)
        self._reader.start()

    def pending_publishes(self, numbers: Iterable[int]) -> tuple[Receipt, ...]:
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
        current.set(self._handler_context)
        try:
            with contextlib.suppress(EOFError):
                while True:
                    frame = self.process.requests.receive()
                    self._answer(int.from_bytes(frame[:8]), frame[8:])
        finally:
            self.process.reap()
            if not self._handler_context.calling:  # Otherwise the Worker fails its call first.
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
                case PublishRequest() as request:
                    self._publish(number, request)
                case Settle(decision, pending_publishes):
                    self._settle(
                        decision._replace(promises=self.pending_publishes(pending_publishes))
                    )
        except Exception as error:
            failure = error if isinstance(error, BusError) else BusError(describe(error))
        self._outgoing.put(Answer(number, failure))

    def _write(self) -> None:
        with contextlib.suppress(EOFError):
            while (message := self._outgoing.get()) is not None:
                self.process.requests.send(pack(message))

    def _settle(self, decision: Decided) -> None:
        self._handler_context.control.send(decision)
        self.unsettled.discard(decision.serial)
        if decision.multiple:
            self.unsettled.difference_update(
                [serial for serial in self.unsettled.copy() if serial < decision.serial]
            )

    def _give_back(self) -> None:
        for serial in sorted(self.unsettled.copy()):
            self._settle(Decided(serial, "nack", requeue=True))

    def _publish(self, number: int, request: PublishRequest) -> None:
        core, target, message = named(request.bus, self._invoker), request.target, request.message
        engine, publisher, brokers = core.engine, core.publisher, core.engine.brokers.main
        if request.brokers is not None:
            if missing := [name for name in request.brokers if name not in engine.plan.brokers]:
                raise ConfigError(f"The parent's bus has no connector {missing[0]!r}. Add it.")
            brokers = tuple(engine.plan.brokers[name] for name in request.brokers)
        if isinstance(target, ToQueue):
            target = ToQueue(core.subscriber.know(ResolvedQueue(brokers, target.queue)).queue)
        message = message._replace(headers=message.headers or EMPTY)
        receipt = Receipt()
        receipt.id = message.id or ""
        spool = message.persist and engine.brokers.stored
        outgoing = Outgoing(target, message, receipt, request.mandatory, spool)
        for broker in brokers:
            adapter(broker).check(outgoing)
        publisher.send_relayed(brokers, outgoing, request.timeout)
        publisher.follow(receipt, brokers, persist=False)  # The child says what guards its event.
        if self._handler_context.calling and receipt._outcome is not promises.SAFE:
            self.receipts[number] = receipt
        tell = self._outgoing.put
        promises.when_resolved(receipt, lambda: tell(Resolved(number, receipt._outcome or True)))

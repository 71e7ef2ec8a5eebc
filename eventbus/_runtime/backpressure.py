"""Hands events to their producers, and makes publishers wait when there is no room."""

from __future__ import annotations

from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.model import Outgoing
from actors.ports import UNBOUNDED
from eventbus import _validation as checks
from eventbus._context import current, in_handler
from eventbus._errors import Full

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.plan import BrokerClient
    from eventbus._context import HandlerContext
    from eventbus._runtime.lifecycle import Engine

RESERVE = 2048
"""How far past a full backlog handlers may publish, so that a cycle of them keeps moving."""
HANDLER_TIMEOUT = 5.0


class Admission:
    """Runs on the publisher's thread."""

    outer_context: HandlerContext | None = None
    """Set in a worker process, for the threads that a handler starts."""

    def __init__(self, engine: Engine, max_pending: int) -> None:
        self._engine = engine
        self._max_pending = max_pending

    def admit(self, copies: list[tuple[BrokerClient, Outgoing]], timeout: float | None) -> None:
        """Hand each link its copy of one event, or raise `Full` or `Closed`."""
        engine, inside, limit = self._engine, in_handler(), checks.seconds(timeout)
        if type(timeout) is Later and engine.state != "new":
            try:
                self.admit(copies, 0)
            except Full:
                timeout.retry = lambda: self.admit(copies, 0)
            return
        handler_context = current.get() or self.outer_context
        if not engine.running and handler_context is not None and handler_context.relay is not None:
            handler_context.relay(engine, copies, timeout)
            return
        if len(copies) > 1:
            whole = copies[0][1].promise
            copies = [(broker, one._replace(promise=promises.Promise())) for broker, one in copies]
            needed = len(copies) if engine.confirm_all else 1
            promises.combine(whole, [one.promise for _, one in copies], needed)
        if not engine.running and self._keep_until_start(copies, inside):
            return
        reserve = RESERVE if inside else 0
        deadline = monotonic() + (HANDLER_TIMEOUT if inside and timeout is None else limit)
        if len(copies) == 1:
            broker, outgoing = copies[0]
            while not broker.producer.put(outgoing, reserve):
                if inside and timeout is None and overdraw(broker, outgoing):
                    return
                self._wait_for_room(broker, outgoing, reserve, deadline)
            return
        # All or none: an event that raises `Full` must have gone nowhere.
        for broker, outgoing in copies:
            while not broker.producer.wait_for_room(outgoing, reserve, 0):
                if broker.buffer is not None and not engine.confirm_all:
                    broker.buffer.shed()
                self._wait_for_room(broker, outgoing, reserve, deadline)
        for broker, outgoing in copies:
            broker.producer.put(outgoing, UNBOUNDED)

    def _keep_until_start(self, copies: list[tuple[BrokerClient, Outgoing]], inside: bool) -> bool:
        engine = self._engine
        if inside and engine.state == "stopping":
            return False
        engine.check_open()
        with engine.lock:
            if engine.state != "new":
                return False
            if len(engine.early) >= self._max_pending:
                raise Full(
                    f"The bus is not started, and max_pending={self._max_pending:,} is reached. "
                    "Call start() first, or raise max_pending."
                )
            engine.early.append(copies)
            return True

    def _wait_for_room(
        self, broker: BrokerClient, outgoing: Outgoing, reserve: int, deadline: float
    ) -> None:
        # In short spells, so that a publisher that waits notices when the bus stops.
        if broker.producer.wait_for_room(
            outgoing, reserve, min(max(deadline - monotonic(), 0), 0.1)
        ):
            return
        if not reserve:
            self._engine.check_open()
        if monotonic() >= deadline:
            full = (
                "a subscription's queue" if broker.buffer is None else "the backlog for the broker"
            )
            store = ", or the store," if self._engine.brokers.stored else ""
            raise Full(
                f"There is no room for an event on {outgoing.message.topic!r}: {full}{store} is "
                "full. See bus.status(); then wait longer, or raise the limit."
            )


_OVERDRAFT = 100_000

debts: ContextVar[dict[str, Callable[[], bool]] | None] = ContextVar("eventbus_debts", default=None)
"""Set under a coroutine handler: for each topic that it has overdrawn, whether there is room."""


class Later(float):
    """A timeout of 0 from a caller that waits for room by itself, in place of getting `Full`."""

    retry: Callable[[], None] | None = None
    """Set if there was no room. It hands over the event as it was encoded, or raises `Full`."""
    error: BaseException | None = None
    """What ended the caller's wait, if the event has gone nowhere."""


def overdraw(broker: BrokerClient, outgoing: Outgoing) -> bool:
    """Put an event in a full in-process queue, if the caller is a coroutine handler.

    To wait would block the loop that may have to empty that queue. Its worker waits afterwards.
    """
    owed, producer = debts.get(), broker.producer
    if owed is None or broker.buffer is not None or not producer.put(outgoing, _OVERDRAFT):
        return False
    owed[outgoing.message.topic] = lambda: producer.wait_for_room(outgoing, 0, 0)
    return True

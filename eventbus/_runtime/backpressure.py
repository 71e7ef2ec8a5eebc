"""Hands an event to its brokers' producers, and makes the publisher wait when there is no room."""

from typing import TypeAlias

from actors import promise as promises
from actors.log import in_log_handler
from actors.model import Outgoing
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Deadline, Promise
from eventbus import _validation as checks
from eventbus._context import in_handler, in_lifespan, overfilled
from eventbus._errors import Full
from eventbus._runtime.room import RoomMonitor
from eventbus._runtime.runtime import BusState, Runtime

RESERVE = 2048
"""How far past a full backlog handlers may publish, so that a cycle of them keeps moving."""
HANDLER_TIMEOUT = 5.0
"""How long a handler waits for room, unless it gives a timeout."""
_MOST_OVERFILL = 100_000
"""How far past a full queue in this process a coroutine handler may publish, as it cannot wait."""
_POLL = 0.1
"""How often a waiting publisher checks whether the bus has stopped."""

Copy: TypeAlias = tuple[BrokerClient, Outgoing]
"""One event, in the form that one of its brokers can carry."""


class Backpressure:
    """Accepts all the copies of an event or none. It runs on the publisher's thread."""

    def __init__(self, runtime: Runtime, max_pending: int) -> None:
        self.monitor = RoomMonitor(runtime)
        self._runtime = runtime
        self._max_pending = max_pending

    def send(self, copies: list[Copy], timeout: float | None) -> None:
        """Hand over an event, waiting for room. Raises `Full` or `Closed` if it goes nowhere."""
        if (full := self.offer(copies)) is None:
            return
        # A log handler holds a lock, which the subscriber that has to make room may be waiting for.
        inside = in_handler() or (full[0].in_process and in_log_handler())
        reserve = RESERVE if inside else 0
        if inside and timeout is None and len(copies) == 1 and _overfill(*full):
            return
        deadline = Deadline(
            HANDLER_TIMEOUT if inside and timeout is None else checks.seconds(timeout)
        )
        with self.monitor.waiting(deadline.timeout) as check_for_stall:
            while full is not None:
                broker, outgoing = full
                wait = min(deadline.left(), _POLL)
                if not broker.producer.wait_for_room(outgoing, reserve, wait):
                    if not self._runtime.in_own_handler():
                        self._runtime.check_open()
                    if not deadline.left():
                        raise self._full(broker, outgoing)
                    check_for_stall(broker, outgoing)
                full = self._put(copies, reserve)

    def offer(self, copies: list[Copy]) -> Copy | None:
        """Hand over an event if there is room now. Otherwise, return a copy that has no room."""
        runtime, inside = self._runtime, in_handler()
        if not (runtime.running or self._may_publish_while_stopping()):
            runtime.check_open()
            if self._keep_until_start(copies):
                return None
        return self._put(copies, RESERVE if inside else 0)

    def _may_publish_while_stopping(self) -> bool:
        """Whether the bus is stopping, and the caller is one of its handlers or its lifespan."""
        runtime = self._runtime
        own = runtime.in_own_handler() or in_lifespan.get() is runtime
        return own and runtime.state is BusState.STOPPING

    def _put(self, copies: list[Copy], reserve: int) -> Copy | None:
        if len(copies) == 1:
            broker, outgoing = copies[0]
            return None if broker.producer.put(outgoing, reserve) else copies[0]
        for broker, outgoing in copies:
            if not broker.producer.wait_for_room(outgoing, reserve, 0):
                if not self._runtime.confirm_all:
                    broker.producer.shed()
                return broker, outgoing
        for broker, outgoing in self._with_own_promises(copies):
            broker.producer.put(outgoing, UNBOUNDED)
        return None

    def _with_own_promises(self, copies: list[Copy]) -> list[Copy]:
        """Give each copy its own promise. The receipt needs all of them, or one, by `confirm`."""
        if len(copies) == 1:
            return copies
        shared = [(broker, outgoing._replace(promise=Promise())) for broker, outgoing in copies]
        needed = len(copies) if self._runtime.confirm_all else 1
        promises.combine(copies[0][1].promise, [one.promise for _, one in shared], needed)
        return shared

    def _keep_until_start(self, copies: list[Copy]) -> bool:
        runtime = self._runtime
        with runtime.lock:
            if runtime.state is not BusState.NEW:
                return False
            if len(runtime.early) >= self._max_pending:
                raise Full(
                    f"The bus is not started, and max_pending={self._max_pending:,} is reached. "
                    "Call start() first, or raise max_pending."
                )
            runtime.keep_until_start(self._with_own_promises(copies))
            return True

    def _full(self, broker: BrokerClient, outgoing: Outgoing) -> Full:
        what = "a subscription's queue" if broker.in_process else "the backlog for the broker"
        store = ", or the store," if self._runtime.brokers.stored else ""
        return Full(
            f"There is no room for an event on {outgoing.message.topic!r}: {what}{store} is "
            "full. See bus.status(); then wait longer, or raise the limit."
        )


def _overfill(broker: BrokerClient, outgoing: Outgoing) -> bool:
    """Put an event in a full in-process queue, if the caller is a coroutine handler.

    Waiting would block the loop that may have to empty that queue, so the handler's task waits
    after the call.
    """
    topics, producer = overfilled.get(), broker.producer
    if topics is None or not broker.in_process or not producer.put(outgoing, _MOST_OVERFILL):
        return False
    topics[outgoing.message.topic] = lambda: producer.wait_for_room(outgoing, 0, 0)
    return True

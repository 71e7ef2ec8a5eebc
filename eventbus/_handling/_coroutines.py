"""Runs a coroutine handler: a task for each lease, and no thread."""

from __future__ import annotations

import asyncio
import threading
import types
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from actors.values import Flaw
from eventbus._event import Event
from eventbus._handling._layers import chained
from eventbus._handling._scope import Scope, current
from eventbus._publishing._room import debts

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator, Sequence
    from contextvars import Context

    from actors.desk import Desk
    from actors.lease import Job, Lease
    from actors.supervision import Ref
    from eventbus._handling._calls import Calls
    from eventbus._handling._portal import Portal

INTERRUPTED = Flaw("failed", "The handler was cancelled.")
_PATIENCE = 5.0
_WARY = 0.25
_RECHECK = 0.005
_TURN = 0.01
"""How long calls that never suspend may keep the loop."""


class TaskCrew:
    """A `Crew` for a handler and middleware that are all `async def`."""

    def __init__(
        self, calls: Calls, desk: Desk, portal: Callable[[], Portal], context: Context
    ) -> None:
        self._calls = calls
        self._desk = desk
        self._find_portal = portal
        self._portal: Portal | None = None
        self._context = context
        self._call: Callable[[Any], Any] = chained(calls.handler, calls.middleware)
        self._leases: set[Lease] = set()
        self._tasks: dict[Lease, asyncio.Task[float]] = {}
        """Those that have not been aborted. Only the loop touches it."""
        self._wary_until = 0.0

    def run(self, lease: Lease) -> None:
        """See `Crew.run`."""
        self._portal = portal = self._portal or self._find_portal()
        self._leases.add(lease)
        portal.call(self._begin, portal, lease)

    def finished(self, lease: Lease) -> None:
        """See `Crew.finished`."""
        self._leases.discard(lease)

    def abort(self, lease: Lease) -> bool:
        """See `Crew.abort`."""
        if self._portal is not None:
            self._portal.call(self._cancel, lease)
        return True

    def exited(self, ref: Ref) -> None:
        """See `Crew.exited`. It starts no actors."""

    def drain(self) -> None:
        """See `Crew.drain`. Only a loop that has ended leaves leases waiting."""
        if self._portal is not None and self._portal.loop.is_closed():
            for lease in self._leases:
                self._desk.post(Raised(tuple(lease.serials), INTERRUPTED, "requeue"))
                lease.finish(0.0)

    def close(self) -> None:
        """See `Crew.close`."""
        for lease in self._leases:
            self.abort(lease)

    def _begin(self, portal: Portal, lease: Lease) -> None:
        if monotonic() < self._wary_until:
            portal.loop.call_later(_WARY, self._begin, portal, lease)
            return
        self._tasks[lease] = task = portal.spawn(self._work(lease), self._context.copy())
        # Unlike `finally`, this also runs for a task that is cancelled before its first step.
        task.add_done_callback(partial(self._end, lease))

    def _end(self, lease: Lease, task: asyncio.Task[float]) -> None:
        if task.cancelled():
            self._interrupted(lease)
        self._tasks.pop(lease, None)
        lease.finish(0.0 if task.cancelled() or task.exception() else task.result())

    def _interrupted(self, lease: Lease) -> None:
        if lease in self._tasks:
            # Not our doing: the loop is likely to be closing, and would destroy a new task.
            self._wary_until = monotonic() + _WARY

    def _cancel(self, lease: Lease) -> None:
        if (task := self._tasks.pop(lease, None)) is not None:
            task.cancel()

    async def _work(self, lease: Lease) -> float:
        """Returns the seconds that the calls took."""
        desk, task, began = self._desk, self._tasks[lease], monotonic()
        batch, pause_at = desk.policy.batch is not None, began + _TURN
        owed: dict[str, Callable[[], bool]] = {}
        debts.set(owed)
        while desk.open and not task.cancelling():
            try:
                jobs = lease.take_all() if batch else [lease.jobs.popleft()]
            except IndexError:
                break
            if not jobs:
                break
            # Each call has its own context, as if it were a task, which would cost far more.
            call, context = self._handle(lease, jobs, task), copy_context()
            try:
                awaited = context.run(call.send, None)
            except StopIteration:
                pass
            else:
                await _resumed(call, awaited, context)
            if owed:
                await repay(owed)
            if lease.jobs and monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = monotonic() + _TURN
        return monotonic() - began

    async def _handle(self, lease: Lease, jobs: Sequence[Job], task: asyncio.Task[float]) -> None:
        calls, desk = self._calls, self._desk
        current.set(scope := Scope(desk))
        watch = calls.watch(jobs)
        if desk.policy.batch is None:
            serial, delivery = jobs[0]
            event = calls.intake.event(serial, delivery, scope)
            if not isinstance(event, Event):
                calls.skip(serial, event, scope)
                if watch is not None:
                    watch.end(None)
                return
            events = [event]
            serials: tuple[int, ...] = (serial,)
            given: object = event
            scope.calling = serial
        else:
            if not (events := calls.events(jobs, scope)):
                if watch is not None:
                    watch.end(None)
                return
            given, serials = events.copy(), tuple(one._serial for one in events)
            scope.calling = serials
        lease.running = serials, monotonic()
        failure: BaseException | Flaw | None
        outcome: object
        try:
            value = await self._call(given)
            while isinstance(value, types.CoroutineType):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            failure = error
            if _is_interruption(error, task):
                self._interrupted(lease)
                # After a timeout the Subscription has decided already, and ignores this.
                outcome = Raised(serials, INTERRUPTED, "requeue")
            else:
                outcome = calls.raised(events, error, scope)
        else:
            plain = len(events) == 1 and not scope.receipts and events[0].reply_to is None
            outcome = serials[0] if plain else calls.returned(events, value, scope)
            failure = outcome.flaw if isinstance(outcome, Raised) else None
        lease.running, scope.calling = None, 0
        if watch is not None:
            watch.end(failure)
        desk.items.append(outcome)
        if isinstance(failure, KeyboardInterrupt) and _is_interruption(failure, task):
            raise failure


async def repay(owed: dict[str, Callable[[], bool]]) -> None:
    """Wait for room in the queues that a call has overdrawn. Not for ever: it may be a cycle."""
    deadline = monotonic() + _PATIENCE
    while owed:
        _, has_room = owed.popitem()
        while not has_room() and monotonic() < deadline:
            await asyncio.sleep(_RECHECK)


def _is_interruption(error: BaseException, task: asyncio.Task[float]) -> bool:
    """Whether it came from outside, and says nothing about the event."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    return isinstance(error, asyncio.CancelledError) and task.cancelling() > 0


@types.coroutine
def _resumed(
    call: Coroutine[Any, Any, None], awaited: object, context: Context
) -> Generator[Any, Any, None]:
    """Await the rest of a suspended coroutine, with each of its steps in `context`."""
    while True:
        step: Callable[[Any], object]
        try:
            step, value = call.send, (yield awaited)
        except GeneratorExit:
            context.run(call.close)
            raise
        except BaseException as error:
            step, value = call.throw, error
        try:
            awaited = context.run(step, value)
        except StopIteration:
            return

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
from actors.values import DeadLetterCause
from eventbus._event import Event
from eventbus._handling._context import HandlerContext, current
from eventbus._handling._layers import chained
from eventbus._publishing._room import debts

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator, Sequence
    from contextvars import Context

    from actors.control import SubscriptionControl
    from actors.lease import Job, Lease
    from actors.supervision import Ref
    from eventbus._handling._invoker import Invoker
    from eventbus._handling._portal import Portal

INTERRUPTED = DeadLetterCause("failed", "The handler was cancelled.")
_TIMEOUT = 5.0
_WARY = 0.25
_RECHECK = 0.005
_TURN = 0.01
"""How long calls that never suspend may keep the loop."""


class TaskExecutor:
    """A `Executor` for a handler and middleware that are all `async def`."""

    def __init__(
        self,
        invoker: Invoker,
        control: SubscriptionControl,
        portal: Callable[[], Portal],
        context: Context,
    ) -> None:
        self._invoker = invoker
        self._control = control
        self._find_portal = portal
        self._portal: Portal | None = None
        self._context = context
        self._call: Callable[[Any], Any] = chained(invoker.handler, invoker.middleware)
        self._leases: set[Lease] = set()
        self._tasks: dict[Lease, asyncio.Task[float]] = {}
        """Those that have not been aborted. Only the loop touches it."""
        self._wary_until = 0.0

    def run(self, lease: Lease) -> None:
        """See `Executor.run`."""
        self._portal = portal = self._portal or self._find_portal()
        self._leases.add(lease)
        portal.call(self._begin, portal, lease)

    def finished(self, lease: Lease) -> None:
        """See `Executor.finished`."""
        self._leases.discard(lease)

    def abort(self, lease: Lease) -> bool:
        """See `Executor.abort`."""
        if self._portal is not None:
            self._portal.call(self._cancel, lease)
        return True

    def exited(self, ref: Ref) -> None:
        """See `Executor.exited`. It starts no actors."""

    def drain(self) -> None:
        """See `Executor.drain`. Only a loop that has ended leaves leases waiting."""
        if self._portal is not None and self._portal.loop.is_closed():
            for lease in self._leases:
                self._control.post(Raised(tuple(lease.serials), INTERRUPTED, "requeue"))
                lease.finish(0.0)

    def close(self) -> None:
        """See `Executor.close`."""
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
        control, task, began = self._control, self._tasks[lease], monotonic()
        batch, pause_at = control.policy.batch is not None, began + _TURN
        owed: dict[str, Callable[[], bool]] = {}
        debts.set(owed)
        while control.open and not task.cancelling():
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
        invoker, control = self._invoker, self._control
        current.set(handler_context := HandlerContext(control))
        watch = invoker.watch(jobs)
        if control.policy.batch is None:
            serial, delivery = jobs[0]
            event = invoker.decoder.event(serial, delivery, handler_context)
            if not isinstance(event, Event):
                invoker.skip(serial, event, handler_context)
                if watch is not None:
                    watch.end(None)
                return
            events = [event]
            serials: tuple[int, ...] = (serial,)
            given: object = event
            handler_context.calling = serial
        else:
            if not (events := invoker.events(jobs, handler_context)):
                if watch is not None:
                    watch.end(None)
                return
            given, serials = events.copy(), tuple(one._serial for one in events)
            handler_context.calling = serials
        lease.running = serials, monotonic()
        failure: BaseException | DeadLetterCause | None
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
                outcome = invoker.raised(events, error, handler_context)
        else:
            plain = len(events) == 1 and not handler_context.receipts and events[0].reply_to is None
            outcome = serials[0] if plain else invoker.returned(events, value, handler_context)
            failure = outcome.cause if isinstance(outcome, Raised) else None
        lease.running, handler_context.calling = None, 0
        if watch is not None:
            watch.end(failure)
        control.items.append(outcome)
        if isinstance(failure, KeyboardInterrupt) and _is_interruption(failure, task):
            raise failure


async def repay(owed: dict[str, Callable[[], bool]]) -> None:
    """Wait for room in the queues that a call has overdrawn. Not for ever: it may be a cycle."""
    deadline = monotonic() + _TIMEOUT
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

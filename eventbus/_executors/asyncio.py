"""Runs a coroutine handler: a task for each lease, and no thread."""

from __future__ import annotations

import asyncio
import threading
import types
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from actors.model import DeadLetterCause
from eventbus._context import HandlerContext, current
from eventbus._errors import Closed
from eventbus._event import Event
from eventbus._executors.middleware import chained
from eventbus._runtime.backpressure import debts

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
    from contextvars import Context

    from actors.subscription.control import Job, Lease, SubscriptionControl
    from actors.supervision import Ref
    from eventbus._executors.invoke import Invoker
    from eventbus._executors.loop import Portal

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


# Joins plain and async layers: plain ones run on the worker's thread, async ones on the loop.
#
# A plain layer's `call_next` returns only when the inner layers have finished, so that its
# `try` and its clock see all of them.

_LOOK_AT_LOOP = 0.5
_blocking_call: ContextVar[BlockingCall] = ContextVar("eventbus_visit")


class BlockingCall:
    """A thread waits for one awaitable, and meanwhile makes the plain calls that it asks for."""

    def __init__(self, portal: Portal, control: SubscriptionControl) -> None:
        self.waiting = False
        """Whether the thread is free, so that cancelling ends the visit."""
        self._portal = portal
        self._control = control
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._task: asyncio.Task[Any]
        self._result: tuple[object, BaseException | None] = (None, asyncio.CancelledError())

    def wait(self, awaitable: Awaitable[object]) -> object:
        """On the thread: the awaitable's result."""
        # The worker's scope goes on to other calls, and a task that this one starts may outlive it.
        handler_context, context = HandlerContext(self._control), copy_context()
        if (workers := current.get()) is not None:
            handler_context.calling, handler_context.receipts = workers.calling, workers.receipts
        context.run(current.set, handler_context)
        self._portal.call(self._begin, awaitable, context)
        try:
            while (call := self._next_call()) is not None:
                call()
        finally:
            calling, handler_context.calling = handler_context.calling, 0
        value, error = self._result
        if error is None:
            return value
        if isinstance(error, asyncio.CancelledError) and self._task.cancelling():
            serials = calling if isinstance(calling, tuple) else (calling,)
            self._control.post(Raised(serials, INTERRUPTED, "requeue"))
        raise error

    def cancel(self) -> None:
        """From any thread."""
        self._portal.call(lambda: hasattr(self, "_task") and self._task.cancel())

    async def call(self, function: Callable[[Any], object], event: object) -> object:
        """On the loop: have the thread make a plain call."""
        if self._task.done():
            return await asyncio.to_thread(function, event)
        answer: asyncio.Future[tuple[object, BaseException | None]] = asyncio.Future()
        context = copy_context()

        def call() -> None:
            result: tuple[object, BaseException | None]
            try:
                result = context.run(function, event), None
            except BaseException as error:
                result = None, error
            self._portal.call(lambda: None if answer.done() else answer.set_result(result))

        self._calls.put(call)
        value, error = await answer
        if error is not None:
            raise error
        return value

    def _next_call(self) -> Callable[[], None] | None:
        self.waiting = True
        try:
            while True:
                try:
                    return self._calls.get(timeout=_LOOK_AT_LOOP)
                except Empty:
                    if self._portal.loop.is_closed() and self._control.closing:
                        raise Closed("The event loop ended before the handler did.") from None
        finally:
            self.waiting = False

    def _begin(self, awaitable: Awaitable[object], context: Context) -> None:
        self._task = self._portal.spawn(self._await(awaitable), context)
        self._task.add_done_callback(lambda _: self._calls.put(None))

    async def _await(self, value: object) -> None:
        owed: dict[str, Callable[[], bool]] = {}
        debts.set(owed)
        _blocking_call.set(self)
        try:
            if isawaitable(value):
                value = await value
            while asyncio.iscoroutine(value):
                value = await value
            self._result = value, None
        except BaseException as error:
            self._result = None, error
        await repay(owed)


def on_thread(function: Callable[[Any], object]) -> Callable[[Any], object]:
    """A plain inner layer, as an async layer's `call_next`."""
    return partial(_on_thread, function)


async def _on_thread(function: Callable[[Any], object], event: object) -> object:
    return await _blocking_call.get().call(function, event)

"""Runs `async def` handlers and middleware on an event loop.

If all the layers are async, each lease is a task and needs no thread. If plain and async ones are
mixed, plain ones run on the worker's thread and async ones on the loop. A plain layer's `call_next`
then returns only when the inner layers have finished, so that its `try` covers all of them.
"""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context, ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from actors.messages import Raised
from actors.model import DeadLetterCause
from actors.subscription.control import Executor, Lease, SubscriptionControl
from eventbus._context import HandlerContext, current, overfilled
from eventbus._errors import Closed
from eventbus._executors.invoke import Invoker
from eventbus._executors.loop import LoopCaller

_INTERRUPTED = DeadLetterCause("failed", "The handler was cancelled.")
_ROOM_TIMEOUT = 5.0
_ROOM_POLL = 0.005
_PAUSE_AFTER_CANCEL = 0.25
_CHECK_LOOP_EVERY = 0.5
_TURN = 0.01
"""How long calls that never suspend may keep the loop."""

_blocking_call: ContextVar[BlockingCall] = ContextVar("eventbus_blocking_call")


class TaskExecutor(Executor):
    """An `Executor` that runs each lease as a task, for layers that are all `async def`."""

    def __init__(
        self,
        invoker: Invoker,
        handler: Callable[[Any], Any],
        find_loop: Callable[[], LoopCaller],
        variables: Context,
    ) -> None:
        self._invoker = invoker
        self._handler = handler
        self._find_loop = find_loop
        self._loop: LoopCaller | None = None
        self._variables = variables
        self._leases: set[Lease] = set()
        self._tasks: dict[Lease, asyncio.Task[float]] = {}
        """Those that have not been aborted. Only the loop touches it."""
        self._paused_until = 0.0

    def run(self, lease: Lease) -> None:
        self._loop = loop = self._loop or self._find_loop()
        self._leases.add(lease)
        loop.call(self._start_task, loop, lease)

    def finished(self, lease: Lease) -> None:
        self._leases.discard(lease)

    def abort(self, lease: Lease) -> bool:
        if self._loop is not None:
            self._loop.call(self._cancel, lease)
        return True

    def drain(self) -> None:
        # Only a loop that has ended leaves leases waiting.
        if self._loop is not None and self._loop.loop.is_closed():
            for lease in self._leases:
                lease.control.mailbox.put(Raised(tuple(lease.serials), _INTERRUPTED, "requeue"))
                lease.finish(0.0)

    def close(self) -> None:
        for lease in self._leases:
            self.abort(lease)

    def _start_task(self, loop: LoopCaller, lease: Lease) -> None:
        if monotonic() < self._paused_until:
            loop.loop.call_later(_PAUSE_AFTER_CANCEL, self._start_task, loop, lease)
            return
        self._tasks[lease] = task = loop.spawn(self._work(lease), self._variables.copy())
        # Unlike `finally`, this also runs for a task that is cancelled before its first step.
        task.add_done_callback(partial(self._task_done, lease))

    def _task_done(self, lease: Lease, task: asyncio.Task[float]) -> None:
        if task.cancelled():
            self._interrupted(lease)
        self._tasks.pop(lease, None)
        lease.finish(0.0 if task.cancelled() or task.exception() else task.result())

    def _interrupted(self, lease: Lease) -> None:
        if lease in self._tasks:
            # We did not cancel it: the loop is likely to be closing, and would destroy a new task.
            self._paused_until = monotonic() + _PAUSE_AFTER_CANCEL

    def _cancel(self, lease: Lease) -> None:
        if (task := self._tasks.pop(lease, None)) is not None:
            task.cancel()

    async def _work(self, lease: Lease) -> float:
        """Make the calls of a lease. Returns the seconds that they took."""
        task, control, began = self._tasks[lease], lease.control, monotonic()
        yield_at = began + _TURN
        full: dict[str, Callable[[], bool]] = {}
        overfilled.set(full)
        while lease.jobs and not (control.paused or control.closing or task.cancelling()):
            # Each call has its own context, as if it were a task, which would cost far more.
            steps, context = self._call(lease, task), copy_context()
            try:
                awaited = context.run(steps.send, None)
            except StopIteration:
                pass
            else:
                await _resumed(steps, awaited, context)
            if full:
                await _wait_for_room(full)
            if lease.jobs and monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = monotonic() + _TURN
        return monotonic() - began

    async def _call(self, lease: Lease, task: asyncio.Task[float]) -> None:
        current.set(context := HandlerContext(lease.control))
        if (call := self._invoker.begin(lease, context)) is None:
            return
        try:
            value = await self._handler(call.argument)
            while isinstance(value, types.CoroutineType):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            if not _is_interruption(error, task):
                call.raised(error)
                return
            self._interrupted(lease)
            # After a timeout the Subscription has decided already, and ignores this.
            call.failed(_INTERRUPTED, "requeue", error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            call.returned(value)


async def _wait_for_room(full: dict[str, Callable[[], bool]]) -> None:
    """Wait for the queues that a call has filled past their limit. Not for ever: it may be a
    cycle.
    """
    deadline = monotonic() + _ROOM_TIMEOUT
    while full:
        _, has_room = full.popitem()
        while not has_room() and monotonic() < deadline:
            await asyncio.sleep(_ROOM_POLL)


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


class BlockingCall:
    """Blocks a worker's thread on one awaitable, and makes there the plain calls that it needs."""

    def __init__(self, loop: LoopCaller, control: SubscriptionControl) -> None:
        self.waiting = False
        """Whether the thread is free, so that cancelling ends the wait."""
        self._loop = loop
        self._control = control
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._task: asyncio.Task[Any]
        self._result: tuple[object, BaseException | None] = (None, asyncio.CancelledError())

    def wait(self, awaitable: Awaitable[object]) -> object:
        """On the thread: the awaitable's result."""
        # The worker's context goes on to other calls, and a task of this one may outlive it.
        own, variables = HandlerContext(self._control), copy_context()
        if (workers := current.get()) is not None:
            own.calling, own.receipts = workers.calling, workers.receipts
        variables.run(current.set, own)
        self._loop.call(self._begin, awaitable, variables)
        try:
            while (call := self._next_call()) is not None:
                call()
        finally:
            serials, own.calling = own.calling, ()
        value, error = self._result
        if error is None:
            return value
        if isinstance(error, asyncio.CancelledError) and self._task.cancelling():
            self._control.mailbox.put(Raised(serials, _INTERRUPTED, "requeue"))
        raise error

    def cancel(self) -> None:
        """From any thread."""
        self._loop.call(lambda: hasattr(self, "_task") and self._task.cancel())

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
            self._loop.call(lambda: None if answer.done() else answer.set_result(result))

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
                    return self._calls.get(timeout=_CHECK_LOOP_EVERY)
                except Empty:
                    if self._loop.loop.is_closed() and self._control.closing:
                        raise Closed("The event loop ended before the handler did.") from None
        finally:
            self.waiting = False

    def _begin(self, awaitable: Awaitable[object], context: Context) -> None:
        self._task = self._loop.spawn(self._await(awaitable), context)
        self._task.add_done_callback(lambda _: self._calls.put(None))

    async def _await(self, value: object) -> None:
        full: dict[str, Callable[[], bool]] = {}
        overfilled.set(full)
        _blocking_call.set(self)
        try:
            if isawaitable(value):
                value = await value
            while asyncio.iscoroutine(value):
                value = await value
            self._result = value, None
        except BaseException as error:
            self._result = None, error
        await _wait_for_room(full)


def on_thread(function: Callable[[Any], object]) -> Callable[[Any], object]:
    """A plain inner layer, as an async layer's `call_next`."""
    return partial(_on_thread, function)


async def _on_thread(function: Callable[[Any], object], event: object) -> object:
    return await _blocking_call.get().call(function, event)

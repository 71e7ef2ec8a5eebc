"""Runs `async def` handlers and middleware on an event loop.

If all the layers are async, each lease is a task and needs no thread. If plain and async ones are
mixed, plain ones run on the worker's thread and async ones on the loop. A plain layer's `call_next`
then returns only when the inner layers have finished, so that its `try` covers all of them.
"""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from functools import partial
from inspect import isawaitable
from queue import Empty, SimpleQueue
from typing import Any, cast

from actors.messages import Raised
from actors.model import DeadLetterCause
from actors.subscription.control import Executor, Lease, SubscriptionControl
from actors.subscription.worker import NoRoom
from actors.supervision._clock import monotonic
from actors.supervision._threads import simple_queue
from eventbus._context import HandlerContext, current, overfilled
from eventbus._errors import Closed
from eventbus._executors.invoke import Invoker
from eventbus._executors.loop import LoopCaller, LoopProvider, LoopWork, current_work

_INTERRUPTED = DeadLetterCause("failed", "The handler was cancelled.")
_ROOM_TIMEOUT = 5.0
_ROOM_POLL = 0.005
_PAUSE_AFTER_CANCEL = 0.25
_CHECK_LOOP_EVERY = 0.5
_TURN = 0.01
"""How long calls that never suspend may keep the loop."""


class TaskExecutor(Executor):
    """An `Executor` that runs each lease as a task, for layers that are all `async def`."""

    def __init__(
        self,
        invoker: Invoker,
        handler: Callable[[Any], Any],
        loops: LoopProvider,
        variables: Context,
    ) -> None:
        self.invoker = invoker
        self.handler = handler
        self.variables = variables
        self.paused_until = 0.0
        self._loops = loops
        self._works: dict[Lease, _LeaseWork] = {}

    def run(self, lease: Lease) -> None:
        try:
            caller = self._loops.caller()
        except NoRoom as error:
            lease.decline(str(error))
            lease.finish(0.0)
            return
        self._works[lease] = work = _LeaseWork(self, lease)
        caller.submit(work)

    def finished(self, lease: Lease) -> None:
        self._works.pop(lease, None)

    def abort(self, lease: Lease) -> bool:
        if (work := self._works.get(lease)) is not None and not work.cancelled:
            work.cancel()
        return True

    def obstacle(self) -> str | None:
        return self._loops.obstacle(self._works.values())

    def drain(self) -> None:
        for lease, work in self._works.items():
            if work.caller.loop.is_closed():
                lease.control.mailbox.put(Raised(tuple(lease.serials), _INTERRUPTED, "requeue"))
                lease.finish(0.0)
            elif not lease.serials:  # It has begun no call, and its loop may be blocked.
                lease.finish(0.0)

    def close(self) -> None:
        for lease in self._works:
            self.abort(lease)


class _LeaseWork(LoopWork):
    """Makes the calls of one lease."""

    def __init__(self, executor: TaskExecutor, lease: Lease) -> None:
        self.invoker = executor.invoker
        self._executor = executor
        self._lease = lease

    def start(self) -> None:
        if monotonic() < self._executor.paused_until:
            self.caller.loop.call_later(_PAUSE_AFTER_CANCEL, self.start)
        else:
            self.caller.spawn(self, self._work(self._lease), self._executor.variables.copy())

    def ended(self, task: asyncio.Task[float]) -> None:
        if task.cancelled():
            self._interrupted()
        self._lease.finish(0.0 if task.cancelled() or task.exception() else task.result())

    def _interrupted(self) -> None:
        if not self.cancelled:
            # We did not cancel it: the loop is likely to be closing, and would destroy a new task.
            self._executor.paused_until = monotonic() + _PAUSE_AFTER_CANCEL

    async def _work(self, lease: Lease) -> float:
        """Make the lease's calls in turn, and return the seconds that they took."""
        task, control, began = self.task or asyncio.current_task(), lease.control, monotonic()
        assert task is not None
        yield_at = began + _TURN
        full: dict[str, Callable[[], bool]] = {}
        overfilled.set(full)
        while lease.jobs and control.may_call and not task.cancelling():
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
        if (call := self.invoker.begin(lease, context)) is None:
            return
        try:
            value = await self._executor.handler(call.argument)
            while isinstance(value, types.CoroutineType):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            if not _is_interruption(error, task):
                call.raised(error)
                return
            self._interrupted()
            # After a timeout the Subscription has decided already, and ignores this.
            call.failed(_INTERRUPTED, "requeue", error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            call.returned(value)


async def _wait_for_room(full: dict[str, Callable[[], bool]]) -> None:
    """Wait for room in the queues that a call has overfilled. A timeout breaks any cycle."""
    deadline = monotonic() + _ROOM_TIMEOUT
    while full:
        _, has_room = full.popitem()
        while not has_room() and monotonic() < deadline:
            await asyncio.sleep(_ROOM_POLL)


def _is_interruption(error: BaseException, task: asyncio.Task[float]) -> bool:
    """Whether an exception is a cancellation or a Ctrl-C, and so is not the event's fault."""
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


class BlockingCall(LoopWork):
    """Runs an awaitable on the loop, while a worker's thread waits and runs its plain layers."""

    def __init__(self, invoker: Invoker, control: SubscriptionControl, value: object) -> None:
        self.invoker = invoker
        self.waiting = False
        """Whether the thread is free, so that cancelling ends the wait."""
        self._control = control
        self._awaitable = value
        self._variables = copy_context()
        self._calls: SimpleQueue[Callable[[], None] | None] = simple_queue()
        self._result: tuple[object, BaseException | None] = (None, asyncio.CancelledError())
        self._ended = self._interrupted = False

    def wait(self, caller: LoopCaller) -> object:
        """On the worker's thread: block until the awaitable is done, and return its result."""
        # The worker's context goes on to other calls, and a task of this one may outlive it.
        own = HandlerContext(self._control)
        if (workers := current.get()) is not None:
            own.calling, own.receipts = workers.calling, workers.receipts
            own.deadline = workers.deadline
        self._variables.run(current.set, own)
        caller.submit(self)
        try:
            while (call := self._next_call()) is not None:
                call()
        finally:
            serials, own.calling = own.calling, ()
        value, error = self._result
        if error is None:
            return value
        if isinstance(error, asyncio.CancelledError) and self._interrupted:
            self._control.mailbox.put(Raised(serials, _INTERRUPTED, "requeue"))
        raise error

    def start(self) -> None:
        self.caller.spawn(self, self._await(self._awaitable), self._variables.copy())

    def ended(self, task: asyncio.Task[None]) -> None:
        self._ended, self._interrupted = True, task.cancelling() > 0
        self._calls.put(None)

    async def call(self, function: Callable[[Any], object], event: object) -> object:
        """On the loop: have the thread make a plain call."""
        if self._ended:
            return await asyncio.to_thread(function, event)
        answer: asyncio.Future[tuple[object, BaseException | None]] = asyncio.Future()
        context = copy_context()

        def call() -> None:
            result: tuple[object, BaseException | None]
            try:
                result = context.run(function, event), None
            except BaseException as error:
                result = None, error
            self.caller.call(lambda: None if answer.done() else answer.set_result(result))

        self._calls.put(call)
        value, error = await answer
        if error is not None:
            raise error
        return value

    def _next_call(self) -> Callable[[], None] | None:
        self.waiting = True
        try:
            while True:
                # Each timed `get` follows one that does not block, as `Mailbox.wait` explains.
                for timeout in (0, _CHECK_LOOP_EVERY):
                    try:
                        return self._calls.get(timeout > 0, timeout)
                    except Empty:
                        pass
                if self.caller.loop.is_closed() and self._control.closing:
                    raise Closed("The event loop ended before the handler did.")
        finally:
            self.waiting = False

    async def _await(self, value: object) -> None:
        full: dict[str, Callable[[], bool]] = {}
        overfilled.set(full)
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
    """Wrap a plain inner layer as the awaitable `call_next` that an async layer needs."""
    return partial(_on_thread, function)


async def _on_thread(function: Callable[[Any], object], event: object) -> object:
    return await cast(BlockingCall, current_work.get()).call(function, event)

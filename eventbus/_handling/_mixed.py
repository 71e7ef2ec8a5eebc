"""Joins plain and async layers: plain ones run on the worker's thread, async ones on the loop.

A plain layer's `call_next` returns only when the inner layers have finished, so that its
`try` and its clock see all of them.
"""

from __future__ import annotations

import asyncio
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from eventbus._errors import Closed
from eventbus._handling._context import HandlerContext, current
from eventbus._handling._coroutines import INTERRUPTED, repay
from eventbus._publishing._room import debts

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from contextvars import Context

    from actors.control import SubscriptionControl
    from eventbus._handling._portal import Portal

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

"""Runs a lease on a Worker's own thread, and has the event loop await what is awaitable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import TYPE_CHECKING, Any

from actors.promise import Promise
from actors.subscription.control import Lease, SubscriptionControl
from actors.subscription.worker import NoRoom, Runner
from actors.supervision._clock import monotonic
from eventbus._context import HandlerContext, current, overfilled
from eventbus._executors.handlers import Composite
from eventbus._executors.invoke import Invoker
from eventbus._executors.loop import LoopProvider
from eventbus._executors.middleware import Function, chained, is_async

if TYPE_CHECKING:
    from eventbus._executors.asyncio import BlockingCall


class ThreadRunner(Runner):
    """A `Runner` that calls plain layers itself, and has the loop await what is awaitable."""

    def __init__(
        self,
        invoker: Invoker,
        handler: Function,
        middleware: Sequence[Callable[..., Any]],
        control: SubscriptionControl,
        loops: LoopProvider,
        variables: Context,
    ) -> None:
        self._invoker = invoker
        self._control = control
        self._loops = loops
        self._variables = variables
        self._context = HandlerContext(control)
        self._blocking_calls: list[BlockingCall] = []
        self._aborted_at: float | None = None
        self._handler = self._layered(handler, middleware)
        variables.run(overfilled.set, None)  # Even if a coroutine subscribed it, a thread may wait.
        variables.run(current.set, self._context)

    def run(self, lease: Lease) -> None:
        self._aborted_at = None
        invoker = self._invoker
        call_each = invoker.call_each if invoker.must_begin else invoker.call_each_fast
        self._variables.run(call_each, lease, self._context, self._handler, self._awaited)

    def call(self, argument: object, failed: Callable[[BaseException], None]) -> Sequence[Promise]:
        """Make a call that settles no event. Returns what it published that is not yet safe."""
        context = self._context
        context.calling = (0,)  # No attempt has this serial.
        try:
            self._variables.run(self._complete, self._handler, argument)
        except BaseException as error:
            failed(error)
        context.calling = ()
        return context.pending_publishes()

    def abort(self) -> bool:
        # A coroutine can be cancelled. Plain code cannot, and runs on.
        self._aborted_at, blocking_calls = monotonic(), self._blocking_calls.copy()
        endable = bool(blocking_calls) and blocking_calls[-1].waiting
        for blocking_call in blocking_calls:
            blocking_call.cancel()
        return endable

    def obstacle(self) -> str | None:
        return self._loops.obstacle(one for one in self._blocking_calls[-1:] if one.waiting)

    def _layered(self, inner: Function, middleware: Sequence[Callable[..., Any]]) -> Function:
        """Give each layer a `call_next` of its own kind. The result may return an awaitable."""
        if isinstance(inner, Composite):
            inner = inner.blocking(self._layered, self._awaited)
        awaits = is_async(inner)
        for layer in reversed(middleware):
            if not is_async(layer):
                inner = partial(self._complete, inner)
            elif not awaits:
                from eventbus._executors.asyncio import on_thread

                inner = on_thread(partial(self._complete, inner))
            inner, awaits = chained(inner, (layer,)), is_async(layer)
        return inner

    def _complete(self, function: Function, event: object) -> object:
        return self._awaited(function(event))

    def _awaited(self, value: object) -> object:
        if value is None or not isawaitable(value):
            return value
        try:
            caller = self._loops.caller()
        except NoRoom:
            if iscoroutine(value):
                value.close()
            raise
        from eventbus._executors.asyncio import BlockingCall

        self._blocking_calls.append(blocking := BlockingCall(self._invoker, self._control, value))
        blocking.aborted_at = self._aborted_at  # A plain layer may go on after its timeout.
        try:
            return blocking.wait(caller)
        finally:
            self._blocking_calls.remove(blocking)

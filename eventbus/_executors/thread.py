"""Calls a plain handler on a Worker's own thread."""

from __future__ import annotations

from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from eventbus._context import HandlerContext, current
from eventbus._event import Event
from eventbus._executors.middleware import chained, is_async
from eventbus._runtime.backpressure import debts

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from contextvars import Context

    from actors.subscription.control import Job, Lease, SubscriptionControl
    from eventbus._executors.asyncio import BlockingCall
    from eventbus._executors.invoke import Invoker
    from eventbus._executors.middleware import Call
    from eventbus._runtime.loops import LoopProvider


class ThreadRunner:
    """A `Runner`. It calls plain layers itself, and has the loop await what is awaitable."""

    def __init__(
        self, invoker: Invoker, control: SubscriptionControl, loops: LoopProvider, context: Context
    ) -> None:
        self._invoker = invoker
        self._loops = loops
        self._variables = context
        self._handler_context = HandlerContext(control)
        self._timed = control.policy.timeout is not None
        self._blocking_calls: list[BlockingCall] = []
        context.run(debts.set, None)  # Even if a coroutine subscribed it, this thread may wait.
        self._call = self._layered(invoker.handler, invoker.middleware)

    def run(self, lease: Lease) -> None:
        """See `Runner.run`."""
        self._variables.run(self._run, lease)

    def abort(self) -> bool:
        """See `Runner.abort`. A coroutine can be cancelled. Plain code cannot, and runs on."""
        blocking_calls = self._blocking_calls.copy()
        endable = bool(blocking_calls) and blocking_calls[-1].waiting
        for blocking_call in blocking_calls:
            blocking_call.cancel()
        return endable

    def close(self) -> None:
        """See `Runner.close`."""

    def _run(self, lease: Lease) -> None:
        current.set(self._handler_context)
        if lease.control.policy.batch is not None:
            if lease.control.open:
                self._run_call(lease, lease.take_all())
        elif self._invoker.observed():
            self._run_watched(lease)
        else:
            self._run_each(lease)

    def _run_each(self, lease: Lease) -> None:
        control, handler_context, invoker = lease.control, self._handler_context, self._invoker
        take, record, read = lease.jobs.popleft, control.items.append, invoker.decoder.event
        call, timed, receipts = self._call, self._timed, handler_context.receipts
        while control.open:
            try:
                serial, delivery = take()
            except IndexError:
                return
            event = read(serial, delivery, handler_context)
            if not isinstance(event, Event):
                invoker.skip(serial, event, handler_context)
                continue
            handler_context.calling = serial
            if timed:
                lease.running = (serial,), monotonic()
            try:
                if (value := call(event)) is not None:
                    value = self._awaited(value)
            except BaseException as error:
                record(invoker.raised([event], error, handler_context))
            else:
                plain = not receipts and event._delivery.message.reply_to is None
                record(serial if plain else invoker.returned([event], value, handler_context))
            lease.running, handler_context.calling = None, 0

    def _run_watched(self, lease: Lease) -> None:
        while lease.control.open:
            try:
                job = lease.jobs.popleft()
            except IndexError:
                return
            self._run_call(lease, [job])

    def _run_call(self, lease: Lease, jobs: list[Job]) -> None:
        invoker, handler_context, batch = (
            self._invoker,
            self._handler_context,
            lease.control.policy.batch is not None,
        )
        watch = invoker.watch(jobs)
        if not (events := invoker.events(jobs, handler_context)):
            if watch is not None:
                watch.end(None)
            return
        serials = tuple(event._serial for event in events)
        handler_context.calling = serials if batch else serials[0]
        lease.running = serials, monotonic()
        try:
            value = self._finish(self._call, events.copy() if batch else events[0])
        except BaseException as error:
            if watch is not None:
                watch.end(error)
            outcome: object = invoker.raised(events, error, handler_context)
        else:
            plain = not (batch or handler_context.receipts or events[0].reply_to)
            outcome = serials[0] if plain else invoker.returned(events, value, handler_context)
            if watch is not None:
                watch.end(outcome.cause if isinstance(outcome, Raised) else None)
        lease.control.items.append(outcome)
        lease.running, handler_context.calling = None, 0

    def _layered(self, call: Call, middleware: Sequence[Callable[..., Any]]) -> Call:
        """Each layer gets a `call_next` of its own kind. The result may give an awaitable."""
        awaits = is_async(call)
        for layer in reversed(middleware):
            if not is_async(layer):
                call = partial(self._finish, call)
            elif not awaits:
                from eventbus._executors.asyncio import on_thread

                call = on_thread(partial(self._finish, call))
            call, awaits = chained(call, (layer,)), is_async(layer)
        return call

    def _finish(self, call: Call, event: object) -> object:
        return self._awaited(call(event))

    def _awaited(self, value: object) -> object:
        if value is None or not isawaitable(value):
            return value
        from eventbus._executors.asyncio import BlockingCall

        self._blocking_calls.append(
            blocking_call := BlockingCall(self._loops.portal(), self._handler_context.control)
        )
        try:
            return blocking_call.wait(value)
        finally:
            self._blocking_calls.remove(blocking_call)

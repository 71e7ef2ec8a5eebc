"""Calls a plain handler on a Worker's own thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import TYPE_CHECKING, Any

from actors.messages import Succeeded
from actors.promise import Promise
from actors.subscription.control import Lease, SubscriptionControl
from actors.subscription.worker import NoRoom, Runner
from actors.supervision._clock import monotonic
from eventbus._context import HandlerContext, current, overfilled
from eventbus._event import Event
from eventbus._executors.handlers import Composite
from eventbus._executors.invoke import Call, CallObserver, Invoker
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
        self._variables.run(self._run if self._invoker.must_begin else self._run_fast, lease)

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

    def _run(self, lease: Lease) -> None:
        while (call := self._invoker.begin(lease, self._context)) is not None:
            try:
                value = self._complete(self._handler, call.argument)
            except NoRoom:
                call.put_back()
                raise
            except BaseException as error:
                call.raised(error)
            else:
                call.returned(value)

    def _run_fast(self, lease: Lease) -> None:
        """As `_run`, for single events. It makes no `Call` for a plain ack."""
        invoker, control, context = self._invoker, self._control, self._context
        take, decode, handler = lease.jobs.popleft, invoker.decode, self._handler
        send, receipts = control.mailbox.append, context.receipts
        timed = invoker.options.timeout is not None
        partitioned = control.owns_until is not None  # Otherwise `may_call` is not worth a call.
        observer, observing, began = invoker.observer(), None, 0.0
        traces = observer is not None and observer.traces

        def observed() -> CallObserver | None:
            return observer.begin([(serial, delivery)], began) if observer and began else observing

        while control.may_call if partitioned else not (control.paused or control.closing):
            try:
                serial, delivery = take()
            except IndexError:
                return
            if observer is not None:
                if traces:
                    observing = observer.begin(((serial, delivery),))
                else:
                    began = monotonic()
            event = decode(serial, delivery, context)
            if not isinstance(event, Event):
                skipped = observed()
                invoker.skip(lease, serial, event)
                if skipped is not None:
                    skipped.end(None)
                continue
            context.calling = (serial,)
            if timed:
                lease.running = (serial,), monotonic()
            try:
                if (value := handler(event)) is not None:
                    value = self._awaited(value)
            except NoRoom:
                Call(invoker, lease, context, [event], event, observed()).put_back()
                raise
            except BaseException as error:
                Call(invoker, lease, context, [event], event, observed()).raised(error)
                continue
            if receipts or event._delivery.message.reply_to:
                Call(invoker, lease, context, [event], event, observed()).returned(value)
            else:
                lease.running, context.calling = None, ()
                if observing is not None:
                    observing.end(None)
                elif observer is not None and not traces:
                    observer.handled(delivery.origin, monotonic() - began)
                send(Succeeded(serial))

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

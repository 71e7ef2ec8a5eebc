"""Calls a plain handler on a Worker's own thread."""

from __future__ import annotations

from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from eventbus._event import Event
from eventbus._handling._layers import chained, is_async
from eventbus._handling._scope import Scope, current
from eventbus._publishing._room import debts

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from contextvars import Context

    from actors.desk import Desk
    from actors.lease import Job, Lease
    from eventbus._handling._calls import Calls
    from eventbus._handling._home import Home
    from eventbus._handling._layers import Call
    from eventbus._handling._mixed import Visit


class ThreadRunner:
    """A `Runner`. It calls plain layers itself, and has the loop await what is awaitable."""

    def __init__(self, calls: Calls, desk: Desk, home: Home, context: Context) -> None:
        self._calls = calls
        self._home = home
        self._variables = context
        self._scope = Scope(desk)
        self._timed = desk.policy.timeout is not None
        self._visits: list[Visit] = []
        context.run(debts.set, None)  # Even if a coroutine subscribed it, this thread may wait.
        self._call = self._layered(calls.handler, calls.middleware)

    def run(self, lease: Lease) -> None:
        """See `Runner.run`."""
        self._variables.run(self._run, lease)

    def abort(self) -> bool:
        """See `Runner.abort`. A coroutine can be cancelled. Plain code cannot, and runs on."""
        visits = self._visits.copy()
        endable = bool(visits) and visits[-1].waiting
        for visit in visits:
            visit.cancel()
        return endable

    def close(self) -> None:
        """See `Runner.close`."""

    def _run(self, lease: Lease) -> None:
        current.set(self._scope)
        if lease.desk.policy.batch is not None:
            if lease.desk.open:
                self._run_call(lease, lease.take_all())
        elif self._calls.observed():
            self._run_watched(lease)
        else:
            self._run_each(lease)

    def _run_each(self, lease: Lease) -> None:
        desk, scope, calls = lease.desk, self._scope, self._calls
        take, record, read = lease.jobs.popleft, desk.items.append, calls.intake.event
        call, timed, receipts = self._call, self._timed, scope.receipts
        while desk.open:
            try:
                serial, delivery = take()
            except IndexError:
                return
            event = read(serial, delivery, scope)
            if not isinstance(event, Event):
                calls.skip(serial, event, scope)
                continue
            scope.calling = serial
            if timed:
                lease.running = (serial,), monotonic()
            try:
                if (value := call(event)) is not None:
                    value = self._awaited(value)
            except BaseException as error:
                record(calls.raised([event], error, scope))
            else:
                plain = not receipts and event._delivery.message.reply_to is None
                record(serial if plain else calls.returned([event], value, scope))
            lease.running, scope.calling = None, 0

    def _run_watched(self, lease: Lease) -> None:
        while lease.desk.open:
            try:
                job = lease.jobs.popleft()
            except IndexError:
                return
            self._run_call(lease, [job])

    def _run_call(self, lease: Lease, jobs: list[Job]) -> None:
        calls, scope, batch = self._calls, self._scope, lease.desk.policy.batch is not None
        watch = calls.watch(jobs)
        if not (events := calls.events(jobs, scope)):
            if watch is not None:
                watch.end(None)
            return
        serials = tuple(event._serial for event in events)
        scope.calling = serials if batch else serials[0]
        lease.running = serials, monotonic()
        try:
            value = self._finish(self._call, events.copy() if batch else events[0])
        except BaseException as error:
            if watch is not None:
                watch.end(error)
            outcome: object = calls.raised(events, error, scope)
        else:
            plain = not (batch or scope.receipts or events[0].reply_to)
            outcome = serials[0] if plain else calls.returned(events, value, scope)
            if watch is not None:
                watch.end(outcome.flaw if isinstance(outcome, Raised) else None)
        lease.desk.items.append(outcome)
        lease.running, scope.calling = None, 0

    def _layered(self, call: Call, middleware: Sequence[Callable[..., Any]]) -> Call:
        """Each layer gets a `call_next` of its own kind. The result may give an awaitable."""
        awaits = is_async(call)
        for layer in reversed(middleware):
            if not is_async(layer):
                call = partial(self._finish, call)
            elif not awaits:
                from eventbus._handling._mixed import on_thread

                call = on_thread(partial(self._finish, call))
            call, awaits = chained(call, (layer,)), is_async(layer)
        return call

    def _finish(self, call: Call, event: object) -> object:
        return self._awaited(call(event))

    def _awaited(self, value: object) -> object:
        if value is None or not isawaitable(value):
            return value
        from eventbus._handling._mixed import Visit

        self._visits.append(visit := Visit(self._home.portal(), self._scope.desk))
        try:
            return visit.wait(value)
        finally:
            self._visits.remove(visit)

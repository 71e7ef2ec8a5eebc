"""Calls a plain handler on a Worker's own thread."""

from __future__ import annotations

from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from eventbus._event import Event
from eventbus._handling._scope import Scope, current

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.desk import Desk
    from actors.lease import Job, Lease
    from eventbus._handling._calls import Calls


def chained(
    handler: Callable[[Any], object], middleware: Sequence[Callable[..., Any]]
) -> Callable[[Any], object]:
    """The handler inside its middleware, the first of which is outermost."""
    for layer in reversed(middleware):
        handler = partial(_through, layer, handler)
    return handler


def _through(layer: Callable[..., object], inner: Callable[[Any], object], event: object) -> object:
    return layer(event, inner)


class ThreadRunner:
    """A `Runner`. A thread cannot be stopped, so a call that times out runs on."""

    def __init__(self, calls: Calls, desk: Desk) -> None:
        self._calls = calls
        self._call = chained(calls.handler, calls.middleware)
        self._scope = Scope(desk)
        self._timed = desk.policy.timeout is not None

    def run(self, lease: Lease) -> None:
        """See `Runner.run`."""
        current.set(self._scope)
        if lease.desk.policy.batch is not None:
            if lease.desk.open:
                self._run_call(lease, lease.take_all())
        elif self._calls.observed():
            self._run_watched(lease)
        else:
            self._run_each(lease)

    def abort(self) -> bool:
        """See `Runner.abort`."""
        return False

    def close(self) -> None:
        """See `Runner.close`."""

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
                value = call(event)
            except BaseException as error:
                record(calls.raised([event], error, scope))
            else:
                plain = not receipts and event._delivery[2][7] is None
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
            value = self._call(events.copy() if batch else events[0])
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

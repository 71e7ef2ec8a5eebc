"""Chooses what runs a handler."""

from __future__ import annotations

import inspect
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from actors.worker import WorkerCrew
from eventbus._errors import ConfigError
from eventbus._handling._room import debts
from eventbus._handling._threads import ThreadRunner, chained

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.desk import Desk
    from actors.lease import Crew, Lease
    from actors.supervision import Ref
    from eventbus._handling._calls import Calls
    from eventbus._handling._home import Home
    from eventbus._handling._mixed import Visit
    from eventbus._options import Options

Hire: TypeAlias = "Callable[[Calls, Desk, Ref], Crew]"
Call: TypeAlias = "Callable[[Any], object]"


def choose(
    handler: Call, options: Options, middleware: Sequence[Callable[..., Any]], home: Home
) -> Hire:
    """How to make the crew for a handler. Raises `ConfigError` if none can run it."""
    if _is(inspect.isgeneratorfunction, handler) or _is(inspect.isasyncgenfunction, handler):
        raise ConfigError(
            f"The handler {handler!r} is a generator, so calling it would run none of its code. "
            "Remove the yield."
        )
    if not middleware and not _takes_one_argument(handler):
        raise ConfigError(
            f"The handler {handler!r} cannot be called with just the event. "
            "Give it one parameter, and defaults for any others."
        )
    if options.processes:
        from eventbus._handling import _processes

        return _processes.choose(handler, options, middleware)
    variables = partial(home.variables, copy_context(), home.context)

    def tasks(calls: Calls, desk: Desk, parent: Ref) -> Crew:
        from eventbus._handling._coroutines import TaskCrew

        return TaskCrew(calls, desk, home.portal, variables())

    def threads(calls: Calls, desk: Desk, parent: Ref) -> Crew:
        inherits = home.lent is not None or any(map(_is_async, (handler, *middleware)))
        context = variables() if inherits else Context()
        return WorkerCrew(desk, parent, lambda: _Runner(calls, desk, home, context.copy()))

    return tasks if all(map(_is_async, (handler, *middleware))) else threads


class _Runner(ThreadRunner):
    """Calls plain layers on the Worker's thread, and has the loop await what is awaitable."""

    def __init__(self, calls: Calls, desk: Desk, home: Home, context: Context) -> None:
        super().__init__(calls, desk)
        self._home = home
        self._own_desk = desk
        self._variables = context
        context.run(debts.set, None)  # Even if a coroutine subscribed it, this thread may wait.
        self._visits: list[Visit] = []
        call, is_async = calls.handler, _is_async(calls.handler)
        for layer in reversed(calls.middleware):
            if not _is_async(layer):
                call = self._finished(call)
            elif not is_async:
                from eventbus._handling._mixed import on_thread

                call = on_thread(self._finished(call))
            call, is_async = chained(call, (layer,)), _is_async(layer)
        self._call = self._finished(call)

    def run(self, lease: Lease) -> None:
        """See `Runner.run`."""
        self._variables.run(super().run, lease)

    def abort(self) -> bool:
        """See `Runner.abort`. A coroutine can be cancelled, and plain code cannot."""
        visits = self._visits.copy()
        endable = bool(visits) and visits[-1].waiting
        for visit in visits:
            visit.cancel()
        return endable

    def _finished(self, call: Call) -> Call:
        def finish(event: object) -> object:
            value = call(event)
            return value if value is None else self._awaited(value)

        return finish

    def _awaited(self, value: object) -> object:
        if not inspect.isawaitable(value):
            return value
        from eventbus._handling._mixed import Visit

        self._visits.append(visit := Visit(self._home.portal(), self._own_desk))
        try:
            return visit.wait(value)
        finally:
            self._visits.remove(visit)


def _takes_one_argument(handler: Call) -> bool:
    try:
        # A decorator may supply arguments, so what it wraps says nothing.
        signature = inspect.signature(handler, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-ins do not tell.
        return True
    try:
        signature.bind(None)
    except TypeError:
        return False
    return True


def _is(kind: Callable[[object], bool], function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return kind(function) or kind(type(function).__call__)


_is_async = partial(_is, inspect.iscoroutinefunction)

"""Chooses what runs a handler."""

from __future__ import annotations

from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from actors.worker import WorkerCrew
from eventbus._errors import ConfigError
from eventbus._handling._layers import is_async, is_generator, takes_one_argument
from eventbus._handling._threads import ThreadRunner

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.desk import Desk
    from actors.lease import Crew
    from actors.supervision import Ref
    from eventbus._handling._calls import Calls
    from eventbus._handling._home import Home
    from eventbus._handling._layers import Call
    from eventbus._subscribing._options import Options

Hire: TypeAlias = "Callable[[Calls, Desk, Ref], Crew]"


def choose(
    handler: Call, options: Options, middleware: Sequence[Callable[..., Any]], home: Home
) -> Hire:
    """How to make the crew for a handler. Raises `ConfigError` if none can run it."""
    if is_generator(handler):
        raise ConfigError(
            f"The handler {handler!r} is a generator, so calling it would run none of its code. "
            "Remove the yield."
        )
    if not middleware and not takes_one_argument(handler):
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
        inherits = home.lent is not None or any(map(is_async, (handler, *middleware)))
        context = variables() if inherits else Context()
        return WorkerCrew(desk, parent, lambda: ThreadRunner(calls, desk, home, context.copy()))

    return tasks if all(map(is_async, (handler, *middleware))) else threads

"""Chooses what runs a handler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from actors.worker import WorkerCrew
from eventbus._handling._threads import ThreadRunner

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.desk import Desk
    from actors.lease import Crew
    from actors.supervision import Ref
    from eventbus._handling._calls import Calls
    from eventbus._options import Options

Hire: TypeAlias = "Callable[[Calls, Desk, Ref], Crew]"


def choose(
    handler: Callable[[Any], object], options: Options, middleware: Sequence[Callable[..., Any]]
) -> Hire:
    """How to make the crew for a handler. Raises `ConfigError` if none can run it."""
    if options.processes:
        from eventbus._handling import _processes

        return _processes.choose(handler, options, middleware)
    return _threads


def _threads(calls: Calls, desk: Desk, parent: Ref) -> Crew:
    return WorkerCrew(desk, parent, lambda: ThreadRunner(calls, desk))

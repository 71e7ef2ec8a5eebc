"""Chooses what runs a handler."""

from __future__ import annotations

from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from actors.subscription.worker import WorkerExecutor
from eventbus._errors import ConfigError
from eventbus._executors.middleware import is_async, is_generator, takes_one_argument
from eventbus._executors.thread import ThreadRunner

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.subscription.control import Executor, SubscriptionControl
    from actors.supervision import Ref
    from eventbus._executors.invoke import Invoker
    from eventbus._executors.middleware import Call
    from eventbus._options import Options
    from eventbus._runtime.loops import LoopProvider

ExecutorFactory: TypeAlias = "Callable[[Invoker, SubscriptionControl, Ref], Executor]"


def choose(
    handler: Call, options: Options, middleware: Sequence[Callable[..., Any]], loops: LoopProvider
) -> ExecutorFactory:
    """How to make the executor for a handler. Raises `ConfigError` if none can run it."""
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
        from eventbus._executors import process

        return process.choose(handler, options, middleware)
    variables = partial(loops.variables, copy_context(), loops.context)

    def tasks(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        from eventbus._executors.asyncio import TaskExecutor

        return TaskExecutor(invoker, control, loops.portal, variables())

    def threads(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        inherits = loops.lent is not None or any(map(is_async, (handler, *middleware)))
        context = variables() if inherits else Context()
        return WorkerExecutor(
            control, parent, lambda: ThreadRunner(invoker, control, loops, context.copy())
        )

    return tasks if all(map(is_async, (handler, *middleware))) else threads

"""Where a handler is called: on a thread, on an event loop, or in a worker process."""

import os
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from actors.subscription.control import Executor, SubscriptionControl
from actors.subscription.worker import WorkerExecutor
from actors.supervision import Ref
from eventbus._context import RelayingBus
from eventbus._errors import ConfigError, raise_problems
from eventbus._executors.invoke import ExecutorFactory, Invoker
from eventbus._executors.loop import LoopProvider
from eventbus._executors.middleware import (
    Function,
    chained,
    is_async,
    is_generator,
    takes_one_argument,
)
from eventbus._executors.thread import ThreadRunner


def check_handler(handler: Function, middleware: Sequence[Callable[..., Any]]) -> None:
    """Raise `ConfigError` for a handler that no executor could call."""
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


def in_this_process(
    handler: Function, middleware: Sequence[Callable[..., Any]], loops: LoopProvider
) -> ExecutorFactory:
    """Run a handler as tasks if all its layers are `async def`, and otherwise on threads."""
    variables = partial(loops.variables, copy_context(), loops.context)
    asynchronous = [is_async(layer) for layer in (handler, *middleware)]

    def tasks(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        from eventbus._executors.asyncio import TaskExecutor

        return TaskExecutor(invoker, chained(handler, middleware), loops.caller, variables())

    def threads(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        inherited = variables() if loops.lent is not None or any(asynchronous) else Context()
        runner = partial(ThreadRunner, invoker, handler, middleware, control, loops)
        return WorkerExecutor(control, parent, lambda: runner(inherited.copy()))

    return tasks if all(asynchronous) else threads


def in_worker_processes(
    handler: Function, middleware: Sequence[Callable[..., Any]], bus: RelayingBus
) -> ExecutorFactory:
    """Run a handler in a process for each Worker. Raises `ConfigError` if none could import it."""
    if os.name != "posix":
        raise ConfigError("processes=True needs a POSIX system. Here, leave it out to use threads.")
    from eventbus._executors.process.parent import ProcessRunner
    from eventbus._executors.process.protocol import import_problems

    problems = import_problems("handler", handler)
    raise_problems(problems + [p for one in middleware for p in import_problems("middleware", one)])
    return lambda invoker, control, parent: WorkerExecutor(
        control, parent, partial(ProcessRunner, invoker, (handler, *middleware), control, bus)
    )

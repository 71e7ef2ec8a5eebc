"""Where a handler is called: on a thread, on an event loop, or in a worker process."""

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from actors.subscription.control import Executor, SubscriptionControl
from actors.subscription.worker import WorkerExecutor
from actors.supervision import Ref
from eventbus._context import RelayingBus
from eventbus._errors import raise_problems
from eventbus._executors.handlers import Composite, functions_of
from eventbus._executors.invoke import ExecutorFactory, Invoker
from eventbus._executors.loop import LoopProvider
from eventbus._executors.middleware import Function, chained, is_async
from eventbus._executors.thread import ThreadRunner


def in_this_process(
    handler: Function, middleware: Sequence[Callable[..., Any]], loops: LoopProvider
) -> ExecutorFactory:
    """Run a handler as tasks if all its layers are `async def`, and otherwise on threads."""
    variables = partial(loops.variables, copy_context(), loops.context)
    asynchronous = [is_async(layer) for layer in functions_of(handler, middleware)]
    if any(asynchronous):  # Imported now, as there may be no descriptor left for it later.
        from eventbus._executors.asyncio import TaskExecutor

    def tasks(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        inner = handler.awaitable() if isinstance(handler, Composite) else handler
        return TaskExecutor(invoker, chained(inner, middleware), loops, variables())

    def threads(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        inherited = variables() if loops.lent is not None or any(asynchronous) else Context()

        def make_runner() -> ThreadRunner:
            if any(asynchronous):
                loops.caller()  # The loop gets its thread before Workers take the last ones.
            return ThreadRunner(invoker, handler, middleware, control, loops, inherited.copy())

        return WorkerExecutor(control, parent, make_runner)

    return tasks if all(asynchronous) else threads


def in_worker_processes(
    handler: Function,
    middleware: Sequence[Callable[..., Any]],
    initializer: Callable[[], object] | None,
    bus: RelayingBus,
) -> ExecutorFactory:
    """Run a handler in a process for each Worker. Raises `ConfigError` if none could import it."""
    from eventbus._executors.process.parent import ProcessRunner
    from eventbus._executors.process.protocol import import_problems

    problems = [p for one in functions_of(handler) for p in import_problems("handler", one)]
    problems += [] if initializer is None else import_problems("initializer", initializer)
    raise_problems(problems + [p for one in middleware for p in import_problems("middleware", one)])
    return lambda invoker, control, parent: WorkerExecutor(
        control, parent, partial(ProcessRunner, invoker, (handler, *middleware), control, bus)
    )

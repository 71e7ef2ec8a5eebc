"""Runs a handler in child processes, one for each Worker.

In the parent, `_runner` makes the calls, `_process` owns a child, and `_attendant` serves what the
child asks for. In the child, `_child` takes the calls, `_loading` imports the handler, and
`_parent` asks. `_pipe` is what goes between them, and `_buses` how they name a bus.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from actors.subscription.worker import WorkerExecutor
from eventbus._errors import ConfigError, raise_problems
from eventbus._executors.process.parent import ProcessRunner
from eventbus._executors.process.protocol import import_problems

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.subscription.control import Executor, SubscriptionControl
    from actors.supervision import Ref
    from eventbus._executors import ExecutorFactory
    from eventbus._executors.invoke import Invoker
    from eventbus._options import Options


def choose(
    handler: Callable[[Any], object], options: Options, middleware: Sequence[Callable[..., Any]]
) -> ExecutorFactory:
    """See `_crews.choose`."""
    if os.name != "posix":
        raise ConfigError("processes=True needs a POSIX system. Here, leave it out to use threads.")
    problems = import_problems("handler", handler)
    raise_problems(problems + [p for one in middleware for p in import_problems("middleware", one)])
    return _make_executor


def _make_executor(invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
    return WorkerExecutor(control, parent, lambda: ProcessRunner(invoker, control))

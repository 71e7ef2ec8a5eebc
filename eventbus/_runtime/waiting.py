"""The calls that wait for the whole bus."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.model import Failure
from actors.runtime import wait_for_all
from eventbus._context import in_handler
from eventbus._errors import BusError, NotReady, error_for
from eventbus._status import all_ready, status_of
from eventbus._validation import counted, seconds

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.runtime import Runtime
    from eventbus._runtime.lifecycle import Engine


def wait_ready(
    engine: Engine,
    timeout: float | None,
    ready: Callable[[Runtime], bool] = lambda runtime: all_ready(runtime.health.unready.values()),
    why: Callable[[], str] | None = None,
) -> None:
    """Until the whole bus, or what `ready` asks about, is live."""
    deadline = monotonic() + seconds(timeout)
    runtime = engine.started()
    met = runtime.wait_until(lambda: not engine.running or ready(runtime), deadline)
    engine.check_open()
    if not met:
        cause = status_of(engine).message if why is None else why()
        cause = cause.removeprefix("not ready: ")
        raise NotReady(f"Not ready after {timeout:g} s: {cause}")


def flush(engine: Engine, timeout: float | None) -> None:
    """Until the brokers have answered for all that was published so far."""
    if not _flushed(engine, engine.started(), monotonic() + seconds(timeout)):
        raise unflushed(engine, timeout)


def unflushed(engine: Engine, timeout: float | None) -> TimeoutError:
    """The error for a flush that took too long."""
    status = status_of(engine)
    return TimeoutError(
        f"{counted(status.pending, 'event')} not confirmed after {timeout:g} s. "
        f"The bus is {status.message}"
    )


def wait_idle(engine: Engine, timeout: float | None) -> None:
    """Until nothing in this process is pending, running or waiting to retry."""
    if in_handler():
        raise BusError("wait_idle would wait for the handler that calls it. Call it from outside.")
    deadline = monotonic() + seconds(timeout)
    runtime = engine.started()
    if not runtime.wait_idle(
        lambda by: _flushed(engine, runtime, by), runtime.plan.brokers, deadline
    ):
        engine.check_open()
        controls = (
            one.control for one in runtime.plan.subscriptions.values() if one.control is not None
        )
        busy = [control.name for control in controls if control.key in runtime.health.busy]
        pending = counted(status_of(engine).pending, "unconfirmed event")
        raise TimeoutError(
            f"The bus is not idle after {timeout:g} s: it has {pending}, "
            f"and the busy or paused subscriptions are {busy[:10]}."
        )


def begin_flush(engine: Engine, runtime: Runtime) -> list[promises.Promise]:
    """The promises that a flush waits for."""
    # Even those with nothing pending, as they may be resolving their last receipts.
    brokers = list(runtime.plan.brokers.values())
    pending = dict(zip(brokers, runtime.flush(brokers), strict=True))
    main = engine.brokers.main
    if not engine.confirm_all:
        shares = [pending.pop(broker) for broker in main if broker in pending]
        if len(shares) == len(main):
            pending[main[0]] = promises.Promise()
            promises.combine(pending[main[0]], shares, 1)
    return list(pending.values())


def _flushed(engine: Engine, runtime: Runtime, deadline: float) -> bool:
    outcome = wait_for_all(begin_flush(engine, runtime), deadline)
    if isinstance(outcome, Failure):
        raise error_for(outcome)
    brokers = runtime.plan.brokers.values()
    return outcome is not None or not any(broker.producer.pending for broker in brokers)

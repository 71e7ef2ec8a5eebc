"""The calls that wait for the whole bus."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.runtime import wait_for_all
from actors.values import Failure
from eventbus._checks import seconds
from eventbus._errors import BusError, NotReady, error_for
from eventbus._handling._scope import in_handler
from eventbus._status._picture import all_ready, status_of
from eventbus._wording import counted

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.runtime import Runtime
    from eventbus._life._engine import Engine


def wait_ready(
    engine: Engine,
    timeout: float | None,
    ready: Callable[[Runtime], bool] = lambda runtime: all_ready(runtime.board.unready.values()),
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
        lambda by: _flushed(engine, runtime, by), runtime.plan.links, deadline
    ):
        engine.check_open()
        desks = (one.desk for one in runtime.plan.subscriptions.values() if one.desk is not None)
        busy = [desk.name for desk in desks if desk.key in runtime.board.busy]
        pending = counted(status_of(engine).pending, "unconfirmed event")
        raise TimeoutError(
            f"The bus is not idle after {timeout:g} s: it has {pending}, "
            f"and the busy or paused subscriptions are {busy[:10]}."
        )


def begin_flush(engine: Engine, runtime: Runtime) -> list[tickets.Ticket]:
    """The tickets that a flush waits for."""
    # Even those with nothing pending, as they may be resolving their last receipts.
    links = list(runtime.plan.links.values())
    pending = dict(zip(links, runtime.flush(links), strict=True))
    main = engine.links.main
    if not engine.confirm_all:
        shares = [pending.pop(link) for link in main if link in pending]
        if len(shares) == len(main):
            pending[main[0]] = tickets.Ticket()
            tickets.combine(pending[main[0]], shares, 1)
    return list(pending.values())


def _flushed(engine: Engine, runtime: Runtime, deadline: float) -> bool:
    outcome = wait_for_all(begin_flush(engine, runtime), deadline)
    if isinstance(outcome, Failure):
        raise error_for(outcome)
    links = runtime.plan.links.values()
    return outcome is not None or not any(link.inlet.pending for link in links)

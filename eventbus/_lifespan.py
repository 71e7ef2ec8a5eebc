"""Enters and leaves the application's `lifespan`: on the caller's thread, or in one task."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from actors.promise import Deadline
from eventbus._context import in_lifespan
from eventbus._errors import Closed, ConfigError
from eventbus._runtime import Core
from eventbus._runtime.runtime import Lifespan

log = logging.getLogger("eventbus")

_POLL = 0.1
_FAILED = "The lifespan failed as it was left"


class ContextLifespan(Lifespan):
    """The lifespan of one bus.

    An async one runs on the loop of the bus's coroutine handlers, so that they can use its clients.
    So does a plain one of an `AsyncBus`, which has no other thread that both starts and stops it.
    """

    def __init__(self, function: Callable[[], object], core: Core) -> None:
        self._function = function
        self._runtime = core.runtime
        self._loops = core.subscriber.loops
        self._entering = False
        self._plain: Any = None
        self._task: _Task | None = None

    def enter(self) -> None:
        if self._entering:
            raise ConfigError("The lifespan starts its own bus. Remove that: it starts afterwards.")
        self._entering = True
        try:
            self._loops.forget_closed()
            with self._inside():
                self._enter()
        except BaseException:
            self._task = None
            self._loops.close()
            raise
        finally:
            self._entering = False

    def abort(self) -> None:
        if (task := self._task) is not None and not task.entered.done():
            task.ended.cancel()

    def leave(self, timeout: float) -> None:
        plain, task, self._plain, self._task = self._plain, self._task, None, None
        if plain is not None:
            try:
                with self._inside():
                    plain.__exit__(None, None, None)
            except Exception:
                log.exception(_FAILED)
        elif task is not None:
            task.leave(timeout)

    def _enter(self) -> None:
        make: Callable[[], Any] = self._manager
        if self._loops.lent is None:
            if not hasattr(manager := make(), "__aenter__"):
                manager.__enter__()
                self._plain = manager
                return
            make = lambda: manager  # noqa: E731
        self._task = task = _Task(make, self._loops.before_start().loop, self._runtime.fail)
        task.wait_until_entered()

    def _manager(self) -> Any:
        manager = self._function()
        if hasattr(manager, "__aenter__") or hasattr(manager, "__enter__"):
            return manager
        if inspect.iscoroutine(manager):
            manager.close()
        raise ConfigError(
            f"lifespan must give a context manager, and gave a {type(manager).__name__}. Write a "
            "function that yields once, and decorate it with contextlib.contextmanager or "
            "contextlib.asynccontextmanager."
        )

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        token = in_lifespan.set(self._runtime)
        try:
            yield
        finally:
            in_lifespan.reset(token)


class _Task:
    """Holds a context manager open in one task, as task groups and cancel scopes need."""

    def __init__(
        self, make: Callable[[], Any], loop: asyncio.AbstractEventLoop, fail: Callable[[str], None]
    ) -> None:
        self._fail = fail
        self.entered: futures.Future[None] = futures.Future()
        self._loop = loop
        self._released = asyncio.Event()
        self.ended = asyncio.run_coroutine_threadsafe(self._hold(make), loop)

    def wait_until_entered(self) -> None:
        """Block until the context manager is entered. Raises whatever entering it raises."""
        try:
            self._wait([self.entered, self.ended], Deadline(float("inf")))
        except BaseException:
            self.ended.cancel()
            raise
        if not self.entered.done():
            raise Closed("The bus was stopped, or its loop ended, as its lifespan was entered.")
        self.entered.result()

    def leave(self, timeout: float) -> None:
        """Have the task exit the context manager, and wait. After `timeout`, cancel it."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._released.set)
        self._wait([self.ended], Deadline(timeout))
        if not self.ended.done():
            log.error("The lifespan was not left within %.1f s, and is cancelled", timeout)
            with contextlib.suppress(RuntimeError):
                self.ended.cancel()

    def _wait(self, any_of: list[futures.Future[None]], deadline: Deadline) -> None:
        while deadline.left() and not any(one.done() for one in any_of):
            futures.wait(any_of, min(deadline.left(), _POLL), futures.FIRST_COMPLETED)
            if self._loop.is_closed():
                return

    async def _hold(self, make: Callable[[], Any]) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                if hasattr(manager := make(), "__aenter__"):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
                self.entered.set_result(None)
                await self._released.wait()
        except (Exception, SystemExit) as error:
            if not self.entered.done():
                self.entered.set_exception(error)
            elif self._released.is_set():
                log.exception(_FAILED)
            else:  # Such as a task group, one of whose tasks has raised.
                log.exception("The lifespan failed while the bus ran")
                self._fail(f"its lifespan has ended with {type(error).__name__}")

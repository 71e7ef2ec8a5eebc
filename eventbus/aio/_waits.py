"""Waiting on the loop for what happens on the bus's threads."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from actors import promise as promises
from eventbus._checks import seconds
from eventbus._errors import NotReady
from eventbus._handling._portal import Portal

if TYPE_CHECKING:
    from collections.abc import Callable, Generator

    from eventbus._handling._loops import LoopProvider

T = TypeVar("T")

_POLL_INTERVAL = 0.5
_TURN = 0.005


class Waits:
    """Everything here may be cancelled at any await."""

    def __init__(self, loops: LoopProvider) -> None:
        self._loops = loops
        self._since: float | None = None
        self.starting: asyncio.Future[None] | None = None
        """A start that has to open a store, or to wait for a stop."""
        self.start_over = threading.Lock()
        """Held through such a start, so that a stop comes after it."""

    def start(self, start: Callable[[], None]) -> None:
        """Begin a start that blocks, unless one is under way."""

        def run() -> None:
            try:
                start()
            finally:
                self.start_over.release()

        if self.start_over.acquire(blocking=False):
            self.starting = self.elsewhere(run)

    async def started(self) -> None:
        """Until no start is under way. Raises what it raised."""
        if (starting := self.starting) is not None:
            try:
                await asyncio.shield(starting)
            finally:
                if starting.done() and self.starting is starting:
                    self.starting = None

    def portal(self) -> Portal:
        """The way to the running loop, which nearly always is the bus's."""
        lent, loop = self._loops.lent, asyncio.get_running_loop()
        return lent if lent is not None and lent.loop is loop else Portal(loop)

    def hogging(self) -> bool:
        """Whether callers that never have to wait have kept the loop for long enough."""
        if self._since is None:
            self._since = monotonic()
            asyncio.get_running_loop().call_soon(self.rested)
            return False
        return monotonic() - self._since > _TURN

    def rested(self) -> None:
        """The loop has had a turn."""
        self._since = None

    async def promise(self, promise: promises.Promise, timeout: float | None) -> None:
        """Until it has an outcome, or the time is up."""
        limit = seconds(timeout)
        if promise._outcome is not None:
            return
        portal = self.portal()
        woken = portal.loop.create_future()
        callback = partial(portal.call, wake, woken)
        promises.when_resolved(promise, callback)
        try:
            await until(woken, limit)
        finally:
            if promise._outcome is None:
                promises.forget(promise, callback)

    def elsewhere(self, blocking: Callable[[], T]) -> asyncio.Future[T]:
        """Begin a call on a thread of its own. Cancelling the future does not end the call.

        The loop's executor would make the program's exit wait for it, and may be full.
        """
        portal = self.portal()
        future: asyncio.Future[T] = portal.loop.create_future()

        def settle(how: Callable[[Any], None], what: object) -> None:
            if not future.done():
                how(what)

        def run() -> None:
            try:
                portal.call(settle, future.set_result, blocking())
            except BaseException as error:
                portal.call(settle, future.set_exception, error)

        context = copy_context()
        threading.Thread(target=context.run, args=(run,), name="eventbus-wait", daemon=True).start()
        return future

    async def patiently(self, wait: Callable[[float], None], timeout: float | None) -> None:
        """Repeat a blocking wait in spells, so that its thread ends soon after a cancellation."""
        deadline = monotonic() + seconds(timeout)
        await self.started()

        def keep_waiting() -> None:
            while not abandoned.is_set():
                left = max(deadline - monotonic(), 0)
                try:
                    wait(spell := min(left, _POLL_INTERVAL))
                except (NotReady, TimeoutError) as error:
                    spent = f"after {spell:g} s"
                    if spent not in str(error):
                        raise
                    if left <= _POLL_INTERVAL:
                        text = str(error).replace(spent, f"after {timeout:g} s", 1)
                        raise type(error)(text) from None
                else:
                    return

        abandoned = threading.Event()
        try:
            await self.elsewhere(keep_waiting)
        finally:
            abandoned.set()


def wake(future: asyncio.Future[None]) -> None:
    """On the loop: end an `until`."""
    if not future.done():
        future.set_result(None)


async def until(future: asyncio.Future[None], limit: float) -> None:
    """Until it is woken, or so many seconds have passed."""
    if limit > 1e9:
        await future
        return
    timer = future.get_loop().call_later(limit, wake, future)
    try:
        await future
    finally:
        timer.cancel()


class Begun(Coroutine[Any, Any, None]):
    """A call that has taken effect. To await it is to wait for the rest, which is optional."""

    def __init__(self, rest: Callable[[], Coroutine[Any, Any, object]] | None = None) -> None:
        self._rest = rest
        self._steps = self._wait()

    def _wait(self) -> Generator[Any, Any, None]:
        if self._rest is not None:
            yield from self._rest().__await__()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._steps

    def send(self, value: Any) -> Any:
        """With `throw` and `close`, what `create_task` needs."""
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        """See `send`."""
        return self._steps.throw(*error)

    def close(self) -> None:
        """See `send`."""
        self._steps.close()

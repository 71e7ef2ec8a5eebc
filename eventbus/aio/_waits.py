"""Waiting on the loop for what happens on the bus's threads."""

import asyncio
import contextlib
import math
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextvars import copy_context
from functools import partial
from types import BuiltinFunctionType
from typing import Any, TypeVar

from actors import promise as promises
from actors.promise import Deadline
from actors.supervision._clock import monotonic
from eventbus._context import in_lifespan
from eventbus._executors.loop import LoopCaller, LoopProvider
from eventbus._runtime.runtime import Runtime
from eventbus._validation import seconds

T = TypeVar("T")

_TIME_SLICE = 0.005


def call_later(
    caller: LoopCaller, delay: float, callback: Callable[[], object]
) -> asyncio.TimerHandle | threading.Timer:
    """As `loop.call_later`, but by real time if a test has frozen the loop's clock."""
    if isinstance(sys.modules["time"].monotonic, BuiltinFunctionType):
        return caller.loop.call_later(delay, callback)
    timer = threading.Timer(delay, caller.call, (callback,))
    timer.daemon = True
    timer.start()
    return timer


class Wakeup:
    """Ends one wait on the loop when it is called, from any thread."""

    def __init__(self, caller: LoopCaller) -> None:
        self._caller = caller
        self._future = caller.loop.create_future()

    def __call__(self, *_: object) -> None:
        self._caller.call(_settle, self._future, self._future.set_result, None)

    async def wait(self, timeout: float = math.inf) -> None:
        """Wait until this wakeup is called, or `timeout` has passed."""
        timer = call_later(self._caller, timeout, self) if timeout < 1e9 else None
        try:
            await self._future
        finally:
            if timer is not None:
                timer.cancel()


class Waits:
    """Awaits promises and blocking calls. Everything here may be cancelled at any await."""

    def __init__(self, runtime: Runtime, loops: LoopProvider) -> None:
        self._runtime = runtime
        self._loops = loops
        self._slice_began: float | None = None
        self.starting: asyncio.Future[None] | None = None
        """A start that has to open a store, to enter a lifespan, or to wait for a stop."""
        self.start_lock = threading.Lock()
        """Held while `starting` runs, so that a stop comes after it."""

    def start(self, start: Callable[[], None]) -> None:
        """Begin a start that blocks, unless one is under way."""

        def run() -> None:
            try:
                start()
            finally:
                self.start_lock.release()

        if self.start_lock.acquire(blocking=False):
            try:
                self.starting = self.on_thread(run)
            except RuntimeError:  # No thread can be started, so `run` will not release the lock.
                self.start_lock.release()
                raise

    async def started(self) -> None:
        """Wait for a start that is under way, and raise its error if it fails."""
        # The start waits for the lifespan, so that cannot wait for the start.
        if (starting := self.starting) is not None and in_lifespan.get() is not self._runtime:
            try:
                await asyncio.shield(starting)
            finally:
                if starting.done() and self.starting is starting:
                    self.starting = None

    def caller(self) -> LoopCaller:
        """The `LoopCaller` of the running loop, which nearly always is the bus's."""
        lent, loop = self._loops.lent, asyncio.get_running_loop()
        if lent is not None and lent.loop is loop:
            return lent
        self.warn_if_loop_closed()
        return LoopCaller(loop)

    def warn_if_loop_closed(self) -> None:
        """Warn once if the bus runs on, and the loop that started it has closed."""
        if self._runtime.running:
            self._loops.warn_if_closed()

    def should_yield(self) -> bool:
        """Whether calls that did not have to wait have kept the loop for a whole time slice."""
        if self._slice_began is None:
            self._slice_began = monotonic()
            self.warn_if_loop_closed()
            asyncio.get_running_loop().call_soon(self.yielded)
            return False
        return monotonic() - self._slice_began > _TIME_SLICE

    def yielded(self) -> None:
        """Note that the loop has had a turn, which ends the time slice."""
        self._slice_began = None

    async def sleep(self, delay: float) -> None:
        """Sleep by real time, even if a test has frozen the loop's clock."""
        await Wakeup(self.caller()).wait(delay)

    @contextlib.asynccontextmanager
    async def timeout(self, delay: float | None) -> AsyncIterator[None]:
        """As `asyncio.timeout`, by real time."""

        def expire() -> None:
            with contextlib.suppress(RuntimeError):  # The block has just ended.
                limit.reschedule(-math.inf)

        async with asyncio.timeout(None) as limit:
            timer = call_later(self.caller(), min(seconds(delay), 1e9), expire)
            try:
                yield
            finally:
                timer.cancel()

    async def promise(self, promise: promises.Promise, timeout: float | None) -> None:
        """Wait until the promise has an outcome, or the time is up."""
        limit = seconds(timeout)
        if promise._outcome is not None:
            return
        promises.when_resolved(promise, wakeup := Wakeup(self.caller()))
        try:
            await wakeup.wait(limit)
        finally:
            if promise._outcome is None:
                promises.forget(promise, wakeup)

    def on_thread(self, blocking: Callable[[], T]) -> asyncio.Future[T]:
        """Begin a call on a thread of its own. Cancelling the future does not end the call.

        The loop's executor would make the program's exit wait for it, and may be full.
        """
        caller = self.caller()
        future: asyncio.Future[T] = caller.loop.create_future()

        def run() -> None:
            try:
                caller.call(_settle, future, future.set_result, blocking())
            except BaseException as error:
                caller.call(_settle, future, future.set_exception, error)

        context = copy_context()
        threading.Thread(target=context.run, args=(run,), name="eventbus-wait", daemon=True).start()
        return future

    async def until_deadline(self, wait: Callable[[Deadline], None], timeout: float | None) -> None:
        """Make a blocking wait on a thread of its own, which ends soon after a cancellation."""
        deadline = Deadline(seconds(timeout))
        await self.started()
        try:
            await self.on_thread(partial(wait, deadline))
        finally:
            deadline.expire()


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], outcome: object) -> None:
    if not future.done():
        setter(outcome)


class OptionalWait(Coroutine[Any, Any, None]):
    """The result of a call that has taken effect. Awaiting it waits for the `rest`, if any.

    `create_task` takes it, but unlike a native coroutine it gives no warning if it is dropped.
    """

    def __init__(self, rest: Callable[[], Coroutine[Any, Any, object]] | None = None) -> None:
        def steps() -> Generator[Any, Any, None]:
            if rest is not None:
                yield from rest().__await__()

        self._steps = steps()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

"""Waiting on the loop for what happens on the bus's threads."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from actors import promise as promises
from actors.promise import Deadline, Failure
from eventbus._bus import Bus
from eventbus._context import in_handler
from eventbus._errors import Full, error_for
from eventbus._executors.loop import LoopCaller, LoopProvider
from eventbus._runtime import waiting
from eventbus._runtime.backpressure import HANDLER_TIMEOUT, Copy
from eventbus._validation import seconds

T = TypeVar("T")

_TURN = 0.005


class Waits:
    """Awaits promises and blocking calls. Everything here may be cancelled at any await."""

    def __init__(self, loops: LoopProvider) -> None:
        self._loops = loops
        self._since: float | None = None
        self.starting: asyncio.Future[None] | None = None
        """A start that has to open a store, or to wait for a stop."""
        self.start_lock = threading.Lock()
        """Held through such a start, so that a stop comes after it."""

    def start(self, start: Callable[[], None]) -> None:
        """Begin a start that blocks, unless one is under way."""

        def run() -> None:
            try:
                start()
            finally:
                self.start_lock.release()

        if self.start_lock.acquire(blocking=False):
            self.starting = self.on_thread(run)

    async def started(self) -> None:
        """Until no start is under way. Raises what it raised."""
        if (starting := self.starting) is not None:
            try:
                await asyncio.shield(starting)
            finally:
                if starting.done() and self.starting is starting:
                    self.starting = None

    def caller(self) -> LoopCaller:
        """The way to the running loop, which nearly always is the bus's."""
        lent, loop = self._loops.lent, asyncio.get_running_loop()
        return lent if lent is not None and lent.loop is loop else LoopCaller(loop)

    def should_yield(self) -> bool:
        """Whether callers that never have to wait have kept the loop for long enough."""
        if self._since is None:
            self._since = monotonic()
            asyncio.get_running_loop().call_soon(self.yielded)
            return False
        return monotonic() - self._since > _TURN

    def yielded(self) -> None:
        """The loop has had a turn."""
        self._since = None

    async def promise(self, promise: promises.Promise, timeout: float | None) -> None:
        """Until it has an outcome, or the time is up."""
        limit = seconds(timeout)
        if promise._outcome is not None:
            return
        caller = self.caller()
        woken = caller.loop.create_future()
        callback = partial(caller.call, wake, woken)
        promises.when_resolved(promise, callback)
        try:
            await until(woken, limit)
        finally:
            if promise._outcome is None:
                promises.forget(promise, callback)

    def on_thread(self, blocking: Callable[[], T]) -> asyncio.Future[T]:
        """Begin a call on a thread of its own. Cancelling the future does not end the call.

        The loop's executor would make the program's exit wait for it, and may be full.
        """
        caller = self.caller()
        future: asyncio.Future[T] = caller.loop.create_future()

        def settle(how: Callable[[Any], None], what: object) -> None:
            if not future.done():
                how(what)

        def run() -> None:
            try:
                caller.call(settle, future.set_result, blocking())
            except BaseException as error:
                caller.call(settle, future.set_exception, error)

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


def wake(future: asyncio.Future[None]) -> None:
    """On the loop: end an `until`."""
    if not future.done():
        future.set_result(None)


async def until(future: asyncio.Future[None], limit: float) -> None:
    """Until it is woken, or so many seconds have passed."""
    if limit >= 1e9:
        await future
        return
    timer = future.get_loop().call_later(limit, wake, future)
    try:
        await future
    finally:
        timer.cancel()


class OptionalWait(Coroutine[Any, Any, None]):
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


_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02


class Sender:
    """Waits on the loop for room, confirms and replies. It may be cancelled at any await."""

    def __init__(self, bus: Bus, waits: Waits) -> None:
        self._runtime = bus._runtime
        self._backpressure = bus._publisher.backpressure
        self._requester = bus._requester
        self._waits = waits
        self._turns: weakref.WeakValueDictionary[object, asyncio.Lock]
        self._turns = weakref.WeakValueDictionary()

    async def send(self, address: object, copies: list[Copy], timeout: float | None) -> None:
        """Hand over an event once there is room. If this raises, the event has gone nowhere."""
        if self._backpressure.offer(copies) is None:
            return
        inside, pause = in_handler(), _FIRST_PAUSE
        # Publishers to one address take turns, and only the first looks for room.
        turn = self._turns.setdefault((address, inside), asyncio.Lock())
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(HANDLER_TIMEOUT if inside and timeout is None else timeout),
                turn,
            ):
                while self._backpressure.offer(copies) is not None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                return
        self._backpressure.send(copies, 0)

    async def flush(self, timeout: float | None) -> None:
        """Do `AsyncBus.flush`."""
        runtime, deadline = self._runtime, Deadline(seconds(timeout))
        runtime.started()
        for promise in waiting.begin_flush(runtime):
            await self._waits.promise(promise, deadline.left())
            if promise._outcome is None and any(one.producer.pending for one in runtime.clients()):
                raise waiting.unflushed(runtime, deadline)
            if isinstance(promise._outcome, Failure):
                raise error_for(promise._outcome)

    async def request(
        self,
        address: object,
        data: object,
        timeout: float | None,
        headers: Mapping[str, Any] | None,
        reply_type: object,
    ) -> Any:
        """Do `AsyncBus.request`."""
        requester, caller = self._requester, self._waits.caller()
        deadline = requester.deadline(timeout)
        while True:
            pending = requester.send(
                address, data, deadline, headers, reply_type, wait_for_room=False
            )
            if not (pending.reply.done() and isinstance(pending.reply.exception(), Full)):
                break
            await asyncio.sleep(_LONGEST_PAUSE)
            if not deadline.left():
                break
        woken = caller.loop.create_future()
        pending.reply.add_done_callback(lambda _: caller.call(wake, woken))
        try:
            await until(woken, deadline.left())
        finally:
            unanswered = pending.reply.cancel()
        if unanswered:
            raise requester.timed_out(address, deadline)
        return pending.result()

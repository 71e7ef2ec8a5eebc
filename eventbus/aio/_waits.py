"""Waiting on the loop for what happens on the bus's threads."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Coroutine
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from actors import promise as promises
from actors.model import Failure
from eventbus._context import in_handler
from eventbus._errors import Full, NotReady, error_for
from eventbus._executors.loop import Portal
from eventbus._runtime import waiting
from eventbus._runtime.backpressure import HANDLER_TIMEOUT
from eventbus._validation import seconds

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Mapping

    from eventbus._bus import Bus
    from eventbus._runtime.backpressure import Later
    from eventbus._runtime.loops import LoopProvider
    from eventbus._runtime.publish import Receipt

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


_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02


class Sender:
    """Everything here may be cancelled at any await."""

    def __init__(self, bus: Bus, waits: Waits) -> None:
        self._engine = bus._engine
        self._requester = bus._requester
        self._waits = waits
        self._lines: weakref.WeakValueDictionary[object, asyncio.Lock]
        self._lines = weakref.WeakValueDictionary()

    async def admit(
        self, address: object, receipt: Receipt, later: Later, timeout: float | None
    ) -> None:
        """Hand over an event once there is room. If this raises, the event has gone nowhere."""
        retry, inside = later.retry, in_handler()
        assert retry is not None
        limit = HANDLER_TIMEOUT if inside and timeout is None else timeout
        # Publishers to one address stand in line, and only the first looks for room.
        line = self._lines.setdefault((address, inside), asyncio.Lock())
        try:
            if not await _accepted_in_turn(line, retry, limit):
                retry()
        except BaseException as error:
            receipt._told, later.error = True, error
            promises.resolve(
                receipt, Failure("refused", str(error) or "The publish was cancelled.")
            )
            raise
        if isinstance(outcome := receipt._outcome, Failure) and outcome.kind == "closed":
            raise error_for(outcome)

    async def flush(self, timeout: float | None) -> None:
        """See `Bus.flush`."""
        engine, deadline = self._engine, monotonic() + seconds(timeout)
        runtime = engine.started()
        brokers = runtime.plan.brokers.values()
        for promise in waiting.begin_flush(engine, runtime):
            await self._waits.promise(promise, max(deadline - monotonic(), 0))
            if promise._outcome is None and any(broker.producer.pending for broker in brokers):
                raise waiting.unflushed(engine, timeout)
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
        """See `Bus.request`."""
        began, left, portal = monotonic(), timeout, self._waits.portal()
        while True:
            answer = self._requester.begin(address, data, left, headers, reply_type)
            deadline = began + seconds(timeout)
            if not (answer.done() and isinstance(answer.exception(), Full)):
                break
            await asyncio.sleep(_LONGEST_PAUSE)
            if timeout is not None and (left := deadline - monotonic()) <= 0:
                break
        woken = portal.loop.create_future()
        answer.add_done_callback(lambda _: portal.call(wake, woken))
        try:
            await until(woken, deadline - monotonic())
        finally:
            unanswered = answer.cancel()
        if unanswered:
            raise self._requester.timed_out(address, timeout)
        return answer.result()


async def _accepted_in_turn(
    line: asyncio.Lock, retry: Callable[[], None], limit: float | None
) -> bool:
    pause = _FIRST_PAUSE
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit), line:
            while True:
                with contextlib.suppress(Full):
                    retry()
                    return True
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
    return False

"""The calls that send, and wait on the loop for room, confirms and answers."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors import promise as promises
from actors.values import Failure
from eventbus._checks import seconds
from eventbus._errors import Full, error_for
from eventbus._handling._context import in_handler
from eventbus._life import _waiting
from eventbus._publishing._admission import HANDLER_TIMEOUT
from eventbus.aio._waits import until, wake

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from eventbus._bus import Bus
    from eventbus._publishing._receipt import Receipt
    from eventbus._publishing._room import Later
    from eventbus.aio._waits import Waits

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
        for promise in _waiting.begin_flush(engine, runtime):
            await self._waits.promise(promise, max(deadline - monotonic(), 0))
            if promise._outcome is None and any(broker.producer.pending for broker in brokers):
                raise _waiting.unflushed(engine, timeout)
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

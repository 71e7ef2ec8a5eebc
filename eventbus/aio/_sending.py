"""The calls that send, and wait on the loop for room, confirms and answers."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors import ticket as tickets
from actors.values import Failure
from eventbus._checks import seconds
from eventbus._errors import Full, error_for
from eventbus._handling._scope import in_handler
from eventbus._life import _waiting
from eventbus._publishing._admission import HANDLER_PATIENCE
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
        limit = HANDLER_PATIENCE if inside and timeout is None else timeout
        # Publishers to one address stand in line, and only the first looks for room.
        line = self._lines.setdefault((address, inside), asyncio.Lock())
        try:
            if not await _accepted_in_turn(line, retry, limit):
                retry()
        except BaseException as error:
            receipt._told, later.error = True, error
            tickets.resolve(receipt, Failure("refused", str(error) or "The publish was cancelled."))
            raise
        if isinstance(outcome := receipt._outcome, Failure) and outcome.kind == "closed":
            raise error_for(outcome)

    async def flush(self, timeout: float | None) -> None:
        """See `Bus.flush`."""
        engine, deadline = self._engine, monotonic() + seconds(timeout)
        runtime = engine.started()
        links = runtime.plan.links.values()
        for ticket in _waiting.begin_flush(engine, runtime):
            await self._waits.ticket(ticket, max(deadline - monotonic(), 0))
            if ticket._outcome is None and any(link.inlet.pending for link in links):
                raise _waiting.unflushed(engine, timeout)
            if isinstance(ticket._outcome, Failure):
                raise error_for(ticket._outcome)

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

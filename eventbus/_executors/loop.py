"""The way from the bus's threads onto an event loop."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from contextvars import Context
from typing import TYPE_CHECKING, Any

from actors.supervision._threads import Thread, current_thread

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine

log = logging.getLogger("eventbus")

_AT_ONCE = 256
"""How many calls to make before the loop gets to do something else."""
_GRACE = 1.0


class Portal:
    """Wakes the loop once for all the calls that gather."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._notified = False
        self._context = Context()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Have it called on the loop, in order, from any thread. A closed loop calls nothing."""
        self._calls.append((function, arguments))
        if not self._notified:
            self._notified = True
            try:
                self.loop.call_soon_threadsafe(self._serve, context=self._context)
            except RuntimeError:
                self._calls.clear()
                self._notified = False

    def spawn(self, work: Coroutine[Any, Any, Any], context: Context) -> asyncio.Task[Any]:
        """On the loop: start a task that `settle` waits for."""
        task = self.loop.create_task(work, name="eventbus-handler", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def settle(self) -> None:
        """Give the handlers that a stop has cancelled a moment to clean up."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_GRACE)

    def _serve(self) -> None:
        self._notified = False
        calls = self._calls
        try:
            for _ in range(min(len(calls), _AT_ONCE)):
                function, arguments = calls.popleft()
                function(*arguments)
        finally:
            if calls and not self._notified:
                self._notified = True
                self.loop.call_soon(self._serve, context=self._context)


class OwnLoop:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self.portal = Portal(asyncio.new_event_loop())
        self._closing = False
        self._thread = Thread(target=self._run, name="eventbus-loop", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel what still runs, and end the thread."""
        self.portal.call(self._stop)
        if current_thread() is not self._thread:
            self._thread.join(2 * _GRACE)

    def _stop(self) -> None:
        self._closing = True
        self.portal.loop.stop()

    def _run(self) -> None:
        loop = self.portal.loop
        asyncio.set_event_loop(loop)
        try:
            while not self._closing:
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    log.exception("A task that a handler started tried to end the bus's loop")
            loop.run_until_complete(self._wind_down())
        finally:
            loop.close()

    async def _wind_down(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks, timeout=_GRACE)
        await self.portal.loop.shutdown_asyncgens()

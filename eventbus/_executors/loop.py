"""Which event loop runs a bus's coroutines, and how the bus's threads call into it.

Importing asyncio is slow, so this module does that only once a loop is needed.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import TYPE_CHECKING, Any

from actors.supervision._threads import Thread, current_thread

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("eventbus")

_AT_ONCE = 256
"""How many calls to make before the loop gets to do something else."""
_GRACE = 1.0


class LoopCaller:
    """Makes calls on an event loop for other threads. It wakes the loop once for all that
    gather.
    """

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
        """On the loop: start a task that `wait_for_tasks` waits for."""
        task = self.loop.create_task(work, name="eventbus-handler", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def wait_for_tasks(self) -> None:
        """Give the handlers that a stop has cancelled a moment to clean up."""
        import asyncio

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


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        import asyncio

        self.caller = LoopCaller(asyncio.new_event_loop())
        self._closing = False
        self._thread = Thread(target=self._run, name="eventbus-loop", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel what still runs, and end the thread."""
        self.caller.call(self._stop)
        if current_thread() is not self._thread:
            self._thread.join(2 * _GRACE)

    def _stop(self) -> None:
        self._closing = True
        self.caller.loop.stop()

    def _run(self) -> None:
        import asyncio

        loop = self.caller.loop
        asyncio.set_event_loop(loop)
        try:
            while not self._closing:
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt):
                    log.exception("A task that a handler started tried to end the bus's loop")
            loop.run_until_complete(self._cancel_tasks())
        finally:
            loop.close()

    async def _cancel_tasks(self) -> None:
        import asyncio

        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks, timeout=_GRACE)
        await self.caller.loop.shutdown_asyncgens()


class LoopProvider:
    """Gives the loop that an `AsyncBus` was started on, or else one that ends with the bus."""

    def __init__(self, check_started: Callable[[], object]) -> None:
        self.lent: LoopCaller | None = None
        """The loop of an `AsyncBus`."""
        self.context = Context()
        """The context variables of the code that started an `AsyncBus`."""
        self._check_started = check_started
        self._own: LoopThread | None = None
        self._lock = threading.Lock()

    def caller(self) -> LoopCaller:
        """The way to the loop, from any thread."""
        if self.lent is not None:
            return self.lent
        with self._lock:
            if self._own is None:
                self._check_started()  # Nothing would end a loop that began after the stop.
                self._own = LoopThread()
            return self._own.caller

    def variables(self, subscribed: Context, started: Context) -> Context:
        """A handler's context variables: those that it was subscribed with.

        `started` is `context` as it was then. If an `AsyncBus` has started since, the variables of
        that start are laid over them.
        """
        merged = subscribed.copy()
        if self.context is not started:
            for variable, value in self.context.items():
                merged.run(variable.set, value)
        return merged

    def close(self) -> None:
        """End the bus's own loop, if it has one."""
        with self._lock:
            own, self._own = self._own, None
        if own is not None:
            own.close()

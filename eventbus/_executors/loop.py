"""Which event loop runs a bus's coroutines, and how the bus's threads call into it.

Importing asyncio is slow, so this module does that only once a loop is needed.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import socket
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from actors.log import DEFERRED
from actors.subscription.worker import NoRoom
from actors.supervision._clock import monotonic
from actors.supervision._threads import Lock, Thread, current_thread
from eventbus._context import in_transaction

if TYPE_CHECKING:
    import asyncio

    from eventbus._executors.invoke import Invoker

log = logging.getLogger("eventbus")

_AT_ONCE = 256
"""How many calls to make before the loop gets to do something else."""
_GRACE = 1.0
_REPLACE_AFTER = 0.75
"""How long an aborted call may block a loop. Its worker is replaced a little later."""
_REPORT_AFTER = 3.0

current_work: ContextVar[LoopWork] = ContextVar("eventbus_loop_work")
"""The work that a task does, or that has started the task."""


class LoopWork:
    """One asyncio task's worth of a subscription's work. Until it starts, it can change loops."""

    invoker: Invoker
    caller: LoopCaller
    task: asyncio.Task[Any] | None = None
    """The task that does the work; None unless it is running."""
    aborted_at: float | None = None
    """The monotonic time at which the call timed out, or its subscription ended."""
    cancelled = False

    def start(self) -> None:
        """On the loop: have `caller` spawn the task."""
        raise NotImplementedError

    def ended(self, task: asyncio.Task[Any]) -> None:
        """On the loop: the task is done, perhaps cancelled before its first step."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Cancel the work, whether or not its task has started. Safe from any thread."""
        self.aborted_at, self.cancelled = self.aborted_at or monotonic(), True
        if (task := self.task) is not None:
            self.caller.call(task.cancel)
            self.caller.call(self.caller.probe)  # It may block the loop as it cleans up.


class LoopCaller:
    """Makes calls on an event loop for other threads, with one wake-up for all that are queued."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks: dict[asyncio.Task[Any], LoopWork] = {}
        self._unstarted: deque[LoopWork] = deque()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._notified = False
        self._notified_at = 0.0
        self._context = Context()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Queue a call on the loop, in order, from any thread. A closed loop calls nothing."""
        self._calls.append((function, arguments))
        if not self._notified:
            self._notified_at, self._notified = monotonic(), True
            try:
                self.loop.call_soon_threadsafe(self._serve, context=self._context)
            except RuntimeError:
                self._calls.clear()
                self._notified = False

    def probe(self) -> None:
        """Give the loop something to answer, which shows whether it is blocked."""
        if not self._notified:
            self.call(lambda: None)

    def submit(self, work: LoopWork) -> None:
        """Queue some work to be started on the loop, from any thread."""
        work.caller = self
        self._unstarted.append(work)
        self.call(self._start_next)

    def hand_over(self, other: LoopCaller) -> None:
        """Move the work that has not started to another loop."""
        with contextlib.suppress(IndexError):
            while True:
                other.submit(self._unstarted.popleft())

    def spawn(self, work: LoopWork, steps: Coroutine[Any, Any, Any], context: Context) -> None:
        """On the loop: start the task of some work. `wait_for_tasks` waits for it."""
        context.run(current_work.set, work)
        work.task = task = self.loop.create_task(steps, name="eventbus-handler", context=context)
        self._tasks[task] = work
        task.add_done_callback(self._task_done)
        if work.cancelled:
            task.cancel()

    def is_blocked_by_aborted_call(self) -> bool:
        """Whether the loop is blocked by a call that has timed out, or whose subscription ended."""
        if not self._is_blocked_for(_REPLACE_AFTER) or (work := self._running_work()) is None:
            return False
        return work.aborted_at is not None and monotonic() - work.aborted_at > _REPLACE_AFTER

    def obstacle(self, invoker: Invoker) -> str | None:
        """Why the loop does no work for a subscription, or None.

        A call of that same subscription is no obstacle, unless it has timed out.
        """
        self.probe()
        blocked = self._is_blocked_for(_REPORT_AFTER)
        if self.loop.is_closed() or (blocked and not self.loop.is_running()):
            return (
                "The event loop on which the AsyncBus was started no longer runs. "
                "Keep that loop running until the bus has stopped."
            )
        if not blocked:
            return None
        if (work := self._running_work()) is None:
            culprit = "code outside the bus's handler calls"
        elif work.aborted_at is not None:
            culprit = f"a timed-out call of {work.invoker.name!r}"
        elif work.invoker is not invoker:
            culprit = f"a call of {work.invoker.name!r}"
        else:
            return None
        return f"The event loop is blocked by {culprit}. Run blocking code in asyncio.to_thread."

    async def wait_for_tasks(self) -> None:
        """Give the handlers that a stop has cancelled a moment to clean up."""
        import asyncio

        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_GRACE)

    def _is_blocked_for(self, seconds: float) -> bool:
        return self._notified and monotonic() - self._notified_at > seconds

    def _running_work(self) -> LoopWork | None:
        """From another thread: the unfinished work for which the loop runs a task just now."""
        import asyncio

        if (task := asyncio.current_task(self.loop)) is None:
            return None
        if sys.version_info >= (3, 12):
            context = task.get_context()
        else:
            context = next((c for c in gc.get_referents(task) if type(c) is Context), Context())
        work = context.get(current_work)
        return None if work is None or work.task is None else work

    def _start_next(self) -> None:
        try:
            work = self._unstarted.popleft()
        except IndexError:  # It was handed over.
            return
        work.start()

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        work = self._tasks.pop(task)
        work.task = None
        work.ended(task)

    def _serve(self) -> None:
        self._notified = False
        calls = self._calls
        try:
            for _ in range(min(len(calls), _AT_ONCE)):
                function, arguments = calls.popleft()
                function(*arguments)
        finally:
            if calls and not self._notified:
                self._notified_at, self._notified = monotonic(), True
                self.loop.call_soon(self._serve, context=self._context)


class LoopThread:
    """An event loop on a thread of its own. Making one may raise `NoRoom`."""

    def __init__(self) -> None:
        self._closing = False
        self._thread = Thread(target=self._run, name="eventbus-loop", daemon=True)
        try:
            import asyncio

            # A loop needs three descriptors, and one that is half made prints an error later.
            with socket.socket(), socket.socket(), socket.socket():
                pass
            self.caller = LoopCaller(asyncio.new_event_loop())
            with contextlib.suppress(AttributeError):  # So that its timers outlast frozen time.
                self.caller.loop.time = monotonic  # type: ignore[method-assign]
        except OSError as error:
            raise NoRoom(str(error)) from None
        try:
            self._thread.start()
        except RuntimeError as error:
            self.caller.loop.close()
            raise NoRoom(str(error)) from None

    def close(self, deadline: float) -> None:
        """Cancel what still runs, and end the thread."""
        self.caller.call(self._stop)
        if current_thread() is not self._thread and not self.caller.is_blocked_by_aborted_call():
            self._thread.join(max(deadline - monotonic(), 0))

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
    """Gives the loop that an `AsyncBus` was started on, or else one that ends with the bus.

    While a timed-out call blocks the bus's own loop, another takes its place. The first is used
    again once it is free, since the application's clients may be bound to it.
    """

    def __init__(self, check_started: Callable[[], object]) -> None:
        self.lent: LoopCaller | None = None
        """The caller for the application's own loop, on which an `AsyncBus` was started."""
        self.context = Context()
        """The context variables of the code that started an `AsyncBus`."""
        self._check_started = check_started
        self._own: tuple[LoopThread, ...] = ()
        self._warned_of: LoopCaller | None = None
        self._lock = Lock()

    def caller(self) -> LoopCaller:
        """Return the caller of a loop to use, from any thread. `NoRoom` if no loop can be made."""
        if self.lent is not None:
            return self.lent
        if len(own := self._own) == 1 and not own[0].caller.is_blocked_by_aborted_call():
            return own[0].caller
        with self._lock:
            callers = [one.caller for one in self._own]
            blocked = [one for one in callers if one.is_blocked_by_aborted_call()]
            try:
                free = next((one for one in callers if one not in blocked), None) or self._add()
            except NoRoom:
                if not blocked:
                    raise
                return blocked[0]  # `obstacle` reports it, and tries again.
            for one in blocked:
                one.hand_over(free)
            return free

    def before_start(self) -> LoopCaller:
        """As `caller`, for a bus that is about to start. Call `close` if it then does not."""
        self.forget_closed()
        with self._lock:
            if self.lent is None and not self._own:
                self._own = (LoopThread(),)
            return self.lent or self._own[0].caller

    def forget_closed(self) -> None:
        """Before a start, forget the loop of an earlier `AsyncBus` run, if it has closed."""
        if self.lent is not None and self.lent.loop.is_closed():
            self.lent = None

    def warn_if_closed(self) -> None:
        """Warn, once, if a running `AsyncBus` is used after its loop has closed."""
        lent = self.lent
        if lent is not None and lent is not self._warned_of and lent.loop.is_closed():
            self._warned_of = lent
            log.warning(
                "The event loop on which this AsyncBus was started has closed, so none of its "
                "async def handlers can run. Start and stop it within one asyncio.run, as "
                "`async with bus:` does; for a program with no lasting loop, use Bus.",
                extra=DEFERRED,
            )

    def obstacle(self, works: Iterable[LoopWork]) -> str | None:
        """Move waiting work off a blocked loop if that can be done, or else say what blocks it."""
        if not (waiting := [work for work in works if work.aborted_at is None]):
            return None
        if self._own:
            self.caller()
        callers = dict.fromkeys(work.caller for work in waiting)
        return next(filter(None, (one.obstacle(waiting[0].invoker) for one in callers)), None)

    def variables(self, subscribed: Context, started: Context) -> Context:
        """A handler's context variables: those that it was subscribed with.

        `started` is `context` as it was then. If an `AsyncBus` has started since, the variables of
        that start are laid over them.
        """
        merged = subscribed.copy()
        if self.context is not started:
            for variable, value in self.context.items():
                merged.run(variable.set, value)
        # A subscription made inside a handler must not inherit that handler's transaction.
        merged.run(in_transaction.set, None)
        return merged

    def close(self) -> None:
        """End the bus's own loops, if it has any."""
        with self._lock:
            own, self._own = self._own, ()
        deadline = monotonic() + 2 * _GRACE
        for one in own:
            one.close(deadline)

    def _add(self) -> LoopCaller:
        self._check_started()  # Nothing would end a loop that began after the stop.
        self._own += (LoopThread(),)
        return self._own[-1].caller

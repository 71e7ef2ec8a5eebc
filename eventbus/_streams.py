"""Streams: subscriptions whose reader pulls the events on its own thread."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from contextvars import Context, copy_context
from typing import Any, Generic, Self

from actors.model import DeadLetterCause
from actors.promise import Deadline
from actors.subscription.control import Executor, Lease, SubscriptionControl
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from actors.supervision._threads import Condition, Thread
from eventbus._context import HandlerContext
from eventbus._errors import Closed, Reject, raise_problems
from eventbus._event import NOT_STARTED, Defer, Event, T
from eventbus._executors.invoke import Call, Invoker
from eventbus._options import SubscribeOptions, unknown_options
from eventbus._runtime import Core
from eventbus._runtime.runtime import BusState
from eventbus._runtime.subscription import Subscription
from eventbus._validation import seconds

_UNFINISHED = DeadLetterCause("failed", "The reader did not finish with the event.")
_MAX_PREFETCH = 256
_PREFETCH_SECONDS = 0.1
"""How many seconds of work a subscription fetches ahead."""
_IDLE_TIMEOUT, _BUSY_TIMEOUT = 0.25, 1.0
"""How long a stop waits for the next read, without a current event and with one."""
NOT_FOR_OBSERVERS = (
    "workers",
    "processes",
    "timeout",
    "initializer",
    "inline",
    "once",
    "weak",
    "transaction",
)
_NOT_FOR_STREAMS = (*NOT_FOR_OBSERVERS, "batch", "max_crashes", "middleware", "breaker")


def checked_options(
    who: str, given: dict[str, Any], unfit: Collection[str], why: str
) -> SubscribeOptions:
    """Check the options of `subscribe`, of which the `unfit` must keep their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(SubscribeOptions)}
    options = SubscribeOptions(**{n: given[n] for n in given if n in defaults and n not in unfit})
    problems = [
        f"{who} cannot have {name}=, as {why}. Leave it out, or use subscribe."
        for name in unfit
        if given.get(name, defaults[name]) != defaults[name]
    ]
    raise_problems(unknown_options(who, given, unfit) + problems + options.problems())
    return options


class StreamExecutor(Executor):
    """An `Executor` whose leases wait until the stream's reader asks for an event.

    `changed` guards its state, and nobody waits for anything else while holding it.
    """

    def __init__(self, core: Core, address: object, options: SubscribeOptions) -> None:
        self.changed = Condition()
        self.ended = False
        self.waiting: list[Callable[[], None]] = []
        """A function to wake each reader that is waiting for an event."""
        self._runtime = runtime = core.runtime
        self._leases: deque[Lease] = deque()
        self._current: tuple[Call, Context] | None = None
        """The call for the event that the reader has, and its trace context: the next read may
        come from another thread or task."""
        self._failure: str | None = None
        self._reader_thread: int | None = None
        self._read_at = monotonic()
        self._busy_seconds = 0.0
        self._events_read = 0
        self._watchdog: Thread | None = None
        self._reader_done = threading.Event()
        with runtime.lock:
            self.subscription = core.subscriber.subscribe(
                address, lambda _: None, options, make_executor=self._attach
            )
            runtime.on_stopping.append(self._stopping)
            runtime.on_stopped.append(self._stopped)

    def poll(self) -> Event[Any] | None:
        """Ack the current event, and take the next if it is there. Hold `changed`."""
        if self._failure is not None:
            raise Closed(self._failure)
        if self._runtime.state is BusState.FORKED:
            self._runtime.check_open()
        self._reader_thread = threading.get_ident()
        self._release(None)
        self._read_at = monotonic()
        while self._leases:
            variables, begin = copy_context(), self._invoker.begin
            call = None if self.ended else variables.run(begin, self._leases[0], self._context)
            if call is not None:
                self._current = call, variables
                self._events_read += 1
                return call.events[0]
            lease = self._leases.popleft()
            # However quick a reader is, about as many are fetched ahead as it has read so far.
            ahead = min(self._events_read + 1, _MAX_PREFETCH)
            lease.finish(max(self._busy_seconds, len(lease.serials) * _PREFETCH_SECONDS / ahead))
            self._busy_seconds = 0.0
        return None

    def stop_waiting(self, waker: Callable[[], None]) -> None:
        """Remove a reader's entry from `waiting`. Hold `changed`."""
        self.waiting.remove(waker)
        if self._current is None:
            self._read_at = monotonic()

    def end(self, error: BaseException | DeadLetterCause | None) -> Subscription:
        """Settle the current event, and end the iteration. The caller unsubscribes."""
        if self._runtime.state is BusState.FORKED:
            return self.subscription
        # Paused first, or an event that is put back would come here again.
        self.subscription.pause()
        with self.changed:
            self._release(error)
            self._end()
        self._reader_done.set()
        with contextlib.suppress(ValueError):
            self._runtime.on_stopping.remove(self._stopping)
            self._runtime.on_stopped.remove(self._stopped)
        return self.subscription

    def abandon(self) -> None:
        """Requeue the current event and unsubscribe, as the reader or the bus has gone."""
        self.end(_UNFINISHED)._cancel()

    def abandon_later(self) -> None:
        """Call `abandon` on another thread, as the garbage collector may run under any lock."""
        if not self.ended:
            Thread(target=self.abandon, name="eventbus-stream", daemon=True).start()

    def run(self, lease: Lease) -> None:
        with self.changed:
            self._leases.append(lease)
            if self.ended:
                self._end()
            self._wake()

    def drain(self) -> None:
        with self.changed:
            self._end()

    def close(self) -> None:
        # The next Subscription, if there is one, delivers these again.
        with self.changed:
            self._release(_UNFINISHED)
            while self._leases:
                self._leases.pop().finish(0.0)

    def _attach(self, invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        self._invoker, self._context = invoker, HandlerContext(control)
        return self

    def _release(self, error: BaseException | DeadLetterCause | None) -> None:
        """End the call for the event that the reader has."""
        if self._current is None:
            return
        (call, variables), self._current = self._current, None
        self._busy_seconds += monotonic() - self._read_at
        retried = self._invoker.options.retry is not None
        if error is None:
            variables.run(call.returned)
        elif isinstance(error, Reject | Defer) or (retried and isinstance(error, Exception)):
            variables.run(call.raised, error)
        else:
            seen = error if isinstance(error, BaseException) else None
            variables.run(call.failed, _UNFINISHED, "requeue", seen)
        self.subscription._control.mailbox.notify()

    def _end(self) -> None:
        self.ended = True
        while len(self._leases) > (self._current is not None):
            self._leases.pop().finish(0.0)
        self._wake()

    def _wake(self) -> None:
        for waker in self.waiting:
            waker()

    def _stopping(self) -> None:
        if self._reader_thread == threading.get_ident():
            self.abandon()
        else:
            self._watchdog = Thread(target=self._watch_reader, name="eventbus-stream", daemon=True)
            self._watchdog.start()

    def _watch_reader(self) -> None:
        """While the bus stops, abandon the stream as soon as its reader stops reading."""
        while not self._reader_done.wait(0.05):
            with self.changed:
                timeout = _IDLE_TIMEOUT if self._current is None else _BUSY_TIMEOUT
                absent = not self.waiting and monotonic() > self._read_at + timeout
            if absent:
                self.abandon()

    def _stopped(self) -> None:
        self._failure = self._runtime.fatal
        self.abandon()
        if self._watchdog is not None:
            self._watchdog.join(1.0)


class StreamBase:
    """What plain and async streams have in common."""

    def __init__(self, core: Core, address: object, options: dict[str, Any]) -> None:
        options = {n: v for n, v in options.items() if (n, v) != ("max_crashes", None)}
        checked = checked_options(
            "A stream", options, _NOT_FOR_STREAMS, "its reader makes the calls"
        )
        # An event may wait for its reader when the process dies, so no crash can be blamed on it.
        checked = dataclasses.replace(checked, max_crashes=None)
        self._executor = executor = StreamExecutor(core, address, checked)
        # `for event in bus.stream(...)` has no block to end.
        weakref.finalize(self, executor.abandon_later).atexit = False

    @property
    def name(self) -> str:
        """The stream's name in `status()` and, if it is transient, for `dead_letters`."""
        return self._executor.subscription.name

    def _timed_out(self, timeout: float | None) -> TimeoutError:
        why = f" {NOT_STARTED}" if self._executor._runtime.state is BusState.NEW else ""
        return TimeoutError(f"No event came to {self.name!r} within {timeout:g} s.{why}")

    def _closed(self) -> Closed:
        return Closed(f"The stream {self.name!r} has ended: it was closed, or the bus stopped.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Stream(StreamBase, Generic[T]):
    """An iterator of events and a context manager, subscribed from the moment it is made.

    An event is acked when the next is asked for, or the block ends cleanly. It has one reader.
    """

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until the stream receives on every broker. Raises `NotReady`, naming the cause."""
        self._executor.subscription.wait_ready(timeout)

    def get(self, timeout: float | None = None) -> Event[T]:
        """The next event. Raises `TimeoutError` if none comes, and `Closed` after the last."""
        if (event := self._next(timeout)) is None:
            raise self._closed()
        return event

    def close(self) -> None:
        """Ack the last event that was read, requeue the rest, and end the iteration."""
        self._executor.end(None).unsubscribe()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event[T]:
        if (event := self._next(None)) is None:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._executor.end(error).unsubscribe()

    def _next(self, timeout: float | None) -> Event[Any] | None:
        executor, deadline = self._executor, Deadline(seconds(timeout))
        with executor.changed:
            while (event := executor.poll()) is None and not executor.ended:
                if not deadline.left():
                    raise self._timed_out(timeout)
                executor.waiting.append(executor.changed.notify_all)
                try:
                    executor.changed.wait(deadline.left())
                finally:
                    executor.stop_waiting(executor.changed.notify_all)
            return event

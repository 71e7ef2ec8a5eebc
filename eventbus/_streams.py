"""Streams, whose reader pulls events on its own thread, and ReactiveX observables."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextvars import Context, copy_context
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from actors.model import DeadLetterCause
from actors.promise import Deadline
from actors.subscription.control import Executor, Lease, SubscriptionControl
from actors.supervision import Ref
from eventbus._context import HandlerContext
from eventbus._errors import BusError, Closed, ConfigError, Reject, raise_problems
from eventbus._event import Event
from eventbus._executors.invoke import Call, Invoker
from eventbus._options import SubscribeOptions, unknown_options
from eventbus._runtime import Core
from eventbus._runtime.runtime import BusState
from eventbus._runtime.subscribe import Subscription
from eventbus._validation import seconds

if TYPE_CHECKING:
    from reactivex import Observable
    from reactivex.abc import DisposableBase, ObserverBase

_UNFINISHED = DeadLetterCause("failed", "The reader did not finish with the event.")
_MOST_AHEAD = 256
_AHEAD = 0.1
"""The seconds of work that a subscription fetches ahead."""
_TO_ASK, _TO_FINISH = 0.25, 1.0
"""How long a stop waits for a reader with no event in hand, and for one with."""


def options_for(
    who: str, given: Mapping[str, Any], unfit: Collection[str], why: str
) -> SubscribeOptions:
    """Those of `subscribe`, but for the `unfit`. Raises `ConfigError`."""
    defaults = {field.name: field.default for field in dataclasses.fields(SubscribeOptions)}
    fit = [name for name in defaults if name not in unfit]
    problems = unknown_options(who, given, unfit)
    options = SubscribeOptions(**{name: given[name] for name in fit if name in given})
    problems += [
        f"{who} cannot have {name}=, as {why}. Leave it out, or use subscribe."
        for name in unfit
        if given.get(name, defaults[name]) != defaults[name]
    ]
    raise_problems(problems + options.problems())
    return options


class _Current(NamedTuple):
    """The event that the reader has been given, and is not done with."""

    call: Call
    variables: Context
    """Holds the call's trace context, as the next read may come from another thread or task."""


class StreamExecutor(Executor):
    """An `Executor` whose leases wait until the stream's reader asks for an event.

    `changed` guards its state, and nobody waits for anything else while holding it.
    """

    def __init__(self, core: Core, address: object, options: SubscribeOptions) -> None:
        self.changed = threading.Condition()
        self.leases: deque[Lease] = deque()
        self.ended = False
        self.waiting: list[Callable[[], None]] = []
        """For each reader that waits for an event now, what wakes it."""
        self._runtime = runtime = core.runtime
        self._invoker: Invoker
        self._context: HandlerContext
        self._held: _Current | None = None
        self._failure: str | None = None
        self._reader: int | None = None
        self._asked_at = monotonic()
        self._busy = 0.0
        self._taken = 0
        self._watchdog: threading.Thread | None = None
        self._over = threading.Event()
        with runtime.lock:
            self.subscription = core.subscriber.subscribe(
                address, _no_handler, options, make_executor=self._attach
            )
            runtime.on_stopping.append(self._stopping)
            runtime.on_stopped.append(self._stopped)

    def poll(self) -> Event[Any] | None:
        """Ack the event in hand, and take the next if it is there. Hold `changed`."""
        if self._failure is not None:
            raise Closed(self._failure)
        if self._runtime.state is BusState.FORKED:
            self._runtime.check_open()
        self._reader = threading.get_ident()
        self._release(None)
        self._asked_at = monotonic()
        while self.leases:
            variables, begin = copy_context(), self._invoker.begin
            call = None if self.ended else variables.run(begin, self.leases[0], self._context)
            if call is not None:
                self._held = _Current(call, variables)
                self._taken += 1
                return call.events[0]
            self._finish()
        return None

    def stop_waiting(self, waker: Callable[[], None]) -> None:
        """A reader waits no more. Hold `changed`."""
        self.waiting.remove(waker)
        if self._held is None:
            self._asked_at = monotonic()

    def end(self, error: BaseException | DeadLetterCause | None) -> Subscription:
        """Settle the event in hand, and end the iteration. The caller unsubscribes."""
        if self._runtime.state is BusState.FORKED:
            return self.subscription
        # Paused first, or an event that is put back would come here again.
        self.subscription.pause()
        with self.changed:
            self._release(error)
            self._end()
        self._over.set()
        with contextlib.suppress(ValueError):
            self._runtime.on_stopping.remove(self._stopping)
            self._runtime.on_stopped.remove(self._stopped)
        return self.subscription

    def abandon(self) -> None:
        """The reader has gone, or the bus has."""
        self.end(_UNFINISHED)._cancel()

    def run(self, lease: Lease) -> None:
        with self.changed:
            self.leases.append(lease)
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
            while self.leases:
                self.leases.pop().finish(0.0)

    def _attach(self, invoker: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        self._invoker, self._context = invoker, HandlerContext(control)
        return self

    def _release(self, error: BaseException | DeadLetterCause | None) -> None:
        """End the call for the event that the reader has."""
        held, self._held = self._held, None
        if held is None:
            return
        call, variables = held
        self._busy += monotonic() - self._asked_at
        retried = self._invoker.options.retry is not None
        if error is None:
            variables.run(call.returned)
        elif isinstance(error, Reject) or (retried and isinstance(error, Exception)):
            variables.run(call.raised, error)
        else:
            seen = error if isinstance(error, BaseException) else None
            variables.run(call.failed, _UNFINISHED, "requeue", seen)
        self.subscription._control.mailbox.notify()

    def _finish(self) -> None:
        lease = self.leases.popleft()
        # However quick a reader is, about as many are fetched ahead as it has read so far.
        least = len(lease.serials) * _AHEAD / min(self._taken + 1, _MOST_AHEAD)
        lease.finish(max(self._busy, least))
        self._busy = 0.0

    def _end(self) -> None:
        self.ended = True
        while len(self.leases) > (self._held is not None):
            self.leases.pop().finish(0.0)
        self._wake()

    def _wake(self) -> None:
        for waker in self.waiting:
            waker()

    def _stopping(self) -> None:
        if self._reader == threading.get_ident():
            self.abandon()
        else:
            self._watchdog = threading.Thread(
                target=self._watch_reader, name="eventbus-stream", daemon=True
            )
            self._watchdog.start()

    def _watch_reader(self) -> None:
        """Let a reader who keeps asking have what is left, and wait for no other."""
        while not self._over.wait(0.05):
            with self.changed:
                timeout = _TO_ASK if self._held is None else _TO_FINISH
                absent = not self.waiting and monotonic() > self._asked_at + timeout
            if absent:
                self.abandon()

    def _stopped(self) -> None:
        self._failure = self._runtime.fatal
        self.abandon()
        if self._watchdog is not None:
            self._watchdog.join(1.0)


def _no_handler(event: object) -> None:
    """A stream has a reader in place of a handler."""


_NOT_FOR_STREAMS = ("workers", "processes", "timeout", "batch")


class StreamBase:
    """What plain and async streams have in common."""

    def __init__(self, core: Core, address: object, options: dict[str, Any]) -> None:
        checked = options_for("A stream", options, _NOT_FOR_STREAMS, "its reader makes the calls")
        self._executor = executor = StreamExecutor(core, address, checked)
        # `for event in bus.stream(...)` has no block to end. A collection can happen under any
        # lock, so the closing is left to another thread.
        weakref.finalize(self, _close_elsewhere, executor).atexit = False

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._executor.subscription.name

    def _timed_out(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"No event came to {self.name!r} within {timeout:g} s.")

    def _closed(self) -> Closed:
        return Closed(f"The stream {self.name!r} has ended: it was closed, or the bus stopped.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Stream(StreamBase):
    """An iterator of events and a context manager, subscribed from the moment it is made.

    An event is acked when the next is asked for, or the block ends cleanly. It has one reader.
    """

    def wait_ready(self, timeout: float | None = None) -> None:
        """Until it receives on every broker. Raises `NotReady`, naming the cause."""
        self._executor.subscription.wait_ready(timeout)

    def get(self, timeout: float | None = None) -> Event[Any]:
        """The next event. Raises `TimeoutError` if none comes, and `Closed` after the last."""
        if (event := self._next(timeout)) is None:
            raise self._closed()
        return event

    def close(self) -> None:
        """Ack the last event that was read, and return the rest. Iteration ends."""
        self._executor.end(None).unsubscribe()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event[Any]:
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


def _close_elsewhere(executor: StreamExecutor) -> None:
    if not executor.ended:
        threading.Thread(target=executor.abandon, name="eventbus-stream", daemon=True).start()


log = logging.getLogger("eventbus")

_NOT_FOR_OBSERVERS = ("workers", "processes", "timeout")


def observable(core: Core, address: object, options: dict[str, Any]) -> Observable[Event[Any]]:
    """Do `Bus.observable`."""
    try:
        from reactivex import Observable
        from reactivex.disposable import Disposable
        from reactivex.scheduler import CurrentThreadScheduler
    except ImportError as error:
        raise ConfigError(
            "observable needs the reactivex package. Run: pip install 'eventbus-actors[rx]'"
        ) from error
    checked = options_for(
        "An observable", options, _NOT_FOR_OBSERVERS, "observers take one event at a time"
    )
    core.subscriber.locate(address, checked)

    def subscribe(observer: ObserverBase[Event[Any]], _: object = None) -> DisposableBase:
        subscription = _ObserverSubscription(core, observer)
        # This runs once the whole chain of operators is joined. Before that, one that has had
        # enough could not dispose of us, and would drop events that we then ack.
        CurrentThreadScheduler.singleton().schedule(lambda *_: subscription.open(address, checked))
        return Disposable(subscription.dispose)

    return Observable(subscribe)


class _ObserverSubscription:
    """One observer's subscription. `on_next` is the handler, so a slow one gives backpressure."""

    def __init__(self, core: Core, observer: ObserverBase[Any]) -> None:
        self._core = core
        self._observer = observer
        self._cancel: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._calling = self._over = False
        self._complete: Callable[[], None] | None = None

    def open(self, address: object, options: SubscribeOptions) -> None:
        runtime = self._core.runtime
        try:
            with runtime.lock:
                if not self._over:
                    subscription = self._core.subscriber.subscribe(address, self._next, options)
                    self._cancel = subscription._cancel
                    runtime.on_stopped.append(self._stopped)
        except BusError as error:
            self._observer.on_error(error)

    def dispose(self) -> None:
        # It never waits: operators dispose while they hold locks that `on_next` needs.
        self._over = True
        runtime = self._core.runtime
        with runtime.lock, contextlib.suppress(ValueError):
            self._cancel()
            runtime.on_stopped.remove(self._stopped)

    def _next(self, given: Any) -> None:
        with self._lock:
            self._calling = wanted = not self._over
        if not wanted:
            for event in given if isinstance(given, list) else [given]:
                event.nack()
            return
        try:
            self._observer.on_next(given)
        finally:
            with self._lock:
                self._calling, complete = False, self._complete
            if complete is not None:
                complete()

    def _stopped(self) -> None:
        fatal = self._core.runtime.fatal

        def complete() -> None:
            try:
                if fatal:
                    self._observer.on_error(Closed(fatal))
                else:
                    self._observer.on_completed()
            except Exception:
                log.exception("An observer failed as its stream ended")

        self.dispose()
        with self._lock:
            if self._calling:  # It has outlasted the stop, and calls must not overlap.
                self._complete = complete
                return
        complete()

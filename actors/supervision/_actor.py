"""The actor base: it reports every exit, has timers, and harms no other actor."""

import heapq
import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox
from actors.supervision._policy import Backoff
from actors.supervision._pykka import Base, Envelope, Ref
from actors.supervision._threads import Thread, current_thread, on_spare

log = logging.getLogger("actors")

_LONGEST_WAIT = 86_400.0
RETRY_AFTER = 0.05


class Setback(Exception):
    """Raise this for an expected failure. The actor is restarted without spending its budget."""

    backoff: Backoff | None = None
    """If set, the backoff to use in place of the child's own."""
    _is_progress = False
    """Whether the run that this setback ends has done its work, however short the run was."""


class Started(NamedTuple):
    """A child's `on_start` has returned."""

    ref: Ref


class Exit(NamedTuple):
    """An actor has ended: by `error`, or with None because it was asked to."""

    ref: Ref
    error: BaseException | None


class Shutdown(NamedTuple):
    """A supervisor asks its child to end."""


class _NoThread(NamedTuple):
    """A hibernating child has a message, and no thread could be started for it."""

    ref: Ref


class Run(NamedTuple):
    """Consecutive messages of one type from a `DurableActor`'s mailbox, handled together."""

    messages: tuple[Any, ...]


class Timer:
    """A message that an actor will get later."""

    __slots__ = ("_interval", "_message", "_pending")

    def __init__(self, message: object, interval: float | None) -> None:
        self._message = message
        self._interval = interval
        self._pending = True

    def cancel(self) -> None:
        """Cancel the timer, on the actor's own thread. The message does not come after this."""
        self._pending = False
        self._message = None


class Actor(Base):
    """A pykka actor on a daemon thread. All hooks but `interrupt` run on that thread.

    An exception from any hook, `SystemExit` included, ends this actor alone: `on_failure` runs,
    then `on_stop`, and its parent gets an `Exit`. An exception under an `ask` goes to the asker.
    """

    hibernate_after: float | None = None
    """Give up the thread after this many idle seconds; the next message starts another.

    Only an actor with a parent hibernates, since the parent tries again if no thread can be
    started.
    """
    _runs_user_code = False

    def __init__(self) -> None:
        super().__init__()
        self.error: BaseException | None = None
        """What is ending the actor, for `on_stop` to read."""
        self._parent: Ref | None = None
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_ids = itertools.count()
        self._sweep_at = 64
        self._inbound: deque[Any] = deque()
        self._thread: threading.Thread | None = None

    def spawn(self, parent: Ref | None = None) -> Ref:
        """Start this instance. `parent` is told an `Exit` when it ends."""
        if self.ref._serial:
            raise RuntimeError(f"This {type(self).__name__} was started before. Make a new one.")
        self._parent = parent
        self._register()
        try:
            self._launch()
        except BaseException:
            self._retire()
            self._close_inbox()
            raise
        return self.ref

    def after(self, delay: float, message: object) -> Timer:
        """Get `message` in `delay` seconds, by the monotonic clock. For the actor's own thread."""
        if math.isnan(delay):
            raise ValueError("A timer's delay must be a number of seconds, not NaN.")
        return self._schedule(delay, Timer(message, None))

    def every(self, interval: float, message: object) -> Timer:
        """Get `message` every `interval` seconds until the timer is cancelled."""
        if not interval > 0:
            raise ValueError(f"A timer's interval must be above 0 seconds, not {interval!r}.")
        return self._schedule(interval, Timer(message, interval))

    def _until_timer(self) -> float | None:
        """Seconds until the next timer, at most a day, or None. For the actor's own thread."""
        timers = self._timers
        while timers and not timers[0][2]._pending:
            heapq.heappop(timers)
        return min(max(timers[0][0] - monotonic(), 0.0), _LONGEST_WAIT) if timers else None

    def on_turn(self) -> None:
        """Runs after all that the inbox held is handled: the place to send one batch on."""

    def on_shutdown(self) -> None:
        """The supervisor wants this actor to end. Override to finish first, then call `stop`."""
        self.stop()

    def interrupt(self) -> None:
        """Unblock the actor, if that can be done.

        This runs on the supervisor's thread, when the actor is stopped while it still starts, or
        overruns its shutdown time.
        """

    def join(self, timeout: float | None = None) -> bool:
        """Wait until the actor and its thread have ended. On that thread, returns False at once."""
        if self._thread is current_thread():
            return False
        if timeout is not None and timeout >= threading.TIMEOUT_MAX:
            timeout = None
        deadline = None if timeout is None else monotonic() + timeout
        if not self.actor_stopped.wait(timeout) or self._thread is None:
            return self.actor_stopped.is_set()
        self._thread.join(None if deadline is None else max(deadline - monotonic(), 0))
        return not self._thread.is_alive()

    def _wait(self, timeout: float | None) -> bool:
        return self.actor_inbox.wait(timeout)

    def _take(self) -> list[Any]:
        return self.actor_inbox.take()

    def _launch(self, *, fresh: bool = True) -> None:
        name = type(self).__name__
        thread = Thread(target=self._run, args=(fresh,), name=name, daemon=True)
        thread.may_block = self._runs_user_code
        thread.start()

    def _run(self, fresh: bool) -> None:
        self._thread = current_thread()
        try:
            if fresh:
                self.on_start()
                if self._parent is not None:
                    self._parent.tell(Started(self.ref))
                self.on_turn()
            if self._loop():
                self._hibernate()
                return
        except BaseException as error:
            self.error = error
        self._end()

    def _retry_launch(self, child: Ref) -> None:
        child.actor_inbox.retry()

    def _hibernate(self) -> None:
        assert self._parent is not None
        self._thread = None  # From Python 3.13, a reference keeps an ended thread's stack.
        no_thread = partial(self._parent.tell, _NoThread(self.ref))
        self.actor_inbox.hibernate(partial(self._launch, fresh=False), no_thread)

    def _loop(self) -> bool:
        """Serve messages. Returns True to hibernate, False to end."""
        inbound = self._inbound
        while True:
            timeout = self._until_timer()
            if timeout is not None or self.hibernate_after is None or self._parent is None:
                self._wait(timeout)
            elif not self._wait(0 if on_spare() else self.hibernate_after):
                return True
            inbound.extend(self._take())
            while inbound:
                if type(item := inbound.popleft()) is not Envelope:
                    self.on_receive(item)
                elif type(item.message) is Shutdown:
                    self.on_shutdown()
                elif type(item.message) is _NoThread:
                    self.after(RETRY_AFTER, item.message)
                elif not self._serve(item):
                    inbound.appendleft(item)  # Its asker is answered once we have ended.
                    self.on_turn()
                    return False
            item = None  # An idle actor keeps no message alive.
            if self._timers:
                self._fire_timers()
            self.on_turn()

    def _end(self) -> None:
        self._retire()
        error = self.error
        if error is not None and not isinstance(error, Setback):
            log.error("%s failed", type(self).__name__, exc_info=error)
        try:
            try:
                if error is not None:
                    self.on_failure(type(error), error, error.__traceback__)
            finally:
                self.on_stop()
        except BaseException as late:
            log.exception("%s failed while it stopped", type(self).__name__)
            error = late if error is None else error
        self._close_inbox(self._inbound)
        self._inbound.clear()
        self._timers.clear()
        self.error = None
        if self._parent is not None:
            self._parent.tell(Exit(self.ref, error))

    def _schedule(self, delay: float, timer: Timer) -> Timer:
        if len(self._timers) >= self._sweep_at:
            self._timers[:] = sorted(entry for entry in self._timers if entry[2]._pending)
            self._sweep_at = 2 * len(self._timers) + 64
        heapq.heappush(self._timers, (monotonic() + delay, next(self._timer_ids), timer))
        return timer

    def _fire_timers(self) -> None:
        now = monotonic()
        while self._timers and self._timers[0][0] <= now:
            timer = heapq.heappop(self._timers)[2]
            if not timer._pending:
                continue
            if timer._interval is None:
                timer._pending = False
            else:
                self._schedule(timer._interval, timer)
            if type(message := timer._message) is _NoThread:
                self._retry_launch(message.ref)
            else:
                self.on_receive(message)


class DurableActor(Actor):
    """An actor whose mailbox outlives it, so that a restart loses no message.

    What is sent through its `Ref` is for this incarnation alone. What is put straight in the
    mailbox is for whichever incarnation reads it.
    """

    batched: type | None = None
    """Messages of this type come as a `Run`, which spares a call for each."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        super().__init__()
        mailbox.attach(self.ref)
        mailbox.put_first(self._sift_inbox())
        mailbox.notify()

    def _create_actor_inbox(self) -> Mailbox:  # type: ignore[override]
        return self._mailbox

    def _wait(self, timeout: float | None) -> bool:
        if self._mailbox.reader is not self.ref:
            raise Setback("Another actor has taken over its mailbox.")
        return self._mailbox.wait(timeout)

    def _take(self) -> list[Any]:
        items: list[Any] = []
        for kind, run in itertools.groupby(self._mailbox.take(), type):
            alike = tuple(run)
            items += [Run(alike)] if kind is self.batched else alike
        return items

    def _close_inbox(self, unread: Iterable[Any] = ()) -> None:
        if self._mailbox.reader is self.ref:
            self._mailbox.put_first(self._sift_inbox(unread))

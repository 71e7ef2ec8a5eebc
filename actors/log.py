"""Keeps the application's log handlers off the actors' threads.

A handler may block, or publish on the very bus that logs. So what an actor logs is handled on a
thread of its own, which ends when no record is left.
"""

import atexit
import contextlib
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TypeVar

from actors.model import Message
from actors.supervision._clock import monotonic
from actors.supervision._fork import after_fork, check_fork
from actors.supervision._threads import Thread, current_thread

MOST_WAITING = 10_000
"""How many records may wait for a blocked handler. Later ones are counted and dropped."""
_GRACE = 0.25
"""For how many seconds after the log thread starts an actor waits for its record to be handled.

So, unless a handler blocks, a line is written before its actor goes on, and is not lost if the
process then ends.
"""
_EXIT_FLUSH = 10.0
_WARN_EVERY = 10.0
_LIBRARIES = ("amqp.", "kombu.", "paho.", "proton.", "pykka.", "opentelemetry.", "urllib3.", "py.")
"""The loggers of the packages whose code runs on actors. Warnings are logged on `py.warnings`."""
DEFERRED = {"eventbus_deferred": True}
"""The `extra` of a record that is for the log thread, whichever thread logs it."""

log = logging.getLogger("eventbus")

T = TypeVar("T")


def log_event(
    level: int,
    event: Message | None,
    subscription: str | None,
    text: str,
    *values: object,
    error: BaseException | None = None,
) -> None:
    """Log a record with the attributes `event_id`, `topic`, `subscription` and `attempt`.

    An attribute that does not apply is None.
    """
    if not log.isEnabledFor(level):
        return
    file, line, function, _ = log.findCaller(stacklevel=2)
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    record = log.makeRecord(log.name, level, file, line, text, values, exc_info, function)
    # Not through `extra`, which raises if the application's record factory gives them defaults.
    vars(record).update(event_id=None, topic=None, subscription=subscription, attempt=None)
    if event is not None:
        attempt = None if subscription is None else event.attempt or 1
        vars(record).update(event_id=event.id, topic=event.topic, attempt=attempt)
    log.handle(record)


class WarningLimiter:
    """Logs at most one warning in 10 s for each subject. It may be called with a lock held."""

    def __init__(self) -> None:
        self._next: dict[str, float] = {}

    def warn(self, subject: str, text: str, *values: object) -> None:
        """Log a warning on the log thread, unless the subject has had one lately."""
        now = monotonic()
        if now >= self._next.get(subject, now):
            self._next[subject] = now + _WARN_EVERY
            log.warning(text, *values, extra=DEFERRED, stacklevel=2)


class _Deferral(logging.Filter):
    """Takes each record that an actor logs, and gives it to its logger again on the log thread."""

    def __init__(self) -> None:
        super().__init__()
        self.loggers_seen = 0
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # A finalizer may log while this thread holds it.
        self._records: deque[tuple[logging.LogRecord, Context]] = deque()
        self._dropped = 0
        self._grace_ends = 0.0
        self.thread: Thread | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        on_actor = isinstance(caller := current_thread(), Thread) and not caller.may_block
        if not (vars(record).pop("eventbus_deferred", False) or on_actor):
            return True
        with self._lock:
            if len(self._records) < MOST_WAITING:
                self._records.append((record, copy_context() if on_actor else Context()))
            else:
                self._dropped += 1
            if self.thread is None:
                self.thread = Thread(target=self._handle_all, name="eventbus-log", daemon=True)
                self._grace_ends = monotonic() + _GRACE
                try:
                    self.thread.start()
                except RuntimeError:  # Out of threads: that must be logged, even from here.
                    self.thread = None
                    self._records.pop()
                    return True
        flush(max(self._grace_ends - monotonic(), 0))
        return False

    def _handle_all(self) -> None:
        while True:
            with self._lock:
                records, self._records = self._records, deque()
                dropped, self._dropped = self._dropped, 0
                if not records:
                    self.thread = None
                    return
            for record, variables in records:
                variables.run(_guarded, logging.getLogger(record.name).handle, record)
            if dropped:
                _guarded(log.error, f"{dropped} records were dropped while a log handler blocked")


def _guarded(handle: Callable[[T], object], record: T) -> None:
    try:
        handle(record)
    except BaseException:  # The error of a log handler cannot be logged.
        with contextlib.suppress(Exception):  # stderr may be closed.
            traceback.print_exc()


def flush(timeout: float) -> None:
    """Wait until what the actors have logged is handled."""
    check_fork()
    if (thread := _deferral.thread) is not None:
        with contextlib.suppress(RuntimeError):  # It is this thread, or has yet to start.
            thread.join(timeout)


def in_log_handler() -> bool:
    """Whether the caller is a log handler, whose lock other threads may be waiting for."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is logging.Handler.handle.__code__ for frame, _ in frames)


def defer_libraries() -> None:
    """Defer to the log thread the loggers that libraries have made since the last call."""
    loggers = logging.root.manager.loggerDict
    if len(loggers) != _deferral.loggers_seen:
        _deferral.loggers_seen = len(loggers)
        for name in list(loggers):
            if f"{name}.".startswith(_LIBRARIES):
                _defer(logging.getLogger(name))


def _defer(logger: logging.Logger) -> None:
    if _deferral not in logger.filters:
        logger.filters.insert(0, _deferral)  # First, so that no other filter sees a record twice.


_deferral = _Deferral()
_defer(log)
_defer(logging.getLogger("actors"))
atexit.register(flush, _EXIT_FLUSH)
after_fork.append(_deferral.reset)

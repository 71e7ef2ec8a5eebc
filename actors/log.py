"""Keeps the application's log handlers off the actors' threads.

A handler may block, or publish on the very bus that logs. So what an actor logs is handled on a
thread of its own, which ends when no record is left.
"""

import atexit
import contextlib
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from actors.supervision._threads import Thread, current_thread

MOST_WAITING = 10_000
"""How many records may wait for a blocked handler. Later ones are counted and dropped."""
_GRACE = 0.25
"""How long after the thread starts an actor still waits for it. So, unless a handler blocks, a
line is written before its actor goes on, and is not lost if the process then ends."""
_EXIT_FLUSH = 10.0

log = logging.getLogger("eventbus")

T = TypeVar("T")


class _Deferral(logging.Filter):
    """Takes each record that an actor logs, and gives it to its logger again on the log thread."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._records: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self._grace_ends = 0.0
        self.thread: Thread | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if not isinstance(caller := current_thread(), Thread) or caller.may_block:
            return True
        with self._lock:
            if (thread := self.thread) is None:
                thread = Thread(target=self._handle_all, name="eventbus-log", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # Out of threads: that must be logged, even from here.
                    return True
                self.thread, self._grace_ends = thread, monotonic() + _GRACE
            if len(self._records) < MOST_WAITING:
                self._records.append(record)
            else:
                self._dropped += 1
        thread.join(max(self._grace_ends - monotonic(), 0))
        return False

    def _handle_all(self) -> None:
        while True:
            with self._lock:
                records, self._records = self._records, deque()
                dropped, self._dropped = self._dropped, 0
                if not records:
                    self.thread = None
                    return
            for record in records:
                _guarded(logging.getLogger(record.name).handle, record)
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
    if (thread := _deferral.thread) is not None and thread is not current_thread():
        thread.join(timeout)


_deferral = _Deferral()
for _logger in (log, logging.getLogger("actors")):
    _logger.filters.insert(0, _deferral)  # First, so that no other filter sees a record twice.
atexit.register(flush, _EXIT_FLUSH)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_deferral.reset)

"""Reads what a bus's queues hold when metrics are collected, and never holds a collection up."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from actors.ports import QueueInfo
from actors.supervision._clock import monotonic
from actors.supervision._threads import Thread
from eventbus._errors import BusError

log = logging.getLogger("eventbus")

_WAIT = 1.0
_KEPT_FOR = 120.0
"""The seconds for which the last reading is reported while the next has not finished."""


class Depth(NamedTuple):
    """One reading of the queues and delayed events. It leaves out what no broker has reported."""

    queues: Sequence[QueueInfo] = ()
    delayed: int | None = None


class DepthReader:
    """Asks the brokers on a thread of its own, one reading at a time. Thread-safe."""

    def __init__(self, read: Callable[[], Depth]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._thread: Thread | None = None
        self._deadline = 0.0
        self._last = Depth(), 0.0

    def begin(self) -> None:
        """Start a reading, unless one is under way."""
        with self._lock, contextlib.suppress(RuntimeError):  # No thread may start at exit.
            if self._thread is None or not self._thread.is_alive():
                thread = Thread(target=self._run, name="eventbus-depth", daemon=True)
                thread.start()
                self._thread, self._deadline = thread, monotonic() + _WAIT

    def latest(self) -> Depth:
        """The reading that is under way, if it ends soon after its start; or else the last one."""
        if (thread := self._thread) is not None:
            thread.join(max(self._deadline - monotonic(), 0))
        depth, at = self._last
        return depth if monotonic() - at < _KEPT_FOR else Depth()

    def _run(self) -> None:
        depth = Depth()
        try:
            depth = self._read()
        except BusError:
            pass  # The bus has stopped meanwhile.
        except Exception:
            log.exception("The depth of the queues could not be read")
        self._last = depth, monotonic()

"""Threads that can start while the program exits.

Python 3.12 starts no thread once the main one has ended, and a last flush needs some. There, a few
spare ones are kept, and each runs in turn the threads that could not start.
"""

import logging
import os
import sys
import threading
from queue import SimpleQueue

log = logging.getLogger("actors")

_SPARES = 12 if sys.version_info[:2] == (3, 12) else 0
_JOIN_TIMEOUT = 0.1


class Thread(threading.Thread):
    """Runs on a spare if Python refuses to start it at exit, and somebody has called `reserve`."""

    may_block = True
    """Whether it may run the application's code, log handlers included."""
    borrowed: threading.Event | None = None
    """Only for one that runs on a spare. It is set at the end."""

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError as error:
            if not _pool.spares or "interpreter shutdown" not in str(error):
                raise
            self.borrowed = threading.Event()
            _pool.waiting.put(self)

    def join(self, timeout: float | None = None) -> None:
        if self.borrowed is None:
            super().join(timeout)
        else:
            self.borrowed.wait(timeout)

    def is_alive(self) -> bool:
        return super().is_alive() if self.borrowed is None else not self.borrowed.is_set()


class _Spare(threading.Thread):
    def __init__(self, waiting: SimpleQueue[Thread | None]) -> None:
        super().__init__(name="Spare", daemon=True)
        self.running: Thread | None = None
        self._waiting = waiting

    def run(self) -> None:
        while (running := self._waiting.get()) is not None:
            self.running = running
            try:
                running.run()
            except Exception:
                log.exception("The thread %s failed", running.name)
            finally:
                if running.borrowed is not None:
                    running.borrowed.set()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.users: set[int] = set()
        self.spares: list[_Spare] = []
        self.waiting: SimpleQueue[Thread | None] = SimpleQueue()


_pool = _Pool()


def current_thread() -> threading.Thread:
    """As in `threading`, but on a spare it is the thread that the spare stands in for."""
    thread = threading.current_thread()
    return (thread.running or thread) if isinstance(thread, _Spare) else thread


def on_spare() -> bool:
    """Whether the caller holds a spare, for which others may be waiting."""
    return bool(_SPARES) and isinstance(threading.current_thread(), _Spare)


def reserve(user: object) -> None:
    """Keep spares until each user has called `release`."""
    with _pool.lock:
        _pool.users.add(id(user))
        while len(_pool.spares) < _SPARES:
            spare = _Spare(_pool.waiting)
            try:
                spare.start()
            except RuntimeError:  # The threads that are needed now will report it.
                return
            _pool.spares.append(spare)


def release(user: object) -> None:
    """Undo `reserve`."""
    with _pool.lock:
        _pool.users.discard(id(user))
        if _pool.users:
            return
        spares, waiting = _pool.spares, _pool.waiting
        _pool.spares, _pool.waiting = [], SimpleQueue()
    for _ in spares:
        waiting.put(None)
    for spare in spares:
        if spare is not threading.current_thread():
            spare.join(_JOIN_TIMEOUT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)

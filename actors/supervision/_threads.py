"""Threads, and the means to wait for them, that work at exit, under gevent and through Ctrl-C.

Python 3.12 starts no thread once the main one has ended, and a last flush needs some. There, a few
spare ones are kept, and each runs in turn the threads that could not start.
"""

from __future__ import annotations

import _queue
import logging
import queue
import sys
import threading
from contextvars import Context
from operator import attrgetter
from typing import Any

from actors.supervision._fork import after_fork

log = logging.getLogger("actors")

_SPARES = 12 if sys.version_info[:2] == (3, 12) else 0
_JOIN_TIMEOUT = 0.1


def uses_greenlets() -> bool:
    """Whether gevent has patched `threading`, so that a new thread is a greenlet."""
    return threading.get_ident.__module__ != "_thread"


def simple_queue() -> queue.SimpleQueue[Any]:
    """A `SimpleQueue` that suits the present kind of thread, however gevent has patched."""
    kind = queue._PySimpleQueue if uses_greenlets() else _queue.SimpleQueue  # type: ignore[attr-defined]
    return kind()


def release_if_held(*locks: Any) -> None:
    """After an interrupt, let go of these reentrant locks.

    Python can act on a signal between taking a lock and entering its `with` block: in any
    `__enter__` that is written in Python, and from 3.14 in all.
    """
    for lock in locks:
        while lock._is_owned():
            lock.release()


class Condition(threading.Condition):
    """A condition whose lock a `KeyboardInterrupt` leaves as it would leave a plain lock."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()  # The caller's `with` is about to release it.
            raise


class Lock:
    """A lock that may be held across a wait, even if it was made before gevent patched."""

    def __init__(self) -> None:
        self._locks: dict[bool, threading.Lock] = {}

    def acquire(self, timeout: float = -1) -> bool:
        """Take the lock. Returns False if `timeout` seconds pass first."""
        lock = self._locks.setdefault(uses_greenlets(), threading.Lock())
        if taken := lock.acquire(timeout=timeout):
            self._held = lock
        return taken

    def release(self) -> None:
        """Release the lock."""
        self._held.release()

    def locked(self) -> bool:
        """Whether any thread holds the lock."""
        return any(lock.locked() for lock in self._locks.copy().values())

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class Thread(threading.Thread):
    """A thread that runs on a spare if Python refuses to start it at exit, after a `reserve`."""

    may_block = True
    """Whether the thread may run the application's code, log handlers included."""
    _ended: threading.Event | None = None
    """Signals the end where `threading` cannot see it: on a spare, or as a greenlet."""

    if sys.version_info >= (3, 14):

        def __init__(self, **arguments: Any) -> None:
            # Free-threaded Python would copy the caller's context, which may be a handler's.
            super().__init__(context=Context(), **arguments)

    def start(self) -> None:
        if uses_greenlets():
            self._ended = threading.Event()
        try:
            super().start()
        except RuntimeError as error:
            if not _pool.spares or "interpreter shutdown" not in str(error):
                raise
            self._ended = threading.Event()
            _pool.waiting.put(self)

    def run(self) -> None:
        try:
            super().run()
        finally:
            if self._ended is not None:
                self._ended.set()

    def join(self, timeout: float | None = None) -> None:
        if self._ended is None:
            super().join(timeout)
        elif self is not current_thread():
            self._ended.wait(timeout)

    def is_alive(self) -> bool:
        return super().is_alive() if self._ended is None else not self._ended.is_set()


class _Spare(threading.Thread):
    def __init__(self, waiting: queue.SimpleQueue[Thread | None]) -> None:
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


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.users: set[int] = set()
        self.spares: list[_Spare] = []
        self.waiting: queue.SimpleQueue[Thread | None] = simple_queue()


_pool = _Pool()


def current_thread() -> threading.Thread:
    """As in `threading`, but on a spare it is the thread that the spare stands in for."""
    thread = threading.current_thread()
    return (thread.running or thread) if isinstance(thread, _Spare) else thread


def on_spare() -> bool:
    """Whether the caller runs on a spare thread, for which other threads may be waiting."""
    return bool(_SPARES) and isinstance(threading.current_thread(), _Spare)


def reserve(user: object) -> None:
    """Keep spare threads until each user has called `release`."""
    with _pool.lock:
        if not _pool.users:
            _pool.waiting = simple_queue()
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
        spares, waiting, _pool.spares = _pool.spares, _pool.waiting, []
    for _ in spares:
        waiting.put(None)
    for spare in spares:
        if spare is not threading.current_thread():
            spare.join(_JOIN_TIMEOUT)


after_fork.append(_pool.reset)

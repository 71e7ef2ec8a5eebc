"""A one-shot result that is cheap enough to make for every event, and how callers wait for one."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Final, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from actors.supervision._clock import monotonic

log = logging.getLogger("eventbus")

T = TypeVar("T")

SAFE: Final = True
POLL_INTERVAL = 1.0
"""The longest that a caller blocks at once. Python does not act on a signal that comes just
before a thread blocks, or that lands on another thread, until the main thread wakes."""

FREE_THREADED = "free-threading" in sys.version
"""With the GIL, threads switch only at calls and loops, so a test and an assignment are atomic."""

# Threads that race to set one of a promise's attributes agree on its value by `dict.setdefault`,
# which is atomic with or without the GIL. A lock could be left held by Ctrl-C, or by a fork.
_first_outcome: dict[Promise, Outcome] = {}
_first_callbacks: dict[Promise, list[Callable[[], object]]] = {}


class Failure(NamedTuple):
    """Why a message did not become safe."""

    kind: Literal["refused", "unroutable", "too_large", "expired", "lost", "store", "closed"]
    text: str
    unavailable: bool = False
    """Whether the fault is not the message's: its destination is missing, forbidden or full."""


Outcome: TypeAlias = Failure | Literal[True]


class Promise:
    """A result that is pending until it is resolved, once, as `SAFE` or with a `Failure`.

    It is the base of the public `Receipt`, so its members carry an underscore, and the functions
    of this module are its interface. Class-level defaults spare it an `__init__`.
    """

    _outcome: Outcome | None = None
    _callbacks: list[Callable[[], object]] | None = None
    _combined: Promise | None = None
    """With several brokers, the promise that this one is a share of."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _reserve_attributes(cls)


def _reserve_attributes(kind: type[Promise]) -> None:
    """Make room for every attribute in all instances of a class, so that none needs a `__dict__`.

    Python 3.11 corrupts memory when two threads each make a `__dict__` for the same object.
    """
    first = object.__new__(kind)
    for base in kind.__mro__:
        for name in getattr(base, "__annotations__", ()):
            setattr(first, name, None)


_reserve_attributes(Promise)


class ValuePromise(Promise, Generic[T]):
    """A promise that has a `value` once `fulfil` has resolved it."""

    value: T

    def fulfil(self, value: T) -> None:
        """Resolve the promise with a value."""
        self.value = value
        resolve(self)


class Deadline:
    """The moment at which a wait gives up. A timeout of infinity never comes."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._at = monotonic() + timeout

    def left(self) -> float:
        """The seconds that remain, in the range that locks accept."""
        return min(max(self._at - monotonic(), 0.0), 1e9)

    def expire(self) -> None:
        """End the wait from another thread. The waiter notices within `POLL_INTERVAL`."""
        self._at = -math.inf


def resolved() -> Promise:
    """A promise that is `SAFE` already."""
    promise = Promise()
    promise._outcome = SAFE
    return promise


def outcome(promise: Promise) -> Outcome | None:
    """The outcome of a promise, or None while it is pending."""
    return promise._outcome


def failure(promise: Promise) -> Failure | None:
    """Why a promise has failed, if it has."""
    return promise._outcome if isinstance(promise._outcome, Failure) else None


def resolve(promise: Promise, result: Outcome = SAFE) -> None:
    """Resolve a promise, if it is pending. Callbacks run on this thread, the newest first."""
    if promise._outcome is None:
        if FREE_THREADED:
            _set_outcome(promise, result)
        else:
            promise._outcome = result
        if promise._callbacks:
            _call_back(promise)


def resolve_deferred(pending: Sequence[Promise], result: Outcome) -> Callable[[], None]:
    """Resolve promises while the caller holds a lock. Returns a function to run their callbacks."""
    for promise in pending:
        if FREE_THREADED:
            _set_outcome(promise, result)
        elif promise._outcome is None:
            promise._outcome = result

    def call_back() -> None:
        for promise in pending:
            if promise._callbacks:
                _call_back(promise)

    return call_back


def when_resolved(promise: Promise, callback: Callable[[], object]) -> None:
    """Call back exactly once, on the resolving thread or at once. The callback must not block."""
    first = _first_callbacks.setdefault(promise, [])
    if promise._callbacks is None:
        promise._callbacks = first
    promise._callbacks.append(callback)
    _first_callbacks.pop(promise, None)
    if promise._outcome is not None:
        _call_back(promise)


def forget(promise: Promise, callback: Callable[[], object]) -> None:
    """Take back a callback that has not run."""
    with contextlib.suppress(ValueError):
        (promise._callbacks or []).remove(callback)


def wait(promise: Promise, timeout: float | Deadline | None) -> Outcome | None:
    """Block the calling thread until there is an outcome; None if the time runs out first."""
    if promise._outcome is None:
        if not isinstance(timeout, Deadline):
            timeout = Deadline(math.inf if timeout is None else timeout)
        latch = threading.Lock()
        latch.acquire()
        when_resolved(promise, latch.release)
        try:
            while (left := timeout.left()) and not latch.acquire(timeout=min(left, POLL_INTERVAL)):
                pass
        finally:
            forget(promise, latch.release)
    return promise._outcome


def wait_for_all(pending: Iterable[Promise], timeout: float | Deadline) -> Outcome | None:
    """Wait for each promise in turn. Returns `SAFE`, the first failure, or None at the timeout."""
    deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
    for promise in pending:
        if (result := wait(promise, deadline)) is not SAFE:
            return result
    return SAFE


def combine(whole: Promise, shares: Sequence[Promise], needed: int) -> None:
    """Resolve `whole` when `needed` of `shares` are safe, or when that can no longer happen."""

    def count() -> None:
        outcomes = [share._outcome for share in shares]
        failures = [result for result in outcomes if isinstance(result, Failure)]
        if outcomes.count(SAFE) >= needed:
            resolve(whole)
        elif len(shares) - len(failures) < needed:
            resolve(whole, failures[0])

    for share in shares:
        share._combined = whole
        when_resolved(share, count)


def is_safe_elsewhere(promise: Promise) -> bool:
    """Whether other brokers have already made this promise's event safe."""
    return promise._combined is not None and promise._combined._outcome is SAFE


def _set_outcome(promise: Promise, result: Outcome) -> None:
    first = _first_outcome.setdefault(promise, result)
    if promise._outcome is None:
        promise._outcome = first
    _first_outcome.pop(promise, None)


def _call_back(promise: Promise) -> None:
    # Two threads can be here at once; `pop` gives each callback to one of them.
    while promise._callbacks:
        try:
            callback = promise._callbacks.pop()
        except IndexError:
            return
        try:
            callback()
        except Exception:
            log.exception("A callback on a receipt failed")

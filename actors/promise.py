"""A one-shot result that is cheap enough to make for every event."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from time import monotonic
from typing import TYPE_CHECKING, Final, Literal

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.model import Failure

log = logging.getLogger("eventbus")

SAFE: Final = True
POLL_INTERVAL = 1.0
"""The longest that a caller blocks at once. Python does not act on a signal that comes just
before a thread blocks, or that lands on another thread, until the main thread wakes."""


class Promise:
    """Pending until `_outcome` is `SAFE` or a `Failure`.

    It is the base of the public `Receipt`, so its members carry an underscore, and the functions
    of this module are its interface. Class-level defaults spare it an `__init__`.
    """

    _outcome: Failure | Literal[True] | None = None
    _callbacks: list[Callable[[], object]] | None = None
    _whole: Promise | None = None
    """With several brokers, the promise that this one is a share of."""

    def __init_subclass__(cls) -> None:
        _reserve_attributes(cls)


def _reserve_attributes(kind: type[Promise]) -> None:
    """Have room for all of them in every instance, so that none ever needs a `__dict__`.

    Python 3.11 corrupts memory when two threads each make one for the same object.
    """
    first = object.__new__(kind)
    for base in kind.__mro__:
        for name in getattr(base, "__annotations__", ()):
            setattr(first, name, None)


_reserve_attributes(Promise)


def outcome(promise: Promise) -> Failure | Literal[True] | None:
    """What became of it, or None so far."""
    return promise._outcome


def resolve(promise: Promise, result: Failure | Literal[True] = SAFE) -> None:
    """Give it its outcome, unless it has one. Callbacks run on this thread."""
    if promise._outcome is None:
        promise._outcome = result
        if promise._callbacks:
            _fire(promise._callbacks)


def resolve_deferred(
    promises: Sequence[Promise], result: Failure | Literal[True]
) -> Callable[[], None]:
    """As `resolve` for each, for use under a lock: the returned function runs their callbacks."""

    def run_callbacks() -> None:
        for promise in promises:
            if promise._callbacks:
                _fire(promise._callbacks)

    for promise in promises:
        if promise._outcome is None:
            promise._outcome = result
    return run_callbacks


def when_resolved(promise: Promise, callback: Callable[[], object]) -> None:
    """Call back exactly once, on the resolving thread or at once. The callback must not block."""
    fresh: list[Callable[[], object]] = []
    # Threads do not switch within this line, so it needs no lock. `vars` would make a `__dict__`.
    callbacks = promise._callbacks = fresh if promise._callbacks is None else promise._callbacks
    callbacks.append(callback)
    if promise._outcome is not None:
        _fire(callbacks)


def forget(promise: Promise, callback: Callable[[], object]) -> None:
    """Take back a callback that has not run."""
    with contextlib.suppress(ValueError):
        (promise._callbacks or []).remove(callback)


def wait(promise: Promise, timeout: float | None) -> Failure | Literal[True] | None:
    """Block the calling thread until there is an outcome; None if `timeout` comes first."""
    if promise._outcome is None:
        latch = threading.Lock()
        latch.acquire()
        when_resolved(promise, latch.release)
        try:
            left = math.inf if timeout is None else timeout
            deadline = monotonic() + left
            while left > 0 and not latch.acquire(timeout=min(left, POLL_INTERVAL)):
                left = deadline - monotonic()
        finally:
            forget(promise, latch.release)
    return promise._outcome


def combine(whole: Promise, shares: Sequence[Promise], needed: int) -> None:
    """Resolve `whole` when `needed` of `shares` are safe, or when that can no longer happen."""

    def count() -> None:
        outcomes = [share._outcome for share in shares]
        failures = [result for result in outcomes if result is not None and result is not SAFE]
        if outcomes.count(SAFE) >= needed:
            resolve(whole)
        elif len(shares) - len(failures) < needed:
            resolve(whole, failures[0])

    for share in shares:
        share._whole = whole
        when_resolved(share, count)


def is_covered(promise: Promise) -> bool:
    """Whether other brokers have made its event safe."""
    return promise._whole is not None and promise._whole._outcome is SAFE


def _fire(callbacks: list[Callable[[], object]]) -> None:
    # Two threads can be here at once; `pop` gives each callback to one of them.
    while callbacks:
        try:
            callback = callbacks.pop()
        except IndexError:
            return
        try:
            callback()
        except Exception:
            log.exception("A callback on a receipt failed")

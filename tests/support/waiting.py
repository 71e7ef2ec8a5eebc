"""Waiting on a condition with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FROZEN = 2.0
"""A pause of milliseconds takes this long only if the process could not run."""


def wait_until(
    condition: Callable[[], T], timeout: float = 10, message: str | Callable[[], object] = ""
) -> T:
    """Return the first true value of `condition()`, or fail after `timeout` seconds.

    A callable `message`, such as `bus.status`, is evaluated at the moment of failure. Time in
    which the whole machine has stood still does not count.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        if time.monotonic() >= deadline:
            detail = message() if callable(message) else message
            raise AssertionError(f"Gave up after {timeout} s: {detail or f'still {value!r}'}")
        before = time.monotonic()
        time.sleep(pause)
        if (slept := time.monotonic() - before) > _FROZEN:
            deadline += slept
        pause = min(pause * 1.5, 0.05)
    return value

"""Waiting on a condition with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T], timeout: float = 10, message: str | Callable[[], object] = ""
) -> T:
    """Return the first true value of `condition()`, or fail after `timeout` seconds.

    A callable `message`, such as `bus.status`, is evaluated at the moment of failure.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        if time.monotonic() >= deadline:
            detail = message() if callable(message) else message
            raise AssertionError(f"Gave up after {timeout} s: {detail or f'still {value!r}'}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value

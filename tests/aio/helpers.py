"""Running a test that is a coroutine."""

import asyncio
import functools
import time

TIMEOUT = 20


def in_loop(test):
    @functools.wraps(test)
    def run(*given, **named):
        asyncio.run(asyncio.wait_for(test(*given, **named), 60))

    return run


async def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "Gave up waiting."
        await asyncio.sleep(0.002)

"""Keeps the server's asyncio loop from other greenlets.

Under gevent all threads are greenlets of one real thread, for which asyncio notes one running loop.
A handler that saw the server's could start no loop of its own, and Django would refuse its queries.
"""

import asyncio
import contextlib
import sys
from collections.abc import Iterator

from actors.supervision._threads import uses_greenlets


@contextlib.contextmanager
def private_loop() -> Iterator[None]:
    """During the block, this greenlet has a running loop of its own."""
    if not uses_greenlets():
        yield
        return
    greenlet = sys.modules["greenlet"]
    own, hidden = greenlet.getcurrent(), None

    def swap() -> None:
        nonlocal hidden
        visible = asyncio._get_running_loop()
        asyncio._set_running_loop(hidden)
        hidden = visible

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        if greenlets.count(own) == 1:
            swap()
        if earlier is not None:
            earlier(event, greenlets)

    earlier = greenlet.settrace(on_switch)
    swap()
    try:
        yield
    finally:
        swap()
        own = None
        if greenlet.gettrace() is on_switch:
            greenlet.settrace(earlier)

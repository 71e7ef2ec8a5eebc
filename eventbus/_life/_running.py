"""`Bus.run`: the only code that touches signals."""

from __future__ import annotations

import contextlib
import signal
import threading
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from actors.promise import POLL_INTERVAL
from eventbus._errors import BusError, Closed

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus._life._engine import Engine

T = TypeVar("T")


def next_from(queue: SimpleQueue[T]) -> T:
    """Wait in spells, since a signal that lands on another thread does not wake this one."""
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=POLL_INTERVAL)


def run(engine: Engine, stop: Callable[[], None]) -> None:
    """Start, block until a signal comes or the bus ends by itself, then stop."""
    if threading.current_thread() is not threading.main_thread():
        raise BusError("run() needs the main thread for signals. Here, use start() and stop().")
    alarm: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.

    def notify(*_: object) -> None:
        alarm.put(None)

    before = {number: signal.signal(number, notify) for number in (signal.SIGTERM, signal.SIGINT)}
    engine.on_stopping.append(notify)
    engine.on_stopped.append(notify)
    try:
        engine.start()
        runtime = engine.runtime
        next_from(alarm)
    finally:
        # From here on, a second signal does what it would have done without the bus.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        engine.on_stopping.remove(notify)
        engine.on_stopped.remove(notify)
    stop()
    if runtime is not None and runtime.health.fatal:
        raise Closed(runtime.health.fatal)

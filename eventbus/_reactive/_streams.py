"""Events that a reader pulls, on its own thread."""

from __future__ import annotations

import threading
import weakref
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from actors.runtime import left
from eventbus._checks import seconds
from eventbus._errors import Closed
from eventbus._reactive._tap import StreamExecutor, options_for

if TYPE_CHECKING:
    from eventbus._core import Core
    from eventbus._event import Event

_UNFIT = ("workers", "processes", "timeout", "batch")


class Reading:
    """What plain and async streams have in common."""

    def __init__(self, core: Core, address: object, options: dict[str, Any]) -> None:
        checked = options_for("A stream", options, _UNFIT, "its reader makes the calls")
        self._executor = executor = StreamExecutor(core, address, checked)
        # `for event in bus.stream(...)` has no block to end. A collection can happen under any
        # lock, so the closing is left to another thread.
        weakref.finalize(self, _close_elsewhere, executor).atexit = False

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._executor.subscription.name

    def _silence(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"No event came to {self.name!r} within {timeout:g} s.")

    def _end(self) -> Closed:
        return Closed(f"The stream {self.name!r} has ended: it was closed, or the bus stopped.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Stream(Reading):
    """An iterator of events and a context manager, subscribed from the moment it is made.

    An event is acked when the next is asked for, or the block ends cleanly. It has one reader.
    """

    def wait_ready(self, timeout: float | None = None) -> None:
        """Until it receives on every broker. Raises `NotReady`, naming the cause."""
        self._executor.subscription.wait_ready(timeout)

    def get(self, timeout: float | None = None) -> Event[Any]:
        """The next event. Raises `TimeoutError` if none comes, and `Closed` after the last."""
        if (event := self._next(timeout)) is None:
            raise self._end()
        return event

    def close(self) -> None:
        """Ack the last event that was read, and return the rest. Iteration ends."""
        self._executor.shut(None).unsubscribe()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event[Any]:
        if (event := self._next(None)) is None:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._executor.shut(error).unsubscribe()

    def _next(self, timeout: float | None) -> Event[Any] | None:
        executor, deadline = self._executor, monotonic() + seconds(timeout)
        with executor.changed:
            while (event := executor.poll()) is None and not executor.ended:
                if monotonic() >= deadline:
                    raise self._silence(timeout)
                executor.waiting.append(executor.changed.notify_all)
                try:
                    executor.changed.wait(left(deadline))
                finally:
                    executor.awake(executor.changed.notify_all)
            return event


def _close_elsewhere(executor: StreamExecutor) -> None:
    if not executor.ended:
        threading.Thread(target=executor.abandon, name="eventbus-stream", daemon=True).start()

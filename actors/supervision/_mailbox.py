"""An inbox that can wait with a deadline, and can let its actor's thread go."""

from __future__ import annotations

import threading
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable


class Mailbox:
    """What pykka asks of an inbox (`put`, `get`, `empty`), and what our loop needs besides."""

    def __init__(self) -> None:
        self._items: SimpleQueue[Any] = SimpleQueue()
        self._resume: Callable[[], None] | None = None
        self._stuck: Callable[[], None] | None = None
        self._awaits_retry = False
        # Reentrant, since a signal handler or a finaliser may tell while this thread holds it.
        self._lock = threading.RLock()
        self.notify: Callable[[], None] | None = None
        """Called after each `put`, for an actor that waits on something else as well."""

    def put(self, item: Any, /) -> None:
        """Add an item, and give the actor a thread if it has none."""
        self._items.put(item)
        if self._resume is not None:
            self._rouse()
        elif (notify := self.notify) is not None:
            notify()

    def get(self) -> Any:
        """Wait for the next item."""
        return self._items.get()

    def empty(self) -> bool:
        """Whether nothing waits."""
        return self._items.empty()

    def take(self, timeout: float | None) -> list[Any]:
        """Wait for an item, then take all that are there."""
        items = self._items
        try:
            taken = [items.get(timeout is None or timeout > 0, timeout or None)]
        except Empty:
            return []
        taken.extend([items.get() for _ in range(items.qsize())])
        return taken

    def park(self, resume: Callable[[], None], stuck: Callable[[], None] | None = None) -> None:
        """The calling thread leaves. The next item calls `resume`, on its sender's thread.

        If that finds no thread to start, `stuck` is called, and must see that `retry` is.
        """
        self._stuck, self._resume = stuck, resume
        if not self._items.empty():
            self._rouse()

    def retry(self) -> None:
        """See `park`. From any thread."""
        self._awaits_retry = False
        if not self._items.empty():
            self._rouse()

    def _rouse(self) -> None:
        with self._lock:
            resume, self._resume = self._resume, None
        if resume is not None:
            try:
                resume()
            except RuntimeError:
                self._resume = resume
                if (stuck := self._stuck) is not None and not self._awaits_retry:
                    self._awaits_retry = True
                    stuck()

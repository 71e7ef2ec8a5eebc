"""An actor's inbox. It can wait with a deadline, let its actor's thread go, and outlive it."""

import threading
from collections import deque
from collections.abc import Callable, Reversible
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from actors.supervision._threads import simple_queue

T = TypeVar("T")


def get_within(queue: "SimpleQueue[T]", timeout: float | None) -> T:
    """As `queue.get(timeout=timeout)`, but sure to end. Raises `Empty`."""
    try:
        # In Python 3.11, a `get` blocks for ever if its timeout runs out while it takes a lock
        # that an earlier `put` left free. One that does not block takes that lock first.
        return queue.get(block=timeout is None)
    except Empty:
        pass
    return queue.get(timeout=timeout)


class Mailbox:
    """The messages for one actor, in order. Its reader is woken once for all that gather.

    Any thread may add to it. A wake-up is a token in a queue, which the reader removes before it
    takes the messages; so a sender that still finds a token there need not add another.
    """

    def __init__(self) -> None:
        self._items: deque[Any] = deque()
        self._wakeups: SimpleQueue[None] = simple_queue()
        self.failed_retries = 0
        """How often in a row `retry` has found no thread for a hibernating reader."""
        self._serving = False
        self._resume: Callable[[], None] | None = None
        self._no_thread: Callable[[], None] | None = None
        self._awaits_retry = False
        # Reentrant, since a signal handler or a finaliser may send while this thread holds it.
        self._lock = threading.RLock()
        self.append: Callable[[Any], None] = self._items.append
        """Adds a message without waking the reader, for a sender that will `put` another soon."""
        self.on_notify: Callable[[], None] | None = None
        """Called with each wake-up, for a reader that waits on something else as well."""
        self.reader: object = None
        """The newest actor to read the mailbox. An earlier one, given up as stuck, must stop."""

    def __len__(self) -> int:
        return len(self._items)

    @property
    def busy(self) -> bool:
        """Whether a message waits, or the reader has not finished with those that it took."""
        return bool(self._items) or self._serving

    @property
    def hibernating(self) -> bool:
        """Whether the reader has given up its thread."""
        return self._resume is not None

    def put(self, item: Any, /) -> None:
        """Add a message, and wake the reader."""
        self._items.append(item)
        if self._wakeups.empty() or self._resume is not None:
            self.notify()

    def wake(self) -> None:
        """Wake the reader for what was added with `append`."""
        if self._wakeups.empty() or self._resume is not None:
            self.notify()

    def notify(self) -> None:
        """Give the reader a turn, and a thread if it has none."""
        self._wakeups.put(None)
        if self._resume is not None:
            self._resume_reader()
        elif (on_notify := self.on_notify) is not None:
            on_notify()

    def attach(self, reader: object) -> None:
        """Set a new reader, which is a greenlet if gevent patched after the mailbox was made."""
        self.reader = reader
        if type(wakeups := simple_queue()) is not type(self._wakeups):
            self._wakeups = wakeups

    def put_first(self, items: Reversible[Any]) -> None:
        """Put messages ahead of all others, for the next reader."""
        self._items.extendleft(reversed(items))

    def empty(self) -> bool:
        """Whether no message waits."""
        return not self._items

    def peek(self) -> deque[Any]:
        """A copy of the messages that wait."""
        return self._items.copy()

    def wait(self, timeout: float | None) -> bool:
        """Block the reader until it is notified. Returns False if the time runs out first."""
        self._serving = False
        if timeout == 0 and self._wakeups.empty():
            return False
        try:
            get_within(self._wakeups, timeout)
        except Empty:
            return False
        while not self._wakeups.empty():
            self._wakeups.get()
        return True

    def take(self) -> list[Any]:
        """Remove and return all the messages that wait."""
        self._serving = True
        return list(map(deque.popleft, repeat(self._items, len(self._items))))

    def hibernate(
        self, resume: Callable[[], None], no_thread: Callable[[], None] | None = None
    ) -> None:
        """Let the reader's thread end. The next wake-up calls `resume`, on its sender's thread.

        If `resume` can start no thread, `no_thread` is called, and must arrange a call of `retry`.
        """
        self._no_thread, self._resume = no_thread, resume
        if not self._wakeups.empty():
            self._resume_reader()

    def retry(self) -> None:
        """Try again to give a hibernating reader a thread."""
        self._awaits_retry = False
        self._resume_reader()
        self.failed_retries = self.failed_retries + 1 if self._awaits_retry else 0

    def _resume_reader(self) -> None:
        with self._lock:
            resume, self._resume = self._resume, None
        if resume is not None:
            try:
                resume()
            except RuntimeError:
                self._resume = resume
                if (no_thread := self._no_thread) is not None and not self._awaits_retry:
                    self._awaits_retry = True
                    no_thread()

"""The publish buffer: where callers hand over events for a remote broker, and wait for room."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from actors import promise as promises
from actors.messages import Committed, Flush, Hold, Release, Shed
from actors.model import Outgoing, QueueSpec
from actors.ports import EVENT_BYTES, UNBOUNDED, Producer
from actors.promise import Failure, Promise
from actors.publisher.backlog import Backlog
from actors.store import QueueStatistics, StoreClient
from actors.supervision._actor import Run
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox
from actors.supervision._threads import Condition, release_if_held

_STORE_POLL = 0.05
_LEAST_BYTES = 10_000 * EVENT_BYTES
"""The lowest bound in bytes, so that a `max_pending` below the default does not lower it."""
_COMMIT_BYTES = 8 << 20
"""How much may be on its way to the store, which makes copies of what it writes."""


class CopyPromise(Promise):
    """The promise of a forwarded copy. An unsent copy is not lost, as its source still has it."""

    shares: "dict[str, CopyPromise] | None" = None
    """With several brokers, the promise for each broker that was given the copy."""


class PublishBuffer(Producer):
    """The `Producer` of a remote broker: the publisher actor's mailbox, with a bound on it.

    An event is in the mailbox, then in the actor's hands for a moment, then in the backlog. Only
    the actor changes the backlog, until `close`.
    """

    def __init__(
        self, broker: str, limit: int, dead_letter: Callable[[str, Outgoing, Failure], Promise]
    ) -> None:
        self.broker = broker
        self.stored_queue = f"out:{broker}"
        self.limit = limit
        self._byte_limit = max(limit * EVENT_BYTES, _LEAST_BYTES)
        self.dead_letter = dead_letter
        """Keeps an event that the broker refused after the store had called it safe."""
        self.store: StoreClient | None = None
        self.mailbox = Mailbox()
        self._moving = threading.RLock()
        """Held while events move from one place to the next, so that each is counted once."""
        self._room = Condition()
        self._waiters = 0
        self._closed: Failure | None = None
        self._reset(QueueStatistics())

    def _reset(self, statistics: QueueStatistics) -> None:
        self.backlog = Backlog(statistics, self.limit)
        self.down = False
        self._held = 0
        """How many events take up room outside the mailbox."""
        self._held_bytes = 0
        self._queued_bytes = 0
        """The size of the large bodies in the mailbox; `_held_bytes` is that of those outside it.

        Threads that race may miscount, but the actor sets both anew in every turn.
        """
        self._taken: list[Sequence[Outgoing]] = []
        """The runs of events that have left the mailbox, and are not yet in the backlog."""
        self._claims: deque[int] = deque()

    @property
    def pending(self) -> int:
        with self._moving:
            queued = len(_events(self.mailbox.peek())) + sum(map(len, self._taken))
            return queued + len(self.backlog.entries) + self.backlog.spilled

    def in_memory(self) -> list[Outgoing]:
        """The pending events, less those that are only in the store."""
        with self._moving:
            taken = (one for run in self._taken for one in run)
            return [*_events(self.mailbox.peek()), *taken, *self.backlog.entries.copy().values()]

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        if len(self.mailbox) + self._held >= self.limit + reserve:
            return False
        size = len(outgoing.message.body)
        if size > EVENT_BYTES and not self._has_bytes(reserve):
            return False
        if outgoing.spool and self.store is not None:
            if not self._store_has_room(self.store, size, reserve):
                return False
            # Python acts on a signal only at a call, so none can part a claim from its event.
            claims = self._claims
            claims += (self.store.claim(size),)
        if size > EVENT_BYTES:
            self._queued_bytes += size
        self.mailbox.append(outgoing)
        self.mailbox.wake()
        if self._closed is not None:
            self._fail_late(self._closed)
        return True

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        deadline = monotonic() + timeout
        store, size = self.store if outgoing.spool else None, len(outgoing.message.body)
        with self._room:
            self._waiters += 1
            try:
                while self._closed is None:
                    stored = store is None or self._store_has_room(store, size, reserve)
                    fits = size <= EVENT_BYTES or self._has_bytes(reserve)
                    if stored and fits and len(self.mailbox) + self._held < self.limit + reserve:
                        break
                    if (left := deadline - monotonic()) <= 0:
                        return False
                    self._room.wait(left if stored else min(left, _STORE_POLL))
            finally:
                self._waiters -= 1
        return True

    def waits_for_store(self, outgoing: Outgoing) -> bool:
        store = self.store if outgoing.spool else None
        return store is not None and not store.has_room(len(outgoing.message.body))

    def flush(self, promise: Promise, *, final: bool = False) -> None:
        self.mailbox.put(Flush(promise, final))
        if self._closed is not None:
            self._fail_late(self._closed)

    def expect(self, key: str, queue: QueueSpec, /) -> None:
        self.mailbox.put(Hold(key, first=True))

    def admit(self, key: str) -> None:
        self.mailbox.put(Release(key, for_good=False))

    def hold(self, key: str) -> None:
        self.mailbox.put(Hold(key, first=False))

    def forget(self, key: str) -> None:
        self.mailbox.put(Release(key, for_good=True))

    def shed(self) -> None:
        self.mailbox.put(Shed())

    def recover(self) -> None:
        release_if_held(self._room, self._moving)
        self.mailbox.notify()

    def open(self, store: StoreClient | None, /) -> None:
        stored = store.inventory.statistics if store else {}
        holds = [item for item in self.mailbox.take() if type(item) is Hold and item.first]
        self.store = store
        self._reset(stored.get(self.stored_queue, QueueStatistics()))
        self.mailbox.put_first(holds)
        self._closed = None

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        with self._moving:  # A late publisher must not take away what we have to report.
            self._closed, unread = failure, self.mailbox.take()
        backlog = self.backlog
        for item in unread:
            if type(item) is Committed and item.failure is None:
                for entry in backlog.committed(saved=True, keep_mandatory=False):
                    promises.resolve(entry.promise)
            elif type(item) is Committed:
                break
        self._reset(QueueStatistics(backlog.spilled + len(backlog.stored)))
        unsent = backlog.unsafe() + [one for one in _events(unread) if one.message.persist]
        for seq, entry in list(backlog.entries.items()):
            promises.resolve(entry.promise, promises.SAFE if seq in backlog.stored else failure)
        _fail([*(flush for _, flush in backlog.flushes), *unread], failure)
        self.update_room()
        return unsent

    def take(self, take: Callable[[], list[Any]]) -> list[Any]:
        """For the actor: empty the mailbox with `take`, without its events losing their room."""
        with self._moving:
            self._held += len(self.mailbox)
            self._held_bytes += self._queued_bytes
            self._queued_bytes = 0
            items = take()
            self._taken = [item.messages for item in items if type(item) is Run]
        return items

    def enter_backlog(self, batch: Sequence[Outgoing]) -> range:
        """For the actor: add taken events to the backlog. Returns what `Backlog.accept` does."""
        with self._moving:
            del self._taken[:1]
            return self.backlog.accept(batch, commit=self.store is not None)

    def update_room(self) -> None:
        """For the actor: note how much room the backlog takes now, and wake those who wait."""
        self._held, self._held_bytes = self.backlog.held, self.backlog.held_bytes
        if self._waiters:
            with self._room:
                self._room.notify_all()

    def take_claim(self) -> int:
        """For the actor: how much of the store has been claimed since the last call."""
        return sum(self._claims.popleft() for _ in range(len(self._claims)))

    def _has_bytes(self, reserve: int) -> bool:
        return self._queued_bytes + self._held_bytes < self._byte_limit + reserve * EVENT_BYTES

    def _store_has_room(self, store: StoreClient, size: int, reserve: int) -> bool:
        if store.claimed >= _COMMIT_BYTES + reserve * EVENT_BYTES and self._unsaved():
            return False
        if store.has_room(size) or reserve >= UNBOUNDED:
            return True
        queued = self._unsaved() + len(self.backlog.stored) + self.backlog.spilled
        return reserve > 0 and store.has_room_for_handler(size, queued)

    def _unsaved(self) -> int:
        return len(self.mailbox) + self._held

    def _fail_late(self, failure: Failure) -> None:
        with self._moving:
            items = self.mailbox.take()
        _fail(items, failure)


def _events(items: Iterable[Any]) -> list[Outgoing]:
    """The events among a mailbox's messages. An actor that has ended leaves some in a `Run`."""
    events: list[Outgoing] = []
    for item in items:
        if type(item) is Outgoing:
            events.append(item)
        elif type(item) is Run:
            events += item.messages
    return events


def _fail(items: Sequence[Any], failure: Failure) -> None:
    waiting: list[Any] = [*_events(items), *(item for item in items if type(item) is Flush)]
    for item in waiting:
        promises.resolve(item.promise, failure)

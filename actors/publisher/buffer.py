"""The way into a publisher actor: publishers wait here, on their own threads, when there is no
room.
"""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors import promise as promises
from actors.mailbox import SharedMailbox
from actors.messages import Committed, Down, Flush, Hold, Release, Shed
from actors.model import Failure, Outgoing, QueueSpec
from actors.ports import UNBOUNDED, QueueStatistics
from actors.publisher.backlog import Backlog, Gap

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from actors.ports import StoreClient
    from actors.promise import Promise

_STORE_POLL = 0.05


class PublishBuffer(SharedMailbox):
    """An `Producer`, and all that the publisher actor must not forget when it is restarted."""

    def __init__(
        self, broker: str, limit: int, dead_letter: Callable[[str, Outgoing, Failure], Promise]
    ) -> None:
        super().__init__()
        self.broker = broker
        self.stored_queue = f"out:{broker}"
        self.limit = limit
        self.dead_letter = dead_letter
        """Keeps an event that the broker refused after the store had called it safe."""
        self.store: StoreClient | None = None
        self.counting = threading.RLock()
        """Held for the moment in which events move from the mailbox to the backlog."""
        self._room = threading.Condition()
        self._waiters = 0
        self._closed: Failure | None = None
        self._reset(QueueStatistics())

    def _reset(self, statistics: QueueStatistics) -> None:
        self.backlog = Backlog(statistics, self.limit)
        self.held = 0
        self.taken = 0
        """How many events have left the mailbox, and are not yet in the backlog."""
        self.flushes: list[tuple[int, Flush]] = []
        self.fetching: Gap | None = None
        self.down = False
        self._claims: deque[int] = deque()

    @property
    def pending(self) -> int:
        """See `Producer.pending`."""
        with self.counting:
            queued = _events(self.items.copy()) + self.taken
            return queued + len(self.backlog.entries) + self.backlog.spilled

    def take(self) -> list[Any]:
        """See `SharedMailbox.take`. Events are never counted in neither place."""
        with self.counting:
            self._notified, count, pop = False, len(self.items), self.items.popleft
            self.held += count
            items = [pop() for _ in range(count)]
            self.taken = _events(items)
        return items

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        """See `Producer.put`."""
        if len(self.items) + self.held >= self.limit + reserve:
            return False
        if outgoing.spool and self.store is not None:
            size = len(outgoing.message.body)
            if reserve < UNBOUNDED and not self.store.has_room(size):
                return False
            self._claims.append(self.store.claim(size))
        self.items.append(outgoing)
        if self._closed is not None:
            self._turn_away(self._closed)
        elif not self._notified:
            self.notify()
        return True

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        """See `Producer.wait_for_room`."""
        deadline = monotonic() + timeout
        store = self.store if outgoing.spool else None
        with self._room:
            self._waiters += 1
            try:
                while self._closed is None:
                    stored = store is None or store.has_room(len(outgoing.message.body))
                    if stored and len(self.items) + self.held < self.limit + reserve:
                        break
                    if (left := deadline - monotonic()) <= 0:
                        return False
                    self._room.wait(left if stored else min(left, _STORE_POLL))
            finally:
                self._waiters -= 1
        return True

    def flush(self, promise: Promise, *, final: bool = False) -> None:
        """See `Producer.flush` and `Flush.final`."""
        self.post(Flush(promise, final))
        if self._closed is not None:
            self._turn_away(self._closed)

    def expect(self, key: str, queue: QueueSpec) -> None:
        """See `Producer.expect`."""
        self.post(Hold(key, first=True))

    def admit(self, key: str) -> None:
        """See `Producer.admit`."""
        self.post(Release(key, for_good=False))

    def forget(self, key: str) -> None:
        """See `Producer.forget`."""
        self.post(Release(key, for_good=True))

    def hold(self, key: str) -> None:
        """An expected source has to be bound again."""
        self.post(Hold(key, first=False))

    def shed(self) -> None:
        """See `Shed`."""
        self.post(Shed())

    def lost_broker(self) -> None:
        """See `Down`."""
        self.post(Down())

    def open(self, store: StoreClient | None) -> None:
        """See `Producer.open`."""
        self.store = store
        holds = [item for item in self.take() if type(item) is Hold and item.first]
        self._reset(
            store.inventory.statistics.get(self.stored_queue, QueueStatistics())
            if store
            else QueueStatistics()
        )
        self.items.extend(holds)
        self._closed = None

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        """See `Producer.close`. The publisher actor has ended, so its state is ours to read."""
        with self.counting:  # A late publisher must not take away what we have to report.
            self._closed, late = failure, self.take()
        backlog, flushes = self.backlog, self.flushes
        for item in late:
            if type(item) is Committed and item.failure is None:
                for entry in backlog.committed(saved=True, keep_mandatory=False):
                    promises.resolve(entry.promise)
            elif type(item) is Committed:
                break
        self._reset(QueueStatistics(backlog.spilled + len(backlog.stored)))
        unsent = backlog.unsafe()
        for seq, entry in list(backlog.entries.items()):
            promises.resolve(entry.promise, promises.SAFE if seq in backlog.stored else failure)
        for _, flush in flushes:
            promises.resolve(flush.promise, failure)
        _fail(late, failure)
        unsent.extend(item for item in late if type(item) is Outgoing and item.message.persist)
        self.count(0)
        return unsent

    def count(self, held: int) -> None:
        """The publisher actor says how many events it has in memory alone."""
        self.held = held
        if self._waiters:
            with self._room:
                self._room.notify_all()

    def take_claim(self) -> int:
        """How much of the store has been claimed since the last call."""
        return sum(self._claims.popleft() for _ in range(len(self._claims)))

    def _turn_away(self, failure: Failure) -> None:
        with self.counting:
            items = super().take()
        _fail(items, failure)


def _events(items: Iterable[object]) -> int:
    return list(map(type, items)).count(Outgoing)


def _fail(items: Iterable[Any], failure: Failure) -> None:
    for item in items:
        if type(item) in (Outgoing, Flush):
            promises.resolve(item.promise, failure)

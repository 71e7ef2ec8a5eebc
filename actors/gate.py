"""The way into an Outbox: publishers wait here, on their own threads, when there is no room."""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors import ticket as tickets
from actors.backlog import Backlog, Gap
from actors.messages import Committed, Down, Flush, Hold, Release, Shed
from actors.ports import UNBOUNDED, Stock
from actors.tray import Tray
from actors.values import Failure, Outgoing, Source

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from actors.ports import Shelves
    from actors.ticket import Ticket

_STORE_POLL = 0.05


class Gate(Tray):
    """An `Inlet`, and all that the Outbox must not forget when it is restarted."""

    def __init__(
        self, link: str, limit: int, bury: Callable[[str, Outgoing, Failure], Ticket]
    ) -> None:
        super().__init__()
        self.link = link
        self.shelf = f"out:{link}"
        self.limit = limit
        self.bury = bury
        """Keeps an event that the broker refused after the store had called it safe."""
        self.shelves: Shelves | None = None
        self.counting = threading.RLock()
        """Held for the moment in which events move from the tray to the backlog."""
        self._room = threading.Condition()
        self._waiters = 0
        self._closed: Failure | None = None
        self._reset(Stock())

    def _reset(self, stock: Stock) -> None:
        self.backlog = Backlog(stock, self.limit)
        self.held = 0
        self.taken = 0
        """How many events have left the tray, and are not yet in the backlog."""
        self.flushes: list[tuple[int, Flush]] = []
        self.fetching: Gap | None = None
        self.down = False
        self._claims: deque[int] = deque()

    @property
    def pending(self) -> int:
        """See `Inlet.pending`."""
        with self.counting:
            queued = _events(self.items.copy()) + self.taken
            return queued + len(self.backlog.entries) + self.backlog.spilled

    def take(self) -> list[Any]:
        """See `Tray.take`. Events are never counted in neither place."""
        with self.counting:
            self._rung, count, pop = False, len(self.items), self.items.popleft
            self.held += count
            items = [pop() for _ in range(count)]
            self.taken = _events(items)
        return items

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        """See `Inlet.put`."""
        if len(self.items) + self.held >= self.limit + reserve:
            return False
        if outgoing.spool and self.shelves is not None:
            size = len(outgoing.message.body)
            if reserve < UNBOUNDED and not self.shelves.has_room(size):
                return False
            self._claims.append(self.shelves.claim(size))
        self.items.append(outgoing)
        if self._closed is not None:
            self._turn_away(self._closed)
        elif not self._rung:
            self.ring()
        return True

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        """See `Inlet.wait_for_room`."""
        deadline = monotonic() + timeout
        shelves = self.shelves if outgoing.spool else None
        with self._room:
            self._waiters += 1
            try:
                while self._closed is None:
                    stored = shelves is None or shelves.has_room(len(outgoing.message.body))
                    if stored and len(self.items) + self.held < self.limit + reserve:
                        break
                    if (left := deadline - monotonic()) <= 0:
                        return False
                    self._room.wait(left if stored else min(left, _STORE_POLL))
            finally:
                self._waiters -= 1
        return True

    def flush(self, ticket: Ticket, *, final: bool = False) -> None:
        """See `Inlet.flush` and `Flush.final`."""
        self.post(Flush(ticket, final))
        if self._closed is not None:
            self._turn_away(self._closed)

    def expect(self, key: str, source: Source) -> None:
        """See `Inlet.expect`."""
        self.post(Hold(key, first=True))

    def admit(self, key: str) -> None:
        """See `Inlet.admit`."""
        self.post(Release(key, for_good=False))

    def forget(self, key: str) -> None:
        """See `Inlet.forget`."""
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

    def open(self, shelves: Shelves | None) -> None:
        """See `Inlet.open`."""
        self.shelves = shelves
        holds = [item for item in self.take() if type(item) is Hold and item.first]
        self._reset(shelves.inventory.shelves.get(self.shelf, Stock()) if shelves else Stock())
        self.items.extend(holds)
        self._closed = None

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        """See `Inlet.close`. The Outbox has ended, so its state is ours to read."""
        with self.counting:  # A late publisher must not take away what we have to report.
            self._closed, late = failure, self.take()
        backlog, flushes = self.backlog, self.flushes
        for item in late:
            if type(item) is Committed and item.failure is None:
                for entry in backlog.committed(saved=True, keep_mandatory=False):
                    tickets.resolve(entry.ticket)
            elif type(item) is Committed:
                break
        self._reset(Stock(backlog.spilled + len(backlog.stored)))
        unsent = backlog.unsafe()
        for seq, entry in list(backlog.entries.items()):
            tickets.resolve(entry.ticket, tickets.SAFE if seq in backlog.stored else failure)
        for _, flush in flushes:
            tickets.resolve(flush.ticket, failure)
        _fail(late, failure)
        unsent.extend(item for item in late if type(item) is Outgoing and item.message.persist)
        self.count(0)
        return unsent

    def count(self, held: int) -> None:
        """The Outbox says how many events it has in memory alone."""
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
            tickets.resolve(item.ticket, failure)

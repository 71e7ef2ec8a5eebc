"""A queue: its limits, its overflow, and its way to its dead letters."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from actors.headers import as_dead
from actors.model import DeadLetterCause, QueueSpec
from actors.ports import UNBOUNDED, QueueStatistics
from eventbus.transports.memory._backlog import MemoryBacklog, Parking, StoredQueue, weight

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from actors.model import Message
    from eventbus.transports.memory._backlog import Entry
    from eventbus.transports.memory._consumer import MemoryConsumer
    from eventbus.transports.memory._journal import Journal, Monitor

DEFAULT_LIMIT = 10_000
LIVE, DEAD, RETRY = "queue:", "dead:", "retry:"
"""What the names of stored queues start with. They are in store files, so they never change."""


class MemoryQueue:
    """Used only under the monitor's lock."""

    def __init__(self, monitor: Monitor, spec: QueueSpec) -> None:
        self.spec = spec
        """Its bindings and limits. With `dead`, this is the queue of a source's dead letters."""
        self.stored_name = (DEAD if spec.dead else LIVE) + spec.name
        backlog = MemoryBacklog()
        self.backlog: MemoryBacklog | StoredQueue = backlog
        self.fresh = backlog.fresh
        self.shortcut = 0
        """While `fresh` is shorter than this, appending to it is all that `add` would do."""
        self.noticed = False
        """The driver will come back to it without being told of more events."""
        self.satisfies: QueueSpec | None = None
        """A source that has been declared on it as it now is, and need not be again."""
        self.durable = False
        self.removed = False
        self.parking = Parking(RETRY + self.stored_name, monitor, self.add)
        self.dead: MemoryQueue | None = None
        if spec.dedicated and not spec.dead:
            self.dead = MemoryQueue(monitor, QueueSpec(spec.kind, spec.name, dead=True))
        self.overflowed: list[Message] = []
        """What a transient subscription has yet to be given for its own dead letters."""
        self.consumers: list[MemoryConsumer] = []
        self.awaited: set[int] = set()
        """The identities of the sources whose channel is to come."""
        self.blocked = 0
        """How many publishers wait for room in it."""
        self._monitor = monitor
        self._limit = self._max_bytes = UNBOUNDED
        self._blocks = True
        self._boundless = False
        self.configure(spec)

    def configure(self, spec: QueueSpec) -> None:
        self.spec, self.satisfies = spec, None
        unlimited = self.durable or spec.dead or spec.max_bytes is not None
        default = UNBOUNDED if unlimited else DEFAULT_LIMIT
        self._limit = default if spec.limit is None else spec.limit
        self._max_bytes = UNBOUNDED if spec.max_bytes is None else spec.max_bytes
        self._blocks = spec.overflow in (None, "block")
        self._boundless = self._limit == self._max_bytes == UNBOUNDED
        if spec.max_bytes is not None:
            self.backlog.weigh()
        self._trim()
        self.shrank()

    def attach(self, journal: Journal | None, statistics: Mapping[str, QueueStatistics]) -> None:
        """Keep it and its dead letters in the store from now on, or with None let go of that."""
        if not isinstance(self.backlog, StoredQueue):
            self.backlog = StoredQueue(self.stored_name, self._monitor, self._store_answered)
            self.durable = True
        self.backlog.attach(journal, statistics.get(self.stored_name, QueueStatistics()))
        self.parking.attach(journal, statistics.get(self.parking.name, QueueStatistics()))
        if self.dead is not None:
            self.dead.attach(journal, statistics)
        self.configure(self.spec)
        self._monitor.touch(self)

    def remove(self) -> None:
        """Let go of all that it holds. Its consumers learn of that in the driver's next turn."""
        if self.durable:
            self.attach(None, {})
        self.removed = True
        self.backlog = MemoryBacklog()
        self.fresh.clear()
        self.overflowed.clear()
        self.parking.clear()
        self.shrank()
        if self.dead is not None:
            self.dead.remove()
        if self.consumers:
            self._monitor.touch(self)
        else:
            self._monitor.changed.pop(self, None)

    def has_room(self, message: Message, reserve: int) -> bool:
        if (self._boundless and message.persist) or self._fits(message, reserve):
            return True
        self.expire()
        return self._fits(message, reserve)

    def add(self, message: Message) -> None:
        """Take an event, whether or not there is room."""
        self.backlog.append(message)
        if not self._blocks:
            self._trim()
        if not self.noticed:
            self._monitor.touch(self)

    def park(self, message: Message, delay: float) -> None:
        self.parking.park(message, delay)
        self._monitor.touch(self)

    def give_back(self, entries: Sequence[Entry]) -> None:
        if entries and not self.removed:
            self.backlog.give_back(entries)
            self.shortcut = 0
            self._monitor.touch(self)

    def dead_letter(self, entries: Sequence[Entry], cause: DeadLetterCause, attempts: int) -> None:
        """Move taken events to the dead letters."""
        if self.removed:
            return
        if self.dead is None:
            self._monitor.drop(cause.reason, len(entries))
        else:
            for _, message in entries:
                self.dead.add(as_dead(message, self.spec.name, cause, attempts))
        self.backlog.finish(entries, moved=self.dead is not None)

    def discard(self, entries: Sequence[Entry], reason: str) -> None:
        """Drop taken events, and count them."""
        if entries:
            self.backlog.finish(entries)
            self._monitor.drop(reason, len(entries))

    def expire(self) -> None:
        """Drop the expired events at its front."""
        expired = []
        while (first := self.backlog.peek()) is not None and has_expired(first):
            expired.append(self._pop())
        self.discard(expired, "expired")

    def shrank(self) -> None:
        """Call this after taking events, for the sake of publishers."""
        backlog = self.backlog
        plain = isinstance(backlog, MemoryBacklog) and not backlog.weighed and not self.removed
        self.shortcut = self._limit - len(backlog.returned) if plain else 0
        # Waking a publisher for every free place would cost a thread switch for every event.
        if self.blocked and len(backlog) <= self._limit - self._limit // 8:
            self._monitor.room.notify_all()

    def _fits(self, message: Message, reserve: int) -> bool:
        backlog = self.backlog
        if (
            not message.persist
            and isinstance(backlog, StoredQueue)
            and self.spec.limit is None
            and len(backlog.loose) >= DEFAULT_LIMIT + reserve
        ):
            return False
        if not self._blocks or not (waiting := len(backlog)):
            return True
        return waiting < self._limit + reserve and (
            self._max_bytes == UNBOUNDED
            or backlog.size + (1 - reserve) * weight(message) <= self._max_bytes
        )

    def _is_over(self) -> bool:
        return len(self.backlog) > self._limit or self.backlog.size > self._max_bytes

    def _trim(self) -> None:
        """Apply the overflow policy. A durable queue goes on when the store has answered."""
        if self._blocks or not self._is_over():
            return
        self.expire()
        entries = []
        while self._is_over() and self.backlog.peek() is not None:
            entries.append(self._pop())
        if not entries:
            return
        if self.spec.overflow == "drop_oldest":
            self.discard(entries, "overflow")
        elif self.dead is not None:
            self.dead_letter(entries, self.overflow_cause(), 0)
        else:
            self.overflowed.extend(message for _, message in entries)
            self._monitor.touch(self)

    def overflow_cause(self) -> DeadLetterCause:
        limits = (("events", self._limit), ("bytes", self._max_bytes))
        told = " or ".join(f"{most} {unit}" for unit, most in limits if most != UNBOUNDED)
        return DeadLetterCause("overflow", f"{self.spec.name!r} was over its limit of {told}")

    def _pop(self) -> Entry:
        seqs, messages, _ = self.backlog.take(1)
        return seqs[0], messages[0]

    def _store_answered(self, well: bool) -> None:
        # After a failure, moving the overflow again at once would fail again, without end.
        if well:
            self._trim()
        self._monitor.touch(self)


def has_expired(message: Message) -> bool:
    return message.expires is not None and message.expires <= time.monotonic()

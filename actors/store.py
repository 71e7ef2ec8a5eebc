"""The Store actor, which alone touches the store file once it is open, and its client."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from actors import promise as promises
from actors.health import HealthRegistry, Readiness
from actors.log import WarningLimiter
from actors.messages import Read, Wake, Write
from actors.model import Change, QueueSpec, Row
from actors.promise import Failure, Promise, ValuePromise
from actors.stall import CheckProgress, Stall, StallDetector
from actors.supervision import Actor, Exit, Started
from actors.supervision._actor import DurableActor, Run
from actors.supervision._mailbox import Mailbox
from actors.supervision._threads import release_if_held

log = logging.getLogger("eventbus")

_KEY = "store"
_ROW_OVERHEAD = 128
_LEAST_HEADROOM = 1 << 20
_SHORT_QUEUE = 256 << 10
_SHORT_QUEUES_ROOM = 64 << 20
_SILENT = Stall("It has not answered a read or a write for 5 s. Check its disk.")
_FULL = (
    "The store is full, at max_bytes=%d, so new events wait or are refused. Consume its queues, "
    "discard dead letters, or raise max_bytes."
)


class QueueStatistics(NamedTuple):
    """What a stored queue held when the store was opened."""

    rows: int = 0
    size: int = 0
    """The total size of the bodies, in bytes."""
    last: int = 0
    """The highest `seq`."""


class Inventory(NamedTuple):
    """What the store held when it was opened."""

    statistics: Mapping[str, QueueStatistics]
    queues: Mapping[str, QueueSpec]


class Storage(Protocol):
    """A store file. After `open`, only the Store actor uses it. Errors name the file and a fix."""

    max_bytes: int
    progress: int
    """A count that rises with each step of a long commit."""

    @property
    def used(self) -> int:
        """How many bytes the file holds. Cheap, and thread-safe."""

    def open(self) -> Inventory:
        """Take the file for this process."""

    def commit(self, changes: Sequence[Change]) -> None:
        """Apply the changes in one transaction, which is synced to disk if any adds something."""

    def read(self, stored_queue: str, after: int, through: int, limit: int, /) -> Sequence[Row]:
        """The first rows with `after < seq <= through`.

        These are at most `limit`, and fewer if they are large, but at least one if there is one.
        """

    def close(self) -> None:
        """Release the file."""


class StoreClient:
    """How other actors and callers use an open store. Thread-safe, and nothing blocks.

    Requests are served in order. Callbacks run on the Store's thread and must not block.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.inventory = storage.open()
        self.mailbox = Mailbox()
        self.claimed = 0
        """The bytes that are on their way to the file."""
        self.answered = 0
        """A count that rises whenever the Store actor has served a request."""
        self.times_full = 0
        """How often the store has gone from having room to having none."""
        self._full = False
        self._warnings = WarningLimiter()
        self._handler_limit = storage.max_bytes + max(storage.max_bytes // 8, _LEAST_HEADROOM)
        self._last_limit = max(self._handler_limit, storage.used) + _SHORT_QUEUES_ROOM
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        """Whether a body of this size fits, beside the claimed bytes. Warns if it does not."""
        if self.storage.used + self.claimed + size + _ROW_OVERHEAD <= self.storage.max_bytes:
            self._full = False
            return True
        self.times_full += not self._full
        self._full = True
        self._warnings.warn("full", _FULL, self.storage.max_bytes)
        return False

    def has_room_for_handler(self, size: int, queued: int) -> bool:
        """Whether a handler may add a body to a stored queue that holds `queued` events.

        The handler's own event leaves the store only after that, so a handler may pass `max_bytes`.
        The first handler of a chain can use up that headroom. The last one's queue then runs short,
        and a short queue still takes events, so every handler in turn can go on.
        """
        size += _ROW_OVERHEAD
        limit = self._last_limit if queued * size < _SHORT_QUEUE else self._handler_limit
        return self.storage.used + self.claimed + size <= limit

    def claim(self, size: int) -> int:
        """Count a body as on its way to the store. Returns the amount to pass to `write`."""
        claimed = 0
        try:
            with self._lock:
                claimed = size + _ROW_OVERHEAD
                self.claimed += claimed
        except BaseException:  # From a signal handler.
            self.release(claimed)
            raise
        return claimed

    def release(self, claimed: int) -> None:
        """Stop counting claimed bytes, which are in the file now or never will be."""
        with self._lock:
            self.claimed -= claimed

    def write(
        self, change: Change, done: Callable[[Failure | None], None] | None, claimed: int = 0
    ) -> None:
        """Commit a change, in one transaction with whatever else is waiting."""
        self.mailbox.put(self.write_request(change, done, claimed))

    def write_request(
        self, change: Change, done: Callable[[Failure | None], None] | None, claimed: int
    ) -> Write:
        """The message that `write` sends."""
        written = Promise()
        if done is not None:
            promises.when_resolved(written, lambda: done(promises.failure(written)))
        return Write(change, claimed, written)

    def recover(self) -> None:
        """Free this thread's lock and wake the Store, after a signal handler raised in a call."""
        release_if_held(self._lock)
        self.mailbox.notify()

    def read(
        self,
        stored_queue: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """Read rows as `Storage.read` does, after all earlier writes."""
        rows: ValuePromise[tuple[Row, ...]] = ValuePromise()
        promises.when_resolved(rows, lambda: done(promises.failure(rows) or rows.value))
        self.mailbox.put(Read(stored_queue, after, through, limit, rows))


class _Watchdog(Actor):
    """Reports a Store actor that is stuck in a call, which that actor cannot do for itself."""

    hibernate_after = 1.0

    def __init__(self, store: StoreClient, health: HealthRegistry) -> None:
        super().__init__()
        self.watching = False
        """Whether the watchdog will look at the Store again without being told to."""
        self._store = store
        self._detector = StallDetector(self, _KEY, "The store", health, lambda: _SILENT)

    def on_receive(self, message: object) -> None:
        self.watching = False  # Before the look, so that no request goes unseen.
        waiting = type(message) is Wake or self._store.mailbox.busy
        progress = self._store.answered + self._store.storage.progress
        self._detector.update(waiting=waiting, progress=progress)
        if type(message) is CheckProgress:
            self._detector.check()
            self._detector.update(waiting=waiting, progress=progress)  # Sets the next timer.
        self.watching = waiting


class StoreActor(DurableActor):
    """Commits together all the writes that wait, and answers each after the sync."""

    batched = Write

    def __init__(self, store: StoreClient, health: HealthRegistry) -> None:
        super().__init__(store.mailbox)
        self._store = store
        self._health = health
        self._watchdog = _Watchdog(store, health)

    def on_start(self) -> None:
        self._watchdog.spawn(self.ref)

    def on_stop(self) -> None:
        if self._watchdog.ref.is_alive():
            self._watchdog.stop()
            self._watchdog.join(1.0)

    def on_receive(self, message: object) -> None:
        if isinstance(message, Started | Exit):
            return
        if not self._watchdog.watching:
            self._watchdog.ref.tell(Wake())
        match message:
            case Run(writes):
                self._commit(writes)
            case Read(stored_queue, after, through, limit, rows):
                try:
                    found = self._store.storage.read(stored_queue, after, through, limit)
                    rows.fulfil(tuple(found))
                except Exception as error:
                    promises.resolve(rows, self._failed(error))
            case _:
                raise TypeError(f"Store has no case for {message!r}")
        self._store.answered += 1

    def _commit(self, writes: Sequence[Write]) -> None:
        failure = None
        try:
            if changes := [write.change for write in writes if any(write.change)]:
                self._store.storage.commit(changes)
        except Exception as error:
            if len(writes) > 1:
                # On a full disk the removals must go through, as they are what makes room.
                for write in writes:
                    self._commit([write])
                return
            failure = self._failed(error)
        else:
            if any(change.put for change in changes):
                self._health.set(_KEY, Readiness.READY)
        self._store.release(sum(write.claimed for write in writes))
        for write in writes:
            promises.resolve(write.done, failure or promises.SAFE)

    def _failed(self, error: Exception) -> Failure:
        if self._health.set(_KEY, Readiness.DOWN, str(error)):
            log.error("%s", error)
        unstorable = isinstance(error.__cause__, TypeError | ValueError | OverflowError)
        return Failure("store", str(error), unavailable=not unstorable)

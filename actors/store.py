"""The Store actor, which alone touches the store file once it is open, and its client."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from actors import promise as promises
from actors.health import HealthRegistry, Readiness
from actors.messages import Read, Write
from actors.model import Change, QueueSpec, Row
from actors.promise import Failure, Promise, ValuePromise
from actors.supervision._actor import DurableActor, Run
from actors.supervision._mailbox import Mailbox

log = logging.getLogger("eventbus")

_KEY = "store"
_ROW_OVERHEAD = 128


class QueueStatistics(NamedTuple):
    """What a stored queue held when the store was opened."""

    rows: int = 0
    size: int = 0
    """The bodies' bytes."""
    last: int = 0
    """The highest `seq`."""


class Inventory(NamedTuple):
    """What the store held when it was opened."""

    statistics: Mapping[str, QueueStatistics]
    queues: Mapping[str, QueueSpec]


class Storage(Protocol):
    """A store file. After `open`, only the Store actor uses it. Errors name the file and a fix."""

    @property
    def room(self) -> int:
        """How many bytes are left under its limit. Cheap, and thread-safe."""

    def open(self) -> Inventory:
        """Take the file for this process."""

    def commit(self, changes: Sequence[Change]) -> None:
        """Apply them in one transaction, synced to disk if any adds something."""

    def read(self, stored_queue: str, after: int, through: int, limit: int, /) -> Sequence[Row]:
        """The first rows with `after < seq <= through`: at most `limit`, and fewer if they are
        large, but at least one if there is one.
        """

    def close(self) -> None:
        """Release the file."""


class StoreClient:
    """An open store, as others than its actor see it. Thread-safe, and nothing blocks.

    Requests are served in order. Callbacks run on the Store's thread and must not block.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.inventory = storage.open()
        self.mailbox = Mailbox()
        self._claimed = 0
        self._lock = threading.Lock()

    def has_room(self, size: int) -> bool:
        """Whether a body of this size fits, beside those that are claimed."""
        return self._claimed + size + _ROW_OVERHEAD <= self.storage.room

    def claim(self, size: int) -> int:
        """Count a body as on its way to the store. Returns the amount to pass to `write`."""
        with self._lock:
            self._claimed += size + _ROW_OVERHEAD
        return size + _ROW_OVERHEAD

    def release(self, claimed: int) -> None:
        """Claimed bytes are in the file now, or never will be."""
        with self._lock:
            self._claimed -= claimed

    def write(
        self, change: Change, done: Callable[[Failure | None], None] | None, claimed: int = 0
    ) -> None:
        """Commit a change, in one transaction with whatever else is waiting."""
        written = Promise()
        if done is not None:
            promises.when_resolved(written, lambda: done(promises.failure(written)))
        self.mailbox.put(Write(change, claimed, written))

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


class StoreActor(DurableActor):
    """Commits together all the writes that wait, and answers each after the sync."""

    batched = Write

    def __init__(self, store: StoreClient, health: HealthRegistry) -> None:
        super().__init__(store.mailbox)
        self._store = store
        self._health = health

    def on_receive(self, message: object) -> None:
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
        return Failure("store", str(error))

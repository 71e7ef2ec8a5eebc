"""The Store actor: the only one that touches the store file once it is open."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

from actors import promise as promises
from actors.health import HealthRegistry, Readiness
from actors.messages import Read, Write
from actors.model import Change, Row
from actors.ports import Storage
from actors.promise import Failure, Promise, ValuePromise
from actors.supervision._actor import DurableActor, Run
from actors.supervision._mailbox import Mailbox

log = logging.getLogger("eventbus")

_KEY = "store"
_ROW_OVERHEAD = 128


class OpenStore:
    """The `StoreClient` of an open store. It counts claimed room, and sends requests on."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.inventory = storage.open()
        self.mailbox = Mailbox()
        self._claimed = 0
        self._lock = threading.Lock()

    def has_room(self, size: int) -> bool:
        return self._claimed + size + _ROW_OVERHEAD <= self.storage.room

    def claim(self, size: int) -> int:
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
        rows: ValuePromise[tuple[Row, ...]] = ValuePromise()
        promises.when_resolved(rows, lambda: done(promises.failure(rows) or rows.value))
        self.mailbox.put(Read(stored_queue, after, through, limit, rows))


class StoreActor(DurableActor):
    """Commits together all the writes that wait, and answers each after the sync."""

    batched = Write

    def __init__(self, store: OpenStore, health: HealthRegistry) -> None:
        super().__init__(store.mailbox)
        self._store = store
        self._health = health

    def on_receive(self, message: object) -> None:
        match message:
            case Run(writes):
                self._commit(writes)
            case Read(stored_queue, after, through, limit, rows):
                try:
                    rows.fulfil(
                        tuple(self._store.storage.read(stored_queue, after, through, limit))
                    )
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

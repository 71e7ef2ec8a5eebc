"""The Store actor: the only one that touches the store file once it is open."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING

from actors.mailbox import SharedMailbox
from actors.messages import Read, Wake, Write
from actors.model import Failure
from actors.supervision import Actor

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.health import HealthRegistry
    from actors.ports import Change, Inventory, Row, Storage

log = logging.getLogger("eventbus")

KEY = "store"
_ROW_OVERHEAD = 128


class ActorStoreClient(SharedMailbox):
    """The `StoreClient` of an open store: where requests wait for the Store actor."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self.inventory: Inventory = storage.open()
        self._claimed = 0
        self._lock = threading.Lock()

    def has_room(self, size: int) -> bool:
        """See `StoreClient.has_room`."""
        return self._claimed + size + _ROW_OVERHEAD <= self.storage.room

    def claim(self, size: int) -> int:
        """See `StoreClient.claim`."""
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
        """See `StoreClient.write`."""
        self.post(Write(change, done, claimed))

    def read(
        self,
        stored_queue: str,
        after: int,
        through: int,
        limit: int,
        done: Callable[[Sequence[Row] | Failure], None],
    ) -> None:
        """See `StoreClient.read`."""
        self.post(Read(stored_queue, after, through, limit, done))


class StoreActor(Actor):
    """Commits together all the writes that wait, and answers each after the sync."""

    def __init__(self, front: ActorStoreClient, health: HealthRegistry) -> None:
        super().__init__()
        self._front = front
        self._health = health

    def on_start(self) -> None:
        self._front.attach(self.ref)

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Wake):
            raise TypeError(f"Store has no case for {message!r}")

    def on_turn(self) -> None:
        self._front.serve(Write, self._commit, self._read)

    def _commit(self, writes: list[Write]) -> None:
        failure = None
        try:
            if changes := [write.change for write in writes if any(write.change)]:
                self._front.storage.commit(changes)
        except Exception as error:
            if len(writes) > 1:
                # On a full disk the removals must go through, as they are what makes room.
                for write in writes:
                    self._commit([write])
                return
            failure = self._failed(error)
        else:
            if any(change.put for change in changes):
                self._health.set(KEY, True, "running")
        self._front.release(sum(write.claimed for write in writes))
        for write in writes:
            if write.done is not None:
                write.done(failure)

    def _read(self, read: Read) -> None:
        try:
            rows = self._front.storage.read(read.stored_queue, read.after, read.through, read.limit)
        except Exception as error:
            read.done(self._failed(error))
        else:
            read.done(rows)

    def _failed(self, error: Exception) -> Failure:
        if self._health.set(KEY, False, str(error)):
            log.error("%s", error)
        return Failure("store", str(error))

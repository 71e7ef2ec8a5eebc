"""Gives a bus its place for delayed events, and its scheduler."""

import os
from collections.abc import Mapping
from typing import cast

from pyrsistent import pmap

from actors import promise as promises
from actors.model import Delayed
from actors.ports import CountDelayed
from actors.supervision import Setback
from eventbus._dead_letters import DeadLetters
from eventbus._errors import ConfigError, NotReady, StoreError
from eventbus._event import NOT_STARTED
from eventbus._headers import check_text
from eventbus._recurrence import ScheduleSpec
from eventbus._runtime import Core
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.publish import NO_DATABASE
from eventbus._runtime.runtime import BusState
from eventbus._schedule import Schedule
from eventbus._status import ScheduleStatus
from eventbus._timing.clock import Clock
from eventbus._timing.database import DatabaseTimers, is_delayed
from eventbus._timing.memory import MemoryTimers
from eventbus._timing.progress import DatabaseProgressStore, MemoryProgressStore, ProgressStore
from eventbus._timing.scheduler import Elects, Scheduler
from eventbus._transactions.assembly import AttachedDatabase
from eventbus.transports.sql import broker_for_file

_OUT_OF_REACH = (
    "Events that wait in RabbitMQ cannot be reached, so none can be cancelled or replaced. "
    "Have them wait in a database: Bus(url, database='postgresql://...')."
)
_NO_PLACE = (
    "A delayed event needs a place to wait, and its broker has none. "
    "Give the bus store='events.db', or database='postgresql://...'."
)


class Timing:
    """The `Timers` of a bus. Each event waits in the first place that the bus has for it.

    The places are its database, its own RabbitMQ, its store, and memory if it has no broker.
    """

    def __init__(
        self,
        core: Core,
        dead_letters: DeadLetters,
        database: AttachedDatabase | None,
        store_file: str | None,
        clock: Clock | None = None,
    ) -> None:
        self.clock = clock or Clock()
        self.database: DatabaseTimers | None = None
        if database is not None:
            self.database = DatabaseTimers(core.runtime, database, spools=True)
        self.scheduler: Scheduler | None = None
        self._core = core
        self._runtime = core.runtime
        self._dead_letters = dead_letters
        self._store_file = store_file
        self._store: DatabaseTimers | None = None
        self._memory: MemoryTimers | None = None

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """Do `Timers.route_delayed`."""
        if (
            self.database is None
            and self._broker_delays
            and copies[0][0] in self._runtime.brokers.main
        ):
            if cast(Delayed, copies[0][1].target).replace:
                raise ConfigError(_OUT_OF_REACH)
            return copies
        return self._choose_timers().route_delayed(copies)

    def before_cancel(self, id: str, transaction: object) -> None:
        """Check a call of `cancel`, and wait until it can reach all that this bus has published."""
        check_text("id", id)
        if transaction is not None and self._core.publisher.transactions is None:
            raise ConfigError(NO_DATABASE)
        if transaction is not None and self._early(id):
            raise NotReady(
                f"{id!r} is in no database yet, where a rollback could undo this. {NOT_STARTED}"
            )
        if self.database is not None:
            self.database.wait_until_written(id)

    def cancel(self, id: str) -> bool:
        """Do `Timers.cancel`."""
        if self.database is None and self._broker_delays:
            raise ConfigError(_OUT_OF_REACH)
        if self._runtime.state is BusState.FORKED:
            self._runtime.check_open()
        place, unsent = self._choose_timers(), self._cancel_early(id)
        if isinstance(place, DatabaseTimers):
            place.wait_until_written(id)
        return place.cancel(id) or unsent

    def count(self) -> int | None:
        """How many delayed events wait in the bus's places. None if one of those is away."""
        main, count = self._runtime.brokers.main, 0
        try:
            if self.database is None and self._broker_delays:
                count = max(self._dead_letters.perform(one, CountDelayed()) for one in main)
            places = (self.database, self._store, self._memory)
            return count + sum(place.count() for place in places if place is not None)
        except (NotReady, Setback, TimeoutError):
            return None

    def schedule(self, spec: ScheduleSpec) -> Schedule:
        """Do `Bus.schedule`."""
        self._runtime.check_open()
        remembers = self.database or self._store_file or not self.clock.runs
        if spec.missed != "latest" and not remembers:
            raise ConfigError(
                f"missed={spec.missed!r} needs a place to note the last tick. Give the bus "
                "store='events.db' or database='postgresql://...', or leave it out."
            )
        with self._runtime.lock:
            self.scheduler = self.scheduler or self._make_scheduler()
        return self.scheduler.add(spec)

    def statuses(self) -> Mapping[str, ScheduleStatus]:
        """The status of each schedule. It takes no lock."""
        return pmap({} if self.scheduler is None else self.scheduler.statuses())

    def in_store(self) -> DatabaseTimers | None:
        """The timers in the file beside the store, if the bus has a store. Raises `StoreError`."""
        if self._store is not None or self._store_file is None:
            return self._store
        with self._runtime.lock:
            if self._store is None:
                _create(self._store_file)
                file = broker_for_file(self._store_file)
                attached = AttachedDatabase(self._core, file, "$timers", None)
                attached.open_outbox()
                others = self._dead_letters.outbox
                self._dead_letters.outbox = lambda: [*others(), *attached.outbox()]
                self._store = DatabaseTimers(self._runtime, attached, spools=False)
        return self._store

    def in_memory(self) -> MemoryTimers:
        """The timers in memory."""
        if self._memory is None:
            with self._runtime.lock:
                self._memory = self._memory or MemoryTimers(self._runtime, self.clock)
        return self._memory

    @property
    def _broker_delays(self) -> bool:
        return all(one.transport.features.delays for one in self._runtime.brokers.main)

    def _choose_timers(self) -> DatabaseTimers | MemoryTimers:
        if (lasting := self.database or self.in_store()) is not None:
            return lasting
        if not self._runtime.brokers.main[0].in_process:
            raise ConfigError(_NO_PLACE)
        return self.in_memory()

    def _early(self, id: str) -> list[list[Copy]]:
        """The delayed events with this id that wait for the first start."""
        return [copies for copies in self._runtime.early.copy() if is_delayed(copies[0][1], id)]

    def _cancel_early(self, id: str) -> bool:
        with self._runtime.lock:
            for copies in (found := self._early(id)):
                self._runtime.early.remove(copies)
        for copies in found:
            promises.resolve(copies[0][1].promise)
        return bool(found)

    def _make_scheduler(self) -> Scheduler:
        progress_store: ProgressStore = MemoryProgressStore(self._core)
        if self.clock.runs and (timers := self.database or self.in_store()) is not None:
            progress_store = DatabaseProgressStore(self._core, timers.attached)
        transports = [] if self.database else [one.transport for one in self._runtime.brokers.main]
        election = next((one.election() for one in transports if isinstance(one, Elects)), None)
        return Scheduler(self._core, self.clock, progress_store, election)


def _create(path: str) -> None:
    """Make a file that only its owner can read, as a store is."""
    try:
        if not os.path.exists(path):  # Closing a file that SQLite has open would drop its locks.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    except OSError as error:
        raise StoreError(f"Cannot make {path}, for delayed events: {error.strerror}.") from None

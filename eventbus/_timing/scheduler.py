"""The scheduler: decides which ticks of a bus's schedules are due, and has them published."""

from __future__ import annotations

import logging
import math
from collections import deque
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Protocol, runtime_checkable

from actors.health import Readiness
from actors.model import Outgoing
from actors.plan import ServiceSpec
from actors.supervision import Setback
from actors.supervision._mailbox import Mailbox
from eventbus._addresses import addressed
from eventbus._errors import BusError, ConfigError
from eventbus._options import NO_OPTIONS
from eventbus._recurrence import SECOND, ScheduleSpec, as_datetime
from eventbus._runtime import Core, waiting
from eventbus._schedule import Schedule
from eventbus._status import ScheduleStatus
from eventbus._timing.clock import Clock, ClockActor
from eventbus._timing.progress import PreparedSchedule, Progress, ProgressStore

log = logging.getLogger("eventbus")

_SERVICE = ServiceSpec("Scheduler", shutdown=1.0)
_ON_TIME = 1 * SECOND
"""A tick that a running bus reaches within this time is not missed."""
_SKIP_AFTER = 60 * SECOND
"""How late a running bus may be for its last tick, under missed="skip"."""
_FAR_AHEAD = 60 * SECOND
"""How far a last tick may be ahead of the clock, as replicas differ, before that is reported."""
_AT_ONCE = 500
_RETRY_AFTER = 0.5


class Election(Protocol):
    """Chooses one of the buses on a broker for each schedule. One thread uses it."""

    def leads(self, name: str) -> bool:
        """Whether this bus holds a name, or could take it now. Blocks, and raises a `Setback`."""

    def resign(self, name: str) -> None:
        """Give up a name, if this bus holds it. It never raises."""

    def keep_alive(self) -> None:
        """Keep the held names. Call this about once a second. It never raises."""

    def close(self) -> None:
        """Give up all names. It may be used again."""


@runtime_checkable
class Elects(Protocol):
    """A transport whose broker can hold an election."""

    def election(self) -> Election:
        """Make an `Election`, without any I/O yet."""


class _ScheduleState:
    """One schedule. Only the thread that ticks changes it, apart from `start`."""

    def __init__(self, prepared: PreparedSchedule, now: int) -> None:
        self.prepared = prepared
        self.progress = Progress(0)
        self.problem: str | None = None
        self.start(now)

    def start(self, now: int) -> None:
        """Reset the schedule, when it is added or the bus starts."""
        self.started, self.is_open = now, False
        self.due: float = 0
        """When the schedule next has work, in microseconds since the epoch."""

    def after(self, moment: int) -> int | None:
        """The first unpublished tick that is later than `moment`."""
        return next(self.prepared.spec.recurrence.ticks(max(moment, self.progress.through)), None)

    def ahead(self, now: int) -> str | None:
        """A warning if the last tick is in the future: by a replica's clock, or one set back."""
        if (through := self.progress.through) <= now + _FAR_AHEAD:
            return None
        return (
            f"It waits until after {as_datetime(through)}, which a clock has shown already. "
            "If that one was wrong, rename the schedule."
        )

    def ticks(self, now: int) -> list[int]:
        """The ticks to publish now.

        Ticks that are on time always are, and under "all" so are the missed ones. If there are
        none, the last missed one is; under "skip", only if this bus was running and is just late.
        """
        spec, through = self.prepared.spec, self.progress.through
        since = through if spec.missed == "all" else max(through, self.started, now - _ON_TIME)
        if ticks := [*islice(spec.recurrence.between(since, now), _AT_ONCE)]:
            return ticks
        if spec.missed == "skip":
            through = max(through, self.started, now - _SKIP_AFTER)
        return [*filter(None, [spec.recurrence.latest(through, now)])]


class Scheduler:
    """The schedules of one bus. Any thread may add, cancel or look at them; its actor ticks."""

    def __init__(
        self, core: Core, clock: Clock, progress_store: ProgressStore, election: Election | None
    ) -> None:
        self.handles: dict[str, tuple[ScheduleSpec, Schedule]] = {}
        self.progress_store = progress_store
        self._runtime = core.runtime
        self._publisher = core.publisher
        self._clock = clock
        self._election = election
        self._entries: dict[str, _ScheduleState] = {}
        self._cancelled: deque[PreparedSchedule] = deque()
        self._mailbox = Mailbox()
        self._runtime.on_starting.append(self._start)
        if clock.runs:
            self._runtime.add_service(_SERVICE, partial(_SchedulerActor, self._mailbox, self))

    def add(self, spec: ScheduleSpec) -> Schedule:
        """Encode a schedule's event, and have it tick. Raises as `publish` does."""
        publisher = self._publisher
        route, message, receipt = publisher.prepare(spec.address, spec.data, NO_OPTIONS)
        for broker in route.brokers:
            outgoing = Outgoing(route.target, message, receipt)
            publisher.adapt_for_broker(broker, outgoing, self._runtime.codec)
        address, _ = addressed(spec.address, spec.data)
        entry = _ScheduleState(
            PreparedSchedule(spec, address, message, receipt, route.brokers[0].name), self._now()
        )
        handle = Schedule(spec.name, partial(self._upcoming, entry), partial(self._cancel, entry))
        with self._runtime.lock:
            if self._entries.setdefault(spec.name, entry) is not entry:
                raise ConfigError(
                    f"This bus has a schedule {spec.name!r} already. Cancel it, or choose another "
                    "name."
                )
            self.handles[spec.name] = spec, handle
        self._mailbox.notify()
        return handle

    def statuses(self) -> dict[str, ScheduleStatus]:
        """The status of each schedule."""
        found = {}
        for name, entry in self._entries.copy().items():
            why, last = waiting.not_running(self._runtime) or entry.problem, entry.progress.last
            ticks = None if last is None else as_datetime(last), self._upcoming(entry)
            found[name] = ScheduleStatus(
                why is None, why or entry.ahead(self._now()) or "running", *ticks
            )
        return found

    def problem(self) -> str | None:
        """Why one of its schedules cannot tick, if one cannot."""
        troubles = ((name, one.problem) for name, one in self._entries.copy().items())
        return next((f"{name!r} cannot tick. {why}" for name, why in troubles if why), None)

    def next_due(self) -> float:
        """When any schedule next has work, in seconds since the epoch."""
        return min((one.due for one in self._entries.copy().values()), default=math.inf) / SECOND

    def tick(self) -> float:
        """Publish the ticks that are due. Returns the seconds until the next work."""
        if self._election is not None:
            self._election.keep_alive()
        for entry in self._entries.copy().values():
            if entry.due <= self._now() and self._runtime.running and self._is_current(entry):
                self._try(entry)
        why = self.problem()
        if not self._runtime.running or (health := self._runtime.health) is None:
            return math.inf
        health.set(_SERVICE.key, Readiness.DOWN if why else Readiness.READY, why or "running")
        self._retire()
        return _RETRY_AFTER if why else max(self.next_due() - self._clock.now(), 0)

    def close(self) -> None:
        """Record the schedules just added or cancelled, and disconnect, as the actor ends."""
        entries = self._entries.copy().values()
        try:
            for entry in () if any(one.problem for one in entries) else entries:
                self._open(entry)
            self._retire()
        except (Setback, BusError) as error:
            log.warning("A new schedule could not be noted, so it starts anew next time: %s", error)
        finally:
            self.progress_store.close()
            if self._election is not None:
                self._election.close()

    def _try(self, entry: _ScheduleState) -> None:
        try:
            self._open(entry)
            self._advance(entry)
            entry.problem = None
        except (Setback, BusError) as error:
            if entry.problem is None and self._runtime.running:
                log.warning("The schedule %r cannot tick: %s", entry.prepared.spec.name, error)
            entry.problem = str(error)
            self._resign(entry.prepared)  # A replica may do better.

    def _open(self, entry: _ScheduleState) -> None:
        if not entry.is_open:
            self._retire()
            found = self.progress_store.open(entry.prepared, entry.started)
            entry.progress = Progress(found.through, found.last or entry.progress.last)
            entry.is_open = True
            if why := entry.ahead(self._now()):
                log.warning("The schedule %r is ahead. %s", entry.prepared.spec.name, why)

    def _advance(self, entry: _ScheduleState) -> None:
        now, prepared = self._now(), entry.prepared
        if not (ticks := entry.ticks(now)):
            entry.due = entry.after(now) or math.inf
            return
        leads = self._election is None or self._election.leads(prepared.key)
        entry.progress = self.progress_store.advance(prepared, entry.progress, ticks, publish=leads)
        entry.due = entry.after(0) or math.inf

    def _retire(self) -> None:
        while self._cancelled:
            self._resign(schedule := self._cancelled.popleft())
            try:
                self.progress_store.retire(schedule)
            except Setback as setback:
                log.warning(
                    "The end of the schedule %r is not noted: %s", schedule.spec.name, setback
                )

    def _resign(self, schedule: PreparedSchedule) -> None:
        if self._election is not None:
            self._election.resign(schedule.key)

    def _start(self) -> None:
        for entry in self._entries.copy().values():
            entry.start(self._now())

    def _upcoming(self, entry: _ScheduleState) -> datetime | None:
        tick = entry.after(self._now()) if self._is_current(entry) else None
        return None if tick is None else as_datetime(tick)

    def _cancel(self, entry: _ScheduleState) -> None:
        with self._runtime.lock:
            if self._is_current(entry):
                name = entry.prepared.spec.name
                del self._entries[name], self.handles[name]
                self._cancelled.append(entry.prepared)
        self._mailbox.notify()

    def _is_current(self, entry: _ScheduleState) -> bool:
        return self._entries.get(entry.prepared.spec.name) is entry

    def _now(self) -> int:
        return round(self._clock.now() * SECOND)


class _SchedulerActor(ClockActor):
    """Calls `Scheduler.tick`. It may block on a database or a broker, and nothing waits for it."""

    def __init__(self, mailbox: Mailbox, scheduler: Scheduler) -> None:
        super().__init__(mailbox, scheduler.tick)
        self._scheduler = scheduler

    def interrupt(self) -> None:
        self._scheduler.progress_store.abort()

    def on_stop(self) -> None:
        self._scheduler.close()

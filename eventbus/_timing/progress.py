"""Publishes the ticks of schedules, and records how far each schedule has come."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from actors.model import Message
from actors.ports import Outage
from eventbus._errors import ConfigError
from eventbus._event import Receipt
from eventbus._options import NO_OPTIONS
from eventbus._recurrence import SECOND, ScheduleSpec, as_datetime
from eventbus._runtime import Core
from eventbus._runtime.hooks import Route
from eventbus._runtime.publish import Publisher
from eventbus._transactions import connections
from eventbus._transactions.assembly import AttachedDatabase
from eventbus.transports.sql._backend import SqlBackend
from eventbus.transports.sql._transport import KeptConnection

_TIMEOUT = 10.0
_OWN = "scope = :scope AND name = :name AND destination = :destination"
# A schedule that is cancelled has an empty definition, so that it counts as changed on its return.
# A change also undoes the work of a clock that was over an hour ahead.
_RESTARTS = """seen.definition <> excluded.definition
    AND seen.through NOT BETWEEN excluded.through AND excluded.through + 3600"""
_OPEN = f"""INSERT INTO {{t}}schedules AS seen (scope, name, destination, definition, through)
    VALUES (:scope, :name, :destination, :definition, :now)
    ON CONFLICT (scope, name, destination) DO UPDATE SET definition = excluded.definition,
        through = CASE WHEN {_RESTARTS} THEN :now ELSE seen.through END
    RETURNING through, last"""
# A replica with another definition leaves that as it is, or a restart would take it for a change.
_ADVANCE = f"""UPDATE {{t}}schedules SET through = :tick, last = :tick,
    definition = coalesce(nullif(definition, ''), :definition)
    WHERE {_OWN} AND through = :through RETURNING through, last"""


class Progress(NamedTuple):
    """How far a schedule has come, in microseconds since the epoch."""

    through: int
    """No tick up to this time is to be published any more."""
    last: int | None = None


class PreparedSchedule(NamedTuple):
    """A schedule with its encoded event."""

    spec: ScheduleSpec
    address: object
    message: Message
    receipt: Receipt
    broker: str
    """The name of the first broker, or of the connector, that the event goes to."""

    @property
    def key(self) -> str:
        """The name by which replicas recognise the same schedule."""
        return f"{self.spec.name} {self.message.topic}"

    def event(self, publisher: Publisher, tick: int) -> tuple[Route, Message, Receipt]:
        """The event of one tick. Raises `ConfigError` if its connector has gone."""
        id = f"{self.spec.name}@{as_datetime(tick).isoformat().replace('+00:00', 'Z')}"
        if (route := publisher.route(self.address)).brokers[0].name != self.broker:
            raise ConfigError(
                f"{self.address!r} leads elsewhere since the connectors have changed. "
                "Cancel the schedule, and make it again."
            )
        return route, *publisher.repeat(self.message, self.receipt, id)


class ProgressStore(Protocol):
    """Records how far each schedule has come, and publishes its ticks.

    One thread uses it. Its methods may block, and raise a `Setback` or a `BusError`.
    """

    def open(self, schedule: PreparedSchedule, now: int) -> Progress:
        """Load a schedule's progress. A new or changed schedule starts from `now`."""

    def advance(
        self, schedule: PreparedSchedule, seen: Progress, ticks: Sequence[int], *, publish: bool
    ) -> Progress:
        """Move past some of these ticks, unless a replica has moved on from what was `seen`."""

    def retire(self, schedule: PreparedSchedule) -> None:
        """Record that a schedule is cancelled, so that it counts as new if it comes back."""
        return

    def abort(self) -> None:
        """From any thread: end a call that blocks."""
        return

    def close(self) -> None:
        """Close the store's connection, if it has one. The store may be used again."""
        return


class MemoryProgressStore(ProgressStore):
    """Remembers nothing, and publishes as the application does."""

    def __init__(self, core: Core) -> None:
        self._publisher = core.publisher

    def open(self, schedule: PreparedSchedule, now: int) -> Progress:
        return Progress(now)

    def advance(
        self, schedule: PreparedSchedule, seen: Progress, ticks: Sequence[int], *, publish: bool
    ) -> Progress:
        if not publish:
            return Progress(ticks[-1], ticks[-1])
        publisher = self._publisher
        with publisher.sending(*schedule.event(publisher, ticks[0]), NO_OPTIONS) as copies:
            if publisher.backpressure.offer(copies) is not None:
                raise Outage("There is no room for its event: a queue or the backlog is full.")
        return Progress(ticks[0], ticks[0])


class DatabaseProgressStore(ProgressStore):
    """Has a row for each schedule, which moves in one transaction with the events of its ticks."""

    def __init__(self, core: Core, attached: AttachedDatabase) -> None:
        self._publisher = core.publisher
        self._attached = attached
        self._connection = KeptConnection(attached.database.transport, _TIMEOUT)

    def open(self, schedule: PreparedSchedule, now: int) -> Progress:
        values = self._values(schedule) | {"now": now / SECOND}
        return _progress(self._connection.use(lambda backend: backend.run(_OPEN, **values))[0])

    def advance(
        self, schedule: PreparedSchedule, seen: Progress, ticks: Sequence[int], *, publish: bool
    ) -> Progress:
        events = ticks if publish else ()
        rows = self._connection.use(partial(self._advance, schedule, seen, ticks[-1], events))
        return _progress(rows[0]) if rows else self.open(schedule, seen.through)

    def retire(self, schedule: PreparedSchedule) -> None:
        forget = f"UPDATE {{t}}schedules SET definition = '' WHERE {_OWN}"
        values = self._values(schedule)
        self._connection.use(lambda backend: backend.run(forget, **values))

    def abort(self) -> None:
        self._connection.abort()

    def close(self) -> None:
        self._connection.close()

    def _advance(
        self,
        schedule: PreparedSchedule,
        seen: Progress,
        last: int,
        ticks: Sequence[int],
        backend: SqlBackend,
    ) -> list[tuple[float, float | None]]:
        values, publisher = self._values(schedule), self._publisher
        connection = self._attached.database.wrap(backend)
        with backend.writing():
            rows = backend.run(
                _ADVANCE, **values, tick=last / SECOND, through=seen.through / SECOND
            )
            for tick in ticks if rows else ():
                route, message, receipt = schedule.event(publisher, tick)
                with self._attached.writer.writing(route, message, receipt, NO_OPTIONS) as write:
                    connections.run_on(connection, write)
        return rows or backend.run(
            f"SELECT through, last FROM {{t}}schedules WHERE {_OWN}", **values
        )

    def _values(self, schedule: PreparedSchedule) -> dict[str, object]:
        return {
            "scope": self._attached.writer.scope,
            "name": schedule.spec.name,
            "destination": schedule.message.topic,
            "definition": str(schedule.spec.recurrence),
        }


def _progress(row: tuple[float, float | None]) -> Progress:
    through, last = row
    return Progress(round(through * SECOND), None if last is None else round(last * SECOND))

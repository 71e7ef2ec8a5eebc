"""The statements that the bus runs in the application's transactions."""

import contextlib
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol, cast

from actors.supervision import Setback
from eventbus._broker import Broker
from eventbus._context import HandlerLock
from eventbus._errors import BusError, ConfigError
from eventbus._transactions import connections
from eventbus._transactions.connections import SqlConnection, Statement, Steps, T
from eventbus.transports import transport_for
from eventbus.transports.backend import BackendEvent
from eventbus.transports.backend._codec import DelayedEvent
from eventbus.transports.sql import _timers
from eventbus.transports.sql._backend import SqlBackend, version_problem
from eventbus.transports.sql._dialect import COLUMNS, as_json
from eventbus.transports.sql._schema import VERSION
from eventbus.transports.sql._transport import SqlTransport

_QUERY_TIMEOUT = 5.0
_START_TIMEOUT = 1.0
# The row is written first, so that a second call for the event waits for this one. It counts only
# once `_COMMIT_INBOX` has dated it, and so not if a handler commits half-way and then fails.
_OPEN_INBOX = """INSERT INTO {t}inbox AS seen (queue, event, expires)
    SELECT :queue, value, 0 FROM ({each :events}) AS events WHERE true
    ON CONFLICT (queue, event) DO UPDATE SET expires = 0 WHERE seen.expires < {now}
    RETURNING event"""
_COMMIT_INBOX = """INSERT INTO {t}inbox AS seen (queue, event, expires)
    SELECT :queue, value, {now} + CAST(:ttl AS double precision)
    FROM ({each :events}) AS events WHERE true
    ON CONFLICT (queue, event) DO UPDATE SET expires = excluded.expires WHERE seen.expires < {now}
    RETURNING event"""


class RollBack(Exception):
    """Raised to roll back a handler's transaction, and have its events redelivered."""


class InboxStore(Protocol):
    """What calling handlers in transactions needs of a database. A `TestBus` has its own."""

    key: str | None

    @property
    def handler_lock(self) -> HandlerLock | None:
        """The lock by which handlers take turns, if only one transaction can write at a time."""

    def run(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        """Do some work in the application's transaction."""

    async def run_async(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        """As `run`, for the async kinds too."""

    def open_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str]
    ) -> Steps[set[str]]:
        """Add pending inbox rows. Returns the events that the group has not yet committed."""

    def commit_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str], ttl: float
    ) -> Steps[Callable[[], object] | None]:
        """Record events as handled. Returns a function to call after the commit, or None.

        It raises in a transaction that could only roll back.
        """

    def hold_leases(self, connection: SqlConnection, tokens: Collection[str]) -> Steps[None]:
        """Keep these leases on partitions until the commit. Raises `RollBack` if one has ended."""
        yield from ()

    def has_committed(self, queue: str, event: str) -> bool | None:
        """Whether others can see that an event is handled. None if that cannot be told. Blocks."""
        return None


class Database(InboxStore):
    """One bus's database, as the application's connections reach it. Thread-safe."""

    def __init__(self, transport: SqlTransport) -> None:
        self.transport = transport
        self.key = transport.features.database
        self.may_migrate: Callable[[], bool] = lambda: False
        """Whether the running bus creates missing tables, so that they are worth waiting for."""
        self._dialect = transport.shared.dialect

    def __reduce__(self) -> tuple[Any, ...]:
        return _database_at, (self.transport.broker,)

    @property
    def handler_lock(self) -> HandlerLock | None:
        return None

    def run(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        return connections.run(given, work)

    async def run_async(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        return await connections.run_async(given, work)

    @abstractmethod
    def enqueue(
        self, connection: SqlConnection, event: BackendEvent, queues: Sequence[str], *, routed: bool
    ) -> Steps[int]:
        """Write an event for these queues, and if `routed` for all that collect it too.

        Returns the number of queues that got it.
        """

    def migrate_before_start(self) -> None:
        """Make the tables now, if an early transaction could keep the bus from making them."""

    def wrap(self, backend: SqlBackend) -> SqlConnection:
        """Wrap one of the bus's own connections, which needs no `_verify`."""
        execute = lambda sql, values: backend.run(sql, **values)  # noqa: E731
        return SqlConnection(self._dialect.vendor, backend, execute, {self.key: True})

    def delay(self, connection: SqlConnection, event: DelayedEvent) -> Steps[None]:
        """Write a delayed event to the timers table."""
        yield from self._verify(connection)
        for template, values in _timers.adding(event, self._dialect):
            yield self._statement(template, **values)
        self.transport.expect(event.delay)

    def cancel(self, connection: SqlConnection, id: str, scope: str) -> Steps[bool]:
        """Remove the delayed events that have this id. Returns whether there were any."""
        yield from self._verify(connection)
        template, values = _timers.cancelling(id, scope)
        statement = self._statement(template, **values)
        # A DELETE that waited for a replacing transaction cannot see its new row. A second can.
        return bool((yield statement) or (yield statement))

    def open_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str]
    ) -> Steps[set[str]]:
        yield from self._verify(connection)
        if connection.autocommits:
            raise ConfigError(
                "transaction= gave a connection in autocommit mode, so nothing would commit "
                "together. Give a function that begins a transaction, such as Session.begin."
            )
        rows = yield self._statement(_OPEN_INBOX, queue=queue, events=as_json(sorted(events)))
        return {row[0] for row in rows}

    def commit_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str], ttl: float
    ) -> Steps[None]:
        names = as_json(sorted(events))
        rows = yield self._statement(_COMMIT_INBOX, queue=queue, events=names, ttl=ttl)
        if len(rows) < len(events):  # The handler has rolled back, and another call has won since.
            raise RollBack

    def hold_leases(self, connection: SqlConnection, tokens: Collection[str]) -> Steps[None]:
        rows = yield self._statement(self._holding_leases(), tokens=as_json(sorted(tokens)))
        if len(rows) < len(tokens):
            raise RollBack

    def _holding_leases(self) -> str:
        """The query of `hold_leases`. A plain read will do where there is only one write lock."""
        return "SELECT 1 FROM {t}leases WHERE token IN ({each :tokens})"

    def has_committed(self, queue: str, event: str) -> bool | None:
        query = "SELECT 1 FROM {t}inbox WHERE queue = :queue AND event = :event AND expires > 0"
        rows = self._query(query, queue=queue, event=event)
        return None if rows is None else bool(rows)

    @abstractmethod
    def _verify(self, connection: SqlConnection) -> Steps[None]:
        """Raise `ConfigError` unless a connection is to this database, and that has the tables."""

    def _statement(self, template: str, **values: object) -> Statement:
        return self._dialect.sql(template), values

    def _query(self, template: str, **values: object) -> list[Any] | None:
        """The rows of a query on a connection of the bus's own. None if it cannot connect."""
        try:
            with self.transport.opened(_QUERY_TIMEOUT) as backend:
                return backend.run(template, **values)
        except Setback:
            return None

    def _elsewhere(self, where: str) -> ConfigError:
        return ConfigError(
            f"The transaction is on another database, {where}, and the bus's is "
            f"{self.transport.broker._label}. Connect to that one, or change the bus's URL."
        )


class _PostgresDatabase(Database):
    """PostgreSQL. Checks each connection once, by statements that cannot fail its transaction."""

    _identity: tuple[str, str] | None = None

    def enqueue(
        self, connection: SqlConnection, event: BackendEvent, queues: Sequence[str], *, routed: bool
    ) -> Steps[int]:
        yield from self._verify(connection)
        ((copies, transaction),) = yield self._statement(
            """SELECT {t}enqueue(
                :topic, :body, :id, :content_type, :time, :properties, :ttl,
                CAST(CAST(:queues AS text) AS json), :routed
            ), CAST(pg_current_xact_id() AS text)""",
            **_values(event, queues, routed),
        )
        cast(Any, self.transport).watch(int(transaction))
        return int(copies)

    def _holding_leases(self) -> str:
        # Nobody takes the partitions of a member whose row is locked, so that must not last.
        limit = round(2000 * self.transport.broker.heartbeat)
        return f"""SELECT set_config('idle_in_transaction_session_timeout', '{limit}', true)
            FROM {{t}}members JOIN {{t}}leases ON member = id
            WHERE token IN ({{each :tokens}}) FOR KEY SHARE"""

    def _verify(self, connection: SqlConnection) -> Steps[None]:
        if self.key in (notes := connection.notes):
            return
        if connection.vendor != "postgresql":
            raise self._elsewhere(f"a {connection.vendor} one")
        ((*identity, has_tables),) = yield self._statement(
            f"{_IDENTITY}, to_regclass('{{t}}version') IS NOT NULL"
        )
        if tuple(identity) != self._identity:  # A restart changes it too.
            rows = yield partial(self._query, _IDENTITY)
            self._identity = rows and rows[0]
        name, own = identity[0], self.transport.broker._endpoints[0].path
        # If the bus cannot connect just now, the name is all that there is to go by.
        is_own = tuple(identity) == self._identity if self._identity else own in ("", name)
        if not is_own:
            raise self._elsewhere(f"{name!r} on its server")
        if not has_tables and self.may_migrate():
            yield partial(self.transport.check_tables, migrate=True)
        else:
            query = self._statement("SELECT max(version) FROM {t}version")
            # A snapshot from before the tables were made sees them empty.
            version = ((yield query)[0][0] or VERSION) if has_tables else 0
            if problem := version_problem(version, self.transport.shared):
                raise ConfigError(problem)
        notes[self.key] = True


class _SqliteDatabase(Database):
    """SQLite. Reads no table before a transaction has written, which could make the write fail."""

    _has_tables = False

    @property
    def handler_lock(self) -> HandlerLock:
        from eventbus.transports.sql._sqlite import handler_lock

        return handler_lock(self.transport.broker._endpoints[0].path)

    def migrate_before_start(self) -> None:
        with contextlib.suppress(BusError):  # The bus's connections try again, and report why.
            self.transport.check_tables(migrate=True, timeout=_START_TIMEOUT)

    def enqueue(
        self, connection: SqlConnection, event: BackendEvent, queues: Sequence[str], *, routed: bool
    ) -> Steps[int]:
        from eventbus.transports.sql._sqlite import ROUTE

        yield from self._verify(connection)
        rows = yield self._statement(
            f"""INSERT INTO {{t}}deliveries (queue, expires, {COLUMNS})
            SELECT queue || {{partition}}, {{now}} + :ttl, :topic, :body, :id, :content_type, :time,
                properties
            FROM (
                SELECT value AS queue FROM json_each(:queues)
                UNION SELECT queue FROM ({ROUTE}) WHERE :routed
            ) CROSS JOIN (SELECT :properties AS properties) LEFT JOIN {{t}}queues ON name = queue
            RETURNING 1""",
            **_values(event, queues, routed) | {"time": event.time and repr(event.time)},
        )
        self.transport.expect()
        return len(rows)

    def _verify(self, connection: SqlConnection) -> Steps[None]:
        if self.key in (notes := connection.notes):
            return
        if connection.vendor != "sqlite":
            raise self._elsewhere(f"a {connection.vendor} one")
        file = (yield "PRAGMA database_list", {})[0][2]
        own = self.transport.broker._endpoints[0].path
        if file != own and os.path.realpath(file or os.devnull) != os.path.realpath(own):
            raise self._elsewhere(file or "one in memory")
        if not self._has_tables:
            migrate = self.may_migrate()
            yield partial(self.transport.check_tables, migrate=migrate, timeout=_QUERY_TIMEOUT)
            self._has_tables = True
        notes[self.key] = True


_IDENTITY = (
    "SELECT current_database(), CAST(date_part('epoch', pg_postmaster_start_time()) AS text)"
)
"""Tells one database from all others, under whatever name and by whatever route it is reached."""


def database_of(transport: object) -> Database:
    """The `Database` for a transport that has transactions."""
    assert isinstance(transport, SqlTransport)
    sqlite = transport.shared.dialect.vendor == "sqlite"
    return _SqliteDatabase(transport) if sqlite else _PostgresDatabase(transport)


def _database_at(broker: Broker) -> Database:
    return database_of(transport_for(broker, None))


def _values(event: BackendEvent, queues: Sequence[str], routed: bool) -> dict[str, object]:
    names = "topic", "body", "id", "content_type", "time", "properties", "ttl"
    values: dict[str, object] = {name: getattr(event, name) for name in names}
    return values | {"queues": as_json(queues), "routed": routed}

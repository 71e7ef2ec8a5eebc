"""Runs statements on whatever the application calls its transaction, and never commits.

No library is imported here: an object can only be of a library that the application has imported.
Work is written once, as a generator that yields each statement and is sent its rows.
"""

import contextlib
import sys
from collections.abc import Callable, Generator
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from eventbus._errors import ConfigError
from eventbus.transports.sql._dialect import pyformat

T = TypeVar("T")

Statement: TypeAlias = tuple[str, dict[str, object]]
Steps: TypeAlias = Generator[Statement | Callable[[], object], Any, T]
"""A function that is yielded blocks, so under asyncio it is called on a thread."""

_KINDS = (
    "a psycopg or sqlite3 connection, a SQLAlchemy Session or Connection, or Django's connection; "
    "on an AsyncBus, also their async kinds"
)
_notes: WeakKeyDictionary[object, dict[object, object]] = WeakKeyDictionary()


class SqlConnection(NamedTuple):
    """A connection of any supported library, behind one way to execute a statement."""

    vendor: str
    raw: Any
    """The driver's own connection."""
    execute: Callable[[str, dict[str, object]], Any]
    """Takes parameters as `:name`, and gives the rows or something to await for them."""
    info: dict[object, object] | None = None
    """Notes that last as long as the connection, if its library has a place for them."""
    adapter: object = None
    """What SQLAlchemy puts around an async driver's connection."""

    @property
    def notes(self) -> dict[object, object]:
        """The bus's notes on this connection. Always new if it allows no weak reference."""
        if self.info is not None:
            return self.info
        try:
            return _notes.setdefault(self.raw, {})
        except TypeError:
            return {}

    @property
    def autocommits(self) -> bool:
        """Whether the next statement would surely commit by itself."""
        raw = self.raw
        if self.vendor == "sqlite":
            mode = raw.isolation_level is None or getattr(raw, "autocommit", None) is True
            return mode and not raw.in_transaction
        if hasattr(raw, "autocommit"):
            return raw.autocommit is True and raw.info.transaction_status == 0
        return getattr(self.adapter, "autocommit", None) is True  # asyncpg has no such mode.


def is_async(given: object) -> bool:
    """Whether the statements of a connection or a session must be awaited."""
    given = _connection_of(given)
    return (
        is_a(given, "psycopg", "AsyncConnection")
        or is_a(given, "aiosqlite", "Connection")
        or is_a(given, "sqlalchemy.ext.asyncio", "AsyncConnection", "AsyncSession")
        or is_a(given, "sqlalchemy.ext.asyncio", "async_scoped_session")
    )


def has_begun(given: Any) -> bool:
    """Whether a SQLAlchemy connection is in a transaction, or a session in an explicit one."""
    if is_a(session := getattr(given, "sync_session", given), "sqlalchemy.orm", "Session"):
        transaction = session.get_transaction()
        return transaction is not None and transaction.origin.name == "BEGIN"
    ask = getattr(given, "in_transaction", None)  # In sqlite3 that is no method.
    return callable(ask) and ask() is True


def in_savepoint(given: Any) -> bool | None:
    """Whether an async connection or session is in a savepoint. None if that is unknown."""
    if is_a(given, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        given = given()
    tells = is_a(given, "sqlalchemy.ext.asyncio", "AsyncConnection", "AsyncSession")
    return bool(given.in_nested_transaction()) if tells else None


def run(given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
    """Do some work on a connection or a session. Raises `ConfigError` for anything else."""
    return run_on(wrap(given), work)


def run_on(connection: SqlConnection, work: Callable[[SqlConnection], Steps[T]]) -> T:
    """Do some work on a connection whose statements block."""
    steps, rows = work(connection), None
    try:
        while True:
            step = steps.send(rows)
            rows = step() if callable(step) else connection.execute(*step)
    except StopIteration as end:
        result: T = end.value
        return result


async def run_async(given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
    """As `run`, for the async kinds too."""
    import asyncio

    awaits = is_async(given)
    connection = await _wrap_async(given) if awaits else wrap(given)
    steps, rows = work(connection), None
    try:
        while True:
            if callable(step := steps.send(rows)):
                rows = await asyncio.to_thread(step)
            else:
                rows = await connection.execute(*step) if awaits else connection.execute(*step)
    except StopIteration as end:
        result: T = end.value
        return result


def yielded_by(manager: object, value: object) -> object:
    """What stands for a transaction: what its context manager yields, or Django's connection."""
    if value is None and (django := sys.modules.get("django.db")) is not None:
        return django.connections[getattr(manager, "using", None) or django.DEFAULT_DB_ALIAS]
    return value


def wrap(given: object) -> SqlConnection:
    """Wrap a connection or a session whose statements block. Raises `ConfigError`."""
    found = _connection_of(given)
    if is_a(found, "psycopg", "Connection"):
        return SqlConnection("postgresql", found, partial(_psycopg, found))
    if is_a(found, "sqlite3", "Connection"):
        return SqlConnection("sqlite", found, partial(_sqlite3, found))
    if is_a(found, "sqlalchemy.orm", "Session", "scoped_session"):
        found = found.connection()
    if is_a(found, "sqlalchemy.engine", "Connection"):
        return _wrap_sqlalchemy(found, lambda sql, values: _rows(found.execute(_text(sql), values)))
    if is_django(found):
        found.ensure_connection()
        return SqlConnection(found.vendor, found.connection, partial(_django, found))
    if is_async(given):
        raise ConfigError(
            f"This {type(given).__name__} must be awaited. Await the call on an AsyncBus, in an "
            "async def handler."
        )
    raise unfit(given)


def unfit(given: object) -> ConfigError:
    """The error for something that is no transaction."""
    library, name = type(given).__module__.partition(".")[0], type(given).__name__
    kind = name if library == "builtins" else f"{library}'s {name}"
    return ConfigError(f"A transaction must be {_KINDS}; not {kind}.")


async def _wrap_async(given: object) -> SqlConnection:
    found = _connection_of(given)
    if is_a(found, "psycopg", "AsyncConnection"):
        return SqlConnection("postgresql", found, partial(_psycopg_async, found))
    if is_a(found, "aiosqlite", "Connection"):
        return SqlConnection("sqlite", found, found.execute_fetchall)
    if not is_a(found, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        found = await found.connection()

    async def execute(sql: str, values: dict[str, object]) -> list[Any]:
        return _rows(await found.execute(_text(sql), values))

    return _wrap_sqlalchemy(found.sync_connection, execute)


def is_django(given: object) -> bool:
    """Whether an object is one of Django's connections, or the proxy for the default one."""
    wrapper = is_a(given, "django.db.backends.base.base", "BaseDatabaseWrapper")
    return wrapper or is_a(given, "django.utils.connection", "ConnectionProxy")


def _connection_of(given: Any) -> Any:
    """The connection, if this is the block of psycopg's `connection.transaction()`."""
    return given.connection if is_a(given, "psycopg", "Transaction", "AsyncTransaction") else given


def is_a(given: object, module: str, *names: str) -> bool:
    """Whether an object is an instance of one of these classes, without importing their module."""
    library = sys.modules.get(module)
    return library is not None and any(
        issubclass(type(given), getattr(library, name, ())) for name in names
    )


def _psycopg(connection: Any, sql: str, values: dict[str, object]) -> list[Any]:
    psycopg = sys.modules["psycopg"]
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        prepare = None if connection.cursor_factory is psycopg.Cursor else False
        cursor.execute(pyformat(sql), values, prepare=prepare)
        return cursor.fetchall() if cursor.rownumber is not None else []


async def _psycopg_async(connection: Any, sql: str, values: dict[str, object]) -> list[Any]:
    psycopg = sys.modules["psycopg"]
    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        prepare = None if connection.cursor_factory is psycopg.AsyncCursor else False
        await cursor.execute(pyformat(sql), values, prepare=prepare)
        return await cursor.fetchall() if cursor.rownumber is not None else []


def _sqlite3(connection: Any, sql: str, values: dict[str, object]) -> list[Any]:
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        return [*cursor.execute(sql, values)]


def _django(connection: Any, sql: str, values: dict[str, object]) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(pyformat(sql), values or None)
        return [*cursor.fetchall()] if cursor.description else []


def _wrap_sqlalchemy(connection: Any, execute: Callable[..., Any]) -> SqlConnection:
    raw = connection.connection.driver_connection
    adapter = connection.connection.dbapi_connection
    return SqlConnection(connection.dialect.name, raw, execute, connection.info, adapter)


def _rows(result: Any) -> list[Any]:
    return [*result] if result.returns_rows else []


@lru_cache(maxsize=64)
def _text(sql: str) -> object:
    return sys.modules["sqlalchemy"].text(sql)

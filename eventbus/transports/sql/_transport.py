"""The part of the `Transport` that both databases share, and its crash log."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

from actors.model import QueueSpec
from actors.ports import CrashLog, Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from actors.supervision._threads import Lock
from eventbus._broker import Broker
from eventbus._errors import ConfigError, NotReady
from eventbus._url import parameter
from eventbus.transports.backend._connection import BackendConnection
from eventbus.transports.backend._transport import BackendTransport
from eventbus.transports.sql._backend import SharedState, SqlBackend
from eventbus.transports.sql._dialect import dialect_of

T = TypeVar("T")

_CRASH_LOG_TIMEOUT = 5.0
_CRASHES_KEPT = 7 * 86_400.0
"""A process that dies just after an ack leaves a count that nobody clears."""
_CLOSE_WAIT = 0.5
_MIGRATE_TIMEOUT = 600.0
_LOCATION_OPTIONS = ("host", "hostaddr", "port", "dbname", "service")
"""The options by which a URL's query can name the database."""


class SqlTransport(BackendTransport, ABC):
    """The `Transport` for one schema of one database."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(broker, SqlBackend)  # type: ignore[type-abstract]
        self.shared = SharedState(broker, dialect_of(broker), set(), [])
        location = [
            part
            for part in broker._queries[0].split("&")
            if parameter(part)[0] in _LOCATION_OPTIONS
        ]
        key = " ".join([broker._label, *sorted(location), self.shared.dialect.schema])
        self.features = self.features._replace(database=key, partitions=True)

    @abstractmethod
    def backend(self, *, listens: bool) -> SqlBackend: ...

    def crash_log(self) -> CrashLog:
        return _SqlCrashLog(self)

    @contextlib.contextmanager
    def opened(self, timeout: float) -> Iterator[SqlBackend]:
        """A connection for one block, whatever state the tables are in. Raises a `Setback`."""
        backend = self.backend(listens=False)
        connection = BackendConnection(backend, self.broker, timeout, strict=True)
        try:
            connection.open(backend.open)
            with connection.calling():
                yield backend
        finally:
            connection.close(timeout)

    def check_tables(self, *, migrate: bool, timeout: float = _MIGRATE_TIMEOUT) -> int:
        """Make or upgrade the tables, or only look. Returns the version that they had.

        Raises `ConfigError` if they cannot be used, and `NotReady` if the database is away.
        """
        try:
            with self.opened(timeout) as backend:
                return backend.check_tables(migrate=migrate)
        except Setback as setback:
            kind = ConfigError if isinstance(setback, Refusal) else NotReady
            raise kind(str(setback)) from None


class KeptConnection:
    """A connection that is opened when it is needed, and kept. Threads use it in turn.

    `timeout` and `strict` are as in `BackendConnection`.
    """

    def __init__(self, transport: SqlTransport, timeout: float, *, strict: bool = False) -> None:
        self._strict = strict
        self._transport = transport
        self._timeout = timeout
        self._lock = Lock()
        self._connection: BackendConnection | None = None
        self._aborts = 0

    def use(self, work: Callable[[SqlBackend], T]) -> T:
        """Do some work, and again if the connection was an old one that has been lost.

        Raises a `Setback`.
        """
        if not self._lock.acquire(self._timeout):
            raise Outage(f"{self._transport.broker._label} does not answer an earlier call.")
        try:
            if self._connection is not None:
                aborts, began = self._aborts, monotonic()
                try:
                    return self._use(work)
                except Setback:
                    if aborts != self._aborts or monotonic() - began >= self._timeout:
                        raise
            return self._use(work)
        finally:
            self._lock.release()

    def abort(self) -> None:
        """From another thread: make the running work raise."""
        self._aborts += 1
        if (connection := self._connection) is not None:
            connection.backend.abort()

    def close(self) -> None:
        """Close the connection. The next `use` opens a new one."""
        with self._lock:
            self._close()

    def close_or_abort(self) -> None:
        """Close the connection. If work holds it for long, abort that work, which closes it."""
        if not self._lock.acquire(_CLOSE_WAIT):
            self.abort()
            return
        try:
            self._close()
        finally:
            self._lock.release()

    def _use(self, work: Callable[[SqlBackend], T]) -> T:
        try:
            if self._connection is None:
                backend, broker = self._transport.backend(listens=False), self._transport.broker
                self._connection = BackendConnection(
                    backend, broker, self._timeout, strict=self._strict
                )
                self._connection.open()
            with self._connection.calling() as opened:
                return work(cast(SqlBackend, opened))
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close(self._timeout)


class _SqlCrashLog(CrashLog):
    """Keeps crash counts in a table, with a row for each event whose count is above 0."""

    def __init__(self, transport: SqlTransport) -> None:
        self._names = transport.names
        self._connection = KeptConnection(transport, _CRASH_LOG_TIMEOUT)

    def read(self, queue: QueueSpec, /) -> Mapping[str, int]:
        query = "SELECT event, crashes FROM {t}crashes WHERE queue = :queue"
        return dict(self._connection.use(lambda own: own.run(query, queue=self._names.of(queue))))

    def write(self, queue: QueueSpec, counts: Mapping[str, int], /) -> None:
        def write(backend: SqlBackend) -> None:
            with backend.writing():
                for event, count in sorted(counts.items()):
                    backend.run(
                        "INSERT INTO {t}crashes VALUES (:queue, :event, :count, {now} + :life) "
                        "ON CONFLICT (queue, event) DO UPDATE SET crashes = :count, "
                        "expires = excluded.expires"
                        if count
                        else "DELETE FROM {t}crashes WHERE queue = :queue AND event = :event",
                        queue=self._names.of(queue),
                        event=event,
                        count=count,
                        life=_CRASHES_KEPT,
                    )

        self._connection.use(write)

    def close(self) -> None:
        self._connection.close()

"""PostgreSQL, on psycopg 3. It keeps no state in a session but LISTEN, so PgBouncer will do."""

import contextlib
import os
import select
import socket
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from actors.ports import LoginRefusal, Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from actors.supervision._threads import Lock
from eventbus._broker import Broker, Endpoint
from eventbus._credentials import pem_files, reveal
from eventbus._errors import raise_problems
from eventbus._url import parameter
from eventbus.transports.backend import Backend, BackendEvent, Claim
from eventbus.transports.sql._backend import Rows, SharedState, SqlBackend, check_still_member
from eventbus.transports.sql._dialect import COLUMNS, as_json, pyformat
from eventbus.transports.sql._floors import Floors
from eventbus.transports.sql._transport import SqlTransport

_REFUSED_LOGINS = ("authentication failed", "no password supplied", "pg_hba", "does not exist")
"""libpq gives no SQLSTATE for an error in connecting."""
_PROBE_TIMEOUT = 0.25
_POOLED_POLL = 0.4
"""With its heartbeats and maintenance, an idle bus stays under five statements a second."""
_NEVER = 3600.0
_SURELY_ALIVE = 1.8
"""A member lives for two heartbeats but relies on fewer, as the server's clock may run faster."""
_COMMIT_POLL, _BUSY_COMMIT_POLL, _SLOWEST_COMMIT_POLL = 0.003, 0.025, 0.1
_TYPES = ["text", "float8", "text", "bytea", "text", "text", "float8", "text"]


class PostgresTransport(SqlTransport):
    """The `Transport` for PostgreSQL."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(broker)
        parts = {part for query in broker._queries for part in _libpq_query(query).split("&")}
        raise_problems([problem for part in sorted(parts) if (problem := _option_problem(part))])
        self._written: deque[int] = deque(maxlen=1000)
        self._watching = False
        self.gets_notifications = False
        """Whether notifications reach the connection that consumes."""

    def backend(self, *, listens: bool) -> SqlBackend:
        return PostgresBackend(self, listens=listens)

    def label_of(self, backend: Backend) -> str:
        return backend.url

    def watch(self, transaction: int) -> None:
        """From any thread: the application has published in this transaction.

        NOTIFY holds a lock of the whole server through a commit, so it is kept out of that one.
        The connection that publishes looks for its end, and notifies then.
        """
        self._written.append(transaction)
        if not self._watching and (driver := self.publishing_driver) is not None:
            self._watching = True
            driver.maintain()

    def written(self, *, watching: bool) -> list[int]:
        """Take the new transaction ids. Unless the caller is `watching`, the next one wakes it."""
        self._watching, found = watching, []
        with contextlib.suppress(IndexError):
            while True:
                found.append(self._written.popleft())
        return found


class PostgresBackend(SqlBackend):
    """One connection to PostgreSQL.

    A member lives while it renews its row, and is dead two heartbeats after the last renewal.
    """

    for_update = "FOR UPDATE"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    poll_interval = idle_poll = 0.5

    def __init__(self, transport: PostgresTransport, *, listens: bool) -> None:
        super().__init__(transport.shared, listens=listens)
        self._transport = transport
        self._connection: psycopg.Connection[Any] | None = None
        self._socket: socket.socket | None = None
        """A second descriptor, by which another thread can end a call."""
        self._aborting = Lock()
        self._floors = Floors()
        self._notified = False
        self._gets_notifications = not listens
        self._wraps = self._in_transaction = False
        """Whether each statement needs a transaction, to be READ COMMITTED; and if one is open."""
        self._open_transactions: dict[int, float] = {}
        self._renew_at = 0.0

    def open(self) -> None:
        connection, self.url = _connect(self.shared)
        self._connection = connection
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        ((pid, isolation, read_only),) = self.run(
            "SELECT pg_backend_pid(), current_setting('default_transaction_isolation'), "
            "current_setting('transaction_read_only')"
        )
        if read_only == "on":
            raise Outage(f"{self.url} is read-only, as a standby is. Name the primary.")
        pooled = pid != connection.info.backend_pid
        if isolation != "read committed" and not pooled:
            self.run("SET default_transaction_isolation = 'read committed'")
        if not pooled:  # A claim keeps its locks until the server has sent all its rows.
            limit = str(2000 * self.shared.broker.heartbeat)
            self.run("SELECT set_config('tcp_user_timeout', :limit, false)", limit=limit)
        self._wraps = isolation != "read committed" and pooled
        if self._listens:
            self._listen(connection, pooled=pooled)

    def disconnect(self) -> None:
        with self._aborting:
            if self._socket is not None:
                self._socket.close()
        if self._connection is not None:
            self._connection.close()

    def abort(self) -> None:
        with self._aborting, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def obstacle(self) -> str:
        return "It does not answer. Check the network, its load, and the locks on the bus's tables."

    def fileno(self) -> int | None:
        return self._connection.fileno() if self._connection and self._gets_notifications else None

    def notified(self) -> bool:
        assert self._connection is not None
        self._connection.pgconn.consume_input()
        while self._connection.pgconn.notifies() is not None:
            self._notified = True
        notified, self._notified = self._notified, False
        return notified

    def run(self, template: str, **parameters: object) -> Rows:
        if self._wraps and not self._in_transaction:
            with self.writing():
                return self.run(template, **parameters)
        with self._cursor() as cursor:
            cursor.execute(pyformat(self.shared.dialect.sql(template)), parameters, binary=True)
            return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        # A process that is suspended or cut off in the middle must not keep its locks.
        limit = f"idle_in_transaction_session_timeout = {2000 * self.shared.broker.heartbeat}"
        self._script(f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL {limit}")
        self._in_transaction = True
        try:
            yield
        except BaseException:
            with contextlib.suppress(psycopg.Error):
                self._script("ROLLBACK")
            raise
        else:
            self._script("COMMIT")
        finally:
            self._in_transaction = False

    def installed_version(self) -> int:
        if not self.run("SELECT to_regclass('{t}version') IS NOT NULL")[0][0]:
            return 0
        return int(self.run("SELECT coalesce(max(version), 0) FROM {t}version")[0][0])

    def run_migrations(self) -> None:
        dialect = self.shared.dialect
        with self.writing():
            self.run(
                "SELECT pg_advisory_xact_lock(hashtext(:name))", name=f"eventbus {dialect.schema}"
            )
            # A query of the catalog sees what another has just made; a cached look-up might not.
            tables = "SELECT tablename FROM pg_tables WHERE schemaname = :name"
            exists = ("version",) in self.run(tables, name=dialect.schema)
            version = self.run("SELECT max(version) FROM {t}version")[0][0] if exists else 0
            script = dialect.script(version)
            if self.run("SELECT 1 FROM pg_namespace WHERE nspname = :name", name=dialect.schema):
                # Even with IF NOT EXISTS, this needs a right that the schema's owner may lack.
                script = script.removeprefix(dialect.sql("CREATE SCHEMA IF NOT EXISTS {schema};"))
            if script:
                self._script(script)

    def maintain(self) -> float:
        wait = min(super().maintain(), self._notify_of_commits())
        if self.member is not None and self._renew_at <= monotonic():
            self._renew()
        half = self.shared.broker.heartbeat / 2
        return min(wait, half if self.member is None else self._renew_at - monotonic())

    def _renew(self) -> None:
        heartbeat = self.shared.broker.heartbeat
        self._renew_at = (began := monotonic()) + heartbeat / 2
        rows = self.run(
            """UPDATE {t}members SET expires = {now} + :life, wants = :wants WHERE id = :id
            RETURNING ARRAY(SELECT id FROM {t}members WHERE expires < {now})""",
            life=2 * heartbeat,
            wants=as_json([*self.wants, *self.consumers]),
            id=self.member,
        )
        check_still_member(rows)
        self.alive_until = began + _SURELY_ALIVE * heartbeat
        self.remove_dead(rows[0][0])

    def _save_wants(self) -> bool:
        self._renew()
        return True

    def _enrol(self, member: str) -> None:
        life = 2 * self.shared.broker.heartbeat
        self.alive_until = monotonic() + _SURELY_ALIVE * self.shared.broker.heartbeat
        self.run("INSERT INTO {t}members VALUES (:id, {now} + :life)", id=member, life=life)

    def _dead_members(self) -> Iterable[str]:
        return [id for (id,) in self.run("SELECT id FROM {t}members WHERE expires < {now}")]

    def _is_dead(self, member: str) -> bool:
        return member in self._dead_members()

    def _route(self, topics: Collection[str]) -> Iterable[tuple[str, str]]:
        query = "SELECT value, queue FROM ({each :topics}) AS topics, {t}route(value) AS queue"
        return self.run(query, topics=as_json([*topics]))

    def _insert(self, table: str, rows: Sequence[tuple[str | None, BackendEvent]]) -> None:
        timed = table == "timers"
        needs_clock = timed or any(event.ttl is not None for _, event in rows)
        now = self.run("SELECT {now}")[0][0] if needs_clock else 0.0
        columns = f"queue, expires, {COLUMNS}{', due, scope' * timed}"
        statement = self.shared.dialect.sql(f"COPY {{t}}{table} ({columns}) FROM STDIN BINARY")
        with self._cursor() as cursor, cursor.copy(statement) as copy:
            copy.set_types(_TYPES + ["float8", "text"] * timed)
            for queue, e in rows:
                expires = None if e.ttl is None else now + e.ttl
                row = queue, expires, e.topic, e.body, e.id, e.content_type, e.time, e.properties
                copy.write_row((*row, now + e.delay, getattr(e, "scope", None)) if timed else row)

    def _release_timers(self) -> None:
        self.run("SELECT {t}release_timers()")

    def _claim(self, wanted: Mapping[str, int]) -> list[Claim]:
        floors, is_new = self._floors, not self.wants
        self.wants = wanted.keys()
        if is_new:  # Others share their surplus only with a member that says what it wants.
            self._renew()
        if floors.needs_writers(began := monotonic()):
            floors.note_writers(*self.run("SELECT * FROM {t}writers()")[0])
        rows = self.run(
            f"""SELECT queue, seq, returned_to IS NOT NULL, {COLUMNS}, expires - {{now}}
            FROM {{t}}claim(
                :id, :names, CAST(:floors AS bigint[]), CAST(:rooms AS integer[]), :releases
            )
            UNION ALL SELECT NULL, 0, {", ".join(["NULL"] * 7)}, {{t}}next_timer()""",
            releases=self._may_release,
            id=self.member,
            names=[*wanted],
            floors=_array(map(floors.of, wanted)),
            rooms=_array(wanted.values()),
        )
        rows.sort(key=itemgetter(1))
        self._poll_by(rows.pop(0)[-1])  # The row numbered 0 is no event: it has the next timer.
        claims = [Claim(row[0], row[1], BackendEvent(*row[3:]), row[2]) for row in rows]
        floors.note_claims(wanted, claims, monotonic() - began)
        return claims

    def _settle(self, queues: Mapping[str, tuple[list[int], list[int]]]) -> None:
        self.run(
            """SELECT {t}settle(:id, name, CAST(done AS bigint[]), CAST(returned AS bigint[]))
            FROM unnest(CAST(:names AS text[]), CAST(:done AS text[]), CAST(:returned AS text[]))
            AS settled (name, done, returned)""",
            id=self.member,
            names=[*queues],
            done=[_array(done) for done, _ in queues.values()],
            returned=[_array(returned) for _, returned in queues.values()],
        )

    def _wake_others(self) -> None:
        self.run("SELECT pg_notify(:channel, '')", channel=self.shared.dialect.schema)
        self._notified = True  # Behind a pool, it does not hear itself.

    def _notify_of_commits(self) -> float:
        """Notify if a watched transaction has ended. Returns the seconds until the next poll."""
        transport, watched = self._transport, self._open_transactions
        if self._listens or not (watched or transport.publishing_driver):
            return _NEVER
        if new := transport.written(watching=bool(watched)):
            known, now = bool(watched), monotonic()
            watched.update(dict.fromkeys([*new, *transport.written(watching=True)], now))
            if not known:  # It has had no time to commit.
                return _COMMIT_POLL / 2
        if not watched:
            return _NEVER
        ((ended, _),) = self.run(
            """SELECT ended, CASE WHEN cardinality(ended) > 0 THEN pg_notify(:channel, '') END
            FROM (SELECT ARRAY(
                SELECT id FROM unnest(CAST(:ids AS bigint[])) AS id
                WHERE pg_visible_in_snapshot(CAST(CAST(id AS text) AS xid8), pg_current_snapshot())
            ) AS ended OFFSET 0) AS found""",
            channel=self.shared.dialect.schema,
            ids=_array(watched),
        )
        for transaction in ended:
            del watched[transaction]
        if ended and not self._transport.gets_notifications:
            transport.expect()
        age = monotonic() - max(watched.values(), default=monotonic())
        # While many commit, each poll and each notification serves more of them.
        crowd = _COMMIT_POLL * (len(new) + len(watched)) / 2
        return min(max(age / 20, _COMMIT_POLL, min(crowd, _BUSY_COMMIT_POLL)), _SLOWEST_COMMIT_POLL)

    def _listen(self, connection: psycopg.Connection[Any], *, pooled: bool) -> None:
        """Listen, unless a pool would drop notifications in silence. Then poll more often."""
        connection.add_notify_handler(lambda _: setattr(self, "_notified", True))
        self._gets_notifications = self._transport.gets_notifications = (
            not pooled or self._receives_own_notification(connection)
        )
        if self._gets_notifications:
            self._script(self.shared.dialect.sql("LISTEN {schema}"))
        else:
            self.poll_interval = self.idle_poll = _POOLED_POLL

    def _receives_own_notification(self, connection: psycopg.Connection[Any]) -> bool:
        # On a channel of its own, as the pool may leave some connection listening to it.
        channel = f"eventbus_{os.urandom(8).hex()}"
        self._script(f"LISTEN {channel}")
        with contextlib.closing(_connect(self.shared)[0]) as other:
            other.execute("SELECT pg_notify(%s, '')", [channel])
        poll = select.poll()
        poll.register(connection.fileno(), select.POLLIN)
        poll.poll(_PROBE_TIMEOUT * 1000)
        heard = self.notified()
        self._script(f"UNLISTEN {channel}")
        return heard

    def _script(self, statements: str) -> None:
        with self._cursor() as cursor:
            cursor.execute(statements)

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[psycopg.Cursor[Any]]:
        """A cursor. Errors that reconnecting cannot cure are translated by their SQLSTATE."""
        if self._connection is None:
            raise Outage("It is not connected.")
        try:
            with self._connection.cursor() as cursor:
                yield cursor
        except psycopg.errors.InsufficientPrivilege as error:
            raise Refusal(
                f"{self.url} refuses: {error.diag.message_primary}. Grant that, or have its owner "
                "run `eventbus migrate` and grant the use of the bus's tables and sequence."
            ) from None
        except (psycopg.DataError, psycopg.errors.ProgramLimitExceeded) as error:
            raise ValueError(error.diag.message_primary or str(error)) from None
        except psycopg.Error as error:
            if primary := error.diag.message_primary:  # Its context may quote an event.
                raise type(error)(primary) from None
            raise


def _array(numbers: Iterable[int]) -> str:
    return f"{{{','.join(map(str, numbers))}}}"


def _libpq_query(query: str) -> str:
    return "&".join(part for part in query.split("&") if parameter(part)[0] != "schema")


def _option_problem(part: str) -> str | None:
    """What is wrong with one part of a query. libpq's own words might quote a password."""
    try:
        conninfo_to_dict(f"postgresql://?{part}")
    except (psycopg.Error, UnicodeError):
        what = f"the option {parameter(part)[0]!r}" if "=" in part else "an option with no value"
        return (
            f"The URL has {what}, which libpq does not know or cannot read. Check its name, and "
            "in values percent-encode '%' as %25, '=' as %3D, '&' as %26 and a space as %20."
        )
    return None


def _connect(shared: SharedState) -> tuple[psycopg.Connection[Any], str]:
    """Connect to the first host that accepts, and return its label too. Raises a `Setback`."""
    broker, setbacks = shared.broker, list[Setback]()
    for endpoint in broker._endpoints:
        try:
            return _connect_to(broker, endpoint), endpoint.label
        except psycopg.Error as error:
            why = broker._without_secrets(str(error)).removeprefix("connection failed: ")
            refused = any(words in str(error) for words in _REFUSED_LOGINS)
            kind = LoginRefusal if refused else Outage
            setbacks.append(kind(f"Cannot connect to {endpoint.label}: {why}"))
    raise type(setbacks[0])(" ".join(map(str, setbacks)))


def _connect_to(broker: Broker, endpoint: Endpoint) -> psycopg.Connection[Any]:
    url, _, query = broker._url(endpoint).partition("?")
    options: dict[str, Any] = {"connect_timeout": 5, "fallback_application_name": "eventbus"}
    if len(broker._endpoints) > 1 or "," in endpoint.host:
        options["target_session_attrs"] = "read-write"
    options |= conninfo_to_dict(f"{url}?{_libpq_query(query)}") | {"client_encoding": "utf8"}
    with pem_files(broker.tls) as (ca, cert, key):
        if (tls := broker.tls) is not None:
            if (private := key or cert) is not None:
                os.chmod(private, 0o600)  # libpq insists.
            password = tls.key_password and reveal(tls.key_password, "key_password")
            options |= {"sslmode": "verify-full", "sslrootcert": ca or "system"}
            given = {"sslcert": cert, "sslkey": private, "sslpassword": password}
            options |= {name: value for name, value in given.items() if value}
        return psycopg.connect(autocommit=True, prepare_threshold=None, **options)

"""SQLite, in one file that the processes of one machine share.

`sqlite3` gives up the GIL for each row, and a busy thread then keeps it for 5 ms. So a batch goes
in and out as one JSON value, or the write lock would be held for seconds.
"""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

import msgspec

from actors.ports import Outage, Refusal
from actors.supervision._clock import monotonic
from actors.supervision._fork import after_fork
from eventbus._context import HandlerLock
from eventbus.transports.backend import BackendEvent, Claim
from eventbus.transports.sql._backend import Rows, SharedState, SqlBackend, check_still_member
from eventbus.transports.sql._dialect import COLUMNS, as_json
from eventbus.transports.sql._timers import padded
from eventbus.transports.sql._transport import SqlTransport

ROUTE = """
    WITH RECURSIVE steps (queue, pattern, topic) AS (
        SELECT queue, pattern || '.', iif(:topic = '', '', :topic || '.') FROM {t}bindings
        WHERE substr(:topic, 1, length(prefix)) = prefix
        UNION
        SELECT queue, iif(stays, pattern, substr(pattern, instr(pattern, '.') + 1)),
            iif(pattern GLOB '#.*' AND NOT stays, topic, substr(topic, instr(topic, '.') + 1))
        FROM steps, (SELECT 0 AS stays UNION ALL SELECT 1)
        WHERE CASE WHEN pattern GLOB '#.*' THEN NOT stays OR topic <> ''
            ELSE NOT stays AND topic <> '' AND substr(pattern, 1, instr(pattern, '.'))
                IN ('*.', substr(topic, 1, instr(topic, '.'))) END
    )
    SELECT queue FROM steps WHERE pattern = '' AND topic = ''
    UNION SELECT queue FROM {t}bindings WHERE pattern = :topic
"""
"""The queues that collect a topic. A step takes a word of both; a `#` may stay, or take none."""
_BUSY_TIMEOUT = 0.02
_SLOW_ATTEMPT = 1.0
"""An attempt at a statement that lasts this long is not waiting for a lock: see `_BUSY_TIMEOUT`."""
_CHECK_MEMBERS_EVERY = 0.5
_MOST_BYTES = 4 << 20
"""The most bytes of bodies claimed from one queue at once, unless a single body is larger.

They share one JSON value, and reading that takes about eight times their size in memory.
"""
_lock_files: set[int] = set()
_open_files: dict["SqliteBackend", tuple[int, int] | None] = {}
_inherited_files: set[tuple[int, int] | None] = set()
"""The files that were open at a fork. SQLite mistakes the parent's locks on them for its own."""
_handler_locks: dict[str, HandlerLock] = {}


def handler_lock(path: str) -> HandlerLock:
    """The lock by which handlers' transactions on one file take turns in this process."""
    return _handler_locks.get(path) or _handler_locks.setdefault(path, HandlerLock())


class SqliteTransport(SqlTransport):
    """The `Transport` for SQLite."""

    def backend(self, *, listens: bool) -> SqlBackend:
        return SqliteBackend(self.shared, listens=listens)


class SqliteBackend(SqlBackend):
    """One connection to a SQLite file.

    A member lives while it holds a file lock, as one long transaction would stop heartbeats.
    """

    poll_interval = idle_poll = 0.25

    def __init__(self, shared: SharedState, *, listens: bool) -> None:
        super().__init__(shared, listens=listens)
        self._path = shared.broker._endpoints[0].path
        self._connection: sqlite3.Connection | None = None
        self._lock_file: int | None = None
        self._aborted = False
        self._attempted_at = monotonic()
        self._check_at = 0.0

    def open(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise Refusal(f"sqlite:// needs SQLite 3.35, and Python has {sqlite3.sqlite_version}.")
        try:
            self._connection = sqlite3.connect(
                self._path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            fix = "Check that its folder exists, and may be written to."
            raise Refusal(f"Cannot open {self.url}: {error}. {fix}") from None
        _open_files[self] = file = _identity(self._path)
        if file in _inherited_files:
            raise Refusal(
                f"{self.url} was open when this process was forked, so SQLite could lose what it "
                "writes. Start the bus after the fork, or start processes with 'spawn'."
            )
        self.run("PRAGMA synchronous = FULL")

    def connect(self) -> None:
        super().connect()
        self.run("PRAGMA journal_mode = WAL")  # Or a reader would hold up every commit.
        if self._listens:
            self.join()  # Once it is ready, polling empty queues must need no write.

    def disconnect(self) -> None:
        if self._lock_file is not None and self.member is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._lock_path(self.member))
            _lock_files.discard(self._lock_file)
            os.close(self._lock_file)
        if self._connection is not None:
            self._connection.close()
        _open_files.pop(self, None)

    def abort(self) -> None:
        self._aborted = True

    def obstacle(self) -> str | None:
        lock = handler_lock(self._path)
        if not lock.locked():
            if monotonic() - self._attempted_at > _SLOW_ATTEMPT:
                return "A read or write of its file takes long. Check the disk and its load."
            return "Another connection keeps its write lock. End that transaction sooner."
        if monotonic() > lock.deadline:
            return "A handler's call has timed out and still runs, and keeps the write lock."
        return None  # It waits for a handler's call, which is no stall.

    def run(self, template: str, **parameters: object) -> Rows:
        if self._connection is None:
            raise Outage("It is not open.")
        while True:
            self._attempted_at = monotonic()
            try:
                return self._connection.execute(
                    self.shared.dialect.sql(template), parameters
                ).fetchall()
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in (
                    sqlite3.SQLITE_NOTADB,
                    sqlite3.SQLITE_READONLY,
                    sqlite3.SQLITE_CANTOPEN,
                ):
                    fix = "Check its path, and the permissions of the file and its folder."
                    raise Refusal(f"{self.url} cannot be used: {error}. {fix}") from None
                if code != sqlite3.SQLITE_BUSY or self._aborted:
                    raise
                time.sleep(0.001)  # SQLite does not wait where that might be a deadlock.

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._check_file()
        self.run("BEGIN IMMEDIATE")
        try:
            yield
            self.run("COMMIT")
        except BaseException:
            if self._connection is not None:
                self._connection.rollback()
            raise

    def installed_version(self) -> int:
        if not self.run("SELECT 1 FROM sqlite_master WHERE name = '{t}version' COLLATE NOCASE"):
            return 0
        return int(self.run("SELECT coalesce(max(version), 0) FROM {t}version")[0][0])

    def run_migrations(self) -> None:
        self.run("PRAGMA journal_mode = WAL")
        with self.writing():
            for statement in self.shared.dialect.script(self.installed_version()).split(";"):
                self.run(statement)

    def maintain(self) -> float:
        if self.member is not None and self._check_at <= monotonic():
            self._check_at = monotonic() + _CHECK_MEMBERS_EVERY
            self._check_file()
            self._check_member()
            self.remove_dead(self._dead_members())
        return min(super().maintain(), _CHECK_MEMBERS_EVERY if self._listens else 3600)

    def _enrol(self, member: str) -> None:
        os.makedirs(os.path.dirname(path := self._lock_path(member)), exist_ok=True)
        self._lock_file = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
        _lock_files.add(self._lock_file)
        fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        self.run("INSERT INTO {t}members (id) VALUES (:id)", id=member)

    def _dead_members(self) -> Iterable[str]:
        return [id for (id,) in self.run("SELECT id FROM {t}members") if self._is_dead(id)]

    def _is_dead(self, member: str) -> bool:
        try:
            with open(self._lock_path(member), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(self._lock_path(member))
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        return True

    def _lock_path(self, member: str) -> str:
        return os.path.join(f"{os.path.realpath(self._path)}-members", os.path.basename(member))

    def _check_file(self) -> None:
        """SQLite goes on with a file that has been removed, where no other process finds it."""
        if _identity(self._path) != _open_files.get(self):
            raise Outage(f"The file of {self.url} has been removed or replaced.")

    def _check_member(self) -> None:
        check_still_member(self.run("SELECT 1 FROM {t}members WHERE id = :id", id=self.member))

    def _route(self, topics: Collection[str]) -> Iterable[tuple[str, str]]:
        query = f"SELECT json_group_array(queue) FROM ({ROUTE})"
        found = ((topic, self.run(query, topic=topic)[0][0]) for topic in topics)
        return [(topic, queue) for topic, queues in found for queue in msgspec.json.decode(queues)]

    def _insert(self, table: str, rows: Sequence[tuple[str | None, BackendEvent]]) -> None:
        bodies, places, fields = bytearray(b"."), dict[int, int](), []
        for queue, e in rows:
            if id(e) not in places:
                places[id(e)] = len(bodies) + 1
                bodies += e.body
            sent = None if e.time is None else repr(e.time)
            timer = padded(e.delay), getattr(e, "scope", None)
            body = places[id(e)], len(e.body)
            fields.append(
                (queue, e.ttl, e.topic, *body, e.id, e.content_type, sent, e.properties, *timer)
            )
        value, timed = [f"json_extract(value, '$[{at}]')" for at in range(11)], table == "timers"
        self.run(
            f"""INSERT INTO {{t}}{table} (queue, expires, {COLUMNS}{", due, scope" * timed})
            SELECT {value[0]}, {{now}} + {value[1]}, {value[2]},
                substr(:bodies, {value[3]}, {value[4]}), {", ".join(value[5:9])}
                {f", {{now}} + {value[9]}, {value[10]}" * timed}
            FROM json_each(:fields)""",
            bodies=bodies,
            fields=as_json(fields),
        )

    def _release_timers(self) -> None:
        due = "FROM {t}timers WHERE due <= {now} ORDER BY due, seq"
        if not self.run(f"SELECT 1 {due} LIMIT 1"):
            return
        with self.writing():
            ((found,),) = self.run(
                f"""SELECT json_group_array(json_array(seq, queue, topic))
                FROM (SELECT seq, queue, topic {due} LIMIT 1000)"""
            )
            timers, routes = msgspec.json.decode(found), defaultdict[str, list[str]](list)
            for topic, queue in self._route({topic for _, queue, topic in timers if queue is None}):
                routes[topic].append(queue)
            self.run(
                f"""INSERT INTO {{t}}deliveries (queue, expires, {COLUMNS})
                SELECT target || {{partition}}, expires, {COLUMNS} FROM (
                    SELECT json_extract(value, '$[0]') AS timer,
                        json_extract(value, '$[1]') AS target
                    FROM json_each(:copies)
                ) CROSS JOIN {{t}}timers ON seq = timer LEFT JOIN {{t}}queues ON name = target""",
                copies=as_json(
                    [(seq, to) for seq, own, t in timers for to in ([own] if own else routes[t])]
                ),
            )
            seqs = as_json([seq for seq, _, _ in timers])
            self.run("DELETE FROM {t}timers WHERE seq IN ({each :seqs})", seqs=seqs)

    def _claim(self, wanted: Mapping[str, int]) -> list[Claim]:
        if not wanted.keys() <= {*self.wants}:
            self._note_wants({*self.wants, *wanted} if len(self.wants) < 4096 else {*wanted})
        look = """SELECT json_group_array(value), (SELECT min(due) FROM {t}timers) - {now}
            FROM json_each(:names)
            WHERE EXISTS (SELECT 1 FROM {t}deliveries WHERE queue = value AND owner IS NULL)"""
        ((ready, wait),) = self.run(look, names=as_json([*wanted]))
        if wait is not None and wait <= 0 and self._may_release:
            self._release_timers()
            ((ready, wait),) = self.run(look, names=as_json([*wanted]))
        self._poll_by(wait)
        if not (names := msgspec.json.decode(ready)):
            return []
        with self.writing():
            self._check_member()
            return [claim for name in names for claim in self._claim_from(name, wanted[name])]

    def _save_wants(self) -> bool:
        return self._note_wants(self.wants)

    def _note_wants(self, queues: Collection[str]) -> bool:
        """Store the wanted queues, unless the write lock is taken. The next fetch tries again."""
        assert self._connection is not None
        wants = as_json([*(name for name in queues if name.startswith("queue:")), *self.consumers])
        update = self.shared.dialect.sql("UPDATE {t}members SET wants = ? WHERE id = ?")
        with contextlib.suppress(sqlite3.OperationalError):
            self._connection.execute(update, (wants, self.member))
            self.wants = queues
            return True
        return False

    def _claim_from(self, queue: str, room: int) -> list[Claim]:
        oldest = (
            "FROM {t}deliveries WHERE queue = :queue AND owner IS NULL ORDER BY seq LIMIT :room"
        )
        size = f"SELECT total(bytes) FROM (SELECT length(body) AS bytes {oldest})"
        while room > 1 and self.run(size, queue=queue, room=room)[0][0] > _MOST_BYTES:
            room //= 2
        ((found,),) = self.run(
            f"""SELECT json_group_array(json_array(
                seq, returned_to IS NOT NULL, topic, hex(body), id, content_type, time, properties,
                expires - {{now}}
            )) FROM (SELECT * {oldest})""",
            queue=queue,
            room=room,
        )
        own = f"UPDATE {{t}}deliveries SET owner = :id WHERE seq IN (SELECT seq {oldest})"
        self.run(own, id=self.member, queue=queue, room=room)
        rows = sorted(msgspec.json.decode(found), key=itemgetter(0))
        return [
            Claim(
                *(queue, seq),
                BackendEvent(topic, bytes.fromhex(body), id, kind, sent and float(sent), rest, ttl),
                bool(again),
            )
            for seq, again, topic, body, id, kind, sent, rest, ttl in rows
        ]

    def _settle(self, queues: Mapping[str, tuple[list[int], list[int]]]) -> None:
        actions = (
            "DELETE FROM {t}deliveries",
            "UPDATE {t}deliveries SET owner = NULL, returned_to = queue",
        )
        with self.writing():
            for side, action in enumerate(actions):
                if seqs := [seq for both in queues.values() for seq in both[side]]:
                    own = "WHERE seq IN ({each :seqs}) AND owner = :id"
                    self.run(f"{action} {own}", seqs=as_json(seqs), id=self.member)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


def _after_fork() -> None:
    """A child must not keep its parent's members alive, nor wait for its parent's handlers."""
    _handler_locks.clear()
    _inherited_files.update(filter(None, _open_files.values()))
    while _lock_files:
        with contextlib.suppress(OSError):
            os.close(_lock_files.pop())


after_fork.append(_after_fork)

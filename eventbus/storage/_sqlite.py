"""The SQLite file of a store: creating and checking it, committing and reading, and its errors."""

from __future__ import annotations

import errno
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.model import Change, Row
from actors.store import Inventory, QueueStatistics
from actors.supervision._fork import after_fork
from eventbus._errors import StoreError
from eventbus.storage import Store, _records
from eventbus.storage._file import FileLock, ReservedSpace
from eventbus.storage._records import BLOCK, Corruption, Pack, checksum

if TYPE_CHECKING:
    from sqlite3 import Connection

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"EvBs")
_PAGE_SIZE = 4096
_EMPTY_PAGES = 5

_SELECT_PACKS = """
    SELECT shelf, block, live, gone, size, checksum, data FROM packs LEFT JOIN contents USING (id)
"""

# The masks stand apart from the data, since SQLite rewrites a whole record to change a part of it.
# These names are in store files: `shelf` is a stored queue, and `sources` holds the queue specs.
_SCHEMA = f"""
    PRAGMA page_size = {_PAGE_SIZE};
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE packs (
        shelf TEXT, block INTEGER, id INTEGER, live INTEGER, gone INTEGER, size INTEGER,
        checksum INTEGER, PRIMARY KEY (shelf, block, id)
    ) WITHOUT ROWID;
    CREATE TABLE contents (id INTEGER PRIMARY KEY, data BLOB);
    CREATE TABLE sources (name TEXT PRIMARY KEY, checksum INTEGER, data BLOB) WITHOUT ROWID;
    COMMIT;
    PRAGMA journal_mode = WAL;
"""

# Every statement gives up the GIL, and waits up to 5 ms to get it back from a busy publisher. So a
# commit is one INSERT of all its steps into a view, whose triggers carry them out in order.
_SESSION = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = FAST;
    PRAGMA journal_size_limit = 4194304;
    PRAGMA temp_store = MEMORY;
    PRAGMA busy_timeout = 0;
    CREATE TEMP VIEW steps (verb, name, block, mask, size, checksum, data)
        AS SELECT 0, 0, 0, 0, 0, 0, 0;
    CREATE TEMP TRIGGER put INSTEAD OF INSERT ON steps WHEN new.verb = 'put' BEGIN
        INSERT INTO contents (data) VALUES (new.data);
        INSERT INTO packs
            VALUES (new.name, new.block, last_insert_rowid(), new.mask, 0, new.size, new.checksum);
    END;
    CREATE TEMP TRIGGER remove INSTEAD OF INSERT ON steps WHEN new.verb = 'remove' BEGIN
        UPDATE packs SET live = live & ~new.mask, gone = gone | (live & new.mask)
            WHERE shelf = new.name AND block = new.block AND live & new.mask;
        DELETE FROM packs WHERE shelf = new.name AND block = new.block AND live = 0;
    END;
    CREATE TEMP TRIGGER clear INSTEAD OF INSERT ON steps WHEN new.verb = 'clear' BEGIN
        DELETE FROM packs WHERE shelf = new.name;
    END;
    CREATE TEMP TRIGGER note INSTEAD OF INSERT ON steps WHEN new.verb = 'note' BEGIN
        DELETE FROM sources WHERE name = new.name;
        INSERT INTO sources SELECT new.name, new.checksum, new.data WHERE new.data IS NOT NULL;
    END;
    CREATE TEMP TRIGGER emptied AFTER DELETE ON main.packs BEGIN
        DELETE FROM contents WHERE id = old.id;
    END;
"""
_STEPS_AT_ONCE = 128
_BYTES_AT_ONCE = 2 << 20
"""The data in one statement is limited, since SQLite holds several copies of it."""
_READ = f"""{_SELECT_PACKS}
    WHERE shelf = :shelf AND block BETWEEN :first AND :last
        AND (block > :first OR live & :first_mask) AND (block < :last OR live & :last_mask)
    ORDER BY block, id
"""
_READ_BYTES = 1 << 20
_MAX_FREE_PAGES = 128
_SHRINK_PAGES = 1024


class SqliteStorage:
    """The `Storage` of one file. It can be reopened, and every failure is a `StoreError`."""

    def __init__(self, store: Store) -> None:
        self.max_bytes = store.max_bytes
        self.progress = 0
        self._path = os.path.realpath(store._file)
        self._lock = FileLock(self._path)
        self._reserved = ReservedSpace(os.path.dirname(self._path))
        self._db: Connection | None = None
        self._syncing = True
        self._used = self._free = 0  # In pages.

    @property
    def used(self) -> int:
        return (self._used - _EMPTY_PAGES) * _PAGE_SIZE

    def open(self) -> Inventory:
        if self._db is not None:
            raise StoreError(f"The store {self._path} is open already.")
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise StoreError(f"The store {self._path} is not a regular file. Give the path of one.")
        try:
            with self._explained("opened", opening=True):
                _OPEN.add(self)
                self._lock.acquire()
                _create_if_missing(self._path)
                inventory = _read_inventory(self._path)
                self._restrict_permissions()
                self._db = _connect(self._path)
                self._db.executescript(_SESSION)
                self._syncing = True
                self._measure(self._db)
        except BaseException:
            self.close()
            raise
        return inventory

    def commit(self, changes: Sequence[Change]) -> None:
        with self._explained("written"):
            db = self._connection()
            steps = [step for change in changes for step in _steps(change)]
            sync = any(change.put or change.notes or change.clear for change in changes)
            if sync != self._syncing:
                db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._syncing = sync
            try:
                self._write(db, steps)
            except (db.OperationalError, OSError):
                # The disk may be full. After a checkpoint, the log is reused from its start.
                self._reserved.release()
                db.execute("PRAGMA wal_checkpoint(RESTART)")
                self._write(db, steps)
        # The changes are safe, whatever becomes of the housekeeping.
        with suppress(db.Error):
            self._measure(db)
            if self._free > max(_MAX_FREE_PAGES, 3 * self._used):
                # Shrinking the file moves pages that are in use, so it goes by steps.
                pages = self._free if self._used <= _SHRINK_PAGES else _SHRINK_PAGES
                self._reserved.release()
                for _ in range(0, pages, _SHRINK_PAGES):
                    db.executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
                    self.progress += 1
                db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
                self._measure(db)

    def read(self, stored_queue: str, after: int, through: int, limit: int) -> Sequence[Row]:
        first, last = (after + 1) // BLOCK, through // BLOCK
        bounds = {"shelf": stored_queue, "first": first, "last": last}
        bounds["first_mask"] = _records.span(first, after, through)
        bounds["last_mask"] = _records.span(last, after, through)
        rows: list[Row] = []
        size = 0
        with self._explained("read"), closing(self._connection().execute(_READ, bounds)) as found:
            for record in map(Pack._make, found):
                try:
                    record.verify()
                except Corruption:
                    if rows:
                        break
                    raise
                rows += record.rows(after, through)
                size += len(record.data)
                if len(rows) >= limit or size >= _READ_BYTES:
                    break
        return rows[:limit]

    def close(self) -> None:
        self._reserved.release()
        db, self._db = self._db, None
        if db is not None:
            # What cannot be written back stays in the log, where the next opening finds it.
            with suppress(db.Error):
                db.close()
        self._lock.release()
        _OPEN.discard(self)

    def _connection(self) -> Connection:
        if self._db is None:
            raise StoreError(f"The store {self._path} is not open in this process.")
        return self._db

    def _write(self, db: Connection, steps: Sequence[tuple[Any, ...]]) -> None:
        if added := sum(len(step[-1]) for step in steps if step[0] == "put"):
            whole = (self._used + self._free) * _PAGE_SIZE
            self._reserved.hold(max(whole - os.path.getsize(self._path), 0) + added + added // 4)
        at_once = max(min(_STEPS_AT_ONCE, len(steps) * _BYTES_AT_ONCE // (added + 1)), 1)
        try:
            # A single statement is a transaction by itself.
            if len(steps) > at_once:
                db.execute("BEGIN")
            for start in range(0, len(steps), at_once):
                some = steps[start : start + at_once]
                places = ",".join(["(?,?,?,?,?,?,?)"] * len(some))
                db.execute(f"INSERT INTO steps VALUES {places}", list(chain.from_iterable(some)))
                self.progress += 1
            db.commit()
        finally:
            db.rollback()

    def _restrict_permissions(self) -> None:
        for path in (self._path, self._path + "-wal", self._path + "-shm"):
            with suppress(FileNotFoundError, PermissionError):
                if os.stat(path).st_mode & 0o077:
                    os.chmod(path, 0o600)

    def _measure(self, db: Connection) -> None:
        query = "SELECT * FROM pragma_page_count, pragma_freelist_count"
        ((pages, self._free),) = db.execute(query).fetchall()
        self._used = pages - self._free

    @contextmanager
    def _explained(self, verb: str, *, opening: bool = False) -> Iterator[None]:
        import sqlite3

        try:
            yield
        except (Corruption, OSError, sqlite3.Error, TypeError, ValueError, OverflowError) as error:
            raise StoreError(_explain(self._path, verb, error, opening)) from error

    def _abandon(self) -> None:
        """In a forked child: let go of the parent's file without touching it."""
        self._lock.abandon()
        self._reserved.release()
        db, self._db = self._db, None
        if db is not None:
            import ctypes

            # Closing a connection writes its log back and deletes it. With a reference that is
            # never given up, not even the interpreter's exit closes this one.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))


def _connect(path: str, options: str = "mode=rw") -> Connection:
    import sqlite3

    uri = f"{Path(path).as_uri()}?{options}"
    # A cached statement would keep a copy of the events that it last wrote.
    return sqlite3.connect(
        uri, uri=True, timeout=1, isolation_level=None, check_same_thread=False, cached_statements=0
    )


def _create_if_missing(path: str) -> None:
    """Make an empty store. It appears whole or not at all, wherever the process dies."""
    if _size(path):  # An empty file, such as `tempfile` makes, counts as missing.
        return
    if _size(path + "-wal"):
        raise Corruption("it is missing or empty, and its -wal file is not")
    draft = path + "-new"
    for suffix in ("-new", "-new-journal", "-new-wal", "-new-shm", "-wal", "-shm"):
        Path(path + suffix).unlink(missing_ok=True)
    try:
        # SQLite gives its side files the mode of the main one.
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        with closing(_connect(draft)) as db:
            db.executescript(_SCHEMA)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _read_inventory(path: str) -> Inventory:
    """Read and check all of a store, by a connection that cannot write to it."""
    with open(path, "rb") as file:
        header = file.read(100)
    if header[:16] != b"SQLite format 3\0" or int.from_bytes(header[68:72]) != _APPLICATION_ID:
        raise StoreError(
            f"{path} is not an eventbus store, or its header is damaged. It was left as it is. "
            "Give another path, or move the file away."
        )
    # Where there is no log to read, `immutable` keeps SQLite from making one.
    options = "mode=ro" if _size(path + "-wal") else "immutable=1"
    with closing(_connect(path, options)) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StoreError(
                f"The store {path} has format version {version}, from a newer eventbus; this one "
                f"reads version {VERSION}. It was left as it is. Upgrade eventbus to open it."
            )
        if version != VERSION:
            raise Corruption(f"it claims format version {version}")
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise Corruption(" ".join(verdict.split()))
        return _inventory(db)


def _inventory(db: Connection) -> Inventory:
    statistics: dict[str, QueueStatistics] = {}
    packs = 0
    for pack in map(Pack._make, db.execute(_SELECT_PACKS)):
        pack.verify()
        packs += 1
        size = sum(len(row.message.body) for row in pack.rows()) if pack.gone else pack.size
        rows, total, last = statistics.get(pack.stored_queue, QueueStatistics())
        rows += pack.live.bit_count()
        statistics[pack.stored_queue] = QueueStatistics(rows, total + size, max(last, pack.last))
    if db.execute("SELECT count(*) FROM contents").fetchone() != (packs,):
        raise Corruption("some of its events belong to no queue")
    specs = {}
    for name, crc, data in db.execute("SELECT name, checksum, data FROM sources"):
        if not (isinstance(name, str) and isinstance(data, bytes) and crc == checksum(name, data)):
            raise Corruption("the record of a queue does not match its checksum")
        specs[name] = _records.decode_queue(data)
    return Inventory(statistics, specs)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _steps(change: Change) -> Iterator[tuple[Any, ...]]:
    """A change as rows for the view `steps`."""
    for stored_queue in change.clear:
        yield "clear", stored_queue, 0, 0, 0, 0, None
    for stored_queue, rows in change.put:
        for new in _records.pack(stored_queue, rows):
            yield "put", stored_queue, new.block, new.live, new.size, new.checksum, new.data
    for stored_queue, seqs in change.remove:
        masks: dict[int, int] = defaultdict(int)
        for seq in seqs:
            masks[seq // BLOCK] |= 1 << seq % BLOCK
        for block, mask in masks.items():
            yield "remove", stored_queue, block, mask, 0, 0, None
    for name, spec in change.notes:
        data = None if spec is None else _records.encode_queue(spec)
        yield "note", name, 0, 0, 0, checksum(name, data or b""), data


def _explain(path: str, verb: str, error: Exception, opening: bool) -> str:
    code = getattr(error, "sqlite_errorname", "")
    number = getattr(error, "errno", None)
    if (
        isinstance(error, Corruption | UnicodeDecodeError)
        or code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        or (opening and code == "SQLITE_ERROR")  # A table or a column is missing.
    ):
        return (
            f"The store {path} is damaged: {error}. It was left as it is. Restore it from a "
            "backup, or move it away with its -wal file to start with an empty one."
        )
    if code == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some space on its disk, and keep the store's max_bytes under what is there."
    elif code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        fix = "Close the other program that is writing to it."
    elif code.startswith("SQLITE_IOERR"):
        fix = "Check that its disk is sound and not full, and any limit on the size of files."
    elif code or number:
        fix = "Check that its folder exists, and that this user may write to both."
    else:
        fix = "Leave that value out of the event."
    cause = getattr(error, "strerror", None) or error
    return f"The store {path} cannot be {verb}: {cause}. {fix}"


def _after_fork() -> None:
    while _OPEN:
        _OPEN.pop()._abandon()


_OPEN: weakref.WeakSet[SqliteStorage] = weakref.WeakSet()
after_fork.append(_after_fork)

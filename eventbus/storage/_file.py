"""The store file itself: its tables, its lock, and the disk space that it reserves."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING

from actors.ports import Inventory, QueueStatistics
from eventbus._errors import StoreError
from eventbus.storage._records import Corruption, Pack, checksum, decode_queue

if TYPE_CHECKING:
    from sqlite3 import Connection

VERSION = 1
APPLICATION_ID = int.from_bytes(b"EvBs")
PAGE_SIZE = 4096
EMPTY_PAGES = 5
_RESERVE_STEP = 256 << 10

SELECT_PACKS = """
    SELECT shelf, block, live, gone, size, checksum, data FROM packs LEFT JOIN contents USING (id)
"""

# The masks stand apart from the data, since SQLite rewrites a whole record to change a part of it.
_SCHEMA = f"""
    PRAGMA page_size = {PAGE_SIZE};
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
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


def connect(path: str, options: str = "mode=rw") -> Connection:
    import sqlite3

    uri = f"{Path(path).as_uri()}?{options}"
    # A cached statement would keep a copy of the events that it last wrote.
    return sqlite3.connect(
        uri, uri=True, timeout=1, isolation_level=None, check_same_thread=False, cached_statements=0
    )


def create_if_missing(path: str) -> None:
    """Make an empty store. It appears whole or not at all, wherever the process dies."""
    if _size(path):  # An empty file, such as `tempfile` makes, counts as missing.
        return
    if _size(path + "-wal"):
        raise Corruption("it is missing or empty, and its -wal file is not")
    draft = path + "-new"
    _remove(draft, draft + "-journal", draft + "-wal", draft + "-shm", path + "-wal", path + "-shm")
    try:
        # SQLite gives its side files the mode of the main one.
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        with contextlib.closing(connect(draft)) as db:
            db.executescript(_SCHEMA)
        os.replace(draft, path)
    finally:
        _remove(draft)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_inventory(path: str) -> Inventory:
    """Read and check all of a store, by a connection that cannot write to it."""
    with open(path, "rb") as file:
        header = file.read(100)
    if header[:16] != b"SQLite format 3\0" or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise StoreError(
            f"{path} is not an eventbus store, or its header is damaged. It was left as it is. "
            "Give another path, or move the file away."
        )
    # Where there is no log to read, `immutable` keeps SQLite from making one.
    options = "mode=ro" if _size(path + "-wal") else "immutable=1"
    with contextlib.closing(connect(path, options)) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StoreError(
                f"The store {path} has format version {version}, from a newer eventbus; this one "
                f"reads version {VERSION}. It was left as it is. Upgrade eventbus to open it."
            )
        if version != VERSION:
            raise Corruption(f"it claims format version {version}")
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise Corruption(" ".join(verdict.split()))
        return _inventory(db)


def _inventory(db: Connection) -> Inventory:
    statistics: dict[str, QueueStatistics] = {}
    packs = 0
    for pack in map(Pack._make, db.execute(SELECT_PACKS)):
        pack.verify()
        packs += 1
        size = sum(len(row.message.body) for row in pack.rows()) if pack.gone else pack.size
        rows, total, last = statistics.get(pack.stored_queue, QueueStatistics())
        statistics[pack.stored_queue] = QueueStatistics(
            rows + pack.live.bit_count(), total + size, max(last, pack.last)
        )
    if db.execute("SELECT count(*) FROM contents").fetchone() != (packs,):
        raise Corruption("some of its events belong to no queue")
    specs = {}
    for name, crc, data in db.execute("SELECT name, checksum, data FROM sources"):
        if not (isinstance(name, str) and isinstance(data, bytes) and crc == checksum(name, data)):
            raise Corruption("the record of a queue does not match its checksum")
        specs[name] = decode_queue(data)
    return Inventory(statistics, specs)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class FileLock:
    """Keeps a store to one bus, by an `flock` on a file beside it that ends with the process.

    Unlike SQLite's own locks, it also tells two buses of one process apart.
    """

    def __init__(self, store: str) -> None:
        self._store = store
        self._path = store + "-lock"
        self._fd: int | None = None

    def acquire(self) -> None:
        import fcntl

        while self._fd is None:
            self._fd = fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                holder = os.pread(fd, 300, 0).decode(errors="replace")
                self.abandon()
                if not isinstance(error, BlockingIOError):
                    raise
                if holder == _this_process():
                    holder = f"another bus in this {holder}"
                raise StoreError(
                    f"The store {self._store} is held by {holder or 'another process'}. "
                    "Stop that one first, or give each bus a store of its own."
                ) from None
            if not os.fstat(fd).st_nlink:
                # The last holder removed this file between our opening and our locking it.
                self.abandon()
        # A full disk must not keep a store from being drained.
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, 0)
            os.write(self._fd, _this_process().encode(errors="replace"))

    def release(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self.abandon()

    def abandon(self) -> None:
        """Close this process's handle alone. After a fork, the parent keeps the lock."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _this_process() -> str:
    # The arguments are left out, as they may hold a secret.
    program = os.path.basename(sys.argv[0] if sys.argv else "")[:100]
    named = "" if program in ("", "-c") else f" ({program})"
    return f"process {os.getpid()}{named} on {socket.gethostname()}"


class ReservedSpace:
    """Sets disk space aside in a nameless file, so that a store on a full disk can be drained.

    A removal is written to the log. On a full disk that works only if the log can first be written
    back and used again, for which the main file has to grow.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._size = 0

    def hold(self, size: int) -> None:
        """Reserve this many bytes and a margin. Raises `OSError` if the disk is too full."""
        if size + _RESERVE_STEP <= self._size or not hasattr(os, "posix_fallocate"):
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, size + 2 * _RESERVE_STEP)
        except OSError as error:
            # Some file systems cannot set space aside, and a store works on those too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.release()
                raise
        self._size = size + 2 * _RESERVE_STEP

    def release(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            file.close()

"""The tables of a store file: making them, and checking a file without changing it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from actors.ports import Inventory, QueueStatistics
from eventbus._errors import StoreError
from eventbus.storage._packs import Damage, Pack, checksum
from eventbus.storage._records import decode_queue

if TYPE_CHECKING:
    from sqlite3 import Connection

VERSION = 1
APPLICATION_ID = int.from_bytes(b"EvBs")
PAGE_SIZE = 4096
EMPTY_PAGES = 5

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


def create(path: str) -> None:
    """Make an empty store. It appears whole or not at all, wherever the process dies."""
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


def is_blank(path: str) -> bool:
    """Whether there is nothing yet, or only an empty file such as `tempfile` makes."""
    if _size(path):
        return False
    if _size(path + "-wal"):
        raise Damage("it is missing or empty, and its -wal file is not")
    return True


def survey(path: str) -> Inventory:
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
            raise Damage(f"it claims format version {version}")
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise Damage(" ".join(verdict.split()))
        return _inventory(db)


def _inventory(db: Connection) -> Inventory:
    store: dict[str, QueueStatistics] = {}
    packs = 0
    for pack in map(Pack._make, db.execute(SELECT_PACKS)):
        pack.verify()
        packs += 1
        size = sum(len(row.message.body) for row in pack.rows()) if pack.gone else pack.size
        rows, total, last = store.get(pack.stored_queue, QueueStatistics())
        store[pack.stored_queue] = QueueStatistics(
            rows + pack.live.bit_count(), total + size, max(last, pack.last)
        )
    if db.execute("SELECT count(*) FROM contents").fetchone() != (packs,):
        raise Damage("some of its events belong to no queue")
    specs = {}
    for name, crc, data in db.execute("SELECT name, checksum, data FROM sources"):
        if not (isinstance(name, str) and isinstance(data, bytes) and crc == checksum(name, data)):
            raise Damage("the record of a queue does not match its checksum")
        specs[name] = decode_queue(data)
    return Inventory(store, specs)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

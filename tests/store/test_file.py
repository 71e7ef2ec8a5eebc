"""The store file by itself, through the `Storage` port."""

import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.model import Change, Message, QueueSpec, Row
from actors.store import QueueStatistics
from eventbus import Store
from eventbus._errors import ConfigError, StoreError
from eventbus.storage._sqlite import SqliteStorage
from tests.store import sample

END = 1 << 60


@contextlib.contextmanager
def opened(path, **options):
    storage = SqliteStorage(Store(path, **options))
    inventory = storage.open()
    try:
        yield storage, inventory
    finally:
        storage.close()


def rows(seqs, size=250):
    return tuple(Row(seq, Message("t", (b"<%d>" % seq).ljust(size, b"."))) for seq in seqs)


def put(seqs, size=250, stored_queue="s"):
    return [Change(put=((stored_queue, rows(seqs, size)),))]


def remove(seqs, stored_queue="s"):
    return [Change(remove=((stored_queue, tuple(seqs)),))]


def read_all(storage, stored_queue="s"):
    found = []
    while page := storage.read(stored_queue, found[-1].seq if found else 0, END, 500):
        found += page
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"


def test_the_sample_of_format_1_opens_whole(path):
    shutil.copy(sample.path(1), path)
    deadline = pytest.approx(sample.DEADLINE - time.time() + time.monotonic(), abs=1)
    expected = {name: list(rows) for name, rows in sample.stored_queues(deadline).items()}
    expected["queue:billing"] = [
        row for row in expected["queue:billing"] if row.seq not in sample.REMOVED
    ]
    with opened(path) as (storage, inventory):
        found = {
            stored_queue: read_all(storage, stored_queue) for stored_queue in inventory.statistics
        }
    assert found == expected
    assert [type(row.target) for row in found["out:sample"]] == [
        type(row.target) for row in expected["out:sample"]
    ]
    assert inventory.queues == sample.SOURCES
    assert inventory.statistics == {
        stored_queue: QueueStatistics(
            len(rows), sum(len(row.message.body) for row in rows), rows[-1].seq
        )
        for stored_queue, rows in expected.items()
    }


STEPS = st.tuples(
    st.sampled_from(["put", "put", "remove", "remove", "read", "clear", "reopen"]),
    st.sampled_from("ab"),
    st.integers(0, 2**32),
)


@settings(max_examples=60, deadline=None)
@given(st.lists(STEPS, max_size=30))
def test_any_changes_leave_what_a_dictionary_would_hold(tmp_path_factory, steps):
    storage = SqliteStorage(Store(tmp_path_factory.mktemp("store") / "events.db"))
    storage.open()
    model, last, changes = {"a": {}, "b": {}}, {"a": 0, "b": 0}, []
    with contextlib.closing(storage):
        for verb, stored_queue, seed in [*steps, ("reopen", "a", 0)]:
            chance, held = random.Random(seed), model[stored_queue]
            if verb == "put":
                numbers = range(last[stored_queue] + 1, last[stored_queue] + 200)
                seqs = sorted(chance.sample(numbers, chance.randint(1, 150)))
                changes += put(seqs, chance.choice([0, 250, 5000]), stored_queue)
                held.update((row.seq, row) for row in changes[-1].put[0][1])
                last[stored_queue] = seqs[-1]
            elif verb == "remove":
                share = chance.choice([0.1, 0.9, 1])
                seqs = [seq for seq in range(last[stored_queue] + 5) if chance.random() < share]
                changes += remove(seqs, stored_queue)
                model[stored_queue] = {seq: held[seq] for seq in sorted(held.keys() - seqs)}
            elif verb == "clear":
                changes.append(Change(clear=(stored_queue,)))
                model[stored_queue], last[stored_queue] = {}, 0
            else:
                storage.commit(changes)
                changes = []
            if verb == "read":
                after, through = sorted(chance.randint(0, last[stored_queue] + 5) for _ in range(2))
                limit = chance.randint(1, 100)
                wanted = [row for seq, row in held.items() if after < seq <= through]
                assert storage.read(stored_queue, after, through, limit) == wanted[:limit]
            elif verb == "reopen":
                storage.close()
                assert storage.open().statistics == {
                    name: QueueStatistics(
                        len(it), sum(len(r.message.body) for r in it.values()), max(it)
                    )
                    for name, it in model.items()
                    if it
                }
                last = {name: max(it, default=0) for name, it in model.items()}
                assert read_all(storage, stored_queue) == list(held.values())


def test_a_commit_of_many_statements_happens_whole_or_not_at_all(path):
    bad = Row(1, Message("t", b"", headers={"too big": 1 << 70}))
    with opened(path) as (storage, _):
        with pytest.raises(StoreError, match="cannot be written"):
            storage.commit([*put(range(1, 20_000), 1), Change(put=(("other", (bad,)),))])
        assert read_all(storage) == []


def test_a_source_is_remembered_until_it_is_forgotten(path):
    kept = QueueSpec("queue", "kept", limit=3, overflow="drop_oldest")
    with opened(path) as (storage, _):
        storage.commit([Change(notes=(("kept", QueueSpec("queue", "kept")), ("gone", kept)))])
        storage.commit([Change(notes=(("kept", kept), ("gone", None)))])
    with opened(path) as (_, inventory):
        assert inventory.queues == {"kept": kept}


def test_large_rows_are_read_a_few_at_a_time(path):
    with opened(path) as (storage, _):
        storage.commit(put(range(1, 6), 2 << 20))
        assert [row.seq for row in storage.read("s", 0, END, 1000)] == [1]


def test_deadlines_survive_a_restart_of_the_monotonic_clock(path, monkeypatch):
    now = time.monotonic()
    with opened(path) as (storage, _):
        row = Row(1, Message("t", b"", expires=now + 100), due=now + 50)
        storage.commit([Change(put=(("s", (row,)),))])
    with opened(path) as (storage, _), monkeypatch.context() as patch:
        patch.setattr("eventbus.storage._records.monotonic", lambda: 7.0)
        (row,) = read_all(storage)
    assert (row.due, row.message.expires) == pytest.approx((57, 107), abs=10)


def test_removals_work_past_the_limit_and_give_the_space_back(path):
    with opened(path, max_bytes=8 << 20) as (storage, _):
        assert storage.used == 0
        storage.commit(put(range(1, 40_001)))
        assert storage.used >= 8 << 20
        for first in range(1, 40_001, 1000):
            storage.commit(remove(range(first, first + 1000)))
        assert storage.used == 0
        assert sum(map(len, contents(path.parent).values())) < 1 << 20


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty file"])
def test_only_the_owner_can_read_the_file_and_its_side_files(path, exists):
    umask = os.umask(0)
    try:
        if exists:
            path.touch()
        with opened(path) as (storage, _):
            storage.commit(put([1]))
            modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    finally:
        os.umask(umask)
    assert modes == {f"events.db{end}": 0o600 for end in ("", "-wal", "-shm", "-lock")}
    assert list(path.parent.iterdir()) == [path]


def test_a_second_holder_is_refused_by_any_name_of_the_file(path):
    alias = path.with_name("alias.db")
    alias.symlink_to(path)
    with opened(path) as (storage, _):
        for name in (path, alias):
            with pytest.raises(StoreError, match=f"another bus in this process {os.getpid()}"):
                SqliteStorage(Store(name)).open()
        storage.commit(put([1]))
    with opened(alias) as (storage, _):
        assert len(read_all(storage)) == 1


def make_newer(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")


def make_foreign(path):
    path.unlink()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE customers (name)")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (make_newer, "format version 2, from a newer eventbus"),
        (make_foreign, "not an eventbus store"),
        (lambda path: path.write_text("a shopping list"), "not an eventbus store"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "is damaged"),
        (lambda path: os.truncate(path, 200), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"<77>", b"<78>")), "checksum"),
    ],
    ids=["newer", "foreign", "text", "halved", "stump", "one byte"],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_as_it_is(path, spoil, words):
    with opened(path) as (storage, _):
        storage.commit(put(range(1, 500)))
    spoil(path)
    before = contents(path.parent)
    with pytest.raises(StoreError, match=words) as caught:
        SqliteStorage(Store(path)).open()
    assert str(path) in str(caught.value)
    assert contents(path.parent) == before


def test_no_flipped_bit_changes_what_is_read_in_silence(path):
    def load():
        with opened(path) as (storage, inventory):
            found = {
                stored_queue: read_all(storage, stored_queue)
                for stored_queue in inventory.statistics
            }
        bodies = {
            stored_queue: [(row.seq, row.message.body) for row in found[stored_queue]]
            for stored_queue in found
        }
        return inventory, bodies

    original = sample.path(1).read_bytes()
    path.write_bytes(original)
    expected, refused, chance = load(), 0, random.Random(1)
    used = [at for at, byte in enumerate(original) if byte]
    heads = [at + offset for at in range(0, len(original), 4096) for offset in range(12)]
    for at in [*range(100), *heads, *chance.sample(used, 400)]:
        damaged = bytearray(original)
        damaged[at] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            assert load() == expected, f"byte {at}"
        except StoreError:
            refused += 1
    assert refused > 300


def test_damage_while_it_is_open_stops_reading_at_that_row(path):
    with opened(path) as (storage, _):
        storage.commit(put(range(1, 500)))
    with opened(path) as (storage, _):
        with path.open("r+b") as file:
            file.seek(file.read().index(b"<300>"))
            file.write(b"<301>")
        good = storage.read("s", 0, END, 1000)
        assert good == list(rows(range(1, 300)))
        with pytest.raises(StoreError, match="is damaged"):
            storage.read("s", 299, END, 1000)


@pytest.mark.parametrize(
    ("name", "words"), [("absent/events.db", "folder exists"), (".", "not a regular file")]
)
def test_a_path_that_cannot_be_a_store_is_explained(tmp_path, name, words):
    with pytest.raises(StoreError, match=words):
        SqliteStorage(Store(tmp_path / name)).open()


@pytest.mark.parametrize("path", ["", None, b"events.db", ":memory:", "a\0b"])
def test_bad_settings_are_all_named_at_the_call(path):
    with pytest.raises(ConfigError) as caught:
        Store(path, max_bytes=0)
    assert len(caught.value.problems) == 2


FORKING = """
import os, signal, sys
from tests.store.test_file import SqliteStorage, Store, StoreError, put

storage = SqliteStorage(Store(sys.argv[1]))
storage.open()
storage.commit(put([1]))
if os.fork() == 0:
    storage.close()
    sys.exit()
os.wait()
try:
    SqliteStorage(Store(sys.argv[1])).open()
except StoreError:
    storage.commit(put([2]))
if os.fork() == 0:
    print("orphan", flush=True)
    sys.stdin.read()
    sys.exit()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_forked_child_neither_frees_the_lock_nor_keeps_it(path):
    command = [sys.executable, "-c", FORKING, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"orphan\n"
        parent.wait(30)
        with opened(path) as (storage, _):
            assert [row.seq for row in read_all(storage)] == [1, 2]


def test_sqlite_is_loaded_only_when_a_store_is_opened():
    program = "import sys, eventbus, eventbus.storage; print('sqlite3' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"

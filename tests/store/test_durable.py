"""Durable groups, retries and dead letters with no broker, through the public interface."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from actors.model import Change, Message, Row
from eventbus import Bus, Exchange, Full, Group, Queue, Reject, Retry, Store, StoreError
from eventbus.storage._sqlite import SqliteStorage
from tests.store import sample
from tests.support import wait_until

JOBS = Queue("jobs")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "events.db"


def drain(store, address, **options):
    """The events that a new bus finds."""
    events = []
    bus = Bus(store=store)
    bus.subscribe(address, events.append, **options)
    with bus:
        bus.wait_idle(30)
    return events


def data(events):
    return [event.data for event in events]


def reject(event):
    raise Reject("no")


def test_an_event_reaches_the_next_bus_whole_and_only_once(store):
    headers = {"tenant": "acme", "path": [1, {"deep": b"\xff"}]}
    with Bus(store=store) as bus:
        bus.declare(Group("billing", "orders.*"))
        bus.publish("orders.created", {"id": 7}, id="i", correlation_id="c", headers=headers)
        bus.publish("orders.created", "not kept", persist=False)
        bus.publish("orders.created", "expired", ttl=0.001)
    (event,) = drain(store, "orders.*", group="billing")
    assert (event.topic, event.data) == ("orders.created", {"id": 7})
    assert (event.id, event.correlation_id) == ("i", "c")
    assert event.headers == {"tenant": "acme", "path": (1, {"deep": b"\xff"})}
    assert drain(store, "orders.*", group="billing") == []


@pytest.mark.parametrize(
    ("bound", "sent"),
    [("orders.*", "orders.paid"), (Exchange("x", "direct", "k"), Exchange("x", "direct", "k"))],
    ids=["topic", "exchange"],
)
def test_a_group_collects_in_a_run_that_never_names_it(store, bound, sent):
    drain(store, bound, group="billing")
    with Bus(store=store) as bus:
        bus.publish(sent, 1, mandatory=True).wait(10)
    assert data(drain(store, bound, group="billing")) == [1]


def test_a_limit_holds_in_a_run_that_never_states_it(store):
    with Bus(store=store) as bus:
        bus.declare(Queue("jobs", limit=2))
    with Bus(store=store) as bus:
        for number in range(5):
            bus.publish(JOBS, number)
    with Bus(store=store) as bus:
        assert [letter.event.data for letter in bus.dead_letters("jobs")] == [0, 1, 2]


def test_stored_and_unstored_events_keep_their_order_through_a_long_backlog(store):
    seen = []
    with Bus(store=store) as bus:
        for number in range(15_000):
            bus.publish(JOBS, number, persist=number % 3 > 0, timeout=30)
        bus.subscribe(JOBS, lambda event: seen.append(event.data))
        bus.wait_idle(30)
    assert seen == list(range(15_000))


def test_a_retry_keeps_its_count_and_its_time_across_a_restart(store):
    failed = []

    def fail(event):
        failed.append(time.monotonic())
        raise ValueError("later")

    retry = Retry(attempts=2, delay=2)
    with Bus(store=store) as bus:
        bus.subscribe(JOBS, fail, retry=retry)
        bus.publish(JOBS, "job", id="i")
        wait_until(lambda: failed)
    assert len(failed) == 1
    (event,) = drain(store, JOBS, retry=retry)
    assert (event.id, event.attempt) == ("i", 2)
    assert time.monotonic() - failed[0] > 0.9
    assert drain(store, JOBS) == []


def test_dead_letters_are_listed_replayed_and_discarded_by_later_runs(store, caplog):
    caplog.set_level("CRITICAL", "eventbus")
    with Bus(store=store) as bus:
        bus.subscribe(JOBS, reject)
        for number in range(2500):
            bus.publish(JOBS, number, id=str(number))
        bus.wait_idle(30)
    with Bus(store=store) as bus:
        letters = bus.dead_letters("jobs", limit=1200)
        assert [letter.event.data for letter in letters] == list(range(1200))
        assert (letters[0].reason, letters[0].attempts) == ("rejected", 1)
        assert bus.replay("jobs", ids=["3", "2400", "unknown"]) == 2
        assert bus.discard("jobs", ids=[str(number) for number in range(2490)]) == 2488
    assert data(drain(store, JOBS)) == [3, 2400]
    with Bus(store=store) as bus:
        assert bus.replay("jobs") == 10
        assert bus.dead_letters("jobs") == []
    assert data(drain(store, JOBS)) == list(range(2490, 2500))


def test_a_deleted_group_stays_deleted(store):
    audit = Group("audit", "#", limit=1)
    with Bus(store=store) as bus:
        bus.declare(audit)
        bus.publish("t", 1)
        bus.publish("t", 2)
        bus.delete(audit)
    with Bus(store=store) as bus:
        bus.publish("t", 3)
        assert bus.dead_letters("audit") == []
    assert drain(store, "#", group="audit") == []


def test_a_full_store_blocks_publishers_until_events_leave_it(store):
    accepted, seen = 0, []
    with Bus(store=Store(store, max_bytes=1 << 20)) as bus:
        with pytest.raises(Full):
            for _ in range(5000):
                bus.publish(JOBS, bytes(1000), timeout=0.3)
                accepted += 1
        assert 700 < accepted < 1100
        bus.subscribe(JOBS, seen.append)
        for _ in range(2000):
            bus.publish(JOBS, bytes(1000), timeout=30)
        bus.wait_idle(30)
    assert len(seen) == accepted + 2000


def test_what_a_stop_interrupts_comes_again(store):
    started, release = threading.Event(), threading.Event()
    bus = Bus(store=store)
    bus.subscribe(JOBS, lambda event: (started.set(), release.wait(30)))
    bus.start()
    for number in range(3):
        bus.publish(JOBS, number).wait(10)
    assert started.wait(10)
    bus.stop(timeout=0.1)
    release.set()
    events = drain(store, JOBS)
    assert (data(events), events[0].redelivered) == ([0, 1, 2], True)


def test_a_bus_drains_the_sample_of_format_1(store):
    store.write_bytes(sample.path(1).read_bytes())
    numbers = []
    with Bus(store=store) as bus:
        (letter,) = bus.dead_letters("billing")
        bus.subscribe("orders.#", lambda event: numbers.append(event.data["id"]), group="billing")
        wait_until(lambda: len(numbers) == 97)
    assert (letter.error, letter.attempts) == ("ValueError: no such customer", 5)
    assert numbers == [number for number in range(1, 101) if number not in sample.REMOVED]


@pytest.mark.parametrize(
    ("at", "words"), [(63, "newer eventbus"), (-100, "is damaged")], ids=["newer", "damaged"]
)
def test_a_bus_does_not_start_on_a_file_that_it_cannot_trust(store, at, words):
    spoiled = bytearray(sample.path(1).read_bytes())
    spoiled[at] ^= 0x40
    store.write_bytes(spoiled)
    with pytest.raises(StoreError, match=words):
        Bus(store=store).start()
    assert store.read_bytes() == spoiled


def test_damage_under_a_running_bus_shows_in_its_status_and_spares_other_queues(store):
    with Bus(store=store) as bus:
        for number in range(20_000):
            bus.publish(JOBS, f"<{number}>", timeout=30)
    at, seen, others = store.read_bytes().index(b"<15000>"), [], []
    with store.open("r+b", buffering=0) as file, Bus(store=store) as bus:
        file.seek(at)
        file.write(b"!")
        bus.subscribe(JOBS, lambda event: seen.append(event.data))
        wait_until(lambda: "is damaged" in str(bus.status()), message=bus.status)
        assert not bus.status().ready
        bus.subscribe(Queue("other"), others.append)
        bus.publish(Queue("other"), 1)
        wait_until(lambda: others)
        bus.stop(timeout=0.5)
    assert 14_900 < len(seen) <= 15_000
    assert seen == [f"<{number}>" for number in range(len(seen))]


def test_an_object_by_reference_is_never_called_safe_in_the_store(store):
    with Bus(store=store) as bus, pytest.raises(StoreError, match="by reference"):
        bus.publish(JOBS, object(), codec="reference").wait(10)


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "durable_queue.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=60)
    assert "sent to grace@example.org at attempt 2" in output
    assert "gave up on nobody" in output


@pytest.mark.parametrize("path", ["events.db", "~/events.db"])
def test_a_path_means_one_file_wherever_the_program_goes(path, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    bus, got = Bus(store=path), []
    with bus:
        bus.publish(JOBS, 1).wait(30)
    monkeypatch.chdir(elsewhere)
    with bus:
        bus.subscribe(JOBS, lambda event: got.append(event.data))
        bus.wait_idle(30)
    assert (got, list(elsewhere.iterdir())) == ([1], [])


def test_deleting_a_queue_forgets_its_crash_counts(store):
    storage = SqliteStorage(Store(store))
    storage.open()
    storage.commit([Change(put=(("crashes:jobs", (Row(1, Message("", b"{}")),)),))])
    storage.close()
    with Bus(store=store) as bus:
        bus.delete(Queue("jobs"))
    assert storage.open().statistics == {}
    storage.close()

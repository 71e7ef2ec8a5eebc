"""Durable queues, with the store's answers coming late, failing, or cut off by a stop."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.ports import Delete, Stock
from actors.ticket import SAFE, Ticket, outcome
from actors.values import ToRetry
from eventbus.storage import Store
from eventbus.storage._sqlite import SqliteStorage
from eventbus.transports.local import _shelf
from tests.local.rig import DISK_FULL, STOPPED, Rig, SteppedShelves, source
from tests.support import wait_until

GROUP = source("group", "g", "t")


@pytest.fixture
def storage(tmp_path):
    with contextlib.closing(SqliteStorage(Store(tmp_path / "events.db"))) as storage:
        yield storage


def test_nothing_is_confirmed_or_delivered_before_its_commit(storage):
    shelves = SteppedShelves(storage)
    rig = Rig(GROUP, shelves=shelves)
    shelves.finish()
    tap, flushed = rig.tap(GROUP), Ticket()
    failing, loose, saved = rig.put(b"a"), rig.put(b"b", persist=False), rig.put(b"c")
    rig.inlet.flush(flushed)
    assert (outcome(failing), outcome(loose), rig.inlet.pending) == (None, SAFE, 2)
    assert (tap.bodies(), rig.probe()) == ([], 0)
    shelves.step(fail=True)
    assert (outcome(failing), outcome(flushed), tap.bodies()) == (DISK_FULL, None, [b"b"])
    shelves.step()
    assert (outcome(saved), outcome(flushed), tap.bodies()) == (SAFE, SAFE, [b"c"])


def test_a_slow_or_full_store_holds_up_only_what_it_would_have_to_keep(storage):
    shelves = SteppedShelves(storage)
    rig = Rig(GROUP, source("transient", "s", "other"), shelves=shelves)
    assert sum(rig.put() is not None for _ in range(10_100)) == 10_000
    shelves.finish()
    assert rig.put()
    shelves.roomy = False
    assert rig.put() is None
    assert rig.put(persist=False)
    assert rig.put(topic="other")


def test_a_stop_returns_what_is_not_committed(storage):
    rig = Rig(GROUP, shelves=SteppedShelves(storage))
    ticket = rig.put(b"late")
    assert [outgoing.message.body for outgoing in rig.inlet.close(STOPPED)] == [b"late"]
    assert outcome(ticket) == STOPPED


def test_a_stored_retry_is_reported_as_due_by_the_next_run(storage):
    shelves = SteppedShelves(storage)
    Rig(GROUP, shelves=shelves).put(target=ToRetry(GROUP, 100, 100))
    shelves.finish()
    storage.close()
    shelves = SteppedShelves(storage)
    rig = Rig(GROUP, shelves=shelves)
    rig.tap(GROUP)
    assert rig.probe() == 0
    shelves.finish()
    assert rig.probe() == pytest.approx(time.monotonic() + 100, abs=20)


def test_a_delete_also_removes_what_was_on_its_way_to_the_store(storage):
    shelves = SteppedShelves(storage)
    rig = Rig(GROUP, shelves=shelves)
    rig.put(b"old"), rig.put(b"older")
    with ThreadPoolExecutor(1) as pool:
        deleted = pool.submit(rig.transport.perform, Delete(GROUP))
        wait_until(lambda: len(shelves.requests) == 3)
        rig.inlet.expect("again", GROUP)
        rig.put(b"n")
        shelves.finish()
        deleted.result()
    storage.close()
    assert storage.open().shelves == {"queue:g": Stock(1, 1, 1)}


@pytest.mark.parametrize("limit", [None, 6])
@pytest.mark.parametrize("seed", range(40))
def test_every_safe_event_ends_exactly_once_whatever_the_timing(storage, monkeypatch, seed, limit):
    monkeypatch.setattr(_shelf, "PAGE", 2)
    monkeypatch.setattr(_shelf, "_HEAD_ROWS", 4)
    chance = random.Random(seed)
    group = GROUP._replace(limit=limit, overflow=limit and "dead_letter")
    graves = group._replace(dead=True)
    shelves = SteppedShelves(storage)
    rig = Rig(group, graves, shelves=shelves)
    taps = [rig.tap(group, 3), rig.tap(graves, 1)]
    tickets, loose, unsettled, retrying, first_seen, ended = [], set(), [], [], {}, []

    def receive():
        for tap in taps:
            for delivery in tap.take():
                unsettled.append((tap, delivery))
                if tap is taps[0] and not delivery.message.attempt:
                    first_seen.setdefault(int(delivery.message.body))

    def settle(how):
        tap, delivery = unsettled.pop(chance.randrange(len(unsettled)))
        if how == "requeue":
            tap.settle(requeues=(delivery.tag,))
        elif how == "retry":
            target = ToRetry(tap.flow.source, 0, 0)
            retrying.append((tap, delivery, rig.put(delivery.message.body, "t", target, attempt=2)))
        else:
            tap.settle(delivery.tag)
            ended.append(int(delivery.message.body))

    def store_answers(fail=False):
        shelves.step(fail)
        for tap, delivery, ticket in [each for each in retrying if outcome(each[2])]:
            retrying.remove((tap, delivery, ticket))
            if outcome(ticket) is SAFE:
                tap.settle(delivery.tag)
            else:
                tap.settle(requeues=(delivery.tag,))

    def restart():
        nonlocal shelves
        while shelves.requests:
            store_answers()
        rig.inlet.close(STOPPED)
        shelves.finish()
        storage.close()
        shelves = SteppedShelves(storage)
        rig.start(group, graves, shelves=shelves)
        taps[:] = [rig.tap(group, 3), rig.tap(graves, 1)]
        unsettled.clear()

    for _ in range(300):
        roll = chance.random()
        if roll < 0.3:
            persist = chance.random() < 0.8
            loose.update([] if persist else [len(tickets)])
            tickets.append(rig.put(b"%d" % len(tickets), persist=persist))
        elif roll < 0.6:
            store_answers(fail=chance.random() < 0.1)
        elif roll < 0.8:
            receive()
        elif roll < 0.99 and unsettled:
            settle(chance.choice(["ack", "ack", "ack", "requeue", "retry"]))
        elif roll >= 0.99:
            restart()
    restart()  # It spares us the pause after a failed commit.
    for _ in range(2000):
        receive()
        while unsettled:
            settle("ack")
        if not shelves.requests and rig.probe() is None and not any(t.deliveries for t in taps):
            break
        store_answers()
    shelves.finish()

    safe = [number for number, ticket in enumerate(tickets) if outcome(ticket) is SAFE]
    assert rig.probe() is None
    assert len(ended) == len(set(ended))
    assert set(safe) - loose <= set(ended) <= set(safe)
    if limit is None:
        assert list(first_seen) == safe
    storage.close()
    assert storage.open().shelves == {}

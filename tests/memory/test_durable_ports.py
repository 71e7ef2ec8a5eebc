"""Durable queues, with the store's answers coming late, failing, or cut off by a stop."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.model import ToRetry
from actors.ports import Delete
from actors.promise import SAFE, Promise, outcome
from actors.store import QueueStatistics
from eventbus.storage import Store
from eventbus.storage._sqlite import SqliteStorage
from eventbus.transports.memory import _backlog
from tests.memory.rig import DISK_FULL, STOPPED, Rig, SteppedStore, spec
from tests.support import wait_until

GROUP = spec("group", "g", "t")


@pytest.fixture
def storage(tmp_path):
    with contextlib.closing(SqliteStorage(Store(tmp_path / "events.db"))) as storage:
        yield storage


def test_nothing_is_confirmed_or_delivered_before_its_commit(storage):
    store = SteppedStore(storage)
    rig = Rig(GROUP, store=store)
    store.finish()
    tap, flushed = rig.tap(GROUP), Promise()
    failing, loose, saved = rig.put(b"a"), rig.put(b"b", persist=False), rig.put(b"c")
    rig.producer.flush(flushed)
    assert (outcome(failing), outcome(loose), rig.producer.pending) == (None, SAFE, 2)
    assert (tap.bodies(), rig.probe()) == ([], 0)
    store.step(fail=True)
    assert (outcome(failing), outcome(flushed), tap.bodies()) == (DISK_FULL, None, [b"b"])
    store.step()
    assert (outcome(saved), outcome(flushed), tap.bodies()) == (SAFE, SAFE, [b"c"])


def test_a_slow_or_full_store_holds_up_only_what_it_would_have_to_keep(storage):
    store = SteppedStore(storage)
    rig = Rig(GROUP, spec("transient", "s", "other"), store=store)
    assert sum(rig.put() is not None for _ in range(10_100)) == 10_000
    store.finish()
    assert rig.put()
    store.roomy = False
    assert rig.put() is None
    assert rig.put(persist=False)
    assert rig.put(topic="other")


def test_a_stop_returns_what_is_not_committed(storage):
    rig = Rig(GROUP, store=SteppedStore(storage))
    promise = rig.put(b"late")
    assert [outgoing.message.body for outgoing in rig.producer.close(STOPPED)] == [b"late"]
    assert outcome(promise) == STOPPED


def test_a_stored_retry_is_reported_as_due_by_the_next_run(storage):
    store = SteppedStore(storage)
    Rig(GROUP, store=store).put(target=ToRetry(GROUP, 100, 100))
    store.finish()
    storage.close()
    store = SteppedStore(storage)
    rig = Rig(GROUP, store=store)
    rig.tap(GROUP)
    assert rig.probe() == 0
    store.finish()
    assert rig.probe() == pytest.approx(time.monotonic() + 100, abs=20)


def test_a_delete_also_removes_what_was_on_its_way_to_the_store(storage):
    store = SteppedStore(storage)
    rig = Rig(GROUP, store=store)
    rig.put(b"old"), rig.put(b"older")
    with ThreadPoolExecutor(1) as pool:
        deleted = pool.submit(rig.transport.perform, Delete(GROUP))
        wait_until(lambda: len(store.requests) == 3)
        rig.producer.expect("again", GROUP)
        rig.put(b"n")
        store.finish()
        deleted.result()
    storage.close()
    assert storage.open().statistics == {"queue:g": QueueStatistics(1, 1, 1)}


@pytest.mark.parametrize("limit", [None, 6])
@pytest.mark.parametrize("seed", range(40))
def test_every_safe_event_ends_exactly_once_whatever_the_timing(storage, monkeypatch, seed, limit):
    monkeypatch.setattr(_backlog, "PAGE", 2)
    monkeypatch.setattr(_backlog, "_HEAD_ROWS", 4)
    chance = random.Random(seed)
    group = GROUP._replace(limit=limit, overflow=limit and "dead_letter")
    graves = group._replace(dead=True)
    store = SteppedStore(storage)
    rig = Rig(group, graves, store=store)
    taps = [rig.tap(group, 3), rig.tap(graves, 1)]
    promises, loose, unsettled, retrying, first_seen, ended = [], set(), [], [], {}, []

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
            target = ToRetry(tap.handle.queue, 0, 0)
            retrying.append((tap, delivery, rig.put(delivery.message.body, "t", target, attempt=2)))
        else:
            tap.settle(delivery.tag)
            ended.append(int(delivery.message.body))

    def store_answers(fail=False):
        store.step(fail)
        for tap, delivery, promise in [each for each in retrying if outcome(each[2])]:
            retrying.remove((tap, delivery, promise))
            if outcome(promise) is SAFE:
                tap.settle(delivery.tag)
            else:
                tap.settle(requeues=(delivery.tag,))

    def restart():
        nonlocal store
        while store.requests:
            store_answers()
        rig.producer.close(STOPPED)
        store.finish()
        storage.close()
        store = SteppedStore(storage)
        rig.start(group, graves, store=store)
        taps[:] = [rig.tap(group, 3), rig.tap(graves, 1)]
        unsettled.clear()

    for _ in range(300):
        roll = chance.random()
        if roll < 0.3:
            persist = chance.random() < 0.8
            loose.update([] if persist else [len(promises)])
            promises.append(rig.put(b"%d" % len(promises), persist=persist))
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
        if not store.requests and rig.probe() is None and not any(t.deliveries for t in taps):
            break
        store_answers()
    store.finish()

    safe = [number for number, promise in enumerate(promises) if outcome(promise) is SAFE]
    assert rig.probe() is None
    assert len(ended) == len(set(ended))
    assert set(safe) - loose <= set(ended) <= set(safe)
    if limit is None:
        assert list(first_seen) == safe
    storage.close()
    assert storage.open().statistics == {}

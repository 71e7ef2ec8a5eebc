"""Threads that race for one promise or for ids. These matter most on free-threaded Python."""

import threading
from concurrent.futures import ThreadPoolExecutor

from actors import promise as promises
from eventbus import Bus


def race(work, threads=4):
    start = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda number: (start.wait(), work(number))[1], range(threads)))


def test_all_threads_see_one_outcome_and_every_callback_runs_once():
    shared, called = [promises.Promise() for _ in range(20_000)], []

    def work(number):
        seen, failure = [], promises.Failure("lost", str(number))
        for promise in shared:
            promises.when_resolved(promise, lambda: called.append(None))
            promises.resolve(promise, failure)
            seen.append(promises.outcome(promise))
        return seen

    first, *others = race(work)
    assert all(seen == first for seen in others)
    assert len(called) == 4 * len(shared)


def test_threads_never_get_the_same_id():
    with Bus() as bus:
        new_id = bus._publisher.new_id
        ids = {id for some in race(lambda _: [new_id() for _ in range(100_000)]) for id in some}
    assert len(ids) == 400_000 and set(map(len, ids)) == {32}

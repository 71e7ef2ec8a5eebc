"""With no thread or descriptor left for a worker, fewer are used, and no attempt is spent."""

import json
import threading
from time import monotonic
from unittest.mock import Mock

import pytest

from actors.subscription.dispatch import Dispatcher
from actors.subscription.worker import WorkerExecutor
from actors.supervision._threads import Thread
from eventbus import Bus
from tests.support import wait_until

PROGRAM = """
import asyncio, contextlib, gc, json, logging, resource, threading
from tests.support import wait_until

def plain(event):
    time.sleep(0.005)

async def coroutine(event):
    await asyncio.sleep(0.005)

def passing(event, call_next):
    return call_next(event)

def leave(kind, count):
    '''Lower a limit of this process so that only so many more fit. Returns what undoes that.'''
    if kind == "descriptors":
        limit, most = resource.RLIMIT_NOFILE, len(os.listdir("/proc/self/fd")) - 1 + count
    else:  # Root may pass RLIMIT_NPROC, so each thread gets a stack that takes 4 GiB of addresses.
        threading.stack_size(4 << 30)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limit, most = resource.RLIMIT_AS, used + count * (4 << 30) + (3 << 30)
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (most, before[1]))
    return lambda: resource.setrlimit(limit, before)

def is_idle(bus):
    gc.collect()  # From Python 3.13, an ended thread keeps its stack until it is collected.
    with contextlib.suppress(TimeoutError):
        bus.wait_idle(0.5)
        return True

if __name__ == "__main__":
    pool, kind, count, stalls = json.loads(sys.argv[1])
    handler = {"tasks": coroutine, "mixed": coroutine, "returned": lambda e: coroutine(e)}
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    with Bus(middleware=[passing] * (pool == "mixed")) as bus:
        processes, workers = pool == "processes", 4 if pool == "processes" else 30
        subscription = bus.subscribe(
            "job", handler.get(pool, plain), workers=workers, processes=processes
        )
        subscription.pause()
        for n in range(200):
            bus.publish("job", n)
        undo = leave(kind, count)
        subscription.resume()
        if stalls:
            wait_until(lambda: stalls in bus.status().message, 20, bus.status)
            assert not bus.status().ready and bus.status().live
            undo()
        wait_until(lambda: is_idle(bus), 40, bus.status)
        undo()
        wait_until(lambda: bus.status().ready, 10, bus.status)
        acked = bus.status().subscriptions["job"].counters["acked"]
        print(acked, len(bus.dead_letters("job")), bus.status().live)
"""


@pytest.mark.parametrize(
    "case",
    [
        ("threads", "threads", 5, None),
        ("mixed", "threads", 5, None),
        ("returned", "threads", 5, None),
        ("processes", "threads", 7, None),
        ("processes", "descriptors", 12, None),
        ("tasks", "descriptors", 2, "Too many open files"),
    ],
    ids=lambda case: "-".join(map(str, case[:3])),
)
def test_every_event_is_handled_by_the_workers_that_fit(run, case):
    output = run(PROGRAM, json.dumps(case)).communicate(timeout=90)[0]
    assert output.count("runs with fewer workers") == 1
    assert output.endswith("\n200 0 True\n")


def test_one_worker_is_tried_alone_after_none_could_start():
    """Workers that start together can each get only a part of the threads that one needs."""
    dispatcher = Mock(_stuck=set(), _leases={}, _shortage=("no threads", 0, monotonic()))
    assert not Dispatcher._too_few_resources(dispatcher)
    dispatcher._leases[1] = Mock()
    assert Dispatcher._too_few_resources(dispatcher)
    dispatcher._shortage = "no threads", 0, monotonic() - 2
    assert not Dispatcher._too_few_resources(dispatcher)


def test_idle_workers_give_up_their_threads_after_one_has_found_no_room():
    executor = WorkerExecutor(Mock(workers=4), Mock(), Mock())
    workers = [Mock(declined=declined) for declined in (False, False, True)]
    executor._busy = dict(enumerate(workers))
    for lease in range(3):
        executor.finished(lease)
    assert [worker.stop.called for worker in workers] == [True, False, True]


def test_keys_wait_for_a_thread_and_the_status_says_so(monkeypatch):
    def start(thread, really=Thread.start):
        if thread.name == "Classifier":
            raise RuntimeError("can't start new thread")
        really(thread)

    seen = []
    with Bus() as bus:
        bus.subscribe("job", lambda event: seen.append(event.attempt), key=lambda event: 1)
        with monkeypatch.context() as patch:
            patch.setattr(Thread, "start", start)
            bus.publish("job")
            wait_until(lambda: "can't start new thread" in bus.status().message, 20, bus.status)
        wait_until(lambda: seen == [1] and bus.status().ready, 20, bus.status)


def test_an_idle_actor_that_gets_no_thread_back_is_reported(monkeypatch, caplog):
    def start(thread, really=Thread.start):
        if thread.name == "SubscriptionActor":
            raise RuntimeError("can't start new thread")
        really(thread)

    seen, others = [], set(threading.enumerate())
    with Bus() as bus:
        bus.subscribe("job", seen.append).wait_ready(20)
        wait_until(
            lambda: "SubscriptionActor" not in {t.name for t in {*threading.enumerate()} - others}
        )
        with monkeypatch.context() as patch:
            patch.setattr(Thread, "start", start)
            bus.publish("job")
            wait_until(lambda: "No thread can be started" in bus.status().message, 20, bus.status)
        wait_until(lambda: seen and bus.status().ready, 20, bus.status)
    assert caplog.text.count("is stalled") == 1


def test_a_child_that_can_start_no_thread_costs_no_attempt(run):
    program = run("""
import threading

def set_up():
    if not os.path.exists("tried"):
        open("tried", "w").close()
        threading.stack_size(1 << 60)

@bus.on("job", processes=True, initializer=set_up)
async def handle(event):
    print("attempt", event.attempt)

if __name__ == "__main__":
    with bus:
        bus.publish("job")
""")
    assert program.communicate(timeout=60)[0] == "attempt 1\n"

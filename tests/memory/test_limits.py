"""Limits and overflow in this process, through the public interface."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventbus import Bus, ConfigError, Full, Group, Queue, Unroutable
from tests.support import wait_until


@pytest.fixture(params=["memory", "store"])
def bus(request, tmp_path):
    bus = Bus(store=tmp_path / "events.db" if request.param == "store" else None)
    with bus:
        yield bus


@pytest.fixture(params=[None, "billing"], ids=["transient", "group"])
def group(request):
    return request.param


def paused(bus, address, **options):
    """A subscription that takes nothing until it is resumed, and the data that it then gets."""
    seen = []
    subscription = bus.subscribe(address, lambda event: seen.append(event.data), **options)
    subscription.wait_ready(10)
    subscription.pause()
    bus.wait_idle(10)
    return subscription, seen


def finish(bus, subscription):
    bus.flush(10)
    subscription.resume()
    bus.wait_idle(30)


def test_ten_thousand_events_may_wait_by_default():
    with Bus() as bus:
        subscription, seen = paused(bus, "orders.*")
        for number in range(10_000):
            bus.publish("orders.created", number, timeout=0)
        with pytest.raises(Full):
            bus.publish("orders.created", "one more", timeout=0.01)
        finish(bus, subscription)
    assert seen == list(range(10_000))


def test_a_full_subscription_blocks_its_own_topics_alone(bus, group):
    subscription, seen = paused(bus, "orders.*", group=group, limit=3)
    others = []
    bus.subscribe("#", lambda event: others.append(event.data))
    for number in range(3):
        bus.publish("orders.created", number, timeout=0)
    with pytest.raises(Full):
        bus.publish("orders.created", "refused", timeout=0.01)
    bus.publish("users.created", "unrelated", timeout=0)
    finish(bus, subscription)
    assert (seen, others) == ([0, 1, 2], [0, 1, 2, "unrelated"])


def test_blocked_publishers_lose_nothing_and_keep_their_order(bus, group):
    seen = []
    bus.subscribe("t", lambda event: seen.append(event.data), group=group, limit=16)

    def publish(name):
        for number in range(500):
            bus.publish("t", [name, number], timeout=30)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(publish, "abc"))
    bus.wait_idle(30)
    for name in "abc":
        assert [number for who, number in seen if who == name] == list(range(500))


def test_unsubscribing_frees_a_blocked_publisher(bus):
    subscription, _ = paused(bus, "t", limit=1)
    bus.publish("t", 1)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(bus.publish, "t", 2, timeout=30)
        with pytest.raises(TimeoutError):
            blocked.result(0.05)
        subscription.unsubscribe()
        blocked.result(10).wait(10)


BLOCKED = """
import signal
from eventbus import Bus, Full

signal.signal(signal.SIGINT, signal.default_int_handler)
with Bus() as bus:
    bus.subscribe("t", print, group="g", limit=1).unsubscribe()
    bus.publish("t")
    try:
        print("blocking", flush=True)
        bus.publish("t")
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_ctrl_c_interrupts_a_blocked_publisher():
    with subprocess.Popen([sys.executable, "-c", BLOCKED], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"blocking\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=20)[0] == b"interrupted\n"
        finally:
            child.kill()


def test_drop_oldest_keeps_the_newest_and_counts_the_rest(bus, group):
    subscription, seen = paused(bus, "t", group=group, limit=3, overflow="drop_oldest")
    for number in range(10):
        bus.publish("t", number, timeout=0)
    finish(bus, subscription)
    assert seen == [7, 8, 9]
    assert "'dropped_overflow': 7" in str(bus.status().as_dict())


def test_dead_letter_moves_the_oldest_even_while_nothing_is_taken(bus, group):
    subscription, seen = paused(bus, "t", group=group, limit=3, overflow="dead_letter")
    for number in range(10):
        bus.publish("t", number, timeout=0)
    name = group or subscription.name
    wait_until(lambda: len(bus.dead_letters(name)) == 7)
    letters = [(dead.event.data, dead.reason, dead.attempts) for dead in bus.dead_letters(name)]
    assert letters == [(number, "overflow", 0) for number in range(7)]
    finish(bus, subscription)
    assert seen == [7, 8, 9]


@pytest.mark.parametrize("limits", [{"limit": 5}, {"max_bytes": 20}], ids=["count", "bytes"])
def test_all_that_overflows_a_queue_comes_out_of_the_global_dead_letters(bus, limits):
    jobs, dead, live = Queue("jobs", **limits), [], []
    bus.declare(jobs)
    for number in range(1000, 7000):
        bus.publish(jobs, number)
    bus.flush(30)
    bus.subscribe("!!GLOBAL_DLQ", lambda event: dead.append(event.data))
    bus.subscribe(jobs, lambda event: live.append(event.data))
    bus.wait_idle(30)
    assert (dead, live) == (list(range(1000, 6995)), list(range(6995, 7000)))


def test_a_group_keeps_its_events_while_the_bus_is_stopped(bus):
    bus.declare(Group("audit", "orders.#"))
    bus.publish("orders.created", 1)
    bus.publish("orders.created", 2, persist=False)
    bus.stop()
    bus.start()
    bus.publish("orders.paid", 3)
    seen = []
    bus.subscribe("orders.#", lambda event: seen.append(event.data), group="audit")
    bus.wait_idle(10)
    assert seen == [1, 2, 3]


def test_a_mandatory_event_needs_a_listener(bus):
    with pytest.raises(Unroutable):
        bus.publish("t", mandatory=True).wait(10)
    bus.declare(Group("audit", "t"))
    bus.publish("t", mandatory=True).wait(10)


def test_retain_is_refused_at_the_call(bus):
    with pytest.raises(ConfigError, match="MQTT"):
        bus.publish("t", retain=True)


def test_no_event_is_overlooked_when_threads_publish_as_the_queue_empties():
    """Each thread waits for its event, so only that very publish can wake the wire."""

    def publish_one_by_one(number):
        for _ in range(300):
            bus.publish("t", number)
            assert heard[number].acquire(timeout=30)

    heard, interval = [threading.Semaphore(0) for _ in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with Bus() as bus, ThreadPoolExecutor(len(heard)) as pool:
            bus.subscribe("t", lambda event: heard[event.data].release())
            list(pool.map(publish_one_by_one, range(len(heard))))
            assert bus.status().subscriptions["t"].counters["received"] == 1200
    finally:
        sys.setswitchinterval(interval)

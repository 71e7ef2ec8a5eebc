import contextvars
import sys
import threading

import pytest

from eventbus import Bus
from tests.support import wait_until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_the_pool_keeps_its_size_after_handlers_exit_or_hang(release, fault):
    together, met = threading.Barrier(3), []

    def handle(event):
        if event.data == "exit":
            sys.exit(1)
        if event.data == "hang":
            release.wait()
        else:
            met.append(together.wait(30))

    with Bus() as bus:
        pool = bus.subscribe("job", handle, workers=3, timeout=0.5)
        for _ in range(3):
            bus.publish("job", fault)
        wait_until(lambda: len(bus.dead_letters(pool.name)) == 3, 30)
        for _ in range(3):
            bus.publish("job", "meet")
        wait_until(lambda: len(met) == 3, 30)
        assert bus.status().live
        release.set()


def test_too_many_timed_out_threads_turn_live_false_until_they_end(release):
    with Bus() as bus:
        bus.subscribe("job", lambda event: release.wait(), workers=8, timeout=0.02)
        for _ in range(40):
            bus.publish("job")
        wait_until(lambda: not bus.status().live, 30, bus.status)
        assert "timed out and still run" in bus.status().message
        release.set()
        wait_until(lambda: bus.status().live and bus.status().ready, 30, bus.status)


def test_the_threads_of_a_bus_do_not_inherit_the_context_of_whoever_starts_them():
    # They would on a free-threaded Python, and so would take an actor for a handler.
    who, seen = contextvars.ContextVar("who", default=None), []
    who.set("publisher")
    with Bus() as bus:
        bus.subscribe("job", lambda event: None, key=lambda event: seen.append(who.get()))
        bus.publish("job")
    assert seen == [None]

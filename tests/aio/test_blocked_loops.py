"""Coroutines that outlast their timeout, and loops that are blocked or gone."""

import asyncio
import threading

import pytest

from eventbus import Bus
from eventbus.aio import AsyncBus
from tests.aio.helpers import TIMEOUT
from tests.support import wait_until


def passing(event, call_next):
    return call_next(event)


LAYERS = pytest.mark.parametrize("middleware", [(), (passing,)], ids=["async", "mixed"])


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def stuck(bus, name):
    return bus.status().subscriptions[name].counters["stuck"]


async def block(release):
    release.wait()


async def block_in_a_task(release):
    await asyncio.gather(block(release))


async def block_in_finally(release):
    try:
        await asyncio.Event().wait()
    finally:
        release.wait()


async def hang_in_finally(release):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.to_thread(release.wait)


@LAYERS
@pytest.mark.parametrize("fault", [block, block_in_a_task, block_in_finally, hang_in_finally])
def test_a_timed_out_coroutine_that_goes_on_is_counted_and_replaced(release, middleware, fault):
    async def handle(event):
        if event.data == "fault":
            await fault(release)
        loops.append(asyncio.get_running_loop())

    def loop_of_next_call():
        bus.request("a", timeout=TIMEOUT)
        return loops[-1]

    loops, before = [], set(threading.enumerate())
    with Bus(middleware=middleware) as bus:
        bus.subscribe("a", handle, timeout=0.3)
        first = loop_of_next_call()
        bus.publish("a", "fault")
        assert (loop_of_next_call() is first) == (fault is hang_in_finally)
        assert stuck(bus, "a") == 1 and bus.status().ready
        release.set()
        wait_until(lambda: stuck(bus, "a") == 0)
        wait_until(lambda: loop_of_next_call() is first)
        assert [letter.reason for letter in bus.dead_letters("a")] == ["timeout"]
    assert not [one for one in set(threading.enumerate()) - before if one.name == "eventbus-loop"]


@LAYERS
def test_calls_that_wait_for_the_blocked_loop_move_to_the_new_one(release, middleware):
    began = threading.Event()

    async def blocks(event):
        if event.data == 1:
            began.set()
            release.wait()

    async def answers(event):
        return "moved"

    with Bus(middleware=middleware) as bus:
        bus.subscribe("a", blocks, timeout=0.3)
        bus.subscribe("b", answers)
        bus.publish("a", 1)
        bus.publish("a", 2)
        assert began.wait(TIMEOUT)
        assert bus.request("b", timeout=TIMEOUT) == "moved"
        release.set()


def test_a_call_that_blocks_the_loop_in_time_stalls_only_other_subscriptions(release):
    began, seen = threading.Event(), []

    async def blocks(event):
        began.set()
        await block_in_a_task(release)

    async def waits(event):
        seen.append(event.data)

    with Bus() as bus:
        bus.subscribe("a", blocks, workers=2)
        bus.subscribe("b", waits)
        bus.subscribe("c", lambda event: waits(event))  # noqa: PLW0108
        bus.wait_ready(TIMEOUT)
        bus.publish("a")
        assert began.wait(TIMEOUT)
        for topic in "abc":
            bus.publish(topic, topic)
        parts = lambda: bus.status().subscriptions  # noqa: E731
        try:
            wait_until(lambda: not (parts()["b"].ready or parts()["c"].ready), TIMEOUT, bus.status)
            assert "blocked by a call of 'a'" in bus.status().message
            assert parts()["a"].ready
        finally:
            release.set()
        wait_until(lambda: bus.status().ready and len(seen) == 2)


def test_an_async_bus_reports_a_loop_that_is_blocked_stopped_or_closed(release):
    async def handle(event):
        release.wait()

    def start():
        async def on_loop():
            bus.start()

        bus, loop = AsyncBus(), asyncio.new_event_loop()
        bus.subscribe("a", handle, timeout=0.3)
        loop.run_until_complete(on_loop())
        return bus, loop

    async def publish(bus):
        await bus.publish("a")
        await bus.publish("a")

    (blocked, running), (stopped, idle), (closed, gone) = buses = start(), start(), start()
    gone.close()
    thread = threading.Thread(target=running.run_forever)
    thread.start()
    try:
        for bus, _ in buses:
            asyncio.run(publish(bus))
        causes = ["blocked by a timed-out call of 'a'", "no longer runs", "no longer runs"]
        for bus, cause in zip((blocked, stopped, closed), causes, strict=True):
            wait_until(lambda b=bus, c=cause: c in b.status().message, TIMEOUT, bus.status)
        release.set()
        wait_until(lambda: blocked.status().ready)
    finally:
        release.set()
        for bus, _ in buses:
            asyncio.run(bus.stop(0.5))
        running.call_soon_threadsafe(running.stop)
        thread.join()
        for loop in (running, idle):
            loop.run_until_complete(asyncio.sleep(0.01))
            loop.close()

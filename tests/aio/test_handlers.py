"""`async def` handlers and middleware on a plain Bus."""

import asyncio
import contextvars
import functools
import itertools
import threading

import pytest

from eventbus import Batch, Bus, ConfigError, Reject, Retry
from tests.aio.helpers import TIMEOUT
from tests.support import wait_until

who = contextvars.ContextVar("who", default=None)


def letters_of(handler, events=(1,), middleware=(), **options):
    with Bus(middleware=middleware) as bus:
        subscription = bus.subscribe("a", handler, **options)
        for data in events:
            bus.publish("a", data)
        bus.wait_idle(TIMEOUT)
        return [(one.reason, one.error) for one in bus.dead_letters(subscription.name)]


def test_workers_bound_the_coroutines_and_cost_no_threads():
    running, threads, before = [], set(), threading.active_count()
    release = asyncio.Event()

    async def handle(event):
        running.append(asyncio.get_running_loop())
        threads.add(threading.current_thread())
        await release.wait()

    with Bus() as bus:
        bus.subscribe("a", handle, workers=200)
        for n in range(300):
            bus.publish("a", n)
        wait_until(lambda: bus.status().subscriptions["a"].counters["received"] == 300)
        wait_until(lambda: len(running) >= 200)
        assert len(running) == 200
        assert threading.active_count() - before < 20
        running[0].call_soon_threadsafe(release.set)
    (thread,) = threads
    assert len(running) == 300
    assert not thread.is_alive() and running[0].is_closed()


def test_one_worker_keeps_the_order_and_a_restart_gets_a_new_loop():
    bus, seen = Bus(), []

    @bus.on("a")
    async def handle(event):
        if event.data % 7 == 0:
            await asyncio.sleep(0)
        seen.append(event.data)

    for first in (0, 1000):
        with bus:
            for n in range(first, first + 1000):
                bus.publish("a", n)
    assert seen == list(range(2000))


def passing(event, call_next):
    return call_next(event)


@pytest.mark.parametrize("middleware", [(), (passing,)])
def test_a_timeout_cancels_the_coroutine_and_the_next_event_is_handled(middleware):
    seen = []

    async def handle(event):
        try:
            if event.data == "slow":
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise
        seen.append(event.data)

    retry = Retry(attempts=2, delay=0)
    letters = letters_of(handle, ["slow", "quick"], middleware, timeout=0.3, retry=retry)
    assert [reason for reason, _ in letters] == ["timeout"]
    assert sorted(seen) == ["cancelled", "cancelled", "quick"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError("no"), "failed"),
        (SystemExit(1), "failed"),
        (KeyboardInterrupt(), "failed"),
        (asyncio.CancelledError(), "failed"),
        (Reject("no"), "rejected"),
    ],
)
@pytest.mark.parametrize("middleware", [(), (passing,)])
def test_whatever_a_coroutine_raises_fails_only_its_event(error, reason, middleware):
    async def handle(event):
        await asyncio.sleep(0)
        if event.data == 1:
            raise error

    assert [found for found, _ in letters_of(handle, [1, 2], middleware)] == [reason]


async def fail_later(event, why="late"):
    await asyncio.sleep(0)
    raise ValueError(why)


class Callable:
    async def __call__(self, event):
        await fail_later(event)


class Awaitable:
    def __init__(self, event):
        self.event = event

    def __await__(self):
        return fail_later(self.event).__await__()


@pytest.mark.parametrize(
    "handler",
    [
        lambda event: fail_later(event, "late"),
        functools.partial(fail_later, why="late"),
        Callable(),
        functools.partial(Callable()),
        Awaitable,
    ],
)
def test_what_a_callable_returns_is_awaited_before_the_ack(handler):
    assert letters_of(handler) == [("failed", "ValueError: late")]


@pytest.mark.parametrize("kinds", list(itertools.product(["plain", "async"], repeat=3)), ids=str)
def test_plain_and_async_layers_nest_in_any_order(kinds):
    trail, places = [], {"plain": set(), "async": set()}

    def enter(name, kind):
        trail.append((name, who.get()))
        places[kind].add(threading.current_thread())
        who.set(name)

    def layer(name, kind):
        def plain(event, call_next):
            enter(name, kind)
            try:
                return call_next(event)
            except ValueError:
                trail.append(f"{name} saw it")
                raise

        async def awaiting(event, call_next):
            enter(name, kind)
            try:
                return await call_next(event)
            except ValueError:
                trail.append(f"{name} saw it")
                raise

        return plain if kind == "plain" else awaiting

    def plain(event):
        enter("handler", kinds[2])
        raise ValueError("late")

    async def awaiting(event):
        await asyncio.sleep(0)
        plain(event)

    middleware = [layer("outer", kinds[0]), layer("inner", kinds[1])]
    letters = letters_of(plain if kinds[2] == "plain" else awaiting, middleware=middleware)
    assert letters == [("failed", "ValueError: late")]
    entered = [("outer", None), ("inner", "outer"), ("handler", "inner")]
    assert trail == [*entered, "inner saw it", "outer saw it"]
    assert len(places["plain"]) <= 1 and not places["plain"] & places["async"]


def test_a_context_variable_does_not_leak_into_the_next_call():
    seen = set()

    async def handle(event):
        seen.add(who.get())
        who.set(event.data)
        if event.data % 2:
            await asyncio.sleep(0)
        assert who.get() == event.data

    assert letters_of(handle, range(500)) == []
    assert seen == {None}


def test_a_refused_publish_fails_only_the_call_that_made_it():
    with Bus() as bus:
        both = asyncio.Barrier(2)

        @bus.on("a", workers=2)
        async def handle(event):
            await both.wait()
            bus.publish("nobody", mandatory=event.data == "strict")
            await both.wait()

        bus.publish("a", "strict")
        bus.publish("a", "easy")
        bus.wait_idle(TIMEOUT)
        assert [letter.event.data for letter in bus.dead_letters("a")] == ["strict"]


@pytest.mark.parametrize("middleware", [(), (passing,)])
def test_a_task_that_outlives_its_call_cannot_fail_the_next(middleware):
    go, tasks = asyncio.Event(), []

    async def later():
        await go.wait()
        bus.publish("nobody", mandatory=True)

    async def handle(event):
        if event.data == 1:
            tasks.append(asyncio.create_task(later()))
        else:
            go.set()
            await tasks[0]

    with Bus(middleware=middleware) as bus:
        bus.subscribe("a", handle)
        bus.publish("a", 1)
        bus.publish("a", 2)
        bus.wait_idle(TIMEOUT)
        assert tasks[0].done() and bus.dead_letters("a") == []


def test_a_batch_and_a_request_reach_a_coroutine():
    batches = []

    async def gather(events):
        batches.append([event.data for event in events])

    async def double(event):
        return event.data * 2

    assert letters_of(gather, range(6), batch=Batch(size=3, wait=5)) == []
    assert batches == [[0, 1, 2], [3, 4, 5]]
    with Bus() as bus:
        bus.subscribe("double", double)
        assert bus.request("double", 21) == 42


def test_a_blocking_publish_into_a_full_queue_on_the_same_loop_goes_through():
    seen = []
    with Bus() as bus:

        @bus.on("parts", limit=1000)
        async def take(event):
            seen.append(event.data)

        @bus.on("whole")
        async def split(event):
            for n in range(5000):
                bus.publish("parts", n)

        bus.publish("whole")
        bus.wait_idle(TIMEOUT)
    assert seen == list(range(5000))


def test_a_stop_that_runs_out_of_time_cancels_the_coroutine():
    began, ended = threading.Event(), threading.Event()
    bus = Bus()

    @bus.on("a")
    async def hang(event):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            ended.set()

    bus.start()
    bus.publish("a")
    assert began.wait(TIMEOUT)
    bus.stop(0.1)
    assert ended.is_set()


def test_a_generator_is_no_handler():
    async def handle(event):
        yield event

    with pytest.raises(ConfigError, match="generator"):
        Bus().subscribe("a", handle)

"""To one bus, a handler of another bus is any other code."""

import asyncio
import threading

import pytest

from eventbus import Bus, BusError, Closed, Unsent
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus
from tests.core.helpers import LONG
from tests.support import free_port, wait_until


def in_a_handler(call):
    with TestBus() as outer:
        outer.subscribe("go", lambda _: call())
        outer.publish("go")
        outer.wait_idle(LONG)


def test_a_block_ends_after_its_events_and_releases_its_store(tmp_path):
    def nested():
        for _ in range(2):
            got = []
            with Bus(store=tmp_path / "store") as inner:
                inner.subscribe("t", got.append, group="g")
                for number in range(20):
                    inner.publish("t", number)
            assert (len(got), inner.status().message) == (20, "stopped")

    in_a_handler(nested)


def test_stop_raises_what_it_would_outside():
    def nested():
        inner = Bus(f"mqtt://127.0.0.1:{free_port()}")
        inner.start()
        inner.publish("t")
        with pytest.raises(Unsent):
            inner.stop(0)
        with pytest.raises(ZeroDivisionError), TestBus() as failing:
            failing.subscribe("t", lambda _: 1 / 0)
            failing.publish("t")

    in_a_handler(nested)


def test_wait_idle_and_unsubscribe_wait():
    def nested():
        began, ended = threading.Event(), []

        def slow(_):
            began.set()
            wait_until(lambda: not inner.status().subscriptions, LONG)
            ended.append(True)

        with Bus() as inner:
            inner.wait_idle(LONG)
            with inner.subscribe("t", slow):
                inner.publish("t")
                began.wait(LONG)
            assert ended

    in_a_handler(nested)


def test_a_stopping_bus_takes_no_events_or_requests(make_bus):
    def nested():
        for call in (inner.publish, inner.request):
            with pytest.raises(Closed):
                call("t")

    def stop_and_hold(_):
        with pytest.raises(BusError, match="would wait for the handler"):
            inner.wait_idle(0)
        inner.stop()
        release.wait(LONG)

    inner, release = make_bus(), threading.Event()
    inner.subscribe("hold", stop_and_hold)
    inner.start()
    inner.publish("hold")
    wait_until(lambda: inner.status().message == "stopping", LONG)
    try:
        in_a_handler(nested)
    finally:
        release.set()


def test_an_async_block_ends_after_its_events(tmp_path):
    async def nested(_):
        got = []
        async with AsyncBus(store=tmp_path / "store") as inner:
            inner.subscribe("t", got.append, group="g")
            await inner.publish("t")
        return len(got)

    async def main():
        async with AsyncBus() as outer:
            outer.subscribe("go", nested)
            return await outer.request("go", timeout=LONG)

    assert asyncio.run(main()) == 1

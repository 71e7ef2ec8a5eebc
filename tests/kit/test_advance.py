"""`TestBus.advance`."""

import asyncio
import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from eventbus import Bus, Defer, Router
from eventbus.testing import AsyncTestBus, TestBus, override
from tests.transactions.handlers import listen


@pytest.mark.parametrize("database", [False, True])
def test_each_event_comes_at_its_time_and_in_order(tmp_path, database):
    with TestBus(database=f"sqlite:///{tmp_path}/e.db" if database else None) as bus:
        got = listen(bus, "a")
        bus.subscribe("chain", lambda event: bus.publish("a", "chained", delay=100))
        bus.publish("a", "at", at=datetime.now(UTC) + timedelta(seconds=1000))
        bus.publish("a", "delay", delay=1800)
        bus.publish("chain", delay=1000.5)
        bus.publish("a", "dropped at the stop", delay=1e6)
        bus.advance(900)
        assert got == []
        bus.advance(timedelta(seconds=900))
        assert got == ["at", "chained", "delay"]


def test_small_steps_add_up(event_bus):
    got = listen(event_bus)
    event_bus.publish("a", 1, delay=1)
    for _ in range(10):
        assert got == []
        event_bus.advance(0.1)
    assert got == [1]


def test_no_tick_is_missed(event_bus):
    router, got = Router(), listen(event_bus)
    router.schedule("tick", "minute", name="often", every=60)
    router.schedule("tick", "night", name="nightly", cron="0 3 * * *", missed="skip")
    event_bus.include(router)
    event_bus.advance(3600)
    assert got.count("minute") == 60
    assert [event.data for event in event_bus.published] == got
    assert len({event.id for event in event_bus.published}) == len(got)


@pytest.mark.parametrize("options", [{}, {"group": "g", "prefetch": 1}, {"key": lambda _: 1}])
def test_a_deferred_event_waits_for_the_clock(event_bus, options):
    attempts = []

    @event_bus.on("a", **options)
    def handle(event):
        attempts.append(event.attempt)
        if len(attempts) < 3:
            raise Defer(600)

    event_bus.publish("a")
    event_bus.advance(599)
    assert attempts == [1]
    event_bus.advance(601)
    assert attempts == [1, 1, 1]


def test_a_cancel_follows_its_transaction(event_bus):
    got = listen(event_bus)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        with connection:
            for id in ("kept", "cancelled"):
                event_bus.publish("a", id, id=id, delay=10, transaction=connection)
        assert event_bus.cancel("kept", transaction=connection)
        event_bus.publish("a", "undone", id="undone", delay=10, transaction=connection)
        connection.rollback()
        assert not event_bus.cancel("undone", transaction=connection)
        connection.rollback()
        with connection:
            assert event_bus.cancel("cancelled", transaction=connection)
    event_bus.advance(10)
    assert got == ["kept"]


def test_an_overridden_bus_keeps_its_schedules():
    bus = Bus("amqp://127.0.0.1:1")
    got, schedule = listen(bus), bus.schedule("tick", 1, name="daily", cron="0 3 * * *")
    with override(bus) as test_bus:
        first = schedule.next
        test_bus.advance(2 * 86_400)
        assert got == [1, 1] and schedule.next == first + timedelta(days=2)
    assert [*bus.status().schedules] == ["daily"]


def test_an_async_test_bus_advances():
    async def main():
        async with AsyncTestBus() as bus:
            got = listen(bus)
            await bus.publish("a", 1, delay=60)
            await bus.advance(60)
            assert got == [1]

    asyncio.run(main())

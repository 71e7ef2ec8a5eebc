"""`override`, `AsyncTestBus` and `make_event`."""

import asyncio
import contextlib
import threading

import pytest

from eventbus import Bus, ConfigError, Event, Group, Retry, Router, current_bus
from eventbus.aio import AsyncBus
from eventbus.testing import AsyncTestBus, TestBus, make_event, override
from tests.applications import shop
from tests.applications.shop import LONG, Created, Invoiced

AWAY = "amqp://127.0.0.1:1"


def billing(log):
    router = Router(group="billing", retry=Retry(attempts=2, delay=3600))

    @router.on(Created)
    def bill(event):
        if event.attempt == 1:
            raise ConnectionError
        log.append(current_bus())
        current_bus().publish(Invoiced(event.data.id))

    return router


def test_an_applications_bus_runs_as_a_test_bus_and_is_restored(tmp_path):
    log = []

    @contextlib.contextmanager
    def lifespan(bus):
        log.append("enter")
        yield
        log.append("leave")

    bus = Bus(AWAY, name="shop", store=tmp_path / "events.db", lifespan=lifespan)
    bus.include(billing(log))
    bus.subscribe("hook", lambda event: "inline", inline=True)
    bus.declare(Group("audit", "orders.#"))
    publish, before = bus.publish, (bus.topology(), bus.status())
    for _ in range(2):
        with override(bus) as test_bus:
            assert isinstance(test_bus, TestBus) and test_bus.name == "shop"
            publish(Created(7))
            bus.subscribe("extra", print)
            test_bus.wait_idle()
            assert [event.data for event in test_bus.published] == [Created(7), Invoiced(7)]
            assert bus.emit("hook") == ["inline"]
            with bus.stream(Group("audit", "orders.#")) as audit:
                assert audit.get(LONG).data == {"id": 7}
    assert log == ["enter", bus, "leave"] * 2 and len(test_bus.published) == 2
    assert type(bus) is Bus and (bus.topology(), bus.status()) == before
    assert bus.emit("hook") == ["inline"] and not list(tmp_path.iterdir())


def test_a_handlers_error_is_raised_and_the_bus_is_restored_all_the_same():
    class ShopBus(Bus):
        def order(self):
            self.publish("a")

    bus = ShopBus(AWAY)
    bus.subscribe("a", shop.fail)
    with pytest.raises(ConnectionError), override(bus):
        bus.order()
    assert type(bus) is ShopBus and bus.status().message == "not started"


def test_handles_work_on_the_test_bus_meanwhile():
    bus, got = Bus(), []
    subscription = bus.subscribe("a", got.append)
    subscription.pause()
    with override(bus):
        bus.wait_ready(LONG)
        assert bus.status().subscriptions["a"].message == "paused"
        subscription.unsubscribe()
        assert not bus.status().subscriptions
    subscription.resume()
    with bus:
        bus.publish("a")
    assert len(got) == 1


def test_worker_processes_publish_on_the_test_bus():
    bus, got = Bus(AWAY), []
    bus.include(shop.pooled())
    bus.subscribe(Invoiced, got.append)
    with override(bus):
        bus.publish(Created(1))
    assert len(got) == 2


def test_the_error_of_an_on_dead_is_raised():
    bus = Bus(on_dead=lambda letter: 1 / 0)
    bus.subscribe("a", lambda event: event.reject())
    with pytest.raises(ZeroDivisionError), override(bus):
        bus.publish("a")


def test_a_started_bus_is_refused():
    with Bus() as bus, pytest.raises(ConfigError, match="not started"), override(bus):
        pass


def test_an_async_bus_is_overridden_with_or_without_a_loop():
    bus, threads = AsyncBus(AWAY), []

    @bus.on(Created)
    async def bill(order: Created):
        threads.append(threading.current_thread())
        await bus.publish(Invoiced(order.id))

    async def main():
        async with override(bus) as test_bus:
            assert isinstance(test_bus, AsyncTestBus)
            await bus.publish(Created(1))
            await test_bus.wait_idle()
            assert [event.data for event in test_bus.published] == [Created(1), Invoiced(1)]

    asyncio.run(main())
    with override(bus) as test_bus:
        asyncio.run(bus.publish(Created(2)))
        test_bus.wait_idle()
        assert [event.data for event in test_bus.published] == [Created(2), Invoiced(2)]
    assert threads[0] is threading.current_thread() and len(threads) == 2
    assert type(bus) is AsyncBus and "127.0.0.1" in repr(bus)


def test_an_async_test_bus_records_retries_at_once_and_raises():
    async def main():
        async with AsyncTestBus() as bus:
            bus.include(billing([]))
            bus.subscribe("bad", shop.fail)
            await bus.publish(Created(1))
            await bus.wait_idle()
            assert [event.topic for event in bus.published] == ["orders.created", "invoices.sent"]
            await bus.publish("bad")
            with pytest.raises(ConnectionError):
                await bus.wait_idle()
            await bus.publish("bad")
            with pytest.raises(ConnectionError):
                await bus.stop()

    asyncio.run(main())


def test_make_event_has_what_a_handler_may_read():
    data = {"id": 7}
    event = make_event("a/b", data, attempt=3, headers={"shop": "north"}, subscription="g", id="x")
    assert isinstance(event, Event) and event.data is data
    assert (event.topic, event.attempt, event.subscription, event.id) == ("a/b", 3, "g", "x")
    assert (event.headers, event.body, event.redelivered) == ({"shop": "north"}, b'{"id":7}', False)
    event.ack()
    typed = make_event(Created(1), priority=5)
    assert (typed.topic, typed.data, typed.priority) == ("orders.created", Created(1), 5)
    assert typed.id and typed.time and typed.attempt == 1
    with pytest.raises(ConfigError, match="Did you mean 'attempt'"):
        make_event("a", 1, atempt=2)

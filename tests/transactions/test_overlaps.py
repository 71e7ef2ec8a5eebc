"""What runs beside a handler's transaction: other handlers, its own tasks, a stop and a fork."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine

from eventbus import NotReady, Retry
from eventbus.aio import AsyncBus
from tests.core.helpers import output
from tests.support import wait_until
from tests.transactions.handlers import LONG, listen, started


@pytest.fixture
def release():
    """An event for handlers to wait on. Ask for it after `make_bus`, so that it is set first."""
    yield (event := threading.Event())
    event.set()


def test_a_subscription_made_in_a_transaction_publishes_outside_it(make_bus, sqlite_shop, release):
    bus, subscribed = make_bus(None, database=sqlite_shop.url, name="shop"), threading.Event()

    async def inner(event):
        bus.publish("out", "from inner")
        release.set()

    @bus.on("orders", group="g", transaction=sqlite_shop.begin)
    def outer(event):
        bus.subscribe("ping", inner).wait_ready(LONG)
        subscribed.set()
        release.wait(LONG)
        raise RuntimeError

    got = listen(bus, "out")
    started(bus).publish("orders")
    assert subscribed.wait(LONG)
    bus.publish("ping")
    wait_until(lambda: got == ["from inner"], LONG, bus.status)


def test_the_commit_waits_for_a_task_that_is_in_a_publish(shop):
    engine = create_async_engine(shop.url_for("asyncpg", "aiosqlite"), poolclass=NullPool)
    bus, tasks = AsyncBus(shop.url), []

    @bus.on("orders", group="g", transaction=engine.begin)
    async def bill(event):
        tasks.append(asyncio.create_task(bus.publish("out", 1, id="x", delay=0, replace=True)))
        await asyncio.sleep(0)

    async def main():
        got = listen(bus, "out", group="mail")
        async with bus:
            await bus.publish("orders")
            await asyncio.to_thread(wait_until, lambda: tasks, LONG)
            await tasks[0]
            await asyncio.to_thread(wait_until, lambda: got == [1], LONG, bus.status)

    asyncio.run(main())


def hang_in_a_transaction(bus, shop, release):
    """Have a call time out, and go on holding SQLite's write lock."""
    options = {"timeout": 0.5, "key": lambda _: 1, "retry": Retry(3, delay=0.1)}
    bus.subscribe("orders", lambda _: release.wait(), group="g", transaction=shop.begin, **options)
    bus.publish("orders")
    wait_until(lambda: bus.status().subscriptions["g"].counters.get("stuck"), LONG, bus.status)


def test_a_timed_out_call_that_keeps_the_write_lock_is_reported(make_bus, sqlite_shop, release):
    bus, got = make_bus(f"{sqlite_shop.url}?heartbeat=1"), []
    other = bus.subscribe("other", got.append, group="h")
    other.pause()
    started(bus).publish("other").wait(LONG)
    hang_in_a_transaction(bus, sqlite_shop, release)
    other.resume()
    wait_until(lambda: "timed out and still runs" in str(bus.status()), LONG, bus.status)
    release.set()
    wait_until(lambda: got and bus.status().ready, LONG, bus.status)


def test_a_stop_ends_a_cancel_that_waits_for_the_write_lock(make_bus, sqlite_shop, release):
    bus = started(make_bus(sqlite_shop.url))
    hang_in_a_transaction(bus, sqlite_shop, release)
    with ThreadPoolExecutor(2) as pool:
        try:
            cancel = pool.submit(bus.cancel, "x")
            wait_until(cancel.running, LONG)
            pool.submit(bus.stop, 0).result(LONG)
            assert isinstance(cancel.exception(LONG), NotReady)
        finally:
            release.set()


def test_a_forked_child_handles_an_event_that_a_coroutine_of_its_parent_had(pg_shop):
    text = """
        import psycopg
        entered, forked = threading.Event(), threading.Event()

        async def begin():
            entered.set()
            if os.getpid() == parent:
                forked.wait()  # Not `to_thread`: the child could inherit the lock of its import.
            return await psycopg.AsyncConnection.connect(sys.argv[1])

        async def bill(event):
            await event.transaction.execute(f"INSERT INTO invoices VALUES ({event.data})")

        def start(invoice):
            bus = Bus(database=sys.argv[1], name="shop")
            bus.subscribe("orders", bill, group="g", transaction=begin)
            bus.start()
            bus.publish("orders", invoice, id="same")
            return bus

        parent = os.getpid()
        bus = start(1)
        assert entered.wait(30)
        bus.wait_ready(30)  # A thread that logs in may hold a lock of OpenSSL.
        if (child := os.fork()) == 0:
            signal.alarm(30)
            start(2).wait_idle()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        forked.set()
        bus.wait_idle(30)
        bus.stop()
    """
    assert output(text, pg_shop.url) == ["0"]
    assert pg_shop.invoices == [2]

"""`subscribe(transaction=)`: database effects happen once."""

import asyncio
import contextlib
import json
import threading

import psycopg
import psycopg_pool
import pytest
from sqlalchemy import NullPool, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from eventbus import Batch, Broker, Bus, ConfigError, Queue, Retry, Router, current_bus
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus
from tests.support import wait_until
from tests.transactions import handlers
from tests.transactions.handlers import LONG, listen, started

AGAIN = Retry(attempts=3, delay=0)


def insert(event):
    event.transaction.execute(f"INSERT INTO invoices VALUES ({event.data})")


def counters(bus, name="g"):
    return bus.status().subscriptions[name].counters


@pytest.mark.parametrize("url", ["sql", "local", "amqp", "mqtt"])
def test_writes_and_publishes_commit_together_and_once(make_bus, shop, url, request):
    fixture = {"amqp": "vhost4", "mqtt": "mosquitto"}.get(url)
    broker = shop.url if url == "sql" else fixture and request.getfixturevalue(fixture).url
    bus = make_bus(broker, name="shop", database=shop.url)

    @bus.on("orders", group="g", transaction=shop.begin, retry=AGAIN, workers=4)
    def bill(event):
        insert(event)
        bus.publish("invoices", event.data)
        assert event.attempt > 1 or event.data % 2

    sent = listen(bus, "invoices", group="mail")
    started(bus)
    for number in [*range(10)] * 3:
        bus.publish("orders", number, id=f"order-{number}")
    wait_until(lambda: counters(bus).get("duplicates") == 20, LONG, bus.status)
    bus.wait_idle(LONG)
    assert shop.invoices == sorted(sent) == [*range(10)]
    assert counters(bus)["acked"] == 10


@pytest.mark.parametrize("kind", ["session", "engine", "pool", "block"])
def test_each_kind_of_function_gives_its_own_object(make_bus, pg_shop, kind):
    bus, seen = make_bus(pg_shop.url), []
    with (
        psycopg_pool.ConnectionPool(pg_shop.url, min_size=1) as pool,
        pg_shop.connect(autocommit=True) as connection,
    ):
        begin, name = {
            "session": (sessionmaker(pg_shop.engine).begin, "Session"),
            "engine": (pg_shop.engine.begin, "Connection"),
            "pool": (pool.connection, "Connection"),
            "block": (connection.transaction, "Transaction"),
        }[kind]
        bus.subscribe(Queue("q"), lambda e: seen.append(e.transaction), transaction=begin)
        bus.start()
        for _ in range(2):
            bus.publish(Queue("q"), id="one")
        bus.wait_idle(LONG)
        bus.stop()
    assert [type(one).__name__ for one in seen] == [name]


def test_what_makes_an_event_the_same(make_bus, shop):
    bus, calls = make_bus(shop.url, inbox_ttl=3600), []
    for group in "gh":
        bus.subscribe("#", calls.append, group=group, transaction=shop.begin)
    started(bus)

    def cloud(source):
        body = {"specversion": "1.0", "id": "1", "source": source, "type": "t", "data": 1}
        kind = "application/cloudevents+json"
        bus.publish("a", json.dumps(body).encode(), content_type=kind)

    for _ in range(2):
        for topic, id in (("a", "1"), ("b", "1"), ("a", "2")):
            bus.publish(topic, id=id)
        cloud("east")
        cloud("west")
    bus.wait_idle(LONG)
    assert (len(calls), counters(bus)["duplicates"]) == (10, 5)


def test_the_inbox_forgets_after_its_ttl_and_is_cleaned(make_bus, shop):
    bus = make_bus(shop.url, inbox_ttl=0.05)
    bus.subscribe("a", insert, group="g", transaction=shop.begin)
    bus.start()
    bus.publish("a", 1, id="one")
    bus.wait_idle(LONG)
    wait_until(lambda: not shop.query("SELECT * FROM {t}inbox"), LONG)
    bus.publish("a", 1, id="one")
    bus.wait_idle(LONG)
    assert shop.invoices == [1, 1]


def test_an_event_with_no_id_is_a_dead_letter(make_bus, sqlite_shop, mqtt_url):
    bus = make_bus(Broker(mqtt_url, mqtt_version="3.1.1"), database=sqlite_shop.url, name="shop")
    letters = []
    bus.subscribe("a", insert, group="g", transaction=sqlite_shop.begin, on_dead=letters.append)
    started(bus).publish("a", 1)
    assert "has no id" in wait_until(lambda: letters, LONG)[0].error
    assert sqlite_shop.invoices == []


def test_a_reject_or_a_nack_rolls_back_and_an_ack_waits_for_the_commit(make_bus, shop):
    def handle(event):
        insert(event)
        if event.data == 1:
            event.reject("no")
        elif event.data == 2 and not event.redelivered:
            event.nack()
        elif event.data == 3 and event.attempt == 1:
            event.ack()
            raise ConnectionError

    bus = make_bus(shop.url)
    bus.subscribe("a", handle, group="g", transaction=shop.begin, retry=AGAIN)
    bus.start()
    for number in (1, 2, 3):
        bus.publish("a", number)
    bus.wait_idle(LONG)
    assert shop.invoices == [2, 3]
    assert [(one.event.data, one.error) for one in bus.dead_letters("g")] == [(1, "no")]


def test_a_batch_commits_together_without_its_duplicates(make_bus, shop):
    bus, batches = make_bus(shop.url), []

    def handle(events):
        batches.append([event.data for event in events])
        for event in events:
            insert(event)

    bus.subscribe("a", handle, group="g", transaction=shop.begin, batch=Batch(3, LONG))
    bus.start()
    for number in (1, 2, 1, 2, 3, 4, 1, 2, 3):
        bus.publish("a", number, id=str(number))
    bus.wait_idle(LONG)
    assert (batches, shop.invoices, counters(bus)["duplicates"]) == (
        [[1, 2], [3, 4]],
        [1, 2, 3, 4],
        5,
    )


def test_a_call_that_times_out_is_rolled_back(make_bus, shop):
    bus, release = make_bus(shop.url), threading.Event()

    def handle(event):
        insert(event)
        bus.publish("b", event.data)
        release.wait(LONG)

    bus.subscribe("a", handle, group="g", transaction=shop.begin, timeout=1)
    sent = listen(bus, "b")
    started(bus).publish("a", 1)
    wait_until(lambda: counters(bus)["dead"], LONG)
    release.set()
    wait_until(lambda: not counters(bus)["stuck"], LONG)
    bus.wait_idle(LONG)
    assert (shop.invoices, sent) == ([], [])
    assert [letter.reason for letter in bus.dead_letters("g")] == ["timeout"]


def test_a_transaction_that_could_only_roll_back_is_no_success(make_bus, pg_shop):
    def swallows(event):
        insert(event)
        with contextlib.suppress(psycopg.Error):
            event.transaction.execute("SELECT 1 / 0")

    @contextlib.contextmanager
    def hides():
        with contextlib.suppress(Exception), pg_shop.begin() as connection:
            yield connection

    bus = make_bus(pg_shop.url)
    bus.subscribe("a", swallows, group="g", transaction=pg_shop.begin)
    bus.subscribe("a", lambda event: 1 / 0, group="h", transaction=hides)
    bus.start()
    bus.publish("a", 1)
    bus.wait_idle(LONG)
    assert [len(bus.dead_letters(group)) for group in "gh"] == [1, 1]


def test_a_handler_that_commits_half_way_and_fails_is_called_again(make_bus, shop):
    def handle(event):
        event.transaction.commit()
        assert event.attempt == 2
        insert(event)

    bus = make_bus(shop.url)
    bus.subscribe("a", handle, group="g", transaction=shop.begin, retry=AGAIN)
    bus.start()
    bus.publish("a", 1)
    bus.wait_idle(LONG)
    assert shop.invoices == [1]


@pytest.mark.parametrize("kind", ["session", "engine"])
@pytest.mark.parametrize("real", [True, False])
def test_a_commit_inside_sqlalchemys_block_is_named_and_not_retried(
    make_bus, sqlite_shop, kind, real
):
    engine = sqlite_shop.engine
    begin = sessionmaker(engine).begin if kind == "session" else engine.begin

    def handle(event):
        event.transaction.execute(text("INSERT INTO invoices VALUES (1)"))
        event.transaction.commit()

    with make_bus(sqlite_shop.url) if real else TestBus() as bus:
        bus.subscribe("a", handle, group="g", transaction=begin, retry=AGAIN)
        bus.publish("a")
        bus.wait_idle(LONG)
        [letter] = bus.dead_letters("g")
    assert "committed or rolled back" in letter.error and sqlite_shop.invoices == [1]


def test_a_commit_in_a_session_that_began_by_itself_is_no_dead_letter(make_bus, sqlite_shop):
    @contextlib.contextmanager
    def begin():
        with sessionmaker(sqlite_shop.engine)() as session:
            session.execute(text("SELECT 1"))
            yield session
            session.commit()

    bus = make_bus(sqlite_shop.url)
    bus.subscribe("a", lambda event: event.transaction.commit(), group="g", transaction=begin)
    started(bus).publish("a")
    wait_until(lambda: counters(bus).get("acked") == 1, LONG, bus.status)


def test_a_transaction_that_cannot_begin_costs_no_attempt_and_is_reported(make_bus, pg_shop):
    bus, options = make_bus(pg_shop.url), {"autocommit": True}
    bus.subscribe("a", insert, group="g", transaction=lambda: pg_shop.connect(**options))
    bus.start()
    bus.publish("a", 1)
    wait_until(lambda: "in autocommit mode" in bus.status().message, LONG, bus.status)
    options.clear()
    wait_until(lambda: pg_shop.invoices == [1] and bus.status().ready, LONG)
    assert bus.dead_letters("g") == []


def test_that_is_reported_also_if_the_event_is_slow_to_come_again(make_bus, pg_shop, proxy, vhost4):
    link = proxy(vhost4.url)
    bus = make_bus(link.url, database=pg_shop.url, name="shop")
    bus.subscribe("a", insert, group="g", transaction=lambda: pg_shop.connect(autocommit=True))
    started(bus).publish("a", 1)
    link.delay(0.3)
    wait_until(lambda: "in autocommit mode" in bus.status().message, LONG, bus.status)


def test_requests_and_fire_and_forget_go_around_it(make_bus, pg_shop):
    bus, answers = make_bus(pg_shop.url), []

    def handle(event):
        answers.append(bus.request("double", 21, timeout=LONG))
        bus.publish("b", "around", persist=False).wait(LONG)
        with pytest.raises(ConfigError, match="nothing to wait for"):
            bus.publish("b", "rolled back").wait()
        raise ValueError

    bus.subscribe("double", lambda event: event.data * 2)
    bus.subscribe("a", handle, group="g", transaction=pg_shop.begin)
    got = listen(bus, "b")
    started(bus).publish("a")
    bus.wait_idle(LONG)
    assert (answers, got, bus.dead_letters("g")[0].error) == ([42], ["around"], "ValueError")


def test_on_sqlite_a_handler_is_not_left_waiting_for_its_own_lock(make_bus, sqlite_shop):
    bus, errors = make_bus(sqlite_shop.url), []

    def handle(event):
        receipt = bus.publish("b", "around", persist=False)
        for wait in (receipt.wait, bus.flush, lambda: bus.request("b"), lambda: bus.replay("g")):
            with pytest.raises(ConfigError, match="SQLite's only write lock") as raised:
                wait()
            errors.append(raised.value)
        bus.publish("b", "within")

    bus.subscribe("a", handle, group="g", transaction=sqlite_shop.begin)
    got = listen(bus, "b")
    started(bus).publish("a")
    bus.wait_idle(LONG)
    assert (len(errors), got) == (4, ["within", "around"])


def test_on_sqlite_a_long_transaction_is_no_stall_and_loses_no_claim(make_bus, sqlite_shop):
    url, began, release = f"{sqlite_shop.url}?heartbeat=1", threading.Event(), threading.Event()
    bus, calls = make_bus(url), []

    def handle(event):
        calls.append(event.data)
        began.set()
        release.wait(LONG)

    bus.subscribe("a", handle, group="g", transaction=sqlite_shop.begin, workers=2)
    other = started(make_bus(url))
    for number in (1, 2):
        started(bus).publish("a", number)
    assert began.wait(LONG)
    receipt = bus.publish("a", 3)
    assert not release.wait(4) and not receipt.done  # It is more than three heartbeats.
    assert bus.status().connections["broker/out"].ready and other.status().ready
    release.set()
    bus.wait_idle(LONG)
    assert sorted(calls) == [1, 2, 3] and "requeued" not in counters(bus)


def test_a_routers_coroutines_share_an_async_transaction(shop):
    engine = create_async_engine(shop.url_for("asyncpg", "aiosqlite"), poolclass=NullPool)
    router = Router(group="g", transaction=async_sessionmaker(engine).begin, retry=AGAIN, workers=4)
    bus = AsyncBus(shop.url)

    @router.on("a")
    async def first(event):
        await event.transaction.execute(text(f"INSERT INTO invoices VALUES ({event.data})"))
        current_bus().publish("b", f"plain {event.data}")
        await bus.publish("b", f"awaited {event.data}")
        current_bus().publish("b", f"last {event.data}")

    @router.on("a")
    async def second(event):
        assert event.attempt == 2

    async def main():
        bus.include(router)
        got = listen(bus, "b")
        async with bus:
            for number in [*range(8)] * 2:
                await bus.publish("a", number, id=str(number))
            await bus.wait_idle(LONG)
        assert [one for one in got if one.endswith("5")] == ["plain 5", "awaited 5", "last 5"]
        assert (len(got), shop.invoices) == (24, [*range(8)])

    asyncio.run(main())


def test_worker_processes_commit_once_through_errors_crashes_and_timeouts(
    make_bus, shop, monkeypatch
):
    monkeypatch.setenv("SHOP_DATABASE", shop.url)
    bus = make_bus(shop.url)
    options = {"processes": True, "retry": AGAIN, "timeout": 3, "transaction": handlers.begin}
    bus.subscribe("a", handlers.bill, group="g", **options)
    sent = listen(bus, "invoices.sent")
    bus.start()
    for number in (0, 0, 1, 2, 3):
        bus.publish("a", number, id=str(number))
    bus.wait_idle(2 * LONG)
    assert shop.invoices == sorted(sent) == [0, 1, 2, 3]
    assert counters(bus)["duplicates"] == 1
    with pytest.raises(ConfigError, match=r"the transaction .* must be importable"):
        Bus(shop.url).subscribe(
            "a", handlers.bill, group="g", **options | {"transaction": lambda: 1}
        )


def test_a_context_manager_that_does_not_commit_fails_the_attempt(make_bus, shop):
    bus = make_bus(shop.url)

    @bus.on("orders", group="g", transaction=shop.engine.connect)
    def bill(event):
        event.transaction.execute(text("INSERT INTO invoices VALUES (1)"))

    started(bus).publish("orders", 1)
    (letter,) = wait_until(lambda: bus.dead_letters("g"), LONG)
    assert "without a commit" in letter.error and shop.invoices == []


def test_the_usual_slips_are_refused_at_the_call(sqlite_shop):
    bus, sessions = Bus(sqlite_shop.url), sessionmaker(sqlite_shop.engine)
    with pytest.raises(ConfigError, match=r"Give transaction=Session\.begin"):
        bus.subscribe("a", print, group="g", transaction=sessions)
    with pytest.raises(ConfigError, match="Do not call it yourself"):
        bus.subscribe("a", print, group="g", transaction=sessions.begin())


def test_a_handler_that_rolls_back_and_goes_on_cannot_commit_after_a_duplicate(make_bus, pg_shop):
    bus, first = make_bus(pg_shop.url), threading.Lock()

    @bus.on("orders", group="g", transaction=pg_shop.begin, workers=2)
    def bill(event):
        if first.acquire(blocking=False):
            event.transaction.rollback()
            bus.publish("orders", 1, id="one", persist=False)
            wait_until(lambda: pg_shop.invoices, LONG)
        insert(event)

    started(bus).publish("orders", 1, id="one")
    wait_until(lambda: counters(bus).get("duplicates") == 1, LONG, bus.status)
    assert pg_shop.invoices == [1]


def test_duplicates_on_one_loop_do_not_block_it(make_bus, pg_shop):
    bus = make_bus(pg_shop.url)

    @bus.on("orders", group="g", transaction=pg_shop.begin, workers=2)
    async def bill(event):
        await asyncio.sleep(0.2)
        insert(event)

    for _ in range(2):
        bus.publish("orders", 1, id="one")
    started(bus)
    wait_until(lambda: counters(bus).get("duplicates") == 1, LONG, bus.status)
    assert pg_shop.invoices == [1]


def test_a_blocking_publish_is_neither_undone_by_a_savepoint_nor_let_into_one(make_bus, shop):
    engine = create_async_engine(shop.url_for("asyncpg", "aiosqlite"), poolclass=NullPool)
    bus = make_bus(shop.url)

    @bus.on("orders", group="g", transaction=async_sessionmaker(engine).begin)
    async def bill(event):
        bus.publish("invoices", "kept")
        with pytest.raises(ConfigError, match="savepoint"):
            async with event.transaction.begin_nested():
                bus.publish("invoices", "refused")

    got = listen(bus, "invoices")
    started(bus).publish("orders", 1)
    wait_until(lambda: got == ["kept"], LONG, bus.status)


def test_asyncpg_in_autocommit_mode_is_refused(make_bus, pg_shop):
    url, bus, calls = pg_shop.url_for("asyncpg", ""), make_bus(pg_shop.url), []
    engine = create_async_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")

    @bus.on("orders", group="g", transaction=engine.begin)
    async def bill(event):
        calls.append(event)

    started(bus).publish("orders", 1)
    wait_until(lambda: counters(bus).get("requeued"), LONG, bus.status)
    assert calls == []

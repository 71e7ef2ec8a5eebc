"""`publish(transaction=)` where the database is the broker."""

import asyncio
import contextlib
import sqlite3
import textwrap

import aiosqlite
import psycopg
import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from eventbus import Bus, ConfigError, Group, Queue, Unroutable
from eventbus.aio import AsyncBus
from tests.applications.shop import Created
from tests.core.helpers import output
from tests.support import wait_until
from tests.transactions.handlers import LONG, listen, started

KINDS = {
    "driver": lambda shop: shop.connect(),
    "session": lambda shop: Session(shop.engine),
    "scoped": lambda shop: scoped_session(sessionmaker(shop.engine)),
    "connection": lambda shop: shop.engine.connect(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_what_commits_is_published_and_in_order(make_bus, shop, kind):
    bus = make_bus(shop.url)
    inboxes = listen(bus, "orders.*", group="g"), listen(bus, "*.created")
    started(bus)
    with contextlib.closing(KINDS[kind](shop)) as transaction:
        bus.publish("orders.created", "rolled back", transaction=transaction)
        transaction.rollback()
        for number in range(20):
            bus.publish("orders.created", number, transaction=transaction)
        bus.wait_idle(LONG)
        assert inboxes == ([], [])
        transaction.commit()
        bus.publish("orders.created", "never committed", transaction=transaction)
    wait_until(lambda: all(len(got) == 20 for got in inboxes), LONG)
    bus.wait_idle(LONG)
    assert inboxes == ([*range(20)],) * 2


def test_a_savepoint_takes_its_events_with_it(make_bus, shop):
    bus = make_bus(shop.url)
    got = listen(bus)
    started(bus)
    with Session(shop.engine) as session, session.begin():
        bus.publish("a", "before", transaction=session)
        with contextlib.suppress(KeyError), session.begin_nested():
            bus.publish("a", "undone", transaction=session)
            raise KeyError
        with session.begin_nested():
            bus.publish("a", "kept", transaction=session)
    bus.wait_idle(LONG)
    assert got == ["before", "kept"]


@pytest.mark.parametrize("kind", ["driver", "session", "connection", "asyncpg"])
def test_an_async_bus_takes_the_async_kinds(shop, kind):
    async def connect():
        if kind == "driver" and shop.is_sqlite:
            return await aiosqlite.connect(shop.url.removeprefix("sqlite:///"))
        if kind == "driver":
            return await psycopg.AsyncConnection.connect(shop.url)
        driver = "asyncpg" if kind == "asyncpg" else "psycopg"
        engine = create_async_engine(shop.url_for(driver, "aiosqlite"), poolclass=NullPool)
        return await engine.connect() if kind == "connection" else AsyncSession(engine)

    async def main():
        async with AsyncBus(shop.url) as bus:
            got, transaction = listen(bus, Created, group="g"), await connect()
            await bus.publish(Created(1), transaction=transaction)
            await transaction.rollback()
            receipt = await bus.publish(Created(2), transaction=transaction, ttl=600)
            with pytest.raises(ConfigError, match="must be awaited"):
                bus.blocking.publish(Created(3), transaction=transaction)
            with pytest.raises(ConfigError, match="nothing to wait for"):
                await receipt
            await transaction.commit()
            await transaction.close()
            await bus.wait_idle(LONG)
        assert got == [Created(2)]

    asyncio.run(main())


DJANGO = """
import django
from django.conf import settings
from urllib.parse import urlsplit

url = urlsplit(sys.argv[1])
database = {"ENGINE": f"django.db.backends.{url.scheme}", "NAME": url.path[1:]}
if url.scheme == "sqlite":
    database |= {"ENGINE": "django.db.backends.sqlite3"}
    database |= {"OPTIONS": {"transaction_mode": "IMMEDIATE"}}
else:
    database |= {"USER": url.username, "PASSWORD": url.password}
    database |= {"HOST": url.hostname, "PORT": url.port}
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import connection, transaction

def work(bus, retry=eventbus.Retry(delay=0)):
    @bus.on("orders", group="billing", transaction=transaction.atomic, retry=retry)
    def bill(event):
        with event.transaction.cursor() as cursor:
            cursor.execute("INSERT INTO invoices VALUES (%s)", [event.data])
        bus.publish("invoices", event.data)
        assert event.attempt > 1

    bus.subscribe("invoices", lambda event: print(event.data))
    with bus:
        for number in (1, 2, 2):
            with transaction.atomic():
                bus.publish("orders", number, id=str(number), transaction=connection)
                transaction.set_rollback(number == 1)
        bus.wait_idle(30)

import logging
logging.disable()
"""


@pytest.mark.parametrize("bus", ["Bus(sys.argv[1])", "eventbus.testing.TestBus()"])
def test_django_publishes_and_handles_in_atomic(shop, bus):
    program = textwrap.dedent(DJANGO) + f"import eventbus.testing\nwork({bus})"
    assert output(program, shop.url) == ["2"]
    assert shop.invoices == [2]


def test_it_needs_no_started_bus_and_reaches_groups_that_are_yet_to_be_declared(make_bus, shop):
    other = started(make_bus(shop.url))
    other.declare(Group("audit", "orders.#"))
    bus = make_bus(shop.url)
    own = listen(bus, "orders.*", group="billing"), listen(bus, "orders.*")
    with shop.begin() as transaction:
        receipt = bus.publish("orders.created", 1, transaction=transaction)
        bus.publish(Queue("jobs"), 2, transaction=transaction)
    assert receipt.done and receipt.id
    with pytest.raises(ConfigError, match="nothing to wait for"):
        receipt.wait()
    others = listen(other, Group("audit", "orders.#")), listen(other, Queue("jobs"))
    started(bus)
    wait_until(lambda: (*own, *others) == ([1], [1], [1], [2]), LONG)


def test_it_works_straight_after_the_first_start(make_bus, shop):
    bus = make_bus(shop.url)
    with shop.begin() as transaction:
        bus.start()
        transaction.execute("INSERT INTO invoices VALUES (1)")
        got = listen(bus, "a")
        bus.publish("a", 1, transaction=transaction)
    wait_until(lambda: got == [1], LONG)


def test_every_property_survives_and_text_stays_text(make_bus, shop):
    bus, got = make_bus(shop.url), []
    bus.subscribe("#", got.append, group="g'; DROP TABLE invoices; --")
    started(bus)
    headers = {"a'%s:x": "\0\u2028%(topic)s", "raw": b"\xff", "n": 2**63 - 1, "deep": {"a": (0.1,)}}
    options = {"id": "'); --", "correlation_id": ":id", "priority": 9, "type": "é", "ttl": 600}
    with shop.begin() as transaction:
        bus.publish("it's.100%:{t}", b"\0\xff", headers=headers, transaction=transaction, **options)
        bus.publish("a", b"", transaction=transaction)
    bus.wait_idle(LONG)
    event, empty = got
    assert (event.topic, event.data, dict(event.headers)) == ("it's.100%:{t}", b"\0\xff", headers)
    assert (event.id, event.correlation_id, event.priority, event.type) == ("'); --", ":id", 9, "é")
    assert empty.body == b""


def test_mandatory_is_answered_at_the_call_and_fire_and_forget_goes_around(make_bus, shop):
    bus = make_bus(shop.url)
    got = listen(bus, "a")
    started(bus)
    with contextlib.closing(shop.connect()) as transaction:
        bus.publish("a", "around", transaction=transaction, persist=False).wait(LONG)
        with pytest.raises(Unroutable):
            bus.publish("void", transaction=transaction, mandatory=True)
        bus.publish("a", "rolled back", transaction=transaction, mandatory=True)
    bus.wait_idle(LONG)
    assert got == ["around"]


def test_the_trace_context_is_taken_at_the_call(shop, otel):
    with otel.bus(shop.url) as bus:
        listen(bus, "a", group="g")
        with shop.begin() as transaction, otel.tracer.start_as_current_span("request") as request:
            bus.publish("a", 1, transaction=transaction)
        bus.wait_idle(LONG)
    (published,), (delivered,) = otel.publishes(1), otel.delivers(1)
    assert published.parent.span_id == request.get_span_context().span_id
    assert published.status.is_ok
    assert delivered.links[0].context.span_id == published.context.span_id


def test_missing_or_newer_tables_are_named_and_the_transaction_goes_on(shop):
    with shop.begin() as transaction:
        with pytest.raises(ConfigError, match=r"are missing.*eventbus migrate"):
            Bus(shop.url).publish("a", transaction=transaction)
        transaction.execute("INSERT INTO invoices VALUES (1)")
    assert shop.invoices == [1]
    Bus(shop.url).migrate()
    shop.query("UPDATE {t}version SET version = 99")
    with shop.begin() as transaction, pytest.raises(ConfigError, match="version 99"):
        Bus(shop.url).publish("a", transaction=transaction)


def test_a_connection_to_another_database_is_named(postgres, pg_shop, sqlite_shop, tmp_path):
    with postgres.database() as other, other.connect() as elsewhere:
        for url in (pg_shop.url, sqlite_shop.url, other.url, f"sqlite:///{tmp_path}/other.db"):
            Bus(url).migrate()
        files = [sqlite3.connect(path) for path in (":memory:", tmp_path / "other.db")]
        for shop in (pg_shop, sqlite_shop):
            for connection in (elsewhere, *files):
                with pytest.raises(ConfigError, match="on another database") as raised:
                    Bus(shop.url).publish("a", transaction=connection)
                assert postgres.password not in str(raised.value)
        for file in files:
            file.close()


def test_a_connection_by_way_of_a_pool_is_the_same_database(make_bus, pg, pgbouncer):
    bus = make_bus(pg.url)
    got = listen(bus, "a")
    started(bus)
    options = {"prepare_threshold": None, "row_factory": psycopg.rows.dict_row}
    with psycopg.connect(pgbouncer.url_for(pg), autocommit=True, **options) as connection:
        for number in range(10):
            with connection.transaction() as block:
                bus.publish("a", number, transaction=block)
    wait_until(lambda: got == [*range(10)], LONG)


def test_a_commit_is_announced_without_waiting_for_a_poll(make_bus, pg_shop, monkeypatch):
    monkeypatch.setattr("eventbus.transports.sql._postgres.PostgresBackend.poll_interval", 3600)
    consumer, bus = make_bus(pg_shop.url), started(make_bus(pg_shop.url))
    got = listen(consumer, "a", group="g")
    started(consumer)
    for number in range(1, 4):
        with pg_shop.begin() as transaction:
            bus.publish("a", number, transaction=transaction)
            consumer.wait_idle(LONG)
        wait_until(lambda: len(got) == number, LONG)  # noqa: B023


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda url: Bus().publish("a", transaction=object()), "has no database"),
        (lambda url: Bus().subscribe("a", print, group="g", transaction=print), "has no database"),
        (lambda url: Bus().migrate(), "has no database"),
        (
            lambda url: Bus(url).publish("a", transaction=create_engine(url)),
            "not sqlalchemy's Engine",
        ),
        (lambda url: Bus(url).subscribe("a", print, transaction=print), "Give group="),
        (lambda url: Bus(url).subscribe(Queue("q"), print, transaction=5), "Do not call it"),
        (
            lambda url: Bus(url).subscribe(Queue("q"), print, transaction=print, settle="manual"),
            "Leave out settle",
        ),
        (lambda url: Bus(url).stream(Queue("q"), transaction=print), "cannot have transaction="),
        (lambda url: Bus(database="amqp://u:secret@host"), "must be a postgresql:// or sqlite://"),
        (lambda url: Bus(database=url, inbox_ttl=0), "inbox_ttl must be"),
        (lambda url: Bus(database=url, codec="reference"), "no store or database"),
    ],
)
def test_a_slip_names_its_cause(tmp_path, slip, words):
    with pytest.raises(ConfigError, match=words):
        slip(f"sqlite:///{tmp_path}/events.db")

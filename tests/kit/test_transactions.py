"""`transaction=` on a `TestBus`, with no server and none of the bus's tables."""

import asyncio
import contextlib
import sqlite3
from unittest.mock import Mock

import pytest
from sqlalchemy import StaticPool, create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from eventbus import Bus, ConfigError, Retry
from eventbus.testing import AsyncTestBus, TestBus, make_event, override
from tests.support import wait_until
from tests.transactions.handlers import listen


def data(bus):
    return [event.data for event in bus.published]


@pytest.fixture
def sessions():
    engine = create_engine(
        "sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False}
    )
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE invoices (id)"))
    yield sessionmaker(engine)
    engine.dispose()


def test_a_session_publishes_only_what_it_commits(event_bus, sessions):
    got = listen(event_bus)
    with sessions() as session:
        event_bus.publish("a", "rolled back", transaction=session)
    with sessions.begin() as session:
        receipt = event_bus.publish("a", 1, transaction=session)
        with contextlib.suppress(KeyError), session.begin_nested():
            event_bus.publish("a", "undone", transaction=session)
            raise KeyError
        with session.begin_nested():
            event_bus.publish("a", 2, transaction=session)
        assert data(event_bus) == []
    wait_until(lambda: got == [1, 2])
    assert data(event_bus) == [1, 2]
    with pytest.raises(ConfigError, match="nothing to wait for"):
        receipt.wait()


def test_so_does_sqlite3_and_a_mock_publishes_at_once(event_bus):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        event_bus.publish("a", "rolled back", transaction=connection)
        connection.rollback()
        event_bus.publish("a", 1, transaction=connection)
        connection.execute("SAVEPOINT inner_one")
        event_bus.publish("a", "undone", transaction=connection)
        connection.execute("ROLLBACK TO inner_one")
        connection.commit()
        event_bus.publish("a", "never committed", transaction=connection)
    event_bus.publish("a", 2, transaction=Mock())
    assert data(event_bus) == [1, 2]


@pytest.mark.parametrize("real", [True, False])
def test_an_applications_handler_runs_in_its_transaction_and_once(sessions, real):
    bus, calls = Bus("postgresql://127.0.0.1:1/shop"), []
    begin = sessions.begin if real else lambda: contextlib.nullcontext(Mock())

    @bus.on("orders", group="g", transaction=begin, retry=Retry(delay=3600))
    def bill(event):
        event.transaction.execute(text("INSERT INTO invoices VALUES (1)"))
        bus.publish("invoices", event.attempt)
        calls.append(event.attempt)
        assert event.attempt == 2

    with override(bus) as test_bus:
        bus.migrate()
        for _ in range(2):
            bus.publish("orders", "order", id="one")
            test_bus.wait_idle()
    assert (calls, data(test_bus)) == ([1, 2], ["order", 2, "order"])
    with sessions() as session:
        assert session.scalar(text("SELECT count(*) FROM invoices")) == real


def test_an_async_test_bus_follows_an_async_session(tmp_path):
    async def main():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop.db")
        sessions = async_sessionmaker(engine)
        async with AsyncTestBus() as bus:

            @bus.on("orders", group="g", transaction=sessions.begin)
            async def bill(event):
                await bus.publish("invoices", "invoice")

            async with sessions() as session:
                await bus.publish("orders", "rolled back", transaction=session)
            async with sessions.begin() as session:
                await bus.publish("orders", "order", transaction=session)
            await bus.wait_idle()
            assert data(bus) == ["order", "invoice"]
        await engine.dispose()

    asyncio.run(main())


def test_with_a_database_it_uses_that(tmp_path):
    path = tmp_path / "shop.db"
    with (
        TestBus(database=f"sqlite:///{path}") as bus,
        contextlib.closing(sqlite3.connect(path)) as db,
    ):
        got = listen(bus)
        with db:
            bus.publish("a", 1, transaction=db)
        bus.wait_idle()
        assert got == data(bus) == [1]


def test_make_event_takes_a_transaction():
    assert make_event("a", 1, transaction="session").transaction == "session"
    assert make_event("a", 1).transaction is None


def test_a_session_inside_a_fixtures_transaction_publishes_at_its_own_commit(event_bus, sessions):
    with sessions.kw["bind"].connect() as connection, connection.begin():
        with sessions(bind=connection, join_transaction_mode="create_savepoint") as session:
            event_bus.publish("a", 1, transaction=session)
            session.commit()
        assert data(event_bus) == [1]


def test_a_maker_of_sessions_is_no_transaction(event_bus, sessions):
    with pytest.raises(ConfigError, match="not sqlalchemy's sessionmaker"):
        event_bus.publish("a", 1, transaction=sessions)

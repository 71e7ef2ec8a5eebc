"""Delays with the rest of the library: traces, processes, codecs, connectors and transactions."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from eventbus import Defer, NotReady, current_bus
from eventbus.aio import AsyncBus
from tests.bridges.conftest import east
from tests.support import wait_until
from tests.telemetry.helpers import ident, linked
from tests.timing.conftest import Arrivals
from tests.transactions.handlers import LONG, listen, started


@pytest.mark.parametrize("place", ["memory", "store", "sqlite", "rabbit4"])
def test_a_delivery_links_to_the_delayed_publish(request, otel, tmp_path, place):
    url = {"sqlite": f"sqlite:///{tmp_path}/events.db"}.get(place)
    url = request.getfixturevalue("vhost4").url if place == "rabbit4" else url
    with otel.bus(url, store=tmp_path / "store.db" if place == "store" else None) as bus:
        got = listen(bus, "a", group="g")
        bus.wait_ready(LONG)
        bus.publish("a", 1, delay=0.1)
        wait_until(lambda: got, LONG, bus.status)
    [publish], [deliver] = otel.publishes(1), otel.delivers(1)
    assert linked(deliver) == [ident(publish)]


def in_a_process(event):
    bus = current_bus()
    if bus.cancel("far"):
        bus.publish("seen", "replaced", delay=3600, id="note")
        bus.publish("seen", time.time(), delay=0.3, id="note", replace=True)
        raise Defer(0.3)
    bus.publish("again", [event.attempt, time.time()])


def test_a_worker_process_delays_cancels_and_defers(bus_in):
    bus, seen = bus_in("sqlite"), Arrivals()
    again = listen(bus, "again")
    bus.subscribe("seen", seen)
    bus.subscribe("job", in_a_process, group="g", processes=True, workers=1)
    started(bus).publish("seen", "far", delay=3600, id="far")
    bus.publish("job")
    wait_until(lambda: seen and again, LONG, bus.status)
    ((at, event),), ((attempt, back),) = seen, again
    assert min(at, back) - event.data >= 0.3 and attempt == 1
    assert not bus.cancel("note")


def test_a_cloudevent_waits_in_the_store_for_mqtt_311(make_bus, mosquitto, tmp_path):
    url, got = f"{mosquitto.url}?mqtt_version=3.1.1", Arrivals()
    bus = make_bus(url, name="shop", codec="cloudevents", store=tmp_path / "store.db")
    bus.subscribe("a", got)
    started(bus).publish("a", 0, delay=60, id="gone")
    began = time.time()
    bus.publish("a", {"n": 1}, delay=0.3, id="one", headers={"color": "red"})
    assert bus.cancel("gone")
    wait_until(lambda: got, LONG, bus.status)
    ((at, event),) = got
    assert at - began >= 0.3 and (event.id, event.data) == ("one", {"n": 1})
    assert event.headers["color"] == "red"
    assert not [name for name in event.headers if name.startswith("eventbus")]


@pytest.mark.parametrize("place", ["memory", "store", "sqlite"])
def test_a_delayed_event_goes_to_a_connector(bus_in, make_bus, mosquitto, place):
    remote, got = make_bus(mosquitto.url), Arrivals()
    remote.subscribe("a", got)
    started(remote)
    bus = started(bus_in(place, connectors=[east(mosquitto.url)]))
    began = time.time()
    bus.publish("east/a", 0, delay=60, id="gone")
    bus.publish("east/a", 1, delay=0.3, id="one")
    assert bus.cancel("gone")
    wait_until(lambda: got, LONG, bus.status)
    ((at, event),) = got
    assert at - began >= 0.3 and (event.topic, event.id, event.headers) == ("a", "one", {})


def test_the_command_publishes_with_a_delay(make_bus, tmp_path):
    url, got = f"sqlite:///{tmp_path}/events.db", Arrivals()
    bus = make_bus(url)
    bus.subscribe("a", got, group="g")
    started(bus)
    command = [sys.executable, "-m", "eventbus", "publish", "a", "1", "--delay=1", "--broker", url]
    subprocess.run(command, check=True, timeout=LONG, cwd=Path(__file__).parents[2])
    wait_until(lambda: got, LONG, bus.status)
    ((at, event),) = got
    assert at - event.time >= 1 and event.data == 1


def test_an_async_transaction_delays_replaces_and_cancels(shop):
    async def main():
        engine = create_async_engine(shop.url_for("asyncpg", "aiosqlite"), poolclass=NullPool)
        async with AsyncBus(shop.url) as bus, AsyncSession(engine) as session:
            got = listen(bus, group="g")
            await bus.wait_ready(LONG)
            for id in ("kept", "gone"):
                await bus.publish("a", id, delay=3600, id=id, ttl=60, transaction=session)
            await session.commit()
            assert await bus.cancel("kept", transaction=session)
            await session.rollback()
            assert await bus.cancel("gone", transaction=session)
            await bus.publish("a", "new", delay=0.1, id="kept", replace=True, transaction=session)
            await session.commit()
            await asyncio.to_thread(wait_until, lambda: got == ["new"], LONG, bus.status)

    asyncio.run(main())
    assert shop.query("SELECT id FROM {t}timers") == []


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_transactions_that_replace_one_id_the_later_wins(make_bus, pg_shop, exists):
    bus = started(make_bus(pg_shop.url))
    if exists:
        bus.publish("a", 0, delay=3600, id="one").wait(LONG)

    def replace(connection, data):
        bus.publish("a", data, delay=3600, id="one", replace=True, transaction=connection)

    with pg_shop.begin() as second, ThreadPoolExecutor() as pool, pg_shop.begin() as first:
        replace(first, 1)
        waiting = pool.submit(replace, second, 2)
        wait_until(lambda: pg_shop.query("SELECT 1 FROM pg_locks WHERE NOT granted"), LONG)
    waiting.result()
    assert pg_shop.query("SELECT body FROM {t}timers") == [(b"2",)]


def test_a_transaction_replaces_an_event_that_is_yet_to_be_written(make_bus, pg_shop):
    bus = started(make_bus(pg_shop.url))
    with pg_shop.begin() as connection:
        bus.publish("a", "old", delay=3600, id="one", replace=True)
        bus.publish("a", "new", delay=3600, id="one", replace=True, transaction=connection)
    bus.flush(LONG)
    assert pg_shop.query("SELECT body FROM {t}timers") == [(b'"new"',)]


def test_it_is_refused_if_its_own_lock_keeps_that_event_out(make_bus, sqlite_shop, monkeypatch):
    bus = started(make_bus(sqlite_shop.url))
    monkeypatch.setattr("eventbus._timing.database._TIMEOUT", 0.2)
    with sqlite_shop.begin() as connection:
        connection.execute("INSERT INTO invoices VALUES (1)")
        bus.publish("a", "old", delay=3600, id="one", replace=True)
        with pytest.raises(NotReady, match="with transaction= too"):
            bus.publish("a", "new", delay=3600, id="one", replace=True, transaction=connection)

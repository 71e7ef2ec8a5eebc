"""`publish(delay=, at=, replace=)` and `cancel`, in each place where an event can wait."""

import asyncio
import contextlib
import contextvars
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pika
import pytest

from actors.publisher.buffer import PublishBuffer
from eventbus import Bus, ConfigError, Full, NotReady, Queue, Unsent
from eventbus.aio import AsyncBus
from tests.support import wait_until
from tests.timing.conftest import EVERYWHERE, REACHABLE, Arrivals
from tests.transactions.handlers import LONG, listen, started

YEAR = 366 * 86_400


def test_a_cancel_finds_an_event_that_the_publisher_has_just_taken(bus_in, monkeypatch):
    bus, taken, flushed = started(bus_in("sqlite")), threading.Event(), threading.Event()
    enter, flush = PublishBuffer.enter_backlog, PublishBuffer.flush

    def held_up(buffer, batch):
        taken.set()
        flushed.wait(LONG)
        return enter(buffer, batch)

    monkeypatch.setattr(PublishBuffer, "enter_backlog", held_up)
    monkeypatch.setattr(PublishBuffer, "flush", lambda *a, **k: (flush(*a, **k), flushed.set()))
    bus.publish("a", id="x", delay=3600)
    assert taken.wait(LONG)
    assert bus.cancel("x")


@pytest.mark.parametrize("place", EVERYWHERE)
def test_an_event_comes_whole_and_never_early(bus_in, place):
    bus, got, jobs = bus_in(place), Arrivals(), Arrivals()
    bus.subscribe("orders.*", got, group="g")
    bus.subscribe(Queue("jobs"), jobs)
    began = time.time()
    started(bus).publish("orders.late", "far", delay=3600)
    bus.publish("orders.late", 2, delay=1.4, id="two", headers={"n": "1"}, ttl=LONG, type="t")
    bus.publish("orders.late", 1, at=datetime.now(UTC) + timedelta(seconds=0.3))
    bus.publish(Queue("jobs"), 3, delay=timedelta(seconds=0.5))
    bus.publish(Queue("jobs"), 0, at=datetime.now(UTC) - timedelta(days=1))
    wait_until(lambda: len(got) == len(jobs) == 2, LONG, bus.status)
    bus.wait_idle(LONG)
    came = {event.data: (at - began, event) for at, event in [*got, *jobs]}
    assert came.keys() == {0, 1, 2, 3}
    assert came[1][0] >= 0.3 and came[2][0] >= 1.4 and came[3][0] >= 0.5
    event = came[2][1]
    assert (event.topic, event.id, event.type, event.attempt) == ("orders.late", "two", "t", 1)
    assert event.headers == {"n": "1"}
    assert (came[3][1].topic, came[3][1].headers) == ("jobs", {})
    if place == "memory":
        with pytest.raises(Unsent) as raised:
            bus.stop()
        assert [(e.topic, e.data) for e in raised.value.events] == [("orders.late", "far")]


@pytest.mark.parametrize("place", REACHABLE)
def test_a_cancelled_or_replaced_event_never_comes(bus_in, place):
    bus = bus_in(place)
    got = listen(bus, group="g")
    bus.publish("a", "before the start", delay=0.1, id="early")
    assert bus.cancel("early")
    started(bus)
    for _ in range(2):
        bus.publish("a", "cancelled", delay=60, id="one")
    assert bus.cancel("one") and not bus.cancel("one")
    for number in range(20):
        bus.publish("a", number, delay=60, id="debounced", replace=True)
    bus.publish("a", "last", delay=0.1, id="debounced", replace=True)
    wait_until(lambda: got, LONG, bus.status)
    bus.wait_idle(LONG)
    assert got == ["last"] and not bus.cancel("debounced")


@pytest.mark.parametrize("place", ["memory", "store", "postgres"])
def test_cancelling_and_falling_due_have_one_winner(bus_in, place):
    bus = bus_in(place)
    got = listen(bus, group="g")
    started(bus)
    for number in range(200):
        bus.publish("a", number, delay=number % 20 / 100, id=str(number))
    cancelled = [number for number in range(200) if bus.cancel(str(number))]
    wait_until(lambda: len(got) + len(cancelled) >= 200, LONG, bus.status)
    bus.wait_idle(LONG)
    assert sorted(got + cancelled) == [*range(200)]


@pytest.mark.parametrize("place", [one for one in EVERYWHERE if one != "memory"])
def test_an_event_outlives_its_bus_and_is_routed_when_it_is_due(bus_in, place):
    with bus_in(place) as bus:
        bus.publish("a", "kept", delay=4).wait(LONG)
    bus = bus_in(place)
    got = listen(bus, group="made later")
    started(bus)
    wait_until(lambda: got == ["kept"], LONG, bus.status)


@pytest.mark.parametrize("place", ["memory", "store", "postgres", "rabbit4"])
def test_a_ttl_counts_from_when_the_event_is_due(bus_in, place):
    bus, got = bus_in(place), Arrivals()
    subscription = bus.subscribe("a", got, group="g")
    started(bus).publish("a", "lives", delay=3.5, ttl=3)
    wait_until(lambda: got, LONG, bus.status)
    subscription.pause()
    bus.publish("a", "expires", delay=0.1, ttl=0.1)
    marks = listen(bus, "mark")
    bus.publish("mark", 1, delay=1)
    wait_until(lambda: marks, LONG, bus.status)
    subscription.resume()
    bus.publish("a", "after")
    wait_until(lambda: len(got) > 1, LONG, bus.status)
    assert got.data == ["lives", "after"]


@pytest.mark.parametrize("beside", [False, True])
def test_delaying_and_cancelling_commit_with_a_transaction(make_bus, shop, beside):
    bus = make_bus(None if beside else shop.url, database=shop.url)
    got = listen(bus, group="g")
    started(bus)
    with shop.begin() as connection:
        bus.publish("a", "rolled back", delay=0, transaction=connection)
        connection.rollback()
        bus.publish("a", "kept", delay=3600, id="kept", transaction=connection)
        bus.publish("a", "cancelled", delay=0, id="gone", transaction=connection)
        assert bus.cancel("gone", transaction=connection)
    with shop.begin() as connection:
        assert bus.cancel("kept", transaction=connection)
        connection.rollback()
    assert shop.query("SELECT id FROM {t}timers") == [("kept",)]
    with shop.begin() as connection:
        bus.publish("a", "sooner", delay=0.1, id="kept", replace=True, transaction=connection)
    wait_until(lambda: got == ["sooner"], LONG, bus.status)
    assert shop.query("SELECT id FROM {t}timers") == []


def test_a_cancel_for_which_sqlite_s_lock_holder_waits_ends_in_time(
    make_bus, tmp_path, monkeypatch
):
    """The other thread is not known to be the handler's, so it is not refused at once."""
    monkeypatch.setattr("eventbus._timing.database._TIMEOUT", 0.5)
    bus, errors = make_bus(f"sqlite:///{tmp_path}/shop.db"), []

    @contextlib.contextmanager
    def begin():
        with contextlib.closing(sqlite3.connect(tmp_path / "shop.db", LONG)) as own, own:
            own.execute("BEGIN IMMEDIATE")
            yield own

    @bus.on("a", group="g", transaction=begin)
    def handle(event):
        pool = ThreadPoolExecutor(1)
        errors.append(pool.submit(contextvars.Context().run, bus.cancel, "x").exception(LONG))
        pool.shutdown()

    started(bus).publish("a")
    wait_until(lambda: errors, LONG, bus.status)
    assert isinstance(errors[0], NotReady) and "handler's transaction" in str(errors[0])


def test_the_inbox_tells_events_of_one_id_by_their_due_times(make_bus, shop):
    bus, calls = make_bus(shop.url), []

    @bus.on("a", group="g", transaction=shop.begin)
    def remind(event):
        calls.append(bus.cancel("far"))
        if len(calls) < 3:
            bus.publish("a", id="same", delay=0.05)

    started(bus).publish("a", id="far", delay=3600).wait(LONG)
    bus.publish("a", id="same", delay=0.05)
    wait_until(lambda: calls == [True, False, False], LONG, bus.status)


def test_services_that_share_a_database_cancel_only_their_own(make_bus, sqlite_shop):
    one, other = (started(make_bus(name=name, database=sqlite_shop.url)) for name in "ab")
    one.publish("a", delay=3600, id="same").wait(LONG)
    assert not other.cancel("same") and one.cancel("same")


def test_an_async_bus_delays_and_cancels(tmp_path):
    async def main():
        async with AsyncBus(store=tmp_path / "store.db") as bus, bus.stream("a") as events:
            await bus.publish("a", "cancelled", delay=60, id="one")
            await bus.publish("a", "comes", delay=0.1)
            assert await bus.cancel("one")
            assert (await asyncio.wait_for(anext(events), LONG)).data == "comes"

    asyncio.run(main())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"delay": -1}, "at least 0"),
        ({"delay": "5"}, "must be a number"),
        ({"delay": 10**400}, "must be a number"),
        ({"delay": YEAR + 1}, "at most a year"),
        ({"at": datetime(9999, 1, 1, tzinfo=UTC)}, "at most a year"),
        ({"at": datetime.fromisoformat("2030-01-01")}, "with a time zone"),
        ({"at": datetime.now(UTC), "delay": 1}, "Give just one"),
        ({"delay": 1, "mandatory": True}, "Leave out mandatory"),
        ({"delay": 1, "replace": True}, "needs the id"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Bus().publish("a", **options)


def test_a_bus_with_no_place_or_no_reach_says_what_to_add():
    with pytest.raises(ConfigError, match="store="):
        Bus("mqtt://127.0.0.1:1").publish("a", delay=1)
    bus = Bus("amqp://127.0.0.1:1")
    for call in (lambda: bus.cancel("a"), lambda: bus.publish("a", id="a", delay=1, replace=True)):
        with pytest.raises(ConfigError, match="database="):
            call()


def test_a_bus_that_has_not_opened_its_store_cannot_promise_a_cancel(bus_in):
    with pytest.raises(NotReady, match="store may hold"):
        bus_in("sqlite+store").cancel("one")


def test_a_ladder_is_bound_again_to_an_exchange_that_was_remade(bus_in, vhost4):
    bus = bus_in("rabbit4")
    got = listen(bus, group="g")
    started(bus).publish("a", "before", delay=0.1)
    wait_until(lambda: got, LONG, bus.status)
    with pika.BlockingConnection(pika.URLParameters(vhost4.url)) as connection:
        connection.channel().exchange_delete("events")
    wait_until(lambda: bus.publish("a", "after", delay=0.1) and "after" in got, LONG, bus.status)


def test_past_the_limit_of_memory_the_refusal_is_at_once(make_bus, monkeypatch):
    monkeypatch.setattr("eventbus._timing.memory.MOST_EVENTS", 1)
    bus = started(make_bus())
    bus.publish("a", delay=3600, id="one")
    with pytest.raises(Full, match="store="):
        bus.publish("a", delay=3600)
    assert bus.cancel("one") and bus.publish("a", delay=3600).done

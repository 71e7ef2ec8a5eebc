"""Links, servers, pools and tables that fail under a running bus."""

import contextlib
import os
import sqlite3
import threading
import time
from functools import partial

import psycopg
import pytest

from eventbus import Group, Retry
from tests.sql.helpers import LONG, Heard, publish_all, says
from tests.support import PgBouncer, Postgres, wait_until


def received_all(heard, count):
    wait_until(lambda: {e.data for e in heard} >= {*range(count)}, LONG, lambda: len(heard))


def test_cut_links_lose_nothing(pg, proxy, start, prompt_reconnects):
    link = proxy(pg.url)
    bus = start(link.url)
    heard = Heard(bus, group="billing")
    for turn, size in enumerate((1, 300, 2000, 9000)):
        link.cut_after(size)
        publish_all(bus, range(turn * 100, turn * 100 + 100))
    received_all(heard, 400)
    assert link.accepted > 4


def test_a_bus_is_not_ready_while_its_link_is_silent(pg, proxy, start):
    link = proxy(pg.url)
    bus = start(f"{link.url}?heartbeat=1")
    heard = Heard(bus, group="billing")
    link.silence(new_links=False)
    link.refuse()
    receipt = bus.publish("orders.new", 0)
    wait_until(lambda: not bus.status().ready, 6)
    publish_all(start(pg.url), [1])
    assert not receipt.done
    assert not bus.status().ready
    link.accept()
    receipt.wait(LONG)
    assert sorted(heard.data(2)) == [0, 1]


def test_a_killed_server_loses_nothing_that_it_confirmed(postgres, pg, start):
    bus = start(pg.url)
    bus.declare(Group("waiting", "orders.#"))
    heard = Heard(bus, group="billing")
    publish_all(bus, range(100))
    receipts = [bus.publish("orders.new", n) for n in range(100, 200)]
    postgres.kill()
    says(bus, "connect")
    postgres.start()
    for receipt in receipts:
        receipt.wait(LONG)
    received_all(heard, 200)
    received_all(Heard(bus, group="waiting"), 200)


def test_a_queue_that_another_bus_deletes_is_made_again(db, start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.backend._consumer._DECLARE_EVERY", 0.2)
    heard, other = Heard(start(db.url), group="billing"), start(db.url)
    other.delete(Group("billing", "orders.#"))
    wait_until(lambda: db.count("bindings"), LONG)
    publish_all(other, [1])
    assert heard.data(1) == [1]


def drop_tables(db):
    def dropped():
        with contextlib.suppress(psycopg.errors.DeadlockDetected):  # With a claim.
            db.query("DROP SCHEMA eventbus CASCADE")
            return True

    if db.pg:
        wait_until(dropped, LONG)
    else:
        names = db.query("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '{t}*'")
        each = "".join(f"DROP TABLE {name};" for (name,) in names)
        db.run_script(f"BEGIN IMMEDIATE; {each} COMMIT;")


def reconnected(bus):
    def connections():
        return bus.status().connections.values()

    wait_until(lambda: any(one.counters["reconnects"] for one in connections()), LONG, bus.status)
    bus.wait_ready(LONG)


def test_tables_that_are_dropped_are_made_again(db, start):
    bus = start(db.url)
    heard = Heard(bus, group="billing")
    drop_tables(db)
    reconnected(bus)
    publish_all(bus, [1])
    assert heard.data(1) == [1]


def test_under_verify_dropped_tables_make_a_bus_unready(db, make_bus, start):
    make_bus(db.url).migrate()
    bus = start(f"{db.url}?topology=verify")
    Heard(bus, group="billing")
    drop_tables(db)
    says(bus, "eventbus migrate")


def test_a_bus_is_never_ready_with_one_table_missing(db, make_bus):
    bus = make_bus(db.url)
    bus.migrate()
    db.query("DROP TABLE {t}timers")
    bus.subscribe("orders.#", print, group="billing")
    bus.start()
    says(bus, "timers")
    assert db.count("queues") == 0


def test_a_sqlite_file_that_is_removed_is_not_used_further(on_sqlite, start, tmp_path):
    bus = start(on_sqlite.url)
    heard = Heard(bus, group="billing")
    for name in ("events.db-wal", "events.db-shm", "events.db"):
        os.unlink(tmp_path / name)
    reconnected(bus)
    wait_until(lambda: on_sqlite.count("bindings"), LONG)
    publish_all(start(on_sqlite.url), [1])
    assert heard.data(1) == [1]


def test_a_long_write_on_sqlite_is_reported_and_loses_nothing(on_sqlite, start):
    bus = start(f"{on_sqlite.url}?heartbeat=1")
    heard = Heard(bus, group="billing")
    other = on_sqlite.connect()
    other.execute("BEGIN IMMEDIATE")
    receipt = bus.publish("orders.new", 1)
    says(bus, "write lock")
    other.close()
    receipt.wait(LONG)
    assert heard.data(1) == [1]


def test_a_stalled_disk_is_not_blamed_on_the_write_lock(on_sqlite, start, monkeypatch):
    disk_works = threading.Event()

    class Stalling(sqlite3.Connection):
        def execute(self, *arguments):
            disk_works.wait(LONG)
            return super().execute(*arguments)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Stalling))
    disk_works.set()
    bus = start(f"{on_sqlite.url}?heartbeat=1")
    heard = Heard(bus, group="billing")
    disk_works.clear()
    try:
        says(bus, "held up")
        assert "Check the disk" in bus.status().message
    finally:
        disk_works.set()
    publish_all(bus, [1])
    assert heard.data(1) == [1]


def test_a_look_at_empty_queues_does_not_wait_for_the_write_lock(on_sqlite, backend):
    member = backend(on_sqlite.url)
    member.abort()  # So that it raises where it would wait.
    with contextlib.closing(on_sqlite.connect()) as application:
        application.execute("BEGIN IMMEDIATE")
        assert not member.fetch({"queue:billing": 1})
    member.fetch({"queue:billing": 1})
    assert backend(on_sqlite.url).has_other_consumers("queue:billing")


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
@pytest.mark.parametrize("mode", ["transaction", "session", None])
def test_members_share_a_group_behind_a_pool_at_any_isolation(pg, launch, start, mode, isolation):
    pg.query(f"ALTER DATABASE {pg.name} SET default_transaction_isolation = '{isolation}'")
    url = launch(PgBouncer(pg.server, mode=mode)).url_for(pg) if mode else pg.url
    publisher, *members = buses = [start(url) for _ in range(3)]
    done = []

    def bill(event):
        if event.data == 0 and event.attempt == 1:
            raise RuntimeError("not yet")
        done.append(event.data)

    for bus in members:
        options = {"retry": Retry(delay=0.05), "prefetch": 10}
        bus.subscribe("orders.#", bill, group="billing", **options).wait_ready(LONG)
    publish_all(publisher, range(300))
    wait_until(lambda: len(done) >= 300, LONG)
    assert sorted(done) == [*range(300)]
    for bus in buses:
        assert not any(one.counters["reconnects"] for one in bus.status().connections.values())
    with pg.connect() as direct, type(direct).connect(url) as pooled:
        assert pooled.execute("SHOW transaction_isolation").fetchone() == (isolation,)


def test_a_backend_finds_out_whether_listen_works(pg, pgbouncer, backend):
    direct, pooled = backend(pg.url), backend(pgbouncer.url_for(pg))
    assert direct.fileno() is not None
    assert pooled.fileno() is None
    assert pooled.poll_interval < direct.poll_interval


def test_a_notification_wakes_a_consumer_that_does_not_poll(pg, start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.sql._postgres.PostgresBackend.poll_interval", 600)
    heard, publisher = Heard(start(pg.url), group="billing"), start(pg.url)
    publish_all(publisher, [1])
    heard.data(1)
    with pg.connect() as connection:
        publisher.publish("orders.new", 2, transaction=connection)
    assert heard.data(2) == [1, 2]


@pytest.mark.slow
def test_an_idle_bus_with_100_groups_sends_at_most_five_statements_a_second(launch, make_bus):
    server = launch(Postgres(settings={"log_statement": "all", "fsync": "off"}))
    direct, pooled = server.database(), server.database()
    buses = [make_bus(direct.url), make_bus(launch(PgBouncer(server)).url_for(pooled))]
    for bus in buses:
        for n in range(100):
            bus.subscribe(f"orders.{n}", print, group=f"group{n}")
        bus.start()
    for bus in buses:
        bus.wait_ready(LONG)

    def statements(database):
        return server.log().count(f"] {database.name} LOG: ")

    def maintenance_rounds():
        return server.log().count('FROM "eventbus".inbox')

    # From one round of maintenance to the next is one whole period of all that a bus does.
    seen = maintenance_rounds()
    wait_until(lambda: maintenance_rounds() >= seen + 2, LONG)
    seen, began, before = (
        maintenance_rounds(),
        time.monotonic(),
        [statements(direct), statements(pooled)],
    )
    wait_until(lambda: maintenance_rounds() >= seen + 2, LONG)
    seconds = time.monotonic() - began
    rates = [(statements(d) - n) / seconds for d, n in zip((direct, pooled), before, strict=True)]
    assert all(1 < rate <= 5 for rate in rates), rates

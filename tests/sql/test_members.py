"""Members that share a group, die, sleep or fork."""

import signal
import threading
import time

import pytest

from eventbus import Bus, Group
from eventbus.transports import BackendEvent
from tests.sql.helpers import LONG, Heard, publish_all
from tests.support import wait_until

HOLDER = """
    bus, go = Bus(sys.argv[1]), threading.Event()

    @bus.on("orders.#", group="billing", prefetch=5, settle="manual")
    def hold(event):
        print("holds", event.data)
        threading.Thread(target=ack, args=[event], daemon=True).start()

    def ack(event):
        go.wait()
        event.ack()
        print("acked", event.data)

    import signal
    signal.signal(signal.SIGUSR1, lambda *_: go.set())
    bus.run()
"""


@pytest.fixture
def hold(start, program):
    """Have another process hold five events. Returns it, and a member that holds none."""

    def hold(url):
        bus = start(url)
        bus.declare(Group("billing", "orders.#"))
        publish_all(bus, range(5))
        holder = program(HOLDER, url)
        holder.says("holds", 5)
        return holder, Heard(bus, group="billing", settle="manual", prefetch=10)

    return hold


def test_a_killed_members_events_come_again_in_order_within_three_heartbeats(db, hold):
    holder, heard = hold(f"{db.url}?heartbeat=1")
    assert not heard
    holder.process.kill()
    killed = time.monotonic()
    assert heard.data(5) == [*range(5)]
    assert time.monotonic() - killed < 3
    assert all(event.redelivered for event in heard)


def test_a_killed_members_events_count_as_waiting_while_no_bus_runs(db, start, program):
    bus = start(url := f"{db.url}?heartbeat=1")
    bus.declare(Group("billing", "orders.#"))
    publish_all(bus, range(5))
    bus.stop()
    holder, idle = program(HOLDER, url), Bus(url)
    holder.says("holds", 5)
    holder.process.kill()
    wait_until(lambda: idle.inspect("billing").waiting == 5, LONG)
    assert db.count("deliveries WHERE owner IS NOT NULL") == 5


def test_a_suspended_member_loses_its_events_and_its_acks_count_for_nothing(on_postgres, hold):
    holder, heard = hold(f"{on_postgres.url}?heartbeat=1")
    holder.process.send_signal(signal.SIGSTOP)
    stopped = time.monotonic()
    assert heard.data(5) == [*range(5)]
    assert time.monotonic() - stopped < 3
    holder.process.send_signal(signal.SIGUSR1)
    holder.process.send_signal(signal.SIGCONT)
    holder.says("acked", 5)
    wait_until(lambda: on_postgres.count("members") == 2, LONG)
    assert on_postgres.count("deliveries") == 5


def test_only_the_owner_of_a_row_can_settle_it(db, backend):
    first, second = backend(db.url), backend(db.url)
    first.send([BackendEvent("a", b"", queue="q")] * 2)
    one, other = first.fetch({"q": 2})
    assert not second.fetch({"q": 2})
    second.settle([one], [other])
    assert db.count("deliveries WHERE owner IS NOT NULL") == 2


def test_on_sqlite_a_suspended_member_keeps_its_events(on_sqlite, hold, backend):
    holder, _ = hold(on_sqlite.url)
    other = backend(on_sqlite.url)
    with other.writing():  # So that it is not stopped in the middle of a write.
        holder.process.send_signal(signal.SIGSTOP)
    other.maintain()
    assert not other.fetch({"queue:billing": 5})


def test_a_member_that_falls_silent_in_a_large_claim_holds_up_nobody(
    on_postgres, start, proxy, monkeypatch
):
    """The server cannot commit that claim until it has sent all the rows."""
    # So that nothing but the claim waits for the lock on the timers.
    monkeypatch.setattr(
        "eventbus.transports.sql._postgres.PostgresBackend._release_timers", lambda _: None
    )
    db, link = on_postgres, proxy(on_postgres.url)
    bus = start(f"{db.url}?heartbeat=1")
    silent = Heard(start(f"{link.url}?heartbeat=1"), group="billing", prefetch=10)
    wait_until(lambda: db.count("members"), LONG)
    with db.pg.connect() as gate:
        for _ in range(3):
            bus.publish("orders.new", bytes(8 << 20), transaction=gate)
        gate.execute("LOCK TABLE eventbus.timers")
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND query ~ 'claim'"
        wait_until(lambda: db.query(waiting), LONG)
        link.silence()
    sending = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"
    wait_until(lambda: db.query(sending), LONG)
    heard = Heard(bus, group="billing")
    assert len(heard.data(3)) == 3
    assert not silent
    assert all(one.counters["reconnects"] == 0 for one in bus.status().connections.values())


def test_a_dead_member_whose_row_is_locked_is_passed_over(on_postgres, backend):
    alive = backend(on_postgres.url)
    on_postgres.query("INSERT INTO {t}members VALUES ('dead', 0)")
    alive.run("SET lock_timeout = '2s'")
    with on_postgres.pg.connect() as claim:
        claim.execute("SELECT FROM eventbus.members FOR KEY SHARE")
        alive.remove_dead(["dead"])
        assert on_postgres.count("members") == 1
    alive.remove_dead(["dead"])
    assert on_postgres.count("members") == 0


def test_a_second_member_gets_a_share_of_slow_jobs(db, start):
    first, second, done = start(db.url), start(db.url), threading.Event()
    slow = []

    @first.on("orders.#", group="billing")
    def work(event):
        if event.data == "slow":
            slow.append(event)
            done.wait(0.2)

    first.wait_ready(LONG)
    publish_all(first, ["quick"] * 2000 + ["slow"] * 200)  # Its window grows, and takes them all.
    wait_until(lambda: slow, LONG)
    try:
        Heard(second, group="billing").data(100)
    finally:
        done.set()


def test_an_event_that_kills_its_process_becomes_a_dead_letter(db, start, program):
    crasher = """
        bus = Bus(sys.argv[1])

        @bus.on("orders.#", group="billing", max_crashes=1)
        def bill(event):
            if event.data == "poison":
                os._exit(9)
            print("billed")

        bus.run()
    """
    bus = start(url := f"{db.url}?heartbeat=1")
    bus.declare(Group("billing", "orders.#"))
    publish_all(bus, ["poison"])
    for _ in range(2):
        assert program(crasher, url).process.wait(LONG) == 9
    survivor = program(crasher, url)
    (letter,) = wait_until(lambda: bus.dead_letters("billing"), LONG)
    assert (letter.reason, letter.event.data) == ("crashed", "poison")
    publish_all(bus, ["fine"])
    survivor.says("billed")
    wait_until(lambda: db.count("crashes") == 0, LONG)


def test_a_forked_child_neither_disturbs_its_parent_nor_keeps_it_alive(
    db, start, program, tmp_path
):
    source = """
        import gc
        os.mkfifo("release")
        bus = Bus(sys.argv[1])
        bus.subscribe("orders.#", lambda e: print("holds"), group="billing", settle="manual")
        bus.start()
        bus.wait_ready(30)
        if (child := os.fork()) == 0:
            try:
                bus.publish("orders.new")
            except Closed:
                print("closed")
            bus.stop()
            del bus
            gc.collect()
            sys.exit()
        os.waitpid(child, 0)
        bus.publish("orders.new", 1).wait(30)
        parts = bus.status().connections.values()
        print(f"reconnects {sum(part.counters['reconnects'] for part in parts)}")
        if os.fork() == 0:
            print("forked")
            open("release").read()
            os._exit(0)
        threading.Event().wait()
    """
    parent = program(source, url := f"{db.url}?heartbeat=1")
    for words in ("closed", "reconnects 0", "holds", "forked"):
        parent.says(words)
    try:
        parent.process.kill()
        assert Heard(start(url), group="billing").data(1) == [1]
    finally:
        (tmp_path / "release").write_text("")


def test_a_bus_that_is_stopped_at_a_fork_works_in_the_child(db, program):
    source = """
        bus = Bus(sys.argv[1])
        bus.subscribe("ask", lambda event: os.getpid())
        bus.migrate()
        with bus:
            bus.wait_ready(30)
        if os.fork() == 0:
            with bus:
                bus.wait_ready(30)
                print("answered", bus.request("ask") == os.getpid())
            os._exit(0)
        os.wait()
    """
    program(source, db.url).says("answered True")


def test_a_child_refuses_a_sqlite_file_that_was_open_at_the_fork(on_sqlite, program):
    """SQLite would believe that it has its parent's locks, and lose what the child commits."""
    source = """
        import contextlib
        bus = Bus(sys.argv[1])
        bus.declare(Group("billing", "orders.#"))
        bus.start()
        bus.publish("orders.new").wait(30)
        if os.fork() == 0:
            try:
                Bus(sys.argv[1]).migrate()
            except ConfigError as error:
                print(error)
            os._exit(0)
        os.wait()
        print("ended")
    """
    parent = program(source, on_sqlite.url)
    parent.says("ended")
    assert "Start the bus after the fork" in parent.out

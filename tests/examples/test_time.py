"""The examples of delayed events and schedules."""

import contextlib
import re
import signal
import sqlite3
from datetime import datetime
from itertools import pairwise

from tests.examples.helpers import TIMEOUT, Program
from tests.support import wait_until


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path, timeout=TIMEOUT)) as connection:
        return connection.execute(statement).fetchall()


def stop(process):
    process.signal(signal.SIGTERM)
    assert process.wait(TIMEOUT) == 0


def test_only_the_unpaid_order_expires(tmp_path):
    shop = Program(tmp_path, "payment_timeout.py", "shop.db")
    shop.run("order", "7", "1800")
    shop.run("order", "8", "0.5")
    assert shop.run("pay", "7") == "order 7 is paid\n"
    with shop.work() as worker:
        wait_until(lambda: "order 8" in shop.log(), TIMEOUT, shop.log)
        shop.run("pay", "8", status=1)
        stop(worker)
    assert shop.log() == "order 8 has expired\n"
    assert query(tmp_path / "shop.db", "SELECT id FROM eventbus_timers") == []


def test_each_document_is_indexed_once_at_its_last_version(tmp_path):
    lines = Program(tmp_path, "debounce.py").run().splitlines()
    assert sorted(lines) == ["indexing menu at version 5", "indexing prices at version 5"]


def test_three_replicas_report_once_for_each_tick_as_they_stop_in_turn(tmp_path):
    job = Program(tmp_path, "nightly_job.py", "jobs.db", REPORT_CRON="* * * * * *")

    def ticks():
        found = re.findall(r"nightly@(\S+Z)", job.log())
        return sorted(datetime.fromisoformat(tick).timestamp() for tick in found)

    def members():
        with contextlib.suppress(sqlite3.OperationalError):  # There are no tables yet.
            return len(query(tmp_path / "jobs.db", "SELECT * FROM eventbus_members"))

    with job.start() as first, job.start() as second, job.start() as third:
        wait_until(lambda: members() == 3, TIMEOUT, job.log)
        for replica in (first, second, third):
            goal = len(ticks()) + 2
            wait_until(lambda goal=goal: len(ticks()) >= goal, TIMEOUT, job.log)
            stop(replica)
    assert {later - tick for tick, later in pairwise(ticks())} == {1}


def test_the_saga_ships_or_undoes_each_order(tmp_path):
    shop, file = Program(tmp_path, "order_saga.py", "shop.db"), tmp_path / "shop.db"
    shop.run("order", "7", "950", "3600")
    shop.run("order", "8", "500000", "3600")
    shop.run("order", "9", "20", "0.2")
    with shop.work() as worker:
        expected = "7 charged\n8 aborted\n9 aborted\n"
        wait_until(lambda: shop.run("show") == expected, TIMEOUT, shop.log)
        assert query(file, "SELECT id FROM eventbus_timers") == [("deadline-7",)]
        shop.run("ship", "7")
        shop.run("ship", "9", status=1)
        stop(worker)
    assert shop.run("show") == "7 shipped\n8 aborted\n9 aborted\n"
    assert query(file, "SELECT * FROM reservations") == [("7",)]
    assert sorted(query(file, "SELECT * FROM payments")) == [("7", 950), ("9", -20), ("9", 20)]
    assert query(file, "SELECT id FROM eventbus_timers") == []

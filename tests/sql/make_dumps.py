"""Writes the dumps that `test_released.py` opens: `python -m tests.sql.make_dumps`.

Run it once for each new version of the tables. The dump of a released version never changes.
"""

import contextlib
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from eventbus import Bus, Reject, Retry
from eventbus.transports.sql._schema import VERSION
from tests.sql.helpers import Place
from tests.support import Postgres, free_port, wait_until

DATA = Path(__file__).with_name("data")
CHECKOUT = f"{Path(__file__).resolve().parents[2]}/"
"""Left out of the dead letters' tracebacks."""


def publish(bus, number, **options):
    return bus.publish("orders.new", {"id": number}, id=f"order-{number}", **options)


def bill(event):
    if event.data["id"] == 3:
        raise RuntimeError("not yet")
    if event.data["id"] == 4:
        raise Reject("no stock")


def fill(db):
    """Leave waiting events, a retry, a dead letter, an inbox row and an event in the outbox."""

    @contextlib.contextmanager
    def begin():
        with contextlib.closing(db.connect()) as connection:
            connection.execute("BEGIN" if db.pg else "BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")

    tables = "timers", "inbox", "deliveries", "deliveries WHERE queue = 'dead:billing'"
    with Bus(db.url, name="shop") as bus:
        options = {"group": "billing", "transaction": begin, "retry": Retry(delay=200)}
        with bus.subscribe("orders.#", bill, **options) as subscription:
            subscription.wait_ready(30)
            for number in (3, 4, 5):
                publish(bus, number).wait(30)
            wait_until(lambda: [*map(db.count, tables)] == [1] * 4, 30)
        publish(bus, 5)
        publish(bus, 1, headers={"text": "é", "n": 1})
        headers = {"bytes": b"\0\xff", "list": [1.5, None]}
        publish(bus, 2, headers=headers, correlation_id="c", priority=3).wait(30)
    with begin() as connection:
        beside = Bus(f"mqtt://127.0.0.1:{free_port()}", name="shop", database=db.url)
        publish(beside, 6, transaction=connection)
    db.query("UPDATE {t}timers SET due = 1700000000")
    db.query("UPDATE {t}inbox SET expires = 32000000000")


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/events.db"
        fill(
            Place(
                f"sqlite:///{path}", lambda: sqlite3.connect(path, timeout=30, isolation_level=None)
            )
        )
        dump = subprocess.check_output(["sqlite3", path, ".dump"], text=True)
        (DATA / f"sqlite-{VERSION}.sql").write_text(dump.replace(CHECKOUT, ""))
    with Postgres() as server, server.database() as pg:
        fill(Place(pg.url, lambda: pg.connect(autocommit=True), pg))
        command = [server.programs / "pg_dump", "-O", "-x", "--column-inserts", pg.url]
        lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
        noise = "--", "\\restrict", "\\unrestrict"
        kept = (line for line in lines if line.strip() and not line.startswith(noise))
        (DATA / f"postgresql-{VERSION}.sql").write_text("".join(kept).replace(CHECKOUT, ""))


if __name__ == "__main__":
    main()

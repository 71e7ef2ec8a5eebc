"""Workers that share one SQLite file, which holds both their queue and their data. No server.

    python examples/sqlite_workers.py bank.db work &
    python examples/sqlite_workers.py bank.db work &
    python examples/sqlite_workers.py bank.db deposit ada 5 20 100
    python examples/sqlite_workers.py bank.db balances

Kill a worker at any moment, even with kill -9: the others take over, and each deposit counts once.
"""

import os
import sqlite3
import sys
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import quote

from eventbus import Bus, Queue, Retry

DEPOSITS = Queue("deposits")


@contextmanager
def begin(path):
    with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        # A plain BEGIN that reads first cannot wait for the write lock, and fails as "locked".
        connection.execute("BEGIN IMMEDIATE")
        yield connection


def open_bank(path):
    with begin(path) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS accounts (name PRIMARY KEY, balance)")
    bus = Bus(f"sqlite:///{quote(path)}")
    bus.migrate()
    return bus


def credit(event):
    event.transaction.execute(
        "INSERT INTO accounts VALUES (:name, :amount) "
        "ON CONFLICT (name) DO UPDATE SET balance = balance + :amount",
        event.data,
    )
    print(f"worker {os.getpid()} credits {event.data['amount']}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path, "work"]:
            bus = open_bank(path)
            bus.subscribe(DEPOSITS, credit, transaction=partial(begin, path), retry=Retry())
            bus.run()
        case [path, "deposit", name, *amounts]:
            bus = open_bank(path)
            with begin(path) as connection:  # All of them, or none.
                for amount in amounts:
                    deposit = {"name": name, "amount": int(amount)}
                    bus.publish(DEPOSITS, deposit, transaction=connection)
        case [path, "balances"]:
            with closing(sqlite3.connect(path)) as connection:
                for name, balance in connection.execute("SELECT * FROM accounts ORDER BY name"):
                    print(name, balance)
        case _:
            sys.exit(__doc__)

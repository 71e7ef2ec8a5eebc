"""Keeps account balances over three processes. Each account's events are handled in order.

    export EVENTBUS_BROKER=amqp://localhost       # or postgresql://localhost/bank
    python examples/account_balances.py work &    # three times
    python examples/account_balances.py send ada +100 -30 -90 +5
    python examples/account_balances.py balances

A withdrawal is declined if the account lacks the money, so the balances depend on the order. Start
and stop workers at any time: they share the accounts among them. The balances are in bank.db.
"""

import os
import sqlite3
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass

from eventbus import Bus, Event, Group, Retry, topic


@topic("accounts.changed", key="account")
@dataclass
class Change:
    account: str
    amount: int


LEDGER = Group("ledger", Change, partitions=16)


@contextmanager
def begin():
    with closing(sqlite3.connect("bank.db", timeout=30)) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("CREATE TABLE IF NOT EXISTS balances (account PRIMARY KEY, balance)")
        yield connection


def book(event: Event[Change]):
    change, connection = event.data, event.transaction
    found = connection.execute("SELECT balance FROM balances WHERE account = ?", [change.account])
    balance = (found.fetchone() or [0])[0] + change.amount
    if balance >= 0:
        connection.execute("REPLACE INTO balances VALUES (?, ?)", [change.account, balance])
    verdict = "books" if balance >= 0 else "declines"
    print(f"worker {os.getpid()} {verdict} {change.amount:+} for {change.account}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["work"]:
            # After a crash an event may come again. The inbox in bank.db has it count once.
            bus = Bus(os.environ["EVENTBUS_BROKER"], name="bank", database="sqlite:///bank.db")
            bus.subscribe(LEDGER, book, transaction=begin, retry=Retry())
            bus.run()
        case ["send", account, *amounts]:
            with Bus(os.environ["EVENTBUS_BROKER"]) as bus:
                bus.declare(LEDGER)
                for amount in amounts:
                    bus.publish(Change(account, int(amount)))
        case ["balances"]:
            with begin() as connection:
                for row in connection.execute("SELECT * FROM balances ORDER BY account"):
                    print(*row)
        case _:
            sys.exit(__doc__)

"""The application's tables, on PostgreSQL or SQLite. No key in them could hide a repeat."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any

ACCOUNTS, OPENING_BALANCE = 200, 1_000_000
REBATE = 1
"""What the follow-up of each transfer gives back to the payer."""
_TABLES = (
    "accounts (id integer PRIMARY KEY, balance bigint NOT NULL)",
    "transfers (id text, payer integer, payee integer, amount integer)",
    # `call` is the call that made a transfer, and so published its rebate.
    "effects (step text, transfer text, call text)",
)


class Ledger:
    """Keeps a connection for each thread. `errors` are those that a fault may cause."""

    def __init__(self, url: str) -> None:
        self.is_sqlite = url.startswith("sqlite")
        self._url = url
        self._local = threading.local()
        if self.is_sqlite:
            self.errors = (sqlite3.OperationalError,)
        else:
            import psycopg

            self.errors = psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout

    @contextlib.contextmanager
    def begin(self) -> Iterator[Any]:
        connection = vars(self._local).pop("connection", None) or self._connect()
        try:
            connection.execute("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
            yield connection
            connection.execute("COMMIT")
        except BaseException:
            try:
                connection.execute("ROLLBACK")
            except self.errors:
                connection.close()
            else:
                self._local.connection = connection
            raise
        self._local.connection = connection

    def create(self) -> None:
        rows = ", ".join(f"({account}, {OPENING_BALANCE})" for account in range(ACCOUNTS))
        tables = (f"CREATE TABLE {table}" for table in _TABLES)
        self.execute(*tables, f"INSERT INTO accounts VALUES {rows}")

    def execute(self, *statements: str) -> None:
        with contextlib.closing(self._connect()) as connection:
            for statement in statements:
                connection.execute(statement)

    def insert(self, connection: Any, table: str, *row: object) -> None:
        marks = ", ".join(["?" if self.is_sqlite else "%s"] * len(row))
        connection.execute(f"INSERT INTO {table} VALUES ({marks})", row)

    def move(self, connection: Any, payer: int, payee: int, amount: int) -> None:
        for account, change in sorted([(payer, -amount), (payee, amount)]):  # Against deadlocks.
            connection.execute(
                f"UPDATE accounts SET balance = balance + {change:d} WHERE id = {account:d}"
            )

    def query(self, sql: str) -> list[tuple]:
        """Read on a connection of its own. `{t}` stands before the bus's tables."""
        with contextlib.closing(self._connect()) as connection:
            prefix = "eventbus_" if self.is_sqlite else "eventbus."
            return connection.execute(sql.replace("{t}", prefix)).fetchall()

    def _connect(self) -> Any:
        if self.is_sqlite:
            return sqlite3.connect(
                self._url.removeprefix("sqlite:///"), timeout=30, isolation_level=None
            )
        import psycopg

        # Or a transaction whose link was cut on one side would keep its locks for good.
        options = "-c idle_in_transaction_session_timeout=4s"
        return psycopg.connect(self._url, autocommit=True, connect_timeout=5, options=options)

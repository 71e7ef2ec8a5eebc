"""One SQLite connection for each process, which its threads take turns to use."""

import os
import sqlite3
import threading
from contextlib import closing, contextmanager

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INT PRIMARY KEY, email TEXT, cents INTEGER, status TEXT);
CREATE TABLE IF NOT EXISTS invoices (order_id INT PRIMARY KEY, text TEXT);
CREATE TABLE IF NOT EXISTS mails (subject TEXT PRIMARY KEY);
"""


class Database:
    def __init__(self):
        self._connection = None
        self._lock = threading.Lock()

    @contextmanager
    def opened(self):
        path = os.environ.get("SHOP_DATABASE", "shop.db")
        with closing(sqlite3.connect(path, check_same_thread=False)) as self._connection:
            self._connection.row_factory = sqlite3.Row
            self._connection.executescript(SCHEMA)
            yield

    def execute(self, statement, *values):
        """Run one statement, commit it, and return its rows."""
        with self._lock, self._connection:
            return self._connection.execute(statement, values).fetchall()


db = Database()

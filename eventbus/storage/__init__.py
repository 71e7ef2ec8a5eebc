"""The store: a SQLite file in which events outlive the process."""

from eventbus.storage._settings import Store
from eventbus.storage._sqlite import SqliteStorage as SqliteStorage

__all__ = ["Store"]

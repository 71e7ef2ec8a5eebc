"""The store: a SQLite file in which events outlive the process."""

from eventbus.storage._settings import Store

__all__ = ["Store"]

"""Django drops old and broken database connections around each request. This does so for events."""

from contextlib import contextmanager

from django.db import close_old_connections


@contextmanager
def fresh_connections():
    close_old_connections()  # One may have grown too old while this worker was idle.
    try:
        yield
    finally:
        close_old_connections()


def middleware(event, call_next):
    """Runs on the handler's own thread, in its own process, which is where its connections are."""
    with fresh_connections():
        return call_next(event)

import contextlib
import sqlite3
import sys
import textwrap

import pytest

from eventbus import Broker
from eventbus.transports import transport_for
from tests.cli.conftest import _environment, cli, spawn  # noqa: F401
from tests.core.conftest import make_bus  # noqa: F401
from tests.sql.helpers import LONG, Place
from tests.telemetry.conftest import otel  # noqa: F401


@pytest.fixture
def on_postgres(pg):
    return Place(pg.url, lambda: pg.connect(autocommit=True), pg)


@pytest.fixture
def on_sqlite(tmp_path):
    path = tmp_path / "events.db"
    return Place(
        f"sqlite:///{path}", lambda: sqlite3.connect(path, timeout=LONG, isolation_level=None)
    )


@pytest.fixture(params=["on_postgres", "on_sqlite"])
def db(request):
    """An empty database of each kind in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def start(make_bus):  # noqa: F811
    """Make a bus, and wait until it is ready."""

    def start(*arguments, **options):
        bus = make_bus(*arguments, **options)
        bus.start()
        bus.wait_ready(LONG)
        return bus

    return start


@pytest.fixture
def program(spawn):  # noqa: F811
    """Run Python in the background. It finds its arguments in `sys.argv`."""

    def run(source, *arguments):
        prelude = "import os, sys, threading\nfrom eventbus import *\n"
        command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(source)]
        return spawn(*arguments, command=command)

    return run


@pytest.fixture
def backend():
    """Connect backends that close with the test."""
    with contextlib.ExitStack() as stack:

        def connect(url):
            made = transport_for(Broker(url), None).backend(listens=True)
            stack.callback(made.close)
            made.connect()
            return made

        yield connect

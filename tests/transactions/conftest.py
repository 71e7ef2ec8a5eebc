import contextlib
import sqlite3

import pytest
from sqlalchemy import NullPool, create_engine, event

from tests.core.conftest import make_bus, url  # noqa: F401
from tests.telemetry.conftest import otel  # noqa: F401


class Shop:
    """The application's view of its database, which has one table."""

    def __init__(self, address, connect):
        self.url, self.connect = address, connect
        self.is_sqlite = address.startswith("sqlite")
        self.engine = create_engine(self.url_for("psycopg", "pysqlite"), poolclass=NullPool)
        if self.is_sqlite:  # SQLAlchemy's recipe for savepoints.
            event.listen(self.engine, "connect", lambda c, _: setattr(c, "isolation_level", None))
            event.listen(self.engine, "begin", lambda c: c.exec_driver_sql("BEGIN IMMEDIATE"))
        self.query("CREATE TABLE invoices (id integer)")

    def url_for(self, postgres, sqlite):
        return self.url.replace("://", f"+{sqlite if self.is_sqlite else postgres}://")

    @contextlib.contextmanager
    def begin(self):
        with contextlib.closing(self.connect()) as connection:
            yield connection
            connection.commit()

    def query(self, sql):
        with self.begin() as connection:
            cursor = connection.execute(sql.replace("{t}", "eventbus" + "._"[self.is_sqlite]))
            return cursor.fetchall() if cursor.description else []

    @property
    def invoices(self):
        return sorted(id for (id,) in self.query("SELECT id FROM invoices"))


@pytest.fixture
def sqlite_shop(tmp_path):
    path = tmp_path / "shop.db"
    return Shop(f"sqlite:///{path}", lambda: sqlite3.connect(path, timeout=30))


@pytest.fixture
def pg_shop(pg):
    return Shop(pg.url, pg.connect)


@pytest.fixture(params=["pg_shop", "sqlite_shop"])
def shop(request):
    return request.getfixturevalue(request.param)

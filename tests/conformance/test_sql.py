"""The conformance suite on PostgreSQL, directly and behind PgBouncer, and on SQLite."""

import pytest

from eventbus.testing.conformance import Conformance


class TestPostgres(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def database(cls, _postgres):
        if not _postgres.running:
            _postgres.start()
        with _postgres.database() as database:
            yield database
            for table in ("queues", "bindings", "timers"):
                assert database.query(f"SELECT * FROM eventbus.{table}") == []

    @pytest.fixture
    def broker(self, database):
        self.cut_connections = lambda broker: database.terminate_backends()
        return f"{database.url}?heartbeat=2"


class TestSqlite(Conformance):
    @pytest.fixture
    def broker(self, tmp_path):
        return f"sqlite:///{tmp_path}/events.db"

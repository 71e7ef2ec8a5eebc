"""PostgreSQL and SQLite, as brokers and as the place of a bus's outbox and inbox.

This module describes the schemes and imports no library. Start reading at `_schema`, then
`_backend`, which holds what the two share. `eventbus._transactions` writes on the connections of
the application.
"""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any
from urllib.parse import quote

from actors.ports import Transport
from eventbus._broker import Broker, Scheme
from eventbus._errors import ConfigError
from eventbus._url import Url, parameter

DEFAULT_SCHEMA = "eventbus"


def broker_for_file(path: str) -> Broker:
    """The settings of the SQLite database in this file."""
    return Broker(f"sqlite:///{quote(path)}")


def _create_postgres(broker: Broker, bus_name: str | None) -> Transport:
    try:
        import_module("psycopg")
    except ImportError as error:
        raise ConfigError(
            f"postgresql:// needs psycopg 3, which cannot be imported ({error}). "
            "Install it with: pip install 'eventbus-actors[postgres]'"
        ) from None
    from eventbus.transports.sql._postgres import PostgresTransport

    return PostgresTransport(broker)


def _create_sqlite(broker: Broker, bus_name: str | None) -> Transport:
    from eventbus.transports.sql._sqlite import SqliteTransport

    return SqliteTransport(broker)


def _problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    problems = []
    schemas = [value for name, value in map(parameter, urls[0].query) if name == "schema"]
    if len(schemas) > 1:
        problems.append("The URL gives schema twice. Keep one.")
    if not all(re.fullmatch(r"[A-Za-z_]\w{0,39}", name, re.ASCII) for name in schemas):
        problems.append(
            "schema must have 1 to 40 letters, digits or underscores, and begin with no digit."
        )
    if any(re.match(r"pg_|(?i:sqlite(_|$))", name) for name in schemas):
        problems.append("Names like pg_... and sqlite_... are reserved. Choose another schema.")
    if broker.heartbeat == 0:
        problems.append("On a database, heartbeats find dead members. Give heartbeat=1 or more.")
    return problems


def _postgres_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    unfit = [name for name in ("context", "server_name", "alpn") if getattr(broker.tls, name, None)]
    return _problems(broker, urls) + [
        f"libpq cannot use Tls({name}=...). Give ca_cert, or sslmode in the URL." for name in unfit
    ]


def _sqlite_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    url, problems = urls[0], _problems(broker, urls)
    if url.host or url.path in ("", ":memory:") or url.path.startswith("file:"):
        problems.append(
            "A SQLite URL names a file that processes share: sqlite:///events.db, or with four "
            "slashes sqlite:////var/lib/shop/events.db. For memory alone, use Bus()."
        )
    given = [name for name in ("username", "password", "tls", "failover") if broker._given(name)]
    known = ("schema", "heartbeat", "topology", "max_size")
    given += [name for name, _ in map(parameter, url.query) if name not in known]
    problems += [f"A SQLite file takes no {name!r}. Its options are {known}." for name in given]
    if sys.platform == "win32":
        problems.append("sqlite:// does not work on Windows. Use PostgreSQL, or run under WSL.")
    return problems


_COMMON: dict[str, Any] = {
    "port": 0,
    "tls_port": 0,
    "options": ("topology",),
    "conformance": lambda broker, has_store: {"exchanges": False},
    "foreign_queues": False,
    "passes_query": True,
    "any_hosts": True,
    "has_transactions": True,
}
POSTGRESQL = Scheme(
    name="postgresql",
    tls_name="postgresql",
    create=_create_postgres,
    problems=_postgres_problems,
    aliases=("postgres", *(f"postgresql+{name}" for name in ("psycopg", "psycopg2", "asyncpg"))),
    **_COMMON,
)
SQLITE = Scheme(
    name="sqlite",
    tls_name="sqlite",
    create=_create_sqlite,
    problems=_sqlite_problems,
    aliases=("sqlite3", "sqlite+pysqlite", "sqlite+aiosqlite"),
    path_has_segments=True,
    names_file=True,
    **_COMMON,
)

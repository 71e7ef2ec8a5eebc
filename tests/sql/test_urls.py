"""The ways to name a database."""

import logging
from urllib.parse import quote

import pytest

from eventbus import Broker, Bus, ConfigError, NotReady, Secret, Tls
from tests.sql.helpers import LONG, says
from tests.support import Certificates, Postgres, free_port


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:pw@db/shop",
        "postgresql+psycopg://me:pw@db/shop",
        "postgresql+psycopg2://me:pw@db/shop",
        "postgresql+asyncpg://me:pw@db/shop",
        "PostgreSQL://me:pw@DB/shop",
        " postgresql://me:pw@db/shop\n",
        '"postgresql://me:pw@db/shop"',
        "'postgres://me:pw@db/shop' ",
    ],
)
def test_other_spellings_of_postgresql_mean_the_same(url):
    assert Broker(url) == Broker("postgresql://me:pw@db/shop")


@pytest.mark.parametrize(
    "url",
    ["sqlite3:///a.db", "sqlite+aiosqlite:///./a.db", "SQLITE:///a.db", " 'sqlite:///a.db'\n"],
)
def test_other_spellings_of_sqlite_mean_the_same(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Broker(url) == Broker(f"sqlite:///{tmp_path}/a.db")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("sqlite://", "names a file"),
        ("sqlite://events.db", "names a file"),
        ("sqlite:///:memory:", "names a file"),
        ("sqlite:///a.db?timeout=3", "takes no 'timeout'"),
        ("sqlite:///a.db?schema=a-b", "letters, digits"),
        ("sqlite:///a.db?schema=sqlite", "reserved"),
        ("postgresql://db/shop?schema=pg_bus", "reserved"),
        ("postgresql://db/shop?schema=a%22b", "letters, digits"),
        ("postgresql://db/shop?schema=a&schema=b", "twice"),
        ("postgresql://db/shop?heartbeat=0", "heartbeat=1"),
        ("postgresql://db/shop?exchange=x", "no meaning"),
        ("postgresql://db/shop?ssl_mode=require", "ssl_mode"),
        ("postgresql://db:port/shop", "no valid port"),
        ("postgresql://a:1,b:99999/shop", "no valid port"),
    ],
)
def test_a_wrong_url_says_what_is_wrong(url, words):
    with pytest.raises(ConfigError, match=words):
        Bus(url)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hun/ter2@db/shop",
        "postgresql://me:hun#ter2@db/shop",
        "postgresql://me:hunter2/shop",
        "postgresql://db/shop?password=hun:ter2%zz",
        "postgresql://db/shop?password=hun%20ter2%zz",
        "postgresql://db/shop?password=hun=ter2",
        "postgresql://db/shop?password=hun&ter2",
        "postgresql://me:hunter2@db/shop?nonsense=1",
        "host=db password=hunter2",
    ],
)
def test_an_error_in_a_url_repeats_no_password(url):
    with pytest.raises(ConfigError) as caught:
        Bus(url)
    assert "ter2" not in str(caught.value)


def test_a_sqlite_path_may_have_odd_characters(tmp_path, start):
    start(f"sqlite:///{tmp_path}/my events@é%3F.db")
    assert (tmp_path / "my events@é?.db").exists()


def test_a_file_that_cannot_be_used_says_why(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    for name, words in (("missing/a.db", "folder exists"), ("notes.txt", "not a database")):
        with pytest.raises(ConfigError, match=words):
            Bus(f"sqlite:///{tmp_path}/{name}").migrate()


def test_options_reach_libpq(pg, start):
    server = pg.server
    place = f"host={server.host}&port={server.port}&dbname={pg.name}&heartbeat=5&schema=shop"
    options = "application_name=my%20shop&sslmode=require&options=-c%20work_mem%3D8MB"
    start(f"postgresql://?{place}&user={server.user}&password={server.password}&{options}")
    sessions = "pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE application_name = 'my shop'"
    assert pg.query(f"SELECT DISTINCT datname, ssl FROM {sessions}") == [(pg.name, True)]


def test_urls_that_differ_in_the_host_of_their_query_are_two_databases(postgres, make_bus):
    login = f"postgresql://{postgres.user}:{postgres.password}@{postgres.host}:{postgres.port}"
    with postgres.database() as broker, postgres.database() as own:
        make_bus(f"{login}?dbname={broker.name}", database=f"{login}?dbname={own.name}").migrate()
        assert own.query("SELECT count(*) FROM eventbus.version") == [(1,)]


def test_a_socket_folder_can_be_the_host(launch, start):
    server = Postgres(settings={"fsync": "off"})
    rules = server._write("local.conf", "local all all scram-sha-256")
    server.configure({"unix_socket_directories": server.folder, "hba_file": rules})
    launch(server)
    login, port = f"postgresql://{server.user}:{server.password}@", server.port
    start(f"{login}{quote(str(server.folder), '')}:{port}/postgres").stop()
    start(f"{login}/postgres?host={server.folder}&port={port}").stop()
    start(f"{login}:{port}/postgres?host={server.folder}").stop()


def test_the_first_host_that_answers_is_used(pg, start):
    live, dead = f"{pg.server.host}:{pg.server.port}", f"127.0.0.1:{free_port()}"
    start(pg.url.replace(live, f"{dead},{live}"))
    bus = start(Broker(pg.url.replace(live, dead), failover=[live]))
    assert all(live in one.message for one in bus.status().connections.values())


def test_a_failure_names_the_cause_at_each_host(pg):
    dead = f"postgresql://tests:wrong@127.0.0.1:{free_port()}/{pg.name}"
    with pytest.raises(NotReady, match=r"refused.*authentication failed"):
        Bus(Broker(dead, failover=[f"{pg.server.host}:{pg.server.port}"])).migrate()


def test_a_read_only_server_is_not_ready(pg, make_bus):
    pg.query(f"ALTER DATABASE {pg.name} SET default_transaction_read_only = on")
    (bus := make_bus(pg.url)).start()
    says(bus, "read-only")


def test_a_secret_is_read_at_each_connect_and_never_shown(pg, make_bus, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    password, file = "p@ss/wo:rd %41#'", tmp_path / "password"
    pg.query(f"CREATE ROLE {pg.name} SUPERUSER LOGIN PASSWORD $${password}$$")
    file.write_text("hunter2\n")
    url = f"postgresql://{pg.server.host}:{pg.server.port}/{pg.name}"
    brokers = [
        Broker(url, username=pg.name, password=Secret.file(file)),
        Broker(url.replace("//", f"//{pg.name}:hunter2@")),
        Broker(f"{url}?user={pg.name}&password=hunter2"),
    ]
    shown, buses = repr(brokers), [make_bus(broker) for broker in brokers]
    for bus in buses:
        bus.start()
        says(bus, "authentication failed")
        shown += f"{bus!r} {bus.status()} {bus.status().as_dict()}"
    file.write_text(password)
    buses[0].wait_ready(LONG)
    shown += f"{buses[0].status()} {caplog.text}"
    assert not any(secret in shown for secret in ("hunter2", password, quote(password, "")))


def test_a_refused_login_is_known_whatever_the_password(pg):
    with pytest.raises(ConfigError):
        Bus(pg.url.replace(pg.server.password, "a")).migrate()


def test_tls_checks_the_certificate(pg, certificates, start, tmp_path):
    client = {"client_cert": certificates.client_cert, "client_key": certificates.client_key}
    start(Broker(pg.tls_url, tls=Tls(ca_cert=certificates.ca_cert, **client)))
    sessions = "pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE application_name = 'eventbus'"
    assert pg.query(f"SELECT DISTINCT client_dn IS NOT NULL FROM {sessions}") == [(True,)]
    with pytest.raises(NotReady, match="certificate verify failed"):
        Bus(Broker(pg.tls_url, tls=Tls(ca_cert=Certificates(tmp_path).ca_cert))).migrate()
    with pytest.raises(ConfigError, match="libpq cannot use"):
        Broker(pg.tls_url, tls=Tls(server_name="db"))

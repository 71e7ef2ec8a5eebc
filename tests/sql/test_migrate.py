"""Making the tables, by the bus and by other tools."""

import json
import secrets

import pytest
import sqlalchemy

from eventbus import Bus, ConfigError, Group, NotReady
from eventbus.transports.sql._schema import VERSION
from tests.sql.helpers import LONG, Heard, publish_all, says
from tests.support import free_port


def works(bus):
    heard = Heard(bus, group="billing")
    publish_all(bus, [1])
    return heard.data(1) == [1]


def test_ten_processes_migrate_at_once(db, program):
    source = """
        bus, (gate, opener), children = Bus(sys.argv[1]), os.pipe(), []
        for _ in range(10):
            if (child := os.fork()) == 0:
                os.close(opener)
                os.read(gate, 1)
                bus.migrate()
                os._exit(0)
            children.append(child)
        os.close(opener)
        sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
    """
    if db.pg:
        db.query(f"ALTER DATABASE {db.pg.name} SET default_transaction_isolation = serializable")
    replicas = program(source, db.url)
    assert replicas.process.wait(LONG) == 0, replicas.err
    assert db.query("SELECT version FROM {t}version") == [(VERSION,)]


def test_newer_tables_are_refused_and_left_alone(db, make_bus):
    bus = make_bus(db.url)
    bus.migrate()
    db.query("UPDATE {t}version SET version = 99")
    with pytest.raises(ConfigError, match=r"version 99.*Upgrade eventbus"):
        bus.migrate()
    bus.start()
    says(bus, "Upgrade eventbus")
    assert db.query("SELECT version FROM {t}version") == [(99,)]


def test_verify_makes_no_tables_and_waits_for_them(db, make_bus):
    bus = make_bus(f"{db.url}?topology=verify")
    bus.start()
    says(bus, "eventbus migrate")
    bus.migrate()
    assert works(bus)


def test_a_role_needs_only_the_use_of_the_tables(pg, make_bus, start):
    role = f"worker_{secrets.token_hex(4)}"
    pg.query(f"CREATE ROLE {role} LOGIN PASSWORD '{pg.server.password}'")
    url = pg.url.replace(f"//{pg.server.user}:", f"//{role}:")
    with pytest.raises(ConfigError, match=r"permission denied.*eventbus migrate"):
        make_bus(url).migrate()
    make_bus(pg.url).migrate()
    (refused := make_bus(url)).start()
    says(refused, "permission denied")
    pg.query(f"""
        GRANT USAGE ON SCHEMA eventbus TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA eventbus TO {role};
        GRANT USAGE, SELECT ON ALL SEQUENCES IN SCHEMA eventbus TO {role};
    """)
    assert works(start(url))
    pg.query(f"CREATE SCHEMA own AUTHORIZATION {role}")
    assert works(start(f"{url}?schema=own"))


def test_two_schemas_are_two_brokers(db, start):
    one, other = start(f"{db.url}?schema=Order"), start(f"{db.url}?schema=select")
    other.declare(Group("billing", "orders.#"))
    assert works(one)
    assert db.count("queues", schema="select") == 1
    assert db.count("deliveries", schema="select") == 0


def test_the_command_makes_the_tables_once(db, cli):
    assert "were made" in (made := cli("migrate", db.url)).stdout
    assert not db.pg or db.pg.server.password not in made.stdout
    assert json.loads(cli("migrate", db.url, "--json").stdout) == {"before": 1, "version": VERSION}


def test_the_printed_statements_make_the_tables(db, cli, start):
    db.run_script(cli("migrate", f"{db.url}?schema=shop", "--sql").stdout)
    assert works(start(f"{db.url}?schema=shop&topology=verify"))


def test_only_printing_needs_no_server(cli):
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/shop"
    assert "CREATE TABLE" in cli("migrate", url, "--sql").stdout
    with pytest.raises(NotReady, match="Cannot connect") as caught:
        Bus(url).migrate()
    assert "hunter2" not in str(caught.value)


def test_the_statements_run_as_alembic_runs_them(db, start):
    script = Bus(db.url)._transactions.script()
    url = db.url.replace("postgresql:", "postgresql+psycopg:")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        for statements in [script] if db.pg else script.split(";"):  # sqlite3 takes one at a time.
            connection.execute(sqlalchemy.text(statements))
    assert works(start(f"{db.url}?topology=verify"))


def test_the_statements_run_in_a_migration_of_django(db, program, start):
    source = """
        from urllib.parse import urlsplit
        import django
        from django.conf import settings

        url = urlsplit(sys.argv[1])
        engine = "django.db.backends." + url.scheme.replace("sqlite", "sqlite3")
        login = {"USER": url.username, "PASSWORD": url.password}
        place = {"HOST": url.hostname, "PORT": url.port, "NAME": url.path[1:]}
        settings.configure(DATABASES={"default": {"ENGINE": engine, **login, **place}})
        django.setup()
        from django.db import connection, migrations

        with connection.schema_editor() as editor:
            migrations.RunSQL(sys.argv[2]).database_forwards("shop", editor, None, None)
    """
    django = program(source, db.url, Bus(db.url)._transactions.script())
    assert django.process.wait(LONG) == 0, django.err
    assert works(start(f"{db.url}?topology=verify"))

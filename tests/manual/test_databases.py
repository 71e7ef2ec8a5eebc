"""The manual's SQL and its migrations, each given to the program that reads it."""

import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from eventbus import Bus
from tests.manual.samples import file_named
from tests.support import wait_until

ALEMBIC_ENV = """
from alembic import context
from sqlalchemy import create_engine

with create_engine({url!r}).begin() as connection:
    context.configure(connection)
    context.run_migrations()
"""
FIRST_MIGRATION = "from django.db import migrations\nclass Migration(migrations.Migration): ..."


def run_module(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=folder if files else None, text=True)


def statements(url):
    return run_module(None, {}, "eventbus", "migrate", url, "--sql")


def check_usable(url):
    got = []
    with Bus(f"{url}?topology=assume") as bus:
        bus.subscribe("a", lambda event: event.reject("no"), group="g", on_dead=got.append)
        bus.subscribe("double", lambda event: event.data * 2)
        bus.wait_ready(30)
        bus.publish("a")
        assert bus.request("double", 21, timeout=30) == 42
        wait_until(lambda: got, 30, bus.status)
        assert bus.discard("g") == 1


def test_alembic_makes_the_tables(pg, tmp_path):
    pytest.importorskip("alembic")
    files = {
        "alembic.ini": "[alembic]\nscript_location = alembic\n",
        "alembic/env.py": ALEMBIC_ENV.format(url=pg.url.replace("://", "+psycopg://")),
        "alembic/versions/eventbus.py": file_named("alembic/versions/eventbus.py"),
        "alembic/versions/eventbus.sql": statements(pg.url),
    }
    run_module(tmp_path, files, "alembic", "upgrade", "head")
    check_usable(pg.url)


@pytest.mark.parametrize("vendor", ["postgresql", "sqlite3"])
def test_django_makes_the_tables(vendor, request, tmp_path):
    url = f"sqlite:///{tmp_path}/db" if vendor == "sqlite3" else request.getfixturevalue("pg").url
    parts = urlsplit(url)
    database = {"ENGINE": f"django.db.backends.{vendor}", "NAME": parts.path[1:]}
    database |= {"USER": parts.username, "PASSWORD": parts.password}
    database |= {"HOST": parts.hostname, "PORT": parts.port}
    files = {
        "settings.py": f"INSTALLED_APPS = ['shop']\nDATABASES = {{'default': {database}}}",
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_initial.py": FIRST_MIGRATION,
        "shop/migrations/0002_eventbus.py": file_named("shop/migrations/0002_eventbus.py"),
        "shop/migrations/eventbus.sql": statements(url),
    }
    run_module(tmp_path, files, "django", "migrate", "--settings=settings")
    check_usable(url)


def test_the_grants_are_enough_to_use_the_tables(pg):
    role, server = f"{pg.name}_shop", pg.server
    Bus(pg.url).migrate()
    pg.query(f"CREATE ROLE {role} LOGIN PASSWORD '{server.password}'")
    try:
        pg.query(file_named("grants.sql").replace("TO shop", f"TO {role}"))
        check_usable(pg.url.replace(f"//{server.user}:", f"//{role}:"))
    finally:
        pg.query(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_the_trigger_publishes_each_new_row(pg):
    got = []
    with Bus(pg.url) as bus:
        bus.subscribe("orders.created", lambda event: got.append(event.data), group="billing")
        bus.wait_ready(30)
        pg.query("CREATE TABLE orders (id integer)")
        pg.query(file_named("trigger.sql"))
        pg.query("INSERT INTO orders VALUES (7), (8)")
        wait_until(lambda: got == [{"id": 7}, {"id": 8}], 30, bus.status)

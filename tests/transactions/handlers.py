"""What worker processes import. The database's URL is in the environment."""

import contextlib
import os
import sqlite3
import time

from eventbus import current_bus

LONG = 30


@contextlib.contextmanager
def begin():
    import psycopg

    url = os.environ["SHOP_DATABASE"]
    sqlite = url.startswith("sqlite")
    connection = (
        sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)
        if sqlite
        else psycopg.connect(url)
    )
    with contextlib.closing(connection):
        yield connection
        connection.commit()


def bill(event):
    event.transaction.execute(f"INSERT INTO invoices VALUES ({event.data})")
    current_bus().publish("invoices.sent", event.data)
    if event.attempt == 1 and event.data == 1:
        raise ConnectionError
    if event.attempt == 1 and event.data == 2:
        os._exit(1)
    if event.attempt == 1 and event.data == 3:
        time.sleep(LONG)


def listen(bus, address="#", **options):
    got = []
    bus.subscribe(address, lambda event: got.append(event.data), **options)
    return got


def started(bus):
    bus.start()
    bus.wait_ready(LONG)
    return bus

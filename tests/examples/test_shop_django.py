import signal

import psutil
import pytest

from eventbus import Bus
from tests.examples.helpers import ORDER, TIMEOUT, Shop, check_orders

# Once the file `later` exists, Django's connections find that an hour has passed.
FAST_FORWARD = """
import time, types
from django.db.backends.base import base

base.time = types.SimpleNamespace(
    monotonic=lambda: time.monotonic() + 3600 * os.path.exists("later")
)
"""
# Each of Django's connections has a file in `open`. Once the file `later` exists, statements fail
# on the older ones, as on connections that a database server has dropped.
TRACK_CONNECTIONS = """
import sqlite3

class Tracked(sqlite3.Connection):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.file = f"open/{os.getpid()}-{id(self)}"
        open(self.file, "w").close()
        if not os.path.exists("later"):
            self.set_progress_handler(lambda: os.path.exists("later"), 1)

    def close(self):
        super().close()
        os.remove(self.file)

DATABASES["default"]["OPTIONS"]["factory"] = Tracked
"""


@pytest.fixture
def shop(tmp_path, launch, vhost4):
    shop = Shop("shop_django", tmp_path, launch, vhost4.url)
    shop.env.pop("DJANGO_SETTINGS_MODULE", None)
    shop.run("manage.py", "migrate")
    return shop


@pytest.fixture
def bus(vhost4):
    with Bus(vhost4.url) as bus:
        yield bus


def start_worker(shop, vhost, settings=""):
    (shop.folder / "open").mkdir()
    with (shop.folder / "shop/settings.py").open("a") as file:
        file.write(settings)
    worker = shop.start("manage.py", "worker")
    shop.wait_until(lambda: len(vhost.consumers()) == 2)
    return worker


def complete_an_order(shop, bus, number):
    """Do the web server's part, and wait for the worker's last write."""
    columns = "id, email, cents, status"
    shop.execute(
        f"INSERT INTO shop_order ({columns}) VALUES (?, ?, ?, 'placed')", number, *ORDER.values()
    )
    bus.publish("orders.placed", {"order_id": number, **ORDER})
    recorded = "SELECT 1 FROM shop_sentmail WHERE subject = ?"
    shop.wait_until(lambda: shop.execute(recorded, f"Invoice {number}"))


def holders(shop):
    """The ids of the processes in which Django has a connection, under `TRACK_CONNECTIONS`."""
    return {int(file.name.partition("-")[0]) for file in shop.folder.glob("open/*")}


def test_the_worker_bills_and_mails_once_and_stops_on_sigterm(shop, vhost4, bus):
    shop.run("manage.py", "makemigrations", "--check")
    server, worker = shop.serve(), start_worker(shop, vhost4)
    check_orders(shop, bus, "shop_sentmail", repeats=False)
    assert shop.execute("SELECT order_id FROM shop_invoice ORDER BY 1") == [(1,), (3,)]
    children = [child.pid for child in psutil.Process(worker.pid).children() if child.open_files()]
    assert children
    for process in (server, worker):
        process.signal(signal.SIGTERM)
        assert process.wait(TIMEOUT) == 0
    assert not any(map(psutil.pid_exists, children))


def test_with_no_broker_the_shops_own_file_carries_its_events(tmp_path, launch):
    shop = Shop("shop_django", tmp_path, launch, "")
    del shop.env["EVENTBUS_BROKER"]
    shop.env.pop("DJANGO_SETTINGS_MODULE", None)
    shop.run("manage.py", "migrate")
    shop.serve()
    shop.start("manage.py", "worker")
    with Bus(f"sqlite:///{shop.database}") as bus:
        bus.wait_ready(TIMEOUT)
        groups = "SELECT name FROM eventbus_queues WHERE NOT transient"
        shop.wait_until(lambda: len(shop.execute(groups)) == 2)
        check_orders(shop, bus, "shop_sentmail", repeats=False)


def test_a_connection_that_went_stale_while_idle_is_closed_before_the_call(shop, vhost4, bus):
    worker = start_worker(shop, vhost4, FAST_FORWARD + TRACK_CONNECTIONS)
    complete_an_order(shop, bus, 1)
    assert holders(shop) > {worker.pid}
    (shop.folder / "later").touch()
    complete_an_order(shop, bus, 2)
    assert "interrupted" not in shop.log()


def test_a_connection_that_is_too_old_is_closed_after_the_call(shop, vhost4, bus):
    start_worker(shop, vhost4, TRACK_CONNECTIONS + "DATABASES['default']['CONN_MAX_AGE'] = 0\n")
    complete_an_order(shop, bus, 1)
    shop.wait_until(lambda: not holders(shop))

    bus.publish("orders.placed", {"order_id": 1, **ORDER, "cents": 500_000})  # For on_dead.
    shop.wait_until(lambda: shop.execute("SELECT status FROM shop_order") == [("held",)])
    shop.wait_until(lambda: not holders(shop))

"""The examples in which events commit with data."""

import signal

import pytest

from tests.examples.helpers import TIMEOUT, Program
from tests.support import wait_until


@pytest.mark.parametrize("broker", ["pg", "vhost4"])
def test_the_sqlalchemy_shop_bills_only_the_orders_that_commit(pg, broker, request, tmp_path):
    shop = Program(
        tmp_path,
        "shop_sqlalchemy.py",
        DATABASE_URL=pg.url.replace("://", "+psycopg://"),
        EVENTBUS_BROKER=request.getfixturevalue(broker).url,
    )
    shop.run("setup")
    shop.run("order", "7", "950")
    shop.run("order", "7", "5", status=1)
    with shop.work() as worker:
        wait_until(lambda: "order 7" in shop.log(), TIMEOUT, shop.log)
        wait_until(lambda: not pg.query("SELECT FROM eventbus.deliveries"), TIMEOUT, shop.log)
        worker.signal(signal.SIGTERM)
        assert worker.wait(TIMEOUT) == 0
    assert pg.query("SELECT order_id FROM invoices") == [(7,)]
    assert shop.log() == "mailed the invoice for order 7\n"


def test_each_deposit_counts_once_though_a_worker_is_killed(tmp_path):
    bank, amounts = Program(tmp_path, "sqlite_workers.py", "bank.db"), range(1, 301)
    bank.run("deposit", "ada", *map(str, amounts))
    with bank.work() as first, bank.work() as second:
        workers = {f"worker {one.pid} ": one for one in (first, second)}
        busy = wait_until(lambda: [w for w in workers if w in bank.log()], TIMEOUT, bank.log)
        workers.pop(busy[0]).kill()
        bank.run("deposit", "grace", "1")
        expected = f"ada {sum(amounts)}\ngrace 1\n"
        wait_until(lambda: bank.run("balances") == expected, TIMEOUT, bank.log)
        (survivor,) = workers.values()
        survivor.signal(signal.SIGTERM)
        assert survivor.wait(TIMEOUT) == 0
    assert bank.run("balances") == expected

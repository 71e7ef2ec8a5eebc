import signal

import pytest

from eventbus import Bus
from tests.examples.helpers import TIMEOUT, Shop, check_orders


@pytest.fixture
def shop(tmp_path, launch, vhost4):
    return Shop("shop_flask", tmp_path, launch, vhost4.url)


def serve(shop, vhost):
    """Start gunicorn, and wait until both workers consume for both groups."""
    server = shop.serve()
    shop.wait_until(lambda: len(vhost.consumers()) == 4)
    return server


def test_two_workers_bill_and_mail_once(shop, vhost4):
    serve(shop, vhost4)
    assert shop.http.get("/ready").status_code == 200
    with Bus(vhost4.url) as bus:
        check_orders(shop, bus, "mails")
    assert shop.execute("SELECT order_id FROM invoices ORDER BY 1") == [(1,), (3,)]


def test_on_sigterm_a_running_handler_finishes_before_the_database_closes(shop, vhost4):
    server = serve(shop, vhost4)
    shop.mail.answering.clear()
    assert shop.put(1, cents=500_000) == 202  # It gets one mail, and no invoice.
    shop.wait_until(lambda: shop.mail.mails)
    server.signal(signal.SIGTERM)
    shop.wait_until(lambda: not vhost4.consumers())
    shop.mail.answering.set()
    assert server.wait(TIMEOUT) == 0
    assert shop.execute("SELECT subject FROM mails") == [("Order 1",)]


def test_mail_waits_behind_the_breaker_until_its_server_is_back(shop, vhost4):
    serve(shop, vhost4)
    shop.mail.down = True
    assert [shop.put(number) for number in range(3)] == [202] * 3
    shop.wait_until(lambda: "'mail': breaker open" in shop.log())
    shop.wait_until(lambda: all(shop.status(number) == "billed" for number in range(3)))
    shop.mail.down = False
    expected = [f"{kind} {number}" for kind in ("Invoice", "Order") for number in range(3)]
    shop.wait_until(lambda: shop.mail.subjects == expected)


def test_its_own_tests_pass(tmp_path, launch):
    shop = Shop("shop_flask", tmp_path, launch, broker="")
    assert "3 passed" in shop.run("-m", "pytest")

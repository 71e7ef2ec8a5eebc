"""The whole shop in one process, with no broker and no mail server."""

import pytest
from shop import mail
from shop.app import app
from shop.bus import bus
from shop.events import InvoiceIssued, OrderPlaced

from eventbus.testing import override

ORDER = {"email": "ada@example.com", "cents": 950}


@pytest.fixture
def subjects(monkeypatch):
    sent = []
    monkeypatch.setattr(mail, "send", lambda to, subject, text: sent.append(subject))
    return sent


@pytest.fixture
def test_bus(subjects, monkeypatch):
    """The application's own bus, with its routers and its lifespan, as a started `TestBus`."""
    monkeypatch.setenv("SHOP_DATABASE", ":memory:")
    with override(bus) as started:
        yield started


@pytest.fixture
def client(test_bus):
    return app.test_client()


def test_an_order_is_billed(client, test_bus):
    assert client.put("/orders/7", json=ORDER).status_code == 202
    test_bus.wait_idle()
    assert client.get("/orders/7").json["status"] == "billed"
    assert [event.data for event in test_bus.published] == [
        OrderPlaced(7, "ada@example.com", 950),
        InvoiceIssued(7, "ada@example.com", "Please pay 9.50 for order 7."),
    ]


def test_a_repeated_request_sends_no_more_mail(client, test_bus, subjects):
    for _ in range(2):
        assert client.put("/orders/7", json=ORDER).status_code == 202
    test_bus.wait_idle()
    assert sorted(subjects) == ["Invoice 7", "Order 7"]


def test_an_order_over_the_credit_limit_is_held(client, test_bus):
    client.put("/orders/7", json=ORDER | {"cents": 500_000})
    test_bus.wait_idle()
    assert client.get("/orders/7").json["status"] == "held"
    assert [letter.reason for letter in test_bus.dead_letters("billing")] == ["rejected"]

import runpy

import pytest
from fastapi.testclient import TestClient

from tests.examples.helpers import EXAMPLES, TIMEOUT
from tests.support import wait_until

ORDER = {"id": 7, "total": 9.5}


def load():
    """The example's own globals, of which `run_path` returns only a copy."""
    return runpy.run_path(str(EXAMPLES / "fastapi_service.py"))["create"].__globals__


def test_the_service_bills_an_order_and_is_ready_only_with_its_broker(mosquitto, monkeypatch):
    monkeypatch.setenv("EVENTBUS_BROKER", mosquitto.url)
    with TestClient(load()["app"]) as client:
        wait_until(lambda: client.get("/ready").status_code == 200, TIMEOUT)
        answer = client.post("/orders", json=ORDER)
        assert (answer.status_code, answer.json()["confirmed"]) == (202, True)
        wait_until(lambda: client.get("/invoices").json() == {"7": 9.5}, TIMEOUT)
        mosquitto.kill()
        wait_until(lambda: client.get("/ready").status_code == 503, TIMEOUT)


@pytest.mark.parametrize("empty", [False, True], ids=["unset", "empty"])
def test_it_does_not_start_without_a_broker(monkeypatch, empty):
    monkeypatch.setenv("EVENTBUS_BROKER", "")
    if not empty:
        monkeypatch.delenv("EVENTBUS_BROKER")
    with pytest.raises(RuntimeError, match="Set EVENTBUS_BROKER"):
        load()


def test_an_order_that_may_still_go_out_is_not_answered_with_an_error(vhost4, proxy, monkeypatch):
    link = proxy(vhost4.url)
    monkeypatch.setenv("EVENTBUS_BROKER", link.url)
    service = load()
    service["TIMEOUT"] = 0.2
    with TestClient(service["app"]) as client:
        wait_until(lambda: client.get("/ready").status_code == 200, TIMEOUT)
        link.silence()
        answer = client.post("/orders", json=ORDER)
        link.resume()
        assert (answer.status_code, answer.json()["confirmed"]) == (202, False)
        wait_until(lambda: client.get("/invoices").json() == {"7": 9.5}, TIMEOUT)


def test_an_order_that_was_not_accepted_may_be_tried_again(mosquitto, monkeypatch):
    monkeypatch.setenv("EVENTBUS_BROKER", mosquitto.url)
    service = load()
    with TestClient(service["app"]) as client:
        client.portal.call(service["bus"].stop)
        assert client.post("/orders", json=ORDER).status_code == 503

"""The FastAPI example."""

import runpy
from pathlib import Path

from fastapi.testclient import TestClient

from tests.aio.helpers import PATIENCE
from tests.support import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_service.py"


def test_the_service_bills_an_order_and_is_ready_only_with_its_broker(mosquitto, monkeypatch):
    monkeypatch.setenv("EVENTBUS_BROKER", mosquitto.url)
    with TestClient(runpy.run_path(str(EXAMPLE))["app"]) as client:
        wait_until(lambda: client.get("/ready").status_code == 200, PATIENCE)
        assert client.post("/orders", json={"id": 7, "total": 9.5}).status_code == 202
        wait_until(lambda: client.get("/invoices").json() == {"7": 9.5}, PATIENCE)
        mosquitto.kill()
        wait_until(lambda: client.get("/ready").status_code == 503, PATIENCE)

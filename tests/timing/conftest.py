import time

import pytest

from tests.core.conftest import make_bus, url  # noqa: F401
from tests.telemetry.conftest import otel  # noqa: F401
from tests.transactions.conftest import pg_shop, shop, sqlite_shop  # noqa: F401

REACHABLE = ["memory", "store", "sqlite", "postgres", "mqtt+store", "rabbit4+postgres"]
"""The set-ups in which a delayed event can be cancelled."""
EVERYWHERE = [*REACHABLE, "rabbit3", "rabbit4", "rabbit4+store"]


class Arrivals(list):
    """A handler that notes each event, and when it came."""

    def __call__(self, event):
        self.append((time.time(), event))

    @property
    def data(self):
        return [event.data for _, event in self]


@pytest.fixture
def bus_in(request, make_bus, tmp_path):  # noqa: F811
    """Makes buses in a set-up such as "mqtt+store". Those of one test share what lasts."""
    urls = {
        "memory": lambda: None,
        "store": lambda: None,
        "sqlite": lambda: f"sqlite:///{tmp_path}/events.db",
        "postgres": lambda: request.getfixturevalue("pg").url,
        "mqtt": lambda: request.getfixturevalue("mosquitto").url,
        "rabbit3": lambda: request.getfixturevalue("vhost3").url,
        "rabbit4": lambda: request.getfixturevalue("vhost4").url,
    }

    def make(place, **options):
        broker, _, beside = place.partition("+")
        if "store" in (broker, beside):
            options.setdefault("store", tmp_path / "store.db")
        elif beside:
            options["database"] = urls[beside]()
        return make_bus(urls[broker](), **{"name": "shop", **options})

    return make

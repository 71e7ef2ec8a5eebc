import contextlib
import secrets

import pytest

from eventbus import Broker, Bus, Unsent


@pytest.fixture(params=["5", "3.1.1"])
def version(request):
    return request.param


@pytest.fixture
def connect(launch):
    """Start a bus that stops with the test, before the brokers do."""
    buses = []

    def connect(url, version="5", *, ready=True, store=None, codec="json", **options):
        buses.append(Bus(Broker(url, mqtt_version=version, **options), store=store, codec=codec))
        buses[-1].start()
        if ready:
            buses[-1].wait_ready(20)
        return buses[-1]

    yield connect
    for bus in buses:
        with contextlib.suppress(Unsent):
            bus.stop(timeout=2)


@pytest.fixture(params=["mosquitto", "rabbitmq"])
def any_url(request):
    """Each implementation in turn. RabbitMQ is shared, so its tests use `name` for everything."""
    if request.param == "mosquitto":
        return request.getfixturevalue("mosquitto").url
    return request.getfixturevalue("rabbit4").mqtt_url


@pytest.fixture
def name():
    return f"n{secrets.token_hex(4)}"

import pytest

from eventbus import Bus
from tests.support import Mosquitto


@pytest.fixture
def links(vhost4, launch, proxy):
    """A RabbitMQ and a Mosquitto, each behind a proxy that can take it away."""
    mosquitto = launch(Mosquitto(config=["max_queued_messages 0"]))
    return proxy(vhost4.url), proxy(mosquitto.url)


@pytest.fixture
def urls(links):
    return [link.url for link in links]


@pytest.fixture
def start(links):
    """Start buses that stop, with their brokers back, when the test ends."""
    buses = []

    def started(broker, **options):
        buses.append(bus := Bus(broker, **options))
        bus.start()
        return bus

    yield started
    for link in links:
        link.accept()
        link.resume()
    for bus in buses:
        bus.stop()

import pytest

from eventbus import Bus


@pytest.fixture
def start():
    """Start buses that stop with the test."""
    buses = []

    def start(broker=None, **options):
        buses.append(bus := Bus(broker, **options))
        bus.start()
        bus.wait_ready(30)
        return bus

    yield start
    for bus in buses:
        bus.stop(timeout=2)


@pytest.fixture(params=["local", "mqtt", "amqp"])
def url(request):
    fixture = {"mqtt": "mosquitto", "amqp": "vhost4"}.get(request.param)
    return fixture and request.getfixturevalue(fixture).url

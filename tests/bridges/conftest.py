import pytest

from eventbus import Address, Connector
from tests.support import Mosquitto

PATIENCE = 60
EVERYTHING = [Address("all", pattern="#")]


def east(broker, name="east"):
    return Connector(name, broker, EVERYTHING)


def collect(bus, address, **options):
    """The list that the events of a new subscription are added to."""
    events = []
    bus.subscribe(address, events.append, **options).wait_ready(PATIENCE)
    return events


def data(events):
    return [event.data for event in events]


def counters(bus, name):
    return bus.status().forwarders[name].counters


def amqp1(vhost):
    pytest.importorskip("proton")
    return vhost.url.replace("amqp:", "amqp1:")


@pytest.fixture
def new_mosquitto(launch):
    return lambda **options: launch(Mosquitto(config=["max_queued_messages 0"], **options))


@pytest.fixture
def remote(new_mosquitto):
    return new_mosquitto()

import pytest

from eventbus import Address, Connector
from tests.support import Mosquitto

TIMEOUT = 60
EVERYTHING = [Address("all", pattern="#")]


def east(broker, name="east"):
    return Connector(name, broker, EVERYTHING)


def collect(bus, address, **options):
    """The list that the events of a new subscription are added to."""
    events = []
    bus.subscribe(address, events.append, **options).wait_ready(TIMEOUT)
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


def points(reader, name):
    """The labels and the value of each point of one of the bus's own metrics."""
    collected = reader.get_metrics_data()
    scopes = collected.resource_metrics[0].scope_metrics if collected else []
    found = [one for scope in scopes for one in scope.metrics if one.name == f"eventbus.{name}"]
    return [(dict(p.attributes), p.value) for one in found for p in one.data.data_points]

import contextlib

import pika
import pytest

from eventbus import Bus, Unsent


@pytest.fixture
def start():
    """Start buses that stop with the test: `start(url)` waits until one is ready."""
    buses = []

    def start(broker, *, ready=True, timeout=20, **options):
        bus = broker if isinstance(broker, Bus) else Bus(broker, **options)
        buses.append(bus)
        bus.start()
        if ready:
            bus.wait_ready(timeout)
        return bus

    yield start
    for bus in buses:
        with contextlib.suppress(Unsent):
            bus.stop(timeout=2)


@pytest.fixture
def peer():
    """Another client: `peer(url)` is a pika channel with confirms."""
    connections = []

    def connect(url):
        connections.append(pika.BlockingConnection(pika.URLParameters(url)))
        channel = connections[-1].channel()
        channel.confirm_delivery()
        return channel

    yield connect
    for connection in connections:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()

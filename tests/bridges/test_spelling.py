"""How a queue's subscriber sees the topic of a forwarded event."""

import pytest

from eventbus import Address, Bus, Connector, Forwarder, Queue
from tests.support import wait_until


@pytest.mark.parametrize("topic", ["devices/a%2Fb/up", "devices/a%2Fb"])
def test_a_queue_shows_a_forwarded_topic_so_that_it_names_the_same_one(topic, new_mosquitto):
    url, queue, queued, again = new_mosquitto().url, Queue("in/box"), [], []
    fetch = Forwarder("fetch", queue, "east/devices/#", "in")
    east = Connector("east", url, [Address("devices", prefix="devices/")])
    with Bus(url) as far, Bus(connectors=[east], forwarders=[fetch]) as bus:
        bus.subscribe(queue, queued.append)
        bus.subscribe("devices/#", again.append)
        bus.wait_ready(30)
        far.publish(topic, 1)
        bus.publish(wait_until(lambda: queued, 30)[0].topic)
        bus.publish(queue)
        bus.wait_idle(30)
    assert [event.topic for event in again] == [topic]
    assert queued[1].topic == "in/box"

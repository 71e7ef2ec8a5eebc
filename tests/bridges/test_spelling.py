"""How a topic with an escaped slash shows in a queue, and among dead letters."""

import pytest

from eventbus import Address, Bus, Connector, Exchange, Forwarder, Queue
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


@pytest.mark.parametrize("group", [None, "billing"])
@pytest.mark.parametrize(
    ("source", "address", "shown"),
    [
        ("devices/#", "devices/a%2Fb/up", "devices/a%2Fb/up"),
        ("#", "a%2Fb", "a%2Fb"),
        (Exchange("logs", "fanout"), Exchange("logs", "fanout", "a/b"), "a/b"),
    ],
)
def test_a_dead_letter_shows_what_its_handler_saw(source, address, shown, group):
    with Bus() as bus:
        name = bus.subscribe(source, lambda event: event.reject(event.topic), group=group).name
        bus.publish(address)
        (letter,) = wait_until(lambda: bus.dead_letters(name), 30)
    assert letter.event.topic == letter.error == shown


def test_a_queues_dead_letter_shows_its_name_as_it_is():
    with Bus() as bus:
        bus.subscribe(Queue("in/box"), lambda event: event.reject("why"))
        bus.publish(Queue("in/box"))
        (letter,) = wait_until(lambda: bus.dead_letters("in/box"), 30)
    assert letter.event.topic == "in/box"

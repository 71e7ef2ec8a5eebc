"""`publish(priority=, type=)`, beside what the conformance suite checks."""

import asyncio
import enum

import pytest

from eventbus import Broker, Bus, ConfigError, EncodeError, Queue
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus
from tests.amqp.helpers import fetch, listen
from tests.mqtt.helpers import MosquittoSub


class Kind(enum.StrEnum):
    PLACED = "OrderPlaced"


def check(event):
    if (event.priority, event.type) != (9, "OrderPlaced"):
        raise ValueError(f"It has {event.priority} and {event.type}.")


def test_an_event_that_was_given_neither_has_none(start):
    inbox = listen(bus := start(None), "a")
    bus.publish("a", headers={"n": 1})
    assert (inbox.wait(1)[0].priority, inbox[0].type) == (None, None)


def test_a_test_bus_records_them():
    with TestBus() as bus:
        bus.publish("a", priority=0, type=Kind.PLACED)
        (event,) = bus.published
    assert (event.priority, event.type, type(event.type)) == (0, "OrderPlaced", str)


def test_an_async_bus_sends_them():
    async def main():
        async with AsyncBus() as bus, bus.stream("a") as events:
            await bus.publish("a", priority=255, type="T")
            return await anext(events)

    event = asyncio.run(main())
    assert (event.priority, event.type) == (255, "T")


def test_a_worker_process_is_given_them(start):
    bus = start(None)
    bus.subscribe("a", check, group="g", processes=True).wait_ready(30)
    bus.publish("a", priority=9, type="OrderPlaced")
    bus.publish("a", priority=1)
    bus.wait_idle(30)
    assert [letter.error for letter in bus.dead_letters("g")] == ["ValueError: It has 1 and None."]


def test_they_outlive_the_process_in_a_store(tmp_path, start):
    with Bus(store=tmp_path / "events.db") as bus:
        bus.publish(Queue("jobs"), priority=9, type="OrderPlaced").wait(10)
    (event,) = listen(start(None, store=tmp_path / "events.db"), Queue("jobs")).wait(1)
    assert (event.priority, event.type, event.headers) == (9, "OrderPlaced", {})


@pytest.mark.parametrize("priority", [-1, 256, 1.0, "9", True])
def test_a_priority_that_no_broker_takes_is_refused(priority):
    with pytest.raises(ConfigError, match="priority must be a whole number from 0 to 255"):
        Bus().publish("a", priority=priority)


def test_all_their_problems_are_named_at_once():
    with pytest.raises(ConfigError) as raised:
        Bus().publish("a", priority=300, type="x" * 256, ttl=-1)
    assert len(raised.value.problems) == 3


def test_their_headers_are_reserved():
    with pytest.raises(EncodeError, match="'eventbus-type' is the bus's own"):
        Bus().publish("a", headers={"eventbus-type": "T"})


def test_a_queue_with_priorities_hands_out_the_urgent_event_first(vhost4, start):
    bus, jobs = start(vhost4.url), Queue("jobs", arguments={"x-max-priority": 9})
    for priority in (None, 1, 9):
        bus.publish(jobs, priority, priority=priority).wait(10)
    assert listen(bus, jobs).wait(3).data == [9, 1, None]


@pytest.mark.parametrize("scheme", ["amqp:", "amqp1:"])
def test_pika_reads_them_as_properties(site, start, scheme):
    bus = start(site.vhost.url.replace("amqp:", scheme))
    bus.publish(Queue("jobs", declare=False), priority=9, type="OrderPlaced").wait(10)
    got = fetch(site.channel, "jobs")[1]
    assert (got.priority, got.type, got.headers or {}) == (9, "OrderPlaced", {})


def test_an_mqtt_client_reads_them_as_user_properties(mosquitto, start):
    theirs = MosquittoSub(mosquitto, "a")
    start(mosquitto.url).publish("a", priority=9, type="OrderPlaced").wait(10)
    assert "eventbus-priority:9 eventbus-type:OrderPlaced" in theirs.read(1, "%P")[0]


def test_mqtt_311_refuses_them_and_names_the_cures():
    bus = Bus(Broker("mqtt://127.0.0.1:1", mqtt_version="3.1.1"))
    with pytest.raises(ConfigError, match=r"no place for priority.*cloudevents") as raised:
        bus.publish("a", priority=0, type="T")
    assert "no place for type" in str(raised.value)

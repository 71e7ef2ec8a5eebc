import asyncio
import enum
import hashlib
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass
from typing import TypedDict

import pika
import pytest

from eventbus import (
    Address,
    Bus,
    ConfigError,
    Connector,
    EncodeError,
    Forwarder,
    Group,
    Queue,
    topic,
)
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus, make_event
from tests.partitions.helpers import LONG, send


@topic("orders", key="customer")
@dataclass
class Order:
    customer: object


@topic("orders", key="customer")
class Row(TypedDict):
    customer: str


class Shop(enum.IntEnum):
    NORTH = 3


@pytest.mark.parametrize(
    ("given", "options", "key"),
    [
        (("orders", 1), {}, None),
        (("orders", 1), {"key": "é"}, "é"),
        (("orders", 1), {"key": 0}, "0"),
        (("orders", 1), {"key": Shop.NORTH}, "3"),
        ((Order(7),), {}, "7"),
        ((Order(None),), {}, None),
        ((Order(uuid.UUID(int=1)),), {}, "00000000-0000-0000-0000-000000000001"),
        ((Order(7),), {"key": "other"}, "other"),
        (("orders", Order("ada")), {}, "ada"),
        ((Row, {"customer": "ada"}), {}, "ada"),
    ],
)
def test_a_key_is_given_or_is_the_field_that_the_class_names(given, options, key):
    async def asynchronously():
        async with AsyncBus() as bus, bus.stream("orders") as events:
            await bus.publish(*given, **options)
            return await events.get(LONG)

    with Bus() as bus, bus.stream("orders") as events:
        bus.publish(*given, **options)
        assert events.get(LONG).key == key
    assert asyncio.run(asynchronously()).key == make_event(*given, **options).key == key


def test_a_request_has_the_key_of_its_class():
    with TestBus() as bus:
        bus.subscribe("orders", lambda event: event.key, group="g", partitions=2)
        assert (bus.request(Order(7)), bus.request(Row, {"customer": "ada"})) == ("7", "ada")


@pytest.mark.parametrize("key", [True, 1.5, b"a", "", "a\n", "x" * 256, 1 << 600, ("a",)])
def test_a_key_that_cannot_travel_is_refused(key):
    with pytest.raises(ConfigError, match=r"^key "):
        Bus().publish("orders", key=key)
    with pytest.raises(ConfigError, match=r"The key Order\.customer"):
        Bus().publish(Order(key), codec="reference")


def test_an_error_in_reading_the_key_is_not_swallowed():
    @topic("orders", key="customer")
    @dataclass
    class Lazy:
        @property
        def customer(self):
            raise KeyError("customer")

    with pytest.raises(KeyError):
        Bus().publish(Lazy())


def test_a_mistyped_field_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean 'customer'"):
        topic("orders", key="costumer")(Order)


def test_the_headers_of_the_key_are_the_bus_s_own():
    with pytest.raises(EncodeError, match="the bus's own"):
        Bus().publish("orders", headers={"eventbus-hash-0": "1"})


def test_a_key_survives_the_store_and_a_delay(tmp_path, make_bus):
    with Bus(store=tmp_path / "bus.db") as bus:
        bus.declare(group := Group("g", "orders", partitions=4))
        send(bus, ["now"], key="a")
        send(bus, ["later"], key="b", delay=0.2)
    with make_bus(store=tmp_path / "bus.db") as bus, bus.stream(group) as events:
        assert {(e.data, e.key) for e in (events.get(LONG), events.get(LONG))} == {
            ("now", "a"),
            ("later", "b"),
        }


def test_mqtt_3_carries_a_key_only_in_an_envelope(mosquitto, start):
    url = f"{mosquitto.url}?mqtt_version=3.1.1"
    with pytest.raises(ConfigError, match=r"no place for key.*cloudevents"):
        Bus(url).publish("orders", key=1)
    bus = start(url, codec="cloudevents")
    with bus.stream("orders") as events:
        bus.publish("orders", key=1)
        assert events.get(LONG).key == "1"


def test_each_way_to_rabbitmq_brings_a_key_to_the_partition_that_the_manual_states(
    vhost4, mosquitto, start, tmp_path
):
    number = hashlib.sha256("é7".encode()).digest()[0]
    forwarder = Forwarder("down", Queue("g"), "edge/orders", "in")
    edge = Connector("edge", mosquitto.url, [Address("all", "#")])
    bus = start(vhost4.url)
    bus.declare(group := Group("g", "orders", partitions=16))
    start(vhost4.url, connectors=[edge], forwarders=[forwarder])
    send(bus, ["plain"], key="é7")
    send(bus, ["delayed"], key="é7", delay=0.2)
    send(start(mosquitto.url), ["forwarded"], key="é7")
    send(start(vhost4.url.replace("amqp:", "amqp1:")), ["AMQP 1.0"], key="é7")
    beside = start(vhost4.url, name="shop", database=f"sqlite:///{tmp_path}/shop.db")
    with closing(sqlite3.connect(tmp_path / "shop.db", timeout=LONG)) as connection, connection:
        beside.publish("orders", "outbox", key="é7", transaction=connection)
    headers = {f"eventbus-hash-{bit}": str(number >> bit & 1) for bit in range(8)}
    with pika.BlockingConnection(pika.URLParameters(vhost4.url)) as connection:
        properties = pika.BasicProperties(headers={"eventbus-key": "é7", **headers})
        connection.channel().basic_publish("events", "orders", b'"pika"', properties)

    with bus.stream(group) as events:
        came = [events.get(LONG) for _ in range(6)]
    assert {(event.key, event._delivery.origin.queue.partition) for event in came} == {
        ("é7", number % 16)
    }
    assert len({event.data for event in came}) == 6
    assert not any(name.startswith("eventbus-hash") for event in came for name in event.headers)


def test_each_way_into_a_database_brings_a_key_to_the_same_partition(db, start):
    bus, number = start(db.url), hashlib.sha256("é7".encode()).digest()[0]
    group = Group("g", "orders", partitions=16)
    early = Bus(db.url)
    early.declare(group)  # It is not started, so the group has no partitions yet.
    with closing(db.connect()) as connection:
        early.publish("orders", "early", key="é7", transaction=connection)
        bus.declare(group)
        bus.publish("orders", "transaction", key="é7", headers={"a": 1}, transaction=connection)
    send(bus, ["plain"], key="é7")
    send(bus, ["delayed"], key="é7", delay=0.1)
    if db.pg:
        db.query("""SELECT {t}publish('orders', '"function"', '{"a": 1}', key => 'é7')""")
    with bus.stream(group) as events:
        came = [events.get(LONG) for _ in range(5 if db.pg else 4)]
    assert {(event.key, event._delivery.origin.queue.partition) for event in came} == {
        ("é7", number % 16)
    }
    assert came[0].data == "early"

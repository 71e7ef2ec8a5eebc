"""What each transport tells of its queues. The conformance suite checks that it tells no lie."""

import asyncio
import time

import pytest

from eventbus import (
    Address,
    Broker,
    Bus,
    Connector,
    Group,
    NotReady,
    Queue,
    QueueInfo,
    Reject,
    Retry,
)
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus
from tests.support import free_port, wait_until

BILLING = Group("billing", ["orders.#", "refunds.*"])
PATTERNS = ("orders.#", "refunds.*")


def give_up(event):
    raise Reject("no") if event.data == "dead" else ValueError("later")


def fill(bus):
    """Leave 3 events waiting, 2 retrying and 1 dead."""
    with bus.subscribe(BILLING, give_up, retry=Retry(2, delay=60)):
        for data in ("retry", "retry", "dead"):
            bus.publish("orders.created", data)
        wait_until(lambda: bus.status().subscriptions["billing"].counters["failed"] == 3)
        wait_until(lambda: not bus.status().subscriptions["billing"].counters["in_flight"])
    for number in range(3):
        bus.publish("orders.created", number).wait(30)


def counts(info):
    return info.waiting, info.retrying, info.dead, info.consumers, info.patterns


@pytest.fixture
def place(request, tmp_path):
    """The arguments of a bus."""
    broker, _, store = request.param.partition("+")
    urls = {
        "memory": lambda: None,
        "sqlite": lambda: f"sqlite:///{tmp_path}/events.db",
        "postgres": lambda: request.getfixturevalue("pg").url,
        "classic": lambda: request.getfixturevalue("vhost3").url,
        "quorum": lambda: Broker(request.getfixturevalue("vhost4").url, queue_type="quorum"),
        "mqtt": lambda: request.getfixturevalue("mqtt_url"),
    }
    return {"broker": urls[broker](), "store": tmp_path / "store.db" if store else None}


@pytest.mark.parametrize(
    ("place", "told", "has_age"),
    [
        ("memory", (3, 2, 1, 0, PATTERNS), True),
        ("memory+store", (3, 2, 1, 0, PATTERNS), True),
        ("postgres", (3, 2, 1, 0, PATTERNS), True),
        ("classic", (3, 2, 1, 0, None), False),
        ("quorum", (3, 2, 1, 0, None), False),
        ("mqtt+store", (None, 2, 1, 0, PATTERNS), False),
        ("sqlite", (3, 2, 1, 0, PATTERNS), True),
    ],
    indirect=["place"],
)
def test_what_a_transport_tells(place, told, has_age):
    began = time.time()
    with Bus(**place) as bus:
        fill(bus)
        wait_until(lambda: counts(bus.inspect("billing")) == told, 30, bus.queues)
        (info,) = bus.queues()
        assert (info.name, counts(info)) == ("billing", told)
        assert 0 <= info.oldest <= time.time() - began + 0.01 if has_age else info.oldest is None
        with pytest.raises(LookupError, match="no group or queue named 'biling'"):
            bus.inspect("biling")


@pytest.mark.parametrize("place", ["memory+store", "sqlite", "mqtt+store"], indirect=True)
def test_a_later_bus_lists_what_its_store_or_database_holds(place):
    with Bus(**place) as bus:
        fill(bus)
    with Bus(**place) as bus:
        wait_until(
            lambda: [(i.name, i.retrying, i.dead) for i in bus.queues()] == [("billing", 2, 1)]
        )
        info = bus.inspect("billing")
        assert info.waiting is None or (info.waiting, info.oldest > 0) == (3, True)


def test_another_bus_counts_retries_and_redelivers_nothing(vhost4, start):
    with Bus(vhost4.url) as bus:
        fill(bus)
    observer = start(vhost4.url)
    assert observer.inspect("billing") == QueueInfo("billing", 3, 2, 1, 0)
    assert observer.queues() == []
    events = []
    observer.subscribe(BILLING, events.append)
    wait_until(lambda: len(events) == 3)
    assert [(event.data, event.redelivered) for event in events] == [(n, False) for n in range(3)]


def test_many_groups_take_one_connection_and_few_searches(vhost4, proxy, start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.amqp._inspection._SEARCHES_AT_ONCE", 2)
    link = proxy(vhost4.url)
    bus = start(link.url)
    bus.declare(*(Group(f"group-{number}", "a") for number in range(5)))
    bus.publish("a").wait(30)
    before = link.accepted
    surveys = [bus.queues() for _ in range(3)]
    assert link.accepted == before + 3
    assert [sum(info.retrying == 0 for info in found) for found in surveys] == [2, 4, 5]
    assert {(info.waiting, info.dead) for found in surveys for info in found} == {(1, 0)}


def test_amqp1_asks_the_management_node_of_rabbitmq(vhost4, start, peer):
    pytest.importorskip("proton")
    channel = peer(vhost4.url)
    channel.queue_declare("jobs", durable=True)
    channel.basic_publish("", "jobs", b"1")
    bus = start(vhost4.url.replace("amqp:", "amqp1:"))
    assert bus.inspect("jobs") == QueueInfo("jobs", waiting=1, consumers=0)
    with pytest.raises(LookupError):
        bus.inspect("job")


def test_an_absent_broker_is_an_error_and_an_absent_connector_is_not():
    url = f"amqp://127.0.0.1:{free_port()}"
    for call in (Bus(url).queues, lambda: Bus(url).inspect("billing")):
        with pytest.raises(NotReady, match="cannot be reached"):
            call()
    with Bus(connectors=[Connector("east", url, [Address("all", pattern="#")])]) as bus:
        bus.subscribe(Queue("east/jobs"), print)
        bus.publish(Queue("local"), 1)
        assert [(info.name, info.waiting) for info in bus.queues()] == [
            ("jobs", None),
            ("local", 1),
        ]


def test_a_group_of_a_bus_that_is_not_started_is_not_called_unknown():
    bus = Bus()
    bus.declare(BILLING)
    with pytest.raises(NotReady, match="not started"):
        bus.inspect("billing")


def test_a_transient_subscription_has_only_dead_letters_and_is_not_listed():
    with Bus() as bus:
        name = bus.subscribe("news", give_up).name
        bus.publish("news", "dead")
        bus.wait_idle(30)
        assert (bus.inspect(name), bus.queues()) == (QueueInfo(name, dead=1), [])


def test_a_test_bus_and_an_async_bus_have_the_same_calls():
    async def main():
        async with AsyncBus() as bus:
            await bus.declare(BILLING)
            await bus.unbind("billing", "refunds.*")
            assert await bus.dead_letters("billing", reason="failed") == []
            assert await bus.replay("billing", error="x") == await bus.discard("billing", error="x")
            return await bus.inspect("billing"), *await bus.queues()

    with TestBus() as bus:
        bus.declare(Group("billing", "orders.#"))
        infos = [bus.inspect("billing"), *asyncio.run(main())]
    plain = {"name": "billing", "waiting": 0, "retrying": 0, "dead": 0, "consumers": 0}
    assert [i.as_dict() for i in infos] == [plain | {"patterns": ["orders.#"], "oldest": None}] * 3

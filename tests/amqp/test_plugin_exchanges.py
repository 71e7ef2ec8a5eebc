"""Exchanges whose type a plugin provides."""

import pytest

from eventbus import Broker, Bus, Exchange, NotReady, Refused
from tests.amqp.helpers import Inbox, listen, says
from tests.support import RabbitMQ, wait_until


@pytest.fixture(scope="module")
def server():
    with RabbitMQ(4, plugins=["consistent_hash_exchange", "random_exchange"]) as broker:
        yield broker


@pytest.fixture
def host(server):
    with server.vhost() as fresh:
        yield fresh


@pytest.mark.parametrize("mode", ["declare", "verify"])
@pytest.mark.parametrize("named_as", ["x-consistent-hash", "direct"])
def test_an_existing_exchange_is_used_as_it_is(host, peer, start, named_as, mode):
    arguments = {"hash-header": "user"}
    peer(host.url).exchange_declare("shards", "x-consistent-hash", arguments=arguments)
    bus = start(Broker(host.url, exchange="amq.topic", topology=mode))
    inboxes = [listen(bus, Exchange("shards", named_as, key="1")) for _ in range(2)]
    for n in range(60):
        bus.publish(Exchange("shards", named_as), n, headers={"user": str(n)})
    wait_until(lambda: sum(map(len, inboxes)) == 60)
    assert sorted(inboxes[0].data + inboxes[1].data) == list(range(60))
    assert all(map(len, inboxes))
    assert host.exchanges()["shards"]["arguments"] == arguments


def test_the_bus_s_own_exchange_is_used_as_it_is(host, peer, start):
    peer(host.url).exchange_declare("events", "x-random", durable=True)
    bus = start(host.url)
    inbox = listen(bus, "a", group="g")
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]
    assert host.exchanges()["events"]["type"] == "x-random"


def test_a_missing_one_holds_up_nothing_and_is_used_once_it_exists(host, peer, start):
    bus, inbox, dice = start(host.url), Inbox(), Exchange("dice", "x-random")
    subscription = bus.subscribe(dice, inbox, group="g")
    says(bus, "have its owner do so")
    with pytest.raises(Refused, match="no exchange 'dice'"):
        bus.publish(dice, 1).wait(10)
    bus.publish("a").wait(10)
    peer(host.url).exchange_declare("dice", "x-random")
    subscription.wait_ready(20)
    bus.publish(dice, 2)
    assert inbox.wait(1).data == [2]


def test_the_definitions_grant_it_and_leave_it_to_its_owner():
    bus = Bus("amqp://127.0.0.1:1")
    bus.subscribe(Exchange("late", "x-delayed-message", "a", match={"b": 1}), print, group="g")
    definitions = bus.topology(delays=False)
    assert [row["name"] for row in definitions["exchanges"]] == ["events"]
    assert [(row["source"], row["arguments"]) for row in definitions["bindings"]] == [
        ("late", {"b": 1})
    ]
    assert "late" in definitions["permissions"][0]["read"]


def test_it_is_refused_in_this_process():
    with Bus() as bus:
        with pytest.raises(Refused, match="plugin has x-random"):
            bus.publish(Exchange("dice", "x-random")).wait(10)
        with pytest.raises(NotReady, match="plugin has x-random"):
            bus.subscribe(Exchange("dice", "x-random"), print).wait_ready(1)

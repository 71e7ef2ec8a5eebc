"""Confirms, order, alarms, limits, and targets that are refused or gone."""

import os

import pytest

from eventbus import (
    Broker,
    Bus,
    ConfigError,
    EncodeError,
    Exchange,
    Full,
    Queue,
    Refused,
    TooLarge,
    Unroutable,
)
from tests.amqp.helpers import Inbox, as_user, fetch, listen, says
from tests.support import wait_until


def test_the_first_publish_on_an_empty_broker_is_delivered(vhost4):
    for number in range(200):
        bus, inbox = Bus(Broker(vhost4.url, exchange=f"events{number}")), Inbox()
        bus.subscribe("a", inbox)
        with bus:
            bus.publish("a", number)
            assert inbox.wait(1).data == [number]


def test_unconfirmed_events_are_sent_again_in_order_with_their_ids(vhost4, proxy, start):
    inbox, link = listen(start(vhost4.url), "a", group="g"), proxy(vhost4.url)
    bus = start(link.url)
    link.silence("down", new_links=False)
    ids = [bus.publish("a", n).id for n in range(50)]
    inbox.wait(50)
    link.cut()
    bus.flush(10)
    assert [event.id for event in inbox.wait(100)] == ids + ids


def test_events_keep_their_order_whether_or_not_they_persist(vhost, start):
    bus = start(vhost.url)
    inbox = listen(bus, "a", group="g")
    for n in range(3000):
        bus.publish("a", n, persist=n % 3 == 0, headers={"n": n} if n % 7 == 0 else None)
    assert inbox.wait(3000).data == list(range(3000))


def test_an_alarm_blocks_publishing_but_not_consuming(vhost, proxy, start):
    link = proxy(vhost.url)
    bus, inbox = start(Broker(link.url, heartbeat=1), max_pending=5), Inbox()
    for n in range(20):
        bus.publish(Queue("jobs"), n)
    bus.flush(10)
    vhost.broker.memory_alarm()
    receipts = [bus.publish("a", bytes(4_000_000)) for _ in range(5)]
    says(bus, "blocked")
    bus.subscribe(Queue("jobs"), inbox)
    with pytest.raises(Full):
        bus.publish("a", timeout=3)  # Longer than it takes to give up a silent link.
    assert inbox.wait(20).data == list(range(20))
    assert not bus.status().ready

    vhost.broker.memory_alarm(False)
    receipts[-1].wait(15)
    bus.wait_ready(5)
    assert link.accepted == 2


def test_large_and_empty_bodies_arrive_whole(vhost, start):
    bus = start(vhost.url)
    inbox = listen(bus, "a")
    bodies = [os.urandom(size) for size in (0, 1, 4000, 4001, 131_064, 131_065, 10_000_000, 5)]
    for body in bodies:
        bus.publish("a", body)
    assert [event.body for event in inbox.wait(len(bodies))] == bodies


@pytest.mark.parametrize("persist", [True, False])
def test_an_event_that_the_broker_finds_too_large_fails_alone(vhost4, proxy, start, persist):
    link = proxy(vhost4.url)
    bus = start(Broker(link.url, max_size=2**25))
    inbox = listen(bus, "a")
    receipts = [bus.publish("a", data, persist=persist) for data in (1, bytes(2**24 + 1), 2, 3)]
    if persist:
        with pytest.raises(Refused, match="larger than"):
            receipts[1].wait(15)
    wait_until(lambda: 3 in inbox.data)
    assert list(dict.fromkeys(inbox.data)) == [1, 2, 3]
    assert link.accepted == 2


def test_what_amqp_cannot_carry_fails_at_the_call():
    bus = Bus(Broker("amqp://localhost", max_size=100, max_frame_size=8192))
    for error, words, address, options in [
        (TooLarge, "101 bytes", "a", {"data": bytes(101)}),
        (TooLarge, "headers", "a", {"headers": {"big": "x" * 8000}}),
        (ConfigError, "retain", "a", {"retain": True}),
        (ConfigError, "topic", "é" * 128, {}),
        (ConfigError, "topic", "", {}),
        (ConfigError, "topic", "a.*", {}),
        (ConfigError, "topic", "a\0", {}),
        (EncodeError, "object", "a", {"data": object()}),
        (ConfigError, "amq", Queue("amq.mine"), {}),
    ]:
        with pytest.raises(error, match=words):
            bus.publish(address, **options)
    with pytest.raises(ConfigError, match="block"):
        bus.subscribe("a", Inbox(), limit=5, overflow="block")


def test_returns_are_matched_to_their_publishes(vhost, start):
    bus = start(vhost.url)
    listen(bus, "heard", group="g")
    receipts = [bus.publish(topic, id="same", mandatory=True) for topic in ["heard", "not"] * 50]
    for heard, unheard in zip(receipts[::2], receipts[1::2], strict=True):
        heard.wait(10)
        with pytest.raises(Unroutable, match="'not'"):
            unheard.wait(10)


def test_a_nack_is_a_refusal_and_is_not_sent_again(vhost4, start, peer):
    bus, other = start(vhost4.url), peer(vhost4.url)
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    other.queue_declare("full", durable=True, arguments=full)
    other.queue_bind("full", "events", "a")
    inbox = listen(bus, "#")
    with pytest.raises(Refused, match="full"):
        bus.publish("a", 1).wait(10)
    bus.publish("b", 2)
    assert inbox.wait(2).data == [1, 2]


def test_a_deleted_queue_swallows_nothing(vhost, start, peer):
    bus, other = start(vhost.url), peer(vhost.url)
    bus.publish(Queue("jobs"), "first").wait(10)
    vhost.delete_queue("jobs")
    for n in range(100):
        bus.publish(Queue("jobs"), n)
    bus.flush(10)
    assert [int(fetch(other, "jobs")[2]) for _ in range(100)] == list(range(100))


def test_somebody_else_s_queue_is_never_declared(vhost4, start):
    with pytest.raises(Refused, match="'theirs' does not exist"):
        start(vhost4.url).publish(Queue("theirs", declare=False)).wait(10)
    assert not vhost4.queues()


def test_a_publisher_minds_a_queue_s_arguments_only_if_it_asks_for_some(vhost, start):
    start(vhost.url).publish(Queue("jobs", limit=5)).wait(10)
    bus = start(vhost.url)
    plain, refused = bus.publish(Queue("jobs")), bus.publish(Queue("jobs", limit=6))
    with pytest.raises(Refused, match="x-max-length"):
        refused.wait(10)
    plain.wait(10)
    assert vhost.queues()["jobs"]["messages"] == 2


def test_exchanges_of_every_type_route(vhost, start):
    bus = start(vhost.url)
    inboxes = [
        listen(bus, Exchange("d", "direct", "k")),
        listen(bus, Exchange("f", "fanout"), group="g"),
        listen(bus, Exchange("amq.topic", "topic", "k.*")),
        listen(bus, Exchange("h", "headers", match={"x-match": "any", "a": 1, "b": "x"})),
    ]
    bus.publish(Exchange("d", "direct", "other"), "no")
    bus.publish(Exchange("amq.topic", "topic", "k"), "no")
    bus.publish(Exchange("h", "headers"), "no", headers={"a": 2})
    bus.publish(Exchange("d", "direct", "k"), "d")
    bus.publish(Exchange("f", "fanout"), "f")
    bus.publish(Exchange("amq.topic", "topic", "k.1"), "t")
    bus.publish(Exchange("h", "headers"), "h", headers={"a": 1})
    assert [inbox.wait(1).data for inbox in inboxes] == [["d"], ["f"], ["t"], ["h"]]


def test_an_existing_exchange_must_match_in_type_alone(vhost, start, peer):
    peer(vhost.url).exchange_declare("logs", "fanout", durable=False)
    bus = start(vhost.url)
    inbox = listen(bus, Exchange("logs", "fanout"))
    refused = bus.publish(Exchange("logs", "direct", "k"), 1)
    bus.publish(Exchange("logs", "fanout"), 2)
    with pytest.raises(Refused, match="inequivalent arg 'type'"):
        refused.wait(10)
    assert inbox.wait(1).data == [2]


def test_forbidden_publishes_fail_alone_and_repeat_no_event_more_than_once(vhost, start):
    vhost.broker.add_user("app", "pw")
    vhost.grant("app")
    rights = {"user": "app", "vhost": vhost.name, "exchange": "events", "read": ".*"}
    vhost.broker.import_definitions({"topic_permissions": [rights | {"write": "^ok$"}]})
    bus = start(as_user(vhost, "app", "pw"))
    inbox = listen(bus, "#", group="g")
    pairs = [(bus.publish("ok", n), bus.publish(f"no.{n % 10}")) for n in range(30)]
    for allowed, forbidden in pairs:
        allowed.wait(15)
        with pytest.raises(Refused, match="ACCESS_REFUSED"):
            forbidden.wait(15)
    bus.wait_idle(10)
    assert list(dict.fromkeys(inbox.data)) == list(range(30))
    assert max(map(inbox.data.count, range(30))) <= 2


def test_an_event_that_costs_the_channel_for_an_unknown_reason_fails_alone(vhost4, start):
    # The broker cuts its explanation short, so the topic cannot be told from it.
    vhost4.broker.add_user("app", "pw")
    vhost4.grant("app")
    rights = {"user": "app", "vhost": vhost4.name, "exchange": "events", "read": ".*"}
    vhost4.broker.import_definitions({"topic_permissions": [rights | {"write": "^ok$"}]})
    bus = start(as_user(vhost4, "app", "pw"))
    before, forbidden, after = (bus.publish(topic) for topic in ("ok", "n" * 250, "ok"))
    with pytest.raises(Refused, match="ACCESS_REFUSED"):
        forbidden.wait(15)
    before.wait(15)
    after.wait(15)

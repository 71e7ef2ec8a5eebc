"""A bus that runs with nothing but the definitions and rights that it asked for."""

import json
import re
import secrets

import pika
import pytest

from eventbus import Broker, Bus, Exchange, Group, NotReady, Queue, Refused, Retry
from tests.amqp.helpers import Inbox, as_user, dead_letters, fail, listen, says
from tests.amqp.stand_in import ForbiddenLookups, GuardedLookups
from tests.support import VirtualHost, wait_until


@pytest.fixture
def fresh(rabbit):
    """A virtual host that does not exist yet, and a user with no rights."""
    rabbit.add_user("svc", "pw")
    with VirtualHost(rabbit, f"provisioned-{secrets.token_hex(4)}") as vhost:
        yield vhost


def provision(vhost, bus):
    vhost.broker.import_definitions(json.loads(json.dumps(bus.topology(delays=False))))


@pytest.mark.parametrize(("mode", "queue_type"), [("assume", "classic"), ("verify", "quorum")])
def test_the_definitions_and_their_rights_are_enough(fresh, start, launch, mode, queue_type):
    guard = launch(GuardedLookups(as_user(fresh, "svc", "pw")))
    broker = Broker(guard.url, topology=mode, queue_type=queue_type)
    bus, inboxes = Bus(broker, name="shop (é)"), [Inbox() for _ in range(4)]
    bus.subscribe("orders.*", inboxes[0])
    bus.subscribe("orders.#", inboxes[1], limit=100, overflow="dead_letter")
    bus.subscribe(Queue("jobs", limit=10), inboxes[2])
    bus.subscribe(Exchange("tagged", "headers", match={"a": 1}), inboxes[3], group="tags")
    bus.subscribe("orders.*", fail, group="billing", retry=Retry(2, delay=0.5))
    bus.subscribe(Exchange("amq.fanout", "fanout"), print, group="news")
    bus.declare(Group("audit", "#"))
    provision(fresh, bus)
    (guard.permissions,) = bus.topology(delays=False)["permissions"]
    shared = set(fresh.queues())

    start(bus)
    bus.publish("orders.new", 1)
    bus.publish(Queue("jobs", limit=10), 2)
    assert [inbox.wait(1).data for inbox in inboxes[:3]] == [[1], [1], [2]]
    assert dead_letters(bus, "billing", 1)[0].attempts == 2
    assert bus.replay("billing") == 1
    dead_letters(bus, "billing", 1)
    bus.wait_idle(10)
    assert bus.status().ready
    bus.stop()
    assert fresh.queues().keys() == shared
    assert [name for name in fresh.exchanges() if name.startswith("eventbus")] == []
    assert guard.refused <= ({"audit", "audit.dead"} if mode == "assume" else set())


@pytest.mark.parametrize("mode", ["declare", "verify"])
def test_all_that_verify_looks_up_has_a_right_but_not_too_much(mode):
    bus = Bus(Broker("amqp://127.0.0.1:1", topology=mode))
    bus.subscribe("a", print, group="g", retry=Retry(9, delay=1, factor=4, max_delay=9000))
    bus.declare(Group("audit", "#"))
    bus.declare(Queue("theirs", declare=False))
    definitions = bus.topology(delays=False)
    (rights,) = definitions["permissions"]
    for name in ("theirs", *(row["name"] for row in definitions["queues"])):
        granted = [one for one in ("configure", "write", "read") if re.search(rights[one], name)]
        assert granted == ["read" if name.startswith("g") else "write"], name


def test_the_rights_allow_no_more(fresh, start, peer):
    url = as_user(fresh, "svc", "pw")
    bus, inbox = Bus(Broker(url, topology="assume")), Inbox()
    bus.subscribe("orders.*", inbox)
    bus.declare(Group("audit", "#"))
    bus.publish("orders.new", 1)
    provision(fresh, bus)
    start(bus)

    refused = [bus.publish("payroll.raise"), bus.publish(Exchange("amq.fanout", "fanout"))]
    spies = [bus.subscribe("payroll.#", Inbox()), bus.subscribe("#", Inbox(), group="audit")]
    bus.publish("orders.new", 2)
    for receipt in refused:
        with pytest.raises(Refused, match="ACCESS_REFUSED"):
            receipt.wait(10)
    wait_until(lambda: 2 in inbox.data)
    for spy in spies:
        with pytest.raises(NotReady, match="ACCESS_REFUSED"):
            spy.wait_ready(0.3)
    wait_until(lambda: len(fresh.queues()) == 3)  # No queue is left of the refused subscription.
    for forbidden in (
        lambda channel: channel.queue_declare("mine", durable=True),
        lambda channel: channel.exchange_delete("events"),
        lambda channel: channel.queue_bind("audit", "events", "orders.*"),
    ):
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
            forbidden(peer(url))


def test_requests_work_with_the_rights_of_a_bus_that_made_one(fresh, start):
    def service(url, mode):
        bus = Bus(Broker(url, topology=mode), name="calc")
        bus.subscribe("add", lambda event: event.data + 1, group="adders")
        return bus

    with fresh.broker.vhost() as trial:
        rehearsal = start(service(trial.url, "declare"))
        assert rehearsal.request("add", 1) == 2
        text = json.dumps(rehearsal.topology(delays=False))
        rehearsal.stop()
    text = text.replace(trial.name, fresh.name).replace('"guest"', '"svc"')
    fresh.broker.import_definitions(json.loads(text))
    assert start(service(as_user(fresh, "svc", "pw"), "assume")).request("add", 2) == 3


def test_verify_names_what_is_missing_and_creates_nothing(vhost4, start, peer):
    bus = start(Broker(vhost4.url, topology="verify"), ready=False)
    says(bus, "no exchange 'events'")
    other = peer(vhost4.url)
    other.exchange_declare("events", "topic", durable=True)
    other.queue_declare("g", durable=True)
    bus.subscribe("a", Inbox(), group="g")
    says(bus, "no queue 'g.dead'")
    assert list(vhost4.queues()) == ["g"]
    assert not vhost4.bindings()


def test_assume_fails_a_publish_to_what_is_missing(vhost4, start):
    bus = start(Broker(vhost4.url, topology="assume"))
    for address, words in [("a", "no exchange 'events'"), (Queue("jobs"), "does not exist")]:
        with pytest.raises(Refused, match=words):
            bus.publish(address).wait(10)
    assert "events" not in vhost4.exchanges()
    assert not vhost4.queues()


def test_a_transient_subscription_binds_again_to_a_replaced_exchange(vhost4, start, peer):
    other = peer(vhost4.url)
    other.exchange_declare("events", "topic", durable=True)
    listen(start(Broker(vhost4.url, topology="assume")), "a")
    other.exchange_delete("events")
    other.exchange_declare("events", "topic", durable=True)
    wait_until(vhost4.bindings, 8)


def test_a_backlog_is_consumed_from_a_queue_that_may_not_be_counted(vhost4, start, peer, caplog):
    queue, inbox = Queue("q", declare=False), Inbox()
    peer(vhost4.url).queue_declare("q", durable=True)
    publisher = start(vhost4.url)
    for n in range(500):
        publisher.publish(queue, n)
    publisher.flush(30)
    with ForbiddenLookups(vhost4, "q") as broker:
        bus = start(broker.url)
        bus.subscribe(queue, inbox)
        wait_until(lambda: len(set(inbox.data)) == 500, 30, bus.status)
        bus.wait_idle(30)
        assert caplog.text.count("The broker closed its channel") == 1


def test_verify_does_without_the_look_ups_that_are_forbidden(fresh, start, launch, caplog):
    guard, inbox = launch(GuardedLookups(as_user(fresh, "svc", "pw"))), Inbox()
    bus = Bus(Broker(guard.url, topology="verify"))
    bus.subscribe("a", inbox, group="g", retry=Retry(2, delay=0.5))
    provision(fresh, bus)
    guard.permissions = dict.fromkeys(("configure", "write", "read"), "^$")
    start(bus).publish("a", 1)
    assert inbox.wait(1).data == [1]
    assert {"events", "g", "g.dead"} <= guard.refused
    assert caplog.text.count("assumes that they do") == 1

"""A program goes on working with no more than the released version needed from its operator."""

import json
import re

import pika
import pytest

from eventbus import Broker, Bus, Queue
from tests.released.helpers import DATA, PATIENCE, assert_includes, fail
from tests.released.service import RETRY, provisioned_bus
from tests.support import Mosquitto, VirtualHost, wait_until

OFFLINE = "amqp://shop:secret@127.0.0.1/shop"
"""`topology()` connects to nothing, and takes only the user and the virtual host from this."""
QUEUE_TYPES = ["classic", "quorum"]

DECLARED = (
    r"^(events|regions|amq\.default|eventbus\.canary\.(events|regions)"
    r"|(billing|ledger|jobs|europe|prices|audit)(\.dead|\.retry\.\d+ms)?"
    r"|eventbus\.shop\.([0-9a-f]{32}(\.overflow)?|replies\..+))$"
)
"""Every name that the released version uses for this program under `topology="declare"`."""

PRIVATE = f"eventbus.shop.{'0123456789abcdef' * 2}"
NAMES = [
    *("events", "regions", "amq.default", "amq.topic", "payroll", "eventbus.other.replies.a"),
    *("billing", "ledger", "jobs", "europe", "prices"),
    *("billing.dead", "ledger.dead", "jobs.dead", "europe.dead", "prices.dead"),
    *(PRIVATE, f"{PRIVATE}.overflow", "eventbus.shop.replies.a", "news.*", "orders.created"),
]
FOREIGN = {"amq.topic", "payroll", "eventbus.other.replies.a"}


def exported(queue_type):
    return json.loads((DATA / f"topology-{queue_type}.json").read_text())


def in_order(definitions):
    return {section: sorted(rows, key=json.dumps) for section, rows in definitions.items()}


def allowed(pattern):
    return {name for name in NAMES if re.search(pattern, name)}


class Handler:
    """Fails on the data "fail" until it is fixed, and returns the data "nack" to its queue once."""

    def __init__(self):
        self.calls = []
        self.fixed = False

    def __call__(self, event):
        self.calls.append((event.data, event.attempt))
        if event.data == "nack" and self.calls.count(("nack", 1)) == 1:
            event.nack()
        if event.data == "fail" and not self.fixed:
            fail(event)

    def wait_for(self, *calls):
        wait_until(lambda: len(self.calls) >= len(calls), PATIENCE, lambda: self.calls)
        assert sorted(self.calls) == sorted(calls)
        self.calls.clear()


def retry_and_replay(bus, handler):
    bus.publish("orders.created", "nack").wait(PATIENCE)
    handler.wait_for(("nack", 1), ("nack", 1))
    bus.publish("orders.created", "fail").wait(PATIENCE)
    handler.wait_for(("fail", 1), ("fail", 2))
    (letter,) = wait_until(lambda: bus.dead_letters("billing"), PATIENCE)
    assert (letter.reason, letter.attempts) == ("failed", 2)
    handler.fixed = True
    assert bus.replay("billing") == 1
    handler.wait_for(("fail", 1))


def test_the_files_are_what_the_released_version_exports(released):
    for queue_type in QUEUE_TYPES:
        definitions = released.topology(OFFLINE, queue_type=queue_type)
        assert in_order(definitions) == in_order(exported(queue_type))


@pytest.mark.parametrize("queue_type", QUEUE_TYPES)
def test_topology_exports_all_that_it_did(queue_type):
    before = exported(queue_type)
    now = provisioned_bus(OFFLINE, print, queue_type=queue_type).topology()

    for section in ("vhosts", "exchanges", "queues", "bindings"):
        # The arguments are compared whole, since RabbitMQ refuses a declaration that differs.
        known = [{key: row.get(key) for key in before[section][0]} for row in now[section]]
        assert [row for row in before[section] if row not in known] == []

    (rights,) = now["permissions"]
    assert_includes(rights, {"user": "shop", "vhost": "shop"})
    for right in ("configure", "write", "read"):
        assert allowed(before["permissions"][0][right]) <= allowed(rights[right])
        assert allowed(rights[right]).isdisjoint(FOREIGN)

    (topics,) = [row for row in now["topic_permissions"] if row["exchange"] == "events"]
    assert_includes(topics, {"user": "shop", "vhost": "shop"})
    for right in ("write", "read"):
        assert allowed(before["topic_permissions"][0][right]) <= allowed(topics[right])
    assert allowed(topics["read"]).isdisjoint(FOREIGN)


@pytest.mark.parametrize(
    ("mode", "queue_type"),
    [("assume", "classic"), ("assume", "quorum"), ("verify", "classic"), ("declare", "classic")],
)
def test_a_program_works_with_the_released_rabbitmq_permissions(rabbit4, launch, mode, queue_type):
    rabbit4.add_user("shop", "secret")
    vhost = launch(VirtualHost(rabbit4, "shop"))
    definitions = exported(queue_type)
    if mode == "declare":  # It binds its groups itself.
        definitions["topic_permissions"][0]["read"] += r"|^(orders\.#|accounts\.\*|prices\.quote)$"
    rabbit4.import_definitions(definitions)
    vhost.grant("guest")
    if mode != "assume":  # From 4.2.6, RabbitMQ wants a right on a queue even to look it up.
        vhost.grant("shop", DECLARED, DECLARED, DECLARED)

    # Another client takes an event and drops its connection, as a member that crashes does.
    with pika.BlockingConnection(pika.URLParameters(vhost.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish(
            "regions", "", b'"europe"', pika.BasicProperties(headers={"eu": True})
        )
        channel.basic_publish("events", "orders.created", b'"redelivered"')
        wait_until(lambda: channel.basic_get("billing")[0], PATIENCE)

    handler = Handler()
    url = vhost.url.replace("guest:guest", "shop:secret")
    with provisioned_bus(url, handler, topology=mode, queue_type=queue_type) as bus:
        bus.wait_ready(PATIENCE)
        handler.wait_for(("europe", 1), ("redelivered", 1))
        bus.publish("accounts.ada", "keyed")
        bus.publish(Queue("jobs"), "job")
        bus.publish("news.today", "transient")
        handler.wait_for(("keyed", 1), ("job", 1), ("transient", 1))
        assert bus.request("prices.quote", 21) == 42
        retry_and_replay(bus, handler)
        assert bus.status().ready, bus.status()


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_a_program_works_with_the_released_mosquitto_acl(launch, version):
    topics = ("orders/#", "news/#", "prices/#", "$eventbus/#", "eventbus-queue/#")
    acl = "\n".join(["user shop", *(f"topic readwrite {topic}" for topic in topics)])
    url = launch(Mosquitto(users={"shop": "secret"}, acl=acl)).url
    login = {"username": "shop", "password": "secret", "client_id": "worker-1"}
    bus, handler = Bus(Broker(url, mqtt_version=version, **login), name="shop"), Handler()
    bus.subscribe("orders.#", handler, group="billing", retry=RETRY)
    bus.subscribe(Queue("jobs"), handler)
    bus.subscribe("news.*", handler)
    bus.subscribe("prices.quote", lambda event: event.data * 2)
    with bus:
        bus.wait_ready(PATIENCE)
        bus.publish(Queue("jobs"), "job")
        bus.publish("news.today", "transient")
        handler.wait_for(("job", 1), ("transient", 1))
        if version == "5":
            assert bus.request("prices.quote", 21) == 42
        retry_and_replay(bus, handler)
        assert bus.status().ready, bus.status()

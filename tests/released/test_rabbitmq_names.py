"""What an operator and other clients see on RabbitMQ."""

import re
import time

import pika
import pytest

from eventbus import Address, Broker, Bus, Connector, Exchange, Forwarder, Group, Queue, Retry
from tests.released.helpers import PATIENCE, Like, assert_includes, fail, ignore
from tests.support import wait_until

PRIVATE = r"eventbus\.shop\.[0-9a-f]{32}"
CLASSIC, QUORUM = {"x-queue-type": "classic"}, {"x-queue-type": "quorum"}
AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


# Arguments are compared whole, since RabbitMQ refuses a declaration that differs.
QUEUES = {
    "classic": {
        "billing": CLASSIC,
        "billing.dead": CLASSIC,
        "billing.retry.4000ms": CLASSIC | dead_letters_to("billing"),
        "jobs": CLASSIC,
        "jobs.dead": CLASSIC,
        "limited": CLASSIC
        | {"x-max-length": 10, "x-max-length-bytes": 1000}
        | dead_letters_to("limited.dead"),
        "limited.dead": CLASSIC,
        "latest": CLASSIC | {"x-max-length": 10},
        "shop.news.*": CLASSIC,
        "tuned": CLASSIC | {"x-message-ttl": 60_000},
    },
    "quorum": {
        "billing": QUORUM | dead_letters_to("billing.dead") | AT_LEAST_ONCE,
        "billing.dead": QUORUM | NO_DELIVERY_LIMIT,
        "billing.retry.4000ms": QUORUM | dead_letters_to("billing") | AT_LEAST_ONCE,
        "jobs": QUORUM | dead_letters_to("jobs.dead") | AT_LEAST_ONCE,
        "jobs.dead": QUORUM | NO_DELIVERY_LIMIT,
        "limited": QUORUM
        | {"x-max-length": 10, "x-max-length-bytes": 1000}
        | dead_letters_to("limited.dead"),
        "limited.dead": QUORUM | NO_DELIVERY_LIMIT,
        "latest": QUORUM | {"x-max-length": 10} | NO_DELIVERY_LIMIT,
        "shop.news.*": QUORUM | dead_letters_to("shop.news.*.dead") | AT_LEAST_ONCE,
        "tuned": QUORUM | {"x-message-ttl": 60_000} | dead_letters_to("tuned.dead") | AT_LEAST_ONCE,
    },
}

EVENT = {"id": "one", "correlation_id": "cart", "headers": {"shop": "north", "count": 3}}
MESSAGE = {
    "body": b'{"id":7}',
    "message_id": "one",
    "correlation_id": "cart",
    "content_type": "application/json",
    "delivery_mode": 2,
    "headers": {"shop": "north", "count": 3},
}


def fetch(channel, queue):
    """The next message of a queue, with its properties and its route, as one dictionary."""
    got = wait_until(lambda: (got := channel.basic_get(queue, auto_ack=True))[0] and got, PATIENCE)
    method, properties, body = got
    return vars(properties) | {"route": (method.exchange, method.routing_key), "body": body}


def named(pattern, rows):
    return [row for name, row in rows.items() if re.fullmatch(pattern, name)]


def bindings(vhost):
    return [
        (row["source_name"], row["routing_key"], row["arguments"], row["destination_name"])
        for row in vhost.bindings()
    ]


@pytest.mark.parametrize("queue_type", QUEUES)
def test_groups_and_queues(vhost4, queue_type):
    bus = Bus(Broker(vhost4.url, queue_type=queue_type), name="shop")
    bus.subscribe(["orders.#", "shops/+/open"], ignore, group="billing", retry=Retry(2, delay=4))
    bus.subscribe(Queue("jobs"), ignore)
    bus.declare(Group("limited", "orders.*", limit=10, max_bytes=1000))
    bus.subscribe("prices.*", ignore, group="latest", limit=10, overflow="drop_oldest")
    bus.subscribe("news.*", ignore, persist=True)
    bus.declare(Queue("tuned", arguments={"x-message-ttl": 60_000}))
    bus.subscribe(Exchange("logs", "direct", "error"), ignore, group="errors")
    with bus:
        bus.wait_ready(PATIENCE)
        bus.subscribe("double", lambda event: event.data * 2)
        assert bus.request("double", 21) == 42
        (replies,) = named(r"eventbus\.shop\.replies\..+", vhost4.queues())

    assert replies["arguments"] == {"x-queue-type": queue_type, "x-expires": 120_000}
    assert replies["durable"] and not replies["exclusive"]
    queues, expected = vhost4.queues(), QUEUES[queue_type]
    assert {name: queues[name]["arguments"] for name in expected if name in queues} == expected
    lasting = {"durable": True, "auto_delete": False}
    assert_includes(queues, dict.fromkeys(expected, lasting))
    exchanges = vhost4.exchanges()
    assert_includes(
        exchanges, {"events": lasting | {"type": "topic"}, "logs": lasting | {"type": "direct"}}
    )
    assert exchanges["events"]["arguments"] == exchanges["logs"]["arguments"] == {}
    found = bindings(vhost4)
    for binding in [
        ("events", "orders.#", {}, "billing"),
        ("events", "shops.*.open", {}, "billing"),
        ("events", "orders.*", {}, "limited"),
        ("events", "news.*", {}, "shop.news.*"),
        ("logs", "error", {}, "errors"),
    ]:
        assert binding in found


@pytest.mark.parametrize(
    ("delay", "queue"),
    [
        (0.5, "500ms"),
        (0.6, "750ms"),
        (1, "1000ms"),
        (1.2, "1500ms"),
        (5, "6000ms"),
        (60, "64000ms"),
        (300, "384000ms"),
        (30 * 86_400, "3145728000ms"),
    ],
)
def test_a_delay_rounds_up_to_a_fixed_retry_queue(absent_broker, delay, queue):
    bus = Bus(absent_broker)
    bus.subscribe("orders.#", ignore, group="billing", retry=Retry(2, delay, max_delay=delay))
    assert f"billing.retry.{queue}" in [row["name"] for row in bus.topology()["queues"]]


def test_transient_queues_and_the_canary(vhost4):
    with Bus(vhost4.url, name="shop") as bus:
        bus.subscribe("news.*", ignore, limit=10, overflow="dead_letter").wait_ready(PATIENCE)
        (name,) = [queue for _, key, _, queue in bindings(vhost4) if key == "news.*"]
        assert name == Like(PRIVATE)
        limited = {"x-max-length": 10} | dead_letters_to(f"{name}.overflow")
        private = {"exclusive": True, "durable": False}
        assert_includes(
            vhost4.queues(), {name: private | {"arguments": limited}, f"{name}.overflow": private}
        )

        canary = "eventbus.canary.events"
        wait_until(lambda: (canary, "", {}, "events") in bindings(vhost4), PATIENCE)
        assert_includes(
            vhost4.exchanges()[canary], {"type": "fanout", "auto_delete": True, "durable": True}
        )


def test_the_lock_of_a_keyed_group(vhost4):
    with Bus(vhost4.url, name="shop") as bus:
        bus.subscribe("orders.#", ignore, group="billing", key=lambda event: event.topic)
        bus.wait_ready(PATIENCE)
        locks = named(PRIVATE, vhost4.queues())
    assert (True, 0) in [(row["exclusive"], row["consumers"]) for row in locks]


def test_connection_names(vhost4):
    name = vhost4.name  # The broker's log is shared, and this name is the test's own.
    with Bus(vhost4.url, name=name) as bus:
        bus.subscribe("orders.#", ignore, group="billing")
        bus.publish("orders.created").wait(PATIENCE)
        names = {row["client_properties"]["connection_name"] for row in vhost4.connections()}
        assert {f"{name} (publish)", f"{name} (consume)"} <= names
        bus.dead_letters("billing")
    wait_until(lambda: f"{name} (errand)" in vhost4.broker.log(), PATIENCE)


def test_an_event(vhost4, channel):
    with Bus(vhost4.url) as bus:
        bus.declare(Group("audit", "#"))
        bus.publish("orders.created", {"id": 7}, ttl=600, **EVENT)
        bus.publish("devices/10.0.0.1/up", "on", persist=False, headers={"CC": "a", "BCC": "b"})
        bus.publish(Queue("jobs"), {"id": 7}, **EVENT)

        message = fetch(channel, "audit")
        assert_includes(message, MESSAGE | {"route": ("events", "orders.created")})
        assert message["timestamp"] == pytest.approx(time.time(), abs=120)
        assert 480_000 < int(message["expiration"]) <= 600_000
        assert_includes(
            fetch(channel, "audit"),
            {
                "route": ("events", "devices.10%2E0%2E0%2E1.up"),
                "delivery_mode": 1,
                "message_id": Like("[0-9a-f]{32}"),
                "headers": {"eventbus-cc": "a", "eventbus-bcc": "b"},
            },
        )
        bus.flush(PATIENCE)
        assert_includes(fetch(channel, "jobs"), MESSAGE | {"route": ("", "jobs")})


def test_a_retry(vhost4, channel):
    with Bus(vhost4.url) as bus:
        bus.subscribe("orders.#", fail, group="billing", retry=Retry(2, delay=60))
        bus.publish("orders.created", {"id": 7}, ttl=600, **EVENT).wait(PATIENCE)
        message = fetch(channel, "billing.retry.64000ms")
    assert_includes(message, MESSAGE | {"route": ("", "billing.retry.64000ms")})
    assert_includes(message["headers"], {"eventbus-topic": "orders.created", "eventbus-attempt": 2})
    assert 59_000 < int(message["expiration"]) <= 72_000
    assert 400_000 < message["headers"]["eventbus-ttl"] <= 600_000


def test_a_dead_letter(vhost4, channel):
    with Bus(vhost4.url) as bus:
        bus.subscribe("orders.#", fail, group="billing", retry=Retry(2, delay=0))
        bus.publish("orders.created", {"id": 7}, ttl=600, **EVENT).wait(PATIENCE)
        message = fetch(channel, "billing.dead")
    assert_includes(message, MESSAGE | {"route": ("", "billing.dead"), "expiration": None})
    assert_includes(
        message["headers"],
        {
            "eventbus-topic": "orders.created",
            "eventbus-dead-group": "billing",
            "eventbus-dead-reason": "failed",
            "eventbus-dead-error": Like("RuntimeError: no good.*"),
            "eventbus-dead-attempts": 2,
        },
    )


@pytest.mark.parametrize(("name", "group"), [("edge", "edge.watch"), (None, "eventbus.watch")])
def test_forwarded_copies_and_the_group_of_a_forwarder(vhost4, channel, name, group):
    east = Connector("east", vhost4.url, [Address("all", "#")])
    ship = Forwarder("ship", Queue("outgoing"), Queue("east/jobs"), "out")
    watch = Forwarder("watch", Queue("prices"), "east/prices.#", "in")
    channel.queue_declare("jobs", durable=True)
    with Bus(name=name, connectors=[east], forwarders=[ship, watch]) as bus:
        bus.wait_ready(PATIENCE)
        bus.publish(Queue("outgoing"), {"id": 7}, **EVENT)
        message = fetch(channel, "jobs")
        assert_includes(message, MESSAGE)
        assert message["headers"]["eventbus-path"] == Like("ship@[0-9a-f]{8}")

        bus.publish(Queue("outgoing"), headers={"eventbus-path": "far@00000000"})
        path = fetch(channel, "jobs")["headers"]["eventbus-path"]
        assert path == f"far@00000000,{message['headers']['eventbus-path']}"
    assert ("events", "prices.#", {}, group) in bindings(vhost4)


def test_requests_and_replies(vhost4, channel):
    channel.queue_declare("back", durable=True)
    with Bus(vhost4.url, name="shop") as bus:
        bus.subscribe("double", lambda event: event.data * 2).wait_ready(PATIENCE)
        for body in (b"21", b"null"):
            properties = pika.BasicProperties(reply_to="back", correlation_id=body.decode())
            channel.basic_publish("events", "double", body, properties)
        answer = {"body": b"42", "correlation_id": "21", "content_type": "application/json"}
        assert_includes(fetch(channel, "back"), answer)
        error = {"correlation_id": "null", "headers": {"eventbus-error": Like(".*TypeError.*")}}
        assert_includes(fetch(channel, "back"), error)

        bus.declare(Group("audit", "double"))
        assert bus.request("double", 4) == 8
        assert_includes(
            fetch(channel, "audit"),
            {"reply_to": Like(r"eventbus\.shop\.replies\..+"), "correlation_id": Like(".+")},
        )

"""A retry, a dead letter, a replay, a store and a forwarder keep what another client sent."""

import dataclasses
import datetime
import decimal
import uuid

import msgspec
import pika
import proton
import pytest
from proton.utils import BlockingConnection

from eventbus import Address, Bus, Connector, Event, Forwarder, Queue, Retry
from tests.amqp.helpers import as_user, dead_letters, fail, fetch, listen
from tests.amqp1.helpers import TIMEOUT, as_amqp1
from tests.mqtt.helpers import MosquittoSub, mosquitto_pub
from tests.support import Mosquitto, wait_until

WHEN = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
TYPED = {"when": WHEN, "price": decimal.Decimal("1.25"), "lines": [{"due": WHEN}], "n": 1}
SHOP = {
    "priority": 9,
    "type": "OrderPlaced",
    "app_id": "shop",
    "cluster_id": "eu",
    "user_id": "guest",
    "timestamp": 1_700_000_000_123,
    "content_type": "text/plain",
    "message_id": "one",
}


def send_as_the_shop(channel, queue, **changes):
    channel.basic_publish("", queue, b"hi", pika.BasicProperties(**SHOP | changes, headers=TYPED))


def assert_as_the_shop_sent_it(got, **changes):
    assert {name: getattr(got, name) for name in SHOP} == SHOP | changes
    assert {name: got.headers[name] for name in TYPED} == TYPED


@pytest.fixture
def through(tmp_path, request):
    """Forward from one remote address to another, by a queue of the kind that is asked for."""

    def through(place, remote, source, target):
        if place in ("memory", "store"):
            options = {"store": tmp_path / "events.db"} if place == "store" else {}
        elif place == "mqtt":
            options = {"broker": request.getfixturevalue("mosquitto").url}
        else:
            options = {"broker": request.getfixturevalue("vhost3").url}
        east, between = Connector("east", remote, [Address("all", "#")]), Queue("between")
        both = [Forwarder("in", between, source, "in"), Forwarder("out", between, target, "out")]
        # Asked for last, so that the bus stops before its broker goes.
        start = request.getfixturevalue("start")
        return start(Bus(name="bridge", connectors=[east], forwarders=both, **options))

    return through


def remote(name):
    return Queue(f"east/{name}", declare=False)


def test_a_retry_a_dead_letter_and_a_replay_keep_every_property(vhost, start, peer):
    bus, channel, seen = start(vhost.url), peer(vhost.url), []

    def handle(event):
        seen.append((event.priority, event.type, event.headers.keys() == TYPED.keys()))
        fail(event)

    with bus.subscribe(Queue("jobs"), handle, retry=Retry(2, delay=1.1)) as subscription:
        subscription.wait_ready(TIMEOUT)
        send_as_the_shop(channel, "jobs")
        (letter,) = dead_letters(bus, "jobs", 1)
    assert seen == [(9, "OrderPlaced", True)] * 2
    assert (letter.event.priority, letter.event.type) == (9, "OrderPlaced")
    assert bus.replay("jobs") == 1
    assert_as_the_shop_sent_it(fetch(channel, "jobs")[1])


def test_a_copy_leaves_out_the_user_id_of_another_login(vhost4, start, peer):
    vhost4.broker.add_user("shop", "secret")
    vhost4.grant("shop")
    bus, channel = start(vhost4.url), peer(as_user(vhost4, "shop", "secret"))
    with bus.subscribe(Queue("jobs"), fail) as subscription:
        subscription.wait_ready(TIMEOUT)
        send_as_the_shop(channel, "jobs", user_id="shop")
        dead_letters(bus, "jobs", 1)
    assert bus.replay("jobs") == 1
    assert_as_the_shop_sent_it(fetch(channel, "jobs")[1], user_id=None)


@pytest.mark.parametrize("place", ["memory", "store", "rabbitmq", "mqtt"])
def test_forwarders_keep_every_property_of_amqp_0_9_1(site, through, place):
    site.provision("done")
    through(place, site.vhost.url, remote("jobs"), remote("done"))
    send_as_the_shop(site.channel, "jobs")
    user_id = None if place == "mqtt" else "guest"
    assert_as_the_shop_sent_it(site.fetch("done")[1], user_id=user_id)


def test_headers_that_claim_a_user_id_or_bad_bytes_are_not_obeyed(site, through):
    site.provision("done")
    through("store", site.vhost.url, remote("jobs"), remote("done"))
    native = msgspec.msgpack.encode(["amqp", {"n": b"?junk"}, None, None])
    headers = {"n": 1, "eventbus-user-id": "guest", "eventbus-native": native}
    site.channel.basic_publish("", "jobs", b"", pika.BasicProperties(headers=headers))
    got = site.fetch("done")[1]
    assert (got.user_id, got.headers["n"]) == (None, 1)


def bare(message):
    """All of a bare message but its destination, with the types of its values."""
    names = "id correlation_id subject reply_to group_id group_sequence reply_to_group_id body"
    fields = {name: getattr(message, name) for name in names.split()} | message.properties
    fields |= {name: bytes(one) for name, one in fields.items() if isinstance(one, memoryview)}
    return {name: (type(value), value) for name, value in fields.items()}


def order(body):
    typed = {"when": proton.timestamp(1_700_000_000_123), "small": proton.short(7)}
    return proton.Message(
        body,
        id=7,
        correlation_id=b"\xff\0",
        subject="OrderPlaced",
        reply_to="/queues/back",
        group_id="cart-1",
        group_sequence=3,
        reply_to_group_id="replies",
        priority=9,
        durable=True,
        properties={**typed, "x-cart": uuid.UUID(int=1), "text": "é"},
        annotations={proton.symbol("x-opt-jms-msg-type"): proton.byte(2)},
    )


def exchange(client, source, target, messages):
    """Send messages to one address, and return those that then come from another."""
    try:
        sender, receiver = client.create_sender(source), client.create_receiver(target)
        for message in messages:
            sender.send(message)
        return [receiver.receive(TIMEOUT) for _ in messages]
    finally:
        client.close()


def assert_unchanged(sent, got):
    assert list(map(bare, got)) == list(map(bare, sent))
    assert {one.priority for one in got} == {9}
    assert {type(one.annotations["x-opt-jms-msg-type"]) for one in got} == {proton.byte}


BODIES = [{"id": 7, "lines": [1, 2]}, "é text", ["a", 1], b"binary value", 7]


@pytest.mark.parametrize("place", ["memory", "store", "rabbitmq", "mqtt"])
def test_forwarders_leave_a_bare_message_of_amqp_1_unchanged(proton_broker, through, place):
    through(place, proton_broker.url, remote("jobs"), remote("done"))
    client = BlockingConnection(f"{proton_broker.host}:{proton_broker.port}", timeout=TIMEOUT)
    sent = list(map(order, [*BODIES, None]))
    assert_unchanged(sent, exchange(client, "jobs", "done", sent))


def test_forwarders_leave_it_unchanged_on_rabbitmq_too(site, through):
    site.provision("done")
    through("store", as_amqp1(site.vhost.url), remote("jobs"), remote("done"))
    broker, sent = site.vhost.broker, list(map(order, BODIES))
    client = BlockingConnection(
        f"amqp://guest:guest@{broker.host}:{broker.port}",
        timeout=TIMEOUT,
        virtual_host=f"vhost:{site.vhost.name}",
        allow_insecure_mechs=True,
    )
    assert_unchanged(sent, exchange(client, "/queues/jobs", "/queues/done", sent))


def test_a_loop_is_seen_although_the_path_is_outside_the_bare_message(proton_broker, through):
    bus = through("memory", proton_broker.url, remote("jobs"), remote("done"))
    address = f"{proton_broker.host}:{proton_broker.port}"
    (copy,) = exchange(BlockingConnection(address, timeout=TIMEOUT), "jobs", "done", [order("a")])
    client = BlockingConnection(address, timeout=TIMEOUT)
    client.create_sender("jobs").send(copy)
    client.close()
    wait_until(lambda: bus.status().forwarders["in"].counters["looped"] == 1, TIMEOUT)


def test_a_handler_sees_a_subject_as_the_type_and_no_reserved_header(proton_broker, start):
    inbox = listen(start(proton_broker.url), Queue("jobs"))
    client = BlockingConnection(f"{proton_broker.host}:{proton_broker.port}", timeout=TIMEOUT)
    client.create_sender("jobs").send(order("text"))
    client.close()
    (event,) = inbox.wait(1)
    assert (event.priority, event.type, event.id) == (9, "OrderPlaced", "7")
    assert not [name for name in event.headers if "eventbus" in name]


@pytest.mark.parametrize("place", ["store", "rabbitmq"])
def test_forwarders_keep_what_only_mqtt_5_has(launch, through, place):
    broker = launch(Mosquitto())
    through(place, broker.url, "east/in", "east/out")
    theirs = MosquittoSub(broker, "out")
    tags = [part for tag in "ab" for part in ("-D", "publish", "user-property", "tag", tag)]
    text = ["-D", "publish", "payload-format-indicator", "1"]
    mosquitto_pub(broker, "in", "-q", "1", "-m", "hi", *tags, *text)
    (line,) = theirs.read(1, "%F %P")
    assert line.startswith("1 ") and "tag:a tag:b" in line and "native" not in line


@dataclasses.dataclass
class Order:
    id: int
    lines: list[int]
    cart: uuid.UUID
    due: datetime.datetime
    notes: dict


def test_a_typed_handler_is_given_an_amqp_1_map_as_its_type(proton_broker, start, tmp_path):
    bus, orders = start(proton_broker.url, store=tmp_path / "events.db"), []

    def handle(event: Event[Order]):
        orders.append(event.data)

    bus.subscribe(Queue("jobs"), handle).wait_ready(TIMEOUT)
    client = BlockingConnection(f"{proton_broker.host}:{proton_broker.port}", timeout=TIMEOUT)
    sender = client.create_sender("jobs")
    cart, due, notes = uuid.UUID(int=1), proton.timestamp(WHEN.timestamp() * 1000), {1: [2], 3: []}
    whole = {"id": 7, "lines": [1, 2], "cart": cart, "due": due, "notes": notes}
    for body in (whole, {"id": 8}):
        sender.send(order(body))
    client.close()
    assert "missing required field `lines`" in dead_letters(bus, "jobs", 1)[0].error
    assert orders == [Order(7, [1, 2], cart, WHEN, notes)]

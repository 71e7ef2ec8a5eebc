import time

import pika
import proton
import pytest
from proton.utils import BlockingConnection

from eventbus import Unroutable
from tests.amqp1.helpers import JOBS, TIMEOUT, listen
from tests.support import wait_until

BODY = b"\x00\x53\x77\xff not AMQP"
FLAT = {"text": "é", "long": "t" * 300, "int": -7, "yes": True, "none": None, "x-tenant": "acme"}


def test_pika_reads_what_the_bus_sends(site, start):
    site.provision("audit", "orders.#")
    headers = {**FLAT, "list": [1, "a"], "x-cc": ["jobs"]}
    options = {"id": "one", "correlation_id": "cart", "content_type": "image/png", "ttl": 600}
    start(site.url).publish("orders.created", BODY, headers=headers, **options).wait(TIMEOUT)
    method, got, body = site.fetch("audit")
    assert (method.routing_key, body, got.delivery_mode) == ("orders.created", BODY, 2)
    assert (got.message_id, got.correlation_id, got.content_type) == ("one", "cart", "image/png")
    assert got.headers == headers
    assert got.timestamp == pytest.approx(time.time(), abs=60)
    assert 500_000 < int(got.expiration) <= 600_000
    assert site.waiting("jobs") == 0


def test_the_bus_reads_what_pika_sends(site, start):
    inbox = listen(start(site.url), "orders.#")
    id_ = "urn:uuid:123e4567-e89b-12d3-a456-426614174000"
    properties = pika.BasicProperties(
        "image/png",
        headers=FLAT,
        message_id=id_,
        correlation_id="cart",
        reply_to="back",
        timestamp=1_700_000_000,
        expiration="600000",
    )
    site.channel.basic_publish("events", "orders.created", BODY, properties)
    site.channel.basic_publish("events", "orders.bare", b"")
    assert inbox.wait(2) == [BODY, b""]
    full, bare = inbox
    assert (full.topic, full.id, full.correlation_id) == ("orders.created", id_, "cart")
    assert (full.content_type, full.reply_to, full.time) == ("image/png", "back", 1_700_000_000)
    assert (dict(full.headers), full.redelivered) == (FLAT, False)
    assert (bare.id, bare.content_type, bare.time, dict(bare.headers)) == (None, None, None, {})


@pytest.mark.parametrize("sender", ["0-9-1", "1.0"])
def test_events_and_requests_cross_between_the_two_amqp_transports(site, start, sender):
    buses = [start(site.vhost.url), start(site.url)]
    one, other = buses if sender == "0-9-1" else reversed(buses)
    inbox, headers = listen(other, "orders.#"), {**FLAT, "CC": "boss", "x-list": (1, 2)}
    receipt = one.publish("orders.created", {"id": 7}, headers=headers)
    assert inbox.wait() == [{"id": 7}]
    assert (inbox[0].id, dict(inbox[0].headers)) == (receipt.id, headers)
    other.subscribe("double", lambda event: event.data * 2).wait_ready(TIMEOUT)
    assert one.request("double", 21, timeout=TIMEOUT) == 42
    with pytest.raises(Unroutable):
        one.request("nobody", timeout=TIMEOUT)


def test_a_proton_client_and_the_bus_read_each_other(proton_broker, start):
    bus = start(proton_broker.url)
    client = BlockingConnection(f"{proton_broker.host}:{proton_broker.port}", timeout=TIMEOUT)
    try:
        bus.publish("out", BODY, id="one", headers=FLAT, ttl=600).wait(TIMEOUT)
        got = client.create_receiver("out").receive(TIMEOUT)
        assert (bytes(got.body), got.id, got.properties, got.durable) == (BODY, "one", FLAT, True)
        assert 500 < got.ttl <= 600
        inbox = listen(bus, JOBS)
        client.create_sender("jobs").send(proton.Message('{"a": 1}', id=7, properties={"n": 1}))
        assert inbox.wait() == [{"a": 1}]
        assert (inbox[0].topic, inbox[0].id, dict(inbox[0].headers)) == ("jobs", "7", {"n": 1})
    finally:
        client.close()


def test_a_message_that_cannot_be_read_is_a_dead_letter_and_the_next_arrives(site, start):
    bus, deep = start(site.url), 1
    inbox = listen(bus, "orders.#")
    for _ in range(20):
        deep = [deep]
    site.channel.basic_publish(
        "events", "orders", BODY, pika.BasicProperties(headers={"x-a": deep})
    )
    site.channel.basic_publish("events", "orders", b"1")
    assert inbox.wait() == [1]
    (letter,) = wait_until(lambda: bus.dead_letters(inbox.subscription.name), TIMEOUT)
    assert letter.reason == "undecodable" and "nested" in letter.error
    assert letter.event.body == BODY

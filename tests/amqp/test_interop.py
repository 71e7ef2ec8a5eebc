"""Events, requests and junk, to and from pika."""

import gzip
import json
import pickle
import threading
import time

import pika
import pytest

from eventbus import Bus, Queue, Retry
from tests.amqp.helpers import dead_letters, fetch, listen
from tests.support import wait_until

Properties = pika.BasicProperties


def test_pika_reads_plain_bodies_and_properties(vhost, start, peer):
    bus, other = start(vhost.url), peer(vhost.url)
    other.exchange_declare("events", "topic", durable=True)
    other.queue_declare("theirs", durable=True)
    other.queue_bind("theirs", "events", "#")
    headers = {"n": 1, "more": {"list": [True, None, "é"]}}
    bus.publish("a.b", {"id": 7}, id="i", correlation_id="c", headers=headers, ttl=60)
    bus.publish("a.b", b"raw", persist=False)

    method, found, body = fetch(other, "theirs")
    assert (method.routing_key, json.loads(body)) == ("a.b", {"id": 7})
    assert (found.content_type, found.delivery_mode) == ("application/json", 2)
    assert (found.message_id, found.correlation_id, found.headers) == ("i", "c", headers)
    assert 30_000 < int(found.expiration) <= 60_000
    assert found.timestamp == pytest.approx(time.time(), abs=30)
    _, found, body = fetch(other, "theirs")
    assert (body, found.delivery_mode, found.headers, found.expiration) == (b"raw", 1, None, None)


def test_the_bus_reads_what_pika_sends_or_leaves_out(vhost, start, peer):
    inbox, other = listen(start(vhost.url), "#"), peer(vhost.url)
    full = Properties(
        "application/json", headers={"a": [1]}, message_id="i", timestamp=1_700_000_000, priority=3
    )
    other.basic_publish("events", "a.b", b'{"id": 7}', full)
    (first,) = inbox.wait(1)
    # "Now or never" is never, if it meets the moment in which the consumer's window changes.
    now = Properties(expiration="0")
    wait_until(lambda: other.basic_publish("events", "c", b"\xff", now) or len(inbox) > 1)
    second = inbox[1]
    assert (first.topic, first.data, first.id) == ("a.b", {"id": 7}, "i")
    assert (first.time, dict(first.headers)) == (1_700_000_000, {"a": (1,)})
    assert (second.data, second.id, second.time, second.content_type) == (b"\xff", None, None, None)


def test_a_plain_queue_can_be_declared_by_either_side_first(vhost, start, peer):
    bus, other = start(vhost.url), peer(vhost.url)
    other.queue_declare("theirs", durable=True)
    inboxes = [listen(bus, Queue("theirs")), listen(bus, Queue("ours"))]
    other.queue_declare("ours", durable=True)
    other.basic_publish("", "theirs", b"1")
    other.basic_publish("", "ours", b"2")
    assert [inbox.wait(1).data for inbox in inboxes] == [[1], [2]]


def test_foreign_bodies_are_dead_letters_with_their_bytes(vhost4, start, peer):
    bus, other = start(vhost4.url), peer(vhost4.url)
    inbox = listen(bus, "a", group="g")
    foreign = [
        (b"{not json", Properties("application/json")),
        (pickle.dumps([1]), Properties("application/x-python-serialize")),
        (gzip.compress(b"[1]"), Properties("application/json", content_encoding="gzip")),
    ]
    for body, properties in foreign:
        other.basic_publish("events", "a", body, properties)
    found = [(letter.reason, letter.event.body) for letter in dead_letters(bus, "g", 3)]
    assert found == [("undecodable", body) for body, _ in foreign]
    assert not len(inbox)


def test_broken_properties_cost_neither_the_connection_nor_the_body(vhost, proxy, start, peer):
    link = proxy(vhost.url)
    bus, other = start(link.url), peer(vhost.url)
    inbox = listen(bus, "#", group="g")
    deep = {}
    for _ in range(30):
        deep = {"in": deep}
    broken = [
        ("a", Properties(message_id=b"\xff\xfe")),
        (b"\xff", Properties()),
        ("a", Properties(headers=deep)),
        ("a", Properties(headers={b"\xff": 1})),
        ("a", Properties(headers={"big": "x" * 130_000})),
    ]
    for number, (key, properties) in enumerate(broken):
        other.basic_publish("events", key, b"%d" % number, properties)
    other.basic_publish("events", "a", b'"next"', Properties(timestamp=1_700_000_000_000))
    assert (inbox.wait(1).data, inbox[0].time) == (["next"], 1_700_000_000)
    found = [(letter.reason, letter.event.body) for letter in dead_letters(bus, "g", 5)]
    assert found == [("undecodable", b"%d" % number) for number in range(5)]
    assert wait_until(lambda: link.connections == 2) and bus.status().ready


def test_a_cc_header_never_routes_a_retry_elsewhere(vhost4, start, peer):
    bus, other, seen = start(vhost4.url), peer(vhost4.url), []

    def handle(event):
        seen.append(dict(event.headers))
        assert event.attempt == 2

    other.queue_declare("bystander", durable=True)
    bus.subscribe("a", handle, group="g", retry=Retry(2, delay=0.5)).wait_ready(10)
    other.basic_publish("events", "a", b"1", Properties(headers={"CC": ["bystander"]}))
    wait_until(lambda: len(seen) == 2)
    assert seen == [{"CC": ("bystander",)}] * 2
    assert vhost4.queues()["bystander"]["messages"] == 0


def answer(channel, request, body):
    properties = Properties(correlation_id=request.correlation_id)
    channel.basic_publish("", request.reply_to, body, properties)


def ask(bus, answers):
    def run():
        answers.append(bus.request(Queue("rpc", declare=False), 20, timeout=20))

    threading.Thread(target=run, daemon=True).start()


def test_a_pika_server_answers_requests(vhost, start, peer):
    bus, server, answers = start(vhost.url), peer(vhost.url), []
    server.queue_declare("rpc", durable=True)
    ask(bus, answers)
    _, request, body = fetch(server, "rpc")
    answer(server, request, b"%d" % (int(body) + 1))
    assert wait_until(lambda: answers) == [21]
    bus.stop()
    assert list(vhost.queues()) == ["rpc"]


@pytest.mark.parametrize("held", [False, True], ids=["away", "old consumer lingers"])
def test_an_answer_survives_a_reconnect(vhost4, proxy, start, peer, held):
    link, server, answers = proxy(vhost4.url), peer(vhost4.url), []
    bus = start(link.url)
    server.queue_declare("rpc", durable=True)
    ask(bus, answers)
    _, request, _ = fetch(server, "rpc")
    link.refuse()
    link.cut(keep_server_side=held)
    if held:
        link.accept()
        wait_until(lambda: len(vhost4.consumers()) == 2)
    answer(server, request, b"21")
    link.accept()
    assert wait_until(lambda: answers, 5) == [21]


@pytest.mark.parametrize("direct", [False, True], ids=["own queue", "direct reply-to"])
def test_a_pika_client_gets_answers(vhost, start, peer, direct):
    bus, client, answers = Bus(vhost.url), peer(vhost.url), []
    bus.subscribe("add", lambda event: event.data + 1)
    start(bus)
    queue = (
        "amq.rabbitmq.reply-to" if direct else client.queue_declare("", exclusive=True).method.queue
    )
    client.basic_consume(queue, lambda *reply: answers.append(reply[2:]), auto_ack=True)
    client.basic_publish("events", "add", b"20", Properties(reply_to=queue, correlation_id="c"))
    ((found, body),) = wait_until(lambda: client.connection.process_data_events(0.05) or answers)
    assert (found.correlation_id, body, found.headers) == ("c", b"21", None)

"""Deleting queues, and listing, replaying and discarding dead letters: what each guarantees."""

import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest
from pika.spec import Connection

from eventbus import Broker, Bus, Group, NotReady
from tests.amqp.helpers import as_user, fetch
from tests.support import wait_until

Properties = pika.BasicProperties


@pytest.fixture
def other(vhost4, peer):
    """Another client, which has declared the queues of the group `g`."""
    channel = peer(vhost4.url)
    for name in ("g", "g.dead"):
        channel.queue_declare(name, durable=True)
    return channel


def listed(bus):
    return [letter.event.body for letter in bus.dead_letters("g", 1000)]


def test_a_replayed_copy_has_the_properties_headers_and_bytes_of_its_letter(vhost4, start, other):
    bus, packed = start(vhost4.url), zlib.compress(b"[1]")
    headers = {
        "compression": "application/x-gzip",
        "bytes": b"valid UTF-8",
        "large": 2**40,
        "nested": {"list": [True, None, "é"]},
    }
    full = {
        "content_type": "application/x-python-serialize",
        "content_encoding": "latin-1",
        "correlation_id": "c",
        "reply_to": "r",
        "message_id": "i",
        "timestamp": 1_700_000_000,
    }
    other.basic_publish("", "g.dead", packed, Properties(headers=headers, **full))
    other.basic_publish("", "g.dead", b"")
    assert listed(bus) == [packed, b""]
    assert bus.replay("g") == 2
    added = {"eventbus-topic": "g.dead", "eventbus-attempt": 1}
    assert [fetch(other, "g")[1:] for _ in range(2)] == [
        (Properties(headers=headers | added, delivery_mode=2, **full), packed),
        (Properties(headers=added, delivery_mode=2), b""),
    ]


@pytest.mark.parametrize("action", ["replay", "discard"])
def test_letters_that_py_amqp_cannot_parse_are_listed_and_removed(vhost4, start, other, action):
    bus, deep = start(vhost4.url), {}
    for _ in range(30):
        deep = {"in": deep}

    class MillisecondHeader(Properties):
        def encode(self):
            table = b"\1tT" + (1_700_000_000_000).to_bytes(8)
            return [b"\x20\0" + len(table).to_bytes(4) + table]

    other.queue_bind("g.dead", "amq.fanout")
    broken = [
        ("a", Properties(message_id=b"\xff\xfe")),
        (b"\xff", Properties()),
        ("a", MillisecondHeader()),
        ("a", Properties(headers=deep)),
        ("a", Properties(headers={b"\xff": 1})),
    ]
    bodies = [b"%d" % number for number in range(len(broken))]
    for body, (key, properties) in zip(bodies, broken, strict=True):
        other.basic_publish("amq.fanout", key, body, properties)
    assert listed(bus) == bodies
    assert getattr(bus, action)("g") == len(bodies)
    assert listed(bus) == []
    if action == "replay":
        assert [fetch(other, "g")[2] for _ in bodies] == bodies


def test_a_letter_stays_unless_its_copy_is_confirmed(vhost4, start, other):
    bus, limit = start(vhost4.url), {"x-max-length": 2, "x-overflow": "reject-publish"}
    other.queue_delete("g")
    other.queue_declare("g", durable=True, arguments=limit)
    for body in (b"0", b"1", b"2", b"3"):
        other.basic_publish("", "g.dead", body)
    with pytest.raises(NotReady, match=r"Replay stopped after 2 events\. .* full or down"):
        bus.replay("g")
    assert listed(bus) == [b"2", b"3"]


def test_an_alarm_stops_a_replay_in_the_broker_s_words(vhost4, start, other):
    bus = start(vhost4.url)
    other.basic_publish("", "g.dead", b"0")
    vhost4.broker.memory_alarm()
    with pytest.raises(NotReady, match="blocked by an alarm on the broker: low on memory"):
        bus.replay("g")
    vhost4.broker.memory_alarm(False)
    wait_until(lambda: listed(bus) == [b"0"])


def test_no_operation_takes_a_round_trip_for_each_letter_or_queue(vhost4, proxy, start, other):
    link, count, round_trip = proxy(vhost4.url), 200, 0.1
    bus = start(link.url)
    for _ in range(count):
        other.basic_publish("", "g.dead", b"0")
    link.delay(round_trip / 2)

    def round_trips(operation, *arguments):
        began = time.monotonic()
        operation(*arguments)
        return (time.monotonic() - began) / round_trip

    assert round_trips(bus.dead_letters, "g", count) < count / 2
    assert round_trips(bus.replay, "g") < count / 2
    assert round_trips(bus.delete, Group("g", "a")) < 40  # It names 53 queues.


def delete_with_narrow_rights(vhost, start, peer, user):
    other = peer(vhost.url)
    for name in ("g", "g.dead", "g.retry.4000ms"):
        other.queue_declare(name, durable=True)
    vhost.broker.add_user(user, "pw")
    vhost.grant(user, configure="^(events|g|g.dead|g.retry.4000ms)$", write="^$", read="^$")
    broker = Broker(vhost.url.replace("guest:guest@", ""), username=user, password="pw")
    start(broker).delete(Group("g", "a"))


def test_delete_needs_rights_only_on_the_retry_queues_in_use(vhost, start, peer):
    delete_with_narrow_rights(vhost, start, peer, "narrow")
    assert not vhost.queues()


def test_delete_reads_a_refusal_that_is_cut_within_a_character(vhost3, start, peer):
    # A refusal ends with the user's name, and the broker cuts it at 255 bytes.
    delete_with_narrow_rights(vhost3, start, peer, "é" * 100)
    assert not vhost3.queues()


def test_a_forbidden_operation_changes_nothing_and_says_why(vhost4, start, other):
    other.basic_publish("", "g.dead", b"0")
    vhost4.broker.add_user("narrow", "pw")
    vhost4.grant("narrow", configure="^events$", write="^$", read="^g.dead$")
    bus = start(as_user(vhost4, "narrow", "pw"))
    with pytest.raises(NotReady, match=r"The broker refused it: ACCESS_REFUSED .* queue 'g'"):
        bus.delete(Group("g", "a"))
    with pytest.raises(NotReady, match=r"after 0 events\. The broker refused it: ACCESS_REFUSED"):
        bus.replay("g")
    assert listed(bus) == [b"0"]
    assert bus.discard("g") == 1


@pytest.fixture(params=["delete", "list"])
def stalled(request, vhost4, start, other):
    """Start an operation that the broker does not answer, as its queue's process is suspended."""
    queue = f'rabbit_misc:r(<<"{vhost4.name}">>, queue, <<"g.dead">>)'
    process = f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({queue})))"

    def stalled(broker):
        bus = start(broker, name="shop")
        vhost4.broker.eval(f"sys:suspend({process})")
        if request.param == "delete":
            outcome = pool.submit(bus.delete, Group("g", "a"))
        else:
            outcome = pool.submit(bus.dead_letters, "g")
        wait_until(lambda: has_begun() or outcome.done(), 10, vhost4.connections)
        return outcome

    def has_begun():
        """A delete looks for partitions on one connection, and then deletes on another."""
        channels = [
            row["channels"]
            for row in vhost4.connections()
            if row["client_properties"].get("connection_name") == "shop (errand)"
        ]
        return len(channels) == (2 if request.param == "delete" else 1) and any(channels)

    with ThreadPoolExecutor(1) as pool:
        yield stalled
        vhost4.broker.eval(f"sys:resume({process})")


def test_a_slow_broker_gets_heartbeats_until_the_timeout(vhost4, stalled, monkeypatch):
    for module in ("_connection", "_kombu"):
        monkeypatch.setattr(f"eventbus.transports.amqp.{module}.REPLY_TIMEOUT", 5)
    with pytest.raises(NotReady, match="did not answer within 5 s"):
        stalled(Broker(vhost4.url, heartbeat=1)).result(20)


def test_a_silent_broker_ends_an_operation(vhost4, proxy, stalled):
    link = proxy(vhost4.url)
    outcome = stalled(Broker(link.url, heartbeat=1))
    link.silence("down")
    with pytest.raises(NotReady, match="was silent for 2 s, two heartbeat periods"):
        outcome.result(20)


def test_a_cut_ends_an_operation(vhost4, proxy, stalled):
    link = proxy(vhost4.url)
    outcome = stalled(link.url)
    link.cut()
    with pytest.raises(NotReady, match="Lost the connection to"):
        outcome.result(20)


def method_frame(method):
    return pika.frame.Method(0, method).marshal()


@pytest.mark.parametrize("operation", ["delete", "dead_letters"])
@pytest.mark.parametrize(
    ("last_words", "error"),
    [
        (method_frame(Connection.Close(320, "repairs", 0, 0)), "closed the connection: repairs"),
        (b"", "Lost the connection to .*: the broker hung up"),
        (b"\1\0\1\xff\xff\xff\xffx", "broke the protocol: a frame has"),
    ],
    ids=["close", "end of stream", "enormous frame"],
)
def test_what_ends_the_connection_is_named(operation, last_words, error):
    login = [Connection.Start(server_properties={}), Connection.Tune(), Connection.OpenOk()]
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(10)
        bus = Bus(f"amqp://127.0.0.1:{server.getsockname()[1]}")
        outcome = pool.submit(getattr(bus, operation), Group("g", "a"))
        with server.accept()[0] as client:
            client.sendall(b"".join(map(method_frame, login)) + last_words)
            client.shutdown(socket.SHUT_WR)
            with pytest.raises(NotReady, match=error):
                outcome.result(20)

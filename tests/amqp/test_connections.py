"""Connecting, losing the link, and what an operator deletes."""

import contextlib
import logging
import socket
import threading
import time

import pytest

from eventbus import Broker, Bus, Exchange, Group, NotReady, Queue, Secret, Tls
from tests.amqp.helpers import Inbox, as_user, listen, says
from tests.support import Certificates, RabbitMQ, free_port, wait_until


def refusal(start, broker, words):
    bus = start(broker, ready=False)
    says(bus, words)
    with pytest.raises(NotReady, match=words) as caught:
        bus.wait_ready(0.01)
    return f"{caught.value!r} {bus.status()} {bus.status().as_dict()} {bus!r} {broker!r}"


def test_connections_carry_the_name_and_what_was_agreed(vhost, start):
    listen(start(Broker(vhost.url, heartbeat=7, max_frame_size=8192), name="shop"), "a")
    found = {
        (row["client_properties"]["connection_name"], row["timeout"], row["frame_max"])
        for row in vhost.connections()
    }
    assert found == {("shop (publish)", 7, 8192), ("shop (consume)", 7, 8192)}


def test_the_bus_waits_for_an_absent_broker(vhost4, proxy, start):
    link = proxy(vhost4.url)
    link.refuse()
    bus, inbox = start(link.url, ready=False), Inbox()
    bus.subscribe("a", inbox)
    bus.publish("a", 1)
    says(bus, "refused")
    assert not bus.status().ready
    link.accept()
    assert inbox.wait(1).data == [1]


def test_a_handler_may_run_for_five_heartbeats(vhost4, proxy, start):
    link = proxy(vhost4.url)
    bus, calls = start(Broker(link.url, heartbeat=1)), []
    bus.subscribe("a", lambda event: calls.append(threading.Event().wait(5)), group="g")
    bus.publish("a")
    wait_until(lambda: calls)
    bus.wait_idle(10)
    assert (len(calls), link.accepted) == (1, 2)


def test_silence_is_noticed_within_three_heartbeats(vhost4, proxy, start):
    link = proxy(vhost4.url)
    bus = start(Broker(link.url, heartbeat=1))
    inbox = listen(bus, "a")
    link.silence(new_links=False)
    wait_until(lambda: link.accepted == 4, 3)
    bus.wait_ready(10)
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]


def test_cuts_in_the_middle_of_reconnects_leave_every_subscription_receiving(vhost4, proxy, start):
    link = proxy(vhost4.url)
    bus = start(link.url)
    inboxes = [listen(bus, "a", group=group) for group in (None, None, "g", "h")]
    for count in (10, 600, 1200, 1800, 2200):
        accepted = link.accepted
        link.cut_twice(count)
        wait_until(lambda: link.accepted > accepted + 2, 15)  # noqa: B023
    wait_until(lambda: bus.status().ready and len(vhost4.consumers()) == 4, 20, bus.status)
    bus.publish("a", 1)
    assert [inbox.wait(1).data[0] for inbox in inboxes] == [1] * 4


def test_an_ack_never_reaches_a_later_channel(vhost4, proxy, start):
    link, logged = proxy(vhost4.url), len(vhost4.broker.log())
    bus, running, release = start(link.url), threading.Event(), threading.Event()
    bus.subscribe("a", lambda event: (running.set(), release.wait(20)), group="g")
    bus.publish("a").wait(10)
    assert running.wait(10)
    link.cut()
    wait_until(lambda: link.accepted >= 4 and bus.status().ready)
    release.set()
    wait_until(lambda: vhost4.queues()["g"]["messages"] == 0)
    assert "unknown delivery tag" not in vhost4.broker.log()[logged:]


@pytest.mark.parametrize("group", [None, "g"])
def test_a_deleted_queue_is_declared_again(vhost, start, group):
    bus = start(vhost.url)
    inbox = listen(bus, "a", group=group)
    (before,) = vhost.consumers()
    vhost.delete_queue(before["queue_name"])
    wait_until(lambda: vhost.consumers() and bus.status().ready)
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]


def test_queues_without_a_consumer_are_declared_again(vhost4, start):
    bus = start(vhost4.url)
    bus.declare(Group("audit", "#"), Queue("jobs", limit=5))
    bus.wait_ready(10)
    vhost4.delete_queue("audit")
    vhost4.delete_queue("jobs.dead")
    wait_until(lambda: {"audit", "jobs.dead"} <= vhost4.queues().keys() and vhost4.bindings())


def test_a_publish_to_a_deleted_exchange_reaches_this_bus_s_subscriptions(vhost, start):
    bus = start(vhost.url)
    inboxes = [listen(bus, "a"), listen(bus, "a", group="g")]
    vhost.delete_exchange("events")
    bus.publish("a", 1).wait(15)
    assert [inbox.wait(1).data for inbox in inboxes] == [[1], [1]]


def assert_heard_again(publisher, inboxes):
    """A deletion that meets a bus while it binds makes it reconnect, with a new transient queue.
    So a binding on the broker does not show that one event will be heard: keep publishing.
    """

    def heard():
        publisher.basic_publish("events", "a", b"1")
        return all(len(inbox) for inbox in inboxes)

    wait_until(heard, 15)


@contextlib.contextmanager
def no_binding_meanwhile(link, vhost):
    """RabbitMQ 4.2 spoils a binding that is made at the instant of its exchange's deletion."""
    link.silence()
    vhost.broker.eval("[catch rabbit_channel:info(C) || C <- rabbit_channel:list_local()], ok")
    yield
    link.resume()


def test_consumers_bind_again_when_another_client_replaces_the_exchange(vhost, proxy, start, peer):
    link = proxy(vhost.url)
    buses, other = [start(link.url), start(link.url)], peer(vhost.url)
    inboxes = [listen(buses[0], "a"), listen(buses[1], "a", group="g")]
    wait_until(lambda: "eventbus.canary.events" in [b["source_name"] for b in vhost.bindings()])
    with no_binding_meanwhile(link, vhost):
        other.exchange_delete("events")
        other.exchange_declare("events", "topic", durable=True)
    assert_heard_again(other, inboxes)


def test_a_user_who_may_not_make_a_canary_binds_again_too(vhost4, start):
    vhost4.broker.add_user("plain", "pw")
    vhost4.grant("plain", configure="^(?!eventbus.canary)")
    listen(start(as_user(vhost4, "plain", "pw")), Exchange("logs", "fanout"))
    wait_until(lambda: f"canary.logs' in vhost '{vhost4.name}' refused" in vhost4.broker.log())
    vhost4.delete_exchange("logs")
    wait_until(vhost4.bindings, 8)


def test_a_transient_subscription_resumes_while_its_old_queue_is_held(vhost4, proxy, start):
    link = proxy(vhost4.url)
    bus = start(link.url)
    inbox = listen(bus, "a")
    link.cut(keep_server_side=True)
    wait_until(lambda: len(vhost4.consumers()) == 2 and bus.status().ready, 3)
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]


def test_a_mismatched_queue_stops_only_its_subscription(vhost, start, peer):
    peer(vhost.url).queue_declare("g", durable=True, arguments={"x-max-length": 3})
    bus = start(vhost.url)
    refused = bus.subscribe("a", Inbox(), group="g")
    inbox = listen(bus, "a")
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]
    with pytest.raises(NotReady, match="inequivalent arg 'x-max-length'"):
        refused.wait_ready(0.1)


def test_a_mismatched_exchange_is_named(vhost4, start, peer):
    peer(vhost4.url).exchange_declare("events", "fanout", durable=True)
    refusal(start, vhost4.url, "inequivalent arg")


def test_a_refused_login_is_named_and_shows_no_secret(vhost, start, caplog):
    caplog.set_level(logging.DEBUG)
    shown = refusal(start, Broker(as_user(vhost, "guest", "hunter2")), "ACCESS_REFUSED")
    vhost.broker.add_user("lost", "hunter2")
    shown += refusal(start, Broker(as_user(vhost, "lost", "hunter2") + "-not"), "NOT_ALLOWED")
    assert "hunter2" not in shown + caplog.text


def test_a_password_is_read_anew_at_each_connect(vhost4, proxy, start, tmp_path):
    def rotate(password):
        vhost4.broker.add_user("app", password)
        (tmp_path / "password").write_text(password)

    rotate("first")
    vhost4.grant("app")
    link = proxy(vhost4.url.replace("guest:guest@", ""))
    bus = start(Broker(link.url, username="app", password=Secret.file(tmp_path / "password")))
    rotate("second")
    link.cut()
    bus.publish("a").wait(10)


def test_a_server_of_another_protocol_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        bus = start(f"amqp://127.0.0.1:{server.getsockname()[1]}", ready=False)
        with server.accept()[0] as client:
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            says(bus, "does not speak AMQP")


def test_a_greeting_that_is_nested_without_end_is_refused(start):
    table = b""
    for _ in range(5000):
        table = b"\1aF" + len(table).to_bytes(4) + table
    greeting = b"\0\x0a\0\x0a\0\x09" + len(table).to_bytes(4) + table + bytes(8)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        bus = start(f"amqp://127.0.0.1:{server.getsockname()[1]}", ready=False)
        with server.accept()[0] as client:
            client.sendall(b"\1\0\0" + len(greeting).to_bytes(4) + greeting + b"\xce")
            says(bus, "does not speak AMQP")


def test_failover_uses_the_next_host_and_then_prefers_the_first(vhost4, proxy, start):
    first, second = proxy(vhost4.url), proxy(vhost4.url)
    first.refuse()
    bus = start(Broker(first.url, failover=[f"amqp://127.0.0.1:{free_port()}", second.url]))
    assert (first.connections, second.connections) == (0, 1)
    first.accept()
    second.cut()
    bus.publish("a").wait(10)
    assert (first.connections, second.connections) == (1, 0)


def test_an_operator_s_close_is_an_outage(vhost4, start):
    bus = start(vhost4.url)
    inbox = listen(bus, "a", group="g")
    vhost4.close_connections()
    bus.publish("a", 1)
    assert inbox.wait(1).data[0] == 1


def test_tls_carries_small_and_large_events(vhost, certificates, start):
    bus = start(Broker(vhost.tls_url, tls=Tls(ca_cert=certificates.ca_cert)))
    inbox = listen(bus, "a")
    bodies = [bytes([n % 256]) * (3_000_000 if n == 500 else n) for n in range(1000)]
    for body in bodies:
        bus.publish("a", body)
    assert [event.body for event in inbox.wait(1000)] == bodies
    assert all(row["ssl"] for row in vhost.connections())


def test_tls_checks_the_authority_and_the_host_name(vhost4, certificates, start):
    refusal(start, Broker(vhost4.tls_url), "not trusted")
    by_address = vhost4.tls_url.replace("localhost", "127.0.0.1")
    refusal(start, Broker(by_address, tls=Tls(ca_cert=certificates.ca_cert)), "mismatch")


@pytest.fixture(scope="module")
def strict(certificates):
    """A broker that wants client certificates, and allows few channels."""
    config = [
        "channel_max = 6",
        "auth_mechanisms.1 = PLAIN",
        "auth_mechanisms.2 = EXTERNAL",
        "ssl_cert_login_from = common_name",
    ]
    plugins = ["auth_mechanism_ssl"]
    with RabbitMQ(tls=certificates, require_client_cert=True, plugins=plugins, config=config) as it:
        yield it


def test_a_client_certificate_is_presented_and_can_stand_for_the_login(
    strict, certificates, start, tmp_path
):
    vhost, stranger = strict.vhost(), Certificates(tmp_path)
    ca = certificates.ca_cert
    refusal(start, Broker(vhost.tls_url, tls=Tls(ca)), "client certificate")
    untrusted = Tls(ca, stranger.client_cert, stranger.client_key)
    refusal(start, Broker(vhost.tls_url, tls=untrusted), "client certificate")

    strict.add_user("client", "unused")
    vhost.grant("client")
    trusted = Tls(ca, certificates.client_cert, certificates.client_key)
    start(Broker(vhost.tls_url, tls=trusted))
    start(Broker(vhost.tls_url.replace("guest:guest@", ""), tls=trusted))
    assert sorted(row["user"] for row in vhost.connections()) == ["client", "guest"]


def test_past_channel_max_a_subscription_is_refused_but_declaring_is_not(strict, start):
    bus = start(strict.vhost().url)
    bus.declare(*(Queue(f"q{n}") for n in range(20)))
    inboxes = [listen(bus, "a") for _ in range(5)]
    bus.wait_ready(10)
    bus.subscribe("a", Inbox())
    says(bus, "channel_max of 6 leaves room for 5")
    bus.publish("a", 1)
    assert [inbox.wait(1).data for inbox in inboxes] == [[1]] * 5


def test_stop_does_not_wait_for_a_silent_login(vhost4, proxy):
    link = proxy(vhost4.url)
    link.silence()
    with Bus(link.url):
        wait_until(lambda: link.accepted)
        began = time.monotonic()
    assert time.monotonic() - began < 5


def test_consumers_bind_again_though_a_young_canary_is_replaced_at_once(vhost4, proxy, start, peer):
    link = proxy(vhost4.url)
    inbox, other = listen(start(link.url), "a"), peer(vhost4.url)
    canary = "eventbus.canary.events"
    wait_until(lambda: canary in [row["source_name"] for row in vhost4.bindings()], 15)
    with no_binding_meanwhile(link, vhost4):
        other.exchange_delete("events")
        other.exchange_declare("events", "topic", durable=True)
        other.exchange_declare(canary, "fanout", durable=True, auto_delete=True, internal=True)
        other.exchange_bind("events", canary)
    assert_heard_again(other, [inbox])

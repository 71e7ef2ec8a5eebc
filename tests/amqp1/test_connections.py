import gc
import logging
import socket
import subprocess
import sys
import threading
import time

import psutil

from eventbus import Broker, Bus, Queue, Secret, Tls
from tests.amqp1.helpers import JOBS, TIMEOUT, Inbox, as_amqp1, listen, reconnects, says
from tests.support import Certificates, free_port, wait_until


def round_trip(bus, data="hello"):
    with (inbox := listen(bus, JOBS)).subscription:
        bus.publish(JOBS, data).wait(TIMEOUT)
        assert inbox.wait() == [data]


def test_without_proton_the_error_says_what_to_install():
    code = "import sys, eventbus; sys.modules['proton'] = None; eventbus.Bus('amqp1://localhost')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "ConfigError" in done.stderr and "'eventbus-actors[amqp1]'" in done.stderr


def test_a_broker_that_is_absent_or_restarts_is_waited_for(proton_broker, start):
    proton_broker.kill()
    bus = start(proton_broker.url, ready=False)
    bus.subscribe(JOBS, inbox := Inbox())
    for count in (1, 2):
        says(bus, "refused")
        assert not bus.status().ready
        bus.publish(JOBS, count)
        proton_broker.start()
        assert inbox.wait(count)[-1] == count
        bus.wait_idle(TIMEOUT)
        proton_broker.kill()


def test_heartbeats_outlast_a_handler_and_notice_a_silent_link(site, start, proxy):
    link = proxy(site.url)
    bus, handled = start(Broker(link.url, heartbeat=1)), []
    bus.subscribe(JOBS, lambda event: (time.sleep(event.data), handled.append(event.data)))
    bus.publish(JOBS, 5)
    wait_until(lambda: handled, TIMEOUT)
    bus.wait_idle(TIMEOUT)
    assert (handled, reconnects(bus)) == ([5], 0)
    link.silence()
    says(bus, "silent for 2 s")
    link.resume()
    bus.publish(JOBS, 0)
    wait_until(lambda: handled == [5, 0], TIMEOUT, bus.status)


def test_every_subscription_survives_cuts_in_the_middle_of_reconnecting(site, start, proxy):
    link = proxy(site.url)
    bus = start(link.url)
    inboxes = [listen(bus, JOBS), listen(bus, "orders.#"), listen(bus, ["a", "orders.*"])]
    for budget in (10, 300, 1500, 2500):
        link.cut_twice(budget)
        wait_until(lambda: link._budget is None, TIMEOUT)
    before = reconnects(bus)
    link.cut()
    wait_until(lambda: reconnects(bus) >= before + 2 and bus.status().ready, TIMEOUT, bus.status)
    bus.publish("orders.created", 1)
    bus.publish(JOBS, 1)
    assert [inbox.wait() for inbox in inboxes] == [[1]] * 3


def test_a_call_that_outlasts_a_cut_settles_its_redelivery(site, start, proxy):
    link, gate, seen = proxy(site.url), threading.Event(), []
    bus = start(link.url)
    bus.subscribe(JOBS, lambda event: (seen.append(event.redelivered), gate.wait(TIMEOUT)))
    bus.publish(JOBS).wait(TIMEOUT)
    wait_until(lambda: seen, TIMEOUT)
    link.refuse()
    link.cut()
    # The status shows the loss before the subscription hears of it, but not yet a failed reconnect.
    wait_until(
        lambda: "Cannot connect" in bus.status().subscriptions["jobs"].message, TIMEOUT, bus.status
    )
    gate.set()
    wait_until(lambda: not bus.status().subscriptions["jobs"].counters["in_flight"], TIMEOUT)
    link.accept()
    wait_until(lambda: bus.status().subscriptions["jobs"].counters["received"] == 2, TIMEOUT)
    bus.wait_idle(TIMEOUT)
    bus.stop()
    assert (seen, site.waiting()) == ([False], 0)


def test_a_transient_subscription_resumes_beside_its_dead_connection(site, start, proxy):
    link = proxy(site.url)
    bus = start(link.url)
    inbox = listen(bus, "orders.#")
    link.cut(keep_server_side=True)
    wait_until(lambda: reconnects(bus) == 2 and bus.status().ready, TIMEOUT, bus.status)
    bus.publish("orders.created", 1)
    assert inbox.wait() == [1]


def test_a_deleted_queue_is_named_and_taken_up_again_once_it_is_back(site, start):
    bus = start(site.url)
    inbox = listen(bus, JOBS)
    site.vhost.delete_queue("jobs")
    says(bus, "create the queue 'jobs'")
    site.provision("jobs")
    bus.publish(JOBS, 1)
    assert inbox.wait() == [1]


def test_a_wrong_password_is_named_never_shown_and_read_anew(site, start, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "eventbus")
    site.vhost.broker.add_user(name := site.vhost.name, "right-horse")
    site.vhost.grant(name)
    (secret := tmp_path / "password").write_text("wrong-horse")
    url = site.url.replace("guest:guest@", "")
    bus = start(Broker(url, username=name, password=Secret.file(secret)), ready=False)
    shown = says(bus, "Check the user name and password")
    secret.write_text("right-horse")
    bus.wait_ready(TIMEOUT)
    assert "horse" not in shown + caplog.text + repr(bus)


def test_a_wrong_virtual_host_is_named(site, start):
    bus = start(f"{site.url}-absent", ready=False)
    says(bus, "Check the virtual host")


def test_another_protocol_is_named(rabbit4, start):
    bus = start(f"amqp1://localhost:{rabbit4.tls_port}", ready=False)
    says(bus, "does not speak AMQP 1.0")


def test_another_broker_gets_the_virtual_host_in_its_own_spelling(proton_broker, start):
    round_trip(start(f"{proton_broker.url}/tenant"))


def test_failover_takes_the_next_host_and_prefers_the_first(site, start, proxy):
    first, second = proxy(site.url), proxy(site.url)
    first.refuse()
    bus = start(Broker(first.url, failover=[f"127.0.0.1:{free_port()}", second.url]))
    says(bus, f"connected to amqp1://127.0.0.1:{second.port}")
    first.accept()
    second.cut()
    says(bus, f"connected to amqp1://127.0.0.1:{first.port}")
    round_trip(bus)


def test_tls_with_a_client_certificate_from_secrets_carries_a_large_body(site, start, certificates):
    files = certificates.ca_cert, certificates.client_cert, certificates.client_key
    tls = Tls(*map(Secret.file, files))
    round_trip(start(Broker(site.tls_url, tls=tls)), bytes(range(256)) * 12_000)


def test_a_wrong_authority_host_name_or_client_certificate_is_named(
    site, start, certificates, tmp_path
):
    other = Certificates(tmp_path)
    for url, tls, words in (
        (site.tls_url, Tls(other.ca_cert), "is not trusted"),
        (site.tls_url.replace("localhost", "127.0.0.1"), Tls(certificates.ca_cert), "mismatch"),
        (
            site.tls_url,
            Tls(certificates.ca_cert, other.client_cert, other.client_key),
            "refused the TLS handshake",
        ),
    ):
        says(start(Broker(url, tls=tls), ready=False), words)


def test_a_client_certificate_alone_logs_in(site, start, certificates):
    node = site.vhost.broker
    node.add_user("client", "unused")
    site.vhost.grant("client")
    before = node.eval(
        "{ok, Old} = application:get_env(rabbit, auth_mechanisms), "
        'rabbit_registry:register(auth_mechanism, <<"EXTERNAL">>, rabbit_auth_mechanism_ssl), '
        "application:set_env(rabbit, ssl_cert_login_from, common_name), "
        "application:set_env(rabbit, auth_mechanisms, ['EXTERNAL']), Old"
    )
    try:
        tls = Tls(certificates.ca_cert, certificates.client_cert, certificates.client_key)
        round_trip(start(Broker(site.tls_url.replace("guest:guest@", ""), tls=tls)))
    finally:
        node.eval(f"application:set_env(rabbit, auth_mechanisms, {before!r})")


def test_small_frames_carry_a_large_body(site, start):
    round_trip(start(Broker(site.url, max_frame_size=1024)), b"x" * 300_000)


def test_a_frame_over_the_agreed_size_is_refused_before_it_has_come(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        bus = start(f"amqp1://127.0.0.1:{server.getsockname()[1]}", ready=False)
        with server.accept()[0] as client:
            client.sendall(b"AMQP\3\1\0\0" + (2**30).to_bytes(4) + b"\2\1\0\0")
            says(bus, "framing-error")


def test_a_message_past_the_largest_size_is_named_and_stays_on_the_broker(site, start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.amqp1._connection.LARGEST_BODY", 0)
    bus, inbox = start(Broker(site.url, max_size=100_000)), Inbox()
    site.channel.basic_publish("", "jobs", bytes(2_000_000))
    bus.subscribe(JOBS, inbox)
    says(bus, "a message of over 100000 bytes")
    bus.stop()
    assert wait_until(site.waiting, TIMEOUT) == 1 and inbox == []


def test_more_subscriptions_than_the_broker_allows_sessions_all_receive(site, start):
    bus, inboxes = start(site.url), [Inbox() for _ in range(80)]
    for inbox in inboxes:
        bus.subscribe("orders.#", inbox)
    bus.wait_ready(TIMEOUT)
    bus.publish("orders.created", 1)
    assert [inbox.wait() for inbox in inboxes] == [[1]] * 80
    assert reconnects(bus) == 0


def test_a_missing_permission_stops_only_its_own_subscription(site, start):
    site.provision("secret")
    site.vhost.broker.add_user(name := site.vhost.name, "word")
    site.vhost.grant(name, configure="^$", write="^amq.default$", read="^jobs$")
    bus = start(site.url.replace("guest:guest", f"{name}:word"))
    bus.subscribe(Queue("secret"), print)
    says(bus, "Check the user's permissions")
    round_trip(bus)
    assert reconnects(bus) == 0


def test_a_subscription_straight_after_an_unsubscribe_needs_no_reconnect(site, start, proxy):
    link = proxy(site.url)
    bus = start(link.url)
    listen(bus, "keeps.the.connection")
    link.delay(0.02)  # So that what ends one flow and what starts the next arrive together.
    for _ in range(5):
        listen(bus, JOBS).subscription.unsubscribe()
    assert reconnects(bus) == 0


def test_cycles_leave_no_socket_and_no_queue(site, proxy):
    link = proxy(as_amqp1(site.vhost.url))
    gc.collect()
    files = psutil.Process().num_fds()
    with Bus(link.url) as bus:
        for cycle in range(25):
            listen(bus, "orders.#").subscription.unsubscribe()
            if cycle % 10 == 9:
                link.cut()
        wait_until(lambda: list(site.vhost.queues()) == ["jobs"], TIMEOUT)
    wait_until(lambda: psutil.Process().num_fds() <= files, TIMEOUT)

"""URLs as kombu and RabbitMQ's own clients take them, against a real broker."""

import subprocess

import pytest

from eventbus import Broker, Tls
from tests.amqp.helpers import listen, says
from tests.support import RabbitMQ


@pytest.fixture(scope="module")
def node(certificates):
    config = [
        "auth_mechanisms.1 = AMQPLAIN",
        "auth_mechanisms.2 = PLAIN",
        "auth_mechanisms.3 = EXTERNAL",
        "ssl_cert_login_from = common_name",
    ]
    with RabbitMQ(tls=certificates, plugins=["auth_mechanism_ssl"], config=config) as node:
        node.add_user("client", "unused")
        yield node


def agreed(node, vhost):
    """What the connections to a virtual host have settled on."""
    rows = node.eval(
        "[rabbit_networking:connection_info(C, [vhost, user, auth_mechanism, channel_max, "
        "frame_max, timeout]) || C <- rabbit_networking:local_connections()]"
    )
    return [row for row in rows if row["vhost"] == vhost]


def test_a_list_of_urls_fails_over_and_two_slashes_are_the_default_vhost(node, proxy, start):
    first, second = proxy(node.port), proxy(node.port)
    urls = (f"pyamqp://guest:guest@127.0.0.1:{link.port}//" for link in (first, second))
    bus = start(";".join(urls))
    assert (first.connections, second.connections) == (1, 0)
    first.refuse()
    first.cut()
    inbox = listen(bus, "a")
    bus.publish("a", 1)
    assert inbox.wait(1).data == [1]
    assert second.connections == 2
    assert agreed(node, "/")


def test_the_options_of_a_url_reach_the_broker(node, start):
    vhost = node.vhost()
    query = "heartbeat=7&channel_max=9&frame_max=8192&connection_timeout=20000"
    start(f"{vhost.url}?{query}&auth_mechanism=external&auth_mechanism=amqplain")
    (row,) = agreed(node, vhost.name)
    assert (row["timeout"], row["channel_max"], row["frame_max"]) == (7, 9, 8192)
    assert row["auth_mechanism"] == "AMQPLAIN"
    says(start(f"{vhost.url}?auth_mechanism=external", ready=False), "offers only")


@pytest.mark.parametrize("scheme", ["amqps", "amqp1s"])
def test_a_certificate_in_the_url_or_in_a_context_logs_in(
    node, certificates, start, tmp_path, scheme
):
    if scheme == "amqp1s":
        pytest.importorskip("proton")
    vhost, key = node.vhost(), tmp_path / "key"
    vhost.grant("client")
    command = ["openssl", "pkey", "-aes256", "-passout", "pass:word", "-out", key]
    subprocess.run([*command, "-in", certificates.client_key], check=True)
    url = f"{scheme}://127.0.0.1:{node.tls_port}/{vhost.name}"
    start(
        f"{url}?cacertfile={certificates.ca_cert}&certfile={certificates.client_cert}"
        f"&keyfile={key}&password=word&verify=verify_peer&server_name_indication=localhost"
    )
    context = certificates.client_context(identify=True)
    start(Broker(url, tls=Tls(context=context, server_name="localhost")))
    assert [row["user"] for row in agreed(node, vhost.name)] == ["client", "client"]


@pytest.mark.parametrize("scheme", ["amqp", "amqp1"])
def test_a_password_that_was_pasted_with_its_quotes_is_named(node, start, scheme):
    if scheme == "amqp1":
        pytest.importorskip("proton")
    broker = Broker(f"{scheme}://127.0.0.1:{node.port}", username="guest", password='"guest"')
    says(start(broker, ready=False), "The password is sent as given")

"""A WebSocket's query, the will's codec, and credentials as secret stores return them."""

import json
import logging
import queue
import socketserver
import subprocess
import threading

import pytest

from eventbus import Address, Broker, Bus, Connector, Secret, Tls, Will
from tests.mqtt.helpers import listen, says, send
from tests.support import Mosquitto


@pytest.fixture
def gateway(launch):
    """Stands in for a vendor's gateway, which denies every WebSocket. Gives URL and targets."""
    targets = queue.SimpleQueue()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if lines := list(iter(lambda: self.rfile.readline().strip(), b"")):
                targets.put(lines[0].split(b" ")[1].decode())
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\n")

    server = launch(socketserver.TCPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield f"ws://127.0.0.1:{server.server_address[1]}", targets
    server.shutdown()


def test_a_query_is_sent_as_written_without_the_buss_options_and_never_shows(gateway, caplog):
    caplog.set_level(logging.DEBUG)
    url, targets = gateway
    signed = "X-Amz-Credential=hunter%2f1&b=hunter+2%3D=&flag&b=&password=hunter"
    broker = Broker(
        f"{url}/a/b?heartbeat=7&{signed}&mqtt_version=3.1.1",
        failover=[f"{url}/same", f"{url}/own?token=hunter é"],
    )
    assert (broker.heartbeat, broker.mqtt_version) == (7, "3.1.1")
    with Bus(broker) as bus:
        says(bus, "HTTP status 403")
        shown = f"{bus.status().as_dict()} {bus!r} {broker!r}"
    assert [targets.get(timeout=20) for _ in range(3)] == [
        f"/a/b?{signed}",
        f"/same?{signed}",
        "/own?token=hunter%20%C3%A9",
    ]
    assert "hunter" not in shown + caplog.text


@pytest.mark.parametrize(("kind", "query"), [("tls", ""), ("wss", "?token=a%2Fb")])
def test_the_tls_options_reach_a_real_broker(connect, launch, certificates, tmp_path, kind, query):
    broker = launch(Mosquitto(tls=certificates, websockets=True, require_client_cert=True))
    key = tmp_path / "key"
    command = ["openssl", "pkey", "-aes256", "-passout", "pass:word", "-out", key]
    subprocess.run([*command, "-in", certificates.client_key], check=True)
    url = getattr(broker, f"{kind}_url").replace("localhost", "127.0.0.1") + query
    for tls in (
        Tls(certificates.ca_cert, certificates.client_cert, key, "word", "localhost"),
        Tls(context=certificates.client_context(identify=True), server_name="localhost"),
    ):
        seen = listen(bus := connect(url, tls=tls), "a")
        send(bus, "a", [1])
        assert seen.wait(1) == [1]


def test_a_secret_loses_its_line_break_and_a_str_that_keeps_it_is_named(
    connect, launch, version, monkeypatch
):
    url = launch(Mosquitto(users={"ann": "word"})).url
    monkeypatch.setenv("BUS_TEST_PASSWORD", "word\r\n")
    connect(url, version, username="ann", password=Secret.env("BUS_TEST_PASSWORD"))
    bus = connect(url, version, ready=False, username="ann", password="word\n")
    says(bus, "The password is sent as given")


class Shouting:
    content_type = "text/x-loud"

    def encode(self, data):
        return data.upper().encode()

    def decode(self, body):
        return body.decode().lower()


@pytest.mark.parametrize(
    ("codec", "data", "body", "content_type"),
    [
        ("text", "offline", b"offline", "text/plain"),
        ("json", "offline", b'"offline"', "application/json"),
        ("msgpack", "offline", b"\xa7offline", "msgpack"),
        (Shouting(), "offline", b"OFFLINE", "text/x-loud"),
        ("text", {"up": False}, b'{"up":false}', "application/json"),
        ("bytes", "offline", b'"offline"', "application/json"),
        ("msgpack", b"offline", b"offline", "application/octet-stream"),
    ],
)
@pytest.mark.parametrize("as_connector", [False, True])
def test_the_will_is_in_the_buss_codec_if_that_takes_it(
    connect, mosquitto, proxy, codec, data, body, content_type, as_connector
):
    seen, link = listen(connect(mosquitto.url), "gone", codec="bytes"), proxy(mosquitto.url)
    broker = Broker(link.url, will=Will("gone", data))
    connectors = [Connector("east", broker, [Address("all", "#")])] * as_connector
    with Bus(None if as_connector else broker, codec=codec, connectors=connectors) as bus:
        bus.publish("east/a" if as_connector else "a", b"").wait(20)
        link.cut()
        seen.wait(1)
    assert seen[0].body == body
    assert content_type in seen[0].content_type


def test_a_bus_that_hands_over_objects_gives_its_connector_a_will_in_json():
    broker = Broker("mqtt://h", will=Will("gone", 7))
    bus = Bus(codec="reference", connectors=[Connector("east", broker, [Address("all", "#")])])
    assert list(bus.status().connectors) == ["east"]


def test_each_will_in_an_envelope_has_its_own_id(connect, mosquitto, proxy, prompt_reconnects):
    seen, link = listen(connect(mosquitto.url), "gone", codec="bytes"), proxy(mosquitto.url)
    with Bus(Broker(link.url, will=Will("gone", "offline")), codec="cloudevents") as bus:
        for count in (1, 2):
            send(bus, "a", [count])
            link.cut()
            seen.wait(count)
    first, second = (json.loads(event.body) for event in seen[:2])
    assert first["data"] == second["data"] == "offline"
    assert first["id"] != second["id"]

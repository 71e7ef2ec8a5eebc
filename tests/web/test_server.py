"""The server's limits: on threads, on connections, and on what it asks of the broker."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from eventbus import BusError
from eventbus.web import _readings, _server
from tests.support import wait_until
from tests.web.helpers import LONG, TOKEN

POST = f"POST /dead/billing/discard HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
UNFINISHED = [b"", b"GET /ready HT", f"{POST}Content-Length: 13\r\n\r\n{{".encode()]


@pytest.fixture
def connect(server):
    """Open connections that send this much, and end with the test."""
    with contextlib.ExitStack() as stack:

        def connect(sent):
            address = "127.0.0.1", httpx.URL(server.url).port
            connection = stack.enter_context(socket.create_connection(address, LONG))
            connection.sendall(sent)
            return connection

        yield connect


@pytest.fixture
def hanging(bus, monkeypatch):
    """Has the bus's questions to its broker wait for `release`, and notes each in `calls`."""
    state = SimpleNamespace(calls=[], release=threading.Event())
    for name in ("queues", "dead_letters"):

        def hang(*given, name=name, real=getattr(bus, name)):  # noqa: B008
            state.calls.append(name)
            state.release.wait(LONG)
            return real(*given)

        monkeypatch.setattr(bus, name, hang)
    yield state
    state.release.set()


def is_dropped(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_slow_clients_take_no_thread_and_the_oldest_make_room(connect, http, monkeypatch):
    monkeypatch.setattr(_server, "_MAX_CONNECTIONS", 30)
    monkeypatch.setattr(_server, "_CLIENT_TIMEOUT", 10 * LONG)
    http.get("/live")
    before = set(threading.enumerate())
    slow = [connect(sent) for sent in UNFINISHED * 20]
    assert http.get("/live").text == "live\n"
    assert len(set(threading.enumerate()) - before) <= 1
    assert all(map(is_dropped, slow[:20]))


def test_a_slow_client_is_dropped_and_one_that_waits_for_the_broker_is_not(
    connect, hanging, monkeypatch, caplog
):
    monkeypatch.setattr(_server, "_CLIENT_TIMEOUT", 0.5)
    waiting = connect(b"GET /queues HTTP/1.1\r\nHost: x\r\n\r\n")
    assert all(map(is_dropped, [connect(sent) for sent in UNFINISHED]))
    hanging.release.set()
    assert waiting.recv(12) == b"HTTP/1.1 200"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_client_that_does_not_read_is_dropped(bus, billing, server, connect, monkeypatch):
    monkeypatch.setattr(_server, "_CLIENT_TIMEOUT", 0.5)
    billing.give_up(**{f"large{n}": {"text": "x" * 2**20} for n in range(20)})
    connection = connect(POST.replace("POST", "GET").replace("/discard", "").encode() + b"\r\n")
    assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: not server._server.server_state.connections, LONG)


def test_a_broker_that_hangs_holds_few_threads_and_no_probe(http, hanging):
    paths = ["/queues"] * 10 + [f"/dead/group{n}" for n in range(10)]
    with ThreadPoolExecutor(len(paths)) as pool:
        answers = pool.map(http.get, paths)
        wait_until(lambda: len(hanging.calls) >= 5, LONG)
        assert http.get("/live").text == "live\n"
        wait_until(lambda: http.get("/overview").json()["queues"]["waited"] > 0.2, LONG)
        assert sorted(hanging.calls) == ["dead_letters"] * 4 + ["queues"]
        hanging.release.set()
        assert [answer.status_code for answer in answers] == [200] * 10 + [404] * 10


def test_pages_share_one_reading_and_none_is_made_unasked(billing, hanging, http, monkeypatch):
    def dead():
        return [row["dead"] for row in http.get("/overview").json()["queues"]["rows"] or ()]

    monkeypatch.setattr(_readings, "INTERVAL", 10 * LONG)
    hanging.release.set()
    assert http.get("/status").is_success and hanging.calls == []
    wait_until(lambda: dead() == [3], LONG)
    assert [dead() for _ in range(20)] == [[3]] * 20
    assert hanging.calls == ["queues"]
    http.post("/dead/billing/discard", json={"ids": ["a1"]})
    wait_until(lambda: dead() == [2], LONG)


def test_a_rate_is_the_gain_of_the_subscriptions_that_remain(bus, billing, monkeypatch):
    history, now = _readings.RateHistory(bus), [0]
    monkeypatch.setattr(_readings, "monotonic", lambda: now[0])
    history.sample()
    billing.subscription.unsubscribe()
    other = bus.subscribe("a", lambda event: None)
    for _ in range(20):
        bus.publish("a")
    wait_until(lambda: bus.status().subscriptions[other.name].counters["acked"] == 20, LONG)
    now[0] = 4
    history.sample()
    history.sample()
    assert list(history.points) == [(4, {"acked": 5, "failed": 0, "dead": 0, "in_flight": 0})]


def test_under_gevent_a_handler_does_not_see_the_servers_loop():
    pytest.importorskip("gevent")
    program = """
from gevent import monkey; monkey.patch_all()
import asyncio, http.client
from eventbus import Bus, web
with Bus() as bus, web.serve(bus, 0) as server:
    bus.subscribe("a", lambda event: asyncio.run(asyncio.sleep(0.01, "own loop")))
    for _ in range(2):
        client = http.client.HTTPConnection(server.url.removeprefix("http://"))
        client.request("GET", "/live")
        print(client.getresponse().status, bus.request("a"))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"200 own loop\n" * 2


def test_closing_waits_for_no_client_and_frees_the_port(
    bus, serve, server, connect, hanging, caplog
):
    address = server.url.removeprefix("http://")
    with pytest.raises(BusError, match=f"Cannot listen on {address}"):
        serve(bus, address)
    clients = [connect(sent) for sent in (*UNFINISHED, b"GET /queues HTTP/1.1\r\nHost: x\r\n\r\n")]
    wait_until(lambda: hanging.calls, LONG)
    server.close()
    assert "eventbus-http" not in [thread.name for thread in threading.enumerate()]
    assert all(map(is_dropped, clients)) and caplog.text == ""
    assert serve(bus, address).url == server.url and bus.status().live


def test_a_server_that_is_closed_as_it_starts_frees_the_port(bus, serve):
    for _ in range(5):
        (server := serve(bus, "127.0.0.1:0")).close()
        socket.create_server(("127.0.0.1", int(server.url.rpartition(":")[2]))).close()

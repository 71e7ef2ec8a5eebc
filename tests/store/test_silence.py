"""A store or a connected broker that gives no answer is a stall. A slow link is none."""

import socket
import sys
import threading
import time

import pytest

from actors import stall
from eventbus import Bus, Queue
from eventbus.storage._sqlite import SqliteStorage
from tests.mqtt.stand_in import StandIn
from tests.support import wait_until

TIMEOUT = 60


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def assert_stalls_until_it_is_opened(gate, bus, receipt, words, caplog):
    try:
        wait_until(lambda: words in bus.status().message, TIMEOUT, bus.status)
        assert (bus.status().ready, bus.status().live) == (False, True)
    finally:
        gate.set()
    receipt.wait(TIMEOUT)
    bus.wait_ready(TIMEOUT)
    wait_until(lambda: caplog.text.count(words) == 1, TIMEOUT)


def test_a_store_that_does_not_answer_is_a_stall(tmp_path, monkeypatch, gate, caplog):
    monkeypatch.setattr(stall, "CHECK_EVERY", 0.05)
    commit = SqliteStorage.commit
    monkeypatch.setattr(SqliteStorage, "commit", lambda *given: gate.wait() and commit(*given))
    with Bus(store=tmp_path / "db") as bus:
        receipt = bus.publish(Queue("jobs"), 1)
        assert_stalls_until_it_is_opened(gate, bus, receipt, "has not answered", caplog)


def test_a_connected_broker_that_confirms_nothing_is_a_stall(monkeypatch, gate, caplog):
    monkeypatch.setattr(stall, "CHECK_EVERY", 0.05)
    with StandIn(answer=lambda _: 0 * gate.wait()) as broker, Bus(broker.url) as bus:
        receipt = bus.publish("t", 1)
        assert_stalls_until_it_is_opened(gate, bus, receipt, "confirmed no event", caplog)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells what has been received.")
def test_a_large_body_on_a_slow_link_is_no_stall(monkeypatch, caplog):
    monkeypatch.setattr(stall, "CHECK_EVERY", 0.1)

    class Slow:
        """A socket that takes three times as long as a stall does to read the body."""

        def __init__(self, link):
            self.__dict__.update(sendall=link.sendall, setsockopt=link.setsockopt, link=link)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.link.close()

        def recv(self, _):
            time.sleep(0.015)
            return self.link.recv(4096)

    class SlowStandIn(StandIn):
        def _serve(self, link):
            super()._serve(Slow(link))

    broker = SlowStandIn()
    broker._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    with broker, Bus(broker.url, codec="bytes") as bus:
        bus.publish("t", bytes(800_000)).wait(TIMEOUT)
    assert "stalled" not in caplog.text

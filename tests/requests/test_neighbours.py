"""Requests beside the bus's status, its connectors and its store."""

import time

import pytest

from eventbus import Address, Connector, Retry
from eventbus._requests import Requester
from tests.support import wait_until


def east(url):
    return [Connector("east", url, [Address("all", pattern="#")])]


@pytest.mark.parametrize("prefix", ["", "east/"])
def test_the_first_request_leaves_the_bus_ready(start, mosquitto, proxy, prefix):
    broker = proxy(mosquitto.url)
    bus = start(connectors=east(broker.url)) if prefix else start(broker.url)
    broker.silence()
    with pytest.raises(TimeoutError):
        bus.request(f"{prefix}a", 1, timeout=0.2)
    status = bus.status()
    assert status.ready and all(one.ready for one in status.connectors.values())
    bus.wait_ready(0)
    bus.subscribe(f"{prefix}b", print)
    assert not bus.status().ready


def test_the_first_request_announces_no_change(start):
    bus, told = start(), []
    bus.subscribe("a", lambda event: 1)
    bus.subscribe("$bus.#", lambda event: told.append(event.topic))
    bus.wait_ready(30)
    wait_until(lambda: "$bus.ready" in told)
    bus.wait_idle(30)
    assert bus.request("a", 0) == 1
    bus.wait_idle(30)
    assert "$bus.unready" not in told[told.index("$bus.ready") :]


def test_a_retry_from_the_store_is_answered_by_its_connector(start, mosquitto, tmp_path):
    def second_time(event):
        if event.attempt == 1:
            raise ValueError("not yet")
        return event.attempt

    server = start(connectors=east(mosquitto.url), store=tmp_path / "db")
    server.subscribe("east/a", second_time, group="g", retry=Retry(delay=0.5)).wait_ready(30)
    assert start(mosquitto.url).request("a", 0, timeout=15) == 2


def test_a_request_that_was_slow_to_leave_expires_when_its_caller_gives_up(start, monkeypatch):
    def slowly(self, broker):
        time.sleep(0.5)
        return queue(self, broker)

    queue, bus, seen = Requester._reply_queue, start(), []
    monkeypatch.setattr(Requester, "_reply_queue", slowly)
    subscription = bus.subscribe("a", seen.append)
    subscription.pause()
    with pytest.raises(TimeoutError):
        bus.request("a", timeout=0.6)
    subscription.resume()
    bus.wait_idle(30)
    assert not seen

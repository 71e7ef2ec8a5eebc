import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from actors.promise import Deadline
from eventbus import (
    Address,
    Broker,
    Bus,
    Closed,
    ConfigError,
    Connector,
    EncodeError,
    Full,
    NotReady,
    Queue,
    RemoteError,
    Retry,
    Unroutable,
)
from tests.support import Mosquitto, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "request_reply.py"


@dataclass
class Point:
    x: int


def send(bus, address):
    """Make a request with no timeout, and do not wait for its reply."""
    return bus._requester.send(address, None, Deadline(math.inf), None, None, wait_for_room=False)


def echo(event):
    return event.data


def test_concurrent_requests_each_get_their_own_answer(start, url):
    bus = start(url)
    bus.subscribe("double", lambda event: event.data * 2, workers=4)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: bus.request("double", n), range(100)))
    assert answers == [n * 2 for n in range(100)]
    assert not bus._requester.waiting
    assert list(bus.status().subscriptions) == ["double"]
    assert str(bus.status()).count("for replies") == 1


def test_a_queue_answers_with_the_headers_and_the_type_asked_for(start, url):
    bus = start(url)
    bus.subscribe(Queue("points"), lambda event: {"x": event.headers["x"]})
    assert bus.request(Queue("points"), headers={"x": 3}, reply_type=Point) == Point(3)
    with pytest.raises(RemoteError, match=r"cannot be read.*\$\.x"):
        bus.request(Queue("points"), headers={"x": "three"}, reply_type=Point)


def test_a_request_that_nobody_serves_is_unroutable(start, url):
    bus = start(url)
    with pytest.raises(Unroutable):
        bus.request("nobody")
    assert not bus._requester.waiting


def test_the_error_comes_after_the_last_attempt(start, url):
    def fail(event):
        raise ValueError(f"attempt {event.attempt}")

    bus = start(url)
    bus.subscribe("fail", fail, retry=Retry(attempts=3, delay=0))
    with pytest.raises(RemoteError, match="ValueError: attempt 3"):
        bus.request("fail")


def test_a_late_answer_is_dropped_and_not_given_to_the_next_request(start, url):
    bus, release = start(url), threading.Event()
    bus.subscribe("slow", lambda event: release.wait(30) and event.data).wait_ready(30)
    with pytest.raises(TimeoutError, match=r"'slow' has no answer after 0\.3 s"):
        bus.request("slow", 1, timeout=0.3)
    assert not bus._requester.waiting
    release.set()
    assert bus.request("slow", 2) == 2
    bus.wait_idle(30)


def test_an_expired_request_is_not_handled(start):
    bus, seen = start(), []
    subscription = bus.subscribe("a", seen.append)
    subscription.pause()
    with pytest.raises(TimeoutError):
        bus.request("a", timeout=0.05)
    subscription.resume()
    bus.wait_idle(30)
    assert not seen


@pytest.mark.parametrize("codec", ["msgpack", "cloudevents", "text"])
def test_answers_and_errors_travel_under_any_codec(start, mqtt_url, codec):
    bus = start(mqtt_url, codec=codec)
    bus.subscribe("a", lambda event: {"ping": "pong"}[event.data])
    assert bus.request("a", "ping") == "pong"
    with pytest.raises(RemoteError, match="KeyError"):
        bus.request("a", "other")


@pytest.mark.parametrize("first", [True, False], ids=["first request", "later request"])
def test_a_handler_can_make_a_request_while_its_bus_stops(start, mqtt_url, first):
    start(mqtt_url).subscribe("echo", echo).wait_ready(30)
    bus, entered, answers = start(mqtt_url), threading.Event(), []
    if not first:
        bus.request("echo")

    @bus.on("go", group="workers")
    def work(event):
        entered.set()
        wait_until(lambda: bus.status().message == "stopping")
        answers.append(bus.request("echo", 7, timeout=10))

    bus.publish("go")
    assert entered.wait(30)
    bus.stop()
    assert answers == [7]


def test_a_handler_in_this_process_can_make_a_request_while_the_bus_stops():
    bus, answers = Bus(), []
    bus.subscribe("echo", echo)
    bus.subscribe("go", lambda event: answers.append(bus.request("echo", event.data)))
    with bus:
        for n in range(20):
            bus.publish("go", n)
    assert answers == list(range(20))


def test_stopping_fails_those_who_wait_and_a_restart_serves_again(start, mqtt_url):
    held = start(mqtt_url).subscribe("echo", echo)
    held.wait_ready(30)
    held.pause()
    bus = start(mqtt_url)
    waiting = send(bus, "echo").reply
    bus.stop()
    assert isinstance(waiting.exception(30), Closed)
    with pytest.raises(Closed):
        bus.request("echo")
    held.resume()
    bus.start()
    assert bus.request("echo", 2) == 2


def test_a_cancelled_or_unsendable_request_leaves_nothing(start):
    bus = start()
    bus.subscribe("echo", echo).pause()
    assert send(bus, "echo").reply.cancel()
    with pytest.raises(EncodeError):
        bus.request("echo", object())
    with pytest.raises(ConfigError, match="timeout"):
        bus.request("echo", timeout=0)
    assert not bus._requester.waiting


def test_a_handler_in_a_child_process_is_told_that_it_cannot_ask(tmp_path):
    (tmp_path / "asks.py").write_text("""
from eventbus import Bus, RemoteError
bus = Bus()
def ask(event):
    return bus.request("other")
if __name__ == "__main__":
    bus.subscribe("ask", ask, processes=True)
    with bus:
        try:
            bus.request("ask")
        except RemoteError as error:
            print(error)
""")
    output = subprocess.check_output([sys.executable, tmp_path / "asks.py"], text=True)
    assert "ConfigError: A handler with processes=True cannot" in output


def test_a_request_needs_a_started_bus():
    with pytest.raises(NotReady, match="start"):
        Bus().request("a")


def test_a_fork_has_a_reply_address_of_its_own():
    program = """
import os
from eventbus import Bus
bus = Bus()
bus.subscribe("where", lambda event: event.reply_to)
def show():
    with bus:
        os.write(1, bus.request("where").encode() + b" ")
show()
child = os.fork()
show()
os.waitpid(child, 0) if child else os._exit(0)
"""
    assert (
        len(set(os.fsdecode(subprocess.check_output([sys.executable, "-c", program])).split())) == 3
    )


def test_requests_go_on_after_a_cut_link(start, mqtt_url, proxy):
    start(mqtt_url).subscribe("echo", echo).wait_ready(30)
    link = proxy(mqtt_url)
    bus = start(link.url)
    assert bus.request("echo", 1) == 1
    link.refuse()
    link.cut()
    wait_until(lambda: not bus.status().ready)
    with pytest.raises(TimeoutError, match="not ready"):
        bus.request("echo", 2, timeout=0.2)
    link.accept()
    bus.wait_ready(30)
    assert bus.request("echo", 3) == 3
    assert not bus._requester.waiting


def test_with_several_brokers_one_that_serves_is_enough(start, mqtt_url, vhost4):
    urls, calls = [mqtt_url, vhost4.url], []
    bus = start(urls)
    for n, url in enumerate(urls):
        start(url).subscribe(f"only.{n}", echo).wait_ready(30)
        assert bus.request(f"only.{n}", n) == n
    with pytest.raises(Unroutable):
        bus.request("nobody")
    bus.subscribe("both", lambda event: calls.append(event.data))
    bus.request("both", "once")
    bus.wait_idle(30)
    assert calls == ["once"]


def test_a_request_goes_through_a_connector_that_can_then_be_replaced(start, launch):
    bus = start()
    for name in ("first", "second"):
        url = launch(Mosquitto()).url
        start(url).subscribe("who", lambda _, name=name: name).wait_ready(30)
        bus.configure(connectors=[Connector("east", url, [Address("all", pattern="#")])])
        bus.wait_ready(30)
        assert bus.request("east/who") == name
    bus.configure(connectors=[])
    wait_until(lambda: "for replies" not in str(bus.status()), message=bus.status)
    bus.wait_ready(30)
    bus.wait_idle(30)


@pytest.mark.parametrize("change", ["removed", "moved"])
def test_a_request_with_no_timeout_fails_when_its_connector_goes(start, mqtt_url, vhost4, change):
    def connector(name, url):
        return Connector(name, url, [Address("all", pattern="#")])

    def slow(event):
        asked.append(event)
        release.wait(30)
        return "at last"

    asked, release, west = [], threading.Event(), connector("west", mqtt_url)
    start(mqtt_url).subscribe("slow", slow, workers=2).wait_ready(30)
    bus = start(connectors=[connector("east", mqtt_url), west])
    lost, kept = (send(bus, f"{name}/slow") for name in ("east", "west"))
    wait_until(lambda: len(asked) == 2)
    east = [connector("east", vhost4.url)] if change == "moved" else []
    bus.configure(connectors=[*east, west])
    with pytest.raises(Closed, match="connector 'east' was removed, or moved"):
        lost.reply.result(20)
    release.set()
    assert kept.reply.result(20) and kept.result() == "at last"
    assert not bus._requester.waiting


@pytest.mark.parametrize("codec", ["json", "cloudevents"])
def test_mqtt_3_refuses_requests_at_the_call(start, mqtt_url, codec):
    bus = start(Broker(mqtt_url, mqtt_version="3.1.1"), codec=codec)
    with pytest.raises(ConfigError, match="mqtt_version='5'"):
        bus.request("a")


def test_the_topology_has_reply_rights_before_any_request():
    (rights,) = Bus("amqp://localhost", name="shop").topology()["permissions"]
    assert "replies" in rights["configure"] and "replies" in rights["read"]


def test_the_example_runs(url):
    command = [sys.executable, EXAMPLE, *filter(None, [url])]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "Quote(item='tea', total=7.0)",
        "the handler failed: KeyError: 'soup'",
        "nobody serves prices.history",
    ]


def test_a_handlers_request_with_no_timeout_waits_only_so_long_for_room(start, monkeypatch):
    def ask(event):
        with pytest.raises(Full):
            while True:
                bus.publish("busy", timeout=0)
        with pytest.raises(Full):
            bus.request("busy", timeout=None)
        refused.set()

    monkeypatch.setattr("eventbus._runtime.backpressure.HANDLER_TIMEOUT", 0.01)
    bus, refused = start(), threading.Event()
    bus.subscribe("busy", echo, limit=1).pause()
    bus.subscribe("ask", ask)
    bus.publish("ask")
    assert refused.wait(30)

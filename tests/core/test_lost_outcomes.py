"""A call or a retry that outlasts its channel does not begin again."""

import sys
import time

import pytest

from eventbus import Broker, Retry
from tests.core.helpers import LONG, output
from tests.support import wait_until

HOLDS_THE_INTERPRETER = """
import ctypes, logging
logging.disable()  # A dead letter is logged with its traceback.
from eventbus import Broker
url, version, fails = sys.argv[1:]
options = {"mqtt_version": version} if version else {}
bus, calls = Bus(Broker(url, heartbeat=1, **options), name="hog"), []

@bus.on("a", group="g")
def handle(event):
    calls.append(event.data)
    if event.data == "hog":
        ctypes.PyDLL(None).sleep(7 if version else 4)  # Mosquitto looks only every 5 s.
        if fails:
            raise eventbus.Reject("no")

with bus:
    bus.wait_ready(30)
    bus.publish("a", "hog").wait(30)
    while bus.status().subscriptions["g"].counters["received"] < 2:
        time.sleep(0.01)
    bus.publish("a", "next")
    while "next" not in calls:
        time.sleep(0.01)
    bus.wait_idle(30)
    print(calls.count("hog"), sorted({letter.reason for letter in bus.dead_letters("g")}))
"""


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="It has no lock.")
@pytest.mark.parametrize(
    ("url", "version", "fails"),
    [("amqp", "", ""), ("amqp", "", "yes"), ("mqtt", "5", ""), ("mqtt", "3.1.1", "")],
    indirect=["url"],
)
def test_the_outcome_of_a_call_that_holds_the_interpreter_settles_its_redelivery(
    url, version, fails
):
    letters = ["rejected"] if fails else []
    assert output(HOLDS_THE_INTERPRETER, url, version, fails) == [f"1 {letters}"]


@pytest.mark.parametrize("url", ["amqp", "mqtt"], indirect=True)
def test_retries_in_memory_keep_their_count_and_delay_over_lost_channels(make_bus, proxy, url):
    link, calls = proxy(url), []
    bus = make_bus(Broker(link.url), name="counts")

    def handle(event):
        calls.append((event.data, event.attempt, time.monotonic()))
        assert event.data != "bad"

    retry = Retry(attempts=4, delay=0.7, factor=1)
    bus.subscribe("a", handle, group="g", key=lambda _: 1, retry=retry)
    bus.start()
    bus.publish("a", "bad")
    bus.publish("a", "next").wait(LONG)
    for retried in (1, 2, 3):
        counted = lambda: bus.status().subscriptions["g"].counters["retried"]  # noqa: E731
        wait_until(lambda: counted() == retried, LONG, lambda: calls)  # noqa: B023
        link.cut()
    wait_until(lambda: calls[-1][0] == "next", LONG, lambda: calls)
    assert [call[:2] for call in calls] == [*(("bad", n) for n in (1, 2, 3, 4)), ("next", 1)]
    assert all(calls[n + 1][2] - calls[n][2] >= 0.7 for n in range(3))
    assert {(one.event.data, one.attempts) for one in bus.dead_letters("g")} == {("bad", 4)}


def test_a_replayed_event_does_not_take_the_outcome_of_its_first_life(make_bus, proxy, vhost4):
    link, calls = proxy(vhost4.url), []
    bus = make_bus(link.url)

    def handle(event):
        calls.append(event)
        assert len(calls) > 1

    bus.subscribe("a", handle, group="g", settle="manual")
    bus.start()
    bus.publish("a")
    wait_until(lambda: bus.dead_letters("g"), LONG)
    assert bus.replay("g") == 1
    wait_until(lambda: len(calls) == 2, LONG)
    link.cut()
    wait_until(lambda: len(calls) == 3, LONG, bus.status)
    assert calls[-1].redelivered

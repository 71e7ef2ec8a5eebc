"""`bus.observable`."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from reactivex import operators as ops

from eventbus import Bus, Closed, ConfigError, Unsent
from tests.streams.test_streams import TIMEOUT, fill, rest
from tests.support import free_port, wait_until


def test_each_observer_gets_every_event_and_a_stop_completes_it():
    first, second, bus = [], [], Bus()
    source = bus.observable("a").pipe(ops.map(lambda event: event.data))
    for seen in (first, second):
        source.subscribe(seen.append, on_completed=lambda seen=seen: seen.append("done"))
    with bus:
        for n in range(100):
            bus.publish("a", n)
    assert first == second == [*range(100), "done"]


def test_take_acks_what_it_took_and_unsubscribes(bus):
    fill(bus, 20)
    taken = bus.observable("a", group="g").pipe(ops.take(3), ops.to_list()).run()
    assert [event.data for event in taken] == [0, 1, 2]
    wait_until(lambda: not bus.status().subscriptions)
    bus.wait_idle(TIMEOUT)
    assert rest(bus) == list(range(3, 20))


def test_a_slow_observer_holds_events_back_in_the_queue():
    began, release = threading.Event(), threading.Event()
    with Bus() as bus:
        fill(bus, 1000)
        with bus.observable("a", group="g").subscribe(lambda _: (began.set(), release.wait())):
            assert began.wait(TIMEOUT)
            (part,) = bus.status().subscriptions.values()
            release.set()
        assert part.counters["received"] < 10 and not part.counters.get("acked")


def test_an_observer_that_raises_fails_that_event_and_gets_the_next():
    seen = []
    with Bus() as bus:
        bus.observable("a").subscribe(lambda event: seen.append(1 / event.data))
        bus.publish("a", 0)
        bus.publish("a", 1)
        bus.wait_idle(TIMEOUT)
        assert ([one.event.data for one in bus.dead_letters("a")], seen) == ([0], [1])


def test_a_reconnect_does_not_end_the_stream(mosquitto):
    seen = []
    with Bus(mosquitto.url) as bus:
        bus.observable("a").subscribe(lambda e: seen.append(e.data), seen.append, seen.clear)
        bus.publish("a", 1).wait(TIMEOUT)
        wait_until(lambda: seen == [1])
        mosquitto.kill()
        wait_until(lambda: not bus.status().ready)
        mosquitto.start()
        bus.wait_ready(TIMEOUT)
        bus.publish("a", 2)
        wait_until(lambda: seen == [1, 2])


def test_observing_a_stopped_bus_is_an_error():
    errors = []
    with Bus() as bus:
        source = bus.observable("a")
    source.subscribe(on_error=errors.append)
    assert [type(error) for error in errors] == [Closed]


def test_when_the_bus_fails_a_blocked_observer_holds_up_no_receipt():
    release, bus = threading.Event(), Bus(f"mqtt://127.0.0.1:{free_port()}")
    bus.observable("a").subscribe(on_error=lambda _: release.wait(2 * TIMEOUT))
    with contextlib.suppress(Unsent), bus:
        receipt = bus.publish("a")
        bus._runtime.fail("the test says so")
        try:
            with pytest.raises(Closed):
                receipt.wait(TIMEOUT)
        finally:
            release.set()


@pytest.mark.parametrize(("address", "options"), [("a", {"workers": 2}), ("", {})])
def test_a_mistake_shows_when_the_observable_is_made(address, options):
    with pytest.raises(ConfigError):
        Bus().observable(address, **options)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "reactivex", None)
    with pytest.raises(ConfigError, match=r"eventbus-actors\[rx\]"):
        Bus().observable("a")


def test_the_sensor_example_averages_each_room():
    example = Path(__file__).parents[2] / "examples" / "sensor_average.py"
    shown = subprocess.check_output([sys.executable, example], text=True, timeout=60)
    assert shown.splitlines() == [
        "kitchen: 21.0",
        "cellar: 11.0",
        "kitchen: 24.0",
        "cellar: 14.0",
    ]

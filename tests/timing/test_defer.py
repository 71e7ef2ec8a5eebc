"""`raise Defer(seconds)`."""

import time

import pytest

from eventbus import ConfigError, Defer, Retry
from tests.support import wait_until
from tests.transactions.handlers import LONG, started

PLACES = ["memory", "store", "sqlite", "postgres", "mqtt", "mqtt+store", "rabbit3", "rabbit4"]


@pytest.mark.parametrize("place", PLACES)
def test_the_event_comes_again_at_no_cost_in_attempts(bus_in, place):
    bus, calls, waits = bus_in(place), [], [0.05, 0.7]

    @bus.on("a.b", group="g", retry=Retry(attempts=2, delay=0))
    def handle(event):
        calls.append((time.time(), event.attempt, event.topic, dict(event.headers)))
        if len(calls) <= 2:
            raise Defer(waits[len(calls) - 1])
        assert event.attempt == 2

    started(bus).publish("a.b", 1)
    wait_until(lambda: len(calls) == 4, LONG, bus.status)
    bus.wait_idle(LONG)
    assert [call[1:] for call in calls] == [(attempt, "a.b", {}) for attempt in (1, 1, 1, 2)]
    assert calls[1][0] - calls[0][0] >= waits[0] and calls[2][0] - calls[1][0] >= waits[1]
    counters = bus.status().subscriptions["g"].counters
    assert (counters["deferred"], counters["failed"], counters["dead"]) == (2, 1, 0)


@pytest.mark.parametrize("place", ["memory", "postgres", "rabbit4"])
def test_a_deferred_event_holds_no_prefetch(bus_in, place):
    bus, got = bus_in(place), []

    @bus.on("a", group="g", prefetch=1)
    def handle(event):
        got.append(event.data)
        if event.data < 5:
            raise Defer(3600)

    started(bus)
    for number in range(6):
        bus.publish("a", number)
    wait_until(lambda: got == [*range(6)], LONG, bus.status)


def test_a_deferred_event_keeps_its_place_in_its_key(make_bus):
    bus, got = make_bus(), []

    @bus.on("a", key=lambda event: "one", workers=2)
    def handle(event):
        got.append(event.data)
        if len(got) == 1:
            raise Defer(0.6)

    started(bus).publish("a", 1)
    bus.publish("a", 2)
    wait_until(lambda: got == [1, 1, 2], LONG)


def test_a_bad_delay_is_refused():
    with pytest.raises(ConfigError, match="Defer's delay must be a number"):
        Defer("soon")


def test_it_rolls_back_the_handlers_transaction(make_bus, shop):
    bus, calls = make_bus(shop.url), []

    @bus.on("a", group="g", transaction=shop.begin)
    def handle(event):
        calls.append(event.attempt)
        event.transaction.execute(f"INSERT INTO invoices VALUES ({len(calls)})")
        if len(calls) == 1:
            raise Defer(0.05)

    started(bus).publish("a")
    wait_until(lambda: shop.invoices, LONG, bus.status)
    assert (calls, shop.invoices) == ([1, 1], [2])

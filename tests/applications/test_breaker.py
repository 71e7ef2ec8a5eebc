"""The circuit breaker."""

import threading
from itertools import pairwise

import pytest

from eventbus import Batch, Breaker, Bus, ConfigError, Reject, Retry
from tests.applications import shop
from tests.applications.shop import LONG
from tests.support import wait_until

QUICK = Breaker(failures=3, pause=0.02)


class Bank:
    """A handler that fails while the bank is away, and always for some events."""

    def __init__(self, poison=(), away=True):
        self.away, self.poison = away, poison
        self.calls, self.handled = [], []

    def __call__(self, event):
        self.calls.append((event.data, event.attempt))
        if self.away or event.data in self.poison:
            raise ConnectionError
        self.handled.append(event.data)

    async def asynchronous(self, event):
        self(event)


def run(bus, count, handler, **options):
    bus.subscribe("a", handler, group="g", **{"breaker": QUICK} | options)
    for number in range(count):
        bus.publish("a", number)
    bus.start()


def dead(bus):
    return [letter.event.data for letter in bus.dead_letters("g")]


@pytest.mark.parametrize("kind", ["__call__", "asynchronous"])
@pytest.mark.parametrize("url", ["local", "amqp", "mqtt"], indirect=True)
def test_an_outage_costs_only_the_first_failures(make_bus, url, kind):
    bus, bank, news = make_bus(url), Bank(), []
    bus.subscribe("$bus.breaker.*", lambda event: news.append((event.topic, event.data["name"])))
    run(bus, 40, getattr(bank, kind))
    wait_until(lambda: len(bank.calls) >= 13, LONG)
    status = bus.status()
    assert status.ready and "breaker open" in status.subscriptions["g"].message
    probes = [data for data, _ in bank.calls[3:13]]
    assert all(one != following for one, following in pairwise(probes))
    bank.away = False
    wait_until(lambda: len(bank.handled) == 37, LONG)
    bus.wait_idle(LONG)
    assert dead(bus) == [0, 1, 2]
    assert bank.handled[1:] == sorted(bank.handled[1:])
    assert {attempt for _, attempt in bank.calls} == {1}
    assert news == [("$bus.breaker.open", "g"), ("$bus.breaker.closed", "g")]
    assert bus.status().subscriptions["g"].message == "running"


def test_it_opens_at_once_though_a_worker_holds_many_events(make_bus):
    bus, bank = make_bus(), Bank(poison=range(2000, 3000), away=False)
    run(bus, 3000, bank, breaker=Breaker(failures=3, pause=LONG))
    wait_until(lambda: "breaker open" in bus.status().subscriptions["g"].message, LONG)
    wait_until(lambda: len(dead(bus)) >= 3, LONG, bus.status)
    with pytest.raises(TimeoutError):
        bus.wait_idle(0.2)
    assert (len(bank.calls), dead(bus)) == (2003, [2000, 2001, 2002])


def test_calls_that_were_running_when_it_opened_cost_nothing(make_bus):
    bus, bank, barrier = make_bus(), Bank(), threading.Barrier(8)

    def handle(event):
        if len(bank.calls) < 1:
            barrier.wait(LONG)
        bank(event)

    run(bus, 20, handle, workers=8)
    wait_until(lambda: len(bank.calls) > 10, LONG)
    bank.away = False
    bus.wait_idle(LONG)
    assert (len(dead(bus)), len(bank.handled)) == (3, 17)


def test_a_success_ends_the_row_and_other_failures_do_not_count(make_bus):
    def handle(event):
        errors = [ConnectionError, ConnectionError, None, ValueError, Reject, ValueError, Reject]
        if error := errors[event.data % len(errors)]:
            raise error

    bus = make_bus()
    run(bus, 70, handle, breaker=Breaker(failures=3, pause=LONG, on=ConnectionError))
    bus.wait_idle(LONG)
    assert len(dead(bus)) == 60
    assert "breaker_opened" not in bus.status().subscriptions["g"].counters


def test_bad_events_do_not_keep_it_open_however_small_the_window(make_bus):
    bus, bank = make_bus(), Bank(poison=range(12), away=False)
    run(bus, 20, bank)
    wait_until(lambda: bank.handled, LONG)
    assert bank.handled[0] == 12


@pytest.mark.parametrize("options", [{"key": lambda event: "one"}, {"prefetch": 1}])
def test_where_only_one_event_can_be_tried_later_probes_cost_attempts(make_bus, options):
    bus, bank = make_bus(), Bank(poison=[0], away=False)
    run(bus, 5, bank, retry=Retry(attempts=5, delay=0), **options)
    bus.wait_idle(LONG)
    assert [attempt for data, attempt in bank.calls if data == 0] == [1, 2, 3, 4, 4, 4, 4, 5]
    assert (dead(bus), bank.handled) == ([0], [1, 2, 3, 4])


def test_keys_keep_their_order_through_an_outage(make_bus):
    bus, bank = make_bus(), Bank()
    retry = Retry(attempts=5, delay=0)
    run(bus, 40, bank, key=lambda event: event.data % 4, retry=retry, workers=2)
    wait_until(lambda: len(bank.calls) > 30, LONG)
    bank.away = False
    bus.wait_idle(LONG)
    assert sorted(bank.handled, key=lambda n: n % 4) == sorted(range(40), key=lambda n: n % 4)


def test_a_lone_event_is_tried_for_as_long_as_it_takes(make_bus):
    bus, bank = make_bus(), Bank()
    run(bus, 1, bank, retry=Retry(attempts=4, delay=0))
    wait_until(lambda: len(bank.calls) > 15, LONG)
    bank.away = False
    bus.wait_idle(LONG)
    assert bank.handled == [0]


def test_a_batch_counts_once_and_a_probe_is_one_event(make_bus):
    bus, sizes = make_bus(), []

    def handle(events):
        sizes.append(len(events))
        if len(sizes) < 6:
            raise ConnectionError

    run(bus, 21, handle, batch=Batch(size=4, wait=LONG))
    bus.wait_idle(LONG)
    assert sizes == [4, 4, 4, 1, 1, 1, 4, 4]


def test_timeouts_count_and_their_late_returns_close_nothing(make_bus):
    bus, release, calls = make_bus(), threading.Event(), []

    def handle(event):
        calls.append(event.data)
        release.wait(LONG)

    run(bus, 5, handle, timeout=0.05, breaker=Breaker(failures=2, pause=LONG))
    part = lambda: bus.status().subscriptions["g"]  # noqa: E731
    wait_until(lambda: "breaker open" in part().message, LONG)
    release.set()
    wait_until(lambda: not part().counters["stuck"], LONG)
    assert "breaker open" in part().message and calls == [0, 1]


def test_it_counts_by_class_in_worker_processes(make_bus):
    bus = make_bus()
    run(bus, 10, shop.fail, processes=True, breaker=Breaker(2, 0.02, on=OSError))
    wait_until(lambda: bus.status().subscriptions["g"].counters["failed"] > 10, LONG)
    assert dead(bus) == [0, 1]


def test_a_worker_process_that_cannot_start_counts_and_a_stop_says_what_is_left(make_bus, caplog):
    bus = make_bus()
    run(bus, 6, shop.fail, processes=True, initializer=shop.connect, breaker=Breaker(2, LONG))
    wait_until(lambda: "breaker open" in bus.status().subscriptions["g"].message, LONG)
    with pytest.raises(TimeoutError, match="breaker open"):
        bus.wait_idle(0.1)
    wait_until(lambda: dead(bus) == [0, 1], LONG, bus.status)  # The breaker opens first.
    bus.stop(5)
    assert "ends with its breaker open" in caplog.text


def test_what_it_holds_back_survives_a_lost_connection_and_a_stop(make_bus, vhost4, proxy):
    link, bank = proxy(vhost4.url), Bank()
    bus = make_bus(link.url)
    run(bus, 20, bank)
    wait_until(lambda: len(bank.calls) > 8, LONG)
    bus.flush(LONG)
    link.cut()
    before = len(bank.calls)
    wait_until(lambda: len(bank.calls) > before + 8, LONG)
    bus.stop()
    bank.away = False
    bus.start()
    wait_until(lambda: set(bank.handled) >= set(range(3, 20)), LONG)
    assert bus.status().subscriptions["g"].message == "running"


def test_bad_settings_are_refused():
    with pytest.raises(ConfigError, match="3 problems"):
        Breaker(failures=0, pause=-1, on="OSError")
    with pytest.raises(ConfigError, match=r"must be like Breaker\("):
        Bus().subscribe("a", print, breaker=5)

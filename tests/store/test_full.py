"""A store at its `max_bytes` stops producers, and never the handlers that would empty it."""

import contextlib

import pytest

from eventbus import Address, Bus, Connector, Full, Queue, Retry, Store
from tests.support import wait_until

TIMEOUT = 60
LIMIT = 1 << 20
BODY = bytes(16_000)
A, B, C = Queue("a"), Queue("b"), Queue("c")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"


def bus_on(path, max_bytes=LIMIT, **options):
    return Bus(store=Store(path, max_bytes), codec="bytes", **options)


def fill(bus, address=A):
    """Publish until there is no room. Returns how many fitted."""
    count = 0
    for body in (BODY, BODY):
        with contextlib.suppress(Full):
            while True:
                bus.publish(address, body, timeout=0)
                count += 1
        bus.flush(TIMEOUT)
    return count


def relay(bus, source, target, times=1):
    def handler(event):
        for _ in range(times):
            bus.publish(target, BODY)

    bus.subscribe(source, handler)


def arrivals(bus, address, **options):
    ids = set()
    bus.subscribe(address, lambda event: ids.add(event.id), **options).wait_ready(TIMEOUT)
    return ids


def await_count(bus, ids, count):
    wait_until(lambda: len(ids) >= count, TIMEOUT, bus.status)


@pytest.mark.parametrize("then", ["at once", "after a restart", "under a lower limit"])
def test_a_handler_moves_a_full_store_to_another_queue(path, then):
    with contextlib.ExitStack() as stack:
        bus = stack.enter_context(
            bus_on(path, 4 * LIMIT if then == "under a lower limit" else LIMIT)
        )
        count = fill(bus)
        if then != "at once":
            stack.close()
            bus = stack.enter_context(bus_on(path))
        relay(bus, A, B)
        await_count(bus, arrivals(bus, B), count)
        bus.publish(A, BODY, timeout=TIMEOUT).wait(TIMEOUT)


def test_a_handler_may_publish_to_its_own_queue_in_a_full_store(path):
    with bus_on(path) as bus:
        count, ids = fill(bus), set()

        def twice(event):
            if event.headers:
                ids.add(event.id)
            else:
                bus.publish(A, event.data, headers={"again": True})

        bus.subscribe(A, twice)
        await_count(bus, ids, count)


def test_a_chain_that_multiplies_and_fans_out_drains_within_the_stated_size(path):
    with bus_on(path) as bus:
        count, sizes, refused = fill(bus), [], []

        def multiply(event):
            for _ in range(4):
                try:
                    bus.publish(B, BODY, timeout=0).wait(TIMEOUT)
                except Full:
                    refused.append(True)
                    bus.publish(B, BODY)

        bus.subscribe(A, multiply)
        wait_until(lambda: refused, TIMEOUT)  # It has used up the headroom before others begin.
        ends = [arrivals(bus, "done", group=name) for name in "xy"]
        bus.subscribe("done", lambda _: sizes.append(path.stat().st_size))
        relay(bus, B, C)
        relay(bus, C, "done")
        for ids in ends:
            await_count(bus, ids, 4 * count)
    assert max(sizes) < 2 * LIMIT + 5 * (512 << 10)


def test_retries_and_dead_letters_do_not_stop_a_chain_in_a_full_store(path):
    with bus_on(path) as bus:
        count = fill(bus)
        relay(bus, A, B)

        def fail(event):
            bus.publish(C, BODY)
            raise ValueError

        bus.subscribe(B, fail, retry=Retry(attempts=2, delay=0.5))
        await_count(bus, arrivals(bus, C), 2 * count)
        wait_until(lambda: len(bus.dead_letters(B, 10_000)) == count, TIMEOUT, bus.status)


def test_a_handler_moves_a_full_store_to_the_outbox(path, mqtt_url):
    east = Connector("east", mqtt_url, [Address("all", pattern="#")])
    with bus_on(path, connectors=[east]) as bus:
        ids, count = arrivals(bus, "east/t"), fill(bus)
        relay(bus, A, "east/t")
        await_count(bus, ids, count)


def test_a_handler_cannot_grow_an_unread_queue_without_bound(path):
    with bus_on(path) as bus:
        refused = []

        def flood(event):
            with contextlib.suppress(Full):
                while True:
                    bus.publish(B, BODY, timeout=0).wait(TIMEOUT)
            refused.append(True)

        bus.subscribe(A, flood)
        bus.publish(A, b"")
        wait_until(lambda: refused, TIMEOUT)
    assert 1.8 * LIMIT < path.stat().st_size < 2.1 * LIMIT

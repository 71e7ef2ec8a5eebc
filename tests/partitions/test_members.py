"""What a member does with its partitions, in this process."""

import asyncio
import itertools
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

import pytest

from actors.headers import key_hash
from eventbus import (
    Address,
    Batch,
    Bus,
    ConfigError,
    Connector,
    Defer,
    Forwarder,
    Full,
    Group,
    Queue,
    Retry,
    Router,
    topic,
)
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus
from tests.partitions.helpers import LONG, holds, key_in, send
from tests.support import wait_until


@topic("orders", key="id")
@dataclass
class _Keyed:
    id: str


def key_and_data(event):
    return event.key, event.data


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        ("orders", {"group": "g", "partitions": 12}, "power of two up to 256"),
        ("orders", {"group": "g", "partitions": 512}, "power of two up to 256"),
        ("orders", {"group": "g", "partitions": True}, "power of two up to 256"),
        ("orders", {"partitions": 4}, "Give group="),
        ("orders", {"inline": True, "partitions": 4}, "Leave out partitions"),
        ("orders", {"group": "g", "partitions": 4, "limit": 5}, "partitions and a limit"),
        (Queue("jobs", declare=False), {"partitions": 4}, "Leave out declare=False"),
        (Group("g", "orders", partitions=8), {"partitions": 4}, "partitions=8 already"),
    ],
)
def test_partitions_that_cannot_be_are_refused_at_the_call(address, options, words):
    with pytest.raises(ConfigError, match=words):
        Bus().subscribe(address, print, **options)


def test_partitions_on_several_brokers_are_refused(tmp_path):
    bus = Bus([f"sqlite:///{tmp_path}/a.db", f"sqlite:///{tmp_path}/b.db"])
    with pytest.raises(ConfigError, match="several brokers"):
        bus.subscribe("orders", print, group="g", partitions=4)


def test_a_forwarder_is_no_member(tmp_path):
    east = Connector("east", f"sqlite:///{tmp_path}/east.db", [Address("all", "#")])
    forwarder = Forwarder("up", Group("g", "orders", partitions=4), "east/orders", "out")
    with pytest.raises(ConfigError, match="cannot share the partitions"):
        Bus(connectors=[east], forwarders=[forwarder])


def test_members_in_one_bus_must_agree_and_take_the_count_of_a_declaration(start):
    bus = start()
    bus.declare(Group("g", "orders", partitions=4))
    bus.subscribe("orders", print, group="g")
    holds(bus, 4)
    with pytest.raises(ConfigError, match="partitions=8 here and 4 there"):
        bus.subscribe("orders", print, group="g", partitions=8)


def test_status_shows_who_holds_what_and_who_stands_by(start):
    bus = start()
    for _ in range(3):
        bus.subscribe("orders", print, group="g", partitions=2)

    def messages():
        return sorted(one.message for one in bus.status().subscriptions.values())

    running, idle = "running, with 1 of 2 partitions", "stands by, with no partition of its own"
    wait_until(lambda: messages() == [running, running, idle], LONG, messages)
    bus.wait_idle(LONG)
    status = bus.status()
    shown = status.as_dict()["subscriptions"]["g"]["partitions"]
    assert status.ready
    assert sorted(shown["members"].values()) == [[], [0], [1]]
    assert (shown["count"], shown["held"]) == (2, shown["members"][shown["member"]])
    assert f"Member {shown['member']} (this one): " in str(status)


@pytest.mark.parametrize("batch", [None, Batch(5, 0)])
def test_its_own_key_function_orders_events_beside_their_keys(start, batch):
    running, lock, seen, clashes = set(), threading.Lock(), defaultdict(list), []
    attempts = itertools.count()

    def handle(given):
        events = given if batch else [given]
        keys = {key for e in events for key in (e.key, e.data["shop"])}
        with lock:
            clashes.extend(keys & running)
            running.update(keys)
        time.sleep(0.0005)
        with lock:
            running.difference_update(keys)
            if next(attempts) % 37 == 0:
                raise ValueError("once more")
            for event in events:
                seen[event.key].append(event.data["n"])
                seen[event.data["shop"]].append(event.data["n"])

    bus, chance = start(), random.Random(1)
    options = {"workers": 4, "retry": Retry(9, delay=0.001), "batch": batch}
    bus.subscribe(
        "orders", handle, group="g", partitions=1, key=lambda e: e.data["shop"], **options
    )
    for n in range(400):
        bus.publish("orders", {"n": n, "shop": chance.randrange(6)}, key=chance.randrange(8))
    bus.wait_idle(LONG)
    assert (sum(map(len, seen.values())), clashes) == (800, [])
    assert all(numbers == sorted(numbers) for numbers in seen.values())


def test_other_keys_run_beside_a_slow_one_with_thousands_behind_it(start):
    bus, gate, others = start(), threading.Event(), []
    slow, other = key_in(0, 32), key_in(16, 32)  # Of 16 partitions, both are in the first.

    def handle(event):
        gate.wait(LONG) if event.key == str(slow) else others.append(event.data)

    bus.subscribe("orders", handle, group="g", partitions=16, workers=2)
    send(bus, range(5000), key=slow)
    send(bus, ["other"], key=other)
    wait_until(lambda: others, LONG, bus.status)
    gate.set()


def test_deferred_events_do_not_fill_the_window_of_their_partition(start):
    bus, handled = start(), []

    def handle(event):
        if event.data == "later":
            raise Defer(600)
        handled.append(event.data)

    bus.subscribe("orders", handle, group="g", partitions=64)
    send(bus, range(2000))
    keys = (key for key in itertools.count() if key_hash(str(key)) % 64 == 0)
    for key in itertools.islice(keys, 300):
        bus.publish("orders", "later", key=key)
    bus.publish("orders", "now", key=next(keys))
    wait_until(lambda: "now" in handled, LONG, bus.status)


def test_a_handler_can_gather_many_events_of_one_partition_before_it_acks(start):
    bus, events = start(), []

    def handle(event):
        events.append(event)
        if len(events) % 150 == 0:
            event.ack(multiple=True)

    bus.subscribe("orders", handle, group="g", partitions=16, settle="manual")
    keys = (key for key in itertools.count() if key_hash(str(key)) % 16 == 0)
    for key in itertools.islice(keys, 300):
        bus.publish("orders", key=key)
    wait_until(lambda: bus.status().subscriptions["g"].counters["acked"] == 300, LONG, bus.status)


def test_large_bodies_keep_the_windows_of_all_partitions_small(start):
    bus, gate, body = start(), threading.Event(), bytes(1 << 20)
    bus.subscribe("orders", lambda event: gate.wait(LONG), group="g", partitions=16, workers=8)
    holds(bus, 16)
    with pytest.raises(Full):
        for key in range(1000):
            bus.publish("orders", body, key=key, timeout=0.5)
    assert bus.status().subscriptions["g"].counters["in_flight"] <= 48 + 3 * 16
    gate.set()


def test_a_blocked_partition_is_a_stall_though_the_others_go_on(start, monkeypatch):
    monkeypatch.setattr("actors.subscription.progress.CHECK_EVERY", 0.1)
    monkeypatch.setattr("actors.stall.CHECK_EVERY", 0.1)
    bus, gate = start(), threading.Event()
    options = {"group": "g", "partitions": 2, "workers": 3, "prefetch": 5}
    bus.subscribe("orders", lambda event: event.data and gate.wait(LONG), **options)
    send(bus, [True] * 10, key=key_in(0, 2))

    def stalled():
        bus.publish("orders", False, key=key_in(1, 2))
        return "blocked key" in bus.status().message

    wait_until(stalled, LONG, bus.status)
    gate.set()
    wait_until(lambda: bus.status().ready, LONG, bus.status)


def test_a_partition_that_keeps_the_others_in_the_queue_is_a_stall(start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.memory._partitions._MOST_SORTED", 10)
    monkeypatch.setattr("eventbus.transports.memory._partitions.STALL_AFTER", 0.1)
    bus, gate, seen = start(), threading.Event(), []
    bus.subscribe("orders", lambda e: seen.append(gate.wait(LONG)), group="g", partitions=2)
    holds(bus, 2)
    send(bus, range(1000), key=key_in(0, 2))
    wait_until(lambda: "does not move" in bus.status().message, LONG, bus.status)
    gate.set()
    wait_until(lambda: len(seen) == 1000 and bus.status().ready, LONG, bus.status)


def test_a_hand_over_waits_for_a_manual_ack_but_not_for_ever(start, monkeypatch):
    monkeypatch.setattr("actors.subscription.partitions.LONGEST_HAND_OVER", 1.0)
    bus, old, new = start(), [], []
    options = {"group": "g", "partitions": 4, "settle": "manual"}
    bus.subscribe("orders", old.append, **options)
    for partition in (2, 3):
        send(bus, ["first", "second"], key=key_in(partition, 4))
    wait_until(lambda: len(old) == 2, LONG)
    acked, forgotten = old
    bus.subscribe("orders", lambda event: (new.append(key_and_data(event)), event.ack()), **options)
    wait_until(lambda: len(bus.status().subscriptions["g"].partitions.members) == 2, LONG)
    acked.ack()
    wait_until(lambda: (forgotten.key, "second") in new, LONG, bus.status)
    assert (acked.key, "first") not in new
    assert [data for key, data in new if key == forgotten.key] == ["first", "second"]


def test_a_stop_delivers_what_was_published_to_all_members():
    seen = []
    with Bus() as bus:
        for _ in range(3):
            bus.subscribe("orders", seen.append, group="g", partitions=8)
        for number in range(500):
            bus.publish("orders", number, key=number % 20)
    assert sorted(event.data for event in seen) == list(range(500))


def test_a_router_coroutines_and_worker_processes_keep_the_order():
    async def main():
        async def handle(event):
            await asyncio.sleep(random.random() / 1000)
            seen[event.key].append(event.data)

        router = Router(group="g", partitions=4, workers=8)
        router.subscribe("orders", handle)
        async with AsyncBus() as bus:
            bus.include(router)
            for number in range(60):
                await bus.publish("orders", number, key=number % 3)
            await bus.wait_idle(LONG)

    seen = defaultdict(list)
    asyncio.run(main())
    assert seen == {str(key): list(range(key, 60, 3)) for key in range(3)}
    with TestBus() as bus:
        bus.subscribe("orders", key_and_data, group="g", partitions=4, processes=True)
        assert bus.request(_Keyed("a"), timeout=LONG) == ["a", {"id": "a"}]

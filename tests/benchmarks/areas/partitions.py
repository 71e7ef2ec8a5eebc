"""Partitioned groups: what 16 partitions cost, how members add up, and how long a hand-over takes.

The events have 1,000 keys, in turn, also for the group with no partitions.
"""

import contextlib
import signal
import subprocess
import sys
import threading
import time
from functools import partial

from tests.benchmarks.areas.sql import GROUP, Database
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, Meter, Tally
from tests.support import wait_until

KEYS = 1000
HEARTBEAT = 2
_TITLES = {
    "rabbitmq": "on RabbitMQ",
    "postgres": "on PostgreSQL",
    "sqlite": "on SQLite",
    "memory": "in one process",
}
_OWNER = """
import sys, time
from eventbus import Bus

def handle(event):
    print(flush=True)
    time.sleep(0.02)

bus = Bus(sys.argv[1])
subscription = bus.subscribe(sys.argv[2], handle, group=sys.argv[3], partitions=16)
bus.start()
while not ((own := bus.status().subscriptions[subscription.name].partitions) and own.held):
    time.sleep(0.01)
print(flush=True)
bus.run()
"""


def _url(setting, place):
    return Database(setting).url if place == "sqlite" else setting.url


def _held(bus):
    members = bus.status().subscriptions.values()
    return [one.partitions.held if one.partitions else () for one in members]


def _publish(bus, events):
    for number in range(events):
        bus.publish(TOPIC, EVENT, key=number % KEYS)
    bus.flush(TIMEOUT)


def one_member(setting, place, partitions):
    """It drains a backlog, and is timed from its first event until it has closed."""
    from eventbus import Bus, Group

    group, meter = Group(GROUP, PATTERN, partitions=partitions), Meter()
    tally = Tally(setting.events, meter.restart)
    with Bus(_url(setting, place)) as bus:
        if place == "memory":  # Its queue is bounded, so there the events are published meanwhile.
            bus.subscribe(group, tally.handler)
            bus.wait_ready(TIMEOUT)
            _publish(bus, setting.events)
        else:
            bus.declare(group)
            _publish(bus, setting.events)
            bus.subscribe(group, tally.handler)
        tally.wait()
    return meter.read(setting.events)


def members(setting, place, count):
    """Each has a bus of its own, unless that is the broker. Timed from the first publish."""
    from eventbus import Bus

    tally = Tally(setting.events)

    def handle(event):
        time.sleep(0.01)
        tally.tick(event.data)

    with contextlib.ExitStack() as stack:
        own = 1 if place == "memory" else count
        buses = [stack.enter_context(Bus(_url(setting, place))) for _ in range(own)]
        for number in range(count):
            buses[number % own].subscribe(PATTERN, handle, group=GROUP, partitions=16)
        wait_until(lambda: {len(h) for bus in buses for h in _held(bus)} == {16 // count}, TIMEOUT)
        meter = Meter()
        _publish(buses[0], setting.events)
        tally.wait()
        return meter.read(setting.events)


def hand_over(setting, place, how):
    """From a signal to the owner of a busy partition, until another member calls its handler."""
    from actors.headers import key_hash
    from eventbus import Bus

    url, called = f"{_url(setting, place)}?heartbeat={HEARTBEAT}", threading.Event()
    command = [sys.executable, "-c", _OWNER, url, PATTERN, GROUP]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner, Bus(url) as bus:
        try:
            owner.stdout.readline()  # Alone, this bus would pass 8 partitions on its way to 16.
            bus.subscribe(PATTERN, lambda event: called.set(), group=GROUP, partitions=16)
            wait_until(lambda: len(_held(bus)[0]) == 8, TIMEOUT)
            key = next(k for k in range(KEYS) if key_hash(str(k)) % 16 not in _held(bus)[0])
            for _ in range(500):
                bus.publish(TOPIC, EVENT, key=key)
            owner.stdout.readline()
            began = time.perf_counter()
            owner.send_signal(how)
            assert called.wait(TIMEOUT)
            return {"seconds": time.perf_counter() - began}
        finally:
            owner.kill()


def _comparisons(place):
    where, broker = _TITLES[place], place if place in ("postgres", "rabbitmq") else None
    drain, sleep = partial(one_member, place=place), partial(members, place=place)
    yield Comparison(
        f"one-{place}",
        f"one member with a no-op handler, {where}",
        Contender("16 partitions", partial(drain, partitions=16), 50_000),
        targets=(Target(0.6),),
        peers=(Contender("no partitions", partial(drain, partitions=None), 50_000),),
        variants=(Contender("256 partitions", partial(drain, partitions=256), 10_000),),
        broker=broker,
    )
    yield Comparison(
        f"four-{place}",
        f"handlers that sleep 10 ms, with 16 partitions {where}",
        Contender("four members", partial(sleep, count=4), 2000),
        targets=(Target(3.5),),
        peers=(Contender("one member", partial(sleep, count=1), 300),),
        broker=broker,
    )
    ends = ("stop", "a clean stop", signal.SIGTERM, 1), ("kill", "kill -9", signal.SIGKILL, 8)
    for name, what, how, most in ends if place != "memory" else ():
        yield Comparison(
            f"{name}-{place}",
            f"a hand-over after {what}, with heartbeats of {HEARTBEAT} s {where}",
            Contender("eventbus", partial(hand_over, place=place, how=how), 2),
            targets=(Target(most, "seconds"),),
            broker=broker,
        )


COMPARISONS = [comparison for place in _TITLES for comparison in _comparisons(place)]

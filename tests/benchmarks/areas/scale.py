"""How the bus grows on RabbitMQ: with the body, the fan-out and the number of subscriptions."""

import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATIENCE, PATTERN, TOPIC, Meter, Tally
from tests.support import Proxy, wait_until

IDLE_SECONDS = 10


def bodies(setting, size):
    from eventbus import Bus

    tally, body = Tally(setting.events), bytes(size)
    with Bus(setting.url, max_pending=max(10, min(10_000, 10**8 // size))) as bus:
        bus.subscribe(PATTERN, lambda _: tally.tick(EVENT), group="sizes")
        bus.wait_ready(PATIENCE)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, body)
        tally.wait()
        return meter.read(setting.events)


def fan_out(setting, width):
    """The rate counts deliveries."""
    from eventbus import Bus

    published = max(setting.events // width, 1)
    tally = Tally(published * width)
    with Bus(setting.url) as bus:
        for _ in range(width):
            bus.subscribe(PATTERN, tally.handler)
        bus.wait_ready(PATIENCE)
        meter = Meter()
        for _ in range(published):
            bus.publish(TOPIC, EVENT)
        tally.wait()
        return meter.read(published * width)


def subscriptions(setting):
    """Each has had an event, so each has a worker. `memory` is the whole process's."""
    from eventbus import Bus

    tally = Tally(setting.events)
    with Proxy(setting.url) as link, Bus(link.url) as bus:
        for number in range(setting.events):
            bus.subscribe(f"orders.{number}", tally.handler, group=f"group{number}")
        bus.wait_ready(PATIENCE)
        for number in range(setting.events):
            bus.publish(f"orders.{number}", EVENT)
        tally.wait()
        memory = psutil.Process().memory_info().rss
        wait_until(lambda: psutil.Process().num_threads() < setting.events + 20, PATIENCE)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        load = (time.process_time() - before) / IDLE_SECONDS * 100
        began = time.perf_counter()
        link.cut()
        wait_until(lambda: not bus.status().ready, PATIENCE)
        bus.wait_ready(PATIENCE)
        return {"resident": memory / 1e6, "load": load, "seconds": time.perf_counter() - began}


def import_time(setting):
    code = "import time; t = time.perf_counter(); import eventbus; print(time.perf_counter() - t)"
    command = [sys.executable, "-I", "-c", code]  # Isolated, so that bytecode is cached.
    runs = [float(subprocess.check_output(command)) for _ in range(setting.events)]
    return {"seconds": statistics.median(runs)}


def _growth(name, title, measure, steps):
    first, *rest = (Contender(label, partial(measure, **how), n) for label, how, n in steps)
    return Comparison(name, title, first, (), beside=tuple(rest), broker="rabbitmq", max_rounds=1)


COMPARISONS = [
    _growth(
        "bodies",
        "persistent events of growing size, publish to handler",
        bodies,
        [
            (f"{size:,} B", {"size": size}, events)
            for size, events in [(250, 20_000), (25_000, 4000), (10**6, 200), (10**7, 20)]
        ],
    ),
    _growth(
        "fan-out",
        "deliveries to transient subscriptions that all match",
        fan_out,
        [(f"to {width}", {"width": width}, 40_000) for width in (1, 10, 100)],
    ),
    Comparison(
        "subscriptions",
        "groups that each had an event: memory, idle load, recovery from a cut",
        Contender("1,000", subscriptions, 1000),
        targets=(Target(150, "resident"), Target(1, "load"), Target(5, "seconds")),
        beside=(Contender("100", subscriptions, 100),),
        broker="rabbitmq",
        max_rounds=1,
    ),
    Comparison(
        "import",
        "import eventbus",
        Contender("eventbus", import_time, 9),
        targets=(Target(0.15, "seconds"),),
        max_rounds=1,
    ),
]

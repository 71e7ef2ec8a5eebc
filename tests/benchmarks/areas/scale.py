"""How the bus grows on RabbitMQ: with the body, the fan-out and the number of subscriptions."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from subprocess import PIPE

import psutil

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import (
    EVENT,
    PATTERN,
    TIMEOUT,
    TOPIC,
    Meter,
    Tally,
    cpu_time,
    peak_memory,
)
from tests.support import Proxy, wait_until

IDLE_SECONDS = 10  # A whole heartbeat period.


def bodies(setting, size):
    from eventbus import Bus

    def handle(event):
        sizes.add(len(event.data))
        tally.tick(EVENT)

    tally, body, sizes = Tally(setting.events), os.urandom(size), set()
    with Bus(setting.url, max_pending=max(10, min(10_000, 10**8 // size))) as bus:
        bus.subscribe(PATTERN, handle, group="sizes")
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, body)
        tally.wait()
        figures = meter.read(setting.events)
    assert sizes == {size}, f"The handler got bodies of {sizes} bytes."
    return {**figures, "bandwidth": figures["rate"] * size / 1e6, "peak": peak_memory()}


def fan_out(setting, width):
    """The rate counts deliveries."""
    from eventbus import Bus

    published = max(setting.events // width, 1)
    tally = Tally(published * width)
    with Bus(setting.url) as bus:
        for _ in range(width):
            bus.subscribe(PATTERN, tally.handler)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(published):
            bus.publish(TOPIC, EVENT)
        tally.wait()
        return {**meter.read(published * width), "peak": peak_memory()}


def subscriptions(setting):
    """Each group has had an event, so each has a worker. The memory is the whole program's."""
    with Proxy(setting.url) as link:
        arguments = map(str, (link.url, setting.events, TIMEOUT))
        command = [sys.executable, "-m", "tests.benchmarks.many_groups", *arguments]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as child:

            def have(order, meanwhile=lambda: None):
                print(order, file=child.stdin, flush=True)
                meanwhile()
                assert child.stdout.readline() == "done\n", f"The program failed to {order}."

            program = psutil.Process(child.pid)
            have("reach")
            resident = program.memory_info().rss / 1e6
            wait_until(lambda: program.num_threads() < setting.events + 20, TIMEOUT)
            before = cpu_time(child.pid)
            time.sleep(IDLE_SECONDS)
            load = (cpu_time(child.pid) - before) / IDLE_SECONDS * 100
            began = time.perf_counter()
            have("recover", link.cut)
            seconds = time.perf_counter() - began
            have("reach")  # Or `ready` was not honest.
            peak = peak_memory(child.pid)
    return {"resident": resident, "peak": peak, "load": load, "seconds": seconds}


def stop_time(setting):
    from eventbus import Bus

    bus = Bus(setting.url)
    for number in range(setting.events):
        bus.subscribe(f"orders.{number}", print)
    with bus:
        bus.wait_ready(TIMEOUT)
        time.sleep(IDLE_SECONDS / 5)
        began = time.perf_counter()
        bus.stop(1)
        return {"seconds": time.perf_counter() - began}


def import_time(setting):
    code = "import time; t = time.perf_counter(); import eventbus; print(time.perf_counter() - t)"
    command = [sys.executable, "-I", "-c", code]  # Isolated, so that bytecode is cached.
    runs = [float(subprocess.check_output(command)) for _ in range(setting.events)]
    return {"seconds": statistics.median(runs)}


def _growth(name, title, measure, steps):
    first, *rest = (Contender(label, partial(measure, **how), n) for label, how, n in steps)
    return Comparison(name, title, first, (), variants=tuple(rest), broker="rabbitmq", max_rounds=3)


COMPARISONS = [
    _growth(
        "bodies",
        "persistent events of growing size, publish to handler",
        bodies,
        [
            (f"{size:,} B", {"size": size}, events)
            for size, events in [
                (250, 20_000),
                (2_500, 12_000),
                (25_000, 5_000),
                (250_000, 1_000),
                (10**6, 300),
                (10**7, 30),
            ]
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
        variants=(Contender("100", subscriptions, 100),),
        broker="rabbitmq",
        max_rounds=2,
    ),
    Comparison(
        "stop",
        "stop(1) with 1,000 transient subscriptions on RabbitMQ",
        Contender("eventbus", stop_time, 1000),
        targets=(Target(3, "seconds"),),
        broker="rabbitmq",
        max_rounds=3,
    ),
    Comparison(
        "import",
        "import eventbus",
        Contender("eventbus", import_time, 9),
        targets=(Target(0.15, "seconds"),),
        max_rounds=1,
    ),
]

"""In one process: from publish to the handler.

The contenders are held to one core, which is all that the GIL lets them use. Spread over two,
pykka's sender and receiver fall into handing their inbox's lock back and forth through the kernel,
for a share of the messages that differs from run to run. One core is its fastest case, and steady.
"""

import os
from functools import partial

from tests.benchmarks.comparison import Comparison, Contender
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, Meter, Tally


def on_one_core(measure, setting):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # New threads inherit it.
    try:
        return measure(setting)
    finally:
        os.sched_setaffinity(0, cores)


def bus_publish(setting, codec, telemetry=None):
    from eventbus import Bus

    tally = Tally(setting.events)
    with Bus(codec=codec, telemetry=telemetry) as bus:
        bus.subscribe(PATTERN, tally.handler)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        tally.wait()
        return meter.read(setting.events)


def pykka_tell(setting):
    import pykka

    tally = Tally(setting.events)
    tick = tally.tick

    class Receiver(pykka.ThreadingActor):
        use_daemon_thread = True

        def on_receive(self, message):
            tick(message)

    actor = Receiver.start()
    meter = Meter()
    for _ in range(setting.events):
        actor.tell(EVENT)
    tally.wait()
    figures = meter.read(setting.events)
    actor.stop()
    return figures


def blinker_send(setting):
    import blinker

    tally = Tally(setting.events)
    tick = tally.tick
    signal = blinker.Signal()
    signal.connect(lambda sender, data: tick(data), weak=False)
    meter = Meter()
    for _ in range(setting.events):
        signal.send(TOPIC, data=EVENT)
    tally.wait()
    return meter.read(setting.events)


_json = partial(bus_publish, codec="json")
_reference = partial(bus_publish, codec="reference")

COMPARISONS = [
    Comparison(
        "json",
        "in-process, JSON, publish to handler, on one core",
        Contender("eventbus", partial(on_one_core, _json), 250_000),
        targets=(),
        peers=(Contender("pykka tell, no encoding", partial(on_one_core, pykka_tell), 250_000),),
        variants=(
            Contender("eventbus, on any core", _json, 100_000),
            Contender("pykka tell, on any core", pykka_tell, 100_000),
        ),
    ),
    Comparison(
        "reference",
        "in-process, by reference, publish to handler, on one core",
        Contender("eventbus", partial(on_one_core, _reference), 300_000),
        targets=(),
        peers=(
            Contender("blinker send, synchronous", partial(on_one_core, blinker_send), 300_000),
        ),
        variants=(Contender("eventbus, on any core", _reference, 150_000),),
    ),
]

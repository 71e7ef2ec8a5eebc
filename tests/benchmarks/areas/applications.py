"""In one process, on one core: `emit` beside blinker, and a router's group."""

import itertools
from functools import partial

from tests.benchmarks.areas.local import on_one_core
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, TIMEOUT, TOPIC, Meter, Tally


def bus_emit(setting, handlers):
    from eventbus import Bus

    tally, bus = Tally(setting.events * handlers), Bus()
    for _ in range(handlers):
        bus.subscribe(TOPIC, tally.handler, inline=True)
    meter = Meter()
    for _ in range(setting.events):
        bus.emit(TOPIC, EVENT)
    tally.wait()
    return meter.read(setting.events)


def blinker_send(setting, handlers):
    import blinker

    tally, signal = Tally(setting.events * handlers), blinker.Signal()
    tick = tally.tick
    for _ in range(handlers):
        signal.connect(lambda sender, data: tick(data), weak=False)
    meter = Meter()
    for _ in range(setting.events):
        signal.send(TOPIC, data=EVENT)
    tally.wait()
    return meter.read(setting.events)


def group(setting, routed, handlers=50):
    from eventbus import Bus, Router

    topics = [f"orders.kind{number}" for number in range(handlers)]
    tally, router = Tally(setting.events), Router(group="billing")
    with Bus() as bus:
        if routed:
            for topic in topics:
                router.subscribe(topic, tally.handler)
            bus.include(router)
        else:
            bus.subscribe("orders.*", tally.handler, group="billing")
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for topic in itertools.islice(itertools.cycle(topics), setting.events):
            bus.publish(topic, EVENT)
        tally.wait()
        return meter.read(setting.events)


def contender(label, measure, events, **options):
    return Contender(label, partial(on_one_core, partial(measure, **options)), events)


COMPARISONS = [
    *(
        Comparison(
            f"emit-{handlers}",
            f"emit to {words}, on one core",
            contender("eventbus", bus_emit, events, handlers=handlers),
            targets=(Target(1),),
            peers=(contender("blinker send", blinker_send, events, handlers=handlers),),
        )
        for handlers, words, events in ((1, "one handler", 600_000), (10, "ten handlers", 150_000))
    ),
    Comparison(
        "router",
        "a router's group with 50 handlers, JSON, publish to handler, on one core",
        contender("eventbus, a router", group, 200_000, routed=True),
        targets=(Target(0.85),),
        peers=(contender("eventbus, one plain subscription", group, 200_000, routed=False),),
    ),
]

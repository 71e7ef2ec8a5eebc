"""In one process: from publish to the handler."""

from functools import partial

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATIENCE, PATTERN, TOPIC, Meter, Tally


def bus_publish(setting, codec):
    from eventbus import Bus

    tally = Tally(setting.events)
    with Bus(codec=codec) as bus:
        bus.subscribe(PATTERN, tally.handler)
        bus.wait_ready(PATIENCE)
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
    return meter.read(setting.events)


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


COMPARISONS = [
    Comparison(
        "json",
        "in-process, JSON, publish to handler",
        Contender("eventbus", partial(bus_publish, codec="json"), 300_000),
        targets=(Target(1), Target(1.5)),
        peers=(Contender("pykka tell, no encoding", pykka_tell, 300_000),),
    ),
    Comparison(
        "reference",
        "in-process, by reference, publish to handler",
        Contender("eventbus", partial(bus_publish, codec="reference"), 500_000),
        targets=(Target(1),),
        peers=(Contender("blinker send, synchronous", blinker_send, 500_000),),
    ),
]

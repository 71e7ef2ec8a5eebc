"""The SQLite store, as an outbox and as a queue with no server.

Every contender uses WAL and syncs each commit. The bus commits in groups, since its `publish`
returns a receipt; the peers' calls block, so they commit each event alone.
"""

import json
from functools import partial

import psutil

from tests.benchmarks.areas.rabbitmq import bus_publish
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, TIMEOUT, TOPIC, Meter, Tally, encode


def bus_queue(setting):
    from eventbus import Bus, Queue

    jobs, tally = Queue("jobs"), Tally(setting.events)
    with Bus(store=setting.folder / "bus.db") as bus:
        bus.subscribe(jobs, tally.handler)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            receipt = bus.publish(jobs, EVENT)
        receipt.wait(TIMEOUT)
        tally.wait()
        bus.wait_idle(TIMEOUT)
        return meter.read(setting.events)


# The peers fill and then drain on one thread, which spares them contention for the file.


def huey_queue(setting):
    from huey import SqliteHuey

    tally = Tally(setting.events)
    huey = SqliteHuey(filename=str(setting.folder / "huey.db"), fsync=True, results=False)
    job = huey.task()(tally.tick)
    meter = Meter()
    for _ in range(setting.events):
        job(EVENT)
    while task := huey.dequeue():
        huey.execute(task)
    tally.wait()
    return meter.read(setting.events)


def persist_queue(setting):
    from persistqueue import SQLiteAckQueue

    tally = Tally(setting.events)
    jobs = SQLiteAckQueue(str(setting.folder / "queue"), auto_commit=True)
    meter = Meter()
    for _ in range(setting.events):
        jobs.put(encode(EVENT))
    for _ in range(setting.events):
        job = jobs.get(raw=True)
        tally.tick(json.loads(job["data"]))
        jobs.ack(id=job["pqid"])
    tally.wait()
    return meter.read(setting.events)


def bus_spool(setting):
    from eventbus import Bus

    process = psutil.Process()
    bus = Bus(setting.url, store=setting.folder / "bus.db")
    bus.start()
    bus.publish(TOPIC, EVENT).wait(TIMEOUT)
    before = peak = process.memory_info().rss
    meter = Meter()
    for number in range(setting.events):
        receipt = bus.publish(TOPIC, EVENT)
        if number % 5_000 == 0:
            peak = max(peak, process.memory_info().rss)
    receipt.wait(TIMEOUT)
    figures = meter.read(setting.events)
    peak = max(peak, process.memory_info().rss)
    bus.stop(timeout=5)
    return {**figures, "memory": (peak - before) / 1e6}


COMPARISONS = [
    Comparison(
        "publish",
        "confirmed publish to RabbitMQ, with a store",
        Contender("eventbus with a store", partial(bus_publish, stored=True), 40_000),
        targets=(Target(0.6),),
        peers=(Contender("eventbus without", bus_publish, 40_000),),
        broker="rabbitmq",
        leaves=1,
    ),
    Comparison(
        "queue",
        "durable in-process queue, publish to ack",
        Contender("eventbus", bus_queue, 50_000),
        targets=(Target(5),),
        peers=(
            Contender("huey", huey_queue, 2_000),
            Contender("persist-queue", persist_queue, 1_000),
        ),
    ),
    Comparison(
        "spool",
        "a million events spooled while the broker is away",
        Contender("eventbus", bus_spool, 1_000_000),
        targets=(Target(50, "memory"),),
        broker="absent",
        max_rounds=1,
    ),
]

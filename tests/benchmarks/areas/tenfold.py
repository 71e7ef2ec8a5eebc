"""Features at a usual size and at ten times that, to show a cost that grows faster than the size.

Partitions, delayed events and the console have their large sizes in their own areas.
"""

import contextlib
import dataclasses
import statistics
import time
from datetime import datetime
from functools import partial

from tests.benchmarks.areas import applications, operating, pools, sql
from tests.benchmarks.comparison import Comparison, Contender
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, Meter, Tally
from tests.support import wait_until

TICK_SECONDS, TICKS = 2, 2


def outbox(setting):
    """Events that were committed while the bus was stopped, relayed to a handler."""
    from eventbus import Bus

    database, tally = sql.Database(setting), Tally(setting.events)
    bus = Bus(name="shop", database=database.url)
    bus.migrate()
    with contextlib.closing(database.connect()) as connection:
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT, transaction=connection)
        connection.commit()
    bus.subscribe(PATTERN, tally.handler, group=sql.GROUP)
    meter = Meter()
    with bus:
        tally.wait()
    return meter.read(setting.events)


def schedules(setting):
    """As many schedules as the contender has events. They all fall due at the same moments."""
    from eventbus import Bus

    bus, late = Bus(sql.Database(setting).url), []

    @bus.on(TOPIC, group=sql.GROUP)
    def note(event):
        due = datetime.fromisoformat(event.id.partition("@")[2])
        late.append((time.time() - due.timestamp()) * 1e6)

    for number in range(setting.events):
        bus.schedule(TOPIC, name=f"job-{number}", every=TICK_SECONDS)
    with bus:
        wait_until(lambda: len(late) >= TICKS * setting.events, TIMEOUT)
    cuts = statistics.quantiles(late, n=100, method="inclusive")
    return {"median": cuts[49], "p99": cuts[98]}


def asyncapi(setting):
    """As many handlers as the contender has events, each with a type of its own."""
    from eventbus import Bus, Event

    bus = Bus(name="shop")
    for number in range(setting.events):
        kind = dataclasses.make_dataclass(f"Order{number}", [("id", int), ("note", str)])

        def handle(event):
            pass

        handle.__annotations__["event"] = Event[kind]
        bus.subscribe(f"orders.kind{number}", handle, group=f"group-{number}")
    began = time.perf_counter()
    assert len(bus.asyncapi()["operations"]) == setting.events
    return {"seconds": time.perf_counter() - began}


def by_events(name, title, measure, usual, broker=None):
    """A comparison whose size is its number of events."""
    first, second = (Contender(f"{size:,}", measure, size) for size in (usual, 10 * usual))
    return Comparison(name, title, first, (), variants=(second,), broker=broker, max_rounds=1)


def by_option(name, title, measure, option, usual, events):
    """A comparison whose size is an option of its measurement."""
    sizes = usual, 10 * usual
    first, second = (Contender(f"{n:,}", partial(measure, **{option: n}), events) for n in sizes)
    return Comparison(name, title, first, (), variants=(second,), max_rounds=1)


_router = partial(applications.group, routed=True)
_children = partial(pools.bus_pool, handler=pools.do_nothing, warm_up=2_000, processes=True)
_replay = partial(operating.replay_one, place="classic")

COMPARISONS = [
    by_option("emit", "emit to so many handlers", applications.bus_emit, "handlers", 10, 20_000),
    by_option("router", "a router's group of so many handlers", _router, "handlers", 50, 100_000),
    by_option("children", "no-op jobs in so many child processes", _children, "workers", 2, 50_000),
    by_events("drain", "drain so many events on PostgreSQL", sql.bus_drain, 50_000, "postgres"),
    by_events("idle", "so many idle groups on PostgreSQL", sql.idle, 100, "postgres"),
    by_events("outbox", "relay so many events from an outbox in SQLite", outbox, 5_000),
    by_events("schedules", "lateness of so many schedules on SQLite", schedules, 50),
    by_events(
        "replay", "replay one of so many dead letters on RabbitMQ", _replay, 5_000, "rabbitmq"
    ),
    by_events("asyncapi", "the AsyncAPI document of so many handlers", asyncapi, 100),
]

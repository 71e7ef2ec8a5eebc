"""Features at a usual size and at ten times that, to show a cost that grows faster than the size.

Partitions, delayed events and the console have their large sizes in their own areas.
"""

import contextlib
import dataclasses
import statistics
import threading
import time
from datetime import datetime
from functools import partial

from tests.benchmarks.areas import applications, operating, pools, sql, telemetry
from tests.benchmarks.areas.time import cancel
from tests.benchmarks.comparison import Comparison, Contender
from tests.benchmarks.pair import Ends
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, Meter, Tally, encode
from tests.support import wait_until

TICK_SECONDS, TICKS = 2, 2
DEFER_SECONDS = 0.5  # The least for which an event waits in the database, not in memory.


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


def defer(setting):
    """Each event is deferred once. The rate includes one such wait, so compare the CPU time."""
    from eventbus import Defer

    deferred = set()

    def defer_once(event):
        if event.id not in deferred:
            deferred.add(event.id)
            raise Defer(DEFER_SECONDS)

    figures = sql.bus_drain(setting, defer_once)
    assert len(deferred) == setting.events, f"{len(deferred)} events were deferred."
    return figures


def on_dead(setting):
    """From publish, through a handler that fails, to `on_dead`."""
    from eventbus import Bus

    def fail(event):
        raise ValueError("out of stock")

    tally = Tally(setting.events)
    with Bus(on_dead=lambda letter: tally.tick(letter.event.data)) as bus:
        bus.subscribe(PATTERN, fail, group=sql.GROUP)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        tally.wait()
        return meter.read(setting.events)


def breaker_closed(setting):
    from eventbus import Breaker

    return sql.bus_drain(setting, breaker=Breaker())


def breaker_held(setting):
    """From the end of an outage until the events that the open breaker held are all handled."""
    from eventbus import Breaker, Bus, Retry

    tally, mended = Tally(setting.events), threading.Event()

    def handle(event):
        if not mended.is_set():
            raise ConnectionError("the bank is down")
        tally.tick(event.data)

    options = {"breaker": Breaker(1, pause=0.01), "retry": Retry(100, delay=0.01)}
    with Bus() as bus:
        bus.subscribe(PATTERN, handle, group=sql.GROUP, limit=setting.events, **options)
        bus.wait_ready(TIMEOUT)
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        bus.flush(TIMEOUT)
        wait_until(lambda: "breaker_opened" in bus.status().subscriptions[sql.GROUP].counters)
        meter = Meter()
        mended.set()
        tally.wait()
        return meter.read(setting.events)


def expose(setting):
    """From a client of one node to a client of the other, until each echo is dropped too."""
    from eventbus import Address, Bus, Connector

    ends, tally = Ends.of(setting.url), Tally(setting.events)
    east = Connector("east", ends.target, [Address("orders", pattern=PATTERN, expose="both")])
    bridge = Bus(ends.source, name="edge", connectors=[east])
    with bridge, Bus(ends.source) as shop, Bus(ends.target) as warehouse:
        warehouse.subscribe(PATTERN, tally.handler, group=sql.GROUP)
        for bus in (bridge, shop, warehouse):
            bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            shop.publish(f"east.{TOPIC}", EVENT)
        tally.wait()
        wait_until(
            lambda: bridge.status().forwarders["east.in"].counters.get("echoes") == setting.events,
            TIMEOUT,
        )
        return meter.read(setting.events)


def control_plane(setting, channels):
    """The messages go to the channels in turn, and must arrive in that order."""
    from eventbus import ControlPlaneManager

    plane, tally, heard = ControlPlaneManager(setting.url, ordered=True), Tally(setting.events), []
    sent = [encode(EVENT | {"id": number}) for number in range(setting.events)]
    for number in range(channels):
        plane.add_subscription_channel(
            f"pump.{number}.*", [heard.append, lambda _: tally.tick(EVENT)]
        )
    with plane:
        plane.bus.wait_ready(TIMEOUT)
        meter = Meter()
        for number, payload in enumerate(sent):
            plane.publish_message(f"pump.{number % channels}.status", payload)
        tally.wait()
        figures = meter.read(setting.events)
    assert heard == sent, "The messages came out of order."
    return figures


def by_events(name, title, measure, usual, broker=None):
    """A comparison whose size is its number of events."""
    first, second = (Contender(f"{size:,}", measure, size) for size in (usual, 10 * usual))
    return Comparison(name, title, first, (), variants=(second,), broker=broker, max_rounds=1)


def by_option(name, title, measure, option, usual, events, broker=None):
    """A comparison whose size is an option of its measurement."""
    sizes = usual, 10 * usual
    first, second = (Contender(f"{n:,}", partial(measure, **{option: n}), events) for n in sizes)
    return Comparison(name, title, first, (), variants=(second,), broker=broker, max_rounds=1)


_router = partial(applications.group, routed=True)
_children = partial(pools.bus_pool, handler=pools.do_nothing, warm_up=2_000, processes=True)
_replay = partial(operating.replay_one, place="classic")
_cancel = partial(cancel, place="sqlite")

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
    by_option(
        "inbox",
        "transactions on SQLite beside so many rows in the inbox",
        sql.transactional_handlers,
        "remembered",
        50_000,
        1_500,
    ),
    by_events("cancel", "cancel among so many delayed events in SQLite", _cancel, 20_000),
    by_events("defer", "defer so many events once each on SQLite", defer, 2_000),
    by_events("on-dead", "on_dead for so many events, in-process", on_dead, 1_000),
    by_events("sqlite-drain", "drain so many events on SQLite", sql.bus_drain, 15_000),
    by_events("breaker-closed", "drain so many on SQLite, breaker closed", breaker_closed, 15_000),
    by_events("breaker-held", "resume so many events that a breaker held", breaker_held, 10_000),
    by_events("crashes", "count so many redeliveries on SQLite", sql.drain_redelivered, 1_000),
    by_events("expose", "so many events through an exposed address", expose, 3_000, "two rabbitmq"),
    by_option(
        "control-plane",
        "so many ordered channels of a control plane on RabbitMQ",
        control_plane,
        "channels",
        10,
        10_000,
        "rabbitmq",
    ),
    by_events("collect", "collect so many groups from metric_producer()", telemetry.collect, 100),
]

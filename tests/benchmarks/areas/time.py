"""Delayed events: how late they come, and what those that wait cost the others.

A contender's number of events is how many wait, each for an hour. For lateness the bus publishes
them all. The million are copies, made in SQL, of the row of one event that the bus has published.
"""

import contextlib
import queue
import random
import statistics
import time
from functools import partial

import psutil

from tests.benchmarks.areas.sql import GROUP, Database
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, ForkingMeter, Tally

HOUR = 3600
DELAYS = 0.5, 4
"""The least and the greatest delay of a probe."""
PROBE_PAUSE = 0.004
_TITLES = {
    "memory": "in memory",
    "store": "in the store",
    "sqlite": "in SQLite",
    "postgres": "in PostgreSQL",
    "rabbitmq": "in RabbitMQ",
}
_LASTING = "store", "sqlite", "postgres"


def _bus(setting, place):
    from eventbus import Bus

    if place == "store":
        return Bus(name="shop", store=setting.folder / "bus.db")
    return Bus(Database(setting).url if place == "sqlite" else setting.url, name="shop")


def _timers(setting, place):
    """The database in which events wait, and its table of them."""
    database = Database(setting, "bus.db-timers") if place == "store" else Database(setting)
    return database, f"{database.prefix}timers"


def _probe(bus, arrivals, delays):
    """The lateness of each: from the call of `publish`, plus its delay, to its handler."""
    due = {}
    for number, delay in enumerate(delays):
        due[f"probe-{number}"] = time.time() + delay
        bus.publish(TOPIC, EVENT, id=f"probe-{number}", delay=delay)
        time.sleep(PROBE_PAUSE)
    came = [arrivals.get(timeout=TIMEOUT) for _ in delays]
    late = [when - due.pop(id) for id, when in came]
    assert min(late) >= 0, f"An event came {-min(late)} s early."
    return late


def lateness(setting, place):
    """There is a probe for each 100 events that wait. Some go first, to warm RabbitMQ's ladder."""
    from eventbus import Unsent

    arrivals, bus, (least, most) = queue.SimpleQueue(), _bus(setting, place), DELAYS
    bus.subscribe(PATTERN, lambda event: arrivals.put((event.id, time.time())), group=GROUP)
    with contextlib.suppress(*[Unsent] * (place == "memory")), bus:
        bus.wait_ready(TIMEOUT)
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT, delay=HOUR)
        bus.flush(TIMEOUT)
        _probe(bus, arrivals, [least + (most - least) * step / 20 for step in range(21)])
        delays = [random.uniform(*DELAYS) for _ in range(max(setting.events // 100, 2))]
        late = _probe(bus, arrivals, delays)
    assert arrivals.empty(), "An event came twice, or an hour early."
    if place in _LASTING:
        database, table = _timers(setting, place)
        database.expect(table, setting.events)
    cuts = statistics.quantiles(late, n=100, method="inclusive")
    return {"median": cuts[49] * 1e6, "p99": cuts[98] * 1e6}


def _fill(setting, place):
    """Each copy has an id of its own, as long as the sample's, and is due a little later."""
    with _bus(setting, place) as bus:
        bus.publish(TOPIC, EVENT, delay=HOUR).wait(TIMEOUT)
    database, table = _timers(setting, place)
    columns = "queue, scope, topic, content_type, time, expires, properties, body"
    database.run(f"CREATE TABLE sample AS SELECT * FROM {table}")
    database.run(
        f"""WITH RECURSIVE copies (n) AS (
            SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {setting.events - 1}
        )
        INSERT INTO {table} ({columns}, due, id)
        SELECT {columns}, due + n / 1000.0, substr(id, 11) || (1000000000 + n)
        FROM sample, copies"""
    )
    database.tidy(table)


def _pass_through(setting, place, events):
    """A new bus publishes and handles ordinary events. Also gives its resident MB at the end."""
    tally, bus = Tally(events), _bus(setting, place)
    bus.subscribe(PATTERN, tally.handler, group=GROUP)
    with bus:
        bus.wait_ready(TIMEOUT)
        meter = ForkingMeter()
        for _ in range(events):
            bus.publish(TOPIC, EVENT)
        tally.wait()
        bus.wait_idle(TIMEOUT)
        return meter.read(events), psutil.Process().memory_info().rss / 1e6


def ordinary(setting, place, waiting):
    """There is an ordinary event for each 10 that wait, or that would."""
    if waiting:
        _fill(setting, place)
    figures, _ = _pass_through(setting, place, max(setting.events // 10, 2))
    if waiting:
        database, table = _timers(setting, place)
        database.expect(table, setting.events)
    return figures


def memory(setting, place):
    """A bus that starts with the events waiting, less one that did the same work before them."""
    events = max(setting.events // 200, 2)
    _, before = _pass_through(setting, place, events)
    _fill(setting, place)
    _, after = _pass_through(setting, place, events)
    database, table = _timers(setting, place)
    database.expect(table, setting.events)
    return {"memory": after - before}


def cancel(setting, place):
    """Up to 1,000 of the events that wait, chosen at random, are cancelled one at a time."""
    _fill(setting, place)
    database, table = _timers(setting, place)
    chosen = database.run(f"SELECT id FROM {table} ORDER BY random() LIMIT 1000")
    with _bus(setting, place) as bus:
        bus.wait_ready(TIMEOUT)
        meter = ForkingMeter()
        assert all(bus.cancel(id) for (id,) in chosen), "An event was not found."
        figures = meter.read(len(chosen))
    database.expect(table, setting.events - len(chosen))
    return figures


def _comparisons(place):
    where, broker = _TITLES[place], place if place in ("postgres", "rabbitmq") else None
    yield Comparison(
        f"late-{place}",
        f"lateness of delayed events, while 100,000 wait {where}",
        Contender("eventbus", partial(lateness, place=place), 100_000),
        targets=(Target(250_000, "p99"),),
        broker=broker,
        leaves=1 if place == "rabbitmq" else None,
    )
    if place not in _LASTING:
        return
    million = f"a million delayed events {where}, copied in SQL from one"
    yield Comparison(
        f"memory-{place}",
        million,
        Contender("eventbus", partial(memory, place=place), 1_000_000),
        targets=(Target(30, "memory"),),
        broker=broker,
        max_rounds=1,
    )
    yield Comparison(
        f"beside-{place}",
        f"publish to ack, beside {million}",
        Contender("a million wait", partial(ordinary, place=place, waiting=True), 1_000_000),
        targets=(Target(0.9),),
        peers=(Contender("none waits", partial(ordinary, place=place, waiting=False), 1_000_000),),
        broker=broker,
    )


COMPARISONS = [comparison for place in _TITLES for comparison in _comparisons(place)]

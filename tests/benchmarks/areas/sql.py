"""PostgreSQL and SQLite as brokers. Every commit is synced, and every queue's table is logged.

A consumer is timed from its start until it has closed, so that its first claim and every ack count.
"""

import contextlib
import json
import queue
import random
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from subprocess import PIPE
from unittest import mock

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import (
    EVENT,
    PATTERN,
    TIMEOUT,
    TOPIC,
    ForkingMeter,
    Tally,
    encode,
    in_loop,
)

GROUP = "billing"
HISTORY = 500_000  # The events that come and go after the old snapshot is taken.
WRITERS = 16
IDLE_SECONDS = 10  # A whole heartbeat period.
SETTLE_SECONDS = 2


class Database:
    """The measurement's PostgreSQL database, or else a SQLite file in its folder."""

    def __init__(self, setting, file="events.db"):
        self._file = None if setting.url else setting.folder / file
        self.url = setting.url or f"sqlite:///{self._file}"
        self.prefix = "eventbus." if setting.url else "eventbus_"
        self.deliveries = f"{self.prefix}deliveries"

    def connect(self):
        if self._file:
            connection = sqlite3.connect(self._file, timeout=TIMEOUT, check_same_thread=False)
            connection.execute("PRAGMA synchronous = FULL")
            return connection
        import psycopg

        return psycopg.connect(self.url)

    def run(self, statement):
        with contextlib.closing(self.connect()) as connection:
            if not self._file:
                connection.autocommit = True
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
            return rows

    def expect(self, table, rows):
        ((found,),) = self.run(f"SELECT count(*) FROM {table}")
        assert found == rows, f"{table} has {found} rows, not {rows}."

    def tidy(self, table):
        """Do now what the server would otherwise do to a new backlog during the measurement."""
        if not self._file:
            self.run(f"VACUUM ANALYZE {table}")
            self.run("CHECKPOINT")


@contextlib.contextmanager
def _publisher(database):
    """A started bus, with a group that collects its events and has no member."""
    from eventbus import Bus, Group

    with Bus(database.url) as bus:
        bus.declare(Group(GROUP, PATTERN))
        bus.wait_ready(TIMEOUT)
        yield bus


def _publish_sample(database):
    """Keep the row of one real event in the table `sample`, for `_fill` to copy."""
    with _publisher(database) as bus:
        bus.publish(TOPIC, EVENT).wait(TIMEOUT)
    database.run(f"CREATE TABLE sample AS SELECT * FROM {database.deliveries}")
    database.run(f"DELETE FROM {database.deliveries}")


def _fill(database, events):
    """Each copy gets an id of its own, as long as the sample's."""
    columns = "queue, returned_to, topic, content_type, time, properties, body"
    database.run(
        f"""WITH RECURSIVE copies (n) AS (
            SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {events}
        )
        INSERT INTO {database.deliveries} ({columns}, id)
        SELECT {columns}, substr(id, 11) || (1000000000 + n) FROM sample, copies"""
    )


def _drain(database, events, act=None, **options):
    from eventbus import Bus

    def handle(event):
        act(event)
        tally.tick(event.data)

    _fill(database, events)
    database.tidy(database.deliveries)
    tally, bus = Tally(events), Bus(database.url)
    bus.subscribe(PATTERN, handle if act else tally.handler, group=GROUP, **options)
    meter = ForkingMeter()
    with bus:
        tally.wait()
    figures = meter.read(events)
    database.expect(database.deliveries, 0)
    return figures


def bus_drain(setting, act=None, **options):
    database = Database(setting)
    _publish_sample(database)
    return _drain(database, setting.events, act, **options)


def drain_redelivered(setting):
    """Every row is marked as given back by an earlier member, so `max_crashes` counts its call."""
    database, redelivered, counts = Database(setting), [], []

    def note(event):
        redelivered.append(event.redelivered)
        if len(redelivered) == setting.events:
            counts.extend(database.run(f"SELECT crashes FROM {database.prefix}crashes"))

    _publish_sample(database)
    database.run("UPDATE sample SET returned_to = queue")
    figures = _drain(database, setting.events, note, max_crashes=5)
    assert all(redelivered) and counts, "The calls were not counted."
    database.expect(f"{database.prefix}crashes", 0)
    return figures


def pgqueuer_drain(setting, batch, pooled):
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    database, tally, events = Database(setting), Tally(setting.events), setting.events

    async def main():
        link = await (asyncpg.create_pool if pooled else asyncpg.connect)(setting.url)
        queries = Queries((AsyncpgPoolDriver if pooled else AsyncpgDriver)(link))
        await queries.install()
        await queries.enqueue([GROUP] * events, [encode(EVENT)] * events, [0] * events)
        database.tidy("pgqueuer")
        manager = QueueManager(queries)

        @manager.entrypoint(GROUP)
        async def handle(job):
            tally.tick(json.loads(job.payload))
            if tally.done.is_set():  # Or it would wait for a poll to find the queue empty.
                manager.shutdown.set()

        meter = ForkingMeter()
        await manager.run(batch_size=batch, mode=QueueExecutionMode.drain)
        await link.close()
        return meter.read(events)

    # Its queue is logged, as the bus's is. Its history of jobs, which the bus lacks, is not.
    with mock.patch.dict("os.environ", PGQUEUER_DURABILITY="balanced"):
        figures = uvloop.run(main())
    assert tally.done.is_set(), "Not every job reached the handler."
    database.expect("pgqueuer", 0)
    database.expect("pg_class WHERE relname = 'pgqueuer' AND relpersistence = 'p'", 1)
    return figures


@in_loop
async def procrastinate_drain(setting, concurrency=8):
    from procrastinate import App, PsycopgConnector

    database, tally = Database(setting), Tally(setting.events)
    app = App(connector=PsycopgConnector(conninfo=setting.url))

    @app.task(name=GROUP)
    async def handle(data):
        tally.tick(data)

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await handle.batch_defer_async(*[{"data": EVENT}] * setting.events)
        database.tidy("procrastinate_jobs")
        meter = ForkingMeter()
        await app.run_worker_async(
            concurrency=concurrency,
            wait=False,
            delete_jobs="successful",
            install_signal_handlers=False,
        )
        figures = meter.read(setting.events)
    assert tally.done.is_set(), "Not every job reached the handler."
    database.expect("procrastinate_jobs", 0)
    return figures


def drain_after_history(setting, snapshot):
    """Without the snapshot a vacuum would remove the whole history, so that side is given none."""
    database = Database(setting)
    _publish_sample(database)
    with contextlib.closing(database.connect()) as reader:
        if snapshot:
            reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            reader.execute("SELECT FROM sample")
            # What publishing, claiming and acking do to a row, in bulk.
            _fill(database, HISTORY)
            database.run(f"UPDATE {database.deliveries} SET owner = 'an earlier member'")
            database.run(f"DELETE FROM {database.deliveries}")
        figures = _drain(database, setting.events)
        holding = f"pid = {reader.info.backend_pid} AND backend_xmin IS NOT NULL"
        database.expect(f"pg_stat_activity WHERE {holding}", int(snapshot))
    return figures


def commit_to_handler(setting, started, rest):
    """Timed from the call of `commit`, on a clock that both processes share.

    One event is under way at a time. A random rest, between the seconds of `rest`, lets both buses
    go idle, and keeps the commits out of step with any poll. The first event warms up.
    """
    from eventbus import Bus

    database, arrivals, seconds = Database(setting), queue.SimpleQueue(), []
    command = [sys.executable, "-m", "tests.benchmarks.committer", database.url]
    with Bus(database.url) as bus:
        bus.subscribe(PATTERN, lambda e: arrivals.put((time.monotonic(), e.data)), group=GROUP)
        bus.wait_ready(TIMEOUT)
        with subprocess.Popen(command + ["start"] * started, stdin=PIPE, stdout=PIPE) as child:
            for _ in range(setting.events + 1):
                child.stdin.write(b"commit\n")
                child.stdin.flush()
                committed = child.stdout.readline()
                assert committed, "The publisher failed."
                arrived, data = arrivals.get(timeout=TIMEOUT)
                assert data == EVENT, f"What arrived was {data!r}."
                seconds.append(arrived - float(committed))
                time.sleep(random.uniform(*rest))
    assert arrivals.empty(), "An event came twice."
    database.expect(database.deliveries, 0)
    cuts = statistics.quantiles(seconds[1:], n=100, method="inclusive")
    return {"median": cuts[49] * 1e6, "p99": cuts[98] * 1e6}


def _write(database, events, also):
    """Each writer is a thread with a connection. A transaction adds an order, and does `also`."""
    database.run("CREATE TABLE orders (id bigserial PRIMARY KEY, customer text, total float8)")
    meter, turns = ForkingMeter(), iter(range(events))
    connected = threading.Barrier(WRITERS, meter.restart, TIMEOUT)

    def commit(connection):
        order = EVENT["customer"], EVENT["total"]
        connection.execute("INSERT INTO orders (customer, total) VALUES (%s, %s)", order)
        also(connection)
        connection.commit()

    def keep_writing(connection):
        commit(connection)  # The bus checks a connection at its first use.
        connected.wait()
        for _ in turns:
            commit(connection)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(WRITERS) as pool:
        connections = [stack.enter_context(database.connect()) for _ in range(WRITERS)]
        list(pool.map(keep_writing, connections))
        figures = meter.read(events)
    database.expect("orders", events + WRITERS)
    return figures


def writers_publish(setting):
    database = Database(setting)
    with _publisher(database) as bus:
        figures = _write(
            database, setting.events, lambda held: bus.publish(TOPIC, EVENT, transaction=held)
        )
    database.expect(database.deliveries, setting.events + WRITERS)
    return figures


def writers_insert(setting):
    def insert(connection):
        row = TOPIC, encode(EVENT)
        connection.execute("INSERT INTO events (topic, body) VALUES (%s, %s)", row)

    database = Database(setting)
    database.run("CREATE TABLE events (id bigserial PRIMARY KEY, topic text, body bytea)")
    figures = _write(database, setting.events, insert)
    database.expect("events", setting.events + WRITERS)
    return figures


def idle(setting):
    """Each group has had an event, so each has a worker."""
    from eventbus import Bus

    database, tally = Database(setting), Tally(setting.events)
    with Bus(database.url) as bus:
        for number in range(setting.events):
            bus.subscribe(PATTERN, tally.handler, group=f"{GROUP}-{number}")
        bus.wait_ready(TIMEOUT)
        bus.publish(TOPIC, EVENT)
        tally.wait()
        bus.wait_idle(TIMEOUT)
        time.sleep(SETTLE_SECONDS)
        with _statements() if setting.url else contextlib.nullcontext() as sent:
            before = time.process_time()
            time.sleep(IDLE_SECONDS)
            figures = {"load": (time.process_time() - before) / IDLE_SECONDS * 100}
    database.expect(database.deliveries, 0)
    return figures | ({"statements": len(sent) / IDLE_SECONDS} if setting.url else {})


@contextlib.contextmanager
def _statements():
    """Lists what this process executes. PostgreSQL's own counters lag by seconds."""
    from psycopg import Cursor

    sent, execute = [], Cursor.execute

    def counted(cursor, statement, *args, **how):
        sent.append(statement)
        return execute(cursor, statement, *args, **how)

    with mock.patch.object(Cursor, "execute", counted):
        yield sent


def bus_publish(setting):
    database = Database(setting)
    with _publisher(database) as bus:
        meter = ForkingMeter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        bus.flush(TIMEOUT)
        figures = meter.read(setting.events)
    database.expect(database.deliveries, setting.events)
    return figures


def transactional_handlers(setting, workers=1, remembered=0):
    """Each call inserts one row, and commits it with the event's row in the inbox.

    On SQLite the inbox can start with `remembered` rows, whose keys are as random as real ones.
    """
    database, pool = Database(setting), queue.SimpleQueue()

    @contextlib.contextmanager
    def begin():
        connection = pool.get()
        try:
            yield connection
            connection.commit()
        finally:
            connection.rollback()
            pool.put(connection)

    def bill(event):
        event.transaction.execute("INSERT INTO invoices VALUES (1)")

    _publish_sample(database)
    database.run("CREATE TABLE invoices (total integer)")
    if remembered:
        database.run(
            f"""WITH RECURSIVE copies (n) AS (
                SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {remembered}
            )
            INSERT INTO {database.prefix}inbox
            SELECT queue, lower(hex(randomblob(16))), {time.time() + 86_400} + n / 1000.0
            FROM sample, copies"""
        )
    with contextlib.ExitStack() as stack:
        for _ in range(workers):
            pool.put(stack.enter_context(contextlib.closing(database.connect())))
        figures = _drain(database, setting.events, bill, transaction=begin, workers=workers)
    database.expect("invoices", setting.events)
    database.expect(f"{database.prefix}inbox", remembered + setting.events)
    return figures


COMPARISONS = [
    Comparison(
        "drain",
        "drain a backlog on PostgreSQL",
        Contender("eventbus", bus_drain, 100_000),
        targets=(Target(3),),
        # Its best with a pool and without, of batches from 100 to 5,000. The faster one counts.
        peers=(
            Contender(
                "PgQueuer, pool, batch 250", partial(pgqueuer_drain, batch=250, pooled=True), 25_000
            ),
            Contender(
                "PgQueuer, batch 500", partial(pgqueuer_drain, batch=500, pooled=False), 25_000
            ),
        ),
        beside=(Contender("Procrastinate", procrastinate_drain, 1_000),),
        broker="postgres",
    ),
    Comparison(
        "latency",
        "commit to handler on an idle PostgreSQL, from a started bus",
        Contender("eventbus", partial(commit_to_handler, started=True, rest=(0.02, 0.1)), 100),
        targets=(Target(10_000, "median"),),
        broker="postgres",
    ),
    Comparison(
        "latency-polled",
        "commit to handler on an idle PostgreSQL, from a bus that is not started",
        Contender("eventbus", partial(commit_to_handler, started=False, rest=(0.2, 1.2)), 12),
        targets=(Target(1_000_000, "median"),),
        broker="postgres",
    ),
    Comparison(
        "writers",
        f"{WRITERS} writers on PostgreSQL whose transactions also publish",
        Contender("eventbus", writers_publish, 6_000),
        targets=(Target(0.7),),
        peers=(Contender("one more plain INSERT", writers_insert, 6_000),),
        broker="postgres",
    ),
    Comparison(
        "snapshot",
        f"drain while another session holds a snapshot from {HISTORY:,} events ago",
        Contender("with the snapshot", partial(drain_after_history, snapshot=True), 150_000),
        targets=(Target(0.7),),
        peers=(Contender("without", partial(drain_after_history, snapshot=False), 150_000),),
        broker="postgres",
    ),
    Comparison(
        "idle",
        "an idle bus with 100 groups on PostgreSQL",
        Contender("eventbus", idle, 100),
        targets=(Target(1, "load"), Target(5, "statements")),
        broker="postgres",
        max_rounds=2,
    ),
    Comparison(
        "handlers",
        "drain on PostgreSQL, with a transaction for each call",
        Contender("1 worker", transactional_handlers, 1_500),
        targets=(),
        variants=(Contender("8 workers", partial(transactional_handlers, workers=8), 2_500),),
        broker="postgres",
    ),
    Comparison(
        "sqlite-idle",
        "an idle bus with 100 groups on SQLite",
        Contender("eventbus", idle, 100),
        targets=(Target(1, "load"),),
        max_rounds=2,
    ),
    Comparison(
        "sqlite-drain",
        "drain a backlog on SQLite",
        Contender("eventbus", bus_drain, 60_000),
        targets=(),
    ),
    Comparison(
        "sqlite-publish",
        "confirmed publish to SQLite",
        Contender("eventbus", bus_publish, 50_000),
        targets=(),
    ),
    Comparison(
        "sqlite-handlers",
        "drain on SQLite, with a transaction for each call",
        Contender("1 worker", transactional_handlers, 2_000),
        targets=(),
    ),
]

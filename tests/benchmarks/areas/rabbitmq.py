"""On RabbitMQ: persistent, confirmed events through a topic exchange to a durable classic queue."""

import asyncio
import json
import queue
import time
import uuid
from functools import partial

from tests.benchmarks import faststream_client, pika_client
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pika_client import EXCHANGE, QUEUE
from tests.benchmarks.workload import (
    EVENT,
    PATTERN,
    PREFETCH,
    REST,
    TIMEOUT,
    TOPIC,
    Meter,
    Tally,
    Trips,
    encode,
    in_loop,
)

IDLE_SECONDS = 10  # A whole heartbeat period.


def bus_publish(setting, stored=False, telemetry=None):
    from eventbus import Bus

    pika_client.declare(setting.url)
    store = setting.folder / "bus.db" if stored else None
    with Bus(setting.url, store=store, telemetry=telemetry) as bus:
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        bus.flush(TIMEOUT)
        return meter.read(setting.events)


def pika_publish(setting, window=pika_client.WINDOW):
    pika_client.declare(setting.url)
    meter, figures = Meter(), {}
    pika_client.publish_pipelined(
        setting.url,
        setting.events,
        window=window,
        on_ready=meter.restart,
        on_confirmed=lambda: figures.update(meter.read(setting.events)),
    )
    return figures


def kombu_publish(setting):
    import kombu

    pika_client.declare(setting.url)
    with kombu.Connection(setting.url, transport_options={"confirm_publish": True}) as connection:
        producer = kombu.Producer(connection.channel())
        meter = Meter()
        for _ in range(setting.events):
            producer.publish(
                EVENT,
                exchange=EXCHANGE,
                routing_key=TOPIC,
                delivery_mode=2,
                message_id=uuid.uuid4().hex,
                timestamp=int(time.time()),
            )
        return meter.read(setting.events)


# A consumer is timed from its first event until it has closed, so that every ack counts.


def bus_consume(setting, prefetch=PREFETCH):
    from eventbus import Bus, Group

    with Bus(setting.url) as bus:
        bus.declare(Group(QUEUE, PATTERN))
        bus.wait_ready(TIMEOUT)
    pika_client.publish_pipelined(setting.url, setting.events)
    meter = Meter()
    tally = Tally(setting.events, meter.restart)
    with Bus(setting.url) as bus:
        bus.subscribe(PATTERN, tally.handler, group=QUEUE, prefetch=prefetch)
        tally.wait()
    return meter.read(setting.events)


def _backlog(setting):
    pika_client.fill(setting.url, setting.events)
    meter = Meter()
    return meter, Tally(setting.events, meter.restart)


def pika_consume(setting, ack_every=1):
    meter, tally = _backlog(setting)

    def on_message(channel, delivery, properties, body):
        tally.tick(json.loads(body))
        tag = delivery.delivery_tag
        if tag % ack_every == 0 or tag == setting.events:
            channel.basic_ack(tag, multiple=ack_every > 1)
        if tag == setting.events:
            connection.close()

    def on_channel(channel):
        channel.basic_qos(prefetch_count=PREFETCH)
        channel.basic_consume(QUEUE, on_message)

    connection = pika_client.select_connection(setting.url, on_channel)
    connection.ioloop.start()
    assert tally.done.is_set(), "The connection ended early."
    return meter.read(setting.events)


def kombu_consume(setting):
    import kombu

    meter, tally = _backlog(setting)

    def on_message(data, message):
        tally.tick(data)
        message.ack()

    with kombu.Connection(setting.url) as connection:
        source = kombu.Queue(QUEUE, no_declare=True)
        with connection.Consumer(source, callbacks=[on_message], prefetch_count=PREFETCH):
            while not tally.done.is_set():
                connection.drain_events()
    return meter.read(setting.events)


def bus_idle(setting):
    from eventbus import Bus

    tally = Tally(1)
    with Bus(setting.url) as bus:
        bus.subscribe(PATTERN, tally.handler, group=QUEUE)
        bus.publish(TOPIC, EVENT)  # So that the actors that start lazily exist.
        tally.wait()
        bus.wait_idle(TIMEOUT)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        return {"load": (time.process_time() - before) / IDLE_SECONDS * 100}


def bus_round_trip(setting):
    from eventbus import Bus

    arrivals, trips = queue.SimpleQueue(), Trips(setting.events)
    with Bus(setting.url) as bus:
        bus.subscribe(PATTERN, lambda e: arrivals.put((e.data, time.perf_counter())), group=QUEUE)
        bus.wait_ready(TIMEOUT)
        for _ in trips:
            bus.publish(TOPIC, EVENT).wait(TIMEOUT)
            trips.arrived(*arrivals.get(timeout=TIMEOUT))
            time.sleep(REST)
    return trips.figures


@in_loop
async def aio_pika_round_trip(setting):
    import aio_pika

    pika_client.declare(setting.url)
    arrivals, trips = asyncio.Queue(), Trips(setting.events)

    async def on_message(message):
        arrivals.put_nowait((json.loads(message.body), time.perf_counter()))
        await message.ack()

    async with (
        await aio_pika.connect(setting.url) as outgoing,
        await aio_pika.connect(setting.url) as incoming,
    ):
        exchange = await (await outgoing.channel(publisher_confirms=True)).get_exchange(EXCHANGE)
        await (await (await incoming.channel()).get_queue(QUEUE)).consume(on_message)
        for _ in trips:
            message = aio_pika.Message(
                encode(EVENT), content_type="application/json", delivery_mode=2
            )
            await exchange.publish(message, TOPIC, mandatory=False)
            trips.arrived(*await arrivals.get())
            await asyncio.sleep(REST)
    return trips.figures


COMPARISONS = [
    Comparison(
        "publish",
        "confirmed persistent publish to RabbitMQ",
        Contender("eventbus", bus_publish, 40_000),
        targets=(Target(1),),
        peers=(Contender("pika, hand-pipelined, window 500", pika_publish, 40_000),),
        beside=(
            # The window that the bus keeps.
            Contender("pika, window 1,000", partial(pika_publish, window=1_000), 25_000),
            Contender("FastStream, window 500", faststream_client.rabbit_publish, 4_000),
            Contender("kombu, one confirm at a time", kombu_publish, 500),
        ),
        broker="rabbitmq",
        leaves=1,
    ),
    Comparison(
        "consume",
        "consume, decode and ack on RabbitMQ at prefetch 500",
        Contender("eventbus", bus_consume, 30_000),
        targets=(Target(3),),
        peers=(Contender("pika", pika_consume, 30_000), Contender("kombu", kombu_consume, 10_000)),
        beside=(
            Contender("pika, one ack in 100", partial(pika_consume, ack_every=100), 15_000),
            Contender("FastStream", faststream_client.rabbit_consume, 4_000),
        ),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "round-trip",
        "one event at a time on an idle RabbitMQ, from publish to handler",
        Contender("eventbus", bus_round_trip, 1_200),
        targets=(Target(1, "median"), Target(1, "p99")),
        peers=(Contender("aio-pika", aio_pika_round_trip, 1_200),),
        beside=(Contender("FastStream", faststream_client.rabbit_round_trip, 600),),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "idle",
        "a connected, subscribed bus with nothing to do",
        Contender("eventbus", bus_idle, 1),
        targets=(Target(1, "load"),),
        broker="rabbitmq",
        max_rounds=2,
    ),
]

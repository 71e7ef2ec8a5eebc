"""AsyncBus on RabbitMQ: persistent, confirmed events to a durable classic queue, and requests."""

import asyncio
import json
import time

from tests.benchmarks import faststream_client, pika_client
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pika_client import EXCHANGE, QUEUE, WINDOW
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
    pipelined,
)


@in_loop
async def bus_publish(setting):
    from eventbus.aio import AsyncBus

    pika_client.declare(setting.url)
    async with AsyncBus(setting.url) as bus:
        await bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            await bus.publish(TOPIC, EVENT)
        await bus.flush(TIMEOUT)
        return meter.read(setting.events)


@in_loop
async def aio_pika_publish(setting):
    import aio_pika

    def publish():
        message = aio_pika.Message(encode(EVENT), content_type="application/json", delivery_mode=2)
        return exchange.publish(message, TOPIC, mandatory=False)

    pika_client.declare(setting.url)
    async with await aio_pika.connect(setting.url) as connection:
        exchange = await (await connection.channel(publisher_confirms=True)).get_exchange(EXCHANGE)
        return await pipelined(publish, setting.events, WINDOW)


# A consumer is timed from its first event until it has closed, so that every ack counts.


def _backlog(setting):
    pika_client.publish_pipelined(setting.url, setting.events)
    meter = Meter()
    return meter, Tally(setting.events, meter.restart)


@in_loop
async def bus_consume(setting):
    from eventbus import Group
    from eventbus.aio import AsyncBus

    async def handle(event):
        tally.tick(event.data)

    async with AsyncBus(setting.url) as bus:
        await bus.declare(Group(QUEUE, PATTERN))
        await bus.wait_ready(TIMEOUT)
    meter, tally = _backlog(setting)
    async with AsyncBus(setting.url) as bus:
        bus.subscribe(PATTERN, handle, group=QUEUE, prefetch=PREFETCH)
        await asyncio.to_thread(tally.wait)
    return meter.read(setting.events)


@in_loop
async def aio_pika_consume(setting):
    import aio_pika

    acked = Tally(setting.events)

    async def handle(message):
        tally.tick(json.loads(message.body))
        await message.ack()
        acked.tick(EVENT)

    pika_client.declare(setting.url)
    meter, tally = _backlog(setting)
    async with await aio_pika.connect(setting.url) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=PREFETCH)
        await (await channel.get_queue(QUEUE)).consume(handle)
        await asyncio.to_thread(acked.wait)
        await channel.close()
    return meter.read(setting.events)


async def _round_trips(ask, events):
    trips = Trips(events)
    for _ in trips:
        trips.arrived(await ask(), time.perf_counter())
        await asyncio.sleep(REST)
    return trips.figures


@in_loop
async def bus_request(setting):
    from eventbus import Queue
    from eventbus.aio import AsyncBus

    async def echo(event):
        return event.data

    queue = Queue(QUEUE)
    async with AsyncBus(setting.url) as server, AsyncBus(setting.url) as client:
        server.subscribe(queue, echo)
        await server.wait_ready(TIMEOUT)
        return await _round_trips(lambda: client.request(queue, EVENT), setting.events)


@in_loop
async def faststream_request(setting):
    server, client = (faststream_client.rabbit_broker(setting.url) for _ in range(2))

    @faststream_client.rabbit_subscriber(server)
    async def echo(data):
        return data

    async def ask():
        return await (await client.request(EVENT, QUEUE)).decode()

    async with server, client:
        await server.start()
        return await _round_trips(ask, setting.events)


COMPARISONS = [
    Comparison(
        "publish",
        "confirmed persistent publish from a coroutine",
        Contender("AsyncBus", bus_publish, 40_000),
        targets=(Target(3),),
        peers=(
            Contender("aio-pika, window 500", aio_pika_publish, 6_000),
            Contender("FastStream, window 500", faststream_client.rabbit_publish, 6_000),
        ),
        broker="rabbitmq",
        leaves=1,
    ),
    Comparison(
        "consume",
        "consume, decode and ack in a coroutine at prefetch 500",
        Contender("AsyncBus", bus_consume, 40_000),
        targets=(Target(3),),
        peers=(
            Contender("aio-pika", aio_pika_consume, 8_000),
            Contender("FastStream", faststream_client.rabbit_consume, 6_000),
        ),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "request",
        "one request at a time, from the call to its answer",
        Contender("AsyncBus", bus_request, 1_000),
        targets=(Target(1, "median"),),
        peers=(Contender("FastStream", faststream_request, 1_000),),
        broker="rabbitmq",
        leaves=0,
    ),
]

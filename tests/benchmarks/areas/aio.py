"""AsyncBus on RabbitMQ: persistent, confirmed events to a durable classic queue, and requests."""

import asyncio
import functools
import json
import statistics
import time

from tests.benchmarks import pika_client
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pika_client import EXCHANGE, QUEUE, WINDOW
from tests.benchmarks.workload import EVENT, PATIENCE, PATTERN, TOPIC, Meter, Tally, encode

PREFETCH = 500
WARM_UP = 50
REST = 0.002  # Between round trips, so that each finds the client and the broker idle.


def _in_loop(measure):
    return functools.wraps(measure)(lambda setting: asyncio.run(measure(setting)))


def _faststream(url):
    from faststream.rabbit import Channel, RabbitBroker

    return RabbitBroker(url, logger=None, default_channel=Channel(prefetch_count=PREFETCH))


def _faststream_exchange():
    from faststream.rabbit import ExchangeType, RabbitExchange

    return RabbitExchange(EXCHANGE, ExchangeType.TOPIC, durable=True)


@_in_loop
async def bus_publish(setting):
    from eventbus.aio import AsyncBus

    pika_client.declare(setting.url)
    async with AsyncBus(setting.url) as bus:
        await bus.wait_ready(PATIENCE)
        meter = Meter()
        for _ in range(setting.events):
            await bus.publish(TOPIC, EVENT)
        await bus.flush(PATIENCE)
        return meter.read(setting.events)


async def _pipelined(publish, events):
    """A peer's publish returns with its confirm, so `WINDOW` tasks share the events."""
    turns = iter(range(events))

    async def keep_publishing():
        for _ in turns:
            await publish()

    meter = Meter()
    await asyncio.gather(*(keep_publishing() for _ in range(WINDOW)))
    return meter.read(events)


@_in_loop
async def aio_pika_publish(setting):
    import aio_pika

    def publish():
        message = aio_pika.Message(encode(EVENT), content_type="application/json", delivery_mode=2)
        return exchange.publish(message, TOPIC, mandatory=False)

    pika_client.declare(setting.url)
    async with await aio_pika.connect(setting.url) as connection:
        exchange = await (await connection.channel(publisher_confirms=True)).get_exchange(EXCHANGE)
        return await _pipelined(publish, setting.events)


@_in_loop
async def faststream_publish(setting):
    pika_client.declare(setting.url)
    exchange = _faststream_exchange()
    async with _faststream(setting.url) as broker:
        publish = functools.partial(
            broker.publish, EVENT, exchange=exchange, routing_key=TOPIC, persist=True
        )
        return await _pipelined(publish, setting.events)


# A consumer is timed from its first event until it has closed, so that every ack counts.


def _backlog(setting):
    pika_client.publish_pipelined(setting.url, setting.events)
    meter = Meter()
    return meter, Tally(setting.events, meter.restart)


@_in_loop
async def bus_consume(setting):
    from eventbus import Group
    from eventbus.aio import AsyncBus

    async def handle(event):
        tally.tick(event.data)

    async with AsyncBus(setting.url) as bus:
        await bus.declare(Group(QUEUE, PATTERN))
        await bus.wait_ready(PATIENCE)
    meter, tally = _backlog(setting)
    async with AsyncBus(setting.url) as bus:
        bus.subscribe(PATTERN, handle, group=QUEUE, prefetch=PREFETCH)
        await asyncio.to_thread(tally.wait)
    return meter.read(setting.events)


@_in_loop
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


@_in_loop
async def faststream_consume(setting):
    from faststream.rabbit import RabbitQueue

    pika_client.declare(setting.url)
    meter, tally = _backlog(setting)
    broker = _faststream(setting.url)
    subscriber = broker.subscriber(RabbitQueue(QUEUE, durable=True))

    @subscriber
    async def handle(data: dict):
        tally.tick(data)

    async with broker:
        await broker.start()
        await asyncio.to_thread(tally.wait)
        # Its stop notices the last acks only at its next poll, which is not the consumer's time.
        return meter.read(setting.events)


async def _round_trips(ask, events):
    trips = []
    for _ in range(WARM_UP + events):
        began = time.perf_counter()
        answer = await ask()
        trips.append(time.perf_counter() - began)
        assert answer == EVENT, f"The answer was {answer!r}."
        await asyncio.sleep(REST)
    cuts = statistics.quantiles(trips[WARM_UP:], n=100, method="inclusive")
    return {"median": cuts[49] * 1e6, "p99": cuts[98] * 1e6}


@_in_loop
async def bus_request(setting):
    from eventbus import Queue
    from eventbus.aio import AsyncBus

    async def echo(event):
        return event.data

    queue = Queue(QUEUE)
    async with AsyncBus(setting.url) as server, AsyncBus(setting.url) as client:
        server.subscribe(queue, echo)
        await server.wait_ready(PATIENCE)
        return await _round_trips(lambda: client.request(queue, EVENT), setting.events)


@_in_loop
async def faststream_request(setting):
    from faststream.rabbit import RabbitQueue

    server, client = _faststream(setting.url), _faststream(setting.url)

    @server.subscriber(RabbitQueue(QUEUE, durable=True))
    async def echo(data: dict):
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
            Contender("aio-pika, window 500", aio_pika_publish, 10_000),
            Contender("FastStream, window 500", faststream_publish, 10_000),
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
            Contender("aio-pika", aio_pika_consume, 15_000),
            Contender("FastStream", faststream_consume, 8_000),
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

"""FastStream on RabbitMQ and on MQTT 5, with the bus's guarantees and at its fastest.

Its log and its validation of arguments are off. Publishes are confirmed, and a consumer acks after
its handler. Like every contender it runs on the standard event loop.
"""

import asyncio
import functools
import time

from tests.benchmarks import pika_client
from tests.benchmarks.pika_client import EXCHANGE, QUEUE, WINDOW
from tests.benchmarks.workload import (
    EVENT,
    PREFETCH,
    REST,
    TOPIC,
    Meter,
    Tally,
    Trips,
    in_loop,
    pipelined,
)

_TUNED = {"logger": None, "apply_types": False}


def rabbit_broker(url):
    from faststream.rabbit import Channel, RabbitBroker

    return RabbitBroker(url, default_channel=Channel(prefetch_count=PREFETCH), **_TUNED)


def rabbit_subscriber(broker):
    from faststream.rabbit import RabbitQueue

    return broker.subscriber(RabbitQueue(QUEUE, durable=True))


def _rabbit_publisher(broker):
    from faststream.rabbit import ExchangeType, RabbitExchange

    exchange = RabbitExchange(EXCHANGE, ExchangeType.TOPIC, durable=True)
    return functools.partial(
        broker.publish, EVENT, exchange=exchange, routing_key=TOPIC, persist=True, mandatory=False
    )


async def _drain(broker, subscriber, events, fill=lambda: None):
    meter = Meter()
    tally = Tally(events, meter.restart)

    @subscriber
    async def handle(data):
        tally.tick(data)

    async with broker:
        await broker.start()
        fill()  # It blocks the loop, so nothing is handled meanwhile.
        await asyncio.to_thread(tally.wait)
        # Its stop notices the last acks only at its next poll, which is not the consumer's time.
        return meter.read(events)


@in_loop
async def rabbit_publish(setting):
    pika_client.declare(setting.url)
    async with rabbit_broker(setting.url) as broker:
        return await pipelined(_rabbit_publisher(broker), setting.events, WINDOW)


@in_loop
async def rabbit_consume(setting):
    pika_client.fill(setting.url, setting.events)
    broker = rabbit_broker(setting.url)
    return await _drain(broker, rabbit_subscriber(broker), setting.events)


@in_loop
async def rabbit_round_trip(setting):
    pika_client.declare(setting.url)
    outgoing, incoming = rabbit_broker(setting.url), rabbit_broker(setting.url)
    publish = _rabbit_publisher(outgoing)
    arrivals, trips = asyncio.Queue(), Trips(setting.events)

    @rabbit_subscriber(incoming)
    async def handle(data):
        arrivals.put_nowait((data, time.perf_counter()))

    async with outgoing, incoming:
        await incoming.start()
        for _ in trips:
            await publish()
            trips.arrived(*await arrivals.get())
            await asyncio.sleep(REST)
    return trips.figures


@in_loop
async def mqtt_publish(setting, topic, window):
    from faststream.mqtt import MQTTBroker, QoS

    async with MQTTBroker(setting.url, version="5.0", **_TUNED) as broker:
        publish = functools.partial(broker.publish, EVENT, topic, qos=QoS.AT_LEAST_ONCE)
        return await pipelined(publish, setting.events, window)


@in_loop
async def mqtt_consume(setting, pattern, fill):
    """It subscribes before `fill`, since it stalls on a large backlog in a session it resumes."""
    from faststream.mqtt import MQTTBroker, QoS

    broker = MQTTBroker(
        setting.url,
        version="5.0",
        client_id="faststream",
        clean_session=False,
        session_expiry_interval=3600,
        receive_maximum=65_535,  # It disconnects if a smaller window is overrun.
        **_TUNED,
    )
    subscriber = broker.subscriber(pattern, qos=QoS.AT_LEAST_ONCE)
    return await _drain(broker, subscriber, setting.events, fill)

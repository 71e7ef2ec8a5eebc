"""AMQP 1.0 on RabbitMQ 4: the workload of `rabbitmq`, beside a client on Proton's reactor."""

import json
import time
import uuid
from urllib.parse import urlsplit

from tests.benchmarks import pika_client
from tests.benchmarks.comparison import Comparison, Contender
from tests.benchmarks.pika_client import EXCHANGE, QUEUE
from tests.benchmarks.workload import (
    EVENT,
    PATTERN,
    PREFETCH,
    TIMEOUT,
    TOPIC,
    Meter,
    Tally,
    encode,
)


def _bus(setting):
    from eventbus import Bus

    return Bus(setting.url.replace("amqp", "amqp1", 1))


def _run_proton(setting, attach, **callbacks):
    """Run a `MessagingHandler` with these callbacks, until one of them closes the connection."""
    from proton.handlers import MessagingHandler
    from proton.reactor import Container

    url = urlsplit(setting.url)

    def on_start(event):
        connection = event.container.connect(
            f"{url.hostname}:{url.port}",
            user=url.username,
            password=url.password,
            virtual_host=f"vhost:{url.path[1:]}",
            allowed_mechs="PLAIN",
            allow_insecure_mechs=True,
            reconnect=False,
        )
        attach(event.container, connection)

    handler = MessagingHandler(prefetch=PREFETCH)
    vars(handler).update(callbacks, on_start=on_start)
    Container(handler).run()


def bus_publish(setting):
    pika_client.declare(setting.url)
    with _bus(setting) as bus:
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        bus.flush(TIMEOUT)
        return meter.read(setting.events)


def proton_publish(setting):
    from proton import Message

    pika_client.declare(setting.url)
    meter, figures, prefix = Meter(), {}, uuid.uuid4().hex[:24]
    sent = accepted = 0

    def on_sendable(event):
        nonlocal sent
        if not sent:
            meter.restart()
        sender = event.sender
        while sender.credit and sent < setting.events:
            sent += 1
            message = Message(encode(EVENT), inferred=True, durable=True, id=f"{prefix}{sent:08x}")
            message.content_type, message.creation_time = "application/json", time.time()
            sender.send(message)

    def on_accepted(event):
        nonlocal accepted
        accepted += 1
        if accepted == setting.events:
            figures.update(meter.read(setting.events))
            event.connection.close()

    def attach(container, connection):
        container.create_sender(connection, f"/exchanges/{EXCHANGE}/{TOPIC}")

    _run_proton(setting, attach, on_sendable=on_sendable, on_accepted=on_accepted)
    return figures


# A consumer is timed from its first event until it has closed, so that every outcome counts.


def _backlog(setting):
    pika_client.fill(setting.url, setting.events)
    meter = Meter()
    return meter, Tally(setting.events, meter.restart)


def bus_consume(setting):
    meter, tally = _backlog(setting)
    with _bus(setting) as bus:
        bus.subscribe(PATTERN, tally.handler, group=QUEUE, prefetch=PREFETCH)
        tally.wait()
    return meter.read(setting.events)


def proton_consume(setting):
    meter, tally = _backlog(setting)

    def on_message(event):
        tally.tick(json.loads(bytes(event.message.body)))
        if tally.done.is_set():
            event.session.close()

    _run_proton(
        setting,
        lambda container, connection: container.create_receiver(connection, f"/queues/{QUEUE}"),
        on_message=on_message,
        on_session_closed=lambda event: event.connection.close(),
    )
    return meter.read(setting.events)


COMPARISONS = [
    Comparison(
        "publish",
        "persistent publish until accepted, over AMQP 1.0",
        Contender("eventbus", bus_publish, 15_000),
        targets=(),
        beside=(Contender("proton", proton_publish, 15_000),),
        broker="rabbitmq",
        leaves=1,
    ),
    Comparison(
        "consume",
        "consume, decode and accept at prefetch 500, over AMQP 1.0",
        Contender("eventbus", bus_consume, 15_000),
        targets=(),
        beside=(Contender("proton", proton_consume, 15_000),),
        broker="rabbitmq",
        leaves=0,
    ),
]

"""RabbitMQ through pika: the peers' fastest confirmed publisher, which also fills queues."""

import time
import uuid
from collections.abc import Callable

import pika

from tests.benchmarks.workload import EVENT, PATTERN, TOPIC, encode

EXCHANGE = "events"
QUEUE = "bench"
WINDOW = 500


def select_connection(url: str, on_channel: Callable[..., None]) -> pika.SelectConnection:
    """A connection that opens one channel, and whose loop ends when it closes."""
    connection = pika.SelectConnection(
        pika.URLParameters(url),
        on_open_callback=lambda _: connection.channel(on_open_callback=on_channel),
        on_open_error_callback=lambda *_: connection.ioloop.stop(),
        on_close_callback=lambda *_: connection.ioloop.stop(),
    )
    return connection


def declare(url: str) -> None:
    """A durable classic queue on the durable topic exchange, as the bus would have."""
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare(EXCHANGE, "topic", durable=True)
        channel.queue_declare(QUEUE, durable=True)
        channel.queue_bind(QUEUE, EXCHANGE, PATTERN)


def fill(url: str, events: int) -> None:
    """Leave a backlog in the queue."""
    declare(url)
    publish_pipelined(url, events)


def publish_pipelined(
    url: str,
    events: int,
    *,
    exchange: str = EXCHANGE,
    key: str = TOPIC,
    window: int = WINDOW,
    body: Callable[[], bytes] = lambda: encode(EVENT),
    on_ready: Callable[[], None] = lambda: None,
    on_confirmed: Callable[[], None] = lambda: None,
) -> None:
    """Publish persistent events, each with an id and a time, with `window` awaiting confirms."""
    prefix = uuid.uuid4().hex[:24]
    unconfirmed: set[int] = set()
    sent = settled_through = 0
    channel = None

    def on_channel(opened):
        nonlocal channel
        channel = opened
        channel.add_on_close_callback(lambda *_: connection.is_open and connection.close())
        channel.confirm_delivery(on_confirm, callback=begin)

    def begin(_frame):
        on_ready()
        fill_window()

    def fill_window():
        nonlocal sent
        while sent < events and len(unconfirmed) < window:
            sent += 1
            unconfirmed.add(sent)
            properties = pika.BasicProperties(
                content_type="application/json",
                delivery_mode=2,
                message_id=f"{prefix}{sent:08x}",
                timestamp=int(time.time()),
            )
            channel.basic_publish(exchange, key, body(), properties)

    def on_confirm(frame):
        nonlocal settled_through
        confirm = frame.method
        assert isinstance(confirm, pika.spec.Basic.Ack), "The broker refused an event."
        if confirm.multiple:
            unconfirmed.difference_update(range(settled_through + 1, confirm.delivery_tag + 1))
            settled_through = confirm.delivery_tag
        else:
            unconfirmed.discard(confirm.delivery_tag)
        fill_window()
        if not unconfirmed:
            on_confirmed()
            connection.close()

    connection = select_connection(url, on_channel)
    connection.ioloop.start()
    assert sent == events and not unconfirmed, f"The connection ended after {sent} events."

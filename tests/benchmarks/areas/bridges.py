"""A backlog of persistent events, moved from a queue on one RabbitMQ to a queue on another.

Each contender acks an event once the target has confirmed it, and is timed at the target.
"""

import contextlib
import threading
import time
from functools import partial

import pika
import psutil

from tests.benchmarks import pika_client
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pair import Ends
from tests.benchmarks.pika_client import QUEUE
from tests.benchmarks.workload import TIMEOUT, Meter

LOOK_EVERY = 0.02


def _timed(setting, mover):
    ends, process = Ends.of(setting.url), psutil.Process()
    pika_client.declare(ends.source)
    pika_client.declare(ends.target)
    pika_client.publish_pipelined(ends.source, setting.events, exchange="", key=QUEUE)
    with pika.BlockingConnection(pika.URLParameters(ends.target)) as connection:
        channel, looks, sizes, meter = connection.channel(), [], [], Meter()
        deadline = time.monotonic() + TIMEOUT
        with mover(ends, setting.events):
            while not looks or looks[-1] < setting.events:
                assert time.monotonic() < deadline, "Not every event arrived."
                time.sleep(LOOK_EVERY)
                if count := channel.queue_declare(QUEUE, passive=True).method.message_count:
                    if not looks:
                        meter.restart()
                    looks.append(count)
                    sizes.append(process.memory_info().rss)
            first, last = looks[0], looks[-1]
            assert first < last, "It was too quick to time. Use more events."
            figures = meter.read(last - first)
    assert last == setting.events, f"{last} events arrived."
    return figures | {"memory": (max(sizes) - sizes[0]) / 1e6}


def _rate(mover, setting):
    return {name: value for name, value in _timed(setting, mover).items() if name != "memory"}


def _bus(ends, events):
    from eventbus import Address, Bus, Connector, Forwarder, Queue

    east = Connector("east", ends.target, [Address("q", prefix=QUEUE)])
    ship = Forwarder("ship", Queue(QUEUE, declare=False), Queue(f"east/{QUEUE}"), "out")
    return Bus(ends.source, connectors=[east], forwarders=[ship])


@contextlib.contextmanager
def _pika(ends, events):
    def loop():
        with (
            pika.BlockingConnection(pika.URLParameters(ends.source)) as incoming,
            pika.BlockingConnection(pika.URLParameters(ends.target)) as outgoing,
        ):
            source, target = incoming.channel(), outgoing.channel()
            source.basic_qos(prefetch_count=1000)
            target.confirm_delivery()
            for delivery, properties, body in source.consume(QUEUE):
                target.basic_publish("", QUEUE, body, properties, mandatory=True)
                source.basic_ack(delivery.delivery_tag)
                if delivery.delivery_tag == events:
                    break

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    yield
    thread.join(TIMEOUT)


def _shovel(ends, events):
    ends.start_shovel()
    return contextlib.nullcontext()


EVENTBUS = Contender("eventbus", partial(_rate, _bus), 60_000)

COMPARISONS = [
    Comparison(
        "pika",
        "forward between two RabbitMQ nodes, beside a hand-written loop",
        EVENTBUS,
        targets=(Target(4),),
        peers=(Contender("pika: consume, confirm, ack", partial(_rate, _pika), 3_000),),
        broker="two rabbitmq",
    ),
    Comparison(
        "shovel",
        "forward between two RabbitMQ nodes, beside the Shovel plugin",
        EVENTBUS,
        targets=(Target(1),),
        peers=(Contender("Shovel, on-confirm", partial(_rate, _shovel), 60_000),),
        broker="two rabbitmq",
    ),
    Comparison(
        "memory",
        "growth while a backlog of 300,000 events is forwarded",
        Contender("eventbus", partial(_timed, mover=_bus), 300_000),
        targets=(Target(20, "memory"),),
        broker="two rabbitmq",
        max_rounds=1,
    ),
]

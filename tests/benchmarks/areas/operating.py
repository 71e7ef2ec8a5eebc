"""What an operator waits for: dead letters in their thousands, and the depth of many queues."""

import contextlib
import logging
import time
from functools import partial

from tests.benchmarks.areas.sql import GROUP, Database
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC
from tests.support import wait_until

LISTED = 300
_PLACES = {  # Each with its title, and the provider of its broker.
    "memory": ("in memory", None),
    "store": ("in the store", None),
    "sqlite": ("in SQLite", None),
    "postgres": ("in PostgreSQL", "postgres"),
    "classic": ("in RabbitMQ's classic queues", "rabbitmq"),
    "quorum": ("in RabbitMQ's quorum queues", "rabbitmq"),
    "mqtt": ("in Mosquitto", "mosquitto"),
}


def _bus(setting, place):
    from eventbus import Broker, Bus

    if place == "store":
        return Bus(store=setting.folder / "bus.db")
    if place in ("classic", "quorum"):
        return Bus(Broker(setting.url, queue_type=place))
    return Bus(Database(setting).url if place == "sqlite" else setting.url)


def _fail(event):
    raise ValueError("out of stock")


@contextlib.contextmanager
def _with_dead_letters(setting, place):
    """A bus whose handler has failed on every event, and is gone. The ids count from 0."""
    logging.disable(logging.ERROR)
    try:
        with _bus(setting, place) as bus:
            with bus.subscribe(PATTERN, _fail, group=GROUP):
                bus.wait_ready(TIMEOUT)
                for number in range(setting.events):
                    bus.publish(TOPIC, EVENT, id=str(number))
                wait_until(
                    lambda: bus.status().subscriptions[GROUP].counters["dead"] == setting.events,
                    10 * TIMEOUT,
                )
                bus.wait_idle(TIMEOUT)
            yield bus
    finally:
        logging.disable(logging.NOTSET)


def _timed(call, *arguments):
    began = time.perf_counter()
    return call(*arguments), {"seconds": time.perf_counter() - began}


def replay_one(setting, place, listed_first=False):
    """After a listing, a quorum queue's letters are all replaced by copies."""
    ids = [str(number) for number in range(setting.events)]
    with _with_dead_letters(setting, place) as bus:
        if listed_first:
            bus.dead_letters(GROUP)
        replayed, figures = _timed(bus.replay, GROUP, [ids.pop(len(ids) // 2)])
        assert replayed == 1
        assert [letter.event.id for letter in bus.dead_letters(GROUP, setting.events)] == ids
    return figures


def list_first(setting, place):
    with _with_dead_letters(setting, place) as bus:
        letters, figures = _timed(bus.dead_letters, GROUP, LISTED)
    assert [int(letter.event.id) for letter in letters] == [*range(min(LISTED, setting.events))]
    return figures


def survey(setting, place):
    """There are as many groups as the contender has events, each with a subscription."""
    from eventbus import Retry

    bus = _bus(setting, place)
    for number in range(setting.events):
        bus.subscribe(f"topic.{number}", _fail, group=f"group-{number}", retry=Retry(2, delay=60))
    with bus:
        bus.wait_ready(10 * TIMEOUT)
        found, figures = _timed(bus.queues)
    assert [info.waiting for info in found] == [0] * setting.events
    return figures


def _comparisons(place):
    where, broker = _PLACES[place]
    common = {"broker": broker, "max_rounds": 3}
    if broker == "rabbitmq":
        after = partial(replay_one, place=place, listed_first=True)
        yield Comparison(
            f"replay-{place}",
            f"replaying one id out of 10,000 dead letters {where}",
            Contender("eventbus", partial(replay_one, place=place), 10_000),
            targets=(Target(3, "seconds"),),
            variants=(Contender("after a listing", after, 10_000),),
            **common,
        )
    yield Comparison(
        f"list-{place}",
        f"listing the first {LISTED} of 100,000 dead letters {where}",
        Contender("eventbus", partial(list_first, place=place), 100_000),
        targets=(Target(1, "seconds"),),
        **common,
    )
    if place in ("store", "postgres", "classic"):
        yield Comparison(
            f"queues-{place}",
            f"bus.queues() with 1,000 groups {where}",
            Contender("eventbus", partial(survey, place=place), 1000),
            targets=(Target(2, "seconds"),),
            **common,
        )


COMPARISONS = [comparison for place in _PLACES for comparison in _comparisons(place)]

"""Tracebacks, and long queues of dead letters on RabbitMQ."""

import threading
import traceback
from datetime import UTC, datetime

import pika
import pytest

from eventbus import Broker, Bus, ConfigError, Group, Retry
from tests.released.conftest import current, released, released_source
from tests.support import wait_until

__all__ = ["current", "released", "released_source"]


def letter_of(handler, broker=None, headers=None, **options):
    with Bus(broker) as bus:
        bus.subscribe("a", handler, group="g", **options)
        bus.publish("a", 1, headers=headers)
        (letter,) = wait_until(lambda: bus.dead_letters("g"), 60)
    return letter


def divide(event):
    return event.data / 0


async def divide_later(event):
    divide(event)


@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (divide, {"retry": Retry(2, delay=0)}),
        (divide, {"processes": True}),
        (divide_later, {}),
        (print, {"key": divide}),
    ],
    ids=["retried", "process", "coroutine", "key"],
)
def test_a_traceback_shows_the_line_that_raised(handler, options):
    assert "in divide\n    return event.data / 0\n" in letter_of(handler, **options).traceback


@pytest.mark.parametrize("chained", [False, True])
def test_a_traceback_is_as_python_prints_it_and_no_actor_formats_it(chained, caplog):
    caplog.set_level("CRITICAL", "eventbus")
    threads, errors = [], []

    class Odd(Exception):
        def __str__(self):
            threads.append(threading.current_thread())
            return "100%0A é\t\x00"

    def handle(event):
        errors.append((Odd(), threading.current_thread()))
        raise errors[0][0] from (KeyError(1) if chained else None)

    letter, ((error, worker),) = letter_of(handle), errors
    assert set(threads) == {worker}
    assert letter.traceback == "".join(traceback.format_exception(error)).rstrip()


def test_a_long_traceback_with_any_characters_is_cut_and_passes_mqtt(mqtt_url):
    def handle(event):
        raise ValueError("\x00\ud800\uffff€" * 100_000 + " the end")

    text = letter_of(handle, mqtt_url).traceback
    assert text.startswith("Traceback") and text.endswith("€ the end") and "[...]" in text
    assert len(text.encode()) <= 8000


def test_a_small_frame_costs_the_traceback_and_not_the_headers(vhost4):
    def handle(event):
        raise ValueError("x" * 9000)

    letter = letter_of(handle, Broker(vhost4.url, max_frame_size=8192), {"mine": 1})
    assert (letter.event.headers, letter.traceback) == ({"mine": 1}, None)


@pytest.mark.parametrize(
    "wrong", [{"reason": "fail"}, {"error": 1}, {"error": ""}, {"since": 0}, {"since": "yesterday"}]
)
def test_a_wrong_filter_is_refused(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Bus().discard("g", **wrong)


def test_letters_pass_between_this_release_and_the_last(mqtt_url, released, current):
    released.start([mqtt_url])
    current.start([mqtt_url])
    current.subscribe("group:billing")
    current.publish("orders.created", "reject", headers={"mine": "1"})
    wait_until(lambda: current.dead_letters("group:billing"))
    current.fix()
    assert released.replay("group:billing") == 1
    wait_until(lambda: len(current.calls()) == 2)
    assert current.calls()[1]["headers"] == {"mine": "1"}

    current.unsubscribe("group:billing")
    released.subscribe("group:billing")
    released.publish("orders.created", "reject")
    bus = Bus(mqtt_url)
    (letter,) = wait_until(lambda: bus.dead_letters("billing"))
    assert (letter.time, letter.traceback) == (None, None)
    assert bus.dead_letters("billing", since=datetime(2000, 1, 1, tzinfo=UTC)) == []


def test_an_overflow_on_rabbitmq_has_the_broker_s_time(vhost4, start):
    bus, began = start(vhost4.url), int(datetime.now(UTC).timestamp())
    bus.declare(Group("g", "a", limit=1))
    for number in range(2):
        bus.publish("a", number)
    (letter,) = wait_until(lambda: bus.dead_letters("g", reason="overflow"))
    assert began <= letter.time <= datetime.now(UTC).timestamp()


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_those_that_stay_keep_their_order_across_batches(vhost, start, peer, queue_type):
    bus, channel = start(Broker(vhost.url, queue_type=queue_type)), peer(vhost.url)
    bus.declare(Group("g", "a"))
    ids, unconfirmed = [str(number) for number in range(700)], channel.connection.channel()
    for id in ids:
        unconfirmed.basic_publish("", "g.dead", b"", pika.BasicProperties(message_id=id))
    wait_until(lambda: bus.inspect("g").dead == 700)

    assert bus.discard("g", ids[::2]) == 350
    del ids[::2]
    for _ in range(2):
        assert bus.replay("g", [ids.pop(200)]) == 1
    assert [letter.event.id for letter in bus.dead_letters("g", 1000)] == ids
    assert bus.replay("g") == 348
    info = bus.inspect("g")
    assert (info.waiting, info.dead) == (350, 0)

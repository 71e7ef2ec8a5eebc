"""A wrong argument fails at the call, and the error names every problem."""

import asyncio
import math

import pytest
import sqlalchemy

from eventbus import (
    Batch,
    Bus,
    BusError,
    ConfigError,
    EncodeError,
    Exchange,
    Group,
    Queue,
    Retry,
    TooLarge,
)
from eventbus.aio import AsyncBus


@pytest.fixture
def bus():
    with Bus() as started:
        yield started


def assert_names(call, *words):
    """The call raises one problem for each word, and each word is in one of them."""
    with pytest.raises(ConfigError) as raised:
        call()
    error = raised.value
    assert isinstance(error, BusError) and isinstance(error, ValueError)
    assert [word for word in words if word not in str(error)] == [], str(error)
    assert len(error.problems) == len(words), str(error)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Bus("ampq://host"), ["amqp"]),
        (lambda: Bus(5672), ["broker"]),
        (lambda: Bus([]), ["empty"]),
        (lambda: Bus(["amqp://host", "amqp://host"]), ["twice"]),
        (lambda: Bus(["amqp://host?hartbeat=2", "mqt://host"]), ["heartbeat", "mqtt"]),
        (lambda: Bus("amqp://host", codec="reference"), ["reference"]),
        (
            lambda: Bus(name="", store=5, codec="jsno", max_pending=0, confirm="most"),
            ["name", "store", "json", "max_pending", "confirm"],
        ),
        (lambda: Bus(middleware=[1], telemetry=True), ["middleware", "telemetry"]),
        (lambda: Bus(middleware=5), ["middleware"]),
        (lambda: Queue("", limit=0, max_bytes=1.5), ["name", "limit", "max_bytes"]),
        (lambda: Queue("jobs", limit=5, declare=False), ["declare=False"]),
        (lambda: Queue("", arguments=[1]), ["name", "arguments"]),
        (lambda: Group(None, "a.b*", limit=True), ["name", "b*", "limit"]),
        (lambda: Group("billing", []), ["pattern"]),
        (lambda: Exchange("", "fanot", key=5), ["name", "fanout", "key"]),
        (lambda: Exchange("logs", "topic", match={"a": 1}), ["headers exchange"]),
        (lambda: Exchange("logs", "headers", match={"x-match": "some"}), ["x-match"]),
        (
            lambda: Retry(attempts=0, delay=-1, factor=0.5, max_delay=math.nan, on="KeyError"),
            ["attempts", "delay", "factor", "max_delay", "exception class"],
        ),
        (lambda: Batch(size=0, wait="soon"), ["size", "wait"]),
    ],
)
def test_a_value_that_is_wrong_cannot_be_made(call, words):
    assert_names(call, *words)


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        (None, {}, ["address"]),
        ([], {}, ["address"]),
        (["a.b*", "c#.d"], {"workers": 0}, ["b*", "c#", "workers"]),
        ("a", {"retry": 3, "batch": 10, "key": "id"}, ["Retry(", "Batch(", "key"]),
        ("a", {"timeout": 0, "rate": -1, "prefetch": 0}, ["timeout", "rate", "prefetch"]),
        ("a", {"settle": "manul", "codec": "xml"}, ["manual", "xml"]),
        ("a", {"limit": "10", "overflow": "drop"}, ["limit", "drop_oldest"]),
        ("a", {"group": 5}, ["group"]),
        ("a", {"group": "billing", "persist": False}, ["persist=False"]),
        ("a", {"persist": True}, ["name="]),
        (Queue("jobs"), {"group": "billing"}, ["group"]),
        (Queue("jobs", limit=5), {"limit": 6}, ["limit=5"]),
        ("$bus.#", {"group": "billing"}, ["$bus"]),
        ("!!GLOBAL_DLQ", {"group": "billing"}, ["group"]),
        (["!!GLOBAL_DLQ", "a"], {}, ["by itself"]),
    ],
)
def test_a_wrong_subscribe_leaves_no_subscription(bus, address, options, words):
    assert_names(lambda: bus.subscribe(address, print, **options), *words)
    assert not bus.status().subscriptions


def test_a_handler_must_be_a_function_and_on_needs_an_address(bus):
    assert_names(lambda: bus.subscribe("a", None, workers=-1), "handler", "workers")
    assert_names(lambda: bus.on(print), "@bus.on")


@pytest.mark.parametrize("make", [Bus, AsyncBus])
@pytest.mark.parametrize("call", ["on", "stream", "observable"])
def test_a_mistyped_option_gets_the_nearest_name(make, call):
    method = getattr(make(), call)
    assert_names(lambda: method("a", grup="g", retries=3), "mean 'group'", "'retries'")


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        ("", {}, ["empty"]),
        ("orders.*", {}, ["*"]),
        ("orders/+", {}, ["+"]),
        (["a", "b"], {}, ["address"]),
        (Group("billing", "a"), {}, ["address"]),
        ("!!GLOBAL_DLQ", {}, ["address"]),
        ("$bus.ready", {}, ["bus's own"]),
        (Exchange("logs", "headers", match={"a": 1}), {}, ["headers="]),
        ("a", {"ttl": 0}, ["ttl"]),
        ("a", {"timeout": -1}, ["timeout"]),
        ("a", {"codec": "jsno"}, ["json"]),
        ("a", {"retain": True}, ["MQTT"]),
        ("a", {"ttl": -1, "id": 7, "correlation_id": 7}, ["ttl", "id", "correlation_id"]),
        ("a.*", {"codec": "xml", "ttl": "1", "timeout": "1"}, ["*", "xml", "ttl", "timeout"]),
    ],
)
def test_a_wrong_publish_goes_nowhere(bus, address, options, words):
    events = []
    bus.subscribe("#", events.append)
    assert_names(lambda: bus.publish(address, 1, **options), *words)
    bus.wait_idle(30)
    assert events == []


@pytest.mark.parametrize(
    ("data", "options", "error", "word"),
    [
        ({"when": object()}, {}, EncodeError, "object"),
        (7, {"codec": "text"}, EncodeError, "int"),
        (7, {"headers": {"tenant": object()}}, EncodeError, "tenant"),
        (7, {"headers": {"big": "x" * 100_000}}, TooLarge, "headers"),
    ],
)
def test_data_that_cannot_travel_is_named(bus, data, options, error, word):
    with pytest.raises(error, match=word):
        bus.publish("a", data, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda bus: bus.declare("orders.#"), ["Queue or a Group"]),
        (lambda bus: bus.declare(Exchange("logs", "fanout")), ["when it is used"]),
        (lambda bus: bus.delete("billing"), ["Queue or a Group"]),
        (lambda bus: bus.delete(Queue("jobs", declare=False)), ["not ours"]),
        (lambda bus: bus.dead_letters("billing", limit=0), ["limit"]),
        (lambda bus: bus.replay(None), ["group"]),
        (lambda bus: bus.discard("billing", ids=7), ["ids"]),
        (lambda bus: bus.replay("billing", ids=[object()]), ["ids"]),
        (lambda bus: bus.subscribe("a", lambda: None), ["one parameter"]),
        (lambda bus: bus.subscribe("a", lambda topic, data: None), ["one parameter"]),
        (lambda bus: bus.topology(), ["amqp://"]),
        (lambda bus: bus.wait_ready("5"), ["timeout"]),
        (lambda bus: bus.flush(-1), ["timeout"]),
        (lambda bus: bus.wait_idle(math.nan), ["timeout"]),
        (lambda bus: bus.stop("now"), ["timeout"]),
        (lambda bus: bus.subscribe("a", print).resize(0), ["workers"]),
    ],
)
def test_a_wrong_call_leaves_the_bus_running(bus, call, words):
    assert_names(lambda: call(bus), *words)
    bus.wait_ready(30)


def test_an_address_in_use_cannot_be_deleted(bus):
    bus.subscribe(Queue("jobs"), print)
    assert_names(lambda: bus.delete(Queue("jobs")), "Unsubscribe first")


def test_an_async_publish_names_every_problem_too():
    wrong = AsyncBus().publish("a", codec="xml", ttl=-1, id=7)
    assert_names(lambda: asyncio.run(wrong), "xml", "ttl", "id")


def test_sqlalchemys_url_is_told_how_to_become_text():
    with pytest.raises(ConfigError, match="render_as_string"):
        Bus(sqlalchemy.make_url("sqlite:///shop.db"))


def test_a_number_of_processes_is_told_to_be_workers(caplog):
    Bus().subscribe("a", print, processes=4)
    assert "give workers=4" in caplog.text


def test_a_handler_that_takes_its_event_for_the_data_is_told_so():
    with Bus() as bus:
        bus.subscribe("a", lambda order: order.customer, group="g")
        bus.publish("a", {"customer": 1})
        bus.wait_idle(30)
        assert "Its data is in event.data" in bus.dead_letters("g")[0].traceback

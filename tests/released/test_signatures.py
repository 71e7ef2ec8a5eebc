"""Public names, parameters and attributes, against data/signatures.txt."""

import asyncio
import dataclasses
import enum
import importlib
import inspect
import re
from queue import SimpleQueue

import pykka
import pytest

import eventbus
from actors import supervision
from eventbus import Bus, ConfigError, Queue, Unsent
from eventbus.aio import AsyncBus
from eventbus.testing import Conformance, Features, TestBus
from tests.released.helpers import DATA, PATIENCE, ignore, reject

LINES = [line for line in (DATA / "signatures.txt").read_text().splitlines() if line[:1] not in "#"]
SUBSCRIBE_OPTIONS = {
    "group": "billing",
    "persist": True,
    "key": lambda event: event.topic,
    "retry": eventbus.Retry(),
    "rate": 100,
    "prefetch": 10,
    "settle": "manual",
    "limit": 10,
    "overflow": "drop_oldest",
    "codec": "json",
    "retained": False,
}
POOL_OPTIONS = {"workers": 2, "processes": False, "timeout": 5, "batch": eventbus.Batch()}

EXPORTS = r"\[([\w.]+)\] (.+)"
BASES = r"(\w+) < (.+)"
CALL = r"([\w.]+)\((.*)\)"
ATTRIBUTES = r"(\w+): (.+)"
VALUE = r"([\w.]+) = (.+)"


def rows(form):
    return [found.groups() for line in LINES if (found := re.fullmatch(form, line))]


def each(fields, form):
    return pytest.mark.parametrize(fields, rows(form), ids=[row[0] for row in rows(form)])


class Sleeper(supervision.Actor):
    def on_receive(self, message):
        return self.after(3600, "wake up")


def settings():
    """One of each class of settings, with nothing but its required arguments."""
    address = eventbus.Address("all", "#")
    return {
        "address": address,
        "backoff": supervision.Backoff(),
        "batch": eventbus.Batch(),
        "broker": eventbus.Broker("amqp://127.0.0.1"),
        "budget": supervision.Budget(),
        "child": supervision.Child("sleeper", Sleeper),
        "connector": eventbus.Connector("east", "amqp://127.0.0.1", [address]),
        "exchange": eventbus.Exchange("logs", "fanout"),
        "features": Features(),
        "forwarder": eventbus.Forwarder("ship", Queue("jobs"), "east/jobs", "out"),
        "group": eventbus.Group("billing", "orders.#"),
        "queue": Queue("jobs"),
        "retry": eventbus.Retry(),
        "store": eventbus.Store("events.db"),
        "telemetry": eventbus.Telemetry(),
        "tls": eventbus.Tls(),
        "will": eventbus.Will("gone"),
    }


def blocking_objects():
    events = SimpleQueue()
    with Bus() as bus:
        subscription = bus.subscribe("orders", events.put)
        bus.subscribe("orders", reject, group="billing")
        receipt = bus.publish("orders")
        bus.wait_idle(PATIENCE)
        status = bus.status()
        with bus.stream("nothing") as stream:
            return {
                "bus": bus,
                "dead_letter": bus.dead_letters("billing")[0],
                "event": events.get(timeout=PATIENCE),
                "part": status.subscriptions["billing"],
                "receipt": receipt,
                "status": status,
                "stream": stream,
                "subscription": subscription,
            }


async def async_objects():
    async with AsyncBus() as bus, bus.stream("nothing") as stream:
        return {
            "async_bus": bus,
            "async_receipt": await bus.publish("orders"),
            "async_stream": stream,
            "async_subscription": bus.subscribe("orders", ignore),
        }


def actor_objects():
    actor = Sleeper()
    ref = actor.spawn()
    timer = ref.ask("sleep", timeout=PATIENCE)
    ref.stop(timeout=PATIENCE)
    return {
        "actor": actor,
        "exit": supervision.Exit(ref, None),
        "ref": ref,
        "started": supervision.Started(ref),
        "supervisor": supervision.Supervisor(),
        "timer": timer,
    }


def errors():
    with pytest.raises(ConfigError) as config_error:
        eventbus.Retry(attempts=0)
    return {"config_error": config_error.value}


@pytest.fixture(scope="module")
def unsent(absent_broker):
    bus = Bus(absent_broker)
    bus.start()
    bus.publish("orders")
    with pytest.raises(Unsent) as raised:
        bus.stop(timeout=0.1)
    return raised.value


@pytest.fixture(scope="module")
def names(unsent):
    """All that the file's lines refer to."""
    found = {"enum": enum, "pykka": pykka, "unsent": unsent}
    for path, exported in rows(EXPORTS):
        module = importlib.import_module(path)
        found |= {name: getattr(module, name) for name in exported.split() if hasattr(module, name)}
    found |= settings() | blocking_objects() | asyncio.run(async_objects())
    found |= actor_objects() | errors()
    return found | {
        "conformance": Conformance(),
        "plane": eventbus.ControlPlaneManager("mqtt://127.0.0.1"),
        "test_bus": TestBus(),
    }


def is_positional(parameter):
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def is_variadic(parameter):
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def test_every_line_of_the_file_is_checked():
    forms = (EXPORTS, BASES, CALL, ATTRIBUTES, VALUE)
    assert [line for line in LINES if not any(re.fullmatch(form, line) for form in forms)] == []


@each(("path", "exported"), EXPORTS)
def test_a_module_exports_its_names(path, exported):
    module = importlib.import_module(path)
    assert set(exported.split()) <= {name for name in module.__all__ if hasattr(module, name)}


@each(("name", "bases"), BASES)
def test_a_class_keeps_its_bases(names, name, bases):
    assert [base for base in bases.split() if not issubclass(names[name], eval(base, names))] == []


@each(("name", "attributes"), ATTRIBUTES)
def test_an_object_keeps_its_attributes(names, name, attributes):
    assert [one for one in attributes.split() if not hasattr(names[name], one)] == []


@each(("name", "value"), VALUE)
def test_an_attribute_keeps_its_value(names, name, value):
    assert eval(name, names) == eval(value, names)


@each(("name", "parameters"), CALL)
def test_a_call_keeps_its_parameters(names, name, parameters):
    released = inspect.signature(eval(f"lambda {parameters}: None", names)).parameters
    current = inspect.signature(eval(name, names)).parameters

    assert [one for one in current if one in released] == list(released)
    assert {one: current[one].kind for one in released} == {
        one: parameter.kind for one, parameter in released.items()
    }
    positional = [one for one, parameter in released.items() if is_positional(parameter)]
    assert list(current)[: len(positional)] == positional

    for one, parameter in current.items():
        before = released.get(one)
        if before is None:
            assert parameter.default is not parameter.empty or is_variadic(parameter), one
        elif before.default is not before.empty and parameter.default != before.default:
            # A class of settings may use a placeholder, to tell whether the argument was given.
            instance = settings().get(name.lower())
            assert parameter.default is not parameter.empty, one
            assert getattr(instance, one, parameter.default) == before.default, one


@pytest.mark.parametrize(
    ("instance", "kind"),
    [
        ("async_receipt", "AsyncReceipt"),
        ("async_stream", "AsyncStream"),
        ("async_subscription", "AsyncSubscription"),
        ("dead_letter", "DeadLetter"),
        ("event", "Event"),
        ("receipt", "Receipt"),
        ("ref", "Ref"),
        ("status", "Status"),
        ("stream", "Stream"),
        ("subscription", "Subscription"),
        ("timer", "Timer"),
    ],
)
def test_calls_return_the_public_classes(names, instance, kind):
    assert isinstance(names[instance], names[kind])


@pytest.mark.parametrize("make", [Bus, AsyncBus, TestBus])
def test_on_stream_and_observable_take_the_options_of_subscribe(make):
    make().on("orders", **SUBSCRIBE_OPTIONS, **POOL_OPTIONS)(ignore)
    make().stream("orders", **SUBSCRIBE_OPTIONS)
    make().observable("orders", **SUBSCRIBE_OPTIONS, batch=eventbus.Batch())


def test_a_test_bus_takes_the_options_of_a_bus(tmp_path):
    options = {"codec": "msgpack", "max_pending": 5, "confirm": "any", "middleware": ()}
    options |= {"telemetry": None, "connectors": (), "forwarders": ()}
    with TestBus(store=tmp_path / "events.db", **options) as bus:
        bus.subscribe("orders", ignore, group="audit", workers=2)
        bus.publish("orders", 7, id="one", headers={"shop": "north"}, ttl=600, mandatory=True)
    assert [(event.id, event.data) for event in bus.published] == [("one", 7)]


def test_features_work_with_dataclasses_replace():
    assert dataclasses.replace(Features.of(None), sharing=False).sharing is False


def test_the_calls_of_an_async_bus_can_be_awaited():
    async def main():
        bus = AsyncBus()
        await bus.start()
        try:
            await bus.wait_ready(PATIENCE)
            await bus.configure(connectors=[], forwarders=[])
            await bus.declare(Queue("jobs"))
            subscription = await bus.subscribe("double", lambda event: event.data * 2)
            await subscription.wait_ready(PATIENCE)
            await subscription.pause()
            await subscription.resize(2)
            await subscription.resume()
            assert await bus.request("double", 21) == 42
            await subscription.unsubscribe()

            receipt = await asyncio.create_task(bus.publish(Queue("jobs"), 7))
            await receipt
            await receipt.wait(PATIENCE)
            await bus.flush(PATIENCE)
            stream = bus.stream(Queue("jobs"))
            await stream.wait_ready(PATIENCE)
            assert (await stream.get(PATIENCE)).data == 7
            await stream.close()

            await bus.wait_idle(PATIENCE)
            assert await bus.dead_letters("jobs") == []
            assert (await bus.replay("jobs"), await bus.discard("jobs")) == (0, 0)
            await bus.delete(Queue("jobs"))
        finally:
            await bus.stop()

    asyncio.run(main())

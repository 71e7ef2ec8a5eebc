"""Classes that stand for topics, and handlers that take the data."""

import asyncio
import functools
from dataclasses import dataclass
from typing import TypedDict

import msgspec
import pydantic
import pytest

from eventbus import Batch, Bus, ConfigError, Event, Group, Queue, topic
from eventbus.aio import AsyncBus
from tests.applications.shop import LONG, Cancelled, Created
from tests.support import wait_until


@topic("a.slots")
@dataclass(frozen=True, slots=True)
class Slots:
    id: int


@dataclass(slots=True)
@topic("a.remade")
class Remade:
    id: int


@topic("a/struct")
class Struct(msgspec.Struct):
    id: int


@topic("a.model")
class Model(pydantic.BaseModel):
    id: int


@topic("a.dict")
class Dict(TypedDict):
    id: int


@pytest.mark.parametrize("url", ["local", "amqp", "mqtt"], indirect=True)
def test_an_instance_is_published_on_its_topic_and_decoded_to_its_class(make_bus, url):
    bus, got = make_bus(url), []
    sent = [Slots(1), Remade(2), Struct(3), Model(id=4), Created(5)]
    bus.subscribe([type(one) for one in sent], got.append)
    bus.start()
    for one in sent:
        bus.publish(one, headers={"a": "b"})
    wait_until(lambda: len(got) == len(sent), LONG)
    assert [event.data for event in got] == sent
    assert [event.topic for event in got][1:3] == ["a.remade", "a/struct"]


@pytest.mark.parametrize("kind", [Slots, Struct, Model, Dict])
@pytest.mark.parametrize("address", ["a.*", Queue("jobs")])
def test_a_handler_annotated_with_a_record_gets_the_data(kind, address):
    got = []

    def handle(data: kind):
        got.append(data)

    async def handle_async(data: kind | None):
        got.append(data)

    def handle_batch(data: list[kind]):
        got.extend(data)

    for handler, batch in ((handle, None), (handle_async, None), (handle_batch, Batch())):
        with Bus() as bus:
            bus.subscribe(address, handler, batch=batch)
            bus.publish("a.b" if isinstance(address, str) else address, {"id": 7})
    assert got == [kind(id=7)] * 3


def test_a_decorator_that_makes_its_functions_argument_still_gets_the_event():
    got = []

    def converts(order: Created):
        got.append(order)

    def has_a_session(session: Cancelled, event):
        got.append(event.data)

    with Bus() as bus:
        bus.subscribe("a", functools.wraps(converts)(lambda e: converts(Created(**e.data))))
        bus.subscribe("b", functools.wraps(has_a_session)(lambda *a: has_a_session(None, *a)))
        bus.subscribe("c", functools.wraps(converts)(lambda *given: converts(*given)))  # noqa: PLW0108
        bus.subscribe(Created, functools.wraps(converts)(lambda e: converts(e)))  # noqa: PLW0108
        for name in ("a", "b", "c", "orders.created"):
            bus.publish(name, {"id": 1})
            bus.wait_idle(LONG)
    assert got == [Created(1), {"id": 1}, Created(1), Created(1)]


def test_other_annotations_still_get_the_event():
    got = []

    def a(event: dict): ...
    def b(event: Event): ...
    def c(event: object): ...

    with Bus(middleware=[lambda event, call_next: call_next(event)]) as bus:
        for handler in (a, b, c):

            def handle(event):
                got.append(type(event))

            handle.__annotations__ = handler.__annotations__
            bus.subscribe(Created, handle)
        bus.publish(Created(1))
    assert got == [Event] * 3


def test_one_handler_takes_a_union_of_its_classes_and_middleware_sees_events():
    got, seen = [], []

    def watch(event, call_next):
        seen.append(event.topic)
        return call_next(event)

    with Bus() as bus:

        @bus.on([Created, Cancelled], middleware=[watch])
        def handle(order: Created | Cancelled):
            got.append(order)

        bus.publish(Created(1))
        bus.publish(Cancelled(1, "late"))
    assert got == [Created(1), Cancelled(1, "late")]
    assert seen == ["orders.created", "orders.cancelled"]


def test_a_class_stands_for_its_topic_in_groups_streams_and_requests():
    with Bus() as bus:
        bus.declare(Group("audit", [Created, "other"]))
        with bus.stream(Created) as stream:
            bus.publish(Created, {"id": 1})
            assert stream.get(LONG).data == Created(1)
        with bus.stream(Group("audit", [Created, "other"])) as stream:
            bus.publish("other", {"id": 2})
            assert [stream.get(LONG).data for _ in range(2)] == [Created(1), {"id": 2}]
        bus.subscribe(Cancelled, lambda event: event.data.id + 1)
        assert bus.request(Cancelled(7), timeout=LONG) == 8


def test_an_async_bus_takes_instances_also_when_it_must_wait_for_room():
    async def main():
        got = []

        async def handle(order: Created):
            await asyncio.sleep(0)
            got.append(order.id)
            return order.id

        async with AsyncBus() as bus:
            bus.subscribe(Created, handle, limit=1)
            for number in range(50):
                await bus.publish(Created(number))
            assert await bus.request(Created(50)) == 50
        assert got == list(range(51))

    asyncio.run(main())


def test_data_that_does_not_fit_the_class_is_a_dead_letter():
    with Bus() as bus:
        bus.subscribe(Created, print, group="g")
        bus.publish("orders.created", {"id": "seven"})
        bus.wait_idle(LONG)
        assert [letter.reason for letter in bus.dead_letters("g")] == ["undecodable"]


class Special(Created):
    pass


def wrong_class(order: Cancelled): ...
def wrong_event(event: Event[Cancelled]): ...
def one(order: Created): ...


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda bus: bus.publish(Special(1)), "Special has no topic, and a subclass does not"),
        (lambda bus: bus.subscribe(Special, print), "Special has no topic, and a subclass"),
        (lambda bus: bus.subscribe(dict, print), "dict has no topic. Decorate"),
        (lambda bus: bus.publish(Created), "Give an instance"),
        (lambda bus: bus.emit(Created), "Give an instance"),
        (lambda bus: bus.publish(Created(1), {"id": 1}), "both address and data"),
        (lambda bus: bus.request(Created(1), 5), "both address and data"),
        (lambda bus: bus.publish({"id": 1}), "an instance of a class with a @topic"),
        (lambda bus: bus.subscribe(Created, wrong_class), "decoded to Created"),
        (lambda bus: bus.subscribe(Created, wrong_event), "decoded to Created"),
        (lambda bus: bus.subscribe(Created, one, batch=Batch()), r"as list\[\.\.\.\]"),
        (lambda bus: topic(Created), "needs a name"),
        (lambda bus: topic("orders.*"), "wildcard"),
        (lambda bus: topic("other")(Created), "has the topic 'orders.created' already"),
        (lambda bus: topic("a")(print), "is for the class"),
    ],
)
def test_a_slip_names_its_cause(slip, words):
    with pytest.raises(ConfigError, match=words):
        slip(Bus())


def test_the_subscribed_class_resolves_an_annotation_and_an_unknown_name_gets_a_warning(caplog):
    module, got = {}, []
    exec("def handle(order: 'Created'): got.append(order)", module)
    module["got"] = got
    with Bus() as bus:
        bus.subscribe(Created, module["handle"])
        assert not caplog.text
        bus.subscribe("orders.*", module["handle"])
        bus.publish(Created(1))
    assert {type(one) for one in got} == {Created, Event}
    assert "cannot be resolved" in caplog.text and "It is given the Event" in caplog.text

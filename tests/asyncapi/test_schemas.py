"""A schema must take what the bus sends for its type, and refuse what a handler would."""

import enum
import math
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
import pydantic
import pytest
from pyrsistent import PMap

from eventbus import Bus, Event


class Size(enum.Enum):
    SMALL = "s"


@dataclass
class Order:
    id: int
    place: tuple[float, str]
    at: datetime
    size: Size = Size.SMALL
    most: float = math.inf
    parts: "list[Order]" = field(default_factory=list)


class Card(msgspec.Struct, tag=True, rename="camel"):
    last_digits: Annotated[str, msgspec.Meta(max_length=4)]


class Cash(msgspec.Struct, tag=True):
    pass


class Keywords(TypedDict):
    discriminator: int
    prefixItems: NotRequired[str]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(gt=0, alias="Lives")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[int, int] = (0, 0)


class Street(msgspec.Struct):
    homes: list[Home]


@dataclass
class Visit:
    pet: Cat | Dog
    hours: Annotated[int, pydantic.Field(gt=0)]


def bus_for(*kinds, **options):
    bus = Bus(**options)
    for number, kind in enumerate(kinds):

        def handle(event): ...

        handle.__annotations__["event"] = Event[kind]
        bus.subscribe(f"t{number}", handle)
    return bus


def body_of(data, **options):
    with Bus(**options) as bus, bus.stream("t", codec="bytes") as events:
        bus.publish("t", data)
        return msgspec.json.decode(next(events).data)


NOW = datetime.now(UTC)
ORDER = Order(1, (1.5, "a"), NOW, most=1, parts=[Order(2, (2, "b"), NOW, most=1)])
CASES = {
    "dataclass": (Order, ORDER, {"id": 1, "place": ["a", 1.5], "at": NOW.isoformat()}),
    "structs": (Card | Cash, Card("1234"), {"type": "Card", "lastDigits": "12345"}),
    "TypedDict": (Keywords, {"discriminator": 1}, {"discriminator": 1, "prefixItems": 2}),
    "model": (Home, Home(pet=Dog(friend=Dog())), {"pet": {"kind": "cat", "Lives": 0}}),
    "models": (list[Cat | Dog], [Cat(Lives=9)], [{"kind": "cow"}]),
    "model in struct": (Street, Street([Home(pet=Dog())]), {"homes": [{}]}),
    "models in dataclass": (Visit, Visit(Cat(Lives=1), 2), {"pet": {}, "hours": 0}),
    "plain": (dict[str, int], {"a": 1}, {"a": "b"}),
}


@pytest.mark.parametrize(("kind", "good", "bad"), CASES.values(), ids=CASES)
def test_a_schema_tells_good_data_from_bad(parser, checked, kind, good, bad):
    document = checked(bus_for(kind))
    (message,) = document["components"]["messages"]
    assert parser.accepts(document, message, body_of(good), bad) == [True, False]


def test_classes_of_one_name_keep_their_own_schemas(parser, checked):
    kinds = [
        make_dataclass("Order", [("item", make_dataclass("Item", [("id", kind)]))])
        for kind in (int, str)
    ]
    document = checked(bus_for(*kinds, pydantic.create_model("Order", item=(bool, ...))))
    values = {"item": {"id": 1}}, {"item": {"id": "a"}}, {"item": True}
    for number in range(3):
        (message,) = document["channels"][f"t{number}"]["messages"]
        assert parser.accepts(document, message, *values) == [n == number for n in range(3)]


def test_a_reply_is_described_as_it_is_written(parser, checked):
    class Total(pydantic.BaseModel):
        cents: int = pydantic.Field(serialization_alias="Cents")

    def add(total: Total) -> Total: ...

    (bus := Bus()).subscribe("add", add)
    document, values = checked(bus), ({"cents": 1}, body_of(Total(cents=1)))
    assert parser.accepts(document, "Total", *values) == [True, False]
    assert parser.accepts(document, "Total_2", *values) == [False, True]


def test_a_cloudevent_is_described_with_its_envelope(parser, checked):
    document, sent = (
        checked(bus_for(Cat, codec="cloudevents")),
        body_of(Cat(Lives=1), codec="cloudevents"),
    )
    values = sent, sent["data"], sent | {"data": {}}
    assert parser.accepts(document, "Cat", *values) == [True, False, False]


def test_a_message_has_the_content_type_of_its_codec(checked):
    bus = bus_for(Order, bytes, codec="msgpack")
    bus.subscribe("lines", print, codec="text")
    messages = checked(bus)["components"]["messages"].values()
    assert [one["contentType"].partition(";")[0] for one in messages] == [
        "application/msgpack",
        "application/octet-stream",
        "text/plain",
    ]


def test_a_part_with_no_schema_allows_anything_and_the_rest_is_kept(parser, checked, caplog):
    class Open(pydantic.BaseModel, arbitrary_types_allowed=True):
        id: int
        rest: PMap

    frozen = make_dataclass("Frozen", [("id", int), ("rest", PMap)])
    document = checked(bus_for(Open, frozen, msgspec.msgpack.Ext))
    for name in ("Open", "Frozen"):
        values = {"id": 1, "rest": {}}, {"id": "a", "rest": {}}
        assert parser.accepts(document, name, *values) == [True, False]
    assert parser.accepts(document, "Ext", 1) == [True]
    assert ["Ext" in record.message for record in caplog.records] == [True]

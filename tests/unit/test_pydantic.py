"""pydantic's types are validated by pydantic, and what cannot come back is warned of."""

import dataclasses
import datetime
import math
import subprocess
import sys
import uuid
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import msgspec
import pydantic
import pyrsistent
import pytest
from pydantic import AliasPath, BaseModel, Field, PositiveInt, SecretBytes, SecretStr

from actors.model import Message
from eventbus import Bus, ConfigError, Event
from tests.unit.decoding import data, error, receive, sent

T = TypeVar("T")
structured = pytest.mark.parametrize("codec", ["json", "msgpack"])


class Lamp(BaseModel):
    on: bool = Field(False, serialization_alias="isOn")


@pydantic.dataclasses.dataclass
class Line:
    count: int = Field(gt=0)


@dataclasses.dataclass
class Constrained:
    count: Annotated[int, Field(gt=0)]


class Struct(msgspec.Struct):
    count: PositiveInt


class Typed(TypedDict):
    count: PositiveInt
    note: NotRequired[PositiveInt]


class Pair(NamedTuple):
    line: Line


@dataclasses.dataclass
class Box(Generic[T]):
    item: list[T]


class Tree(msgspec.Struct):
    count: PositiveInt
    children: "list[Tree]" = []


class Sum(BaseModel):
    left: "Sum | Product | int" = Field(serialization_alias="a")


class Product(BaseModel):
    left: "Sum | Product | int" = Field(serialization_alias="a")
    by: int


def json(text):
    return Message("t", text.encode(), "application/json")


def test_a_serialization_alias_comes_back_through_a_bus():
    seen = []

    def handle(event: Event[Lamp]):
        seen.append((event.data, event.body))

    with Bus() as bus:
        bus.subscribe("lamp", handle)
        bus.publish("lamp", Lamp(on=True))
    assert seen == [(Lamp(on=True), b'{"isOn":true}')]


def test_what_other_clients_write_for_the_validators_is_still_read():
    class Order(BaseModel, extra="forbid"):
        id: int = Field(validation_alias="orderId", serialization_alias="ID")
        city: str = Field("", validation_alias=AliasPath("address", "city"))
        items: pydantic.Json[list[int]] = []

    order = data(json('{"orderId": 7, "address": {"city": "Ulm"}, "items": "[1]"}'), Order)
    assert (order.id, order.city, order.items) == (7, "Ulm", [1])
    assert data(json('{"on": true, "isOn": false}'), Lamp).on is True
    assert "Extra inputs" in error(json('{"ID": 7, "other": 1}'), Order)
    assert "valid boolean" in error(json('{"isOn": "maybe"}'), Lamp)


@structured
def test_fields_that_swap_names_come_back(codec):
    class Swapped(BaseModel):
        a: int = Field(serialization_alias="b")
        b: int = Field(serialization_alias="a")

    assert data(sent(Swapped(a=1, b=2), codec), Swapped) == Swapped(a=1, b=2)


def test_a_model_validator_still_sees_the_keys_that_were_sent():
    class Mended(Lamp):
        @pydantic.model_validator(mode="before")
        @classmethod
        def rename(cls, given):
            return {"on": given["isOn"]}

    assert data(json('{"isOn": true}'), Mended).on is True


def test_a_strict_model_with_aliases_stays_strict():
    class Due(BaseModel, strict=True):
        on: datetime.date = Field(serialization_alias="dueOn")
        days: int = 0

    assert data(json('{"dueOn": "2030-01-02"}'), Due).on == datetime.date(2030, 1, 2)
    assert "days" in error(json('{"dueOn": "2030-01-02", "days": "1"}'), Due)


@structured
def test_a_unions_member_is_found_whatever_its_serializers_write(codec):
    class Cat(BaseModel):
        born: datetime.date = Field(serialization_alias="catBorn")
        lives: Annotated[int, pydantic.PlainSerializer(lambda lives: f"{lives}")]

    class Dog(Cat):
        born: datetime.date = Field(serialization_alias="dogBorn")

    pets = [kind(born=datetime.date(2030, 1, 2), lives=9) for kind in (Dog, Cat)]
    assert data(sent(pets, codec), list[Cat | Dog]) == pets


def test_deeply_nested_unions_come_back():
    value = 1
    for depth in range(8):
        value = Product(left=value, by=depth) if depth % 2 else Sum(left=value)
    assert data(sent(value), Sum | Product) == value


@structured
def test_a_pydantic_dataclass_keeps_what_its_constructor_does_not_take(codec):
    @pydantic.dataclasses.dataclass
    class Stamped:
        blob: pydantic.Base64Bytes
        text: pydantic.Base64Str
        id: uuid.UUID = dataclasses.field(init=False, default_factory=uuid.uuid4)

    value = Stamped(b"/w==", "YWJjZA==")
    assert data(sent(value, codec), Stamped) == value


@pytest.mark.parametrize("codec", ["json", "msgpack", "reference"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (Line, lambda n: {"count": n}),
        (Line | None, lambda n: {"count": n}),
        (Line | str, lambda n: {"count": n}),
        (dict[str, list[Line]], lambda n: {"a": [{"count": n}]}),
        (PositiveInt, lambda n: n),
        (list[NewType("Count", PositiveInt)], lambda n: [n]),
        (Constrained, lambda n: {"count": n}),
        (Struct, lambda n: {"count": n}),
        (Struct | int, lambda n: {"count": n}),
        (PositiveInt | Tree, lambda n: n),
        (Constrained | int, lambda n: {"count": n}),
        (list[Line] | str, lambda n: [{"count": n}]),
        (list[Line] | list[str], lambda n: [{"count": n}]),
        (Typed, lambda n: {"count": n}),
        (Pair, lambda n: [{"count": n}]),
        (Box[Line], lambda n: {"item": [{"count": n}]}),
        (Tree, lambda n: {"count": 1, "children": [{"count": n}]}),
        (Annotated[list[Tree], Field(min_length=1)], lambda n: [{"count": n}]),
    ],
)
def test_constraints_hold_wherever_they_stand(codec, kind, shape):
    assert "greater than 0" in error(sent(shape(-5), codec), kind)
    found = data(sent(shape(5), codec), kind)
    assert "5" in repr(found)
    assert data(sent(found, codec), kind) == found


def test_the_rest_of_a_type_is_still_checked():
    @dataclasses.dataclass
    class Mixed:
        count: PositiveInt
        size: Annotated[int, msgspec.Meta(lt=10)]

    assert "$.size" in error(json('{"count": 1, "size": 10}'), Mixed)
    assert "size" in error(json('{"count": 1}'), Mixed)
    assert "count" in error(json("{}"), Typed)
    assert "at least 1" in error(json("[]"), Annotated[list[Tree], Field(min_length=1)])


def test_pydantics_own_classes_are_read_in_any_field():
    @dataclasses.dataclass
    class Hook:
        url: pydantic.HttpUrl

    assert data(json('{"url": "https://example.com/a"}'), Hook).url.host == "example.com"
    assert "URL" in error(json('{"url": "nowhere"}'), Hook)


@structured
def test_structs_and_records_come_back_among_pydantics_types(codec):
    class Record(pyrsistent.PRecord):
        id = pyrsistent.field(int)

    @pydantic.dataclasses.dataclass(config={"arbitrary_types_allowed": True})
    class Inside:
        struct: Struct
        record: Record

    @dataclasses.dataclass
    class Beside:
        struct: Struct
        lamp: Lamp

    for value in (Inside(Struct(1), Record(id=2)), Beside(Struct(1), Lamp(on=True))):
        assert data(sent(value, codec), type(value) | int) == value


def test_a_type_that_neither_library_knows_is_refused_at_once():
    with pytest.raises(ConfigError, match="cannot be decoded as"):
        receive(json("1"), Line | Bus)


def test_nan_is_sent_as_null_and_read_from_others():
    class Reading(BaseModel):
        value: float | None = Field(serialization_alias="v")

    assert sent(Reading(value=math.nan)).body == b'{"v":null}'
    assert math.isnan(data(json('[{"v": NaN}]'), list[Reading])[0].value)


@structured
def test_a_field_that_cannot_come_back_is_named_in_one_warning(codec, caplog):
    class Login(BaseModel):
        user: str = "ann"
        password: SecretStr = SecretStr("hunter2")
        keys: list[SecretBytes] | None = [SecretBytes(b"hunter2")]
        cache: int = Field(0, exclude=True)

    class Session(BaseModel):
        login: Login

    bodies = [sent(v, codec).body for v in (Session(login=Login()), [Login()], Login()) * 2]
    (warning,) = caplog.messages
    assert all(name in warning for name in ("Login", "'password'", "'keys'", "'cache'"))
    assert "'user'" not in warning
    assert "hunter2" not in f"{warning}{bodies}"


def test_a_serializer_is_warned_of_only_if_it_is_not_undone(caplog):
    class Price(BaseModel):
        euros: Annotated[int, pydantic.PlainSerializer(lambda euros: euros * 100)]
        tags: Annotated[set[int], pydantic.PlainSerializer(sorted)]
        token: Annotated[SecretStr, pydantic.PlainSerializer(SecretStr.get_secret_value)]

    class Whole(BaseModel):
        id: int

        @pydantic.model_serializer
        def as_text(self):
            return f"#{self.id}"

    for value in (Price(euros=2, tags={1}, token="t"), Whole(id=1), Lamp()) * 2:
        sent(value)
    price, whole = caplog.messages
    assert "'euros'" in price and "'tags'" not in price and "'token'" not in price
    assert "Whole" in whole and "'id'" in whole


@pytest.mark.skipif(not hasattr(SecretStr, "__pydantic_serializer__"), reason="It cannot be sent.")
def test_a_secret_in_an_untyped_field_is_warned_of(caplog):
    class Settings(BaseModel):
        values: dict

    assert b"hunter2" not in sent(Settings(values={"token": SecretStr("hunter2")})).body
    (warning,) = caplog.messages
    assert "'values'" in warning and "hunter2" not in warning


def test_a_dead_letter_does_not_quote_a_secret():
    class Login(BaseModel):
        user: Literal["ann"]
        password: SecretStr

    for kind, text in (
        (Login, '{"password": "hunter2"}'),
        (list[Login], '[{"password": "hunter2"}]'),
    ):
        cause = error(json(text), kind)
        assert "user" in cause and "hunter2" not in cause
    assert data(json('{"user": "ann", "password": "a"}'), Login).password == SecretStr("a")


def test_other_types_do_not_import_pydantic():
    program = (
        "import sys; from eventbus._codecs import Reader; Reader(None, (), dict[str, list[int]]);"
        "assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


class Issue(BaseModel):
    user: str = Field(validation_alias=AliasPath("user", "login"))
    tags: str = Field(validation_alias=AliasPath("tags", 0))


class Wrapped(BaseModel):
    id: str | None = Field(None, validation_alias=AliasPath("data", "id"))


@pytest.mark.parametrize(
    ("kind", "body", "fields"),
    [
        (Issue, b'{"user": {"login": "ann"}, "tags": ["a", "b"]}', {"user": "ann", "tags": "a"}),
        (Issue, b'{"user": "ann", "tags": "a"}', {"user": "ann", "tags": "a"}),
        (Wrapped, b'{"id": "envelope", "data": {}}', {"id": None}),
        (Wrapped, b'{"id": "own"}', {"id": "own"}),
    ],
)
def test_another_clients_keys_that_are_named_like_fields_go_by_the_aliases(kind, body, fields):
    assert data(Message("a", body, "application/json"), kind).model_dump() == fields


def test_a_validator_that_changes_a_value_again_is_warned_of(caplog):
    class Price(BaseModel):
        cents: Annotated[int, pydantic.AfterValidator(lambda value: value * 100)]
        name: Annotated[str, pydantic.AfterValidator(lambda text: text.strip())]

    sent(Price(cents=1, name=" a "))
    assert "'cents'" in caplog.text and "'name'" not in caplog.text

"""What is published to a handler of the same type comes back equal, for generated types."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, Field
from pydantic.alias_generators import to_camel, to_pascal

from tests.unit.decoding import data, sent


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Kind(NamedTuple):
    """A type, and a strategy for its values."""

    hint: Any
    values: st.SearchStrategy


NAMES = ["first_one", "second_one", "third_one"]
integers = st.integers(-(2**63), 2**63 - 1)
texts = st.text(st.characters(codec="utf-8"), max_size=4)
PLAIN = [
    Kind(bool, st.booleans()),
    Kind(int, integers),
    Kind(float, st.floats(allow_nan=False, allow_infinity=False)),
    Kind(str, texts),
    Kind(datetime.date, st.dates()),
    Kind(datetime.datetime, st.datetimes(timezones=st.none() | st.just(datetime.UTC))),
    Kind(
        datetime.timedelta, st.integers(-(10**12), 10**12).map(datetime.timedelta(0, 0, 1).__mul__)
    ),
    Kind(decimal.Decimal, st.decimals(-1000, 1000, places=3)),
    Kind(uuid.UUID, st.uuids()),
    Kind(Color, st.sampled_from(Color)),
    Kind(Literal["on", "off"], st.sampled_from(["on", "off"])),
    Kind(frozenset[int], st.frozensets(integers, max_size=2)),
    Kind(dict[int, str], st.dictionaries(integers, texts, max_size=2)),
    Kind(pydantic.PositiveInt, st.integers(1, 9)),
]
BINARY = Kind(bytes, st.binary(max_size=4))
TEXT_BYTES = Kind(bytes, texts.map(str.encode))
HEX = Annotated[
    int,
    pydantic.PlainSerializer(hex),
    pydantic.BeforeValidator(lambda given: int(given, 16) if isinstance(given, str) else given),
]


def containers(inner):
    hint, values = inner
    return st.sampled_from(
        [
            inner,
            Kind(list[hint], st.lists(values, max_size=2)),
            Kind(dict[str, hint], st.dictionaries(texts, values, max_size=2)),
            Kind(tuple[int, hint], st.tuples(integers, values)),
            Kind(tuple[hint, ...], st.lists(values, max_size=2).map(tuple)),
            Kind(hint | None, st.none() | values),
        ]
    )


def field_kinds(depth, leaves, records):
    found = st.sampled_from(PLAIN + leaves)
    if depth:
        found = st.booleans().flatmap(lambda nest, flat=found: records(depth - 1) if nest else flat)
    return st.lists(found.flatmap(containers), min_size=1, max_size=len(NAMES))


def arguments(kinds):
    return st.fixed_dictionaries({name: k.values for name, k in zip(NAMES, kinds, strict=False)})


def alias_options(name, number, other):
    """Every sort of alias for the field `name`. `other` is the name of the next field."""
    return [
        {},
        {"alias": f"{name}-both"},
        {"serialization_alias": f"{name}-out"},
        {"validation_alias": f"{name}-in"},
        {"validation_alias": f"{name}-in", "serialization_alias": f"{name}-out"},
        {"validation_alias": AliasChoices(f"{name}-in", name)},
        {"validation_alias": AliasChoices(AliasPath("deep", name), f"{name}-in")},
        {"validation_alias": AliasPath("deep", "list", number - 1)},
        {"validation_alias": f"{other}-out"},
    ]


def configs():
    generators = [to_camel, pydantic.AliasGenerator(to_camel, serialization_alias=to_pascal)]
    return st.fixed_dictionaries(
        {},
        optional={
            "extra": st.sampled_from(["allow", "forbid"]),
            "populate_by_name": st.just(True),
            "alias_generator": st.sampled_from(generators),
            "frozen": st.just(True),
            "ser_json_timedelta": st.just("float"),
        },
    )


def described(draw, kinds):
    """The types of fields with aliases, by name."""
    return {
        name: Annotated[kind.hint, Field(**draw(st.sampled_from(alias_options(name, n, other))))]
        for n, (name, other, kind) in enumerate(zip(NAMES, [*NAMES[1:], ""], kinds, strict=False))
    }


def computed(draw):
    alias = draw(st.sampled_from([None, "Total"]))
    total = pydantic.computed_field(property(lambda _: 7), alias=alias, return_type=int)
    return {"total": total} if draw(st.booleans()) else {}


def unchecked(cls, values):
    """An instance with these values, made without the aliases that its constructor asks for."""
    made = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(made, name, value)
    if issubclass(cls, pydantic.BaseModel):
        extra = {} if cls.model_config.get("extra") == "allow" else None
        state = {"fields_set": set(values), "extra": extra, "private": None}
        for name, value in state.items():
            object.__setattr__(made, f"__pydantic_{name}__", value)
    return made


@st.composite
def models(draw, depth=1):
    config = draw(configs())
    config |= draw(st.sampled_from([{}, {"strict": True}, {"ser_json_bytes": "base64"}]))
    if "strict" in config:
        config.pop("ser_json_timedelta", None)
    leaves = [BINARY if "ser_json_bytes" in config else TEXT_BYTES, Kind(HEX, integers)]
    leaves += [Kind(pydantic.Json[list[int]], st.lists(integers, max_size=2))]
    kinds = draw(field_kinds(depth, leaves, in_models))
    if draw(st.integers(0, 5)) == 0 and "ser_json_bytes" not in config:
        root = pydantic.RootModel[kinds[0].hint]
        # Under `root | None`, nothing tells an empty root from no model.
        return Kind(root, kinds[0].values.filter(lambda v: v is not None).map(root.model_construct))
    namespace = {"__annotations__": described(draw, kinds), "model_config": config}
    if draw(st.booleans()):  # A wrong default is what hides a value that was not read.
        namespace |= dict.fromkeys(namespace["__annotations__"], None)
    cls = type("Model", (pydantic.BaseModel,), namespace | computed(draw))
    return Kind(cls, arguments(kinds).map(lambda values: unchecked(cls, values)))


@st.composite
def unions(draw, depth=0):
    """Models that only the names of their fields on the wire tell apart, or else their tags."""
    inner, tagged, members = draw(models(depth)), draw(st.booleans()), []
    for name in ("cat", "dog"):
        fields = {"part": (inner.hint, Field(serialization_alias=f"{name}Part"))}
        if tagged:
            fields["tag"] = (Literal[name], Field(name, serialization_alias="Tag"))
        members.append(pydantic.create_model(name, **fields))
    hint = members[0] | members[1]
    values = st.builds(
        lambda c, v: c.model_construct(part=v), st.sampled_from(members), inner.values
    )
    return Kind(Annotated[hint, Field(discriminator="tag")] if tagged else hint, values)


@st.composite
def pydantic_dataclasses(draw, depth=1, leaves=(BINARY,)):
    kinds = draw(field_kinds(depth, list(leaves), in_models))
    plain = type("Checked", (), {"__annotations__": described(draw, kinds)} | computed(draw))
    config = draw(configs())
    config.pop("frozen", None)
    cls = pydantic.dataclasses.dataclass(plain, config=config, slots=draw(st.booleans()))
    return Kind(cls, arguments(kinds).map(lambda values: unchecked(cls, values)))


def in_models(depth):
    return models(depth) | unions(depth) | pydantic_dataclasses(depth, ())


def anything(depth):
    return in_models(depth) | pydantic_dataclasses(depth) | standard(depth) | structs(depth)


@st.composite
def standard(draw, depth=1):
    kinds = draw(field_kinds(depth, [BINARY], anything))
    options = [{}, {"default": None}, {"default_factory": list}, {"default": None, "init": False}]
    fields = [
        (name, kind.hint, dataclasses.field(**draw(st.sampled_from(options))))
        for name, kind in zip(NAMES, kinds, strict=False)
    ]
    flags = {name: draw(st.booleans()) for name in ("frozen", "slots")}
    cls = dataclasses.make_dataclass("Data", fields, kw_only=True, **flags)
    return Kind(cls, arguments(kinds).map(lambda values: unchecked(cls, values)))


@st.composite
def structs(draw, depth=1):
    kinds = draw(field_kinds(depth, [BINARY], anything))
    fields = []
    for name, kind in zip(NAMES, kinds, strict=False):
        options = [{}, {"name": f"{name}-wire"}, {"default": None}, {"default_factory": list}]
        fields.append((name, kind.hint, msgspec.field(**draw(st.sampled_from(options)))))
    flags = ("frozen", "array_like", "omit_defaults", "forbid_unknown_fields", "tag")
    options = {name: draw(st.booleans()) for name in flags}
    options["rename"] = draw(st.sampled_from([None, "camel", "kebab"]))
    cls = msgspec.defstruct("Struct", fields, kw_only=True, **options)
    values = arguments(kinds).map(lambda values: cls(**values))
    if not options["tag"]:
        return Kind(cls, values)
    other = msgspec.defstruct("Other", [], **options)
    return Kind(cls | other, values | st.just(other()))


@pytest.mark.parametrize(
    "kinds",
    [models(), unions(), pydantic_dataclasses(), standard(), structs()],
    ids=["models", "unions", "pydantic dataclasses", "dataclasses", "structs"],
)
@settings(deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(drawn=st.data())
def test_any_value_comes_back_equal(kinds, drawn):
    hint, values = drawn.draw(kinds.flatmap(containers))
    value = drawn.draw(values)
    for codec in ("json", "msgpack"):
        assert data(sent(value, codec), hint) == value

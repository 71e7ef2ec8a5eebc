"""`Event[T]` in a handler's annotation. In this file, annotations are postponed."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, TypeVar
from unittest.mock import Mock

import msgspec
import pydantic
import pytest

from eventbus import Batch, Bus, ConfigError, Event
from eventbus._executors.annotations import parameter_of

if TYPE_CHECKING:
    from collections.abc import Sequence
    from decimal import Decimal

    from eventbus import Event as Hidden

T = TypeVar("T")


@dataclass
class Order:
    quantity: int


class Struct(msgspec.Struct):
    quantity: int


class Dictionary(TypedDict):
    quantity: int


class Model(pydantic.BaseModel):
    quantity: int


@pytest.mark.parametrize("kind", [Order, Struct, Dictionary, Model])
def test_data_has_the_annotated_type_and_a_mismatch_names_the_field(kind):
    seen = []
    with Bus() as bus:

        @bus.on("a")
        async def handle(event: Event[kind]):
            seen.append(event.data)

        bus.publish("a", {"quantity": "many"})
        bus.publish("a", {"quantity": 2})
        bus.wait_idle(20)
        (letter,) = bus.dead_letters("a")
    assert seen == [kind(quantity=2)]
    assert letter.reason == "undecodable" and "quantity" in letter.error


def test_a_batch_is_typed_too():
    seen = []

    def handle(events: list[Event[Order]]):
        seen.extend(event.data for event in events)

    with Bus() as bus:
        bus.subscribe("a", handle, batch=Batch())
        bus.publish("a", {"quantity": 1})
    assert seen == [Order(1)]


OrderEvent = Event[Order]


def plain(event: Event[Order], other: Decimal = 0) -> Decimal: ...
def second(first: int, event: Event[Order]): ...
def quoted(event: Event["Order"]): ...  # noqa: UP037
def aliased(event: OrderEvent): ...
def optional(event: Annotated[Event[Order] | None, "note"]): ...
def eager(event): ...


eager.__annotations__["event"] = Event[Order]


class Service:
    def method(self, event: Event[Order]): ...
    def __call__(self, event: Event[Order]): ...
    @classmethod
    def of_class(cls, event: Event[Order]): ...


@pytest.mark.parametrize(
    "handler",
    [
        *(plain, quoted, aliased, optional, eager),
        *(Service(), Service().method, Service.of_class),
        functools.partial(second, 1),
        functools.partial(Service()),
        functools.wraps(plain)(lambda *given: None),
    ],
)
def test_the_type_is_found_in_every_kind_of_callable(handler):
    assert parameter_of(handler, batch=False).data_type is Order


def bare(event: Event): ...
def anything(event: Event[Any]): ...
def generic(event: Event[T]): ...
def hidden(event: Hidden): ...


@pytest.mark.parametrize(
    "handler", [bare, anything, generic, hidden, print, [].append, Mock(), lambda event: None]
)
def test_other_handlers_get_plain_data(handler):
    assert parameter_of(handler, batch=False).data_type is None


def test_event_and_sequence_may_be_imported_for_type_checkers_only():
    def several(events: Sequence[Event[Order]]): ...

    module = {"Order": Order}
    exec("def handle(event: 'Event[Order]'): ...", module)
    assert parameter_of(module["handle"], batch=False).data_type is Order
    assert parameter_of(several, batch=True).data_type is Order


def test_a_local_class_is_found_while_it_can_be():
    def make():
        class Local(msgspec.Struct): ...

        def uses(event: Event[Local]):
            return Local

        def names(event: Event[Local]): ...

        assert parameter_of(names, batch=False).data_type is Local
        return uses, names

    uses, names = make()
    assert parameter_of(uses, batch=False).data_type is uses(None)
    with pytest.raises(ConfigError, match=r"names takes Event\[Local\].*module level"):
        Bus().subscribe("a", names)


def test_an_annotation_that_disagrees_with_batch_is_an_error():
    def several(events: list[Event[Order]]): ...

    with pytest.raises(ConfigError, match="Give batch="):
        Bus().subscribe("a", several)
    with pytest.raises(ConfigError, match=r"list\[Event"):
        Bus().subscribe("a", plain, batch=Batch())

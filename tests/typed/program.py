"""A user's program, for type checkers. They fail on an ignore that is not needed."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, assert_type

from eventbus import Batch, Breaker, Bus, Event, Group, Router, current_bus, topic
from eventbus.aio import AsyncBus, AsyncSubscription
from eventbus.testing import AsyncTestBus, TestBus, override


@topic("orders")
@dataclass
class Order:
    id: int


bus, async_bus = Bus(), AsyncBus()


@bus.on("orders")
def number(event: Event[Order]) -> int:
    assert_type(event.data, Order)
    print(event.data.missing)  # type: ignore[attr-defined]
    return event.data.id


@async_bus.on("orders", batch=Batch())
async def first(events: list[Event[Order]]) -> Order:
    return events[0].data


def untyped(event: Event) -> None:
    assert_type(event.data, Any)


router = Router(group="billing", breaker=Breaker())
Router(wokers=2)  # type: ignore[call-arg]
bus.on("orders", wokers=2)  # type: ignore[call-arg]
bus.on("orders", workers="two")  # type: ignore[arg-type]
async_bus.on("orders", wokers=2)  # type: ignore[call-arg]
router.on(Order, midleware=[])  # type: ignore[call-arg]
bus.subscribe("orders", untyped, wokers=2)  # type: ignore[call-overload]
bus.publish("orders", header={})  # type: ignore[arg-type]
Order("seven")  # type: ignore[arg-type]


@router.on(Order)
def bill(order: Order) -> int:
    assert_type(current_bus(), Bus)
    return order.id


assert_type(bill(order=Order(1)), int)
router.subscribe(Order, lambda event: event.data.id + 1)
router.subscribe(Order, lambda event: event.data.missing)  # type: ignore
bus.subscribe(Order, lambda event: event.data.id + 1)
bus.subscribe(Order, lambda event: event.data.missing)  # type: ignore
async_bus.subscribe(Order, lambda event: event.data.id + 1)
async_bus.subscribe(Order, lambda event: event.data.missing)  # type: ignore
bus.subscribe(Order, bill)
bus.subscribe(Order, first, batch=Batch())
bus.subscribe(int, bill)  # type: ignore
bus.subscribe(Group("audit", [Order, "other"]), untyped)
bus.include(router)
assert_type(bus.stream(Order).get().data, Order)
assert_type(bus.stream("orders").get().data, Any)


@contextmanager
def lifespan(bus: Bus) -> Iterator[None]:
    yield


@asynccontextmanager
async def async_lifespan(bus: AsyncBus) -> AsyncIterator[None]:
    yield


Bus(lifespan=lifespan)
AsyncBus(lifespan=async_lifespan)
with override(bus) as test_bus:
    assert_type(test_bus, TestBus)


async def main(event: Event[Order], text: Event[str]) -> None:
    assert_type(number(event), int)
    number(text)  # type: ignore[arg-type]
    assert_type(await first([event]), Order)
    assert_type(bus.request("orders", reply_type=Order), Order)
    assert_type(await async_bus.request("orders", reply_type=Order), Order)
    assert_type(await async_bus.subscribe("orders", untyped), AsyncSubscription)
    await (await async_bus.publish("orders", Order(1)))
    assert_type((await async_bus.stream(Order).get()).data, Order)
    async with override(async_bus) as async_test_bus:
        assert_type(async_test_bus, AsyncTestBus)
    async with async_bus.stream("orders") as stream:
        async for one in stream:
            assert_type(one.topic, str)

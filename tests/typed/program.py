"""A user's program, for type checkers. They fail on an ignore that is not needed."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from dataclasses import dataclass
from typing import Any, assert_type

from eventbus import Batch, Bus, Event
from eventbus.aio import AsyncBus, AsyncSubscription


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


async def main(event: Event[Order], text: Event[str]) -> None:
    assert_type(number(event), int)
    number(text)  # type: ignore[arg-type]
    assert_type(await first([event]), Order)
    assert_type(bus.request("orders", reply_type=Order), Order)
    assert_type(await async_bus.request("orders", reply_type=Order), Order)
    assert_type(await async_bus.subscribe("orders", untyped), AsyncSubscription)
    await (await async_bus.publish("orders", Order(1)))
    async with async_bus.stream("orders") as stream:
        async for one in stream:
            assert_type(one.topic, str)

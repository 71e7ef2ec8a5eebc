"""Events and handlers that worker processes can import."""

import os
from dataclasses import dataclass

from eventbus import ConfigError, Router, current_bus, topic

LONG = 30


@topic("orders.created")
@dataclass
class Created:
    id: int


@topic("orders.cancelled")
@dataclass
class Cancelled:
    id: int
    why: str = ""


@topic("invoices.sent")
@dataclass
class Invoiced:
    order: int
    by: str = ""


def bill(order: Created):
    current_bus().publish(Invoiced(order.id, f"bill {os.getpid()}"))


async def note(event):
    current_bus().publish(Invoiced(event.data["id"], f"note {event.subscription} {event.topic}"))


def forward(event):
    current_bus().publish("east/orders/seen", event.data)


def ask_for_more(event):
    refused = []
    for call in (current_bus().start, lambda: current_bus().emit("a")):
        try:
            call()
        except ConfigError as error:
            refused.append(str(error))
    return refused


def fail(event):
    raise ConnectionError("the bank is away")


def connect():
    raise ConnectionError


def pooled(**options):
    router = Router(group="billing", processes=True, **options)
    router.subscribe(Created, bill)
    router.subscribe("orders/+", note)
    return router

"""Requests and replies: what a handler returns is the answer.

python examples/request_reply.py [amqp://localhost | mqtt://localhost]
"""

import sys
from dataclasses import dataclass

from eventbus import Bus, RemoteError, Unroutable

PRICES = {"tea": 3.5, "cake": 4.0}


@dataclass
class Quote:
    item: str
    total: float


bus = Bus(sys.argv[1] if sys.argv[1:] else None, name="shop")


@bus.on("prices.quote")
def quote(event):
    item = event.data["item"]
    return Quote(item, PRICES[item] * event.data["count"])


with bus:
    print(bus.request("prices.quote", {"item": "tea", "count": 2}, reply_type=Quote))
    try:
        bus.request("prices.quote", {"item": "soup", "count": 1})
    except RemoteError as error:
        print("the handler failed:", error)
    try:
        bus.request("prices.history")
    except Unroutable:
        print("nobody serves prices.history")

"""Forward a remote broker's topics into a local queue. They collect there while this bus is away.

python examples/bridges/forward_in.py amqp://localhost
"""

import sys

from eventbus import Address, Bus, Connector, Forwarder, Queue

url = sys.argv[1]
bus = Bus(
    name="shop",
    connectors=[Connector("east", url, [Address("prices", pattern="prices.#")])],
    forwarders=[Forwarder("watch", Queue("prices"), "east/prices.#", "in")],
)

with bus:
    bus.wait_ready(30)  # The remote broker now has the group "shop.watch".

with Bus(url) as theirs:  # Stands in for a program at the other end.
    theirs.publish("prices.tea", 3.5)

with bus, bus.stream(Queue("prices")) as prices:
    event = next(prices)
    print(event.topic, event.data)

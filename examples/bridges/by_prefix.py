"""Send to a remote broker and receive from it, by putting the connector's name before an address.

python examples/bridges/by_prefix.py amqp://localhost
"""

import sys

from eventbus import Address, Bus, ConfigError, Connector

east = Connector("east", sys.argv[1], [Address("orders", pattern="orders.#")])

with Bus(connectors=[east]) as bus, bus.stream("east/orders.#") as orders:
    bus.publish("east/orders.created", {"id": 7}).wait(30)  # The remote broker's own confirm.
    event = next(orders)
    print(event.topic, event.data)
    try:
        bus.publish("east/payroll.run", {})
    except ConfigError as error:
        print(error)

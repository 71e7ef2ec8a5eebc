"""Let every client of a broker reach a remote one, through topics that start with `east`.

python examples/bridges/expose.py amqp://localhost mqtt://east.example.com
"""

import sys

from eventbus import Address, Bus, Connector

local_url, remote_url = sys.argv[1:]
east = Connector("east", remote_url, [Address("orders", pattern="orders.#", expose="both")])
bridge = Bus(local_url, name="edge", connectors=[east])

# These two know nothing of the bridge, and could be any AMQP or MQTT clients.
shop, warehouse = Bus(local_url), Bus(remote_url)

with bridge, shop, warehouse:
    orders, shipped = warehouse.stream("orders.new"), shop.stream("east.orders.shipped")
    for bus in (bridge, shop, warehouse):
        bus.wait_ready(30)
    shop.publish("east.orders.new", {"id": 7})
    with orders, shipped:
        order = next(orders)
        print(order.topic, order.data)
        warehouse.publish("orders.shipped", order.data)
        answer = next(shipped)
        print(answer.topic, answer.data)

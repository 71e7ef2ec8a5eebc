"""Forward a local queue and a local group to a broker that somebody else runs.

python examples/bridges/forward_out.py amqp://localhost
"""

import sys
from queue import SimpleQueue

from eventbus import Address, Bus, Connector, Forwarder, Group, Queue

url = sys.argv[1]
east = Connector(
    "east", url, [Address("orders", pattern="orders.#"), Address("jobs", prefix="jobs")]
)
forwarders = [
    Forwarder("ship", Queue("outgoing"), Queue("east/jobs"), "out"),
    Forwarder("tell", Group("audit", "orders.#"), "east/orders.#", "out"),
]

arrived = SimpleQueue()
with Bus(url) as theirs:  # Stands in for the programs at the other end.
    theirs.subscribe(Queue("jobs"), lambda event: arrived.put(f"job {event.data}"))
    theirs.subscribe("orders.#", lambda event: arrived.put(f"{event.topic} {event.data}"))
    theirs.wait_ready(30)

    with Bus(connectors=[east], forwarders=forwarders) as bus:
        bus.publish(Queue("outgoing"), "pack")
        bus.publish("orders.created", 7)

    print(*sorted(arrived.get(timeout=30) for _ in range(2)), sep="\n")

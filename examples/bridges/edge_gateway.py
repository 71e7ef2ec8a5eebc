"""An edge gateway: it keeps MQTT readings in a file, and forwards them to RabbitMQ over a bad link.

    python examples/bridges/edge_gateway.py mqtt://localhost amqp://central.example.com edge.db

A reading is acked to the MQTT broker once it is in the file, and leaves the file once RabbitMQ has
confirmed it. So the link may be down, and this process may be killed, at any moment. Readings
also wait in the file while nothing at the centre is bound to them.
"""

import sys

from eventbus import Address, Broker, Bus, Connector, Forwarder, Queue

field_url, central_url, store = sys.argv[1:]
sensors = [Address("sensors", pattern="sensors/#")]
readings = Queue("readings", limit=1_000_000)  # Past that, the oldest become dead letters.

bus = Bus(
    name="gateway",
    store=store,
    connectors=[
        Connector("field", field_url, sensors),
        Connector("central", Broker(central_url, heartbeat=5), sensors),
    ],
    forwarders=[
        Forwarder("collect", readings, "field/sensors/#", "in", stamp=True),
        Forwarder("upload", readings, "central/sensors/#", "out", unroutable="wait"),
    ],
)


@bus.on("$bus.forwarder.*")
def report(event):
    print(f"{event.data['name']}: {event.data['message']}", flush=True)


bus.run()

"""Run it as it is, or give it a broker: python examples/quickstart.py amqp://localhost"""

import sys

from eventbus import Bus

bus = Bus(sys.argv[1] if len(sys.argv) > 1 else None)


@bus.on("orders.*")
def show(event):
    print(event.topic, event.data)


with bus:
    bus.publish("orders.created", {"id": 7})
    bus.wait_idle(timeout=30)

"""A billing service that runs until SIGTERM or Ctrl-C, and outlives its broker's restarts.

python examples/daemon.py amqp://localhost
eventbus publish orders.created '{"id": 7, "total": 20}' --broker amqp://localhost
"""

import logging
import sys

from eventbus import Bus, Reject, Retry

logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
log = logging.getLogger("billing")

bus = Bus(sys.argv[1] if len(sys.argv) > 1 else None, name="billing")


@bus.on("orders.created", group="billing", workers=4, retry=Retry(attempts=5))
def bill(event):
    if event.data["total"] <= 0:
        raise Reject("There is nothing to bill.")
    # The order is acked only once the invoice is safe with the broker.
    bus.publish("invoices.issued", {"order": event.data["id"]}, correlation_id=event.id)
    log.info("billed order %s", event.data["id"])


@bus.on(["$bus.ready", "$bus.unready"])
def report(event):
    log.info("bus: %s", event.data["message"])


if __name__ == "__main__":
    bus.run()

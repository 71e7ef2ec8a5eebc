"""The application that the servers run. Its broker is the URL in `BROKER`."""

import json
import os
import time

from eventbus import Bus, BusError, Retry

bus = Bus(os.environ["BROKER"])


@bus.on("ask", group="service", retry=Retry(delay=0.01), workers=2)
def answer(event):
    assert event.attempt > 1, "Only a retry is answered."
    time.sleep(0.001)
    bus.publish("answered", event.data)


def application(environ, start_response):
    result = {"pid": os.getpid()}
    try:
        if environ["PATH_INFO"] == "/publish":
            receipt = bus.publish("ask", environ["QUERY_STRING"])
            receipt.wait(20)
            result["id"] = receipt.id
        elif environ["PATH_INFO"] == "/id":
            result["id"] = bus.publish("nobody").id
    except BusError as error:
        result["error"] = f"{type(error).__name__}: {error}"
    result["ready"] = bus.status().ready
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(result).encode()]


def stop_with_a_last_event():
    """Tells the test that the server has called `stop`."""
    if bus.status().ready:
        bus.publish("stopping", os.getpid())
    Bus.stop(bus)


bus.stop = stop_with_a_last_event

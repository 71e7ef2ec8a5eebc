"""What the pools do. A few events fail, by their numbers, so that every outcome occurs.

The events of a burst say what to do with them.
"""

import os
import signal
import time
from pathlib import Path

from eventbus import Reject
from tests.campaign.cast import KEYS, MAX_CRASHES
from tests.campaign.history import record

_MOST_DEATHS = 2 * (MAX_CRASHES + 1)
"""A first delivery need not be counted, and a publisher that was cut off may send a second copy."""


def key(event):
    return event.data["source"], event.data["n"] % KEYS


def work(history, subscription, event):
    began, data = time.monotonic(), event.data
    outcome = "handled"
    if "act" in data:
        outcome = _act(Path(history), event)
    elif data["n"] % 997 == 13:
        outcome = "rejected"
    elif data["n"] % 499 == 7 and event.attempt == 1:
        outcome = "failed"
    elif data["n"] % 101 == 0:
        time.sleep(0.01)  # So that faults find calls running.
    event_name = data["stream"], data["source"], data["n"]
    record(history, "called", *event_name, outcome, event.redelivered, subscription, began)
    if outcome == "rejected":
        raise Reject("on purpose")
    if outcome == "failed":
        if data["stream"] == "forked":
            os._exit(1)
        raise ConnectionError("on purpose")


def _act(history, event):
    data = event.data
    released = history.with_name(f"{data['source']}.released")
    match data["act"]:
        case "hang" if data["n"] == 0:
            while not released.exists():
                time.sleep(0.05)
        case "slow" if not released.exists():
            time.sleep(0.02)
        case "fail" if event.attempt == 1:
            return "failed"
        case "reject":
            return "rejected"
        case "fatal":
            _die(history, data)
    return "handled"


def _die(history, data):
    """In the end it lets the process live, so that a campaign with a crash loop can go on."""
    name = data["stream"], data["source"], data["n"]
    with history.with_name(f"{data['source']}.deaths").open("ab", 0) as file:
        if (deaths := file.tell()) >= _MOST_DEATHS:
            record(history, "spared", *name, deaths)
            return
        file.write(b".")
    time.sleep(0.05)  # So that other calls are running.
    record(history, "fatal", *name)
    os.kill(os.getpid(), signal.SIGKILL)


def relay(bus, target, event):
    if event.data.get("act") == "fill":
        time.sleep(0.01)  # So that the publisher is faster.
    bus.publish(target, event.data)


def tap(history, subscription, event):
    record(history, "tapped", subscription, time.monotonic())


def record_dead_letter(history, event):
    data = event.data
    reason = next((v for k, v in event.headers.items() if k.endswith("reason")), "unknown")
    record(history, "dead", data["stream"], data["source"], data["n"], str(reason))

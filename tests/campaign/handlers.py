"""What the pools do. A few events fail, by their numbers, so that every outcome occurs."""

import os
import time

from eventbus import Reject
from tests.campaign.cast import KEYS
from tests.campaign.history import record


def key(event):
    return event.data["source"], event.data["n"] % KEYS


def work(history, subscription, event):
    began, data = time.monotonic(), event.data
    outcome = "handled"
    if data["n"] % 997 == 13:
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


def tap(history, subscription, event):
    record(history, "tapped", subscription, time.monotonic())


def bury(history, event):
    data = event.data
    reason = next((v for k, v in event.headers.items() if k.endswith("reason")), "unknown")
    record(history, "dead", data["stream"], data["source"], data["n"], str(reason))

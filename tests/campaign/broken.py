"""Buses that are broken on purpose, so that the checker can be seen to catch each."""

import threading
from types import SimpleNamespace

from eventbus import Bus, Retry


class AcksEarly(Bus):
    def __init__(self, *arguments, **options):
        def ack_first(event, call_next):
            event.ack()
            return call_next(event)

        super().__init__(*arguments, **options, middleware=[ack_first])


class IgnoresKeys(Bus):
    """Its retries are slow too, so that later events pass them even at a low rate."""

    def subscribe(self, *arguments, key=None, **options):
        if key is not None:
            options["retry"] = Retry(attempts=3, delay=1)
        return super().subscribe(*arguments, **options)


class UnsubscribesLate(Bus):
    def subscribe(self, *arguments, **options):
        later = threading.Timer(1, super().subscribe(*arguments, **options).unsubscribe)
        later.daemon = True
        return SimpleNamespace(unsubscribe=later.start)


class ReadyButDeaf(Bus):
    """Takes nothing from its private queues, and does not say so."""

    def subscribe(self, address, handler, **options):
        subscription = super().subscribe(address, handler, **options)
        if address == "beacon":
            subscription.pause()
        return subscription


BROKEN = {
    "acks": (AcksEarly, ("plain-1", "plain-2")),
    "keys": (IgnoresKeys, ("keyed",)),
    "unsubscribe": (UnsubscribesLate, ("plain-1", "plain-2", "keyed")),
    "ready": (ReadyButDeaf, ("sensor",)),
}
"""Each with the roles that get it."""


def bus_for(role: str, broken: list[str]) -> type[Bus]:
    flaws = [flaw for name, (flaw, roles) in BROKEN.items() if name in broken and role in roles]
    return type("BrokenBus", tuple(flaws), {}) if flaws else Bus

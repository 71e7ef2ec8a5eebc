"""Buses that are broken on purpose, so that the checker can be seen to catch each."""

import threading
from types import SimpleNamespace

from eventbus import Bus


class AcksEarly(Bus):
    def __init__(self, *arguments, **options):
        def ack_first(event, call_next):
            event.ack()
            return call_next(event)

        super().__init__(*arguments, **options, middleware=[ack_first])


class IgnoresKeys(Bus):
    def subscribe(self, *arguments, key=None, **options):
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
    "acks": ("plain", AcksEarly),
    "keys": ("keyed", IgnoresKeys),
    "unsubscribe": ("", UnsubscribesLate),
    "ready": ("sensor", ReadyButDeaf),
}
"""Each with how the names of the roles that get it begin."""


def bus_for(role: str, broken: list[str]) -> type[Bus]:
    flaws = [BROKEN[name][1] for name in broken if role.startswith(BROKEN[name][0])]
    return type("BrokenBus", tuple(flaws), {}) if flaws else Bus

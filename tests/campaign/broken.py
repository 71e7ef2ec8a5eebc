"""Buses that are broken on purpose, so that the checker can be seen to catch each."""

import logging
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
        subscription = super().subscribe(*arguments, **options)
        later = threading.Timer(1, subscription.unsubscribe)
        later.daemon = True
        return SimpleNamespace(name=subscription.name, unsubscribe=later.start)


class FalselyReady(Bus):
    """Takes nothing from its private queues, and does not say so."""

    def subscribe(self, address, handler, **options):
        subscription = super().subscribe(address, handler, **options)
        if address == "beacon":
            subscription.pause()
        return subscription


class StallsOneKey(Bus):
    """Never gets through the events of one key, while it stays ready and the others go on."""

    def subscribe(self, address, handler, *, key=None, **options):
        if key is None:
            return super().subscribe(address, handler, **options)

        def skip_one_key(event):
            if key(event) != ("publisher.1", 3):
                handler(event)
                event.ack()

        return super().subscribe(address, skip_one_key, key=key, settle="manual", **options)


class ReportsFalseStall(Bus):
    def run(self):
        logging.getLogger("eventbus").warning("The bus is stalled: for no reason")
        super().run()


class CountsNoCrashes(Bus):
    def subscribe(self, *arguments, **options):
        return super().subscribe(*arguments, **options | {"max_crashes": None})


BROKEN = {
    "acks": (AcksEarly, ("plain-1", "plain-2")),
    "keys": (IgnoresKeys, ("keyed",)),
    "unsubscribe": (UnsubscribesLate, ("plain-1", "plain-2", "keyed")),
    "ready": (FalselyReady, ("sensor",)),
    "progress": (StallsOneKey, ("quorum",)),
    "stalls": (ReportsFalseStall, ("local",)),
    "crashes": (CountsNoCrashes, ("keyed", "quorum", "local")),
}
"""Each with the roles that get it."""


def bus_for(role: str, broken: list[str]) -> type[Bus]:
    flaws = [flaw for name, (flaw, roles) in BROKEN.items() if name in broken and role in roles]
    return type("BrokenBus", tuple(flaws), {}) if flaws else Bus

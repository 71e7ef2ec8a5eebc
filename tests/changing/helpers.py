import pytest

from tests.support import wait_until

TIMEOUT = 30
OLD, NEW = "orders.#", ["orders.#", "refunds.#"]


def on(*brokers):
    return pytest.mark.parametrize("url", brokers, indirect=True)


def ignore(event):
    pass


class Member(list):
    """Joins the group `billing`, and records the events that it handles."""

    def __init__(self, bus, patterns, handler=None, group="billing", **options):
        self.bus = bus
        self.subscription = bus.subscribe(patterns, handler or self.append, group=group, **options)
        self.subscription.wait_ready(TIMEOUT)

    def count(self, counter):
        return self.bus.status().subscriptions[self.subscription.name].counters.get(counter, 0)

    def reach(self, counter, count):
        wait_until(lambda: self.count(counter) >= count, TIMEOUT, self.bus.status)

    def wait(self, count):
        wait_until(lambda: len(self) >= count, TIMEOUT, lambda: f"{len(self)} of {count} came")
        return sorted(event.data for event in self)


def send(bus, topic, items, **options):
    for receipt in [bus.publish(topic, item, **options) for item in items]:
        receipt.wait(TIMEOUT)


def letters(bus, count, group="billing"):
    def enough():
        found = bus.dead_letters(group)
        return len(found) >= count and found

    return wait_until(enough, TIMEOUT, bus.status)

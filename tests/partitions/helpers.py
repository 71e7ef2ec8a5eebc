import itertools

from actors.headers import key_hash
from tests.support import wait_until

LONG = 60


def held(bus):
    (status,) = bus.status().subscriptions.values()
    return status.partitions.held if status.partitions else ()


def holds(bus, count):
    wait_until(lambda: len(held(bus)) == count and bus.status().ready, LONG, bus.status)


def key_in(partition, count):
    return next(key for key in itertools.count() if key_hash(str(key)) % count == partition)


def send(bus, values, **options):
    for receipt in [bus.publish("orders", value, **options) for value in values]:
        receipt.wait(LONG)

"""Tells when a delivery is another copy of an event that is being handled, or was."""

from collections import deque
from collections.abc import Callable, Hashable

from actors.cloudevents import binary_attributes, envelope_source
from actors.model import EMPTY, Delivery

_REMEMBERED = 100_000


def identity_of(delivery: Delivery) -> Hashable | None:
    """What all copies of an event have in common, if it has an id.

    A CloudEvent's id is unique only within its source.
    """
    message = delivery.message
    if message.headers is not EMPTY and (attributes := binary_attributes(message.headers)):
        return message.id or attributes["id"], message.topic, attributes["source"]
    id = message.id or (delivery.unwrapped or message).id
    return None if id is None else (id, message.topic, envelope_source(message))


class Deduplicator:
    """Remembers the identities of events, so that each is handled once.

    The delivery that is being handled is its identity's owner. Copies wait until it is settled.
    """

    def __init__(self, *, remember: bool) -> None:
        self.owners: dict[Hashable, int] = {}
        """The serial of the delivery that is being handled for each identity."""
        self.seen: set[Hashable] = set()
        self._identities: dict[int, Hashable] = {}
        self._waiting: dict[Hashable, list[Delivery]] = {}
        self._order: deque[Hashable] | None = deque() if remember else None

    def claim(self, serial: int, identity: Hashable | None) -> None:
        """Make a delivery the owner of its identity, unless that has an owner."""
        if identity is not None and identity not in self.owners:
            self.owners[identity] = serial
            self._identities[serial] = identity

    def wait(self, identity: Hashable, delivery: Delivery) -> None:
        """Keep a copy until its owner is settled, to be settled in the same way."""
        self._waiting.setdefault(identity, []).append(delivery)

    def renumber(self, old: int, new: int) -> None:
        """Follow an owner to its new serial."""
        if old in self._identities:
            self._identities[new] = identity = self._identities.pop(old)
            self.owners[identity] = new

    def take_copy(self, serial: int) -> Delivery | None:
        """Take a waiting copy, to settle in place of an owner whose channel has ended."""
        copies = self._waiting.get(self._identities.get(serial))
        return copies.pop(0) if copies else None

    def release(self, serial: int, *, settled: bool) -> list[Delivery]:
        """Forget an owner that is settled or back with its broker. Returns its waiting copies."""
        if serial not in self._identities:
            return []
        identity = self._identities.pop(serial)
        del self.owners[identity]
        if settled and self._order is not None and identity not in self.seen:
            self.seen.add(identity)
            self._order.append(identity)
            if len(self._order) > _REMEMBERED:
                self.seen.discard(self._order.popleft())
        return self._waiting.pop(identity, [])

    def remove(self, gone: Callable[[Delivery], bool]) -> list[Delivery]:
        """Remove and return the waiting copies for which `gone` is true."""
        removed = [copy for copies in self._waiting.values() for copy in copies if gone(copy)]
        for copies in self._waiting.values():
            copies[:] = [copy for copy in copies if not gone(copy)]
        return removed

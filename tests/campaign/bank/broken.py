"""Buses whose transactions are broken on purpose, so that the checker can be seen to catch each."""

import contextvars

import msgspec

from eventbus import Bus
from tests.campaign.broken import AcksEarly


class HasNoInbox(Bus):
    """A handler's writes and publishes commit together, but the event's id is not noted."""

    _transaction = contextvars.ContextVar("transaction", default=None)

    def subscribe(self, address, handler, *, transaction, **options):
        def in_transaction(event):
            with transaction() as connection:
                self._transaction.set(connection)
                handler(msgspec.structs.replace(event, transaction=connection))

        return super().subscribe(address, in_transaction, **options)

    def publish(self, *arguments, **options):
        return super().publish(*arguments, **{"transaction": self._transaction.get()} | options)


class PublishesOutside(Bus):
    """A publisher's events go out whether or not its transaction commits."""

    def publish(self, address, data, **options):
        return super().publish(address, data, **{} if address == "transfers" else options)


class FollowsUpOutside(Bus):
    """A handler's events go out whether or not its transaction commits."""

    def publish(self, address, data, **options):
        if address == "rebates":
            return contextvars.Context().run(super().publish, address, data)
        return super().publish(address, data, **options)


BROKEN = {
    "inbox": HasNoInbox,
    "publish": PublishesOutside,
    "follow-up": FollowsUpOutside,
    "acks": AcksEarly,
}


def bus_for(broken: list[str]) -> type[Bus]:
    flaws = tuple(flaw for name, flaw in BROKEN.items() if name in broken)
    return type("BrokenBus", flaws, {}) if flaws else Bus

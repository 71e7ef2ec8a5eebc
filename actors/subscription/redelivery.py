"""Remembers what became of deliveries whose channel ends before the broker has heard of it."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from actors.model import DeadLetterCause, Delivery, Origin

_MOST = 20_000
_KEPT_FOR = 600.0
_ACK_LAG = 1.0
"""An ack is taken for lost if its channel ends within this many seconds."""


class EarlierOutcome(NamedTuple):
    """How an attempt ended: in a retry that is `due`, a dead letter's `cause`, or else success."""

    attempt: int
    due: float | None = None
    cause: DeadLetterCause | None = None
    deferred: bool = False
    """Whether the handler deferred the event, so that the same attempt is due again."""

    @property
    def succeeded(self) -> bool:
        """Whether the event is handled."""
        return self.due is None and self.cause is None


class _Entry(NamedTuple):
    outcome: EarlierOutcome
    origin: Origin
    """The channel on which the outcome was reached."""
    noted: float
    tag: int | None
    """The delivery's tag, kept only for the failure of an event with no id."""

    def is_expired(self, now: float) -> bool:
        return now > max(self.outcome.due or 0.0, self.noted) + _KEPT_FOR


def fingerprint(delivery: Delivery) -> str:
    """A hash that an event shares with its redeliveries, even if it has no id."""
    message = delivery.message
    digest = hashlib.blake2b(ascii((message.id, message.topic)).encode(), digest_size=16)
    digest.update(delivery.message.body if delivery.size else b"")
    return digest.hexdigest()


class OutcomeMemory:
    """The last outcomes of one subscription's events. Times are on `time.monotonic`.

    Without this, a call or a retry that outlasts its channel would begin again for ever. Two events
    with no id can be identical, so the outcome of such an event counts only if its ack is lost, and
    a success counts only once.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[str, _Entry] = OrderedDict()
        self._last_acks: list[tuple[Delivery, float]] = []

    def __bool__(self) -> bool:
        return bool(self._known)

    def note(self, delivery: Delivery, outcome: EarlierOutcome, now: float) -> None:
        """Remember an outcome, if the delivery's queue could hand it out again."""
        if not delivery.origin.capabilities.redelivers or delivery.origin.holds_dead_letters:
            return
        known, name = self._known, fingerprint(delivery)
        tag = delivery.tag if delivery.message.id is None and not outcome.succeeded else None
        known[name] = _Entry(outcome, delivery.origin, now, tag)
        known.move_to_end(name)
        while len(known) > _MOST or next(iter(known.values())).is_expired(now):
            known.popitem(last=False)

    def note_success(self, delivery: Delivery, now: float, *, acked: bool) -> None:
        """Remember a call that has succeeded. If it is `acked`, the broker may have heard."""
        if acked and delivery.message.id is None:
            self._last_acks = [ack for ack in self._last_acks if now - ack[1] < _ACK_LAG]
            self._last_acks.append((delivery, now))
        else:
            self.note(delivery, EarlierOutcome(delivery.message.attempt or 1), now)

    def lost(self, origin: Origin, unsettled: Collection[int], now: float) -> None:
        """Keep the outcomes whose acks may be lost with this channel. `unsettled` are its tags."""
        for name, entry in list(self._known.items()):
            settled = entry.tag is not None and entry.tag not in unsettled
            if settled and entry.origin == origin and now - entry.noted >= _ACK_LAG:
                del self._known[name]
        for delivery, acked in self._last_acks:
            if delivery.origin == origin and now - acked < _ACK_LAG:
                self.note_success(delivery, now, acked=False)

    def recall(self, delivery: Delivery, now: float) -> EarlierOutcome | None:
        """The outcome that a delivery had on an earlier channel."""
        name = fingerprint(delivery)
        if name not in self._known:
            return None
        outcome, origin, _, tag = entry = self._known.pop(name)
        attempt = delivery.message.attempt or 1
        # What comes for the first time is a retry or a replay, and what is known is out of date.
        if not delivery.redelivered or entry.is_expired(now) or attempt > outcome.attempt:
            return None
        if delivery.message.id is not None:
            self._known[name] = entry  # This channel may end as well.
        elif tag is not None:
            self._known[name] = entry._replace(origin=delivery.origin, tag=delivery.tag)
        return None if origin == delivery.origin else outcome

"""Where a claim on PostgreSQL may start in each queue. It has no I/O.

While any session holds an old snapshot, acked rows stay in the index, and a claim from the head
would pass over them all. So each queue has a floor, below which no row waits.

A row with a lower number may commit later. A number is *safe* once every transaction that was
writing to the table when it was the highest has ended, and a floor never rises above that. So a
row is never passed over for one that was published after it committed. Rows that were given back
have an index of their own, and need no floor. What is left is a row that was skipped for a lock
and then not claimed; for those, every floor is dropped now and then.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from eventbus.transports.backend import Claim

_MOST_BEHIND = 500
"""How far claims may run ahead of the safe number before it is brought up to date."""
_LEAST_BETWEEN = 0.02
_DROP_EVERY = 5.0
_DROP_SHARE = 50
"""Scanning from the head takes at most one part in so many of the time."""


class Floors:
    """The floors of one connection. Times are on `time.monotonic`."""

    def __init__(self) -> None:
        self._floors: dict[str, int] = {}
        self._safe = self._highest_claimed = 0
        self._waiting: tuple[int, frozenset[str]] | None = None
        """A sequence number, and the transactions that must end before it is safe."""
        self._asked_at = self._drop_at = -_DROP_EVERY
        self._dropped = False

    def of(self, queue: str) -> int:
        """A queue's floor: no row of the queue waits at or below this number."""
        return self._floors.get(queue, 0)

    def needs_writers(self, now: float) -> bool:
        """Before each claim: whether to call `note_writers` first."""
        if self._drop_at <= now:
            self._floors.clear()
            self._drop_at, self._dropped = now + _DROP_EVERY, True
        elif (
            self._highest_claimed - self._safe < _MOST_BEHIND
            or now - self._asked_at < _LEAST_BETWEEN
        ):
            return False
        self._asked_at = now
        return True

    def note_writers(self, highest: int, writers: Collection[str]) -> None:
        """Record the highest number drawn, and the transactions that were writing just after."""
        if not writers:
            self._safe, self._waiting = highest, None
        elif self._waiting is None:
            self._waiting = highest, frozenset(writers)
        elif self._waiting[1].isdisjoint(writers):
            self._safe, self._waiting = self._waiting[0], (highest, frozenset(writers))

    def note_claims(self, wanted: Mapping[str, int], claims: Sequence[Claim], took: float) -> None:
        """Raise the floors, given the ordered rows of a claim begun after `note_writers`."""
        counts = Counter([claim.queue for claim in claims])
        last = {claim.queue: claim.number for claim in claims if not claim.redelivered}
        for queue, room in wanted.items():
            seen_through = last.get(queue, 0) if counts[queue] >= room else self._safe
            self._floors[queue] = max(self.of(queue), min(seen_through, self._safe))
        self._highest_claimed = max(self._highest_claimed, *last.values(), 0)
        if self._dropped:
            self._drop_at += max(_DROP_SHARE * took - _DROP_EVERY, 0)
            self._dropped = False

"""Judges the order of keyed events: each is first handled after all earlier ones of its key.

One thing excuses an event that is overtaken: the broker had given that very event to an older
connection, which was then lost, and sent the later one on the new connection without it.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tests.campaign.cast import KEYS, TAPPED

HELD = "while the broker kept them for a lost connection"
REQUEUED = "as the broker took them back from a lost connection"


class _Sending(NamedTuple):
    """The broker sent an event to the pool. The later connection has the higher number."""

    connection: int
    place: int
    time: float
    follows: int
    """The newest other connection that had any event which this one has been sent so far."""


class Order:
    def __init__(self, flag: Callable[[str, str], None]) -> None:
        self.excused: Counter[str] = Counter()
        self._flag = flag
        self._places = itertools.count()
        self._sendings: dict[tuple[str, str, int], list[_Sending]] = defaultdict(list)
        """Of events that are not handled yet."""
        self._follows: dict[int, int] = defaultdict(int)
        self._closed: dict[int, float] = {}
        self._clean: set[int] = set()
        """The connections that a clean stop has closed."""
        self._latest: dict[tuple[str, str, int], int] = {}
        self._overtakers: dict[tuple[str, str, int], tuple[int, _Sending | None]] = {}
        """For each event that was passed over, the first that passed it, and how that one came."""
        self._unproven: dict[tuple[str, str, int], str] = {}
        self._calls: dict[tuple[str, str, str, int], tuple[float, float, int]] = {}

    def sent(self, time: float, connection: int, stream: str, source: str, n: int) -> None:
        sendings, follows = self._sendings[stream, source, n], self._follows
        others = [one.connection for one in sendings if one.connection < connection]
        follows[connection] = max([follows[connection], *others])
        sendings.append(_Sending(connection, next(self._places), time, follows[connection]))

    def closed(self, time: float, connection: int, clean: bool) -> None:
        self._closed[connection] = time
        if clean:
            self._clean.add(connection)

    def called(self, life: str, stream: str, source: str, n: int, began: float, ended: float):
        """Any call, whatever its outcome."""
        key = life, stream, source, n % KEYS
        other_began, other_ended, other = self._calls.get(key, (-math.inf, -math.inf, None))
        if began < other_ended and other_began < ended:
            self._flag("overlap", f"{stream} events {other} and {n} of {source}, at {began:.3f}")
        self._calls[key] = began, ended, n

    def first(self, stream: str, source: str, n: int, redelivered: bool, began: float) -> None:
        """The first call for this event that did not ask for a retry."""
        sendings = self._sendings.pop((stream, source, n), []) if stream in TAPPED else []
        latest = self._latest.get(key := (stream, source, n % KEYS), n % KEYS - KEYS)
        if n > latest:
            self._latest[key] = n
            way = max((one for one in sendings if one.time < began), default=None)
            for passed in range(latest + KEYS, n, KEYS):
                self._overtakers[stream, source, passed] = n, way
            return
        later, way = self._overtakers.pop((stream, source, n))
        detail = f"{stream} event {n} of {source} after {later}, at {began:.3f}"
        if way is None:
            self._flag("order", detail)
            return
        ahead = [one.place for one in sendings if one.connection == way.connection and one < way]
        older = [
            one.connection
            for one in sendings
            if one.connection < way.connection and one.place > max(ahead, default=-1)
        ]
        if lost := [connection for connection in older if connection not in self._clean]:
            held = self._closed.get(lost[-1], math.inf) > way.time
            self.excused[HELD if held else REQUEUED] += 1
        elif older and stream == "quorum" and self._returned_unseen(sendings, older[-1], way):
            self.excused[REQUEUED] += 1
        elif older:
            self._flag("order", f"{detail}, after a clean stop")
        elif ahead:
            self._flag("order", f"{detail}, though the broker sent it first")
        else:
            # A reset may have swallowed it before the wiretap read it. Then it is redelivered.
            self._unproven[stream, source, n] = detail
            self.again(stream, source, n, redelivered)

    def again(self, stream: str, source: str, n: int, redelivered: bool) -> None:
        """A publisher's second copy can come before the broker gives back the first."""
        if redelivered and self._unproven.pop((stream, source, n), None):
            self.excused[REQUEUED] += 1

    def _returned_unseen(self, sendings: list[_Sending], stopped: int, way: _Sending) -> bool:
        """Whether a connection had the event after the clean stop, and a reset hid that.

        A quorum queue hands out returned events in the order of their return. So what comes behind
        a lost connection's events was not returned by an earlier stop.
        """
        return any(
            one.connection == way.connection
            and one.follows > stopped
            and one.follows not in self._clean
            for one in sendings
        )

    def conclude(self) -> None:
        for detail in self._unproven.values():
            self._flag("order", f"{detail}, as the broker had them")

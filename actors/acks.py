"""Turns settlements in any order into few acks, in an order that the protocol allows."""

from __future__ import annotations

from collections import deque

from actors.messages import Acks


class Tags:
    """The delivery tags of one channel. Has no thread, clock or socket."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        self._listed = 0
        """The tags after this one are all open, and are not in `_open` or `_order`."""
        self._open: set[int] = set()
        self._order: deque[int] = deque()

    def settle(self, acks: list[int], requeues: list[int], rejects: list[int]) -> Acks:
        """What to tell the broker. Each tag is settled once."""
        still_open, order, after = self._open, self._order, self._listed
        if not (still_open or requeues or rejects):
            through = after + len(acks)
            if acks and acks == list(range(after + 1, through + 1)):
                self._listed = through
                return Acks((), (), through, ())
        self._listed = max(after, *acks, *requeues, *rejects, 0)
        still_open.update(range(after + 1, self._listed + 1))
        order.extend(range(after + 1, self._listed + 1))
        still_open.difference_update(acks, requeues, rejects)
        if self._ordered:
            # Such a protocol has no word for a reject, and its tag must not block those after it.
            acks, rejects = acks + rejects, []
        if not still_open:
            order.clear()
        elif len(order) > 2 * len(still_open) + 1000:
            order = self._order = deque(sorted(still_open))
        while order and order[0] not in still_open:
            order.popleft()
        first_open = order[0] if order else self._listed + 1
        if not order and not self._ordered:
            return Acks(tuple(requeues), tuple(rejects), max(acks, default=0), ())
        before = [tag for tag in acks if tag < first_open]
        singles = tuple(tag for tag in acks if tag > first_open)
        if self._ordered:
            return Acks(tuple(requeues), (), first_open - 1 if before else 0, singles)
        return Acks(tuple(requeues), tuple(rejects), max(before, default=0), singles)

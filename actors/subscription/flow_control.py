"""How much a subscription takes from its brokers, and how much it gives a worker at once."""

from collections.abc import Sequence
from typing import NamedTuple

from actors.model import Delivery
from actors.plan import Policy

_MOST = 1000
_MOST_BYTES = 16 << 20
_FIRST = 32
"""The largest window until the size of the bodies is known."""
_MOST_BLOCKED = 10_000
_MOST_BLOCKED_BYTES = 32 << 20
"""How much may wait behind busy keys, while the events of other keys are looked for."""
_AHEAD = 0.1
"""How many seconds of work to fetch ahead."""
_SLICE = 0.004
"""How many seconds of work a slice should hold."""
_PER_KEYED_WORKER = 16
_SAMPLE_EVERY = 7
_SIZE_MEMORY = 32
"""About how many of the latest bodies their mean size is taken over."""


class Held(NamedTuple):
    """The deliveries that a subscription holds, and that no worker can take."""

    pending: int = 0
    """How many wait for a retry, a confirm or a manual ack."""
    behind: int = 0
    """How many wait for their keys."""
    behind_bytes: int = 0
    starving: bool = False
    """Whether a worker is idle meanwhile."""


def largest_window(policy: Policy, workers: int) -> int:
    """The largest window that a subscription will ask for."""
    if policy.prefetch is not None:
        return policy.prefetch
    return min(_largest_working(policy, workers) + _most_blocked(policy), 65_535)


def _largest_working(policy: Policy, workers: int, pending: int = 0) -> int:
    slots = workers * (policy.batch or 1)
    most = min(max(_MOST, 2 * slots), 65_535)
    # What has been fetched no longer counts against the limit, so fetch little beside it.
    return most if policy.limit is None else min(most, max(slots, policy.limit // 10) + pending)


def _most_blocked(policy: Policy) -> int:
    return min(policy.limit or _MOST_BLOCKED, _MOST_BLOCKED) if policy.keyed else 0


class FlowControl:
    """Sizes the prefetch window and the leases, by how long calls take and how large bodies are.

    It has no thread or clock.
    """

    def __init__(self, policy: Policy) -> None:
        self.working = 0
        """How much of the last window was to keep the workers busy."""
        self._policy = policy
        self._call: float | None = None
        self._size: float | None = None
        self._window = 0
        self._blocked = 0
        """How much of the window is for events behind busy keys."""
        self._free_at = 0.0

    def observe(self, calls: int, busy: float) -> None:
        """Update the mean time of a call: `calls` calls took `busy` seconds."""
        each = max(busy / calls, 1e-7)
        self._call = each if self._call is None else 0.7 * self._call + 0.3 * each

    def measure(self, deliveries: Sequence[Delivery]) -> None:
        """Update the mean size of a body, from a sample of new deliveries."""
        sample = deliveries[:: _SAMPLE_EVERY + len(deliveries) // _SIZE_MEMORY]
        mean = sum([delivery.size for delivery in sample]) / len(sample)
        weight = 1.0 if self._size is None else min(len(deliveries) / _SIZE_MEMORY, 1.0)
        self._size = (self._size or 0.0) * (1 - weight) + mean * weight

    def window(self, workers: int, held: Held) -> int:
        """The window to ask for."""
        policy = self._policy
        if policy.prefetch is not None and not policy.prefetch_shrinks:
            return policy.prefetch
        least = workers * (1 if policy.prefetch_shrinks else policy.batch or 1)
        fit = max(_FIRST if self._size is None else int(_MOST_BYTES / (self._size + 1)), least)
        if policy.prefetch is not None:
            if not fit // 2 <= self._window <= fit + fit // 2 or fit >= policy.prefetch:
                self._window = min(fit, policy.prefetch)
            return self._window
        # An application that settles by hand may need many events before it settles any.
        pending = held.pending if policy.manual else min(held.pending, fit)
        most = _largest_working(policy, workers, pending)
        self.working = min(self._needed(workers), fit, most)
        wanted = min(self.working + pending, most)
        self._blocked = min(held.behind, _most_blocked(policy) if held.starving else self._blocked)
        most = min(most + _most_blocked(policy) * bool(self._blocked), 65_535)
        wanted = min(wanted + self._blocked, most)
        if held.behind_bytes >= _MOST_BLOCKED_BYTES:
            wanted = most = min(max(held.behind, workers), most)
        # Each change costs the broker a round trip, so leave slack in both directions.
        if not wanted <= self._window <= min(4 * wanted + 3, wanted + fit, most):
            slack = min(wanted, fit) // 2 if self._window else 0
            self._window = min(wanted + slack, most)
        return self._window

    def partition_bounds(self, workers: int, partitions: int) -> tuple[int, int]:
        """Each partition's even share of the last window, and how much more all may take."""
        if self._policy.prefetch is not None:
            return self._policy.prefetch, 0
        size, partitions = self._size or 0, partitions or 1
        # With a second one, the next event is there when the first is settled.
        share = -(-self.working // partitions) + (0 < size * partitions < _MOST_BYTES // 2)
        fit = max(int(_MOST_BLOCKED_BYTES / (size + 1)), workers * (self._policy.batch or 1))
        most = min(fit, largest_window(self._policy, workers) - self.working)
        return max(share, 1), max(most, _MOST * self._policy.manual)

    def slice(self, ready: int, free: int) -> int:
        """How many of the ready events to give to one of the free workers."""
        if self._policy.batch is not None:
            return min(ready, self._policy.batch)
        if self._call is None or self._policy.rate is not None:
            return 1
        share = (self._policy.prefetch or self._window) // (3 if self._policy.remote else 1)
        return max(1, min(-(-ready // free), int(_SLICE / self._call), share))

    def throttle(self, now: float) -> float:
        """How long until the rate allows a call. An answer of 0 counts as that call."""
        if self._policy.rate is None:
            return 0.0
        if now < self._free_at:
            return self._free_at - now
        # A timer is always a little late. Making up for that much keeps a high rate true.
        self._free_at = max(self._free_at, now - 0.002) + 1 / self._policy.rate
        return 0.0

    def _needed(self, workers: int) -> int:
        """The window that keeps the workers busy."""
        policy = self._policy
        per_call = policy.batch or 1
        least = workers * per_call * (_PER_KEYED_WORKER if policy.keyed else 2)
        if self._call is None:
            return least
        calls_a_second = min(workers / self._call, policy.rate or float("inf"))
        return max(least, int(calls_a_second * _AHEAD * per_call))

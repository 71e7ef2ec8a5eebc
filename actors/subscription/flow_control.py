"""How much a subscription takes from its brokers, and how much it gives a worker at once."""

from actors.plan import Policy

_MOST = 1000
_AHEAD = 0.1
"""How many seconds of work to fetch ahead."""
_SLICE = 0.004
"""How many seconds of work a slice should hold."""
_PER_KEYED_WORKER = 16


def largest_window(policy: Policy, workers: int) -> int:
    """The largest window that a subscription will ask for."""
    if policy.prefetch is not None:
        return policy.prefetch
    slots = workers * (policy.batch or 1)
    most = min(max(_MOST, 2 * slots), 65_535)
    # What has been fetched no longer counts against the limit, so fetch little beside it.
    return most if policy.limit is None else min(most, max(slots, policy.limit // 10))


class FlowControl:
    """Sizes the prefetch window and the leases by how long calls take. Has no thread or clock."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._call: float | None = None
        self._window = 0
        self._free_at = 0.0

    def observe(self, calls: int, busy: float) -> None:
        """So many calls took so many seconds."""
        each = max(busy / calls, 1e-7)
        self._call = each if self._call is None else 0.7 * self._call + 0.3 * each

    def window(self, workers: int, waiting: int) -> int:
        """The window to ask for, given how many deliveries are held that no worker can take."""
        policy = self._policy
        if policy.prefetch is not None:
            return policy.prefetch
        per_call = policy.batch or 1
        wanted = workers * per_call * (_PER_KEYED_WORKER if policy.keyed else 2)
        if self._call is not None:
            calls_a_second = min(workers / self._call, policy.rate or float("inf"))
            wanted = max(wanted, int(calls_a_second * _AHEAD * per_call))
        most = largest_window(policy, workers)
        if policy.limit is not None and waiting:
            most = min(most + waiting, largest_window(policy._replace(limit=None), workers))
        wanted = min(wanted + waiting, most)
        # Each change costs the broker a round trip, so leave slack in both directions.
        if wanted > self._window or wanted < self._window // 4 or self._window > most:
            self._window = min(wanted + wanted // 2 if self._window else wanted, most)
        return self._window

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

"""When to let deliveries gather in the socket. No I/O and no clock.

RabbitMQ writes about four small deliveries at a time, and a write that has to wake the reader costs
both sides more than the deliveries do. A lone event, or a burst of a few, never waits.
"""

from __future__ import annotations

REST = 0.001
"""How long deliveries gather, in seconds."""
MANY = 16
"""So many within that time make a rush."""
WIDE = 256
"""The broker could fill a narrower window during a rest, and would then idle."""


class ReadCoalescer:
    """Over the deliveries of one connection."""

    def __init__(self) -> None:
        self.rest_until = 0.0
        """Nothing is to be read before this time."""
        self._since = 0.0
        self._count = 0

    def note(self, count: int, window: int, now: float) -> None:
        """A read has brought so many deliveries for a consumer with this window."""
        if window < WIDE:
            return
        if now - self._since > REST:
            self._since, self._count = now, 0
        self._count += count
        if self._count >= MANY:
            self.rest_until = now + REST

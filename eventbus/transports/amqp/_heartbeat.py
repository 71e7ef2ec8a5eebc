"""When to send a heartbeat, and when to give up on the broker's. No I/O and no clock."""

from __future__ import annotations


class Heartbeat:
    """With a period of 0, nothing is ever due."""

    def __init__(self, period: float, now: float) -> None:
        self.timeout = 2 * period
        self.spoke = now
        """When something was last sent."""
        self._interval = period / 2
        self._heard = now
        self.missed = False
        """RabbitMQ beats on while an alarm stops it from reading, so only silence counts."""

    def listened(self, now: float, *, heard: bool) -> None:
        """A read began at this time. Time in which this process did not look is no silence."""
        if heard:
            self._heard = now
        self.missed = 0 < self.timeout < now - self._heard

    def owed(self, now: float) -> bool:
        """Whether to send one."""
        return 0 < self._interval <= now - self.spoke

    @property
    def due(self) -> float | None:
        """When to send one or to listen, at the latest."""
        if not self.timeout:
            return None
        return min(self.spoke + self._interval, self._heard + self.timeout)

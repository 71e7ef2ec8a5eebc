"""Sending again the publishes that a broker has turned away because it is busy."""

import heapq
import math
from collections.abc import Callable

from actors.model import Outgoing
from actors.supervision import Backoff
from actors.supervision._clock import monotonic

GIVE_UP_AFTER = 30.0
_FORGET_AFTER = 30.0
_REPORT_AFTER = 2.0
_BACKOFF = Backoff(first=0.05, most=2.0)


class Throttle:
    """Keeps one channel's throttled publishes, and sends them again one at a time, in order.

    After `GIVE_UP_AFTER` seconds of nothing but throttling, throttled publishes fail at once. That
    lasts until the broker accepts the throttled topic again, or has not throttled for
    `_FORGET_AFTER` seconds. So a quota that is used up for good holds up other topics only once.
    """

    def __init__(self) -> None:
        self.active = False
        """Whether later publishes must wait, so as not to overtake a throttled one."""
        self.since: float | None = None
        """When the throttling began. While this is set, the driver must call `accepted`."""
        self._held: list[tuple[int, Outgoing]] = []
        self._topic = self._why = ""
        self._rounds = 0
        self._last = self._resume_at = -math.inf

    @property
    def cause(self) -> str | None:
        """Why publishing is blocked, once that has lasted."""
        if self.active and self.since is not None and self._last - self.since >= _REPORT_AFTER:
            return f"The broker is throttling publishes: {self._why}. Raise its limit or quota."
        return None

    def hold(self, number: int, outgoing: Outgoing, why: str) -> bool:
        """Keep a throttled publish. Returns False if it has to fail instead."""
        now = monotonic()
        if self.since is None or now - self._last > _FORGET_AFTER:
            self.since, self._rounds = now, 0
        self._last, self._topic, self._why = now, outgoing.message.topic, why
        if now - self.since > GIVE_UP_AFTER:
            return False
        if now >= self._resume_at:
            self._rounds += 1
            self._resume_at = now + _BACKOFF._delay(self._rounds)
        self.active = True
        heapq.heappush(self._held, (number, outgoing))
        return True

    def accepted(self, outgoing: Outgoing) -> None:
        """Note that the broker has taken a publish."""
        if self.active or outgoing.message.topic == self._topic:
            self.since = None

    def resend(
        self, send: Callable[[int, Outgoing], bool], unanswered: Callable[[], object]
    ) -> float | None:
        """Send the oldest held publish, once no other is `unanswered`.

        Returns the time at which the backoff ends, if that is what it waits for. `send` returns
        False if it cannot take the event yet.
        """
        while self.active and not unanswered():
            if not self._held:
                self.active = False
            elif monotonic() < self._resume_at:
                return self._resume_at
            elif send(*self._held[0]):
                heapq.heappop(self._held)
            else:
                break
        return None

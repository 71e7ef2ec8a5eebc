"""The circuit breaker: it stops a subscription's calls while they keep failing.

state    input                             next
Closed   a call succeeds                   Closed, and the count is 0
Closed   `failures` calls fail in a row    Open
Open     the pause is over                 Probing: one event gets a call
Probing  that call succeeds                Closed
Probing  it fails                          Open, for another pause
Probing  it ends in any other way          Open, with no pause

A failure that is not counted neither adds to the count nor ends it. Unless the breaker is Closed,
a counted failure costs no attempt: the event goes to the back of those that are ready, so that the
next probe takes another. They get their order back when the breaker closes.
"""

import enum
import math
from collections.abc import Callable, Collection, Sequence

from actors.model import DeadLetterCause, Job
from actors.plan import BreakerSpec
from actors.subscription.redelivery import fingerprint
from actors.subscription.tracker import DeliveryTracker


class BreakerState(enum.Enum):
    """Whether calls may start."""

    CLOSED = enum.auto()
    OPEN = enum.auto()
    PROBING = enum.auto()


class CircuitBreaker:
    """The breaker of one subscription. It has no thread, and takes the time from the tracker.

    `changed` is called with the error when the breaker opens, and with None when it closes.
    """

    def __init__(
        self,
        spec: BreakerSpec,
        prefetch: int | None,
        tracker: DeliveryTracker,
        changed: Callable[[str | None], None],
    ) -> None:
        self.state = BreakerState.CLOSED
        self.probe_at = 0.0
        self.first_serials: dict[int, int] = {}
        """For each event that is held back, the serial that it had at first."""
        self._spec = spec
        self._prefetch = prefetch or math.inf
        self._tracker = tracker
        self._changed = changed
        self._failures = 0
        self._probe = self._probe_lease = 0
        """The serials of the event that is being tried, and of its lease."""
        self._sole_probe = "", 0
        """If only one event was there to probe with, its fingerprint and its count of probes."""

    @property
    def closed(self) -> bool:
        """Whether calls start as usual."""
        return self.state is BreakerState.CLOSED

    def wait(self) -> float:
        """The seconds until the next probe may start. Only for a breaker that is not closed."""
        probing = self.state is BreakerState.PROBING
        return math.inf if probing else self.probe_at - self._tracker.now

    def probe(self, job: Job, lease: int) -> None:
        """Record that this job was taken for the one call that may start."""
        tracker, (self._probe, delivery) = self._tracker, job
        self.state, self._probe_lease = BreakerState.PROBING, lease
        self.first_serials = {
            s: place for s, place in self.first_serials.items() if s in tracker.held
        }
        blocks_others = tracker.keys.behind or len(tracker.held) >= self._prefetch
        name, probes = fingerprint(delivery), self._sole_probe[1]
        if tracker.ready or not blocks_others:
            self._sole_probe = "", 0
        else:
            self._sole_probe = name, probes + 1 if name == self._sole_probe[0] else 1

    def succeeded(self, serials: Collection[int]) -> None:
        """Record calls that have returned. The breaker closes if the probe is among them."""
        if self.closed:
            self._failures = 0
        elif self._probe in serials:
            ready = self._tracker.ready
            in_order = sorted(ready, key=lambda job: self.first_serials.get(job[0], job[0]))
            ready.clear()
            ready.extend(in_order)
            self.state, self.first_serials = BreakerState.CLOSED, {}
            self._failures, self._probe, self._sole_probe = 0, 0, ("", 0)
            self._changed(None)

    def failed(self, serials: Sequence[int], cause: DeadLetterCause) -> bool:
        """Count a failed call. Returns whether its events were held back, costing no attempt."""
        if self.closed:
            self._failures += 1
            if self._failures >= self._spec.failures:
                self._open()
                self._changed(cause.error_type or cause.reason)
            return False
        if self._probe in serials:
            self._open()
            if self._sole_probe[1] > self._spec.failures:  # The event itself may be the cause.
                return False
        for serial in serials:
            if (again := self._tracker.hold_back(serial, cause)) is not None:
                self.first_serials[again] = self.first_serials.pop(serial, serial)
        return True

    def ended(self, serials: Collection[int]) -> None:
        """Record calls that ended with no counted outcome. If one was the probe, another may go."""
        if self._probe in serials:
            self.state, self._probe = BreakerState.OPEN, 0

    def finished(self, lease: int) -> None:
        """A lease is over, perhaps with no call."""
        if lease == self._probe_lease and self.state is BreakerState.PROBING:
            self.ended([self._probe])

    def _open(self) -> None:
        self.state, self._probe = BreakerState.OPEN, 0
        self.probe_at = self._tracker.now + self._spec.pause

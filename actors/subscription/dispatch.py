"""Deals a subscription's ready events to its workers, and watches over their leases."""

from __future__ import annotations

import logging
from time import monotonic
from typing import TYPE_CHECKING

from actors.messages import WAKE, Overdue
from actors.model import DeadLetterCause
from actors.subscription.control import Lease
from actors.subscription.flow_control import FlowControl

if TYPE_CHECKING:
    from actors.health import HealthRegistry
    from actors.subscription.control import Executor, SubscriptionControl
    from actors.subscription.tracker import DeliveryTracker
    from actors.supervision import Actor, Timer

log = logging.getLogger("eventbus")

_SLOW = 0.02
"""After this long, what a worker has not started of its slice is handed on."""
_MOST_STUCK = 32


class Dispatcher:
    """Used on the Subscription actor's thread. It outlasts that actor, as running calls do."""

    _actor: Actor
    executor: Executor

    def __init__(
        self, control: SubscriptionControl, health: HealthRegistry, tracker: DeliveryTracker
    ) -> None:
        self.tracker = tracker
        self.flow_control = FlowControl(control.policy)
        self.interrupted: set[int] = set()
        """Calls that ran when their actor ended. A failure of theirs may not be their own."""
        self._control = control
        self._health = health
        self._policy = control.policy
        self._leases: dict[Lease, Executor] = {}
        self._stuck = 0
        self._alarm: Timer | None = None
        self._gathering_since: float | None = None

    @property
    def calling(self) -> bool:
        """Whether any call runs that is worth waiting for."""
        return len(self._leases) > self._stuck

    def serve(self, actor: Actor, executor: Executor) -> None:
        """Go on under a new actor, whose timers start afresh."""
        self._actor, self.executor = actor, executor
        for lease in self._leases:
            if not lease.abandoned:
                lease.timer = actor.after(0, Overdue(lease))
        if self._stuck:
            self._count_stuck(0)

    def close(self) -> None:
        """The actor is ending."""
        self.revoke_all()
        self._leases = {
            lease: executor for lease, executor in self._leases.items() if lease.serials
        }
        self.interrupted.update(serial for lease in self._leases for serial in lease.serials)
        self._health.wedged.pop(self._control.key, None)
        self.executor.close()

    def deal(self) -> None:
        """Give each free worker a lease."""
        ready, control = self.tracker.ready, self._control
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        while ready and control.open and control.key not in self._health.wedged:
            free = control.workers - len(self._leases) + self._stuck
            if free <= 0 or self._must_wait(len(ready)):
                return
            lease = Lease(control, self.tracker.take(self.flow_control.slice(len(ready), free)))
            self._leases[lease] = self.executor
            if len(lease.serials) > 1 and self._policy.batch is None:
                lease.timer = self._actor.after(_SLOW, Overdue(lease))
            elif self._policy.timeout is not None:
                lease.timer = self._actor.after(self._policy.timeout, Overdue(lease))
            self.executor.run(lease)

    def look_at(self, lease: Lease) -> None:
        """Hand on the rest of a slow lease, and fail its call if that has timed out."""
        if lease not in self._leases:
            return
        if self._policy.batch is None:
            self.tracker.put_back(lease.revoke(keep_first=True))
        if (timeout := self._policy.timeout) is None:
            return
        running = lease.running
        left = timeout if running is None else running[1] + timeout - monotonic()
        if running is None or left > 0:
            lease.timer = self._actor.after(left, Overdue(lease))
            return
        text = f"The handler ran for more than its timeout of {timeout:g} s."
        log.error("Subscription %r: %s", self._control.name, text)
        self.tracker.failed(running[0], DeadLetterCause("timeout", text), "retry")
        if not self._leases[lease].abort(lease):
            lease.abandoned = True
            self._count_stuck(1)

    def finish(self, lease: Lease, busy: float) -> None:
        """See `Finished`."""
        if (executor := self._leases.pop(lease, None)) is None:
            return
        if lease.timer is not None:
            lease.timer.cancel()
        if lease.abandoned:
            self._count_stuck(-1)
        tracker, inherited = self.tracker, executor is not self.executor
        tracker.put_back(lease.revoke())
        if lease.serials and busy:
            self.flow_control.observe(1 if self._policy.batch else len(lease.serials), busy)
        if silent := (tracker.held.keys() & lease.serials).difference(tracker.states):
            cause = DeadLetterCause("failed", "The worker ended.")
            tracker.failed(sorted(silent), cause, "requeue" if inherited else "retry")
        tracker.call_ended(lease.serials)
        if self.interrupted:
            self.interrupted.difference_update(lease.serials)
        if not inherited:
            executor.finished(lease)

    def unstarted(self) -> list[int]:
        """The serials that are with workers, and that no handler has seen."""
        return [job[0] for lease in self._leases for job in lease.jobs.copy()]

    def revoke_all(self) -> None:
        """Take back all that workers have not started."""
        jobs = [job for lease in self._leases for job in lease.revoke()]
        self.tracker.put_back(sorted(jobs, key=lambda job: job[0]))

    def _must_wait(self, ready: int) -> bool:
        """Whether a batch should gather longer, or the rate forbids a call yet."""
        policy, wait = self._policy, 0.0
        if policy.batch is None and policy.rate is None:
            return False
        now = monotonic()
        if policy.batch is not None and ready < policy.batch:
            self._gathering_since = self._gathering_since or now
            timeout = min(policy.batch_wait, _SLOW) if self._control.hurried else policy.batch_wait
            wait = self._gathering_since + timeout - now
        if wait <= 0:
            wait = self.flow_control.throttle(now)
        if wait <= 0:
            self._gathering_since = None
            return False
        self._alarm = self._actor.after(wait, WAKE)
        return True

    def _count_stuck(self, change: int) -> None:
        self._stuck += change
        control = self._control
        control.component.counters["stuck"] = self._stuck
        if self._stuck >= max(_MOST_STUCK, 2 * control.workers):
            why = f"{self._stuck} handler calls of {control.name!r} have timed out and still run"
            self._health.wedged[control.key] = why
            self._health.set(control.key, False, why)
        elif self._health.wedged.pop(control.key, None):
            self._health.set(control.key, True, "running")

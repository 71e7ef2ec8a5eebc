"""Leases a subscription's ready events to its workers, and enforces their timeouts."""

import logging
from time import monotonic

from actors.health import HealthRegistry, Readiness
from actors.messages import Overdue, Wake
from actors.model import DeadLetterCause, Delivery
from actors.plan import SubscriptionSpec
from actors.subscription.control import Lease, SubscriptionControl
from actors.subscription.flow_control import FlowControl
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Actor, Timer

log = logging.getLogger("eventbus")

_SLOW = 0.02
"""After this long, what a worker has not started of its lease is taken back for others."""
_MOST_STUCK = 32


class Dispatcher:
    """Decides which worker gets which events, and when. Runs on the Subscription's thread."""

    def __init__(
        self,
        spec: SubscriptionSpec,
        control: SubscriptionControl,
        tracker: DeliveryTracker,
        actor: Actor,
        health: HealthRegistry,
    ) -> None:
        self.executor = control.handler.executor(control, actor.ref)
        self.flow_control = FlowControl(spec.policy)
        self.interrupted: set[int] = set()
        """Calls that ran when an earlier actor ended. A failure of theirs may not be their own."""
        self._name = spec.name
        self._policy = spec.policy
        self._control = control
        self._tracker = tracker
        self._actor = actor
        self._health = health
        self._leases = control.leases
        self._inherited: set[int] = set()
        """The leases of an earlier actor's executor."""
        self._stuck: set[int] = set()
        """The leases whose call has timed out, and could not be ended."""
        self._timers: dict[int, Timer] = {}
        self._wake: Timer | None = None
        self._gathering_since: float | None = None

    @property
    def calling(self) -> bool:
        """Whether any call runs that is worth waiting for."""
        return len(self._leases) > len(self._stuck)

    def inherit_leases(self) -> None:
        """Watch the calls that an earlier actor has left running. They still occupy workers."""
        for lease in self._leases.values():
            self._inherited.add(lease.id)
            self.interrupted.update(lease.serials)
            self._check_after(0, lease)

    def close(self) -> dict[int, Delivery]:
        """End what can be ended, as the actor stops. Returns the jobs that workers have begun."""
        begun: dict[int, Delivery] = {}
        for lease in list(self._leases.values()):
            lease.revoke()
            if not lease.serials:
                del self._leases[lease.id]
            running = lease.running[0] if lease.running else ()
            kept = self._tracker.held.keys() & lease.serials | {*running}
            begun.update(job for job in lease.granted if job[0] in kept)
        self._health.set_stuck(self._control.key, None)
        self.executor.close()
        return begun

    def dispatch(self) -> None:
        """Give each free worker a lease."""
        ready, control = self._tracker.ready, self._control
        if self._wake is not None:
            self._wake.cancel()
            self._wake = None
        while ready and control.open and control.key not in self._health.stuck:
            free = control.workers - len(self._leases) + len(self._stuck)
            if free <= 0 or self._must_wait(len(ready)):
                return
            lease = Lease(control, self._tracker.take(self.flow_control.slice(len(ready), free)))
            self._leases[lease.id] = lease
            if len(lease.serials) > 1 and self._policy.batch is None:
                self._check_after(_SLOW, lease)
            elif self._policy.timeout is not None:
                self._check_after(self._policy.timeout, lease)
            self.executor.run(lease)

    def check(self, lease_id: int) -> None:
        """Take back the rest of a slow lease, and fail its call if that has timed out."""
        lease = self._leases[lease_id]
        if self._policy.batch is None:
            self._tracker.put_back(lease.revoke(keep_first=True))
        if (timeout := self._policy.timeout) is None:
            return
        running = lease.running
        left = timeout if running is None else running[1] + timeout - monotonic()
        if running is None or left > 0:
            self._check_after(left, lease)
            return
        text = f"The handler ran for more than its timeout of {timeout:g} s."
        log.error("Subscription %r: %s", self._name, text)
        self._tracker.failed(running[0], DeadLetterCause("timeout", text), "retry")
        if lease_id in self._inherited or not self.executor.abort(lease):
            self._stuck.add(lease_id)
            self._report_stuck()

    def finish(self, lease_id: int, busy: float) -> None:
        """A worker is done with a lease, after so many seconds. Fail what it gave no outcome."""
        if (lease := self._leases.pop(lease_id, None)) is None:
            return
        if (timer := self._timers.pop(lease_id, None)) is not None:
            timer.cancel()
        if lease_id in self._stuck:
            self._stuck.remove(lease_id)
            self._report_stuck()
        tracker, inherited = self._tracker, lease_id in self._inherited
        tracker.put_back(lease.revoke())
        if lease.serials and busy:
            self.flow_control.observe(1 if self._policy.batch else len(lease.serials), busy)
        if silent := (tracker.held.keys() & lease.serials).difference(tracker.states):
            cause = DeadLetterCause("failed", "The worker ended.")
            tracker.failed(sorted(silent), cause, "requeue" if inherited else "retry")
        tracker.call_ended(lease.serials)
        if inherited:
            self._inherited.remove(lease_id)
            self.interrupted.difference_update(lease.serials)
        else:
            self.executor.finished(lease)

    def unstarted(self) -> list[int]:
        """The serials that are with workers, and that no handler has seen."""
        return [job[0] for lease in self._leases.values() for job in lease.jobs.copy()]

    def revoke_all(self) -> None:
        """Take back all that workers have not started."""
        jobs = [job for lease in self._leases.values() for job in lease.revoke()]
        self._tracker.put_back(sorted(jobs, key=lambda job: job[0]))

    def _check_after(self, delay: float, lease: Lease) -> None:
        self._timers[lease.id] = self._actor.after(delay, Overdue(lease.id))

    def _must_wait(self, ready: int) -> bool:
        """Whether a batch should gather longer, or the rate forbids a call yet."""
        policy, wait = self._policy, 0.0
        if policy.batch is None and policy.rate is None:
            return False
        now = monotonic()
        if policy.batch is not None and ready < policy.batch:
            self._gathering_since = self._gathering_since or now
            most = (
                min(policy.batch_wait, _SLOW)
                if self._control.flushing_batches
                else policy.batch_wait
            )
            wait = self._gathering_since + most - now
        if wait <= 0:
            wait = self.flow_control.throttle(now)
        if wait <= 0:
            self._gathering_since = None
            return False
        self._wake = self._actor.after(wait, Wake())
        return True

    def _report_stuck(self) -> None:
        control, count = self._control, len(self._stuck)
        control.counters["stuck"] = count
        if count >= max(_MOST_STUCK, 2 * control.workers):
            why = f"{count} handler calls of {self._name!r} have timed out and still run"
            self._health.set_stuck(control.key, why)
            self._health.set(control.key, Readiness.DOWN, why)
        elif self._health.set_stuck(control.key, None):
            self._health.set(control.key, Readiness.READY)

"""Leases a subscription's ready events to its workers, and enforces their timeouts and breaker."""

import contextlib
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.messages import EarlierCallEnded, Overdue, Raised, Wake
from actors.model import DeadLetterCause, Delivery
from actors.plan import SubscriptionSpec
from actors.subscription.control import Lease, OpenBreaker, SubscriptionControl
from actors.subscription.crashes import CrashLimiter
from actors.subscription.failure_log import FailureLog
from actors.subscription.flow_control import FlowControl, Held
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Actor, Timer
from actors.supervision._clock import monotonic

if TYPE_CHECKING:
    from actors.subscription.breaker import CircuitBreaker

log = logging.getLogger("eventbus")

_SLOW = 0.02
"""After this long, what a worker has not started of its lease is taken back for others."""
_MOST_STUCK = 32
_ABORT_GRACE = 1.0
_SHORTAGE_PAUSE = 1.0
"""How long after a worker could not be started no other is tried."""
_WAITS_TO_RUN_ALONE = (
    "An event that may have killed the process must run alone, and waits for such a call of "
    "another subscription. Give that subscription a timeout."
)


class Dispatcher:
    """Decides which worker gets which events, and when. Runs on the Subscription's thread."""

    def __init__(
        self,
        spec: SubscriptionSpec,
        control: SubscriptionControl,
        tracker: DeliveryTracker,
        actor: Actor,
        crashes: CrashLimiter | None,
        failures: FailureLog,
    ) -> None:
        self.executor = control.invoker.executor(control, actor.ref)
        self.flow_control = FlowControl(spec.policy)
        self.interrupted: set[int] = set()
        """The serials in calls when an earlier actor ended. That end may be why they fail."""
        self.timed_out: set[int] = set()
        """The serials of the calls that have timed out, until their leases finish."""
        self.breaker: CircuitBreaker | None = None
        self._name = spec.name
        self._policy = spec.policy
        self._control = control
        self._tracker = tracker
        self._actor = actor
        self._crashes = crashes
        self._failures = failures
        self._leases = control.leases
        self._inherited: set[int] = set()
        """The leases of an earlier actor's executor."""
        self._stuck: set[int] = set()
        """The leases whose call has timed out, and could not be ended."""
        self._aborted: set[int] = set()
        self._awaiting_count: set[int] = set()
        """The leases that wait for the CrashCounter."""
        self._shortage: tuple[str, int, float] | None = None
        """Why a worker could not be started, how many workers ran then, and when to try again."""
        self._timers: dict[int, Timer] = {}
        self._wake: Timer | None = None
        self._gathering_since: float | None = None
        if (given := spec.policy.breaker) is not None:
            from actors.subscription import breaker

            prefetch = spec.policy.prefetch
            self.breaker = breaker.CircuitBreaker(given, prefetch, tracker, self._breaker_changed)
        if control.open_breaker is not None:  # Left by an earlier actor. A new breaker is closed.
            self._breaker_changed(None)

    @property
    def calling(self) -> bool:
        """Whether any call runs, apart from stuck ones."""
        return len(self._leases) > len(self._stuck)

    @property
    def starving(self) -> bool:
        """Whether a worker is idle, with no event ready for it."""
        return self._free_workers() > 0 and not self._tracker.ready

    @property
    def lacks_events(self) -> bool:
        """Whether a worker is idle, with less than a whole batch ready for it."""
        return self._free_workers() > 0 and self._tracker.available() < (self._policy.batch or 1)

    def next_call(self) -> float | None:
        """When a ready event can next be called, if it waits for nothing but that time."""
        if not (self._tracker.ready and self._control.open):
            return None
        return 0.0 if self.breaker is None or self.breaker.closed else self.breaker.probe_at

    def exhausted(self) -> str | None:
        """The cause of the stall, if so many calls are stuck that no more are made."""
        if len(self._stuck) < max(_MOST_STUCK, 2 * self._control.workers):
            return None
        return f"{len(self._stuck)} handler calls of {self._name!r} have timed out and still run"

    def obstacle(self) -> str | None:
        """Why the leases cannot run, if they cannot."""
        if self._shortage is not None:
            why, running, retry_at = self._shortage
            if not running and monotonic() < retry_at + _SHORTAGE_PAUSE:
                return f"No worker can be started. {why}"
        if self._awaiting_count and self._crashes is not None and self._crashes.exclusive:
            return _WAITS_TO_RUN_ALONE
        return self.executor.obstacle() if self.calling or self._tracker.publishing() else None

    def window(self) -> int:
        """The prefetch window to ask for."""
        tracker, keys = self._tracker, self._tracker.keys
        starving = bool(keys.behind) and self.starving
        held_back = 0 if self.breaker is None else len(self.breaker.first_serials)
        held = Held(len(tracker.states) + held_back, keys.behind, keys.behind_bytes, starving)
        return self.flow_control.window(self._control.workers, held)

    def inherit_leases(self) -> None:
        """Watch the calls that an earlier actor has left running. They still occupy workers."""
        for lease in self._leases.values():
            self._inherited.add(lease.id)
            self.interrupted.update(lease.serials)
            self._check_after(0, lease)
        for lease in self._control.earlier_leases if self._policy.keyed else ():
            if lease.unfinished:
                ended = EarlierCallEnded(tuple(self._occupy(job[1]) for job in lease.in_call()))
                promises.when_resolved(lease.ended, partial(self._actor.ref.tell, ended))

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
        self.executor.close()
        return begun

    def dispatch(self) -> None:
        """Give each free worker a lease."""
        ready, control = self._tracker.ready, self._control
        if self._wake is not None:
            self._wake.cancel()
            self._wake = None
        while ready and control.may_call and not (self._stuck and self.exhausted()):
            free, available = self._free_workers(), self._tracker.available()
            breaker = None if self.breaker is None or self.breaker.closed else self.breaker
            if breaker is not None and (wait := breaker.wait()) > 0:
                self._wake = None if wait == math.inf else self._actor.after(wait, Wake())
                return
            if free <= 0 or self._too_few_resources() or self._must_wait(available):
                return
            jobs = self._tracker.take(1 if breaker else self.flow_control.slice(available, free))
            crashes = self._crashes if self._crashes is not None and self._crashes.active else None
            if crashes is not None:
                if (admitted := crashes.admit(jobs, others_run=self.calling)) is None:
                    return
                if not (jobs := admitted):
                    continue
            lease = Lease(control, jobs)
            if breaker is not None:
                breaker.probe(jobs[0], lease.id)
            self._leases[lease.id] = lease
            if crashes is not None and crashes.begin(lease):
                self._awaiting_count.add(lease.id)
            else:
                self._run(lease)

    def returned(self, serials: Sequence[int]) -> None:
        """Tell the breaker of the calls that have returned, unless they had timed out."""
        if self.breaker is not None and (in_time := set(serials) - self.timed_out):
            self.breaker.succeeded(in_time)

    def raised(self, outcome: Raised) -> None:
        """Tell the breaker and the tracker that a call has failed, though it may still run."""
        serials, cause, then, counted, delay = outcome
        tracker, breaker = self._tracker, self.breaker
        timed_out = not self.timed_out.isdisjoint(serials)
        if not self.interrupted.isdisjoint(serials):
            then, counted = "requeue", False
        if cause.caught is not None and tracker.is_decided(serials):
            jobs = (job for lease in self._leases.values() for job in lease.granted)
            if (job := next((one for one in jobs if one[0] in serials), None)) is not None:
                self._failures.late(job[1], cause, timed_out=timed_out)
        if breaker is not None and counted and not timed_out:
            if breaker.failed(serials, cause):
                return
        elif breaker is not None:
            breaker.ended(serials)
        if then == "defer":
            tracker.deferred(serials, delay)
        else:
            tracker.failed(serials, cause, then)

    def crash_count_written(self, lease_id: int) -> None:
        """Run a lease that has waited for the CrashCounter."""
        if lease_id in self._awaiting_count:
            self._awaiting_count.remove(lease_id)
            self._run(self._leases[lease_id])

    def declined(self, why: str) -> None:
        """A lease has no worker, and is about to finish. Make do with the workers that run."""
        if self._shortage is None:
            log.warning("Subscription %r runs with fewer workers: %s", self._name, why)
        running = max(len(self._leases) - len(self._stuck) - 1, 0)
        self._shortage = why, running, monotonic() + _SHORTAGE_PAUSE

    def check(self, lease_id: int) -> None:
        """Take back the rest of a slow lease, and fail its call if that has timed out."""
        lease = self._leases[lease_id]
        if lease_id in self._aborted:
            self._mark_stuck(lease)
            return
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
        counted = self._policy.breaker is not None and self._policy.breaker.counts_timeouts
        self.raised(Raised(running[0], DeadLetterCause("timeout", text), "retry", counted))
        self.timed_out.update(running[0])
        if lease_id not in self._inherited and self.executor.abort(lease):
            self._aborted.add(lease_id)
            self._check_after(_ABORT_GRACE, lease)
        else:
            self._mark_stuck(lease)

    def finish(self, lease_id: int, busy: float) -> None:
        """End a lease whose calls took `busy` seconds. Begun jobs with no outcome have failed."""
        if (lease := self._leases.pop(lease_id, None)) is None:
            return
        if (timer := self._timers.pop(lease_id, None)) is not None:
            timer.cancel()
        if lease_id in self._stuck:
            self._stuck.remove(lease_id)
            self._control.counters["stuck"] = len(self._stuck)
        self._aborted.discard(lease_id)
        if self.timed_out:
            self.timed_out.difference_update(lease.serials)
        if self.breaker is not None:
            self.breaker.finished(lease_id)
        if self._crashes is not None:
            self._crashes.end(lease_id)
        tracker, inherited = self._tracker, lease_id in self._inherited
        tracker.put_back(lease.revoke())
        if lease.serials and busy:
            self.flow_control.observe(1 if self._policy.batch else len(lease.serials), busy)
            if self._shortage is not None:  # It is no longer true that none can be started.
                why, running, retry_at = self._shortage
                self._shortage = why, max(running, 1), retry_at
        if silent := (tracker.held.keys() & lease.serials).difference(tracker.states):
            cause = DeadLetterCause("failed", "The worker ended.")
            tracker.failed(sorted(silent), cause, "requeue" if inherited else "retry")
        tracker.call_ended(lease.serials)
        if inherited:
            self._inherited.remove(lease_id)
            self.interrupted.difference_update(lease.serials)
        else:
            self.executor.finished(lease)

    def warn_of_held_back(self) -> None:
        """As the subscription ends, warn if events wait only because its breaker is open."""
        if self._control.open_breaker is not None and self._tracker.ready:
            log.warning(
                "Subscription %r ends with its breaker open, and its events unhandled. They are "
                "lost if its queue is transient, or only in memory.",
                self._name,
            )

    def not_running(self) -> list[int]:
        """The leased serials that are in no call: not yet started, or known to have succeeded."""
        serials: list[int] = []
        for lease in self._leases.values():
            serials += [job[0] for job in lease.recall().copy()]
            serials += lease.succeeded
        return serials

    def revoke_all(self) -> None:
        """Take back all the jobs that workers have not started."""
        jobs = [job for lease in self._leases.values() for job in lease.revoke()]
        # The jobs of one key are in one lease, in their order, which a retry's serial is not.
        self._tracker.put_back(jobs if self._policy.keyed else sorted(jobs, key=lambda job: job[0]))
        for lease_id in list(self._awaiting_count):
            self.crash_count_written(lease_id)  # The lease is empty, and ends at once.

    def _run(self, lease: Lease) -> None:
        if len(lease.serials) > 1 and self._policy.batch is None:
            self._check_after(_SLOW, lease)
        elif self._policy.timeout is not None:
            self._check_after(self._policy.timeout, lease)
        self.executor.run(lease)

    def _breaker_changed(self, error: str | None) -> None:
        """Report that the breaker has opened for this error, or with None that it has closed."""
        control, spec = self._control, self._policy.breaker
        assert spec is not None
        if error is None:
            control.set_breaker(None)
            log.info("Subscription %r: its breaker has closed", self._name)
        else:
            self.revoke_all()
            control.set_breaker(OpenBreaker(spec, error))
            log.warning("Subscription %r: %s", self._name, control.open_breaker)
        control.invoker.breaker_changed(str(control.open_breaker or "running"), opened=bool(error))

    def _occupy(self, delivery: Delivery) -> int:
        """Hold the key of an event that is in an earlier call. Returns a serial for it."""
        keys, serial = self._tracker.keys, next(self._control.serials)
        with contextlib.suppress(BaseException):  # Comparing keys runs the application's code.
            keys.occupy(serial, delivery.key, calling=True)
            keys.settled(serial)
        return serial

    def _mark_stuck(self, lease: Lease) -> None:
        """Replace the worker of a lease whose call has timed out and still runs."""
        self._stuck.add(lease.id)
        self._control.counters["stuck"] = len(self._stuck)
        self._tracker.put_back(lease.revoke())
        if self._crashes is not None:
            self._crashes.timed_out(lease.id)

    def _free_workers(self) -> int:
        return self._control.workers - len(self._leases) + len(self._stuck)

    def _too_few_resources(self) -> bool:
        """Whether as many workers run as the system had room for a moment ago."""
        if self._shortage is None:
            return False
        _, running, retry_at = self._shortage
        busy = len(self._leases) - len(self._stuck)
        if busy and not running:
            # One is tried alone, as several could each get only some of the threads that one needs.
            retry_at += _SHORTAGE_PAUSE
        if busy < running or (wait := retry_at - monotonic()) <= 0:
            return False
        self._wake = self._actor.after(wait, Wake())
        return True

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

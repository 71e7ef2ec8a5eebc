"""What a subscription's callers, workers and actor share, and the ports that run its handler."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from actors import promise as promises
from actors.health import HealthRegistry
from actors.messages import Finished, Lost, Members, NoWorker, Wake
from actors.model import DeadLetterCause, Delivery, Job, Message
from actors.plan import BreakerSpec, SubscriptionSpec
from actors.promise import Promise
from actors.subscription.effects import Verdict
from actors.subscription.flow_control import FlowControl, Held
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox

KEPT_LETTERS = 1000
IDLE_UNUSED = 0.02
IDLE_USED = 5.0
"""How long a subscription's idle actors keep their threads, before and after its first event."""


class OpenBreaker(NamedTuple):
    """A circuit breaker that is open. `str` of it is what the status and the log say."""

    spec: BreakerSpec
    error: str
    """The class of the last exception, or the reason of a failure that had none."""

    def __str__(self) -> str:
        return (
            f"breaker open after {self.spec.failures} failed in a row, the last with {self.error}; "
            f"it tries one event every {self.spec.pause:g} s"
        )


class SubscriptionControl:
    """Pauses, resizes and closes one subscription from any thread, without waiting for its actor.

    It outlives that actor, with its mailbox, its counters, and the leases whose calls still run.
    Any thread may read its attributes, and only its methods set them.
    """

    def __init__(self, spec: SubscriptionSpec, invoker: InvokerPort, workers: int) -> None:
        self.key = spec.key
        self.invoker = invoker
        self.mailbox = Mailbox()
        self.workers = workers
        self.paused = False
        self.closing = False
        self.flushing_batches = False
        """Whether the bus is stopping, so that a batch is not worth waiting for."""
        self.open_breaker: OpenBreaker | None = None
        self.owns_until = 0.0 if spec.policy.partitioned else None
        """In a partitioned group, until when on `time.monotonic` its partitions are its own."""
        self.members: Members | None = None
        """In a partitioned group, what its broker last said of the members."""
        self.drained = Promise()
        """Resolved once the subscription is closed, and its running calls are settled."""
        self.window = FlowControl(spec.policy).window(workers, Held())
        """The prefetch window that a new Channel starts with."""
        self.counters: Counter[str] = Counter()
        self.dead_letters: deque[Message] = deque(maxlen=KEPT_LETTERS)
        """The dead letters that no broker keeps."""
        self.leases: dict[int, Lease] = {}
        self.earlier_leases: list[Lease] = []
        """The leases of an earlier run, or of a replaced subscription. They still hold keys."""
        self.serials = itertools.count(1)
        """Numbers attempts and leases. None is used twice, so a late message names nothing."""
        dedicated = any(consumer.queue.dedicated for consumer in spec.consumers)
        self._must_drain = dedicated or spec.policy.pulled
        """Whether closing has work to do even when idle: to free a queue, or end a stream."""
        self._health: HealthRegistry | None = None

    @property
    def open(self) -> bool:
        """Whether the subscription takes events."""
        return not (self.paused or self.closing)

    @property
    def may_call(self) -> bool:
        """Whether a call may start. Workers ask before each one."""
        until = self.owns_until
        return not (self.paused or self.closing) and (until is None or monotonic() < until)

    def inherit(self, leases: Sequence[Lease], dead_letters: deque[Message] | None) -> None:
        """Take over from a subscription that this one replaces: its calls, and any letters."""
        self.earlier_leases = list(leases)
        if dead_letters is not None:
            self.dead_letters = dead_letters

    def begin(self, health: HealthRegistry) -> None:
        """Reset the control as the bus starts, perhaps not for the first time."""
        self._health, self.drained = health, Promise()
        self.closing = self.flushing_batches = False
        self.earlier_leases = self.unfinished_leases()
        self.leases.clear()
        self.mailbox.take()

    def unfinished_leases(self) -> list[Lease]:
        """The leases, earlier ones included, whose calls may still run."""
        leases = (*self.earlier_leases, *self.leases.copy().values())
        return [lease for lease in leases if lease.unfinished]

    def belongs_to(self, health: HealthRegistry | None) -> bool:
        """Whether the subscription is part of the run of a bus that has this registry."""
        return health is not None and self._health is health

    def send(self, message: object) -> None:
        """Send the actor a message, and keep the bus from being idle until that is dealt with."""
        if self._health is not None:
            self.mailbox.append(message)
            self._health.set_busy(self.key, 0.0)
            self.mailbox.notify()

    def pause(self, paused: bool) -> None:
        """Start no more calls, or start them again."""
        self.paused = paused
        if paused:
            self._stop_loans()
        self.send(Wake())

    def resize(self, workers: int) -> None:
        """Change how many calls run at once."""
        self.workers = workers
        self.send(Wake())

    def set_window(self, window: int) -> None:
        """For the actor: change the prefetch window that a new Channel starts with."""
        self.window = window

    def set_breaker(self, breaker: OpenBreaker | None) -> None:
        """For the actor: the circuit breaker has opened, or with None has closed."""
        self.open_breaker = breaker
        if breaker is not None:
            self.counters["breaker_opened"] += 1

    def set_members(self, view: Members | None) -> None:
        """For a member's Channel: what its broker says now, or None once it has left the group."""
        before, until = self.owns_until or 0.0, 0.0 if view is None else view.until
        self.owns_until, self.members = until, view
        if until < before:
            self._stop_loans()
        elif before <= monotonic() < until:
            self.send(Wake())

    def keep_dead_letter(self, letter: Message) -> None:
        """For the actor: keep a letter that no broker keeps, and drop the oldest if need be."""
        self.counters["dropped_letters"] += len(self.dead_letters) == self.dead_letters.maxlen
        self.dead_letters.append(letter)

    def flush_batches(self) -> None:
        """Stop waiting for batches to fill, since the bus is stopping."""
        self.flushing_batches = True
        if self.counters["in_flight"] or self.mailbox.busy:
            self.send(Wake())

    def close(self) -> Promise:
        """Start no more calls, and give back the rest. Returns `drained`."""
        if not self.closing:  # Waking an idle actor takes a thread, and a stop asks twice.
            self.closing = True
            if self._has_nothing_to_drain():
                promises.resolve(self.drained)  # The actor drains if an event does wake it.
            else:
                self.send(Wake())
        self._stop_loans()
        return self.drained

    def send_lost(self, message: Lost) -> None:
        """Say that a Channel has ended. An idle actor that is about to end too is not woken."""
        if self.closing and self._has_nothing_to_drain():
            self.mailbox.append(message)
        else:
            self.send(message)

    def _has_nothing_to_drain(self) -> bool:
        has_work = self.mailbox.busy or self.counters["in_flight"] or self.leases
        return self.mailbox.hibernating and not (self._must_drain or has_work)

    def _stop_loans(self) -> None:
        for lease in self.leases.copy().values():
            if (loan := lease.loan) is not None:
                loan.stop()


class Loan(Protocol):
    """Jobs that a worker has passed on to a process, which cannot ask `may_call` before each."""

    def stop(self) -> None:
        """Let no more of the jobs start. Thread-safe, and does not wait for the process."""

    def recall(self) -> None:
        """Stop, return the unstarted jobs to their lease, and send the outcomes that are known."""


class Lease:
    """A slice of jobs for one worker, which takes them in order. Unstarted jobs can be revoked.

    The worker takes a job only while the control allows a call, sends the outcome of each call to
    its mailbox, and calls `finish` in the end.
    """

    __slots__ = (
        "_left",
        "control",
        "ended",
        "granted",
        "id",
        "jobs",
        "loan",
        "recalled",
        "running",
        "serials",
        "succeeded",
    )

    def __init__(self, control: SubscriptionControl, jobs: Sequence[Job]) -> None:
        self.control = control
        self.id = next(control.serials)
        self.granted = jobs
        self.jobs = deque(jobs)
        """The jobs that have not been started."""
        self.serials = [job[0] for job in jobs]
        """The serials of the jobs that have not been revoked."""
        self.running: tuple[tuple[int, ...], float] | None = None
        """The serials of the running call and its start time, by which a timeout is enforced."""
        self.loan: Loan | None = None
        """The jobs last sent ahead to a worker process. They are not in `jobs` until recalled."""
        self.succeeded: list[int] = []
        """The lent jobs that are known to have succeeded, though the mailbox may not yet say so."""
        self.recalled = False
        """True once the Subscription has taken jobs back. No more are sent ahead after that."""
        self.ended = Promise()
        self._left: Sequence[Job] = ()

    @property
    def unfinished(self) -> bool:
        """Whether one of the lease's calls may be running now."""
        return bool(self.serials) and promises.outcome(self.ended) is None

    def in_call(self) -> list[Job]:
        """The jobs that may be in the running call."""
        running = self.running
        started = set(self.serials).difference(job[0] for job in self.jobs.copy())
        return [job for job in self.granted if job[0] in (running[0] if running else started)]

    def take(self, every: bool) -> list[Job]:
        """For the worker: the next job, or with `every` all that are left; none unless allowed."""
        control, jobs = self.control, []
        try:
            while control.may_call:
                if not every:
                    return [self.jobs.popleft()]
                jobs.append(self.jobs.popleft())
        except IndexError:
            pass
        return jobs

    def recall(self) -> deque[Job]:
        """For the Subscription: `jobs`, with any that were lent and have not been started."""
        self.recalled = True
        if (loan := self.loan) is not None:
            loan.recall()
        return self.jobs

    def revoke(self, *, keep_first: bool = False) -> list[Job]:
        """For the Subscription: take back the jobs that have not been started."""
        self.recall()
        jobs: list[Job] = []
        try:
            while len(self.serials) - len(jobs) > keep_first:
                jobs.append(self.jobs.pop())
        except IndexError:
            pass
        if jobs:
            revoked = {job[0] for job in jobs}
            self.serials = [serial for serial in self.serials if serial not in revoked]
        return jobs[::-1]

    def cut_short(self) -> None:
        """For the worker: start no more jobs, so that the Subscription decides what runs next."""
        left = []
        with contextlib.suppress(IndexError):
            while True:
                left.append(self.jobs.popleft())
        self._left = left

    def finish(self, busy: float) -> None:
        """For the worker: nothing more will be started, and nothing runs."""
        left, self._left, self.loan = self._left, (), None
        self.jobs.extend(left)
        self.control.mailbox.put(Finished(self.id, busy))
        promises.resolve(self.ended)

    def decline(self, why: str) -> None:
        """For an executor or a worker, before `finish`: the system has no room for this worker.

        The jobs that were not started cost no attempt, and fewer workers are used for a while.
        """
        self.control.mailbox.put(NoWorker(self.id, why))


class Executor(Protocol):
    """Runs a subscription's leases. It is called on the Subscription's thread, and never blocks."""

    def run(self, lease: Lease) -> None:
        """Have a lease worked on. There are never more at once than the subscription's workers."""

    def finished(self, lease: Lease) -> None:
        """A lease has finished, so its worker is free again."""
        return

    def abort(self, lease: Lease) -> bool:
        """End a lease's running call, which has timed out. Returns False if that cannot be done.

        A lease that is not finished a second later counts as stuck all the same.
        """
        return False

    def obstacle(self) -> str | None:
        """What holds up the leases, as the cause of a stall. A running call does not count."""
        return None

    def exited(self, ref: Ref) -> None:
        """An actor that the executor started has ended."""
        return

    def drain(self) -> None:
        """No more leases will come. Finish the leases that still wait to be taken."""
        return

    def close(self) -> None:
        """The Subscription is ending. End what can be ended; a begun lease is still finished."""
        return


class InvokerPort(Protocol):
    """What a Subscription needs of the code that calls its handler. Nothing here raises.

    For a handler, that is `eventbus._executors.invoke.Invoker`.

    Only `classify` and `on_dead` may run the application's code. The rest is called on the
    Subscription's thread.
    """

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        """A new executor, whose actors report their exits to `parent`."""

    def needs_classifying(self, deliveries: Sequence[Delivery]) -> bool:
        """Whether any of the deliveries has a key, or an id, that only decoding can tell."""
        return False

    def classify(self, delivery: Delivery) -> Delivery:
        """The delivery with its `key` and `unwrapped`. This runs on the classifier's thread."""
        return delivery

    def lacks_pattern(self, delivery: Delivery) -> bool:
        """Whether an `unmatched` event fits none of the patterns, so another member may want it."""
        return True

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        """An event has failed for the last time."""
        return

    def on_dead(self, control: SubscriptionControl, letter: Message) -> Sequence[Promise]:
        """Give the application a dead letter, on a thread of its own. Returns what it published."""
        return ()

    def breaker_changed(self, message: str, *, opened: bool) -> None:
        """The circuit breaker has opened or closed."""
        return

    def wait_on_test_clock(self, delay: float, then: Callable[[], object]) -> bool:
        """Offer a deferral's wait to a test's own clock. Returns True if that will call `then`."""
        return False

    def observed(self) -> bool:
        """Whether anything observes settlements, so that `settled` should be called."""
        return False

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """Report settlements that the Channels now have. `decided` is on `time.monotonic`."""
        return

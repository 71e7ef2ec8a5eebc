"""What a subscription's callers, workers and actor share, through all restarts of the actor."""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING, Protocol, TypeAlias

from actors.health import ComponentState
from actors.mailbox import SharedMailbox
from actors.messages import WAKE, Finished
from actors.model import Delivery
from actors.promise import Promise
from actors.subscription.flow_control import FlowControl

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from actors.health import HealthRegistry
    from actors.model import DeadLetterCause, Message
    from actors.plan import Policy
    from actors.subscription.dispatch import Dispatcher
    from actors.subscription.tracker import Verdict
    from actors.supervision import Ref, Timer

KEPT_LETTERS = 1000


class SubscriptionControl(SharedMailbox):
    """Its mailbox holds deliveries, outcomes and settlements in the order in which they
    happened.
    """

    def __init__(self, key: str, name: str, policy: Policy, handler: Handler, workers: int) -> None:
        super().__init__()
        self.key = key
        self.name = name
        self.policy = policy
        self.handler = handler
        self.workers = workers
        self.component = ComponentState(key, "Subscription")
        self.serials = itertools.count(1)
        self.letters: deque[Message] = deque(maxlen=KEPT_LETTERS)
        """The dead letters that no broker keeps."""
        self.window = FlowControl(policy).window(workers, 0)
        """What a new Channel should start with."""
        self.health: HealthRegistry | None = None
        self.dispatcher: Dispatcher | None = None
        """The actor's own, with the delivery tracker. It is here so that a restart forgets no
        event.
        """
        self.wakeups: dict[int, float] = {}
        """When each sleeping event is due, on `time.monotonic`. The actor's own too."""
        self.hurried = False
        """The bus is stopping, so a batch is not worth waiting for."""
        self.paused = False
        self.closing = False
        self.open = True
        """Workers read this before every call, so it takes effect with no message."""
        self.drained = Promise()

    def begin(self, health: HealthRegistry) -> None:
        """The bus starts, perhaps not for the first time."""
        self.health, self.closing, self.drained = health, False, Promise()
        self.dispatcher, self.wakeups, self.hurried = None, {}, False
        self.items.clear()
        self.open = not self.paused
        health.add(self.component)

    def send(self, message: object) -> None:
        """Post from outside a worker, so that the bus is not idle until it is dealt with."""
        if self.health is not None:
            self.items.append(message)
            self.health.report(self.key, 0.0, self)
            self.notify()

    def pause(self, paused: bool) -> None:
        """Start no more calls, or start them again."""
        self.paused = paused
        self.open = not paused and not self.closing
        if self.closing:  # Another thread may have closed it between those two reads.
            self.open = False
        self.send(WAKE)

    def hurry(self) -> None:
        """Let batches gather no longer."""
        self.hurried = True
        if self.policy.batch is not None:
            self.send(WAKE)

    def close(self) -> Promise:
        """Start no more calls, and give back the rest. The promise says when all have ended."""
        self.closing = True
        self.open = False
        self.send(WAKE)
        return self.drained


Job: TypeAlias = tuple[int, Delivery]
"""A serial, and the delivery that it is an attempt at."""


class Lease:
    """The worker takes jobs from the left, and the Subscription revokes them from the right.

    Whoever works on it takes a job only while `control.open`, puts the outcome of each call on the
    control, and calls `finish` in the end. A batch handler takes all the jobs for one call.
    """

    __slots__ = ("abandoned", "control", "jobs", "running", "serials", "timer")

    def __init__(self, control: SubscriptionControl, jobs: Sequence[Job]) -> None:
        self.control = control
        self.jobs = deque(jobs)
        self.running: tuple[tuple[int, ...], float] | None = None
        """Under a timeout, the worker says here which call runs, and since when."""
        # The rest is the Subscription's own.
        self.serials = [job[0] for job in jobs]
        self.timer: Timer | None = None
        self.abandoned = False

    def take_all(self) -> list[Job]:
        """The jobs that are not revoked, for a batch handler."""
        jobs = []
        try:
            while True:
                jobs.append(self.jobs.popleft())
        except IndexError:
            return jobs

    def revoke(self, *, keep_first: bool = False) -> list[Job]:
        """Take back the jobs that have not been started."""
        jobs = []
        try:
            while not (keep_first and len(self.serials) == 1):
                jobs.append(self.jobs.pop())
                self.serials.pop()
        except IndexError:
            pass
        return jobs[::-1]

    def finish(self, busy: float) -> None:
        """Nothing more will be started, and nothing runs."""
        self.control.post(Finished(self, busy))


class Executor(Protocol):
    """Whatever works on a subscription's leases. Called on its thread; nothing may block."""

    def run(self, lease: Lease) -> None:
        """Have a lease worked on. There are never more at once than the subscription's workers."""

    def finished(self, lease: Lease) -> None:
        """Its worker is free again."""

    def abort(self, lease: Lease) -> bool:
        """End its running call, which has timed out. Returns False if that cannot be done."""

    def exited(self, ref: Ref) -> None:
        """An actor that the executor started has ended."""

    def drain(self) -> None:
        """No more leases will come. Finish any that wait for somebody to take them."""

    def close(self) -> None:
        """The Subscription is ending. End what can be ended; a begun lease is still finished."""


class Handler(Protocol):
    """The application's side of a subscription. Called on its thread: never block or raise."""

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        """A new executor, whose actors report their exits to `parent`."""

    def key(self, delivery: Delivery) -> Hashable | DeadLetterCause:
        """The key of an event, or why it has none."""

    def identify(self, message: Message) -> Hashable | None:
        """What copies of one event have in common, if that can be told."""

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        """An event has failed for the last time."""

    def observed(self) -> bool:
        """Whether `settled` wants to be called."""

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """These were decided at a time on `time.monotonic`, and are now with their Channels."""

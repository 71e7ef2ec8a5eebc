"""A slice of events that a worker may handle, and what handlers must offer the Subscription."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol, TypeAlias

from actors.messages import Finished
from actors.values import Delivery

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from actors.control import SubscriptionControl
    from actors.effects import Verdict
    from actors.supervision import Ref, Timer
    from actors.values import DeadLetterCause, Message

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

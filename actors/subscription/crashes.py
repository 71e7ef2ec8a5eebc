"""Keeps an event that kills the process from doing so for ever: the option `max_crashes`."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from pyrsistent import pmap

from actors.messages import CallBegins, CallEnded, CrashesRead, ReadCrashes
from actors.model import DeadLetterCause, Delivery, Job
from actors.plan import CrashLogSpec, SubscriptionSpec
from actors.subscription.control import Lease
from actors.subscription.redelivery import fingerprint
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Ref
from actors.supervision._mailbox import Mailbox

_UNSAVED_ACKS = 1000
_REDELIVERED = attrgetter("redelivered")


class CrashLimiter:
    """Has the calls of redelivered events counted, and acts on their counts.

    An event that was in a call during a crash runs alone, and after too many crashes it is a dead
    letter. This runs on the Subscription's thread, and leaves all I/O to the CrashCounter.
    """

    def __init__(
        self,
        spec: SubscriptionSpec,
        log: CrashLogSpec,
        tracker: DeliveryTracker,
        subscription: Ref,
        counter: Mailbox,
    ) -> None:
        policy = spec.policy
        self.active = policy.crash_log_required
        """Whether crash counts are checked before a call. First deliveries need no check."""
        self.unverified = policy.crash_log_required
        """Whether no call may start, since it is not yet known that counts can be kept."""
        self._most = policy.max_crashes or 0
        # A store marks all that it held at the start as redelivered. Only the oldest can have run.
        window = spec.consumers[0].queue.prefetch
        self._last_tag = None if policy.remote else window + _UNSAVED_ACKS
        self._log = log
        self._tracker = tracker
        self._subscription = subscription
        self._counter = counter
        self._counts: Mapping[str, int] = {}
        self._known_through = 0
        """The highest serial that was held when the counts were last asked for and read."""
        self._reading_through: int | None = None
        self._calls: dict[int, CallBegins] = {}
        """The calls that are being counted, by lease."""
        self._suspects: dict[int, str] = {}
        """The fingerprints of held events that have a count, by serial."""

    @property
    def exclusive(self) -> bool:
        """Whether a lease runs alone, or waits to."""
        return any(call.alone for call in self._calls.values())

    def received(self, deliveries: Sequence[Delivery]) -> None:
        """Start checking counts if any of these deliveries can have one."""
        if any(map(self._is_counted, filter(_REDELIVERED, deliveries))):
            self.active = True

    def read(self) -> None:
        """Ask for the counts of all the events that are held now, unless that is under way."""
        if self._reading_through is None:
            self._reading_through = max(self._tracker.held, default=0)
            self._counter.put(ReadCrashes(self._subscription, self._log))

    def take_counts(self, answer: CrashesRead) -> None:
        """Take the answer to `read`. If it has no counts, events run as if they had none."""
        self._known_through, self._reading_through = self._reading_through or 0, None
        if answer.counts is not None:
            self._counts, self.unverified = answer.counts, False

    def admit(self, jobs: list[Job], *, others_run: bool) -> list[Job] | None:
        """Return the first jobs that may share a lease now, and give the rest to the tracker.

        Returns None if no call may start, and no jobs if the first became a dead letter.
        """
        tracker, count = self._tracker, len(jobs)
        if self.unverified or self.exclusive:
            count = 0
        elif any(serial > self._known_through and self._is_counted(one) for serial, one in jobs):
            self.read()
            count = 0
        else:
            count = next((at for at, job in enumerate(jobs) if self._runs_alone(job[1])), count)
            if not count:
                if self._crashes(jobs[0][1]) >= self._most:
                    tracker.put_back(jobs[1:])
                    self._give_up(*jobs[0])
                    return []
                count = 0 if others_run else 1
        tracker.put_back(jobs[count:])
        return jobs[:count] or None

    def begin(self, lease: Lease) -> bool:
        """Have a lease's calls counted. Returns whether it must wait for `CrashCountWritten`."""
        counted = [job for job in lease.granted if self._is_counted(job[1])]
        if not counted:
            return False
        names = {serial: fingerprint(delivery) for serial, delivery in counted}
        counts = pmap({name: self._counts.get(name, 0) for name in names.values()})
        self._suspects.update((serial, name) for serial, name in names.items() if counts[name])
        alone = self._runs_alone(counted[0][1])
        call = CallBegins(self._subscription, lease.id, self._log, counts, alone)
        self._calls[lease.id] = call
        self._counter.put(call)
        return True

    def timed_out(self, lease: int) -> None:
        """Let other calls run beside one that timed out. It stays counted, as it may yet crash."""
        if (call := self._calls.get(lease)) is not None and call.alone:
            self._calls[lease] = call = call._replace(alone=False)
            self._counter.put(call)

    def end(self, lease: int) -> None:
        """Take back the counts of a lease, since the process has outlived its calls."""
        if (call := self._calls.pop(lease, None)) is not None:
            self._counter.put(CallEnded(self._subscription, lease, self._log, call.counts))

    def end_all(self) -> None:
        """Take back all raised counts as the subscription ends, so that an exit is no crash."""
        for lease in list(self._calls):
            self.end(lease)
        self.keep_counts()

    def keep_counts(self) -> None:
        """Keep the counts of the held events, which will return to their queue unsettled."""
        self._clear_settled()
        self._suspects.clear()

    def after_turn(self) -> None:
        """Forget the events that are settled."""
        self._clear_settled()
        counted = map(self._is_counted, filter(_REDELIVERED, self._tracker.held.values()))
        self.active = bool(self.unverified or self._calls or any(counted))

    def _clear_settled(self) -> None:
        """Set the count of a settled event to 0, so that a replay starts afresh."""
        held = self._tracker.held
        if self._calls or not (gone := self._suspects.keys() - held.keys()):
            return
        names = {self._suspects.pop(serial) for serial in gone}
        # A retry in memory goes on under another serial.
        names -= {fingerprint(one) for one in held.values() if one.redelivered}
        self._counts = {name: n for name, n in self._counts.items() if name not in names}
        zeros = pmap(dict.fromkeys(names, 0))
        self._counter.put(CallEnded(self._subscription, 0, self._log, zeros))

    def _is_counted(self, delivery: Delivery) -> bool:
        within = self._last_tag is None or delivery.tag <= self._last_tag
        return delivery.redelivered and delivery.origin.capabilities.redelivers and within

    def _crashes(self, delivery: Delivery) -> int:
        known = self._counts and self._is_counted(delivery)
        return self._counts.get(fingerprint(delivery), 0) if known else 0

    def _runs_alone(self, delivery: Delivery) -> bool:
        # If one crash is enough for a dead letter, not even the first may be shared.
        return bool(self._crashes(delivery)) or (self._most == 1 and self._is_counted(delivery))

    def _give_up(self, serial: int, delivery: Delivery) -> None:
        self._suspects[serial] = fingerprint(delivery)
        text = f"The process died while it handled this event, and max_crashes is {self._most}."
        self._tracker.failed([serial], DeadLetterCause("crashed", text), "give_up")
        self._tracker.call_ended([serial])

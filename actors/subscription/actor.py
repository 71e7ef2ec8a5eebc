"""The Subscription actor: it owns every unsettled delivery, and runs no handler or decoder."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pyrsistent import pmap

from actors import messages
from actors import promise as promises
from actors.health import HealthRegistry, Readiness
from actors.model import NOWHERE, Delivery, Outgoing, ToRetry
from actors.plan import SubscriptionSpec
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Failure, Promise
from actors.stall import CHECK_EVERY, CheckProgress
from actors.subscription.control import IDLE_UNUSED, IDLE_USED, SubscriptionControl
from actors.subscription.crashes import CrashLimiter
from actors.subscription.dispatch import Dispatcher
from actors.subscription.effects import Failed, GaveUp, Republish, Sleep, Unmatched, Verdict
from actors.subscription.failure_log import FailureLog, SumUp
from actors.subscription.progress import ProgressMonitor
from actors.subscription.tracker import DeliveryState, DeliveryTracker
from actors.subscription.worker import Classifier, DeadLetterWorker
from actors.supervision import Exit, Ref, Started, Timer
from actors.supervision._actor import DurableActor, Run
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox

if TYPE_CHECKING:
    from actors.subscription.partitions import PartitionIntake
    from actors.subscription.unmatched import UnmatchedEvents

_BROKER_LAG = 0.25
_HELPER_STOP = 0.5
_MOST_CLASSIFIER_FAILURES = 3
_FROZEN = CHECK_EVERY + 1.0
"""A gap between turns that, while a call runs, means that the whole process has stood still."""
_VERIFY_AFTER = 1.0
_CHANCE = random.SystemRandom().random


class _Verify(NamedTuple):
    """A timer: see again whether crashes can be counted."""


class SubscriptionActor(DurableActor):
    """Gives each message to the delivery tracker, then carries out what that has decided.

    Each incarnation starts with a new tracker. When one ends, its Channels end too, which returns
    its deliveries to their queues; `Recovered` names the few that have no queue to return to.
    """

    hibernate_after = IDLE_UNUSED
    batched = messages.Succeeded

    def __init__(
        self,
        spec: SubscriptionSpec,
        control: SubscriptionControl,
        brokers: Mapping[str, BrokerClient],
        crash_counter: Mailbox,
        health: HealthRegistry,
    ) -> None:
        super().__init__(control.mailbox)
        self._name = spec.name
        self._control = control
        self._invoker = control.invoker
        self._brokers = brokers
        self._health = health
        self._tracker = DeliveryTracker(
            spec.name, spec.policy, control.serials, control.counters, _CHANCE
        )
        self._crashes: CrashLimiter | None = None
        if spec.crash_log is not None:
            self._crashes = CrashLimiter(
                spec, spec.crash_log, self._tracker, self.ref, crash_counter
            )
        self._failures = FailureLog(spec.name, self)
        self._dispatcher = Dispatcher(
            spec, control, self._tracker, self, self._crashes, self._failures
        )
        self._windows: dict[messages.ChannelHandle, int] = {}
        """The live Channels, each with the prefetch window that it was last given."""
        self._monitor = ProgressMonitor(
            self,
            spec,
            control,
            self._tracker,
            self._dispatcher,
            self._windows,
            self._helper_obstacle,
            health,
        )
        self._partitions: PartitionIntake | None = None
        if spec.policy.partitioned:
            from actors.subscription import partitions

            parts = control, self._tracker, self._dispatcher, self
            self._partitions = partitions.PartitionIntake(spec.policy, *parts)
        self._classifier: Classifier | None = None
        self._classifier_failures = 0
        """How often in a row the Classifier has crashed."""
        self._dead_letter_worker: DeadLetterWorker | None = None
        self._unclassified: deque[messages.Delivered] = deque()
        self._retries: dict[int, tuple[float, Timer]] = {}
        """For each delivery that waits in memory for a retry, when that is due, and its timer."""
        self._retry_order: list[tuple[float, int]] = []
        """A heap of the times in `_retries`, with their serials. Some entries may be stale."""
        self._parked_until = 0.0
        self._parked: Timer | None = None
        self._turn_began = monotonic()

    @cached_property
    def _unmatched(self) -> "UnmatchedEvents":
        from actors.subscription.unmatched import UnmatchedEvents

        given = self._name, self._control, self._tracker, self._brokers
        return UnmatchedEvents(*given, self, _CHANCE)

    def on_start(self) -> None:
        self._dispatcher.inherit_leases()
        if self._crashes is not None and self._crashes.unverified:
            self._crashes.read()
        else:
            self._health.set(self._control.key, Readiness.READY)

    def on_receive(self, message: object) -> None:
        tracker, dispatcher = self._tracker, self._dispatcher
        match message:
            case Run(acks):  # `Succeeded` messages that came in a row.
                tracker.succeeded(succeeded := [ack.serial for ack in acks])
                dispatcher.returned(succeeded)
            case messages.Delivered(deliveries):
                self._control.counters["received"] += len(deliveries)
                dispatcher.flow_control.measure(deliveries)
                if self._partitions is not None:
                    self._partitions.windows.delivered(deliveries[0].origin, len(deliveries))
                self._receive(message)
            case messages.Finished(lease, busy):
                dispatcher.finish(lease, busy)
            case messages.Classified(deliveries):
                self._unclassified.popleft()
                self._classifier_failures = 0
                origin = deliveries[0].origin
                if origin in self._windows or not origin.capabilities.redelivers:
                    self._hold(deliveries)
            case messages.PublishConfirmed(serials, failure):
                tracker.confirmed(serials, failure)
            case messages.Returned(serials, publishes):
                awaiting = tracker.returned(serials, len(publishes))
                dispatcher.returned(serials)
                self._await(publishes, lambda failure: messages.PublishConfirmed(awaiting, failure))
            case messages.Raised(serials):
                dispatcher.raised(message)
                tracker.call_ended(serials)
            case messages.Decided(publishes=publishes):
                exempt = dispatcher.not_running() if message.multiple else ()
                awaiting = tracker.decided(message, len(publishes), exempt)
                self._await(publishes, lambda failure: messages.PublishConfirmed(awaiting, failure))
            case messages.Expired(serial):
                tracker.expired(serial)
            case messages.Republished(serial, failure):
                tracker.republished(serial, failure)
            case messages.Due(serial):
                self._retries.pop(serial, None)
                tracker.due(serial)
            case messages.Overdue(lease):
                dispatcher.check(lease)
            case messages.Replayed(letters):
                self.on_receive(
                    messages.Delivered(tuple(Delivery(NOWHERE, 0, one) for one in letters))
                )
            case messages.Joined(handle):
                self._windows[handle] = handle.window
                if self._partitions is not None:
                    self._windows[handle] = self._partitions.joined(handle)
            case messages.Lost(handle, failed):
                self._lose(handle, failed)
            case messages.Recovered():
                self._recover(message)
            case Exit(ref, error):
                self._child_ended(ref, error)
            case _:
                self._receive_rare(message)

    def _receive_rare(self, message: object) -> None:
        match message:
            case CheckProgress():
                self._monitor.check()
            case SumUp():
                self._failures.sum_up()
            case messages.Notified(serial):
                self._tracker.notified(serial)
            case messages.Capped(handle, cap):
                self._monitor.caps[handle] = cap
            case messages.BrokerBehind(handle, behind):
                self._monitor.set_behind(handle, behind)
            case messages.OverPrefetch(handle):
                if window := self._windows.get(handle):
                    self._tracker.share(handle, window)
            case messages.HandOver(messages.ChannelHandle() as handle) if self._partitions:
                self._partitions.hand_over(handle)
            case messages.CountMembers():
                self._unmatched.count(message)
            case messages.MembersCounted():
                self._unmatched.counted(message)
            case messages.NoWorker(_, why):
                self._dispatcher.declined(why)
            case messages.EarlierCallEnded(serials):
                self._tracker.call_ended(serials)
            case messages.CrashesRead() if self._crashes is not None:
                self._take_counts(self._crashes, message)
            case _Verify() if self._crashes is not None:
                self._crashes.read()
            case messages.CrashCountWritten(lease):
                self._dispatcher.crash_count_written(lease)
            case messages.Wake() | Started():
                pass
            case _:
                raise TypeError(f"Subscription has no case for {message!r}")

    def on_turn(self) -> None:
        if self._control.closing and not self._tracker.draining:
            self._dispatcher.revoke_all()
            if self._crashes is not None:
                self._crashes.keep_counts()
            self._dispatcher.warn_of_held_back()
            self._tracker.drain()
            self._dispatcher.executor.drain()
        self._dispatcher.dispatch()
        if self._partitions is None:
            self._resize()
        verdicts = self._perform_effects()
        self._send_settlements()
        if self._partitions is not None:
            self._resize()
            for handle in self._partitions.handed_over():
                handle.channel.tell(messages.HandedOver())
        if verdicts:
            self._invoker.settled(verdicts, self._turn_began)
        if self._crashes is not None and self._crashes.active:
            self._crashes.after_turn()
        blocked = self._partitions is not None and self._partitions.windows.blocked
        self._monitor.update(unclassified=bool(self._unclassified), blocked=blocked)
        self._report()

    def on_stop(self) -> None:
        if self._crashes is not None:
            self._crashes.end_all()
        self._failures.sum_up()
        for helper in filter(None, (self._classifier, self._dead_letter_worker)):
            helper.stop()
            helper.join(_HELPER_STOP)
        if self._mailbox.reader is not self.ref:  # The leases are another actor's by now.
            self._dispatcher.executor.close()
        else:
            self._health.set_stuck(self._control.key, None)
            begun = self._dispatcher.close()
            self._inbound.extendleft(reversed(self._unclassified))
            self._inbound.appendleft(self._unreturnable(begun))

    def _take(self) -> list[Any]:
        before, self._turn_began = self._turn_began, monotonic()
        self._tracker.now = self._turn_began
        if self._turn_began - before > _FROZEN:  # Brokers may have dropped the connection.
            leased = (serial for one in self._control.leases.values() for serial in one.serials)
            self._tracker.ack_in_doubt.update(self._tracker.held.keys() & leased)
        self._tracker.observed = self._invoker.observed()
        if len(self._mailbox) and self._health.busy.get(self._control.key) != 0:
            self._health.set_busy(self._control.key, 0.0)
        return super()._take()

    def _receive(self, batch: messages.Delivered) -> None:
        self.hibernate_after = IDLE_USED
        # Once one batch is with the classifier, later ones follow it there to keep their order.
        if self._unclassified or self._invoker.needs_classifying(batch.deliveries):
            self._unclassified.append(batch)
            self._classify(batch)
        else:
            self._hold(batch.deliveries)

    def _hold(self, deliveries: Sequence[Delivery]) -> None:
        if self._partitions is not None:
            deliveries = self._partitions.keyed(deliveries)
        self._tracker.receive(deliveries)
        if self._crashes is not None:
            self._crashes.received(deliveries)

    def _classify(self, batch: messages.Delivered) -> None:
        if self._classifier is None:
            classifier = Classifier(self._control, self.ref)
            classifier.spawn(self.ref)
            self._classifier = classifier
        self._classifier.ref.tell(batch)

    def _child_ended(self, ref: Ref, error: BaseException | None) -> None:
        if error is not None:
            self._health.count_restart("Worker")
        if self._classifier is not None and ref is self._classifier.ref:
            self._classifier = None
            self._classifier_failures += 1
            if error is not None and self._classifier_failures > _MOST_CLASSIFIER_FAILURES:
                raise error  # So that the supervisor's budget applies.
            for batch in self._unclassified:
                self._classify(batch)
        elif self._dead_letter_worker is not None and ref is self._dead_letter_worker.ref:
            raise error or RuntimeError("The DeadLetterWorker has ended.")
        else:
            self._dispatcher.executor.exited(ref)

    def _lose(self, handle: messages.ChannelHandle, failed: bool) -> None:
        self._windows.pop(handle, None)
        self._monitor.lost(handle)
        if self._partitions is not None:
            self._partitions.lost(handle)
        self._dispatcher.revoke_all()
        if self._crashes is not None:
            self._crashes.keep_counts()
        self._tracker.lost(handle, failed=failed)
        # A timer that is left would keep the bus from being idle.
        for serial in self._retries.keys() - self._tracker.states.keys():
            self._retries.pop(serial)[1].cancel()

    def _unreturnable(self, begun: Mapping[int, Delivery]) -> messages.Recovered:
        held, states = self._tracker.held, self._tracker.states
        jobs = {
            serial: delivery
            for serial, delivery in sorted({**begun, **held}.items())
            if serial in begun or not delivery.origin.capabilities.redelivers
        }
        deadlines = {s: due for s, (due, _) in self._retries.items() if s in jobs and s in states}
        manual = {serial for serial in jobs if states.get(serial) is DeliveryState.OPEN}
        awaiting = {s for s in jobs if states.get(s) is DeliveryState.AWAITING_CONFIRMS}
        decided = awaiting | (self._tracker.notifying & jobs.keys()) | (jobs.keys() - held.keys())
        return messages.Recovered(
            tuple(jobs.items()), pmap(deadlines), frozenset(manual), frozenset(decided)
        )

    def _recover(self, recovered: messages.Recovered) -> None:
        self._tracker.recover(recovered, self._dispatcher.interrupted)
        for serial, due in recovered.retry_deadlines.items():
            self._sleep(serial, due - monotonic())

    def _sleep(self, serial: int, delay: float) -> None:
        if self._tracker.states.get(serial) is DeliveryState.SLEEPING:
            self._retries[serial] = monotonic() + delay, self.after(delay, messages.Due(serial))
            heapq.heappush(self._retry_order, (self._retries[serial][0], serial))

    def _await(
        self, publishes: Sequence[Promise], answer: Callable[[Failure | None], object]
    ) -> None:
        """Have each publish send this actor the `answer` for its outcome."""
        for publish in publishes:

            def resolved(publish: Promise = publish) -> None:
                self.ref.tell(answer(promises.failure(publish)))

            promises.when_resolved(publish, resolved)

    def _resize(self) -> None:
        control = self._control
        control.set_window(self._dispatcher.window())
        if self._partitions is None:
            windows = dict.fromkeys(self._windows, control.window if control.open else 0)
        else:
            windows = self._partitions.resized(self._windows)
        for handle, window in windows.items():
            if self._windows[handle] != window:
                self._windows[handle] = window
                handle.channel.tell(messages.Resize(handle, window))

    def _perform_effects(self) -> list[Verdict]:
        effects, verdicts = self._tracker.effects, []
        while effects:
            match effect := effects.popleft():
                case Verdict():
                    verdicts.append(effect)
                case Republish():
                    self._republish(effect)
                case Unmatched():
                    self._unmatched.decide(effect)
                case messages.Delivered():
                    self._receive(effect)
                case Sleep(serial, delay, deferred):
                    wake = partial(self._control.send, messages.Due(serial))
                    if not (deferred and self._invoker.wait_on_test_clock(delay, wake)):
                        self._sleep(serial, delay)
                case Failed():
                    self._failures.failed(*effect)
                case messages.Notify():
                    self._notify(effect)
                case GaveUp(delivery, cause, letter):
                    self._failures.gave_up(delivery, cause)
                    if letter is not None:
                        self._control.keep_dead_letter(letter)
                    self._invoker.gave_up(delivery, cause)
        return verdicts

    def _notify(self, message: messages.Notify) -> None:
        if self._dead_letter_worker is None:
            self._dead_letter_worker = DeadLetterWorker(self._control, self.ref)
            self._dead_letter_worker.spawn(self.ref)
        self._dead_letter_worker.ref.tell(message)

    def _republish(self, effect: Republish) -> None:
        broker, promise = self._brokers.get(effect.broker), Promise()
        self._await([promise], lambda failure: messages.Republished(effect.serial, failure))
        if broker is None:
            promises.resolve(promise, Failure("closed", "The connector was removed."))
            return
        if isinstance(target := effect.target, ToRetry) and target.deferred:
            back = Outgoing(target._replace(delay=0.0), effect.message, Promise())
            if self._invoker.wait_on_test_clock(target.delay, partial(broker.producer.put, back)):
                promises.resolve(promise)
                return
        broker.producer.put(Outgoing(effect.target, effect.message, promise), UNBOUNDED)
        if isinstance(effect.target, ToRetry) and not broker.in_process:
            # The retry is out of sight, but the bus is not idle before it is back.
            wait = effect.target.delay + _BROKER_LAG
            if monotonic() + wait > self._parked_until:
                self._parked_until = monotonic() + wait
                if self._parked is not None:
                    self._parked.cancel()
                self._parked = self.after(wait, messages.Wake())

    def _send_settlements(self) -> None:
        tracker = self._tracker
        if not (tracker.acks or tracker.requeues or tracker.rejects):
            return
        for handle in self._windows:
            acks = tracker.acks.get(handle, ())
            acks = [tag for tag in acks if tag] if 0 in acks else acks  # 0 was acked early.
            requeues, rejects = tracker.requeues.get(handle, ()), tracker.rejects.get(handle, ())
            if acks and self._partitions is not None:
                self._partitions.windows.settled(handle, len(acks))
            if acks or requeues or rejects:
                handle.channel.tell(messages.Settled(tuple(acks), tuple(requeues), tuple(rejects)))
        tracker.acks.clear()
        tracker.requeues.clear()
        tracker.rejects.clear()

    def _take_counts(self, crashes: CrashLimiter, answer: messages.CrashesRead) -> None:
        verifying = crashes.unverified
        crashes.take_counts(answer)
        if verifying and not crashes.unverified:
            self._health.set(self._control.key, Readiness.READY)
        elif verifying:
            self.after(_VERIFY_AFTER, _Verify())
            if answer.refusal is not None:
                why = f"max_crashes needs a place for its counts. {answer.refusal}"
                self._health.set(self._control.key, Readiness.REFUSED, why)
            else:
                why = "max_crashes cannot read its counts, as their broker or its node is away."
                self._health.set(self._control.key, Readiness.DOWN, why)

    def _helper_obstacle(self) -> str | None:
        helpers = filter(None, (self._classifier, self._dead_letter_worker))
        return next(filter(None, (helper.obstacle() for helper in helpers)), None)

    def _next_retry(self) -> float | None:
        """When the next retry is due, of those in memory and those that are parked."""
        order = self._retry_order
        while order and order[0][1] not in self._retries:
            heapq.heappop(order)
        times = [order[0][0]] if order else []
        return min(times + [self._parked_until] * (self._parked_until > monotonic()), default=None)

    def _report(self) -> None:
        """Tell the health registry when there is work next, for the sake of `wait_idle`."""
        tracker, control = self._tracker, self._control
        calling = self._dispatcher.calling or bool(self._unclassified)
        control.counters["in_flight"] = len(tracker.held)
        due, next_call = self._next_retry(), self._dispatcher.next_call()
        settling = tracker.publishing() or tracker.notifying or tracker.set_aside
        if calling or next_call == 0 or settling:
            due = 0.0
        elif tracker.draining:
            due = None
        elif next_call is not None:
            due = next_call
        elif due is None and tracker.ready:
            due = math.inf
        self._health.set_busy(control.key, due, self._mailbox)
        if tracker.draining and not calling and not tracker.awaits_confirms():
            promises.resolve(control.drained)

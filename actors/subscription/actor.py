"""The Subscription actor: it owns every unsettled delivery, and never runs the handler."""

from __future__ import annotations

import math
import random
from time import monotonic
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.channel import IDLE_UNUSED, IDLE_USED
from actors.messages import (
    WAKE,
    Decided,
    Delivered,
    Due,
    Expired,
    Finished,
    Joined,
    Lost,
    Overdue,
    PublishConfirmed,
    Raised,
    Replayed,
    Republished,
    Resize,
    Returned,
    Settled,
    Wake,
)
from actors.model import Delivery, Failure, Outgoing, ToRetry
from actors.ports import NOWHERE, UNBOUNDED, ChannelHandle
from actors.publisher.buffer import PublishBuffer
from actors.subscription.dispatch import Dispatcher
from actors.subscription.tracker import (
    DeliveryState,
    DeliveryTracker,
    GaveUp,
    Republish,
    Sleep,
    Verdict,
)
from actors.supervision import Actor, Exit, Ref, Started, Timer

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.health import HealthRegistry
    from actors.subscription.control import SubscriptionControl

_BROKER_LAG = 0.25
_CHANCE = random.SystemRandom().random


class SubscriptionActor(Actor):
    """Feeds its inputs to the delivery tracker, then performs what the delivery tracker has
    decided.
    """

    hibernate_after = IDLE_UNUSED

    def __init__(self, control: SubscriptionControl, health: HealthRegistry) -> None:
        super().__init__()
        self._control = control
        self._health = health
        self._handler = handler = control.handler
        if control.dispatcher is None:
            tracker = DeliveryTracker(
                control.name,
                control.policy,
                control.serials,
                handler.key,
                handler.identify,
                _CHANCE,
            )
            tracker.counters = control.component.counters
            control.dispatcher = Dispatcher(control, health, tracker)
        self._dispatcher = control.dispatcher
        self._tracker = control.dispatcher.tracker
        self._executor = handler.executor(control, self.ref)
        self._channels: dict[ChannelHandle, Ref] = {}
        self._windows: dict[ChannelHandle, int] = {}
        self._wakeups = control.wakeups
        self._sleeps: dict[int, Timer] = {}
        self._parked_until = 0.0
        self._parked: Timer | None = None

    def on_start(self) -> None:
        self._dispatcher.serve(self, self._executor)
        for serial, due in self._wakeups.items():
            self._sleeps[serial] = self.after(due - monotonic(), Due(serial))
        self._control.attach(self.ref)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake() | Started():
                pass
            case Due(serial):
                self._forget_sleep(serial)
                self._tracker.due(serial)
            case Overdue(lease):
                self._read_mailbox()
                self._dispatcher.look_at(lease)
            case Exit(ref, _):
                self._health.restarts["Worker"] += message.error is not None
                self._executor.exited(ref)
            case _:
                raise TypeError(f"Subscription has no case for {message!r}")

    def on_turn(self) -> None:
        began = monotonic()
        self._tracker.noting = self._handler.observed()
        self._read_mailbox()
        if self._control.closing and not self._tracker.draining:
            self._dispatcher.revoke_all()
            self._tracker.drain()
            self._executor.drain()
        self._dispatcher.deal()
        self._resize()
        verdicts = self._perform()
        self._send_settlements()
        if verdicts:
            self._handler.settled(verdicts, began)
        self._report()

    def on_stop(self) -> None:
        self._dispatcher.close()

    def _read_mailbox(self) -> None:
        if self._control.items and self._health.busy.get(self._control.key) != 0:
            self._health.report(self._control.key, 0.0, self._control)
        self._control.serve(int, self._tracker.succeeded, self._record)

    def _record(self, message: object) -> None:
        tracker, dispatcher = self._tracker, self._dispatcher
        match message:
            case Delivered(deliveries):
                self.hibernate_after = IDLE_USED
                tracker.receive(deliveries)
            case Finished(lease, busy):
                dispatcher.finish(lease, busy)
            case PublishConfirmed(serials, failure):
                tracker.confirmed(serials, failure)
            case Returned(serials, pending_publishes):
                awaiting = tracker.returned(serials, len(pending_publishes))
                self._await(pending_publishes, lambda failure: PublishConfirmed(awaiting, failure))
            case Raised(serials, cause, then):
                own_fault = dispatcher.interrupted.isdisjoint(serials)
                tracker.failed(serials, cause, then if own_fault else "requeue")
                tracker.call_ended(serials)
            case Decided():
                unstarted = dispatcher.unstarted() if message.multiple else ()
                awaiting = tracker.decided(message, len(message.promises), unstarted)
                self._await(message.promises, lambda failure: PublishConfirmed(awaiting, failure))
            case Expired(serial):
                tracker.expired(serial)
            case Republished(serial, failure):
                tracker.republished(serial, failure)
            case Replayed(messages):
                tracker.receive([Delivery(NOWHERE, 0, replayed) for replayed in messages])
            case Joined(handle, channel):
                self._channels[handle], self._windows[handle] = channel, handle.window
            case Lost(handle, failed):
                self._lose(handle, failed)

    def _lose(self, handle: ChannelHandle, failed: bool) -> None:
        self._channels.pop(handle, None)
        self._windows.pop(handle, None)
        self._dispatcher.revoke_all()
        self._tracker.lost(handle, failed=failed)
        # A timer that is left would keep the bus from being idle.
        for serial in self._sleeps.keys() - self._tracker.states.keys():
            self._forget_sleep(serial)

    def _sleep(self, serial: int, delay: float) -> None:
        if self._tracker.states.get(serial) is DeliveryState.SLEEPING:
            self._wakeups[serial] = monotonic() + delay
            self._sleeps[serial] = self.after(delay, Due(serial))

    def _forget_sleep(self, serial: int) -> None:
        self._wakeups.pop(serial, None)
        if (timer := self._sleeps.pop(serial, None)) is not None:
            timer.cancel()

    def _await(
        self,
        pending_publishes: Sequence[promises.Promise],
        answer: Callable[[Failure | None], object],
    ) -> None:
        post = self._control.post
        for pending_publish in pending_publishes:

            def resolved(pending_publish: promises.Promise = pending_publish) -> None:
                outcome = promises.outcome(pending_publish)
                post(answer(outcome if isinstance(outcome, Failure) else None))

            promises.when_resolved(pending_publish, resolved)

    def _resize(self) -> None:
        control = self._control
        control.window = self._dispatcher.flow_control.window(
            control.workers, len(self._tracker.states)
        )
        window = control.window if control.open else 0
        for handle, channel in self._channels.items():
            if self._windows[handle] != window:
                self._windows[handle] = window
                handle.moving.append(None)
                channel.tell(Resize(handle, window))

    def _perform(self) -> list[Verdict]:
        effects, verdicts = self._tracker.effects, []
        while effects:  # One by one, so that a crash leaves the rest for the next actor.
            match effect := effects.popleft():
                case Verdict():
                    verdicts.append(effect)
                case Republish():
                    self._publish(effect)
                case Sleep(serial, delay):
                    self._sleep(serial, delay)
                case GaveUp(delivery, cause, letter):
                    if letter is not None:
                        letters = self._control.letters
                        self._control.component.counters["dropped_letters"] += (
                            len(letters) == letters.maxlen
                        )
                        letters.append(letter)
                    self._handler.gave_up(delivery, cause)
        return verdicts

    def _publish(self, copy: Republish) -> None:
        promise = promises.Promise()
        self._await([promise], lambda failure: Republished(copy.serial, failure))
        copy.producer.put(Outgoing(copy.target, copy.message, promise), UNBOUNDED)
        if isinstance(copy.target, ToRetry) and isinstance(copy.producer, PublishBuffer):
            # The retry is out of sight, but the bus is not idle before it is back.
            wait = copy.target.delay + _BROKER_LAG
            if monotonic() + wait > self._parked_until:
                self._parked_until = monotonic() + wait
                if self._parked is not None:
                    self._parked.cancel()
                self._parked = self.after(wait, WAKE)

    def _send_settlements(self) -> None:
        tracker = self._tracker
        if not (tracker.acks or tracker.requeues or tracker.rejects):
            return
        for handle, channel in self._channels.items():
            acks = tracker.acks.get(handle, ())
            acks = [tag for tag in acks if tag] if 0 in acks else acks  # 0 was acked before.
            requeues, rejects = tracker.requeues.get(handle, ()), tracker.rejects.get(handle, ())
            if acks or requeues or rejects:
                handle.moving.append(None)
                channel.tell(Settled(tuple(acks), tuple(requeues), tuple(rejects)))
        tracker.acks.clear()
        tracker.requeues.clear()
        tracker.rejects.clear()

    def _report(self) -> None:
        tracker, control = self._tracker, self._control
        control.component.counters["in_flight"] = len(tracker.held)
        calling = self._dispatcher.calling
        due: float | None = None
        if calling or (tracker.ready and control.open) or tracker.in_flight():
            due = 0.0
        elif tracker.draining:
            due = None
        elif (wait := self._until_timer()) is not None:
            due = monotonic() + wait
        elif tracker.ready:
            due = math.inf
        self._health.report(control.key, due, control)
        if tracker.draining and not calling and not tracker.awaits_safety():
            promises.resolve(control.drained)

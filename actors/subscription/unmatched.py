"""Decides what becomes of a group's event that matches none of this member's patterns.

In a rolling deploy another member may have the pattern, so the event goes back to the queue with a
growing delay. It is a dead letter if this member is alone, or if nobody takes it in ten minutes.

It goes back as a copy, like a parked retry: a requeue would come straight back, and would count
towards a quorum queue's delivery limit. The copy carries its times in a header, so that they
outlast any one member. In a partitioned group a copy would only come back to its partition, so the
event waits with its owner, until a hand-over takes it to another.
"""

import logging
import math
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from actors.headers import HANDED_BACK, moment
from actors.messages import ChannelHandle, CountMembers, Delivered, MembersCounted
from actors.model import EMPTY, Delivery, Origin, ToRetry
from actors.ports import BrokerClient
from actors.subscription.control import SubscriptionControl
from actors.subscription.effects import Republish, Unmatched
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Actor
from actors.supervision._clock import monotonic

log = logging.getLogger("eventbus")

GIVE_UP_AFTER = 600.0
_STEPS = (0.25, 1.0, 4.0, 16.0)
"""An event waits for the longest of these that is at most a quarter of its time so far."""
_LONGEST_IN_MEMORY = 4.0
_ALONE_AFTER = 1.5
"""For how many seconds counts must find no other member before this one is taken to be alone.

A member binds its patterns before it consumes, so one count that misses it proves nothing.
"""
_COUNT_EVERY = 0.5
_TOPICS = 4096
_NEW_DEPLOY_AFTER = 60.0
_WARN_AFTER, _WARN_EVERY = 4.0, 600.0


class HandedBackDelivery(Delivery, frozen=True):
    """A delivery that members have handed back, with the first and last times that one did."""

    first: float = 0.0
    last: float = 0.0


def without_hand_back_headers(batch: Delivered) -> Delivered:
    """Move the times out of the headers, where handlers would see them and copies keep them."""
    return Delivered(tuple(map(_without_header, batch.deliveries)))


def _without_header(delivery: Delivery) -> Delivery:
    message = delivery.message
    if HANDED_BACK not in message.headers:
        return delivery
    now, (first, _, last) = time.time(), str(message.headers[HANDED_BACK]).partition(" ")
    message = message._replace(headers=message.headers.remove(HANDED_BACK) or EMPTY)
    fields = msgspec.structs.asdict(delivery._replace(message=message))
    for name, text in (("first", first), ("last", last)):
        fields[name] = min(moment(text) or now, now)  # Another member's clock may be ahead.
    return HandedBackDelivery(**fields)


@dataclass
class _Membership:
    """What is known of the other members on one channel's queue. Times are monotonic."""

    asked_for: list[Unmatched] = field(default_factory=list)
    """The events that came before the running count began. Empty only if no count runs."""
    later: list[Unmatched] = field(default_factory=list)
    counted_at: float = -math.inf
    alone_since: float | None = None
    """Since when counts have found no other member. None if the last count found one."""
    parks: bool = True


class UnmatchedEvents:
    """Takes the `Unmatched` effects of one subscription, on its actor's thread."""

    def __init__(
        self,
        name: str,
        control: SubscriptionControl,
        tracker: DeliveryTracker,
        brokers: Mapping[str, BrokerClient],
        actor: Actor,
        chance: Callable[[], float],
    ) -> None:
        self._name = name
        self._control = control
        self._tracker = tracker
        self._brokers = brokers
        self._actor = actor
        self._chance = chance
        self._channels: dict[ChannelHandle, _Membership] = {}
        self._warned_at = -math.inf
        self._seen: dict[str, tuple[float, float]] = {}
        """In a partitioned group, when each topic with no pattern here came first and last."""

    def decide(self, event: Unmatched) -> None:
        """Hand an event back or give it up, now or once the members are counted."""
        if event.serial not in self._tracker.set_aside:
            return
        delivery = self._tracker.held[event.serial]
        if not self._control.invoker.lacks_pattern(delivery):
            self._tracker.give_up_unmatched(event)
        elif not self._can_move(delivery.origin) or _age(delivery) >= GIVE_UP_AFTER:
            self._give_up(event)
        elif delivery.origin.queue is not None and delivery.origin.queue.partitions is not None:
            self._await_hand_over(event, delivery)
        elif event.refused is not None and not event.refused.delay:
            error = f"{event.cause.error} The broker refused the copy for the other members."
            self._give_up(event._replace(cause=event.cause._replace(error=error)))
        else:
            handle = delivery.origin
            assert isinstance(handle, ChannelHandle)
            members = self._members_at(handle)
            members.parks &= event.refused is None
            if members.alone_since is None and monotonic() - members.counted_at < _COUNT_EVERY:
                self._hand_back(event, members)
            elif members.asked_for:
                members.later.append(event)
            else:
                members.asked_for.append(event)
                self.count(CountMembers(handle))

    def count(self, question: CountMembers) -> None:
        """Have the members counted, for the events that wait now."""
        if (members := self._channels.get(question.handle)) is not None:
            members.asked_for += members.later
            members.later = []
            question.handle.channel.tell(question)

    def counted(self, answer: MembersCounted) -> None:
        """Decide for the events that waited for a count."""
        if (members := self._channels.get(answer.handle)) is None:
            return
        now, question = monotonic(), CountMembers(answer.handle)
        if answer.others:
            members.alone_since = None
        elif members.alone_since is None or (
            members.counted_at - members.alone_since >= _ALONE_AFTER
            and now - members.counted_at > _ALONE_AFTER
        ):
            members.alone_since = now  # The first such count, or the earlier ones are too old.
        members.counted_at = now
        if members.alone_since is not None and now - members.alone_since < _ALONE_AFTER:
            self._actor.after(_COUNT_EVERY, question)
            return
        events, members.asked_for, members.later = members.asked_for, members.later, []
        for event in (one for one in events if one.serial in self._tracker.set_aside):
            if answer.others:
                self._hand_back(event, members)
            else:
                self._give_up(event)
        if members.asked_for:
            self.count(question)

    def _members_at(self, handle: ChannelHandle) -> _Membership:
        if handle not in self._channels:
            live = {one: known for one, known in self._channels.items() if one.channel.is_alive()}
            self._channels = {**live, handle: _Membership()}
        return self._channels[handle]

    def _can_move(self, origin: Origin) -> bool:
        """Whether a copy could reach a member with other patterns.

        The members in one bus must agree on theirs. A broker that takes nothing back, as on MQTT,
        keeps a queue for each member.
        """
        broker = self._brokers.get(origin.broker)
        return broker is not None and broker.transport.features.requeue and not broker.in_process

    def _await_hand_over(self, event: Unmatched, delivery: Delivery) -> None:
        """Keep an event until its partition moves to another member, or give it up in the end.

        The time is counted for each topic, or every event behind this one would block its key for
        just as long.
        """
        seen, view, now = self._seen, self._control.members, monotonic()
        topic = delivery.message.topic if len(seen) < _TOPICS else ""
        first, last = seen.get(topic, (now, now))
        age = now - first if now - last < _NEW_DEPLOY_AFTER else 0.0
        seen[topic] = now - age, now
        alone = view is not None and len(view.members) == 1
        if age >= (_ALONE_AFTER if alone else GIVE_UP_AFTER):
            self._give_up(event)
            return
        if age >= _WARN_AFTER:
            self._warn(delivery)
        self._tracker.keep_unmatched(event, min(_step(age), _LONGEST_IN_MEMORY))

    def _hand_back(self, event: Unmatched, members: _Membership) -> None:
        delivery, now = self._tracker.held[event.serial], time.time()
        origin, message, age = delivery.origin, delivery.message, _age(delivery)
        assert origin.queue is not None
        if age >= _WARN_AFTER:
            self._warn(delivery)
        step = _step(age)
        # Without jitter, members that are dealt events in turn could get the same ones each time.
        delay, wait = step * (1 - self._chance() / 5), 0.0
        target = ToRetry(origin.queue, delay, step)
        # A retry that is parked in this bus's store would come back to this member alone.
        can_park = origin.capabilities.retry_store == (origin.broker, origin.queue)
        if not (members.parks and can_park and origin.capabilities.parking):
            # It waits here, and then joins the end of the queue, with nothing declared for it.
            target = ToRetry(origin.queue._replace(owned=False), 0.0, None)
            # Its time in the queue counts, so that a small window cannot build up a backlog.
            if isinstance(delivery, HandedBackDelivery):
                wait = max(delivery.last + min(delay, _LONGEST_IN_MEMORY) - now, 0.0)
        headers = message.headers.set(HANDED_BACK, f"{now - age:.3f} {now + wait:.3f}")
        copy = message._replace(headers=headers, attempt=message.attempt or 1, persist=True)
        effect = Republish(event.serial, origin.broker, target, copy, event.cause)
        self._tracker.hand_back(effect, wait)

    def _give_up(self, event: Unmatched) -> None:
        self._warn(self._tracker.held[event.serial])
        self._tracker.give_up_unmatched(event)

    def _warn(self, delivery: Delivery) -> None:
        if monotonic() - self._warned_at < _WARN_EVERY:
            return
        self._warned_at = monotonic()
        queue = delivery.origin.queue
        assert queue is not None
        log.warning(
            "Subscription %r gets events that match none of its patterns, such as one on %r: its "
            "group still collects a pattern that this member lacks. If no member needs that "
            "pattern any more, drop it with `eventbus unbind %s PATTERN` or "
            "bus.unbind(%r, PATTERN).",
            *(self._name, delivery.message.topic, shlex.quote(queue.name), queue.name),
        )


def _step(age: float) -> float:
    return max(one for one in _STEPS if one <= max(age / 4, _STEPS[0]))


def _age(delivery: Delivery) -> float:
    """For how many seconds members have been handing an event back."""
    return max(time.time() - delivery.first, 0.0) if type(delivery) is HandedBackDelivery else 0.0

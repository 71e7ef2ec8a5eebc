"""The delivery tracker: a state machine that decides what becomes of each delivery.

state              input                      next               effect
(new)              delivered                  Queued
(new)              a copy of another          (settled)          ack, once the other is settled
(new)              unreadable, key failed     as for "failed for the last time"
(new)              a redelivery               as after the outcome that it had on a lost channel
Queued             leased to a worker         Running
Running            taken back, not begun      Queued
Running            returned                   (settled)          ack
Running            returned, has published    Awaiting confirms
Running            returned, settle="manual"  Open
Running            undecodable                as for "failed for the last time"
Running            unmatched, in a group      Sleeping           `unmatched.py` decides
Running            ttl ran out                (settled)          ack
Running, Open      ack()                      as for "returned", with settle="auto"
Running, Open      nack(), or interrupted     (settled)          requeue; or Queued, in memory
Running, Open      reject()                   as for "failed for the last time"
Running, Open      failed, may retry          Sleeping           start the timer
Running, Open      failed, long retry         Republishing       publish the retry
Running, Open      deferred                   as for a retry, but with the same attempt
Running, Open      failed for the last time   Republishing       publish the dead letter
Running, Open      the same, other target     (settled)          keep the letter, or reject it
Running, Open      the same, a dead letter    Sleeping           start the timer
Running            failed, breaker is open    Queued
Awaiting confirms  all are confirmed          (settled)          ack
Awaiting confirms  one is refused             as for "failed"
Republishing       confirmed                  (settled)          ack
Republishing       refused                    Sleeping           start the timer
Notifying          on_dead has returned       (settled)          ack, or reject
Sleeping           due                        Queued             or publish a refused letter again
Queued, Sleeping   draining, withdrawn        (settled)          requeue
Queued             other members are idle     (settled)          requeue, if it is past the window
Queued, Sleeping,
Open               channel lost               (forgotten)        the broker delivers it again
any other          channel lost               the same, orphaned its redelivery takes its outcome

While draining, for an orphan, and on a channel that is withdrawn for a hand-over, what would be
Queued or Sleeping goes back to its queue instead.
The channel's `dead_letter_target` says whether a dead letter is published to the retry store, or
has another target: memory, or the queue's owner. With `on_dead`, an event whose letter is kept is
Notifying before it is settled.
A transient queue delivers nothing again, so losing its channel changes no state.

Each attempt has a serial, and is held from its arrival until it is settled, or renumbered for
another attempt. What is said about a serial once its fate is decided is ignored: that is how the
first settlement wins.
"""

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter
from typing import Literal

from actors.headers import as_dead
from actors.messages import Decided, Delivered, Notify, Recovered
from actors.model import DeadLetterCause, Delivery, Job, Message, Origin, ToDead, ToRetry
from actors.plan import Policy
from actors.promise import Failure
from actors.subscription.dedup import Deduplicator, identity_of
from actors.subscription.effects import (
    Effect,
    Failed,
    GaveUp,
    Kind,
    Republish,
    Sleep,
    Unmatched,
    Verdict,
)
from actors.subscription.ordering import DoublyKeyedQueues, KeyedQueues
from actors.subscription.redelivery import EarlierOutcome, OutcomeMemory
from actors.subscription.retry import Delay, delay_after_failure, parking_place

MOST_SLEEPERS, MOST_SLEEPING_BYTES = 10_000, 32 << 20
"""How many transient retries may wait in memory without holding credit, and their size."""
REPUBLISH_AFTER = 5.0
"""How long to wait before publishing again a dead letter that was refused."""
REVISIT_AFTER = 30.0
"""How long a dead letter waits for another call, after its own handler has failed."""

_ORIGIN = attrgetter("origin")


class DeliveryState(enum.Enum):
    """The state of a held delivery. A delivery with no state is Queued or Running, as most are."""

    OPEN = enum.auto()
    """The delivery's call has returned, and it waits to be settled by hand."""
    AWAITING_CONFIRMS = enum.auto()
    """The delivery will be acked when what its handler published is safe."""
    REPUBLISHING = enum.auto()
    """The delivery will be acked when its retry or dead letter is safe."""
    NOTIFYING = enum.auto()
    """The delivery is a dead letter, and will be settled when `on_dead` has returned."""
    SLEEPING = enum.auto()
    """The delivery waits for its next attempt."""


class DeliveryTracker:
    """Tracks the deliveries of one subscription. It has no thread, clock or socket.

    Its inputs are methods. Its outputs gather in `ready`, `acks`, `requeues`, `rejects` and
    `effects`, which the Subscription actor empties.
    """

    def __init__(
        self,
        name: str,
        policy: Policy,
        serials: Iterator[int],
        counters: Counter[str],
        chance: Callable[[], float],
    ) -> None:
        self.ready: deque[Job] = deque()
        self.held: dict[int, Delivery] = {}
        self.states: dict[int, DeliveryState] = {}
        self.acks: defaultdict[Origin, list[int]] = defaultdict(list)
        self.requeues: defaultdict[Origin, list[int]] = defaultdict(list)
        self.rejects: defaultdict[Origin, list[int]] = defaultdict(list)
        self.effects: deque[Effect] = deque()
        self.counters = counters
        self.observed = False
        """Whether to give a `Verdict` for each settlement."""
        self.draining = False
        self.now = 0.0
        """The time on `time.monotonic`, which the actor sets."""
        self.progress = 0
        """Rises when an event is settled; without keys, also when an attempt has an outcome."""
        self.no_room: str | None = None
        """Why a handler could not publish, if nothing has succeeded since."""
        self.last_tags: dict[Origin, int] = {}
        self.ack_in_doubt: set[int] = set()
        """Held events whose ack may well be lost, so that a success is worth remembering."""
        self.notifying: set[int] = set()
        self.set_aside: set[int] = set()
        """The Sleeping events that have no timer, and wait for the answer to an `Unmatched`."""
        self.withdrawn: set[Origin] = set()
        """The channels whose partitions are being handed over."""
        self.keys = (DoublyKeyedQueues if policy.doubly_keyed else KeyedQueues)(self.ready.append)
        self._name = name
        self._policy = policy
        self._serials = serials
        self._chance = chance
        self._outcomes = OutcomeMemory()
        self._repeated_keys: set[int] = set()
        """The hashes of the keys for which an event is handled again, after a lost channel."""
        self._deduplicator = Deduplicator(remember=policy.dedupe)
        self._publishes: dict[int, int] = {}
        """For each serial, how many of its handler's publishes are not yet confirmed."""
        self._republishes: dict[int, Republish] = {}
        self._refusals: dict[int, str] = {}
        """By serial, why a broker has refused the event's dead letter."""
        self._deferred: set[int] = set()
        """The serials whose wait costs no attempt."""
        self._sleeping_sizes: dict[int, int] = {}
        """The size of each retry that holds no credit, from its first wait until it is settled."""
        self._sleeping_bytes = 0
        self._orphans: set[int] = set()
        """Held events whose channel has ended, and which the broker will send again."""

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Hold new deliveries, in order."""
        if deliveries:
            self.last_tags[deliveries[-1].origin] = deliveries[-1].tag
        policy = self._policy
        # The keys of partitions are text, whose comparison cannot raise.
        own_keys = policy.doubly_keyed or (policy.keyed and not policy.partitioned)
        ending = self.draining or self.withdrawn
        unusual = bool(own_keys or policy.dedupe or self._orphans or ending)
        if (
            deliveries
            and not unusual
            and (self._outcomes or policy.keyed or deliveries[0].origin.holds_dead_letters)
        ):
            unusual = any(one.redelivered or one.message.attempt for one in deliveries)
        if unusual or [delivery for delivery in deliveries if delivery.cause]:
            for delivery in deliveries:
                self._admit(delivery)
        else:
            jobs = list(zip(self._serials, deliveries))  # noqa: B905 (the serials never end)
            self.held.update(jobs)
            self.keys.add_all(jobs) if policy.keyed else self.ready.extend(jobs)

    def available(self) -> int:
        """How many events `take` could give. A batch may hold several events of one key."""
        ready, policy = len(self.ready), self._policy
        fills = policy.keyed and policy.batch is not None and ready < policy.batch
        return ready + self.keys.followers(self.ready) if fills else ready

    def take(self, count: int) -> list[Job]:
        """Take the next events, for a worker."""
        jobs = list(map(deque.popleft, repeat(self.ready, min(count, len(self.ready)))))
        if self._policy.keyed:
            if self._policy.batch is not None:
                jobs = self.keys.fill(jobs, count)
            self.keys.called(jobs)
        return jobs

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Queue again jobs that were taken for a worker, and whose calls have not started."""
        for job in reversed(jobs):
            serial = job[0]
            self.keys.returned(serial)
            if self._goes_back(serial):
                self._release(serial)
            elif serial in self.held and not self.keys.put_back(job):
                self.ready.appendleft(job)

    def share(self, origin: Origin, window: int) -> None:
        """Requeue for other members the newest ready events that are past a channel's window."""
        capabilities = origin.capabilities
        if self._policy.keyed or not (capabilities.redelivers and capabilities.requeue):
            return
        surplus = sum(one.origin == origin for one in self.held.values()) - window
        spare = [
            serial
            for serial, one in reversed(self.ready)
            if one.origin == origin
            and not (one.message.attempt or (one.redelivered and capabilities.counts_returns))
        ]
        self._release_all(set(spare[: max(surplus, 0)]))

    def succeeded(self, serials: Sequence[int]) -> None:
        """Record calls that have returned, and whose publishes are all safe."""
        special = self._policy.manual or self.ack_in_doubt or (self._policy.keyed and self.states)
        tracked = self._deduplicator.owners or self._orphans or self._sleeping_sizes
        if special or tracked or self._publishes:
            self.returned(serials, 0)
            return
        if self._policy.keyed:
            self.keys.finished(serials)
        if self.states or self.observed:
            serials = self._undecided(serials)
            self._report("ack", serials)
        done = list(filter(None, map(self.held.pop, serials, repeat(None))))
        self.counters["acked"] += len(done)
        self.progress += len(done)
        self._progressed()
        for origin, alike in groupby(done, _ORIGIN):
            self.acks[origin] += [delivery.tag for delivery in alike]

    def returned(self, serials: Sequence[int], publishes: int) -> tuple[int, ...]:
        """Record a call that has returned while `publishes` of its publishes are unconfirmed.

        Returns the serials that wait for those. Pass them to `confirmed`, once for each publish.
        """
        awaiting = self._await_publishes(serials, publishes)
        self._progressed()
        if self._policy.manual:
            self.states.update(dict.fromkeys(self._undecided(serials), DeliveryState.OPEN))
        else:
            self._ack(self._undecided(serials), "ack")
        self.call_ended(serials)
        return awaiting

    def call_ended(self, serials: Iterable[int]) -> None:
        """Record that no call for these serials runs any more, which may free their keys."""
        if self._policy.keyed:
            for serial in self.keys.holders_among(serials):
                self.keys.returned(serial)

    def failed(
        self,
        serials: Iterable[int],
        cause: DeadLetterCause,
        then: Literal["retry", "give_up", "requeue", "no_room"],
    ) -> None:
        """Record a failed attempt, whose call may still run. `then` is as in `Raised`."""
        for serial in self._undecided(serials):
            if then in ("requeue", "no_room"):
                if then == "no_room":
                    self.no_room = cause.error
                if cause.caught is not None:
                    self.effects.append(Failed(self.held[serial], cause, None))
                self._report("nack", [serial], requeue=True)
                self._requeue(serial)
            elif not self._set_aside(Unmatched(serial, cause)):
                self._fail(serial, cause, retry=then == "retry")

    def hand_back(self, effect: Republish, delay: float) -> None:
        """Answer an `Unmatched`: after a delay, a copy takes the event's place."""
        self.set_aside.remove(effect.serial)
        self._republishes[effect.serial] = effect
        self._report("nack", [effect.serial], requeue=True)
        self._sleep(effect.serial, delay) if delay else self._republish(effect)

    def keep_unmatched(self, event: Unmatched, delay: float) -> None:
        """Answer an `Unmatched`: the event keeps its place, and is tried again at no cost."""
        self.set_aside.remove(event.serial)
        self._deferred.add(event.serial)
        self._report("nack", [event.serial], requeue=True)
        self._sleep(event.serial, delay)

    def give_up_unmatched(self, event: Unmatched) -> None:
        """Answer an `Unmatched`: the event is a dead letter."""
        self.set_aside.remove(event.serial)
        if self.held[event.serial].key_failure:  # It was never leased.
            self._give_up(event.serial, event.cause)
        else:
            self._fail(event.serial, event.cause, retry=False)

    def deferred(self, serials: Iterable[int], delay: float) -> None:
        """Have events come again after a delay, as their handler has asked."""
        for serial in self._undecided(serials):
            self._publishes.pop(serial, None)
            self._deferred.add(serial)
            self.counters["deferred"] += 1
            self._progressed()
            self._report("nack", [serial], requeue=True)
            self._wait(serial, Delay(delay))

    def hold_back(self, serial: int, cause: DeadLetterCause) -> int | None:
        """Fail an attempt at no cost. Returns the event's new serial, if it is Queued again."""
        if not self._undecided([serial]):
            return None
        self.counters.update(("failed", "requeued"))
        self.effects.append(Failed(self.held[serial], cause, None))
        self._report("nack", [serial], requeue=True)
        if self._goes_back(serial):
            self._release(serial)
            return None
        return self._repeat(serial, self.held[serial]._replace(redelivered=True))

    def is_decided(self, serials: Iterable[int]) -> bool:
        """Whether it is too late for a call's outcome to change what becomes of these events."""
        return not self._undecided(serials)

    def expired(self, serial: int) -> None:
        """Ack an event whose ttl has run out, with no call."""
        if self._undecided([serial]):
            self.counters["dropped_expired"] += 1
            self._settle(serial, self.acks)
        self.call_ended([serial])

    def decided(
        self, decision: Decided, publishes: int, exempt: Collection[int]
    ) -> tuple[int, ...]:
        """Settle by hand. A decision with `multiple` leaves alone the leased serials in `exempt`.

        `publishes` and the result are as for `returned`.
        """
        serials = self._undecided([decision.serial])
        self._progressed()
        if serials and decision.multiple:
            unseen = {*exempt, *(job[0] for job in self.ready), *self.keys.waiting()}
            earlier = (s for s in self.held if s <= decision.serial and s not in unseen)
            serials = self._undecided(earlier)
        if decision.verb == "duplicate":
            self._report("ack", serials)
            self.counters["duplicates"] += len(serials)
            for serial in serials:
                self._settle(serial, self.acks)
            return ()
        if decision.verb == "ack":
            awaiting = self._await_publishes(serials, publishes)
            self._ack(serials, "ackAll" if decision.multiple else "ack")
            return awaiting
        kind: Kind = "nackAll" if decision.multiple else decision.verb
        self._report(kind, serials, requeue=decision.requeue)
        for serial in serials:
            if decision.requeue:
                self._requeue(serial)
            else:
                self._give_up(serial, DeadLetterCause("rejected", decision.reason))
        return ()

    def confirmed(self, serials: Sequence[int], failure: Failure | None) -> None:
        """Record the outcome of one of the publishes that these events wait for."""
        for serial in serials:
            if serial not in self._publishes:
                continue
            self._publishes[serial] -= 1
            if failure is not None:
                self._fail(serial, DeadLetterCause(self._policy.refusal, failure.text), retry=True)
            elif not self._publishes[serial]:
                del self._publishes[serial]
                if self.states.get(serial) is DeliveryState.AWAITING_CONFIRMS:
                    self._ack([serial], "ack")

    def republished(self, serial: int, failure: Failure | None) -> None:
        """Record the outcome of a `Republish`. Until its copy is safe, the original is unacked."""
        if (effect := self._republishes.get(serial)) is None:
            return
        copied = isinstance(effect.target, ToRetry) or self.held[serial].origin.holds_dead_letters
        if failure is None and copied:
            if effect.unmatched is not None:
                self.counters["requeued"] += 1
            self._settle(serial, self.acks)
        elif failure is None:
            self._letter_kept(serial, effect.message)
        elif self._goes_back(serial):
            self._release(serial)
        elif isinstance(effect.target, ToRetry):
            del self._republishes[serial]
            if effect.unmatched is None:
                self._sleep(serial, effect.target.delay)
            else:
                self._set_aside(Unmatched(serial, effect.unmatched, effect.target))
        elif self.held[serial].origin.holds_dead_letters:  # Its copy was refused.
            self._repeat(serial, self.held[serial])
        else:
            self._refusals[serial] = failure.text
            self._sleep(serial, REPUBLISH_AFTER)

    def notified(self, serial: int) -> None:
        """Settle a dead letter whose `Notify` is done."""
        if serial in self.notifying:
            self._settle_dead(serial)

    def due(self, serial: int) -> None:
        """Go on with an event whose `Sleep` is over."""
        if self.states.get(serial) is not DeliveryState.SLEEPING:
            return
        if serial in self._republishes:
            self._republish(self._republishes[serial])
        else:
            delivery = self.held[serial]._replace(message=self._next_attempt(serial))
            if delivery.key_failure:  # Its key must be looked for again.
                self._erase(serial)
                self.effects.append(Delivered((delivery,)))
                self._free_key_and_copies(serial)
            else:
                self._repeat(serial, delivery)

    def lost(self, origin: Origin, *, failed: bool) -> None:
        """Record the end of a channel. First put back the jobs that workers have not started."""
        idle = self._idle()
        mine = [serial for serial, delivery in self.held.items() if delivery.origin == origin]
        seen = self._undecided(serial for serial in mine if serial not in idle)
        if origin.capabilities.redelivers or self.draining:
            self._report("channelError" if failed else "channelClose", seen)
        self.last_tags.pop(origin, None)
        self.withdrawn.discard(origin)
        if not origin.capabilities.redelivers:
            return
        self._outcomes.lost(origin, {self.held[serial].tag for serial in mine}, self.now)
        self._repeated_keys.clear()
        self._deduplicator.remove(lambda copy: copy.origin == origin)
        self._orphans.update(mine)
        for serial in mine:
            # With a copy from another broker, an event keeps its place in the queue of its key.
            if (copy := self._deduplicator.take_copy(serial)) is not None:
                self._adopt(serial, copy)
        orphans = self._orphans.intersection(mine)
        self._release_all(
            {s for s in orphans if s in idle or self.states.get(s) is DeliveryState.OPEN}
        )
        for serial in self._orphans.intersection(mine):
            self._deduplicator.claim(serial, identity_of(self.held[serial]))

    def drain(self) -> None:
        """Give back all that has not started, and from now on whatever would have to wait."""
        self.draining = True
        for copy in self._deduplicator.remove(lambda _: True):
            self._return_to_broker(copy)
        self._release_all(self._idle())

    def withdraw(self, origin: Origin) -> None:
        """As `drain`, for one channel. First put back the jobs that workers have not started."""
        self.withdrawn.add(origin)
        self._release_all({s for s in self._idle() if self.held[s].origin == origin})

    def recover(self, recovered: Recovered, begun: Collection[int]) -> None:
        """Hold what an earlier actor could not give back. `begun` are still with its workers."""
        self.held.update(recovered.jobs)
        self.states.update(dict.fromkeys(recovered.open, DeliveryState.OPEN))
        self.states.update(dict.fromkeys(recovered.retry_deadlines, DeliveryState.SLEEPING))
        queued = []
        for serial, delivery in recovered.jobs:
            if serial not in begun and serial not in self.states:
                queued.append((serial, delivery))
            elif self._policy.keyed:
                self.keys.occupy(serial, delivery.key, calling=serial in begun)
        # A later attempt has a higher serial than the events behind it, and must stay ahead.
        queued.sort(key=lambda job: not (job[1].message.attempt > 1 or job[1].redelivered))
        for job in queued:
            self._enqueue(*job)
        for serial in recovered.decided:
            self._erase(serial)
            self.keys.settled(serial)
        for origin in {delivery.origin for delivery in self.held.values()}:
            self.lost(origin, failed=False)

    def awaits_confirms(self) -> bool:
        """Whether a drain must wait: for `on_dead`, or for a publish whose ack a queue needs."""
        return bool(self.notifying) or any(
            state in (DeliveryState.AWAITING_CONFIRMS, DeliveryState.REPUBLISHING)
            and serial not in self._orphans
            and self.held[serial].origin.capabilities.redelivers
            for serial, state in self.states.items()
        )

    def publishing(self) -> bool:
        """Whether any delivery waits for a publish to be confirmed."""
        return bool(self._publishes) or any(
            self.states[s] is DeliveryState.REPUBLISHING for s in self._republishes
        )

    def refusal(self) -> str | None:
        """Why the oldest dead letter that cannot be published was refused."""
        return next(iter(self._refusals.values()), None)

    def _progressed(self) -> None:
        self.progress += not self._policy.keyed  # A key that keeps failing stays blocked.
        self.no_room = None

    def _goes_back(self, serial: int) -> bool:
        """Whether an event that would have to wait here returns to its queue instead."""
        if self.draining or serial in self._orphans:
            return True
        delivery = self.held.get(serial) if self.withdrawn else None
        return delivery is not None and delivery.origin in self.withdrawn

    def _admit(self, delivery: Delivery) -> None:
        """Hold a delivery, unless it is a copy or a redelivery of one that is held or was."""
        withdrawn = self.withdrawn and delivery.origin in self.withdrawn
        if withdrawn or (self.draining and delivery.cause is None):
            self._return_to_broker(delivery)
            return
        original = self._policy.dedupe and not delivery.message.attempt
        identity = identity_of(delivery) if original or self._orphans else None
        owner = self._deduplicator.owners.get(identity)
        # If earlier events of its key have come again, it must be handled again after them.
        if owner in self._orphans and (
            original or (delivery.redelivered and not self.keys.has_waiting(owner))
        ):
            self._adopt(owner, delivery)
        elif original and owner is not None:
            self._deduplicator.wait(identity, delivery)
        elif original and identity in self._deduplicator.seen:
            self._settle_copies([delivery])
        else:
            serial = next(self._serials)
            self.held[serial] = delivery
            if original:
                self._deduplicator.claim(serial, identity)
            if delivery.redelivered or (self._outcomes and delivery.message.attempt):
                self._resume(serial, delivery)
            else:
                self._enqueue(serial, delivery)

    def _resume(self, serial: int, delivery: Delivery) -> None:
        """Go on from the outcome that a delivery had on a channel that was lost, if it had one."""
        outcome = self._outcomes.recall(delivery, self.now) if self._outcomes else None
        if self._policy.keyed and delivery.redelivered:
            # Once an event of a key is handled again, so are the later ones: the newest comes last.
            key_hash = self.keys.hash(delivery.key)
            if outcome is None or not outcome.succeeded:
                self._repeated_keys.add(key_hash)
            elif key_hash in self._repeated_keys:
                outcome = None
            if delivery.message.id is not None:
                self.ack_in_doubt.add(serial)
        origin = delivery.origin
        counted = origin.holds_dead_letters and origin.capabilities.counts_returns
        if counted and origin.queue and not (self._policy.keyed or (outcome and outcome.succeeded)):
            # A broker's policy may drop a letter that has come back often. A copy starts anew.
            self._republish(
                Republish(serial, origin.broker, ToDead(origin.queue), delivery.message)
            )
        elif outcome is None:
            self._enqueue(serial, delivery)
        elif outcome.succeeded:
            self.counters["duplicates"] += 1
            self._settle(serial, self.acks)
        else:
            delivery = delivery._replace(message=delivery.message._replace(attempt=outcome.attempt))
            self.held[serial] = delivery
            if outcome.deferred:
                self._deferred.add(serial)
            if self._policy.keyed and not self.keys.occupy_if_free(serial, delivery.key):
                message = delivery.message if outcome.cause else self._next_attempt(serial)
                self._repeat(serial, delivery._replace(message=message))
            elif outcome.cause is not None:
                self._give_up(serial, outcome.cause)
            else:
                self._sleep(serial, max((outcome.due or 0) - self.now, 0))

    def _enqueue(self, serial: int, delivery: Delivery) -> None:
        cause = None if delivery.origin.holds_dead_letters else delivery.cause
        if cause := cause or delivery.key_failure:
            if not self._set_aside(Unmatched(serial, cause)):
                self._give_up(serial, cause)
        elif self._policy.keyed:
            try:
                self.keys.add((serial, delivery), delivery.key)
            except BaseException as error:  # Comparing keys runs the application's `__eq__`.
                text = f"Its key cannot be compared: {type(error).__name__}"
                self._give_up(serial, DeadLetterCause("failed", text))
        else:
            self.ready.append((serial, delivery))

    def _set_aside(self, event: Unmatched) -> bool:
        """Set aside or give back a group's unmatched event, since another member may want it.

        Returns False for any other event.
        """
        queue = self.held[event.serial].origin.queue
        if event.cause.reason != "unmatched" or queue is None or queue.kind != "group":
            return False
        if self._goes_back(event.serial):
            self._release(event.serial)
        else:
            self.states[event.serial] = DeliveryState.SLEEPING
            self.set_aside.add(event.serial)
            self.effects.append(event)
        return True

    def _adopt(self, serial: int, delivery: Delivery) -> None:
        self._orphans.discard(serial)
        self.held[serial] = self.held[serial]._replace(origin=delivery.origin, tag=delivery.tag)

    def _undecided(self, serials: Iterable[int]) -> list[int]:
        held, states, undecided = self.held, self.states, (None, DeliveryState.OPEN)
        return [serial for serial in serials if serial in held and states.get(serial) in undecided]

    def _idle(self) -> set[int]:
        """The serials that are Queued or Sleeping."""
        asleep = (s for s, state in self.states.items() if state is DeliveryState.SLEEPING)
        return {*(job[0] for job in self.ready), *self.keys.waiting(), *asleep}

    def _await_publishes(self, serials: Iterable[int], publishes: int) -> tuple[int, ...]:
        if not publishes:
            return ()
        unacked = (None, DeliveryState.OPEN, DeliveryState.AWAITING_CONFIRMS)
        awaiting = tuple(s for s in serials if s in self.held and self.states.get(s) in unacked)
        for serial in awaiting:
            self._publishes[serial] = self._publishes.get(serial, 0) + publishes
        return awaiting

    def _ack(self, serials: Sequence[int], kind: Kind) -> None:
        free = [serial for serial in serials if serial not in self._publishes]
        self.states.update(
            (s, DeliveryState.AWAITING_CONFIRMS) for s in serials if s in self._publishes
        )
        self._report(kind, free)
        self.counters["acked"] += len(free)
        for serial in free:
            if (orphan := serial in self._orphans) or serial in self.ack_in_doubt:
                self._outcomes.note_success(self.held[serial], self.now, acked=not orphan)
            self._settle(serial, self.acks)

    def _fail(self, serial: int, cause: DeadLetterCause, *, retry: bool) -> None:
        """Decide between a retry and a dead letter."""
        self._publishes.pop(serial, None)
        self.counters["failed"] += 1
        self._progressed()
        delivery = self.held[serial]
        delay = delay_after_failure(self._policy, delivery, self._chance()) if retry else None
        if delay is None:
            self._report("reject", [serial])
            self._give_up(serial, cause)
            return
        self._report("nack", [serial], requeue=True)
        self.counters["retried"] += 1
        self.effects.append(Failed(delivery, cause, delay.seconds))
        self._wait(serial, delay)

    def _wait(self, serial: int, delay: Delay) -> None:
        """Have an event come again after a delay, parked meanwhile if that can be done."""
        delivery, due = self.held[serial], self.now + delay.seconds
        outcome = EarlierOutcome(delivery.message.attempt or 1, due, None, serial in self._deferred)
        self._outcomes.note(delivery, outcome, self.now)
        place = None if serial in self._orphans else parking_place(self._policy, delivery, delay)
        if place is None:
            self._sleep(serial, delay.seconds)
        else:
            message = self._next_attempt(serial)._replace(persist=True, retain=False)
            self._republish(Republish(serial, *place, message))

    def _next_attempt(self, serial: int) -> Message:
        message = self.held[serial].message
        return message._replace(attempt=(message.attempt or 1) + (serial not in self._deferred))

    def _give_up(self, serial: int, cause: DeadLetterCause) -> None:
        self._publishes.pop(serial, None)
        delivery = self.held[serial]
        # A traceback holds its frames, and its text is long, so neither is remembered.
        remembered = cause._replace(caught=None, traceback=None)
        outcome = EarlierOutcome(delivery.message.attempt or 1, cause=remembered)
        self._outcomes.note(delivery, outcome, self.now)
        if serial in self._orphans or delivery.origin.holds_dead_letters:
            self.effects.append(Failed(delivery, cause, None))
            self._sleep(serial, REVISIT_AFTER)
            return
        target = delivery.origin.capabilities.dead_letter_target
        broker, queue = delivery.origin.capabilities.retry_store or ("", None)
        attempts = 0 if cause.reason == "overflow" else delivery.message.attempt or 1
        letter = as_dead(delivery.message, queue.name if queue else self._name, cause, attempts)
        self.counters["dead"] += 1
        self.effects.append(GaveUp(delivery, cause, letter if target == "memory" else None))
        if target == "retry_store" and queue is not None:
            self._republish(Republish(serial, broker, ToDead(queue), letter))
        else:
            self._letter_kept(serial, letter)

    def _letter_kept(self, serial: int, letter: Message) -> None:
        if not self._policy.on_dead:
            self._settle_dead(serial)
            return
        self._republishes.pop(serial, None)
        self._refusals.pop(serial, None)
        self.states[serial] = DeliveryState.NOTIFYING
        self.notifying.add(serial)
        self.effects.append(Notify(serial, letter))

    def _settle_dead(self, serial: int) -> None:
        target = self.held[serial].origin.capabilities.dead_letter_target
        self._settle(serial, self.rejects if target == "owner" else self.acks)

    def _republish(self, effect: Republish) -> None:
        self.states[effect.serial] = DeliveryState.REPUBLISHING
        self._republishes[effect.serial] = effect
        self.effects.append(effect)

    def _sleep(self, serial: int, delay: float) -> None:
        if self._goes_back(serial):
            self._release(serial)
            return
        delivery = self.held[serial]
        fits = len(self.states) < MOST_SLEEPERS and self._sleeping_bytes < MOST_SLEEPING_BYTES
        if not delivery.origin.capabilities.redelivers and fits:
            # No broker keeps a transient event for us, so holding its credit protects nothing.
            self.acks[delivery.origin].append(delivery.tag)
            self.held[serial] = delivery._replace(tag=0)
            self._count_without_credit(serial)
        self.states[serial] = DeliveryState.SLEEPING
        self.effects.append(Sleep(serial, delay, serial in self._deferred))

    def _count_without_credit(self, serial: int) -> None:
        size = self.held[serial].size
        self._sleeping_bytes += size - self._sleeping_sizes.get(serial, 0)
        self._sleeping_sizes[serial] = size

    def _requeue(self, serial: int) -> None:
        delivery = self.held[serial]
        capabilities = delivery.origin.capabilities
        self.counters["requeued"] += 1
        harmless = not (self._policy.keyed or capabilities.counts_returns)
        by_broker = capabilities.redelivers and capabilities.requeue and harmless
        if by_broker or self._goes_back(serial):
            self._release(serial)
        else:
            self._repeat(serial, delivery._replace(redelivered=True))

    def _repeat(self, serial: int, delivery: Delivery) -> int:
        """Queue an event under a new serial, so that late news of the old attempt is ignored."""
        self._erase(serial)
        again = next(self._serials)
        self.held[again] = delivery
        if not delivery.tag:
            self._count_without_credit(again)
        self._deduplicator.renumber(serial, again)
        if not self.keys.repeat(serial, (again, delivery)):
            self._enqueue(again, delivery)
        return again

    def _settle(self, serial: int, by: dict[Origin, list[int]]) -> None:
        delivery = self._erase(serial)
        by[delivery.origin].append(delivery.tag)
        self.progress += 1
        self.keys.settled(serial)
        if copies := self._deduplicator.release(serial, settled=True):
            self._settle_copies(copies)

    def _settle_copies(self, copies: list[Delivery]) -> None:
        self.counters["duplicates"] += len(copies)
        for copy in copies:
            self.acks[copy.origin].append(copy.tag)

    def _release_all(self, serials: set[int]) -> None:
        ready = [job for job in self.ready if job[0] not in serials]
        self.ready.clear()
        self.ready.extend(ready)
        self.keys.remove(serials)
        for serial in sorted(serials):
            self._release(serial)

    def _release(self, serial: int) -> None:
        """Stop holding an event, unhandled: its broker delivers it again, if it can."""
        if serial not in self.held:
            return
        orphan = serial in self._orphans
        delivery = self._erase(serial)
        if not orphan:
            self._return_to_broker(delivery)
        self._free_key_and_copies(serial)

    def _free_key_and_copies(self, serial: int) -> None:
        """Let the events that wait for a serial go on, since it has ended unsettled."""
        self.keys.settled(serial)
        for copy in self._deduplicator.release(serial, settled=False):
            self._admit(copy)

    def _return_to_broker(self, delivery: Delivery) -> None:
        if not delivery.origin.capabilities.redelivers:
            self.counters["dropped_unsubscribed"] += 1
        elif delivery.origin.capabilities.requeue:
            self.requeues[delivery.origin].append(delivery.tag)

    def _erase(self, serial: int) -> Delivery:
        self.states.pop(serial, None)
        self._publishes.pop(serial, None)
        self._republishes.pop(serial, None)
        self._refusals.pop(serial, None)
        self._orphans.discard(serial)
        self._deferred.discard(serial)
        self.ack_in_doubt.discard(serial)
        self.notifying.discard(serial)
        self.set_aside.discard(serial)
        self._sleeping_bytes -= self._sleeping_sizes.pop(serial, 0)
        return self.held.pop(serial)

    def _report(self, kind: Kind, serials: Sequence[int], *, requeue: bool = False) -> None:
        if self.observed and serials:
            jobs = zip(serials, map(self.held.__getitem__, serials), strict=True)
            self.effects.append(Verdict(kind, tuple(jobs), requeue))

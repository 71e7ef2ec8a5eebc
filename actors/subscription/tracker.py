"""The delivery tracker: a state machine that decides what becomes of each delivery.

state              input                      next               effect
(new)              delivered                  Queued
(new)              a copy of another          (settled)          ack, once the other is settled
(new)              unreadable, key failed     as for "failed for the last time"
Queued             leased to a worker         Running
Running            taken back, not begun      Queued
Running            returned                   (settled)          ack
Running            returned, has published    Awaiting confirms
Running            returned, settle="manual"  Open
Running            undecodable                as for "failed for the last time"
Running            ttl ran out                (settled)          ack
Running, Open      ack()                      as for "returned", with settle="auto"
Running, Open      nack(), or interrupted     (settled)          requeue; or Queued, in memory
Running, Open      reject()                   as for "failed for the last time"
Running, Open      failed, may retry          Sleeping           start the timer
Running, Open      failed, long retry         Republishing       publish the retry
Running, Open      failed for the last time   Republishing       publish the dead letter
Running, Open      the same, other target     (settled)          keep the letter, or reject it
Running, Open      the same, a dead letter    Sleeping           start the timer
Awaiting confirms  all are confirmed          (settled)          ack
Awaiting confirms  one is refused             as for "failed"
Republishing       confirmed                  (settled)          ack
Republishing       refused                    Sleeping           start the timer
Sleeping           due                        Queued             or publish a refused letter again
Queued, Sleeping   draining                   (settled)          requeue
Queued, Sleeping,
Open               channel lost               (forgotten)        the broker delivers it again
any other          channel lost               the same, orphaned its redelivery takes its outcome

While draining, and for an orphan, what would be Queued or Sleeping goes back to its queue instead.
The channel's `dead_letter_target` says whether a dead letter is published to the retry store, or
has another target: memory, or the queue's owner.
A transient queue delivers nothing again, so losing its channel changes no state.

Each attempt has a serial, and is held from its arrival until it is settled, or renumbered for
another attempt. What is said about a serial once its fate is decided is ignored: that is how the
first settlement wins.
"""

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from actors.headers import as_dead
from actors.messages import Decided, Delivered, Recovered
from actors.model import DeadLetterCause, Delivery, Job, Message, Origin, ToDead, ToRetry
from actors.plan import Policy
from actors.promise import Failure
from actors.subscription.dedup import Deduplicator
from actors.subscription.ordering import KeyedQueues

MOST_SLEEPERS = 10_000
"""How many transient retries may wait in memory without holding credit."""
REPUBLISH_AFTER = 5.0
"""How long to wait before publishing again a dead letter that was refused."""
REVISIT_AFTER = 30.0
"""How long a dead letter waits for another call, after its own handler has failed."""

_ORIGIN = attrgetter("origin")

Kind: TypeAlias = Literal[
    "ack", "ackAll", "nack", "nackAll", "reject", "channelClose", "channelError"
]


class Republish(NamedTuple):
    """An effect: publish this, and answer with `Republished`."""

    serial: int
    broker: str
    target: ToRetry | ToDead
    message: Message


class Sleep(NamedTuple):
    """An effect: answer with `Due` after the delay."""

    serial: int
    delay: float


class GaveUp(NamedTuple):
    """An effect: this event has failed for good. Keep `letter` in memory, if there is one."""

    delivery: Delivery
    cause: DeadLetterCause
    letter: Message | None


class Verdict(NamedTuple):
    """An effect, for telemetry: how these events were settled."""

    kind: Kind
    jobs: tuple[Job, ...]
    requeue: bool = False


Effect: TypeAlias = Republish | Sleep | GaveUp | Verdict | Delivered
"""A `Delivered` is to be received anew."""


class DeliveryState(enum.Enum):
    """The state of a held delivery. One that has none is Queued or Running, the usual case."""

    OPEN = enum.auto()
    """Its call has returned, and it waits to be settled by hand."""
    AWAITING_CONFIRMS = enum.auto()
    """It will be acked when what its handler published is safe."""
    REPUBLISHING = enum.auto()
    """It will be acked when its retry or dead letter is safe."""
    SLEEPING = enum.auto()
    """It waits for its next attempt."""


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
        self._name = name
        self._policy = policy
        self._serials = serials
        self._chance = chance
        self._keyed_queues = KeyedQueues(self.ready)
        self._deduplicator = Deduplicator(remember=policy.dedupe)
        self._publishes: dict[int, int] = {}
        """For each serial, how many of its handler's publishes are not yet confirmed."""
        self._republishes: dict[int, Republish] = {}
        self._orphans: set[int] = set()
        """Held events whose channel has ended, and which the broker will send again."""

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Hold new deliveries, in order."""
        unusual = self._policy.keyed or self._policy.dedupe or self._orphans or self.draining
        if unusual or [delivery for delivery in deliveries if delivery.cause]:
            for delivery in deliveries:
                self._admit(delivery)
        else:
            jobs = list(zip(self._serials, deliveries))  # noqa: B905 (the serials never end)
            self.held.update(jobs)
            self.ready.extend(jobs)

    def take(self, count: int) -> list[Job]:
        """Take the next ready events, for a worker."""
        jobs = list(map(deque.popleft, repeat(self.ready, count)))
        if self._policy.keyed:
            for serial, _ in jobs:
                self._keyed_queues.called(serial)
        return jobs

    def put_back(self, jobs: Sequence[Job]) -> None:
        """These were taken, and no call for them has started."""
        for job in reversed(jobs):
            serial = job[0]
            self._keyed_queues.returned(serial)
            if serial in self._orphans or self.draining:
                self._release(serial)
            elif serial in self.held:
                self.ready.appendleft(job)

    def succeeded(self, serials: Sequence[int]) -> None:
        """The calls for these returned, and published nothing that is still unsafe."""
        special = self._policy.manual or self._policy.keyed
        if special or self._deduplicator.owners or self._orphans or self._publishes:
            self.returned(serials, 0)
            return
        if self.states or self.observed:
            serials = self._undecided(serials)
            self._report("ack", serials)
        done = list(filter(None, map(self.held.pop, serials, repeat(None))))
        self.counters["acked"] += len(done)
        for origin, alike in groupby(done, _ORIGIN):
            self.acks[origin] += [delivery.tag for delivery in alike]

    def returned(self, serials: Sequence[int], publishes: int) -> tuple[int, ...]:
        """The call for these returned. Call `confirmed` with the result, once for each publish."""
        awaiting = self._await_publishes(serials, publishes)
        if self._policy.manual:
            self.states.update(dict.fromkeys(self._undecided(serials), DeliveryState.OPEN))
        else:
            self._ack(self._undecided(serials), "ack")
        self.call_ended(serials)
        return awaiting

    def call_ended(self, serials: Iterable[int]) -> None:
        """No call for these runs any more."""
        if self._policy.keyed:
            for serial in serials:
                self._keyed_queues.returned(serial)

    def failed(
        self,
        serials: Iterable[int],
        cause: DeadLetterCause,
        then: Literal["retry", "give_up", "requeue"],
    ) -> None:
        """The attempt for these has failed, though its call may still run."""
        for serial in self._undecided(serials):
            if then == "requeue":
                self._report("nack", [serial], requeue=True)
                self._requeue(serial)
            else:
                self._fail(serial, cause, retry=then == "retry")

    def expired(self, serial: int) -> None:
        """Its ttl has run out, so it is acked with no call."""
        if self._undecided([serial]):
            self.counters["dropped_expired"] += 1
            self._settle(serial, self.acks)
        self.call_ended([serial])

    def decided(
        self, decision: Decided, publishes: int, unstarted: Collection[int]
    ) -> tuple[int, ...]:
        """Settle by hand. `unstarted` are with workers, and no handler has seen them.

        `publishes` and the result are as for `returned`.
        """
        serials = self._undecided([decision.serial])
        if serials and decision.multiple:
            unseen = {*unstarted, *(job[0] for job in self.ready), *self._keyed_queues.waiting()}
            earlier = (s for s in self.held if s <= decision.serial and s not in unseen)
            serials = self._undecided(earlier)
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
        """One of the publishes that these wait for has its outcome."""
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
        """A `Republish` has its outcome. Until one is safe, the original stays unacked."""
        if (effect := self._republishes.get(serial)) is None:
            return
        if failure is None:
            self._settle(serial, self.acks)
        elif self.draining or serial in self._orphans:
            self._release(serial)
        elif isinstance(effect.target, ToRetry):
            del self._republishes[serial]
            self._sleep(serial, effect.target.delay)
        else:
            self._sleep(serial, REPUBLISH_AFTER)

    def due(self, serial: int) -> None:
        """A `Sleep` is over."""
        if self.states.get(serial) is not DeliveryState.SLEEPING:
            return
        if serial in self._republishes:
            self._republish(self._republishes[serial])
        else:
            delivery = self.held[serial]._replace(message=_next_attempt(self.held[serial].message))
            if isinstance(delivery.key, DeadLetterCause):  # Its key must be looked for again.
                self._erase(serial)
                self.effects.append(Delivered((delivery,)))
            else:
                self._repeat(serial, delivery)

    def lost(self, origin: Origin, *, failed: bool) -> None:
        """A channel has ended. What workers have not started must be put back first."""
        idle = self._idle()
        mine = [serial for serial, delivery in self.held.items() if delivery.origin == origin]
        seen = self._undecided(serial for serial in mine if serial not in idle)
        if origin.capabilities.redelivers or self.draining:
            self._report("channelError" if failed else "channelClose", seen)
        if not origin.capabilities.redelivers:
            return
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
            self._deduplicator.claim(serial, _identity(self.held[serial]))

    def drain(self) -> None:
        """Give back all that has not started, and from now on whatever would have to wait."""
        self.draining = True
        for copy in self._deduplicator.remove(lambda _: True):
            self._return_to_broker(copy)
        self._release_all(self._idle())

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
                self._keyed_queues.occupy(serial, delivery.key, calling=serial in begun)
        # A later attempt has a higher serial than the events behind it, and must stay ahead.
        queued.sort(key=lambda job: not (job[1].message.attempt > 1 or job[1].redelivered))
        for job in queued:
            self._enqueue(*job)
        for serial in recovered.decided:
            self._erase(serial)
            self._keyed_queues.settled(serial)
        for origin in {delivery.origin for delivery in self.held.values()}:
            self.lost(origin, failed=False)

    def awaits_confirms(self) -> bool:
        """Whether an ack that matters still waits for a publish."""
        return any(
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

    def _admit(self, delivery: Delivery) -> None:
        """Hold a delivery, unless it is a copy or a redelivery of one that is held or was."""
        if self.draining and delivery.cause is None:
            self._return_to_broker(delivery)
            return
        original = self._policy.dedupe and not delivery.message.attempt
        identity = _identity(delivery) if original or self._orphans else None
        owner = self._deduplicator.owners.get(identity)
        # If earlier events of its key have come again, it must be handled again after them.
        if owner in self._orphans and (
            original or (delivery.redelivered and not self._keyed_queues.has_waiting(owner))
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
            self._enqueue(serial, delivery)

    def _enqueue(self, serial: int, delivery: Delivery) -> None:
        key = delivery.key if delivery.origin.holds_dead_letters else delivery.cause or delivery.key
        if isinstance(key, DeadLetterCause):
            self._give_up(serial, key)
        elif self._policy.keyed:
            try:
                self._keyed_queues.add((serial, delivery), key)
            except BaseException as error:  # Comparing keys runs the application's `__eq__`.
                text = f"Its key cannot be compared: {type(error).__name__}"
                self._give_up(serial, DeadLetterCause("failed", text))
        else:
            self.ready.append((serial, delivery))

    def _adopt(self, serial: int, delivery: Delivery) -> None:
        self._orphans.discard(serial)
        self.held[serial] = self.held[serial]._replace(origin=delivery.origin, tag=delivery.tag)

    def _undecided(self, serials: Iterable[int]) -> list[int]:
        held, states, undecided = self.held, self.states, (None, DeliveryState.OPEN)
        return [serial for serial in serials if serial in held and states.get(serial) in undecided]

    def _idle(self) -> set[int]:
        """The serials that are Queued or Sleeping."""
        asleep = (s for s, state in self.states.items() if state is DeliveryState.SLEEPING)
        return {*(job[0] for job in self.ready), *self._keyed_queues.waiting(), *asleep}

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
            self._settle(serial, self.acks)

    def _fail(self, serial: int, cause: DeadLetterCause, *, retry: bool) -> None:
        """Decide between a retry and a dead letter."""
        self._publishes.pop(serial, None)
        self.counters["failed"] += 1
        delivery = self.held[serial]
        attempt, capabilities = delivery.message.attempt or 1, delivery.origin.capabilities
        if not retry or attempt >= self._policy.attempts:
            self._report("reject", [serial])
            self._give_up(serial, cause)
            return
        self._report("nack", [serial], requeue=True)
        self.counters["retried"] += 1
        step, delay = self._policy.step(attempt), self._policy.delay(attempt, self._chance())
        parks = capabilities.parking and self._policy.parks(step)
        if parks and capabilities.retry_store is not None and serial not in self._orphans:
            broker, queue = capabilities.retry_store
            message = _next_attempt(delivery.message)._replace(persist=True, retain=False)
            self._republish(Republish(serial, broker, ToRetry(queue, delay, step), message))
        else:
            self._sleep(serial, delay)

    def _give_up(self, serial: int, cause: DeadLetterCause) -> None:
        self._publishes.pop(serial, None)
        delivery = self.held[serial]
        if serial in self._orphans or delivery.origin.holds_dead_letters:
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
            self._settle(serial, self.rejects if target == "owner" else self.acks)

    def _republish(self, effect: Republish) -> None:
        self.states[effect.serial] = DeliveryState.REPUBLISHING
        self._republishes[effect.serial] = effect
        self.effects.append(effect)

    def _sleep(self, serial: int, delay: float) -> None:
        if self.draining or serial in self._orphans:
            self._release(serial)
            return
        delivery = self.held[serial]
        if not delivery.origin.capabilities.redelivers and len(self.states) < MOST_SLEEPERS:
            # No broker keeps a transient event for us, so holding its credit protects nothing.
            self.acks[delivery.origin].append(delivery.tag)
            self.held[serial] = delivery._replace(tag=0)
        self.states[serial] = DeliveryState.SLEEPING
        self.effects.append(Sleep(serial, delay))

    def _requeue(self, serial: int) -> None:
        delivery = self.held[serial]
        capabilities = delivery.origin.capabilities
        self.counters["requeued"] += 1
        by_broker = capabilities.redelivers and capabilities.requeue and not self._policy.keyed
        if by_broker or self.draining or serial in self._orphans:
            self._release(serial)
        else:
            self._repeat(serial, delivery._replace(redelivered=True))

    def _repeat(self, serial: int, delivery: Delivery) -> None:
        """Queue it again under a new serial, so that late word of the old attempt is ignored."""
        self._erase(serial)
        again = next(self._serials)
        self.held[again] = delivery
        self._deduplicator.renumber(serial, again)
        if not self._keyed_queues.repeat(serial, (again, delivery)):
            self._enqueue(again, delivery)

    def _settle(self, serial: int, by: dict[Origin, list[int]]) -> None:
        delivery = self._erase(serial)
        by[delivery.origin].append(delivery.tag)
        self._keyed_queues.settled(serial)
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
        self._keyed_queues.remove(serials)
        for serial in sorted(serials):
            self._release(serial)

    def _release(self, serial: int) -> None:
        """Stop holding it, unhandled: its broker delivers it again, if it can."""
        if serial not in self.held:
            return
        orphan = serial in self._orphans
        delivery = self._erase(serial)
        if not orphan:
            self._return_to_broker(delivery)
        self._keyed_queues.settled(serial)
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
        self._orphans.discard(serial)
        return self.held.pop(serial)

    def _report(self, kind: Kind, serials: Sequence[int], *, requeue: bool = False) -> None:
        if self.observed and serials:
            self.effects.append(Verdict(kind, tuple((s, self.held[s]) for s in serials), requeue))


def _identity(delivery: Delivery) -> Hashable | None:
    """What all copies of an event have in common, if it has an id."""
    message = delivery.message if delivery.message.id else delivery.unwrapped or delivery.message
    return None if message.id is None else (message.id, message.topic)


def _next_attempt(message: Message) -> Message:
    return message._replace(attempt=(message.attempt or 1) + 1)

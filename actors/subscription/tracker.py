"""Settlement: a state machine that decides what becomes of every delivery of one subscription.

Each attempt has a serial. It is *held* from its arrival until it is acked, rejected, given back,
or renumbered for another attempt; whatever is said about a serial after that, or after its fate is
decided, is ignored. That is how the first settlement wins.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict, deque
from itertools import repeat
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from actors import headers as reserved_headers
from actors.model import DeadLetterCause, Delivery, Failure, Message, ToDead, ToRetry
from actors.subscription.dedup import Deduplicator
from actors.subscription.ordering import KeyedQueues

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

    from actors.messages import Decided
    from actors.plan import Policy
    from actors.ports import ChannelHandle, Producer
    from actors.subscription.control import Job

MOST_SLEEPERS = 10_000
"""How many transient retries may wait in memory without holding credit."""
REPUBLISH_AFTER = 5.0
REVISIT_AFTER = 30.0


class DeliveryState(enum.Enum):
    """A held event without one of these is waiting for a worker, or with one."""

    OPEN = enum.auto()
    """Its call has returned, and it waits to be settled by hand."""
    AWAITING_CONFIRMS = enum.auto()
    """It will be acked when what its handler published is safe."""
    REPUBLISHING = enum.auto()
    """It will be acked when its retry or dead letter is safe."""
    SLEEPING = enum.auto()
    """It waits for its next attempt."""


class DeliveryTracker:
    """Has no thread, clock or socket. Inputs are methods; outputs gather in public fields."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        serials: Iterator[int],
        key: Callable[[Delivery], Hashable | DeadLetterCause],
        identify: Callable[[Message], Hashable | None],
        chance: Callable[[], float],
    ) -> None:
        self.ready: deque[Job] = deque()
        self.held: dict[int, Delivery] = {}
        self.states: dict[int, DeliveryState] = {}
        self.acks: defaultdict[ChannelHandle, list[int]] = defaultdict(list)
        self.requeues: defaultdict[ChannelHandle, list[int]] = defaultdict(list)
        self.rejects: defaultdict[ChannelHandle, list[int]] = defaultdict(list)
        self.effects: deque[Effect] = deque()
        self.counters: Counter[str] = Counter()
        self.noting = False
        """Whether to give a `Verdict` for each settlement."""
        self.draining = False
        self._name = name
        self._policy = policy
        self._serials = serials
        self._key = key
        self._identify = identify
        self._chance = chance
        self._keyed_queues = KeyedQueues(self.ready)
        self._deduplicator = Deduplicator(remember=policy.dedupe)
        self._pending_publishes: dict[int, int] = {}
        self._republishes: dict[int, Republish] = {}
        self._orphans: set[int] = set()
        """Held events whose channel has ended, and which the broker will send again."""

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """New deliveries, in order."""
        self.counters["received"] += len(deliveries)
        unusual = self._policy.keyed or self._policy.dedupe or self._orphans or self.draining
        if unusual or [delivery for delivery in deliveries if delivery.cause]:
            for delivery in deliveries:
                self._admit(delivery)
        else:
            jobs = list(zip(self._serials, deliveries))  # noqa: B905 (the serials never end)
            self.held.update(jobs)
            self.ready.extend(jobs)

    def take(self, count: int) -> list[Job]:
        """The next ready events, for a worker."""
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
                self._give_back(serial)
            elif serial in self.held:
                self.ready.appendleft(job)

    def succeeded(self, serials: Sequence[int]) -> None:
        """The calls for these returned, and published nothing that is still unsafe."""
        policy = self._policy
        if (
            policy.manual
            or policy.keyed
            or self._deduplicator.owners
            or self._orphans
            or self._pending_publishes
        ):
            self.returned(serials, 0)
            return
        if self.states or self.noting:
            serials = self._undecided(serials)
            self._note("ack", serials)
        done = list(filter(None, map(self.held.pop, serials, repeat(None))))
        self.counters["acked"] += len(done)
        while done:
            handle = done[0].handle
            self.acks[handle] += (tags := [one.tag for one in done if one.handle is handle])
            done = (
                [] if len(tags) == len(done) else [one for one in done if one.handle is not handle]
            )

    def returned(self, serials: Sequence[int], pending_publishes: int) -> tuple[int, ...]:
        """The call for these returned. Call `confirmed` with the result, once for each guard."""
        awaiting = self._await_publishes(serials, pending_publishes)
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
                self._note("nack", [serial], requeue=True)
                self._requeue(serial)
            else:
                self._fail(serial, cause, retry=then == "retry")

    def expired(self, serial: int) -> None:
        """Its publisher no longer wants it handled."""
        if self._undecided([serial]):
            self.counters["dropped_expired"] += 1
            self._conclude(serial, self.acks)
        self.call_ended([serial])

    def decided(
        self, decision: Decided, pending_publishes: int, unstarted: Collection[int]
    ) -> tuple[int, ...]:
        """A settlement by hand. `unstarted` are with workers, and no handler has seen them.

        Its guards and its result are as for `returned`.
        """
        serials = self._undecided([decision.serial])
        if serials and decision.multiple:
            unseen = {*unstarted, *(job[0] for job in self.ready), *self._keyed_queues.lined_up()}
            earlier = (s for s in self.held if s <= decision.serial and s not in unseen)
            serials = self._undecided(earlier)
        if decision.verb == "ack":
            awaiting = self._await_publishes(serials, pending_publishes)
            self._ack(serials, "ackAll" if decision.multiple else "ack")
            return awaiting
        kind: Kind = "nackAll" if decision.multiple else decision.verb
        self._note(kind, serials, requeue=decision.requeue)
        for serial in serials:
            if decision.requeue:
                self._requeue(serial)
            else:
                self._give_up(serial, DeadLetterCause("rejected", decision.reason))
        return ()

    def confirmed(self, serials: Sequence[int], failure: Failure | None) -> None:
        """One guard of these has its outcome."""
        for serial in serials:
            if serial not in self._pending_publishes:
                continue
            self._pending_publishes[serial] -= 1
            if failure is not None:
                self._fail(serial, DeadLetterCause(self._policy.refusal, failure.text), retry=True)
            elif not self._pending_publishes[serial]:
                del self._pending_publishes[serial]
                if self.states.get(serial) is DeliveryState.AWAITING_CONFIRMS:
                    self._ack([serial], "ack")

    def republished(self, serial: int, failure: Failure | None) -> None:
        """A `Republish` has its outcome. Until one is safe, the original stays unacked."""
        if (copy := self._republishes.get(serial)) is None:
            return
        if failure is None:
            self._conclude(serial, self.acks)
        elif self.draining or serial in self._orphans:
            self._give_back(serial)
        elif isinstance(copy.target, ToRetry):
            del self._republishes[serial]
            self._sleep(serial, copy.target.delay)
        else:
            self._sleep(serial, REPUBLISH_AFTER)

    def due(self, serial: int) -> None:
        """A `Sleep` is over."""
        if self.states.get(serial) is not DeliveryState.SLEEPING:
            return
        if serial in self._republishes:
            self._republish(self._republishes[serial])
        else:
            delivery = self.held[serial]
            self._repeat(serial, delivery._replace(message=_next_attempt(delivery.message)))

    def lost(self, handle: ChannelHandle, *, failed: bool) -> None:
        """A channel has ended. What workers have not started must be put back first."""
        idle = self._idle()
        mine = [serial for serial, delivery in self.held.items() if delivery.handle is handle]
        seen = self._undecided(serial for serial in mine if serial not in idle)
        if handle.capabilities.redelivers or self.draining:
            self._note("channelError" if failed else "channelClose", seen)
        if not handle.capabilities.redelivers:
            return
        self._deduplicator.remove(lambda copy: copy.handle is handle)
        self._orphans.update(mine)
        for serial in mine:
            # With a copy from another broker, an event keeps its place in the line of its key.
            if (copy := self._deduplicator.stand_in(serial)) is not None:
                self._adopt(serial, copy)
        orphans = self._orphans.intersection(mine)
        self._abandon({s for s in orphans if s in idle or self.states.get(s) is DeliveryState.OPEN})
        for serial in self._orphans.intersection(mine):
            self._deduplicator.claim(serial, self._identify(self.held[serial].message))

    def drain(self) -> None:
        """Give back all that has not started, and from now on whatever would have to wait."""
        self.draining = True
        for copy in self._deduplicator.remove(lambda _: True):
            self._hand_back(copy)
        self._abandon(self._idle())

    def awaits_safety(self) -> bool:
        """Whether an ack that matters still waits for a publish."""
        return any(
            state in (DeliveryState.AWAITING_CONFIRMS, DeliveryState.REPUBLISHING)
            and serial not in self._orphans
            and self.held[serial].handle.capabilities.redelivers
            for serial, state in self.states.items()
        )

    def in_flight(self) -> bool:
        """Whether any guard or copy is on its way."""
        return bool(self._pending_publishes) or any(
            self.states[s] is DeliveryState.REPUBLISHING for s in self._republishes
        )

    def _admit(self, delivery: Delivery) -> None:
        if self.draining and delivery.cause is None:
            self._hand_back(delivery)
            return
        original = self._policy.dedupe and not delivery.message.attempt
        identity = self._identify(delivery.message) if original or self._orphans else None
        owner = self._deduplicator.owners.get(identity)
        # If earlier events of its key have come again, it must be handled again after them.
        if owner in self._orphans and (
            original or (delivery.redelivered and not self._keyed_queues.has_line(owner))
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
            self._line_up(serial, delivery)

    def _line_up(self, serial: int, delivery: Delivery) -> None:
        cause = (
            delivery.cause if delivery.handle.capabilities.dead_letter_target != "none" else None
        )
        key = cause or (self._key(delivery) if self._policy.keyed else None)
        if isinstance(key, DeadLetterCause):
            self._give_up(serial, key)
        elif self._policy.keyed:
            self._keyed_queues.add((serial, delivery), key)
        else:
            self.ready.append((serial, delivery))

    def _adopt(self, serial: int, delivery: Delivery) -> None:
        self._orphans.discard(serial)
        self.held[serial] = self.held[serial]._replace(handle=delivery.handle, tag=delivery.tag)

    def _undecided(self, serials: Iterable[int]) -> list[int]:
        held, states = self.held, self.states
        return [
            s
            for s in serials
            if s in held and states.get(s, DeliveryState.OPEN) is DeliveryState.OPEN
        ]

    def _idle(self) -> set[int]:
        asleep = (
            serial for serial, state in self.states.items() if state is DeliveryState.SLEEPING
        )
        return {*(job[0] for job in self.ready), *self._keyed_queues.lined_up(), *asleep}

    def _await_publishes(self, serials: Iterable[int], pending_publishes: int) -> tuple[int, ...]:
        if not pending_publishes:
            return ()
        unacked = (None, DeliveryState.OPEN, DeliveryState.AWAITING_CONFIRMS)
        awaiting = tuple(s for s in serials if s in self.held and self.states.get(s) in unacked)
        for serial in awaiting:
            self._pending_publishes[serial] = (
                self._pending_publishes.get(serial, 0) + pending_publishes
            )
        return awaiting

    def _ack(self, serials: Sequence[int], kind: Kind) -> None:
        free = [serial for serial in serials if serial not in self._pending_publishes]
        self.states.update(
            (s, DeliveryState.AWAITING_CONFIRMS) for s in serials if s in self._pending_publishes
        )
        self._note(kind, free)
        self.counters["acked"] += len(free)
        for serial in free:
            self._conclude(serial, self.acks)

    def _fail(self, serial: int, cause: DeadLetterCause, *, retry: bool) -> None:
        self._pending_publishes.pop(serial, None)
        self.counters["failed"] += 1
        delivery = self.held[serial]
        attempt, capabilities = delivery.message.attempt or 1, delivery.handle.capabilities
        if not retry or attempt >= self._policy.attempts:
            self._note("reject", [serial])
            self._give_up(serial, cause)
            return
        self._note("nack", [serial], requeue=True)
        self.counters["retried"] += 1
        step, delay = self._policy.step(attempt), self._policy.delay(attempt, self._chance())
        parks = capabilities.parking and self._policy.parks(step)
        if parks and capabilities.retry_store is not None and serial not in self._orphans:
            producer, queue = capabilities.retry_store
            message = _next_attempt(delivery.message)._replace(persist=True, retain=False)
            self._republish(Republish(serial, producer, ToRetry(queue, delay, step), message))
        else:
            self._sleep(serial, delay)

    def _give_up(self, serial: int, cause: DeadLetterCause) -> None:
        self._pending_publishes.pop(serial, None)
        delivery = self.held[serial]
        capabilities = delivery.handle.capabilities
        if serial in self._orphans or capabilities.dead_letter_target == "none":
            self._sleep(serial, REVISIT_AFTER)
            return
        attempts = 0 if cause.reason == "overflow" else delivery.message.attempt or 1
        group = self._name if capabilities.retry_store is None else capabilities.retry_store[1].name
        letter = reserved_headers.as_dead(delivery.message, group, cause, attempts)
        self.counters["dead"] += 1
        self.effects.append(
            GaveUp(delivery, cause, letter if capabilities.dead_letter_target == "memory" else None)
        )
        if capabilities.dead_letter_target == "keeper" and capabilities.retry_store is not None:
            self._republish(
                Republish(
                    serial, capabilities.retry_store[0], ToDead(capabilities.retry_store[1]), letter
                )
            )
        else:
            self._conclude(
                serial, self.rejects if capabilities.dead_letter_target == "owner" else self.acks
            )

    def _republish(self, copy: Republish) -> None:
        self.states[copy.serial] = DeliveryState.REPUBLISHING
        self._republishes[copy.serial] = copy
        self.effects.append(copy)

    def _sleep(self, serial: int, delay: float) -> None:
        if self.draining or serial in self._orphans:
            self._give_back(serial)
            return
        delivery = self.held[serial]
        if not delivery.handle.capabilities.redelivers and len(self.states) < MOST_SLEEPERS:
            # No broker keeps a transient event for us, so holding its credit protects nothing.
            self.acks[delivery.handle].append(delivery.tag)
            self.held[serial] = delivery._replace(tag=0)
        self.states[serial] = DeliveryState.SLEEPING
        self.effects.append(Sleep(serial, delay))

    def _requeue(self, serial: int) -> None:
        delivery = self.held[serial]
        capabilities = delivery.handle.capabilities
        self.counters["requeued"] += 1
        by_broker = capabilities.redelivers and capabilities.requeue and not self._policy.keyed
        if by_broker or self.draining or serial in self._orphans:
            self._give_back(serial)
        else:
            self._repeat(serial, delivery._replace(redelivered=True))

    def _repeat(self, serial: int, delivery: Delivery) -> None:
        self._erase(serial)
        again = next(self._serials)
        self.held[again] = delivery
        self._deduplicator.renumber(serial, again)
        if not self._keyed_queues.repeat(serial, (again, delivery)):
            self._line_up(again, delivery)

    def _conclude(self, serial: int, by: dict[ChannelHandle, list[int]]) -> None:
        delivery = self._erase(serial)
        by[delivery.handle].append(delivery.tag)
        self._keyed_queues.settled(serial)
        if copies := self._deduplicator.release(serial, settled=True):
            self._settle_copies(copies)

    def _settle_copies(self, copies: list[Delivery]) -> None:
        self.counters["duplicates"] += len(copies)
        for copy in copies:
            self.acks[copy.handle].append(copy.tag)

    def _abandon(self, serials: set[int]) -> None:
        ready = [job for job in self.ready if job[0] not in serials]
        self.ready.clear()
        self.ready.extend(ready)
        self._keyed_queues.remove(serials)
        for serial in sorted(serials):
            self._give_back(serial)

    def _give_back(self, serial: int) -> None:
        if serial not in self.held:
            return
        orphan = serial in self._orphans
        delivery = self._erase(serial)
        if not orphan:
            self._hand_back(delivery)
        self._keyed_queues.settled(serial)
        for copy in self._deduplicator.release(serial, settled=False):
            self._admit(copy)

    def _hand_back(self, delivery: Delivery) -> None:
        if not delivery.handle.capabilities.redelivers:
            self.counters["dropped_unsubscribed"] += 1
        elif delivery.handle.capabilities.requeue:
            self.requeues[delivery.handle].append(delivery.tag)

    def _erase(self, serial: int) -> Delivery:
        self.states.pop(serial, None)
        self._pending_publishes.pop(serial, None)
        self._republishes.pop(serial, None)
        self._orphans.discard(serial)
        return self.held.pop(serial)

    def _note(self, kind: Kind, serials: Sequence[int], *, requeue: bool = False) -> None:
        if self.noting and serials:
            self.effects.append(Verdict(kind, tuple((s, self.held[s]) for s in serials), requeue))


def _next_attempt(message: Message) -> Message:
    return message._replace(attempt=(message.attempt or 1) + 1)


Kind: TypeAlias = Literal[
    "ack", "ackAll", "nack", "nackAll", "reject", "channelClose", "channelError"
]


class Republish(NamedTuple):
    """Publish this, and answer with `Republished`."""

    serial: int
    producer: Producer
    target: ToRetry | ToDead
    message: Message


class Sleep(NamedTuple):
    """Answer with `Due` after the delay."""

    serial: int
    delay: float


class GaveUp(NamedTuple):
    """This event has failed for the last time. Keep `letter` in memory, if there is one."""

    delivery: Delivery
    cause: DeadLetterCause
    letter: Message | None


class Verdict(NamedTuple):
    """For telemetry: how these events were settled."""

    kind: Kind
    jobs: tuple[Job, ...]
    requeue: bool = False


Effect: TypeAlias = Republish | Sleep | GaveUp | Verdict

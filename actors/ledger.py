"""Settlement: a state machine that decides what becomes of every delivery of one subscription.

Each attempt has a serial. It is *held* from its arrival until it is acked, rejected, given back,
or renumbered for another attempt; whatever is said about a serial after that, or after its fate is
decided, is ignored. That is how the first settlement wins.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict, deque
from itertools import repeat
from typing import TYPE_CHECKING, Literal

from actors import marks
from actors.effects import Copy, Effect, GaveUp, Kind, Sleep, Verdict
from actors.lanes import Lanes
from actors.twins import Twins
from actors.values import Delivery, Failure, Flaw, Message, ToDead, ToRetry

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

    from actors.lease import Job
    from actors.messages import Decided
    from actors.policy import Policy
    from actors.ports import Flow

MOST_SLEEPERS = 10_000
"""How many transient retries may wait in memory without holding credit."""
RECOPY_AFTER = 5.0
REVISIT_AFTER = 30.0


class State(enum.Enum):
    """A held event without one of these is waiting for a worker, or with one."""

    OPEN = enum.auto()
    """Its call has returned, and it waits to be settled by hand."""
    GUARDED = enum.auto()
    """It will be acked when what its handler published is safe."""
    COPYING = enum.auto()
    """It will be acked when its retry or dead letter is safe."""
    SLEEPING = enum.auto()
    """It waits for its next attempt."""


class Ledger:
    """Has no thread, clock or socket. Inputs are methods; outputs gather in public fields."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        serials: Iterator[int],
        key: Callable[[Delivery], Hashable | Flaw],
        identify: Callable[[Message], Hashable | None],
        chance: Callable[[], float],
    ) -> None:
        self.ready: deque[Job] = deque()
        self.held: dict[int, Delivery] = {}
        self.states: dict[int, State] = {}
        self.acks: defaultdict[Flow, list[int]] = defaultdict(list)
        self.requeues: defaultdict[Flow, list[int]] = defaultdict(list)
        self.rejects: defaultdict[Flow, list[int]] = defaultdict(list)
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
        self._lanes = Lanes(self.ready)
        self._twins = Twins(remember=policy.dedupe)
        self._guards: dict[int, int] = {}
        self._copies: dict[int, Copy] = {}
        self._orphans: set[int] = set()
        """Held events whose flow has ended, and which the broker will send again."""

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """New deliveries, in order."""
        self.counters["received"] += len(deliveries)
        unusual = self._policy.keyed or self._policy.dedupe or self._orphans or self.draining
        if unusual or [delivery for delivery in deliveries if delivery.flaw]:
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
                self._lanes.called(serial)
        return jobs

    def put_back(self, jobs: Sequence[Job]) -> None:
        """These were taken, and no call for them has started."""
        for job in reversed(jobs):
            serial = job[0]
            self._lanes.returned(serial)
            if serial in self._orphans or self.draining:
                self._give_back(serial)
            elif serial in self.held:
                self.ready.appendleft(job)

    def succeeded(self, serials: Sequence[int]) -> None:
        """The calls for these returned, and published nothing that is still unsafe."""
        policy = self._policy
        if policy.manual or policy.keyed or self._twins.owners or self._orphans or self._guards:
            self.returned(serials, 0)
            return
        if self.states or self.noting:
            serials = self._undecided(serials)
            self._note("ack", serials)
        done = list(filter(None, map(self.held.pop, serials, repeat(None))))
        self.counters["acked"] += len(done)
        while done:
            flow = done[0].flow
            self.acks[flow] += (tags := [one.tag for one in done if one.flow is flow])
            done = [] if len(tags) == len(done) else [one for one in done if one.flow is not flow]

    def returned(self, serials: Sequence[int], guards: int) -> tuple[int, ...]:
        """The call for these returned. Call `secured` with the result, once for each guard."""
        guarded = self._guard(serials, guards)
        if self._policy.manual:
            self.states.update(dict.fromkeys(self._undecided(serials), State.OPEN))
        else:
            self._ack(self._undecided(serials), "ack")
        self.call_ended(serials)
        return guarded

    def call_ended(self, serials: Iterable[int]) -> None:
        """No call for these runs any more."""
        if self._policy.keyed:
            for serial in serials:
                self._lanes.returned(serial)

    def failed(
        self, serials: Iterable[int], flaw: Flaw, then: Literal["retry", "give_up", "requeue"]
    ) -> None:
        """The attempt for these has failed, though its call may still run."""
        for serial in self._undecided(serials):
            if then == "requeue":
                self._note("nack", [serial], requeue=True)
                self._requeue(serial)
            else:
                self._fail(serial, flaw, retry=then == "retry")

    def expired(self, serial: int) -> None:
        """Its publisher no longer wants it handled."""
        if self._undecided([serial]):
            self.counters["dropped_expired"] += 1
            self._conclude(serial, self.acks)
        self.call_ended([serial])

    def decided(
        self, decision: Decided, guards: int, unstarted: Collection[int]
    ) -> tuple[int, ...]:
        """A settlement by hand. `unstarted` are with workers, and no handler has seen them.

        Its guards and its result are as for `returned`.
        """
        serials = self._undecided([decision.serial])
        if serials and decision.multiple:
            unseen = {*unstarted, *(job[0] for job in self.ready), *self._lanes.lined_up()}
            earlier = (s for s in self.held if s <= decision.serial and s not in unseen)
            serials = self._undecided(earlier)
        if decision.verb == "ack":
            guarded = self._guard(serials, guards)
            self._ack(serials, "ackAll" if decision.multiple else "ack")
            return guarded
        kind: Kind = "nackAll" if decision.multiple else decision.verb
        self._note(kind, serials, requeue=decision.requeue)
        for serial in serials:
            if decision.requeue:
                self._requeue(serial)
            else:
                self._give_up(serial, Flaw("rejected", decision.reason))
        return ()

    def secured(self, serials: Sequence[int], failure: Failure | None) -> None:
        """One guard of these has its outcome."""
        for serial in serials:
            if serial not in self._guards:
                continue
            self._guards[serial] -= 1
            if failure is not None:
                self._fail(serial, Flaw(self._policy.refusal, failure.text), retry=True)
            elif not self._guards[serial]:
                del self._guards[serial]
                if self.states.get(serial) is State.GUARDED:
                    self._ack([serial], "ack")

    def copied(self, serial: int, failure: Failure | None) -> None:
        """A `Copy` has its outcome. Until one is safe, the original stays unacked."""
        if (copy := self._copies.get(serial)) is None:
            return
        if failure is None:
            self._conclude(serial, self.acks)
        elif self.draining or serial in self._orphans:
            self._give_back(serial)
        elif isinstance(copy.target, ToRetry):
            del self._copies[serial]
            self._sleep(serial, copy.target.delay)
        else:
            self._sleep(serial, RECOPY_AFTER)

    def due(self, serial: int) -> None:
        """A `Sleep` is over."""
        if self.states.get(serial) is not State.SLEEPING:
            return
        if serial in self._copies:
            self._copy(self._copies[serial])
        else:
            delivery = self.held[serial]
            self._repeat(serial, delivery._replace(message=_next_attempt(delivery.message)))

    def lost(self, flow: Flow, *, failed: bool) -> None:
        """A flow has ended. What workers have not started must be put back first."""
        idle = self._idle()
        mine = [serial for serial, delivery in self.held.items() if delivery.flow is flow]
        seen = self._undecided(serial for serial in mine if serial not in idle)
        if flow.terms.redelivers or self.draining:
            self._note("channelError" if failed else "channelClose", seen)
        if not flow.terms.redelivers:
            return
        self._twins.remove(lambda copy: copy.flow is flow)
        self._orphans.update(mine)
        for serial in mine:
            # With a copy from another broker, an event keeps its place in the line of its key.
            if (copy := self._twins.stand_in(serial)) is not None:
                self._adopt(serial, copy)
        orphans = self._orphans.intersection(mine)
        self._abandon({s for s in orphans if s in idle or self.states.get(s) is State.OPEN})
        for serial in self._orphans.intersection(mine):
            self._twins.claim(serial, self._identify(self.held[serial].message))

    def drain(self) -> None:
        """Give back all that has not started, and from now on whatever would have to wait."""
        self.draining = True
        for copy in self._twins.remove(lambda _: True):
            self._hand_back(copy)
        self._abandon(self._idle())

    def awaits_safety(self) -> bool:
        """Whether an ack that matters still waits for a publish."""
        return any(
            state in (State.GUARDED, State.COPYING)
            and serial not in self._orphans
            and self.held[serial].flow.terms.redelivers
            for serial, state in self.states.items()
        )

    def in_flight(self) -> bool:
        """Whether any guard or copy is on its way."""
        return bool(self._guards) or any(self.states[s] is State.COPYING for s in self._copies)

    def _admit(self, delivery: Delivery) -> None:
        if self.draining and delivery.flaw is None:
            self._hand_back(delivery)
            return
        original = self._policy.dedupe and not delivery.message.attempt
        identity = self._identify(delivery.message) if original or self._orphans else None
        owner = self._twins.owners.get(identity)
        # If earlier events of its key have come again, it must be handled again after them.
        if owner in self._orphans and (
            original or (delivery.redelivered and not self._lanes.has_line(owner))
        ):
            self._adopt(owner, delivery)
        elif original and owner is not None:
            self._twins.wait(identity, delivery)
        elif original and identity in self._twins.seen:
            self._settle_copies([delivery])
        else:
            serial = next(self._serials)
            self.held[serial] = delivery
            if original:
                self._twins.claim(serial, identity)
            self._line_up(serial, delivery)

    def _line_up(self, serial: int, delivery: Delivery) -> None:
        flaw = delivery.flaw if delivery.flow.terms.graveyard != "none" else None
        key = flaw or (self._key(delivery) if self._policy.keyed else None)
        if isinstance(key, Flaw):
            self._give_up(serial, key)
        elif self._policy.keyed:
            self._lanes.add((serial, delivery), key)
        else:
            self.ready.append((serial, delivery))

    def _adopt(self, serial: int, delivery: Delivery) -> None:
        self._orphans.discard(serial)
        self.held[serial] = self.held[serial]._replace(flow=delivery.flow, tag=delivery.tag)

    def _undecided(self, serials: Iterable[int]) -> list[int]:
        held, states = self.held, self.states
        return [s for s in serials if s in held and states.get(s, State.OPEN) is State.OPEN]

    def _idle(self) -> set[int]:
        asleep = (serial for serial, state in self.states.items() if state is State.SLEEPING)
        return {*(job[0] for job in self.ready), *self._lanes.lined_up(), *asleep}

    def _guard(self, serials: Iterable[int], guards: int) -> tuple[int, ...]:
        if not guards:
            return ()
        unacked = (None, State.OPEN, State.GUARDED)
        guarded = tuple(s for s in serials if s in self.held and self.states.get(s) in unacked)
        for serial in guarded:
            self._guards[serial] = self._guards.get(serial, 0) + guards
        return guarded

    def _ack(self, serials: Sequence[int], kind: Kind) -> None:
        free = [serial for serial in serials if serial not in self._guards]
        self.states.update((s, State.GUARDED) for s in serials if s in self._guards)
        self._note(kind, free)
        self.counters["acked"] += len(free)
        for serial in free:
            self._conclude(serial, self.acks)

    def _fail(self, serial: int, flaw: Flaw, *, retry: bool) -> None:
        self._guards.pop(serial, None)
        self.counters["failed"] += 1
        delivery = self.held[serial]
        attempt, terms = delivery.message.attempt or 1, delivery.flow.terms
        if not retry or attempt >= self._policy.attempts:
            self._note("reject", [serial])
            self._give_up(serial, flaw)
            return
        self._note("nack", [serial], requeue=True)
        self.counters["retried"] += 1
        step, delay = self._policy.step(attempt), self._policy.delay(attempt, self._chance())
        parks = terms.parking and self._policy.parks(step)
        if parks and terms.keeper is not None and serial not in self._orphans:
            inlet, source = terms.keeper
            message = _next_attempt(delivery.message)._replace(persist=True, retain=False)
            self._copy(Copy(serial, inlet, ToRetry(source, delay, step), message))
        else:
            self._sleep(serial, delay)

    def _give_up(self, serial: int, flaw: Flaw) -> None:
        self._guards.pop(serial, None)
        delivery = self.held[serial]
        terms = delivery.flow.terms
        if serial in self._orphans or terms.graveyard == "none":
            self._sleep(serial, REVISIT_AFTER)
            return
        attempts = 0 if flaw.reason == "overflow" else delivery.message.attempt or 1
        group = self._name if terms.keeper is None else terms.keeper[1].name
        letter = marks.as_dead(delivery.message, group, flaw, attempts)
        self.counters["dead"] += 1
        self.effects.append(GaveUp(delivery, flaw, letter if terms.graveyard == "memory" else None))
        if terms.graveyard == "keeper" and terms.keeper is not None:
            self._copy(Copy(serial, terms.keeper[0], ToDead(terms.keeper[1]), letter))
        else:
            self._conclude(serial, self.rejects if terms.graveyard == "owner" else self.acks)

    def _copy(self, copy: Copy) -> None:
        self.states[copy.serial] = State.COPYING
        self._copies[copy.serial] = copy
        self.effects.append(copy)

    def _sleep(self, serial: int, delay: float) -> None:
        if self.draining or serial in self._orphans:
            self._give_back(serial)
            return
        delivery = self.held[serial]
        if not delivery.flow.terms.redelivers and len(self.states) < MOST_SLEEPERS:
            # No broker keeps a transient event for us, so holding its credit protects nothing.
            self.acks[delivery.flow].append(delivery.tag)
            self.held[serial] = delivery._replace(tag=0)
        self.states[serial] = State.SLEEPING
        self.effects.append(Sleep(serial, delay))

    def _requeue(self, serial: int) -> None:
        delivery = self.held[serial]
        terms = delivery.flow.terms
        self.counters["requeued"] += 1
        by_broker = terms.redelivers and terms.requeue and not self._policy.keyed
        if by_broker or self.draining or serial in self._orphans:
            self._give_back(serial)
        else:
            self._repeat(serial, delivery._replace(redelivered=True))

    def _repeat(self, serial: int, delivery: Delivery) -> None:
        self._erase(serial)
        again = next(self._serials)
        self.held[again] = delivery
        self._twins.renumber(serial, again)
        if not self._lanes.repeat(serial, (again, delivery)):
            self._line_up(again, delivery)

    def _conclude(self, serial: int, by: dict[Flow, list[int]]) -> None:
        delivery = self._erase(serial)
        by[delivery.flow].append(delivery.tag)
        self._lanes.settled(serial)
        if copies := self._twins.release(serial, settled=True):
            self._settle_copies(copies)

    def _settle_copies(self, copies: list[Delivery]) -> None:
        self.counters["duplicates"] += len(copies)
        for copy in copies:
            self.acks[copy.flow].append(copy.tag)

    def _abandon(self, serials: set[int]) -> None:
        ready = [job for job in self.ready if job[0] not in serials]
        self.ready.clear()
        self.ready.extend(ready)
        self._lanes.remove(serials)
        for serial in sorted(serials):
            self._give_back(serial)

    def _give_back(self, serial: int) -> None:
        if serial not in self.held:
            return
        orphan = serial in self._orphans
        delivery = self._erase(serial)
        if not orphan:
            self._hand_back(delivery)
        self._lanes.settled(serial)
        for copy in self._twins.release(serial, settled=False):
            self._admit(copy)

    def _hand_back(self, delivery: Delivery) -> None:
        if not delivery.flow.terms.redelivers:
            self.counters["dropped_unsubscribed"] += 1
        elif delivery.flow.terms.requeue:
            self.requeues[delivery.flow].append(delivery.tag)

    def _erase(self, serial: int) -> Delivery:
        self.states.pop(serial, None)
        self._guards.pop(serial, None)
        self._copies.pop(serial, None)
        self._orphans.discard(serial)
        return self.held.pop(serial)

    def _note(self, kind: Kind, serials: Sequence[int], *, requeue: bool = False) -> None:
        if self.noting and serials:
            self.effects.append(Verdict(kind, tuple((s, self.held[s]) for s in serials), requeue))


def _next_attempt(message: Message) -> Message:
    return message._replace(attempt=(message.attempt or 1) + 1)

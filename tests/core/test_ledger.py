"""Drives settlement against model brokers, with no thread and no clock."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from actors.effects import Copy, Sleep
from actors.ledger import Ledger
from actors.messages import Decided
from actors.policy import Policy
from actors.ports import Flow, Terms
from actors.supervision import Backoff
from actors.values import Delivery, Failure, Flaw, Message, Source, ToDead

SOURCE = Source("group", "g")
REFUSED = Failure("refused", "no")
FAILED = Flaw("failed", "boom")
PICK = st.integers(0, 5)


def number(delivery):
    return int(delivery.message.id)


def new_flow(keeper=None, graveyard="keeper"):
    flow = Flow("link", SOURCE, 10, lambda _: None)
    flow.terms = Terms(True, True, True, graveyard, (keeper, SOURCE))
    return flow


def new_ledger(policy, key=lambda delivery: delivery.message.topic):
    return Ledger("g", policy, itertools.count(1), key, lambda message: message.id, lambda: 0.5)


class Broker:
    """One queue, which keeps its order when events go back to it."""

    def __init__(self):
        self.waiting = []
        self.unacked = {}
        self.reconnect()

    def reconnect(self):
        self.give_back(list(self.unacked))
        self.flow, self.tags = new_flow(self), itertools.count(1)

    def deliver(self, count):
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        deliveries = [Delivery(self.flow, next(self.tags), *pair) for pair in taken]
        self.unacked.update((one.tag, one.message) for one in deliveries)
        return deliveries

    def give_back(self, tags):
        self.waiting += [(self.unacked.pop(tag), True) for tag in tags]
        self.waiting.sort(key=lambda pair: int(pair[0].id))


@dataclass
class Call:
    serial: int
    delivery: Delivery
    published: list = field(default_factory=list)
    decided: bool = False


@dataclass(eq=False)
class Guard:
    safe: bool = False
    waiting: list = field(default_factory=list)


class Settlement(RuleBasedStateMachine):
    @initialize(
        manual=st.booleans(),
        keyed=st.booleans(),
        attempts=st.integers(1, 3),
        backoff=st.sampled_from([0.01, 1.0]),
        brokers=st.sampled_from([1, 1, 2]),
        keys=st.lists(st.sampled_from("aab"), min_size=1, max_size=6),
    )
    def begin(self, manual, keyed, attempts, backoff, brokers, keys):
        self.policy = Policy(manual, keyed, attempts, Backoff(first=backoff), dedupe=brokers > 1)
        self.ledger = new_ledger(self.policy)
        self.brokers = [Broker() for _ in range(brokers)]
        self.keys = keys
        self.leased, self.running, self.seen = [], [], []
        self.guards, self.copies, self.sleeps = [], [], []
        self.approvals = []  # Each event that a handler approved, with what it had published.
        self.dead, self.parked, self.acked = Counter(), Counter(), Counter()
        self.lost_any = False
        for broker in self.brokers:
            broker.waiting = [(Message(key, b"", id=str(n)), False) for n, key in enumerate(keys)]
        self.deliver(0, 2)

    @rule(which=PICK, count=st.integers(1, 4))
    def deliver(self, which, count):
        self.ledger.receive(self.brokers[which % len(self.brokers)].deliver(count))
        self.perform()

    @precondition(lambda self: self.ledger.ready and not self.ledger.draining)
    @rule(count=st.integers(1, 3))
    def lease(self, count):
        self.leased += self.ledger.take(min(count, len(self.ledger.ready)))
        self.start_call()

    @precondition(lambda self: self.leased)
    @rule()
    def start_call(self):
        call = Call(*self.leased.pop(0))
        if self.policy.keyed:
            key = call.delivery.message.topic
            assert key not in [other.delivery.message.topic for other in self.running]
            earlier = [n for n in range(number(call.delivery)) if self.keys[n] == key]
            assert all(self.approved(n) or self.dead[n] for n in earlier)
        self.running.append(call)
        self.seen.append(call)

    @precondition(lambda self: self.leased)
    @rule()
    def revoke(self):
        jobs, self.leased = self.leased, []
        self.ledger.put_back(jobs)
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_publishes(self, which):
        self.guards.append(guard := Guard())
        self.running[which % len(self.running)].published.append(guard)

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_returns(self, which):
        call = self.running.pop(which % len(self.running))
        if not self.policy.manual:
            self.approve([call], call.published)
        if unsafe := [guard for guard in call.published if not guard.safe]:
            self.wait_for(unsafe, self.ledger.returned((call.serial,), len(unsafe)))
        else:
            self.ledger.succeeded([call.serial])
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK, then=st.sampled_from(["retry", "give_up", "requeue"]))
    def handler_raises(self, which, then):
        call = self.running.pop(which % len(self.running))
        call.decided = True
        self.ledger.failed((call.serial,), FAILED, then)
        self.ledger.call_ended((call.serial,))
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_times_out_and_runs_on(self, which):
        call = self.running[which % len(self.running)]
        call.decided = True
        self.ledger.failed((call.serial,), Flaw("timeout", "slow"), "retry")
        self.perform()

    @precondition(lambda self: self.seen)
    @rule(
        which=PICK,
        verb=st.sampled_from(["ack", "ack", "nack", "reject"]),
        multiple=st.booleans(),
        requeue=st.booleans(),
    )
    def settle_by_hand(self, which, verb, multiple, requeue):
        call = self.seen[-1 - which % len(self.seen)]
        multiple, requeue = multiple and verb != "reject", requeue and verb == "nack"
        published = call.published if call in self.running else []
        covered = [c for c in self.seen if c is call or (multiple and c.serial < call.serial)]
        if verb == "ack":
            self.approve(covered, published)
        elif not multiple:
            call.decided = True
        unsafe = [guard for guard in published if not guard.safe]
        decision = Decided(call.serial, verb, multiple, requeue)
        unstarted = [serial for serial, _ in self.leased]
        self.wait_for(unsafe, self.ledger.decided(decision, len(unsafe), unstarted))
        self.perform()

    @precondition(lambda self: self.guards)
    @rule(which=PICK, safe=st.booleans())
    def broker_answers_a_publish(self, which, safe):
        guard = self.guards.pop(which % len(self.guards))
        guard.safe = safe
        for serials in guard.waiting:
            self.ledger.secured(serials, None if safe else REFUSED)
        self.perform()

    @precondition(lambda self: self.copies)
    @rule(which=PICK, safe=st.booleans())
    def broker_answers_a_copy(self, which, safe):
        copy = self.copies.pop(which % len(self.copies))
        if safe and isinstance(copy.target, ToDead):
            self.dead[int(copy.message.id)] += 1
        elif safe:
            assert 1 < copy.message.attempt <= self.policy.attempts
            self.parked[int(copy.message.id)] += 1
            copy.inlet.waiting.append((copy.message, False))
        self.ledger.copied(copy.serial, None if safe else REFUSED)
        self.perform()

    @precondition(lambda self: self.sleeps)
    @rule(which=PICK)
    def backoff_ends(self, which):
        self.ledger.due(self.sleeps.pop(which % len(self.sleeps)))
        self.perform()

    @rule(which=PICK)
    def lose_channel(self, which):
        broker = self.brokers[which % len(self.brokers)]
        self.revoke()
        self.lost_any = True
        self.ledger.lost(broker.flow, failed=True)
        broker.reconnect()
        self.perform()

    @precondition(lambda self: len(self.seen) > 2 and not self.ledger.draining)
    @rule()
    def drain(self):
        self.revoke()
        self.ledger.drain()
        self.perform()

    @invariant()
    def no_event_is_lost(self):
        for n in range(len(self.keys)):
            assert self.with_brokers(n) or self.dead[n] or self.approved(n)

    def teardown(self):
        if not hasattr(self, "ledger"):
            return
        ledger = self.ledger
        for _ in range(200):
            if self.guards:
                self.broker_answers_a_publish(0, True)
            elif self.copies:
                self.broker_answers_a_copy(0, True)
            elif self.running:
                self.handler_returns(0)
            elif self.sleeps:
                self.backoff_ends(0)
            elif self.leased:
                self.start_call()
            elif ledger.ready:
                self.lease(1)
            elif unsettled := [call for call in self.seen if call.serial in ledger.held]:
                self.seen.append(unsettled[0])
                self.settle_by_hand(0, "ack", False, False)
            elif not ledger.draining and any(broker.waiting for broker in self.brokers):
                self.deliver(int(not self.brokers[0].waiting), 4)
        assert not ledger.held and not ledger.states and not ledger.in_flight()
        assert not any(broker.unacked for broker in self.brokers)
        for n in range(len(self.keys)):
            assert self.with_brokers(n) or self.dead[n] or self.approved(n)
            assert ledger.draining or not self.with_brokers(n)
            if not self.lost_any and len(self.brokers) == 1:
                # With no fault there is no repeat either: each event has exactly one end.
                handled = self.acked[n] - self.parked[n] - self.dead[n]
                assert sorted([handled, self.dead[n], self.with_brokers(n)]) == [0, 0, 1]
        if not self.lost_any and not ledger.draining:
            assert ledger.counters["acked"] + self.dead.total() == len(self.keys)

    def approve(self, calls, published):
        for call in calls:
            if not call.decided:
                self.approvals.append((number(call.delivery), list(published)))

    def approved(self, n):
        return any(n == m and all(g.safe for g in guards) for m, guards in self.approvals)

    def with_brokers(self, n):
        messages = [message for broker in self.brokers for message, _ in broker.waiting]
        messages += [message for broker in self.brokers for message in broker.unacked.values()]
        return sum(message.id == str(n) for message in messages)

    def wait_for(self, guards, serials):
        for guard in guards:
            if guard in self.guards:
                guard.waiting.append(serials)
            else:
                self.ledger.secured(serials, REFUSED)

    def perform(self):
        ledger = self.ledger
        self.copies += [effect for effect in ledger.effects if isinstance(effect, Copy)]
        self.sleeps += [effect.serial for effect in ledger.effects if isinstance(effect, Sleep)]
        for broker in self.brokers:
            # A tag that is settled twice, or was never given, is a KeyError here.
            broker.give_back(ledger.requeues[broker.flow])
            for tag in ledger.acks[broker.flow]:
                n = int(broker.unacked.pop(tag).id)
                assert self.approved(n) or self.dead[n] or self.parked[n]
                self.acked[n] += 1
        assert not ledger.rejects
        for output in (ledger.effects, ledger.acks, ledger.requeues):
            output.clear()


TestSettlement = Settlement.TestCase
TestSettlement.settings = settings(
    max_examples=150, stateful_step_count=40, deadline=None, suppress_health_check=list(HealthCheck)
)


def deliveries(flow, numbers, *, redelivered=False):
    return [
        Delivery(flow, tag, Message("k", b"", id=str(n)), redelivered)
        for tag, n in enumerate(numbers, 1)
    ]


def handle_all(ledger):
    order = []
    while ledger.ready:
        [(serial, delivery)] = ledger.take(1)
        order.append(number(delivery))
        ledger.succeeded([serial])
    return order


def test_a_multiple_ack_holds_all_its_events_until_the_handlers_publish_is_safe():
    ledger, flow = new_ledger(Policy(batch=3)), new_flow()
    ledger.receive(deliveries(flow, [0, 1, 2]))
    last, _ = ledger.take(3)[-1]
    guarded = ledger.decided(Decided(last, "ack", multiple=True), 1, ())
    assert not ledger.acks[flow]
    ledger.secured(guarded, None)
    assert ledger.acks[flow] == [1, 2, 3]


def test_a_second_ack_does_not_release_the_guard_of_the_first():
    ledger, flow = new_ledger(Policy()), new_flow()
    ledger.receive(deliveries(flow, [0]))
    [(serial, _)] = ledger.take(1)
    ledger.decided(Decided(serial, "ack"), 1, ())
    ledger.secured(ledger.decided(Decided(serial, "ack"), 1, ()), None)
    assert not ledger.acks[flow]


def test_a_redelivery_takes_the_outcome_of_the_call_that_still_runs():
    ledger, old, new = new_ledger(Policy(keyed=True)), new_flow(), new_flow()
    ledger.receive(deliveries(old, [0, 1]))
    [(serial, _)] = ledger.take(1)
    ledger.lost(old, failed=True)
    ledger.receive(deliveries(new, [0, 1], redelivered=True))
    ledger.succeeded([serial])
    assert handle_all(ledger) == [1]
    assert ledger.acks == {new: [1, 2]}


def test_a_key_ends_on_its_newest_event_when_an_older_ack_was_lost():
    ledger, old, new = new_ledger(Policy(keyed=True)), new_flow(), new_flow()
    ledger.receive(deliveries(old, [0, 1]))
    ledger.succeeded([ledger.take(1)[0][0]])
    [(running, _)] = ledger.take(1)
    ledger.lost(old, failed=True)
    ledger.receive(deliveries(new, [0, 1], redelivered=True))
    ledger.succeeded([running])
    assert handle_all(ledger) == [0, 1]


def test_a_key_keeps_its_order_when_one_of_two_brokers_is_lost():
    ledger, east, west = new_ledger(Policy(keyed=True, dedupe=True)), new_flow(), new_flow()
    ledger.receive(deliveries(east, [0]))
    ledger.receive(deliveries(west, [0, 1]))
    ledger.lost(east, failed=True)
    assert handle_all(ledger) == [0, 1]
    assert ledger.acks == {west: [1, 2]}


def test_a_dead_letter_whose_key_function_fails_is_looked_at_again():
    keys = iter([FAILED, "k"])
    ledger = new_ledger(Policy(keyed=True), lambda _: next(keys))
    ledger.receive(deliveries(new_flow(graveyard="none"), [7]))
    [sleep] = ledger.effects
    ledger.due(sleep.serial)
    assert handle_all(ledger) == [7]

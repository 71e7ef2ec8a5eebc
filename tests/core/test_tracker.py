"""Drives settlement against model brokers, with no thread and no clock."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from actors.messages import Decided
from actors.model import Capabilities, DeadLetterCause, Delivery, Message, Origin, QueueSpec, ToDead
from actors.plan import Policy
from actors.promise import Failure
from actors.subscription.effects import Republish, Sleep
from actors.subscription.tracker import DeliveryTracker
from actors.supervision import Backoff

SOURCE = QueueSpec("group", "g")
REFUSED = Failure("refused", "no")
FAILED = DeadLetterCause("failed", "boom")
PICK = st.integers(0, 5)


def number(delivery):
    return int(delivery.message.id)


def new_handle(retry_store=None, dead_letter_target="retry_store"):
    capabilities = Capabilities(True, True, True, dead_letter_target, (retry_store, SOURCE))
    return Origin("broker", SOURCE, object(), capabilities)


def new_tracker(policy):
    return DeliveryTracker("g", policy, itertools.count(1), Counter(), lambda: 0.5)


class Broker:
    """One queue, which keeps its order when events go back to it."""

    def __init__(self):
        self.waiting = []
        self.unacked = {}
        self.reconnect()

    def reconnect(self):
        self.give_back(list(self.unacked))
        self.handle, self.tags = new_handle(self), itertools.count(1)

    def deliver(self, count):
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        deliveries = [
            Delivery(self.handle, next(self.tags), *pair, key=pair[0].topic) for pair in taken
        ]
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
class FakePendingPublish:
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
        self.tracker = new_tracker(self.policy)
        self.brokers = [Broker() for _ in range(brokers)]
        self.keys = keys
        self.leased, self.running, self.seen = [], [], []
        self.pending_publishes, self.copies, self.sleeps = [], [], []
        self.approvals = []  # Each event that a handler approved, with what it had published.
        self.dead, self.parked, self.acked = Counter(), Counter(), Counter()
        self.lost_any = False
        for broker in self.brokers:
            broker.waiting = [(Message(key, b"", id=str(n)), False) for n, key in enumerate(keys)]
        self.deliver(0, 2)

    @rule(which=PICK, count=st.integers(1, 4))
    def deliver(self, which, count):
        self.tracker.receive(self.brokers[which % len(self.brokers)].deliver(count))
        self.perform()

    @precondition(lambda self: self.tracker.ready and not self.tracker.draining)
    @rule(count=st.integers(1, 3))
    def lease(self, count):
        self.leased += self.tracker.take(min(count, len(self.tracker.ready)))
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
        self.tracker.put_back(jobs)
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_publishes(self, which):
        self.pending_publishes.append(pending_publish := FakePendingPublish())
        self.running[which % len(self.running)].published.append(pending_publish)

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_returns(self, which):
        call = self.running.pop(which % len(self.running))
        if not self.policy.manual:
            self.approve([call], call.published)
        if unsafe := [
            pending_publish for pending_publish in call.published if not pending_publish.safe
        ]:
            self.wait_for(unsafe, self.tracker.returned((call.serial,), len(unsafe)))
        else:
            self.tracker.succeeded([call.serial])
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK, then=st.sampled_from(["retry", "give_up", "requeue"]))
    def handler_raises(self, which, then):
        call = self.running.pop(which % len(self.running))
        call.decided = True
        self.tracker.failed((call.serial,), FAILED, then)
        self.tracker.call_ended((call.serial,))
        self.perform()

    @precondition(lambda self: self.running)
    @rule(which=PICK)
    def handler_times_out_and_runs_on(self, which):
        call = self.running[which % len(self.running)]
        call.decided = True
        self.tracker.failed((call.serial,), DeadLetterCause("timeout", "slow"), "retry")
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
        unsafe = [pending_publish for pending_publish in published if not pending_publish.safe]
        decision = Decided(call.serial, verb, multiple, requeue)
        unstarted = [serial for serial, _ in self.leased]
        self.wait_for(unsafe, self.tracker.decided(decision, len(unsafe), unstarted))
        self.perform()

    @precondition(lambda self: self.pending_publishes)
    @rule(which=PICK, safe=st.booleans())
    def broker_answers_a_publish(self, which, safe):
        pending_publish = self.pending_publishes.pop(which % len(self.pending_publishes))
        pending_publish.safe = safe
        for serials in pending_publish.waiting:
            self.tracker.confirmed(serials, None if safe else REFUSED)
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
            copy.broker.waiting.append((copy.message, False))
        self.tracker.republished(copy.serial, None if safe else REFUSED)
        self.perform()

    @precondition(lambda self: self.sleeps)
    @rule(which=PICK)
    def backoff_ends(self, which):
        self.tracker.due(self.sleeps.pop(which % len(self.sleeps)))
        self.perform()

    @rule(which=PICK)
    def lose_channel(self, which):
        broker = self.brokers[which % len(self.brokers)]
        self.revoke()
        self.lost_any = True
        self.tracker.lost(broker.handle, failed=True)
        broker.reconnect()
        self.perform()

    @precondition(lambda self: len(self.seen) > 2 and not self.tracker.draining)
    @rule()
    def drain(self):
        self.revoke()
        self.tracker.drain()
        self.perform()

    @invariant()
    def no_event_is_lost(self):
        for n in range(len(self.keys)):
            assert self.with_brokers(n) or self.dead[n] or self.approved(n)

    def teardown(self):
        if not hasattr(self, "tracker"):
            return
        tracker = self.tracker
        for _ in range(200):
            if self.pending_publishes:
                self.broker_answers_a_publish(0, True)
            elif self.copies:
                self.broker_answers_a_copy(0, True)
            elif self.running:
                self.handler_returns(0)
            elif self.sleeps:
                self.backoff_ends(0)
            elif self.leased:
                self.start_call()
            elif tracker.ready:
                self.lease(1)
            elif unsettled := [call for call in self.seen if call.serial in tracker.held]:
                self.seen.append(unsettled[0])
                self.settle_by_hand(0, "ack", False, False)
            elif not tracker.draining and any(broker.waiting for broker in self.brokers):
                self.deliver(int(not self.brokers[0].waiting), 4)
        assert not tracker.held and not tracker.states and not tracker.publishing()
        assert not any(broker.unacked for broker in self.brokers)
        for n in range(len(self.keys)):
            assert self.with_brokers(n) or self.dead[n] or self.approved(n)
            assert tracker.draining or not self.with_brokers(n)
            if not self.lost_any and len(self.brokers) == 1:
                # With no fault there is no repeat either: each event has exactly one end.
                handled = self.acked[n] - self.parked[n] - self.dead[n]
                assert sorted([handled, self.dead[n], self.with_brokers(n)]) == [0, 0, 1]
        if not self.lost_any and not tracker.draining:
            assert tracker.counters["acked"] + self.dead.total() == len(self.keys)

    def approve(self, calls, published):
        for call in calls:
            if not call.decided:
                self.approvals.append((number(call.delivery), list(published)))

    def approved(self, n):
        return any(
            n == m and all(g.safe for g in pending_publishes)
            for m, pending_publishes in self.approvals
        )

    def with_brokers(self, n):
        messages = [message for broker in self.brokers for message, _ in broker.waiting]
        messages += [message for broker in self.brokers for message in broker.unacked.values()]
        return sum(message.id == str(n) for message in messages)

    def wait_for(self, pending_publishes, serials):
        for pending_publish in pending_publishes:
            if pending_publish in self.pending_publishes:
                pending_publish.waiting.append(serials)
            else:
                self.tracker.confirmed(serials, REFUSED)

    def perform(self):
        tracker = self.tracker
        self.copies += [effect for effect in tracker.effects if isinstance(effect, Republish)]
        self.sleeps += [effect.serial for effect in tracker.effects if isinstance(effect, Sleep)]
        for broker in self.brokers:
            # A tag that is settled twice, or was never given, is a KeyError here.
            broker.give_back(tracker.requeues[broker.handle])
            for tag in tracker.acks[broker.handle]:
                n = int(broker.unacked.pop(tag).id)
                assert self.approved(n) or self.dead[n] or self.parked[n]
                self.acked[n] += 1
        assert not tracker.rejects
        for output in (tracker.effects, tracker.acks, tracker.requeues):
            output.clear()


TestSettlement = Settlement.TestCase
TestSettlement.settings = settings(
    max_examples=150, stateful_step_count=40, deadline=None, suppress_health_check=list(HealthCheck)
)


def deliveries(handle, numbers, *, redelivered=False):
    return [
        Delivery(handle, tag, Message("k", b"", id=str(n)), redelivered, key="k")
        for tag, n in enumerate(numbers, 1)
    ]


def handle_all(tracker):
    order = []
    while tracker.ready:
        [(serial, delivery)] = tracker.take(1)
        order.append(number(delivery))
        tracker.succeeded([serial])
    return order


def test_a_multiple_ack_holds_all_its_events_until_the_handlers_publish_is_safe():
    tracker, handle = new_tracker(Policy(batch=3)), new_handle()
    tracker.receive(deliveries(handle, [0, 1, 2]))
    last, _ = tracker.take(3)[-1]
    awaiting = tracker.decided(Decided(last, "ack", multiple=True), 1, ())
    assert not tracker.acks[handle]
    tracker.confirmed(awaiting, None)
    assert tracker.acks[handle] == [1, 2, 3]


def test_large_transient_retries_soon_count_towards_prefetch():
    tracker = new_tracker(Policy(attempts=2))
    handle = Origin("broker", SOURCE, object(), Capabilities(False, False, False, "memory"))

    def fail_all(count):
        large = Message("k", bytes(1 << 20))
        tracker.receive([Delivery(handle, tag, large) for tag in range(1, count + 1)])
        serials = [serial for serial, _ in tracker.take(count)]
        tracker.failed(serials, DeadLetterCause("failed", "no"), "retry")
        return serials, len(tracker.acks.pop(handle, ()))

    serials, freed = fail_all(100)
    assert freed == 32
    for serial in serials:
        tracker.due(serial)
    again = [serial for serial, _ in tracker.take(100)]
    later, freed = fail_all(1)
    assert freed == 0
    tracker.due(*later)
    tracker.succeeded([*again, tracker.take(1)[0][0]])
    tracker.acks.clear()
    assert fail_all(100)[1] == 32


def test_a_second_ack_does_not_end_the_wait_of_the_first():
    tracker, handle = new_tracker(Policy()), new_handle()
    tracker.receive(deliveries(handle, [0]))
    [(serial, _)] = tracker.take(1)
    tracker.decided(Decided(serial, "ack"), 1, ())
    tracker.confirmed(tracker.decided(Decided(serial, "ack"), 1, ()), None)
    assert not tracker.acks[handle]


def test_a_redelivery_takes_the_outcome_of_the_call_that_still_runs():
    tracker, old, new = new_tracker(Policy(keyed=True)), new_handle(), new_handle()
    tracker.receive(deliveries(old, [0, 1]))
    [(serial, _)] = tracker.take(1)
    tracker.lost(old, failed=True)
    tracker.receive(deliveries(new, [0, 1], redelivered=True))
    tracker.succeeded([serial])
    assert handle_all(tracker) == [1]
    assert tracker.acks == {new: [1, 2]}


def test_a_key_ends_on_its_newest_event_when_an_older_ack_was_lost():
    tracker, old, new = new_tracker(Policy(keyed=True)), new_handle(), new_handle()
    tracker.receive(deliveries(old, [0, 1]))
    tracker.succeeded([tracker.take(1)[0][0]])
    [(running, _)] = tracker.take(1)
    tracker.lost(old, failed=True)
    tracker.receive(deliveries(new, [0, 1], redelivered=True))
    tracker.succeeded([running])
    assert handle_all(tracker) == [0, 1]


def test_a_key_keeps_its_order_when_one_of_two_brokers_is_lost():
    tracker, east, west = new_tracker(Policy(keyed=True, dedupe=True)), new_handle(), new_handle()
    tracker.receive(deliveries(east, [0]))
    tracker.receive(deliveries(west, [0, 1]))
    tracker.lost(east, failed=True)
    assert handle_all(tracker) == [0, 1]
    assert tracker.acks == {west: [1, 2]}


def test_a_dead_letter_whose_key_function_fails_is_looked_at_again():
    tracker = new_tracker(Policy(keyed=True))
    [letter] = deliveries(new_handle(dead_letter_target="none"), [7])
    tracker.receive([letter._replace(key=object(), key_failure=FAILED)])
    tracker.due(tracker.effects.pop().serial)
    [(again,)] = tracker.effects.pop()
    tracker.receive([again._replace(key="k", key_failure=None)])
    assert handle_all(tracker) == [7]


def test_a_dead_letter_whose_key_has_failed_is_no_copy_of_itself_after_a_lost_channel():
    tracker = new_tracker(Policy(keyed=True, dedupe=True))
    old, new = new_handle(dead_letter_target="none"), new_handle(dead_letter_target="none")
    [letter] = deliveries(old, [7])
    tracker.receive([letter._replace(key=object(), key_failure=FAILED)])
    tracker.due(tracker.effects.pop().serial)
    [(again,)] = tracker.effects.pop()
    tracker.receive([again._replace(key="k", key_failure=None)])
    tracker.lost(old, failed=True)
    tracker.receive(deliveries(new, [7]))
    assert handle_all(tracker) == [7]


def test_an_event_with_no_id_does_not_take_the_failure_of_an_earlier_one_like_it():
    tracker, old, new = new_tracker(Policy()), new_handle(None, "owner"), new_handle(None, "owner")
    message = Message("door", b"open")
    tracker.receive([Delivery(old, 1, message)])
    tracker.failed([tracker.take(1)[0][0]], FAILED, "retry")
    tracker.now = 300
    tracker.receive([Delivery(old, 2, message)])
    tracker.lost(old, failed=True)
    tracker.receive([Delivery(new, 1, message, True)])
    assert len(tracker.ready) == 1 and not tracker.rejects[new]


def test_a_dead_letter_that_is_sent_again_after_a_lost_channel_keeps_its_key():
    tracker, old, new = new_tracker(Policy(keyed=True)), new_handle(), new_handle()
    tracker.receive(deliveries(old, [0, 1]))
    [(serial, _)] = tracker.take(1)
    tracker.failed([serial], FAILED, "retry")
    tracker.call_ended([serial])
    tracker.lost(old, failed=True)
    tracker.republished(serial, REFUSED)
    tracker.receive(deliveries(new, [0, 1], redelivered=True))
    assert not tracker.ready
    tracker.republished(tracker.effects[-1].serial, None)
    assert handle_all(tracker) == [1]

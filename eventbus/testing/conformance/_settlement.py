"""Tests of acks, retries and dead letters."""

import sys
from itertools import pairwise
from typing import Any

import pytest

from actors.supervision._clock import monotonic
from eventbus import Bus, Event, Group, Reject, Retry
from eventbus.testing.conformance._fixtures import (
    TIMEOUT,
    ConformanceBase,
    EventPipe,
    Inbox,
    Rig,
    fail,
)

_LONG = 0.5
"""From this delay on, a retry waits with the broker or in the store if it can."""


def _fail_once(event: Event[Any]) -> None:
    if event.attempt == 1:
        fail(event)


def _dead_letter(pipe: EventPipe, count: int) -> Inbox:
    """Make dead letters of `count` events, with a handler that succeeds from then on."""
    inbox: Inbox = pipe.listen(lambda event: fail(event) if len(inbox.events) <= count else None)
    pipe.send(range(count))
    pipe.letters(count)
    return inbox


class SettlementTests(ConformanceBase):
    """Acks, retries and dead letters."""

    def test_a_handler_that_returns_acks(self, dedicated: EventPipe) -> None:
        dedicated.feed(range(5))
        dedicated.reach("acked", 5)
        assert dedicated.rest() == []

    def test_an_async_handler_is_awaited(self, pipe: EventPipe) -> None:
        async def handle(event: Event[Any]) -> None:
            raise Reject(f"saw {event.data}")

        pipe.subscribe(handle)
        pipe.send([7])
        assert [letter.error for letter in pipe.letters()] == ["saw 7"]

    def test_a_failure_is_tried_once_and_holds_up_nothing(self, either: EventPipe) -> None:
        inbox = either.feed([0, 1], lambda event: 1 / event.data)
        assert inbox.wait(2) == [0, 1]
        (letter,) = either.letters()
        assert (letter.event.data, letter.group) == (0, either.name)
        assert (letter.reason, letter.attempts) == ("failed", 1)
        assert "ZeroDivisionError" in letter.error
        assert inbox.data == [0, 1]

    def test_sys_exit_in_a_handler_is_a_failure_like_any_other(self, pipe: EventPipe) -> None:
        inbox = pipe.feed([0, 1], lambda event: event.data or sys.exit(3))
        assert inbox.wait(2) == [0, 1]
        assert [letter.error for letter in pipe.letters()] == ["SystemExit: 3"]
        assert pipe.bus.status().ready

    def test_reject_skips_the_retries(self, either: EventPipe) -> None:
        def refuse(event: Event[Any]) -> None:
            raise Reject("no such customer")

        inbox = either.feed([1], refuse, retry=Retry(delay=0))
        (letter,) = either.letters()
        assert (letter.reason, letter.error, inbox.data) == ("rejected", "no such customer", [1])

    def test_under_manual_settlement_returning_does_not_ack(self, dedicated: EventPipe) -> None:
        inbox = dedicated.deliver(range(3), settle="manual")
        inbox.events[0].ack()
        dedicated.reach("acked", 1)
        assert sorted(dedicated.rest()) == [1, 2]

    def test_acks_may_come_in_any_order(self, rig: Rig, dedicated: EventPipe) -> None:
        rig.need("free_acks")
        inbox = dedicated.deliver(range(3), settle="manual")
        inbox.events[1].ack()
        dedicated.reach("acked", 1)
        assert sorted(dedicated.rest()) == [0, 2]

    def test_multiple_covers_this_subscriptions_earlier_events_only(
        self, dedicated: EventPipe
    ) -> None:
        other = dedicated.rig.pipe(dedicated.bus, "dedicated", "other")
        other.deliver(["theirs"], settle="manual")
        inbox = dedicated.deliver(range(4), settle="manual")
        inbox.events[2].ack(multiple=True)
        dedicated.reach("acked", 3)
        assert (dedicated.rest(), other.rest()) == ([3], ["theirs"])

    def test_nack_brings_the_event_again_at_no_cost_in_attempts(self, either: EventPipe) -> None:
        inbox = either.feed(["again"], lambda event: None if event.redelivered else event.nack())
        inbox.wait(2)
        either.reach("acked", 1)
        assert [(e.attempt, e.redelivered) for e in inbox.events] == [(1, False), (1, True)]

    def test_nack_without_requeue_and_reject_make_dead_letters(self, either: EventPipe) -> None:
        inbox = either.deliver(range(3), settle="manual")
        inbox.events[1].nack(requeue=False, multiple=True)
        inbox.events[2].reject("stale")
        letters = either.letters(3)
        assert [letter.event.data for letter in letters] == [0, 1, 2]
        assert (letters[2].reason, letters[2].error) == ("rejected", "stale")

    def test_the_first_settlement_wins(self, either: EventPipe) -> None:
        def dither(event: Event[Any]) -> None:
            if event.data == "acked":
                event.ack()
                event.reject("too late")
                fail(event)
            event.reject("first")
            event.nack()
            event.ack()

        inbox = either.feed(["acked", "rejected"], dither, retry=Retry(delay=0))
        assert [(one.event.data, one.error) for one in either.letters()] == [("rejected", "first")]
        assert inbox.data == ["acked", "rejected"]

    def test_what_a_handler_publishes_is_safe_before_its_ack(self, dedicated: EventPipe) -> None:
        onward, receipts = dedicated.rig.pipe(dedicated.bus, "dedicated", "onward"), []
        onward.declare()
        dedicated.listen(lambda event: receipts.append(onward.publish(event.data)))
        for n in range(50):
            dedicated.publish(n)

        def all_acked() -> bool:
            acked = dedicated.count("acked")
            assert sum(receipt.done for receipt in receipts[:]) >= acked
            return acked == 50

        dedicated.until(all_acked)
        assert onward.listen().wait(50) == list(range(50))

    def test_a_handler_whose_publish_is_refused_has_failed(self, rig: Rig, pipe: EventPipe) -> None:
        rig.need("mandatory")
        void = rig.topic("void")
        pipe.feed(["cause"], lambda _: pipe.bus.publish(void, mandatory=True))
        assert [letter.event.data for letter in pipe.letters()] == ["cause"]
        assert pipe.count("acked") == 0

    # Retries.

    def test_retries_back_off_and_end_in_a_dead_letter(self, either: EventPipe) -> None:
        times: list[float] = []

        def handle(event: Event[Any]) -> None:
            times.append(monotonic())
            fail(event)

        inbox = either.feed(["doomed"], handle, retry=Retry(attempts=3, delay=0.03, factor=2))
        either.until(lambda: len(times) == 3)
        first, second = (later - earlier for earlier, later in pairwise(times))
        assert first >= 0.03 and second >= 0.06
        assert [(letter.reason, letter.attempts) for letter in either.letters()] == [("failed", 3)]
        assert [event.attempt for event in inbox.events] == [1, 2, 3]

    def test_a_retry_that_succeeds_leaves_nothing(self, dedicated: EventPipe) -> None:
        inbox = dedicated.feed(["flaky"], _fail_once, retry=Retry(delay=0.01))
        dedicated.reach("acked", 1)
        assert (inbox.data, dedicated.rest()) == (["flaky", "flaky"], [])

    def test_only_the_named_exceptions_are_retried(self, pipe: EventPipe) -> None:
        def handle(event: Event[Any]) -> None:
            raise {"key": KeyError, "value": ValueError}[event.data]

        pipe.feed(["key", "value"], handle, retry=Retry(attempts=3, delay=0, on=LookupError))
        assert {one.event.data: one.attempts for one in pipe.letters(2)} == {"key": 3, "value": 1}

    def test_a_long_retry_is_the_same_event_and_goes_to_the_failing_group_alone(
        self, rig: Rig, bus: Bus
    ) -> None:
        flaky = Inbox(_fail_once)
        bus.subscribe(rig.group("flaky", "orders/+"), flaky, retry=Retry(delay=_LONG))
        healthy = rig.listen(rig.group("healthy", "orders/+"))
        watcher = rig.listen(rig.topic("orders/+"))
        details: dict[str, Any] = {"headers": {"n": 1}, "id": "order-1", "correlation_id": "cart"}
        began = monotonic()
        topic = rig.topic("orders/v1.2" if rig.features.dots_in_words else "orders/new")
        bus.publish(topic, 7, **(details if rig.features.properties else {}))
        flaky.wait(2)
        assert monotonic() - began >= _LONG
        bus.wait_idle(TIMEOUT)
        first, second = (
            (e.topic, e.data, e.id, e.correlation_id, dict(e.headers), e.content_type, e.time)
            for e in flaky.events
        )
        assert first == second
        assert (flaky.events[1].attempt, healthy.data, watcher.data) == (2, [7], [7])

    def test_wait_idle_waits_for_a_long_retry(self, rig: Rig, bus: Bus) -> None:
        pipe = rig.pipe(bus, "queue")
        inbox = pipe.deliver(["flaky"], _fail_once, retry=Retry(delay=_LONG))
        bus.wait_idle(TIMEOUT)
        assert [event.attempt for event in inbox.events] == [1, 2]

    def test_a_thousand_waiting_retries_do_not_hold_up_healthy_events(
        self, rig: Rig, dedicated: EventPipe
    ) -> None:
        rig.need("parking")
        inbox = Inbox(lambda event: fail(event) if event.data == "sick" else None)
        dedicated.subscribe(inbox, retry=Retry(delay=200), prefetch=20)
        with rig.quiet():
            for count in (500, 1000):  # In halves, to stay within Mosquitto's default queue.
                dedicated.send(["sick"] * 500)
                inbox.wait(count)
            dedicated.send(["healthy"])
            dedicated.until(lambda: "healthy" in inbox.data)
        assert len(inbox.events) == 1001

    def test_a_waiting_retry_outlives_its_subscription(self, dedicated: EventPipe) -> None:
        dedicated.feed(["flaky"], fail, retry=Retry(delay=_LONG))
        dedicated.reach("retried", 1)
        dedicated.subscription.unsubscribe()
        assert dedicated.listen().wait() == ["flaky"]

    # Dead letters.

    def test_listing_gives_the_oldest_and_removes_nothing(self, either: EventPipe) -> None:
        _dead_letter(either, 5)
        assert [one.event.data for one in either.bus.dead_letters(either.name, limit=2)] == [0, 1]
        assert [letter.event.data for letter in either.letters()] == [0, 1, 2, 3, 4]

    def test_a_dead_letter_and_its_replay_are_the_event_as_it_was(self, durable: EventPipe) -> None:
        durable.rig.need("properties")
        inbox = durable.listen(lambda event: len(inbox.events) > 1 or 1 / 0)
        durable.publish({"id": 7}, id="order-7", headers={"n": 1}, correlation_id="cart")
        (letter,) = durable.letters()
        durable.bus.replay(durable.name)
        inbox.wait(2)
        original, replayed, listed = (
            (e.topic, e.data, e.id, e.correlation_id, dict(e.headers), e.time)
            for e in (*inbox.events, letter.event)
        )
        assert original == listed == replayed
        assert inbox.events[1].attempt == 1

    def test_priority_and_type_survive_a_retry_a_dead_letter_and_a_replay(
        self, durable: EventPipe
    ) -> None:
        durable.rig.need("properties")
        retry = Retry(attempts=2, delay=_LONG)
        inbox = durable.listen(lambda event: len(inbox.events) > 2 or 1 / 0, retry=retry)
        durable.publish(7, priority=9, type="OrderPlaced")
        inbox.wait(2)
        events = inbox.events[:2]
        if durable.rig.has("dead_letters"):
            (letter,) = durable.letters()
            durable.bus.replay(durable.name)
            inbox.wait(3)
            events += [letter.event, inbox.events[2]]
        assert {(event.priority, event.type) for event in events} == {(9, "OrderPlaced")}

    def test_replay_reaches_that_subscription_alone(self, rig: Rig, either: EventPipe) -> None:
        watcher = rig.listen(either.target) if isinstance(either.target, str) else Inbox()
        inbox = _dead_letter(either, 3)
        assert either.bus.replay(either.name) == 3
        assert inbox.wait(6) == [0, 1, 2, 0, 1, 2]
        assert either.letters(0) == []
        assert watcher.data == ([0, 1, 2] if isinstance(either.target, str) else [])

    def test_replay_and_discard_take_chosen_ids(self, rig: Rig, either: EventPipe) -> None:
        rig.need("properties")
        inbox, bus = _dead_letter(either, 4), either.bus
        ids = [str(event.id) for event in inbox.events]
        assert bus.discard(either.name, [ids[1], "unknown"]) == 1
        assert bus.replay(either.name, [ids[2]]) == 1
        assert inbox.wait(5)[4:] == [2]
        assert [letter.event.data for letter in either.letters()] == [0, 3]

    def test_discard_removes_them_all(self, either: EventPipe) -> None:
        inbox = _dead_letter(either, 3)
        assert [either.bus.discard(either.name) for _ in range(2)] == [3, 0]
        assert (either.letters(0), inbox.data) == ([], [0, 1, 2])

    def test_dead_letters_outlive_the_subscription_but_not_delete(
        self, dedicated: EventPipe
    ) -> None:
        dedicated.rig.need("declares")
        assert not isinstance(dedicated.source, str)
        _dead_letter(dedicated, 2)
        dedicated.subscription.unsubscribe()
        assert len(dedicated.letters()) == 2
        dedicated.bus.delete(dedicated.source)
        assert dedicated.letters(0) == []

    def test_a_transient_subscription_keeps_its_last_thousand(self, rig: Rig, bus: Bus) -> None:
        pipe = rig.pipe(bus, "transient")
        inbox = pipe.listen(lambda event: event.reject("unwanted"))
        with rig.quiet():
            for start in (0, 505):  # In halves, to stay within Mosquitto's default queue.
                pipe.send(range(start, start + 505))
                inbox.wait(start + 505)
            pipe.reach("dead", 1010)
        assert [letter.event.data for letter in pipe.letters(1000)] == list(range(10, 1010))

    def test_an_undecodable_event_keeps_its_body_and_reaches_no_handler(
        self, either: EventPipe
    ) -> None:
        inbox = either.feed([b"{broken", "fine"], codec="json")
        (letter,) = either.letters()
        assert (letter.reason, letter.event.body) == ("undecodable", b"{broken")
        assert inbox.wait() == ["fine"]

    def test_an_event_that_matches_no_pattern_of_its_group_is_a_dead_letter(self, rig: Rig) -> None:
        old = rig.pipe(rig.bus, "group")
        with old.subscribe(print) as subscription:
            subscription.wait_ready(TIMEOUT)
        old.send(["stray"])
        inbox = rig.listen(rig.topic("refunds"), group=old.name)
        assert [(one.reason, one.event.data) for one in old.letters()] == [("unmatched", "stray")]
        assert inbox.data == []

    def test_an_event_that_only_another_member_matches_reaches_that_one(self, rig: Rig) -> None:
        # Where acks keep their order, as on MQTT, each bus would need a client id of its own.
        rig.need("groups", "remote", "sharing", "free_acks")
        orders, refunds = rig.topic("orders"), rig.topic("refunds")
        group = rig.own(Group(f"{rig.word}-billing", [orders, refunds]))
        old = rig.pipe(rig.bus, "transient", "refunds")
        old.subscription = rig.bus.subscribe(orders, fail, group=group.name)
        old.subscription.wait_ready(TIMEOUT)
        if rig.bus.inspect(group.name).consumers is None:
            pytest.skip("The transport cannot count the members of a group.")
        rig.started_bus().subscribe(group, inbox := Inbox()).wait_ready(TIMEOUT)
        old.send(range(10))
        assert sorted(inbox.wait(10)) == list(range(10))
        assert {(event.attempt, len(event.headers)) for event in inbox.events} == {(1, 0)}
        assert old.count("dead") == 0

    def test_the_global_queue_takes_all_dead_letters_with_their_cause(self, rig: Rig) -> None:
        rig.need("dead_letters")
        before, after = rig.pipe(rig.bus, "dedicated"), rig.pipe(rig.bus, "queue", "later")
        _dead_letter(before, 1)
        with rig.bus.subscribe("!!GLOBAL_DLQ", inbox := Inbox()):
            after.feed([1], fail)
            assert sorted(inbox.wait(2)) == [0, 1]
        for event in inbox.events:
            cause = set(event.headers.values())
            assert {"failed", "ValueError: out of stock", (before, after)[event.data].name} <= cause
        assert before.letters(0) == after.letters(0) == []

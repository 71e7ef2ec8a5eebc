"""How an event is settled: by the way its handler ends, or by hand."""

from __future__ import annotations

import sys
from typing import Any

from eventbus import Event, Reject, Retry
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import Lane, Rig, fail, until


class SettlementTests(ConformanceBase):
    def test_a_handler_that_returns_acks(self, dedicated: Lane) -> None:
        dedicated.listen()
        dedicated.send(range(5))
        dedicated.reach("acked", 5)
        assert dedicated.rest() == []

    def test_an_async_handler_is_awaited(self, lane: Lane) -> None:
        async def handle(event: Event[Any]) -> None:
            raise Reject(f"saw {event.data}")

        lane.subscribe(handle)
        lane.send([7])
        assert [letter.error for letter in lane.letters()] == ["saw 7"]

    def test_a_failure_is_tried_once_and_holds_up_nothing(self, either: Lane) -> None:
        inbox = either.listen(lambda event: 1 / event.data)
        either.send([0, 1])
        assert inbox.wait(2) == [0, 1]
        (letter,) = either.letters()
        assert (letter.event.data, letter.group) == (0, either.name)
        assert (letter.reason, letter.attempts) == ("failed", 1)
        assert "ZeroDivisionError" in letter.error
        assert inbox.data == [0, 1]

    def test_sys_exit_in_a_handler_is_a_failure_like_any_other(self, lane: Lane) -> None:
        inbox = lane.listen(lambda event: event.data or sys.exit(3))
        lane.send([0, 1])
        assert inbox.wait(2) == [0, 1]
        assert [letter.error for letter in lane.letters()] == ["SystemExit: 3"]
        assert lane.bus.status().ready

    def test_reject_skips_the_retries(self, either: Lane) -> None:
        def refuse(event: Event[Any]) -> None:
            raise Reject("no such customer")

        inbox = either.listen(refuse, retry=Retry(delay=0))
        either.send([1])
        (letter,) = either.letters()
        assert (letter.reason, letter.error, inbox.data) == ("rejected", "no such customer", [1])

    def test_under_manual_settlement_returning_does_not_ack(self, dedicated: Lane) -> None:
        inbox = dedicated.listen(settle="manual")
        dedicated.send(range(3))
        inbox.wait(3)
        inbox.events[0].ack()
        dedicated.reach("acked", 1)
        assert sorted(dedicated.rest()) == [1, 2]

    def test_acks_may_come_in_any_order(self, rig: Rig, dedicated: Lane) -> None:
        rig.need("free_acks")
        inbox = dedicated.listen(settle="manual")
        dedicated.send(range(3))
        inbox.wait(3)
        inbox.events[1].ack()
        dedicated.reach("acked", 1)
        assert sorted(dedicated.rest()) == [0, 2]

    def test_multiple_covers_this_subscriptions_earlier_events_only(
        self, rig: Rig, dedicated: Lane
    ) -> None:
        other = rig.lane(dedicated.bus, "dedicated", "other")
        others, inbox = other.listen(settle="manual"), dedicated.listen(settle="manual")
        other.send(["theirs"])
        others.wait()
        dedicated.send(range(4))
        inbox.wait(4)
        inbox.events[2].ack(multiple=True)
        dedicated.reach("acked", 3)
        assert (dedicated.rest(), other.rest()) == ([3], ["theirs"])

    def test_nack_brings_the_event_again_at_no_cost_in_attempts(self, either: Lane) -> None:
        inbox = either.listen(lambda event: None if event.redelivered else event.nack())
        either.send(["again"])
        inbox.wait(2)
        either.reach("acked", 1)
        assert [(e.attempt, e.redelivered) for e in inbox.events] == [(1, False), (1, True)]

    def test_nack_without_requeue_and_reject_make_dead_letters(self, either: Lane) -> None:
        inbox = either.listen(settle="manual")
        either.send(range(3))
        inbox.wait(3)
        inbox.events[1].nack(requeue=False, multiple=True)
        inbox.events[2].reject("stale")
        letters = either.letters(3)
        assert [letter.event.data for letter in letters] == [0, 1, 2]
        assert (letters[2].reason, letters[2].error) == ("rejected", "stale")

    def test_the_first_settlement_wins(self, either: Lane) -> None:
        def dither(event: Event[Any]) -> None:
            if event.data == "acked":
                event.ack()
                event.reject("too late")
                fail(event)
            event.reject("first")
            event.nack()
            event.ack()

        inbox = either.listen(dither, retry=Retry(delay=0))
        either.send(["acked", "rejected"])
        assert [(one.event.data, one.error) for one in either.letters()] == [("rejected", "first")]
        assert inbox.data == ["acked", "rejected"]

    def test_what_a_handler_publishes_is_safe_before_its_ack(
        self, rig: Rig, dedicated: Lane
    ) -> None:
        onward, receipts = rig.lane(dedicated.bus, "dedicated", "onward"), []
        onward.declare()
        dedicated.listen(lambda event: receipts.append(onward.publish(event.data)))
        for n in range(50):
            dedicated.publish(n)

        def all_acked() -> bool:
            acked = dedicated.count("acked")
            assert sum(receipt.done for receipt in receipts[:]) >= acked
            return acked == 50

        until(all_acked, dedicated.bus.status)
        assert onward.listen().wait(50) == list(range(50))

    def test_a_handler_whose_publish_is_refused_has_failed(self, rig: Rig, lane: Lane) -> None:
        rig.need("mandatory")
        void = rig.topic("void")
        lane.listen(lambda _: lane.bus.publish(void, mandatory=True))
        lane.send(["cause"])
        assert [letter.event.data for letter in lane.letters()] == ["cause"]
        assert lane.count("acked") == 0

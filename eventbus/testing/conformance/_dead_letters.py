"""Listing, replaying and discarding dead letters."""

from __future__ import annotations

from typing import Any

from eventbus import Bus, Event
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, fail


def _kill(lane: Lane, count: int) -> Inbox:
    """Make dead letters of `count` events, with a handler that is well from then on."""

    def handle(event: Event[Any]) -> None:
        if len(inbox.events) <= count:
            fail(event)

    inbox = lane.listen(handle)
    lane.send(range(count))
    lane.letters(count)
    return inbox


class DeadLetterTests(ConformanceBase):
    def test_listing_gives_the_oldest_and_removes_nothing(self, either: Lane) -> None:
        _kill(either, 5)
        assert [one.event.data for one in either.bus.dead_letters(either.name, limit=2)] == [0, 1]
        assert [letter.event.data for letter in either.letters()] == [0, 1, 2, 3, 4]

    def test_a_dead_letter_and_its_replay_are_the_event_as_it_was(
        self, rig: Rig, durable: Lane
    ) -> None:
        rig.need("properties")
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

    def test_replay_reaches_that_subscription_alone(self, rig: Rig, either: Lane) -> None:
        watcher = Inbox()
        if isinstance(either.target, str):
            either.bus.subscribe(either.target, watcher)
        inbox = _kill(either, 3)
        assert either.bus.replay(either.name) == 3
        assert inbox.wait(6) == [0, 1, 2, 0, 1, 2]
        assert either.letters(0) == []
        assert watcher.data == ([0, 1, 2] if isinstance(either.target, str) else [])

    def test_replay_and_discard_take_chosen_ids(self, rig: Rig, either: Lane) -> None:
        rig.need("properties")
        inbox, bus = _kill(either, 4), either.bus
        ids = [str(event.id) for event in inbox.events]
        assert bus.discard(either.name, [ids[1], "unknown"]) == 1
        assert bus.replay(either.name, [ids[2]]) == 1
        assert inbox.wait(5)[4:] == [2]
        assert [letter.event.data for letter in either.letters()] == [0, 3]

    def test_discard_removes_them_all(self, either: Lane) -> None:
        inbox = _kill(either, 3)
        assert [either.bus.discard(either.name) for _ in range(2)] == [3, 0]
        assert (either.letters(0), inbox.data) == ([], [0, 1, 2])

    def test_dead_letters_outlive_the_subscription_but_not_delete(
        self, rig: Rig, dedicated: Lane
    ) -> None:
        rig.need("declares")
        assert not isinstance(dedicated.source, str)
        _kill(dedicated, 2)
        dedicated.subscription.unsubscribe()
        assert len(dedicated.letters()) == 2
        dedicated.bus.delete(dedicated.source)
        assert dedicated.letters(0) == []

    def test_a_transient_subscription_keeps_its_last_thousand(self, rig: Rig, bus: Bus) -> None:
        lane = rig.lane(bus, "transient")
        inbox = lane.listen(lambda event: event.reject("unwanted"))
        with rig.quiet():
            for start in (0, 505):  # In halves, to stay within Mosquitto's default queue.
                lane.send(range(start, start + 505))
                inbox.wait(start + 505)
            lane.reach("dead", 1010)
        assert [letter.event.data for letter in lane.letters(1000)] == list(range(10, 1010))

    def test_an_undecodable_event_keeps_its_body_and_reaches_no_handler(self, either: Lane) -> None:
        inbox = either.listen(codec="json")
        either.send([b"{broken", "fine"])
        (letter,) = either.letters()
        assert (letter.reason, letter.event.body) == ("undecodable", b"{broken")
        assert inbox.wait() == ["fine"]

    def test_an_event_that_matches_no_pattern_of_its_group_is_a_dead_letter(
        self, rig: Rig, bus: Bus
    ) -> None:
        old = rig.lane(bus, "group")
        with old.subscribe(print) as subscription:
            subscription.wait_ready(PATIENCE)
        old.send(["stray"])
        bus.subscribe(rig.topic("refunds"), inbox := Inbox(), group=old.name)
        assert [(one.reason, one.event.data) for one in old.letters()] == [("unmatched", "stray")]
        assert inbox.data == []

    def test_the_global_queue_takes_all_dead_letters_with_their_cause(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("dead_letters")
        before, after = rig.lane(bus, "dedicated"), rig.lane(bus, "queue", "later")
        _kill(before, 1)
        with bus.subscribe("!!GLOBAL_DLQ", inbox := Inbox()):
            after.listen(fail)
            after.send([1])
            assert sorted(inbox.wait(2)) == [0, 1]
        for event in inbox.events:
            cause = set(event.headers.values())
            assert {"failed", "ValueError: out of stock", (before, after)[event.data].name} <= cause
        assert before.letters(0) == after.letters(0) == []

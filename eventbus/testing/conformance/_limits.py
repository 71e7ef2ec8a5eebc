"""Limits, and each thing that can happen past one."""

from __future__ import annotations

import pytest

from eventbus import Bus, Full
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, until


def _flood(rig: Rig, lane: Lane, overflow: str) -> Inbox:
    """Send ten events to a queue of three, while its handler is busy with an earlier one."""
    rig.need("limits")
    gate = rig.gate()
    inbox = lane.listen(lambda _: gate.wait(), limit=3, overflow=overflow, prefetch=1)
    lane.send(["busy"])
    inbox.wait()
    lane.send(range(10))
    gate.set()
    until(lambda: 9 in inbox.data, lane.bus.status)
    return inbox


class LimitTests(ConformanceBase):
    @pytest.mark.parametrize("kind", ["group", "queue"])
    def test_a_limited_address_overflows_to_dead_letters(
        self, rig: Rig, bus: Bus, kind: str
    ) -> None:
        rig.need("limits")
        lane = rig.lane(bus, kind, limit=3)
        lane.declare()
        lane.send(range(10))
        letters = lane.letters(7)
        assert [(one.event.data, one.reason) for one in letters] == [
            (n, "overflow") for n in range(7)
        ]
        assert lane.listen().wait(3) == [7, 8, 9]

    def test_all_that_is_over_max_bytes_can_be_fetched_from_the_global_queue(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("limits")
        lane, bodies = rig.lane(bus, "queue", max_bytes=250), [bytes([n]) * 100 for n in range(6)]
        lane.declare()
        lane.send(bodies)
        bus.subscribe("!!GLOBAL_DLQ", dead := Inbox())
        assert dead.wait(4) == bodies[:4]
        assert all("overflow" in event.headers.values() for event in dead.events)
        assert lane.listen().wait(2) == bodies[4:]

    def test_drop_oldest_keeps_the_newest(self, rig: Rig, either: Lane) -> None:
        assert _flood(rig, either, "drop_oldest").data == ["busy", 7, 8, 9]
        assert either.letters(0) == []

    def test_dead_letter_keeps_the_oldest_aside(self, rig: Rig, either: Lane) -> None:
        assert _flood(rig, either, "dead_letter").data == ["busy", 7, 8, 9]
        letters = either.letters(7)
        assert [(one.event.data, one.reason) for one in letters] == [
            (n, "overflow") for n in range(7)
        ]

    def test_block_holds_up_the_publisher_and_loses_nothing(self, rig: Rig, either: Lane) -> None:
        rig.need("in_process")
        gate = rig.gate()
        inbox = either.listen(lambda _: gate.wait(), limit=3, prefetch=1)
        either.send([0])
        inbox.wait()
        either.send([1, 2, 3])
        with pytest.raises(Full):
            either.publish("refused", timeout=0.02)
        gate.set()
        for n in range(4, 20):
            either.publish(n, timeout=PATIENCE)
        assert inbox.wait(20) == list(range(20))

    def test_a_bus_that_is_not_started_is_full_at_once(self, rig: Rig) -> None:
        lane = rig.lane(rig.new_bus(max_pending=2))
        inbox = lane.listen()
        lane.publish(0)
        lane.publish(1)
        with pytest.raises(Full):
            lane.publish("refused")
        lane.bus.start()
        lane.send(range(2, 10))
        assert inbox.wait(10) == list(range(10))

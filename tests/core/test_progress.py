"""An event that finds no room is put back. It is a stall only while it keeps coming again."""

from unittest.mock import Mock

import pytest

from actors import stall
from actors.health import Readiness
from actors.subscription.progress import ProgressMonitor

CHECKS = round(stall.STALL_AFTER / stall.CHECK_EVERY)


class Turns:
    """Takes a subscription's turns, so that each check falls where the test puts it."""

    def __init__(self):
        self.health = Mock()
        self._tracker = Mock(held={}, ready=(), no_room=None, notifying=(), progress=0)
        self._tracker.keys.behind = 0
        self._tracker.publishing.return_value = self._tracker.refusal.return_value = None
        dispatcher, spec = Mock(calling=0), Mock(key="g", policy=Mock(keyed=False))
        dispatcher.exhausted.return_value = dispatcher.obstacle.return_value = None
        self._monitor = ProgressMonitor(
            Mock(), spec, Mock(), self._tracker, dispatcher, {}, lambda: None, self.health
        )

    def deliver_and_put_back(self):
        self._tracker.held[1] = Mock()
        self._end_turn()
        self._tracker.held.clear()
        self._tracker.no_room = "Full: no room"
        self._end_turn()

    def check(self):
        self._monitor.check()
        self._end_turn()

    def _end_turn(self):
        self._monitor.update(unclassified=False, blocked=False)


@pytest.mark.parametrize("checks_between", [1, 5])
def test_failures_that_are_too_quick_for_any_check_to_see_are_a_stall(checks_between):
    turns = Turns()
    for _ in range(2 * CHECKS // checks_between):
        turns.deliver_and_put_back()
        for _ in range(checks_between):
            turns.check()
    cause = "Its handler cannot go on, so its events are put back. Full: no room"
    turns.health.set.assert_called_once_with("g", Readiness.STALLED, cause)


def test_an_event_that_another_member_has_taken_is_no_stall():
    turns = Turns()
    turns.deliver_and_put_back()
    for _ in range(2 * CHECKS):
        turns.check()
    turns.health.set.assert_not_called()

"""A short campaign on delayed events and schedules, and its checker."""

import pytest

from tests.campaign.timers.checker import TimeChecker
from tests.campaign.timers.conductor import TimeCampaign


@pytest.mark.timeout(400)
def test_a_short_campaign_finds_nothing_wrong(tmp_path):
    campaign = TimeCampaign(
        1, 2, seconds=1, without=("suspend_member",), until=lambda seen: seen.counts["cancelled"]
    )
    checker = campaign.run(tmp_path, "sqlite")
    assert not checker.violations, checker.summary()
    assert set(+checker.faults) == {"kill_member", "kill_publisher"}


def tick(seconds, late=0):
    return "tick", f"tick@1970-01-01T00:00:{seconds:09.6f}Z", seconds + late


SOUND = [
    ("setup", "sqlite"),
    *[("safe", "kept"), ("arrived", "kept", 1, 1)],
    *[("safe", "gone"), ("cancelling", "gone"), ("cancel_returned", "gone", True)],
    *[tick(1), ("settling", 1.1), ("written", ["tick@1"])],
]
SAFE, CAME, CANCELLING = ("safe", "a"), ("arrived", "a", 5, 5), ("cancelling", "a")


def violations(*entries, after=SOUND):
    checker = TimeChecker()
    for time, (kind, *fields) in enumerate([*after, *entries]):
        checker.take("conductor", [kind, time, *fields])
    checker.conclude()
    return set(checker.violations)


def test_no_event_and_no_tick_may_be_early():
    assert violations(SAFE, CAME, CAME) == set()
    assert violations(SAFE, ("arrived", "a", 5, 4.999)) == {"early"}
    assert violations(tick(1.25, late=-0.001)) == {"early"}


def test_a_safe_event_must_come_unless_it_may_be_cancelled():
    assert violations(SAFE) == {"lost"}
    assert violations(SAFE, CANCELLING, ("cancel_returned", "a", False)) == {"lost"}
    assert violations(SAFE, CANCELLING) == violations(CAME, SAFE) == set()


def test_cancelling_and_falling_due_have_one_winner():
    won, lost = ("cancel_returned", "a", True), ("cancel_returned", "a", False)
    assert violations(SAFE, CANCELLING, won, CAME) == {"cancelled"}
    assert violations(SAFE, CANCELLING, CAME, won) == {"cancelled"}
    assert violations(SAFE, CANCELLING, CAME, lost) == set()


def test_every_tick_must_come_until_the_faults_end():
    end = "settling", 1.6
    assert violations(tick(1.5), tick(1.25), tick(1.25), end, tick(2)) == set()
    assert violations(tick(1.5), end) == violations(tick(1.25), end) == {"tick missed"}


def test_a_tick_may_be_written_only_once():
    assert violations(("written", ["tick@1", "tick@1"])) == {"tick repeated"}


def test_a_campaign_does_not_pass_by_doing_nothing():
    assert violations(("written", [])) == {"nothing tested"}
    assert violations(("setup", "rabbitmq"), after=[]) == {"nothing tested"}

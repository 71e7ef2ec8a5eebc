"""Short campaigns on real brokers."""

import pytest

from tests.campaign.broken import BROKEN
from tests.campaign.conductor import Campaign
from tests.campaign.faults import SHARES
from tests.campaign.summary import summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_a_short_campaign_finds_nothing_wrong(rabbit4, tmp_path):
    campaign = Campaign(
        1, faults=35, events=8000, seconds=14, without=("kill_rabbit", "long_silence")
    )
    checker = campaign.run([rabbit4], tmp_path)
    assert not checker.violations, summary(checker)
    assert checker.counts["safe"] >= 8000 and checker.counts["keyed"] >= 2000
    assert checker.crashes and checker.reasons["rejected"]


def test_each_bus_that_is_broken_on_purpose_is_caught(rabbit4, tmp_path):
    without = tuple(kind for kind in SHARES if kind != "resubscribe")

    def deafness_shows(checker):
        return "ready but deaf" in checker.violations

    campaign = Campaign(1, 6, 1500, 6, tuple(BROKEN), without, patience=1.5, until=deafness_shows)
    checker = campaign.run([rabbit4], tmp_path)
    found = checker.violations
    assert set(found) >= {"lost", "order", "late call", "ready but deaf"}, summary(checker)
    assert "plain event 7 of publisher.1" in found["lost"]
    assert any("though the broker sent it first" in detail for detail in found["order"])
    assert all(detail.startswith("sensor.1") for detail in found["ready but deaf"])

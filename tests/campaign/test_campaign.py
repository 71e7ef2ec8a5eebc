"""Short campaigns on real brokers."""

import pytest

from tests.campaign.broken import BROKEN
from tests.campaign.conductor import Campaign
from tests.campaign.faults import SHARES
from tests.campaign.summary import summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
STALLED = "quorum event 3 of publisher.1,"


def test_a_short_campaign_finds_nothing_wrong(rabbit4, tmp_path):
    """One of each fault, but for those that take longest. `crowded_key` is a longer `hung_key`."""
    without = ("kill_rabbit", "long_silence", "hung_key", "hot_key")
    campaign = Campaign(1, faults=40, events=8000, seconds=14, without=without)
    checker = campaign.run([rabbit4], tmp_path)
    assert not checker.violations, summary(checker)
    assert checker.counts["safe"] >= 8000 and checker.counts["keyed"] >= 2000
    assert checker.crashes and checker.reasons["rejected"] and checker.reasons["crashed"]
    assert checker.counts["stores filled"] and checker.progress.reports


def test_each_bus_that_is_broken_on_purpose_is_caught(rabbit4, tmp_path):
    without = tuple(kind for kind in SHARES if kind != "resubscribe")

    broken = tuple(name for name in BROKEN if name != "crashes")  # That takes many restarts.

    def slow_ones_show(checker):
        found = checker.violations
        stalls = found.get("silent stall", ())
        return "false readiness" in found and any(one.startswith(STALLED) for one in stalls)

    campaign = Campaign(1, 6, 1500, 6, broken, without, timeout=1.5, until=slow_ones_show)
    checker = campaign.run([rabbit4], tmp_path)
    found = checker.violations
    assert set(found) >= {"lost", "order", "late call", "false readiness"}, summary(checker)
    assert "plain event 7 of publisher.1" in found["lost"]
    assert any("though the broker sent it first" in detail for detail in found["order"])
    assert all(detail.startswith("sensor.1") for detail in found["false readiness"])
    assert any(detail.startswith(STALLED) for detail in found["silent stall"])
    assert any(detail.startswith("local.1") for detail in found["false stall"])

import pytest

from tests.campaign.checker import DEAF_TICKS, Checker
from tests.campaign.conductor import Campaign
from tests.campaign.faults import SHARES


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_campaign_finds_nothing_wrong(rabbit4, tmp_path):
    campaign = Campaign(
        1, faults=35, events=8000, seconds=14, without=("kill_rabbit", "long_silence")
    )
    checker, summary = campaign.run([rabbit4], tmp_path)
    assert not checker.violations, summary
    assert checker.counts["safe"] >= 8000
    assert checker.crashes and checker.reasons["rejected"]


@pytest.mark.timeout(400)
def test_the_checker_catches_a_bus_that_acks_early(rabbit4, tmp_path):
    without = tuple(kind for kind in SHARES if kind != "cut")
    campaign = Campaign(1, 2, 1000, seconds=1, broken=True, without=without, patience=1.5)
    checker, summary = campaign.run([rabbit4], tmp_path)
    assert "plain event 7 of publisher.1" in checker.violations["lost"], summary


def verdict(*entries):
    checker = Checker()
    for time, (kind, *fields) in enumerate(entries):
        checker.take("pool.1", [kind, time, *fields])
    checker.conclude()
    return set(checker.violations)


def handled(n, redelivered=False, began=0):
    return "handled", "keyed", "source", n, redelivered, 1, began


def test_a_safe_event_must_be_handled_or_dead_lettered():
    safe = "safe", "source", {"keyed": [0, 1]}
    assert verdict(safe, handled(0)) == {"lost"}
    assert not verdict(handled(0), safe, ("dead", "keyed", "source", 1, "failed"))


def test_a_key_may_repeat_but_not_run_out_of_order():
    assert verdict(handled(8), handled(0)) == {"order"}
    assert verdict(handled(8), handled(0, redelivered=True)) == {"order"}
    assert not verdict(("fault", "cut", "pool"), handled(8), handled(0, redelivered=True))
    assert not verdict(handled(0), handled(8), handled(0), handled(1))


def test_a_call_may_end_but_not_begin_after_its_unsubscribe():
    assert verdict(("unsubscribed", 1), handled(0, began=0.5)) == {"late call"}
    assert not verdict(("unsubscribed", 1), handled(0, began=-0.5))


def test_a_bus_may_be_deaf_only_if_it_says_so_or_nothing_is_sent():
    ready, unready = ("status", True, True, "ready"), ("status", False, True, "cut off")
    beacon, ticks = ("beacon", "rabbit"), DEAF_TICKS + 1
    assert verdict(*[beacon, ready] * ticks) == {"ready but deaf"}
    assert not verdict(*[beacon, ready, ("heard",)] * ticks)
    assert not verdict(*[beacon, unready] * ticks, *[ready] * ticks)


def test_steady_growth_is_a_leak():
    assert verdict(*[("usage", 50, 10 + n // 10, 3) for n in range(400)]) == {"leak"}
    assert not verdict(*[("usage", 50, 10 + n % 10, 3) for n in range(400)])

"""Short campaigns on real databases, and the checker of their tables."""

import pytest

from tests.campaign.bank.checker import BankChecker
from tests.campaign.bank.conductor import BankCampaign
from tests.campaign.bank.faults import SHARES
from tests.campaign.bank.ledger import ACCOUNTS, OPENING_BALANCE, REBATE


def campaign_of(setup, kinds, **options):
    """One fault of each of these kinds."""
    without = tuple(kind for kind in SHARES[setup] if kinds and kind not in kinds)
    return BankCampaign(1, len(kinds), seconds=1, without=without, **options)


def has_rolled_back(checker):
    ways = "rolled back with a savepoint", "rolled back with a transaction"
    return all(checker.counts[way] for way in ways) and checker.counts["transfers failed once"] > 1


_KILLS = "kill_member_after_commit", "kill_publisher_before_commit"
SHORT = {
    "sqlite": (*_KILLS, "kill_member", "suspend_publisher"),
    "postgres": (*_KILLS, "kill_postgres", "terminate_backend", "cut", "cut_mid_frame"),
    "outbox": (*_KILLS, "terminate_all_backends", "cut", "outage"),
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("setup", SHARES)
def test_a_short_campaign_finds_nothing_wrong(setup, request, tmp_path):
    postgres = request.getfixturevalue("postgres") if setup != "sqlite" else None
    rabbit = request.getfixturevalue("rabbit4") if setup == "outbox" else None
    campaign = campaign_of(setup, SHORT[setup], until=has_rolled_back)
    checker = campaign.run(tmp_path, postgres, rabbit)
    assert not checker.violations, checker.summary()
    assert set(checker.faults.elements()) == set(SHORT[setup])
    assert checker.counts["repeats stopped by the inbox"]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("broken", "faults", "violation", "words"),
    [
        ("inbox", ["kill_member_after_commit"], "repeated", "2 effects"),
        ("publish", [], "rolled back", "was never committed"),
        ("follow-up", [], "rolled back", "a call that never committed"),
        ("acks", [], "lost", "0 effects"),
    ],
)
def test_each_bus_that_is_broken_on_purpose_is_caught(broken, faults, violation, words, tmp_path):
    checker = campaign_of("sqlite", faults, broken=(broken,), until=has_rolled_back).run(tmp_path)
    assert set(checker.violations) == {violation, "money"}, checker.summary()
    assert any(words in detail for detail in checker.violations[violation])


_EFFECTS = [["transfer", "a", "call"], ["rebate", "a", "call"]]


def violations(*entries, effects=_EFFECTS, paid=10, received=10, left=()):
    """Of a campaign in which one transfer of 10 is committed."""
    balances = dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE)
    balances[0] -= paid - REBATE
    balances[1] += received - REBATE
    tables = "tables", [*balances.items()], [["a", 0, 1, 10]], effects, dict(left)
    checker = BankChecker()
    for time, (kind, *fields) in enumerate([*entries, tables]):
        checker.take("conductor", [kind, time, *fields])
    checker.conclude()
    return set(checker.violations)


def test_each_step_must_take_effect_once():
    assert violations() == set()
    assert violations(effects=_EFFECTS[:1]) == {"lost"}
    assert violations(effects=_EFFECTS + _EFFECTS[1:]) == {"repeated"}
    assert violations(effects=[*_EFFECTS, ["transfer", "b", "call"]]) == {"rolled back"}
    assert violations(effects=[*_EFFECTS, ["rebate", "a", "another"]]) == {"rolled back"}


def test_each_account_must_add_up_and_not_only_the_total():
    assert violations(paid=11) == violations(paid=20, received=20) == {"money"}


def test_no_event_may_be_left_in_any_queue():
    assert violations(left={"dead:transfers": 1}) == {"left over"}


def test_the_table_must_agree_with_what_the_publishers_saw():
    assert violations(("committed", ["a", "b"])) == {"commit undone"}
    assert violations(("rolled_back", "savepoint", ["a"])) == {"rollback undone"}
    assert violations(("interrupted", ["a"]), ("interrupted", ["b"])) == set()


def test_a_fault_counts_only_if_it_strikes_while_an_event_is_in_flight():
    planned, struck = ("planned", ["cut"]), ("struck", "cut")
    committed, arrived = ("committed", ["a"]), ("arrived", "a")
    assert violations(planned, committed, struck, arrived) == set()
    for entries in (
        (committed, ("fault", "cut", "member-1"), arrived),
        (struck, committed, arrived),
        (committed, arrived, struck),
        (arrived, committed, struck),
    ):
        assert violations(planned, *entries) == {"fault missed"}

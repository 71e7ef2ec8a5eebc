"""Short campaigns on a partitioned group, and their checker."""

import pytest

from tests.campaign.partitions.checker import KEYS, PARTITIONS, WORKERS, PartitionChecker
from tests.campaign.partitions.conductor import PartitionCampaign
from tests.campaign.partitions.faults import PartitionFaults


def campaign_of(setup, kinds, **options):
    """One fault of each of these kinds."""
    without = tuple(kind for kind in PartitionFaults.shares[setup] if kind not in kinds)
    return PartitionCampaign(1, len(kinds), seconds=1, without=without, **options)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_campaign_finds_nothing_wrong(rabbit4, tmp_path):
    kinds = "stop", "leave", "pause", "kill_owners", "cut"
    checker = campaign_of("quorum", kinds).run(tmp_path, "quorum", [rabbit4])
    assert not checker.violations, checker.summary()
    assert set(+checker.faults) == set(kinds)


@pytest.mark.timeout(400)
def test_a_broken_hand_over_is_caught(tmp_path):
    campaign = campaign_of("sqlite", ("stop", "leave", "pause"), broken=("hurried", "reversed"))
    checker = campaign.run(tmp_path, "sqlite")
    assert {"order", "repeated"} <= checker.violations.keys(), checker.summary()


A, B, KEY = "owner-1.1", "owner-2.1", "key-0"


def began(life, n, redelivered=True, key=KEY):
    return life, "began", key, n, redelivered


def ended(life, n, succeeded=True, key=KEY):
    return life, "ended", key, n, succeeded


def call(life, n, key=KEY):
    return began(life, n, key=key), ended(life, n, key=key)


def note(*entry):
    return "conductor", *entry


def fault(kind, victim):
    return note("fault", kind, victim), note("mended", kind, victim)


def judged(*entries):
    """The entries are two seconds apart, after two events of `KEY` were published."""
    checker, events = PartitionChecker(), [[KEY, 0], [KEY, 1]]
    for step, (life, kind, *fields) in enumerate(
        [note("sent", events), note("safe", events), *entries]
    ):
        checker.take(life, [kind, 2 * step, *fields])
    return checker


def violations(*entries):
    return set(judged(*entries).violations)


def test_a_safe_event_must_be_handled_and_a_partition_must_move():
    def verdict(*entries):
        (checker := judged(*entries)).conclude()
        return set(checker.violations)

    assert verdict(*call(A, 0), *call(B, 1)) == set()
    assert verdict(*call(A, 0), began(B, 1), ended(B, 1, False)) == {"lost"}
    assert verdict(*call(A, 0), *call(A, 1)) == {"nothing tested"}


def test_no_fault_excuses_an_event_that_begins_before_the_last_has_succeeded():
    assert violations(*call(A, 1)) == {"order"}
    assert violations(began(A, 0), ended(A, 0, False), *call(A, 1)) == {"order"}
    harm = note("killed", A), note("fault", "kill_rabbit", "rabbit")
    assert violations(began(A, 0), *harm, *call(B, 1)) == {"order"}


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ((), {"repeated"}),
        (fault("stop", "owner-1"), {"repeated"}),
        (fault("cut", "owner-2 to rabbit"), {"repeated"}),
        ((note("killed", "owner-1.2"), *fault("kill_member", "owner-1")), {"repeated"}),
        (fault("cut", "owner-1 to rabbit"), set()),
        (fault("kill_rabbit", "rabbit"), set()),
        ([note("killed", A)], set()),
    ],
)
def test_only_harm_to_the_member_that_handled_an_event_excuses_its_repeat(between, expected):
    assert violations(*call(A, 0), *between, *call(B, 0)) == expected


def test_calls_of_a_key_overlap_only_if_one_was_harmed_meanwhile():
    suspension = fault("suspend_member", "owner-1")
    assert violations(began(A, 0), began(B, 0)) == {"overlap"}
    assert violations(*suspension, began(A, 0), began(B, 0)) == {"overlap"}
    assert violations(began(A, 0), *suspension, began(A, 0)) == {"overlap"}
    assert violations(began(A, 0), *suspension, began(B, 0)) == set()
    assert violations(began(A, 0), (A, "dying"), began(B, 0)) == set()


def test_a_former_owner_starts_no_call_but_one_for_each_suspended_worker():
    taken = began(B, 0), ended(B, 0, False)
    late = began(A, 0, redelivered=False), ended(A, 0, False)
    assert violations(note("fault", "silence", "owner-1 to rabbit"), *taken, *late) == {"late call"}
    suspended = note("fault", "suspend_member", "owner-1")
    assert violations(suspended, *taken, *late * WORKERS) == set()
    assert violations(suspended, *taken, *late * (WORKERS + 1)) == {"late call"}


@pytest.mark.parametrize(
    ("first", "second", "working", "expected"),
    [
        (range(4), range(4, 8), PARTITIONS, set()),
        (range(4), range(5, 8), PARTITIONS, {"not one owner"}),
        (range(5), range(4, 8), PARTITIONS, {"not one owner"}),
        (range(5), range(5, 8), PARTITIONS, {"uneven"}),
        (range(4), range(4, 8), PARTITIONS - 1, {"stalled"}),
    ],
)
def test_a_group_recovers_with_even_shares_that_all_make_progress(first, second, working, expected):
    work = [entry for key in KEYS if KEYS[key] < working for entry in call(A, 0, key)]
    shares = (A, "holds", [*first]), (B, "holds", [*second])
    assert violations(note("calm", [A, B]), *work, *shares, note("calm_over")) == expected

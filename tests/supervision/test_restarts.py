import math
import random
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.supervision import (
    Backoff,
    Budget,
    Child,
    Escalation,
    Restart,
    Setback,
    Strategy,
    Supervisor,
)
from tests.supervision.stage import AT_ONCE, TIMEOUT, Puppet
from tests.support import wait_until


def trio(stage, strategy, **options):
    children = stage.child("a"), stage.child("b", **options), stage.child("c")
    supervisor = stage.supervise(*children, strategy=strategy)
    supervisor.running("a", "b", "c")
    stage.log.clear()
    return supervisor


def raising(*errors):
    """An `on_start` that raises each of these once."""
    left = list(errors)

    def starting(actor):
        if left:
            raise left.pop(0)

    return starting


def recording(counts):
    class Recording(Backoff):
        def _delay(self, failures):
            counts.append(failures)
            return 0

    return Recording()


@pytest.mark.parametrize(
    ("strategy", "story"),
    [
        (Strategy.ONE_FOR_ONE, "-b +b"),
        (Strategy.REST_FOR_ONE, "-b -c +b +c"),
        (Strategy.ONE_FOR_ALL, "-b -c -a +a +b +c"),
    ],
)
def test_the_strategy_says_who_restarts_and_in_what_order(stage, strategy, story):
    supervisor, error = trio(stage, strategy), ValueError()
    old = supervisor.child("b")
    old.tell(error)
    stage.expect(story)
    supervisor.running("a", "b", "c")
    assert supervisor.child("b") is not old
    assert [exit for exit in supervisor.exits if not exit[2]] == [("b", error, False)]
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("-c -b -a")


@pytest.mark.parametrize(
    ("restart", "ending", "returns"),
    [
        (Restart.PERMANENT, Puppet.stop, True),
        (Restart.PERMANENT, ValueError(), True),
        (Restart.TRANSIENT, Puppet.stop, False),
        (Restart.TRANSIENT, ValueError(), True),
        (Restart.TRANSIENT, Setback(), True),
        (Restart.TEMPORARY, Puppet.stop, False),
        (Restart.TEMPORARY, ValueError(), False),
        ("temporary", ValueError(), False),
    ],
)
def test_the_kind_of_child_says_whether_it_returns(stage, restart, ending, returns):
    supervisor = trio(stage, Strategy.REST_FOR_ONE, restart=restart)
    supervisor.child("b").tell(ending)
    if returns:
        stage.expect("-b -c +b +c")
        supervisor.running("b", "c")
    else:
        wait_until(lambda: supervisor.removed == ["b"])
        stage.expect("-b")
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("-c -b -a" if returns else "-c -a")


@pytest.mark.parametrize(
    ("restart", "story"),
    [(Restart.TRANSIENT, "-a -c -b +a +b +c"), (Restart.TEMPORARY, "-a -c -b +a +c")],
)
def test_a_child_stopped_for_a_sibling_returns_unless_temporary(stage, restart, story):
    trio(stage, Strategy.ONE_FOR_ALL, restart=restart).child("a").tell(ValueError())
    stage.expect(story)


def test_a_failed_start_holds_back_the_children_after_it(stage):
    first = stage.child("a", starting=raising(OSError(), OSError()))
    stage.supervise(first, stage.child("b"), strategy=Strategy.REST_FOR_ONE)
    stage.expect("-a -a +a +b")


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit), (object, TypeError)],
)
def test_a_child_that_cannot_be_made_counts_as_failed(stage, make, cause):
    supervisor = stage.supervise(Child("a", make, backoff=AT_ONCE), budget=Budget(2))
    assert supervisor.join(TIMEOUT)
    assert [type(error) for _, error, _ in supervisor.exits] == [cause] * 3


def test_a_spent_budget_stops_the_siblings_and_escalates(stage):
    supervisor = stage.supervise(stage.child("a"), stage.child("b"), budget=Budget(1, 1000))
    supervisor.running("a", "b")
    stage.log.clear()
    errors = ValueError("one"), ValueError("two")
    supervisor.add(stage.child("bad", starting=raising(*errors)))
    assert supervisor.join(TIMEOUT)
    stage.expect("-bad -bad -b -a")
    assert isinstance(supervisor.failure, Escalation)
    assert supervisor.failure.__cause__ is errors[1]
    assert "bad ended 2 times" in str(supervisor.failure)


def test_each_child_has_its_own_budget(stage):
    children = [stage.child(name, starting=raising(OSError())) for name in "abc"]
    supervisor = stage.supervise(*children, budget=Budget(1, 1000))
    supervisor.running("a", "b", "c")
    assert len(supervisor.exits) == 3


def test_old_failures_leave_the_budget(stage):
    slow = Backoff(first=0.03, jitter=0)
    child = stage.child("a", starting=raising(*[OSError()] * 4), backoff=slow)
    stage.supervise(child, budget=Budget(1, within=0.02))
    stage.expect("-a -a -a -a +a")


def test_setbacks_spend_no_budget_and_their_count_ends_with_a_start(stage):
    counts = []
    child = stage.child("a", starting=raising(*[Setback()] * 3), backoff=recording(counts))
    supervisor = stage.supervise(child, budget=Budget(0))
    supervisor.running("a")
    supervisor.child("a").tell(Setback())
    stage.expect("-a -a -a +a -a +a")
    assert counts == [1, 2, 3, 1]


def test_the_backoff_grows_with_short_runs_until_one_has_lasted(stage, monkeypatch):
    def end_a_run(error):
        before = len(counts)
        wait_until(lambda: supervisor.child("a"), TIMEOUT).tell(error)
        wait_until(lambda: len(counts) > before, TIMEOUT)

    counts = []
    supervisor = stage.supervise(stage.child("a", backoff=recording(counts)))
    for lasted in [math.inf] * 7 + [0, math.inf]:
        monkeypatch.setattr("actors.supervision._supervisor._LASTED", lasted)
        end_a_run(Setback())
    assert counts == [1, 1, 1, 1, 2, 3, 4, 1, 1]


def test_a_setback_may_bring_its_own_backoff(stage):
    class Slow(Setback):
        backoff = Backoff(first=0.2, jitter=0)

    began = time.monotonic()
    stage.supervise(stage.child("a", starting=raising(Slow()))).running("a")
    assert time.monotonic() - began >= 0.2


def test_the_backoff_grows_with_each_bug(stage):
    counts = []
    child = stage.child("a", starting=raising(*[OSError()] * 3), backoff=recording(counts))
    stage.supervise(child).running("a")
    assert counts == [1, 2, 3]


def test_a_backoff_doubles_up_to_its_most():
    backoff = Backoff(first=1, most=5)
    assert [backoff._ceiling(n) for n in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]


@given(st.floats(0, 100), st.floats(0, 100), st.floats(1, 10), st.floats(0, 1), st.integers(1))
def test_jitter_only_shortens_a_wait(first, most, factor, jitter, failures):
    backoff = Backoff(first, most, factor, jitter)
    ceiling = backoff._ceiling(failures)
    assert ceiling * (1 - jitter) <= backoff._delay(failures) <= ceiling <= most


def test_jitter_varies_and_leaves_the_programs_generator_alone():
    state = random.getstate()
    assert len({Backoff()._delay(1) for _ in range(20)}) > 10
    assert random.getstate() == state


def test_an_escalation_restarts_the_whole_branch_under_the_parent(stage):
    def branch():
        children = stage.child("x"), stage.child("y")
        inner.append(Supervisor(children, strategy=Strategy.REST_FOR_ONE, budget=Budget(0)))
        return inner[-1]

    inner = []
    root = stage.supervise(Child("branch", branch, backoff=AT_ONCE))
    stage.expect("+x +y")
    wait_until(lambda: inner[0].child("y")).tell(ValueError())
    stage.expect("-y -x +x +y")
    assert isinstance(root.exits[0][1], Escalation)
    assert root.shutdown(TIMEOUT)
    stage.expect("-y -x")
    assert inner[1].join(TIMEOUT)


def test_escalations_climb_to_the_root(stage):
    bad = stage.child("bad", starting=raising(KeyError("root cause")))
    branch = Child("branch", lambda: Supervisor([bad], budget=Budget(0)))
    root = stage.supervise(branch, budget=Budget(0))
    assert root.join(TIMEOUT)
    assert isinstance(root.failure.__cause__.__cause__, KeyError)

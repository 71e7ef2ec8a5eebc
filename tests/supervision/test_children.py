"""Children that come and go, need each other, and are shut down."""

import random
import sys
import sysconfig
import threading

import pykka
import pytest

from actors.supervision import Actor, Backoff, Budget, Child, Setback, Strategy, Supervisor
from tests.supervision.stage import AT_ONCE, TIMEOUT, Puppet
from tests.support import wait_until

any_strategy = pytest.mark.parametrize("strategy", Strategy)


def until_interrupted(actor):
    assert actor.interrupted.wait(TIMEOUT)


@any_strategy
def test_children_are_added_replaced_and_removed_while_running(stage, strategy):
    supervisor = stage.supervise(strategy=strategy)
    supervisor.add(stage.child("a"))
    stage.expect("+a")
    supervisor.add(stage.child("new")._replace(name="a"))
    stage.expect("-a +new")
    supervisor.remove("a")
    supervisor.remove("unknown")
    stage.expect("-new")
    wait_until(lambda: supervisor.removed == ["a"])
    assert supervisor.child("a") is None
    assert supervisor.exits == [("a", None, True)] * 2


def test_a_removal_cancels_a_replacement_that_waits(stage):
    go = threading.Event()
    supervisor = stage.supervise(stage.child("a", stopping=lambda a: go.wait(TIMEOUT)))
    supervisor.running("a")
    supervisor.add(stage.child("a"))
    supervisor.remove("a")
    go.set()
    wait_until(lambda: supervisor.removed == ["a"])
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("+a -a")


@any_strategy
def test_a_child_in_its_backoff_is_removed_at_once(stage, strategy):
    child = stage.child("a", starting=lambda a: 1 / 0, backoff=Backoff(1000, 1000))
    supervisor = stage.supervise(child, stage.child("b"), strategy=strategy)
    wait_until(lambda: supervisor.exits)
    supervisor.remove("a")
    wait_until(lambda: supervisor.removed == ["a"])
    supervisor.running("b")


def test_a_child_that_is_slow_to_start_holds_up_nobody(stage):
    supervisor = stage.supervise(stage.child("slow", starting=until_interrupted), stage.child("b"))
    stage.expect("+b")
    assert supervisor.child("slow") is None
    supervisor.remove("slow")
    stage.expect("+slow -slow")


@any_strategy
def test_a_child_starts_after_what_it_needs_and_gets_each_new_ref(stage, strategy):
    supervisor = stage.supervise(
        stage.child("c", needs=("b", "a", "a")),
        stage.child("b", needs=("a",)),
        stage.child("a"),
        strategy=strategy,
    )
    stage.expect("+a +b +c")
    supervisor.child("a").tell(ValueError())
    stage.expect("-a -c -b +a +b +c")
    supervisor.running("c")
    given = supervisor.child("c").ask(lambda actor: actor.needs, timeout=TIMEOUT)
    assert given == tuple(map(supervisor.child, "baa"))
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("-c -b -a")
    assert supervisor.failure is None


@any_strategy
def test_a_child_waits_while_what_it_needs_is_replaced_or_away(stage, strategy):
    supervisor = stage.supervise(
        stage.child("a"), stage.child("b", needs=("a",)), strategy=strategy
    )
    stage.expect("+a +b")
    supervisor.add(stage.child("a"))
    stage.expect("-b -a +a +b")
    supervisor.remove("a")
    stage.expect("-b -a")
    supervisor.add(stage.child("a"))
    stage.expect("+a +b")


def test_a_restart_for_the_sake_of_a_need_spends_no_budget(stage):
    children = stage.child("a"), stage.child("b", needs=("a",))
    supervisor = stage.supervise(*children, budget=Budget(0))
    stage.expect("+a +b")
    for _ in range(3):
        supervisor.child("a").tell(Setback())
        stage.expect("-a -b +a +b")


def test_mistakes_in_children_are_raised_to_the_caller(stage):
    with pytest.raises(ValueError, match="distinct"):
        Supervisor([stage.child("a"), stage.child("a")])
    with pytest.raises(ValueError, match="needs itself"):
        Supervisor([stage.child("a", needs=("a",))])
    supervisor = stage.supervise()
    with pytest.raises(TypeError, match=r"needs=\('db',\)"):
        supervisor.add(stage.child("a", needs="db"))
    with pytest.raises(TypeError, match="Child"):
        supervisor.add(Puppet)


def test_a_child_may_finish_its_work_before_the_next_one_stops(stage):
    class Drainer(Puppet):
        def on_shutdown(self):
            self.after(0.05, lambda a: (a.log.append("drained"), a.stop()))

    drainer = Child("b", lambda: Drainer(stage.log, "b"), shutdown=float("inf"))
    supervisor = stage.supervise(stage.child("a"), drainer)
    supervisor.running("a", "b")
    stage.log.clear()
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("drained -b -a")


def test_a_child_that_overruns_its_shutdown_is_interrupted_and_left_behind(stage, caplog):
    go = threading.Event()
    supervisor = stage.supervise(stage.child("a"), stage.child("stuck", shutdown=0.05))
    supervisor.running("a", "stuck")
    stuck = supervisor.child("stuck").ask(lambda actor: actor, timeout=TIMEOUT)
    stuck.ref.tell(lambda a: go.wait(TIMEOUT))
    stage.log.clear()
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("-a")
    assert stuck.interrupted.is_set()
    assert "'stuck' did not stop in 0.05 s" in caplog.text
    go.set()
    assert stuck.join(TIMEOUT)


def test_a_failing_interrupt_does_not_end_the_supervisor(stage):
    class Clumsy(Puppet):
        def interrupt(self):
            super().interrupt()
            raise OSError

    clumsy = Child("a", lambda: Clumsy(stage.log, "a", starting=until_interrupted))
    supervisor = stage.supervise(clumsy, stage.child("b"))
    supervisor.running("b")
    supervisor.remove("a")
    wait_until(lambda: supervisor.removed == ["a"])
    assert supervisor.failure is None


def test_nothing_starts_or_restarts_during_a_shutdown(stage):
    def meddle(actor):
        supervisor.add(stage.child("late"))
        supervisor.child("a").tell(ValueError())
        wait_until(lambda: supervisor.exits)

    supervisor = stage.supervise(stage.child("a"), stage.child("b", stopping=meddle))
    supervisor.running("a", "b")
    stage.log.clear()
    assert supervisor.shutdown(TIMEOUT)
    stage.expect("-a -b")


def test_shutdown_says_when_its_time_runs_out(stage):
    go = threading.Event()
    supervisor = stage.supervise(stage.child("a", stopping=lambda a: go.wait(TIMEOUT)))
    supervisor.running("a")
    assert not supervisor.shutdown(0.01)
    go.set()
    assert supervisor.shutdown(TIMEOUT)


@pytest.mark.parametrize("end", [Supervisor.stop, lambda s: s.ref.tell("unknown message")])
def test_a_supervisor_that_ends_abruptly_leaves_no_orphans(stage, end):
    children = stage.child("a", shutdown=float("inf")), stage.child("b")
    supervisor = stage.supervise(*children)
    supervisor.running("a", "b")
    stage.log.clear()
    end(supervisor)
    assert supervisor.join(TIMEOUT)
    stage.expect("-b -a")
    assert supervisor.child("a") is None


@any_strategy
@pytest.mark.parametrize("seed", range(4))
def test_random_changes_and_crashes_end_with_one_of_each_child(stage, strategy, seed):
    chance, names = random.Random(seed), "abcdef"
    children = {
        name: stage.child(
            name, needs=tuple(chance.sample(names[:at], min(at, chance.randrange(3))))
        )
        for at, name in enumerate(names)
    }
    supervisor = stage.supervise(strategy=strategy, budget=Budget(1000))
    for name in chance.choices(names, k=150):
        action = chance.randrange(5)
        if action == 0:
            supervisor.remove(name)
        elif action == 1 and (ref := supervisor.child(name)):
            ref.tell(Setback())
        else:
            supervisor.add(children[name])
        if chance.random() < 0.5:
            supervisor.settle()
    for name in chance.sample(names, len(names)):
        supervisor.add(children[name])
    supervisor.settle()
    supervisor.running(*names)
    assert supervisor.shutdown(TIMEOUT)
    assert supervisor.failure is None
    for name in names:
        story = [entry[0] for entry in stage.log if entry[1] == name]
        assert story == ["+", "-"] * (len(story) // 2)


class Light(Actor):
    hibernate_after = 0.0

    def __init__(self, *needs):
        super().__init__()

    def on_receive(self, message):
        raise message


def life_of(size, strategy, needs, profiler=None):
    """Start that many children, crash the one that all depend on, and shut down."""
    rounds = threading.Semaphore(0)

    class Counting(Supervisor):
        starts = 0

        def on_start(self):
            sys.setprofile(profiler)
            super().on_start()

        def on_child_started(self, name, ref):
            self.starts += 1
            if self.starts % size == 0:
                rounds.release()

    children = [
        Child(str(n), Light, needs=needs(n) if n else (), backoff=AT_ONCE) for n in range(size)
    ]
    supervisor = Counting(children, strategy=strategy)
    supervisor.spawn()
    assert rounds.acquire(timeout=100)
    supervisor.child("0").tell(Setback())
    assert rounds.acquire(timeout=100)
    assert supervisor.shutdown(100)


@any_strategy
def test_the_supervisors_work_is_linear_in_its_children(strategy):
    def calls(size):
        made = []
        life_of(size, strategy, lambda n: ("0",), lambda *event: made.append(None))
        return len(made)

    assert calls(400) < 6 * calls(100)


def test_a_chain_of_needs_may_be_longer_than_the_recursion_limit():
    life_of(sys.getrecursionlimit() + 100, Strategy.ONE_FOR_ONE, lambda n: (str(n - 1),))
    assert not pykka.ActorRegistry.get_by_class(Light)


@pytest.mark.slow
def test_twenty_thousand_children_stop_without_a_scan_of_the_registry(stage, monkeypatch):
    scans = []
    unregister = pykka.ActorRegistry.unregister
    monkeypatch.setattr(
        pykka.ActorRegistry, "unregister", lambda ref: (scans.append(ref), unregister(ref))
    )
    # Free-threaded Python takes many times as long to start a thread.
    count = 2000 if sysconfig.get_config_var("Py_GIL_DISABLED") else 20_000
    supervisor = stage.supervise(*(Child(str(n), Light) for n in range(count)))
    wait_until(lambda: len(supervisor.started) == count, 100)
    assert supervisor.shutdown(100)
    assert len(supervisor.removed) == count
    assert not [ref for ref in scans if ref.actor_class is Light]
    assert not pykka.ActorRegistry.get_by_class(Light)

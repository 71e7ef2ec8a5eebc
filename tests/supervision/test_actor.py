import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

from actors.supervision import Exit, Setback
from actors.supervision._mailbox import Mailbox
from tests.supervision.stage import TIMEOUT, Puppet
from tests.support import wait_until


def fail(actor):
    raise OSError("hook")


def exits(parent):
    return wait_until(lambda: [message for message in parent.got if isinstance(message, Exit)])


def test_messages_sent_before_the_start_and_before_a_stop_are_handled_in_order(stage):
    actor = Puppet(stage.log)
    for number in range(1000):
        actor.ref.tell(number)
    actor.stop()
    actor.ref.tell("late")
    assert stage.spawn(actor).join(TIMEOUT)
    assert actor.got == list(range(1000))


def test_on_turn_runs_once_for_all_that_was_waiting(stage):
    turns = []

    class Batcher(Puppet):
        def on_turn(self):
            turns.append(len(self.got))

    actor = Batcher(stage.log)
    for number in range(50):
        actor.ref.tell(number)
    stage.spawn(actor)
    wait_until(lambda: turns == [0, 50], message=lambda: turns)


@pytest.mark.parametrize("error", [ValueError("bug"), SystemExit(3), KeyboardInterrupt()])
def test_any_exception_runs_both_hooks_and_reaches_the_parent(stage, error):
    seen = []

    class Hooked(Puppet):
        def on_failure(self, exception_type, exception_value, traceback):
            seen.append(exception_value)

    parent = stage.puppet(name="parent")
    actor = stage.spawn(Hooked([], stopping=lambda a: seen.append(a.error)), parent.ref)
    actor.ref.tell(error)
    assert exits(parent) == [Exit(actor.ref, error)]
    assert seen == [error, error]


@pytest.mark.parametrize("hook", ["starting", "stopping"])
def test_a_failure_in_a_life_cycle_hook_reaches_the_parent(stage, hook):
    parent = stage.puppet()
    stage.puppet(parent.ref, **{hook: fail}).stop()
    assert str(exits(parent)[0].error) == "hook"


def test_a_failing_on_stop_does_not_hide_the_first_error(stage):
    parent = stage.puppet()
    stage.puppet(parent.ref, stopping=fail).ref.tell(ValueError("first"))
    assert str(exits(parent)[0].error) == "first"


def test_a_bug_is_logged_and_a_setback_is_not(stage, caplog):
    for error in (Setback("expected"), ValueError("bug")):
        actor = stage.puppet()
        actor.ref.tell(error)
        assert actor.join(TIMEOUT)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["bug"]


def test_an_instance_starts_only_once(stage):
    with pytest.raises(RuntimeError, match="Make a new one"):
        stage.puppet().spawn()


def test_join_times_out_and_never_waits_on_its_own_thread(stage):
    actor = stage.puppet()
    assert not actor.join(0.01)
    assert actor.ref.ask(Puppet.join, timeout=TIMEOUT) is False
    actor.stop()
    assert actor.join(float("inf"))


def test_a_running_actor_does_not_keep_the_program_alive():
    code = "from actors.supervision import Actor; Actor().spawn()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_an_idle_actor_keeps_no_message_alive(stage):
    def message(actor):
        return None

    actor, gone = stage.puppet(), weakref.ref(message)
    actor.ref.tell(message)
    del message
    wait_until(lambda: gone() is None)


def test_timers_fire_in_order_and_not_early(stage):
    actor, began = stage.puppet(), time.monotonic()
    actor.ref.tell(lambda a: [a.after(delay, delay) for delay in (0.2, 0, 0.1, float("inf"))])
    wait_until(lambda: len(actor.got) == 3)
    assert actor.got == [0, 0.1, 0.2]
    assert time.monotonic() - began >= 0.2


def test_a_timer_that_is_already_due_can_be_cancelled(stage):
    def begin(actor):
        timers = []
        actor.after(0, lambda a: timers[0].cancel())
        timers.append(actor.after(0, "cancelled"))
        actor.after(0, "kept")

    actor = stage.puppet(starting=begin)
    assert wait_until(lambda: actor.got) == ["kept"]


def test_a_repeating_timer_runs_until_it_is_cancelled(stage):
    def tick(actor):
        actor.got.append("tick")
        if len(actor.got) == 3:
            actor.timer.cancel()
            actor.after(0.05, "end")

    actor = stage.puppet(starting=lambda a: setattr(a, "timer", a.every(0.001, tick)))
    wait_until(lambda: "end" in actor.got)
    assert actor.got == ["tick", "tick", "tick", "end"]


def test_a_busy_inbox_does_not_starve_timers(stage):
    def again(actor):
        if not actor.got:
            actor.ref.tell(again)

    actor = stage.puppet(starting=lambda a: (a.after(0.01, "due"), again(a)))
    assert wait_until(lambda: actor.got) == ["due"]


def test_timers_ignore_the_wall_clock(stage, monkeypatch):
    actor = stage.puppet()
    actor.ref.ask(lambda a: a.after(3600, "hour"), timeout=TIMEOUT)
    later = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    actor.ref.tell(lambda a: a.after(0.01, "soon"))
    assert wait_until(lambda: actor.got) == ["soon"]


def test_cancelled_timers_do_not_pile_up(stage):
    def churn(actor):
        actor.after(1000, "first")
        for _ in range(10_000):
            actor.after(2000, "never").cancel()
        return len(actor._timers)

    assert stage.puppet().ref.ask(churn, timeout=TIMEOUT) < 200


@pytest.mark.parametrize(
    "start", [lambda a: a.every(0, "x"), lambda a: a.after(float("nan"), "x")], ids=["0", "nan"]
)
def test_a_timer_that_would_spin_is_refused(stage, start):
    with pytest.raises(ValueError, match="timer's"):
        stage.puppet().ref.ask(start, timeout=TIMEOUT)


class Sleeper(Puppet):
    hibernate_after = 0.0


@pytest.fixture
def parent(stage):
    return stage.spawn(Puppet([])).ref


def put_to_sleep(actor):
    thread = actor.ref.ask(lambda a: threading.current_thread(), timeout=TIMEOUT)
    thread.join(TIMEOUT)
    assert not thread.is_alive()


def test_a_hibernating_actor_has_no_thread_and_starts_only_once(stage, parent):
    actor = stage.spawn(Sleeper(stage.log), parent)
    put_to_sleep(actor)
    put_to_sleep(actor)
    assert actor.ref.stop(timeout=TIMEOUT)
    stage.expect("+actor -actor")


def test_a_hibernating_actor_lives_on_through_its_ref_alone(parent):
    ref = Sleeper([]).spawn(parent)
    ref.ask(lambda a: threading.current_thread(), timeout=TIMEOUT).join(TIMEOUT)
    gc.collect()
    assert ref.ask("hello", timeout=TIMEOUT) == "hello"
    assert ref.stop(timeout=TIMEOUT)


def test_a_pending_timer_keeps_an_actor_awake(stage, parent):
    actor = stage.spawn(Sleeper(stage.log, starting=lambda a: a.after(0.05, "due")), parent)
    assert wait_until(lambda: actor.got) == ["due"]


def test_a_message_that_comes_just_as_the_thread_leaves_is_handled(stage, parent):
    actor = Sleeper(stage.log)
    hibernate, late = actor.actor_inbox.hibernate, ["late"]

    def tell_then_hibernate(*callbacks):
        if late:
            actor.ref.tell(late.pop())
        hibernate(*callbacks)

    actor.actor_inbox.hibernate = tell_then_hibernate
    stage.spawn(actor, parent)
    assert wait_until(lambda: actor.got) == ["late"]


def test_racing_senders_never_lose_a_message_or_wake_two_threads(stage, parent):
    actor, busy, answers = stage.spawn(Sleeper(stage.log), parent), threading.Lock(), []

    def alone(actor):
        assert busy.acquire(blocking=False)
        time.sleep(0)  # Gives a second thread its chance.
        busy.release()
        return True

    def send():
        answers.extend([actor.ref.ask(alone, timeout=TIMEOUT) for _ in range(400)])

    senders = [threading.Thread(target=send) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for sender in senders:
            sender.start()
        for sender in senders:
            sender.join()
    finally:
        sys.setswitchinterval(interval)
    assert answers == [True] * 1200


@pytest.mark.parametrize("generations", [1, 2])
def test_a_message_is_handled_once_a_thread_can_be_started_again(
    stage, parent, monkeypatch, generations
):
    refused = []

    def refuse(thread):
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    line = []
    for _ in range(generations):
        line.append(stage.spawn(Sleeper(stage.log), line[-1].ref if line else parent))
    for actor in reversed(line):
        put_to_sleep(actor)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        line[-1].ref.tell(1)
        wait_until(lambda: len(refused) > 3, TIMEOUT)
    assert wait_until(lambda: line[-1].got, TIMEOUT) == [1]


def test_an_actor_with_no_parent_to_wake_it_keeps_its_thread(stage):
    ref = stage.spawn(Sleeper(stage.log)).ref
    threads = {ref.ask(lambda a: threading.current_thread(), timeout=TIMEOUT) for _ in range(200)}
    assert len(threads) == 1


def test_until_timer_sees_only_timers_that_are_pending(stage):
    def waits(actor):
        actor.after(1, "cancelled").cancel()
        before = actor._until_timer()
        actor.after(1000, "pending")
        return before, actor._until_timer()

    assert stage.puppet().ref.ask(waits, timeout=TIMEOUT) == (None, pytest.approx(1000, abs=100))


def test_a_wait_whose_time_runs_out_at_once_does_not_block_for_ever():
    mailbox, results = Mailbox(), []

    def wait_often():
        for number in range(50_000):
            mailbox.notify()
            results.extend([mailbox.wait(None), mailbox.wait((number % 50 + 1) * 1e-8)])

    threading.Thread(target=wait_often, daemon=True).start()
    wait_until(lambda: len(results) == 100_000, 60)
    assert results == [True, False] * 50_000

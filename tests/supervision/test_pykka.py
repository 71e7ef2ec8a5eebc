"""Each private hook of pykka that we use, seen through pykka's public interface."""

import random
import sys
import threading

import pykka
import pytest

from actors.supervision import Ref
from tests.supervision.stage import TIMEOUT, Puppet


class Stock(pykka.ThreadingActor):
    use_daemon_thread = True

    def on_receive(self, message):
        return message


def test_pykkas_own_start_gives_a_working_actor():
    log = []
    ref = Puppet.start(log)
    assert isinstance(ref, Ref)
    assert ref in pykka.ActorRegistry.get_by_class(Puppet)
    assert ref.ask(lambda a: threading.current_thread().daemon, timeout=TIMEOUT)
    assert ref.stop(timeout=TIMEOUT)
    assert log == ["+actor", "-actor"]
    assert ref not in pykka.ActorRegistry.get_all()


def test_a_proxy_reads_writes_and_calls(stage):
    proxy = stage.puppet().ref.proxy()
    proxy.name = "renamed"
    assert proxy.name.get(timeout=TIMEOUT) == "renamed"
    assert proxy.on_receive(7).get(timeout=TIMEOUT) == 7


def test_an_exception_under_an_ask_goes_to_the_asker_alone(stage):
    ref = stage.puppet().ref
    with pytest.raises(KeyError):
        ref.ask(KeyError(), timeout=TIMEOUT)
    assert ref.ask("alive", timeout=TIMEOUT) == "alive"


def test_an_exit_under_an_ask_does_not_exit_the_asker(stage):
    with pytest.raises(pykka.ActorDeadError):
        stage.puppet().ref.ask(SystemExit(), timeout=TIMEOUT)


def test_asks_behind_a_crash_are_answered(stage):
    actor = Puppet(stage.log)
    actor.ref.tell(ValueError())
    future = actor.ref.ask("hello", block=False)
    stage.spawn(actor)
    with pytest.raises(pykka.ActorDeadError):
        future.get(timeout=TIMEOUT)


def test_an_ask_that_saw_the_actor_alive_and_arrives_after_its_end_is_answered(stage):
    actor = stage.puppet()
    actor.stop()
    assert actor.join(TIMEOUT)
    actor.ref.is_alive = lambda: True
    for _ in range(2):
        with pytest.raises(pykka.ActorDeadError):
            actor.ref.ask("hello", timeout=TIMEOUT)


def test_a_tell_to_the_dead_is_dropped(stage):
    actor = stage.puppet()
    assert actor.ref.stop(timeout=TIMEOUT)
    actor.ref.tell("hello")
    assert actor.actor_inbox.empty()
    assert not actor.ref.stop(timeout=TIMEOUT)


def test_sys_exit_in_a_child_leaves_other_pykka_actors_untouched(stage):
    stock = Stock.start()
    supervisor = stage.supervise(stage.child("a"))
    supervisor.running("a")
    supervisor.child("a").tell(lambda a: sys.exit(1))
    stage.expect("+a -a +a")
    assert supervisor.shutdown(TIMEOUT)
    assert stock.ask("alive", timeout=TIMEOUT) == "alive"
    assert stock.stop(timeout=TIMEOUT)


def test_each_stop_takes_just_that_actor_from_the_registry():
    chance = random.Random(1)
    starts = (Stock.start, lambda: Puppet.start([]), lambda: Puppet([]).spawn())
    refs = [chance.choice(starts)() for _ in range(90)]
    ours = set(refs)
    while refs:
        assert refs.pop(chance.randrange(len(refs))).stop(timeout=TIMEOUT)
        assert [ref for ref in pykka.ActorRegistry.get_all() if ref in ours] == refs


def test_an_actor_that_gets_no_thread_is_not_left_in_the_registry(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    actor = Puppet([])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError):
        actor.spawn()
    assert actor.ref not in pykka.ActorRegistry.get_all()
    assert actor.join(0)

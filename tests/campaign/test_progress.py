"""The rule of progress and its converse, on histories that are made up."""

import os
import subprocess
import sys

import pytest

from tests.campaign.cast import KEYS, TICK, role_of
from tests.campaign.checker import Checker
from tests.campaign.progress import CROWD
from tests.campaign.starvation import Starvation
from tests.support import wait_until

DIRECT, STORED, BURST = "publisher.1", "stored.1", "publisher.1.1"
LIVES = ("keyed.1", "plain-1.1", "plain-2.1", "bridge.1", "far.1", STORED)
PARTS = {"keyed", "plain", "bridged", "dead", "bus"}


class History:
    """Every program is ready, and both brokers confirm beacons, unless a test says otherwise."""

    def __init__(self):
        self.checker, self.time, self.numbers = Checker(), 0.0, iter(range(1000, 10**6))
        self.passes(1)

    def add(self, life, kind, *fields):
        self.time += 1e-6
        self.checker.take(life, [kind, self.time, *fields])

    def safe(self, *numbers, stream="keyed", source=DIRECT):
        life, burst = (DIRECT, source) if source == BURST else (source, None)
        self.add(life, "safe", {stream: numbers}, burst)

    def call(self, n, outcome="handled", stream="keyed", source=DIRECT):
        self.add("keyed.1", "called", stream, source, n, outcome, False, 1, self.time)

    def burst(self, count):
        self.safe(*range(0, count * KEYS, KEYS), source=BURST)

    def traffic(self):
        self.safe(n := next(self.numbers))
        self.call(n)

    def passes(self, seconds, each=None, *, unready=None, absent=None, cpu=1, beacons=True):
        for _ in range(round(seconds / TICK)):
            self.time += TICK
            for broker in ("rabbit", "mosquitto") if beacons else ():
                self.add("conductor", "beacon", broker)
            for life in LIVES:
                if life != absent:
                    parts = {p for p in PARTS if (role_of(life).name, p) != unready}
                    self.add(life, "status", True, True, "ready", parts, cpu)
            if each:
                each()

    def found(self, kind="silent stall"):
        return self.checker.violations.get(kind, [])


@pytest.fixture
def history():
    return History()


@pytest.mark.parametrize("stream", ["keyed", "plain", "bridged"])
@pytest.mark.parametrize("source", [DIRECT, STORED])
def test_an_event_may_wait_for_ten_seconds_and_no_longer(history, stream, source):
    history.safe(0, stream=stream, source=source)
    history.passes(10)
    assert not history.found()
    history.passes(30)
    (detail,) = history.found()
    assert detail.startswith(f"{stream} event 0 of {source}")


def test_a_long_backlog_may_take_its_time(history):
    history.safe(*range(5))
    history.safe(0, source=STORED)
    for n in range(5):
        history.passes(9)
        history.call(n)
    history.call(0, source=STORED)
    history.passes(30)
    assert not history.found()


def test_later_events_are_no_progress_for_one_that_is_left_behind(history):
    history.safe(3)
    history.passes(11, history.traffic)
    assert history.found()


@pytest.mark.parametrize("outcome", ["handled", "failed"])
def test_calls_that_settle_nothing_new_are_no_progress(history, outcome):
    history.safe(0, 1)
    history.call(0, outcome)
    history.passes(11, lambda: history.call(0, outcome))
    assert history.found()


@pytest.mark.parametrize(
    ("life", "numbers", "redelivered", "progress"),
    [
        ("keyed.2", [0, 1, 2], True, True),
        ("keyed.2", [0, 0, 0], True, False),
        ("keyed.2", [0, 1, 2], False, False),
        ("keyed.1", [0, 1, 2], True, False),
    ],
)
def test_a_new_process_may_once_repeat_what_was_not_acked(
    history, life, numbers, redelivered, progress
):
    history.safe(*range(4))
    for n in range(3):
        history.call(n)
    for n in numbers:
        history.add(life, "called", "keyed", DIRECT, n, "handled", redelivered, 1, history.time)
        history.passes(9)
    assert bool(history.found()) != progress


@pytest.mark.parametrize(
    ("stream", "source", "unready", "excused"),
    [
        ("keyed", DIRECT, ("keyed", "keyed"), True),
        ("keyed", DIRECT, ("keyed", "bus"), False),
        ("keyed", DIRECT, ("far", "bridged"), False),
        ("keyed", DIRECT, ("stored", "bus"), False),
        ("keyed", STORED, ("stored", "bus"), True),
        ("plain", DIRECT, ("plain-2", "plain"), True),
        ("bridged", DIRECT, ("bridge", "bridged"), True),
    ],
)
def test_only_a_part_on_its_way_can_excuse_an_event(history, stream, source, unready, excused):
    history.safe(0, stream=stream, source=source)
    history.passes(9)
    history.passes(30, unready=unready)
    history.passes(9)
    assert bool(history.found()) != excused


def test_a_stored_event_may_follow_what_came_while_its_publisher_was_away(history):
    history.safe(0, source=STORED)
    history.safe(*range(3))
    history.passes(1, unready=("stored", "bus"))
    for n in range(3):
        history.passes(9)
        history.call(n)
    assert not history.found()


@pytest.mark.parametrize("held_up", [{"absent": "keyed.1"}, {"cpu": 0}, {"beacons": False}])
def test_time_does_not_count_while_a_process_or_its_broker_cannot_run(history, held_up):
    history.safe(0)
    history.passes(5)
    history.passes(60, **held_up)
    assert not history.found()
    history.passes(6)
    assert history.found()


def test_a_busy_machine_only_delays_the_verdict(history):
    history.safe(0)
    history.passes(39, cpu=0.25)
    assert not history.found()
    history.passes(2, cpu=0.25)
    assert history.found()


def test_a_rejected_event_waits_until_it_is_a_dead_letter(history):
    history.safe(0, 1)
    history.call(0, "rejected")
    history.call(1, "rejected")
    history.add("keyed.1", "dead", "keyed", DIRECT, 0, "rejected")
    history.passes(30, unready=("keyed", "dead"))
    assert not history.found()
    history.passes(11)
    (detail,) = history.found()
    assert "event 1 " in detail and "dead-lettered" in detail


def test_a_dead_letter_that_is_refused_is_no_stall_until_all_else_stops(history):
    history.add("conductor", "fault", "reject_publish", "keyed")
    history.safe(0, KEYS)
    history.call(0, "rejected")
    history.passes(30, history.traffic)
    assert not history.found()
    history.passes(11)
    assert len(history.found()) == 2


@pytest.mark.parametrize("refused", [True, False])
def test_others_go_on_past_a_refused_dead_letter_also_when_they_beat_their_receipts(
    history, refused
):
    if refused:
        history.add("conductor", "fault", "reject_publish", "keyed")
    history.safe(0)
    history.call(0, "rejected")
    history.passes(30, lambda: history.call(next(history.numbers)))
    assert bool(history.found()) != refused


def test_a_hung_call_excuses_its_own_key_and_no_other(history):
    history.add("conductor", "hung", BURST, True)
    history.burst(1200)
    history.passes(30, history.traffic)
    assert not history.found()
    history.safe(0)
    history.passes(11)
    history.add("conductor", "hung", BURST, False)
    history.passes(11)
    assert [detail.split(",")[0] for detail in history.found()] == [
        f"keyed event 0 of {DIRECT}",
        f"keyed event 0 of {BURST}",
    ]


@pytest.mark.parametrize("count", [1200, 2 * CROWD])
def test_a_hot_key_may_hold_up_others_only_if_it_is_crowded(history, count):
    numbers = iter(range(0, count * KEYS, KEYS))
    history.burst(count)
    history.safe(0)
    history.passes(11, lambda: history.call(next(numbers), source=BURST))
    assert len(history.found()) == (count < CROWD)


@pytest.mark.parametrize("count", [CROWD - 1, CROWD])
def test_a_blocked_key_may_be_reported_only_if_it_is_crowded(history, count):
    history.add("conductor", "hung", BURST, True)
    history.burst(count)
    history.add("keyed.1", "stalled", "a key is blocked")
    assert len(history.found("false stall")) == (count < CROWD)


@pytest.mark.parametrize(
    ("kind", "victim", "ago", "cause"),
    [
        ("reject_publish", "keyed", None, True),
        ("silence", "keyed to rabbit", 5, True),
        ("memory_alarm", "rabbit a@b", 5, True),
        ("memory_alarm", "rabbit a@b", 11, False),
        ("reject_publish", "parked", None, False),
        ("mqtt_acl", "mosquitto", None, False),
        ("suspend", "keyed", 0, False),
        ("cut", "keyed to rabbit", 0, False),
        ("hot_key", "keyed", None, False),
    ],
)
def test_a_stall_may_be_reported_only_after_a_cause(history, kind, victim, ago, cause):
    history.add("conductor", "fault", kind, victim)
    history.passes(20)
    if ago is not None:
        history.add("conductor", "mended", kind, victim)
        history.passes(ago)
    history.add("keyed.1", "stalled", "why")
    assert bool(history.found("false stall")) != cause
    assert history.checker.progress.reports == {f"after {kind}" if cause else "with no cause": 1}


def test_a_blocked_key_is_a_cause_for_those_that_publish_to_its_queue(history):
    history.add("conductor", "fault", "hung_key", "keyed")
    for life in (STORED, "sensor.1"):
        history.add(life, "stalled", "why")
    assert [detail.split()[0] for detail in history.found("false stall")] == ["sensor.1"]


def test_a_broker_that_confirms_nothing_is_a_cause(history):
    history.passes(5, beacons=False)
    history.add("keyed.1", "stalled", "why")
    history.passes(5)
    history.add("keyed.1", "stalled", "why")
    assert history.checker.progress.reports == {"after slow broker": 2}


def test_a_child_that_waits_for_a_processor_counts_as_starvation():
    spin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nwhile 1: pass"
    starvation = Starvation()
    children = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(3)]
    try:
        wait_until(lambda: starvation.cpu() < 0.5, 30)
    finally:
        for child in children:
            child.kill()
            child.wait()

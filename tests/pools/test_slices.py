"""A child that is given many jobs at once keeps the guarantees of one that is given each alone."""

import threading
import time

import pytest

from actors.messages import Members
from actors.subscription import dispatch, flow_control
from eventbus import Breaker, Bus, Retry, Telemetry
from eventbus._executors.process.slices import Slice
from tests.pools import handlers
from tests.support import wait_until
from tests.telemetry.conftest import otel  # noqa: F401

AGAIN = Retry(attempts=2, delay=0)


class Pool:
    """A subscription whose child is warm, and gets the jobs of each `give` in one slice."""

    def __init__(self, bus, folder, lent):
        self.bus, self.folder, self.lent = bus, folder, lent

    def start(self, **options):
        self.subscription = self.bus.subscribe(
            "job", handlers.note, processes=True, prefetch=100, **options
        )
        self.control = self.subscription._control
        for _ in range(100):
            self.bus.publish("job")
        self.bus.wait_idle(60)

    def give(self, *jobs, publish=None):
        self.control.workers = 0  # So that all are ready before the first is leased.
        before = self.control.counters["received"]
        for job in jobs:
            (publish or self.publish)(job)
        wait_until(lambda: self.control.counters["received"] == before + len(jobs), 30)
        self.lent.clear()
        self.subscription.resize(1)
        wait_until(lambda: self.lent, 30)
        return self.lent[0] + 1

    def publish(self, job, **options):
        self.bus.publish("job", [str(self.folder), job], **options)

    def calls(self):
        path = self.folder / "calls"
        return path.read_text().splitlines() if path.exists() else []

    def in_waiting_call(self):
        assert self.give("a", "b", "wait", "c", "d") == 5
        wait_until(lambda: "wait 1" in self.calls(), 30)

    def end_waiting_call(self):
        (self.folder / "go").touch()
        wait_until(lambda: not self.control.leases, 30)


@pytest.fixture
def pool(monkeypatch, tmp_path, request):
    lent = []

    def lend(*given, really=Slice.lend):
        lent.append(len(frames := really(*given)))
        return frames

    monkeypatch.setattr(Slice, "lend", lend)
    monkeypatch.setattr(flow_control, "_SLICE", 1e6)
    monkeypatch.setattr(dispatch, "_SLOW", 60)
    metered = "otel" in request.fixturenames
    telemetry = (
        Telemetry(meter_provider=request.getfixturevalue("otel").metering) if metered else None
    )
    with Bus(telemetry=telemetry) as bus:
        yield Pool(bus, tmp_path, lent)
        (tmp_path / "go").touch()


@pytest.mark.parametrize(
    ("failure", "place"), [("exit", 0), ("kill", 2), ("exit", 4), ("awkward", 2), ("publish", 2)]
)
def test_a_failure_costs_only_its_own_event_an_attempt(pool, failure, place):
    pool.start(retry=AGAIN)
    jobs = list("abcd")
    jobs.insert(place, failure)
    assert pool.give(*jobs) == 5
    pool.bus.wait_idle(60)
    assert [call for call in pool.calls() if call != f"{failure} 2"] == [f"{j} 1" for j in jobs]
    assert pool.calls().count(f"{failure} 2") == 1


@pytest.mark.parametrize("last", ["d", "awkward", "kill"])
def test_metrics_count_each_call_of_a_slice_once(pool, otel, last):  # noqa: F811
    pool.start()
    assert pool.give("a", "b", "c", last) == 4
    pool.bus.wait_idle(60)
    points = otel.points("messaging.process.duration")
    failed = sum(point.count for point in points if "error.type" in point.attributes)
    assert (sum(point.count for point in points), failed) == (104, last != "d")


def test_metrics_do_not_spread_a_slow_call_over_its_slice(pool, otel):  # noqa: F811
    pool.start()
    [before] = otel.points("messaging.process.duration")
    pool.in_waiting_call()
    wait = before.max + 0.2
    threading.Event().wait(wait)
    pool.end_waiting_call()
    [after] = otel.points("messaging.process.duration")
    assert after.count == before.count + 5
    assert after.max >= wait


def test_a_timeout_costs_only_the_running_event_an_attempt(pool, monkeypatch):
    pool.start(retry=AGAIN, timeout=2)
    monkeypatch.setattr(dispatch, "_SLOW", 1)
    assert pool.give("a", "b", "hang", "c") == 4
    pool.bus.wait_idle(60)
    assert sorted(pool.calls()) == ["a 1", "b 1", "c 1", "hang 1", "hang 2"]


def test_a_slow_call_holds_up_neither_the_acks_before_it_nor_the_jobs_behind_it(pool, monkeypatch):
    pool.start()
    monkeypatch.setattr(dispatch, "_SLOW", 1)
    pool.in_waiting_call()
    pool.subscription.resize(2)
    wait_until(lambda: pool.control.counters["acked"] == 104, 60)
    pool.end_waiting_call()
    assert pool.calls() == ["a 1", "b 1", "wait 1", "c 1", "d 1"]


def test_no_call_starts_after_pause(pool):
    pool.start()
    pool.in_waiting_call()
    pool.subscription.pause()
    pool.end_waiting_call()
    assert pool.calls() == ["a 1", "b 1", "wait 1"]
    pool.subscription.resume()
    pool.bus.wait_idle(60)
    assert pool.calls() == ["a 1", "b 1", "wait 1", "c 1", "d 1"]


def test_no_call_starts_once_the_subscription_is_closing(pool, monkeypatch):
    pool.start()
    pool.in_waiting_call()
    monkeypatch.setattr(dispatch.Dispatcher, "revoke_all", lambda _: None)  # As if it came late.
    pool.control.close()  # As `unsubscribe` and `stop` do, before they wait.
    pool.end_waiting_call()
    assert pool.calls() == ["a 1", "b 1", "wait 1"]


@pytest.mark.parametrize("how", ["runs out", "is withdrawn"])
def test_no_call_starts_once_the_partitions_may_be_anothers(pool, how):
    pool.start()
    pool.control.set_members(
        Members("me", (), time.monotonic() + (3 if how == "runs out" else 600))
    )
    pool.in_waiting_call()
    if how == "is withdrawn":
        pool.control.set_members(None)
    wait_until(lambda: not pool.control.may_call, 30)
    pool.end_waiting_call()
    assert pool.calls() == ["a 1", "b 1", "wait 1"]
    pool.control.set_members(Members("me", (), time.monotonic() + 600))
    pool.subscription.resume()


def test_a_failure_that_opens_the_breaker_ends_the_slice(pool):
    pool.start(breaker=Breaker(failures=1, pause=600))
    assert pool.give("a", "awkward", "b") == 3
    wait_until(lambda: pool.control.open_breaker and not pool.control.leases, 30)
    assert pool.calls() == ["a 1", "awkward 1"]
    pool.subscription.unsubscribe()


def test_settling_many_leaves_out_the_finished_and_the_unstarted(pool):
    pool.start()
    assert pool.give("a", "b", "nack-all", "c") == 4
    pool.bus.wait_idle(60)
    assert sorted(pool.calls()) == ["a 1", "b 1", "c 1", "nack-all 1", "nack-all 1"]


def test_settling_many_leaves_out_what_another_worker_has_finished(pool):
    pool.start()
    assert pool.give("a", "b", "wait") == 3
    wait_until(lambda: "wait 1" in pool.calls(), 30)
    pool.publish("nack-all")
    pool.subscription.resize(2)
    wait_until(lambda: pool.control.counters["requeued"], 60)
    pool.end_waiting_call()
    pool.bus.wait_idle(60)
    assert pool.calls().count("a 1") == pool.calls().count("b 1") == 1


def test_a_fork_that_returns_from_the_handler_takes_no_job(pool):
    pool.start()
    assert pool.give("a", "fork", "b", "c") == 4
    pool.bus.wait_idle(60)
    assert pool.calls() == ["a 1", "fork 1", "b 1", "c 1"]


def test_a_request_in_a_slice_gets_its_own_answer(pool):
    answers = []

    def ask():  # With a timeout it would have a ttl, and go alone.
        answers.append(pool.bus.request("job", [str(pool.folder), "ask"], timeout=None))

    def publish(job):
        if job == "ask":
            threading.Thread(target=ask, daemon=True).start()
            wait_until(lambda: pool.control.counters["received"] == 102, 30)
        else:
            pool.publish(job)

    pool.start()
    assert pool.give("a", "ask", "b", publish=publish) == 3
    wait_until(lambda: answers, 30)
    assert answers == ["ask"]


def test_an_event_whose_ttl_runs_out_behind_a_slow_call_is_not_handled(pool):
    pool.start()
    pool.give("wait", "b", publish=lambda job: pool.publish(job, ttl=2 if job == "b" else None))
    expired = time.monotonic() + 2
    wait_until(lambda: time.monotonic() > expired, 30)
    pool.end_waiting_call()
    assert pool.calls() == ["wait 1"]


@pytest.mark.parametrize("pickles", [True, False])
def test_each_event_is_pickled_by_itself(pool, pickles):
    shared = [str(pool.folder), "change"]
    pool.start()
    jobs = shared, shared, shared if pickles else threading.Lock(), shared
    pool.give(*jobs, publish=lambda job: pool.bus.publish("job", job, codec="reference"))
    pool.bus.wait_idle(60)
    assert pool.calls() == ["change 1"] * (3 + pickles)
    assert len(pool.bus.dead_letters(pool.subscription.name)) == (not pickles)

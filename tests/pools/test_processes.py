import os
import signal
import threading
from pathlib import Path

import pytest

from eventbus import Batch, Bus, ConfigError, Retry, Telemetry
from tests.pools import handlers
from tests.support import wait_until

AGAIN = Retry(attempts=2, delay=0)


def listen(bus):
    seen = []
    bus.subscribe("seen", lambda event: seen.append(event.data))
    return seen


def work(bus, *jobs):
    for job in jobs:
        bus.publish("job", job)
    bus.wait_idle(60)


def letters(bus, pool):
    return {d.event.data: (d.reason, d.error, d.attempts) for d in bus.dead_letters(pool.name)}


def gone(pid):
    return not Path(f"/proc/{pid}").exists()


@pytest.fixture
def bus():
    with Bus() as started:
        yield started


def test_a_child_that_dies_or_hangs_costs_only_its_own_event_an_attempt(bus):
    seen = listen(bus)
    bus.subscribe("job", handlers.obey, processes=True, retry=AGAIN, timeout=2)
    work(bus, "a", "exit", "b", "kill", "c", "hang", "d", "sys.exit")
    assert sorted((one["data"], one["attempt"]) for one in seen) == sorted(
        [(job, 1) for job in "abcd"] + [(job, 2) for job in ("exit", "kill", "hang", "sys.exit")]
    )
    assert os.getpid() not in {one["pid"] for one in seen}


def test_dead_letters_say_what_happened_in_the_child(bus, caplog):
    listen(bus)
    pool = bus.subscribe("job", handlers.obey, processes=True)
    work(bus, "kill", "wrong", "reject", "event.reject", "unheard", "caught", "nack")
    dead = letters(bus, pool)
    assert dead.pop("unheard")[0] in ("failed", "refused")
    assert dead == {
        "kill": ("failed", "The worker process was killed by SIGKILL.", 1),
        "wrong": ("failed", "KeyError: 'wrong'", 1),
        "reject": ("rejected", "not for us", 1),
        "event.reject": ("rejected", "by hand", 1),
    }
    assert 'raise KeyError("wrong")' in caplog.text


def test_the_retry_filter_knows_exceptions_that_cannot_be_pickled(bus):
    seen = listen(bus)
    pool = bus.subscribe("job", handlers.obey, processes=True, retry=Retry(2, 0, on=OSError))
    work(bus, "awkward", "wrong")
    assert [(one["data"], one["attempt"]) for one in seen] == [("awkward", 2)]
    assert letters(bus, pool)["wrong"][2] == 1


def test_an_idle_childs_death_costs_nothing(bus):
    seen = listen(bus)
    bus.subscribe("job", handlers.obey, processes=True)
    work(bus, "a")
    os.kill(seen[0]["pid"], signal.SIGKILL)
    work(bus, "b")
    assert [(one["data"], one["attempt"]) for one in seen] == [("a", 1), ("b", 1)]


def test_a_child_settles_after_its_call_and_what_it_kept_returns_when_it_dies(bus):
    seen = listen(bus)
    pool = bus.subscribe("job", handlers.ack_later, processes=True, settle="manual")

    def acked():
        return bus.status().subscriptions[pool.name].counters["acked"]

    bus.publish("job", "keep")
    bus.publish("job", "ack")
    wait_until(lambda: acked() == 1 and len(seen) == 2, 60)
    os.kill(seen[0]["pid"], signal.SIGKILL)
    wait_until(lambda: acked() == 2 and len(seen) == 3, 60)
    assert (seen[2]["data"], seen[2]["attempt"]) == ("keep", 1)


def test_a_publish_goes_to_the_parents_bus_of_the_same_name_from_any_thread(bus):
    seen, elsewhere = listen(bus), []
    with handlers.other, handlers.other.subscribe("seen", elsewhere.append):
        bus.subscribe("job", handlers.obey, processes=True)
        work(bus, "other", "thread")
        handlers.other.wait_idle(30)
    assert [(event.data, event.headers["n"]) for event in elsewhere] == [("on the other bus", 1)]
    assert [one["data"] for one in seen] == ["other", "thread"]


def test_an_event_is_not_acked_before_what_its_child_published_is_safe(mosquitto, proxy, tmp_path):
    link = proxy(mosquitto.url)
    with Bus(link.url) as bus:
        pool = bus.subscribe("job", handlers.when_told, processes=True)
        bus.publish("job", str(tmp_path / "go")).wait(30)

        def counters():
            return bus.status().subscriptions[pool.name].counters

        wait_until(lambda: counters()["received"], 30)
        link.silence()
        (tmp_path / "go").touch()
        wait_until(lambda: bus.status().pending, 60)
        with pytest.raises(TimeoutError):
            bus.wait_idle(0.3)
        assert counters()["acked"] == 0
        link.resume()
        wait_until(lambda: counters()["acked"], 60)


def test_a_typed_request_is_answered(bus):
    bus.subscribe("job", handlers.double, processes=True)
    assert bus.request("job", {"id": 21}, timeout=60) == {"id": 42}


def test_a_batch_is_one_call(bus):
    seen = listen(bus)
    bus.subscribe("job", handlers.count, processes=True, batch=Batch(size=3, wait=30))
    work(bus, 1, 2, 3)
    assert seen == [[1, 2, 3]]


def test_middleware_of_both_kinds_runs_in_the_child_around_an_async_handler():
    with Bus(middleware=[handlers.async_layer, handlers.plain_layer]) as bus:
        seen = listen(bus)
        bus.subscribe("job", handlers.later, processes=True)
        work(bus, "a")
    assert seen[0]["layers"] == ["async", "plain"]


def test_the_trace_goes_on_in_the_child():
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    with Bus(telemetry=Telemetry(tracer_provider=provider, parent=True)) as bus:
        seen = listen(bus)
        bus.subscribe("job", handlers.trace_id, processes=True)
        with provider.get_tracer("test").start_as_current_span("outer") as span:
            work(bus, "a")
    assert seen == [f"{span.get_span_context().trace_id:032x}"]


def test_stop_leaves_no_child_and_no_thread():
    before = set(threading.enumerate())
    with Bus() as bus:
        seen = listen(bus)
        bus.subscribe("job", handlers.obey, processes=True, workers=2)
        work(bus, "a", "b")
    assert len({one["pid"] for one in seen}) == 2
    assert all(gone(one["pid"]) for one in seen)
    wait_until(lambda: set(threading.enumerate()) <= before, message=threading.enumerate)


def test_what_a_child_cannot_import_is_refused_at_subscribe():
    with pytest.raises(ConfigError, match=r"handler.*lambda.*top level"):
        Bus().subscribe("job", lambda event: None, processes=True)
    with pytest.raises(ConfigError, match=r"middleware.*top level"):
        Bus(middleware=[lambda e, go: go(e)]).subscribe("job", handlers.obey, processes=True)

"""`schedule`: its ticks, its replicas, and what it has missed."""

import threading
import time
from datetime import UTC, datetime
from itertools import islice, pairwise

import pytest

from eventbus import Bus, ConfigError, Router
from eventbus._recurrence import SECOND, ScheduleSpec, as_datetime
from eventbus.testing import override
from tests.core.helpers import in_background
from tests.support import wait_until
from tests.transactions.handlers import LONG, started


def record(bus, ticks, **options):
    def note(event):
        ticks.append(datetime.fromisoformat(event.id.partition("@")[2]).timestamp())
        assert time.time() >= ticks[-1]

    bus.subscribe("tick", note, **options)
    return bus


@pytest.mark.parametrize("place", ["memory", "store", "sqlite", "postgres", "mqtt", "rabbit4"])
def test_ticks_are_multiples_of_the_interval_until_it_is_cancelled(bus_in, place):
    ticks, began = [], time.time()
    bus = record(bus_in(place), ticks)
    schedule = bus.schedule("tick", {"n": 1}, name="beat", every=0.25)
    started(bus)
    wait_until(lambda: len(ticks) >= 3, LONG, bus.status)
    status = bus.status().schedules["beat"]
    assert status.ready and status.last < status.next <= schedule.next
    assert "Schedule beat: running" in str(bus.status())
    schedule.cancel()
    assert schedule.next is None and not bus.status().schedules
    assert all(tick % 0.25 == 0 and tick > began for tick in ticks)
    assert ticks == sorted({*ticks})


@pytest.mark.parametrize("place", ["sqlite", "postgres", "rabbit4+postgres", "rabbit3", "rabbit4"])
def test_replicas_publish_each_tick_once_and_go_on_without_one(bus_in, place):
    ticks = []
    replicas = [record(bus_in(place), ticks, group="g") for _ in range(3)]
    for bus in replicas:
        missed = "latest" if place in ("rabbit3", "rabbit4") else "all"
        started(bus).schedule("tick", name="beat", every=0.25, missed=missed)
    wait_until(lambda: len(ticks) >= 6, LONG)
    assert len({*ticks[:6]}) == 6
    replicas[0].stop()
    replicas[1].stop()
    stopped = time.time()
    wait_until(lambda: max(ticks) > stopped + 0.5, LONG, replicas[2].status)
    replicas[2].stop()
    if missed == "all":
        assert {later - tick for tick, later in pairwise(sorted(ticks))} == {0.25}


@pytest.mark.parametrize("place", ["store", "postgres"])
@pytest.mark.parametrize("missed", ["all", "latest", "skip", "changed"])
def test_what_becomes_of_the_ticks_that_no_bus_ran_for(bus_in, place, missed, request):
    hour, ticks = 3600, []
    options = {"name": "beat", "missed": missed.replace("changed", "all")}
    with bus_in(place) as bus:
        bus.schedule("tick", every=hour, **options)
        bus.wait_ready(LONG)
    database = bus._timing.scheduler.progress_store._connection
    database.use(lambda own: own.run("UPDATE {t}schedules SET through = through - 3 * 3600"))
    database.close()
    bus = record(bus_in(place), ticks)
    bus.schedule("tick", every=hour / (1 + (missed == "changed")), **options)
    began = time.time()
    started(bus).wait_idle(LONG)
    count = {"all": 3, "latest": 1}.get(missed, 0)
    last = began // hour * hour
    assert [tick for tick in ticks if tick <= began] == [last - n * hour for n in range(count)][
        ::-1
    ]


def ticks_of(cron, after, count):
    recurrence = ScheduleSpec.of("a", None, "n", cron, None, "Europe/Berlin", "latest").recurrence
    start = round(datetime.fromisoformat(after).timestamp()) * SECOND
    return [f"{as_datetime(tick):%d %H:%M}" for tick in islice(recurrence.ticks(start), count)]


def test_summer_time_neither_repeats_nor_loses_a_daily_tick():
    assert ticks_of("30 2 * * *", "2027-03-27T00:00Z", 3) == ["27 01:30", "28 01:00", "29 00:30"]
    assert ticks_of("30 2 * * *", "2027-10-30T00:00Z", 3) == ["30 00:30", "31 00:30", "01 01:30"]
    assert ticks_of("30 2 * * *", "2027-10-31T01:10Z", 1) == ["01 01:30"]  # In the repeated hour.


def test_a_clock_that_jumps_neither_repeats_nor_loses_a_daily_tick(make_bus):
    bus, ids = make_bus(), []
    bus.subscribe("tick", lambda event: ids.append(event.id))
    now = [datetime(2027, 1, 1, 2, tzinfo=UTC).timestamp()]
    bus._timing.clock.now = lambda: now[0]
    schedule = bus.schedule("tick", name="nightly", cron="0 3 * * *")
    started(bus)
    now[0] += 5 * 3600
    wait_until(lambda: ids, LONG)
    now[0] -= 6 * 3600
    assert schedule.next == datetime(2027, 1, 2, 3, tzinfo=UTC)
    now[0] += 26 * 3600
    wait_until(lambda: len(ids) == 2, LONG)
    assert ids == ["nightly@2027-01-01T03:00:00Z", "nightly@2027-01-02T03:00:00Z"]


def test_a_schedule_that_cannot_tick_is_reported(make_bus, tmp_path):
    bus = make_bus(database=f"sqlite:///{tmp_path}/missing/events.db")
    bus.schedule("tick", name="beat", every=1)
    bus.start()
    wait_until(lambda: "Cannot open" in bus.status().schedules["beat"].message, LONG)
    assert not bus.status().ready
    (tmp_path / "missing").mkdir()
    wait_until(lambda: bus.status().schedules["beat"].last, LONG, bus.status)


@pytest.mark.parametrize("owner", [Bus, Router])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either cron"),
        ({"cron": "* * * * *", "every": 1}, "not both"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 30 2 *"}, "cron cannot be"),
        ({"cron": "@daily"}, "Give minute, hour"),
        ({"cron": "0 3 * * *", "tz": "Mars/Base"}, "Europe/Berlin"),
        ({"cron": "0 3 * * *", "tz": "../etc"}, "Europe/Berlin"),
        ({"every": 0}, "at least"),
        ({"every": 1, "missed": "lates"}, "Did you mean 'latest'"),
    ],
)
def test_a_bad_schedule_fails_at_the_call(owner, options, words):
    with pytest.raises(ConfigError, match=words):
        owner().schedule("tick", name="n", **options)


def test_a_name_is_used_once_and_missed_needs_a_place():
    bus = Bus()
    bus.schedule("tick", name="n", every=1)
    with pytest.raises(ConfigError, match="already"):
        bus.schedule("tick", name="n", every=2)
    with pytest.raises(ConfigError, match="store="):
        bus.schedule("tick", name="other", every=1, missed="all")


def test_a_schedule_may_be_added_in_the_middle_of_the_cancel_of_its_namesake(monkeypatch):
    bus, half_cancelled, added_or_waiting = Bus(), threading.Event(), threading.Event()
    old = bus.schedule("tick", name="n", every=1)
    scheduler, lock = bus._timing.scheduler, bus._runtime.lock

    class PausingEntries(dict):
        def __delitem__(self, name):
            super().__delitem__(name)
            half_cancelled.set()
            assert added_or_waiting.wait(LONG)

    class TellingLock:
        def __enter__(self):
            if not lock.acquire(blocking=False):
                added_or_waiting.set()
                lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def add_during_a_cancel(spec, add=scheduler.add):
        cancelled = in_background(old.cancel)
        assert half_cancelled.wait(LONG)
        schedule = add(spec)
        added_or_waiting.set()
        assert cancelled() is None
        return schedule

    scheduler._entries = PausingEntries(scheduler._entries)
    with monkeypatch.context() as patch:
        patch.setattr(bus._runtime, "lock", TellingLock())
        patch.setattr(scheduler, "add", add_during_a_cancel)
        new = bus.schedule("tick", name="n", every=2)
    with override(bus):
        assert list(bus.status().schedules) == ["n"]
    new.cancel()
    assert not bus.status().schedules


def test_a_clock_that_was_ahead_is_reported_and_a_change_undoes_its_work(bus_in, caplog):
    bus = bus_in("store")
    bus._timing.clock.now = lambda: time.time() + 30 * 86_400
    bus.schedule("tick", name="beat", every=0.25)
    started(bus).stop()
    ticks = []
    bus = record(bus_in("store"), ticks)
    schedule = bus.schedule("tick", name="beat", every=0.25)
    assert "It waits until after" in started(bus).status().schedules["beat"].message
    wait_until(lambda: "is ahead" in caplog.text, LONG)
    schedule.cancel()
    bus.schedule("tick", name="beat", every=0.25)
    wait_until(lambda: ticks, LONG, bus.status)


def test_a_schedule_that_is_gone_from_the_code_stops(bus_in):
    with bus_in("sqlite") as bus:
        bus.schedule("tick", name="gone", every=0.05, missed="all")
        bus.wait_ready(LONG)
    bus, ids = bus_in("sqlite"), []
    bus.subscribe("tick", lambda event: ids.append(event.id))
    bus.schedule("tick", name="kept", every=0.25)
    started(bus)
    wait_until(lambda: len(ids) >= 2, LONG, bus.status)
    assert {id.partition("@")[0] for id in ids} == {"kept"}

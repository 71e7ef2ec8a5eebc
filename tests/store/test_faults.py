"""Outages, kill -9, a full disk and a second process, through the public interface."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from eventbus import Bus, StoreError
from tests.store.programs import WORK
from tests.support import wait_until


@contextlib.contextmanager
def program(*arguments, launcher=()):
    command = [*launcher, sys.executable, "-m", "tests.store.programs", *map(str, arguments)]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def report(child):
    return json.loads(child.stdout.readline())


def go_on(child):
    print(file=child.stdin, flush=True)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "events.db"


@pytest.fixture(params=["queue", "outbox"])
def absent(request, proxy):
    """The link to a RabbitMQ that refuses connections, or None for a bus with no broker."""
    if request.param == "queue":
        return None
    link = proxy(request.getfixturevalue("vhost4").url)
    link.refuse()
    return link


@pytest.mark.slow
def test_a_long_backlog_takes_no_memory_and_drains_in_order(absent, store):
    count = 50_000  # Of 2 kB each, against a max_pending of 1,000.
    with program("spool_and_drain", absent.url if absent else "", store, count) as child:
        spooled = report(child)
        assert spooled["pending"] == (count if absent else 0)
        assert store.stat().st_size > 90e6
        if absent:
            absent.accept()
        go_on(child)
        drained = report(child)
    assert (drained["handled"], drained["disorder"]) == (count, [])
    assert max(spooled["growth"], drained["growth"]) < 50
    assert store.stat().st_size < 1e6


def drain(url, store, wanted):
    """Handle the group's events until all that are wanted have come."""
    missing = set(wanted)
    bus = Bus(url or None, store=store or None)
    bus.subscribe(WORK.pattern, lambda event: missing.discard(event.data), group=WORK.name)
    with bus:
        wait_until(lambda: not missing, 40, lambda: f"lost {len(missing)}: {sorted(missing)[:9]}")


def kill_100_times(role, url, store, log):
    with program("kill_100_times", role, url, store, log) as child:
        assert child.wait(100) == 0
    return set(log.read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("kept_in", ["store", "rabbitmq", "store and rabbitmq"])
def test_a_killed_publisher_loses_nothing_that_was_safe(request, kept_in, store, tmp_path):
    url = request.getfixturevalue("vhost4").url if "rabbitmq" in kept_in else ""
    store = store if "store" in kept_in else ""
    safe = kill_100_times("publisher", url, store, tmp_path / "safe")
    assert len({name.split("-")[0] for name in safe}) >= 75
    drain(url, store, safe)


@pytest.mark.slow
@pytest.mark.parametrize("kept_in", ["store", "rabbitmq"])
def test_a_killed_consumer_loses_no_event_and_no_retry(request, kept_in, store, tmp_path):
    url, store = ("", store) if kept_in == "store" else (request.getfixturevalue("vhost4").url, "")
    names = {str(number) for number in range(15_000)}
    with Bus(url or None, store=store or None) as bus:
        bus.declare(WORK)
        for name in names:
            bus.publish("jobs.new", name)
        bus.flush(30)
    handled = kill_100_times("consumer", url, store, tmp_path / "handled")
    assert 50 < len(handled) < len(names)
    drain(url, store, names - handled)


def small_disk(folder):
    """A command that runs another with 3 MB at `folder`, for it alone. Empty if not allowed."""
    mount = 'mount -t tmpfs -o size=3m tmpfs "$0" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    try:
        subprocess.run([*launcher, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return launcher


def test_a_full_disk_fails_receipts_and_loses_nothing_that_was_safe(absent, tmp_path):
    launcher, url = small_disk(tmp_path), absent.url if absent else ""
    with program(
        "fill_the_disk", tmp_path, "yes" * bool(launcher), url, launcher=launcher
    ) as child:
        filled = report(child)
        if absent:
            absent.accept()
        go_on(child)
        handled = report(child)
    assert filled["errors"]
    assert all("events.db" in error and "disk" in error for error in filled["errors"])
    assert not filled["ready"]
    assert len(filled["safe"]) > 100  # How many fit depends on how many share a commit.
    assert filled["safe"][-1] == -1, "it works again once there is room"
    assert handled == filled["safe"]


def test_a_queue_that_has_filled_its_disk_can_be_drained(tmp_path):
    if not (launcher := small_disk(tmp_path)):
        pytest.skip("This user may not mount a small disk.")
    with program("drain_a_full_disk", tmp_path, launcher=launcher) as child:
        for safe, handled in report(child):
            assert handled == safe > 100


def test_a_second_process_is_told_which_one_holds_the_store(store):
    bus = Bus(store=store)
    with program("hold", store) as holder:
        pid = report(holder)
        with pytest.raises(StoreError, match=rf"held by process {pid} \(programs.py\)"):
            bus.start()
    with bus:
        bus.publish("t").wait(10)

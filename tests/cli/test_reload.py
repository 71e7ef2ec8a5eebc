import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.conftest import COMMAND
from tests.support import free_port, wait_until

SCRIPT = [Path(sys.executable).with_name("eventbus")]
PROGRAM = """
import os, pathlib, sys, time
from eventbus import Bus
from eventbus.aio import AsyncBus
from parts.version import VERSION

def work(event):
    print(VERSION, "began", event.data, flush=True)
    while event.data == "slow" and not pathlib.Path("go").exists():
        pathlib.Path("shop.log").write_text("waiting")
        time.sleep(0.01)
    print(VERSION, "finished", event.data, flush=True)

def make_bus(kind=Bus, **options):
    assert "watchfiles" not in sys.modules
    print(VERSION, "started", flush=True)
    bus = kind(os.environ["EVENTBUS_BROKER"], name="shop", store="shop.db")
    bus.subscribe("work", work, group="workers", **options)
    return bus

async def make_async_bus():
    return make_bus(AsyncBus)

def with_processes():
    return make_bus(processes=True)

def never_exits():
    import subprocess, threading
    subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    threading.Thread(target=threading.Event().wait).start()
    return make_bus()
"""


@pytest.fixture
def save(tmp_path):
    """Write the program. Every save has the same time, as saves within one second have."""
    (tmp_path / "shop.py").write_text(PROGRAM)
    (tmp_path / "parts").mkdir()

    def save(text):
        draft = tmp_path / "draft"
        draft.write_text(text)
        os.utime(draft, (1e9, 1e9))
        draft.replace(tmp_path / "parts/version.py")

    save("VERSION = 'v1'")
    return save


@pytest.fixture
def start(spawn, bus, save, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    daemons = []

    def start(name="make_bus", *arguments, **options):
        listen = ("--listen", str(free_port()))
        daemon = spawn(
            "run", f"shop:{name}", "--reload", *listen, *arguments, process_group=0, **options
        )
        daemons.append(daemon)
        return daemon

    yield start
    for daemon in daemons:
        if daemon.process.poll() is None:
            left = descendants(daemon)
            daemon.process.kill()
            for process in alive(left):
                process.kill()


def descendants(daemon):
    return psutil.Process(daemon.process.pid).children(recursive=True)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def begin_slow_work(daemon, bus):
    daemon.wait_ready()
    bus.publish("work", "slow")
    daemon.says("v1 began slow")
    return descendants(daemon)


def wait_until_draining(daemon):
    wait_until(lambda: daemon.get("/ready") == (503, "stopping\n"), 30, lambda: daemon.err)


@pytest.mark.parametrize(
    ("command", "name"),
    [(COMMAND, "make_bus"), (SCRIPT, "make_async_bus"), (SCRIPT, "with_processes")],
)
def test_a_save_drains_the_old_process_and_then_starts_the_new(
    start, save, bus, tmp_path, command, name
):
    daemon = start(name, command=command)
    old = begin_slow_work(daemon, bus)
    assert list(tmp_path.glob("parts/__pycache__/version.*.pyc"))
    save("VERSION = 'v2'")
    wait_until_draining(daemon)
    (tmp_path / "go").touch()
    daemon.says("Serving", times=2)
    assert alive(old) == []
    daemon.wait_ready()
    bus.publish("work", "quick")
    daemon.says("v2 finished quick")
    assert daemon.out.splitlines()[:4] == [
        *("v1 started", "v1 began slow", "v1 finished slow", "v2 started")
    ]
    # The store and the log were written too.
    reloads = [line for line in daemon.err.splitlines() if "Reloading" in line]
    assert [line.partition("Reloading: ")[2] for line in reloads] == ["parts/version.py changed"]


def test_an_error_is_shown_and_the_next_save_recovers(start, save):
    save("VERSION = (")
    daemon = start()
    daemon.says("SyntaxError")
    daemon.says("exited with code 1")
    save("VERSION = 'v2'")
    daemon.wait_ready()
    save("VERSION = 1 / 0")
    daemon.says("ZeroDivisionError")
    daemon.says("exited with code 1", times=2)
    daemon.process.terminate()
    assert daemon.process.wait(30) == 0


@pytest.mark.parametrize(
    ("send", "number", "name"),
    [(os.killpg, signal.SIGINT, "with_processes"), (os.kill, signal.SIGTERM, "make_async_bus")],
    ids=["ctrl-c", "sigterm"],
)
def test_a_signal_drains_the_program_and_leaves_no_process(
    start, bus, tmp_path, send, number, name
):
    daemon = start(name)
    processes = begin_slow_work(daemon, bus)
    send(daemon.process.pid, number)
    wait_until_draining(daemon)
    (tmp_path / "go").touch()
    assert daemon.process.wait(30) == 0
    assert "v1 finished slow" in daemon.out and "Traceback" not in daemon.err
    assert alive(processes) == []


def test_ctrl_c_during_a_reload_lets_it_drain_and_starts_nothing(start, save, bus, tmp_path):
    daemon = start()
    begin_slow_work(daemon, bus)
    save("VERSION = 'v2'")
    wait_until_draining(daemon)
    os.killpg(daemon.process.pid, signal.SIGINT)
    (tmp_path / "go").touch()
    assert daemon.process.wait(30) == 0
    assert "v1 finished slow" in daemon.out and "v2" not in daemon.out


def test_a_second_ctrl_c_kills_the_program(start, bus):
    daemon = start("with_processes")
    processes = begin_slow_work(daemon, bus)
    os.killpg(daemon.process.pid, signal.SIGINT)
    wait_until_draining(daemon)
    os.killpg(daemon.process.pid, signal.SIGINT)
    assert daemon.process.wait(15) == 130
    wait_until(lambda: not alive(processes))


def test_the_program_drains_when_the_watcher_is_killed(start, bus, tmp_path):
    daemon = start()
    processes = begin_slow_work(daemon, bus)
    daemon.process.kill()
    wait_until_draining(daemon)
    (tmp_path / "go").touch()
    wait_until(lambda: not alive(processes), 30)
    assert "v1 finished slow" in daemon.out


def test_a_program_that_does_not_exit_is_killed_with_its_children(start, save):
    daemon = start("never_exits", "--stop-timeout", "0.1")
    daemon.wait_ready()
    old = descendants(daemon)
    save("VERSION = 'v2'")
    daemon.says("Serving", times=2)
    assert "is killed" in daemon.err and len(old) == 2 and alive(old) == []


def test_only_reload_needs_watchfiles(spawn, bus, save):
    program = "import sys; sys.modules['watchfiles'] = None; from eventbus.cli import main; main()"
    without = [sys.executable, "-c", program]
    assert spawn("run", "--help", command=without).process.wait(30) == 0
    daemon = spawn("run", "shop:make_bus", "--reload", command=without)
    assert daemon.process.wait(30) == 1
    assert "needs watchfiles" in daemon.err and "eventbus-actors[cli]" in daemon.err

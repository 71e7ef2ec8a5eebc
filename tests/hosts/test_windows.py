"""On a simulated Windows, what needs Unix is a clear error and the rest works."""

import subprocess
import sys

from tests.core.helpers import LONG, ROOT

PROGRAM = """
import asyncio, os, select, selectors, signal, ssl, subprocess, sys, tempfile, threading, uuid

sys.platform, sys.modules["fcntl"] = "win32", None
del os.fork, os.register_at_fork, os.killpg, os.O_NOFOLLOW, os.pread
del signal.SIGHUP, signal.SIGKILL, select.poll, selectors.PollSelector

from eventbus import Bus, ConfigError
from eventbus.aio import AsyncBus

for call in (
    lambda: Bus(store="store"),
    lambda: Bus().subscribe("t", print, processes=True),
    lambda: Bus("sqlite:///events.db"),
):
    try:
        call()
    except ConfigError as error:
        print(error)

bus = AsyncBus(sys.argv[1])
bus.subscribe("t", lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM))
loop = asyncio.selector_events.BaseSelectorEventLoop(selectors.SelectSelector())  # No signals.
loop.run_until_complete(bus.publish("t"))
loop.run_until_complete(bus.run())
print(bus.status().message)
"""


def test_a_store_and_processes_are_refused_and_the_rest_works(mqtt_url, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", PROGRAM, mqtt_url]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=LONG)
    store, processes, sqlite, last = printed.splitlines()
    assert "A store does not work on Windows" in store
    assert "processes=True does not work on Windows" in processes
    assert "sqlite:// does not work on Windows" in sqlite
    assert last == "stopped"

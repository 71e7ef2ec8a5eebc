import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from eventbus import Bus
from tests.support import wait_until

COMMAND = [sys.executable, "-m", "eventbus"]
ROOT = str(Path(__file__).parents[2])


class Running:
    """A command in the background, whose output goes to files."""

    def __init__(self, command, folder, number, **options):
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def says(self, text, times=1):
        def said():
            return self.out + self.err

        wait_until(lambda: said().count(text) >= times, 60, said)

    @property
    def url(self):
        self.says("Serving ")
        return self.err.partition("Serving ")[2].split()[0]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            answer = opener.open(self.url + path, timeout=30)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode()

    def wait_ready(self):
        wait_until(lambda: self.get("/ready")[0] == 200, 60, lambda: self.get("/ready"))


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.delenv("EVENTBUS_BROKER", raising=False)
    monkeypatch.setenv("PYTHONPATH", ROOT, prepend=os.pathsep)


@pytest.fixture
def cli(tmp_path):
    """Run a command to its end."""

    def run(*arguments, input=""):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "input": input}
        return subprocess.run([*COMMAND, *arguments], check=False, **options)

    return run


@pytest.fixture
def spawn(tmp_path):
    """Start commands that end with the test."""
    running = []

    def spawn(*arguments, command=COMMAND, **options):
        running.append(Running([*command, *arguments], tmp_path, len(running), **options))
        return running[-1]

    yield spawn
    for one in running:
        one.process.kill()
        one.process.wait()


@pytest.fixture
def bus(mqtt_url, monkeypatch):
    """A bus on the broker that commands use."""
    monkeypatch.setenv("EVENTBUS_BROKER", mqtt_url)
    with Bus(mqtt_url) as bus:
        yield bus


@pytest.fixture
def heard(bus):
    events = []
    bus.subscribe("a.#", events.append).wait_ready(30)
    return events

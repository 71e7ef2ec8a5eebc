"""Starts, kills and restarts the programs of a campaign, and reads their histories."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from tests.campaign.cast import Role
from tests.campaign.history import Tail, record
from tests.support import Process, Proxy

_ROOT = Path(__file__).parents[2]


class Processes(contextlib.ExitStack):
    """Keeps every role running, as a service manager would. Each has proxies of its own."""

    def __init__(self, program: str, folder: Path, checker, settings: dict) -> None:
        super().__init__()
        self.history = folder / "conductor.history"
        self.checker = checker
        self.links: dict[Role, dict[str, list[Proxy]]] = {}
        self.running: dict[Role, tuple[str, Process]] = {}
        self._program = program
        self._folder = folder
        self._settings = {"folder": str(folder), **settings}
        self._births: Counter[Role] = Counter()
        self._tails = {"conductor": Tail(self.history)}
        self._unread: list[tuple[str, list]] = []

    def start(self, role: Role) -> None:
        self._births[role] += 1
        life = f"{role.name}.{self._births[role]}"
        urls = {kind: [link.url for link in links] for kind, links in self.links[role].items()}
        settings = json.dumps({**self._settings, "life": life, "urls": urls})
        self._tails[life] = Tail(self._folder / f"{life}.history")
        command = [sys.executable, "-m", self._program, settings]
        self.running[role] = life, Process(command, log=self._folder / f"{life}.log", cwd=_ROOT)

    def kill(self, role: Role) -> None:
        life, process = self.running.pop(role)
        process.kill()
        self.read()
        del self._tails[life]

    def flag(self, kind: str, detail: str) -> None:
        """Record a violation that only the conductor can see."""
        record(self.history, "violation", kind, detail)

    def order(self, role: Role, *order: object) -> None:
        record(self._folder / f"{self.running[role][0]}.orders", *order)

    def life(self, role: Role):
        return self.checker.lives[self.running[role][0]]

    def tend(self) -> None:
        """Give the checker what is new, and restart what has ended by itself."""
        ended = [role for role, (_, process) in self.running.items() if not process.running]
        self.read()
        for role in ended:
            life, process = self.running[role]
            if not (self.life(role).doomed or self.life(role).stopping):
                self.flag("exit", f"{life} ended by itself, with status {process.wait()}")
            self.kill(role)
            self.start(role)

    def read(self) -> None:
        # What is written while we read waits for the next time, so that the order is that of time.
        now = time.monotonic()
        self._unread += [(life, one) for life, tail in self._tails.items() for one in tail.read()]
        entries = sorted(self._unread, key=lambda pair: pair[1][1])
        self._unread = [pair for pair in entries if pair[1][1] > now]
        for life, entry in entries[: len(entries) - len(self._unread)]:
            self.checker.take(life, entry)

    def record_end(self) -> None:
        """Record what the checker must know of the servers, once the programs have stopped."""

    def dump_stacks(self) -> None:
        for _, process in self.running.values():
            process.signal(signal.SIGUSR1)

    def stop(self) -> None:
        """End every program in good order."""
        self.read()
        for _, process in self.running.values():
            process.signal(signal.SIGTERM)
        for life, process in self.running.values():
            try:
                status = process.wait(40)
            except subprocess.TimeoutExpired:
                process.signal(signal.SIGUSR1)
                status = "none after 40 s"
            self.read()
            if status != 0 and not self.checker.lives[life].doomed:
                self.flag("exit", f"{life} got SIGTERM, and its status is {status}")
        self.read()

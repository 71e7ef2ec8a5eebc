"""The brokers, the proxies and the processes of a campaign."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from eventbus import Broker, Bus, BusError
from tests.campaign.cast import CAST, HEARTBEAT, TICK, Role
from tests.campaign.checker import Checker
from tests.campaign.history import Tail, record
from tests.campaign.wiretap import Wiretap
from tests.support import Mosquitto, Process, Proxy, RabbitMQ, VirtualHost

_ROOT = Path(__file__).parents[2]


class Stage(contextlib.ExitStack):
    """Keeps every role running, as a service manager would. Each has proxies of its own."""

    def __init__(self, nodes: list[RabbitMQ], folder: Path, rate: float, broken: tuple) -> None:
        super().__init__()
        self.nodes = nodes
        self.history = folder / "conductor.history"
        self.checker = Checker()
        self.links: dict[Role, dict[str, list[Proxy]]] = {}
        self.running: dict[Role, tuple[str, Process]] = {}
        self._folder = folder
        self._settings = {"folder": str(folder), "rate": rate, "broken": broken}
        self._births: Counter[Role] = Counter()
        self._tails = {"conductor": Tail(self.history)}
        self._unread: list[tuple[str, list]] = []
        self._closing = threading.Event()

    def open(self) -> None:
        self.vhost = self.nodes[0].vhost()
        self.callback(self._delete_vhost)
        config = ["max_queued_messages 0", "persistent_client_expiration 1h"]
        self.mosquitto = self.enter_context(Mosquitto(persistence=True, config=config))
        urls = {
            "rabbit": [VirtualHost(node, self.vhost.name).url for node in self.nodes],
            "mosquitto": [self.mosquitto.url],
        }
        for number, role in enumerate(CAST):
            self.links[role] = {}
            for kind in urls if role.job == "bridge" else [role.broker]:
                first = number % len(urls[kind])
                ordered = urls[kind][first:] + urls[kind][:first]
                self.links[role][kind] = [
                    self.enter_context(
                        Wiretap(url, self.history) if role.name == "keyed" else Proxy(url)
                    )
                    for url in ordered
                ]
        for kind in urls:
            beacon = threading.Thread(target=self._shine, args=(kind, urls[kind]), daemon=True)
            beacon.start()
            self.callback(beacon.join, 10)
        self.callback(self._closing.set)
        self.callback(lambda: [process.kill() for _, process in self.running.values()])

    def start(self, role: Role) -> None:
        self._births[role] += 1
        life = f"{role.name}.{self._births[role]}"
        urls = {kind: [link.url for link in links] for kind, links in self.links[role].items()}
        settings = json.dumps({**self._settings, "life": life, "urls": urls})
        self._tails[life] = Tail(self._folder / f"{life}.history")
        command = [sys.executable, "-m", "tests.campaign.program", settings]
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
            if not self.life(role).doomed:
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
            if status != 0:
                self.flag("exit", f"{life} got SIGTERM, and its status is {status}")
        self.read()

    def _shine(self, kind: str, urls: list[str]) -> None:
        """Publish, past the proxies, what every program that is ready must hear."""
        bus = Bus(Broker(urls[0], failover=urls[1:], heartbeat=HEARTBEAT))
        with contextlib.suppress(BusError):
            bus.start()
            while not self._closing.wait(TICK):
                with contextlib.suppress(BusError, TimeoutError):
                    bus.publish("beacon", timeout=1).wait(1)
                    record(self.history, "beacon", kind)
            bus.stop(1)

    def _delete_vhost(self) -> None:
        with contextlib.suppress(RuntimeError, subprocess.TimeoutExpired):
            self.vhost.delete()

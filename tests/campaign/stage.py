"""The brokers, the proxies and the processes of a campaign."""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

from eventbus import Broker, Bus, BusError, Group
from tests.campaign.cast import CAST, HEARTBEAT, TAPPED, TICK
from tests.campaign.checker import Checker
from tests.campaign.history import record
from tests.campaign.processes import Processes
from tests.campaign.wiretap import Wiretap
from tests.support import Mosquitto, Proxy, RabbitMQ, VirtualHost

_QUICK = {"channel_tick_interval": 500, "dead_letter_worker_publisher_confirm_timeout": 2000}
"""In milliseconds, how often RabbitMQ looks at `consumer_timeout`, and how soon a quorum queue
sends a refused dead letter again. By default both take minutes."""
_ACL = "pattern readwrite #\npattern readwrite $share/#\npattern {} $eventbus/#\n"
"""Under `topic` lines, a restarted Mosquitto drops a session's events until its client is back."""


class Stage(Processes):
    """The programs of the cast, on RabbitMQ and Mosquitto."""

    def __init__(self, nodes: list[RabbitMQ], folder: Path, rate: float, broken: tuple) -> None:
        settings = {"rate": rate, "broken": broken}
        super().__init__("tests.campaign.program", folder, Checker(), settings)
        self.nodes = nodes
        self._closing = threading.Event()

    def open(self) -> None:
        self.vhost = self.nodes[0].vhost()
        self.callback(self._delete_vhost)
        config = ["max_queued_messages 0", "persistent_client_expiration 1h"]
        acl = _ACL.format("readwrite")
        self.mosquitto = self.enter_context(Mosquitto(persistence=True, acl=acl, config=config))
        for node in self.nodes:
            self.callback(self._configure, node, self.quicken(node))
        urls = {
            "rabbit": [VirtualHost(node, self.vhost.name).url for node in self.nodes],
            "mosquitto": [self.mosquitto.url],
        }
        for number, role in enumerate(CAST):
            self.links[role] = {}
            for kind in urls if role.job == "bridge" else urls.keys() & {role.broker}:
                first = number % len(urls[kind])
                ordered = urls[kind][first:] + urls[kind][:first]
                self.links[role][kind] = [
                    self.enter_context(
                        Wiretap(url, self.history, role.name) if role.name in TAPPED else Proxy(url)
                    )
                    for url in ordered
                ]
        for kind in urls:
            beacon = threading.Thread(target=self._shine, args=(kind, urls[kind]), daemon=True)
            beacon.start()
            self.callback(beacon.join, 10)
        self.callback(self._closing.set)
        self.callback(lambda: [process.kill() for _, process in self.running.values()])

    def release(self, burst: str) -> None:
        """The calls of this burst no longer hang, and are no longer slow."""
        (self._folder / f"{burst}.released").touch()
        record(self.history, "hung", burst, False)

    def allow_private_topics(self, allowed: bool) -> None:
        """Reading stays allowed, or Mosquitto would drop the dead letters that it holds."""
        (self.mosquitto.folder / "acl").write_text(_ACL.format("readwrite" if allowed else "read"))
        os.kill(self.mosquitto.pid, signal.SIGHUP)

    def quicken(self, node: RabbitMQ) -> dict[str, int]:
        """Until the node restarts. Returns the settings that it had."""
        before = {name: node.eval(f"application:get_env(rabbit, {name}, 0)") for name in _QUICK}
        self._configure(node, _QUICK)
        return before

    def _shine(self, kind: str, urls: list[str]) -> None:
        """Publish, past the proxies, what every program that is ready must hear."""
        options = {"queue_type": "quorum"} if kind == "rabbit" else {}
        bus = Bus(Broker(urls[0], failover=urls[1:], heartbeat=HEARTBEAT, **options))
        if kind == "rabbit":  # So that a confirm also shows that the broker's disk keeps up.
            bus.declare(Group("beacons", "beacon"))
        with contextlib.suppress(BusError):
            bus.start()
            while not self._closing.wait(TICK):
                with contextlib.suppress(BusError, TimeoutError):
                    bus.publish("beacon", timeout=1).wait(1)
                    record(self.history, "beacon", kind)
            bus.stop(1)

    def _configure(self, node: RabbitMQ, settings: dict[str, int]) -> None:
        if node.running:
            node.eval(
                ", ".join(f"application:set_env(rabbit, {k}, {v})" for k, v in settings.items())
            )

    def _delete_vhost(self) -> None:
        with contextlib.suppress(RuntimeError, subprocess.TimeoutExpired):
            self.vhost.delete()

"""The servers, the proxies, the members and the publisher of a campaign on a partitioned group."""

import threading
from collections import Counter
from pathlib import Path

from eventbus import Broker, Bus, Refused
from tests.campaign.bank.ledger import Ledger
from tests.campaign.cast import HEARTBEAT, Role
from tests.campaign.history import record
from tests.campaign.partitions.checker import GROUP, KEYS, PartitionChecker
from tests.campaign.processes import Processes
from tests.support import Proxy, VirtualHost

MEMBERS = tuple(Role(f"owner-{n}", "pool", None, ()) for n in (1, 2, 3, 4, 5))
_BACKLOG = 25
"""How many events of each key are kept waiting."""


class PartitionStage(Processes):
    """The publisher is a thread of this process, and reaches the servers past the proxies."""

    def __init__(self, folder: Path, setup: str, servers: list, settings: dict) -> None:
        options = {"heartbeat": HEARTBEAT} if servers else {}
        if setup in ("quorum", "cluster"):
            options["queue_type"] = "quorum"
        settings = {**settings, "options": options, "sqlite": f"sqlite:///{folder / 'events.db'}"}
        super().__init__("tests.campaign.partitions.program", folder, PartitionChecker(), settings)
        self.setup, self.servers = setup, servers
        self.postgres = servers[0] if setup == "postgres" else None
        self.rabbit = servers[0] if setup in ("classic", "quorum") else None
        self.finishing = threading.Event()

    def open(self) -> None:
        urls = {}
        if self.postgres:
            self.database = self.enter_context(self.postgres.database())
            self.ledger = Ledger(self.database.url)
            urls = {"postgres": self.database.url}
        elif self.servers:
            self.vhost = self.enter_context(self.servers[0].vhost())
            names = ["rabbit"] if self.rabbit else [f"node-{n}" for n in range(len(self.servers))]
            self.nodes = dict(zip(names, self.servers, strict=True))
            urls = {kind: VirtualHost(one, self.vhost.name).url for kind, one in self.nodes.items()}
        for number, role in enumerate(MEMBERS):
            first = number % max(len(urls), 1)
            kinds = [*urls][first:] + [*urls][:first]
            self.links[role] = {kind: [self.enter_context(Proxy(urls[kind]))] for kind in kinds}
        first, *others = [*urls.values()] or [self._settings["sqlite"]]
        bus = Bus(Broker(first, failover=others, **self._settings["options"]))
        if self.setup in ("postgres", "sqlite"):
            bus.migrate()
        bus.declare(GROUP)
        bus.start()
        self.callback(bus.stop, 1)
        bus.wait_ready(60)
        self.publisher = threading.Thread(target=self._publish, args=(bus,), daemon=True)
        self.publisher.start()
        self.callback(self.publisher.join, 5)
        self.callback(self.finishing.set)
        self.callback(lambda: [process.kill() for _, process in self.running.values()])

    def kill(self, role: Role) -> None:
        life, process = self.running[role]
        if process.running or process.wait():
            record(self.history, "killed", life)
        super().kill(role)

    def _publish(self, bus: Bus) -> None:
        """A key's next event is sent once its last is safe, so the broker has them in order."""
        sent: Counter[str] = Counter()
        try:
            while not self.finishing.wait(0.02):
                due = [(k, sent[k]) for k in KEYS if sent[k] < self.checker.next[k] + _BACKLOG]
                if due:
                    record(self.history, "sent", due)
                    receipts = {(k, n): bus.publish(GROUP.pattern, n, key=k) for k, n in due}
                    safe = [event for event, receipt in receipts.items() if _is_safe(receipt)]
                    record(self.history, "safe", safe)
                    sent.update(key for key, _ in safe)
        except Exception as error:
            self.flag("error", f"the publisher: {error!r}")


def _is_safe(receipt) -> bool:
    """A cluster of RabbitMQ 3 refuses some events as it loses a node. Those are sent again."""
    try:
        receipt.wait(300)
    except Refused:
        return False
    return True

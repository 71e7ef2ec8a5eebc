"""The servers, the proxies and the processes of a campaign on a database."""

from collections import Counter
from pathlib import Path

from eventbus import Bus
from tests.campaign.bank.checker import BankChecker
from tests.campaign.bank.ledger import Ledger
from tests.campaign.cast import Role
from tests.campaign.history import record
from tests.campaign.processes import Processes
from tests.support import Postgres, Proxy, RabbitMQ

MEMBERS = tuple(Role(f"member-{n}", "pool", None, ()) for n in (1, 2, 3))
PUBLISHERS = tuple(Role(f"publisher-{n}", "publisher", None, ()) for n in (1, 2))


class BankStage(Processes):
    """With no PostgreSQL the database is a SQLite file. With no RabbitMQ it is the broker too."""

    def __init__(
        self, folder: Path, postgres: Postgres | None, rabbit: RabbitMQ | None, settings: dict
    ) -> None:
        settings = {**settings, "sqlite": f"sqlite:///{folder / 'bank.db'}"}
        super().__init__("tests.campaign.bank.program", folder, BankChecker(), settings)
        self.postgres, self.rabbit = postgres, rabbit
        self.setup = "outbox" if rabbit else "postgres" if postgres else "sqlite"

    def open(self) -> None:
        urls = {}
        if self.postgres:
            self.database = self.enter_context(self.postgres.database())
            urls["postgres"] = self.database.url
        if self.rabbit:
            self.vhost = self.enter_context(self.rabbit.vhost())
            urls["rabbit"] = self.vhost.url
        url = urls.get("postgres") or self._settings["sqlite"]
        Bus(url).migrate()
        self.ledger = Ledger(url)
        self.ledger.create()
        for role in MEMBERS + PUBLISHERS:
            self.links[role] = {kind: [self.enter_context(Proxy(urls[kind]))] for kind in urls}
        self.callback(lambda: [process.kill() for _, process in self.running.values()])

    def effects(self) -> int:
        return self.ledger.query("SELECT count(*) FROM effects")[0][0]

    def left(self) -> Counter[str]:
        """The events in each queue: waiting, unacked, due for a retry, in an outbox, or dead."""
        rows = self.ledger.query(
            "SELECT queue, count(*) FROM "
            "(SELECT queue FROM {t}deliveries UNION ALL SELECT queue FROM {t}timers) AS events "
            "GROUP BY queue"
        )
        left = Counter(dict(rows))
        if self.rabbit:
            for name, row in self.vhost.queues().items():
                if not name.endswith(".crashes"):  # Those hold the counts for `max_crashes`.
                    left[name] += row["messages"]
        return +left

    def record_end(self) -> None:
        tables = [
            self.ledger.query(f"SELECT * FROM {name}")
            for name in ("accounts", "transfers", "effects")
        ]
        record(self.history, "tables", *tables, self.left())

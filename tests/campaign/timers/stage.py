"""The server and the processes of a campaign on delayed events and schedules."""

from pathlib import Path

from eventbus import Bus
from tests.campaign.bank.ledger import Ledger
from tests.campaign.cast import Role
from tests.campaign.history import record
from tests.campaign.processes import Processes
from tests.campaign.timers.checker import TimeChecker
from tests.support import Postgres, RabbitMQ

_REPLICAS = tuple(Role(f"replica-{n}", "pool", None, ()) for n in (1, 2, 3))
_PUBLISHERS = tuple(Role(f"publisher-{n}", "publisher", None, ()) for n in (1, 2))
_NOTE = "INSERT INTO written VALUES (NEW.id)"
_ON_TICK = "AFTER INSERT ON {}deliveries FOR EACH ROW WHEN (NEW.topic = 'ticks')"
_TRIGGERS = {
    "sqlite": [f"CREATE TRIGGER note {_ON_TICK.format('eventbus_')} BEGIN {_NOTE}; END"],
    "postgres": [
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SET search_path = public "
        f"AS $$ BEGIN {_NOTE}; RETURN NULL; END $$",
        f"CREATE TRIGGER note {_ON_TICK.format('eventbus.')} EXECUTE FUNCTION note()",
    ],
}
"""They note each write of a tick, which a handler could not tell from a redelivery."""


class TimeStage(Processes):
    """A store belongs to one process, so there one replica is also the only publisher."""

    def __init__(
        self, folder: Path, setup: str, server: Postgres | RabbitMQ | None, settings: dict
    ) -> None:
        settings = {**settings, "setup": setup, "url": f"sqlite:///{folder / 'events.db'}"}
        super().__init__("tests.campaign.timers.program", folder, TimeChecker(), settings)
        self.setup = setup
        self.postgres = server if setup == "postgres" else None
        self.rabbit = server if setup == "rabbitmq" else None
        self.replicas = _REPLICAS[:1] if setup == "store" else _REPLICAS
        self.publishers = self.replicas if setup == "store" else _PUBLISHERS

    def open(self) -> None:
        record(self.history, "setup", self.setup)
        if self.postgres or self.rabbit:
            place = self.postgres.database() if self.postgres else self.rabbit.vhost()
            self._settings["url"] = self.enter_context(place).url
        if self.setup in _TRIGGERS:
            Bus(self._settings["url"]).migrate()
            self.ledger = Ledger(self._settings["url"])
            self.ledger.execute("CREATE TABLE written (id text)", *_TRIGGERS[self.setup])
        self.links = {role: {} for role in self.replicas + self.publishers}
        self.callback(lambda: [process.kill() for _, process in self.running.values()])

    def record_end(self) -> None:
        if self.setup in _TRIGGERS:
            rows = self.ledger.query("SELECT id FROM written")
            record(self.history, "written", [id for (id,) in rows])

"""Gives a bus its database."""

from collections.abc import Sequence
from functools import partial

from eventbus._broker import Broker
from eventbus._runtime import Core
from eventbus._runtime.queues import ResolvedQueue
from eventbus._transactions import outbox
from eventbus._transactions.database import database_of
from eventbus._transactions.inbox import layer_for
from eventbus._transactions.publish import DatabaseWriter
from eventbus.transports.sql._schema import VERSION


class AttachedDatabase:
    """A database that one bus uses: `given`, or else its first SQL broker.

    If it is not one of the bus's brokers, its client gets `name`. Its outbox is that of `owner`.
    """

    def __init__(self, core: Core, given: Broker | None, name: str, owner: str | None) -> None:
        self._core = core
        runtime, brokers = core.runtime, core.runtime.brokers
        own = [one for one in brokers.main if one.transport.features.database is not None]
        if given is not None:
            other = brokers.to_broker(name, given)
            key = other.transport.features.database
            if own := [one for one in own if one.transport.features.database == key]:
                del brokers.settings[name]
            else:
                runtime.set_broker(other)
                own = [other]
        self.client = own[0]
        self.database = database = database_of(self.client.transport)
        self.broker = database.transport.broker
        self._queue = outbox.queue_of(owner)
        self.writer = DatabaseWriter(core, database, self._queue, is_broker=own[0] in brokers.main)
        self._declares = self.broker.topology == "declare"
        self._outbox: list[ResolvedQueue] = []
        database.may_migrate = lambda: self._declares and runtime.running
        database.transport.shared.timer_holds.append(self._is_binding)

    def outbox(self) -> Sequence[ResolvedQueue]:
        """The queue of the outbox, if the bus needs one."""
        return self._outbox

    def open_outbox(self) -> None:
        """Pass on the outbox, if the bus can now publish to more than its database."""
        runtime = self._core.runtime
        with runtime.lock:
            elsewhere = runtime.brokers.main != (self.client,) or runtime.brokers.connectors
            if elsewhere and not self._outbox:
                self._outbox = [outbox.attach(self._core, self.client, self._queue)]

    def _is_binding(self) -> bool:
        """Whether a subscription is still starting, and would miss an event routed now."""
        health, name = self._core.runtime.health, self.client.name
        unready = () if health is None else health.unready.copy().values()
        return any(one.broker == name and one.role == "Channel" and one.starting for one in unready)


class Transactions(AttachedDatabase):
    """The bus's own database, in which the application's transactions can publish."""

    def __init__(self, core: Core, given: Broker | None, inbox_ttl: float) -> None:
        super().__init__(core, given, "$database", core.runtime.name)
        core.publisher.transactions = self.writer
        core.subscriber.inbox = partial(layer_for, self.database, inbox_ttl)
        if self._declares:
            core.runtime.on_starting.append(self.database.migrate_before_start)

    def migrate(self) -> tuple[int, int]:
        """Make or upgrade the tables. Returns the versions that they had, and have."""
        return self.database.transport.check_tables(migrate=True), VERSION

    def script(self) -> str:
        """The statements that make the tables where there are none."""
        return self.database.transport.shared.dialect.script()

"""Delayed events that wait in a database: the bus's own, or the file beside its store."""

from functools import partial

from actors import promise as promises
from actors.model import Delayed, Outgoing
from actors.promise import Promise
from actors.publisher.buffer import PublishBuffer
from actors.supervision import Setback
from eventbus._context import check_may_wait_for
from eventbus._errors import NotReady
from eventbus._event import NOT_STARTED
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._transactions import connections
from eventbus._transactions.assembly import AttachedDatabase
from eventbus.transports.sql._transport import KeptConnection

_TIMEOUT = 10.0
_STARTED = BusState.RUNNING, BusState.STOPPING


class DatabaseTimers:
    """The `Timers` of a database. Its connections route the events that fall due. Thread-safe."""

    def __init__(self, runtime: Runtime, attached: AttachedDatabase, *, spools: bool) -> None:
        self.attached = attached
        self._runtime = runtime
        self._spools = spools
        """Whether an event goes to the bus's store first, if there is one."""
        self.connection = KeptConnection(attached.database.transport, _TIMEOUT, strict=True)
        runtime.on_stopped.append(self.connection.close_or_abort)

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """Do `Timers.route_delayed`."""
        outgoing = self.attached.writer.delayed(copies)
        return [(self.attached.client, outgoing._replace(spool=outgoing.spool and self._spools))]

    def wait_until_written(self, id: str) -> None:
        """Wait for what this bus has published with an id to be in the database, or `NotReady`."""
        client, written = self.attached.client, Promise()
        buffer = client.producer
        assert isinstance(buffer, PublishBuffer)
        started = self._runtime.state in _STARTED
        if not started and self._spools and self._runtime.brokers.stored:
            raise NotReady(f"Its store may hold {id!r}, which is in no database yet. {NOT_STARTED}")
        if not started or not buffer.pending:
            return
        spilled = buffer.backlog.spilled  # Read twice, as events move to and from the store.
        in_memory = any(is_delayed(one, id) for one in buffer.in_memory())
        if spilled or in_memory or buffer.backlog.spilled:
            check_may_wait_for([client], "Removing an event that is yet to be written")
            buffer.flush(written)
            if not promises.wait(written, _TIMEOUT):
                raise NotReady(
                    f"{id!r} cannot be removed, as it has yet to reach the database. "
                    "bus.status() says why. If it waits for your own transaction, as on SQLite, "
                    "publish it with transaction= too."
                )

    def count(self) -> int:
        """How many events of this bus and its replicas wait. Raises a `Setback`."""
        query = "SELECT count(*) FROM {t}timers WHERE scope = :scope"
        # Not on the kept connection, where it would hold up `cancel`.
        with self.attached.database.transport.opened(_TIMEOUT) as backend:
            return int(backend.run(query, scope=self.attached.writer.scope)[0][0])

    def cancel(self, id: str) -> bool:
        """Do `Timers.cancel`. Raises `NotReady` if the database is away."""
        check_may_wait_for([self.attached.client], "cancel")
        database = self.attached.database
        work = partial(database.cancel, id=id, scope=self.attached.writer.scope)
        try:
            return self.connection.use(lambda own: connections.run_on(database.wrap(own), work))
        except Setback as setback:
            raise NotReady(f"{id!r} may not be cancelled: {setback}") from None
        finally:
            if not self._runtime.running:
                self.connection.close()


def is_delayed(outgoing: Outgoing, id: str) -> bool:
    """Whether an outgoing event is delayed and has this id."""
    return isinstance(outgoing.target, Delayed) and outgoing.message.id == id

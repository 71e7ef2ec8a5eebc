"""`publish(transaction=)`, and the publishes of a handler that runs in a transaction."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import time
from typing import NoReturn, cast

from actors import promise as promises
from actors.model import Delayed, Message, Outgoing, QueueSpec, ToQueue
from actors.plan import Plan
from actors.ports import BrokerClient
from eventbus._context import OpenTransaction, check_may_wait_for, in_transaction
from eventbus._errors import ConfigError, Unroutable
from eventbus._event import Receipt
from eventbus._options import PublishOptions
from eventbus._runtime import Core
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.hooks import Route
from eventbus._runtime.runtime import BusState
from eventbus._topics import matches
from eventbus._transactions import connections, outbox
from eventbus._transactions.connections import SqlConnection, Steps
from eventbus._transactions.database import Database
from eventbus.transports.backend import _codec
from eventbus.transports.backend._transport import BackendTransport

_CACHED = 4096
_NOT_HELD = contextlib.nullcontext()

Write = Callable[[SqlConnection], Steps[None]]


def transaction_for(
    route: Route, receipt: Receipt, options: PublishOptions, database: str | None
) -> tuple[object, OpenTransaction | None]:
    """The transaction that an event joins, or None; and its record, if it is the handler's."""
    given, held = joined(options.transaction, database) if options.persist else (None, None)
    if held is None and (other := in_transaction.get()) is not None and other.is_open:
        receipt._check_wait = partial(check_may_wait_for, route.brokers, "This receipt")
    return given, held


def joined(given: object, database: str | None) -> tuple[object, OpenTransaction | None]:
    """As `transaction_for`, for a call that was `given` a transaction or None."""
    held = in_transaction.get()
    if held is None or not held.is_open or held.database != database:
        return given, None
    return (held.given, held) if given is None or given is held.given else (given, None)


def refuse_to_wait() -> NoReturn:
    """The `_check_wait` of an event that is written in a transaction."""
    raise ConfigError(
        "This event is safe once its transaction commits, so there is nothing to wait for. "
        "Commit, and leave out the wait."
    )


class DatabaseWriter:
    """The `TransactionWriter` of a bus. Thread-safe."""

    def __init__(
        self, core: Core, database: Database, outbox: QueueSpec, *, is_broker: bool
    ) -> None:
        self.scope = "" if is_broker else outbox.name
        """Buses with the same scope share their delayed events and schedules."""
        self._outbox = outbox
        self._runtime = core.runtime
        self._publisher = core.publisher
        self._database = database
        self._own: tuple[Plan, bool, dict[tuple[str, str], list[str]]] = Plan(), False, {}

    def publish(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        given, held = transaction_for(route, receipt, options, self._database.key)
        if given is None:
            return False
        with held or _NOT_HELD, self.writing(route, message, receipt, options) as write:
            if held is None or not connections.is_async(given):
                connections.run(given, write)
            elif connections.in_savepoint(given):
                raise ConfigError(
                    "This event could only be written after the savepoint, which would not undo "
                    "it. Here, use `await bus.publish(...)` on the AsyncBus."
                )
            else:
                held.deferred.append(write)
        return True

    async def publish_async(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        given, held = transaction_for(route, receipt, options, self._database.key)
        if given is None:
            return False
        with held or _NOT_HELD:
            await _write_deferred(held)
            with self.writing(route, message, receipt, options) as write:
                await connections.run_async(given, write)
        return True

    def cancel(self, id: str, transaction: object) -> bool | None:
        given, held = joined(transaction, self._database.key)
        work = partial(self._database.cancel, id=id, scope=self.scope)
        with held or _NOT_HELD:
            return None if given is None else connections.run(given, work)

    async def cancel_async(self, id: str, transaction: object) -> bool | None:
        given, held = joined(transaction, self._database.key)
        work = partial(self._database.cancel, id=id, scope=self.scope)
        with held or _NOT_HELD:
            await _write_deferred(held)
            return None if given is None else await connections.run_async(given, work)

    def delayed(self, copies: list[Copy]) -> Outgoing:
        """A delayed event as the database keeps it: for its queues, or else for the outbox."""
        outgoing = copies[0][1]
        target = cast(Delayed, outgoing.target)._replace(scope=self.scope)
        if self._is_direct(copies):
            return outgoing._replace(target=target)
        message = outbox.addressed(copies, self._runtime.brokers.main)
        return outgoing._replace(
            target=target._replace(target=ToQueue(self._outbox)), message=message
        )

    @contextlib.contextmanager
    def writing(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> Iterator[Write]:
        """Gives the work that writes a prepared event, which the block must do."""
        with self._publisher.sending(route, message, receipt, options) as copies:
            yield partial(self._write, copies)
            receipt._check_wait = refuse_to_wait
            promises.resolve(receipt)

    def _write(self, copies: list[Copy], connection: SqlConnection) -> Steps[None]:
        """Write an event to its queues, if they are in the database, or else to the outbox."""
        (broker, outgoing), transport = copies[0], copies[0][0].transport
        names = self._database.transport.names
        if isinstance(outgoing.target, Delayed):
            if outgoing.target.replace:
                id = outgoing.message.id or ""
                yield partial(self._publisher.timers().before_cancel, id, connection)
            yield from self._database.delay(
                connection, _codec.delayed(self.delayed(copies), names, time())
            )
        elif not self._is_direct(copies) or not isinstance(transport, BackendTransport):
            event = _codec.encode(outbox.addressed(copies, self._runtime.brokers.main))
            name = names.of(self._outbox)
            yield from self._database.enqueue(connection, event, [name], routed=False)
        elif isinstance(target := outgoing.target, ToQueue):
            event, name = _codec.encode(outgoing.message), transport.names.of(target.queue)
            yield from self._database.enqueue(connection, event, [name], routed=False)
        else:
            event = _codec.encode(outgoing.message)
            own = self._own_queues(broker, transport, event.topic)
            count = yield from self._database.enqueue(connection, event, own, routed=True)
            if outgoing.mandatory and not count:
                raise Unroutable(f"No group or subscription listens to {event.topic!r}.")

    def _is_direct(self, copies: list[Copy]) -> bool:
        return len(copies) == 1 and copies[0][0].transport.features.database == self._database.key

    def _own_queues(
        self, broker: BrokerClient, transport: BackendTransport, topic: str
    ) -> Sequence[str]:
        """This bus's queues that collect a topic. They get its events even if undeclared yet."""
        plan, may_open = self._runtime.plan, self._runtime.state in (BusState.NEW, BusState.RUNNING)
        known_plan, known_may_open, known = self._own
        if known_plan is not plan or known_may_open != may_open or len(known) >= _CACHED:
            self._own = plan, may_open, (known := {})
        if (broker.name, topic) not in known:
            known[broker.name, topic] = [
                transport.names.of(queue)
                for spec in plan.subscriptions.values()
                for queue in (
                    spec.bound(c.queue) for c in spec.consumers if c.broker == broker.name
                )
                if (queue.dedicated or may_open) and not queue.dead
                if any(matches(binding.key, topic) for binding in queue.bindings)
            ]
        return known[broker.name, topic]


async def _write_deferred(held: OpenTransaction | None) -> None:
    """Write what plain code has published so far, unless a savepoint's rollback might undo it."""
    while held is not None and held.deferred and connections.in_savepoint(held.given) is False:
        await connections.run_async(held.given, held.deferred.pop(0))

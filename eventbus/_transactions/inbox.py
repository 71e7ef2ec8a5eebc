"""`subscribe(transaction=)`: the innermost middleware, which calls a handler in a transaction.

    begin, and note the event's id in the inbox     it fails: the event is put back, at no cost
                                                    the id is there: a duplicate, with no call
    call the handler, whose publishes join in       it raises, nacks or rejects: roll back
    date the note, and commit                       the call has timed out: roll back
                                                    its partition is another member's: roll back
    the first time, see that it has committed       it has not: the attempt has failed

Only then does the layer return, and so have the event acked.
"""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from actors.cloudevents import binary_attributes, envelope_source
from actors.messages import Decided
from actors.model import EMPTY
from actors.supervision._clock import monotonic
from actors.supervision._fork import after_fork
from eventbus._context import OpenTransaction, current, in_transaction
from eventbus._errors import BusError, ConfigError, NoTransaction, Reject, raise_problems
from eventbus._event import Event
from eventbus._executors.handlers import functions_of
from eventbus._executors.invoke import describe
from eventbus._executors.middleware import Function, is_async
from eventbus._options import Begin, Middleware, SubscribeOptions
from eventbus._transactions import connections
from eventbus._transactions.connections import SqlConnection, Steps
from eventbus._transactions.database import InboxStore, RollBack

_NO_ID = (
    "It has no id, so a second delivery could not be told from it. Have its publisher give one, or "
    "on MQTT 3.1.1 use codec='cloudevents'."
)
_PAUSE = 0.5
"""How long a worker waits before it puts back an event whose transaction could not begin."""
_LOCK_POLL, _ASYNC_LOCK_POLL = 0.1, 0.002
_WRITERS_POLL = 0.002
_LEAST_TTL_TO_CHECK = 60.0
"""An inbox row with a shorter ttl may be removed before `check_commit` looks for it."""
_NOT_COMMITTED = (
    "The context manager of transaction= has ended without a commit, so the handler's writes are "
    "undone. Give one that commits, such as Session.begin or engine.begin."
)
_ENDED_BY_HANDLER = (
    "The handler has committed or rolled back event.transaction. Leave that to the bus. What it "
    "committed stays, and a retry or a replay would repeat that."
)
_on_loops: set[tuple[str | None, str, str]] = set()
"""The database, group and name of each event that a coroutine is handling in a transaction."""
after_fork.append(_on_loops.clear)


def layer_for(
    database: InboxStore, ttl: float, group: str, handler: Function, options: SubscribeOptions
) -> Middleware:
    """The layer for one subscription: `async def` if its handlers are. Raises `ConfigError`."""
    assert options.transaction is not None
    raise_problems(_begin_problems(options.transaction))
    if options.processes:
        from eventbus._executors.process.protocol import import_problems

        fix = "Wrap it in a function at the top level of a module: def begin(): return ..."
        raise_problems(import_problems("transaction", options.transaction, fix))
    kind = _AsyncLayer if all(map(is_async, functions_of(handler))) else _Layer
    return kind(database, ttl, group, options.transaction)


def _begin_problems(begin: object) -> Iterator[str]:
    """Find the usual wrong values of `transaction=`: callables that begin nothing that commits."""
    made = isinstance(begin, contextlib.ContextDecorator | contextlib.AsyncContextDecorator)
    if made or connections.is_a(begin, "sqlite3", "Connection"):
        yield (
            "transaction must be a function that begins one, such as Session.begin or Django's "
            "atomic. Do not call it yourself."
        )
    if connections.is_a(
        begin, "sqlalchemy.orm", "sessionmaker", "scoped_session"
    ) or connections.is_a(begin, "sqlalchemy.ext.asyncio", "async_sessionmaker"):
        yield "A plain session rolls back at the end of its block. Give transaction=Session.begin."


class _Layer:
    """The middleware for handlers that are not async. It can be pickled for a worker process."""

    def __init__(self, database: InboxStore, ttl: float, group: str, begin: Begin) -> None:
        self.database = database
        self.ttl = ttl
        self.group = group
        self.begin = begin
        self.must_check = ttl >= _LEAST_TTL_TO_CHECK
        """True until one call has shown that the context manager commits."""

    def __call__(self, given: Any, call_next: Callable[[Any], Any]) -> Any:
        call, value = _TransactionalCall(self, given), None
        try:
            with call.outcome(), contextlib.ExitStack() as stack:
                if not call.events:
                    return None
                while not call.locked(stack, _LOCK_POLL):
                    pass
                manager: Any = self.begin()
                if not hasattr(manager, "__enter__"):
                    raise _not_a_manager(manager)
                transaction = connections.yielded_by(manager, stack.enter_context(manager))
                call.in_block = connections.has_begun(transaction)
                self.database.run(transaction, call.open)
                try:
                    with call.handling(transaction) as argument:
                        value = call_next(argument) if call.events else None
                finally:
                    while call.has_writers:
                        time.sleep(_WRITERS_POLL)
                self.database.run(transaction, call.close)
        except NoTransaction:
            time.sleep(call.pause())
            raise
        if self.must_check:
            call.check_commit()
        call.finish()
        return value


class _AsyncLayer(_Layer):
    async def __call__(self, given: Any, call_next: Callable[[Any], Any]) -> Any:
        import asyncio

        call, value = _TransactionalCall(self, given), None
        try:
            with call.outcome():
                async with contextlib.AsyncExitStack() as stack:
                    if not call.events:
                        return None
                    # A second call for an event could block the loop on the first one's row.
                    names = {(self.database.key, self.group, name) for name in call.events}
                    while names & _on_loops:
                        await asyncio.sleep(_ASYNC_LOCK_POLL)
                    _on_loops.update(names)
                    stack.callback(_on_loops.difference_update, names)
                    while not call.locked(stack, 0):
                        await asyncio.sleep(_ASYNC_LOCK_POLL)
                    manager: Any = self.begin()
                    manager = await manager if asyncio.iscoroutine(manager) else manager
                    if hasattr(manager, "__aenter__"):
                        entered = await stack.enter_async_context(manager)
                    elif hasattr(manager, "__enter__"):
                        entered = stack.enter_context(manager)
                    else:
                        raise _not_a_manager(manager)
                    transaction = connections.yielded_by(manager, entered)
                    call.in_block = connections.has_begun(transaction)
                    await self.database.run_async(transaction, call.open)
                    try:
                        with call.handling(transaction) as argument:
                            value = await call_next(argument) if call.events else None
                    finally:
                        while call.has_writers:
                            await asyncio.sleep(_WRITERS_POLL)
                    await self.database.run_async(transaction, call.close)
        except NoTransaction:
            await asyncio.sleep(call.pause())
            raise
        if self.must_check:
            await asyncio.to_thread(call.check_commit)
        call.finish()
        return value


class _TransactionalCall:
    """The steps of one call that do not depend on whether it is awaited.

    It is also the `Settler` of the handler's events, as their settlements wait for the commit.
    """

    def __init__(self, layer: _Layer, given: Event[Any] | list[Event[Any]]) -> None:
        self.events: dict[str, Event[Any]] = {}
        """The events to handle, by their names in the inbox."""
        self.in_block = False
        """Whether the call is in SQLAlchemy's `begin` block, where nothing may follow a commit."""
        self._layer = layer
        self._is_batch = isinstance(given, list)
        self._context = current.get()
        self._deadline = math.inf if self._context is None else self._context.deadline
        self._give_up_at = (monotonic() + self._deadline) / 2
        self._duplicates: list[Event[Any]] = []
        """The events that repeat an earlier one of the same batch."""
        self._decisions: dict[int, Decided] = {}
        self._held: OpenTransaction | None = None
        """None until the transaction has begun."""
        self._complete = False
        """Whether all that must come before the commit is done."""
        for event in given if isinstance(given, list) else [given]:
            if not isinstance(event, Event):
                raise BusError(
                    "transaction= needs the event. Have middleware pass it to call_next."
                )
            if event.id is None:
                event.reject(_NO_ID)
            elif self.events.setdefault(_name_of(event), event) is not event:
                self._duplicates.append(event)

    @property
    def has_writers(self) -> bool:
        """Whether a task or a thread that has outlived the handler is still in a publish."""
        return self._held is not None and bool(self._held.writers)

    def locked(self, stack: contextlib.ExitStack | contextlib.AsyncExitStack, wait: float) -> bool:
        """Try to take the database's `handler_lock`, if any. Returns whether the call may begin."""
        if (lock := self._layer.database.handler_lock) is None:
            return True
        if lock.acquire(wait):
            stack.callback(lock.release)
            lock.deadline = self._deadline
            return True
        control = self._context and self._context.control
        if monotonic() > self._give_up_at or (control and control.closing):
            raise TimeoutError("another handler's transaction has SQLite's write lock")
        return False

    def pause(self) -> float:
        """How long to wait before its events are put back, well within its timeout."""
        return max(min(_PAUSE, (self._deadline - monotonic()) / 2), 0)

    def open(self, connection: SqlConnection) -> Steps[None]:
        """Add the events to the inbox, and settle as duplicates those that are there already."""
        layer = self._layer
        new = yield from layer.database.open_inbox(connection, layer.group, self.events.keys())
        for name in self.events.keys() - new:
            _decide(self.events.pop(name), "duplicate")

    @contextlib.contextmanager
    def handling(self, transaction: object) -> Iterator[object]:
        """The block of the handler's call. Gives its argument."""
        database = self._layer.database
        locks = database.handler_lock is not None
        self._held = held = OpenTransaction(transaction, database.key, locks=locks)
        replace = partial(msgspec.structs.replace, transaction=transaction, _settler=self)
        events, token = [*map(replace, self.events.values())], in_transaction.set(held)
        try:
            yield events if self._is_batch or not events else events[0]
        finally:
            in_transaction.reset(token)
            held.is_open = False
        if self.in_block and not connections.has_begun(transaction):
            raise Reject(_ENDED_BY_HANDLER)

    def decide(self, decision: Decided) -> None:
        """Note the first settlement of each event."""
        self._decisions.setdefault(decision.serial, decision)

    def close(self, connection: SqlConnection) -> Steps[None]:
        """Run the last statements before the commit. Raises if the transaction must roll back."""
        layer = self._layer
        assert self._held is not None
        if any(decision.verb != "ack" for decision in self._decisions.values()):
            raise RollBack
        for write in self._held.deferred:
            yield from write(connection)
        if names := self.events.keys():
            noted = yield from layer.database.commit_inbox(
                connection, layer.group, names, layer.ttl
            )
            self._held.after_commit += filter(None, [noted])
        fences = filter(None, (event._delivery.fence for event in self.events.values()))
        if tokens := {token for database, token in fences if database == layer.database.key}:
            yield from layer.database.hold_leases(connection, tokens)
        if monotonic() >= self._deadline:
            raise TimeoutError("The call has timed out, so its transaction is rolled back.")
        self._complete = True

    @contextlib.contextmanager
    def outcome(self) -> Iterator[None]:
        """The block of the whole transaction. Settles what its end has decided."""
        try:
            yield
        except RollBack:
            self._pass_on_refusals()
            for event in (*self.events.values(), *self._duplicates):
                event.nack()  # The first settlement wins, so this is for the rest of a batch.
            return
        except Exception as error:
            if self._held is not None:
                self._pass_on_refusals()
                raise
            raise NoTransaction(f"Its transaction cannot begin: {describe(error)}") from error
        if self.events and not self._complete:
            raise BusError("The transaction's context manager hid an exception. Have it raise.")

    def check_commit(self) -> None:
        """Raise if the transaction was to commit, and has not."""
        layer = self._layer
        if self._complete and self.events:
            seen = layer.database.has_committed(layer.group, next(iter(self.events)))
            if seen is False:
                raise BusError(_NOT_COMMITTED)
            layer.must_check = False

    def finish(self) -> None:
        """Do what had to wait for the commit, if there was one."""
        if self._held is None or not self._complete:
            return
        for callback in self._held.after_commit:
            callback()
        for event in self._duplicates:
            _decide(event, "duplicate")

    def _pass_on_refusals(self) -> None:
        for event in self.events.values():
            decision = self._decisions.get(event._serial)
            if decision is not None and decision.verb != "ack" and event._settler is not None:
                event._settler.decide(decision)


def _name_of(event: Event[Any]) -> str:
    """An event's name in the inbox, equal for all deliveries. It is stored, so never change it."""
    delivery = event._delivery
    message, envelope = delivery.message, delivery.envelope or delivery.message
    attributes = None if envelope.headers is EMPTY else binary_attributes(envelope.headers)
    source = attributes["source"] if attributes else envelope_source(envelope)
    identity = message.id, message.topic, source if isinstance(source, str) else None
    due = message.properties.due
    return hashlib.sha256(
        ascii(identity if due is None else (*identity, due)).encode()
    ).hexdigest()[:32]


def _decide(event: Event[Any], verb: Any) -> None:
    if event._settler is not None:
        event._settler.decide(Decided(event._serial, verb))


def _not_a_manager(manager: object) -> ConfigError:
    awaited = hasattr(manager, "__aenter__")
    fix = "Make the handler async def" if awaited else "Give a function such as Session.begin"
    return ConfigError(
        f"transaction= gave a {type(manager).__name__}, which `with` cannot enter. {fix}."
    )

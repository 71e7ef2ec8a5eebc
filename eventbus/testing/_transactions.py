"""`transaction=` for a `TestBus` that has no database, and so no tables to write to.

An event is held in memory until the application's transaction commits, as far as its library
tells: Django, SQLAlchemy and sqlite3 do. With anything else, such as a mock, it goes out at once.
"""

import contextlib
import math
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextvars import copy_context
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from actors.model import Message
from actors.ports import UNBOUNDED
from actors.supervision._clock import monotonic
from eventbus._context import HandlerLock, OpenTransaction, in_transaction
from eventbus._errors import Closed
from eventbus._event import Receipt
from eventbus._options import PublishOptions
from eventbus._runtime import Core
from eventbus._runtime.hooks import Route
from eventbus._timing.memory import MemoryTimers
from eventbus._transactions import connections
from eventbus._transactions.connections import SqlConnection, Steps, T
from eventbus._transactions.database import InboxStore
from eventbus._transactions.inbox import layer_for
from eventbus._transactions.publish import joined, refuse_to_wait, transaction_for

_AFTER_COMMIT = 0.05
"""How long events wait after a commit, which libraries report as it begins. `published`,
`wait_idle` and `stop` end the wait."""
_SQLITE_CONTROL = re.compile(
    r"\s*(?:(?P<commit>COMMIT|END)|SAVEPOINT\s+(?P<savepoint>\S+)"
    r"|ROLLBACK(?:\s+TRANSACTION)?\s+TO(?:\s+SAVEPOINT)?\s+(?P<undo>\S+)|(?P<rollback>ROLLBACK))",
    re.IGNORECASE,
)

Send = Callable[[], object]


class MemoryTransactions:
    """The `TransactionWriter` of a `TestBus` with no database. The constructor installs it."""

    def __init__(self, core: Core, inbox_ttl: float, timers: Callable[[], MemoryTimers]) -> None:
        self._timers = timers
        self._delayed = WeakKeyDictionary[Send, str | None]()
        """The ids of the delayed events that wait for a commit. A rollback drops them."""
        self._publisher = core.publisher
        self._inbox = _MemoryInbox()
        self._committed: deque[Send] = deque()
        self._publishing = threading.RLock()
        self._held: dict[int, _HeldEvents] = {}
        core.publisher.transactions = self
        core.subscriber.inbox = partial(layer_for, self._inbox, inbox_ttl)

    def publish(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        return self._hold(route, message, receipt, options)

    async def publish_async(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        return self._hold(route, message, receipt, options)

    def cancel(self, id: str, transaction: object) -> bool | None:
        given, held = joined(transaction, self._inbox.key)
        self.publish_committed()
        if given is None:
            return None
        found = id in self._delayed.values() or self._timers().holds(id)
        self._after_commit(given, held, partial(self._timers().cancel, id))
        return found

    async def cancel_async(self, id: str, transaction: object) -> bool | None:
        return self.cancel(id, transaction)

    def publish_committed(self) -> None:
        """Publish the events whose transactions have committed."""
        with self._publishing:
            while self._committed:
                with contextlib.suppress(Closed):
                    self._committed.popleft()()

    def _hold(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        given, held = transaction_for(route, receipt, options, self._inbox.key)
        if given is None:
            self.publish_committed()  # Earlier commits' events go first.
            return False
        receipt._check_wait = refuse_to_wait
        variables = copy_context()  # For the trace.
        variables.run(in_transaction.set, None)
        send = partial(variables.run, self._send, route, message, receipt, options)
        if options.delayed:
            self._delayed[send] = message.id
        self._after_commit(given, held, send)
        return True

    def _after_commit(self, given: object, held: OpenTransaction | None, send: Send) -> None:
        if not self._follow(_session_or_connection(given), send):
            (self._committed if held is None else held.after_commit).append(send)
        if held is None:
            self.publish_committed()
        else:
            held.after_commit.insert(0, self.publish_committed)

    def _send(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> None:
        with self._publisher.sending(route, message, receipt, options) as given:
            copies = self._publisher.route_delayed(given)
            if self._publisher.backpressure.offer(copies) is not None:
                copies[0][0].producer.put(copies[0][1], UNBOUNDED)

    def _follow(self, given: Any, send: Send) -> bool:
        """Have an event sent if its transaction commits. Returns False if that cannot be told."""
        if connections.is_django(given):
            given.on_commit(send)
            return True
        if connections.is_a(given, "sqlalchemy.orm", "Session"):
            listen: Callable[[Any, _HeldEvents], None] = _listen_to_session
            if not given.in_transaction():
                given.begin()
        elif connections.is_a(given, "sqlalchemy.engine", "Connection"):
            listen = _listen_to_sqlalchemy
            if not given.in_transaction():
                given.begin()
        elif connections.is_a(given, "sqlite3", "Connection"):
            listen = _listen_to_sqlite
            if SqlConnection("sqlite", given, given.execute).autocommits:
                return False
            if not given.in_transaction:  # As a write would.
                given.execute("BEGIN")
        else:
            return False
        if id(given) not in self._held:
            self._held[id(given)] = events = _HeldEvents(given, self._commit)
            listen(given, events)
        self._held[id(given)].sends.append(send)
        return True

    def _commit(self, sends: list[Send]) -> None:
        self._committed += sends
        timer = threading.Timer(_AFTER_COMMIT, self.publish_committed)
        timer.daemon = True
        timer.start()


class _HeldEvents:
    """The events of the open transaction on one connection."""

    def __init__(self, connection: object, committed: Callable[[list[Send]], None]) -> None:
        self.sends: list[Send] = []
        self._connection = connection  # So that its id is not used again.
        self._committed = committed
        self._savepoints: list[tuple[str | None, int]] = []

    def savepoint(self, name: str | None) -> None:
        self._savepoints.append((name, len(self.sends)))

    def end_savepoint(self, name: str | None, *, undo: bool) -> None:
        """Release or undo a savepoint, or the innermost if `name` is None.

        An unknown savepoint began before the first event, so undoing it drops them all.
        """
        places = [at for at, (own, _) in enumerate(self._savepoints) if name in (None, own)]
        kept = self._savepoints[places[-1]][1] if places else 0
        del self._savepoints[places[-1] + (name is not None) if places else 0 :]
        if undo:
            del self.sends[kept:]

    def end(self, *, commit: bool) -> None:
        sends, self.sends, self._savepoints = self.sends, [], []
        if commit and sends:
            self._committed(sends)


def _session_or_connection(given: Any) -> object:
    """The `Session` or `Connection` behind SQLAlchemy's other kinds. Raises `ConfigError`."""
    orm, aio = "sqlalchemy.orm", "sqlalchemy.ext.asyncio"
    makers = (orm, "sessionmaker"), (aio, "async_sessionmaker", "AsyncEngine")
    if any(connections.is_a(given, *kind) for kind in (*makers, ("sqlalchemy.engine", "Engine"))):
        raise connections.unfit(given)
    if connections.is_a(given, orm, "scoped_session") or connections.is_a(
        given, aio, "async_scoped_session"
    ):
        given = given()
    if connections.is_a(given, aio, "AsyncSession"):
        return given.sync_session
    return given.sync_connection if connections.is_a(given, aio, "AsyncConnection") else given


def _listen_to_session(session: Any, events: _HeldEvents) -> None:
    """Follow a session. Its commit counts, even in an outer transaction that a fixture undoes."""

    def began(_: object, transaction: Any) -> None:
        if transaction.nested:
            events.savepoint(None)

    def ending(_: object, *, commit: bool) -> None:
        if session.in_nested_transaction():
            events.end_savepoint(None, undo=not commit)
        else:
            events.end(commit=commit)

    def closed(_: object, transaction: Any) -> None:
        if transaction.parent is None:
            events.end(commit=False)

    listen = partial(sys.modules["sqlalchemy.event"].listen, session)
    listen("after_transaction_create", began)
    listen("after_commit", partial(ending, commit=True))
    listen("after_rollback", partial(ending, commit=False))
    listen("after_transaction_end", closed)


def _listen_to_sqlalchemy(connection: Any, events: _HeldEvents) -> None:
    listen = partial(sys.modules["sqlalchemy.event"].listen, connection)
    listen("commit", lambda *_: events.end(commit=True))
    listen("rollback", lambda *_: events.end(commit=False))
    listen("savepoint", lambda *_: events.savepoint(None))
    listen("release_savepoint", lambda *_: events.end_savepoint(None, undo=False))
    listen("rollback_savepoint", lambda *_: events.end_savepoint(None, undo=True))


def _listen_to_sqlite(connection: Any, events: _HeldEvents) -> None:
    def executing(statement: str) -> None:
        if (found := _SQLITE_CONTROL.match(statement.strip().rstrip(";"))) is None:
            return
        if found["savepoint"]:
            events.savepoint(found["savepoint"].lower())
        elif found["undo"]:
            events.end_savepoint(found["undo"].lower(), undo=True)
        else:
            events.end(commit=bool(found["commit"]))

    connection.set_trace_callback(executing)


class _MemoryInbox(InboxStore):
    """An inbox in a dict, which runs no SQL. Handlers' transactions take turns, as on SQLite."""

    key = "memory"

    def __init__(self) -> None:
        self._lock = HandlerLock()
        self._expiry: dict[tuple[str, str], float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryInbox, ()

    @property
    def handler_lock(self) -> HandlerLock:
        return self._lock

    def run(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        try:
            next(work(cast(SqlConnection, None)))
        except StopIteration as end:
            return cast(T, end.value)
        raise TypeError("A TestBus has no database to run a statement on.")

    async def run_async(self, given: object, work: Callable[[SqlConnection], Steps[T]]) -> T:
        return self.run(given, work)

    def open_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str]
    ) -> Steps[set[str]]:
        yield from ()
        return {name for name in events if self._expiry.get((queue, name), -math.inf) < monotonic()}

    def commit_inbox(
        self, connection: SqlConnection, queue: str, events: Collection[str], ttl: float
    ) -> Steps[Send]:
        yield from ()
        return partial(self._expiry.update, {(queue, name): monotonic() + ttl for name in events})

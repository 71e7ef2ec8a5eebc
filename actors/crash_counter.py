"""The CrashCounter actor, which counts how often the process has died in the call of an event.

Before a call begins, the counts of its events are written down as if the process had died in it.
When the call ends, that is taken back. So the counts that outlast a process are those of crashes.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyrsistent import pmap

from actors import promise as promises
from actors.messages import CallBegins, CallEnded, CrashCountWritten, CrashesRead, ReadCrashes
from actors.model import Change, Message, QueueSpec, Row
from actors.plan import CrashLogSpec
from actors.ports import BrokerClient, CrashLog, Outage, Refusal, Transport
from actors.promise import Failure, ValuePromise
from actors.store import StoreClient
from actors.supervision import Ref, Setback, Timer
from actors.supervision._actor import DurableActor
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import Mailbox

log = logging.getLogger("eventbus")

_IDLE = 1.0
_OUTAGE_PAUSE, _REFUSAL_PAUSE = 2.0, 15.0
"""How long a crash log is not used after it has failed. Calls go on meanwhile, uncounted."""
_STORE_TIMEOUT = 3.0
_MOST_STORED = 50_000


class _Idle(NamedTuple):
    """A timer: nothing has used the logs for a while."""


class CrashCounter(DurableActor):
    """Does the blocking reads and writes of a bus's crash logs.

    It also lets only one call that must run alone begin at a time, among all subscriptions.
    """

    hibernate_after = 0.02

    def __init__(
        self, mailbox: Mailbox, brokers: Mapping[str, BrokerClient], store: StoreClient | None
    ) -> None:
        super().__init__(mailbox)
        self._brokers = brokers
        self._store_log = None if store is None else StoreCrashLog(store)
        self._logs: dict[Transport, CrashLog | None] = {}
        self._calls: dict[tuple[Ref, int], CallBegins] = {}
        """The calls that have begun, by their subscription and lease."""
        self._waiting: dict[tuple[Ref, int], CallBegins] = {}
        self._unwritten: dict[CrashLogSpec, dict[str, int]] = {}
        self._used: set[CrashLogSpec] = set()
        self._failures: dict[object, tuple[Setback, float]] = {}
        """The last setback and when to try again, by the name of a broker or by a refused log."""
        self._warned: set[CrashLogSpec] = set()
        self._idle: Timer | None = None

    def on_receive(self, message: object) -> None:
        match message:
            case ReadCrashes(subscription, spec):
                subscription.tell(self._read(spec))
            case CallBegins(subscription, lease):
                self._calls.pop((subscription, lease), None)
                self._waiting[subscription, lease] = message
            case CallEnded(subscription, lease, spec, counts):
                self._waiting.pop((subscription, lease), None)
                self._calls.pop((subscription, lease), None)
                self._unwritten.setdefault(spec, {}).update(counts.items())
            case _Idle():
                self._tidy_up()
                return
            case _:
                raise TypeError(f"CrashCounter has no case for {message!r}")
        if self._idle is not None:
            self._idle.cancel()
        self._idle = self.after(_IDLE, _Idle())

    def on_turn(self) -> None:
        beginning = []
        for name, call in list(self._waiting.items()):
            if not (call.alone and any(other.alone for other in self._calls.values())):
                beginning.append(call)
                self._calls[name] = self._waiting.pop(name)
                raised = ((event, count + 1) for event, count in call.counts.items())
                self._unwritten.setdefault(call.log, {}).update(raised)
        for spec in list(self._unwritten):
            self._write(spec)
        for call in beginning:
            call.subscription.tell(CrashCountWritten(call.lease))

    def on_stop(self) -> None:
        for call in (*self._calls.values(), *self._waiting.values()):
            call.subscription.tell(CrashCountWritten(call.lease))
        self._close_logs()

    def _read(self, spec: CrashLogSpec) -> CrashesRead:
        try:
            counts = dict(self._log(spec).read(QueueSpec("group", spec.queue)))
        except Setback as setback:
            self._failed(spec, setback)
            return CrashesRead(None, str(setback) if isinstance(setback, Refusal) else None)
        counts.update(self._unwritten.get(spec, {}))
        for call in self._calls.values():  # Running calls have not crashed yet.
            if call.log == spec:
                counts.update(call.counts.items())
        return CrashesRead(pmap({event: count for event, count in counts.items() if count}), None)

    def _write(self, spec: CrashLogSpec) -> None:
        counts = self._unwritten[spec]
        try:
            if counts:
                self._log(spec).write(QueueSpec("group", spec.queue), counts)
        except Setback as setback:
            self._failed(spec, setback)
            # A count that was raised must still be taken back, or it would pass for a crash.
            if not isinstance(setback, Refusal) and len(counts) < _MOST_STORED:
                return
        else:
            self._used.add(spec)
        del self._unwritten[spec]

    def _log(self, spec: CrashLogSpec) -> CrashLog:
        for name in (spec.broker, spec):
            if name in self._failures and monotonic() < self._failures[name][1]:
                raise self._failures[name][0].with_traceback(None)
            self._failures.pop(name, None)
        if self._store_log is not None:
            return self._store_log
        if (broker := self._brokers.get(spec.broker)) is None:
            raise Refusal("The connector was removed.")
        if broker.transport not in self._logs:
            self._logs[broker.transport] = broker.transport.crash_log()
        if (found := self._logs[broker.transport]) is None:
            raise Refusal("Its broker has no place for them. Use Bus(store=...).")
        return found

    def _failed(self, spec: CrashLogSpec, setback: Setback) -> None:
        if not isinstance(setback, Refusal):
            self._failures.setdefault(spec.broker, (setback, monotonic() + _OUTAGE_PAUSE))
            return
        self._failures.setdefault(spec, (setback, monotonic() + _REFUSAL_PAUSE))
        if spec not in self._warned:
            self._warned.add(spec)
            log.warning("Crashes are not counted for %r: %s", spec.queue, setback)

    def _tidy_up(self) -> None:
        while self._used:
            self._read(self._used.pop())  # A log drops what is out of date as it reads.
        self._close_logs()
        self._idle = self.after(_OUTAGE_PAUSE, _Idle()) if self._unwritten else None

    def _close_logs(self) -> None:
        while self._logs:
            if (crash_log := self._logs.popitem()[1]) is not None:
                crash_log.close()


class StoreCrashLog(CrashLog):
    """The `CrashLog` in a store: for each queue, one row that holds its counts as JSON."""

    def __init__(self, store: StoreClient) -> None:
        self._store = store
        self._counts: dict[str, dict[str, int]] = {}

    def read(self, queue: QueueSpec, /) -> dict[str, int]:
        if queue.name not in self._counts:
            page: ValuePromise[Sequence[Row] | Failure] = ValuePromise()
            self._store.read(f"crashes:{queue.name}", 0, 1, 1, page.fulfil)
            _wait(page)
            if isinstance(rows := page.value, Failure):
                raise Outage(rows.text)
            self._counts[queue.name] = json.loads(rows[0].message.body) if rows else {}
        return self._counts[queue.name]

    def write(self, queue: QueueSpec, counts: Mapping[str, int], /) -> None:
        merged = [entry for entry in {**self.read(queue), **counts}.items() if entry[1]]
        self._counts[queue.name] = kept = dict(merged[-_MOST_STORED:])
        name, row = f"crashes:{queue.name}", Row(1, Message("", json.dumps(kept).encode()))
        written: ValuePromise[Failure | None] = ValuePromise()
        self._store.write(Change((name,), ((name, (row,)),) if kept else ()), written.fulfil)
        _wait(written)
        if written.value is not None:
            raise Outage(written.value.text)

    def close(self) -> None:
        self._counts.clear()


def _wait(answer: promises.Promise) -> None:
    if promises.wait(answer, _STORE_TIMEOUT) is None:
        raise Outage("The store does not answer.")

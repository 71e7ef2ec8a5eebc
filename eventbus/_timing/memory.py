"""Delayed events that wait in memory, for a bus that has no broker and no store."""

import heapq
import itertools
import logging
import math
import threading
from collections.abc import Sequence
from functools import partial

from actors import promise as promises
from actors.log import log_event
from actors.model import Delayed, Message, Outgoing, QueueSpec
from actors.plan import ServiceSpec
from actors.ports import BrokerClient, Producer
from actors.promise import Failure, Promise
from actors.store import StoreClient
from actors.supervision._mailbox import Mailbox
from actors.supervision._threads import release_if_held
from eventbus._errors import Full
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._timing.clock import Clock, ClockActor
from eventbus._transactions import outbox
from eventbus.transports.memory import MemoryTransport
from eventbus.transports.memory._backlog import body_size

MOST_EVENTS, MOST_BYTES = 1_000_000, 1 << 30
_AT_ONCE = 200
"""How many events are released before publishers get the lock again."""


class MemoryTimers(Producer):
    """Keeps delayed events until they are due. The bus takes it for one more broker's producer.

    Thread-safe. An event is cancelled or released under the lock, so only one of the two happens.
    """

    def __init__(self, runtime: Runtime, clock: Clock) -> None:
        self._runtime = runtime
        self._clock = clock
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._order: list[tuple[float, int]] = []
        """A heap of due times with their events' numbers. It may hold some that are cancelled."""
        self._events: dict[int, Message] = {}
        self._by_id: dict[str | None, list[int]] = {}
        self._bytes = 0
        self._releases = False
        """Whether due events are published. False once a stop begins, as consumers may be gone."""
        self._closed: Failure | None = Failure("closed", "The bus is not started.")
        self._mailbox = Mailbox()
        self._client = BrokerClient("$timers", MemoryTransport(), self)
        runtime.on_stopping.append(self._stop_releasing)
        runtime.set_broker(self._client)
        if clock.runs:
            actor = partial(ClockActor, self._mailbox, self.release)
            runtime.add_service(ServiceSpec("Timers"), actor)

    @property
    def pending(self) -> int:
        return 0

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """Do `Timers.route_delayed`. Raises `Full` past the limits, as room may not come soon."""
        outgoing = copies[0][1]
        if len(self._events) >= MOST_EVENTS or self._bytes >= MOST_BYTES:
            raise Full(
                f"At most {MOST_EVENTS:,} delayed events, and 1 GiB of them, can wait in memory. "
                "Use Bus(store=...) or Bus(database=...)."
            )
        message = outbox.addressed(copies, self._runtime.brokers.main)
        return [(self._client, outgoing._replace(message=message))]

    def count(self) -> int:
        """How many events wait."""
        return len(self._events)

    def holds(self, id: str) -> bool:
        """Whether an event with this id waits."""
        return id in self._by_id

    def cancel(self, id: str | None) -> bool:
        """Do `Timers.cancel`."""
        with self._lock:
            numbers = self._by_id.pop(id, ())
            for number in numbers:
                self._bytes -= body_size(self._events.pop(number))
            if len(self._order) > 2 * len(self._events) + 100:
                self._order = sorted(one for one in self._order if one[1] in self._events)
            return bool(numbers)

    def next_due(self) -> float:
        """When the first event is due, or infinity."""
        with self._lock:
            while self._order and self._order[0][1] not in self._events:
                heapq.heappop(self._order)
            return self._order[0][0] if self._order else math.inf

    def release(self) -> float:
        """Publish some of the events that are due. Returns the seconds until more are."""
        with self._lock:
            if not self._releases:
                return math.inf
            now = self._clock.now()
            for _ in range(_AT_ONCE):
                if self.next_due() > now:
                    break
                message = self._take(heapq.heappop(self._order)[1])
                sent = outbox.pass_on(self._runtime, message)
                if failure := promises.failure(sent):
                    text = "The delayed event %r is dropped: %s"
                    log_event(logging.ERROR, message, None, text, message.id, failure.text)
            return max(self.next_due() - now, 0)

    def put(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        target, message = outgoing.target, outgoing.message
        assert isinstance(target, Delayed)
        with self._lock:
            if (closed := self._closed) is None:
                if target.replace:
                    self.cancel(message.id)
                number, due = next(self._numbers), self._clock.own(target.due, message.time or 0)
                self._events[number] = message
                self._by_id.setdefault(message.id, []).append(number)
                self._bytes += body_size(message)
                heapq.heappush(self._order, (due, number))
                if self._order[0][1] == number:
                    self._mailbox.wake()
        promises.resolve(outgoing.promise, closed or promises.SAFE)
        return True

    def wait_for_room(self, outgoing: Outgoing, reserve: int, timeout: float) -> bool:
        return True

    def flush(self, promise: Promise, *, final: bool = False) -> None:
        self._release_all()
        promises.resolve(promise)

    def expect(self, key: str, queue: QueueSpec, /) -> None:
        """Nothing consumes from it."""

    def forget(self, key: str) -> None:
        """Nothing consumes from it."""

    def recover(self) -> None:
        release_if_held(self._lock)

    def open(self, store: StoreClient | None, /) -> None:
        self._closed, self._releases = None, self._runtime.state is not BusState.STOPPING

    def close(self, failure: Failure) -> Sequence[Outgoing]:
        with self._lock:
            left = [self._events[n] for _, n in sorted(self._order) if n in self._events]
            self._closed, self._releases = failure, False
            self._order, self._events, self._by_id, self._bytes = [], {}, {}, 0
        return [outbox.unaddressed(one)[1] for one in left if one.persist and self._clock.runs]

    def _take(self, number: int) -> Message:
        message = self._events.pop(number)
        self._bytes -= body_size(message)
        self._by_id[message.id].remove(number)
        if not self._by_id[message.id]:
            del self._by_id[message.id]
        return message

    def _release_all(self) -> None:
        """Publish all that is due now."""
        now = self._clock.now()
        while self._releases and self.next_due() <= min(now, self._clock.now()):
            self.release()

    def _stop_releasing(self) -> None:
        with self._lock:
            self._release_all()
            self._releases = False

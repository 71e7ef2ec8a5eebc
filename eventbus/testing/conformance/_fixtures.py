"""The suite's fixtures, which make unique addresses, record events and wait for them."""

from __future__ import annotations

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from threading import Event as Latch
from typing import Any, TypeAlias, TypeVar

import pytest

from actors.supervision._clock import monotonic
from eventbus import Broker, Bus, DeadLetter, Event, Group, Queue, Receipt, Subscription
from eventbus._topics import parse_topic, slashed
from eventbus.testing.conformance._features import GUARANTEES, Features
from eventbus.transports import transport_for

T = TypeVar("T")
_Dedicated = TypeVar("_Dedicated", Queue, Group)
Handler: TypeAlias = Callable[[Event[Any]], object]

TIMEOUT = 30.0
"""How long anything may take. Only a failing test waits this long."""


def until(
    condition: Callable[[], T], why: Callable[[], object] = str, timeout: float | None = None
) -> T:
    """Poll `condition()` until it is true, and return its value."""
    __tracebackhide__ = True
    timeout = timeout or TIMEOUT
    deadline, pause = monotonic() + timeout, 0.001
    while not (value := condition()):
        if monotonic() > deadline:
            raise AssertionError(f"Gave up after {timeout:g} s. {why()}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def fail(event: object) -> None:
    """A handler that always fails."""
    raise ValueError("out of stock")


class Inbox:
    """A handler that records each event, and then passes it to `then`."""

    def __init__(self, then: Handler | None = None) -> None:
        self.events: list[Event[Any]] = []
        self._then = then

    def __call__(self, event: Event[Any]) -> object:
        self.events.append(event)
        return self._then(event) if self._then else None

    @property
    def data(self) -> list[Any]:
        return [event.data for event in self.events]

    def wait(self, count: int = 1) -> list[Any]:
        """The data so far, once there are at least `count` events."""
        __tracebackhide__ = True
        until(lambda: len(self.events) >= count, lambda: f"Wanted {count}, got {self.data[:50]}.")
        return self.data

    def first(self) -> Event[Any]:
        self.wait()
        return self.events[0]


class Rig:
    """Makes one test's buses and addresses, and removes them again in `close`."""

    def __init__(self, suite: ConformanceBase, broker: str | Broker | None, store: object) -> None:
        self.features = suite.features or Features.of(broker, store=store is not None)
        self.word = f"conformance-{uuid.uuid4().hex[:12]}"
        """The first word of this test's names, and of its topics after `prefix`."""
        prefix = suite.topic_prefix.strip().rstrip("/.")
        self.prefix = f"{parse_topic(prefix, 'topic_prefix')}." if prefix else ""
        """The dotted start of every topic, which may be empty."""
        self._make_bus = partial(suite.make_bus, broker)
        self._provision = suite.provision
        self._broker, self._store = broker, store
        self._buses: list[Bus] = []
        self._made: list[Queue | Group] = []

    def need(self, *guarantees: str) -> None:
        """Skip the test unless the transport has all these guarantees."""
        for name in guarantees:
            if not self.has(name):
                pytest.skip(f"The transport lacks {GUARANTEES[name]} ({name}).")

    def lack(self, guarantee: str) -> None:
        """Skip the test if the transport has this guarantee."""
        if self.has(guarantee):
            pytest.skip(f"The transport has {GUARANTEES[guarantee]}, so it has nothing to refuse.")

    def has(self, name: str) -> bool:
        if name == "partitions":  # Only the bus's own transports can have them.
            broker = Broker(self._broker) if isinstance(self._broker, str) else self._broker
            return broker is None or transport_for(broker, None).features.partitions
        return not self.features.in_process if name == "remote" else getattr(self.features, name)

    def new_bus(self, **options: Any) -> Bus:
        """A bus that is not started. The test's first one has the store, if there is one."""
        if self._store is not None and not self._buses:
            options["store"] = self._store
        self._buses.append(self._make_bus(**{"name": self.word, **options}))
        return self._buses[-1]

    def started_bus(self, **options: Any) -> Bus:
        bus = self.new_bus(**options)
        bus.start()
        return bus

    bus = cached_property(started_bus)
    """The bus of a test that needs no special one, started at its first use."""

    def listen(self, address: Any, **options: Any) -> Inbox:
        self.bus.subscribe(address, inbox := Inbox(), **options)
        return inbox

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Log nothing for a while, as a thousand tracebacks take seconds to format."""
        log = logging.getLogger("eventbus")
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            log.setLevel(level)

    def topic(self, rest: str) -> str:
        self.need("topics", *(["wildcards"] if set(rest) & set("*#+") else []))
        start = f"{self.prefix}{self.word}."
        return (slashed(start) if "/" in rest else start) + rest

    def queue(self, name: str = "jobs", **options: Any) -> Queue:
        self.need("queues")
        return self.own(Queue(f"{self.word}-{name}", **options))

    def group(self, name: str = "billing", pattern: str = "orders", **options: Any) -> Group:
        self.need("groups")
        return self.own(Group(f"{self.word}-{name}", self.topic(pattern), **options))

    def own(self, address: _Dedicated) -> _Dedicated:
        """Provision an address now, and delete it after the test."""
        self._provision(address)
        self._made.append(address)
        return address

    def pipe(self, bus: Bus, kind: str = "any", name: str = "orders", **limits: Any) -> EventPipe:
        """New addresses of one kind: "transient", "group", "queue", "dedicated" or "any"."""
        if kind == "any":
            kind = "transient" if self.features.topics else "dedicated"
        if kind == "dedicated":
            kind = "group" if self.features.groups else "queue"
        if kind == "queue":
            queue = self.queue(name, **limits)
            return EventPipe(self, bus, queue, queue)
        source = self.group(name, name, **limits) if kind == "group" else self.topic(name)
        return EventPipe(self, bus, self.topic(name), source)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._made and self.features.declares and not self.features.in_process:
                stack.callback(self._delete)
            for bus in self._buses:
                stack.callback(bus.stop, TIMEOUT)

    def _delete(self) -> None:
        bus = self._make_bus()
        bus.start()
        try:
            for address in self._made:
                bus.delete(address)
        finally:
            bus.stop(TIMEOUT)


@dataclass
class EventPipe:
    """Pairs an address to publish to with the one at which its events arrive, on one bus."""

    rig: Rig
    bus: Bus
    target: str | Queue
    source: str | Queue | Group

    @property
    def name(self) -> str:
        """The name under which its dead letters are kept."""
        return self.subscription.name if isinstance(self.source, str) else self.source.name

    def on(self, bus: Bus) -> EventPipe:
        """The same addresses, as another bus uses them."""
        return EventPipe(self.rig, bus, self.target, self.source)

    def declare(self, holding: Iterable[object] = ()) -> None:
        """Have the pipe's queue collect events with no consumer, and send it `holding`."""
        assert not isinstance(self.source, str)
        if self.rig.features.declares:
            self.bus.declare(self.source)
        if holding:
            self.send(holding)

    def subscribe(self, handler: Callable[[Any], object], **options: Any) -> Subscription:
        self.subscription = self.bus.subscribe(self.source, handler, **options)
        return self.subscription

    def listen(self, then: Handler | None = None, **options: Any) -> Inbox:
        self.subscribe(inbox := Inbox(then), **options)
        return inbox

    def feed(self, items: Iterable[object], then: Handler | None = None, **options: Any) -> Inbox:
        """Subscribe, and then send the items."""
        inbox = self.listen(then, **options)
        self.send(items)
        return inbox

    def deliver(self, items: Collection[Any], then: Handler | None = None, **options: Any) -> Inbox:
        """Subscribe, send the items, and wait until as many events have arrived."""
        inbox = self.feed(items, then, **options)
        inbox.wait(len(items))
        return inbox

    def publish(self, data: object = None, **options: Any) -> Receipt:
        return self.bus.publish(self.target, data, **options)

    def send(self, items: Iterable[object]) -> None:
        """Publish the items, and wait until the broker has them."""
        for receipt in [self.publish(item) for item in items]:
            receipt.wait(TIMEOUT)
        self.bus.flush(TIMEOUT)

    def count(self, counter: str) -> int:
        """A counter of the latest subscription."""
        return self.bus.status().subscriptions[self.subscription.name].counters.get(counter, 0)

    def until(self, condition: Callable[[], T]) -> T:
        """Wait for a condition. If it never holds, the failure shows the bus's status."""
        __tracebackhide__ = True
        return until(condition, self.bus.status)

    def reach(self, counter: str, count: int) -> None:
        """Wait until a counter of the latest subscription is at least `count`."""
        __tracebackhide__ = True
        self.until(lambda: self.count(counter) >= count)

    def letters(self, count: int = 1) -> list[DeadLetter]:
        """The pipe's dead letters, once there are at least `count`."""
        if not isinstance(self.source, str):
            self.rig.need("dead_letters")
        self.bus.wait_idle(TIMEOUT)
        found: list[DeadLetter] = []

        def enough() -> bool:
            found[:] = self.bus.dead_letters(self.name, limit=1000)
            return len(found) >= count

        until(enough, lambda: f"Wanted {count} dead letters, got {found}.")
        return found

    def rest(self) -> list[Any]:
        """Unsubscribe, and return the data that the pipe's queue still holds."""
        self.subscription.unsubscribe()
        inbox = self.feed(["end"])
        self.until(lambda: "end" in inbox.data)
        self.bus.wait_idle(TIMEOUT)
        return [data for data in inbox.data if data != "end"]


class ConformanceBase:
    """The fixtures of all tests. A subclass adds `broker`: None, a URL or a `Broker`."""

    features: Features | None = None
    """What the transport can do. None stands for `Features.of(broker)`."""
    topic_prefix: str = ""
    """Every topic that the suite uses is under this one, so that an ACL can allow them all."""

    def make_bus(self, broker: str | Broker | None, **options: Any) -> Bus:
        """A bus that is not started, or anything with the same blocking methods."""
        return Bus(broker, **options)

    def provision(self, address: Queue | Group) -> None:
        """Make a queue or a group before a test uses it, where the bus cannot declare it."""

    def cut_connections(self, broker: str | Broker | None) -> None:
        """Break every connection that the test's buses have to `broker`, and then return.

        The broker must keep its data and accept new connections. This may be called on any thread.
        """
        pytest.skip("Override cut_connections(broker) to have lost connections tested.")

    @pytest.fixture
    def store(self) -> Path | None:
        """Override this to give the bus a store."""
        return None

    @pytest.fixture
    def rig(self, broker: str | Broker | None, store: Path | None) -> Iterator[Rig]:
        with contextlib.closing(Rig(self, broker, store)) as rig:
            yield rig

    @pytest.fixture
    def latch(self, rig: Rig) -> Iterator[Latch]:
        """An event for handlers to wait on. It is set at the latest before the buses stop."""
        yield (latch := Latch())
        latch.set()

    @pytest.fixture
    def bus(self, rig: Rig) -> Bus:
        return rig.bus

    @pytest.fixture
    def pipe(self, rig: Rig, bus: Bus) -> EventPipe:
        return rig.pipe(bus)

    @pytest.fixture
    def dedicated(self, rig: Rig, bus: Bus) -> EventPipe:
        return rig.pipe(bus, "dedicated")

    @pytest.fixture(params=["transient", "dedicated"])
    def either(self, request: pytest.FixtureRequest, rig: Rig, bus: Bus) -> EventPipe:
        return rig.pipe(bus, request.param)

    @pytest.fixture(params=["group", "queue"])
    def durable(self, request: pytest.FixtureRequest, rig: Rig, bus: Bus) -> EventPipe:
        return rig.pipe(bus, request.param)

"""`Bus.configure`: from the set that runs to the set that is wanted, losing nothing."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from actors import promise as promises
from actors.model import QueueSpec
from actors.plan import SubscriptionSpec
from actors.ports import BrokerClient
from actors.promise import Failure
from actors.publisher.buffer import PublishBuffer
from actors.supervision._threads import Thread
from eventbus import _validation as checks
from eventbus._errors import ConfigError, raise_problems
from eventbus._runtime import Core
from eventbus._runtime.brokers import BrokerRegistry
from eventbus._runtime.queues import QueueRegistry
from eventbus._runtime.waiting import flush_each
from eventbus._validation import counted
from eventbus.bridges import Connector, Forwarder
from eventbus.bridges._forwarders import Forwarders
from eventbus.bridges._relay import CopyPromise
from eventbus.bridges._rules import Way, draft, ways_of
from eventbus.transports.memory._publisher import MemoryProducer

log = logging.getLogger("eventbus")

_TIMEOUT = 5.0


class Bridges:
    """Safe from any thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._runtime = core.runtime
        self._brokers = core.runtime.brokers
        self._forwarders = Forwarders(core)
        self._connectors: Sequence[Connector] = ()
        self._turn = threading.Lock()
        """One change at a time. Unlike the runtime's lock, it is held while waiting."""

    def configure(
        self, connectors: Iterable[Connector] | None, forwarders: Iterable[Forwarder] | None
    ) -> None:
        """See `Bus.configure`."""
        self._runtime.check_open()
        given = _listed("connectors", connectors), _listed("forwarders", forwarders)
        if self._runtime.health is None or self._interrupts_the_bus():
            self._take_turn(*given)
        else:
            _shielded(lambda: self._take_turn(*given))

    def _interrupts_the_bus(self) -> bool:
        """Whether this is a signal handler, over a call whose lock another thread would need."""
        runtime, health = self._runtime, self._runtime.health
        producers = [broker.producer for broker in runtime.clients()]
        locks = [runtime.lock, *(one.lock for one in producers if isinstance(one, MemoryProducer))]
        changed = [] if health is None else [health.changed]
        return any(map(_is_held, [*map(threading.Condition, locks), *changed]))

    def _take_turn(
        self, connectors: Sequence[Connector] | None, forwarders: Sequence[Forwarder] | None
    ) -> None:
        with self._turn:
            if connectors is None:
                connectors = self._connectors
            if forwarders is None:
                forwarders = [one.forwarder for one in self._forwarders.running.values()]
            if connectors or forwarders or self._connectors:
                self._change(connectors, forwarders)

    def _change(self, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]) -> None:
        runtime, brokers = self._runtime, self._brokers
        drafted = draft(brokers, connectors, forwarders)
        before = brokers.connectors
        leaving = [one.broker for name, one in before.items() if name not in drafted.connectors]
        with runtime.lock:
            self._ways(drafted, forwarders)
        try:
            self._let_drain(leaving)
            with runtime.lock:
                runtime.check_open()
                ways = self._ways(drafted, forwarders)  # Somebody may have subscribed meanwhile.
                stale = [
                    name
                    for name, one in self._forwarders.running.items()
                    if one.forwarder not in forwarders
                ]
                ended = [self._forwarders.remove(name) for name in stale]
                ended += self._connect(drafted)
                self._connectors = connectors
                for name, kept in self._forwarders.running.items():
                    kept.relay.aim(ways[name].brokers)
        except BaseException:
            brokers.connectors = before
            raise
        _wait(ended)  # So that a changed forwarder keeps the order of events.
        with runtime.lock:
            for forwarder in forwarders:
                if forwarder.name not in self._forwarders.running:
                    self._forwarders.add(forwarder, ways[forwarder.name])
        for broker in leaving:
            self._disconnect(broker)
        self._core.publisher.routes.clear()  # A publisher may have been resolving an address.

    def _ways(self, drafted: BrokerRegistry, forwarders: Sequence[Forwarder]) -> dict[str, Way]:
        """Check the new set against all else that uses the bus."""
        specs = self._runtime.plan.subscriptions.values()
        others = [spec for spec in specs if spec.kind == "handler"]
        raise_problems(self._stranded(drafted, others))
        real, scratch = self._core.subscriber.registry, QueueRegistry()
        scratch.known, scratch.declared = dict(real.known), dict(real.declared)
        for consumer in (consumer for one in others for consumer in one.consumers):
            if consumer.queue.dedicated and not consumer.queue.dead:
                scratch.join((consumer.broker, consumer.queue.name))
        return ways_of(forwarders, drafted, scratch, self._runtime.name)

    def _stranded(
        self, drafted: BrokerRegistry, others: Iterable[SubscriptionSpec]
    ) -> Iterator[str]:
        """The subscriptions that the new connectors could not serve."""
        for one in others:
            for _, name, source, _ in one.consumers:
                if source.dead or name not in self._brokers.connectors:
                    continue
                if (remote := drafted.connectors.get(name)) is not None:
                    found = remote.broker.transport.queue_problems(source)
                    for text in _addresses(source):
                        found += checks.caught(lambda: remote.check(text))  # noqa: B023
                else:
                    found = ["Unsubscribe before removing it."]
                user = f"The subscription {one.name!r} uses the connector {name!r}."
                yield from (f"{user} {problem}" for problem in found)

    def _let_drain(self, leaving: Collection[BrokerClient]) -> None:
        """Turn away new publishes to these, and give those that are pending a moment."""
        brokers = self._brokers
        if self._runtime.health is not None and leaving:
            closing = {
                broker.name: brokers.connectors[broker.name]._replace(check=_being_removed)
                for broker in leaving
                if not broker.producer.down
            }
            brokers.connectors = {**brokers.connectors, **closing}
            self._core.publisher.routes.clear()
            busy = [one.broker for one in closing.values() if self._published(one.broker)]
            _wait(flush_each(busy).values())
        raise_problems(
            f"The connector {broker.name!r} cannot be removed: it has yet to send "
            f"{counted(count, 'published event')}. Let it connect, or give it another broker's URL."
            for broker in leaving
            if (count := self._published(broker))
        )

    def _published(self, broker: BrokerClient) -> int:
        """How many events have no place but this broker's publish buffer."""
        buffer, early = broker.producer, self._runtime.early.copy()
        assert isinstance(buffer, PublishBuffer)
        waiting = buffer.in_memory()
        waiting += [one for copies in early for to, one in copies if to.name == broker.name]
        own = (type(one.promise) is not CopyPromise for one in waiting)
        return sum(own) + buffer.backlog.spilled

    def _connect(self, drafted: BrokerRegistry) -> list[promises.Promise]:
        """The promises say when the connections that are replaced have ended."""
        replaced: list[promises.Promise] = []
        runtime, known = self._runtime, self._core.subscriber.registry.known
        for name, (broker, _) in drafted.connectors.items():
            if (old := runtime.client(name)) == broker:
                continue
            if old is not None and _protocol(old) != _protocol(broker):
                replaced += self._end_replies(name)
            replaced.append(runtime.set_broker(broker))
            for identity, resolved in known.items():
                if identity[0] == name:
                    known[identity] = resolved._replace(brokers=(broker,))
        self._brokers.settings, self._brokers.connectors = drafted.settings, drafted.connectors
        self._core.publisher.routes.clear()
        return replaced

    def _end_replies(self, name: str) -> list[promises.Promise]:
        """End the queue that replies come by on a broker. A later request opens another."""
        return [
            self._runtime.remove_subscription(spec.key)
            for spec in self._runtime.plan.subscriptions.values()
            if spec.kind == "replies" and spec.consumers[0].broker == name
        ]

    def _disconnect(self, broker: BrokerClient) -> None:
        runtime, subscriber = self._runtime, self._core.subscriber
        with runtime.lock:
            queues = [q for key, q in subscriber.registry.known.items() if key[0] == broker.name]
            ended = [promise for queue in queues for promise in subscriber.undeclare(queue)]
            ended += self._end_replies(broker.name)
        _wait(ended)
        started, store = runtime.health is not None, runtime.store
        runtime.remove_broker(broker.name, _TIMEOUT)
        if not started or not isinstance(broker.producer, PublishBuffer):
            return
        unsent = broker.producer.close(
            Failure("closed", f"The connector {broker.name!r} was removed.")
        )
        if late := sum(type(one.promise) is not CopyPromise for one in unsent):
            log.error(
                "The connector %r was removed, and lost %s", broker.name, counted(late, "event")
            )
        if store is not None and isinstance(statistics := store.inventory.statistics, dict):
            # All is sent, so a new connector of its name starts empty.
            statistics.pop(broker.producer.stored_queue, None)


def _protocol(broker: BrokerClient) -> tuple[type, bool]:
    return type(broker.transport), broker.transport.carries_properties


def _is_held(condition: threading.Condition) -> bool:
    """By this thread."""
    try:
        condition.notify(0)
    except RuntimeError:
        return False
    return True


def _shielded(change: Callable[[], None]) -> None:
    """Wait for a change that runs on its own thread, so Ctrl-C ends only the waiting."""
    errors: list[Exception] = []
    done = promises.Promise()

    def run() -> None:
        try:
            change()
        except Exception as error:
            errors.append(error)
        finally:
            promises.resolve(done)

    Thread(target=run, name="eventbus-configure", daemon=True).start()
    promises.wait(done, None)
    if errors:
        raise errors.pop()


def _listed(field: str, items: Any) -> list[Any] | None:
    if items is None:
        return None
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise ConfigError(f"{field} must be a list, not {type(items).__name__}.")
    return list(items)


def _addresses(source: QueueSpec) -> list[str]:
    if source.kind == "queue":
        return [source.name]
    return [b.exchange.name if b.exchange else b.key for b in source.bindings]


def _being_removed(text: str) -> NoReturn:
    raise ConfigError(f"The connector for {text!r} is being removed. Stop using it first.")


def _wait(pending: Iterable[promises.Promise]) -> None:
    promises.wait_for_all(pending, _TIMEOUT)

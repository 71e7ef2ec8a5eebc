"""`Bus.configure`: from the set that runs to the set that is wanted, losing nothing."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from actors import promise as promises
from actors.model import Failure, Outgoing
from actors.runtime import left
from actors.supervision._threads import Thread
from eventbus import _validation as checks
from eventbus._errors import ConfigError, raise_problems
from eventbus._runtime.brokers import adapter
from eventbus._runtime.queues import QueueRegistry
from eventbus._validation import counted
from eventbus.bridges._forwarders import Forwarders
from eventbus.bridges._relay import CopyPromise
from eventbus.bridges._rules import draft, ways_of
from eventbus.transports.memory._publisher import MemoryProducer

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Sequence

    from actors.model import QueueSpec
    from actors.plan import BrokerClient, SubscriptionSpec
    from eventbus._core import Core
    from eventbus._runtime.brokers import BrokerRegistry
    from eventbus.bridges import Connector, Forwarder
    from eventbus.bridges._rules import Way

log = logging.getLogger("eventbus")

_TIMEOUT = 5.0


class Bridges:
    """Safe from any thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._engine = core.engine
        self._brokers = core.engine.brokers
        self._forwarders = Forwarders(core)
        self._connectors: Sequence[Connector] = ()
        self._turn = threading.Lock()
        """One change at a time. Unlike the engine's lock, it is held while waiting."""

    def configure(
        self, connectors: Iterable[Connector] | None, forwarders: Iterable[Forwarder] | None
    ) -> None:
        """See `Bus.configure`."""
        self._engine.check_open()
        given = _listed("connectors", connectors), _listed("forwarders", forwarders)
        if self._engine.runtime is None or self._interrupts_the_bus():
            self._take_turn(*given)
        else:
            _shielded(lambda: self._take_turn(*given))

    def _interrupts_the_bus(self) -> bool:
        """Whether this is a signal handler, over a call whose lock another thread would need."""
        engine, runtime = self._engine, self._engine.runtime
        producers = (broker.producer for broker in engine.plan.brokers.values())
        locks = [
            engine.lock,
            *(producer.lock for producer in producers if isinstance(producer, MemoryProducer)),
        ]
        health = [] if runtime is None else [runtime.health.changed]
        return any(map(_is_held, [*map(threading.Condition, locks), *health]))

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
        engine, brokers = self._engine, self._brokers
        drafted = draft(brokers, connectors, forwarders)
        before = brokers.connectors
        leaving = [one.broker for name, one in before.items() if name not in drafted.connectors]
        with engine.lock:
            self._ways(drafted, forwarders)
        try:
            self._let_drain(leaving)
            with engine.lock:
                engine.check_open()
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
        with engine.lock:
            for forwarder in forwarders:
                if forwarder.name not in self._forwarders.running:
                    self._forwarders.add(forwarder, ways[forwarder.name])
        for broker in leaving:
            self._disconnect(broker)
        self._core.publisher.routes.forget()  # A publisher may have been resolving an address.

    def _ways(self, drafted: BrokerRegistry, forwarders: Sequence[Forwarder]) -> dict[str, Way]:
        """Check the new set against all else that uses the bus."""
        own = {one.control.key for one in self._forwarders.running.values()}
        others = [one for key, one in self._engine.plan.subscriptions.items() if key not in own]
        raise_problems(self._stranded(drafted, others))
        real, scratch = self._core.subscriber.registry, QueueRegistry(lambda: None)
        scratch.known, scratch.declared = dict(real.known), dict(real.declared)
        for consumer in (consumer for one in others if one.control for consumer in one.consumers):
            if consumer.queue.dedicated and not consumer.queue.dead:
                scratch.join((consumer.broker, consumer.queue.name))
        return ways_of(forwarders, drafted, scratch, self._core.name)

    def _stranded(
        self, drafted: BrokerRegistry, others: Iterable[SubscriptionSpec]
    ) -> Iterator[str]:
        """The subscriptions that the new connectors could not serve."""
        for one in others:
            for _, name, source, _ in one.consumers:
                if one.control is None or source.dead or name not in self._brokers.connectors:
                    continue
                if (remote := drafted.connectors.get(name)) is not None:
                    found = adapter(remote.broker).queue_problems(source)
                    for text in _addresses(source):
                        found += checks.caught(lambda: remote.check(text))  # noqa: B023
                else:
                    found = ["Unsubscribe before removing it."]
                user = f"The subscription {one.control.name!r} uses the connector {name!r}."
                yield from (f"{user} {problem}" for problem in found)

    def _let_drain(self, leaving: Collection[BrokerClient]) -> None:
        """Turn away new publishes to these, and give those that are pending a moment."""
        brokers, runtime = self._brokers, self._engine.runtime
        if runtime is not None and leaving:
            closing = {
                broker.name: brokers.connectors[broker.name]._replace(check=_being_removed)
                for broker in leaving
                if not (broker.buffer and broker.buffer.down)
            }
            brokers.connectors = {**brokers.connectors, **closing}
            self._core.publisher.routes.forget()
            _wait(
                runtime.flush(one.broker for one in closing.values() if self._published(one.broker))
            )
        raise_problems(
            f"The connector {broker.name!r} cannot be removed: it has yet to send "
            f"{counted(count, 'published event')}. Let it connect, or give it another broker's URL."
            for broker in leaving
            if (count := self._published(broker))
        )

    def _published(self, broker: BrokerClient) -> int:
        """How many events have no place but this link's outbox."""
        buffer, early = broker.buffer, self._engine.early.copy()
        assert buffer is not None
        waiting = [*buffer.items.copy(), *buffer.backlog.entries.copy().values()]
        waiting += [one for copies in early for to, one in copies if to.name == broker.name]
        own = (type(one) is Outgoing and type(one.promise) is not CopyPromise for one in waiting)
        return sum(own) + buffer.backlog.spilled

    def _connect(self, drafted: BrokerRegistry) -> list[promises.Promise | None]:
        """The promises say when the connections that are replaced have ended."""
        replaced: list[promises.Promise | None] = []
        engine, known = self._engine, self._core.subscriber.registry.known
        for name, (broker, _) in drafted.connectors.items():
            if (old := engine.plan.brokers.get(name)) == broker:
                continue
            if old is not None and _protocol(old) != _protocol(broker):
                replaced += self._end_replies(name)
            engine.plan = engine.plan.with_broker(broker)
            if engine.runtime is not None:
                replaced.append(engine.runtime.set_broker(broker))
            for identity, resolved in known.items():
                if identity[0] == name:
                    known[identity] = resolved._replace(brokers=(broker,))
        self._brokers.settings, self._brokers.connectors = drafted.settings, drafted.connectors
        self._core.publisher.routes.forget()
        return replaced

    def _end_replies(self, name: str) -> list[promises.Promise | None]:
        """End the source that answers come by on a link. A later request opens another."""
        runtime = self._engine.runtime
        return [
            self._engine.unlisten(one.key)
            for one in (runtime.plan.subscriptions.values() if runtime else ())
            if any(
                consumer.broker == name and consumer.queue.kind == "replies"
                for consumer in one.consumers
            )
        ]

    def _disconnect(self, broker: BrokerClient) -> None:
        engine, subscriber = self._engine, self._core.subscriber
        with engine.lock:
            resolved_queues = [
                p for key, p in subscriber.registry.known.items() if key[0] == broker.name
            ]
            ended: list[promises.Promise | None] = [
                t for p in resolved_queues for t in subscriber.retire(p)
            ]
            ended += self._end_replies(broker.name)
        _wait(ended)
        with engine.lock:
            engine.plan, runtime = engine.plan.without_broker(broker.name), engine.runtime
        if runtime is None or broker.buffer is None:
            return
        _wait([runtime.remove_broker(broker.name)])
        unsent = broker.producer.close(
            Failure("closed", f"The connector {broker.name!r} was removed.")
        )
        if late := sum(type(one.promise) is not CopyPromise for one in unsent):
            log.error(
                "The connector %r was removed, and lost %s", broker.name, counted(late, "event")
            )
        statistics = runtime.store and runtime.store.inventory.statistics
        if isinstance(statistics, dict):
            statistics.pop(
                broker.buffer.stored_queue, None
            )  # All sent: a new connector of its name starts empty.


def _protocol(broker: BrokerClient) -> tuple[type, bool]:
    return type(broker.transport), adapter(broker).carries_properties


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


def _wait(pending: Iterable[promises.Promise | None]) -> None:
    deadline = monotonic() + _TIMEOUT
    for promise in filter(None, pending):
        promises.wait(promise, left(deadline))

"""`Bus.configure`: changes the connectors and forwarders of a bus, and loses no event."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from actors.health import ComponentState
from actors.plan import SubscriptionSpec
from actors.ports import BrokerClient
from actors.promise import Failure, Promise, resolve, wait, wait_for_all, when_resolved
from actors.publisher.buffer import CopyPromise, PublishBuffer
from actors.supervision._threads import Lock, Thread
from eventbus._errors import ConfigError, raise_problems
from eventbus._runtime import Core
from eventbus._runtime.brokers import BrokerRegistry, ConnectorClient
from eventbus._runtime.queues import QueueRegistry
from eventbus._runtime.waiting import flush_each
from eventbus._validation import caught, counted
from eventbus.bridges import Connector, Forwarder
from eventbus.bridges._forwarder import RunningForwarder
from eventbus.bridges._rules import ResolvedForwarder, resolve_forwarders, with_connectors

log = logging.getLogger("eventbus")

_TIMEOUT = 5.0


class Bridges:
    """The connectors and forwarders of one bus. Thread-safe."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._runtime = runtime = core.runtime
        self._brokers = runtime.brokers
        self._connectors: Sequence[Connector] = ()
        self._forwarders: Sequence[Forwarder] = ()
        self._running: dict[str, RunningForwarder] = {}
        self._leaving: list[RunningForwarder] = []
        """Removed forwarders whose copies have yet to be confirmed or withdrawn."""
        self._following = threading.RLock()
        self._changing = Lock()
        """Allows one change at a time. Unlike the runtime's lock, it is held while waiting."""
        runtime.on_change.insert(0, self._follow_targets)  # Before the change is announced.
        runtime.on_starting.append(self._starting)
        runtime.on_stopping.append(self._stopping)
        runtime.on_stopped.append(self._follow_targets)

    def configure(
        self, connectors: Iterable[Connector] | None, forwarders: Iterable[Forwarder] | None
    ) -> None:
        """Replace the connectors, the forwarders or both. None keeps the present ones."""
        self._runtime.check_open()
        given = _listed("connectors", connectors), _listed("forwarders", forwarders)

        def change() -> None:
            connectors, forwarders = given
            with self._changing:
                if connectors is None:
                    connectors = list(self._connectors)
                if forwarders is None:
                    forwarders = list(self._forwarders)
                if connectors or forwarders or self._connectors:
                    self._change(connectors, forwarders)

        if (health := self._runtime.health) is None or self._holds_a_lock(health.changed):
            change()
        else:
            _shielded(change)

    def without_access(self) -> list[Connector]:
        """The connectors with no credentials, and with nothing exposed."""
        return [
            Connector(
                one.name,
                self._brokers.settings[one.name]._without_access(),
                [dataclasses.replace(address, expose=None) for address in one.addresses],
            )
            for one in self._connectors
        ]

    def _holds_a_lock(self, health: threading.Condition) -> bool:
        """Whether this is a signal handler, over a call whose lock another thread would need."""
        locks = [lock for one in self._runtime.clients() for lock in one.producer.routing_locks]
        return any(map(_is_held, [health, *map(threading.Condition, [self._runtime.lock, *locks])]))

    def _change(self, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]) -> None:
        runtime, running, before = self._runtime, self._running, self._brokers.connectors
        wanted = with_connectors(self._brokers, connectors, forwarders)
        removed = [one.broker for name, one in before.items() if name not in wanted.connectors]
        with runtime.lock:
            self._resolve(wanted, connectors, forwarders)
        try:
            self._drain(removed)
            with runtime.lock:
                runtime.check_open()
                # Somebody may have subscribed since.
                resolved = self._resolve(wanted, connectors, forwarders)
                staying = [one.forwarder for one in resolved.values()]
                stale = [name for name, one in running.items() if one.forwarder not in staying]
                ended = [*map(self._remove, stale), *self._connect(wanted)]
                self._connectors, self._forwarders = connectors, forwarders
                for name, kept in running.items():
                    kept.use_brokers(resolved[name].brokers)
        except BaseException:
            self._brokers.connectors = before
            raise
        wait_for_all(ended, _TIMEOUT)  # So that a changed forwarder keeps the order of events.
        with runtime.lock:
            for name, one in resolved.items():
                if name not in running:
                    running[name] = RunningForwarder(self._core, one)
                    self._follow_targets()
        for broker in removed:
            self._disconnect(broker)
        self._core.publisher.routes.clear()  # A publisher may have been resolving an address.

    def _resolve(
        self,
        wanted: BrokerRegistry,
        connectors: Sequence[Connector],
        forwarders: Sequence[Forwarder],
    ) -> dict[str, ResolvedForwarder]:
        """Check the new set against all else that uses the bus."""
        specs = [one for one in self._runtime.plan.subscriptions.values() if one.kind == "handler"]
        raise_problems(problem for one in specs for problem in self._unserved(one, wanted))
        real, scratch = self._core.subscriber.registry, QueueRegistry()
        scratch.known, scratch.declared = dict(real.known), dict(real.declared)
        for consumer in (consumer for one in specs for consumer in one.consumers):
            if consumer.queue.dedicated and not consumer.queue.dead:
                scratch.join((consumer.broker, consumer.queue.name))
        return resolve_forwarders(connectors, forwarders, wanted, scratch, self._runtime.name)

    def _unserved(self, spec: SubscriptionSpec, wanted: BrokerRegistry) -> Iterator[str]:
        """Why the new connectors could not serve a subscription."""
        for _, name, queue, _ in spec.consumers:
            if queue.dead or name not in self._brokers.connectors:
                continue
            found = ["Unsubscribe before removing it."]
            if (remote := wanted.connectors.get(name)) is not None:
                found = remote.broker.transport.queue_problems(queue)
                bound = [one.exchange.name if one.exchange else one.key for one in queue.bindings]
                for address in [queue.name] if queue.kind == "queue" else bound:
                    found += caught(partial(remote.check, address))
            for problem in found:
                yield f"The subscription {spec.name!r} uses the connector {name!r}. {problem}"

    def _remove(self, name: str) -> Promise:
        """End a forwarder.

        The promise resolves once its copies are answered and its other events are requeued.
        """
        one = self._running.pop(name)
        resolve(one.closing)
        gone = one.subscription._cancel()
        self._leaving.append(one)
        when_resolved(gone, lambda: self._leaving.remove(one))
        self._follow_targets()
        return gone

    def _starting(self) -> None:
        for one in self._running.values():
            one.closing = Promise()

    def _stopping(self) -> None:
        for one in list(self._running.values()):
            resolve(one.closing)

    def _follow_targets(self, changed: ComponentState | None = None) -> None:
        if (self._running or self._leaving) and (changed is None or changed.broker is not None):
            with self._following:
                for one in [*self._running.values(), *self._leaving]:
                    one.follow_targets()

    def _drain(self, removed: Collection[BrokerClient]) -> None:
        """Refuse new publishes to the removed brokers, and wait briefly for pending ones.

        Raises `ConfigError` if any are still unsent.
        """
        brokers = self._brokers
        if self._runtime.health is not None and removed:
            up = [one for one in removed if not one.producer.down]
            closing = {one.name: ConnectorClient(one, _being_removed) for one in up}
            brokers.connectors = {**brokers.connectors, **closing}
            self._core.publisher.routes.clear()
            wait_for_all(flush_each(list(filter(self._unsent, up))).values(), _TIMEOUT)
        raise_problems(
            f"The connector {broker.name!r} cannot be removed: it has yet to send "
            f"{counted(count, 'published event')}. Let it connect, or give it another broker's URL."
            for broker in removed
            if (count := self._unsent(broker))
        )

    def _unsent(self, broker: BrokerClient) -> int:
        """How many events have no place but this broker's publish buffer."""
        buffer, early = broker.producer, self._runtime.early.copy()
        assert isinstance(buffer, PublishBuffer)
        waiting = buffer.in_memory()
        waiting += [one for copies in early for to, one in copies if to.name == broker.name]
        return sum(type(one.promise) is not CopyPromise for one in waiting) + buffer.backlog.spilled

    def _connect(self, wanted: BrokerRegistry) -> list[Promise]:
        """Switch to the wanted connectors. Each promise tells when an old connection has ended."""
        replaced: list[Promise] = []
        runtime, known = self._runtime, self._core.subscriber.registry.known
        for name, (broker, _) in wanted.connectors.items():
            if (old := runtime.client(name)) == broker:
                continue
            if old is not None and _protocol(old) != _protocol(broker):
                replaced += self._end_replies(name)
            replaced.append(runtime.set_broker(broker))
            for identity, resolved in known.items():
                if identity[0] == name:
                    known[identity] = resolved._replace(brokers=(broker,))
        self._brokers.settings, self._brokers.connectors = wanted.settings, wanted.connectors
        self._core.publisher.routes.clear()
        return replaced

    def _end_replies(self, name: str) -> list[Promise]:
        """End the queue that replies come by on a broker. A later request opens another."""
        return [
            self._runtime.remove_subscription(spec.key)
            for spec in self._runtime.plan.subscriptions.values()
            if spec.kind == "replies" and spec.consumers[0].broker == name
        ]

    def _disconnect(self, broker: BrokerClient) -> None:
        runtime, subscriber, (name, _, buffer) = self._runtime, self._core.subscriber, broker
        with runtime.lock:
            queues = [queue for key, queue in subscriber.registry.known.items() if key[0] == name]
            ended = [promise for queue in queues for promise in subscriber.undeclare(queue)]
            ended += self._end_replies(name)
        wait_for_all(ended, _TIMEOUT)
        started, store = runtime.health is not None, runtime.store
        runtime.remove_broker(name, _TIMEOUT)
        if not started or not isinstance(buffer, PublishBuffer):
            return
        unsent = buffer.close(Failure("closed", f"The connector {name!r} was removed."))
        if lost := sum(type(one.promise) is not CopyPromise for one in unsent):
            log.error("The connector %r was removed, and lost %s", name, counted(lost, "event"))
        if store is not None and isinstance(statistics := store.inventory.statistics, dict):
            # All is sent, so a new connector of its name starts empty.
            statistics.pop(buffer.stored_queue, None)


def _protocol(broker: BrokerClient) -> tuple[type, bool]:
    return type(broker.transport), broker.transport.carries_properties


def _is_held(condition: threading.Condition) -> bool:
    """Whether this thread holds the condition's lock."""
    try:
        condition.notify(0)
    except RuntimeError:
        return False
    return True


def _shielded(change: Callable[[], None]) -> None:
    """Wait for a change that runs on its own thread, so Ctrl-C ends only the waiting."""
    errors: list[Exception] = []
    done = Promise()

    def run() -> None:
        try:
            change()
        except Exception as error:
            errors.append(error)
        finally:
            resolve(done)

    Thread(target=run, name="eventbus-configure", daemon=True).start()
    wait(done, None)
    if errors:
        raise errors.pop()


def _listed(field: str, items: Any) -> list[Any] | None:
    if items is None:
        return None
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise ConfigError(f"{field} must be a list, not {type(items).__name__}.")
    return list(items)


def _being_removed(text: str) -> NoReturn:
    raise ConfigError(f"The connector for {text!r} is being removed. Stop using it first.")

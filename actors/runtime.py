"""The callers' side of the tree: it changes the Plan, and does all the waiting."""

from __future__ import annotations

import math
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from actors import promise as promises
from actors.connection import AdminConnection
from actors.health import ComponentState, HealthRegistry
from actors.messages import Follow, Probe
from actors.model import Failure
from actors.plan import (
    BrokerClient,
    ConsumerSpec,
    Plan,
    Service,
    SubscriptionSpec,
    changed_consumers,
)
from actors.promise import Promise
from actors.store import ActorStoreClient, StoreActor
from actors.supervisor import BusSupervisor, outbound_components

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Sequence

    from actors.model import Outgoing
    from actors.ports import AdminOperation, Storage, Transport

_RECHECK = 0.01
_PROBE_TIMEOUT = 2.0
_LAST_WORD = 3.0


def left(deadline: float) -> float:
    """The seconds until a deadline, in the range that locks accept."""
    return min(max(deadline - monotonic(), 0.0), 1e9)


def wait_for_all(pending: Iterable[Promise], deadline: float) -> Failure | Literal[True] | None:
    """`SAFE` if all are, the first failure, or None at the deadline."""
    for promise in pending:
        if (outcome := promises.wait(promise, left(deadline))) is not promises.SAFE:
            return outcome
    return promises.SAFE


def perform(transport: Transport, operation: AdminOperation, timeout: float) -> Any:
    """The result of an admin operation. Raises what the transport raised, or `TimeoutError`."""
    results: list[Any] = []
    actor = AdminConnection(transport, operation, results.append)
    actor.spawn()
    if not actor.join(timeout):
        raise TimeoutError(f"The broker did not finish within {timeout:g} s.")
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


class Runtime:
    """One run of a bus, from `start` to `stop`. Safe from any thread."""

    def __init__(
        self,
        plan: Plan,
        storage: Storage | None,
        on_change: Callable[[ComponentState], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.health = health = HealthRegistry(on_change)
        self.store = store_client = None if storage is None else ActorStoreClient(storage)
        if store_client is not None:
            store = Service("Store", lambda: StoreActor(store_client, health))
            plan = plan.set(services=plan.services.append(store))
        self.plan = plan
        self._on_failure = on_failure
        self._lock = threading.RLock()
        self._ending = False
        self._unsent: dict[str, Sequence[Outgoing]] = {}
        for service in plan.services:
            health.add(ComponentState(service.role.lower(), service.role))
        for subscription in plan.subscriptions.values():
            self._prepare(None, subscription)
        for broker in plan.brokers.values():
            self._open(broker)
        self._supervisor = BusSupervisor(plan, health, self._ended)

    def start(self) -> None:
        """Start the tree. What was put in a producer until now waits there."""
        self._supervisor.spawn()

    def add_service(self, service: Service) -> None:
        """Add an actor that the whole bus shares. The bus is ready without it."""
        with self._lock:
            component = self.health.components[service.role.lower()] = ComponentState(
                service.role.lower(), service.role
            )
            component.ready = True
            self._follow(self.plan.set(services=self.plan.services.append(service)))

    def set_broker(self, broker: BrokerClient) -> Promise:
        """Add a link, or give one a new transport. Its producer, and all that is pending, stay."""
        with self._lock:
            if broker.name not in self.plan.brokers:
                self._open(broker)
            return self._follow(self.plan.with_broker(broker), brokers=(broker.name,))

    def remove_broker(self, name: str) -> Promise:
        """End the actors of a link that no subscription uses. The caller closes its producer."""
        with self._lock:
            return self._follow(self.plan.without_broker(name), brokers=(name,))

    def listen(self, subscription: SubscriptionSpec) -> Promise:
        """Add a subscription or a declaration, or change its consumers."""
        with self._lock:
            if not self._ending:
                self._prepare(self.plan.subscriptions.get(subscription.key), subscription)
            return self._follow(self.plan.with_subscription(subscription), keys=(subscription.key,))

    def unlisten(self, key: str) -> Promise:
        """Let running calls finish, then end a subscription. The promise says when it has ended."""
        gone = Promise()
        with self._lock:
            subscription = self.plan.subscriptions.get(key)
            for consumer in subscription.consumers if subscription else ():
                self._forget(consumer)

        def remove() -> None:
            with self._lock:
                ended = self._follow(self.plan.without_subscription(key), keys=(key,))
            promises.when_resolved(ended, lambda: promises.resolve(gone))

        if subscription is not None and subscription.control is not None and not self._ending:
            promises.when_resolved(subscription.control.close(), remove)
        else:
            remove()
        return gone

    def flush(self, brokers: Iterable[BrokerClient], *, final: bool = False) -> list[Promise]:
        """A promise for each link, resolved when all that it has accepted is confirmed."""
        pending = []
        for broker in brokers:
            pending.append(promise := Promise())
            if broker.buffer is not None:
                broker.buffer.flush(promise, final=final)
            else:
                broker.producer.flush(promise)
        return pending

    def wait_until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Wait for something on the health registry. Returns False at the deadline, or if the tree
        fails.
        """
        health = self.health
        with health.changed:
            while not (health.fatal or condition()) and (rest := left(deadline)):
                health.changed.wait(min(rest, promises.POLL_INTERVAL))
            return not health.fatal and bool(condition())

    def wait_idle(
        self,
        flush: Callable[[float], bool],
        brokers: Collection[str],
        deadline: float,
        horizon: float = math.inf,
    ) -> bool:
        """Wait until no work is left on these links that is due by `horizon`.

        Work moves in a circle: producer, broker, Subscription, producer. So the bus is idle only if
        no
        Subscription has worked during one whole look at the rest.
        """
        health = self.health

        def resting() -> bool:
            return all(due > horizon for due in health.busy.values())

        while self.wait_until(resting, deadline):
            rests = health.rests
            if not flush(deadline):
                return False
            due = self._probe(brokers, deadline)
            with health.changed:
                if (due is None or due > horizon) and health.rests == rests and resting():
                    return True
                if monotonic() >= deadline:
                    return False
                if health.rests == rests:
                    health.changed.wait(min(left(deadline), _RECHECK))
        return False

    def drain(self, subscriptions: Iterable[SubscriptionSpec]) -> list[Promise]:
        """Stop the intake of these. The promises say when their running calls are settled."""
        return [
            subscription.control.close()
            for subscription in subscriptions
            if subscription.control is not None
        ]

    def end(self, grace: float) -> dict[str, Sequence[Outgoing]]:
        """End every actor. Returns, for each link, what is neither confirmed nor stored."""
        with self._lock:
            # All at once: the supervisor's own order would take them one by one.
            keys = tuple(self.plan.subscriptions)
            gone = self._follow(self.plan.set(subscriptions=Plan().subscriptions), keys=keys)
            self._ending = True
        grace += len(keys) / 200
        supervisor = self._supervisor
        try:
            in_time = self.health.fatal or promises.wait(gone, grace)
            if not (in_time and supervisor.shutdown(grace)):
                # Channels wait for a silent broker. This ends them without its answer.
                supervisor.stop()
                supervisor.join(_LAST_WORD)
        finally:
            supervisor.stop()  # After Ctrl-C, too, no actor may be left running.
            self._release(Failure("closed", "The bus was stopped before the event was safe."))
        return self._unsent

    def _follow(
        self, plan: Plan, brokers: tuple[str, ...] = (), keys: tuple[str, ...] = ()
    ) -> Promise:
        done = Promise()
        if self._ending:
            promises.resolve(done)
        else:
            self.plan = plan
            self._supervisor.ref.tell(Follow(plan, brokers, keys, done))
        return done

    def _open(self, broker: BrokerClient) -> None:
        for component in outbound_components(broker):
            self.health.add(component)
        broker.producer.open(self.store)

    def _prepare(self, old: SubscriptionSpec | None, new: SubscriptionSpec) -> None:
        """What must hold before `subscribe` returns: not ready, and later publishes wait."""
        if old is None and new.control is not None:
            new.control.begin(self.health)
        ended, started = changed_consumers(old, new)
        for consumer in ended:
            self._forget(consumer)
        for consumer in started:
            self.health.add(ComponentState(consumer.key, "Channel", consumer.broker))
            self.plan.brokers[consumer.broker].producer.expect(consumer.key, consumer.queue)

    def _forget(self, consumer: ConsumerSpec) -> None:
        if (broker := self.plan.brokers.get(consumer.broker)) is not None:
            broker.producer.forget(consumer.key)

    def _probe(self, brokers: Collection[str], deadline: float) -> float | None:
        """When these links next have something to deliver."""
        intakes = self.health.intakes.copy()
        if self._is_deaf(intakes):
            return 0.0
        answers: list[float | None] = []
        pending = []
        for broker, connection in intakes.values():
            if broker in brokers:
                pending.append(promise := Promise())

                def answer(due: float | None, promise: Promise = promise) -> None:
                    answers.append(due)
                    promises.resolve(promise)

                connection.tell(Probe(answer))
        # Even with no time left, an idle bus gets the moment that it takes to say so.
        timeout = min(max(left(deadline), 0.1), _PROBE_TIMEOUT)
        if wait_for_all(pending, monotonic() + timeout) is None or self._is_deaf(intakes):
            return 0.0
        return min((due for due in answers if due is not None), default=None)

    def _is_deaf(self, intakes: Collection[str]) -> bool:
        """Whether events may wait in this process for an actor that is starting or restarting.

        Behind a publisher actor, the flush has waited for consumers that are still opening.
        """
        health = self.health
        direct = {name for name, broker in self.plan.brokers.items() if broker.buffer is None}
        if any(
            f"{name}/in" in health.components and f"{name}/in" not in intakes for name in direct
        ):
            return True
        with health.changed:
            return any(
                (
                    component.role == "Channel"
                    and component.broker in direct
                    and not component.refused
                )
                or (component.role == "Subscription" and component.key not in health.wedged)
                for component in health.unready.values()
            )

    def _ended(self, why: str) -> None:
        with self._lock:
            expected, self._ending = self._ending, True
        if not expected:
            text = f"The bus has failed: {why}. Restart the process."
            self.health.fail(text)
            self._on_failure(text)
            self._release(Failure("closed", text))
            for subscription in self.plan.subscriptions.values():
                if subscription.control is not None:
                    promises.resolve(subscription.control.close())

    def _release(self, failure: Failure) -> None:
        with self._lock:
            brokers = [
                broker for name, broker in self.plan.brokers.items() if name not in self._unsent
            ]
            self._unsent.update((broker.name, ()) for broker in brokers)
            store, self.store = self.store, None
        for broker in brokers:
            self._unsent[broker.name] = broker.producer.close(failure)
        if store is not None:
            store.storage.close()

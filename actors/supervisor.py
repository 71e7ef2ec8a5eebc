"""The bus's supervisor: the whole tree is built here, from the Plan."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.channel import ConsumeChannel, DeclareChannel, PublishChannel
from actors.connection import Connection
from actors.health import ComponentState, HealthRegistry
from actors.messages import Follow
from actors.plan import BrokerClient, ConsumerSpec, Plan, SubscriptionSpec, changed_consumers
from actors.ports import Refusal, TopologyLost
from actors.publisher.actor import PublisherActor
from actors.subscription.actor import SubscriptionActor
from actors.supervision import Actor, Child, Ref, Setback, Supervisor

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.model import QueueSpec
    from actors.subscription.control import SubscriptionControl
    from actors.supervision._supervisor import Slot

log = logging.getLogger("eventbus")

_SHUTDOWN = 3.0


def outbound_components(broker: BrokerClient) -> list[ComponentState]:
    """The places of a link's publishing branch: publisher actor, Connection, Channel."""
    if broker.buffer is None:
        return []
    channel = ComponentState(f"{broker.name}/out/channel", "Channel", broker.name)
    channel.parent = f"{broker.name}/out"
    outbox = ComponentState(f"{broker.name}/outbox", "Outbox", broker.name)
    return [outbox, ComponentState(channel.parent, "Connection", broker.name), channel]


class BusSupervisor(Supervisor):
    """Keeps the actors that the Plan names. A child's name is the key of its part on the health
    registry.

    The arrows of the tree are the children's `needs`: when an actor ends, those that need it are
    stopped, and all are made afresh from the Plan as it then stands.
    """

    def __init__(self, plan: Plan, health: HealthRegistry, ended: Callable[[str], None]) -> None:
        super().__init__()
        self._plan = Plan()
        self._health = health
        self._ended = ended
        self._consumers: dict[str, tuple[ConsumerSpec, Child]] = {}
        self._connections: dict[str, set[str]] = {}
        self._leaving: dict[str, list[tuple[set[str], promises.Promise]]] = {}
        self._removed: set[str] = set()
        self._unbound: set[str] = set()
        self.ref.tell(Follow(plan, tuple(plan.brokers), tuple(plan.subscriptions)))

    def on_receive(self, message: object) -> None:
        if isinstance(message, Follow):
            self._follow(message)
        else:
            super().on_receive(message)

    def on_turn(self) -> None:
        while self._unbound:
            broker = self._unbound.pop()
            for consumer, child in self._consumers.values():
                if consumer.broker == broker:
                    self._interrupt(consumer, "binding again, as an exchange was deleted", False)
                    self._add(child)
        super().on_turn()

    def on_stop(self) -> None:
        super().on_stop()
        self._ended(str(self.error or "its supervisor was stopped from outside"))

    def on_child_started(self, name: str, ref: Ref) -> None:
        component = self._health.components.get(name)
        if name in self._health.wedged:
            return
        if component is not None and component.role not in ("Connection", "Channel"):
            self._health.set(name, True, "running")

    def on_child_exit(self, name: str, error: BaseException | None, *, asked: bool) -> None:
        self._left(name)
        if (component := self._health.components.get(name)) is None:
            return
        refused = isinstance(error, Refusal)
        why = str(error) if isinstance(error, Setback) else repr(error) if error else "stopped"
        cause = self._health.components.get(component.parent or "")
        if cause is not None and not cause.ready:
            why, refused = cause.message, cause.refused
        elif not asked:
            component.counters["restarts"] += 1
            self._health.restarts[component.role] += 1
        if name in self._consumers:
            self._interrupt(self._consumers[name][0], why, refused, loud=not asked)
        elif self._health.set(name, False, why, refused=refused) and not asked and not cause:
            log.warning("%s: %s", name, why)
        for key in self._connections.get(name, ()):
            self._interrupt(self._consumers[key][0], why, refused)
        broker = self._plan.brokers.get(component.broker or "")
        if broker is not None and broker.buffer is not None and name == f"{broker.name}/out":
            broker.buffer.lost_broker()
        if broker is not None and isinstance(error, TopologyLost) and not asked:
            self._unbound.add(broker.name)

    def _follow(self, change: Follow) -> None:
        old, self._plan, self._removed = self._plan, change.plan, set()
        for service in self._plan.services[len(old.services) :]:
            self._keep(service.role.lower(), service.make, shutdown=service.shutdown)
        for name in change.brokers:
            self._follow_broker(old.brokers.get(name), self._plan.brokers.get(name))
        for key in change.subscriptions:
            self._follow_subscription(old.subscriptions.get(key), self._plan.subscriptions.get(key))
        if change.done is not None:
            for name in self._removed:
                self._leaving.setdefault(name, []).append((self._removed, change.done))
            if not self._removed:
                promises.resolve(change.done)

    def _follow_broker(self, old: BrokerClient | None, new: BrokerClient | None) -> None:
        if old is not None:
            placed = [pair for pair in self._consumers.values() if pair[0].broker == old.name]
            for consumer, _ in placed:
                self._end_consumer(consumer)
            if self._connections.pop(f"{old.name}/in", None) is not None:
                self._drop(f"{old.name}/in")
            for component in reversed(outbound_components(old)):
                self._drop(component.key, keep_component=new is not None)
        if new is None:
            return
        if new.buffer is not None:
            outbox, connection, channel = (
                self._post(component).key for component in outbound_components(new)
            )
            health = self._health
            self._keep(outbox, partial(PublisherActor, outbox, new.buffer, health))
            self._keep(connection, lambda _: Connection(connection, new, None, health), outbox)
            self._keep(
                channel,
                lambda *needs: PublishChannel(channel, new, needs[0], needs[1], health),
                *(connection, outbox),
            )
        for subscription in self._plan.subscriptions.values() if old is not None else ():
            for consumer in subscription.consumers:
                if consumer.broker == new.name:
                    self._interrupt(consumer, "connecting with new settings", False)
                    self._start_consumer(consumer, subscription.control)

    def _follow_subscription(
        self, old: SubscriptionSpec | None, new: SubscriptionSpec | None
    ) -> None:
        ended, started = changed_consumers(old, new)
        for consumer in ended:
            self._end_consumer(consumer)
            self._health.remove(consumer.key)
        if old is not None and new is None and old.control is not None:
            self._drop(old.key)
        if new is not None:
            if old is None and new.control is not None:
                self._keep(new.key, partial(SubscriptionActor, new.control, self._health))
            for consumer in started:
                self._start_consumer(consumer, new.control)

    def _start_consumer(self, consumer: ConsumerSpec, control: SubscriptionControl | None) -> None:
        broker, health = self._plan.brokers[consumer.broker], self._health
        connection_key = self._join_connection(broker, consumer.queue, consumer.key)
        capabilities = self._plan.capabilities(consumer)

        def make(connection: Ref, *_: Ref) -> Actor:
            if control is None:
                return DeclareChannel(consumer.key, broker, consumer.queue, connection, health)
            return ConsumeChannel(consumer, broker, capabilities, connection, control, health)

        needs = (connection_key,) if control is None else (connection_key, control.key)
        self._consumers[consumer.key] = consumer, self._keep(consumer.key, make, *needs)
        self._post(ComponentState(consumer.key, "Channel", broker.name)).parent = connection_key
        if not (cause := health.components[connection_key]).ready and cause.message != "starting":
            self._interrupt(consumer, cause.message, cause.refused)

    def _join_connection(self, broker: BrokerClient, queue: QueueSpec, key: str) -> str:
        connection_key = f"{broker.name}/in/{broker.transport.connection_name(queue)}".removesuffix(
            "/"
        )
        if connection_key not in self._connections:
            self._connections[connection_key] = set()
            self._post(ComponentState(connection_key, "Connection", broker.name))
            self._keep(
                connection_key, partial(Connection, connection_key, broker, queue, self._health)
            )
        self._connections[connection_key].add(key)
        return connection_key

    def _end_consumer(self, consumer: ConsumerSpec) -> None:
        if (placed := self._consumers.pop(consumer.key, None)) is None:
            return
        self._drop(consumer.key, keep_component=True)
        connection_key = placed[1].needs[0]
        self._connections[connection_key].discard(consumer.key)
        if not self._connections[connection_key] and connection_key != f"{consumer.broker}/in":
            del self._connections[connection_key]
            self._drop(connection_key)

    def _interrupt(
        self, consumer: ConsumerSpec, why: str, refused: bool, *, loud: bool = False
    ) -> None:
        """A consumer is deaf. Later publishes wait for it, unless the broker has refused it."""
        broker = self._plan.brokers.get(consumer.broker)
        if broker is not None and refused:
            broker.producer.admit(consumer.key)
        elif broker is not None and broker.buffer is not None:
            broker.buffer.hold(consumer.key)
        if self._health.set(consumer.key, False, why, refused=refused) and loud:
            log.warning("%r on %s: %s", consumer.queue.name, consumer.broker, why)

    def _post(self, component: ComponentState) -> ComponentState:
        """Callers post parts ahead of us, and following an older Plan may take those down."""
        if component.key not in self._health.components:
            self._health.add(component)
        return self._health.components[component.key]

    def _keep(
        self, name: str, make: Callable[..., Actor], *needs: str, shutdown: float = _SHUTDOWN
    ) -> Child:
        child = Child(name, make, needs=needs, shutdown=shutdown)
        # At once and not by message, so that the children never lag behind the health registry.
        self._add(child)
        return child

    def _drop(self, name: str, *, keep_component: bool = False) -> None:
        self._remove(name)
        self._removed.add(name)
        if not keep_component:
            self._health.remove(name)

    def _forget(self, slot: Slot) -> None:
        self._left(slot.spec.name)  # Also when another child of that name takes its place.
        super()._forget(slot)

    def _left(self, name: str) -> None:
        for names, done in self._leaving.pop(name, ()):
            names.discard(name)
            if not names:
                promises.resolve(done)

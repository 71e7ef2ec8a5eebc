"""The bus's supervisor: the whole tree of actors is built here, from the Plan.

BusSupervisor
├─ Store, Tracer, CrashCounter, Timers, Scheduler
├─ for each broker:        publisher → Connection → Channel
│                          Connection → a Channel for each consumer
└─ for each subscription:  Subscription → its Channels
                           in a partitioned group, that Channel starts one for each partition

An arrow is a child's `needs`: when an actor ends, those to its right are stopped, and all are made
afresh. The first connect and every reconnect are that one path.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from actors import promise as promises
from actors.channel import ConsumeChannel, DeclareChannel, PublishChannel, RebindChannel
from actors.connection import Connection
from actors.crash_counter import CrashCounter
from actors.health import BrokerKeys, ComponentState, HealthRegistry, Readiness
from actors.messages import Apply, Down, Rebind, RemoveBroker, RemoveSubscriptions
from actors.plan import (
    BrokerSpec,
    ConsumerSpec,
    Plan,
    ServiceSpec,
    SubscriptionSpec,
    changed_consumers,
)
from actors.ports import BrokerClient, Refusal, TopologyLost
from actors.promise import Promise
from actors.publisher.actor import PublisherActor
from actors.publisher.buffer import PublishBuffer
from actors.stall import STALL_AFTER
from actors.store import StoreClient
from actors.subscription.actor import SubscriptionActor
from actors.subscription.control import SubscriptionControl
from actors.supervision import Actor, Child, Ref, Setback, Supervisor
from actors.supervision._actor import RETRY_AFTER
from actors.supervision._mailbox import Mailbox
from actors.supervision._supervisor import Slot

log = logging.getLogger("eventbus")

_SHUTDOWN = 3.0
KEYED_SHUTDOWN = 20.0
"""To keep keys in order, a channel may have to fetch a long backlog before it closes."""
_CRASH_COUNTER = "$crashes"
_NO_THREAD = "No thread can be started for it. Raise the process's limit on threads or memory."


@dataclass
class Resources:
    """The live objects that the Plan's specs name, and that outlive the actors which use them.

    A caller adds one before it sends the spec, and removes it after the supervisor has let go.
    """

    brokers: dict[str, BrokerClient] = field(default_factory=dict)
    controls: dict[str, SubscriptionControl] = field(default_factory=dict)
    services: dict[str, Callable[[], Actor]] = field(default_factory=dict)
    store: StoreClient | None = None


def outbound_components(broker: BrokerSpec) -> list[ComponentState]:
    """The components that publish to a broker: publisher actor, Connection and Channel."""
    if broker.features.in_process:
        return []
    keys = BrokerKeys.of(broker.name)
    make = partial(ComponentState, broker=broker.name, outbound=True)
    channel = make(keys.channel, "Channel")
    channel.parent = keys.outbound
    return [make(keys.publisher, "Outbox"), make(keys.outbound, "Connection"), channel]


def consumer_component(spec: SubscriptionSpec, consumer: ConsumerSpec) -> ComponentState:
    """The component of a consuming Channel. A Channel for replies is optional while it opens."""
    optional = spec.kind == "replies"
    return ComponentState(
        consumer.key, "Channel", consumer.broker, optional=optional, subscription=spec.key
    )


class BusSupervisor(Supervisor):
    """Runs the actors that the Plan describes. A child's name is the key of its component."""

    def __init__(
        self, plan: Plan, resources: Resources, health: HealthRegistry, ended: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._plan = plan
        self._resources = resources
        self._health = health
        self._ended = ended
        self._consumers: dict[str, tuple[ConsumerSpec, Child]] = {}
        self._connections: dict[str, set[str]] = {}
        """The keys of the consumers on each Connection that consumes."""
        self._removed: set[str] = set()
        """The children that are removed by the message that is being handled."""
        self._exit_waiters: dict[str, list[tuple[set[str], Promise]]] = {}
        """By child, the promises that wait for its end, each with all the children it awaits."""
        self._unbound: set[str] = set()
        """The brokers on which an exchange was deleted."""
        self._threadless: dict[str, str] = {}
        """The children that are reported to have no thread, each with its earlier message."""
        self._crash_counter = Mailbox()

    def on_start(self) -> None:
        for service in self._plan.services:
            self._start_service(service)
        for broker in self._plan.brokers.values():
            self._start_broker(broker)
        for subscription in self._plan.subscriptions.values():
            self._change_subscription(None, subscription)

    def on_receive(self, message: object) -> None:
        if isinstance(message, Rebind):
            self._rebind(message)
            return
        if not isinstance(message, Apply | RemoveBroker | RemoveSubscriptions):
            super().on_receive(message)
            return
        old, self._removed = self._plan, set()
        match message:
            case Apply(spec):
                self._plan = old.with_spec(spec)
                if isinstance(spec, SubscriptionSpec):
                    self._change_subscription(old.subscriptions.get(spec.key), spec)
                elif isinstance(spec, BrokerSpec):
                    self._replace_broker(old.brokers.get(spec.name), spec)
                else:
                    self._start_service(spec)
            case RemoveBroker(name):
                self._plan = old.without_broker(name)
                self._stop_broker(old.brokers[name], for_good=True)
            case RemoveSubscriptions(keys):
                for key in old.subscriptions if keys is None else keys:
                    self._plan = self._plan.without_subscription(key)
                    self._change_subscription(old.subscriptions.get(key), None)
        for name in self._removed:
            self._exit_waiters.setdefault(name, []).append((self._removed, message.done))
        if not self._removed:
            promises.resolve(message.done)

    def on_turn(self) -> None:
        while self._unbound:
            broker = self._unbound.pop()
            for consumer, child in self._consumers.values():
                if consumer.broker == broker:
                    self._report_consumer_down(
                        consumer, "binding again, as an exchange was deleted"
                    )
                    self._add(child)
        super().on_turn()

    def on_stop(self) -> None:
        super().on_stop()
        self._ended(str(self.error or "its supervisor was stopped from outside"))

    def on_child_started(self, name: str, ref: Ref) -> None:
        # Actors in any other role report for themselves when they are ready.
        component = self._health.components.get(name)
        if component is not None and component.role in ("Store", "Tracer", "Timers", "Outbox"):
            self._health.set(name, Readiness.READY)

    def on_child_exit(self, name: str, error: BaseException | None, *, asked: bool) -> None:
        self._resolve_exit_waiters(name)
        if (component := self._health.components.get(name)) is None:
            return
        # `Down` goes first, since a forwarder answers the change in health with `Shed`.
        if (broker := self._resources.brokers.get(component.broker or "")) is not None:
            publishes = component.outbound and component.role == "Connection"
            if publishes and isinstance(broker.producer, PublishBuffer):
                broker.producer.mailbox.put(Down())
            if isinstance(error, TopologyLost) and not asked:
                self._unbound.add(broker.name)
        component.cause = type(error)
        state = Readiness.REFUSED if isinstance(error, Refusal) else Readiness.DOWN
        why = str(error) if isinstance(error, Setback) else repr(error) if error else "stopped"
        parent = self._health.components.get(component.parent or "")
        if parent is not None and not parent.ready:
            why, state = parent.message, parent.state
        elif not asked:
            component.counters["restarts"] += 1
            self._health.count_restart(component.role)
        if name in self._consumers:
            consumer = self._consumers[name][0]
            if self._report_consumer_down(consumer, why, state) and not asked:
                log.warning("%r on %s: %s", consumer.queue.name, consumer.broker, why)
        elif self._health.set(name, state, why) and not asked and not parent:
            log.warning("%s: %s", name, why)
        for key in self._connections.get(name, ()):
            self._report_consumer_down(self._consumers[key][0], why, state)

    def _start_service(self, spec: ServiceSpec) -> None:
        self._add_child(spec.key, self._resources.services[spec.key], shutdown=spec.shutdown)

    def _start_broker(self, spec: BrokerSpec) -> None:
        broker, health = self._resources.brokers[spec.name], self._health
        if isinstance(buffer := broker.producer, PublishBuffer):
            publisher, connection, channel = (
                self._component(component).key for component in outbound_components(spec)
            )
            self._add_child(publisher, partial(PublisherActor, publisher, buffer, health))
            self._add_child(
                connection, lambda _: Connection(connection, broker, None, health), publisher
            )
            make_channel = partial(PublishChannel, channel, broker, health)
            self._add_child(channel, make_channel, connection, publisher)

    def _stop_broker(self, spec: BrokerSpec, *, for_good: bool) -> None:
        for consumer, _ in list(self._consumers.values()):
            if consumer.broker == spec.name:
                self._stop_consumer(consumer)
        if self._connections.pop(shared := BrokerKeys.of(spec.name).inbound, None) is not None:
            self._remove_child(shared)
        for component in reversed(outbound_components(spec)):
            self._remove_child(component.key, keep_component=not for_good)

    def _replace_broker(self, old: BrokerSpec | None, new: BrokerSpec) -> None:
        if old is None:
            self._start_broker(new)
            return
        self._stop_broker(old, for_good=False)
        self._start_broker(new)
        for subscription in self._plan.subscriptions.values():
            for consumer in subscription.consumers:
                if consumer.broker == new.name:
                    self._report_consumer_down(consumer, "connecting with new settings")
                    self._start_consumer(subscription, consumer)

    def _change_subscription(
        self, old: SubscriptionSpec | None, new: SubscriptionSpec | None
    ) -> None:
        ended, started = changed_consumers(old, new)
        for consumer in ended:
            self._stop_consumer(consumer)
            self._health.remove(consumer.key)
        if new is None:
            if old is not None and old.kind != "declaration":
                self._remove_child(old.key)
            return
        if old is None and new.kind != "declaration":
            control, brokers = self._resources.controls[new.key], self._resources.brokers
            counter, store = self._crash_counter, self._resources.store
            if new.crash_log is not None and _CRASH_COUNTER not in self._slots:
                self._add_child(_CRASH_COUNTER, partial(CrashCounter, counter, brokers, store))
            make = partial(SubscriptionActor, new, control, brokers, counter, self._health)
            self._add_child(new.key, make)
        for consumer in started:
            self._start_consumer(new, consumer)

    def _retry_launch(self, child: Ref) -> None:
        """Report a hibernating child that has long found no thread, and that it has one again."""
        super()._retry_launch(child)
        slot = self._by_ref.get(child)
        if slot is None or (component := self._health.components.get(slot.spec.name)) is None:
            return
        key, tries = component.key, child.actor_inbox.failed_retries
        if tries * RETRY_AFTER >= STALL_AFTER and component.ready:
            self._threadless[key] = component.message
            log.warning("%s is stalled: %s", key, _NO_THREAD)
            self._health.set(key, Readiness.STALLED, _NO_THREAD)
        elif not tries:
            before = self._threadless.pop(key, None)
            if before is not None and component.state is Readiness.STALLED:
                self._health.set(key, Readiness.READY, before)

    def _rebind(self, message: Rebind) -> None:
        spec = self._plan.subscriptions[message.key]._replace(patterns=message.patterns)
        self._plan = self._plan.with_spec(spec)
        shares = [promises.resolved()]
        for consumer in spec.consumers:
            # A Channel that is yet to be made takes its patterns from the Plan.
            if (slot := self._slots.get(consumer.key)) is not None and slot.actor is not None:
                shares.append(share := Promise())
                slot.actor.ref.tell(message._replace(done=share))
                # It may end before it has read the message, and then its exit is the answer.
                waiting = self._exit_waiters.setdefault(consumer.key, [])
                waiting[:] = [one for one in waiting if promises.outcome(one[1]) is None]
                waiting.append(({consumer.key}, share))
        promises.combine(message.done, shares, len(shares))

    def _start_consumer(self, spec: SubscriptionSpec, consumer: ConsumerSpec) -> None:
        broker, health = self._resources.brokers[consumer.broker], self._health
        control = self._resources.controls.get(spec.key)
        connection = self._join_connection(broker, consumer)
        capabilities = self._plan.capabilities(consumer, spec.policy)

        def make(ref: Ref, *_: Ref) -> Actor:
            if control is None:
                return DeclareChannel(consumer.key, broker, consumer.queue, ref, health)
            arguments = consumer, broker, capabilities, ref, control, health
            if consumer.queue.partitions is not None:
                from actors.partitions.channels import MemberChannel

                return MemberChannel(*arguments)
            if consumer.queue.rebinds:
                return RebindChannel(self._plan.subscriptions[spec.key].patterns, *arguments)
            return ConsumeChannel(*arguments)

        needs = (connection.key,) if control is None else (connection.key, spec.key)
        shutdown = KEYED_SHUTDOWN if spec.policy.keyed and consumer.queue.dedicated else _SHUTDOWN
        child = self._add_child(consumer.key, make, *needs, shutdown=shutdown)
        self._consumers[consumer.key] = consumer, child
        self._component(consumer_component(spec, consumer)).parent = connection.key
        if not (connection.ready or connection.starting):
            self._report_consumer_down(consumer, connection.message, connection.state)

    def _join_connection(self, broker: BrokerClient, consumer: ConsumerSpec) -> ComponentState:
        key = BrokerKeys.of(broker.name).inbound
        if own := broker.transport.connection_name(consumer.queue):
            key = f"{key}/{own}"
        if key not in self._connections:
            self._connections[key] = set()
            self._add_child(key, partial(Connection, key, broker, consumer.queue, self._health))
        self._connections[key].add(consumer.key)
        # Optional, since its Channels decide whether the bus is ready while it starts.
        return self._component(ComponentState(key, "Connection", broker.name, optional=True))

    def _stop_consumer(self, consumer: ConsumerSpec) -> None:
        if (running := self._consumers.pop(consumer.key, None)) is None:
            return
        self._remove_child(consumer.key, keep_component=True)
        connection = running[1].needs[0]
        self._connections[connection].discard(consumer.key)
        if (
            not self._connections[connection]
            and connection != BrokerKeys.of(consumer.broker).inbound
        ):
            del self._connections[connection]
            self._remove_child(connection)

    def _report_consumer_down(
        self, consumer: ConsumerSpec, why: str, state: Readiness = Readiness.DOWN
    ) -> bool:
        """Record that a consumer receives nothing. Returns whether its state has changed.

        Later publishes wait for the consumer, unless the broker has refused it.
        """
        broker = self._resources.brokers.get(consumer.broker)
        if broker is not None and state is Readiness.REFUSED:
            broker.producer.admit(consumer.key)
        elif broker is not None:
            broker.producer.hold(consumer.key)
        return self._health.set(consumer.key, state, why)

    def _component(self, component: ComponentState) -> ComponentState:
        """The registered component of this key, which is added if it is missing.

        Callers register components ahead of the supervisor, but an earlier removal may have undone
        that.
        """
        return self._health.components.get(component.key) or self._health.add(component)

    def _add_child(
        self, name: str, make: Callable[..., Actor], *needs: str, shutdown: float = _SHUTDOWN
    ) -> Child:
        child = Child(name, make, needs=needs, shutdown=shutdown)
        # At once and not by message, so that the children never lag behind the health registry.
        self._add(child)
        return child

    def _remove_child(self, name: str, *, keep_component: bool = False) -> None:
        self._remove(name)
        self._removed.add(name)
        if not keep_component:
            self._health.remove(name)

    def _forget(self, slot: Slot) -> None:
        self._resolve_exit_waiters(
            slot.spec.name
        )  # Also when another child of that name takes its place.
        super()._forget(slot)

    def _resolve_exit_waiters(self, name: str) -> None:
        for names, done in self._exit_waiters.pop(name, ()):
            names.discard(name)
            if not names:
                promises.resolve(done)

"""The Plan: frozen specs of everything that a bus should be running.

The supervisor builds its tree from the Plan, at the start and again after each fault. A spec holds
no live object; it names them, and `supervisor.Resources` has them under those names.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

from pyrsistent import PClass, field, pmap, pvector
from pyrsistent.typing import PMap, PVector

from actors.model import Binding, Capabilities, QueueSpec, Reason, TransportFeatures
from actors.supervision import Backoff

_JITTER = 0.2
_SHORTEST_PARKED = 0.5


class BreakerSpec(NamedTuple):
    """Describes a subscription's circuit breaker."""

    failures: int
    pause: float
    counts_timeouts: bool


class Policy(NamedTuple):
    """The options of `subscribe` that the Subscription actor acts on."""

    manual: bool = False
    keyed: bool = False
    attempts: int = 1
    backoff: Backoff = Backoff(first=0.0)
    timeout: float | None = None
    batch: int | None = None
    batch_wait: float = 0.0
    rate: float | None = None
    prefetch: int | None = None
    prefetch_shrinks: bool = False
    """Whether the window is smaller than `prefetch` while bodies are large."""
    pulled: bool = False
    """Whether the application takes the events when it likes, as from a stream."""
    limit: int | None = None
    dedupe: bool = False
    """Whether one event may come from several brokers, so that its copies must be recognised."""
    remote: bool = True
    """Whether any queue is on a broker, which refills the window while a worker runs."""
    refusal: Reason = "failed"
    """The reason of a dead letter whose handler published something that was refused."""
    max_crashes: int | None = None
    crash_log_required: bool = False
    """Whether `max_crashes` was asked for, so that it is an error if no count can be kept."""
    on_dead: bool = False
    """Whether the application is told of each dead letter before its event is settled."""
    breaker: BreakerSpec | None = None
    partitioned: bool = False
    """Whether the group has partitions, so that events are ordered by their published keys."""
    doubly_keyed: bool = False
    """Whether a partitioned subscription also keeps order by a `key` function of its own."""

    def step(self, attempt: int) -> float:
        """The delay after this attempt has failed, before jitter."""
        return self.backoff._ceiling(attempt)

    def parks(self, step: float) -> bool:
        """Whether a retry with this delay is parked, where it can be. Others wait in memory."""
        return step >= _SHORTEST_PARKED and not self.keyed

    def parked_steps(self) -> tuple[float, ...]:
        """The distinct delays of the retries that are parked, in the first thousand attempts."""
        steps = {self.step(attempt) for attempt in range(1, min(self.attempts, 1000))}
        return tuple(sorted(filter(self.parks, steps)))

    def delay(self, attempt: int, chance: float) -> float:
        """The jittered delay, for a `chance` from 0 to 1: up to a fifth more, within the cap."""
        first, most = self.backoff.first, self.backoff.most
        least = max(min(self.step(attempt), most / (1 + _JITTER)), first)
        return min(least * (1 + _JITTER * chance), most)


class BrokerSpec(NamedTuple):
    """Describes a broker or a connector."""

    name: str
    features: TransportFeatures


class ConsumerSpec(NamedTuple):
    """Describes what one Channel consumes or declares: one queue on one broker."""

    key: str
    """The consumer's name in the tree. A key is never reused for another queue."""
    broker: str
    queue: QueueSpec
    retry_store: ConsumerSpec | None = None
    """The consumer whose queue holds this one's retries and dead letters, if that is another."""


class CrashLogSpec(NamedTuple):
    """Names a queue whose crashes are counted: in the store if there is one, else on its broker."""

    broker: str
    queue: str


class SubscriptionSpec(NamedTuple):
    """Describes a subscription. A declaration has Channels, and no Subscription actor."""

    key: str
    kind: Literal["handler", "forwarder", "outbox", "replies", "declaration"]
    consumers: tuple[ConsumerSpec, ...]
    name: str = ""
    policy: Policy = Policy()
    crash_log: CrashLogSpec | None = None
    patterns: tuple[str, ...] = ()
    """For a queue that rebinds, the dotted patterns that it should have now."""

    def bound(self, queue: QueueSpec) -> QueueSpec:
        """One of the subscription's queues, with the bindings that it should have now."""
        if not queue.rebinds:
            return queue
        return queue._replace(bindings=tuple(map(Binding, self.patterns)))


class ServiceSpec(NamedTuple):
    """Describes an actor that the whole bus shares."""

    role: Literal["Store", "Tracer", "Timers", "Scheduler"]
    shutdown: float = 30.0
    """How many seconds the actor gets to finish when the bus stops."""

    @property
    def key(self) -> str:
        """The actor's name in the tree."""
        return self.role.lower()


Spec: TypeAlias = BrokerSpec | SubscriptionSpec | ServiceSpec


class Plan(PClass):
    """Everything that a bus should be running."""

    services: PVector[ServiceSpec] = field(initial=pvector())
    brokers: PMap[str, BrokerSpec] = field(initial=pmap())
    subscriptions: PMap[str, SubscriptionSpec] = field(initial=pmap())

    def with_spec(self, spec: Spec) -> Plan:
        """This plan, with a spec added, or put in the place of the one with its name."""
        if isinstance(spec, BrokerSpec):
            return self.set(brokers=self.brokers.set(spec.name, spec))
        if isinstance(spec, SubscriptionSpec):
            return self.set(subscriptions=self.subscriptions.set(spec.key, spec))
        return self.set(services=self.services.append(spec))

    def without_broker(self, name: str) -> Plan:
        """This plan, less a broker."""
        return self.set(brokers=self.brokers.discard(name))

    def without_subscription(self, key: str) -> Plan:
        """This plan, less a subscription."""
        return self.set(subscriptions=self.subscriptions.discard(key))

    def capabilities(self, consumer: ConsumerSpec, policy: Policy) -> Capabilities:
        """What can be done with the deliveries of a consumer."""
        queue, own = consumer.queue, self.brokers[consumer.broker].features
        basic = Capabilities(queue.dedicated, own.requeue)._replace(
            keyed=policy.keyed,
            manual=policy.manual,
            pulled=policy.pulled,
            ack_span=queue.prefetch if own.ordered_acks else math.inf,
        )
        if not queue.dedicated:
            return basic
        if queue.dead:
            return basic._replace(dead_letter_target="none")
        store = consumer.retry_store or consumer
        features = self.brokers[store.broker].features
        return basic._replace(
            parking=queue.owned and features.parking,
            dead_letter_target="retry_store" if queue.owned and features.dead_letters else "owner",
            retry_store=(store.broker, store.queue),
        )


def changed_consumers(
    old: SubscriptionSpec | None, new: SubscriptionSpec | None
) -> tuple[list[ConsumerSpec], list[ConsumerSpec]]:
    """The consumers to end, and the consumers to start."""
    before = {consumer.key: consumer for consumer in old.consumers} if old else {}
    after = {consumer.key: consumer for consumer in new.consumers} if new else {}
    return (
        [consumer for key, consumer in before.items() if key not in after],
        [consumer for key, consumer in after.items() if key not in before],
    )

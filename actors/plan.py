"""The Plan: specs of everything that a bus should be running."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pyrsistent import PClass, field, pmap, pvector

from actors.model import Reason
from actors.ports import Capabilities
from actors.supervision import Backoff

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrsistent.typing import PMap, PVector

    from actors.health import Role
    from actors.model import QueueSpec
    from actors.ports import Producer, Transport
    from actors.publisher.buffer import PublishBuffer
    from actors.subscription.control import SubscriptionControl
    from actors.supervision import Actor

_SPREAD = 0.2
_SHORT = 0.5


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
    limit: int | None = None
    dedupe: bool = False
    """Whether one event may come by several consumers."""
    remote: bool = True
    """Whether any consumer is from a broker, which refills the window while a worker runs."""
    refusal: Reason = "failed"
    """The reason of a dead letter whose handler published something that was refused."""

    def step(self, attempt: int) -> float:
        """The delay after this attempt has failed, before jitter."""
        return self.backoff._ceiling(attempt)

    def parks(self, step: float) -> bool:
        """Whether to park such a retry where that can be done. Others wait in memory."""
        return step >= _SHORT and not self.keyed

    def parked_steps(self) -> tuple[float, ...]:
        """Every delay of a parked retry, among the first thousand."""
        steps = {self.step(attempt) for attempt in range(1, min(self.attempts, 1000))}
        return tuple(sorted(filter(self.parks, steps)))

    def delay(self, attempt: int, chance: float) -> float:
        """The jittered delay, for a `chance` from 0 to 1: up to a fifth more, within the cap."""
        least = min(self.step(attempt), self.backoff.most / (1 + _SPREAD))
        return least * (1 + _SPREAD * chance)


class BrokerClient(NamedTuple):
    """A broker or a connector."""

    name: str
    transport: Transport
    producer: Producer
    buffer: PublishBuffer | None = None
    """The producer again, if it leads to a publisher actor. The in-process transport routes by
    itself.
    """


class ConsumerSpec(NamedTuple):
    """One source on one link: what a consuming Channel stands for."""

    key: str
    broker: str
    queue: QueueSpec
    retry_store: ConsumerSpec | None = None
    """The consumer that holds its retries and dead letters, if that is another."""


class SubscriptionSpec(NamedTuple):
    """A subscription, or with no control a declaration."""

    key: str
    consumers: tuple[ConsumerSpec, ...]
    control: SubscriptionControl | None


class Service(NamedTuple):
    """An actor that the whole bus shares."""

    role: Role
    make: Callable[[], Actor]
    shutdown: float = 30.0
    """How many seconds it gets to finish when the bus stops."""


class Plan(PClass):
    """Everything that a bus should be running."""

    services: PVector[Service] = field(initial=pvector())
    brokers: PMap[str, BrokerClient] = field(initial=pmap())
    subscriptions: PMap[str, SubscriptionSpec] = field(initial=pmap())

    def with_broker(self, broker: BrokerClient) -> Plan:
        """This plan, with a link added or replaced."""
        return self.set(brokers=self.brokers.set(broker.name, broker))

    def without_broker(self, name: str) -> Plan:
        """This plan, less a link."""
        return self.set(brokers=self.brokers.discard(name))

    def with_subscription(self, subscription: SubscriptionSpec) -> Plan:
        """This plan, with a subscription added, or its consumers changed."""
        return self.set(subscriptions=self.subscriptions.set(subscription.key, subscription))

    def without_subscription(self, key: str) -> Plan:
        """This plan, less a subscription."""
        return self.set(subscriptions=self.subscriptions.discard(key))

    def capabilities(self, consumer: ConsumerSpec) -> Capabilities:
        """What can be done with the deliveries of a consumer."""
        queue, requeue = consumer.queue, self.brokers[consumer.broker].transport.features.requeue
        if not queue.dedicated:
            return Capabilities(requeue=requeue)
        if queue.dead:
            return Capabilities(redelivers=True, requeue=requeue, dead_letter_target="none")
        retry_store = consumer.retry_store or consumer
        broker = self.brokers[retry_store.broker]
        features = broker.transport.features
        return Capabilities(
            redelivers=True,
            requeue=requeue,
            parking=queue.owned and features.parking,
            dead_letter_target="keeper" if queue.owned and features.dead_letters else "owner",
            retry_store=(broker.producer, retry_store.queue),
        )


def changed_consumers(
    old: SubscriptionSpec | None, new: SubscriptionSpec | None
) -> tuple[list[ConsumerSpec], list[ConsumerSpec]]:
    """The consumers to end and the consumers to start. A key never comes to mean another source."""
    before = {consumer.key: consumer for consumer in old.consumers} if old else {}
    after = {consumer.key: consumer for consumer in new.consumers} if new else {}
    return (
        [consumer for key, consumer in before.items() if key not in after],
        [consumer for key, consumer in after.items() if key not in before],
    )

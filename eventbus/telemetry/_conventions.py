"""The names, attributes and links of spans, and the labels of metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opentelemetry.trace import Link, SpanContext

from actors.model import (
    Delivery,
    Message,
    Origin,
    QueueSpec,
    Target,
    ToExchange,
    ToQueue,
    TransportFeatures,
    Value,
)
from actors.ports import BrokerClient
from actors.subscription.effects import Kind
from eventbus._runtime import Core
from eventbus._topics import slashed

Attributes: TypeAlias = dict[str, Any]
SpanSpec: TypeAlias = tuple[str, Attributes, Sequence[Link]]
"""A span's name, attributes and links. The caller may add to the attributes."""
ExchangeAndTopic: TypeAlias = tuple[str, str]

ERROR_TYPE = "error.type"
LOST: tuple[Kind, ...] = ("channelClose", "channelError")
_GROUP = "messaging.consumer.group.name"
_SEND = {"messaging.operation": "send"}
_DELIVER = {"messaging.operation": "deliver"}


class Site(NamedTuple):
    """Where events are published or consumed. It holds no topic, id or credential."""

    features: TransportFeatures
    host: str = ""
    port: int = 0
    exchange: str = ""
    """The exchange. For a consumer, it is empty unless all its bindings name the same one."""
    queue: str = ""
    destination: str = ""
    """Empty for the default exchange, which each convention names in its own way."""
    group: str = ""
    """The consumer group, where several groups can have one destination."""
    temporary: bool = False
    """Whether the queue is a transient one, whose name is left out."""


def publish_site(core: Core, broker: BrokerClient, target: Target) -> Site:
    """The site of what is published to a target."""
    site = _broker_site(core, broker)
    if site.features.topic_filters:
        return site._replace(destination=broker.name.removeprefix("$"))
    if broker.in_process:
        return site._replace(destination=core.runtime.name or "eventbus")
    if isinstance(target, ToQueue):
        name = "" if site.features.routing_keys else target.queue.name
        return site._replace(destination=name, exchange="")
    exchange = target.name if isinstance(target, ToExchange) else site.exchange
    return site._replace(destination=exchange, exchange=exchange)


def consume_site(core: Core, subscription: str, origin: Origin) -> Site:
    """The site of what a subscription receives by one channel."""
    name, spec = _first_queue(core, subscription, origin)
    broker = core.runtime.client(name)
    if broker is None or spec is None:
        return Site(TransportFeatures("eventbus"), destination=subscription)
    site = _broker_site(core, broker)
    queue, bindings = (f"{spec.name}.dead", ()) if spec.dead else (spec.name, spec.bindings)
    if site.features.topic_filters or broker.in_process:
        keys = [binding.key for binding in bindings]
        if site.features.topic_filters:
            keys = [slashed(key, pattern=True) for key in keys]
        group = spec.name if spec.kind == "group" and keys else ""
        return site._replace(destination=",".join(keys) or queue, exchange="", group=group)
    exchanges = {one.exchange.name if one.exchange else site.exchange for one in bindings}
    exchange = exchanges.pop() if len(exchanges) == 1 else ""
    if spec.dedicated:
        return site._replace(destination=queue, exchange=exchange, queue=queue)
    return site._replace(destination="(temporary)", exchange=exchange, temporary=True)


def inline_site(core: Core, subscription: str) -> Site:
    """The site of an inline subscription."""
    return _broker_site(core, core.runtime.brokers.local)._replace(destination=subscription)


def _first_queue(core: Core, subscription: str, origin: Origin) -> tuple[str, QueueSpec | None]:
    """The broker and the queue that a delivery counts for.

    For a retry from the store, or a replay from memory, that is where its event first came from.
    """
    current = origin.broker, origin.queue
    control = core.subscriber.controls.get(subscription)
    spec = None if control is None else core.runtime.plan.subscriptions.get(control.key)
    for consumer in spec.consumers if spec else ():
        store = consumer.retry_store
        if origin.queue is None or (store is not None and (store.broker, store.queue) == current):
            return consumer.broker, consumer.queue
    return current


def _broker_site(core: Core, client: BrokerClient) -> Site:
    features = client.transport.features
    if (broker := core.runtime.brokers.settings.get(client.name)) is None:
        return Site(features)
    endpoint = broker._endpoints[0]
    return Site(features, endpoint.host, endpoint.port, broker.exchange)


class DeliveryRecord(Value, frozen=True):
    """All that is kept of a delivery for its settle span. It holds neither body nor span."""

    convention: Convention
    exchange: str
    topic: str
    identity: Attributes
    published: SpanContext
    delivered: SpanContext
    began: int


class Convention(ABC):
    """Describes the spans and metrics of one site."""

    errors: tuple[Kind, ...] = LOST
    """The kinds of settlement whose spans have an error status."""

    def __init__(self, site: Site) -> None:
        self.settles_all = site.features.settles_all
        self._site = site
        self._template = site.destination or "amq.default"
        system = site.features.system
        server = {"server.address": site.host, "server.port": site.port}
        self._common = _filled({"messaging.system": system, **server, _GROUP: site.group})
        self.common_labels = frozenset(
            (*self._common.items(), ("messaging.destination.template", self._template))
        )

    def exchange_of(self, delivery: Delivery) -> str:
        """The exchange that an event came through. A retry has lost it, and gets the site's."""
        if delivery.exchange is None or (delivery.message.attempt and not delivery.exchange):
            return self._site.exchange
        return delivery.exchange

    def labels(self, operation: str, error: str | None, kind: str | None = None) -> Attributes:
        """The attributes of a metric point, which are the same under both conventions."""
        labels = dict(sorted(self.common_labels)) | {"messaging.operation.name": operation}
        return labels | _filled({"messaging.operation.type": kind, ERROR_TYPE: error})

    @abstractmethod
    def identity(self, message: Message, tag: int, exchange: str) -> Attributes:
        """The attributes that tell one message from another."""

    @abstractmethod
    def publish(self, message: Message) -> SpanSpec:
        """A publish span."""

    @abstractmethod
    def deliver(self, message: Message, tag: int, exchange: str) -> tuple[str, Attributes]:
        """A deliver span's name and attributes. The caller may add to the attributes."""

    @abstractmethod
    def deliver_links(self, identity: Attributes, published: SpanContext) -> list[Link]:
        """A deliver span's links. `published` is invalid if no context came."""

    @abstractmethod
    def settle(self, kind: Kind, records: Sequence[DeliveryRecord]) -> SpanSpec:
        """The settle span of one or several deliveries."""


class LinkConvention(Convention):
    """Spans carry what their site has in common, and links carry the message."""

    errors = ("nack", "nackAll", "reject", *LOST)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._name = site.destination or "<default>"
        base = {**self._common, "messaging.destination": self._name}
        if site.temporary:
            base["messaging.temp_destination"] = True
        self._publishing = base | _SEND | {"messaging.destination_kind": "topic"}
        self._consuming = base | {"messaging.destination_kind": "queue"}
        self._rabbit = site.features.routing_keys
        self._topic = "messaging.rabbitmq.routing_key" if self._rabbit else "eventbus.topic"

    def identity(self, message: Message, tag: int, exchange: str) -> Attributes:
        identity = {}
        if message.id:
            identity["messaging.message_id"] = message.id
        if message.correlation_id:
            identity["messaging.conversation_id"] = message.correlation_id
        if exchange and self._rabbit:
            identity["messaging.rabbitmq.exchange_name"] = exchange
        if message.topic:
            identity[self._topic] = message.topic
        return identity

    def publish(self, message: Message) -> SpanSpec:
        identity = self.identity(message, 0, self._site.exchange)
        return f"{self._name} publish", self._publishing | identity, ()

    def deliver(self, message: Message, tag: int, exchange: str) -> tuple[str, Attributes]:
        return f"{self._name} deliver", self._consuming | _DELIVER

    def deliver_links(self, identity: Attributes, published: SpanContext) -> list[Link]:
        return [Link(published, identity | _SEND)]

    def settle(self, kind: Kind, records: Sequence[DeliveryRecord]) -> SpanSpec:
        links: list[Link] = []
        for one in records:
            links += Link(one.published, _SEND), Link(one.delivered, one.identity | _DELIVER)
        return f"{self._name} settle", self._consuming | {"messaging.operation": "settle"}, links


class SemanticConvention(Convention):
    """Semantic conventions 1.44.0, with the three names that 1.45.0 changes written both ways."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._suffix = f" {self._template}"
        self._base = {
            **self._common,
            "messaging.system.name": site.features.system,
            "messaging.destination.template": self._template,
        }
        if site.temporary:
            self._suffix = ""
            self._base["messaging.destination.temporary"] = True

    def identity(self, message: Message, tag: int, exchange: str) -> Attributes:
        identity: Attributes = {
            "messaging.message.id": message.id,
            "messaging.message.conversation_id": message.correlation_id,
        }
        if self._site.features.routing_keys:
            identity["messaging.rabbitmq.destination.routing_key"] = message.topic
            identity["rabbitmq.destination.routing_key"] = message.topic
            identity["messaging.rabbitmq.message.delivery_tag"] = tag
            identity["rabbitmq.message.delivery_tag"] = tag
        else:
            identity["eventbus.topic"] = message.topic
        return _filled(identity)

    def publish(self, message: Message) -> SpanSpec:
        route = self._site.exchange, message.topic
        return self._span("publish", "send", route, self.identity(message, 0, route[0]), ())

    def deliver(self, message: Message, tag: int, exchange: str) -> tuple[str, Attributes]:
        identity = self.identity(message, tag, exchange)
        return self._span("process", "process", (exchange, message.topic), identity, ())[:2]

    def deliver_links(self, identity: Attributes, published: SpanContext) -> list[Link]:
        return [Link(published)] if published.is_valid else []

    def settle(self, kind: Kind, records: Sequence[DeliveryRecord]) -> SpanSpec:
        linked = [one for one in records if one.published.is_valid]
        if len(records) > 1:
            links = [Link(one.published, one.identity) for one in linked]
            exchanges = {one.exchange for one in records}
            exchange = exchanges.pop() if len(exchanges) == 1 else ""
            return self._span(kind, "settle", (exchange, ""), {}, links)
        links = [Link(one.published) for one in linked]
        route = records[0].exchange, records[0].topic
        return self._span(kind, "settle", route, records[0].identity, links)

    def _span(
        self,
        operation: str,
        kind: str,
        route: ExchangeAndTopic,
        identity: Attributes,
        links: Sequence[Link],
    ) -> SpanSpec:
        attributes = self._base | identity
        attributes["messaging.destination.name"] = self._destination(*route) or self._template
        attributes["messaging.operation.name"] = operation
        attributes["messaging.operation.type"] = kind
        return operation + self._suffix, attributes, links

    def _destination(self, exchange: str, topic: str) -> str:
        site = self._site
        if site.features.routing_keys:
            queue = "" if site.queue == topic else site.queue
            return ":".join(filter(None, (exchange, topic, queue)))
        return slashed(topic) if site.features.topic_filters and topic else site.queue or topic


def _filled(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value}

"""The names, attributes and links of spans, the labels of metrics, and context in headers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.trace import Link

from actors.model import EMPTY, ToExchange, ToQueue
from eventbus._topics import slashed

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext
    from pyrsistent.typing import PMap

    from actors.model import Message, Origin, QueueSpec, Target
    from actors.ports import BrokerClient
    from actors.subscription.tracker import Kind
    from eventbus._runtime import Core

TEMPORARY = "(temporary)"


class Site(NamedTuple):
    """It holds no topic, id or credential."""

    system: str
    destination: str
    """Empty for RabbitMQ's default exchange, which each convention names in its own way."""
    host: str = ""
    port: int = 0
    exchange: str = ""
    queue: str = ""


def publishing(core: Core, broker: BrokerClient, target: Target) -> Site:
    """The site of a publish."""
    site = _on(core, broker)
    if site.system == "mqtt":
        return site._replace(destination=broker.name.removeprefix("$"))
    if broker.in_process:
        return site._replace(destination=core.runtime.name or "eventbus")
    if isinstance(target, ToQueue):
        name = "" if site.system == "rabbitmq" else target.queue.name
        return site._replace(destination=name, exchange="")
    exchange = target.name if isinstance(target, ToExchange) else site.exchange
    return site._replace(destination=exchange, exchange=exchange)


def consuming(core: Core, subscription: str, handle: Origin) -> Site:
    """The site of what a subscription gets by a channel."""
    name, spec = _origin(core, subscription, handle)
    broker = core.runtime.client(name)
    if broker is None or spec is None:
        return Site("eventbus", subscription)
    site = _on(core, broker)
    queue = f"{spec.name}.dead" if spec.dead else spec.name
    if site.system == "mqtt" or broker.in_process:
        keys = [] if spec.dead else [binding.key for binding in spec.bindings]
        if site.system == "mqtt":
            keys = [slashed(key, pattern=True) for key in keys]
        return site._replace(destination=",".join(keys) or queue, exchange="")
    exchange = site.exchange if spec.bindings and not spec.dead else ""
    if exchange and (named := spec.bindings[0].exchange) is not None:
        exchange = named.name
    queue = queue if spec.dedicated else ""
    return site._replace(destination=queue or TEMPORARY, exchange=exchange, queue=queue)


def _origin(core: Core, subscription: str, handle: Origin) -> tuple[str, QueueSpec | None]:
    """A retry from the store, or a replay from memory, counts where its event first came from."""
    control = core.subscriber.controls.get(subscription)
    spec = None if control is None else core.runtime.plan.subscriptions.get(control.key)
    for consumer in spec.consumers if spec else ():
        retry_store = consumer.retry_store
        kept = retry_store is not None and (retry_store.broker, retry_store.queue) == (
            handle.broker,
            handle.queue,
        )
        if kept or handle.queue is None:
            return consumer.broker, consumer.queue
    return handle.broker, handle.queue


def _on(core: Core, client: BrokerClient) -> Site:
    system, broker = (
        client.transport.features.system,
        core.runtime.brokers.settings.get(client.name),
    )
    if broker is None:
        return Site(system, "")
    endpoint = broker._endpoints[0]
    return Site(system, "", endpoint.host, endpoint.port, broker.exchange)


Attributes: TypeAlias = dict[str, Any]
Outline: TypeAlias = tuple[str, Attributes]
"""A span's name and attributes."""

ERROR_TYPE = "error.type"
ATTEMPT = "eventbus.attempt"
REDELIVERED = "eventbus.redelivered"
BATCH_COUNT = "messaging.batch.message_count"
LOST = ("channelClose", "channelError")
_SEND = {"messaging.operation": "send"}
_DELIVER = {"messaging.operation": "deliver"}


class Shape(ABC):
    """The spans and metrics of one site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.settles_all = site.system != "mqtt"
        """On MQTT, an event that is not persistent has QoS 0, and is never acknowledged."""
        self._rabbit = site.system == "rabbitmq"
        self._temporary = site.destination == TEMPORARY
        self._template = site.destination or "amq.default"
        self._server = _filled(
            {"messaging.system": site.system, "server.address": site.host, "server.port": site.port}
        )
        self.common_labels = frozenset(
            (*self._server.items(), ("messaging.destination.template", self._template))
        )

    def labels(self, operation: str, error: str | None, kind: str | None = None) -> Attributes:
        """The attributes of a metric point, which are the same under both conventions."""
        labels: Attributes = dict(sorted(self.common_labels))
        labels["messaging.operation.name"] = operation
        if kind is not None:
            labels["messaging.operation.type"] = kind
        if error is not None:
            labels[ERROR_TYPE] = error
        return labels

    @abstractmethod
    def about(self, message: Message, tag: int) -> Attributes:
        """What tells one message from another. The methods below take it as `about`."""

    @abstractmethod
    def publish(self, topic: str, about: Attributes) -> Outline:
        """A publish span."""

    @abstractmethod
    def deliver(self, topic: str, about: Attributes) -> Outline:
        """A deliver span. The caller may add to its attributes."""

    @abstractmethod
    def deliver_links(self, published: SpanContext, about: Attributes) -> list[Link]:
        """The links of a deliver span. `published` is invalid if no context came."""

    @abstractmethod
    def settle(self, kind: Kind, topic: str, about: Attributes) -> Outline:
        """A settle span; for several messages, with no topic and nothing in `about`."""

    @abstractmethod
    def settle_links(
        self, published: SpanContext, delivered: SpanContext, about: Attributes, several: bool
    ) -> list[Link]:
        """The links of a settle span for one of its messages."""

    @abstractmethod
    def is_error(self, kind: Kind) -> bool:
        """Whether a settle span of this kind has an error status."""


class LinkShape(Shape):
    """Spans carry what their site has in common, and links carry the message."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._name = site.destination or "<default>"
        self._base = {**self._server, "messaging.destination": self._name}
        if self._temporary:
            self._base["messaging.temp_destination"] = True
        self._publish = self._base | _SEND | {"messaging.destination_kind": "topic"}
        self._exchange = site.exchange if self._rabbit else ""
        self._topic = "messaging.rabbitmq.routing_key" if self._rabbit else "eventbus.topic"
        taking = {**self._base, "messaging.destination_kind": "queue"}
        self._deliver = f"{self._name} deliver", taking | _DELIVER
        self._settle = f"{self._name} settle", taking | {"messaging.operation": "settle"}

    def about(self, message: Message, tag: int) -> Attributes:
        about = {}
        if message.id:
            about["messaging.message_id"] = message.id
        if message.correlation_id:
            about["messaging.conversation_id"] = message.correlation_id
        if self._exchange:
            about["messaging.rabbitmq.exchange_name"] = self._exchange
        if message.topic:
            about[self._topic] = message.topic
        return about

    def publish(self, topic: str, about: Attributes) -> Outline:
        return f"{self._name} publish", self._publish | about

    def deliver(self, topic: str, about: Attributes) -> Outline:
        name, attributes = self._deliver
        return name, attributes.copy()

    def deliver_links(self, published: SpanContext, about: Attributes) -> list[Link]:
        return [Link(published, about | _SEND)]

    def settle(self, kind: Kind, topic: str, about: Attributes) -> Outline:
        name, attributes = self._settle
        return name, attributes.copy()

    def settle_links(
        self, published: SpanContext, delivered: SpanContext, about: Attributes, several: bool
    ) -> list[Link]:
        return [Link(published, _SEND), Link(delivered, about | _DELIVER)]

    def is_error(self, kind: Kind) -> bool:
        return kind not in ("ack", "ackAll")


class Semconv(Shape):
    """Semantic conventions 1.44.0, with the three names that 1.45.0 changes written both ways."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._suffix = "" if self._temporary else f" {self._template}"
        self._base = {
            **self._server,
            "messaging.system.name": site.system,
            "messaging.destination.template": self._template,
        }
        if self._temporary:
            self._base["messaging.destination.temporary"] = True

    def about(self, message: Message, tag: int) -> Attributes:
        about: Attributes = {
            "messaging.message.id": message.id,
            "messaging.message.conversation_id": message.correlation_id,
        }
        if self._rabbit:
            about["messaging.rabbitmq.destination.routing_key"] = message.topic
            about["rabbitmq.destination.routing_key"] = message.topic
            about["messaging.rabbitmq.message.delivery_tag"] = tag
            about["rabbitmq.message.delivery_tag"] = tag
        else:
            about["eventbus.topic"] = message.topic
        return _filled(about)

    def publish(self, topic: str, about: Attributes) -> Outline:
        return self._outline("publish", "send", topic, about)

    def deliver(self, topic: str, about: Attributes) -> Outline:
        return self._outline("process", "process", topic, about)

    def deliver_links(self, published: SpanContext, about: Attributes) -> list[Link]:
        return [Link(published)] if published.is_valid else []

    def settle(self, kind: Kind, topic: str, about: Attributes) -> Outline:
        return self._outline(kind, "settle", topic, about)

    def settle_links(
        self, published: SpanContext, delivered: SpanContext, about: Attributes, several: bool
    ) -> list[Link]:
        return [Link(published, about if several else None)] if published.is_valid else []

    def is_error(self, kind: Kind) -> bool:
        return kind in LOST

    def _outline(self, operation: str, kind: str, topic: str, about: Attributes) -> Outline:
        return operation + self._suffix, {
            **self._base,
            **about,
            "messaging.destination.name": self._destination(topic) or self._template,
            "messaging.operation.name": operation,
            "messaging.operation.type": kind,
        }

    def _destination(self, topic: str) -> str:
        site = self.site
        if self._rabbit:
            queue = "" if site.queue == topic else site.queue
            return ":".join(filter(None, (site.exchange, topic, queue)))
        if site.system == "mqtt" and topic:
            return slashed(topic)
        return site.queue or topic


SHAPES: dict[str, type[Shape]] = {"links": LinkShape, "semconv": Semconv}


def settlement(kind: Kind, requeue: bool) -> Attributes:
    """What a settle span adds under either convention."""
    attributes: Attributes = {"eventbus.settle.type": kind}
    if kind in ("nack", "nackAll", "reject"):
        attributes["eventbus.settle.requeue"] = requeue
    if kind in ("ackAll", "nackAll"):
        attributes["eventbus.settle.all_up_to"] = True
    return attributes


def _filled(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value}


NO_CONTEXT = Context()


def carrier_of(context: Context | None) -> dict[str, str]:
    """A context, or the current one, as headers."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, context)
    return carrier


def context_in(headers: PMap[str, Any]) -> Context:
    """The context that came with an event. Propagators take only text, under lower-case names."""
    if headers is EMPTY:
        return NO_CONTEXT
    carrier = {}
    for name, value in headers.iteritems():
        if isinstance(value, str):
            carrier[name.lower()] = value
        elif isinstance(value, bytes):
            carrier[name.lower()] = value.decode(errors="replace")
    try:
        return propagate.extract(carrier, NO_CONTEXT)
    except Exception:  # Anybody may have written these headers.
        return NO_CONTEXT

"""The MQTT transport: what it can promise, and which driver serves which connection."""

from collections.abc import Iterator

from actors.model import (
    EMPTY,
    Outgoing,
    QueueSpec,
    ToExchange,
    ToQueue,
    ToReply,
    ToTopic,
    TransportFeatures,
)
from actors.ports import AdminOperation, AdminResult, ConnectionDriver, DriverListener
from eventbus._broker import Broker, Endpoint
from eventbus._errors import ConfigError, EncodeError, raise_problems
from eventbus._topics import slashed
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt import _admin, _properties, _sessions, _topology
from eventbus.transports.mqtt._connection import (
    MqttClient,
    MqttContext,
    require_several_connections,
)
from eventbus.transports.mqtt._consumer import ConsumingDriver
from eventbus.transports.mqtt._driver import DeclaringDriver
from eventbus.transports.mqtt._packets import LARGEST_FIELD
from eventbus.transports.mqtt._publisher import PublishingDriver
from eventbus.transports.mqtt._rebinding import RebindingDriver
from eventbus.transports.mqtt._state import MqttState

_NO_EXCHANGES = "MQTT has no exchanges. Use a topic, or an AMQP broker."
_USE_5 = "Use mqtt_version='5'"


class MqttTransport:
    """Implements `Transport` for one MQTT broker."""

    features = TransportFeatures(
        "mqtt",
        requeue=False,
        ordered_acks=True,
        parking=False,
        prefers_store=True,
        counts=False,
        topic_filters=True,
        settles_all=False,
    )

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        if (will := broker._next_will()) and (size := len(will.body)) > LARGEST_FIELD:
            raise ConfigError(f"The will has {size} bytes, and MQTT allows {LARGEST_FIELD}.")
        self._state = MqttState(broker, bus_name)
        self.carries_properties = self._state.v5
        self._reserved = self._state.private.reserved

    def connection_name(self, spec: QueueSpec) -> str:
        if not spec.consume:
            return "declare"
        if spec.kind == "replies":
            return "replies"  # Metrics show this name, so it leaves out the reply token.
        suffix = "dead" if spec.dead else spec.member
        return f"{spec.kind}/{spec.name}/{suffix}".removesuffix("/0")

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        if spec is None:
            return PublishingDriver(self._state, listener)
        if not spec.consume:
            return DeclaringDriver(self._state, listener)
        kind = RebindingDriver if spec.rebinds else ConsumingDriver
        return kind(self._state, listener, spec, self.connection_name(spec))

    def crash_log(self) -> None:
        return None

    def perform(self, operation: AdminOperation) -> AdminResult:
        dialer = Dialer(self._state.broker)

        def reach(endpoint: Endpoint) -> MqttContext:
            context = MqttContext(self._state, dialer, endpoint)
            require_several_connections(context, subscribes=True)
            with MqttClient(context):
                return context

        # Hosts need not share sessions, so a failure halfway must not move on to the next.
        return _admin.perform(dialer.first(reach), operation)

    def lacks(self, spec: QueueSpec) -> bool:
        """Whether a group or a queue is certain not to exist. Blocks, and may raise a `Setback`."""
        state, dialer = self._state, Dialer(self._state.broker)
        return dialer.first(lambda where: _sessions.lacks(MqttContext(state, dialer, where), spec))

    def reply_address(self, token: str) -> str:
        return self._state.private.replies + _topology.word(token)

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        return list(self._queue_problems(spec))

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        v5, usual = self.carries_properties, _properties.is_usual(message)
        may_need_v5 = not v5 and (outgoing.mandatory or not usual)
        if may_need_v5 or type(target) is not ToTopic or message.topic.startswith(self._reserved):
            raise_problems(self._outgoing_problems(outgoing))
        if v5 and not usual:
            for name in _properties.RESERVED:
                if name in message.headers:
                    raise EncodeError(f"The header {name!r} is the bus's own. Choose another name.")
            _properties.write(message, message.topic)

    def _queue_problems(self, spec: QueueSpec) -> Iterator[str]:
        name = spec.name
        if any(binding.exchange is not None for binding in spec.bindings):
            yield _NO_EXCHANGES
        for binding in spec.bindings:
            yield from self._topic_problems(binding.key)
        if (spec.limit, spec.max_bytes, spec.overflow) != (None, None, None):
            yield (
                f"MQTT cannot set a limit or an overflow for {name!r}. Leave them out, and set "
                "the broker's own, such as Mosquitto's max_queued_messages."
            )
        if not spec.owned:
            yield f"On MQTT nobody else can own the queue {name!r}. Leave out declare=False."
        if spec.arguments:
            yield f"MQTT has no queue arguments. Leave them out of {name!r}."
        if self.carries_properties:
            return
        if spec.kind == "replies":
            yield f"MQTT 3.1.1 has no reply_to, which a request needs. {_USE_5}."
        if spec.dedicated and spec.member and not spec.dead:
            yield (
                f"MQTT 3.1.1 has no shared subscriptions, so {name!r} can have only one member. "
                f"{_USE_5}, or workers=."
            )

    def _outgoing_problems(self, outgoing: Outgoing) -> Iterator[str]:
        target, message = outgoing.target, outgoing.message
        if isinstance(target, ToExchange):
            yield _NO_EXCHANGES
        elif isinstance(target, ToTopic):
            yield from self._topic_problems(message.topic)
        elif isinstance(target, ToQueue):
            yield from self._queue_problems(target.queue)
        if message.retain and isinstance(target, ToQueue | ToReply):
            yield "Only a topic can retain an event. Leave out retain."
        if self.carries_properties:
            return
        in_body = " or codec='cloudevents'"
        for field, given, other in (
            ("headers", message.headers is not EMPTY, in_body),
            ("correlation_id", message.correlation_id is not None, in_body),
            ("priority", message.properties.priority is not None, in_body),
            ("type", message.properties.type is not None, in_body),
            ("key", message.properties.key is not None, in_body),
            ("reply_to", message.reply_to is not None, ""),
            ("ttl", message.expires is not None, ""),
            ("mandatory", outgoing.mandatory, ""),
        ):
            if given:
                yield f"MQTT 3.1.1 has no place for {field}. {_USE_5}{other}."

    def _topic_problems(self, topic: str) -> Iterator[str]:
        for start in dict.fromkeys(self._reserved):
            if f"{topic}.".startswith(f"{start}."):
                why = "" if start in _topology.DEFAULT.reserved else " by private_prefix"
                yield (
                    f"On MQTT, topics that start with {slashed(start)!r} are reserved{why}. "
                    "Choose another."
                )

"""The transport: what MQTT can promise, and which wire does what."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.ports import Delete, Features, ListDead
from actors.values import EMPTY, ToExchange, ToQueue, ToReply, ToTopic
from eventbus._errors import ConfigError, EncodeError, raise_problems
from eventbus.transports._dial import Dialer
from eventbus.transports.mqtt import _dead, _names, _properties
from eventbus.transports.mqtt._consumer import ConsumingWire
from eventbus.transports.mqtt._declarer import DeclaringWire
from eventbus.transports.mqtt._memory import Memory
from eventbus.transports.mqtt._packets import LARGEST_FIELD
from eventbus.transports.mqtt._publisher import PublishingWire
from eventbus.transports.mqtt._sessions import Sessions

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from actors.ports import Errand, Host, Wire
    from actors.values import Message, Outgoing, Source
    from eventbus._brokers._broker import Broker, Endpoint

_RESERVED = ("$eventbus", "$share", "eventbus-queue")
_NO_EXCHANGES = "MQTT has no exchanges. Use a topic, or an AMQP broker."
_USE_5 = "Use mqtt_version='5'"


class MqttAdapter:
    """See `Adapter`."""

    features = Features("mqtt", requeue=False, ordered_acks=True, parking=False, prefers_store=True)

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        if broker._will is not None and (size := len(broker._will.body)) > LARGEST_FIELD:
            raise ConfigError(f"The will has {size} bytes, and MQTT allows {LARGEST_FIELD}.")
        self._memory = Memory(broker, bus_name)
        self.carries_properties = self._memory.v5

    def lane(self, source: Source) -> str:
        if not source.consume:
            return "declare"
        if source.kind == "replies":
            return "replies"  # A lane names a connection in metrics, so it holds no token.
        place = "dead" if source.dead else source.member
        return f"{source.kind}/{source.name}/{place}".removesuffix("/0")

    def wire(self, host: Host, source: Source | None) -> Wire:
        if source is None:
            return PublishingWire(self._memory, host)
        if not source.consume:
            return DeclaringWire(self._memory, host)
        return ConsumingWire(self._memory, host, source, self.lane(source))

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        dialer = Dialer(self._memory.broker)

        def reach(endpoint: Endpoint) -> Sessions:
            # Hosts need not share sessions, so a failure halfway must not move on to the next.
            sessions = Sessions(self._memory, dialer, endpoint)
            with sessions.connect():
                return sessions

        sessions = dialer.first(reach)
        if isinstance(errand, Delete):
            try:
                sessions.delete(errand.source)
            finally:
                self._memory.inboxes.clear()
            return 0
        if isinstance(errand, ListDead):
            return _dead.list_dead(sessions, errand)
        return _dead.move_dead(sessions, errand)

    def lacks(self, source: Source) -> bool:
        """See `Sessions.lacks`. Blocks, and may raise a `Setback`."""
        dialer = Dialer(self._memory.broker)
        return dialer.first(lambda host: Sessions(self._memory, dialer, host).lacks(source))

    def reply_address(self, token: str) -> str:
        return _names.REPLIES + _names.word(token)

    def source_problems(self, source: Source) -> list[str]:
        return list(self._source_problems(source))

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        v5 = self.carries_properties
        usual = _properties.is_usual(message)
        if type(target) is not ToTopic or message.topic.startswith(_RESERVED):
            raise_problems((*self._target_problems(outgoing), *self._version_problems(outgoing)))
        elif not v5 and (outgoing.mandatory or not usual):
            raise_problems(self._version_problems(outgoing))
        if v5 and not usual:
            if name := next(
                (name for name in _properties.RESERVED if name in message.headers), None
            ):
                raise EncodeError(f"The header {name!r} is the bus's own. Choose another name.")
            _properties.write(message, message.topic)

    def _source_problems(self, source: Source) -> Iterator[str]:
        name = source.name
        if any(binding.exchange is not None for binding in source.bindings):
            yield _NO_EXCHANGES
        for binding in source.bindings:
            yield from _reserved(binding.key)
        if (source.limit, source.max_bytes, source.overflow) != (None, None, None):
            yield (
                f"MQTT cannot set a limit or an overflow for {name!r}. Leave them out, and set "
                "the broker's own, such as Mosquitto's max_queued_messages."
            )
        if not source.owned:
            yield f"On MQTT nobody else can own the queue {name!r}. Leave out declare=False."
        if source.arguments:
            yield f"MQTT has no queue arguments. Leave them out of {name!r}."
        if self.carries_properties:
            return
        if source.kind == "replies":
            yield f"MQTT 3.1.1 has no reply_to, which a request needs. {_USE_5}."
        if source.dedicated and source.member and not source.dead:
            yield (
                f"MQTT 3.1.1 has no shared subscriptions, so {name!r} can have only one member. "
                f"{_USE_5}, or workers=."
            )

    def _target_problems(self, outgoing: Outgoing) -> Iterator[str]:
        target, message = outgoing.target, outgoing.message
        if isinstance(target, ToExchange):
            yield _NO_EXCHANGES
        elif isinstance(target, ToTopic):
            yield from _reserved(message.topic)
        elif isinstance(target, ToQueue):
            yield from self._source_problems(target.source)
        if message.retain and isinstance(target, ToQueue | ToReply):
            yield "Only a topic can retain an event. Leave out retain."

    def _version_problems(self, outgoing: Outgoing) -> Iterator[str]:
        if self.carries_properties:
            return
        message = outgoing.message
        in_body = " or codec='cloudevents'"
        for field, given, other in (
            ("headers", message.headers is not EMPTY, in_body),
            ("correlation_id", message.correlation_id is not None, in_body),
            ("reply_to", message.reply_to is not None, ""),
            ("ttl", message.expires is not None, ""),
            ("mandatory", outgoing.mandatory, ""),
        ):
            if given:
                yield f"MQTT 3.1.1 has no place for {field}. {_USE_5}{other}."


def _reserved(topic: str) -> Iterator[str]:
    if (first := topic.partition(".")[0]) in _RESERVED:
        yield f"On MQTT, topics that start with the word {first!r} are reserved. Choose another."

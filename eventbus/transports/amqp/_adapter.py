"""One RabbitMQ broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from actors.ports import Outage, Refusal, TransportFeatures
from actors.values import EMPTY, ToExchange, ToQueue, ToReply, ToTopic
from eventbus._brokers._secret import reveal
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus.transports._amqp_limits import FRAME_SIZE, check_sendable
from eventbus.transports._dial import Dialer
from eventbus.transports.amqp import _admin, _headers, _properties, _tables
from eventbus.transports.amqp._definitions import definitions
from eventbus.transports.amqp._driver import AmqpDriver
from eventbus.transports.amqp._session import AmqpSession, connect
from eventbus.transports.amqp._topology import LONGEST_NAME, Topology

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from actors.ports import AdminOperation, ConnectionDriver, DriverListener
    from actors.values import Message, Outgoing, QueueSpec, Target
    from eventbus._brokers._broker import Broker

_ROOM_FOR_RESERVED = 2048  # In a header frame, for what a retry adds.
_SURELY_SHORT = 63  # Characters that take at most 255 bytes.


class AmqpAdapter:
    """See `Adapter`."""

    features = TransportFeatures("rabbitmq")
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._topology = Topology(broker, bus_name)
        self._max_size = broker.max_size
        self._frame_size = min(broker.max_frame_size or FRAME_SIZE, FRAME_SIZE)

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        role = "publish" if spec is None else "consume"
        return AmqpDriver(self._broker, self._topology, f"{self._name} ({role})", listener)

    def perform(self, operation: AdminOperation) -> Sequence[Message] | int:
        link = connect(self._broker, Dialer(self._broker), f"{self._name} (errand)", _give_up)
        session = AmqpSession(link, self._topology)
        try:
            return _admin.perform(session, operation)
        finally:
            session.close(graceful=True)

    def reply_address(self, token: str) -> str:
        return f"{self._topology.prefix}replies.{token}"

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        return list(self._problems(spec))

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if type(target) is not ToTopic or len(message.topic) > _SURELY_SHORT:
            self._check_route(target, message.topic)
        # The bus's own limit on headers is well within a frame of the usual size.
        if message.headers is not EMPTY and self._frame_size < FRAME_SIZE:
            self._check_headers(message)

    def definitions(
        self, specs: Sequence[QueueSpec], published: Sequence[tuple[Target, str]], requests: bool
    ) -> dict[str, Any]:
        """What `bus.topology()` returns, given what the bus takes and has sent so far."""
        endpoint = self._broker._endpoints[0]
        # Only the user name is read: the password need not be at hand where this is drawn up.
        user = self._broker._logins[0][0] or "guest"
        try:
            user = reveal(user, "username")
        except Refusal as refusal:
            raise ConfigError(str(refusal)) from None
        vhost = endpoint.path or "/"
        return definitions(self._topology, vhost, user, specs, published, requests=requests)

    def _problems(self, spec: QueueSpec) -> Iterator[str]:
        if spec.overflow == "block":
            yield (
                'overflow="block" works only in this process: RabbitMQ cannot hold up publishers '
                'for one queue. Use "drop_oldest" or "dead_letter".'
            )
        if spec.dedicated:
            most = LONGEST_NAME if spec.owned else 255
            if len(spec.name.encode()) > most:
                yield f"The name {spec.name[:20]!r}... is over {most} bytes. Shorten it."
            if spec.owned and spec.name.startswith("amq."):
                yield f"RabbitMQ keeps names like {spec.name!r} for itself. Leave out 'amq.'."
        for key, exchange, _ in spec.bindings:
            for text in (key, exchange.name if exchange else ""):
                if len(text.encode()) > 255:
                    yield f"{text[:20]!r}... is over the 255 bytes that AMQP allows. Shorten it."
        for table in (spec.arguments, *(binding.match for binding in spec.bindings)):
            try:
                size = len(_tables.encode(table))
            except ValueError as error:
                yield f"The argument {error}."
            else:
                if size > self._frame_size - _ROOM_FOR_RESERVED:
                    yield f"Arguments of {size} bytes do not fit in a frame. Give fewer."

    def _check_route(self, target: Target, topic: str) -> None:
        if isinstance(target, ToQueue):
            raise_problems(self._problems(target.queue))
        elif isinstance(target, ToTopic | ToExchange | ToReply):
            for text in self._topology.route(target, topic):
                if len(text.encode()) > 255:
                    raise ConfigError(
                        f"The topic or address {text[:20]!r}... is over the 255 bytes that AMQP "
                        "allows. Shorten it."
                    )

    def _check_headers(self, message: Message) -> None:
        headers = _headers.outbound(message, message.topic, copy=False)
        try:
            size = len(_properties.encode(message, headers, None))
        except ValueError as error:
            raise EncodeError(f"The header {error}.") from None
        if size > (most := self._frame_size - _ROOM_FOR_RESERVED):
            raise TooLarge(
                f"The headers take {size} bytes, and max_frame_size leaves room for {most}. "
                "Raise it, or move data into the body."
            )


def _give_up(why: str | None) -> None:
    if why:
        raise Outage(why)

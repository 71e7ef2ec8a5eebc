"""One RabbitMQ broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from actors.ports import Features, Outage, Refusal
from actors.values import EMPTY, ToExchange, ToQueue, ToReply, ToTopic
from eventbus._brokers._secret import reveal
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus.transports._amqp_limits import FRAME_SIZE, check_sendable
from eventbus.transports._dial import Dialer
from eventbus.transports.amqp import _errands, _headers, _properties, _tables
from eventbus.transports.amqp._definitions import definitions
from eventbus.transports.amqp._session import Session, connect
from eventbus.transports.amqp._topology import LONGEST_NAME, Topology
from eventbus.transports.amqp._wire import AmqpWire

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from actors.ports import Errand, Host, Wire
    from actors.values import Message, Outgoing, Source, Target
    from eventbus._brokers._broker import Broker

_ROOM_FOR_MARKS = 2048  # In a header frame, for what a retry adds.
_SURELY_SHORT = 63  # Characters that take at most 255 bytes.


class AmqpAdapter:
    """See `Adapter`."""

    features = Features("rabbitmq")
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._topology = Topology(broker, bus_name)
        self._max_size = broker.max_size
        self._frame_size = min(broker.max_frame_size or FRAME_SIZE, FRAME_SIZE)

    def lane(self, source: Source) -> str:
        return ""

    def wire(self, host: Host, source: Source | None) -> Wire:
        role = "publish" if source is None else "consume"
        return AmqpWire(self._broker, self._topology, f"{self._name} ({role})", host)

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        link = connect(self._broker, Dialer(self._broker), f"{self._name} (errand)", _give_up)
        session = Session(link, self._topology)
        try:
            return _errands.perform(session, errand)
        finally:
            session.close(graceful=True)

    def reply_address(self, token: str) -> str:
        return f"{self._topology.prefix}replies.{token}"

    def source_problems(self, source: Source) -> list[str]:
        return list(self._problems(source))

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if type(target) is not ToTopic or len(message.topic) > _SURELY_SHORT:
            self._check_route(target, message.topic)
        # The bus's own limit on headers is well within a frame of the usual size.
        if message.headers is not EMPTY and self._frame_size < FRAME_SIZE:
            self._check_headers(message)

    def definitions(
        self, sources: Sequence[Source], published: Sequence[tuple[Target, str]], requests: bool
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
        return definitions(self._topology, vhost, user, sources, published, requests=requests)

    def _problems(self, source: Source) -> Iterator[str]:
        if source.overflow == "block":
            yield (
                'overflow="block" works only in this process: RabbitMQ cannot hold up publishers '
                'for one queue. Use "drop_oldest" or "dead_letter".'
            )
        if source.dedicated:
            most = LONGEST_NAME if source.owned else 255
            if len(source.name.encode()) > most:
                yield f"The name {source.name[:20]!r}... is over {most} bytes. Shorten it."
            if source.owned and source.name.startswith("amq."):
                yield f"RabbitMQ keeps names like {source.name!r} for itself. Leave out 'amq.'."
        for key, exchange, _ in source.bindings:
            for text in (key, exchange.name if exchange else ""):
                if len(text.encode()) > 255:
                    yield f"{text[:20]!r}... is over the 255 bytes that AMQP allows. Shorten it."
        for table in (source.arguments, *(binding.match for binding in source.bindings)):
            try:
                size = len(_tables.encode(table))
            except ValueError as error:
                yield f"The argument {error}."
            else:
                if size > self._frame_size - _ROOM_FOR_MARKS:
                    yield f"Arguments of {size} bytes do not fit in a frame. Give fewer."

    def _check_route(self, target: Target, topic: str) -> None:
        if isinstance(target, ToQueue):
            raise_problems(self._problems(target.source))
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
        if size > (most := self._frame_size - _ROOM_FOR_MARKS):
            raise TooLarge(
                f"The headers take {size} bytes, and max_frame_size leaves room for {most}. "
                "Raise it, or move data into the body."
            )


def _give_up(why: str | None) -> None:
    if why:
        raise Outage(why)

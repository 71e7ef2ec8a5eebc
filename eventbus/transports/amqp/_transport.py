"""Implements the transport ports for one RabbitMQ broker."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from actors.messages import ChannelHandle
from actors.model import (
    EMPTY,
    Message,
    Outgoing,
    QueueSpec,
    Target,
    ToQueue,
    ToTopic,
    TransportFeatures,
)
from actors.ports import AdminOperation, ConnectionDriver, DriverListener, Poisoned, Refusal, Wait
from actors.supervision import Setback
from eventbus._broker import Broker
from eventbus._credentials import reveal
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus.transports._amqp_common import (
    CLOSE_TIMEOUT,
    FRAME_SIZE,
    AmqpDriverBase,
    check_sendable,
)
from eventbus.transports.amqp import _admin, _codec, _frames, _kombu
from eventbus.transports.amqp._connection import AmqpConnection, AmqpSession, ConnectionClosed
from eventbus.transports.amqp._consumer import AmqpConsumer, TopologyWatcher, consumer_class
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._topology import LONGEST_NAME, Definitions, QueueTarget, Topology

_ROOM_FOR_RESERVED = 2048  # In a header frame, for what a retry adds.
_SURELY_SHORT = 63  # Characters that take at most 255 bytes.
_CONTENT_ERRORS = (501, 502, 505, 541)  # Frame, syntax, unexpected frame and internal errors.
_NOT_ALLOWED = 530


class AmqpTransport:
    """The `Transport` for AMQP 0-9-1. Its checks run on the caller's thread."""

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
        return _admin.perform(self._broker, self._topology, f"{self._name} (errand)", operation)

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
        # Only the user name is read: the password need not be at hand where this is drawn up.
        user = self._broker._logins[0][0] or "guest"
        try:
            user = reveal(user, "username")
        except Refusal as refusal:
            raise ConfigError(str(refusal)) from None
        definitions = Definitions(self._topology)
        for spec in specs:
            definitions.add_consumer(spec)
        for target, topic in published:
            definitions.add_publish(target, topic)
        if requests:
            definitions.add_consumer(QueueSpec("replies", ""))
        return definitions.export(self._broker._endpoints[0].path or "/", user)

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
                size = len(_frames.encode_table(table))
            except ValueError as error:
                yield f"The argument {error}."
            else:
                if size > self._frame_size - _ROOM_FOR_RESERVED:
                    yield f"Arguments of {size} bytes do not fit in a frame. Give fewer."

    def _check_route(self, target: Target, topic: str) -> None:
        if isinstance(target, ToQueue):
            raise_problems(self._problems(target.queue))
        elif not isinstance(target, QueueTarget):
            for text in self._topology.route(target, topic):
                if len(text.encode()) > 255:
                    raise ConfigError(
                        f"The topic or address {text[:20]!r}... is over the 255 bytes that AMQP "
                        "allows. Shorten it."
                    )

    def _check_headers(self, message: Message) -> None:
        headers = _codec.outbound(message, message.topic, copy=False)
        try:
            size = len(_frames.encode_properties(message, headers, None))
        except ValueError as error:
            raise EncodeError(f"The header {error}.") from None
        if size > (most := self._frame_size - _ROOM_FOR_RESERVED):
            raise TooLarge(
                f"The headers take {size} bytes, and max_frame_size leaves room for {most}. "
                "Raise it, or move data into the body."
            )


class AmqpDriver(AmqpDriverBase):
    """The `ConnectionDriver` for AMQP 0-9-1."""

    _session: AmqpSession
    _watcher: TopologyWatcher
    _publishers: dict[ChannelHandle, AmqpPublisher]
    _consumers: dict[ChannelHandle, AmqpConsumer]

    def __init__(
        self, broker: Broker, topology: Topology, name: str, listener: DriverListener
    ) -> None:
        super().__init__(broker, name, listener)
        self._topology = topology

    def connect(self) -> str:
        login = _kombu.connect(self._broker, self._dialer, self._name)
        connection = AmqpConnection(login, self._listener.set_blocked)
        self._session = AmqpSession(connection, self._topology, self._forget)
        self._watcher = TopologyWatcher(self._session, self._consumers.values())
        self._socket = login.sock
        return login.label

    def turn(self) -> Wait:
        try:
            return self._session.turn()
        except ConnectionClosed as closed:
            code = closed.reason.code
            if code in _CONTENT_ERRORS and any(p.in_flight for p in self._publishers.values()):
                raise Poisoned(str(closed)) from None
            if code == _NOT_ALLOWED:
                raise Refusal(str(closed)) from None
            raise

    def open(self, handle: ChannelHandle) -> None:
        if (spec := handle.queue) is None:
            self._publishers[handle] = AmqpPublisher(self._session, handle)
            self._publishers[handle].open()
        else:
            kind = consumer_class(self._topology, spec)
            consumer = self._consumers[handle] = kind(self._session, handle, spec)
            self._watcher.add(consumer)
            consumer.open()

    def disconnect(self, *, graceful: bool) -> None:
        if self._socket:
            self._socket = None
            with contextlib.closing(self._session.connection), contextlib.suppress(Setback):
                if graceful:
                    self._close_gracefully(time.monotonic() + CLOSE_TIMEOUT)

    def _close_gracefully(self, deadline: float) -> None:
        connection = self._session.connection
        # A reply queue must be deleted. Other private queues are exclusive, and go by themselves.
        for handle, consumer in list(self._consumers.items()):
            if consumer.spec.kind == "replies":
                consumer.close()
                connection.run_until(lambda: handle not in self._consumers, deadline)  # noqa: B023
        connection.close_gracefully(deadline)

    def _forget(self, handle: ChannelHandle) -> None:
        self._publishers.pop(handle, None)
        if consumer := self._consumers.pop(handle, None):
            self._watcher.remove(consumer)

"""One RabbitMQ broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from actors.model import EMPTY, ToExchange, ToQueue, ToReply, ToTopic
from actors.ports import Outage, Poisoned, Refusal, TransportFeatures
from eventbus._credentials import reveal
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus.transports._amqp_common import FRAME_SIZE, check_sendable
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _admin, _codec, _frames
from eventbus.transports.amqp._connection import ClosedByBroker
from eventbus.transports.amqp._consumer import consumer_for
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._session import AmqpSession, connect
from eventbus.transports.amqp._topology import LONGEST_NAME, Topology, definitions, retry_name

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.messages import Acks
    from actors.model import Message, Outgoing, QueueSpec, Target
    from actors.ports import AdminOperation, ChannelHandle, ConnectionDriver, DriverListener, Wait
    from eventbus._broker import Broker
    from eventbus.transports.amqp._consumer import AmqpConsumer
    from eventbus.transports.amqp._session import AdminResult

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
        connection = connect(
            self._broker, Dialer(self._broker), f"{self._name} (errand)", _raise_if_blocked
        )
        session = AmqpSession(connection, self._topology)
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
                size = len(_frames.encode_table(table))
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


def _raise_if_blocked(why: str | None) -> None:
    if why:
        raise Outage(why)


_CONTENT_ERRORS = (501, 502, 505, 541)  # Frame, syntax, unexpected frame and internal errors.
_NOT_ALLOWED = 530
_RETRY_POLL = 0.05


class AmqpDriver:
    """See `ConnectionDriver`."""

    _session: AmqpSession

    def __init__(
        self, broker: Broker, topology: Topology, name: str, listener: DriverListener
    ) -> None:
        self._broker, self._topology, self._name, self._listener = broker, topology, name, listener
        self._dialer = Dialer(broker)
        self._connected = False

    def connect(self) -> str:
        connection = connect(self._broker, self._dialer, self._name, self._listener.hindered)
        self._session = AmqpSession(connection, self._topology)
        self._connected = True
        return connection.login.label

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._session.connection.login.sock.fileno() if self._connected else None

    def turn(self) -> Wait:
        session = self._session
        try:
            return session.turn()
        except ClosedByBroker as closed:
            code = closed.reason.code
            if code in _CONTENT_ERRORS and any(p.in_flight for p in session.publishers.values()):
                raise Poisoned(str(closed)) from None
            if code == _NOT_ALLOWED:
                raise Refusal(str(closed)) from None
            raise

    def open(self, handle: ChannelHandle) -> None:
        session = self._session
        if handle.queue is None:
            publisher = session.publishers[handle] = AmqpPublisher(session, handle)
            publisher.open()
        else:
            consumer = session.consumers[handle] = consumer_for(session, handle, handle.queue)
            session.watch.add(consumer)
            consumer.open()

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._session.publishers.get(handle):
            publisher.publish(first, batch)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if consumer := self._session.consumers.get(handle):
            consumer.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consumer := self._session.consumers.get(handle):
            consumer.resize(window)

    def close(self, handle: ChannelHandle) -> None:
        if part := self._session.consumers.get(handle) or self._session.publishers.get(handle):
            part.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        _BacklogProbe(self._session, answer).start()

    def disconnect(self, *, graceful: bool) -> None:
        if self._connected:
            self._connected = False
            self._session.close(graceful=graceful)


class _BacklogProbe:
    """Counts each source's retries before its events, the way that they move."""

    def __init__(self, session: AmqpSession, answer: Callable[[float | None], None]) -> None:
        self._session = session
        self._answer = answer
        self._unanswered = 1
        self._dues: list[float] = []

    def start(self) -> None:
        for consumer in list(self._session.consumers.values()):
            spec = consumer.spec
            if not (spec.consume and consumer.is_open):
                continue
            self._unanswered += 1
            parks = spec.dedicated and spec.owned and not spec.dead
            names = {retry_name(spec.name, step) for step in spec.delays if parks}
            calls = [_frames.find_queue(name)._replace(tolerates="NOT_FOUND") for name in names]
            self._session.admin.ask(calls, partial(self._on_retries, consumer))
        self._on_answer()

    def _on_retries(self, consumer: AmqpConsumer, answer: AdminResult) -> None:
        parked = 0 if isinstance(answer, CloseReason) else _frames.ready_count(answer)
        consumer.count(partial(self._on_count, consumer, parked))

    def _on_count(self, consumer: AmqpConsumer, parked: int, ready: int) -> None:
        if not consumer.window and (ready or parked):
            self._dues.append(math.inf)
        elif ready or parked:
            self._dues.append(0 if ready else time.monotonic() + _RETRY_POLL)
        self._on_answer()

    def _on_answer(self) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self._answer(min(self._dues, default=None))

"""One AMQP 1.0 broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

import proton

from actors.model import ToQueue
from actors.ports import Delete, Poisoned, TransportFeatures
from eventbus._errors import ConfigError, raise_problems
from eventbus.transports._amqp_common import LARGEST_BODY, check_sendable
from eventbus.transports._network import Dialer
from eventbus.transports.amqp1._connection import LinkDispatcher, log_in
from eventbus.transports.amqp1._consumer import Amqp1Consumer
from eventbus.transports.amqp1._publisher import Amqp1Publisher
from eventbus.transports.amqp1._topology import ReplyNodes

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.model import Message, Outgoing, QueueSpec
    from actors.ports import AdminOperation, ChannelHandle, ConnectionDriver, DriverListener, Wait
    from actors.supervision import Setback
    from eventbus._broker import Broker


class Amqp1Adapter:
    """See `Adapter`."""

    features = TransportFeatures("amqp", parking=False, dead_letters=False, prefers_store=True)
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._max_size = broker.max_size
        self._replies = ReplyNodes({}, {})

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        role = "publish" if spec is None else "consume"
        return Amqp1Driver(self._broker, self._replies, f"{self._name} ({role})", listener)

    def perform(self, operation: AdminOperation) -> Sequence[Message] | int:
        name = operation.queue.name
        if isinstance(operation, Delete):
            raise ConfigError(f"AMQP 1.0 cannot delete {name!r}. Remove it on the broker.")
        raise ConfigError(
            f"Over AMQP 1.0 the dead letters of {name!r} are rejected to the broker. To keep "
            "them in the bus, give it a store."
        )

    def reply_address(self, token: str) -> str:
        """A stand-in: each request goes out with the name that the broker has given the node."""
        name = f"eventbus.replies.{token}"
        self._replies.addresses.setdefault(name, "")
        return name

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        asked = {
            "limit": spec.limit,
            "max_bytes": spec.max_bytes,
            "arguments": spec.arguments,
        }
        return [
            f"AMQP 1.0 declares nothing, so {spec.name!r} cannot be given {option}. Leave that "
            "out, and set it on the broker."
            for option, value in asked.items()
            if value
        ]

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if isinstance(target, ToQueue):
            raise_problems(self.queue_problems(target.queue))


_LEAVE_WITHIN = 1.0
_OVER_CONTENT = ("amqp:decode-error", "amqp:link:message-size-exceeded")


class Amqp1Driver:
    """See `ConnectionDriver`."""

    _dispatcher: LinkDispatcher

    def __init__(
        self, broker: Broker, replies: ReplyNodes, name: str, listener: DriverListener
    ) -> None:
        self._broker, self._replies, self._name, self._listener = broker, replies, name, listener
        self._dialer = Dialer(broker)
        self._connected = False
        self._consumers: dict[ChannelHandle, Amqp1Consumer] = {}
        self._publishers: dict[ChannelHandle, Amqp1Publisher] = {}

    def connect(self) -> str:
        dialer = self._dialer
        peer = dialer.first(lambda endpoint: log_in(self._broker, dialer, endpoint, self._name))
        self._dispatcher = LinkDispatcher(peer, max(self._broker.max_size, LARGEST_BODY))
        self._connected = True
        return peer.label

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._dispatcher.peer.sock.fileno() if self._connected else None

    def turn(self) -> Wait:
        dispatcher, peer = self._dispatcher, self._dispatcher.peer
        peer.read()
        dispatcher.dispatch()
        for publisher in self._publishers.values():
            publisher.pump()
        peer.write()
        if peer.ended:
            dispatcher.dispatch()
            raise self._setback()
        dues = [dispatcher.due, *(publisher.due() for publisher in self._publishers.values())]
        return peer.wait(min((due for due in dues if due is not None), default=None))

    def open(self, handle: ChannelHandle) -> None:
        dispatcher, broker, replies = self._dispatcher, self._broker, self._replies
        if handle.queue is None:
            publisher = Amqp1Publisher(dispatcher, handle, broker, replies, self._listener.hindered)
            self._publishers[handle] = publisher
            publisher.open()
        else:
            consumer = Amqp1Consumer(
                dispatcher, handle, broker.exchange, replies, self._consumers.pop
            )
            self._consumers[handle] = consumer
            consumer.open()

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._publishers.get(handle):
            publisher.publish(first, batch)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if consumer := self._consumers.get(handle):
            consumer.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consumer := self._consumers.get(handle):
            consumer.resize(window)

    def close(self, handle: ChannelHandle) -> None:
        if publisher := self._publishers.pop(handle, None):
            publisher.pump()
            publisher.close()
        elif consumer := self._consumers.get(handle):
            consumer.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        # Not every broker answers a drain, but each answers the start of a session.
        if not self._dispatcher.rabbit:
            self._dispatcher.echo(lambda: answer(None))
            return
        if not (intakes := list(self._consumers.values())):
            answer(None)
        found: list[bool] = []

        def swept(brought: bool) -> None:
            found.append(brought)
            if len(found) == len(intakes):
                answer(0.0 if any(found) else None)

        for consumer in intakes:
            consumer.sweep(swept)

    def disconnect(self, *, graceful: bool) -> None:
        if not self._connected:
            return
        self._connected = False
        if graceful:
            with contextlib.suppress(proton.ProtonException, OSError):
                self._leave(time.monotonic() + _LEAVE_WITHIN)
        for parts in (self._consumers, self._publishers):
            for part in parts.values():
                part.clear()
            parts.clear()
        self._dispatcher.clear()
        self._dispatcher.peer.close()

    def _leave(self, deadline: float) -> None:
        dispatcher, peer = self._dispatcher, self._dispatcher.peer

        def is_quiet() -> bool:
            dispatcher.dispatch()
            return dispatcher.is_quiet

        for publisher in self._publishers.values():
            publisher.pump()
        dispatcher.end_sessions()
        peer.persist(is_quiet, deadline)
        peer.connection.close()
        peer.persist(lambda: peer.ended, deadline)

    def _setback(self) -> Setback:
        peer = self._dispatcher.peer
        condition = peer.connection.remote_condition
        if self._publishers and condition is not None and condition.name in _OVER_CONTENT:
            return Poisoned(str(peer.outage()))
        return peer.outage()

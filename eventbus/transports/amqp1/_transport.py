"""The AMQP 1.0 transport, and the driver of each of its connections."""

import contextlib
from collections.abc import Callable
from functools import partial

import proton

from actors.messages import ChannelHandle
from actors.model import Outgoing, QueueSpec, ToQueue, TransportFeatures
from actors.ports import (
    AdminOperation,
    AdminResult,
    ConnectionDriver,
    CountDelayed,
    Delete,
    DriverListener,
    Inspect,
    Poisoned,
    Unbind,
    Wait,
)
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus._errors import ConfigError, raise_problems
from eventbus.transports._amqp_common import CLOSE_TIMEOUT, AmqpDriverBase, check_sendable
from eventbus.transports.amqp1 import _admin
from eventbus.transports.amqp1._connection import Amqp1Connection, log_in
from eventbus.transports.amqp1._consumer import Amqp1Consumer
from eventbus.transports.amqp1._publisher import Amqp1Publisher
from eventbus.transports.amqp1._rebinding import RebindingConsumer
from eventbus.transports.amqp1._topology import ReplyNodes

_CONTENT_ERRORS = ("amqp:decode-error", "amqp:link:message-size-exceeded")


class Amqp1Transport:
    """The `Transport` for one AMQP 1.0 broker, on which it can declare and delete nothing."""

    features = TransportFeatures("amqp", parking=False, dead_letters=False, prefers_store=True)
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._replies: ReplyNodes = {}

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        role = "publish" if spec is None else "consume"
        return Amqp1Driver(self._broker, self._replies, f"{self._name} ({role})", listener)

    def lacks(self, spec: QueueSpec) -> bool:
        return False

    def crash_log(self) -> None:
        return None

    def perform(self, operation: AdminOperation) -> AdminResult:
        assert not isinstance(operation, CountDelayed)
        if isinstance(operation, Inspect):
            return _admin.inspect(self._broker, f"{self._name} (admin)", operation)
        name = operation.queue.name
        if isinstance(operation, Unbind):
            raise ConfigError(f"AMQP 1.0 cannot unbind {name!r}. Remove its binding on the broker.")
        if isinstance(operation, Delete):
            raise ConfigError(
                f"AMQP 1.0 cannot delete {name!r}. Remove it on the broker, which loses every "
                "event that waits in it."
            )
        raise ConfigError(
            f"Over AMQP 1.0 the dead letters of {name!r} are rejected to the broker. To keep "
            "them in the bus, give it a store."
        )

    def reply_address(self, token: str) -> str:
        """Return a placeholder, which the publisher replaces with the broker's name for a node."""
        name = f"eventbus.replies.{token}"
        self._replies.setdefault(name, "")
        return name

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        return [
            f"AMQP 1.0 declares nothing, so {spec.name!r} cannot be given {option}. Leave that "
            "out, and set it on the broker."
            for option in ("limit", "max_bytes", "arguments")
            if getattr(spec, option)
        ]

    def check(self, outgoing: Outgoing) -> None:
        check_sendable(outgoing.message, self._broker.max_size)
        if isinstance(outgoing.target, ToQueue):
            raise_problems(self.queue_problems(outgoing.target.queue))


class Amqp1Driver(AmqpDriverBase):
    """The `ConnectionDriver` for AMQP 1.0."""

    _connection: Amqp1Connection
    _publishers: dict[ChannelHandle, Amqp1Publisher]
    _consumers: dict[ChannelHandle, Amqp1Consumer]

    def __init__(
        self, broker: Broker, replies: ReplyNodes, name: str, listener: DriverListener
    ) -> None:
        super().__init__(broker, name, listener)
        self._replies = replies
        self._ticking: set[Amqp1Consumer] = set()
        """The consumers that are opening, or may hold more than their windows."""

    def connect(self) -> str:
        attempt = partial(log_in, self._broker, self._dialer, self._name)
        self._connection = self._dialer.first(attempt)
        self._socket = self._connection.stream.sock
        return self._connection.endpoint.label

    def turn(self) -> Wait:
        connection, publishers = self._connection, self._publishers.values()
        connection.read()
        connection.dispatch()
        for publisher in publishers:
            publisher.send_backlog()
        dues = [self._tick(consumer) for consumer in tuple(self._ticking)]
        connection.write()
        if connection.ended:
            connection.dispatch()
            if publishers and connection.close_error.name in _CONTENT_ERRORS:
                raise Poisoned(str(connection.outage()))
            raise connection.outage()
        dues += [publisher.due() for publisher in publishers]
        return connection.wait([connection.begin_deadline(), *dues])

    def open(self, handle: ChannelHandle) -> None:
        connection, replies = self._connection, self._replies
        if handle.queue is None:
            self._publishers[handle] = Amqp1Publisher(connection, handle, replies, self._listener)
            self._publishers[handle].open()
        else:
            kind = RebindingConsumer if handle.queue.rebinds else Amqp1Consumer
            consumer = kind(connection, handle, replies, self._consumers.pop)
            self._consumers[handle] = consumer
            self._ticking.add(consumer)
            consumer.open()

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consumer := self._consumers.get(handle):
            consumer.resize(window)
            self._ticking.add(consumer)

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if publisher := self._publishers.pop(handle, None):
            publisher.send_backlog()
            publisher.close()
        else:
            super().close(handle)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        if self._connection.rabbit:
            super().probe(answer)
        else:  # Not every broker answers a drain, but each answers the start of a session.
            self._connection.round_trip(lambda: answer(None))

    def disconnect(self, *, graceful: bool) -> None:
        if not self._socket:
            return
        self._socket = None
        if graceful:
            deadline = monotonic() + CLOSE_TIMEOUT
            with contextlib.suppress(proton.ProtonException, OSError):
                for publisher in self._publishers.values():
                    publisher.send_backlog()
                self._connection.close(deadline)
        for channels in (self._consumers, self._publishers):
            for channel in channels.values():
                channel.release()
            channels.clear()
        self._connection.release()

    def _tick(self, consumer: Amqp1Consumer) -> float | None:
        if (due := consumer.tick()) is None:
            self._ticking.remove(consumer)
        return due

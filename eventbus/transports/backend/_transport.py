"""The adapter that makes a `Transport` of a `Backend`, and the driver of each connection."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence

from actors.messages import Acks, ChannelHandle
from actors.model import (
    Delayed,
    Outgoing,
    QueueSpec,
    ToDead,
    ToExchange,
    ToQueue,
    ToReply,
    ToRetry,
    TransportFeatures,
)
from actors.ports import (
    AdminOperation,
    AdminResult,
    ConnectionDriver,
    CrashLog,
    DriverListener,
    Poisoned,
    Wait,
)
from actors.promise import Failure
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus._topics import UNFIT
from eventbus.transports.backend import Backend, BackendEvent, _codec
from eventbus.transports.backend._admin import BackendAdmin
from eventbus.transports.backend._connection import BackendConnection
from eventbus.transports.backend._consumer import BackendConsumer

_UNROUTABLE = Failure("unroutable", "No group or subscription listens to its topic.")
_CLOSE_TIMEOUT = 1.0
_ADMIN_TIMEOUT = 280.0
_WAKE_WITHIN = 60.0
"""An event that is due later than this is left for polling to find."""


class BackendTransport:
    """The `Transport` for one broker whose protocol is a `Backend`."""

    carries_properties = True

    def __init__(self, broker: Broker, kind: type[Backend]) -> None:
        self.features = TransportFeatures(broker._scheme)
        self.broker = broker
        self.names = _codec.QueueNames()
        self.consuming_driver: BackendDriver | None = None
        self.publishing_driver: BackendDriver | None = None
        """The drivers that connected last, which other threads wake."""
        self._kind = kind

    @property
    def timeout(self) -> float:
        """How long one call of a backend may take."""
        return 3.0 * self.broker.heartbeat or 86_400.0

    def backend(self, *, listens: bool) -> Backend:
        """A new, unconnected backend. If it `listens`, it is notified of new events."""
        return self._kind(self.broker._url(self.broker._endpoints[0]))

    def label_of(self, backend: Backend) -> str:
        """The URL that a backend has connected to, with no secret."""
        return self.broker._label

    def expect(self, delay: float = 0.0) -> None:
        """From any thread: this process has sent events, which can be fetched after a delay."""
        if (driver := self.consuming_driver) is not None and delay < _WAKE_WITHIN:
            driver.expect(monotonic() + delay)

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        return BackendDriver(self, listener, consumes=spec is not None)

    def lacks(self, spec: QueueSpec) -> bool:
        return False

    def crash_log(self) -> CrashLog | None:
        return None

    def reply_address(self, token: str) -> str:
        return f"replies.{token}"

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        lacks = {
            "exchanges. Use a topic or a Queue": any(one.exchange for one in spec.bindings),
            "queues that belong to others. Leave out declare=False": not spec.owned,
            "arguments for a queue. Leave them out": spec.arguments,
            "limits. Leave out limit and max_bytes": (spec.limit or spec.max_bytes)
            and not self._kind.keeps_limits,
        }
        return [
            f"{self.broker._scheme}:// has no {what}." for what, asked in lacks.items() if asked
        ]

    def check(self, outgoing: Outgoing) -> None:
        target, message, scheme = outgoing.target, outgoing.message, self.broker._scheme
        if len(message.body) > self.broker.max_size:
            raise TooLarge(
                f"The body has {len(message.body)} bytes, and the limit is {self.broker.max_size}. "
                "Send less, or raise Broker(max_size=...)."
            )
        if message.retain:
            raise ConfigError(f"retain needs MQTT: {scheme}:// keeps no last event. Leave it out.")
        if isinstance(target, ToExchange):
            raise ConfigError(f"{scheme}:// has no exchanges. Use a topic or a Queue.")
        if isinstance(target, ToQueue):
            raise_problems(self.queue_problems(target.queue))
        # Another client may have set these.
        text = f"{message.topic}{message.id}{message.content_type}"
        if not text.isprintable() and UNFIT.search(text):
            raise EncodeError("Its topic, id or content type holds a character that is not text.")

    def perform(self, operation: AdminOperation) -> AdminResult:
        connection = BackendConnection(self.backend(listens=False), self.broker, _ADMIN_TIMEOUT)
        try:
            connection.open()
            return BackendAdmin(connection, self.names, self.expect).perform(operation)
        finally:
            connection.close(self.timeout)


class BackendDriver:
    """The `ConnectionDriver` of a backend. Unlike others, it blocks in each turn."""

    def __init__(
        self, transport: BackendTransport, listener: DriverListener, *, consumes: bool
    ) -> None:
        self._transport = transport
        self._listener = listener
        self._consumes = consumes
        self._connection: BackendConnection | None = None
        self._consumer: BackendConsumer | None = None
        self._sending: dict[ChannelHandle, list[tuple[int, Outgoing]]] = {}
        self._declared: set[QueueSpec] = set()
        self._consumed: dict[ChannelHandle, str] = {}
        """The dedicated queue of each channel that consumes one."""
        self._consumers_noted = True
        self._maintain_at = 0.0
        self._maintain_now = False

    def connect(self) -> str:
        transport, report = self._transport, self._listener.set_blocked
        backend = transport.backend(listens=self._consumes)
        self._connection = BackendConnection(backend, transport.broker, transport.timeout, report)
        self._connection.open()
        if self._consumes:
            self._consumer = BackendConsumer(
                self._connection, transport.names, transport.features.database
            )
            transport.consuming_driver = self
        else:
            transport.publishing_driver = self
        return transport.label_of(backend)

    def expect(self, at: float) -> None:
        """From any thread: have the consumer fetch at a time on `time.monotonic`."""
        if (consumer := self._consumer) is not None:
            consumer.expected.append(at)
            self._listener.wake()

    def maintain(self) -> None:
        """From any thread: have the next turn call the backend's `maintain`."""
        self._maintain_now = True
        self._listener.wake()

    def abort(self) -> None:
        if self._connection is not None:
            self._connection.backend.abort()

    def fileno(self) -> int | None:
        return self._connection.backend.fileno() if self._connection else None

    def turn(self) -> Wait:
        connection, consumer = self._connection, self._consumer
        assert connection is not None
        if self._maintain_now or self._maintain_at <= monotonic():
            self._maintain_now = False
            with connection.calling() as backend:
                self._maintain_at = monotonic() + backend.maintain()
        if not self._consumers_noted:
            with connection.calling() as backend:
                self._consumers_noted = backend._note_consumers([*self._consumed.values()])
        for handle in self._sending:
            self._send(connection, handle)
        self._read_notifications(connection)
        due = self._maintain_at if consumer is None else min(consumer.turn(), self._maintain_at)
        # A notification that came during a call has left the socket, and would wake nobody.
        return Wait(0 if self._read_notifications(connection) else max(due - monotonic(), 0))

    def open(self, handle: ChannelHandle) -> None:
        if self._consumer is not None and handle.queue is not None:
            self._consumer.open(handle, spec := handle.queue)
            if spec.dedicated and spec.consume and not spec.dead:
                self._consumed[handle] = self._transport.names.of(spec)
                self._consumers_noted = False
        else:
            self._sending[handle] = []
            handle.opened()

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if handle in self._sending:
            self._sending[handle] += zip(itertools.count(first), batch)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if self._consumer is not None:
            self._consumer.settle(handle, acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if self._consumer is not None:
            self._consumer.resize(handle, window)

    def count_members(self, handle: ChannelHandle) -> None:
        if self._consumer is not None:
            self._consumer.count_members(handle)

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        if self._consumer is not None:
            self._consumer.bind(handle, pattern, wanted)

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if self._consumer is not None:
            self._consumer.close(handle)
            self._consumers_noted &= self._consumed.pop(handle, None) is None
        elif self._sending.pop(handle, None) is not None:
            handle.ended()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        if self._consumer is None:
            answer(None)
        else:
            self._consumer.probe(answer)

    def disconnect(self, *, graceful: bool) -> None:
        connection, consumer, self._consumer = self._connection, self._consumer, None
        if consumer is not None:
            consumer.abandon()
            with contextlib.suppress(Setback):
                if graceful:
                    consumer.flush()
        if connection is not None:
            connection.close(_CLOSE_TIMEOUT)

    def _read_notifications(self, connection: BackendConnection) -> bool:
        with connection.calling() as backend:
            if not backend.notified() or self._consumer is None:
                return False
        self._consumer.notify()
        return True

    def _send(self, connection: BackendConnection, handle: ChannelHandle) -> None:
        """Send all that a channel has gathered, in one call."""
        if not (batch := self._sending[handle]):
            return
        self._sending[handle], names = [], self._transport.names
        queues = {one.target.queue for _, one in batch if type(one.target) is ToQueue}
        with connection.calling() as backend:
            if new := queues - self._declared:
                backend.declare([queue for spec in new for queue in names.declarations(spec)])
                self._declared = self._declared | new if len(self._declared) < 4096 else new
            try:
                now = time.time()
                events = [_addressed(outgoing, names, now) for _, outgoing in batch]
                unrouted = backend.send(events)
            except (ValueError, TypeError) as error:
                why = self._transport.broker._without_secrets(str(error))
                raise Poisoned(f"An event cannot be kept: {why}") from None
        failed = {batch[index][0] for index in unrouted if batch[index][1].mandatory}
        for number in failed:
            handle.decline(number, _UNROUTABLE)
        handle.confirm(number for number, _ in batch if number not in failed)
        # Retries that are due close together share one fetch.
        for delay in {event.delay and event.delay // 0.02 * 0.02 + 0.02 for event in events}:
            self._transport.expect(delay)


def _addressed(outgoing: Outgoing, names: _codec.QueueNames, now: float) -> BackendEvent:
    message = outgoing.message
    match outgoing.target:
        case Delayed():
            return _codec.delayed(outgoing, names, now)
        case ToRetry(queue, delay):
            return _codec.encode(message, names.of(queue), delay)
        case ToDead(queue):
            return _codec.encode(message, _codec.dead_letters_of(queue))
        case ToQueue(queue):
            return _codec.encode(message, names.of(queue))
        case ToReply(address):
            return _codec.encode(message, _codec.TRANSIENT + address)
    return _codec.encode(message)

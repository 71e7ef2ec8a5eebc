"""Implements the transport ports for one RabbitMQ broker."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from actors.messages import ChannelHandle
from actors.model import (
    EMPTY,
    Message,
    Outgoing,
    QueueSpec,
    Target,
    ToExchange,
    ToQueue,
    ToTopic,
    TransportFeatures,
)
from actors.ports import (
    AdminOperation,
    AdminResult,
    ConnectionDriver,
    DriverListener,
    Outage,
    Poisoned,
    Refusal,
    Wait,
)
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus._credentials import reveal
from eventbus._errors import ConfigError, EncodeError, TooLarge, raise_problems
from eventbus.transports._amqp_common import (
    CLOSE_TIMEOUT,
    FRAME_SIZE,
    AmqpDriverBase,
    check_sendable,
)
from eventbus.transports.amqp import _admin, _codec, _frames, _kombu, _properties
from eventbus.transports.amqp._connection import AmqpConnection, ConnectionClosed
from eventbus.transports.amqp._consumer import AmqpConsumer, DeadLetterConsumer, stream_problem
from eventbus.transports.amqp._crashes import AmqpCrashLog
from eventbus.transports.amqp._definitions import Definitions
from eventbus.transports.amqp._election import AmqpElection
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._inspection import AmqpInspector
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._quorum_renewal import QuorumRenewer
from eventbus.transports.amqp._retry_mover import RetryMover, RetryMoves, retry_queues
from eventbus.transports.amqp._session import AmqpSession
from eventbus.transports.amqp._sorting import KeyedConsumer
from eventbus.transports.amqp._topology import LONGEST_NAME, Layout, QueueTarget, Topology, can_drop
from eventbus.transports.amqp._watcher import TopologyWatcher

if TYPE_CHECKING:
    from eventbus.transports.amqp._partitions import PartitionedGroups
    from eventbus.transports.amqp._roster import Announcements

log = logging.getLogger("eventbus")

_ROOM_FOR_RESERVED = 2048  # In a header frame, for what a retry adds.
_SURELY_SHORT = 63  # Characters that take at most 255 bytes.
_CONTENT_ERRORS = (501, 502, 505, 541)  # Frame, syntax, unexpected frame and internal errors.
_NOT_ALLOWED = 530
_POLL = 0.02


class _LazyAnnouncements:
    """Lets a bus's two connections share `Announcements`, which only a partitioned group makes."""

    def __init__(self) -> None:
        self.instance: Announcements | None = None
        self.wake: Callable[[], None] = lambda: None


class AmqpTransport:
    """The `Transport` for AMQP 0-9-1. Its checks run on the caller's thread."""

    features = TransportFeatures("rabbitmq", delays=True, partitions=True, routing_keys=True)
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._topology = Topology(broker, bus_name)
        self._inspector = AmqpInspector()
        self._max_size = broker.max_size
        self._frame_size = min(broker.max_frame_size or FRAME_SIZE, FRAME_SIZE)
        self._may_warn = bool(broker.failover)
        self._announcements = _LazyAnnouncements()
        self._moves = RetryMoves()
        self._checked_queue: QueueSpec | None = None
        """The queue of the last publish that passed the checks. Most publishes repeat it."""
        self._warned_queues: set[str] = set()
        """The queues whose delivery limit has been warned of."""

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        name = f"{self._name} ({'publish' if spec is None else 'consume'})"
        if spec is None:
            self._announcements.wake = self._moves.wake = listener.wake
        shared = self._topology, self._announcements, self._moves
        return AmqpDriver(self._broker, name, listener, self._on_queue, *shared)

    def lacks(self, spec: QueueSpec) -> bool:
        return False

    def crash_log(self) -> AmqpCrashLog:
        return AmqpCrashLog(self._broker, self._topology, f"{self._name} (crashes)")

    def election(self) -> AmqpElection:
        """Do `Elects.election`."""
        return AmqpElection(self._broker, self._topology, f"{self._name} (schedules)")

    def perform(self, operation: AdminOperation) -> AdminResult:
        name = f"{self._name} (errand)"  # A released connection name, so it cannot change.
        return _admin.perform(self._broker, self._topology, self._inspector, name, operation)

    def reply_address(self, token: str) -> str:
        return f"{self._topology.prefix}replies.{token}"

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        stream = spec.consume and spec.arguments.get("x-queue-type") == "stream"
        return [*self._problems(spec), *[stream_problem(spec.name)] * stream]

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if type(target) is not ToTopic or len(message.topic) > _SURELY_SHORT:
            self._check_route(target, message.topic)
        # The bus's own limit on headers is well within a frame of the usual size.
        if message.headers is not EMPTY and self._frame_size < FRAME_SIZE:
            self._check_headers(message)

    def definitions(
        self,
        specs: Sequence[QueueSpec],
        published: Mapping[Target, Iterable[str] | None],
        *,
        defers: bool,
        delays: bool,
    ) -> dict[str, Any]:
        """Build what `bus.topology()` returns, from the bus's queues and its published topics.

        In `published`, None stands for too many topics to list. `defers` adds what `Defer` needs,
        and `delays` what delayed events and schedules need.
        """
        # Only the user name is read: the password need not be at hand where this is drawn up.
        user = self._broker._logins[0][0] or "guest"
        try:
            user = reveal(user, "username")
        except Refusal as refusal:
            raise ConfigError(str(refusal)) from None
        definitions = Definitions(self._topology)
        for spec in specs:
            definitions.add_consumer(spec)
        for target, topics in published.items():
            definitions.add_publish(target, topics)
        if defers:
            definitions.add_ladder("")
        if delays:
            for target in (self._topology.exchange, *published):
                if isinstance(target, ToExchange):
                    definitions.add_ladder(target.name)
            definitions.add_elections()
        # Definitions are mostly drawn up before the first request.
        definitions.add_consumer(QueueSpec("replies", ""))
        return definitions.export(self._broker._endpoints[0].path or "/", user)

    def _on_queue(self, spec: QueueSpec, layout: Layout) -> None:
        """Take note of the queues that a consumer has found or declared."""
        self._warn_of_losses(spec, layout)
        for queue in retry_queues(spec, layout):
            if layout.queues[queue.name].get("x-queue-type") == "quorum":
                self._moves.unmovable.add(queue.name)
            self._moves.notice(queue)

    def _warn_of_losses(self, spec: QueueSpec, layout: Layout) -> None:
        """Warn, once, of how the queues that were found or declared can lose events."""
        lossy = can_drop(layout.queues[layout.queue]) and not spec.dead
        if lossy and spec.name not in self._warned_queues:
            self._warned_queues.add(spec.name)
            log.warning(
                "%r exists as a quorum queue with no dead-letter exchange, so the broker drops an "
                "event that reaches its delivery limit: 20 on RabbitMQ 4, and each lost connection "
                "counts. Give it a dead-letter-exchange policy. Or drain it, remove it with "
                "bus.delete, which loses any events, retries and dead letters that are left, and "
                'use Broker(queue_type="quorum").',
                spec.name,
            )
        types = {name: one.get("x-queue-type") for name, one in layout.queues.items()}
        classic = [name for name, kind in types.items() if kind != "quorum"]
        if self._may_warn and classic:
            self._may_warn = False
            log.warning(
                "The broker has failover hosts, but %r is a classic queue, which lives on one "
                "node. While that node is down, its events wait and new ones can be lost. On a "
                'cluster, use Broker(queue_type="quorum").',
                min(classic, key=len),
            )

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
            if target.queue is not self._checked_queue:
                raise_problems(self._problems(target.queue))
                self._checked_queue = target.queue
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
            size = len(_properties.encode_properties(message, headers, None))
        except ValueError as error:
            raise EncodeError(f"The header {error}.") from None
        if size > (most := self._frame_size - _ROOM_FOR_RESERVED):
            raise TooLarge(
                f"The headers take {size} bytes, and max_frame_size leaves room for {most}. "
                "Raise it, or move data into the body."
            )


class AmqpDriver(AmqpDriverBase):
    """The `ConnectionDriver` for AMQP 0-9-1.

    Its base class passes `publish` on to `_publisher.py`, and `settle` to `_consumer.py`.
    """

    _session: AmqpSession
    _watcher: TopologyWatcher
    _publishers: dict[ChannelHandle, AmqpPublisher]
    _consumers: dict[ChannelHandle, AmqpConsumer]

    def __init__(
        self,
        broker: Broker,
        name: str,
        listener: DriverListener,
        on_queue: Callable[[QueueSpec, Layout], None],
        topology: Topology,
        announcements: _LazyAnnouncements,
        moves: RetryMoves,
    ) -> None:
        super().__init__(broker, name, listener)
        self._topology, self._on_queue = topology, on_queue
        self._announcements, self._moves = announcements, moves
        self._mover: RetryMover | None = None
        self._logged_in_with: int | None = None

    def connect(self) -> str:
        self._logged_in_with = self._credentials_hash()
        login = _kombu.connect(self._broker, self._dialer, self._name)
        connection = AmqpConnection(login, self._listener.set_blocked, self._check_login)
        self._session = AmqpSession(connection, self._topology, self._forget)
        consumers = self._consumers.values()
        quorum = QuorumRenewer(self._broker, self._name, login.rabbitmq_version, monotonic())
        self._watcher = TopologyWatcher(self._session, consumers, self._moves.notice, quorum)
        self._socket = login.sock
        return login.label

    def turn(self) -> Wait:
        announcements = self._announcements.instance
        if announcements is not None and announcements.waiting and self._publishers:
            announcements.publish(self._session.connection)
        if self._mover:
            self._mover.turn()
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
            self._mover = self._mover or RetryMover(self._session, self._moves)
            self._publishers[handle] = AmqpPublisher(self._session, handle, self._mover.park)
            self._publishers[handle].open()
        else:
            self._topology.note_use(spec)
            if self._topology.drops_retries(spec):
                handle = handle._replace(capabilities=handle.capabilities._replace(parking=False))
            if spec.partitions is not None and spec.consume:
                consumer = self._groups.consumer(handle, spec, self._on_queue)
            else:
                kind = _consumer_class(spec, keyed=handle.capabilities.keyed)
                consumer = kind(self._session, handle, spec, self._on_queue)
            self._consumers[handle] = consumer
            self._watcher.add(consumer)
            self._open_in_turn(consumer)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        moves, rounds, was_moving = self._moves, self._moves.rounds, self._moves.moving

        def on_due(due: float | None) -> None:
            if was_moving or moves.rounds != rounds:  # The counts may have missed a retry.
                due = min(math.inf if due is None else due, monotonic() + _POLL)
            answer(due)

        super().probe(on_due)

    def disconnect(self, *, graceful: bool) -> None:
        if self._socket:
            self._socket = None
            self._watcher.close()
            with contextlib.closing(self._session.connection), contextlib.suppress(Setback):
                if graceful:
                    self._close_gracefully(monotonic() + CLOSE_TIMEOUT)
            if self._mover:
                self._moves.moving = False

    @cached_property
    def _groups(self) -> "PartitionedGroups":
        from eventbus.transports.amqp import _partitions, _roster

        shared = self._announcements
        if shared.instance is None:
            instance = _roster.Announcements()
            instance.wake = lambda: shared.wake()  # noqa: PLW0108 (each connection sets its own)
            shared.instance = instance
        return _partitions.PartitionedGroups(self._session, shared.instance)

    def _open_in_turn(self, consumer: AmqpConsumer) -> None:
        """With keys, first let a crashed actor's channel close, or later events would overtake."""
        queue = consumer.layout.queue
        if isinstance(consumer, KeyedConsumer) and any(
            one.is_giving_back and one.layout.queue == queue for one in self._consumers.values()
        ):
            self._session.after(_POLL, lambda: self._open_in_turn(consumer))
        else:
            consumer.open()

    def _check_login(self, reason: CloseReason) -> None:
        """End the connection if a channel was refused something that a new login may be allowed.

        Up to 4.2.5, RabbitMQ keeps a connection whose token has expired, and refuses all it does.
        The reply code is that of a missing permission, so until the renewal only the text tells.
        """
        if reason.is_forbidden():
            renewed = self._credentials_hash() not in (None, self._logged_in_with)
            if renewed or "token has expired" in reason.text:
                raise Outage(f"The credentials are out of date: {reason.text}")

    def _credentials_hash(self) -> int | None:
        with contextlib.suppress(Refusal):
            return hash(tuple(map(self._broker._credentials, self._broker._endpoints)))
        return None

    def _close_gracefully(self, deadline: float) -> None:
        connection = self._session.connection
        if self._mover:  # A retry that is copied but not acked would come twice.
            self._mover.stop()
            connection.run_until(self._has_finished_moving, deadline)
        # A reply queue must be deleted. Other private queues are exclusive, and go by themselves.
        for handle, consumer in list(self._consumers.items()):
            if consumer.spec.kind == "replies":
                consumer.close()
                connection.run_until(lambda: handle not in self._consumers, deadline)  # noqa: B023
        connection.close_gracefully(deadline)

    def _has_finished_moving(self) -> bool:
        self._session.run_timers()
        return not self._moves.moving

    def _forget(self, handle: ChannelHandle) -> None:
        self._publishers.pop(handle, None)
        if consumer := self._consumers.pop(handle, None):
            self._watcher.remove(consumer)


def _consumer_class(spec: QueueSpec, *, keyed: bool) -> type[AmqpConsumer]:
    """Choose the kind of consumer that a queue with no partitions needs."""
    if spec.dead or (spec.kind == "transient" and spec.overflow == "dead_letter"):
        return DeadLetterConsumer
    return KeyedConsumer if keyed and spec.dedicated and spec.consume else AmqpConsumer

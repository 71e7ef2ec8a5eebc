"""The consuming channels: each declares a queue, consumes it and settles its deliveries.

Beside them, `TopologyWatcher` notices when an operator deletes what they declared.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection
from functools import partial

from actors.messages import Acks, ChannelHandle
from actors.model import EMPTY, Delivery, QueueSpec, ToExchange
from actors.ports import Outage, Refusal, TopologyLost
from actors.supervision import Setback
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp._connection import AdminResult, AmqpChannel, AmqpSession, Listener
from eventbus.transports.amqp._frames import AmqpCall, CloseReason
from eventbus.transports.amqp._topology import LockHeld, Topology, canary_name, retry_name

_OVERFLOW_TAG = "overflow"
_OVERFLOW_WINDOW = 1000
_GRACE = 0.5
_RETRY_POLL = 0.05

_PERIOD = 1.0  # Seconds between two checks for deleted exchanges and queues.
_CANARY_GAP = 3.0
_SECONDS_PER_BINDING = 0.02  # Without a canary, bounds the load that binding puts on the broker.
_QUEUES_PER_ROUND = 10


class AmqpConsumer(Listener):
    """Does the consuming side of `ConnectionDriver` for one queue.

    One that only declares its queue takes no channel of the connection.
    """

    def __init__(self, session: AmqpSession, handle: ChannelHandle, spec: QueueSpec) -> None:
        self.handle = handle
        self.spec = spec
        self.layout = session.topology.of_queue(spec)
        self.is_open = False
        self.window = handle.window
        """How many unsettled deliveries it is to take."""
        self._session = session
        self._overflow_queues = self.layout.dead_letter_queues if self.layout.private else []
        """Where a transient queue's overflow goes, if it is kept. It is consumed as well."""
        locked = handle.capabilities.keyed and spec.dedicated and session.topology.mode == "declare"
        self._lock = session.topology.lock if locked else None
        self._channel: AmqpChannel | None = None
        self._granted = 0
        """The window of the consumer that the broker has; 0 if it has none."""
        self._consumer_tag = 0
        self._busy = True
        """Whether the broker has yet to answer a declaration or a change of consumer."""
        self._closing = False
        self._cause: Setback | None = None
        self._tag = 0
        self._batch: list[Delivery] = []
        self._pending_counts: list[Callable[[int], None]] = []

    @property
    def unwatched_queues(self) -> list[str]:
        """Its queues that receive events but have no consumer, so that a deletion is silent."""
        own = [] if self._granted else [self.layout.queue]
        return own + [name for name in self.layout.dead_letter_queues if not self.layout.private]

    def open(self) -> None:
        lock = [self._lock.call()] if self._lock else []
        self._session.ask(self._session.topology.ensure(self.layout) + lock, self._on_declared)

    def settle(self, acks: Acks) -> None:
        if self._channel is None or self._channel.closing:
            return
        number = self._channel.number
        frames = [_frames.reject(number, tag, requeue=True) for tag in acks.requeues]
        frames += [_frames.reject(number, tag, requeue=False) for tag in acks.rejects]
        if acks.through:
            frames.append(_frames.ack(number, acks.through, multiple=True))
        frames += [_frames.ack(number, tag) for tag in acks.singles]
        if frames:
            self._session.connection.out.append(b"".join(frames))

    def resize(self, window: int) -> None:
        self.window = window
        if self._channel and not (self._busy or self._closing) and window != self._granted:
            self._call(self._channel, self._window_calls())

    def close(self, cause: Setback | None = None) -> None:
        """End the channel. A cause is passed on to the handle."""
        if self._closing:
            return
        self._closing, self._cause, self.is_open = True, cause, False
        if self._channel:
            self._channel.close()
        elif not self._busy:
            self._clean_up()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        """Answer as `ConnectionDriver.probe` does, for this queue alone."""
        spec = self.spec
        if not (spec.consume and self.is_open):
            answer(None)
            return
        parks = spec.dedicated and spec.owned and not spec.dead
        names = {retry_name(spec.name, step) for step in spec.delays if parks}
        finds = map(_frames.find_queue, names)
        calls = [call._replace(tolerates=CloseReason.is_not_found) for call in finds]

        # Retries move into the queue, so they are counted first: none can slip between the counts.
        def on_retries(result: AdminResult) -> None:
            parked = 0 if isinstance(result, CloseReason) else _frames.ready_count(result)
            self._count(partial(on_ready, parked))

        def on_ready(parked: int, ready: int) -> None:
            if not (ready or parked):
                answer(None)
            elif not self.window:
                answer(math.inf)
            else:
                answer(0 if ready else time.monotonic() + _RETRY_POLL)

        self._session.ask(calls, on_retries)

    def _count(self, done: Callable[[int], None]) -> None:
        """Count the events that wait, after those that are on their way have been delivered."""
        if (channel := self._channel) is None or not self.is_open:
            done(0)
            return
        calls = [_frames.find_queue(name) for name in (self.layout.queue, *self._overflow_queues)]
        self._pending_counts.append(done)

        # A channel answers before it passes on what the queue gave it meanwhile, so ask twice.
        def finish(first: list[bytes], second: list[bytes]) -> None:
            self._pending_counts.pop(0)(_frames.ready_count(first + second))

        channel.call(calls, lambda first: channel.call(calls, partial(finish, first)))

    def _on_declared(self, result: AdminResult) -> None:
        self._busy = False
        if self._lock and not isinstance(result, CloseReason):
            self._lock.acquired()
        if self._closing:
            self._clean_up()
        elif isinstance(result, CloseReason):
            self.close(self._setback(result))
        elif not self.spec.consume:
            self._on_changed([])
        elif channel := self._session.connection.open(self):
            self._channel = channel
            calls: list[AmqpCall] = []
            for name in self._overflow_queues:
                calls += _frames.qos(_OVERFLOW_WINDOW), _frames.consume(name, _OVERFLOW_TAG, EMPTY)
            # Ask at least one thing, or the handle would count as open before the channel is.
            self._call(channel, calls + self._window_calls() or [_frames.SYNC])
        else:
            self.close(self._no_channel())

    def _window_calls(self) -> list[AmqpCall]:
        """Return the next step in replacing the consumer, whose prefetch cannot be changed.

        A channel's global prefetch can be, but RabbitMQ 4.3 refuses that.
        """
        if self._granted:
            # The next consumer waits for the reply, or it could be given later events first.
            self._granted = 0
            return [_frames.cancel(str(self._consumer_tag))]
        self._granted = self.window
        if not self.window:
            return []
        self._consumer_tag += 1
        # A reply consumer outranks that of a lost connection which the broker has not missed yet.
        priority = {"x-priority": time.monotonic_ns() // 10**7}
        arguments = priority if self.spec.kind == "replies" else {}
        consume = _frames.consume(self.layout.queue, str(self._consumer_tag), arguments)
        return [_frames.qos(self.window), consume]

    def _call(self, channel: AmqpChannel, calls: list[AmqpCall]) -> None:
        self._busy = True
        channel.call(calls, self._on_changed)

    def _on_changed(self, _: list[bytes]) -> None:
        self._busy = False
        if not self.is_open:
            self.is_open = True
            self.handle.opened()
        self.resize(self.window)

    def _setback(self, reason: CloseReason) -> Setback:
        if self._lock and self._lock.blocks(reason):
            return LockHeld("To keep keys in order, it waits for the broker to drop a lost link.")
        if reason.is_not_found() and self._session.topology.declares(self.layout):
            return Outage(f"The broker cannot provide it yet: {reason.text}")
        advice = ""
        if reason.is_not_found():
            advice = ". The bus may not create it: have its owner do so, as bus.topology() shows."
        elif reason.is_mismatch():
            advice = ". Ask for what exists, or delete it to have it declared anew."
        return Refusal(f"The broker refused it: {reason.text}{advice}")

    def _no_channel(self) -> Setback:
        connection = self._session.connection
        if any(channel.closing for channel in connection.channels.values()):
            return Outage("It waits for a channel that is being closed.")
        most = connection.login.channel_max
        return Refusal(
            f"The broker's channel_max of {most} leaves room for {most - connection.reserved} "
            "subscriptions. Raise it, or give one subscription a list of patterns."
        )

    def _clean_up(self) -> None:
        # A reply queue outlives a failure, with the answers that wait in it.
        keep = self.spec.kind == "replies" and self._cause is not None
        names = list(self.layout.queues) if self.layout.private and not keep else []
        self._session.ask([_frames.delete_queue(name) for name in reversed(names)], self._end)

    def _end(self, _: AdminResult) -> None:
        self._session.forget(self.handle)
        self.handle.ended(self._cause)

    def on_bulk(self, data: bytes, at: int) -> int:
        if self._closing:
            return at
        before = len(self._batch)
        at = self._session.decoder.many(self.handle, self._tag, data, at, self._batch)
        self._tag += len(self._batch) - before
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        self._tag += 1
        delivery = self._session.decoder.one(self.handle, self._tag, method, properties, body)
        self._batch.append(delivery)

    def on_notice(self, method: bytes) -> None:
        self.close(Outage("The broker cancelled its consumer: the queue was deleted or is down."))

    def flush(self) -> None:
        if self._batch:
            coalescer = self._session.connection.coalescer
            coalescer.note(len(self._batch), self._granted, time.monotonic())
            self.handle.deliver(self._batch)
            self._batch = []

    def on_closed(self, reason: CloseReason | None) -> None:
        self._channel, self._busy = None, False
        while self._pending_counts:
            self._pending_counts.pop()(0)
        if reason is None or self._closing:
            self._clean_up()
        elif self.is_open:
            self.close(Outage(f"The broker closed its channel: {reason.text}"))
        else:
            self.close(self._setback(reason))


class _QuorumConsumer(AmqpConsumer):
    """Consumes a quorum queue without upsetting its order.

    A quorum queue takes back what is on its way to a cancelled consumer, and hands it out again out
    of order. So the window changes only while it is full, when nothing can be on its way.

    A pause cannot wait for that for ever. If it outlasts the grace period, few events are moving:
    the consumer is cancelled, and the next waits as long again for what the queue takes back.

    The queue also hands out requeued events in the order of their return. So a keyed subscription
    requeues nothing before its channel closes, and keeps a consumer whose window is not full.
    """

    def __init__(self, session: AmqpSession, handle: ChannelHandle, spec: QueueSpec) -> None:
        super().__init__(session, handle, spec)
        self._unsettled: set[int] = set()
        """The tags that the present consumer was given, and that are not settled."""
        self._grace_ends = 0.0
        if handle.capabilities.keyed:
            self.handle = handle._replace(capabilities=handle.capabilities._replace(requeue=False))

    def resize(self, window: int) -> None:
        if self._closing:
            return
        if self.window and self._granted and not window:
            self._start_grace()
        self.window = window
        if self._granted and len(self._unsettled) >= self._granted:
            self._grace_ends = 0.0
            super().resize(window)
        elif time.monotonic() < self._grace_ends:
            return
        elif not self._granted:
            super().resize(window)
        elif not window and not self.handle.capabilities.keyed:
            self._cancel()

    def settle(self, acks: Acks) -> None:
        if acks.requeues and self._granted and not self.window:
            self._cancel()  # Or they would come straight back, each time nearer the delivery limit.
        self._unsettled = {tag for tag in self._unsettled if tag > acks.through}
        self._unsettled.difference_update(acks.requeues, acks.rejects, acks.singles)
        super().settle(acks)

    def flush(self) -> None:
        if self._granted:
            self._unsettled.update(range(self._tag - len(self._batch) + 1, self._tag + 1))
        super().flush()
        self.resize(self.window)

    def _window_calls(self) -> list[AmqpCall]:
        self._unsettled.clear()
        return super()._window_calls()

    def _cancel(self) -> None:
        self._start_grace()
        super().resize(0)

    def _start_grace(self) -> None:
        self._grace_ends = time.monotonic() + _GRACE
        self._session.after(_GRACE, lambda: self.resize(self.window))


class _DeadLetterConsumer(AmqpConsumer):
    """Consumes a queue into which the broker dead-letters.

    That includes events that merely expired. They are acked here unseen, so the handle's tags
    differ from the broker's.
    """

    def __init__(self, session: AmqpSession, handle: ChannelHandle, spec: QueueSpec) -> None:
        super().__init__(session, handle, spec)
        self._tags: dict[int, int] = {}
        """The broker's tag for each of the handle's that is not settled."""

    def settle(self, acks: Acks) -> None:
        tags = self._tags
        requeues, rejects = tuple(map(tags.pop, acks.requeues)), tuple(map(tags.pop, acks.rejects))
        through = 0
        for tag in list(itertools.takewhile(lambda tag: tag <= acks.through, tags)):
            through = tags.pop(tag)
        singles = tuple(map(tags.pop, acks.singles))
        super().settle(Acks(requeues, rejects, through, singles))

    def on_bulk(self, data: bytes, at: int) -> int:
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        consumer, broker_tag, redelivered, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        if self.spec.dead:
            event, cause = _codec.dead_letter(message, headers, cause, self.spec.name), None
        elif consumer == _OVERFLOW_TAG.encode():
            event, cause, _ = _codec.from_dead_queue(message, headers) or (None, None, 0)
            if cause and cause.reason != "overflow":
                event = None
        else:
            event = _codec.inbound(message, headers)
        if event is not None:
            self._tag += 1
            self._tags[self._tag] = broker_tag
            self._batch.append(Delivery(self.handle, self._tag, event, redelivered, False, cause))
        elif self._channel:
            self._session.connection.out.append(_frames.ack(self._channel.number, broker_tag))


def consumer_class(topology: Topology, spec: QueueSpec) -> type[AmqpConsumer]:
    """Choose the kind of consumer that a queue needs."""
    if spec.dead or (spec.kind == "transient" and spec.overflow == "dead_letter"):
        return _DeadLetterConsumer
    return _QuorumConsumer if spec.dedicated and topology.is_quorum(spec) else AmqpConsumer


class _ExchangeWatcher:
    """Binds again after one exchange is deleted, which takes its bindings along.

    Finding the exchange proves nothing, since another process may have declared it again. So all
    buses share a canary: an auto-delete exchange whose only binding leads to this one, and which
    therefore vanishes with it. Each bus looks for the canary every second. One that misses it binds
    again, and leaves it missing for `_CANARY_GAP`, so that every other bus misses it too. A bus
    that may not declare a canary just binds again from time to time.
    """

    def __init__(self, session: AmqpSession, exchange: ToExchange) -> None:
        self.consumers: dict[AmqpConsumer, None] = {}
        self._session = session
        self._exchange = exchange
        self._canary = canary_name(exchange.name)
        self._may_declare = session.topology.mode == "declare"
        self._canary_exists = self._may_declare
        self._bound = time.monotonic()
        """When the bindings were last known to be there."""
        self._rebind_at = time.monotonic() + 2 * _PERIOD
        """When to bind once more, though the canary is there."""
        self._asking = False

    def check(self, now: float) -> None:
        if self._asking:
            return
        if self._may_declare:
            self._asking = True
            self._session.ask([_frames.find_exchange(self._canary)], partial(self._on_checked, now))
        elif now - self._bound >= max(_CANARY_GAP, len(self.consumers) * _SECONDS_PER_BINDING):
            self._bind()

    def _on_checked(self, asked: float, result: AdminResult) -> None:
        found, self._asking = not isinstance(result, CloseReason), False
        # A process that was held up for long may have missed a whole gap.
        long_ago = time.monotonic() - self._bound >= _CANARY_GAP
        if found != self._canary_exists:
            self._note(exists=found)
        elif not found and long_ago:
            self._asking = True
            calls = self._session.topology.ensure_exchanges([self._exchange])
            calls += _frames.declare_canary(self._canary, self._exchange.name)
            self._session.ask(calls, self._on_canary_declared)
        elif found and (long_ago or asked >= self._rebind_at):
            self._rebind_at = math.inf
            self._bind()
        elif found:
            self._bound = asked

    def _note(self, *, exists: bool) -> None:
        # If a new canary dies young, a bus that never saw it may declare the next before we look.
        self._rebind_at = time.monotonic() + 2 * _PERIOD if exists else math.inf
        self._canary_exists = exists
        self._bind()

    def _on_canary_declared(self, result: AdminResult) -> None:
        if isinstance(result, CloseReason):
            self._may_declare = result.is_not_found()
            # Unbound, it would never vanish, and would mislead every other bus.
            self._session.ask([_frames.delete_exchange(self._canary)], lambda _: None)
        self._note(exists=not isinstance(result, CloseReason))

    def _bind(self) -> None:
        self._asking = True
        topology = self._session.topology
        consumers = [consumer for consumer in self.consumers if consumer.is_open]
        calls = topology.ensure_exchanges([self._exchange])
        for consumer in consumers:
            calls += topology.bind(consumer.layout, self._exchange)
        self._session.ask(calls, partial(self._on_bound, consumers))

    def _on_bound(self, consumers: list[AmqpConsumer], result: AdminResult) -> None:
        if not isinstance(result, CloseReason):
            self._asking, self._bound = False, time.monotonic()
        elif all(consumer.is_open for consumer in consumers) and consumers:
            raise TopologyLost(f"Bindings to {self._exchange.name!r} may be lost: {result.text}")
        elif consumers:  # A queue went with its channel meanwhile.
            self._bind()
        else:
            self._asking = False


class TopologyWatcher:
    """Notices what RabbitMQ deletes in silence: bindings, and queues that have no consumer.

    `consumers` is a live view of those of one connection.
    """

    def __init__(self, session: AmqpSession, consumers: Collection[AmqpConsumer]) -> None:
        self._running = False
        self._session, self._consumers = session, consumers
        self._watchers: dict[ToExchange, _ExchangeWatcher] = {}
        self._round: list[AmqpConsumer] = []
        self._asking = 0

    def add(self, consumer: AmqpConsumer) -> None:
        """Watch the exchanges of a consumer that is about to open."""
        if not self._running:
            self._running = True
            self._session.after(_PERIOD, self._check)
        for exchange in consumer.layout.exchanges:
            if exchange.name.startswith("amq."):
                continue  # These cannot be deleted.
            if exchange not in self._watchers:
                self._watchers[exchange] = _ExchangeWatcher(self._session, exchange)
            self._watchers[exchange].consumers[consumer] = None

    def remove(self, consumer: AmqpConsumer) -> None:
        """Stop watching for a consumer that has ended."""
        for exchange in consumer.layout.exchanges:
            if watcher := self._watchers.get(exchange):
                del watcher.consumers[consumer]
                if not watcher.consumers:
                    del self._watchers[exchange]

    def _check(self) -> None:
        self._running = bool(self._consumers)
        if self._running:
            self._session.after(_PERIOD, self._check)
        now = time.monotonic()
        for watcher in self._watchers.values():
            watcher.check(now)
        if self._session.topology.mode == "assume" or self._asking:
            return
        self._round = self._round or list(self._consumers)
        turn, self._round = self._round[:_QUEUES_PER_ROUND], self._round[_QUEUES_PER_ROUND:]
        for consumer in turn:
            if consumer.is_open and (names := consumer.unwatched_queues):
                self._asking += 1
                calls = [_frames.find_queue(name) for name in names]
                self._session.ask(calls, partial(self._on_found, consumer))

    def _on_found(self, consumer: AmqpConsumer, result: AdminResult) -> None:
        self._asking -= 1
        if isinstance(result, CloseReason) and result.is_not_found():
            consumer.close(Outage(f"A queue is gone: {result.text}"))

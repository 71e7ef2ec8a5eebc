"""The consuming channels: each declares a queue, consumes it and settles its deliveries."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from actors.messages import Acks, ChannelHandle
from actors.model import EMPTY, Delivery, QueueSpec
from actors.ports import Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp._connection import AmqpChannel, Listener
from eventbus.transports.amqp._consumer_lock import LockHeld
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._session import AmqpSession, JobResult
from eventbus.transports.amqp._topology import STREAM, Layout, retry_name
from eventbus.transports.amqp._window import Window

_OVERFLOW_TAG = "overflow"
_OVERFLOW_WINDOW = 1000
_RETRY_POLL = 0.05
_COUNT_EVERY = 5.0
"""How often a keyed subscription looks for other members, on behalf of its `ConsumerLock`."""
_REMOVAL_WAIT = 0.5
"""How long a close waits until a transient queue is deleted. It goes with the connection anyway."""
_OTHER_QUEUE = (
    ". RabbitMQ fixes a queue's type, limits and arguments when it makes the queue, so if it "
    "exists, ask for what it has. To change them and keep the backlog, use a new name and drain "
    "the old queue, as 'Changing a group' in the manual shows. Deleting the queue would lose every "
    "event that waits in it."
)
_OTHER_EXCHANGE = (
    ". If it exists, ask for what it has, or use another name. Deleting the exchange would lose "
    "all its bindings, those of other programs too."
)


class AmqpConsumer(Listener):
    """Does the consuming side of `ConnectionDriver` for one queue.

    A consumer that only declares its queue opens no channel. `on_queue` is called with the layout
    of a group or a `Queue`, which has the arguments that its queues were found to have.
    """

    def __init__(
        self,
        session: AmqpSession,
        handle: ChannelHandle,
        spec: QueueSpec,
        on_queue: Callable[[QueueSpec, Layout], None],
    ) -> None:
        self.spec = spec
        self.layout = session.topology.of_queue(spec)
        self.handle = handle
        self.is_open = False
        self.window = handle.window
        """How many unsettled deliveries the subscription asks for."""
        self._session, self._on_queue = session, on_queue
        self._overflow_queues = self.layout.dead_letter_queues if self.layout.private else []
        """The queue that keeps a transient queue's overflow, if any. It is consumed as well."""
        locked = handle.capabilities.keyed and spec.dedicated and session.topology.mode == "declare"
        # Partitions have locks of their own.
        locked = locked and spec.consume and spec.partitions is None
        self._lock = session.topology.lock if locked else None
        self._channel: AmqpChannel | None = None
        self._window: Window | None = None
        self._declaring = True
        self._closing = self._ended = False
        self._cause: Setback | None = None
        self._tag = 0
        self._batch: list[Delivery] = []
        self._pending_counts: list[Callable[[int], None]] = []

    @property
    def unwatched_queues(self) -> list[str]:
        """The queues that receive events but have no consumer, so that a deletion is silent."""
        own = [] if self._window and self._window.granted else [self.layout.queue]
        return own + [name for name in self.layout.dead_letter_queues if not self.layout.private]

    @property
    def is_giving_back(self) -> bool:
        """Whether its channel is being closed, which requeues the events that it holds."""
        return self._closing and self._channel is not None

    def open(self) -> None:
        lock = [self._lock.call()] if self._lock else []
        calls = self._session.topology.ensure(self.layout, self._on_found)
        self._session.ask(calls + lock, self._on_declared)

    def settle(self, acks: Acks) -> None:
        """Pass settlements to the `Window`, which may hold some back before it calls `_send`."""
        if self._window and not self._closing:
            self._window.settle(acks)

    def resize(self, window: int) -> None:
        self.window = window
        if self._window:
            self._window.resize(window)

    def count_members(self) -> None:
        """Tell the handle whether the queue has other consumers."""
        self._look_for_others(lambda others: self.handle.counted(others=bool(others)))

    def bind(self, pattern: str, wanted: bool) -> None:
        """Add or remove a binding. The watcher renews the layout's, so it lists only live ones."""
        queue, exchange = self.layout.queue, self._session.topology.exchange
        others = tuple(binding for binding in self.layout.bindings if binding[1] != pattern)
        self.layout = self.layout._replace(bindings=others)

        def on_answer(result: JobResult) -> None:
            refusal = result.text if isinstance(result, CloseReason) else None
            if wanted and refusal is None:
                self.layout = self.layout._replace(bindings=(*others, (exchange, pattern, EMPTY)))
            self.handle.bound(refusal)

        if wanted:
            call = _frames.bind_queue(queue, exchange.name, pattern, EMPTY)
        else:
            call = _frames.unbind_queue(queue, exchange.name, pattern)
        self._session.ask([*self._session.topology.ensure_exchanges([exchange]), call], on_answer)

    def close(self, cause: Setback | None = None) -> None:
        """End the channel. A cause is passed on to the handle."""
        if self._closing:
            return
        self._closing, self._cause, self.is_open = True, cause, False
        if self.layout.exclusive and cause is None:
            self._session.after(_REMOVAL_WAIT, self._end)
        if self._window and cause is None:
            self._window.close()
        elif self._channel:
            self._channel.close()
        elif not self._declaring:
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
        calls = [call._replace(tolerates=lambda _: True) for call in finds]

        # Retries move into the queue, so they are counted first. One that the broker is moving at
        # that moment is in neither count.
        def on_retries(result: JobResult) -> None:
            parked = 0 if isinstance(result, CloseReason) else _frames.ready_count(result)
            self._count(partial(on_ready, parked))

        def on_ready(parked: int, ready: int) -> None:
            if not (ready or parked):
                answer(None)
            elif not self.window:
                answer(math.inf)
            else:
                answer(0 if ready else monotonic() + _RETRY_POLL)

        self._session.ask(calls, on_retries)

    def _count(self, done: Callable[[int], None]) -> None:
        """Count the events that wait, after those that are on their way have been delivered."""
        if self._window is None or not self.is_open:
            done(0)
            return
        self._pending_counts.append(done)
        queues = [self.layout.queue, *self._overflow_queues]
        self._window.count(queues, lambda ready, _: self._pending_counts.pop(0)(ready))

    def _look_for_others(self, done: Callable[[bool | None], None]) -> None:
        """Ask on an admin channel, since a refusal closes its channel. That answers None."""
        if (window := self._window) is None or self._closing:
            return
        own = window.own_consumers

        def on_answer(result: JobResult) -> None:
            if isinstance(result, CloseReason):
                done(None)
            elif own is None or own != window.own_consumers:
                self._session.after(_RETRY_POLL, partial(self._look_for_others, done))
            else:
                done(_frames.consumer_count(result[0]) > own)

        self._session.ask([_frames.find_queue(self.layout.queue)], on_answer)

    def _note_others(self, others: bool | None) -> None:
        """Tell the lock whether the queue has other consumers, and look again later."""
        if self._lock and others is not None and not self._closing:
            self._lock.note(self._session, self.layout.queue, alone=not others)
            self._session.after(_COUNT_EVERY, partial(self._look_for_others, self._note_others))

    def _on_found(self, name: str, arguments: Mapping[str, Any]) -> None:
        self.layout = self.layout._replace(queues={**self.layout.queues, name: arguments})

    def _on_declared(self, result: JobResult) -> None:
        self._declaring = False
        if self._lock and not isinstance(result, CloseReason):
            self._lock.acquired()
        if self._closing:
            self._clean_up()
        elif isinstance(result, CloseReason):
            self.close(self._setback(result))
        elif self._lock and self._lock.awaits_requeue(self._session, self.layout.queue):
            self._session.ask([_frames.find_queue(self.layout.queue)], self._start_if_requeued)
        else:
            self._start()

    def _start_if_requeued(self, found: JobResult) -> None:
        if not isinstance(found, CloseReason) and _frames.consumer_count(found[0]):
            self.close(LockHeld())
        elif not self._closing:
            self._start()

    def _start(self) -> None:
        self._note_type()
        self._consume()
        if self._lock and not self._closing:
            self._lock.note(self._session, self.layout.queue, alone=True)  # Until it knows better.
            self._look_for_others(self._note_others)

    def _note_type(self) -> None:
        """Set the handle's capabilities from the type of the queue.

        A quorum queue counts returns, and hands out requeued events in their order of return. So if
        the queue may be one, a keyed subscription requeues nothing before its channel closes.
        """
        topology, spec, given = self._session.topology, self.spec, self.handle.capabilities
        if arguments := self.layout.queues.get(self.layout.queue) if spec.dedicated else None:
            self._on_queue(spec, self.layout)
        found = (arguments or EMPTY).get("x-queue-type") == "quorum"
        quorum = spec.dedicated and (found or topology.is_quorum(spec))
        in_order = given.keyed and (quorum or not topology.declares(self.layout))
        capabilities = given._replace(counts_returns=quorum, requeue=not in_order)
        self.handle = self.handle._replace(capabilities=capabilities)

    def _consume(self) -> None:
        if not self.spec.consume:
            self._on_opened([])
        elif channel := self._session.connection.open(self):
            self._channel = channel
            for name in self._overflow_queues:
                consume = _frames.consume(name, _OVERFLOW_TAG, EMPTY)
                channel.call([_frames.qos(_OVERFLOW_WINDOW), consume])
            session, handle = self._session, self.handle
            self._window = Window(session, channel, handle, self.spec, self.layout, self._send)
            self._window.resize(self.window)
            channel.call([_frames.SYNC], self._on_opened)
        else:
            self.close(self._no_channel())

    def _on_opened(self, _: list[bytes]) -> None:
        if not self._closing:
            self.is_open = True
            self.handle.opened()

    def _send(self, acks: Acks) -> None:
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

    def _setback(self, reason: CloseReason) -> Setback:
        if not reason.code:  # A comparison made this reason, and not the broker.
            return Refusal(reason.text)
        if self._lock and self._lock.blocks(reason):
            return LockHeld()
        if _is_stream(reason) or self.layout.queues.get(self.layout.queue) is STREAM:
            return Refusal(stream_problem(self.spec.name))
        provided = reason.method.startswith(_frames.EXCHANGE_DECLARE)
        if reason.is_not_found() and self._session.topology.declares(self.layout) and not provided:
            return Outage(f"The broker cannot provide it yet: {reason.text}")
        advice = ""
        if reason.is_not_found() and provided and self._session.topology.mode == "declare":
            advice = ". The bus does not create such an exchange: have its owner do so."
        elif reason.is_not_found():
            advice = ". The bus may not create it: have its owner do so, as bus.topology() shows."
        elif reason.is_mismatch():
            advice = _OTHER_EXCHANGE if provided else _OTHER_QUEUE
        return Refusal(f"The broker refused it: {reason.text}{advice}")

    def _no_channel(self) -> Setback:
        connection = self._session.connection
        if any(channel.closing for channel in connection.channels.values()):
            return Outage("It waits for a channel that is being closed.")
        most = connection.login.channel_max
        return Refusal(
            f"A channel_max of {most} leaves room for {most - connection.reserved} "
            "subscriptions. Raise it, or give one subscription a list of patterns."
        )

    def _clean_up(self) -> None:
        # A reply queue outlives a failure, with the answers that wait in it.
        keep = self.spec.kind == "replies" and self._cause is not None
        names = list(self.layout.queues) if self.layout.private and not keep else []
        self._session.ask([_frames.delete_queue(name) for name in reversed(names)], self._end)

    def _end(self, _: object = None) -> None:
        if not self._ended:
            self._ended = True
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
        if (tag := _codec.delivery_tag(method)) != self._tag:
            # Tags are counted, so each ack from here on would settle another event.
            self.close(Outage(f"The broker sent delivery {tag} where {self._tag} was due."))
            return
        delivery = self._session.decoder.one(self.handle, self._tag, method, properties, body)
        self._batch.append(delivery)

    def on_cancel(self) -> None:
        self.close(Outage("The broker cancelled its consumer: the queue was deleted or is down."))

    def flush(self) -> None:
        if not (self._batch and (window := self._window)):
            return
        batch, self._batch = self._batch, []
        if batch[-1].origin.capabilities.counts_returns:
            self.handle, window.quorum = cast("ChannelHandle", batch[-1].origin), True
        window.more_returned = window.quorum and batch[-1].redelivered
        self._session.connection.coalescer.note(len(batch), window.granted, monotonic())
        if not self._closing:
            self._deliver(batch)
        window.delivered(self._tag)

    def _deliver(self, batch: list[Delivery]) -> None:
        self.handle.deliver(batch)

    def on_closed(self, reason: CloseReason | None) -> None:
        self._channel = self._window = None
        if self._lock:  # The broker has requeued its events before it closes a channel.
            self._lock.note(self._session, self.layout.queue, alone=False)
        if reason and reason.is_forbidden() and reason.method == _frames.QUEUE_DECLARE:
            self._session.topology.uncountable.add(self.layout.queue)
        while self._pending_counts:
            self._pending_counts.pop()(0)
        if reason is None or self._closing:
            self._clean_up()
        elif self.is_open and not _is_stream(reason):
            self.close(Outage(f"The broker closed its channel: {reason.text}"))
        else:
            self.close(self._setback(reason))


class DeadLetterConsumer(AmqpConsumer):
    """Consumes a queue into which the broker dead-letters.

    That includes events that merely expired. They are acked here unseen, so the handle's tags
    differ from the broker's.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tags: dict[int, int] = {}
        """The broker's tag of each unsettled delivery, by the handle's tag."""

    def _send(self, acks: Acks) -> None:
        tags = self._tags
        requeues, rejects = tuple(map(tags.pop, acks.requeues)), tuple(map(tags.pop, acks.rejects))
        through = 0
        for tag in list(itertools.takewhile(lambda tag: tag <= acks.through, tags)):
            through = tags.pop(tag)
        singles = tuple(map(tags.pop, acks.singles))
        super()._send(Acks(requeues, rejects, through, singles))

    def on_bulk(self, data: bytes, at: int) -> int:
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        consumer, broker_tag, redelivered, exchange, key = _codec.envelope(method)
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
            delivery = Delivery(self.handle, self._tag, event, redelivered, exchange, cause=cause)
            self._batch.append(delivery)
        elif self._channel:
            self._session.connection.out.append(_frames.ack(self._channel.number, broker_tag))


def stream_problem(name: str) -> str:
    """Say why a queue that is a stream cannot be consumed."""
    return (
        f"{name!r} is a RabbitMQ stream, and the bus cannot consume streams: it would miss events "
        "over a reconnect, and append retries. Use a classic or quorum queue."
    )


def _is_stream(reason: CloseReason) -> bool:
    """Whether a refusal shows that the queue is a stream: only that refuses a consumer priority."""
    return reason.is_mismatch() and reason.method == _frames.CONSUME

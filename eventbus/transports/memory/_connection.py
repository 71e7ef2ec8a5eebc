"""Consuming in this process: each turn of the driver dispatches the queues that have changed."""

import math
from collections.abc import Callable, Sequence

from actors.messages import Acks, ChannelHandle
from actors.model import Delivery, Outgoing, QueueSpec
from actors.ports import DriverListener, Outage, PartitionTaken, Refusal, Wait
from actors.promise import Failure
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports.memory._consumer import MemoryConsumer
from eventbus.transports.memory._queue import MemoryQueue
from eventbus.transports.memory._topology import MemoryBroker, no_such_queue

_CONSUMES_ONLY = "The in-process transport publishes through its producer, not on a channel"


class MemoryDriver:
    """The `ConnectionDriver` of the in-process broker. It has no socket, and never publishes."""

    def __init__(self, broker: MemoryBroker, listener: DriverListener) -> None:
        self._broker = broker
        self._monitor = broker.monitor
        self._listener = listener
        self._channels: dict[ChannelHandle, tuple[MemoryQueue, MemoryConsumer] | None] = {}
        """The open channels, each with its queue and its consumer unless it only declares."""
        self._probes: list[Callable[[float | None], None]] = []
        self._stall_cause: str | None = None

    def connect(self) -> str:
        with self._monitor:
            self._monitor.listener = self._listener
            self._monitor.turn_coming = True
        return "this process"

    def abort(self) -> None:
        """Nothing here blocks."""

    def fileno(self) -> int | None:
        return None

    def turn(self) -> Wait:
        monitor = self._monitor
        probes, self._probes = self._probes, []
        batches: list[tuple[ChannelHandle, list[Delivery]]] = []
        deleted: list[ChannelHandle] = []
        shared: list[ChannelHandle] = []
        with monitor:
            monitor.turn_coming = True
            monitor.run_timers()
            changed, monitor.changed = monitor.changed, {}
            for queue in changed:
                batches += queue.dispatch()
                if len(queue.consumers) > 1 and queue.partitions is None:
                    shared += queue.channels_over_window()
                if queue.waiting or queue.overflowed or queue.retries.due is not None:
                    self._broker.nonempty.add(queue)
                else:
                    self._broker.nonempty.discard(queue)
                if queue.removed and queue.spec.dedicated:
                    deleted += [consumer.handle for consumer in queue.consumers]
            due = self._next_due() if probes else None
            drops = dict(monitor.drops)
            monitor.drops.clear()
            stall_cause = next(iter(monitor.stall_causes.values()), None)
            timer = monitor.timers[0][0] if monitor.timers else None
            next_turn = 0 if monitor.changed else timer
            monitor.turn_coming = False
        for handle, deliveries in batches:
            handle.deliver(deliveries)
        for handle in shared:
            handle.shared()
        for handle in deleted:
            self._end(handle, Outage("Its queue was deleted."), last_tag=None)
        for reason, count in drops.items():
            self._listener.dropped(count, reason)
        if stall_cause != self._stall_cause:
            self._stall_cause = stall_cause
            self._listener.set_blocked(stall_cause)
        for answer in probes:
            answer(due)
        return Wait(None if next_turn is None else max(next_turn - monotonic(), 0))

    def open(self, handle: ChannelHandle) -> None:
        spec = handle.queue
        if spec is None:
            raise TypeError(_CONSUMES_ONLY)
        with self._monitor:
            queue = self._broker.declare(spec)
            if (problem := self._problem(spec, queue)) is None:
                self._channels[handle] = None
            if queue is not None:
                queue.expected.discard(id(spec))
                if problem is None and spec.consume:
                    queue.consume(consumer := MemoryConsumer(handle, handle.window), spec)
                    self._channels[handle] = queue, consumer
                    self._schedule(queue)
        if problem is None:
            handle.opened()
        else:
            handle.ended(problem)

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        raise TypeError(_CONSUMES_ONLY)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if consuming := self._channels.get(handle):
            queue, consumer = consuming
            with self._monitor:
                self._schedule(queue)
                queue.settle(consumer, acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consuming := self._channels.get(handle):
            queue, consumer = consuming
            with self._monitor:
                if queue.partitions is None:
                    consumer.window = window
                else:
                    queue.partitions.resize(consumer, window)
                self._schedule(queue)

    def count_members(self, handle: ChannelHandle) -> None:
        handle.counted(others=False)  # No other bus can reach these queues.

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        handle.bound()  # The producer has done it, on the caller's thread.

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        # A transient queue goes when it is forgotten, so it outlasts a restart of its Channel.
        if handle in self._channels:
            self._end(handle, None, last_tag)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        self._probes.append(answer)

    def disconnect(self, *, graceful: bool) -> None:
        with self._monitor:
            if self._monitor.listener is self._listener:
                self._monitor.listener = None
            expected = set(map(id, self._broker.expected.values()))
            for queue, consumer in filter(None, self._channels.values()):
                queue.cancel(consumer)
                if (spec_id := id(consumer.handle.queue)) in expected:
                    queue.expected.add(spec_id)
            self._channels.clear()

    def _problem(self, spec: QueueSpec, queue: MemoryQueue | None) -> Setback | None:
        if queue is None and spec.dedicated:
            return Refusal(no_such_queue(spec))
        if queue is not None and queue.consumers and spec.consume:
            partitions = queue.partitions
            if spec.partitions != (partitions and partitions.count):
                return Outage("It waits for the end of a member with another count of partitions.")
            if partitions is not None and spec.partition in partitions.owners:
                return PartitionTaken("Another member has it.")
        exchanges = (self._broker.exchange(binding.exchange) for binding in spec.bindings)
        return next((Refusal(one.text) for one in exchanges if isinstance(one, Failure)), None)

    def _schedule(self, queue: MemoryQueue) -> None:
        # A turn follows every call, so the driver need not wake itself.
        self._monitor.turn_coming = True
        queue.schedule()

    def _end(self, handle: ChannelHandle, cause: Outage | None, last_tag: int | None) -> None:
        if consuming := self._channels.pop(handle):
            queue, consumer = consuming
            with self._monitor:
                queue.cancel(consumer, last_tag)
        handle.ended(cause)

    def _next_due(self) -> float | None:
        """When more events are due for a consumer, as `ConnectionDriver.probe` defines it."""
        times = []
        for queue in self._broker.nonempty:
            if not queue.is_consumed:
                continue
            queue.expire()
            due = 0 if queue.waiting or queue.overflowed else queue.retries.due
            if due is not None:
                taking = queue.expected or any(consumer.window for consumer in queue.consumers)
                unreadable = queue.stored_name in self._monitor.stall_causes
                stuck = unreadable and queue.backlog.peek() is None
                times.append(due if taking and not stuck else math.inf)
        return min(times, default=None)

"""The consuming side: each turn deals out what has come into the queues that changed."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from actors.ports import Outage, Refusal, Wait
from eventbus.transports.memory._consumer import MemoryConsumer
from eventbus.transports.memory._topology import missing

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.messages import Acks
    from actors.model import Delivery, Outgoing, QueueSpec
    from actors.ports import ChannelHandle, DriverListener
    from eventbus.transports.memory._queue import MemoryQueue
    from eventbus.transports.memory._topology import MemoryBroker


class MemoryDriver:
    """See `ConnectionDriver`."""

    def __init__(self, broker: MemoryBroker, listener: DriverListener) -> None:
        self._broker = broker
        self._monitor = broker.monitor
        self._listener = listener
        self._handles: dict[ChannelHandle, MemoryConsumer | None] = {}
        self._probes: list[Callable[[float | None], None]] = []
        self._trouble: str | None = None

    def connect(self) -> str:
        with self._monitor:
            self._monitor.listener = self._listener
            self._monitor.woken = True
        return "this process"

    def abort(self) -> None:
        """Nothing here blocks."""

    def fileno(self) -> int | None:
        return None

    def turn(self) -> Wait:
        monitor = self._monitor
        probes, self._probes = self._probes, []
        with monitor:
            monitor.woken = True
            monitor.run_timers(time.monotonic())
            changed, monitor.changed = monitor.changed, {}
            batches = [batch for queue in changed for batch in self._deal(queue)]
            orphans = [
                consumer.handle
                for queue in changed
                if queue.removed and queue.spec.dedicated
                for consumer in queue.consumers
            ]
            due = self._next_due() if probes else None
            drops = dict(monitor.drops)
            monitor.drops.clear()
            trouble = next(iter(monitor.troubles.values()), None)
            timer = 0 if monitor.changed else monitor.next_timer
            monitor.woken = False
        for handle, deliveries in batches:
            handle.deliver(deliveries)
        for handle in orphans:
            self._end(handle)
            handle.ended(Outage("Its queue was deleted."))
        for reason, count in drops.items():
            self._listener.dropped(count, reason)
        if trouble != self._trouble:
            self._trouble = trouble
            self._listener.hindered(trouble)
        for answer in probes:
            answer(due)
        return Wait(None if timer is None else max(timer - time.monotonic(), 0))

    def open(self, handle: ChannelHandle) -> None:
        spec = handle.queue
        if spec is None:
            raise TypeError("The in-process transport publishes through its inlet, not by a flow")
        with self._monitor:
            queue = self._broker.declare(spec)
            problem = self._problem(spec, queue)
            if queue is not None:
                queue.awaited.discard(id(spec))
            if problem is None:
                self._handles[handle] = None
                if queue is not None and spec.consume:
                    consumer = self._handles[handle] = MemoryConsumer(handle, queue)
                    queue.consumers.append(consumer)
                    self._look_at(queue)
        if problem is None:
            handle.opened()
        else:
            handle.ended(Refusal(problem))

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        raise TypeError("The in-process transport publishes through its inlet, not by a flow")

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if (consumer := self._handles.get(handle)) is not None:
            with self._monitor:
                self._look_at(consumer.queue)
                consumer.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if (consumer := self._handles.get(handle)) is not None:
            with self._monitor:
                consumer.window = window
                self._look_at(consumer.queue)

    def close(self, handle: ChannelHandle) -> None:
        # A transient queue goes when it is forgotten, so it outlasts a restart of its Channel.
        if handle in self._handles:
            self._end(handle)
            handle.ended()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        self._probes.append(answer)

    def disconnect(self, *, graceful: bool) -> None:
        with self._monitor:
            if self._monitor.listener is self._listener:
                self._monitor.listener = None
            for handle, consumer in self._handles.items():
                if consumer is not None:
                    consumer.leave()
                    if handle.queue is not None and self._broker.is_expected(handle.queue):
                        consumer.queue.awaited.add(id(handle.queue))
            self._handles.clear()

    def _problem(self, spec: QueueSpec, queue: MemoryQueue | None) -> str | None:
        if queue is None and spec.dedicated:
            return missing(spec)
        for binding in spec.bindings:
            if binding.exchange is not None and (
                why := self._broker.router.conflict(binding.exchange)
            ):
                return why
        return None

    def _look_at(self, queue: MemoryQueue) -> None:
        # A turn follows every call, so the driver need not wake itself.
        self._monitor.woken = True
        self._monitor.touch(queue)

    def _end(self, handle: ChannelHandle) -> None:
        if (consumer := self._handles.pop(handle)) is not None:
            with self._monitor:
                consumer.leave()

    def _deal(self, queue: MemoryQueue) -> Iterator[tuple[ChannelHandle, list[Delivery]]]:
        """Share a queue's events among the consumers that have room, in turns."""
        # First of all, since `offer` takes no lock: what it adds from now on, it tells us of.
        queue.noticed = False
        consumers = queue.consumers
        ready = [consumer for consumer in consumers if consumer.room > 0]
        overflowed = list(consumers[0].take_overflowed()) if queue.overflowed and consumers else []
        if overflowed:
            yield consumers[0].handle, overflowed
        # The fullest go first, so that the others share what those have no room for.
        ready.sort(key=lambda consumer: min(consumer.room, len(queue.backlog)))
        for served, consumer in enumerate(ready):
            share = math.ceil(len(queue.backlog) / (len(ready) - served))
            if deliveries := consumer.take(min(share, consumer.room)):
                consumers.remove(consumer)
                consumers.append(consumer)
                yield consumer.handle, deliveries
        queue.shrank()
        left = len(queue.backlog) > 0
        if left and (queue.durable or all(consumer.room <= 0 for consumer in consumers)):
            # It waits for the store or for a settlement, and either brings the driver back.
            queue.noticed = True
        if left or queue.overflowed or queue.parking.due is not None:
            self._broker.busy.add(queue)
        else:
            self._broker.busy.discard(queue)

    def _next_due(self) -> float | None:
        times = []
        for queue in self._broker.busy:
            if not (queue.consumers or queue.awaited):
                continue
            queue.expire()
            due = 0 if len(queue.backlog) or queue.overflowed else queue.parking.due
            if due is not None:
                taking = queue.awaited or any(consumer.window for consumer in queue.consumers)
                stuck = queue.stored_name in self._monitor.troubles and queue.backlog.peek() is None
                times.append(due if taking and not stuck else math.inf)
        return min(times, default=None)

"""The consuming side: each turn deals out what has come into the queues that changed."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from actors.ports import Outage, Refusal, Wait
from eventbus.transports.local._consumer import Consumer
from eventbus.transports.local._hub import missing

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.messages import Acks
    from actors.ports import Flow, Host
    from actors.values import Delivery, Outgoing, Source
    from eventbus.transports.local._hub import Hub
    from eventbus.transports.local._queue import Queue


class LocalWire:
    """See `Wire`."""

    def __init__(self, hub: Hub, host: Host) -> None:
        self._hub = hub
        self._monitor = hub.monitor
        self._host = host
        self._flows: dict[Flow, Consumer | None] = {}
        self._probes: list[Callable[[float | None], None]] = []
        self._trouble: str | None = None

    def connect(self) -> str:
        with self._monitor:
            self._monitor.host = self._host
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
                consumer.flow
                for queue in changed
                if queue.removed and queue.source.dedicated
                for consumer in queue.consumers
            ]
            due = self._next_due() if probes else None
            drops = dict(monitor.drops)
            monitor.drops.clear()
            trouble = next(iter(monitor.troubles.values()), None)
            timer = 0 if monitor.changed else monitor.next_timer
            monitor.woken = False
        for flow, deliveries in batches:
            flow.deliver(deliveries)
        for flow in orphans:
            self._end(flow)
            flow.ended(Outage("Its queue was deleted."))
        for reason, count in drops.items():
            self._host.dropped(count, reason)
        if trouble != self._trouble:
            self._trouble = trouble
            self._host.hindered(trouble)
        for answer in probes:
            answer(due)
        return Wait(None if timer is None else max(timer - time.monotonic(), 0))

    def open(self, flow: Flow) -> None:
        source = flow.source
        if source is None:
            raise TypeError("The in-process transport publishes through its inlet, not by a flow")
        with self._monitor:
            queue = self._hub.declare(source)
            problem = self._problem(source, queue)
            if queue is not None:
                queue.awaited.discard(id(source))
            if problem is None:
                self._flows[flow] = None
                if queue is not None and source.consume:
                    consumer = self._flows[flow] = Consumer(flow, queue)
                    queue.consumers.append(consumer)
                    self._look_at(queue)
        if problem is None:
            flow.opened()
        else:
            flow.ended(Refusal(problem))

    def publish(self, flow: Flow, first: int, batch: Sequence[Outgoing]) -> None:
        raise TypeError("The in-process transport publishes through its inlet, not by a flow")

    def settle(self, flow: Flow, acks: Acks) -> None:
        if (consumer := self._flows.get(flow)) is not None:
            with self._monitor:
                self._look_at(consumer.queue)
                consumer.settle(acks)

    def resize(self, flow: Flow, window: int) -> None:
        if (consumer := self._flows.get(flow)) is not None:
            with self._monitor:
                consumer.window = window
                self._look_at(consumer.queue)

    def close(self, flow: Flow) -> None:
        # A transient queue goes when it is forgotten, so it outlasts a restart of its Channel.
        if flow in self._flows:
            self._end(flow)
            flow.ended()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        self._probes.append(answer)

    def disconnect(self, *, graceful: bool) -> None:
        with self._monitor:
            if self._monitor.host is self._host:
                self._monitor.host = None
            for flow, consumer in self._flows.items():
                if consumer is not None:
                    consumer.leave()
                    if flow.source is not None and self._hub.is_expected(flow.source):
                        consumer.queue.awaited.add(id(flow.source))
            self._flows.clear()

    def _problem(self, source: Source, queue: Queue | None) -> str | None:
        if queue is None and source.dedicated:
            return missing(source)
        for binding in source.bindings:
            if binding.exchange is not None and (
                why := self._hub.router.conflict(binding.exchange)
            ):
                return why
        return None

    def _look_at(self, queue: Queue) -> None:
        # A turn follows every call, so the wire need not wake itself.
        self._monitor.woken = True
        self._monitor.touch(queue)

    def _end(self, flow: Flow) -> None:
        if (consumer := self._flows.pop(flow)) is not None:
            with self._monitor:
                consumer.leave()

    def _deal(self, queue: Queue) -> Iterator[tuple[Flow, list[Delivery]]]:
        """Share a queue's events among the consumers that have room, in turns."""
        # First of all, since `offer` takes no lock: what it adds from now on, it tells us of.
        queue.noticed = False
        consumers = queue.consumers
        ready = [consumer for consumer in consumers if consumer.room > 0]
        overflowed = list(consumers[0].take_overflowed()) if queue.overflowed and consumers else []
        if overflowed:
            yield consumers[0].flow, overflowed
        # The fullest go first, so that the others share what those have no room for.
        ready.sort(key=lambda consumer: min(consumer.room, len(queue.backlog)))
        for served, consumer in enumerate(ready):
            share = math.ceil(len(queue.backlog) / (len(ready) - served))
            if deliveries := consumer.take(min(share, consumer.room)):
                consumers.remove(consumer)
                consumers.append(consumer)
                yield consumer.flow, deliveries
        queue.shrank()
        left = len(queue.backlog) > 0
        if left and (queue.durable or all(consumer.room <= 0 for consumer in consumers)):
            # It waits for the store or for a settlement, and either brings the wire back.
            queue.noticed = True
        if left or queue.overflowed or queue.parking.due is not None:
            self._hub.busy.add(queue)
        else:
            self._hub.busy.discard(queue)

    def _next_due(self) -> float | None:
        times = []
        for queue in self._hub.busy:
            if not (queue.consumers or queue.awaited):
                continue
            queue.expire()
            due = 0 if len(queue.backlog) or queue.overflowed else queue.parking.due
            if due is not None:
                taking = queue.awaited or any(consumer.window for consumer in queue.consumers)
                stuck = queue.shelf_name in self._monitor.troubles and queue.backlog.peek() is None
                times.append(due if taking and not stuck else math.inf)
        return min(times, default=None)

"""Notices when what the consumers have declared is deleted, and keeps it from expiring."""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain

from actors.model import ToExchange
from actors.ports import Outage, TopologyLost
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._consumer import AmqpConsumer
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._quorum_renewal import QuorumRenewer
from eventbus.transports.amqp._retry_mover import RetryQueue, retry_queues
from eventbus.transports.amqp._session import AmqpSession, JobResult
from eventbus.transports.amqp._topology import canary_name

log = logging.getLogger("eventbus")

_PERIOD = 1.0  # Seconds between two checks for deleted exchanges and queues.
_CANARY_GAP = 3.0
_SECONDS_PER_BINDING = 0.02  # Without a canary, bounds the load that binding puts on the broker.
_QUEUES_PER_ROUND = 10
_MISSING_PERIOD = 60.0  # The broker logs an error for each look at a queue that is missing.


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
        self._bound = monotonic()
        """When the bindings were last known to be there."""
        self._rebind_at = monotonic() + 2 * _PERIOD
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

    def _on_checked(self, asked: float, result: JobResult) -> None:
        found, self._asking = not isinstance(result, CloseReason), False
        # A process that was held up for long may have missed a whole gap.
        long_ago = monotonic() - self._bound >= _CANARY_GAP
        if found != self._canary_exists:
            self._set_canary(exists=found)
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

    def _set_canary(self, *, exists: bool) -> None:
        # If a new canary is deleted at once, a bus that never saw it may replace it unnoticed.
        self._rebind_at = monotonic() + 2 * _PERIOD if exists else math.inf
        self._canary_exists = exists
        self._bind()

    def _on_canary_declared(self, result: JobResult) -> None:
        if isinstance(result, CloseReason):
            self._may_declare = result.is_not_found()
            # Unbound, it would never vanish, and would mislead every other bus.
            self._session.ask([_frames.delete_exchange(self._canary)], lambda _: None)
        self._set_canary(exists=not isinstance(result, CloseReason))

    def _bind(self) -> None:
        self._asking = True
        topology = self._session.topology
        consumers = [consumer for consumer in self.consumers if consumer.is_open]
        calls = topology.ensure_exchanges([self._exchange])
        for consumer in consumers:
            calls += topology.bind(consumer.layout, self._exchange)
        self._session.ask(calls, partial(self._on_bound, consumers))

    def _on_bound(self, consumers: list[AmqpConsumer], result: JobResult) -> None:
        if not isinstance(result, CloseReason):
            self._asking, self._bound = False, monotonic()
        elif all(consumer.is_open for consumer in consumers) and consumers:
            raise TopologyLost(f"Bindings to {self._exchange.name!r} may be lost: {result.text}")
        elif consumers:  # A queue went with its channel meanwhile.
            self._bind()
        else:
            self._asking = False


class _QueueRenewer:
    """Looks up retry and dead-letter queues in turn, so that an `expires` policy spares them.

    Such a policy deletes a queue with no consumer, whatever it holds. A look-up counts as use of a
    classic queue, and finds a queue of either type that is gone. `QuorumRenewer` does the rest.
    """

    def __init__(
        self,
        session: AmqpSession,
        consumers: Collection[AmqpConsumer],
        on_retries: Callable[[RetryQueue], None],
    ) -> None:
        self._session, self._consumers, self._on_retries = session, consumers, on_retries
        self._round: list[tuple[AmqpConsumer, str]] = []
        self._missing: dict[str, float] = {}
        """When to look again for each queue that the bus cannot provide."""
        self._asking = False

    def check(self, now: float) -> None:
        if self._asking:
            return
        if not self._round:
            self._missing = {name: due for name, due in self._missing.items() if due > now}
            self._round = [(one, name) for one in self._consumers for name in self._names(one)]
        batch, self._round = self._round[:_QUEUES_PER_ROUND], self._round[_QUEUES_PER_ROUND:]
        calls = [
            _frames.find_queue(name)._replace(tolerates=partial(self._on_refused, consumer, name))
            for consumer, name in batch
            if consumer.is_open
        ]
        self._asking = True
        self._session.ask(calls, partial(self._on_checked, {one for one, _ in batch}))

    def _names(self, consumer: AmqpConsumer) -> set[str]:
        layout, unwatched = consumer.layout, consumer.unwatched_queues
        names = set() if layout.private else set(layout.queues) - {layout.queue}
        if self._session.topology.mode == "assume":  # Otherwise the watcher looks these up.
            return names.union(unwatched) - self._missing.keys()
        return names.difference(unwatched, self._missing)

    def _on_checked(self, consumers: set[AmqpConsumer], result: JobResult) -> None:
        self._asking = False
        if not isinstance(result, CloseReason) and (names := _frames.queues_with_messages(result)):
            for consumer in consumers:
                for queue in retry_queues(consumer.spec, consumer.layout):
                    if queue.name in names:
                        self._on_retries(queue)

    def _on_refused(self, consumer: AmqpConsumer, name: str, reason: CloseReason) -> bool:
        self._missing[name] = monotonic() + _MISSING_PERIOD
        layout, topology = consumer.layout, self._session.topology
        if not (consumer.is_open and reason.is_not_found() and topology.declares(layout)):
            return True

        def on_declared(result: JobResult) -> None:
            if result and not isinstance(result, CloseReason):
                self._missing.pop(name, None)
                log.warning(
                    "The queue %r was gone, with any events in it, and is declared again. If an "
                    "`expires` policy removed it, exempt retry and dead-letter queues from that.",
                    name,
                )

        self._session.ask([topology.ensure_queue(layout, name)], on_declared)
        return True


class TopologyWatcher:
    """Notices what RabbitMQ deletes in silence: bindings, and queues that have no consumer.

    `consumers` is a live view of one connection's consumers. `on_retries` is called now and then
    with each of their retry queues that is not empty.
    """

    def __init__(
        self,
        session: AmqpSession,
        consumers: Collection[AmqpConsumer],
        on_retries: Callable[[RetryQueue], None],
        quorum: QuorumRenewer,
    ) -> None:
        self._running = False
        self._quorum = quorum
        self._session, self._consumers = session, consumers
        self._watchers: dict[ToExchange, _ExchangeWatcher] = {}
        self._renewer = _QueueRenewer(session, consumers, on_retries)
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

    def close(self) -> None:
        """Call this when the connection ends."""
        self._quorum.close()

    def _check(self) -> None:
        self._running = bool(self._consumers)
        if self._running:
            self._session.after(_PERIOD, self._check)
        now = monotonic()
        for watcher in self._watchers.values():
            watcher.check(now)
        self._renewer.check(now)
        if now >= self._quorum.due:
            self._quorum.renew({*chain(*map(_unused_quorum_queues, self._consumers))}, now)
        if self._session.topology.mode == "assume" or self._asking:
            return
        self._round = self._round or list(self._consumers)
        batch, self._round = self._round[:_QUEUES_PER_ROUND], self._round[_QUEUES_PER_ROUND:]
        for consumer in batch:
            if consumer.is_open and (names := consumer.unwatched_queues):
                self._asking += 1
                calls = [_frames.find_queue(name) for name in names]
                self._session.ask(calls, partial(self._on_found, consumer))

    def _on_found(self, consumer: AmqpConsumer, result: JobResult) -> None:
        self._asking -= 1
        if isinstance(result, CloseReason) and result.is_not_found():
            consumer.close(Outage(f"A queue is gone: {result.text}"))


def _unused_quorum_queues(consumer: AmqpConsumer) -> list[str]:
    """Leaves out a queue with a single active consumer, as a renewal could become that one."""
    layout = consumer.layout
    return [
        name
        for name, arguments in layout.queues.items()
        if consumer.is_open
        and (name != layout.queue or name in consumer.unwatched_queues)
        and arguments.get("x-queue-type") == "quorum"
        and not arguments.get("x-single-active-consumer")
    ]

"""Notices what RabbitMQ deletes without a word: bindings, and queues that have no consumer.

A deleted exchange takes its bindings along, and finding the exchange proves nothing, since another
process may have declared it again. So all buses share a canary for each exchange: an auto-delete
exchange whose only binding leads to it, and which therefore vanishes with it. Each bus looks for
the canary every second. Whoever misses it binds again, and leaves it missing for a few seconds
more, so that every other bus misses it too. A bus that may not make a canary just binds again from
time to time.
"""

from __future__ import annotations

import math
import time
from functools import partial
from typing import TYPE_CHECKING

from actors.ports import Outage, TopologyLost
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._topology import canary_name

if TYPE_CHECKING:
    from actors.values import ToExchange
    from eventbus.transports.amqp._admin_channels import Answer
    from eventbus.transports.amqp._intake import AmqpConsumer
    from eventbus.transports.amqp._session import AmqpSession

_PERIOD = 1.0
_MOURNING = 3.0
_SECONDS_A_BINDING = 0.02  # Without a canary, bounds the load that binding puts on the broker.
_QUEUES_A_ROUND = 10


class _ExchangeWatcher:
    """Over the bindings to one exchange."""

    def __init__(self, session: AmqpSession, exchange: ToExchange) -> None:
        self.consumers: dict[AmqpConsumer, None] = {}
        self._session = session
        self._exchange = exchange
        self._canary = canary_name(exchange.name)
        self._may_plant = session.topology.mode == "declare"
        self._planted = self._may_plant
        self._bound = time.monotonic()
        """When the bindings were last known to be there."""
        self._doubted_until = time.monotonic() + 2 * _PERIOD
        """When to bind once more, though the canary is there."""
        self._asking = False

    def look(self, now: float) -> None:
        if self._asking:
            return
        if self._may_plant:
            self._asking = True
            call = _frames.find_exchange(self._canary)
            self._session.admin.ask([call], partial(self._on_sought, now))
        elif now - self._bound >= max(_MOURNING, len(self.consumers) * _SECONDS_A_BINDING):
            self._bind()

    def _on_sought(self, asked: float, answer: Answer) -> None:
        found, self._asking = not isinstance(answer, CloseReason), False
        # A process that was held up for long may have missed a whole gap.
        long_ago = time.monotonic() - self._bound >= _MOURNING
        if found != self._planted:
            self._note(planted=found)
        elif not found and long_ago:
            self._plant()
        elif found and (long_ago or asked >= self._doubted_until):
            self._doubted_until = math.inf
            self._bind()
        elif found:
            self._bound = asked

    def _note(self, *, planted: bool) -> None:
        # If a new canary dies young, a bus that never saw it may plant the next before we look.
        self._doubted_until = time.monotonic() + 2 * _PERIOD if planted else math.inf
        self._planted = planted
        self._bind()

    def _plant(self) -> None:
        self._asking = True
        calls = [
            *self._session.topology.provide_exchanges([self._exchange]),
            _frames.declare_exchange(self._canary, "fanout", canary=True),
            _frames.bind_exchange(self._canary, self._exchange.name),
        ]
        self._session.admin.ask(calls, self._on_planted)

    def _on_planted(self, answer: Answer) -> None:
        if isinstance(answer, CloseReason):
            self._may_plant = answer.code == 404
            # Unbound, it would never vanish, and would lull every other bus.
            self._session.admin.ask([_frames.delete_exchange(self._canary)], lambda _: None)
        self._note(planted=not isinstance(answer, CloseReason))

    def _bind(self) -> None:
        self._asking = True
        topology = self._session.topology
        consumers = [consumer for consumer in self.consumers if consumer.is_open]
        calls = topology.provide_exchanges([self._exchange])
        for consumer in consumers:
            calls += topology.bind(consumer.layout, self._exchange)
        self._session.admin.ask(calls, partial(self._on_bound, consumers))

    def _on_bound(self, consumers: list[AmqpConsumer], answer: Answer) -> None:
        if not isinstance(answer, CloseReason):
            self._asking, self._bound = False, time.monotonic()
        elif all(consumer.is_open for consumer in consumers) and consumers:
            raise TopologyLost(f"Bindings to {self._exchange.name!r} may be lost: {answer.text}")
        elif consumers:  # A queue went with its channel meanwhile.
            self._bind()
        else:
            self._asking = False


class TopologyWatcher:
    """Over all sources of one connection."""

    def __init__(self, session: AmqpSession) -> None:
        self._running = False
        self._session = session
        self._lookouts: dict[ToExchange, _ExchangeWatcher] = {}
        self._round: list[AmqpConsumer] = []
        self._asking = 0

    def add(self, consumer: AmqpConsumer) -> None:
        """Its channel is about to open."""
        if not self._running:
            self._running = True
            self._session.after(_PERIOD, self._look)
        for exchange in consumer.layout.exchanges:
            if exchange.name.startswith("amq."):
                continue  # These cannot be deleted.
            if exchange not in self._lookouts:
                self._lookouts[exchange] = _ExchangeWatcher(self._session, exchange)
            self._lookouts[exchange].consumers[consumer] = None

    def remove(self, consumer: AmqpConsumer) -> None:
        """Its channel has ended."""
        for exchange in consumer.layout.exchanges:
            if lookout := self._lookouts.get(exchange):
                del lookout.consumers[consumer]
                if not lookout.consumers:
                    del self._lookouts[exchange]

    def _look(self) -> None:
        self._running = bool(self._session.consumers)
        if self._running:
            self._session.after(_PERIOD, self._look)
        now = time.monotonic()
        for lookout in self._lookouts.values():
            lookout.look(now)
        if self._session.topology.mode != "assume" and not self._asking:
            self._look_for_queues()

    def _look_for_queues(self) -> None:
        self._round = self._round or list(self._session.consumers.values())
        turn, self._round = self._round[:_QUEUES_A_ROUND], self._round[_QUEUES_A_ROUND:]
        for consumer in turn:
            if consumer.is_open and (names := consumer.unguarded):
                self._asking += 1
                calls = [_frames.find_queue(name) for name in names]
                self._session.admin.ask(calls, partial(self._on_found, consumer))

    def _on_found(self, consumer: AmqpConsumer, answer: Answer) -> None:
        self._asking -= 1
        if isinstance(answer, CloseReason) and answer.code == 404:
            consumer.close(Outage(f"A queue is gone: {answer.text}"))

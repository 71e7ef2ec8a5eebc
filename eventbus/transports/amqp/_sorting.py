"""The consumers that put a quorum queue's returned events back in order.

A quorum queue hands out returned events in the order of their return. If a channel is lost before
it has fetched all that an earlier one returned, that is not the order of their publishing. But of
two events the earlier has been returned at least as often, and is ahead if they are level. So all
returned events are gathered before any is delivered, and are sorted by that count. This assumes
that no other client consumes the queue.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from actors.model import EMPTY, Delivery
from eventbus.transports._amqp_common import RETURNS
from eventbus.transports.amqp import _codec
from eventbus.transports.amqp._consumer import AmqpConsumer
from eventbus.transports.amqp._frames import CloseReason

LOOK_EVERY = 0.05
_LAG_LOOKS = 20
"""A new consumer's first deliveries can lag behind the count that no longer includes them. So after
the window has grown, the queue must look empty this many more times."""
_LEAST_STEP = 16
_MOST_GATHERED_BYTES = 64 << 20
_DEFAULT_DELIVERY_LIMIT = 20
_MOST_RETURNS_AT_START = 2
"""A new process gathers only events that were returned at most this often. Otherwise a crash loop
would take all of them past a `delivery-limit` policy, which a client cannot see."""
_SPARE_RETURNS = 5
"""Gathering leaves an event this much of its delivery limit, or half of a small one."""


class SortingConsumer(AmqpConsumer):
    """Gathers the returned events, if a subclass asks for that by setting `_gathered` to a list.

    The subclass then calls `_watch_gathering`, which ends in `_on_gathered`.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gathered: list[Delivery] | None = None
        """The first deliveries, held until their order is sure."""
        self._returns: dict[int, int] = {}
        """How often each of those has been returned, by its tag."""
        self._most_gathered = 65_535
        self._looks_left = 0

    @property
    def _reads_returns(self) -> bool:
        """Whether `_returns` is filled in, which needs the slow way of decoding."""
        return self._gathered is not None

    def on_bulk(self, data: bytes, at: int) -> int:
        return at if self._reads_returns else super().on_bulk(data, at)

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        super().on_content(method, properties, body)
        if self._reads_returns and not self._closing and self._batch[-1].redelivered:
            returns = _codec.parse(b"", properties, b"")[1].get(RETURNS)
            if isinstance(returns, int):  # Only a quorum queue counts them.
                self._returns[self._tag] = returns

    def _deliver(self, batch: list[Delivery]) -> None:
        if (gathered := self._gathered) is None:
            super()._deliver(batch)
            return
        gathered += batch
        if self._window and len(gathered) >= self._window.size and not self._has_all(gathered):
            self._window.resize(min(len(gathered) * 3 // 2 + _LEAST_STEP, self._most_gathered))
            self._looks_left = _LAG_LOOKS

    def _watch_gathering(self, before: int = 0, ready: int = 1, consumers: int = 0) -> None:
        """Call `_on_gathered` if all returned events have come, or else look again soon.

        The arguments are from the last look: how many were gathered, and the queue's counts.
        """
        gathered, window = self._gathered, self._window
        if gathered is None or window is None or self._closing:
            return
        # A quorum queue that has no leader says that it is empty, and has no consumers.
        empty = bool(consumers) and not ready and len(gathered) == before
        if self._has_all(gathered) or (empty and not self._looks_left):
            self._on_gathered(gathered)
        else:
            self._looks_left -= empty
            look = partial(self._watch_gathering, len(gathered))
            self._session.after(LOOK_EVERY, partial(window.count, [self.layout.queue], look))

    def _has_all(self, gathered: list[Delivery]) -> bool:
        """Whether no returned event is still to come that may belong ahead of these."""
        return bool(gathered) and gathered[-1].tag not in self._returns

    def _on_gathered(self, gathered: list[Delivery]) -> None:
        """Stop gathering, and deliver in order."""
        self._gathered = None
        gathered.sort(key=lambda one: -self._returns.get(one.tag, 0))
        self._returns.clear()
        if gathered:
            self._deliver(gathered)


class KeyedConsumer(SortingConsumer):
    """Consumes a group or a `Queue` for a subscription with `key=`.

    Gathering has a price: a slow handler may need longer than `consumer_timeout` for all returned
    events, and another loss counts against the delivery limit of each. So this gathers only when
    the last channel on a quorum queue may have left some unfetched, and only within bounds. A
    bus's first channel assumes so, as it knows nothing of the process before it.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._most_gathered = self.spec.prefetch
        self._left_unfetched = self._session.topology.left_unfetched
        self._left_by_last = self._left_unfetched.get(self.layout.queue, _MOST_RETURNS_AT_START)
        self._catching_up = False
        """Whether returned events may still wait, which this channel takes at its usual pace."""

    def resize(self, window: int) -> None:
        if self._gathered is None:
            super().resize(window)
        else:
            self.window = window  # It applies when the gathering ends.

    def on_closed(self, reason: CloseReason | None) -> None:
        clean = reason is None and self._cause is None
        if clean and self._catching_up and (self._tag or not self._left_by_last):
            self._caught_up()  # `Window.close` has fetched the rest.
        super().on_closed(reason)

    @property
    def _reads_returns(self) -> bool:
        return self._catching_up or self._gathered is not None

    def _consume(self) -> None:
        if self.handle.capabilities.counts_returns:
            self._catching_up, self._left_unfetched[self.layout.queue] = True, math.inf
        super()._consume()

    def _count(self, done: Callable[[int], None]) -> None:
        super()._count(lambda ready: done(ready + len(self._gathered or ())))

    def _deliver(self, batch: list[Delivery]) -> None:
        if not self._catching_up:
            super()._deliver(batch)
        elif batch[0].tag == 1 and self._must_gather(self._returns.get(1, 0)):
            self._catching_up, self._gathered = False, []
            super()._deliver(batch)
            self._watch_gathering()
        else:
            if batch[-1].tag in self._returns:
                left, queue = self._left_unfetched, self.layout.queue
                left[queue] = min(left[queue], *self._returns.values())
            else:  # An event comes for the first time only after all the returned ones.
                self._caught_up()
            self._returns.clear()
            super()._deliver(batch)

    def _must_gather(self, returns: int) -> bool:
        """Whether the queue's first event, returned this often, is one that was left unfetched."""
        arguments = self.layout.queues.get(self.layout.queue, EMPTY)
        limit = arguments.get("x-delivery-limit", _DEFAULT_DELIVERY_LIMIT)
        near_limit = isinstance(limit, int) and 0 <= limit <= returns + min(returns, _SPARE_RETURNS)
        return 0 < returns <= self._left_by_last and not near_limit

    def _caught_up(self) -> None:
        self._catching_up = False
        self._left_unfetched[self.layout.queue] = 0

    def _has_all(self, gathered: list[Delivery]) -> bool:
        return (
            super()._has_all(gathered)
            or len(gathered) >= self._most_gathered
            or sum([one.size for one in gathered]) >= _MOST_GATHERED_BYTES
            or bool(self._window and self._window.is_fixed)
        )

    def _on_gathered(self, gathered: list[Delivery]) -> None:
        returns = [self._returns.get(one.tag, 0) for one in gathered]
        # The queue takes events back in its own order. So if they move, the next channel sorts too.
        if returns == sorted(returns, reverse=True):
            self._caught_up()
        super()._on_gathered(gathered)
        self.resize(self.window)

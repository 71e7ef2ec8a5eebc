"""The consumers that put a quorum queue's returned events back in order.

A quorum queue hands out returned events in the order of their return. If a channel is lost before
it has fetched all that an earlier one returned, that is not the order of their publishing. But of
two events the earlier has been returned at least as often, and is ahead if they are level. So all
returned events are gathered before any is delivered, and are sorted by that count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from actors.model import Delivery
from eventbus.transports._amqp_common import RETURNS
from eventbus.transports.amqp import _codec
from eventbus.transports.amqp._consumer import AmqpConsumer
from eventbus.transports.amqp._frames import CloseReason

LOOK_EVERY = 0.05
_LEAST_STEP = 16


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

    def on_bulk(self, data: bytes, at: int) -> int:
        return super().on_bulk(data, at) if self._gathered is None else at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        super().on_content(method, properties, body)
        if self._gathered is not None and not self._closing and self._batch[-1].redelivered:
            returns = _codec.parse(b"", properties, b"")[1].get(RETURNS)
            if isinstance(returns, int):  # Only a quorum queue counts them.
                self._returns[self._tag] = returns

    def _deliver(self, batch: list[Delivery]) -> None:
        if (gathered := self._gathered) is None:
            super()._deliver(batch)
            return
        gathered += batch
        if self._window and len(gathered) >= self._window.size and not self._has_all(gathered):
            self._window.resize(len(gathered) * 3 // 2 + _LEAST_STEP)

    def _watch_gathering(self, before: int = 0, ready: int = 1, consumers: int = 0) -> None:
        """Call `_on_gathered` if all returned events have come, or else look again soon.

        The arguments are from the last look: how many were gathered, and the queue's counts.
        """
        gathered, window = self._gathered, self._window
        if gathered is None or window is None or self._closing:
            return
        # A quorum queue that has no leader says that it is empty, and has no consumers.
        if self._has_all(gathered) or (consumers and not ready and len(gathered) == before):
            self._on_gathered(gathered)
        else:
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
    """Consumes a queue, that may be a quorum queue, for a subscription with `key=`.

    It gathers only if this bus's last channel on the queue may have left it out of order. To hold
    all returned events may take a slow handler longer than `consumer_timeout` allows.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unordered = self._session.topology.unordered_queues
        self._reordered = False
        """Whether the sort has moved events. The queue will take them back in its own order."""

    def resize(self, window: int) -> None:
        if self._gathered:  # Gathering sets the window until it ends.
            self.window = window
        else:
            super().resize(window)

    def on_closed(self, reason: CloseReason | None) -> None:
        clean = reason is None and self._cause is None
        if clean and self._gathered is None and not self._reordered:
            self._unordered.discard(self.layout.queue)  # `Window.close` has fetched the rest.
        super().on_closed(reason)

    def _consume(self) -> None:
        if not self.handle.capabilities.requeue:
            self._gathered = [] if self.layout.queue in self._unordered else None
            self._unordered.add(self.layout.queue)
        super()._consume()

    def _count(self, done: Callable[[int], None]) -> None:
        super()._count(lambda ready: done(ready + len(self._gathered or ())))

    def _deliver(self, batch: list[Delivery]) -> None:
        first = self._gathered == []
        if self._gathered is None and not (self._reordered or batch[-1].redelivered):
            self._unordered.discard(self.layout.queue)
        super()._deliver(batch)
        if first:
            self._watch_gathering()

    def _has_all(self, gathered: list[Delivery]) -> bool:
        # A window that never changes takes at once all that it has returned.
        fixed = self.window == self.spec.prefetch or bool(self._window and self._window.is_fixed)
        return fixed or super()._has_all(gathered)

    def _on_gathered(self, gathered: list[Delivery]) -> None:
        returns = [self._returns.get(one.tag, 0) for one in gathered]
        self._reordered = returns != sorted(returns, reverse=True)
        super()._on_gathered(gathered)
        self.resize(self.window)

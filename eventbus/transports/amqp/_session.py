"""What the channels of one connection share."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import time
from typing import TYPE_CHECKING

from actors.supervision import Setback
from eventbus.transports.amqp._admin_channels import AdminChannels
from eventbus.transports.amqp._decoder import AmqpDecoder
from eventbus.transports.amqp._kombu import log_in
from eventbus.transports.amqp._link import AmqpConnection
from eventbus.transports.amqp._watch import TopologyWatcher

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.ports import ChannelHandle, Wait
    from eventbus._brokers._broker import Broker
    from eventbus.transports._dial import Dialer
    from eventbus.transports.amqp._intake import AmqpConsumer
    from eventbus.transports.amqp._publisher import AmqpPublisher
    from eventbus.transports.amqp._topology import Topology

_LEAVE_TAKING = 1.0


def connect(
    broker: Broker, dialer: Dialer, name: str, hindered: Callable[[str | None], None]
) -> AmqpConnection:
    """To the first host that will have us. `name` is what the broker's operator sees."""
    return AmqpConnection(
        dialer.first(lambda endpoint: log_in(broker, dialer, endpoint, name)), hindered
    )


class AmqpSession:
    """A connection, with its channels that have not ended."""

    def __init__(self, link: AmqpConnection, topology: Topology) -> None:
        self.link = link
        self.topology = topology
        self.admin = AdminChannels(link)
        self.decoder = AmqpDecoder()
        self.publishers: dict[ChannelHandle, AmqpPublisher] = {}
        self.consumers: dict[ChannelHandle, AmqpConsumer] = {}
        self.watch = TopologyWatcher(self)
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def after(self, delay: float, action: Callable[[], None]) -> None:
        """Do this in a later turn."""
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._serials), action))

    def turn(self) -> Wait:
        """See `ConnectionDriver.turn`."""
        timers = self._timers
        while timers and timers[0][0] <= time.monotonic():
            heapq.heappop(timers)[2]()
        self.link.exchange()
        return self.link.wait(timers[0][0] if timers else None)

    def forget(self, handle: ChannelHandle) -> None:
        """The channel has ended."""
        self.publishers.pop(handle, None)
        if consumer := self.consumers.pop(handle, None):
            self.watch.remove(consumer)

    def close(self, *, graceful: bool) -> None:
        """See `ConnectionDriver.disconnect`."""
        try:
            if graceful:
                with contextlib.suppress(Setback):
                    self._leave(time.monotonic() + _LEAVE_TAKING)
        finally:
            self.link.close()

    def _leave(self, deadline: float) -> None:
        # Any other private queue is exclusive, and goes with the connection.
        for consumer in list(self.consumers.values()):
            if consumer.spec.kind == "replies":
                consumer.close()
                self.link.persist(lambda: consumer.handle not in self.consumers, deadline)  # noqa: B023
        self.link.leave(deadline)

"""What the flows of one connection share."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import time
from typing import TYPE_CHECKING

from actors.supervision import Setback
from eventbus.transports.amqp._clerk import Clerk
from eventbus.transports.amqp._decoder import Decoder
from eventbus.transports.amqp._kombu import log_in
from eventbus.transports.amqp._link import Link
from eventbus.transports.amqp._watch import Watch

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.ports import Flow, Wait
    from eventbus._brokers._broker import Broker
    from eventbus.transports._dial import Dialer
    from eventbus.transports.amqp._intake import Intake
    from eventbus.transports.amqp._publisher import Publisher
    from eventbus.transports.amqp._topology import Topology

_LEAVE_TAKING = 1.0


def connect(
    broker: Broker, dialer: Dialer, name: str, hindered: Callable[[str | None], None]
) -> Link:
    """To the first host that will have us. `name` is what the broker's operator sees."""
    return Link(dialer.first(lambda endpoint: log_in(broker, dialer, endpoint, name)), hindered)


class Session:
    """A connection, with its flows that have not ended."""

    def __init__(self, link: Link, topology: Topology) -> None:
        self.link = link
        self.topology = topology
        self.clerk = Clerk(link)
        self.decoder = Decoder()
        self.publishers: dict[Flow, Publisher] = {}
        self.intakes: dict[Flow, Intake] = {}
        self.watch = Watch(self)
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def after(self, delay: float, action: Callable[[], None]) -> None:
        """Do this in a later turn."""
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._serials), action))

    def turn(self) -> Wait:
        """See `Wire.turn`."""
        timers = self._timers
        while timers and timers[0][0] <= time.monotonic():
            heapq.heappop(timers)[2]()
        self.link.exchange()
        return self.link.wait(timers[0][0] if timers else None)

    def forget(self, flow: Flow) -> None:
        """The flow has ended."""
        self.publishers.pop(flow, None)
        if intake := self.intakes.pop(flow, None):
            self.watch.remove(intake)

    def close(self, *, graceful: bool) -> None:
        """See `Wire.disconnect`."""
        try:
            if graceful:
                with contextlib.suppress(Setback):
                    self._leave(time.monotonic() + _LEAVE_TAKING)
        finally:
            self.link.close()

    def _leave(self, deadline: float) -> None:
        # Any other private queue is exclusive, and goes with the connection.
        for intake in list(self.intakes.values()):
            if intake.source.kind == "replies":
                intake.close()
                self.link.persist(lambda: intake.flow not in self.intakes, deadline)  # noqa: B023
        self.link.leave(deadline)

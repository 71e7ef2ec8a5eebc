"""What the channels of one connection share."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import re
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from actors.supervision import Setback
from eventbus.transports.amqp._codec import AmqpDecoder
from eventbus.transports.amqp._connection import AmqpConnection, Listener
from eventbus.transports.amqp._consumer import TopologyWatcher
from eventbus.transports.amqp._frames import SYNC, AmqpCall, CloseReason
from eventbus.transports.amqp._kombu import log_in

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.ports import ChannelHandle, Wait
    from eventbus._broker import Broker
    from eventbus.transports._network import Dialer
    from eventbus.transports.amqp._connection import AmqpChannel
    from eventbus.transports.amqp._consumer import AmqpConsumer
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

    def __init__(self, connection: AmqpConnection, topology: Topology) -> None:
        self.connection = connection
        self.topology = topology
        self.admin = AdminChannels(connection)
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
        self.connection.exchange()
        return self.connection.wait(timers[0][0] if timers else None)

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
            self.connection.close()

    def _leave(self, deadline: float) -> None:
        # Any other private queue is exclusive, and goes with the connection.
        for consumer in list(self.consumers.values()):
            if consumer.spec.kind == "replies":
                consumer.close()
                self.connection.run_until(lambda: consumer.handle not in self.consumers, deadline)  # noqa: B023
        self.connection.close_gracefully(deadline)


AdminResult: TypeAlias = list[bytes] | CloseReason
"""The replies to a job's calls, or the fault that stopped it."""


class _Job(NamedTuple):
    calls: Sequence[AmqpCall]
    done: Callable[[AdminResult], None]
    replies: list[bytes]


class AdminChannels:
    """Each job's calls go out together and take effect in order. Jobs run side by side."""

    def __init__(self, connection: AmqpConnection) -> None:
        self._connection = connection
        self._jobs: deque[_Job] = deque()
        self._idle: _AdminChannel | None = None

    def ask(self, calls: Sequence[AmqpCall], done: Callable[[AdminResult], None]) -> None:
        """With no calls, the answer comes at once."""
        if calls:
            self._jobs.append(_Job([*calls, SYNC] if calls[-1].nowait else calls, done, []))
            self._assign()
        else:
            done([])

    def _assign(self) -> None:
        while self._jobs:
            admin_channel, self._idle = self._idle, None
            if admin_channel is None:
                admin_channel = _AdminChannel(self)
                channel = self._connection.open(admin_channel, reserved=True)
                if channel is None:
                    return
                admin_channel.channel = channel
            admin_channel.start(self._jobs.popleft())

    def _finished(self, channel: _AdminChannel, job: _Job) -> None:
        if self._jobs:
            channel.start(self._jobs.popleft())
        elif self._idle is None:
            self._idle = channel
        else:
            channel.channel.close()
        job.done(job.replies)

    def _closed(
        self, channel: _AdminChannel, job: _Job | None, answered: int, reason: CloseReason | None
    ) -> None:
        if channel is self._idle:
            self._idle = None
        if job and reason:
            tolerates = job.calls[answered].tolerates
            if not (tolerates and re.search(tolerates, reason.text)):
                job.done(reason)
            elif rest := job.calls[answered + 1 :]:
                self._jobs.appendleft(job._replace(calls=rest))
            else:
                job.done(job.replies)
        self._assign()


class _AdminChannel(Listener):
    """One channel, with one job at a time."""

    channel: AmqpChannel

    def __init__(self, admin: AdminChannels) -> None:
        self._admin = admin
        self._job: _Job | None = None
        self._replies: list[bytes] = []

    def start(self, job: _Job) -> None:
        self._job = job
        self._replies = self.channel.call(job.calls, self._answered)

    def on_closed(self, reason: CloseReason | None) -> None:
        if self._job:
            self._job.replies.extend(self._replies)
        self._admin._closed(self, self._job, len(self._replies), reason)

    def _answered(self, replies: list[bytes]) -> None:
        job, self._job = self._job, None
        if job:
            job.replies.extend(replies)
            self._admin._finished(self, job)

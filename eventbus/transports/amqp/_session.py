"""What the publishers and consumers of one connection share: admin channels, and timers."""

from __future__ import annotations

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from actors.messages import ChannelHandle
from actors.ports import Wait
from eventbus.transports.amqp._codec import AmqpDecoder
from eventbus.transports.amqp._connection import AmqpChannel, AmqpConnection, Listener
from eventbus.transports.amqp._frames import SYNC, AmqpCall, CloseReason

if TYPE_CHECKING:
    from eventbus.transports.amqp._topology import Topology

AdminResult: TypeAlias = list[bytes] | CloseReason
"""The replies to a job's calls, or the refusal that stopped it."""


class AmqpSession:
    """A connection, with its topology, admin channels, decoder and timers."""

    def __init__(
        self,
        connection: AmqpConnection,
        topology: Topology,
        forget: Callable[[ChannelHandle], None],
    ) -> None:
        self.connection = connection
        self.topology = topology
        self.forget = forget
        """Tells the session's owner that a publisher or a consumer has ended."""
        self.admin = AdminChannels(connection)
        self.decoder = AmqpDecoder()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def after(self, delay: float, action: Callable[[], None]) -> None:
        """Run the action in the first turn after this many seconds."""
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._serials), action))

    def turn(self) -> Wait:
        """Run the timers that are due, then write and read. Returns what to wait for."""
        timers = self._timers
        while timers and timers[0][0] <= time.monotonic():
            heapq.heappop(timers)[2]()
        self.connection.exchange()
        return self.connection.wait(timers[0][0] if timers else None)


class AdminChannels(Listener):
    """Runs declarations on a pool of channels of their own, since a refusal closes its channel.

    A job's calls go out together and take effect in order. Jobs run side by side. The pool is the
    listener of each channel that has no job.
    """

    def __init__(self, connection: AmqpConnection) -> None:
        self._connection = connection
        self._jobs: deque[_AdminJob] = deque()
        self._idle: AmqpChannel | None = None

    def ask(self, calls: Sequence[AmqpCall], done: Callable[[AdminResult], None]) -> None:
        """Make the calls as one job. With no calls, `done` is called at once."""
        if calls:
            self._jobs.append(_AdminJob(self, [*calls, SYNC] if calls[-1].nowait else calls, done))
            self._assign()
        else:
            done([])

    def on_closed(self, reason: CloseReason | None) -> None:
        if self._idle and self._idle.closing:
            self._idle = None
        self._assign()

    def _assign(self) -> None:
        while self._jobs and (channel := self._idle or self._connection.open(self, reserved=True)):
            self._idle = None
            self._jobs.popleft().start(channel)

    def _release(self, channel: AmqpChannel) -> None:
        channel.listener = self
        if self._idle:
            channel.close()
        else:
            self._idle = channel
            self._assign()


class _AdminJob(Listener):
    """Calls that share a channel. After a tolerated refusal, the rest go on with another."""

    def __init__(
        self, pool: AdminChannels, calls: Sequence[AmqpCall], done: Callable[[AdminResult], None]
    ) -> None:
        self._pool, self._calls, self._done = pool, calls, done
        self._earlier: list[bytes] = []
        """The replies from channels that the broker has closed."""
        self._replies: list[bytes] = []

    def start(self, channel: AmqpChannel) -> None:
        def finish(replies: list[bytes]) -> None:
            self._pool._release(channel)
            self._done(self._earlier + replies)

        channel.listener = self
        self._replies = channel.call(self._calls, finish)

    def on_closed(self, reason: CloseReason | None) -> None:
        if reason:
            self._earlier += self._replies
            refused, *self._calls = self._calls[len(self._replies) :]
            if not (refused.tolerates and refused.tolerates(reason)):
                self._done(reason)
            elif self._calls:
                self._pool._jobs.appendleft(self)
            else:
                self._done(self._earlier)
        self._pool._assign()

"""What the publishers and consumers of one connection share: admin channels, and timers."""

from __future__ import annotations

import bisect
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from actors.messages import ChannelHandle
from actors.ports import Wait
from eventbus.transports.amqp._codec import AmqpDecoder
from eventbus.transports.amqp._connection import AmqpChannel, AmqpConnection, Listener
from eventbus.transports.amqp._frames import SYNC, AmqpCall, CloseReason
from eventbus.transports.amqp._topology import Topology

AdminResult: TypeAlias = list[bytes] | CloseReason
"""The replies to a job's calls, or the refusal that stopped it."""
_Forget: TypeAlias = Callable[[ChannelHandle], None]


class AmqpSession(Listener):
    """A connection, with its topology, decoder, timers and admin channels.

    Declarations run on channels of their own, since a refusal closes its channel. The session is
    the listener of each such channel that has no job.
    """

    def __init__(self, connection: AmqpConnection, topology: Topology, forget: _Forget) -> None:
        self.connection = connection
        self.topology = topology
        self.forget = forget
        """Tells the session's owner that a publisher or a consumer has ended."""
        self.decoder = AmqpDecoder()
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._jobs: deque[_AdminJob] = deque()
        self._idle: AmqpChannel | None = None

    def after(self, delay: float, action: Callable[[], None]) -> None:
        """Run the action in the first turn after this many seconds."""
        bisect.insort(self._timers, (time.monotonic() + delay, action), key=lambda timer: timer[0])

    def turn(self) -> Wait:
        """Run the timers that are due, then write and read. Returns what to wait for."""
        timers = self._timers
        while timers and timers[0][0] <= time.monotonic():
            timers.pop(0)[1]()
        self.connection.exchange()
        return self.connection.wait(timers[0][0] if timers else None)

    def ask(self, calls: Sequence[AmqpCall], done: Callable[[AdminResult], None]) -> None:
        """Make the calls as one job: they go out together, and take effect in order.

        Jobs run side by side. With no calls, `done` is called at once.
        """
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
        while self._jobs and (channel := self._idle or self.connection.open(self, reserved=True)):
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
        self, session: AmqpSession, calls: Sequence[AmqpCall], done: Callable[[AdminResult], None]
    ) -> None:
        self._session, self._calls, self._done = session, calls, done
        self._earlier: list[bytes] = []
        """The replies from channels that the broker has closed."""
        self._replies: list[bytes] = []

    def start(self, channel: AmqpChannel) -> None:
        def finish(replies: list[bytes]) -> None:
            self._session._release(channel)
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
                self._session._jobs.appendleft(self)
            else:
                self._done(self._earlier)
        self._session._assign()

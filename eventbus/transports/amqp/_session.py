"""What the publishers and consumers of one connection share: admin channels, and timers."""

import bisect
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from actors.messages import ChannelHandle
from actors.ports import Wait
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._codec import AmqpDecoder
from eventbus.transports.amqp._connection import AmqpChannel, AmqpConnection, Listener
from eventbus.transports.amqp._frames import AmqpCall, CloseReason, Comparison
from eventbus.transports.amqp._topology import Topology

JobResult: TypeAlias = list[bytes] | CloseReason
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
        self._accepted_exchanges: set[bytes] = set()
        """Declarations of exchanges that differ on the broker but are usable, to compare once."""

    def after(self, delay: float, action: Callable[[], None]) -> None:
        """Run the action in the first turn after this many seconds."""
        bisect.insort(self._timers, (monotonic() + delay, action), key=lambda timer: timer[0])

    def turn(self) -> Wait:
        """Run the timers that are due, then write and read. Returns what to wait for."""
        self.run_timers()
        self.connection.exchange()
        return self.connection.wait(self._timers[0][0] if self._timers else None)

    def run_timers(self) -> None:
        """Run the timers that are due."""
        timers = self._timers
        while timers and timers[0][0] <= monotonic():
            timers.pop(0)[1]()

    def ask(self, calls: Sequence[AmqpCall], done: Callable[[JobResult], None]) -> None:
        """Make the calls as one job: they go out together, and take effect in order.

        Jobs run side by side. With no calls, `done` is called at once.
        """
        if calls:
            calls = [*calls, _frames.SYNC] if calls[-1].nowait else calls
            self._jobs.append(_AdminJob(self, calls, done))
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
        self, session: AmqpSession, calls: Sequence[AmqpCall], done: Callable[[JobResult], None]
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
            # Calls that have no reply may have passed too, and only the reason's method tells.
            rest = self._calls[len(self._replies) :]
            at = next((i for i, call in enumerate(rest) if call.method[:4] == reason.method), 0)
            refused, *self._calls = rest[at:]
            reason = reason._replace(method=refused.method)
            if refused.method in self._session._accepted_exchanges and reason.is_mismatch():
                self._resume()
            elif refused.compare and reason.is_mismatch():
                self._compare(refused.compare(reason), refused.method, [])
            elif refused.tolerates and refused.tolerates(reason):
                self._resume()
            else:
                self._done(reason)
        self._session._assign()

    def _compare(self, steps: Comparison, method: bytes, last: JobResult) -> None:
        """Make the comparison's next call, given the result of its last. The job waits for it."""
        try:
            call = steps.send(last if isinstance(last, CloseReason) else None)
        except StopIteration as end:
            if end.value:
                self._done(end.value)
                return
            if method.startswith(_frames.EXCHANGE_DECLARE):
                self._session._accepted_exchanges.add(method)
            self._resume()
        else:
            self._session.ask([call], partial(self._compare, steps, method))

    def _resume(self) -> None:
        if self._calls:
            self._session._jobs.appendleft(self)
            self._session._assign()
        else:
            self._done(self._earlier)

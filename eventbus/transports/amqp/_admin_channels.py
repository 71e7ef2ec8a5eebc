"""Declares, checks and deletes on a few spare channels, so that a refusal spoils nothing else."""

from __future__ import annotations

import re
from collections import deque
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from eventbus.transports.amqp._channel import Listener
from eventbus.transports.amqp._frames import SYNC, AmqpCall, CloseReason

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from eventbus.transports.amqp._channel import AmqpChannel
    from eventbus.transports.amqp._link import AmqpConnection

Answer: TypeAlias = list[bytes] | CloseReason
"""The replies to a job's calls, or the fault that stopped it."""


class _Job(NamedTuple):
    calls: Sequence[AmqpCall]
    done: Callable[[Answer], None]
    replies: list[bytes]


class AdminChannels:
    """Each job's calls go out together and take effect in order. Jobs run side by side."""

    def __init__(self, link: AmqpConnection) -> None:
        self._link = link
        self._jobs: deque[_Job] = deque()
        self._idle: _AdminChannel | None = None

    def ask(self, calls: Sequence[AmqpCall], done: Callable[[Answer], None]) -> None:
        """With no calls, the answer comes at once."""
        if calls:
            self._jobs.append(_Job([*calls, SYNC] if calls[-1].silent else calls, done, []))
            self._assign()
        else:
            done([])

    def _assign(self) -> None:
        while self._jobs:
            admin_channel, self._idle = self._idle, None
            if admin_channel is None:
                admin_channel = _AdminChannel(self)
                channel = self._link.open(admin_channel, reserved=True)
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
        self, channel: _AdminChannel, job: _Job | None, answered: int, fault: CloseReason | None
    ) -> None:
        if channel is self._idle:
            self._idle = None
        if job and fault:
            excused = job.calls[answered].excused
            if not (excused and re.search(excused, fault.text)):
                job.done(fault)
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

    def on_closed(self, fault: CloseReason | None) -> None:
        if self._job:
            self._job.replies.extend(self._replies)
        self._admin._closed(self, self._job, len(self._replies), fault)

    def _answered(self, replies: list[bytes]) -> None:
        job, self._job = self._job, None
        if job:
            job.replies.extend(replies)
            self._admin._finished(self, job)

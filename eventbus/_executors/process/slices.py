"""Lets a worker process go on from one call to the next of a lease, with no word to its parent.

The parent begins one call as usual, and sends the next jobs of the lease along with it. For each
of those it writes one byte, a permit, to a pipe from which both processes can read. The child
reads a permit before it starts a job, and the parent stops the slice by reading all that are left.
Each byte goes to one reader, so the parent knows which jobs have begun, even if the child is dead.

The child goes on only after a call that has returned and has left nothing to tell. So all the
calls that have begun have succeeded, but for the last, which the child's answer is about.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

from msgspec.structs import replace

from actors.messages import Succeeded
from actors.model import Job
from actors.subscription.control import Lease, Loan
from actors.supervision._clock import monotonic
from eventbus._context import HandlerContext
from eventbus._event import Event
from eventbus._executors.invoke import Call, Invoker, SubscriptionObserver
from eventbus._executors.process import protocol

MOST_JOBS = 512
"""The most jobs in a slice: every POSIX pipe takes that many permits in one write."""
_MOST_BYTES = 256 << 10
_PERMIT = b"\1"


class Slice(Loan):
    """The jobs that are sent to a worker process to follow one call.

    They are the jobs after the lease's first, up to `most`. The slice ends before a job that needs
    a decision at the moment of its call, such as one with a ttl.
    """

    def __init__(self, invoker: Invoker, lease: Lease, context: HandlerContext, most: int) -> None:
        self._jobs: list[Job] = []
        self._events: list[Event[Any]] = []
        """The events less their data, which ending a call does not need and the GC would walk."""
        self._frames: list[bytes] = []
        self._lock = threading.RLock()
        self._lent: tuple[Call, int] | None = None
        """While the child may take permits: the call, and the end of the pipe to read."""
        self._unused = bytearray()
        """A zero for each permit. Those that the parent takes back overwrite the zeros."""
        self._lent_at = 0.0
        room = _MOST_BYTES
        for job in islice(lease.jobs.copy(), 1, most + 1) if most else ():
            serial, delivery = job
            if delivery.message.expires is not None or delivery.size > room:
                break
            try:
                if not isinstance(event := invoker.decode(serial, delivery, context), Event):
                    break
                frame = protocol.pack_event(event)
            except BaseException:  # The job fails later, in a call of its own.
                break
            self._jobs.append(job)
            self._events.append(replace(event, data=None))
            self._frames.append(frame)
            if (room := room - len(frame)) <= 0:
                break

    def lend(self, call: Call, permits: tuple[int, int]) -> list[bytes]:
        """Take the jobs out of the lease, to follow this call. Returns their events, packed."""
        lease = call.lease
        if not self._jobs:
            return []
        with self._lock:
            lease.loan = self  # Whoever forbids calls after the next line will find it.
            if lease.recalled or not lease.control.may_call:
                return []
            # `Invoker.begin` may have skipped the first job, and taken one of these.
            if list(islice(lease.jobs, len(self._jobs))) != self._jobs:
                return []
            for _ in self._jobs:
                lease.jobs.popleft()
            self._lent, self._unused = (call, permits[0]), bytearray(len(self._jobs))
            self._lent_at = monotonic()
            os.write(permits[1], _PERMIT * len(self._jobs))
        return self._frames

    def stop(self) -> None:
        # Reading into a buffer keeps the count, even if a `KeyboardInterrupt` follows.
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._lent is not None:
                os.readv(self._lent[1], [self._unused])

    def recall(self) -> None:
        with self._lock:
            if self._lent is None:
                return
            self.stop()
            call, self._lent = self._lent[0], None
            begun = self._unused.count(0)
            call.lease.jobs.extendleft(reversed(self._jobs[begun:]))
            if begun:
                self._advance(call, self._events[:begun])

    def record(self, call: Call, observer: SubscriptionObserver, starts: Sequence[float]) -> None:
        """After `recall`: give metrics the calls that have succeeded, and observe the last.

        `starts` are when the lent jobs began. A child that has died tells none, and then all of the
        time goes to its last call.
        """
        if not (begun := self._jobs[: self._unused.count(0)]):
            return
        starts = starts or [self._lent_at] * len(begun)
        if call.observer is not None:
            call.observer.end(None, starts[0])
        for (_, delivery), (began, ended) in zip(begun, pairwise(starts), strict=False):
            observer.handled(delivery.origin, ended - began)
        call.observer = observer.begin(begun[-1:], starts[-1])

    @staticmethod
    def _advance(call: Call, begun: list[Event[Any]]) -> None:
        """Make the call that of the last event to have begun. Those before it have succeeded."""
        lease, last = call.lease, begun.pop()
        mailbox = lease.control.mailbox
        for event in (*call.events, *begun):
            lease.succeeded.append(event._serial)
            mailbox.append(Succeeded(event._serial))
        call.events, call.argument, call.context.calling = [last], last, (last._serial,)
        if lease.running is not None:
            # It began a little earlier: the Subscription recalls any lease that is slow.
            lease.running = call.context.calling, monotonic()
        mailbox.wake()

"""Sends a forwarder's copies, and holds them back while their target takes none."""

import heapq
import threading
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from actors import promise as promises
from actors.messages import Wake
from actors.model import Outgoing, ToQueue
from actors.promise import Failure, Promise, ValuePromise
from actors.publisher.buffer import CopyPromise
from actors.supervision import Actor
from actors.supervision._clock import monotonic

_FIRST_DELAY, _LONGEST_DELAY = 0.02, 1.0
_SINGLY_FOR = 5.0
"""For so long after a refusal, copies go one at a time. A queue that is nearly full takes some of
those that are on their way together, and not always the first."""
_WITHDRAWN = Failure("closed", "The forwarder ended while its target took no events.")


class _DelayOver(NamedTuple):
    """A timer: the delay after a refusal is over."""


class Resender(Actor):
    """Keeps in order the copies that an unavailable target has refused, and those behind them.

    Only the oldest is sent again, until the target takes it. The actor is there for that alone:
    `send` runs on the Worker's thread, and the brokers' answers come on theirs.
    """

    hibernate_after = 0.1

    def __init__(
        self, put: Callable[[Outgoing], bool], on_blocked: Callable[[], None], *, waits: bool
    ) -> None:
        """`on_blocked` is called about once a second while the target takes nothing.

        If it `waits`, it also holds the copies for a topic that nobody listens to.
        """
        super().__init__()
        self.refusal: Failure | None = None
        """The last one, while copies are held and none has got through."""
        self._put = put
        self._waits = waits
        self._on_blocked = on_blocked
        self._lock = threading.RLock()  # A queue in this process answers inside `put`.
        self._held: list[tuple[int, Outgoing]] = []
        """A heap of copies, numbered in the order in which they came."""
        self._count = 0
        self._unanswered = 0
        self._singly_until = 0.0
        self._delay = _FIRST_DELAY
        self._must_delay = self._delaying = self._withdrawn = False

    def send(self, copies: list[Outgoing]) -> tuple[int, ValuePromise[list[Promise]]]:
        """Take the first of these, for which there is room. Returns how many, and their answer.

        That is a promise for each, and only those of the copies that are held are still pending.
        """
        answer: ValuePromise[list[Promise]] = ValuePromise()
        with self._lock:
            first, self._count = self._count, self._count + len(copies)
            if (self._held or monotonic() < self._singly_until) and not self._withdrawn:
                self._held += enumerate(copies, first)  # It stays a heap, as they come last.
                self.ref.tell(Wake())
                answer.fulfil([copy.promise for copy in copies])
                return len(copies), answer
            sent = list(takewhile(self._put, copies))
            self._unanswered += 1
        outcomes = [copy.promise for copy in sent]
        _after_all(outcomes.copy(), lambda: answer.fulfil(self._answered(first, sent, outcomes)))
        return len(sent), answer

    def withdraw(self) -> None:
        """Fail the copies that are held, and hold no more. Their events return to the source."""
        with self._lock:
            held, self._held, self._withdrawn, self.refusal = self._held, [], True, None
        for _, copy in sorted(held):
            promises.resolve(copy.promise, _WITHDRAWN)

    def on_receive(self, message: object) -> None:
        if type(message) is _DelayOver:
            self._delaying = False

    def on_turn(self) -> None:
        with self._lock:
            while self._held and not (self._unanswered or self._must_delay or self._delaying):
                self._resend(1 if monotonic() < self._singly_until else len(self._held))
            if not self._must_delay or self._delaying:
                return
            delay, self._delay = self._delay, min(2 * self._delay, _LONGEST_DELAY)
            self._must_delay, self._delaying = False, True
        self.after(delay, _DelayOver())
        if delay == _LONGEST_DELAY:
            self._on_blocked()

    def on_stop(self) -> None:
        self.withdraw()

    def _resend(self, count: int) -> None:
        while count and not self._must_delay:
            attempt = _renewed(self._held[0][1])
            if not self._put(attempt):
                self._must_delay = True
                return
            count -= 1
            self._unanswered += 1
            answered = partial(self._resent, *heapq.heappop(self._held), attempt.promise)
            promises.when_resolved(attempt.promise, answered)

    def _answered(self, first: int, sent: list[Outgoing], outcomes: list[Promise]) -> list[Promise]:
        with self._lock:
            self._unanswered -= 1
            for index in [i for i, one in enumerate(outcomes) if one._outcome is not True]:
                if self._hold(first + index, copy := _renewed(sent[index]), outcomes[index]):
                    outcomes[index] = copy.promise
            if self._held:
                self.ref.tell(Wake())
        return outcomes

    def _resent(self, number: int, copy: Outgoing, attempt: Promise) -> None:
        with self._lock:
            self._unanswered -= 1
            if not self._hold(number, copy, attempt):
                self.refusal, self._delay = None, _FIRST_DELAY
                promises.resolve(copy.promise, promises.failure(attempt) or promises.SAFE)
        self.ref.tell(Wake())

    def _hold(self, number: int, copy: Outgoing, attempt: Promise) -> bool:
        """Keep a copy if its target is to blame for the failure of this attempt."""
        if (failure := promises.failure(attempt)) is None:
            return False
        # A topic's other queues keep a copy that one of them refuses, and would get it each time.
        unheard = self._waits and failure.kind == "unroutable"
        if not (failure.unavailable if type(copy.target) is ToQueue else unheard):
            return False
        if not self._withdrawn:
            heapq.heappush(self._held, (number, copy))
            self.refusal, self._must_delay = failure, True
            self._singly_until = monotonic() + _SINGLY_FOR
        return not self._withdrawn


def _renewed(copy: Outgoing) -> Outgoing:
    """The copy with a pending promise."""
    old, new = copy.promise, CopyPromise()
    assert isinstance(old, CopyPromise)
    new._combined, new.shares = old._combined, old.shares
    return copy._replace(promise=new)


def _after_all(unanswered: list[Promise], callback: Callable[[], None]) -> None:
    """Empty the list, and call back once all are resolved: far cheaper than a callback for each.

    A closure that calls itself would keep the copies' bodies until the collector runs.
    """
    while unanswered:
        if (last := unanswered.pop())._outcome is None:
            promises.when_resolved(last, partial(_after_all, unanswered, callback))
            return
    callback()

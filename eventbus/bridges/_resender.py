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
"""The seconds after a refusal for which copies go one at a time. Of copies that are sent together,
a queue that is nearly full takes some, and not always the first."""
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

        With `waits`, copies for a topic that nobody listens to are held too.
        """
        super().__init__()
        self.refusal: Failure | None = None
        """The target's last refusal, while copies are held and none has got through."""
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
        """Send or hold copies, in order, while there is room. Returns how many, and an answer.

        The answer's value has a promise for each of them. Only held copies' are still pending.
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
        """Hold a copy whose attempt has failed because of its target. Returns whether it did."""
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
    """The same copy with a new, pending promise."""
    old, new = copy.promise, CopyPromise()
    assert isinstance(old, CopyPromise)
    new._combined, new.shares = old._combined, old.shares
    return copy._replace(promise=new)


def _after_all(unanswered: list[Promise], callback: Callable[[], None]) -> None:
    """Call back once all the promises are resolved. This empties the list.

    It is far cheaper than a callback for each. It is no closure, since one that calls itself would
    keep the copies' bodies until the collector runs.
    """
    while unanswered:
        if (last := unanswered.pop())._outcome is None:
            promises.when_resolved(last, partial(_after_all, unanswered, callback))
            return
    callback()

"""Deals a subscription's ready events to its workers, and watches over their leases."""

from __future__ import annotations

import logging
from time import monotonic
from typing import TYPE_CHECKING

from actors.lease import Lease
from actors.messages import WAKE, Overdue
from actors.pace import Pace
from actors.values import Flaw

if TYPE_CHECKING:
    from actors.board import Board
    from actors.desk import Desk
    from actors.lease import Crew
    from actors.ledger import Ledger
    from actors.supervision import Actor, Timer

log = logging.getLogger("eventbus")

_SLOW = 0.02
"""After this long, what a worker has not started of its slice is handed on."""
_MOST_STUCK = 32


class Dispatcher:
    """Used on the Subscription actor's thread. It outlasts that actor, as running calls do."""

    _actor: Actor
    crew: Crew

    def __init__(self, desk: Desk, board: Board, ledger: Ledger) -> None:
        self.ledger = ledger
        self.pace = Pace(desk.policy)
        self.interrupted: set[int] = set()
        """Calls that ran when their actor ended. A failure of theirs may not be their own."""
        self._desk = desk
        self._board = board
        self._policy = desk.policy
        self._leases: dict[Lease, Crew] = {}
        self._stuck = 0
        self._alarm: Timer | None = None
        self._gathering_since: float | None = None

    @property
    def calling(self) -> bool:
        """Whether any call runs that is worth waiting for."""
        return len(self._leases) > self._stuck

    def serve(self, actor: Actor, crew: Crew) -> None:
        """Go on under a new actor, whose timers start afresh."""
        self._actor, self.crew = actor, crew
        for lease in self._leases:
            if not lease.abandoned:
                lease.timer = actor.after(0, Overdue(lease))
        if self._stuck:
            self._count_stuck(0)

    def close(self) -> None:
        """The actor is ending."""
        self.revoke_all()
        self._leases = {lease: crew for lease, crew in self._leases.items() if lease.serials}
        self.interrupted.update(serial for lease in self._leases for serial in lease.serials)
        self._board.wedged.pop(self._desk.key, None)
        self.crew.close()

    def deal(self) -> None:
        """Give each free worker a lease."""
        ready, desk = self.ledger.ready, self._desk
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        while ready and desk.open and desk.key not in self._board.wedged:
            free = desk.workers - len(self._leases) + self._stuck
            if free <= 0 or self._must_wait(len(ready)):
                return
            lease = Lease(desk, self.ledger.take(self.pace.slice(len(ready), free)))
            self._leases[lease] = self.crew
            if len(lease.serials) > 1 and self._policy.batch is None:
                lease.timer = self._actor.after(_SLOW, Overdue(lease))
            elif self._policy.timeout is not None:
                lease.timer = self._actor.after(self._policy.timeout, Overdue(lease))
            self.crew.run(lease)

    def look_at(self, lease: Lease) -> None:
        """Hand on the rest of a slow lease, and fail its call if that has timed out."""
        if lease not in self._leases:
            return
        if self._policy.batch is None:
            self.ledger.put_back(lease.revoke(keep_first=True))
        if (timeout := self._policy.timeout) is None:
            return
        running = lease.running
        left = timeout if running is None else running[1] + timeout - monotonic()
        if running is None or left > 0:
            lease.timer = self._actor.after(left, Overdue(lease))
            return
        text = f"The handler ran for more than its timeout of {timeout:g} s."
        log.error("Subscription %r: %s", self._desk.name, text)
        self.ledger.failed(running[0], Flaw("timeout", text), "retry")
        if not self._leases[lease].abort(lease):
            lease.abandoned = True
            self._count_stuck(1)

    def finish(self, lease: Lease, busy: float) -> None:
        """See `Finished`."""
        if (crew := self._leases.pop(lease, None)) is None:
            return
        if lease.timer is not None:
            lease.timer.cancel()
        if lease.abandoned:
            self._count_stuck(-1)
        ledger, inherited = self.ledger, crew is not self.crew
        ledger.put_back(lease.revoke())
        if lease.serials and busy:
            self.pace.observe(1 if self._policy.batch else len(lease.serials), busy)
        if silent := (ledger.held.keys() & lease.serials).difference(ledger.states):
            flaw = Flaw("failed", "The worker ended.")
            ledger.failed(sorted(silent), flaw, "requeue" if inherited else "retry")
        ledger.call_ended(lease.serials)
        if self.interrupted:
            self.interrupted.difference_update(lease.serials)
        if not inherited:
            crew.finished(lease)

    def unstarted(self) -> list[int]:
        """The serials that are with workers, and that no handler has seen."""
        return [job[0] for lease in self._leases for job in lease.jobs.copy()]

    def revoke_all(self) -> None:
        """Take back all that workers have not started."""
        jobs = [job for lease in self._leases for job in lease.revoke()]
        self.ledger.put_back(sorted(jobs, key=lambda job: job[0]))

    def _must_wait(self, ready: int) -> bool:
        """Whether a batch should gather longer, or the rate forbids a call yet."""
        policy, wait = self._policy, 0.0
        if policy.batch is None and policy.rate is None:
            return False
        now = monotonic()
        if policy.batch is not None and ready < policy.batch:
            self._gathering_since = self._gathering_since or now
            patience = min(policy.batch_wait, _SLOW) if self._desk.hurried else policy.batch_wait
            wait = self._gathering_since + patience - now
        if wait <= 0:
            wait = self.pace.throttle(now)
        if wait <= 0:
            self._gathering_since = None
            return False
        self._alarm = self._actor.after(wait, WAKE)
        return True

    def _count_stuck(self, change: int) -> None:
        self._stuck += change
        desk = self._desk
        desk.part.counters["stuck"] = self._stuck
        if self._stuck >= max(_MOST_STUCK, 2 * desk.workers):
            why = f"{self._stuck} handler calls of {desk.name!r} have timed out and still run"
            self._board.wedged[desk.key] = why
            self._board.set(desk.key, False, why)
        elif self._board.wedged.pop(desk.key, None):
            self._board.set(desk.key, True, "running")

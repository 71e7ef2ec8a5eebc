"""The Subscription actor: it owns every unsettled delivery, and never runs the handler."""

from __future__ import annotations

import logging
import math
import random
from itertools import groupby
from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.channel import IDLE_UNUSED, IDLE_USED
from actors.effects import Copy, GaveUp, Sleep, Verdict
from actors.gate import Gate
from actors.lease import Lease
from actors.ledger import Ledger
from actors.messages import (
    WAKE,
    Copied,
    Decided,
    Delivered,
    Due,
    Expired,
    Finished,
    Joined,
    Lost,
    Overdue,
    Raised,
    Resize,
    Returned,
    Revived,
    Secured,
    Settled,
    Wake,
)
from actors.pace import Pace
from actors.ports import NOWHERE, UNBOUNDED, Flow
from actors.supervision import Actor, Exit, Ref, Started, Timer
from actors.values import Delivery, Failure, Flaw, Outgoing, ToRetry

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.board import Board
    from actors.desk import Desk

log = logging.getLogger("eventbus")

_SLOW = 0.02
"""After this long, what a worker has not started of its slice is handed on."""
_MOST_STUCK = 32
_BROKER_LAG = 0.25
_CHANCE = random.SystemRandom().random


class SubscriptionActor(Actor):
    """Feeds its inputs to the ledger, then performs what the ledger has decided."""

    hibernate_after = IDLE_UNUSED

    def __init__(self, desk: Desk, board: Board) -> None:
        super().__init__()
        self._desk = desk
        self._board = board
        self._policy = desk.policy
        self._handler = handler = desk.handler
        self._ledger = Ledger(
            desk.name, desk.policy, desk.serials, handler.key, handler.identify, _CHANCE
        )
        self._ledger.counters = desk.part.counters
        self._pace = Pace(desk.policy)
        self._crew = handler.crew(desk, self.ref)
        self._channels: dict[Flow, Ref] = {}
        self._windows: dict[Flow, int] = {}
        self._leases: set[Lease] = set()
        self._stuck = 0
        self._alarm: Timer | None = None
        self._gathering_since: float | None = None
        self._parked_until = 0.0
        self._parked: Timer | None = None

    def on_start(self) -> None:
        self._desk.attach(self.ref)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake() | Started():
                pass
            case Delivered(deliveries):
                self._receive(deliveries)
            case Due(serial):
                self._ledger.due(serial)
            case Overdue(lease):
                self._read_tray()
                self._look_at(lease)
            case Joined(flow, channel):
                self._channels[flow], self._windows[flow] = channel, flow.window
            case Lost(flow, failed):
                self._lose(flow, failed)
            case Exit(ref, _):
                self._board.restarts["Worker"] += message.error is not None
                self._crew.exited(ref)
            case _:
                raise TypeError(f"Subscription has no case for {message!r}")

    def on_turn(self) -> None:
        began = monotonic()
        self._ledger.noting = self._handler.observed()
        self._read_tray()
        if self._desk.closing and not self._ledger.draining:
            self._revoke_all()
            self._ledger.drain()
            self._crew.drain()
        self._dispatch()
        self._resize()
        verdicts = self._perform()
        self._send_settlements()
        if verdicts:
            self._handler.settled(verdicts, began)
        self._report()

    def on_stop(self) -> None:
        for lease in self._leases:
            lease.revoke()
        self._crew.close()
        self._board.wedged.pop(self._desk.key, None)

    def _receive(self, deliveries: Sequence[Delivery]) -> None:
        self.hibernate_after = IDLE_USED
        self._board.report(self._desk.key, 0.0, self._desk)
        deliveries[0].flow.moving.pop()
        self._ledger.receive(deliveries)

    def _lose(self, flow: Flow, failed: bool) -> None:
        self._read_tray()
        self._revoke_all()
        self._ledger.lost(flow, failed=failed)
        self._channels.pop(flow, None)
        self._windows.pop(flow, None)

    def _read_tray(self) -> None:
        if self._desk.items:
            self._board.report(self._desk.key, 0.0, self._desk)
        for kind, items in groupby(self._desk.take(), type):
            if kind is int:
                self._ledger.succeeded(list(items))
            else:
                for item in items:
                    self._record(item)

    def _record(self, message: object) -> None:
        ledger = self._ledger
        match message:
            case Secured(serials, failure):
                ledger.secured(serials, failure)
            case Returned(serials, guards):
                ledger.returned(serials, len(guards))
                self._await(guards, lambda failure: Secured(serials, failure))
            case Finished(lease, busy):
                self._finish(lease, busy)
            case Raised(serials, flaw, then):
                ledger.failed(serials, flaw, then)
                ledger.call_ended(serials)
            case Decided(serial):
                leases = self._leases if message.multiple else ()
                unstarted = [job[0] for lease in leases for job in lease.jobs.copy()]
                ledger.decided(message, len(message.tickets), unstarted)
                self._await(message.tickets, lambda failure: Secured((serial,), failure))
            case Expired(serial):
                ledger.expired(serial)
            case Copied(serial, failure):
                ledger.copied(serial, failure)
            case Revived(messages):
                ledger.receive([Delivery(NOWHERE, 0, revived) for revived in messages])

    def _await(
        self, guards: Sequence[tickets.Ticket], answer: Callable[[Failure | None], object]
    ) -> None:
        post = self._desk.post
        for guard in guards:

            def resolved(guard: tickets.Ticket = guard) -> None:
                outcome = tickets.outcome(guard)
                post(answer(outcome if isinstance(outcome, Failure) else None))

            tickets.when_resolved(guard, resolved)

    def _dispatch(self) -> None:
        ready, desk = self._ledger.ready, self._desk
        while ready and desk.open and desk.key not in self._board.wedged:
            free = desk.workers - len(self._leases) + self._stuck
            if free <= 0 or self._must_wait(len(ready)):
                return
            lease = Lease(desk, self._ledger.take(self._pace.slice(len(ready), free)))
            self._leases.add(lease)
            if len(lease.serials) > 1 and self._policy.batch is None:
                lease.timer = self.after(_SLOW, Overdue(lease))
            elif self._policy.timeout is not None:
                lease.timer = self.after(self._policy.timeout, Overdue(lease))
            self._crew.run(lease)

    def _must_wait(self, ready: int) -> bool:
        """Whether a batch should gather longer, or the rate forbids a call yet."""
        policy, wait = self._policy, 0.0
        if policy.batch is None and policy.rate is None:
            return False
        now = monotonic()
        if policy.batch is not None and ready < policy.batch:
            self._gathering_since = self._gathering_since or now
            wait = self._gathering_since + policy.batch_wait - now
        if wait <= 0:
            wait = self._pace.throttle(now)
        if wait <= 0:
            self._gathering_since = None
            return False
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self.after(wait, WAKE)
        return True

    def _look_at(self, lease: Lease) -> None:
        if lease not in self._leases:
            return
        if self._policy.batch is None:
            self._ledger.put_back(lease.revoke(keep_first=True))
        if (timeout := self._policy.timeout) is None:
            return
        running = lease.running
        left = timeout if running is None else running[1] + timeout - monotonic()
        if running is None or left > 0:
            lease.timer = self.after(left, Overdue(lease))
            return
        text = f"The handler ran for more than its timeout of {timeout:g} s."
        log.error("Subscription %r: %s", self._desk.name, text)
        self._ledger.failed(running[0], Flaw("timeout", text), "retry")
        if not self._crew.abort(lease):
            lease.abandoned = True
            self._count_stuck(1)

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

    def _finish(self, lease: Lease, busy: float) -> None:
        if lease not in self._leases:
            return
        self._leases.remove(lease)
        self._crew.finished(lease)
        if lease.timer is not None:
            lease.timer.cancel()
        if lease.abandoned:
            self._count_stuck(-1)
        ledger = self._ledger
        ledger.put_back(lease.revoke())
        if lease.serials and busy:
            self._pace.observe(1 if self._policy.batch else len(lease.serials), busy)
        if silent := (ledger.held.keys() & lease.serials).difference(ledger.states):
            ledger.failed(sorted(silent), Flaw("failed", "The worker ended."), "retry")
        ledger.call_ended(lease.serials)

    def _revoke_all(self) -> None:
        jobs = [job for lease in self._leases for job in lease.revoke()]
        self._ledger.put_back(sorted(jobs, key=lambda job: job[0]))

    def _resize(self) -> None:
        desk = self._desk
        desk.window = self._pace.window(desk.workers, len(self._ledger.states))
        window = desk.window if desk.open else 0
        for flow, channel in self._channels.items():
            if self._windows[flow] != window:
                self._windows[flow] = window
                flow.moving.append(None)
                channel.tell(Resize(flow, window))

    def _perform(self) -> list[Verdict]:
        effects, self._ledger.effects = self._ledger.effects, []
        verdicts = []
        for effect in effects:
            match effect:
                case Verdict():
                    verdicts.append(effect)
                case Copy():
                    self._publish(effect)
                case Sleep(serial, delay):
                    self.after(delay, Due(serial))
                case GaveUp(delivery, flaw, letter):
                    self._handler.gave_up(delivery, flaw)
                    if letter is not None:
                        letters = self._desk.letters
                        self._desk.part.counters["dropped_letters"] += (
                            len(letters) == letters.maxlen
                        )
                        letters.append(letter)
        return verdicts

    def _publish(self, copy: Copy) -> None:
        ticket = tickets.Ticket()
        self._await([ticket], lambda failure: Copied(copy.serial, failure))
        copy.inlet.put(Outgoing(copy.target, copy.message, ticket), UNBOUNDED)
        if isinstance(copy.target, ToRetry) and isinstance(copy.inlet, Gate):
            # The retry is out of sight, but the bus is not idle before it is back.
            wait = copy.target.delay + _BROKER_LAG
            if monotonic() + wait > self._parked_until:
                self._parked_until = monotonic() + wait
                if self._parked is not None:
                    self._parked.cancel()
                self._parked = self.after(wait, WAKE)

    def _send_settlements(self) -> None:
        ledger = self._ledger
        if not (ledger.acks or ledger.requeues or ledger.rejects):
            return
        for flow, channel in self._channels.items():
            acks = ledger.acks.get(flow, ())
            acks = [tag for tag in acks if tag] if 0 in acks else acks  # 0 was acked before.
            requeues, rejects = ledger.requeues.get(flow, ()), ledger.rejects.get(flow, ())
            if acks or requeues or rejects:
                flow.moving.append(None)
                channel.tell(Settled(tuple(acks), tuple(requeues), tuple(rejects)))
        ledger.acks.clear()
        ledger.requeues.clear()
        ledger.rejects.clear()

    def _report(self) -> None:
        ledger, desk = self._ledger, self._desk
        desk.part.counters["in_flight"] = len(ledger.held)
        calling = len(self._leases) > self._stuck
        due: float | None = None
        if calling or (ledger.ready and desk.open) or ledger.in_flight():
            due = 0.0
        elif ledger.draining:
            due = None
        elif (wait := self.until_timer()) is not None:
            due = monotonic() + wait
        elif ledger.ready:
            due = math.inf
        self._board.report(desk.key, due, desk)
        if ledger.draining and not calling and not ledger.awaits_safety():
            tickets.resolve(desk.drained)

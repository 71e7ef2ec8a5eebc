"""The Subscription actor: it owns every unsettled delivery, and never runs the handler."""

from __future__ import annotations

import math
import random
from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.channel import IDLE_UNUSED, IDLE_USED
from actors.dispatch import Dispatcher
from actors.effects import Copy, GaveUp, Sleep, Verdict
from actors.gate import Gate
from actors.ledger import Ledger, State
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
from actors.ports import NOWHERE, UNBOUNDED, Flow
from actors.supervision import Actor, Exit, Ref, Started, Timer
from actors.values import Delivery, Failure, Outgoing, ToRetry

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.board import Board
    from actors.desk import Desk

_BROKER_LAG = 0.25
_CHANCE = random.SystemRandom().random


class SubscriptionActor(Actor):
    """Feeds its inputs to the ledger, then performs what the ledger has decided."""

    hibernate_after = IDLE_UNUSED

    def __init__(self, desk: Desk, board: Board) -> None:
        super().__init__()
        self._desk = desk
        self._board = board
        self._handler = handler = desk.handler
        if desk.dispatcher is None:
            ledger = Ledger(
                desk.name, desk.policy, desk.serials, handler.key, handler.identify, _CHANCE
            )
            ledger.counters = desk.part.counters
            desk.dispatcher = Dispatcher(desk, board, ledger)
        self._dispatcher = desk.dispatcher
        self._ledger = desk.dispatcher.ledger
        self._crew = handler.crew(desk, self.ref)
        self._channels: dict[Flow, Ref] = {}
        self._windows: dict[Flow, int] = {}
        self._wakeups = desk.wakeups
        self._sleeps: dict[int, Timer] = {}
        self._parked_until = 0.0
        self._parked: Timer | None = None

    def on_start(self) -> None:
        self._dispatcher.serve(self, self._crew)
        for serial, due in self._wakeups.items():
            self._sleeps[serial] = self.after(due - monotonic(), Due(serial))
        self._desk.attach(self.ref)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake() | Started():
                pass
            case Due(serial):
                self._forget_sleep(serial)
                self._ledger.due(serial)
            case Overdue(lease):
                self._read_tray()
                self._dispatcher.look_at(lease)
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
            self._dispatcher.revoke_all()
            self._ledger.drain()
            self._crew.drain()
        self._dispatcher.deal()
        self._resize()
        verdicts = self._perform()
        self._send_settlements()
        if verdicts:
            self._handler.settled(verdicts, began)
        self._report()

    def on_stop(self) -> None:
        self._dispatcher.close()

    def _read_tray(self) -> None:
        if self._desk.items and self._board.busy.get(self._desk.key) != 0:
            self._board.report(self._desk.key, 0.0, self._desk)
        self._desk.serve(int, self._ledger.succeeded, self._record)

    def _record(self, message: object) -> None:
        ledger, dispatcher = self._ledger, self._dispatcher
        match message:
            case Delivered(deliveries):
                self.hibernate_after = IDLE_USED
                ledger.receive(deliveries)
            case Finished(lease, busy):
                dispatcher.finish(lease, busy)
            case Secured(serials, failure):
                ledger.secured(serials, failure)
            case Returned(serials, guards):
                guarded = ledger.returned(serials, len(guards))
                self._await(guards, lambda failure: Secured(guarded, failure))
            case Raised(serials, flaw, then):
                own_fault = dispatcher.interrupted.isdisjoint(serials)
                ledger.failed(serials, flaw, then if own_fault else "requeue")
                ledger.call_ended(serials)
            case Decided():
                unstarted = dispatcher.unstarted() if message.multiple else ()
                guarded = ledger.decided(message, len(message.tickets), unstarted)
                self._await(message.tickets, lambda failure: Secured(guarded, failure))
            case Expired(serial):
                ledger.expired(serial)
            case Copied(serial, failure):
                ledger.copied(serial, failure)
            case Revived(messages):
                ledger.receive([Delivery(NOWHERE, 0, revived) for revived in messages])
            case Joined(flow, channel):
                self._channels[flow], self._windows[flow] = channel, flow.window
            case Lost(flow, failed):
                self._lose(flow, failed)

    def _lose(self, flow: Flow, failed: bool) -> None:
        self._channels.pop(flow, None)
        self._windows.pop(flow, None)
        self._dispatcher.revoke_all()
        self._ledger.lost(flow, failed=failed)
        # A timer that is left would keep the bus from being idle.
        for serial in self._sleeps.keys() - self._ledger.states.keys():
            self._forget_sleep(serial)

    def _sleep(self, serial: int, delay: float) -> None:
        if self._ledger.states.get(serial) is State.SLEEPING:
            self._wakeups[serial] = monotonic() + delay
            self._sleeps[serial] = self.after(delay, Due(serial))

    def _forget_sleep(self, serial: int) -> None:
        self._wakeups.pop(serial, None)
        if (timer := self._sleeps.pop(serial, None)) is not None:
            timer.cancel()

    def _await(
        self, guards: Sequence[tickets.Ticket], answer: Callable[[Failure | None], object]
    ) -> None:
        post = self._desk.post
        for guard in guards:

            def resolved(guard: tickets.Ticket = guard) -> None:
                outcome = tickets.outcome(guard)
                post(answer(outcome if isinstance(outcome, Failure) else None))

            tickets.when_resolved(guard, resolved)

    def _resize(self) -> None:
        desk = self._desk
        desk.window = self._dispatcher.pace.window(desk.workers, len(self._ledger.states))
        window = desk.window if desk.open else 0
        for flow, channel in self._channels.items():
            if self._windows[flow] != window:
                self._windows[flow] = window
                flow.moving.append(None)
                channel.tell(Resize(flow, window))

    def _perform(self) -> list[Verdict]:
        effects, verdicts = self._ledger.effects, []
        while effects:  # One by one, so that a crash leaves the rest for the next actor.
            match effect := effects.popleft():
                case Verdict():
                    verdicts.append(effect)
                case Copy():
                    self._publish(effect)
                case Sleep(serial, delay):
                    self._sleep(serial, delay)
                case GaveUp(delivery, flaw, letter):
                    if letter is not None:
                        letters = self._desk.letters
                        self._desk.part.counters["dropped_letters"] += (
                            len(letters) == letters.maxlen
                        )
                        letters.append(letter)
                    self._handler.gave_up(delivery, flaw)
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
        calling = self._dispatcher.calling
        due: float | None = None
        if calling or (ledger.ready and desk.open) or ledger.in_flight():
            due = 0.0
        elif ledger.draining:
            due = None
        elif (wait := self._until_timer()) is not None:
            due = monotonic() + wait
        elif ledger.ready:
            due = math.inf
        self._board.report(desk.key, due, desk)
        if ledger.draining and not calling and not ledger.awaits_safety():
            tickets.resolve(desk.drained)

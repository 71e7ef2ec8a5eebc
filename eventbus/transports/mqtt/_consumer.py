"""The wire that consumes. Each source has its own, since acks keep their order on a connection."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Outage, Wait
from actors.supervision import Setback
from eventbus.transports.mqtt._decoder import Decoder
from eventbus.transports.mqtt._intake import Intake
from eventbus.transports.mqtt._rivals import no_sharing
from eventbus.transports.mqtt._sessions import Entry, Sessions
from eventbus.transports.mqtt._subscribing import filters_of
from eventbus.transports.mqtt._wire import BaseWire

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.messages import Acks
    from actors.ports import Flow, Host
    from actors.values import Source
    from eventbus.transports.mqtt._memory import Memory

_CLOSE_SECONDS = 1.0


class ConsumingWire(BaseWire):
    """See `Wire`. It subscribes while it connects, and serves one flow."""

    _intake: Intake

    def __init__(self, memory: Memory, host: Host, source: Source, lane: str) -> None:
        super().__init__(memory, host)
        self._source = source
        self._lane = lane
        self._flow: Flow | None = None
        self._closing: tuple[Flow, float] | None = None
        self._spent = False
        self._probes: list[Callable[[float | None], None]] = []
        self._pongs = 0

    def open(self, flow: Flow) -> None:
        if self._spent or flow.source != self._source:
            raise Outage("MQTT gives back unacked events only to a new connection.")
        self._flow, self._spent, self._intake.window = flow, True, flow.window
        self._memory.opened[self._lane] = self._source
        flow.opened()

    def settle(self, flow: Flow, acks: Acks) -> None:
        if flow is self._flow:
            self._intake.settle(acks)

    def resize(self, flow: Flow, window: int) -> None:
        if flow is self._flow:
            self._intake.window = window

    def close(self, flow: Flow) -> None:
        if flow is not self._flow:
            flow.ended()
            return
        client = self._entry.client
        client.outbound += self._intake.due_acks()
        # A dedicated session must go on collecting. RabbitMQ deletes any other's queue only after
        # it has hung up, and meanwhile refuses the publishes that are routed there.
        if self._source.kind == "transient" and not client.leaving:
            client.unsubscribe(filters_of(self._source), wait=False)
        self._entry.say_goodbye()
        self._memory.opened.pop(self._lane, None)
        self._flow, self._closing = None, (flow, monotonic() + _CLOSE_SECONDS)

    def probe(self, answer: Callable[[float | None], None]) -> None:
        client = self._entry.client
        if client.leaving:
            answer(None)
            return
        # Behind the acks, so that what they make room for comes before the answer.
        client.outbound += self._intake.due_acks()
        self._probes.append(answer)
        client.ping(self._ponged)

    def disconnect(self, *, graceful: bool) -> None:
        # A flow that was closed has taken leave already.
        super().disconnect(graceful=graceful and not (self._spent and self._flow is None))

    def _enter(self, sessions: Sessions) -> Entry:
        source, memory = self._source, self._memory
        seen = memory.opened.get(self._lane) is source
        if source.dedicated:
            entry = sessions.occupy(source, self._lane)
            seen = seen and entry.client.terms.session_present
        else:
            entry = sessions.listen(source, retained=source.retained and not seen)
        decoder = Decoder(source, v5=memory.v5, max_size=memory.broker.max_size)
        # Only version 5 can ask the broker not to send retained events again.
        self._intake = Intake(decoder, retained=source.retained, replayed=seen and not memory.v5)
        return entry

    def _turn(self) -> Wait:
        client, intake, flow = self._entry.client, self._intake, self._flow
        if client.leaving:
            return self._await_hangup()
        if not intake.is_full:
            client.read()
        if client.inbound:
            intake.hold(client.take())
        if flow is not None and intake.held and (deliveries := intake.release(flow)):
            flow.deliver(deliveries)
        if intake.is_full and (dropped := intake.shed()):
            self._host.dropped(dropped, "overflow")
        acks = intake.due_acks()
        client.outbound += acks
        if self._probes:
            self._answer_probes(more=bool(acks))
        return client.finish_turn(reading=not intake.is_full)

    def _ponged(self) -> None:
        self._pongs += 1

    def _answer_probes(self, *, more: bool) -> None:
        intake = self._intake
        due = 0.0 if more else None
        if intake.held:
            due = 0.0 if intake.window else math.inf
        count = len(self._probes) if intake.is_full else max(self._pongs, 0)
        answers, self._probes = self._probes[:count], self._probes[count:]
        self._pongs -= len(answers)
        for answer in answers:
            answer(due)

    def _await_hangup(self) -> Wait:
        """The broker hangs up when it has taken the last acks and released the session."""
        client = self._entry.client
        while self._probes:
            self._probes.pop()(None)
        if self._closing is None:
            return Wait(None, read=False)
        flow, deadline = self._closing
        try:
            client.read()
            client.take()
            if (left := deadline - monotonic()) > 0:
                wait = client.finish_turn()
                return wait._replace(timeout=left if wait.timeout is None else 0)
        except Setback:
            pass
        self._closing = None
        flow.ended()
        return Wait(None, read=False)

    def _rivalry(self) -> str:
        return super()._rivalry() if self._entry.client.terms.shares else no_sharing(self._source)

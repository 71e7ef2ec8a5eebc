"""The driver that consumes. Each source has its own, since acks keep their order on a
connection.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Outage, Wait
from actors.supervision import Setback
from eventbus.transports.mqtt._decoder import MqttDecoder
from eventbus.transports.mqtt._driver import BaseDriver
from eventbus.transports.mqtt._intake import ReceiveWindow
from eventbus.transports.mqtt._rivals import no_sharing
from eventbus.transports.mqtt._sessions import Entry, Sessions
from eventbus.transports.mqtt._subscribing import filters_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.messages import Acks
    from actors.ports import ChannelHandle, DriverListener
    from actors.values import QueueSpec
    from eventbus.transports.mqtt._memory import Memory

_CLOSE_SECONDS = 1.0


class ConsumingDriver(BaseDriver):
    """See `ConnectionDriver`. It subscribes while it connects, and serves one channel."""

    _intake: ReceiveWindow

    def __init__(
        self, memory: Memory, listener: DriverListener, spec: QueueSpec, connection_name: str
    ) -> None:
        super().__init__(memory, listener)
        self._spec = spec
        self._connection_name = connection_name
        self._handle: ChannelHandle | None = None
        self._closing: tuple[ChannelHandle, float] | None = None
        self._spent = False
        self._probes: list[Callable[[float | None], None]] = []
        self._pongs = 0

    def open(self, handle: ChannelHandle) -> None:
        if self._spent or handle.queue != self._spec:
            raise Outage("MQTT gives back unacked events only to a new connection.")
        self._handle, self._spent, self._intake.window = handle, True, handle.window
        self._memory.opened[self._connection_name] = self._spec
        handle.opened()

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if handle is self._handle:
            self._intake.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if handle is self._handle:
            self._intake.window = window

    def close(self, handle: ChannelHandle) -> None:
        if handle is not self._handle:
            handle.ended()
            return
        client = self._entry.client
        client.outbound += self._intake.due_acks()
        # A dedicated session must go on collecting. RabbitMQ deletes any other's queue only after
        # it has hung up, and meanwhile refuses the publishes that are routed there.
        if self._spec.kind == "transient" and not client.leaving:
            client.unsubscribe(filters_of(self._spec), wait=False)
        self._entry.say_goodbye()
        self._memory.opened.pop(self._connection_name, None)
        self._handle, self._closing = None, (handle, monotonic() + _CLOSE_SECONDS)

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
        # A channel that was closed has taken leave already.
        super().disconnect(graceful=graceful and not (self._spent and self._handle is None))

    def _enter(self, sessions: Sessions) -> Entry:
        spec, memory = self._spec, self._memory
        seen = memory.opened.get(self._connection_name) is spec
        if spec.dedicated:
            entry = sessions.occupy(spec, self._connection_name)
            seen = seen and entry.client.connack.session_present
        else:
            entry = sessions.listen(spec, retained=spec.retained and not seen)
        decoder = MqttDecoder(spec, v5=memory.v5, max_size=memory.broker.max_size)
        # Only version 5 can ask the broker not to send retained events again.
        self._intake = ReceiveWindow(
            decoder, retained=spec.retained, replayed=seen and not memory.v5
        )
        return entry

    def _turn(self) -> Wait:
        client, intake, handle = self._entry.client, self._intake, self._handle
        if client.leaving:
            return self._await_hangup()
        if not intake.is_full:
            client.read()
        if client.inbound:
            intake.hold(client.take())
        if handle is not None and intake.held and (deliveries := intake.release(handle)):
            handle.deliver(deliveries)
        if intake.is_full and (dropped := intake.shed()):
            self._listener.dropped(dropped, "overflow")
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
        handle, deadline = self._closing
        try:
            client.read()
            client.take()
            if (left := deadline - monotonic()) > 0:
                wait = client.finish_turn()
                return wait._replace(timeout=left if wait.timeout is None else 0)
        except Setback:
            pass
        self._closing = None
        handle.ended()
        return Wait(None, read=False)

    def _rivalry(self) -> str:
        return super()._rivalry() if self._entry.client.connack.shares else no_sharing(self._spec)

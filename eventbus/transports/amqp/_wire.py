"""One connection, as the Connection actor drives it."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import TYPE_CHECKING

from actors.ports import Poisoned, Refusal
from eventbus.transports._dial import Dialer
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import Fault
from eventbus.transports.amqp._intake import intake_for
from eventbus.transports.amqp._link import HungUp
from eventbus.transports.amqp._publisher import Publisher
from eventbus.transports.amqp._session import Session, connect
from eventbus.transports.amqp._topology import retry_name

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.ports import Flow, Host, Wait
    from actors.values import Outgoing
    from eventbus._brokers._broker import Broker
    from eventbus.transports.amqp._clerk import Answer
    from eventbus.transports.amqp._intake import Intake
    from eventbus.transports.amqp._topology import Topology

_OVER_CONTENT = (501, 502, 505, 541)  # Frame, syntax, unexpected frame and internal errors.
_NOT_ALLOWED = 530
_RETRY_POLL = 0.05


class AmqpWire:
    """See `Wire`."""

    _session: Session

    def __init__(self, broker: Broker, topology: Topology, name: str, host: Host) -> None:
        self._broker, self._topology, self._name, self._host = broker, topology, name, host
        self._dialer = Dialer(broker)
        self._connected = False

    def connect(self) -> str:
        link = connect(self._broker, self._dialer, self._name, self._host.hindered)
        self._session = Session(link, self._topology)
        self._connected = True
        return link.login.label

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._session.link.login.sock.fileno() if self._connected else None

    def turn(self) -> Wait:
        session = self._session
        try:
            return session.turn()
        except HungUp as hung_up:
            code = hung_up.fault.code
            if code in _OVER_CONTENT and any(p.in_flight for p in session.publishers.values()):
                raise Poisoned(str(hung_up)) from None
            if code == _NOT_ALLOWED:
                raise Refusal(str(hung_up)) from None
            raise

    def open(self, flow: Flow) -> None:
        session = self._session
        if flow.source is None:
            publisher = session.publishers[flow] = Publisher(session, flow)
            publisher.open()
        else:
            intake = session.intakes[flow] = intake_for(session, flow, flow.source)
            session.watch.add(intake)
            intake.open()

    def publish(self, flow: Flow, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._session.publishers.get(flow):
            publisher.publish(first, batch)

    def settle(self, flow: Flow, acks: Acks) -> None:
        if intake := self._session.intakes.get(flow):
            intake.settle(acks)

    def resize(self, flow: Flow, window: int) -> None:
        if intake := self._session.intakes.get(flow):
            intake.resize(window)

    def close(self, flow: Flow) -> None:
        if part := self._session.intakes.get(flow) or self._session.publishers.get(flow):
            part.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        _Probe(self._session, answer).start()

    def disconnect(self, *, graceful: bool) -> None:
        if self._connected:
            self._connected = False
            self._session.close(graceful=graceful)


class _Probe:
    """Counts each source's retries before its events, the way that they move."""

    def __init__(self, session: Session, answer: Callable[[float | None], None]) -> None:
        self._session = session
        self._answer = answer
        self._unanswered = 1
        self._dues: list[float] = []

    def start(self) -> None:
        for intake in list(self._session.intakes.values()):
            source = intake.source
            if not (source.consume and intake.is_open):
                continue
            self._unanswered += 1
            parks = source.dedicated and source.owned and not source.dead
            names = {retry_name(source.name, step) for step in source.delays if parks}
            calls = [_frames.find_queue(name)._replace(excused="NOT_FOUND") for name in names]
            self._session.clerk.ask(calls, partial(self._on_retries, intake))
        self._on_answer()

    def _on_retries(self, intake: Intake, answer: Answer) -> None:
        parked = 0 if isinstance(answer, Fault) else _frames.waiting(answer)
        intake.count(partial(self._on_count, intake, parked))

    def _on_count(self, intake: Intake, parked: int, ready: int) -> None:
        if not intake.window and (ready or parked):
            self._dues.append(math.inf)
        elif ready or parked:
            self._dues.append(0 if ready else time.monotonic() + _RETRY_POLL)
        self._on_answer()

    def _on_answer(self) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self._answer(min(self._dues, default=None))

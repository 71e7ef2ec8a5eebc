"""One connection, as the Connection actor drives it."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import TYPE_CHECKING

from actors.ports import Poisoned, Refusal
from eventbus.transports._dial import Dialer
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._intake import intake_for
from eventbus.transports.amqp._link import HungUp
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._session import AmqpSession, connect
from eventbus.transports.amqp._topology import retry_name

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.ports import ChannelHandle, DriverListener, Wait
    from actors.values import Outgoing
    from eventbus._brokers._broker import Broker
    from eventbus.transports.amqp._admin_channels import Answer
    from eventbus.transports.amqp._intake import AmqpConsumer
    from eventbus.transports.amqp._topology import Topology

_OVER_CONTENT = (501, 502, 505, 541)  # Frame, syntax, unexpected frame and internal errors.
_NOT_ALLOWED = 530
_RETRY_POLL = 0.05


class AmqpDriver:
    """See `ConnectionDriver`."""

    _session: AmqpSession

    def __init__(
        self, broker: Broker, topology: Topology, name: str, listener: DriverListener
    ) -> None:
        self._broker, self._topology, self._name, self._listener = broker, topology, name, listener
        self._dialer = Dialer(broker)
        self._connected = False

    def connect(self) -> str:
        link = connect(self._broker, self._dialer, self._name, self._listener.hindered)
        self._session = AmqpSession(link, self._topology)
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

    def open(self, handle: ChannelHandle) -> None:
        session = self._session
        if handle.queue is None:
            publisher = session.publishers[handle] = AmqpPublisher(session, handle)
            publisher.open()
        else:
            consumer = session.consumers[handle] = intake_for(session, handle, handle.queue)
            session.watch.add(consumer)
            consumer.open()

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._session.publishers.get(handle):
            publisher.publish(first, batch)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if consumer := self._session.consumers.get(handle):
            consumer.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consumer := self._session.consumers.get(handle):
            consumer.resize(window)

    def close(self, handle: ChannelHandle) -> None:
        if part := self._session.consumers.get(handle) or self._session.publishers.get(handle):
            part.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        _Probe(self._session, answer).start()

    def disconnect(self, *, graceful: bool) -> None:
        if self._connected:
            self._connected = False
            self._session.close(graceful=graceful)


class _Probe:
    """Counts each source's retries before its events, the way that they move."""

    def __init__(self, session: AmqpSession, answer: Callable[[float | None], None]) -> None:
        self._session = session
        self._answer = answer
        self._unanswered = 1
        self._dues: list[float] = []

    def start(self) -> None:
        for consumer in list(self._session.consumers.values()):
            spec = consumer.spec
            if not (spec.consume and consumer.is_open):
                continue
            self._unanswered += 1
            parks = spec.dedicated and spec.owned and not spec.dead
            names = {retry_name(spec.name, step) for step in spec.delays if parks}
            calls = [_frames.find_queue(name)._replace(excused="NOT_FOUND") for name in names]
            self._session.admin.ask(calls, partial(self._on_retries, consumer))
        self._on_answer()

    def _on_retries(self, consumer: AmqpConsumer, answer: Answer) -> None:
        parked = 0 if isinstance(answer, CloseReason) else _frames.waiting(answer)
        consumer.count(partial(self._on_count, consumer, parked))

    def _on_count(self, consumer: AmqpConsumer, parked: int, ready: int) -> None:
        if not consumer.window and (ready or parked):
            self._dues.append(math.inf)
        elif ready or parked:
            self._dues.append(0 if ready else time.monotonic() + _RETRY_POLL)
        self._on_answer()

    def _on_answer(self) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self._answer(min(self._dues, default=None))

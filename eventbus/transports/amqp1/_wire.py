"""One connection, as the Connection actor drives it."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

import proton

from actors.ports import Poisoned
from eventbus.transports._amqp_limits import LARGEST_BODY
from eventbus.transports._dial import Dialer
from eventbus.transports.amqp1._intake import Intake
from eventbus.transports.amqp1._login import log_in
from eventbus.transports.amqp1._publisher import Publisher
from eventbus.transports.amqp1._switchboard import Switchboard

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.ports import Flow, Host, Wait
    from actors.supervision import Setback
    from actors.values import Outgoing
    from eventbus._brokers._broker import Broker
    from eventbus.transports.amqp1._addresses import ReplyNodes

_LEAVE_WITHIN = 1.0
_OVER_CONTENT = ("amqp:decode-error", "amqp:link:message-size-exceeded")


class Amqp1Wire:
    """See `Wire`."""

    _board: Switchboard

    def __init__(self, broker: Broker, replies: ReplyNodes, name: str, host: Host) -> None:
        self._broker, self._replies, self._name, self._host = broker, replies, name, host
        self._dialer = Dialer(broker)
        self._connected = False
        self._intakes: dict[Flow, Intake] = {}
        self._publishers: dict[Flow, Publisher] = {}

    def connect(self) -> str:
        dialer = self._dialer
        peer = dialer.first(lambda endpoint: log_in(self._broker, dialer, endpoint, self._name))
        self._board = Switchboard(peer, max(self._broker.max_size, LARGEST_BODY))
        self._connected = True
        return peer.label

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._board.peer.sock.fileno() if self._connected else None

    def turn(self) -> Wait:
        board, peer = self._board, self._board.peer
        peer.read()
        board.dispatch()
        for publisher in self._publishers.values():
            publisher.pump()
        peer.write()
        if peer.ended:
            board.dispatch()
            raise self._setback()
        dues = [board.due, *(publisher.due() for publisher in self._publishers.values())]
        return peer.wait(min((due for due in dues if due is not None), default=None))

    def open(self, flow: Flow) -> None:
        board, broker, replies = self._board, self._broker, self._replies
        if flow.source is None:
            publisher = Publisher(board, flow, broker, replies, self._host.hindered)
            self._publishers[flow] = publisher
            publisher.open()
        else:
            intake = Intake(board, flow, broker.exchange, replies, self._intakes.pop)
            self._intakes[flow] = intake
            intake.open()

    def publish(self, flow: Flow, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._publishers.get(flow):
            publisher.publish(first, batch)

    def settle(self, flow: Flow, acks: Acks) -> None:
        if intake := self._intakes.get(flow):
            intake.settle(acks)

    def resize(self, flow: Flow, window: int) -> None:
        if intake := self._intakes.get(flow):
            intake.resize(window)

    def close(self, flow: Flow) -> None:
        if publisher := self._publishers.pop(flow, None):
            publisher.pump()
            publisher.close()
        elif intake := self._intakes.get(flow):
            intake.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        # Not every broker answers a drain, but each answers the start of a session.
        if not self._board.rabbit:
            self._board.echo(lambda: answer(None))
            return
        if not (intakes := list(self._intakes.values())):
            answer(None)
        found: list[bool] = []

        def swept(brought: bool) -> None:
            found.append(brought)
            if len(found) == len(intakes):
                answer(0.0 if any(found) else None)

        for intake in intakes:
            intake.sweep(swept)

    def disconnect(self, *, graceful: bool) -> None:
        if not self._connected:
            return
        self._connected = False
        if graceful:
            with contextlib.suppress(proton.ProtonException, OSError):
                self._leave(time.monotonic() + _LEAVE_WITHIN)
        for parts in (self._intakes, self._publishers):
            for part in parts.values():
                part.clear()
            parts.clear()
        self._board.clear()
        self._board.peer.close()

    def _leave(self, deadline: float) -> None:
        board, peer = self._board, self._board.peer

        def is_quiet() -> bool:
            board.dispatch()
            return board.is_quiet

        for publisher in self._publishers.values():
            publisher.pump()
        board.end_sessions()
        peer.persist(is_quiet, deadline)
        peer.connection.close()
        peer.persist(lambda: peer.ended, deadline)

    def _setback(self) -> Setback:
        peer = self._board.peer
        condition = peer.connection.remote_condition
        if self._publishers and condition is not None and condition.name in _OVER_CONTENT:
            return Poisoned(str(peer.outage()))
        return peer.outage()

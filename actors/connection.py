"""The Connection actors: each owns one socket, and never reconnects by itself."""

from __future__ import annotations

import contextlib
import logging
import selectors
import socket
import threading
from typing import TYPE_CHECKING, Any

from actors.messages import WAKE, Acknowledge, Close, Open, Probe, Publish, Resize, Wake
from actors.ports import Outage, Wait
from actors.supervision import Actor, Setback

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.board import Board
    from actors.plan import Link
    from actors.ports import Errand, Flow, Transport
    from actors.values import Source

log = logging.getLogger("eventbus")

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Doorbell:
    """Lets one thread wait on a socket and on its inbox together."""

    def __init__(self, fileno: int) -> None:
        self._fileno = fileno
        self._events = 0
        self._heard, self._rung = socket.socketpair()
        self._heard.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._heard, selectors.EVENT_READ)
        self._lock = threading.RLock()  # Keeps a late ring off a descriptor that was reused.
        self.armed = False

    def ring(self) -> None:
        if self.armed:
            self.armed = False
            with self._lock, contextlib.suppress(OSError):
                self._rung.send(b"!")

    def wait(self, wanted: Wait, timeout: float | None) -> None:
        events = selectors.EVENT_READ * wanted.read | selectors.EVENT_WRITE * wanted.write
        if events != self._events:
            if self._events:
                self._selector.unregister(self._fileno)
            if events:
                self._selector.register(self._fileno, events)
            self._events = events
        ready = self._selector.select(timeout)
        self.armed = False
        for key, _ in ready:
            if key.fd != self._fileno:
                self._heard.recv(4096)

    def close(self) -> None:
        with self._lock:
            self._selector.close()
            self._heard.close()
            self._rung.close()


class Connection(Actor):
    """Drives one wire: passes on what its Channels ask, then gives it a turn."""

    def __init__(self, key: str, link: Link, source: Source | None, board: Board) -> None:
        super().__init__()
        self._key = key
        self._link = link.name
        self._consumes = source is not None
        self._board = board
        self._counters = board.counters(key)
        self._wire = link.transport.wire(self, source)
        self._wanted = Wait(None)
        self._doorbell: _Doorbell | None = None
        self._flows: set[Flow] = set()
        self._closing: list[Flow] = []
        """Their Channels wait for the broker's answer, or for the end of this connection."""
        self._place = ""

    def wake(self) -> None:
        """See `Host.wake`."""
        self.ref.tell(WAKE)

    def hindered(self, why: str | None) -> None:
        """See `Host.hindered`."""
        if self._board.set(self._key, why is None, why or f"connected to {self._place}") and why:
            log.warning("%s: %s", self._key, why)

    def dropped(self, count: int, reason: str) -> None:
        """See `Host.dropped`."""
        if not self._counters[f"dropped_{reason}"]:
            log.warning("%s drops events (%s); status() counts them", self._key, reason)
        self._counters[f"dropped_{reason}"] += count

    def on_start(self) -> None:
        self._place = self._wire.connect()
        if (fileno := self._wire.fileno()) is not None:
            try:
                self._doorbell = _Doorbell(fileno)
            except OSError as error:
                raise Outage(f"No file descriptor is left for a connection: {error}") from error
            self.actor_inbox.ring = self._doorbell.ring
        if self._consumes:
            self._board.intakes[self._key] = (self._link, self.ref)
        self._counters["connects"] += 1
        self.hindered(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake():
                pass
            case Publish(flow, first, batch):
                self._wire.publish(flow, first, batch)
            case Acknowledge(flow, acks, batches):
                self._wire.settle(flow, acks)
                for _ in range(batches):
                    flow.moving.pop()
            case Resize(flow, window):
                self._wire.resize(flow, window)
                flow.moving.pop()
            case Open(flow):
                self._flows.add(flow)
                self._wire.open(flow)
            case Close(flow):
                self._flows.discard(flow)
                self._closing.append(flow)
                self._wire.close(flow)
            case Probe(answer):
                self._wire.probe(lambda due: answer(0.0 if self._in_transit() else due))
            case _:
                raise TypeError(f"Connection has no case for {message!r}")

    def on_turn(self) -> None:
        self._wanted = self._wire.turn()
        if self._closing:
            self._closing = [flow for flow in self._closing if not flow.over]

    def on_stop(self) -> None:
        if self._board.intakes.get(self._key) == (self._link, self.ref):
            del self._board.intakes[self._key]
        self.actor_inbox.ring = None
        cause = self.error if isinstance(self.error, Setback) else Outage("The connection ended.")
        self._inbound.extend(self.actor_inbox.take(0))
        for envelope in self._inbound:
            match envelope.message:
                case Open(flow):
                    self._flows.add(flow)
                case Probe(answer):
                    answer(0.0)
        for flow in (*self._flows, *self._closing):
            flow.ended(cause)
        self._wire.disconnect(graceful=self.error is None)
        if self._doorbell is not None:
            self._doorbell.close()

    def interrupt(self) -> None:
        self._wire.abort()

    def _in_transit(self) -> bool:
        return any([flow.moving for flow in self._flows])  # noqa: C419 (a list is quicker)

    def _wait(self, timeout: float | None) -> list[Any]:
        timeout = self._wanted.timeout
        if self._doorbell is None:
            return super()._wait(None if timeout is None else min(max(timeout, 0), 86_400))
        self._doorbell.armed = True
        if self.actor_inbox.empty() and timeout != 0:
            self._doorbell.wait(self._wanted, timeout)
        self._doorbell.armed = False
        return [] if self.actor_inbox.empty() else self.actor_inbox.take(0)


class ErrandConnection(Actor):
    """Lives for one errand, whose blocking calls then hold up no delivery."""

    def __init__(self, transport: Transport, errand: Errand, done: Callable[[Any], None]) -> None:
        super().__init__()
        self._transport = transport
        self._errand = errand
        self._done = done
        self._result: object = None

    def on_start(self) -> None:
        try:
            self._result = self._transport.perform(self._errand)
        except Exception as error:
            self._result = error
        self.stop()

    def on_stop(self) -> None:
        self._done(self._result)

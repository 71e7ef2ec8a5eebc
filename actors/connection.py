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

    from actors.health import HealthRegistry
    from actors.model import QueueSpec
    from actors.plan import BrokerClient
    from actors.ports import AdminOperation, ChannelHandle, Transport

log = logging.getLogger("eventbus")

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _SocketWaiter:
    """Lets one thread wait on a socket and on its inbox together."""

    def __init__(self, fileno: int) -> None:
        self._fileno = fileno
        self._events = 0
        self._heard, self._notified = socket.socketpair()
        self._heard.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._heard, selectors.EVENT_READ)
        self._lock = threading.RLock()  # Keeps a late ring off a descriptor that was reused.
        self.armed = False

    def notify(self) -> None:
        if self.armed:
            self.armed = False
            with self._lock, contextlib.suppress(OSError):
                self._notified.send(b"!")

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
            self._notified.close()


class Connection(Actor):
    """Drives one driver: passes on what its Channels ask, then gives it a turn."""

    def __init__(
        self, key: str, broker: BrokerClient, queue: QueueSpec | None, health: HealthRegistry
    ) -> None:
        super().__init__()
        self._key = key
        self._broker = broker.name
        self._consumes = queue is not None
        self._health = health
        self._counters = health.counters(key)
        self._driver = broker.transport.driver(self, queue)
        self._wanted = Wait(None)
        self._waiter: _SocketWaiter | None = None
        self._handles: set[ChannelHandle] = set()
        self._closing: list[ChannelHandle] = []
        """Their Channels wait for the broker's answer, or for the end of this connection."""
        self._place = ""

    def wake(self) -> None:
        """See `DriverListener.wake`."""
        self.ref.tell(WAKE)

    def hindered(self, why: str | None) -> None:
        """See `DriverListener.hindered`."""
        if self._health.set(self._key, why is None, why or f"connected to {self._place}") and why:
            log.warning("%s: %s", self._key, why)

    def dropped(self, count: int, reason: str) -> None:
        """See `DriverListener.dropped`."""
        if not self._counters[f"dropped_{reason}"]:
            log.warning("%s drops events (%s); status() counts them", self._key, reason)
        self._counters[f"dropped_{reason}"] += count

    def on_start(self) -> None:
        self._place = self._driver.connect()
        if (fileno := self._driver.fileno()) is not None:
            try:
                self._waiter = _SocketWaiter(fileno)
            except OSError as error:
                raise Outage(f"No file descriptor is left for a connection: {error}") from error
            self.actor_inbox.notify = self._waiter.notify
        if self._consumes:
            self._health.intakes[self._key] = (self._broker, self.ref)
        self._counters["connects"] += 1
        self.hindered(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake():
                pass
            case Publish(handle, first, batch):
                self._driver.publish(handle, first, batch)
            case Acknowledge(handle, acks, batches):
                self._driver.settle(handle, acks)
                for _ in range(batches):
                    handle.moving.pop()
            case Resize(handle, window):
                self._driver.resize(handle, window)
                handle.moving.pop()
            case Open(handle):
                self._handles.add(handle)
                self._driver.open(handle)
            case Close(handle):
                self._handles.discard(handle)
                self._closing.append(handle)
                self._driver.close(handle)
            case Probe(answer):
                self._driver.probe(lambda due: answer(0.0 if self._in_transit() else due))
            case _:
                raise TypeError(f"Connection has no case for {message!r}")

    def on_turn(self) -> None:
        self._wanted = self._driver.turn()
        if self._closing:
            self._closing = [handle for handle in self._closing if not handle.over]

    def on_stop(self) -> None:
        if self._health.intakes.get(self._key) == (self._broker, self.ref):
            del self._health.intakes[self._key]
        self.actor_inbox.notify = None
        cause = self.error if isinstance(self.error, Setback) else Outage("The connection ended.")
        self._inbound.extend(self.actor_inbox.take(0))
        for envelope in self._inbound:
            match envelope.message:
                case Open(handle):
                    self._handles.add(handle)
                case Probe(answer):
                    answer(0.0)
        for handle in (*self._handles, *self._closing):
            handle.ended(cause)
        self._driver.disconnect(graceful=self.error is None)
        if self._waiter is not None:
            self._waiter.close()

    def interrupt(self) -> None:
        self._driver.abort()

    def _in_transit(self) -> bool:
        return any([handle.moving for handle in self._handles])  # noqa: C419 (a list is quicker)

    def _wait(self, timeout: float | None) -> list[Any]:
        timeout = self._wanted.timeout
        if self._waiter is None:
            return super()._wait(None if timeout is None else min(max(timeout, 0), 86_400))
        self._waiter.armed = True
        if self.actor_inbox.empty() and timeout != 0:
            self._waiter.wait(self._wanted, timeout)
        self._waiter.armed = False
        return [] if self.actor_inbox.empty() else self.actor_inbox.take(0)


class AdminConnection(Actor):
    """Lives for one admin operation, whose blocking calls then hold up no delivery."""

    def __init__(
        self, transport: Transport, operation: AdminOperation, done: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._transport = transport
        self._operation = operation
        self._done = done
        self._result: object = None

    def on_start(self) -> None:
        try:
            self._result = self._transport.perform(self._operation)
        except Exception as error:
            self._result = error
        self.stop()

    def on_stop(self) -> None:
        self._done(self._result)

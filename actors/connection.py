"""The Connection actors: each owns one socket, and never reconnects by itself."""

import contextlib
import logging
import selectors
import socket
import sys
import threading
from typing import Any

from actors.health import HealthRegistry, Readiness
from actors.messages import (
    Acknowledge,
    Bind,
    ChannelHandle,
    Close,
    CountMembers,
    MeasureUnsent,
    Open,
    Probe,
    Publish,
    Resize,
)
from actors.model import QueueSpec
from actors.ports import AdminOperation, BrokerClient, Outage, Transport, Wait
from actors.supervision import Actor, Setback

log = logging.getLogger("eventbus")

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _SocketWaiter:
    """Lets one thread wait on a socket and on its mailbox together."""

    def __init__(self, fileno: int) -> None:
        self._fileno = fileno
        self._events = 0
        self._receiver, self._sender = socket.socketpair()
        self._receiver.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._receiver, selectors.EVENT_READ)
        self._lock = threading.RLock()  # Keeps a late wake-up off a descriptor that was reused.
        self.armed = False

    def notify(self) -> None:
        if self.armed:
            self.armed = False
            with self._lock, contextlib.suppress(OSError):
                self._sender.send(b"!")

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
                self._receiver.recv(4096)

    def close(self) -> None:
        with self._lock:
            self._selector.close()
            self._receiver.close()
            self._sender.close()


def _unsent_bytes(fileno: int | None) -> int | None:
    """How much of what was written to a socket its peer has not received. Only Linux says."""
    if sys.platform == "linux" and fileno is not None:
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            return int.from_bytes(fcntl.ioctl(fileno, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return None


class Connection(Actor):
    """Passes on to a driver what the Channels ask, then lets the driver read and write.

    This actor is also that driver's `DriverListener`.
    """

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
        """The handles whose Channels wait for the answer to `Close`, or the connection's end."""
        self._host = ""

    def wake(self) -> None:
        self.actor_inbox.notify()

    def set_blocked(self, why: str | None) -> None:
        if why is None:
            self._health.set(self._key, Readiness.READY, f"connected to {self._host}")
        elif self._health.set(self._key, Readiness.DOWN, why):
            log.warning("%s: %s", self._key, why)

    def dropped(self, count: int, reason: str) -> None:
        if not self._counters[f"dropped_{reason}"]:
            log.warning("%s drops events (%s); status() counts them", self._key, reason)
        self._counters[f"dropped_{reason}"] += count

    def warn(self, counter: str, text: str) -> None:
        log.warning("%s: %s", self._key, text)
        self._counters[counter] += 1

    def on_start(self) -> None:
        self._host = self._driver.connect()
        if (fileno := self._driver.fileno()) is not None:
            try:
                self._waiter = _SocketWaiter(fileno)
            except OSError as error:
                raise Outage(f"No file descriptor is left for a connection: {error}") from error
            self.actor_inbox.on_notify = self._waiter.notify
        if self._consumes:
            self._health.add_consuming(self._key, self._broker, self.ref)
        self._counters["connects"] += 1
        self.set_blocked(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Publish(handle, first, batch):
                self._driver.publish(handle, first, batch)
            case Acknowledge(handle, acks):
                self._driver.settle(handle, acks)
            case Resize(handle, window):
                self._driver.resize(handle, window)
            case Open(handle):
                self._handles.add(handle)
                self._driver.open(handle)
            case Bind(handle, pattern, wanted):
                self._driver.bind(handle, pattern, wanted)
            case CountMembers(handle):
                self._driver.count_members(handle)
            case Close(handle, last_tag):
                self._handles.discard(handle)
                self._closing.append(handle)
                self._driver.close(handle, last_tag)
            case MeasureUnsent(unsent):
                unsent.fulfil(_unsent_bytes(self._driver.fileno()))
            case Probe(answer):
                self._driver.probe(lambda due: answer.fulfil(0.0 if self._in_transit() else due))
            case _:
                raise TypeError(f"Connection has no case for {message!r}")

    def on_turn(self) -> None:
        self._wanted = self._driver.turn()
        if self._closing:
            self._closing = [handle for handle in self._closing if handle.channel.is_alive()]

    def on_stop(self) -> None:
        self._health.remove_consuming(self._key, self.ref)
        self.actor_inbox.on_notify = None
        reason = self.error if isinstance(self.error, Setback) else Outage("The connection ended.")
        for message in self._unread():
            match message:
                case Open(handle):
                    self._handles.add(handle)
                case Probe(answer):
                    answer.fulfil(0.0)
        for handle in (*self._handles, *self._closing):
            handle.ended(reason)
        self._driver.disconnect(graceful=self.error is None)
        if self._waiter is not None:
            self._waiter.close()

    def interrupt(self) -> None:
        self._driver.abort()

    def _unread(self) -> list[object]:
        return [envelope.message for envelope in (*self._inbound, *self.actor_inbox.peek())]

    def _in_transit(self) -> bool:
        """Whether deliveries or settlements are on their way through one of the Channels."""
        return any(handle.channel.actor_inbox.busy for handle in self._handles) or any(
            isinstance(message, Acknowledge | Resize) for message in self._unread()
        )

    def _wait(self, timeout: float | None) -> bool:
        mailbox, timeout = self.actor_inbox, self._wanted.timeout
        if self._waiter is None:
            return mailbox.wait(None if timeout is None else min(max(timeout, 0), 86_400))
        self._waiter.armed = True
        if not mailbox.wait(0) and timeout != 0:
            self._waiter.wait(self._wanted, timeout)
            mailbox.wait(0)
        self._waiter.armed = False
        return True


class AdminConnection(Actor):
    """Performs one admin operation and ends, so that its blocking calls hold up no delivery."""

    def __init__(self, transport: Transport, operation: AdminOperation) -> None:
        super().__init__()
        self._transport = transport
        self._operation = operation
        self._result: object = None

    def perform(self, timeout: float) -> Any:
        """Start, and wait for the result. Raises what the transport raised, or `TimeoutError`."""
        self.spawn()
        if not self.join(timeout):
            raise TimeoutError(f"The broker did not finish within {timeout:g} s.")
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    def on_start(self) -> None:
        try:
            self._result = self._transport.perform(self._operation)
        except Exception as error:
            self._result = error
        self.stop()

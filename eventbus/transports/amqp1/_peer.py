"""Proton's engine on a non-blocking socket: bytes in, events out, and the idle timeout."""

from __future__ import annotations

import selectors
import ssl
import time
from typing import TYPE_CHECKING, Any

import proton

from actors.ports import Outage, Wait
from eventbus._tls import explain

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

_BULK = 256 * 1024
_SENDS_A_TURN = 16
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)


def words(condition: Any) -> str:
    """What an error condition says, without a full stop."""
    if condition is None:
        return "no reason was given"
    text = str(condition.description or "").strip().rstrip(".")
    return f"{text} ({condition.name})" if text else str(condition.name)


class Peer:
    """One connection. Proton's objects are not safe to share, so they never leave its thread."""

    def __init__(self, sock: socket.socket, label: str) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.label = label
        self.connection = proton.Connection()
        self.transport = proton.Transport()
        self.events = proton.Collector()
        self.connection.collect(self.events)
        self.rabbit = False
        """Whether the broker is RabbitMQ, once it has said."""
        self.error: OSError | None = None
        """What ended the socket."""
        self.greeting = b""
        """The first bytes that the broker sent."""
        self._secure = isinstance(sock, ssl.SSLSocket)
        self._buffer = memoryview(bytearray(_BULK))
        self._sending = memoryview(b"")  # TLS insists that a write is retried with the same bytes.
        self._more = False
        self._tick_due = 0.0

    @property
    def unwritten(self) -> bool:
        """Whether the socket has yet to take something."""
        return bool(self._sending)

    @property
    def ended(self) -> bool:
        """Whether nothing more will come."""
        closed = self.connection.state & proton.Endpoint.REMOTE_CLOSED
        return bool(closed or self.error or self.transport.condition)

    def read(self) -> None:
        """Give the engine what has arrived, and the time."""
        size = 0
        try:
            # TLS gives one record at a time, and may hold more than the socket shows.
            while size < _BULK:
                count = self.sock.recv_into(self._buffer[size:])
                if not count:
                    raise ConnectionResetError("the broker hung up")
                size += count
                if not self._secure:
                    break
        except _NOT_NOW:
            pass
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        self._more = size == _BULK
        self.greeting = self.greeting or bytes(self._buffer[: min(size, 8)])
        at = 0
        while at < size and (room := self.transport.capacity()) > 0:
            end = min(at + room, size)
            self.transport.push(bytes(self._buffer[at:end]))
            at = end
        self._tick_due = self.transport.tick(time.monotonic())

    def write(self) -> None:
        """As much of the engine's output as the socket takes."""
        for _ in range(_SENDS_A_TURN):
            if not self._sending:
                if (size := self.transport.pending()) <= 0:
                    return
                self._sending = memoryview(self.transport.peek(size) or b"")
                self.transport.pop(size)
            try:
                self._sending = self._sending[self.sock.send(self._sending) :]
            except _NOT_NOW:
                return
            except OSError as error:
                self.read()  # The broker may have said why.
                self.error = self.error or error.with_traceback(None)
                return
        self._more = True

    def wait(self, due: float | None) -> Wait:
        """How long to wait: until `due` at the latest."""
        dues = [one for one in (due, self._tick_due or None) if one is not None]
        # The engine counts whole milliseconds, and must find its deadline past.
        timeout = max(min(dues) - time.monotonic() + 0.001, 0) if dues else None
        return Wait(0 if self._more or due == 0 else timeout, True, self.unwritten)

    def persist(self, done: Callable[[], object], deadline: float) -> bool:
        """Block, and go on exchanging, until `done`, the end or the deadline."""
        while True:
            self.write()
            self.read()
            self.write()
            if done():
                return True
            if self.ended or time.monotonic() >= deadline:
                return False
            wait = self.wait(deadline)
            with _Selector() as selector:
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wait.write else 0)
                selector.register(self.sock, events)
                selector.select(wait.timeout)

    def outage(self) -> Outage:
        """Why it has ended."""
        if self.connection.state & proton.Endpoint.REMOTE_CLOSED:
            why = words(self.connection.remote_condition)
            return Outage(f"{self.label} closed the connection: {why}.")
        if self.error is not None:
            return Outage(f"Lost the connection to {self.label}: {explain(self.error)}.")
        if "local-idle-timeout" in (why := words(self.transport.condition)):
            silence = self.transport.idle_timeout
            return Outage(f"{self.label} was silent for {silence:g} s, two heartbeat periods.")
        return Outage(f"Lost the connection to {self.label}: {why}.")

    def close(self) -> None:
        """Release the socket and the engine, here and now."""
        self.sock.close()
        self.events.release()
        self.transport.unbind()
        del self.events, self.transport, self.connection, self._buffer, self._sending

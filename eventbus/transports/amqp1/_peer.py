"""Proton's engine on a non-blocking socket: bytes in, events out, and the idle timeout."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import proton

from actors.ports import Outage, Wait
from eventbus.transports._stream import SocketStream, lost, silent

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable


def words(condition: Any) -> str:
    """What an error condition says, without a full stop."""
    if condition is None:
        return "no reason was given"
    text = str(condition.description or "").strip().rstrip(".")
    return f"{text} ({condition.name})" if text else str(condition.name)


class Peer:
    """One connection. Proton's objects are not safe to share, so they never leave its thread."""

    def __init__(self, sock: socket.socket, label: str) -> None:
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
        self._stream = SocketStream(sock)
        self._tick_due = 0.0

    @property
    def unwritten(self) -> bool:
        """Whether the socket has yet to take something."""
        return bool(self._stream.unwritten)

    @property
    def ended(self) -> bool:
        """Whether nothing more will come."""
        closed = self.connection.state & proton.Endpoint.REMOTE_CLOSED
        return bool(closed or self.error or self.transport.condition)

    def read(self) -> None:
        """Give the engine what has arrived, and the time."""
        try:
            data = self._stream.read()
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return
        self.greeting = self.greeting or bytes(data[:8])
        while data and (room := self.transport.capacity()) > 0:
            self.transport.push(bytes(data[:room]))
            data = data[room:]
        self._tick_due = self.transport.tick(time.monotonic())

    def write(self) -> None:
        """As much of the engine's output as the socket takes."""
        try:
            self._stream.write(self._output)
        except OSError as error:
            self.read()  # The broker may have said why.
            self.error = self.error or error.with_traceback(None)

    def wait(self, due: float | None) -> Wait:
        """How long to wait: until `due` at the latest."""
        dues = [one for one in (due, self._tick_due or None) if one is not None]
        # The engine counts whole milliseconds, and must find its deadline past.
        timeout = max(min(dues) - time.monotonic() + 0.001, 0) if dues else None
        return Wait(0 if self._stream.unread or due == 0 else timeout, True, self.unwritten)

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
            self._stream.block(self.wait(deadline))

    def outage(self) -> Outage:
        """Why it has ended."""
        if self.connection.state & proton.Endpoint.REMOTE_CLOSED:
            why = words(self.connection.remote_condition)
            return Outage(f"{self.label} closed the connection: {why}.")
        if self.error is not None:
            return lost(self.label, self.error)
        if "local-idle-timeout" in (why := words(self.transport.condition)):
            return silent(self.label, self.transport.idle_timeout)
        return Outage(f"Lost the connection to {self.label}: {why}.")

    def close(self) -> None:
        """Release the socket and the engine, here and now."""
        self._stream.close()
        self.events.release()
        self.transport.unbind()
        del self.events, self.transport, self.connection

    def _output(self) -> bytes:
        if (size := self.transport.pending()) <= 0:
            return b""
        data = self.transport.peek(size) or b""
        self.transport.pop(size)
        return data

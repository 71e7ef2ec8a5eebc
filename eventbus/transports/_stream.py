"""A non-blocking socket that is read and written in bulk, for both AMQP transports."""

from __future__ import annotations

import selectors
import ssl
from typing import TYPE_CHECKING, TypeAlias

from actors.ports import Outage
from eventbus._brokers._tls import explain

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

    from actors.ports import Wait

Chunk: TypeAlias = bytes | memoryview

BULK = 256 * 1024
NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_SENDS_A_TURN = 16
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)


class SocketStream:
    """Raises `OSError` when the link is lost."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.unread = False
        """Whether the next read is due at once, even if the socket shows nothing."""
        self.unwritten: Chunk = b""
        """What the socket has yet to take. TLS insists that a write is retried with these bytes."""
        self._secure = isinstance(sock, ssl.SSLSocket)
        self._buffer = memoryview(bytearray(BULK))
        self._error: OSError | None = None

    def read(self) -> memoryview:
        """What has arrived, if anything. Good until the next call."""
        size = 0
        try:
            # TLS gives one record at a time, and may hold more than the socket shows.
            while size < BULK and not self._error:
                count = self.sock.recv_into(self._buffer[size:])
                if not count:
                    raise ConnectionResetError("the broker hung up")
                size += count
                if not self._secure:
                    break
        except NOT_NOW:
            pass
        except OSError as error:
            self._error = error.with_traceback(None)
        if self._error and not size:  # The broker's last words come first.
            failure, self._error = self._error, None
            raise failure
        self.unread = size == BULK or self._error is not None
        return self._buffer[:size]

    def write(self, take: Callable[[], Chunk]) -> None:
        """Send the chunks that `take` gives, until one is empty or the socket is full."""
        chunk = self.unwritten = self.unwritten or take()
        for _ in range(_SENDS_A_TURN):
            if not chunk:
                return
            try:
                count = self.sock.send(chunk)
            except NOT_NOW:
                return
            chunk = self.unwritten = memoryview(chunk)[count:] if count < len(chunk) else take()

    def block(self, wait: Wait) -> None:
        """Wait here, as the Connection actor does between turns."""
        with _Selector() as selector:
            if events := selectors.EVENT_READ * wait.read | selectors.EVENT_WRITE * wait.write:
                selector.register(self.sock, events)
            selector.select(wait.timeout)

    def close(self) -> None:
        """Drop what is unwritten."""
        self.sock.close()
        self.unwritten, self._buffer, self._error = b"", memoryview(bytearray()), None


def lost(label: str, error: OSError) -> Outage:
    """What an error of a connected socket means."""
    return Outage(f"Lost the connection to {label}: {explain(error)}.")


def silent(label: str, seconds: float) -> Outage:
    """What a missed heartbeat means."""
    return Outage(f"{label} was silent for {seconds:g} s, two heartbeat periods.")

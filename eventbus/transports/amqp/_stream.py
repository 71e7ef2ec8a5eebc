"""A non-blocking socket that is read and written in bulk, and its heartbeat."""

from __future__ import annotations

import ssl
import time
from collections import deque
from typing import TYPE_CHECKING

from actors.ports import Outage, Wait
from eventbus._tls import explain
from eventbus.transports.amqp._frames import HEARTBEAT

if TYPE_CHECKING:
    from eventbus.transports.amqp._encoder import Chunk
    from eventbus.transports.amqp._kombu import Login

_BULK = 256 * 1024
_SENDS_A_TURN = 16
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Stream:
    """Raises `Outage` when the link is lost."""

    def __init__(self, login: Login) -> None:
        self.sock = login.sock
        self.sock.setblocking(False)
        self.out: deque[Chunk] = deque()
        """What waits to be written."""
        self._label = login.label
        self._period = login.heartbeat
        self._secure = isinstance(self.sock, ssl.SSLSocket)
        self._buffer = memoryview(bytearray(_BULK))
        self._sending: Chunk = b""  # TLS insists that a write is retried with the same bytes.
        self._more = False
        self._listened = self._heard = self._spoke = time.monotonic()

    @property
    def unwritten(self) -> bool:
        """Whether anything waits to be written."""
        return bool(self._sending or self.out)

    def read(self) -> memoryview:
        """What has arrived, if anything. Good until the next call."""
        size = 0
        self._listened = time.monotonic()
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
            if not size:  # The broker's last words come first; the next read fails again.
                raise self._lost(error) from None
        self._more = size == _BULK
        if size:
            self._heard = self._listened
        return self._buffer[:size]

    def write(self) -> None:
        """As much as the socket takes."""
        for _ in range(_SENDS_A_TURN):
            if not self._sending:
                if not self.out:
                    return
                self._sending = self._gather()
            try:
                count = self.sock.send(self._sending)
            except _NOT_NOW:
                return
            except OSError as error:
                raise self._lost(error) from None
            self._spoke = time.monotonic()
            self._sending = memoryview(self._sending)[count:] if count < len(self._sending) else b""

    def wait(self, due: float | None) -> Wait:
        """Keep the heartbeat, and say how long to wait: until `due` at the latest."""
        now = time.monotonic()
        if period := self._period:
            # RabbitMQ beats on while an alarm stops it from reading, so only silence counts.
            if self._listened - self._heard > 2 * period:
                raise Outage(f"{self._label} was silent for {2 * period} s, two heartbeat periods.")
            if now - self._spoke >= period / 2:
                self._spoke = now
                if not self.unwritten:
                    self.out.append(HEARTBEAT)
                    self.write()
            beat = min(self._spoke + period / 2, self._heard + 2 * period)
            due = beat if due is None else min(due, beat)
        timeout = 0 if self._more else None if due is None else max(due - now, 0)
        return Wait(timeout, True, self.unwritten)

    def close(self) -> None:
        """Drop what is unwritten."""
        self.sock.close()
        self.out.clear()
        self._sending, self._buffer = b"", memoryview(bytearray())

    def _gather(self) -> Chunk:
        chunks, size = [], 0
        while self.out and size < _BULK:
            chunks.append(self.out.popleft())
            size += len(chunks[-1])
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)

    def _lost(self, error: OSError) -> Outage:
        return Outage(f"Lost the connection to {self._label}: {explain(error)}.")

"""Bytes to and from a broker, over TCP, TLS or a WebSocket.

Unlike the AMQP transports' stream it keeps no buffer to read into, as each subscription has one.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import quote

from actors.ports import Outage
from eventbus.transports._dial import setback_for
from eventbus.transports._stream import BULK, NOT_NOW
from eventbus.transports.mqtt._paho import WebSocket

if TYPE_CHECKING:
    from eventbus._brokers._broker import Endpoint
    from eventbus.transports._dial import Dialer

_READ = 64 * 1024  # A larger buffer is mapped and unmapped for every read.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class MqttStream:
    """Making one connects. After that only `wait` blocks, and nothing raises."""

    def __init__(self, dialer: Dialer, endpoint: Endpoint, *, websocket: bool) -> None:
        self.outbound = bytearray()
        self.more = False
        """Whether bytes wait that the socket will not announce."""
        self.ended = False
        self.error: OSError | None = None
        """What ended it, unless the broker closed it."""
        self._stuck = 0
        self._socket = dialer.dial(endpoint)
        try:
            self._carrier = _upgrade(self._socket, endpoint) if websocket else self._socket
            self._socket.setblocking(False)
        except BaseException:
            self._socket.close()
            raise
        self.heard = self.sent = monotonic()
        """The last sign of life from the broker, and the last that it was given."""

    def fileno(self) -> int:
        """The socket to wait on."""
        return self._socket.fileno()

    def receive(self) -> bytes:
        """What has arrived, up to a bound. It may be the last: see `ended`."""
        carrier, chunks, room = self._carrier, [], BULK
        try:
            while room > 0:
                if not (chunk := carrier.recv(_READ)):
                    self.ended = True
                    break
                chunks.append(chunk)
                room -= len(chunk)
                if len(chunk) < _READ and type(carrier) is socket.socket:
                    break  # Only TLS and WebSockets hand over less than has arrived.
        except NOT_NOW:
            pass
        except OSError as error:
            self.ended, self.error = True, error
        if chunks:
            self.heard = monotonic()
        if isinstance(self._socket, ssl.SSLSocket):
            self.more = not self.ended and self._socket.pending() > 0
        return b"".join(chunks)

    def flush(self) -> None:
        """Write as much of `outbound` as the socket takes."""
        outbound = self.outbound
        while outbound:
            # TLS and WebSockets want a write that fell short repeated with the same bytes.
            chunk = outbound[: self._stuck or BULK]
            try:
                sent = self._carrier.send(chunk)
            except NOT_NOW:
                sent = 0
            except OSError:
                outbound.clear()  # The next read tells why, after the broker's last words.
                return
            if not sent:
                self._stuck = len(chunk)
                return
            self.sent = monotonic()
            if self._stuck:  # A long upload holds back our pings, but shows that somebody reads.
                self.heard, self._stuck = self.sent, 0
            del outbound[:sent]

    def wait(self, timeout: float) -> None:
        """Block until there is something to receive or to flush."""
        if not self.more and not self.ended:
            with _Selector() as selector:
                writing = selectors.EVENT_WRITE if self.outbound else 0
                selector.register(self._socket, selectors.EVENT_READ | writing)
                selector.select(timeout)

    def hurry(self) -> None:
        """Mosquitto holds back a second small packet until TCP has acked the first: 40 ms."""
        if hasattr(socket, "TCP_QUICKACK"):
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def close(self) -> None:
        """Release the socket."""
        self._socket.close()
        self.error = None


def _upgrade(sock: socket.socket, endpoint: Endpoint) -> WebSocket:
    path = "/" + quote(endpoint.path or "mqtt")
    try:
        return WebSocket(sock, endpoint, path)
    except (ssl.SSLError, TimeoutError) as error:
        raise setback_for(error, endpoint) from None
    except (OSError, ValueError, IndexError):
        raise Outage(
            f"{endpoint.label} did not accept a WebSocket at {path}. Check the port and the path."
        ) from None

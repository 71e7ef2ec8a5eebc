"""Every use of paho's private hooks."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, cast

from paho.mqtt import client as paho

if TYPE_CHECKING:
    import socket

    from eventbus._brokers._broker import Endpoint

_LONGEST_HANDSHAKE = 16 * 1024


class PahoSocket:
    """What paho takes for its socket."""

    def __init__(self, outbound: bytearray) -> None:
        self.inbound = io.BytesIO()
        self._outbound = outbound

    def recv(self, buffer_size: int) -> bytes:
        return self.inbound.read(buffer_size)

    def send(self, buffer: bytes | bytearray) -> int:
        self._outbound += buffer
        return len(buffer)

    def close(self) -> None:
        pass

    def fileno(self) -> int:
        return -1

    def setblocking(self, flag: bool) -> None:
        pass


class PipedClient(paho.Client):
    """Reads and writes `pipe`, and leaves it to its caller when to ping."""

    pipe: PahoSocket

    def _create_socket(self) -> PahoSocket:
        return self.pipe

    def ping(self) -> None:
        """Write PINGREQ."""
        self._send_pingreq()


class _Rationed:
    """The socket during the handshake, whose answer paho would read without end."""

    def __init__(self, sock: socket.socket) -> None:
        self.send = sock.send
        self._socket = sock
        self._left = _LONGEST_HANDSHAKE

    def recv(self, size: int) -> bytes:
        self._left -= size
        return self._socket.recv(size) if self._left >= 0 else b""


class WebSocket(paho._WebsocketWrapper):
    """Makes the handshake on a blocking socket. Then `recv` gives at most one frame a call."""

    def __init__(self, sock: socket.socket, endpoint: Endpoint, path: str) -> None:
        host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
        rationed = cast("socket.socket", _Rationed(sock))
        super().__init__(rationed, host, endpoint.port, endpoint.secure, path, None)
        self._socket = sock

    def recv(self, length: int) -> bytes:
        """`length` must be 64 KiB, so that only frames with a length of eight bytes are split."""
        try:
            return super().recv(length)
        finally:
            # paho keeps all of a frame until its end. Make the rest look like the whole.
            if taken := self._payload_head:
                head, self._payload_head = self._readbuffer, 0
                del head[-taken:]
                head[2:10] = (int.from_bytes(head[2:10]) - taken).to_bytes(8)

    def _create_frame(self, opcode: int, data: bytearray, do_masking: int = 1) -> bytearray:
        # paho masks a byte at a time, and forgets that a client must mask its pongs too.
        size, key = len(data), os.urandom(4)
        mask = (key * (size // 4 + 1))[:size]
        masked = (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(size)
        frame = super()._create_frame(opcode, data, 0)
        frame[1] |= 0x80
        frame[len(frame) - size :] = key + masked
        return frame

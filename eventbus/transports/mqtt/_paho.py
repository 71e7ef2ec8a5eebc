"""paho as a protocol engine without a socket. Every use of its private hooks is here."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from eventbus.transports.mqtt._packets import LARGEST_PACKET, MalformedPacket

if TYPE_CHECKING:
    import socket
    from collections.abc import Mapping, Sequence

    from eventbus._broker import Endpoint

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


ALWAYS, IF_NEW, NEVER = range(3)
"""When a filter brings the retained events, on version 5."""

_NEVER_EXPIRES = 0xFFFFFFFF


class LastWill(NamedTuple):
    """What the broker publishes if the connection ends without leave."""

    topic: str
    payload: bytes
    qos: int = 0
    retain: bool = False
    content_type: str | None = None


class ConnectOptions(NamedTuple):
    """What a connection asks for."""

    client_id: str
    durable: bool = False
    window: int | None = None
    """The most unacked deliveries, on version 5."""
    will: LastWill | None = None


class Connack(NamedTuple):
    """What the broker answered."""

    code: int
    text: str
    session_present: bool
    keepalive: int
    window: int
    largest_packet: int
    qos: int
    retains: bool
    shares: bool


class Filter(NamedTuple):
    """One subscription."""

    text: str
    qos: int = 1
    retained: int = ALWAYS


class PahoProtocol:
    """What is called here appears in `outbound`; what is fed here appears in the attributes."""

    def __init__(self, outbound: bytearray, *, v5: bool) -> None:
        self.connack: Connack | None = None
        self.answers: dict[int, list[int]] = {}
        """The reason codes of each SUBACK and UNSUBACK, by packet id."""
        self.disconnect_reason: tuple[int, str] | None = None
        """The code and the words of the broker's DISCONNECT."""
        self._v5 = v5
        self._asked: set[int] = set()
        self._pipe = PahoSocket(outbound)
        self._client: PipedClient | None = None

    def connect(
        self, options: ConnectOptions, keepalive: int, login: tuple[str | None, str | None]
    ) -> None:
        """Write CONNECT."""
        self._client = client = PipedClient(
            CallbackAPIVersion.VERSION2,
            options.client_id,
            clean_session=None if self._v5 else not options.durable,
            protocol=paho.MQTTv5 if self._v5 else paho.MQTTv311,
            reconnect_on_failure=False,
        )
        client.pipe = self._pipe
        client.on_connect = self._on_connect
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        client.on_disconnect = self._on_disconnect
        if login != (None, None):
            client.username_pw_set(login[0] or "", login[1])
        if will := options.will:
            described = self._properties(PacketTypes.WILLMESSAGE, ContentType=will.content_type)
            client.will_set(will.topic, will.payload, will.qos, will.retain, described)
        client.connect(
            "pipe",
            keepalive=keepalive,
            clean_start=not options.durable if self._v5 else paho.MQTT_CLEAN_START_FIRST_ONLY,
            properties=self._properties(
                PacketTypes.CONNECT,
                SessionExpiryInterval=_NEVER_EXPIRES if options.durable else None,
                ReceiveMaximum=options.window,
            ),
        )

    def subscribe(self, filters: Sequence[Filter]) -> int:
        """Write SUBSCRIBE, and return its packet id."""
        assert self._client
        asked: list[Any] = [
            (text, SubscribeOptions(qos, retainHandling=retained) if self._v5 else qos)
            for text, qos, retained in filters
        ]
        return self._await(self._client.subscribe(asked)[1])

    def unsubscribe(self, filters: Sequence[str]) -> int:
        """Write UNSUBSCRIBE, and return its packet id."""
        assert self._client
        return self._await(self._client.unsubscribe(list(filters))[1])

    def ping(self) -> None:
        """Write PINGREQ."""
        assert self._client
        self._client.ping()

    def disconnect(self, *, forget: bool = False) -> None:
        """Write DISCONNECT. On version 5, `forget` ends the session with the connection."""
        assert self._client
        ending = self._properties(PacketTypes.DISCONNECT, SessionExpiryInterval=0)
        self._client.disconnect(properties=ending if forget else None)

    def feed(self, packet: bytes) -> None:
        """Read one whole packet. Raises `MalformedPacket`."""
        assert self._client
        self._pipe.inbound = io.BytesIO(packet)
        try:
            code = self._client.loop_read()
        except Exception as error:  # paho's parsers raise whatever the bytes lead them to.
            raise MalformedPacket(f"packet type {packet[0] >> 4} is not valid: {error!r}") from None
        if self.connack is None and packet == b"\x20\x02\x00\x01":
            # On 3.1.1, paho reports this one refusal to no callback.
            self.connack = Connack(
                0x84, "Unsupported protocol version", False, 0, 0, 0, 0, False, False
            )
        elif code and not (self.connack and self.connack.code):
            raise MalformedPacket(f"packet type {packet[0] >> 4} is not valid here")

    def release(self) -> None:
        """Let go of paho's client, whose callbacks would keep both alive."""
        self._client = None

    def _await(self, packet_id: int | None) -> int:
        self._asked.add(packet_id or 0)
        return packet_id or 0

    def _properties(self, packet_type: int, **values: object) -> Properties | None:
        if not self._v5:
            return None
        properties = Properties(packet_type)  # type: ignore[no-untyped-call]
        for name, value in values.items():
            if value is not None:
                setattr(properties, name, value)
        return properties

    def _on_connect(
        self, client: paho.Client, _: object, flags: paho.ConnectFlags, code: ReasonCode, told: Any
    ) -> None:
        self.connack = Connack(
            code.value,
            _words(code, told),
            flags.session_present,
            keepalive=getattr(told, "ServerKeepAlive", client.keepalive),
            window=getattr(told, "ReceiveMaximum", 65_535),
            largest_packet=getattr(told, "MaximumPacketSize", LARGEST_PACKET),
            qos=min(getattr(told, "MaximumQoS", 1), 1),
            retains=bool(getattr(told, "RetainAvailable", True)),
            shares=self._v5 and bool(getattr(told, "SharedSubscriptionAvailable", True)),
        )

    def _on_answer(
        self, _client: paho.Client, _: object, mid: int, codes: list[ReasonCode], _told: Any
    ) -> None:
        if mid in self._asked:
            self.answers[mid] = [code.value for code in codes]

    def _on_disconnect(
        self, _c: paho.Client, _: object, flags: paho.DisconnectFlags, code: ReasonCode, told: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self.disconnect_reason = code.value, _words(code, told)


def reason_name(code: int) -> str:
    """What the standard calls a reason code."""
    names: Mapping[str, object] = ReasonCode.names.get(code, {})
    return next(iter(names), f"reason {code:#04x}")


def _words(code: ReasonCode, told: Properties | None) -> str:
    said = getattr(told, "ReasonString", "")
    return f"{code} ({said[:300]})" if said else str(code)

"""paho as a protocol engine without a socket, and its WebSocket.

Every use of paho's private hooks is in this module.
"""

import io
import os
import socket
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from actors.model import Message
from eventbus._broker import Endpoint
from eventbus.transports.mqtt._packets import LARGEST_PACKET, MalformedPacket

_LONGEST_HANDSHAKE = 16 * 1024
_NEVER_EXPIRES = 0xFFFFFFFF
_IMPLEMENTATION_ERROR, _QUOTA_EXCEEDED = 0x83, 0x97

ALWAYS, IF_NEW, NEVER = range(3)
"""Version 5's Retain Handling: when a subscription is sent the retained events."""


class ConnectOptions(NamedTuple):
    """What a CONNECT asks for."""

    client_id: str
    durable: bool = False
    window: int | None = None
    """The most unacked deliveries, on version 5."""
    will: Message | None = None
    """Published if the connection ends without a DISCONNECT. Its topic is spelled with slashes."""


class Connack(NamedTuple):
    """The broker's answer to a CONNECT, with its limits and what it supports."""

    code: int
    text: str
    session_present: bool = False
    keepalive: int = 0
    window: int = 0
    largest_packet: int = 0
    qos: int = 0
    retains: bool = False
    shares: bool = False
    session_expiry: int | None = None
    """The seconds that the broker keeps a session with no client. None if unstated or for ever."""
    identifies: bool = False
    """Whether the broker supports subscription identifiers."""

    def is_throttling(self, code: int) -> bool:
        """Whether a PUBACK code says that this broker is busy, and may take the event later."""
        # 0x83 is VerneMQ's overload. RabbitMQ, which shares no subscriptions, gives it when one
        # queue is full, and sending again would repeat the event in all the others.
        return code == _QUOTA_EXCEEDED or (code == _IMPLEMENTATION_ERROR and self.shares)


class Filter(NamedTuple):
    """A topic filter, with the options to subscribe to it."""

    text: str
    qos: int = 1
    retained: int = ALWAYS


class PahoProtocol:
    """Writes and parses every packet but PUBLISH and PUBACK, for one connection.

    Methods append their packet to `outbound`. What `feed` parses appears in the attributes.
    """

    def __init__(self, outbound: bytearray, options: ConnectOptions, *, v5: bool) -> None:
        self.connack: Connack | None = None
        self.answers: dict[int, list[int]] = {}
        """The reason codes of each SUBACK and UNSUBACK, by packet id."""
        self.disconnect_reason: tuple[int, str] | None = None
        """The code and the text of the broker's DISCONNECT."""
        self._options = options
        self._v5 = v5
        self._asked: set[int] = set()

        def send(data: bytes) -> int:
            outbound.extend(data)
            return len(data)

        # In place of a socket, paho writes to `outbound`, and reads the packet that `feed` sets.
        sock = SimpleNamespace(send=send, close=lambda: None, setblocking=lambda _: None)
        self._socket = sock
        self._client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            options.client_id,
            clean_session=None if v5 else not options.durable,
            protocol=paho.MQTTv5 if v5 else paho.MQTTv311,
            reconnect_on_failure=False,
        )
        client._create_socket = lambda: sock  # type: ignore[method-assign]
        client.on_connect = self._on_connect
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        client.on_disconnect = self._on_disconnect

    def connect(self, keepalive: int, login: tuple[str | None, str | None]) -> None:
        """Write CONNECT."""
        client, options = self._client, self._options
        if login != (None, None):
            client.username_pw_set(login[0] or "", login[1])
        if will := options.will:
            described = self._properties(PacketTypes.WILLMESSAGE, ContentType=will.content_type)
            client.will_set(will.topic, will.body, int(will.persist), will.retain, described)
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

    def subscribe(self, filters: Sequence[Filter], identifier: int | None = None) -> int:
        """Write SUBSCRIBE, and return its packet id."""
        asked: list[Any] = [
            (text, SubscribeOptions(qos, retainHandling=retained) if self._v5 else qos)
            for text, qos, retained in filters
        ]
        named = self._properties(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=identifier)
        self._asked.add(packet_id := self._client.subscribe(asked, properties=named)[1] or 0)
        return packet_id

    def unsubscribe(self, filters: Sequence[str]) -> int:
        """Write UNSUBSCRIBE, and return its packet id."""
        self._asked.add(packet_id := self._client.unsubscribe(list(filters))[1] or 0)
        return packet_id

    def ping(self) -> None:
        """Write PINGREQ. paho's own keepalive timer never runs."""
        self._client._send_pingreq()

    def disconnect(self, *, forget: bool = False) -> None:
        """Write DISCONNECT. On version 5, `forget` ends the session with the connection."""
        ending = self._properties(PacketTypes.DISCONNECT, SessionExpiryInterval=0)
        self._client.disconnect(properties=ending if forget else None)

    def feed(self, packet: bytes) -> None:
        """Parse one whole packet. Raises `MalformedPacket`."""
        self._socket.recv = io.BytesIO(packet).read
        try:
            code = self._client.loop_read()
        except Exception as error:  # paho's parsers raise whatever the bytes lead them to.
            raise MalformedPacket(f"packet type {packet[0] >> 4} is not valid: {error!r}") from None
        if self.connack is None and packet == b"\x20\x02\x00\x01":
            # On 3.1.1, paho reports this one refusal to no callback.
            self.connack = Connack(0x84, "Unsupported protocol version")
        elif code and not (self.connack and self.connack.code):
            raise MalformedPacket(f"packet type {packet[0] >> 4} is not valid here")

    def release(self) -> None:
        """Remove paho's callbacks, which would keep it and this object alive in a cycle."""
        client = self._client
        client.on_connect = client.on_disconnect = None
        client.on_subscribe = client.on_unsubscribe = None

    def _properties(self, packet_type: int, **values: object) -> Properties | None:
        if not self._v5:
            return None
        properties = Properties(packet_type)  # type: ignore[no-untyped-call]
        for name, value in values.items():
            if value is not None:
                setattr(properties, name, value)
        return properties

    def _on_connect(
        self, client: paho.Client, _: object, flags: paho.ConnectFlags, code: ReasonCode, props: Any
    ) -> None:
        expiry = getattr(props, "SessionExpiryInterval", _NEVER_EXPIRES)
        self.connack = Connack(
            code.value,
            reason_text(code, getattr(props, "ReasonString", "")),
            flags.session_present,
            keepalive=getattr(props, "ServerKeepAlive", client.keepalive),
            window=getattr(props, "ReceiveMaximum", 65_535),
            largest_packet=getattr(props, "MaximumPacketSize", LARGEST_PACKET),
            qos=min(getattr(props, "MaximumQoS", 1), 1),
            retains=bool(getattr(props, "RetainAvailable", True)),
            shares=self._v5 and bool(getattr(props, "SharedSubscriptionAvailable", True)),
            session_expiry=None if expiry == _NEVER_EXPIRES else expiry,
            identifies=self._v5 and bool(getattr(props, "SubscriptionIdentifierAvailable", True)),
        )

    def _on_answer(self, _c: object, _: object, mid: int, codes: list[ReasonCode], _p: Any) -> None:
        if mid in self._asked:
            self.answers[mid] = [code.value for code in codes]

    def _on_disconnect(
        self, _c: object, _: object, flags: paho.DisconnectFlags, code: ReasonCode, props: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self.disconnect_reason = (
                code.value,
                reason_text(code, getattr(props, "ReasonString", "")),
            )


def reason_name(code: int) -> str:
    """What the standard calls a reason code."""
    return next(iter(ReasonCode.names.get(code, {})), f"reason {code:#04x}")


def reason_text(name: object, detail: str) -> str:
    """A reason's name, with the start of the broker's own words if it gave any."""
    return f"{name} ({detail[:300]})" if detail else str(name)


class _HandshakeSocket:
    """Limits the size of the answer to a WebSocket handshake, which paho would read without end.

    It raises `PermissionError` over an HTTP status that denies access, which paho would not tell.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.send = sock.sendall
        self._socket = sock
        self._answer = bytearray()

    def recv(self, size: int) -> bytes:
        data = self._socket.recv(size) if len(self._answer) < _LONGEST_HANDSHAKE else b""
        self._answer += data
        if self._answer.startswith((b" 401", b" 403"), len("HTTP/1.1")):
            raise PermissionError(f"HTTP status {self._answer[9:12].decode()}")
        return data


class WebSocket(paho._WebsocketWrapper):
    """Wraps a socket in WebSocket frames. Making one does the handshake, and blocks."""

    def __init__(self, sock: socket.socket, endpoint: Endpoint, path: str) -> None:
        host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
        limited = cast("socket.socket", _HandshakeSocket(sock))
        super().__init__(limited, host, endpoint.port, endpoint.secure, path, None)
        self._socket = sock

    def recv(self, length: int) -> bytes:
        """Read from one frame.

        `length` must be 64 KiB, so that only frames with an 8-byte length field are read in parts.
        """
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

"""One connection to a broker: its handshake, its packets and its heartbeat."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from actors.ports import Outage, Refusal, Wait
from actors.supervision import Setback
from eventbus._credentials import explain
from eventbus.transports._network import BULK, NOT_NOW, setback_for
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt._packets import PUBACK, PUBLISH, MalformedPacket, Packet
from eventbus.transports.mqtt._paho import Connack, ConnectOptions, Filter, PahoProtocol, WebSocket

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from eventbus._broker import Broker, Endpoint
    from eventbus.transports._network import Dialer

_PINGRESP = 0xD0
_BUSY = (0x88, 0x89, 0x97, 0x9F)
_SILENCE = "The link is down, or the broker has stopped reading, as RabbitMQ does in an alarm."
_FIXES = {
    0x84: "Try the other mqtt_version, '5' or '3.1.1'.",
    0x85: "Give the Broker a client_id that it accepts.",
    0x86: "Check the username and password.",
    0x87: "Check the username and password, and what that user may do.",
}


class Hangup(Outage):
    """The other end closed or reset the connection."""

    code: int | None = None
    """The reason in its DISCONNECT, if it sent one."""
    orderly = False
    """Whether it was a close and no reset."""


class MqttClient:
    """Making one connects. After that only `until`, its users, and `leave` block.

    Every failure is raised as a `Setback`.
    """

    def __init__(
        self, broker: Broker, dialer: Dialer, endpoint: Endpoint, options: ConnectOptions
    ) -> None:
        self.label = endpoint.label
        self.v5 = broker.mqtt_version == "5"
        self.durable = options.durable
        self.timeout = dialer.timeout
        self.inbound: list[Packet] = []
        """PUBLISH and PUBACK packets that have been read and not yet taken."""
        self.watch: tuple[bytes, Callable[[Packet], None]] | None = None
        """A topic, with its length, whose QoS 0 events go to a callback and not to `inbound`."""
        self.disconnecting = False
        self._splitter = _packets.Splitter(broker.max_size + _packets.HEAD_ROOM)
        self._pings: deque[Callable[[], object] | None] = deque()
        self._asked = 0.0
        """When the first ping of the latest silence was sent."""
        self._swap = 0
        self._failure: Setback | None = None
        self._endpoint: Endpoint | None = endpoint  # Until the broker has answered.
        login = broker._credentials(endpoint)
        self.stream = MqttStream(dialer, endpoint, websocket=broker._scheme in ("ws", "wss"))
        self.outbound = self.stream.outbound
        self._paho = PahoProtocol(self.outbound, v5=self.v5)
        try:
            self._paho.connect(options, broker.heartbeat, login)
            self.connack = self._await_connack()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Refusal):
            self.leave()
        self.close()

    def take(self) -> list[Packet]:
        """Empty `inbound`."""
        packets, self.inbound = self.inbound, []
        return packets

    def publish(self, topic: str, payload: bytes, packet_id: int = 0, retain: bool = False) -> None:
        """Queue an event without properties: at QoS 1 if it has an id."""
        head = _packets.counted(topic.encode())
        if packet_id:
            head += _packets.two_bytes(packet_id)
        first = PUBLISH | (_packets.QOS_1 if packet_id else 0) | retain
        self.outbound += _packets.frame(first, head + b"\0" * self.v5 + payload)

    def ping(self, answered: Callable[[], object] | None = None) -> None:
        """Queue a ping, and call back during the read that brings its answer."""
        self._paho.ping()
        self._pings.append(answered)

    def read(self) -> None:
        """Add what has arrived to `inbound`. A failure waits until all before it was taken."""
        if self._failure is not None:
            raise self._failure
        before, stream = len(self.inbound), self.stream
        try:
            if data := stream.receive():
                self._sort(self._splitter.feed(data))
        except MalformedPacket as error:
            self._failure = self.protocol_error(error)
        if stream.ended and self._failure is None:
            self._failure = self._lost(stream.error)
        if self._failure is not None and len(self.inbound) == before:
            raise self._failure

    def protocol_error(self, error: MalformedPacket) -> Outage:
        """What to raise over a packet from the broker that cannot be read."""
        return Outage(f"{self.label} does not speak MQTT as expected: {error}.")

    def finish_turn(self, *, reading: bool = True) -> Wait:
        """Keep the heartbeat, write, and say what to wait for."""
        stream = self.stream
        if not reading:
            stream.heard = monotonic()
        timeout = self._beat() if self.connack.keepalive and not self.disconnecting else None
        stream.flush()
        if reading and (stream.more or self._failure is not None):
            timeout = 0
        return Wait(timeout, reading, bool(self.outbound))

    def until(self, done: Callable[[], object], timeout: float) -> bool:
        """Read and write until `done()`, or until nothing has come for `timeout` seconds."""
        since = monotonic()
        while not done():
            left = since + timeout - monotonic()
            if left <= 0:
                return False
            self.stream.flush()
            if self._failure is None:
                self.stream.wait(left)
            before = len(self.inbound)
            try:
                self.read()
            except Setback:
                if not done():
                    raise
            if len(self.inbound) > before and self.inbound[-1][0] & _packets.QOS_1:
                since = monotonic()
            self.stream.quick_ack()
        return True

    def expect(self, done: Callable[[], object]) -> None:
        """Read and write until `done()`. A broker that takes too long is an outage."""
        if not self.until(done, self.timeout):
            raise Outage(f"{self.label} did not answer in {self.timeout:g} s. {_SILENCE}")

    def sync(self) -> None:
        """Make a round trip."""
        answers: list[None] = []
        self.ping(lambda: answers.append(None))
        self.expect(lambda: answers)

    def subscribe(self, filters: Sequence[Filter]) -> list[int]:
        """For each filter, the QoS that was granted or a reason code."""
        return self._answer(self._paho.subscribe(filters)) if filters else []

    def swap(self, old: Sequence[str], new: Sequence[Filter]) -> None:
        """Queue a change of filters, with no gap between them. A refusal ends the connection."""
        self._swap = self._paho.subscribe(new)
        self._paho.unsubscribe(old)

    def unsubscribe(self, filters: Sequence[str], *, wait: bool = True) -> None:
        """Remove these filters from the session."""
        if filters:
            asked = self._paho.unsubscribe(filters)
            if wait:
                self._answer(asked)

    def queue_disconnect(self, *, forget: bool = False) -> None:
        """Queue DISCONNECT. The broker hangs up once it has dealt with all before that."""
        if not self.disconnecting:
            self.disconnecting, self.watch = True, None
            self._paho.disconnect(forget=forget)

    def leave(self) -> None:
        """Write what is queued and take leave, within a second. Never raises."""
        deadline = monotonic() + 0.9

        def overdue() -> bool:
            self.inbound.clear()
            return monotonic() > deadline

        self.queue_disconnect()
        try:
            # A close with input unread is a reset, over which the broker may drop our last acks.
            self.until(overdue, 0.9)
        except Setback:
            pass

    def close(self) -> None:
        """Release the socket."""
        self.stream.close()
        self._paho.release()
        self._pings.clear()
        self.watch = self._failure = None

    def _beat(self) -> float:
        """Ping if it is time, and return the seconds until the next look. Raises over a silence."""
        stream, now = self.stream, monotonic()
        half = self.connack.keepalive / 2  # Brokers count the silence in whole seconds.
        if self._asked <= stream.heard:
            if (left := min(stream.heard, stream.sent) + half - now) > 0:
                return left
            self._asked = now
        elif now - self._asked >= 3 * half:
            raise Outage(f"{self.label} has been silent for {now - stream.heard:.0f} s. {_SILENCE}")
        if self._asked == now or now - stream.sent >= half:
            self.ping()
            stream.sent = now
        return max(min(self._asked + 3 * half, stream.sent + half) - now, 0.001)

    def _await_connack(self) -> Connack:
        self.expect(lambda: self._paho.connack)
        self._endpoint = None
        connack = self._paho.connack
        assert connack is not None
        if connack.code:
            kind = Outage if connack.code in _BUSY else Refusal
            fix = _FIXES.get(connack.code, "")
            raise kind(f"{self.label} refused the connection: {connack.text}. {fix}".rstrip())
        return connack

    def _answer(self, packet_id: int) -> list[int]:
        self.expect(lambda: packet_id in self._paho.answers)
        return self._paho.answers.pop(packet_id)

    def _sort(self, packets: list[Packet]) -> None:
        keep, watch = self.inbound.append, self.watch
        for packet in packets:
            first = packet[0]
            if watch and first & 0xF6 == PUBLISH and packet[1].startswith(watch[0]):
                watch[1](packet)
            elif first == PUBACK or first & 0xF0 == PUBLISH:
                keep(packet)
            elif first == _PINGRESP:
                if self._pings and (answered := self._pings.popleft()):
                    answered()
            elif not self.disconnecting:
                self._paho.feed(_packets.frame(first, packet[1]))
                if max(self._paho.answers.get(self._swap) or [0]) >= _packets.FIRST_FAILURE:
                    self._failure = Outage(f"{self.label} refused a shared subscription.")
                if disconnect_reason := self._paho.disconnect_reason:
                    self._failure = hangup = self._hangup(
                        f"hung up: {disconnect_reason[1]}", orderly=True
                    )
                    hangup.code = disconnect_reason[0]
                    return

    def _lost(self, error: OSError | None) -> Setback:
        if error is None:
            return self._hangup("closed the connection", orderly=True)
        if self._endpoint is not None:
            return setback_for(error, self._endpoint)
        return self._hangup(f"dropped the connection: {explain(error)}", orderly=False)

    def _hangup(self, what: str, *, orderly: bool) -> Hangup:
        hint = " Check the scheme, the port and mqtt_version." if self._endpoint else ""
        hangup = Hangup(f"{self.label} {what}.{hint}")
        hangup.orderly = orderly
        return hangup


# Bytes to and from a broker, over TCP, TLS or a WebSocket.
#
# Unlike the AMQP transports' stream it keeps no buffer to read into, as each subscription has one.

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

    def quick_ack(self) -> None:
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

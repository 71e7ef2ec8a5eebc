"""One connection to a broker: its handshake, its packets and its keepalive."""

import contextlib
import socket
import ssl
import string
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, cast
from urllib.parse import quote

from actors.ports import DriverListener, LoginRefusal, Outage, Refusal, Wait
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Endpoint
from eventbus._credentials import explain
from eventbus.transports._network import BULK, ClosedByBroker, Dialer, SocketStream, setback_for
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt._packets import PUBACK, PUBLISH, MalformedPacket, Packet
from eventbus.transports.mqtt._paho import ConnectOptions, Filter, PahoProtocol, WebSocket
from eventbus.transports.mqtt._state import MqttState

_READ_SIZE = 64 * 1024  # A larger buffer is mapped and unmapped for every read.
_MOST_BEFORE_ANSWER = 16 * 1024 * 1024
_PINGRESP = 0xD0
_BUSY = (0x88, 0x89, 0x97, 0x9F)
_SILENCE = "The link is down, or the broker has stopped reading, as RabbitMQ does in an alarm."
_FIXES = {
    0x84: "Try the other mqtt_version, '5' or '3.1.1'.",
    0x85: "Give the Broker a client_id that it accepts.",
    0x86: "Check the username and password.",
    0x87: "Check the username and password, and what that user may do.",
}


class MqttContext(NamedTuple):
    """All that is needed to open connections to one of a broker's endpoints."""

    state: MqttState
    dialer: Dialer
    endpoint: Endpoint
    listener: DriverListener | None = None
    """The Connection actor that gets the warnings. An admin operation has none."""


class Hangup(Outage):
    """The other end closed or reset the connection."""

    code: int | None = None
    """The reason code in the broker's DISCONNECT, if it sent one."""
    orderly = False
    """True for a close, and False for a reset."""


class MqttClient:
    """A connection to one endpoint. The constructor connects, by default with a clean session.

    After that only `until`, and the methods that call it, block. Every failure is a `Setback`.
    """

    def __init__(self, context: MqttContext, options: ConnectOptions | None = None) -> None:
        broker = context.state.broker
        self.context = context
        self.options = options or ConnectOptions(context.state.client_id())
        self.label = context.endpoint.label
        self.v5 = context.state.v5
        self.remark = ""
        """What the status says about this connection, after its label."""
        self.infer_takeovers = False
        """Whether a plain close may mean that another client has taken over the session."""
        self.inbound: list[Packet] = []
        """PUBLISH and PUBACK packets that have been read and not yet taken."""
        self.outbound = bytearray()
        """The packets that wait for `flush`."""
        self.disconnecting = False
        self._intercept: tuple[bytes, Callable[[Packet], None]] | None = None
        """A topic, with its length, whose QoS 0 events go to a callback and not to `inbound`."""
        self._splitter = _packets.Splitter(broker.max_size + _packets.HEAD_ROOM)
        self._pings = 0
        self.pongs = 0
        """The number of the last ping that was answered. Answers come in order."""
        self._pinged_at = 0.0
        """When the first ping of the latest silence was sent."""
        self._unawaited: list[int] = []
        """The ids of the SUBSCRIBEs that nobody waits for. A refusal ends the connection."""
        self._untaken = 0
        """How many bytes have been read since the last `take`."""
        self._failure: Setback | None = None
        self._paho = PahoProtocol(self.outbound, self.options, v5=self.v5)
        login = broker._credentials(context.endpoint)
        self.socket = context.dialer.dial(context.endpoint)
        with self.closed_on_error():
            websocket = broker._scheme in ("ws", "wss")
            self._stream = SocketStream(self._open_websocket() if websocket else self.socket)
            self._heard_at = self.sent_at = monotonic()
            self._number = context.state.count_connect()
            self._paho.connect(broker.heartbeat, login)
            self.expect(lambda: self._paho.connack)
            assert self._paho.connack is not None
            self.connack = connack = self._paho.connack
            if connack.code:
                kind = Outage if connack.code in _BUSY else LoginRefusal
                fix = _FIXES.get(connack.code, "")
                fix += broker._login_hint(context.endpoint) if connack.code in (0x86, 0x87) else ""
                raise kind(f"{self.label} refused the connection: {connack.text}. {fix}".rstrip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Refusal):
            self.disconnect()
        self.close()

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[Self]:
        """Close the socket if the block raises, and leave it open otherwise."""
        try:
            yield self
        except BaseException:
            self.close()
            raise

    @property
    def unwritten(self) -> int:
        """How many bytes the socket has yet to take."""
        return len(self.outbound) + len(self._stream.unwritten)

    @property
    def protocol(self) -> PahoProtocol:
        """The protocol engine, for a driver that sends a request and reads the answer later."""
        return self._paho

    def take(self) -> list[Packet]:
        """Empty `inbound`, and return what it held."""
        packets, self.inbound, self._untaken = self.inbound, [], 0
        return packets

    def publish(self, topic: str, payload: bytes, packet_id: int = 0, retain: bool = False) -> None:
        """Queue an event without properties: at QoS 1 if it has an id."""
        first, head = PUBLISH | retain, _packets.counted(topic.encode())
        if packet_id:
            first, head = first | _packets.QOS_1, head + _packets.two_bytes(packet_id)
        self.outbound += _packets.frame(first, head + b"\0" * self.v5 + payload)

    def ping(self) -> int:
        """Queue a ping, and return its number."""
        self._paho.ping()
        self._pings += 1
        return self._pings

    def read(self) -> None:
        """Add what has arrived to `inbound`. A failure after new packets is raised next time."""
        if self._failure is not None:
            raise self._failure
        before, chunks, recv = len(self.inbound), [], self._stream.sock.recv

        # Every subscription has a connection, so none may keep a large buffer to read into.
        def receive(_: int) -> int:
            chunks.append(chunk := recv(_READ_SIZE))
            return len(chunk)

        try:
            if size := self._stream.drain(receive, _READ_SIZE):
                self._untaken += size
                self._heard_at = monotonic()
                self._dispatch(self._splitter.feed(b"".join(chunks)))
        except MalformedPacket as error:
            self._failure = self.protocol_error(error)
        except OSError as error:
            self._failure = self._lost(error)
        if self._failure is not None and len(self.inbound) == before:
            raise self._failure

    def flush(self) -> None:
        """Write as much of `outbound` as the socket takes."""
        was_full = bool(self._stream.unwritten)
        try:
            if (was_full or self.outbound) and self._stream.write(self._next_chunk):
                self.sent_at = monotonic()
                if was_full:  # A long upload holds back our pings, but shows that somebody reads.
                    self._heard_at = self.sent_at
        except OSError:
            # The next read reports the cause, after whatever the broker sent before it.
            self.outbound.clear()
            self._stream.unwritten = b""

    def quick_ack(self) -> None:
        """Send TCP's ack now. Without it, Mosquitto holds its next small packet for 40 ms."""
        if hasattr(socket, "TCP_QUICKACK"):
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def protocol_error(self, error: MalformedPacket) -> Outage:
        """The outage to raise over a packet from the broker that cannot be read."""
        return Outage(f"{self.label} does not speak MQTT as expected: {error}.")

    def finish_turn(self, *, reading: bool = True) -> Wait:
        """Ping if it is due, write, and say what to wait for."""
        if not reading:
            self._heard_at = monotonic()
        timeout = self._keep_alive() if self.connack.keepalive and not self.disconnecting else None
        self.flush()
        if reading and (self._stream.unread or self._failure is not None):
            timeout = 0
        return Wait(timeout, reading, bool(self.unwritten))

    def until(self, done: Callable[[], object], timeout: float) -> bool:
        """Read and write until `done()`. False after `timeout` seconds with no QoS 1 delivery."""
        since = monotonic()
        while not done():
            if (left := since + timeout - monotonic()) <= 0:
                return False
            self.flush()
            if self._failure is None and not self._stream.unread:
                self._stream.block(Wait(left, write=bool(self.unwritten)))
            before = len(self.inbound)
            try:
                self.read()
            except Setback:
                if not done():
                    raise
            if len(self.inbound) > before and self.inbound[-1][0] & _packets.QOS_1:
                since = monotonic()
            self.quick_ack()
        return True

    def expect(self, done: Callable[[], object]) -> None:
        """Read and write until `done()`. A broker that takes too long is an outage."""
        if not self.until(done, timeout := self.context.dialer.timeout):
            raise Outage(f"{self.label} did not answer in {timeout:g} s. {_SILENCE}")

    def round_trip(self) -> None:
        """Ping, and wait for the answer."""
        number = self.ping()
        self.expect(lambda: self.pongs >= number)

    def subscribe(self, filters: Sequence[Filter]) -> list[int]:
        """Subscribe, and return for each filter the QoS that was granted or a reason code.

        The list is empty if the SUBACK is behind a large backlog. A refusal then comes later, as an
        outage.
        """
        if not filters:
            return []
        if (codes := self._await_answer(packet_id := self._paho.subscribe(filters))) is None:
            self._unawaited.append(packet_id)
        return codes or []

    def unsubscribe(self, filters: Sequence[str], *, wait: bool = True) -> None:
        """Remove these filters from the session."""
        if filters:
            packet_id = self._paho.unsubscribe(filters)
            if wait:
                self._await_answer(packet_id)

    def queue_disconnect(self, *, forget: bool = False) -> None:
        """Queue DISCONNECT. The broker hangs up once it has dealt with all before that."""
        if not self.disconnecting:
            self.disconnecting, self._intercept = True, None
            self._paho.disconnect(forget=forget)

    def disconnect(self) -> None:
        """Write what is queued and DISCONNECT, within a second. Never raises."""
        deadline = monotonic() + 0.9

        def overdue() -> bool:
            self.inbound.clear()
            return monotonic() > deadline

        self.queue_disconnect()
        # A close with input unread is a reset, over which the broker may drop our last acks.
        with contextlib.suppress(Setback):
            self.until(overdue, 0.9)

    def close(self) -> None:
        """Close the socket, and drop the references that would form cycles."""
        self.socket.close()
        self._paho.release()
        self._intercept = self._failure = None

    def _open_websocket(self) -> socket.socket:
        endpoint, broker = self.context.endpoint, self.context.state.broker
        path = "/" + quote(endpoint.path or "mqtt")
        query = quote(broker._queries[broker._endpoints.index(endpoint)], string.punctuation)
        try:
            target = f"{path}?{query}" if query else path
            return cast("socket.socket", WebSocket(self.socket, endpoint, target))
        except PermissionError as error:
            raise Refusal(
                f"{self.label} refused the WebSocket with {error}. Check the path, and that any "
                "token or signature in the URL's query is right and has not expired."
            ) from None
        except (ssl.SSLError, TimeoutError) as error:
            raise setback_for(error, endpoint) from None
        except (OSError, ValueError, IndexError):
            raise Outage(
                f"{self.label} did not accept a WebSocket at {path}. Check the port and the path."
            ) from None

    def _await_answer(self, packet_id: int) -> list[int] | None:
        # A resumed session sends its whole window first, which may not fit in memory.
        self.flush()
        self.expect(lambda: packet_id in self._paho.answers or self._untaken > _MOST_BEFORE_ANSWER)
        return self._paho.answers.pop(packet_id, None)

    def _next_chunk(self) -> memoryview:
        chunk = memoryview(self.outbound[:BULK])
        del self.outbound[:BULK]
        return chunk

    def _keep_alive(self) -> float:
        """Ping if it is due, and return the seconds until the next check. Raises over a silence."""
        now, heard_at = monotonic(), self._heard_at
        half = self.connack.keepalive / 2  # Brokers count the silence in whole seconds.
        if self._pinged_at <= heard_at:
            if (left := min(heard_at, self.sent_at) + half - now) > 0:
                return left
            self._pinged_at = now
        elif now - self._pinged_at >= 3 * half:
            raise Outage(f"{self.label} has been silent for {now - heard_at:.0f} s. {_SILENCE}")
        if self._pinged_at == now or now - self.sent_at >= half:
            self.ping()
            self.sent_at = now
        return max(min(self._pinged_at + 3 * half, self.sent_at + half) - now, 0.001)

    def _dispatch(self, packets: list[Packet]) -> None:
        keep, intercept = self.inbound.append, self._intercept
        for packet in packets:
            first = packet[0]
            if intercept and first & 0xF6 == PUBLISH and packet[1].startswith(intercept[0]):
                intercept[1](packet)
            elif first == PUBACK or first & 0xF0 == PUBLISH:
                keep(packet)
            elif first == _PINGRESP:
                self.pongs = min(self.pongs + 1, self._pings)
            elif not self.disconnecting:
                self._paho.feed(_packets.frame(first, packet[1]))
                answers = self._paho.answers
                codes = [code for one in self._unawaited for code in answers.get(one, ())]
                if max(codes, default=0) >= _packets.FIRST_FAILURE:
                    self._failure = Outage(f"{self.label} refused a subscription.")
                if reason := self._paho.disconnect_reason:
                    self._failure = self._hangup(f"hung up: {reason[1]}", code=reason[0])
                    return

    def _lost(self, error: OSError) -> Setback:
        if isinstance(error, ClosedByBroker):
            return self._hangup("closed the connection")
        if self._paho.connack is None:
            return setback_for(error, self.context.endpoint)
        return self._hangup(f"dropped the connection: {explain(error)}", orderly=False)

    def _hangup(self, what: str, *, code: int | None = None, orderly: bool = True) -> Hangup:
        if self._paho.connack and not self.disconnecting:
            self.context.state.count_eviction(self._number)
        hint = "" if self._paho.connack else " Check the scheme, the port and mqtt_version."
        hangup = Hangup(f"{self.label} {what}.{hint}")
        hangup.code, hangup.orderly = code, orderly
        return hangup


def require_several_connections(context: MqttContext, *, subscribes: bool) -> None:
    """Refuse a broker that ends one connection of this bus whenever another is made. Blocks.

    The broker is tested only after several hang-ups have suggested it. A publishing connection may
    be the only one that the bus needs, so it is never refused over an earlier test's result.
    """
    state = context.state
    if state.take_eviction_test(again=subscribes):
        state.evicts = _evicts(context)
    elif not subscribes:
        return
    if state.evicts:
        raise Refusal(
            f"{context.endpoint.label} ends one connection of this user whenever another is made, "
            "as Mosquitto does with use_username_as_clientid. The bus needs several, each with its "
            "own client id. Turn that setting off, or use a listener without it."
        )


def _evicts(context: MqttContext) -> bool:
    with MqttClient(context) as first:
        first.round_trip()
        with MqttClient(context) as second:
            try:
                first.round_trip()
            except Hangup:
                second.round_trip()
                return True
    return False

"""One connection to a broker: its socket, its buffers and its heartbeat."""

from __future__ import annotations

import selectors
import socket
import ssl
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from actors.ports import Outage, Refusal, Wait
from actors.supervision import Setback
from eventbus._tls import explain
from eventbus.transports._dial import setback_for
from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt._engine import Engine, Filter, Hello, Terms
from eventbus.transports.mqtt._packets import PUBACK, PUBLISH, Malformed, Packet
from eventbus.transports.mqtt._paho import WebSocket

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from eventbus._broker import Broker, Endpoint
    from eventbus.transports._dial import Dialer

_CHUNK = 256 * 1024
_READ = 64 * 1024  # A larger buffer is mapped and unmapped for every read.
_PINGRESP = 0xD0
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_BUSY = (0x88, 0x89, 0x97, 0x9F)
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


class Client:
    """Making one connects. After that only `until`, its users, and `leave` block.

    Every failure is raised as a `Setback`.
    """

    def __init__(self, broker: Broker, dialer: Dialer, endpoint: Endpoint, hello: Hello) -> None:
        self.label = endpoint.label
        self.v5 = broker.mqtt_version == "5"
        self.durable = hello.durable
        self.timeout = dialer.timeout
        self.outbound = bytearray()
        self.inbound: list[Packet] = []
        """PUBLISH and PUBACK packets that have been read and not yet taken."""
        self.watch: tuple[bytes, Callable[[Packet], None]] | None = None
        """A topic, with its length, whose QoS 0 events go to a callback and not to `inbound`."""
        self.leaving = False
        self._engine = Engine(self.outbound, v5=self.v5)
        self._splitter = _packets.Splitter(broker.max_size + _packets.HEAD_ROOM)
        self._pings: deque[Callable[[], object] | None] = deque()
        self._heard = self._sent = monotonic()
        self._asked: float | None = None
        self._more = False
        self._stuck = 0
        self._swap = 0
        self._failure: Setback | None = None
        login = broker._credentials(endpoint)
        self._socket = dialer.dial(endpoint)
        self._stream: socket.socket | WebSocket = self._socket
        self._endpoint: Endpoint | None = endpoint  # Until the broker has answered.
        try:
            if broker._scheme in ("ws", "wss"):
                self._upgrade(endpoint)
            self._socket.setblocking(False)
            self._engine.connect(hello, broker.heartbeat, login)
            self.terms = self._await_terms()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Refusal):
            self.leave()
        self.close()

    def fileno(self) -> int:
        """The socket to wait on."""
        return self._socket.fileno()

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
        self._engine.ping()
        self._pings.append(answered)

    def read(self) -> None:
        """Add what has arrived to `inbound`. A failure waits until all before it was taken."""
        if self._failure is not None:
            raise self._failure
        before = len(self.inbound)
        try:
            self._receive()
        except Malformed as error:
            self._failure = Outage(f"{self.label} does not speak MQTT as expected: {error}.")
        except OSError as error:
            self._failure = self._lost(error)
        if self._failure is not None and len(self.inbound) == before:
            raise self._failure

    def finish_turn(self, *, reading: bool = True) -> Wait:
        """Keep the heartbeat, write, and say what to wait for."""
        now, period, timeout = monotonic(), self.terms.keepalive, None
        if not reading:
            self._heard, self._asked = now, None
        if period and not self.leaving:
            # Twice a period, since brokers count the silence in whole seconds.
            if now - min(self._sent, self._asked or self._heard) >= period / 2:
                if self._asked is not None and now - self._asked >= 1.5 * period:
                    raise Outage(f"{self.label} has been silent for {now - self._heard:.0f} s.")
                if self._asked is None or now - self._sent >= period / 2:
                    self.ping()
                    self._sent, self._asked = now, self._asked or now
            due = self._heard + period / 2 if self._asked is None else self._asked + 1.5 * period
            timeout = max(min(due, self._sent + period / 2) - now, 0.001)
        self._flush()
        if reading and (self._more or self._failure is not None):
            timeout = 0
        return Wait(timeout, reading, bool(self.outbound))

    def until(self, done: Callable[[], object], patience: float) -> bool:
        """Read and write until `done()`, or until nothing has come for `patience` seconds."""
        since = monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while not done():
                left = since + patience - monotonic()
                if left <= 0:
                    return False
                self._flush()
                if not self._more and self._failure is None:
                    writing = selectors.EVENT_WRITE if self.outbound else 0
                    selector.modify(self._socket, selectors.EVENT_READ | writing)
                    selector.select(left)
                before = len(self.inbound)
                try:
                    self.read()
                except Setback:
                    if not done():
                        raise
                if len(self.inbound) > before and self.inbound[-1][0] & _packets.QOS_1:
                    since = monotonic()
                self._acknowledge_at_once()
        return True

    def expect(self, done: Callable[[], object]) -> None:
        """Read and write until `done()`. A broker that takes too long is an outage."""
        if not self.until(done, self.timeout):
            raise Outage(f"{self.label} did not answer in {self.timeout:g} s.")

    def sync(self) -> None:
        """Make a round trip."""
        answers: list[None] = []
        self.ping(lambda: answers.append(None))
        self.expect(lambda: answers)

    def subscribe(self, filters: Sequence[Filter]) -> list[int]:
        """For each filter, the QoS that was granted or a reason code."""
        return self._answer(self._engine.subscribe(filters)) if filters else []

    def swap(self, old: Sequence[str], new: Sequence[Filter]) -> None:
        """Queue a change of filters, with no gap between them. A refusal ends the connection."""
        self._swap = self._engine.subscribe(new)
        self._engine.unsubscribe(old)

    def unsubscribe(self, filters: Sequence[str]) -> None:
        """Remove these filters from the session."""
        if filters:
            self._answer(self._engine.unsubscribe(filters))

    def say_goodbye(self) -> None:
        """Queue DISCONNECT. The broker hangs up once it has dealt with all before that."""
        if not self.leaving:
            self.leaving, self.watch = True, None
            self._engine.disconnect()

    def leave(self) -> None:
        """Write what is queued and take leave, within a second. Never raises."""
        deadline = monotonic() + 0.9

        def overdue() -> bool:
            self.inbound.clear()
            return monotonic() > deadline

        self.say_goodbye()
        try:
            # A close with input unread is a reset, over which the broker may drop our last acks.
            self.until(overdue, 0.9)
        except Setback:
            pass

    def close(self) -> None:
        """Release the socket."""
        self._socket.close()
        self._engine.release()
        self._pings.clear()
        self.watch = self._failure = None

    def _upgrade(self, endpoint: Endpoint) -> None:
        path = "/" + quote(endpoint.path or "mqtt")
        try:
            self._stream = WebSocket(self._socket, endpoint, path)
        except (ssl.SSLError, TimeoutError) as error:
            raise setback_for(error, endpoint) from None
        except (OSError, ValueError, IndexError):
            raise Outage(
                f"{self.label} did not accept a WebSocket at {path}. Check the port and the path."
            ) from None

    def _await_terms(self) -> Terms:
        self.expect(lambda: self._engine.terms)
        self._endpoint = None
        terms = self._engine.terms
        assert terms is not None
        if terms.code:
            kind = Outage if terms.code in _BUSY else Refusal
            fix = _FIXES.get(terms.code, "")
            raise kind(f"{self.label} refused the connection: {terms.text}. {fix}".rstrip())
        return terms

    def _answer(self, packet_id: int) -> list[int]:
        self.expect(lambda: packet_id in self._engine.answers)
        return self._engine.answers.pop(packet_id)

    def _receive(self) -> None:
        stream, chunks, room = self._stream, [], _CHUNK
        self._more = False
        try:
            while room > 0:
                if not (chunk := stream.recv(_READ)):
                    self._failure = self._hangup("closed the connection", orderly=True)
                    break
                chunks.append(chunk)
                room -= len(chunk)
                if len(chunk) < _READ and type(stream) is socket.socket:
                    break  # Only TLS and WebSockets hand over less than has arrived.
        except _NOT_NOW:
            pass
        finally:
            if chunks:
                self._heard, self._asked = monotonic(), None
                self._sort(self._splitter.feed(b"".join(chunks)))
        if isinstance(self._socket, ssl.SSLSocket):
            self._more = self._socket.pending() > 0

    def _sort(self, packets: list[Packet]) -> None:
        keep, watch = self.inbound.append, self.watch
        for packet in packets:
            first = packet[0]
            if first & 0xF6 == PUBLISH and watch and packet[1].startswith(watch[0]):
                watch[1](packet)
            elif first & 0xF0 == PUBLISH or first == PUBACK:
                keep(packet)
            elif first == _PINGRESP:
                if self._pings and (answered := self._pings.popleft()):
                    answered()
            elif not self.leaving:
                self._engine.feed(_packets.frame(first & 0xFF, packet[1]))
                if max(self._engine.answers.get(self._swap) or [0]) >= _packets.FIRST_FAILURE:
                    self._failure = Outage(f"{self.label} refused a shared subscription.")
                if farewell := self._engine.farewell:
                    self._failure = hangup = self._hangup(f"hung up: {farewell[1]}", orderly=True)
                    hangup.code = farewell[0]
                    return

    def _flush(self) -> None:
        outbound = self.outbound
        while outbound:
            # TLS and WebSockets want a write that fell short repeated with the same bytes.
            chunk = outbound[: self._stuck or _CHUNK]
            try:
                sent = self._stream.send(chunk)
            except _NOT_NOW:
                sent = 0
            except OSError:
                outbound.clear()  # The next read tells why, after the broker's last words.
                return
            if not sent:
                self._stuck = len(chunk)
                return
            self._sent = monotonic()
            if self._stuck:  # A long upload holds back our pings, but shows that somebody reads.
                self._heard, self._asked, self._stuck = self._sent, None, 0
            del outbound[:sent]

    def _acknowledge_at_once(self) -> None:
        """Mosquitto holds back a second small packet until TCP has acked the first: 40 ms."""
        if hasattr(socket, "TCP_QUICKACK"):
            try:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            except OSError:
                pass

    def _lost(self, error: OSError) -> Setback:
        if self._endpoint is not None:
            return setback_for(error, self._endpoint)
        if isinstance(self._failure, Hangup):
            return self._failure
        return self._hangup(f"dropped the connection: {explain(error)}", orderly=False)

    def _hangup(self, what: str, *, orderly: bool) -> Hangup:
        hint = " Check the scheme, the port and mqtt_version." if self._endpoint else ""
        hangup = Hangup(f"{self.label} {what}.{hint}")
        hangup.orderly = orderly
        return hangup

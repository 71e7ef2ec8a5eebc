"""A small MQTT server, for the rules of brokers that the tests cannot run."""

import contextlib
import selectors
import socket
import struct
import threading

from eventbus.transports.mqtt import _packets
from eventbus.transports.mqtt._packets import PUBACK, PUBLISH, counted, frame, two_bytes

_CONNECT, _SUBSCRIBE, _PINGREQ, _DISCONNECT = 0x10, 0x82, 0xC0, 0xE0


class StandIn:
    """Accepts every client and routes nothing. It forbids the private topics.

    `answer` gives the PUBACK code for a payload. With `hang_up`, each CONNACK is the last packet.
    """

    def __init__(self, *, v5=True, answer=lambda payload: 0, hang_up=False):
        self.connects = 0
        self.accepted = []
        """The payloads that were answered with success."""
        self.acks = []
        self.subscriber = None
        self._v5, self._answer, self._hang_up = v5, answer, hang_up
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._links, self._threads = [], []
        self._writing = threading.Lock()
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._spawn(self._accept)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def deliver(self, topic, payload, packet_id, *, again=False):
        first = PUBLISH | _packets.QOS_1 | _packets.DUP * again
        head = counted(topic.encode()) + two_bytes(packet_id) + b"\0" * self._v5
        self._send(self.subscriber, first, head + payload)

    def _spawn(self, target, *args):
        self._threads.append(threading.Thread(target=target, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._links.append(self._listener.accept()[0])
                self._spawn(self._serve, self._links[-1])

    def _send(self, link, first, body):
        with self._writing:
            link.sendall(frame(first, body))

    def _serve(self, link):
        splitter, no_properties = _packets.Splitter(1 << 20), b"\0" * self._v5
        with link, contextlib.suppress(OSError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := link.recv(65_536):
                for first, body in splitter.feed(data):
                    if first == _CONNECT:
                        self.connects += 1
                        self._send(link, 0x20, b"\0\0" + no_properties)
                    elif first == _SUBSCRIBE:
                        self.subscriber = link
                        code = b"\x80" if b"$eventbus" in body else b"\1"
                        self._send(link, 0x90, body[:2] + no_properties + code)
                    elif first == _PINGREQ:
                        self._send(link, 0xD0, b"")
                    elif first == PUBACK:
                        self.acks.append(int.from_bytes(body[:2]))
                    elif first & 0xF0 == PUBLISH:
                        self._published(link, first, body)
                    if first == _DISCONNECT or self._hang_up:
                        return

    def _published(self, link, first, body):
        _, packet_id, at = _packets.read_publish(first, body)
        payload = body[_packets.payload_at(body, at, self._v5) :]
        if not (code := self._answer(payload)):
            self.accepted.append(payload)
        if packet_id:
            self._send(link, PUBACK, two_bytes(packet_id) + bytes([code]) * self._v5)


class DollarBan(StandIn):
    """Stands before a real broker, and passes on all but the use of a topic that starts with `$`.

    By `rule`, such a publish is dropped with no PUBACK ("drop"), or ends the connection: "close",
    "reset", or "reason", which on version 5 sends a DISCONNECT first. With "subscribe", even a
    subscription to one ends it.
    """

    def __init__(self, broker, rule, *, v5):
        super().__init__(v5=v5)
        self._address, self._rule = (broker.host, broker.port), rule

    def _serve(self, link):
        splitter = _packets.Splitter(1 << 24)
        with link, socket.create_connection(self._address) as broker, contextlib.suppress(OSError):
            for sock in (link, broker):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with selectors.DefaultSelector() as selector:
                selector.register(link, selectors.EVENT_READ)
                selector.register(broker, selectors.EVENT_READ)
                while data := (source := selector.select()[0][0].fileobj).recv(65_536):
                    if source is broker:
                        link.sendall(data)
                        continue
                    for first, body in splitter.feed(data):
                        if not self._is_banned(first, body):
                            broker.sendall(frame(first, body))
                        elif self._rule != "drop":
                            self._hang_up_on(link)
                            return

    def _is_banned(self, first, body):
        if first == _SUBSCRIBE:
            return self._rule == "subscribe" and b"$eventbus" in body
        return first & 0xF0 == PUBLISH and body[2:3] == b"$"

    def _hang_up_on(self, link):
        if self._rule == "reset":
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif self._rule == "reason" and self._v5:
            self._send(link, _DISCONNECT, b"\x90\0")  # Topic Name invalid.

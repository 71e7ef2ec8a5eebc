"""PUBLISH and PUBACK as bytes: the two packets that are too frequent to leave to paho.

Pure, and bounded on any input: each parser returns a value or raises `MalformedPacket`.
"""

from __future__ import annotations

import struct
from itertools import chain, filterfalse, repeat
from typing import NamedTuple, TypeAlias

from actors.model import Outgoing

PUBLISH = 0x30
PUBACK = 0x40
DUP = 0x08
QOS_1 = 0x02
RETAIN = 0x01
CLIPPED = 0x100
"""Added to a packet's first byte when only the start of its body was kept."""

LARGEST_PACKET = 268_435_455
LARGEST_FIELD = 65_535
HEAD_ROOM = 512 * 1024
"""What a packet may hold beside the event's body: its topic, properties and envelope."""
LARGEST_OTHER = 16 * 1024
"""For any packet but a PUBLISH. paho's time to parse one grows with the square of its size."""
MOST_PROPERTIES = 160
"""An event's 128 headers, what copies add to them, and the protocol's own."""

NO_SUBSCRIBERS = 0x10
FIRST_FAILURE = 0x80

EXPIRY = 0x02
CONTENT_TYPE = 0x03
RESPONSE_TOPIC = 0x08
CORRELATION = 0x09
USER = 0x26
_REASON = 0x1F
_SUBSCRIPTION_ID = 0x0B
_FIXED_SIZES = {0x01: 1, EXPIRY: 4, 0x23: 2}
_COUNTED = (CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION, _REASON)

Packet: TypeAlias = tuple[int, bytes]
"""Its first byte, and all that follows its length."""

two_bytes = struct.Struct("!H").pack
_puback = struct.Struct("!HH").pack


class MalformedPacket(ValueError):
    """The bytes break the protocol."""


class MqttProperties(NamedTuple):
    """A property block, with nothing decoded."""

    known: dict[int, bytes]
    user: list[tuple[bytes, bytes]]


class Splitter:
    """Cuts a stream into packets. It never holds much more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._rest = bytearray()
        self._wanted = 0
        self._skipping = 0

    def feed(self, data: bytes) -> list[Packet]:
        """The packets that these bytes complete. A PUBLISH over the limit comes `CLIPPED`."""
        if self._skipping:
            data, self._skipping = data[self._skipping :], max(self._skipping - len(data), 0)
        if self._rest:
            self._rest += data
            if len(self._rest) < self._wanted:
                return []
            data = bytes(self._rest)
        packets: list[Packet] = []
        at, size, limit, wanted = 0, len(data), self._limit, 0
        while at + 1 < size:
            first, length, start = data[at], data[at + 1], at + 2
            if length > 127:
                if start < size and data[start] < 128:
                    length, start = length - 128 + (data[start] << 7), start + 1
                elif size - at < 5 and min(data[at + 1 :]) > 127:
                    break
                else:
                    length, start = read_varint(data, at + 1)
                if length > LARGEST_OTHER and first & 0xF0 != PUBLISH:
                    raise MalformedPacket(
                        f"packet type {first >> 4} has {length} bytes, and the limit is "
                        f"{LARGEST_OTHER}"
                    )
            end = stop = start + length
            if length > limit:
                first, stop = first | CLIPPED, start + min(limit, HEAD_ROOM)
            if stop > size:
                wanted = stop - at
                break
            packets.append((first, data[start:stop]))
            at = end
        if at > size:
            self._skipping = at - size
        self._rest, self._wanted = bytearray(data[at:]), wanted
        return packets


def varint(number: int) -> bytes:
    """A length, as MQTT writes it."""
    if number < 128:
        return number.to_bytes()
    if number < 16_384:
        return two_bytes((number & 127 | 128) << 8 | number >> 7)
    return (number & 127 | 128).to_bytes() + varint(number >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """A length, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 4]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise MalformedPacket("a length has no end")


def counted(data: bytes) -> bytes:
    """A field with its length before it."""
    return two_bytes(len(data)) + data


def frame(first: int, body: bytes) -> bytes:
    """A whole packet."""
    return first.to_bytes() + varint(len(body)) + body


def puback(packet_id: int) -> bytes:
    """The packet that acks a delivery."""
    return _puback(PUBACK << 8 | 2, packet_id)


def read_publish(first: int, body: bytes) -> tuple[bytes, int, int]:
    """A PUBLISH's topic, its packet id (0 at QoS 0), and where the rest starts."""
    try:
        at = 2 + (body[0] << 8 | body[1])
        if first & 6 == QOS_1:
            if packet_id := body[at] << 8 | body[at + 1]:
                return body[2:at], packet_id, at + 2
        elif not first & 6 and at <= len(body):
            return body[2:at], 0, at
    except IndexError:
        pass
    raise MalformedPacket(
        "a PUBLISH is cut short, has no id, or is above the QoS that was asked for"
    )


def read_puback(body: bytes) -> tuple[int, int, str]:
    """A PUBACK's packet id, its reason code, and the broker's own words if it gave any."""
    if len(body) < 2:
        raise MalformedPacket("a PUBACK is cut short")
    words = b""
    if len(body) > 4:
        words = read_properties(body, *block_at(body, 3)).known.get(_REASON, b"")
    return body[0] << 8 | body[1], body[2] if len(body) > 2 else 0, words.decode(errors="replace")


def block_at(data: bytes, at: int) -> tuple[int, int]:
    """Where the contents of a property block start and end."""
    if at < len(data) and (length := data[at]) < 128:
        at += 1
    else:
        length, at = read_varint(data, at)
    if at + length > len(data):
        raise MalformedPacket("the properties are longer than their packet")
    return at, at + length


def payload_at(data: bytes, at: int, v5: bool) -> int:
    """Where a PUBLISH's payload starts, given the place that `read_publish` gave."""
    return block_at(data, at)[1] if v5 else at


def read_properties(data: bytes, at: int, end: int) -> MqttProperties:
    """The properties of a PUBLISH or a PUBACK, between the bounds that `block_at` gave."""
    if end - at > HEAD_ROOM:
        raise MalformedPacket(f"the properties take over {HEAD_ROOM} bytes")
    found = MqttProperties({}, [])
    for _ in range(MOST_PROPERTIES):
        if at >= end:
            break
        kind = data[at]
        if kind == USER:
            name, at = _field(data, at + 1)
            value, at = _field(data, at)
            found.user.append((name, value))
        elif kind in _COUNTED:
            found.known[kind], at = _field(data, at + 1)
        elif kind in _FIXED_SIZES:
            start, at = at + 1, at + 1 + _FIXED_SIZES[kind]
            found.known[kind] = data[start:at]
        elif kind == _SUBSCRIPTION_ID:
            _, at = read_varint(data, at + 1)
        else:
            raise MalformedPacket(f"property {kind} is unknown")
    if at < end:
        raise MalformedPacket(f"it has over {MOST_PROPERTIES} properties; use at most 128 headers")
    if at > end:
        raise MalformedPacket("a property is cut short")
    return found


def _field(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 2 + int.from_bytes(data[at : at + 2])
    return data[at + 2 : end], end


Numbered: TypeAlias = tuple[int, Outgoing]
"""An event and its number in its channel. The number is 0 once that channel has ended."""

_IDS = range(1, 65_536)


class SendWindow:
    """Gives packet ids, and lets packets go in order as answers make room."""

    def __init__(self, size: int) -> None:
        self.unanswered: dict[int, Numbered] = {}
        """By packet id, oldest first. Whoever reads an answer removes its entry."""
        self.ids = filterfalse(self.unanswered.__contains__, chain.from_iterable(repeat(_IDS)))
        self.ready: list[bytes] = []
        self.ready_bytes = 0
        self._owners: list[tuple[int, Numbered]] = []
        self._size = min(size, len(_IDS) // 2)  # Leaves ids for the packets that stand ready.

    @property
    def room(self) -> int:
        """How many more packets could go at once. Below 0 when some have to wait."""
        return self._size - len(self.unanswered) - len(self.ready)

    def add(self, packets: list[bytes], owners: list[tuple[int, Numbered]]) -> None:
        """Put packets behind those that stand ready. Each one's owner is its id and its event."""
        self.ready += packets
        self.ready_bytes += sum(map(len, packets))
        self._owners += owners

    def release(self) -> bytes:
        """The packets that may go now. They count as unanswered from here on."""
        count = self._size - len(self.unanswered)
        going = b"".join(self.ready[:count])
        self.unanswered.update(self._owners[:count])
        del self.ready[:count], self._owners[:count]
        self.ready_bytes -= len(going)
        return going

    def abandon(self) -> None:
        """The channel has ended. What it sent keeps its place until the broker has answered."""
        self.unanswered.update([(key, (0, event)) for key, (_, event) in self.unanswered.items()])
        self.ready, self.ready_bytes, self._owners = [], 0, []

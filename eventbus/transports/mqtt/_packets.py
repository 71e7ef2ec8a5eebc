"""PUBLISH and PUBACK as bytes: the two packets that are too frequent to leave to paho.

Nothing here does I/O. On any input, a parser takes bounded time and memory, and returns a value or
raises `MalformedPacket`.

Throughout the transport, `first` is a packet's first byte, and `first & 6` is its QoS bits.
"""

import struct
from typing import TypeAlias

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
"""The limit for any packet but a PUBLISH. paho's time to parse one is quadratic in its size."""
MOST_PROPERTIES = 160
"""Room for 128 headers, those that retries and dead letters add, and the standard properties."""

NO_SUBSCRIBERS = 0x10
FIRST_FAILURE = 0x80
NOT_AUTHORIZED = 0x87

PAYLOAD_FORMAT = 0x01
EXPIRY = 0x02
CONTENT_TYPE = 0x03
RESPONSE_TOPIC = 0x08
CORRELATION = 0x09
USER = 0x26
_REASON = 0x1F
SUBSCRIPTION_ID = 0x0B
_TOPIC_ALIAS = 0x23
_FIXED_SIZES = {PAYLOAD_FORMAT: 1, EXPIRY: 4, _TOPIC_ALIAS: 2}
_COUNTED = (CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION, _REASON)

Packet: TypeAlias = tuple[int, bytes]
"""A packet's first byte, and all that follows its length."""

two_bytes = struct.Struct("!H").pack
_puback = struct.Struct("!HH").pack


class MalformedPacket(ValueError):
    """The bytes break the protocol."""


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
                    what = f"packet type {first >> 4} has {length} bytes"
                    raise MalformedPacket(f"{what}, and the limit is {LARGEST_OTHER}")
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
    """Encode a length as a variable byte integer."""
    if number < 128:
        return number.to_bytes()
    if number < 16_384:
        return two_bytes((number & 127 | 128) << 8 | number >> 7)
    return (number & 127 | 128).to_bytes() + varint(number >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Decode a variable byte integer, and return it and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 4]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise MalformedPacket("a length has no end")


def counted(data: bytes) -> bytes:
    """Prefix a field with its length."""
    return two_bytes(len(data)) + data


def frame(first: int, body: bytes) -> bytes:
    """Join a first byte and a body into a whole packet."""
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
    """A PUBACK's packet id, its reason code, and its reason string if it has one."""
    if len(body) < 2:
        raise MalformedPacket("a PUBACK is cut short")
    text = b""
    if len(body) > 4:
        text = read_properties(body, *block_at(body, 3))[0].get(_REASON, b"")
    return body[0] << 8 | body[1], body[2] if len(body) > 2 else 0, text.decode(errors="replace")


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


def read_properties(
    data: bytes, at: int, end: int
) -> tuple[dict[int, bytes], list[tuple[bytes, bytes]]]:
    """Split the block that `block_at` found into standard properties, by id, and user ones."""
    if end - at > HEAD_ROOM:
        raise MalformedPacket(f"the properties take over {HEAD_ROOM} bytes")
    known, user = {}, []
    for _ in range(MOST_PROPERTIES):
        if at >= end:
            break
        kind = data[at]
        if kind == USER:
            name, at = _field(data, at + 1)
            value, at = _field(data, at)
            user.append((name, value))
        elif kind in _COUNTED:
            known[kind], at = _field(data, at + 1)
        elif kind in _FIXED_SIZES:
            start, at = at + 1, at + 1 + _FIXED_SIZES[kind]
            known[kind] = data[start:at]
        elif kind == SUBSCRIPTION_ID:  # This property may repeat, so its values are joined.
            start, at = at + 1, read_varint(data, at + 1)[1]
            known[kind] = known.get(kind, b"") + data[start:at]
        else:
            raise MalformedPacket(f"property {kind} is unknown")
    if at < end:
        raise MalformedPacket(f"it has over {MOST_PROPERTIES} properties; use at most 128 headers")
    if at > end:
        raise MalformedPacket("a property is cut short")
    return known, user


def _field(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 2 + int.from_bytes(data[at : at + 2])
    return data[at + 2 : end], end

"""Encodes and decodes AMQP 1.0 values, and then whole messages. No I/O.

Proton's `Message` keeps only the last of several data sections and bounds neither depth nor size,
so messages are read and written here.
"""

import contextlib
import math
import re
import struct
import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import UUID

from pyrsistent import pmap

from actors import headers as reserved_headers
from actors.model import DeadLetterCause, Message
from eventbus.transports._amqp_common import MOST_DEPTH, MOST_HEADERS, Malformed, escape, restore
from eventbus.transports.amqp1._topology import of_reply, queue_name

NULL, TRUE, FALSE = b"\x40", b"\x41", b"\x42"
_MOST_VALUES = 65_536

_CONSTANTS: dict[int, Any] = {0x40: None, 0x41: True, 0x42: False, 0x43: 0, 0x44: 0, 0x45: ()}
_NUMBERS = {
    code: struct.Struct(f">{form}")
    for code, form in zip(
        b"\x50\x51\x52\x53\x54\x55\x56\x60\x61\x70\x71\x72\x80\x81\x82\x83",
        "BbBBbb?HhIifQqdq",
        strict=True,
    )
}
_FIXED_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}
_BINARY, _TEXT = (0xA0, 0xB0), (0xA1, 0xB1, 0xA3, 0xB3)
_LIST, _MAP, _ARRAY = (0xC0, 0xD0), (0xC1, 0xD1), (0xE0, 0xF0)
_CHAR, _UUID = 0x73, 0x98
_DECIMALS = (0x74, 0x84, 0x94)


class ValueReader:
    """Reads one value after another. Raises only `Malformed`.

    Lists and arrays become tuples, maps pmaps, UUIDs their URNs and timestamps milliseconds.
    Decimals stay bytes, and a described value loses its descriptor.
    """

    __slots__ = ("_data", "_left", "at")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._left = _MOST_VALUES
        self.at = 0

    def section(self) -> Any:
        """The descriptor of the section that starts here. Its value comes next."""
        if self._take(1) != b"\0":
            raise Malformed("it has something other than a section")
        return self.value()

    def value(self, depth: int = 0) -> Any:
        """The next value. At depth 0 a map is a dict."""
        code = self._code(depth)
        return _CONSTANTS[code] if code in _CONSTANTS else self._of(code, depth)

    def skip(self) -> None:
        """Pass over the next value, however deep or large."""
        code = self._code(0)
        width = _FIXED_WIDTHS.get(code >> 4)
        self._take(self._size(code) if width is None else width)

    def _code(self, depth: int) -> int:
        while not (code := self._take(1)[0]):
            self._descend(depth, 1)
            self.value(depth + 1)
        return code

    def _of(self, code: int, depth: int) -> Any:
        if code in _TEXT:
            try:
                return self._take(self._size(code)).decode()
            except UnicodeDecodeError:
                raise Malformed("a string is not UTF-8") from None
        if code in _BINARY:
            return self._take(self._size(code))
        if number := _NUMBERS.get(code):
            return number.unpack(self._take(number.size))[0]
        if code in _LIST or code in _MAP or code in _ARRAY:
            return self._compound(code, depth)
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code == _UUID:
            return UUID(bytes=self._take(16)).urn
        if code == _CHAR:
            return self._take(4).decode("utf-32-be", "replace")
        if code in _DECIMALS:
            return self._take(_FIXED_WIDTHS[code >> 4])
        raise Malformed(f"a value has the unknown type {code:#04x}")

    def _compound(self, code: int, depth: int) -> Any:
        end = self._size(code) + self.at
        count = self._size(code)
        self._descend(depth, count)
        if code in _ARRAY:
            kind = self._code(depth) if self.at < end else 0
            items = [self._of(kind, depth + 1) for _ in range(count)]
        else:
            items = [self.value(depth + 1) for _ in range(count)]
        if self.at != end or (code in _MAP and count % 2):
            raise Malformed("a list or a map is not as long as it says")
        if code not in _MAP:
            return tuple(items)
        table = dict(zip(map(str, items[::2]), items[1::2], strict=True))
        return pmap(table) if depth else table

    def _descend(self, depth: int, count: int) -> None:
        self._left -= count
        if depth > MOST_DEPTH:  # The section itself is at depth 0.
            raise Malformed(f"a value is nested more than {MOST_DEPTH} deep")
        if self._left < 0:
            raise Malformed(f"it has over {_MOST_VALUES} values beside its body")

    def _size(self, code: int) -> int:
        return int.from_bytes(self._take(4 if code & 0x10 else 1))

    def _take(self, size: int) -> bytes:
        start = self.at
        self.at = end = start + size
        if end > len(self._data):
            raise Malformed("a value is cut short")
        return self._data[start:end]


def encode(value: object) -> bytes:
    """Encode any value that a header may have. Raises `ValueError` for others."""
    if isinstance(value, str):
        return _sized(0xA1, value.encode())
    if value is None:
        return NULL
    if isinstance(value, bool):
        return TRUE if value else FALSE
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ValueError("AMQP's integers have 64 bits")
        return struct.pack(">Bq", 0x81, value) if value < 2**63 else b"\x80" + value.to_bytes(8)
    if isinstance(value, float):
        return struct.pack(">Bd", 0x82, value)
    if isinstance(value, bytes):
        return _sized(0xA0, value)
    if isinstance(value, tuple | list):
        return list_of([encode(item) for item in value])
    if isinstance(value, Mapping):
        return map_of([encode(part) for entry in value.items() for part in entry])
    raise ValueError(f"AMQP has no place for a {type(value).__name__}")


def symbol(text: str | None) -> bytes:
    """A name from a fixed vocabulary, such as a content type."""
    return NULL if text is None else _sized(0xA3, text.encode())


def _counted(code: int, items: list[bytes]) -> bytes:
    data = b"".join(items)
    return struct.pack(">BII", code, len(data) + 4, len(items)) + data


# Each takes values that are encoded already: for a map, its keys and values in turn.
list_of, map_of = partial(_counted, 0xD0), partial(_counted, 0xD1)


def _sized(code: int, data: bytes) -> bytes:
    if len(data) < 256:
        return bytes((code, len(data))) + data
    return struct.pack(">BI", code | 0x10, len(data)) + data


# The sections of a message. A descriptor is a number, or else one of these symbols.
_HEADER, _DELIVERY_ANNOTATIONS, _ANNOTATIONS, _PROPERTIES, _APPLICATION = range(0x70, 0x75)
_DATA, _SEQUENCE, _VALUE, _FOOTER = range(0x75, 0x79)
_DESCRIPTORS = {
    "amqp:header:list": _HEADER,
    "amqp:delivery-annotations:map": _DELIVERY_ANNOTATIONS,
    "amqp:message-annotations:map": _ANNOTATIONS,
    "amqp:properties:list": _PROPERTIES,
    "amqp:application-properties:map": _APPLICATION,
    "amqp:data:binary": _DATA,
    "amqp:amqp-sequence:list": _SEQUENCE,
    "amqp:amqp-value:*": _VALUE,
    "amqp:footer:map": _FOOTER,
}
_START = {kind: bytes((0, 0x53, kind)) for kind in _DESCRIPTORS.values()}
_METADATA_TYPES = {_HEADER: tuple, _ANNOTATIONS: dict, _PROPERTIES: tuple, _APPLICATION: dict}
_PLAIN_VALUES = b"\x40\xa0\xb0\xa1\xb1"  # Null, binary and string.
_MOST_SECTIONS = 65_536
_MOST_METADATA = 128 * 1024
_ABSENT = (None,) * 10  # Pads a list whose last fields are left out.
_BROKER_ANNOTATIONS = ("x-cc", "x-exchange", "x-routing-key", "x-basic-", "x-opt-deaths")
_UUID_URN = re.compile(r"urn:uuid:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_TTL = (2**32 - 1) / 1000


def preamble(message: Message, to: str, routed_as: str, *, rabbit: bool) -> bytes:
    """Encode a message up to its body's bytes. Raises `ValueError` for what cannot be sent."""
    headers = reserved_headers.wire_headers(message, routed_as)
    annotations, application = _split_headers(headers, rabbit=rabbit)
    stamp, reply_to = message.time, message.reply_to
    header = [TRUE if message.persist else FALSE, NULL, _ttl(message.expires)]
    properties = [
        _id(message.id),
        NULL,
        encode(to),
        NULL,
        encode(of_reply(reply_to) if rabbit and reply_to else reply_to),
        _id(message.correlation_id),
        symbol(message.content_type),
        symbol(message.content_encoding),
        NULL,
        struct.pack(">Bq", 0x83, round(stamp * 1000)) if stamp and 0 < stamp < 1e15 else NULL,
    ]
    parts = (
        _START[_HEADER] + list_of(header),
        _START[_ANNOTATIONS] + map_of(annotations) if annotations else b"",
        _START[_PROPERTIES] + list_of(properties),
        _START[_APPLICATION] + map_of(application) if application else b"",
        _START[_DATA] + b"\xb0" + len(message.body).to_bytes(4),
    )
    return b"".join(parts)


def call(number: int, method: str, path: str, body: object) -> bytes:
    """A request to RabbitMQ's management node."""
    properties = [encode(str(number)), NULL, encode(path), encode(method), encode("$me")]
    return _START[_PROPERTIES] + list_of(properties) + _START[_VALUE] + encode(body)


def _split_headers(headers: dict[str, Any], *, rabbit: bool) -> tuple[list[bytes], list[bytes]]:
    annotations: list[bytes] = []
    application: list[bytes] = []
    if rabbit:
        escape(headers)
    # Other brokers may hang up over an annotation that they do not know, unless it is optional.
    prefix = "x-" if rabbit else "x-opt-"
    for name, value in headers.items():
        if name.startswith(prefix) and name.isascii() and not name.startswith(_BROKER_ANNOTATIONS):
            annotations += symbol(name), encode(value)
        else:
            application += encode(name), encode(value)
    return annotations, application


def _id(text: str | None) -> bytes:
    if text is not None and _UUID_URN.fullmatch(text):
        return b"\x98" + bytes.fromhex(text[9:].replace("-", ""))
    return encode(text)


def _ttl(expires: float | None) -> bytes:
    if expires is None or (left := expires - time.monotonic()) >= _LONGEST_TTL:
        return NULL
    return struct.pack(">BI", 0x70, max(math.ceil(left * 1000), 1))


def decode(
    data: bytes, address: str, *, rabbit: bool
) -> tuple[Message, bool, DeadLetterCause | None]:
    """The message, whether it is redelivered, and what is wrong with it.

    If even the body cannot be found, all of `data` takes its place.
    """
    body = data
    try:
        spans, body = _split(data)
        message, redelivered = _message(_read_metadata(spans), body, address, rabbit=rabbit)
    except Malformed as error:
        message = Message(queue_name(address) if rabbit else address, body)
        why = f"It cannot be read as an AMQP 1.0 message: {error}."
        return message, False, DeadLetterCause("undecodable", why)
    return message, redelivered, None


def answer(data: bytes) -> tuple[str, str]:
    """The status and the text in an answer from RabbitMQ's management node."""
    try:
        spans, body = _split(data)
        sections = _read_metadata(spans)
    except Malformed as error:
        return "", str(error)
    return str((*sections.get(_PROPERTIES, ()), *_ABSENT)[3]), body.decode(errors="replace")


def _split(data: bytes) -> tuple[dict[int, bytes], bytes]:
    """Split a message into its metadata sections, still encoded, and its body."""
    reader = ValueReader(data)
    spans: dict[int, bytes] = {}
    body: list[bytes] = []
    count = 0
    while (start := reader.at) < len(data):
        if (count := count + 1) > _MOST_SECTIONS:
            raise Malformed(f"it has over {_MOST_SECTIONS} sections")
        kind = reader.section()
        if not isinstance(kind, int):
            kind = _DESCRIPTORS.get(str(kind))
        inside = reader.at
        if kind in (_DATA, _VALUE) and data[inside : inside + 1] in _PLAIN_VALUES:
            value = reader.value()
            body.append(value.encode() if isinstance(value, str) else value or b"")
            continue
        reader.skip()
        if kind in _METADATA_TYPES:
            spans[kind] = data[inside : reader.at]
        elif kind in (_VALUE, _SEQUENCE):
            body.append(data[start : reader.at])
        elif kind not in (_DELIVERY_ANNOTATIONS, _FOOTER):
            raise Malformed("it has a section of an unknown kind")
    return spans, b"".join(body)


def _read_metadata(spans: dict[int, bytes]) -> dict[int, Any]:
    if (size := sum(map(len, spans.values()))) > _MOST_METADATA:
        raise Malformed(f"its headers take {size} bytes, and the limit is {_MOST_METADATA}")
    sections: dict[int, Any] = {}
    for kind, span in spans.items():
        if value := ValueReader(span).value():
            if not isinstance(value, _METADATA_TYPES[kind]):
                raise Malformed("a section holds the wrong type")
            sections[kind] = value
    return sections


def _message(
    sections: dict[int, Any], body: bytes, address: str, *, rabbit: bool
) -> tuple[Message, bool]:
    durable, _, ttl, first, failures = (*sections.get(_HEADER, ()), *_ABSENT)[:5]
    properties = (*sections.get(_PROPERTIES, ()), *_ABSENT)[:10]
    id_, _, to, subject, reply_to, correlation_id, kind, encoding, deadline, created = properties
    headers = sections.get(_ANNOTATIONS, {})
    topic = address
    if rabbit:
        topic = headers.pop("x-routing-key", "")
        headers.pop("x-exchange", None)
        reply_to = queue_name(reply_to) if isinstance(reply_to, str) else reply_to
    elif "*" in address or "#" in address:
        topic = to or subject or address
    headers.update(sections.get(_APPLICATION, ()))
    if len(headers) > MOST_HEADERS:
        raise Malformed(f"it has {len(headers)} headers, and the limit is {MOST_HEADERS}")
    life = ttl / 1000 if ttl and isinstance(ttl, int) else None
    if deadline and isinstance(deadline, int):
        life = deadline / 1000 - time.time()
    if rabbit and headers:
        if (left := restore(headers)) is not None:
            life = left
        if to is None:  # It was published over AMQP 0-9-1.
            _restore_long_strings(headers)
    message = Message(
        _text(topic) or "",
        body,
        content_type=_text(kind),
        id=_text(id_),
        time=created / 1000 if created and isinstance(created, int) else None,
        correlation_id=_text(correlation_id),
        reply_to=_text(reply_to),
        persist=durable is True,
        expires=None if life is None else time.monotonic() + life,
        content_encoding=_text(encoding),
    )
    # Only RabbitMQ can be relied on to mark a first delivery.
    redelivered = bool(failures) or (rabbit and not first)
    return reserved_headers.from_wire(message, headers) if headers else message, redelivered


def _restore_long_strings(headers: dict[str, Any]) -> None:
    """Decode the 0-9-1 strings of over 255 bytes, which RabbitMQ turns into binary."""
    for name, value in headers.items():
        if isinstance(value, bytes) and len(value) > 255:
            with contextlib.suppress(UnicodeDecodeError):
                headers[name] = value.decode()


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)

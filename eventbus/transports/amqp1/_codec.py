"""Encodes and decodes AMQP 1.0 messages. No I/O.

Proton's `Message` keeps only the last of several data sections and bounds neither depth nor size,
so messages are read and written here.
"""

import contextlib
import math
import re
import struct
import time
from typing import Any, NamedTuple

from actors import headers as reserved_headers
from actors.model import NO_PROPERTIES, DeadLetterCause, Message, Properties
from actors.supervision._clock import monotonic
from eventbus.transports._amqp1_values import (
    FALSE,
    NULL,
    TRUE,
    ValueReader,
    decoded,
    encode,
    list_of,
    map_of,
    symbol,
)
from eventbus.transports._amqp_common import (
    MOST_HEADERS,
    ROUTING_HEADERS,
    Malformed,
    escape,
    from_annotations,
    restore,
    stamp_hash,
    to_annotations,
)
from eventbus.transports._native import Native, unpacked
from eventbus.transports.amqp1._topology import of_reply, queue_name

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
_ABSENT = (None,) * 13  # Pads a list whose last fields are left out.
_BROKER_ANNOTATIONS = ("x-cc", "x-exchange", "x-routing-key", "x-basic-", "x-opt-deaths")
_UUID_URN = re.compile(r"urn:uuid:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_TTL = (2**32 - 1) / 1000


_TYPE_ANNOTATION = "x-basic-type"  # Where RabbitMQ has the type of AMQP 0-9-1.
_ID, _USER, _TO, _SUBJECT, _REPLY_TO, _CORRELATION = range(6)  # The fields of the properties.
_DEADLINE, _CREATED, _GROUP, _GROUP_SEQUENCE, _REPLY_GROUP = range(8, 13)
_RARE = (_SUBJECT, _DEADLINE, _GROUP, _GROUP_SEQUENCE, _REPLY_GROUP)
_KEPT = (_ID, _REPLY_TO, _CORRELATION, *_RARE)

_Layout = list[tuple[bytes, int]]
"""For each section of a body, the bytes that open it, and how many of the body's come next."""


class _Amqp1Fields(Native, frozen=True, tag="amqp1"):
    """The parts of a message that would not be written again as they came, still encoded."""

    properties: dict[int, bytes]
    application: dict[str, bytes]
    annotations: dict[str, bytes]
    layout: _Layout | None = None
    """None for one data section."""


_NO_NATIVE = _Amqp1Fields({}, {}, {})


class _Section(NamedTuple):
    """A section other than the body."""

    value: Any
    retyped: dict[Any, bytes]


def encode_message(
    message: Message, to: str, routed_as: str, *, rabbit: bool, user: str | None = None
) -> bytes:
    """Encode a message. Raises `ValueError` for what cannot be sent.

    `user` is the connection's login. Brokers refuse a message with another user id.
    """
    headers = reserved_headers.wire_headers(message, routed_as)
    if rabbit:
        stamp_hash(headers)
    stamp, reply_to, others = message.time, message.reply_to, message.properties
    priority = NULL if others.priority is None else bytes((0x50, others.priority))
    header = [TRUE if message.persist else FALSE, priority, _ttl(message.expires)]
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
    native = _NO_NATIVE
    annotations: list[bytes] = []
    if others is not NO_PROPERTIES:
        native = unpacked(others, _Amqp1Fields) or native
        properties += NULL, NULL, NULL
        if user is not None and others.user_id == user:
            properties[_USER] = encode(user.encode())
        if native is _NO_NATIVE:
            _place_properties(others, properties, headers, rabbit=rabbit)
        else:
            _restore_properties(native, message, properties, headers, rabbit=rabbit)
        if rabbit and others.type is not None:
            annotations += symbol(_TYPE_ANNOTATION), encode(others.type)
    more, application = _split_headers(headers, native, rabbit=rabbit)
    annotations += more
    parts = (
        _START[_HEADER] + list_of(header),
        _START[_ANNOTATIONS] + map_of(annotations) if annotations else b"",
        _START[_PROPERTIES] + list_of(properties),
        _START[_APPLICATION] + map_of(application) if application else b"",
        # RabbitMQ refuses a message with no body.
        *_body_sections(message.body, (native.layout or None) if rabbit else native.layout),
    )
    return b"".join(parts)


def _place_properties(
    others: Properties, fields: list[bytes], headers: dict[str, Any], *, rabbit: bool
) -> None:
    """Map the properties of a message that did not come over AMQP 1.0 to fields and headers."""
    fields[_SUBJECT] = encode(others.type)
    if rabbit:  # On other brokers, a group id ties messages to one consumer.
        fields[_GROUP] = encode(others.app_id)
    rest = Properties(app_id=None if rabbit else others.app_id, native=others.native)
    headers |= reserved_headers.property_headers(rest)


def _restore_properties(
    native: _Amqp1Fields,
    message: Message,
    fields: list[bytes],
    headers: dict[str, Any],
    *,
    rabbit: bool,
) -> None:
    """Put back the fields that a message came with, and keep the bus's headers out of its way."""
    to_annotations(headers)
    kept, others = native.properties, message.properties
    kind = None if rabbit or _SUBJECT in kept else others.type
    rest = Properties(type=kind, app_id=None if _GROUP in kept else others.app_id)
    headers |= reserved_headers.property_headers(rest)
    for index in kept.keys() & _KEPT:
        # A dead letter does not expire.
        if decoded(kept[index]) is not None and (index != _DEADLINE or message.expires):
            fields[index] = kept[index]


def _body_sections(body: bytes, layout: _Layout | None) -> list[bytes]:
    if layout is not None:
        parts: list[bytes] = []
        at = 0
        for opening, size in layout:
            parts += opening, body[at : at + size]
            at += size
        with contextlib.suppress(Malformed):
            if _split(sections := b"".join(parts)) == ({}, body, layout):
                return [sections]
    return [_START[_DATA] + b"\xb0" + len(body).to_bytes(4), body]


def encode_management_call(number: int, method: str, path: str, body: object) -> bytes:
    """A request to RabbitMQ's management node."""
    properties = [encode(str(number)), NULL, encode(path), encode(method), encode("$me")]
    return _START[_PROPERTIES] + list_of(properties) + _START[_VALUE] + encode(body)


def _split_headers(
    headers: dict[str, Any], native: _Amqp1Fields, *, rabbit: bool
) -> tuple[list[bytes], list[bytes]]:
    annotations: list[bytes] = []
    application: list[bytes] = []
    if rabbit:
        escape(headers)
    # Other brokers may hang up over an annotation that they do not know, unless it is optional.
    prefix = "x-" if rabbit else "x-opt-"
    for name, value in headers.items():
        kept = native.application.get(name) or native.annotations.get(name)
        data = kept if kept and decoded(kept) == value and value is not None else encode(value)
        fits = name.isascii() and not name.startswith(_BROKER_ANNOTATIONS)
        if name.startswith(prefix) and fits and name not in native.application:
            annotations += symbol(name), data
        else:
            application += encode(name), data
    return annotations, application


def _id(text: str | None) -> bytes:
    if text is not None and _UUID_URN.fullmatch(text):
        return b"\x98" + bytes.fromhex(text[9:].replace("-", ""))
    return encode(text)


def _ttl(expires: float | None) -> bytes:
    if expires is None or (left := expires - monotonic()) >= _LONGEST_TTL:
        return NULL
    return struct.pack(">BI", 0x70, max(math.ceil(left * 1000), 1))


def decode(
    data: bytes, address: str, *, rabbit: bool
) -> tuple[Message, bool, DeadLetterCause | None, str | None]:
    """The message, whether it is redelivered, what is wrong with it, and RabbitMQ's exchange.

    If even the body cannot be found, all of `data` takes its place.
    """
    body = data
    try:
        spans, body, layout = _split(data)
        sections = _read_metadata(spans)
        exchange = _text(sections[_ANNOTATIONS].value.pop("x-exchange", None)) if rabbit else None
        message, redelivered = _message(sections, body, layout, address, rabbit=rabbit)
    except Malformed as error:
        message = Message(queue_name(address) if rabbit else address, body)
        why = f"It cannot be read as an AMQP 1.0 message: {error}."
        return message, False, DeadLetterCause("undecodable", why), None
    return message, redelivered, None, exchange


def decode_management_answer(data: bytes) -> tuple[str, str, dict[Any, Any]]:
    """The status in an answer from RabbitMQ's management node, and its body as text and as map."""
    try:
        spans, body, _ = _split(data)
        status = str((*_read_metadata(spans)[_PROPERTIES].value, *_ABSENT)[_SUBJECT])
    except Malformed as error:
        return "", str(error), {}
    value = None
    with contextlib.suppress(Malformed):
        (reader := ValueReader(body)).section()
        value = reader.value()
    return status, body.decode(errors="replace"), value if isinstance(value, dict) else {}


def _split(data: bytes) -> tuple[dict[int, bytes], bytes, _Layout]:
    """Split a message into its metadata sections, still encoded, its body and the body's layout."""
    reader = ValueReader(data)
    spans: dict[int, bytes] = {}
    body: list[bytes] = []
    layout: _Layout = []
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
            layout.append((data[start : reader.at - len(body[-1])], len(body[-1])))
            continue
        reader.skip()
        if kind in _METADATA_TYPES:
            spans[kind] = data[inside : reader.at]
        elif kind in (_VALUE, _SEQUENCE):
            body.append(data[start : reader.at])
            layout.append((b"", reader.at - start))
        elif kind not in (_DELIVERY_ANNOTATIONS, _FOOTER):
            raise Malformed("it has a section of an unknown kind")
    return spans, b"".join(body), layout


def _read_metadata(spans: dict[int, bytes]) -> dict[int, _Section]:
    if (size := sum(map(len, spans.values()))) > _MOST_METADATA:
        raise Malformed(f"its headers take {size} bytes, and the limit is {_MOST_METADATA}")
    sections: dict[int, _Section] = {}
    for kind, wanted in _METADATA_TYPES.items():
        if kind not in spans or not (value := (reader := ValueReader(spans[kind])).value()):
            sections[kind] = _Section(wanted(), {})
        elif isinstance(value, wanted):
            sections[kind] = _Section(value, reader.retyped)
        else:
            raise Malformed("a section holds the wrong type")
    return sections


def _message(
    sections: dict[int, _Section], body: bytes, layout: _Layout, address: str, *, rabbit: bool
) -> tuple[Message, bool]:
    durable, priority, ttl, first, failures = (*sections[_HEADER].value, *_ABSENT)[:5]
    fields = (*sections[_PROPERTIES].value, *_ABSENT)
    id_, user, to, subject, reply_to, correlation_id, kind, encoding, deadline, created = fields[
        :10
    ]
    headers = sections[_ANNOTATIONS].value
    topic = address
    if rabbit:
        topic = headers.pop("x-routing-key", "")
        subject = headers.pop(_TYPE_ANNOTATION, subject)
        reply_to = queue_name(reply_to) if isinstance(reply_to, str) else reply_to
    elif "*" in address or "#" in address:
        topic = to or subject or address
    headers.update(sections[_APPLICATION].value)
    if (
        len(headers) > MOST_HEADERS
        and (count := len(headers.keys() - ROUTING_HEADERS)) > MOST_HEADERS
    ):
        raise Malformed(f"it has {count} headers, and the limit is {MOST_HEADERS}")
    life = ttl / 1000 if ttl and isinstance(ttl, int) else None
    if deadline and isinstance(deadline, int):
        life = deadline / 1000 - time.time()
    if rabbit and headers:
        if (left := restore(headers)) is not None:
            life = left
        if to is None:  # It was published over AMQP 0-9-1.
            _restore_long_strings(headers)
    elif headers:
        from_annotations(headers)
    native, others = _native(sections, fields, layout, headers), NO_PROPERTIES
    if not priority is subject is user is native is None:
        others = Properties(
            priority=priority if type(priority) is int and 0 <= priority < 256 else None,
            type=_short(subject),
            app_id=_short(fields[_GROUP]) if rabbit else None,
            user_id=user.decode(errors="replace") if isinstance(user, bytes) else None,
            native=native,
        )
    message = Message(
        _text(topic) or "",
        body,
        content_type=_text(kind),
        id=_text(id_),
        time=created / 1000 if created and isinstance(created, int) else None,
        correlation_id=_text(correlation_id),
        reply_to=_text(reply_to),
        persist=durable is True,
        expires=None if life is None else monotonic() + life,
        content_encoding=_text(encoding),
        properties=others,
    )
    # Only RabbitMQ can be relied on to mark a first delivery.
    redelivered = bool(failures) or (rabbit and not first)
    return reserved_headers.from_wire(message, headers) if headers else message, redelivered


def _native(
    sections: dict[int, _Section], fields: tuple[Any, ...], layout: _Layout, headers: dict[str, Any]
) -> bytes | None:
    """Pack what a copy needs to have the same bare message, given the headers that it will have."""
    retyped = sections[_PROPERTIES].retyped
    one_data = len(layout) == 1 and layout[0][0].startswith(_START[_DATA])
    application = _staying(sections[_APPLICATION].retyped, headers)
    annotations = _staying(sections[_ANNOTATIONS].retyped, headers)

    def as_sent(index: int) -> bytes:
        return retyped.get(index) or encode(fields[index])

    odd = not one_data or application or annotations or any(fields[i] is not None for i in _RARE)
    ids = (index for index in (_ID, _CORRELATION) if fields[index] is not None)
    if not odd and all(as_sent(index) == _id(_text(fields[index])) for index in ids):
        return None
    for name, value in sections[_APPLICATION].value.items():
        if name.startswith("x-"):  # It would become an annotation.
            application.setdefault(name, encode(value))
    properties = {index: as_sent(index) for index in _KEPT if fields[index] is not None}
    return _Amqp1Fields(properties, application, annotations, None if one_data else layout).packed()


def _staying(retyped: dict[Any, bytes], headers: dict[str, Any]) -> dict[str, bytes]:
    """Those of a section's retyped values that a copy will have as headers."""
    if not (retyped and headers):
        return {}
    staying = headers.keys() - reserved_headers.CONSUMED
    return {name: data for name, data in retyped.items() if name in staying}


def _short(value: object) -> str | None:
    """The value, if it is text that AMQP 0-9-1 could carry as a property too."""
    return value if isinstance(value, str) and len(value.encode()) < 256 else None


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

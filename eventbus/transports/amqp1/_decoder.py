"""From the sections of a delivery to a message. No I/O."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from actors import headers as reserved_headers
from actors.values import EMPTY, DeadLetterCause, Message
from eventbus.transports._amqp_limits import MOST_HEADERS, Malformed
from eventbus.transports._rabbit_headers import restore
from eventbus.transports.amqp1._addresses import queue_name
from eventbus.transports.amqp1._types import ValueReader

_HEADER, _HOP, _ANNOTATIONS, _PROPERTIES, _APPLICATION, _DATA, _SEQUENCE, _VALUE, _FOOTER = range(
    0x70, 0x79
)
_SPELLED_OUT = {
    f"amqp:{name}": code
    for code, name in enumerate(
        (
            *("header:list", "delivery-annotations:map", "message-annotations:map"),
            *("properties:list", "application-properties:map", "data:binary"),
            *("amqp-sequence:list", "amqp-value:*", "footer:map"),
        ),
        _HEADER,
    )
}
_SHAPES = {_HEADER: tuple, _ANNOTATIONS: dict, _PROPERTIES: tuple, _APPLICATION: dict}
_PLAIN_VALUES = b"\x40\xa0\xb0\xa1\xb1"  # Null, binary and string.
_ROUTE = ("x-exchange", "x-routing-key")
_MOST_SECTIONS = 65_536
_MOST_BESIDE_BODY = 128 * 1024
_ABSENT = (None,) * 10


def decode(
    data: bytes, address: str, *, rabbit: bool
) -> tuple[Message, bool, DeadLetterCause | None]:
    """The message, whether it is redelivered, and what is wrong with it.

    One whose body cannot even be found has all of `data` in its place.
    """
    body = data
    try:
        spans, body = _split(data)
        sections = _sections(spans)
        message, redelivered = _message(sections, body, address, rabbit=rabbit)
    except Malformed as error:
        cause = DeadLetterCause(
            "undecodable", f"It cannot be read as an AMQP 1.0 message: {error}."
        )
        return Message(queue_name(address) if rabbit else address, body), False, cause
    return message, redelivered, None


def answer(data: bytes) -> tuple[str, str]:
    """The status and the text in an answer from RabbitMQ's management node."""
    try:
        spans, body = _split(data)
        sections = _sections(spans)
    except Malformed as error:
        return "", str(error)
    return str((*sections.get(_PROPERTIES, ()), *_ABSENT)[3]), body.decode(errors="replace")


def _split(data: bytes) -> tuple[dict[int, bytes], bytes]:
    """The sections that describe the body, unread, and the body."""
    reader = ValueReader(data)
    spans: dict[int, bytes] = {}
    body: list[bytes] = []
    count = 0
    while (start := reader.at) < len(data):
        if (count := count + 1) > _MOST_SECTIONS:
            raise Malformed(f"it has over {_MOST_SECTIONS} sections")
        kind = reader.section()
        if not isinstance(kind, int):
            kind = _SPELLED_OUT.get(str(kind))
        inside = reader.at
        if kind in (_DATA, _VALUE) and data[inside : inside + 1] in _PLAIN_VALUES:
            value = reader.value()
            body.append(value.encode() if isinstance(value, str) else value or b"")
            continue
        reader.skip()
        if kind in _SHAPES:
            spans[kind] = data[inside : reader.at]
        elif kind in (_VALUE, _SEQUENCE):
            body.append(data[start : reader.at])
        elif kind not in (_HOP, _FOOTER):
            raise Malformed("it has a section of an unknown kind")
    return spans, b"".join(body)


def _sections(spans: dict[int, bytes]) -> dict[int, Any]:
    if (size := sum(map(len, spans.values()))) > _MOST_BESIDE_BODY:
        raise Malformed(f"its headers take {size} bytes, and the limit is {_MOST_BESIDE_BODY}")
    sections: dict[int, Any] = {}
    for kind, span in spans.items():
        if value := ValueReader(span).value():
            if not isinstance(value, _SHAPES[kind]):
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
        topic = headers.get("x-routing-key", "")
        reply_to = queue_name(reply_to) if isinstance(reply_to, str) else reply_to
        for name in _ROUTE:
            headers.pop(name, None)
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
            _mend_long_strings(headers)
    message = Message(
        _text(topic) or "",
        body,
        _text(kind),
        _text(id_),
        created / 1000 if created and isinstance(created, int) else None,
        EMPTY,
        _text(correlation_id),
        _text(reply_to),
        durable is True,
        None if life is None else time.monotonic() + life,
        False,
        0,
        _text(encoding),
    )
    # Only RabbitMQ can be relied on to mark a first delivery.
    redelivered = bool(failures) or (rabbit and not first)
    return reserved_headers.from_wire(message, headers) if headers else message, redelivered


def _mend_long_strings(headers: dict[str, Any]) -> None:
    """RabbitMQ passes off a 0-9-1 string of over 255 bytes as binary."""
    for name, value in headers.items():
        if isinstance(value, bytes) and len(value) > 255:
            with contextlib.suppress(UnicodeDecodeError):
                headers[name] = value.decode()


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)

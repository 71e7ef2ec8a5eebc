"""From messages to the sections that carry them. No I/O."""

from __future__ import annotations

import math
import re
import struct
import time
from typing import TYPE_CHECKING, Any

from actors import headers as reserved_headers
from eventbus.transports._rabbit_headers import escape
from eventbus.transports.amqp1._addresses import of_reply
from eventbus.transports.amqp1._types import FALSE, NULL, TRUE, encode, list_of, map_of, symbol

if TYPE_CHECKING:
    from actors.values import Message

_HEADER, _ANNOTATIONS, _PROPERTIES = b"\0\x53\x70", b"\0\x53\x72", b"\0\x53\x73"
_APPLICATION, _DATA, _VALUE = b"\0\x53\x74", b"\0\x53\x75\xb0", b"\0\x53\x77"
_OBEYED = ("x-cc", "x-exchange", "x-routing-key", "x-basic-", "x-opt-deaths")
_UUID = re.compile(r"urn:uuid:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_TTL = (2**32 - 1) / 1000


def preamble(message: Message, to: str, routed_as: str, *, rabbit: bool) -> bytes:
    """All that goes before the body's bytes. Raises `ValueError` for what cannot travel."""
    annotations, application = _split(
        reserved_headers.wire_headers(message, routed_as), rabbit=rabbit
    )
    stamp, reply_to = message.time, message.reply_to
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
    return b"".join(
        (
            _HEADER + list_of([TRUE if message.persist else FALSE, NULL, _ttl(message.expires)]),
            _ANNOTATIONS + map_of(annotations) if annotations else b"",
            _PROPERTIES + list_of(properties),
            _APPLICATION + map_of(application) if application else b"",
            _DATA + len(message.body).to_bytes(4),
        )
    )


def call(number: int, method: str, path: str, body: object) -> bytes:
    """A request to RabbitMQ's management node."""
    properties = [encode(str(number)), NULL, encode(path), encode(method), encode("$me")]
    return _PROPERTIES + list_of(properties) + _VALUE + encode(body)


def _split(headers: dict[str, Any], *, rabbit: bool) -> tuple[list[bytes], list[bytes]]:
    annotations: list[bytes] = []
    application: list[bytes] = []
    if rabbit:
        escape(headers)
    # Other brokers may hang up over an annotation that they do not know, unless it is optional.
    prefix = "x-" if rabbit else "x-opt-"
    for name, value in headers.items():
        if name.startswith(prefix) and name.isascii() and not name.startswith(_OBEYED):
            annotations += symbol(name), encode(value)
        else:
            application += encode(name), encode(value)
    return annotations, application


def _id(text: str | None) -> bytes:
    if text is not None and _UUID.fullmatch(text):
        return b"\x98" + bytes.fromhex(text[9:].replace("-", ""))
    return encode(text)


def _ttl(expires: float | None) -> bytes:
    if expires is None or (left := expires - time.monotonic()) >= _LONGEST_TTL:
        return NULL
    return struct.pack(">BI", 0x70, max(math.ceil(left * 1000), 1))

"""From the frames of deliveries to `Delivery` values. No I/O."""

from __future__ import annotations

import contextlib
import struct
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from actors import headers as reserved_headers
from actors.values import EMPTY, DeadLetterCause, Delivery, Message
from eventbus.transports.amqp import _frames, _headers, _properties

if TYPE_CHECKING:
    from pyrsistent.typing import PMap

    from actors.ports import ChannelHandle

_MOST_CACHED = 2048
_LONGEST_CACHED = 512
_YEAR_5000 = 10**11
_RUN = 2
"""After so many repeats of a topic, what follows is likely to repeat it too."""

_METHOD = struct.Struct(">3sI4sB").unpack_from
_HEADER = struct.Struct(">4sI4xQ").unpack_from
_STAMP = struct.Struct(">32sQ4sI").unpack_from
_STAMP_SIZE = 40


def parse(
    key: bytes, properties: bytes, body: bytes
) -> tuple[Message, dict[str, Any], DeadLetterCause | None]:
    """A message as yet without headers, its raw headers, and what is wrong with it."""
    found = _properties.decode(properties)
    problem = found.problem
    try:
        topic = key.decode()
    except UnicodeDecodeError:
        topic = key.decode(errors="replace")
        problem = f"Its routing key {key!r} is not UTF-8."
    # The broker tells the whole lifetime and not what is left of it, so this errs on the late side.
    # A lifetime of 0 means "now or never", and it was now.
    ttl = int(found.expiration) if found.expiration and found.expiration.isdecimal() else 0
    expires = time.monotonic() + ttl / 1000 if ttl else None
    message = Message(
        topic,
        body,
        found.content_type,
        found.message_id,
        _seconds(found.timestamp),
        EMPTY,
        found.correlation_id,
        found.reply_to,
        found.delivery_mode == 2,
        expires,
        False,
        0,
        found.content_encoding,
    )
    return (
        message,
        found.headers or {},
        DeadLetterCause("undecodable", problem) if problem else None,
    )


def envelope(method: bytes) -> tuple[bytes, int, bool, bytes]:
    """The consumer, tag, redelivered flag and routing key of a basic.deliver or basic.get-ok."""
    consumer = _frames.texts(method, 4, 1)[0] if method[:4] == _frames.DELIVER else None
    at = 4 if consumer is None else 5 + len(consumer)
    key = _frames.texts(method, at + 9, 2)[1]
    return consumer or b"", int.from_bytes(method[at : at + 8]), bool(method[at + 8] & 1), key


def _seconds(timestamp: int | None) -> float | None:
    if timestamp is None or timestamp >= _YEAR_5000 * 1000:
        return None
    # Some clients count in milliseconds.
    return float(timestamp) if timestamp < _YEAR_5000 else timestamp / 1000


class AmqpDecoder:
    """Reads one connection's deliveries, and remembers the bytes that they have in common."""

    def __init__(self) -> None:
        self._routes: dict[bytes, tuple[str, bool]] = {}
        """A method from its redelivered flag on: the topic and that flag."""
        self._shapes: dict[bytes, tuple[str | None, PMap[str, Any], bool]] = {}
        """Properties, but for a last 32-byte id and a timestamp: content type, headers, persist."""

    def one(
        self, handle: ChannelHandle, tag: int, method: bytes, properties: bytes, body: bytes
    ) -> Delivery:
        """Any delivery."""
        consumer, _, redelivered, key = envelope(method)
        message, headers, cause = parse(key, properties, body)
        plain = cause is None and reserved_headers.TOPIC not in headers
        if headers:
            message = _headers.inbound(message, headers)
        if plain and _is_regular(message, properties):
            if len(self._routes) >= _MOST_CACHED:
                self._routes.clear()
            if len(self._shapes) >= _MOST_CACHED:
                self._shapes.clear()
            self._routes[method[13 + len(consumer) :]] = message.topic, redelivered
            shape = message.content_type, message.headers, message.persist
            self._shapes[properties[:-_STAMP_SIZE]] = shape
        return Delivery(handle, tag, message, redelivered, False, cause)

    def many(
        self, handle: ChannelHandle, tag: int, data: bytes, at: int, out: list[Delivery]
    ) -> int:
        """Take, from `at`, one channel's deliveries while each is whole and in three frames.

        The first gets the tag after `tag`. Returns where it stopped.
        """
        opening = data[at : at + 3]
        to_header, to_body = b"\xce\2" + opening[1:], b"\xce\3" + opening[1:]
        routes, shapes = self._routes, self._shapes
        deliver = _frames.DELIVER
        previous, repeats = None, 0
        try:
            while True:
                first, size, code, skip = _METHOD(data, at)
                if first != opening or code != deliver:
                    return at
                method_end = at + 7 + size
                second, size, body_size = _HEADER(data, method_end)
                header_end = method_end + 8 + size
                id_, stamp, third, size = _STAMP(data, header_end - _STAMP_SIZE)
                end = header_end + 8 + size
                if second != to_header or third != to_body or size != body_size or data[end] != 206:
                    return at
                tag += 1
                body = data[header_end + 8 : end]
                route = routes.get(data[at + 20 + skip : method_end])
                shape = shapes.get(data[method_end + 20 : header_end - _STAMP_SIZE])
                if route and shape and stamp < _YEAR_5000 and id_.isascii():
                    topic, redelivered = route
                    content_type, headers, persist = shape
                    message = Message(
                        topic, body, content_type, id_.decode(), float(stamp), headers,
                        None, None, persist,
                    )  # fmt: skip
                    out.append(Delivery(handle, tag, message, redelivered))
                    repeats, previous = repeats + 1 if route is previous else 0, route
                    if repeats == _RUN:
                        layout = _layout(skip, method_end - at, header_end - method_end)
                        end = _take_run(layout, data, at, end, out)
                        if out[-1].tag > tag:
                            tag, previous = out[-1].tag, None
                else:
                    method = data[at + 7 : method_end]
                    properties = data[method_end + 20 : header_end]
                    out.append(self.one(handle, tag, method, properties, body))
                at = end + 1
        except (struct.error, IndexError):  # The data ends within this delivery.
            return at


@lru_cache(256)
def _layout(consumer: int, method: int, header: int) -> struct.Struct:
    """A regular delivery up to its body, given the lengths of its consumer tag and two frames:
    bytes, the tag, bytes, the body's size, bytes, the id, bytes, and the body frame's size.
    """
    before_id = header - 20 - _STAMP_SIZE
    return struct.Struct(f">{12 + consumer}s8x{method - 8 - consumer}sQ{before_id}s32s12sI")


def _take_run(layout: struct.Struct, data: bytes, at: int, end: int, out: list[Delivery]) -> int:
    """Take those that differ only in id and body from the last in `out`, whose bytes are from `at`
    through `end`. Returns the `end` of the last one taken.
    """
    last, like = out[-1], out[-1].message
    handle, tag, redelivered = last.handle, last.tag, last.redelivered
    topic, kind, stamp, headers = like.topic, like.content_type, like.time, like.headers
    unpack, step = layout.unpack_from, 1 + layout.size
    first, second, _, third, _, fourth, _ = unpack(data, at)
    with contextlib.suppress(struct.error, IndexError, UnicodeDecodeError):
        while True:
            one, two, size, three, id_, four, framed = unpack(data, end + 1)
            start = end + step
            stop = start + size
            if one != first or two != second or three != third or four != fourth:
                break
            if framed != size or data[stop] != 206:
                break
            body, tag = data[start:stop], tag + 1
            message = Message(
                topic, body, kind, id_.decode(), stamp, headers, None, None, like.persist
            )
            out.append(Delivery(handle, tag, message, redelivered))
            end = stop
    return end


def _is_regular(message: Message, properties: bytes) -> bool:
    """Whether its like differ in nothing but id and time, as most of the bus's own events do."""
    return (
        message.id is not None
        and len(message.id) == 32
        and message.id.isascii()
        and len(properties) <= _LONGEST_CACHED
        and _properties.ends_with_stamp(properties)
        and message.correlation_id is message.reply_to is message.content_encoding is None
        and message.expires is None
        and not message.attempt
    )

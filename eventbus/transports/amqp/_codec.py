"""Turns messages into the frames that publish them, and frames into deliveries. No I/O.

Most events are regular: they differ from an earlier one only in id, time and body. The encoder and
the decoder each have a general `one`, and a fast `many` that reuses what `one` has cached.
"""

import contextlib
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from pyrsistent.typing import PMap

from actors import headers as reserved_headers
from actors.messages import ChannelHandle
from actors.model import (
    EMPTY,
    NO_PROPERTIES,
    DeadLetterCause,
    Delayed,
    Delivery,
    Message,
    Outgoing,
    Reason,
    ToDead,
    ToReply,
    ToRetry,
    ToTopic,
)
from actors.supervision._clock import monotonic
from eventbus.transports._amqp_common import (
    DEATHS,
    LIFE_LEFT,
    RETURNS,
    escape,
    forget_history,
    restore,
    stamp_hash,
)
from eventbus.transports._network import Chunk
from eventbus.transports.amqp import _frames, _ladder, _properties
from eventbus.transports.amqp._frames import BODY, END, HEAD, HEADER, METHOD, OVERHEAD, short
from eventbus.transports.amqp._properties import YEAR_5000
from eventbus.transports.amqp._topology import QueueTarget

_BROKER_CAUSES: dict[object, tuple[Reason, str]] = {
    "maxlen": ("overflow", "The queue was full, and this was its oldest event."),
    "delivery_limit": ("failed", "The broker delivered it as often as its queue allows."),
    "rejected": ("rejected", "A consumer rejected it."),
}
_UNEXPLAINED = DeadLetterCause("rejected", "Another client put it among the dead letters.")


# Headers and dead letters


def outbound(message: Message, routed_as: str, *, copy: bool) -> dict[str, Any]:
    """Return the headers to send. `copy` marks a message that is sent straight to a queue."""
    headers = reserved_headers.wire_headers(message, routed_as)
    if headers:
        escape(headers)
        stamp_hash(headers)
        if copy:
            # The broker drops a message whose history makes a retry look like a cycle.
            forget_history(headers)
    return headers


def inbound(message: Message, headers: dict[str, Any]) -> Message:
    """Return a received message with the headers, topic and attempt that it was sent with."""
    if (life := restore(headers)) is not None:
        message = message._replace(expires=monotonic() + life)
    return reserved_headers.from_wire(message, headers)


def from_dead_queue(
    message: Message, headers: dict[str, Any]
) -> tuple[Message, DeadLetterCause | None, int] | None:
    """Read a message from a dead-letter queue. Returns None for an event that merely expired.

    Otherwise returns the event, the cause if the broker dead-lettered it, and its attempts.
    """
    death = _latest_death(headers)
    forget_history(headers)
    if death is None:
        return inbound(message, headers), None, 0
    if (reason := death.get("reason")) == "expired":
        return None
    keys = death.get("routing-keys")
    if isinstance(keys, tuple) and keys and isinstance(keys[0], str):
        message = message._replace(topic=keys[0])
    message = inbound(message, headers)
    cause = DeadLetterCause(*_BROKER_CAUSES.get(reason, _UNEXPLAINED))
    attempt = max(message.attempt, 1)
    return message, cause, attempt - 1 if reason == "maxlen" else attempt


def dead_letter(
    message: Message, headers: dict[str, Any], parse_cause: DeadLetterCause | None, group: str
) -> Message | None:
    """As `from_dead_queue`, but in the form of `reserved_headers.as_dead`, whoever sent it."""
    at = (_latest_death(headers) or EMPTY).get("time")
    if (found := from_dead_queue(message, headers)) is None:
        return None
    message, cause, attempts = found
    if cause is None and reserved_headers.DEAD_REASON in message.headers:
        return message
    at, cause = at if type(at) is int else None, cause or parse_cause or _UNEXPLAINED
    return reserved_headers.dead_since(at, message, group, cause, attempts)


def _latest_death(headers: dict[str, Any]) -> Mapping[str, Any] | None:
    deaths = headers.get(DEATHS)
    death = deaths[0] if isinstance(deaths, tuple) and deaths else None
    return death if isinstance(death, Mapping) else None


# Encoding

NumberedPublish: TypeAlias = tuple[int, Outgoing]
"""A publish, with the number that its channel gave it."""
_Shape: TypeAlias = tuple[Callable[..., bytes], bytes, bytes]
"""What regular publishes have in common: a packer, and the bytes around the body's size."""

_MOST_CACHED = 2048
_STAMP_SIZE = 40  # A 32-byte id and a timestamp, with which regular properties end.
_SMALL = 4000  # Fits the smallest frame, and is cheaper to copy than to keep apart.
_CONTENT = struct.Struct(">BHIHHQ")
_CAUSE_HEADERS = (
    reserved_headers.TOPIC,
    reserved_headers.DEAD_GROUP,
    reserved_headers.DEAD_REASON,
    reserved_headers.DEAD_ERROR,
    reserved_headers.DEAD_ATTEMPTS,
    reserved_headers.DEAD_TIME,
)


class AmqpEncoder:
    """Frames the publishes of one channel."""

    def __init__(self, channel: int, frame_size: int, user: str | None = None) -> None:
        self._channel = channel
        self._user = user
        self._most = frame_size - OVERHEAD
        self._shapes: dict[tuple[str, str | None, bool], _Shape] = {}
        """The cached shapes, by topic, content type and persist."""

    def many(self, backlog: deque[NumberedPublish], taken: list[NumberedPublish]) -> bytes:
        """Frame the regular publishes at the front of `backlog`, and move them to `taken`."""
        shapes, to_body = self._shapes, b"\xce\3" + self._channel.to_bytes(2)
        parts: list[bytes] = []
        while backlog:
            message = (outgoing := backlog[0][1]).message
            body, id_, stamp = message.body, message.id, message.time
            shape = shapes.get((message.topic, message.content_type, message.persist))
            size = len(body)
            if not (
                shape
                and type(outgoing.target) is ToTopic
                and message.headers is EMPTY
                and message.correlation_id is message.reply_to is message.content_encoding is None
                and message.expires is None
                and message.properties is NO_PROPERTIES
                and not (outgoing.mandatory or message.attempt)
                and 0 < size <= _SMALL
                and id_
                and len(raw := id_.encode()) == 32
                and stamp
                and 0 < stamp < 1e18
            ):
                break
            pack, before, after = shape
            parts += pack(before, size, after, raw, int(stamp), to_body, size), body, END
            taken.append(backlog.popleft())
        return b"".join(parts)

    def one(
        self, outgoing: Outgoing, exchange: str, key: str, *, mandatory: bool, cache: bool
    ) -> list[Chunk]:
        """Frame any publish, without copying a large body. With `cache`, `many` can then frame
        others like it. Raises `ValueError` for what AMQP cannot carry.
        """
        message = outgoing.message
        body = message.body
        method = _frames.PUBLISH + b"\0\0" + short(exchange) + short(key) + bytes([mandatory])
        properties = self._properties(outgoing, key)
        before = _frames.frame(METHOD, self._channel, method)
        before += _CONTENT.pack(HEADER, self._channel, 12 + len(properties), 60, 0, len(body))
        # At most a content type and a mode come before the id and the timestamp.
        plain = properties[0] & 0x7F == 0x10 and _properties.ends_with_stamp(properties)
        regular = plain and len((message.id or "").encode()) == 32
        if regular and cache and not mandatory and type(outgoing.target) is ToTopic:
            self._cache_shape(message, before[:-8], properties[:-_STAMP_SIZE])
        opening = before + properties + END
        if 0 < len(body) <= _SMALL:
            return [opening + _frames.frame(BODY, self._channel, body)]
        chunks: list[Chunk] = [opening]
        for start in range(0, len(body), self._most):
            piece = memoryview(body)[start : start + self._most]
            chunks += HEAD.pack(BODY, self._channel, len(piece)), piece, END
        return chunks

    def _properties(self, outgoing: Outgoing, key: str) -> bytes:
        target, message = outgoing.target, outgoing.message
        ttl = None if message.expires is None else message.expires - monotonic()
        routed_as = message.topic if isinstance(target, ToReply) else key
        headers = outbound(message, routed_as, copy=isinstance(target, QueueTarget | Delayed))
        if isinstance(target, Delayed | ToRetry) and (levels := _ladder.levels_for(outgoing)):
            wait = _ladder.seconds_left(target)
            to_queue = isinstance(_ladder.final_target(target), QueueTarget)
            headers |= _ladder.headers_for(wait, levels, to_queue=to_queue)
            if ttl is not None and ttl - wait < _properties.LONGEST_TTL:
                # If it is overdue, its reader takes off the time since it was due.
                late = max(time.time() - target.due, 0) if isinstance(target, Delayed) else 0
                headers[LIFE_LEFT] = round((ttl - wait + late) * 1000)
            ttl = None  # An expiration would cut a level short.
        elif isinstance(target, ToRetry) and not target.deferred:
            if ttl is not None and ttl < _properties.LONGEST_TTL:
                headers[LIFE_LEFT] = round((ttl - target.delay) * 1000)
            ttl = target.delay
            headers[reserved_headers.TOPIC] = message.topic  # It comes back under yet another key.
        try:
            return self._encode(message, headers, ttl)
        except ValueError:
            if not isinstance(target, ToDead):
                raise
        headers.pop(reserved_headers.DEAD_TRACEBACK, None)
        with contextlib.suppress(ValueError):
            return self._encode(message, headers, ttl)
        # Better a dead letter without its headers than an event that can never be settled.
        cause = {name: headers[name] for name in _CAUSE_HEADERS if name in headers}
        return self._encode(message._replace(properties=NO_PROPERTIES), cause, ttl)

    def _encode(self, message: Message, headers: dict[str, Any], ttl: float | None) -> bytes:
        properties = _properties.encode_properties(message, headers, ttl, self._user)
        if 12 + len(properties) > self._most:
            raise ValueError(
                f"its headers take {len(properties)} bytes, and the broker's frames hold "
                f"{self._most}. Move data into the body"
            )
        return properties

    def _cache_shape(self, message: Message, before: bytes, after: bytes) -> None:
        if len(self._shapes) >= _MOST_CACHED:
            self._shapes.clear()
        pack = struct.Struct(f">{len(before)}sQ{len(after)}s32sQ4sI").pack
        self._shapes[message.topic, message.content_type, message.persist] = pack, before, after


# Decoding

_LONGEST_CACHED = 512
_RUN = 2
"""After so many repeats of a topic, what follows is likely to repeat it too."""

_METHOD = struct.Struct(">3sI4sB").unpack_from
_TAG = struct.Struct(">Q").unpack_from
_HEADER = struct.Struct(">4sI4xQ").unpack_from
_STAMP = struct.Struct(">32sQ4sI").unpack_from


def parse(
    key: bytes, properties: bytes, body: bytes
) -> tuple[Message, dict[str, Any], DeadLetterCause | None]:
    """Return a message without its headers, the raw headers, and why it is undecodable if so."""
    found = _properties.decode_properties(properties)
    problem = found.problem
    try:
        topic = key.decode()
    except UnicodeDecodeError:
        topic = key.decode(errors="replace")
        problem = f"Its routing key {key!r} is not UTF-8."
    # The broker tells the whole lifetime and not what is left of it, so this errs on the late side.
    # A lifetime of 0 means "now or never", and it was now.
    ttl = int(found.expiration) if found.expiration and found.expiration.isdecimal() else 0
    message = Message(
        topic,
        body,
        found.content_type,
        found.message_id,
        _seconds(found.timestamp),
        correlation_id=found.correlation_id,
        reply_to=found.reply_to,
        persist=found.delivery_mode == 2,
        expires=monotonic() + ttl / 1000 if ttl else None,
        content_encoding=found.content_encoding,
        properties=found.others,
    )
    cause = DeadLetterCause("undecodable", problem) if problem else None
    return message, found.headers or {}, cause


def envelope(method: bytes) -> tuple[bytes, int, bool, str, bytes]:
    """The consumer, tag, redelivered flag, exchange and routing key of a deliver or a get-ok."""
    consumer = _frames.short_strings(method, 4, 1)[0] if method[:4] == _frames.DELIVER else None
    at = 4 if consumer is None else 5 + len(consumer)
    exchange, key = _frames.short_strings(method, at + 9, 2)
    tag, redelivered = int.from_bytes(method[at : at + 8]), bool(method[at + 8] & 1)
    return consumer or b"", tag, redelivered, exchange.decode(errors="replace"), key


def delivery_tag(method: bytes) -> int:
    """The tag of a deliver."""
    at = 5 + int.from_bytes(method[4:5])
    return int.from_bytes(method[at : at + 8])


def _seconds(timestamp: int | None) -> float | None:
    if timestamp is None or timestamp >= YEAR_5000 * 1000:
        return None
    # Some clients count in milliseconds.
    return float(timestamp) if timestamp < YEAR_5000 else timestamp / 1000


class AmqpDecoder:
    """Decodes one connection's deliveries, and caches the bytes that they have in common."""

    def __init__(self) -> None:
        self._routes: dict[bytes, tuple[str, bool, str]] = {}
        """The topic, redelivered flag and exchange, by the bytes of a method from that flag on."""
        self._shapes: dict[bytes, tuple[str | None, PMap[str, Any], bool]] = {}
        """Content type, headers and persist, by the properties before a final id and timestamp."""

    def one(
        self, handle: ChannelHandle, tag: int, method: bytes, properties: bytes, body: bytes
    ) -> Delivery:
        """Decode any delivery."""
        consumer, _, redelivered, exchange, key = envelope(method)
        exchange = _ladder.final_exchange(exchange)
        message, headers, cause = parse(key, properties, body)
        plain, routed_as = cause is None, message.topic
        if redelivered and RETURNS in headers:  # Only a quorum queue counts returns.
            plain, handle = False, _counting_returns(handle)
        if headers:
            message = inbound(message, headers)
        if plain and message.topic is routed_as and _is_regular(message, properties):
            for cache in (self._routes, self._shapes):
                if len(cache) >= _MOST_CACHED:
                    cache.clear()
            self._routes[method[13 + len(consumer) :]] = message.topic, redelivered, exchange
            shape = message.content_type, message.headers, message.persist
            self._shapes[properties[:-_STAMP_SIZE]] = shape
        return Delivery(handle, tag, message, redelivered, exchange, False, cause)

    def many(
        self, handle: ChannelHandle, tag: int, data: bytes, at: int, out: list[Delivery]
    ) -> int:
        """Decode one channel's deliveries from `at` into `out`, while each is three whole frames.

        Their tags must count on from `tag`. Returns where it stopped.
        """
        opening = data[at : at + 3]
        to_header, to_body = b"\xce\2" + opening[1:], b"\xce\3" + opening[1:]
        routes, shapes = self._routes, self._shapes
        deliver = _frames.DELIVER
        previous, repeats = None, 0
        try:
            while True:
                first, size, code, skip = _METHOD(data, at)
                if first != opening or code != deliver or _TAG(data, at + 12 + skip)[0] != tag + 1:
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
                if route and shape and stamp < YEAR_5000 and id_.isascii():
                    topic, redelivered, exchange = route
                    content_type, headers, persist = shape
                    message = Message(
                        topic, body, content_type, id_.decode(), float(stamp), headers,
                        None, None, persist,
                    )  # fmt: skip
                    out.append(Delivery(handle, tag, message, redelivered, exchange))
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


def _counting_returns(handle: ChannelHandle) -> ChannelHandle:
    if handle.capabilities.counts_returns or not handle.capabilities.redelivers:
        return handle
    return handle._replace(capabilities=handle.capabilities._replace(counts_returns=True))


@lru_cache(256)
def _layout(consumer: int, method: int, header: int) -> struct.Struct:
    """A regular delivery up to its body, given the lengths of its consumer tag and two frames:
    bytes, the tag, bytes, the body's size, bytes, the id, bytes, and the body frame's size.
    """
    before_id = header - 20 - _STAMP_SIZE
    return struct.Struct(f">{12 + consumer}sQ{method - 8 - consumer}sQ{before_id}s32s12sI")


def _take_run(layout: struct.Struct, data: bytes, at: int, end: int, out: list[Delivery]) -> int:
    """Append the following deliveries that differ only in id and body from the last in `out`.

    That one's bytes are from `at` through `end`. Returns the `end` of the last delivery taken.
    """
    last, like = out[-1], out[-1].message
    handle, tag, redelivered, exchange = last.origin, last.tag, last.redelivered, last.exchange
    topic, kind, stamp, headers = like.topic, like.content_type, like.time, like.headers
    unpack, step = layout.unpack_from, 1 + layout.size
    first, _, second, _, third, _, fourth, _ = unpack(data, at)
    with contextlib.suppress(struct.error, IndexError, UnicodeDecodeError):
        while True:
            one, number, two, size, three, id_, four, framed = unpack(data, end + 1)
            start = end + step
            stop = start + size
            if one != first or two != second or three != third or four != fourth:
                break
            if framed != size or data[stop] != 206 or number != tag + 1:
                break
            body, tag = data[start:stop], number
            message = Message(
                topic, body, kind, id_.decode(), stamp, headers, None, None, like.persist
            )
            out.append(Delivery(handle, tag, message, redelivered, exchange))
            end = stop
    return end


def _is_regular(message: Message, properties: bytes) -> bool:
    """Whether a message's properties, apart from its id and time, can be cached."""
    return (
        message.id is not None
        and len(message.id) == 32
        and message.id.isascii()
        and len(properties) <= _LONGEST_CACHED
        and _properties.ends_with_stamp(properties)
        and message.correlation_id is message.reply_to is message.content_encoding is None
        and message.expires is None
        and message.properties is NO_PROPERTIES
        and not message.attempt
    )

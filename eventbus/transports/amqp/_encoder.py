"""From messages to the frames that publish them. No I/O."""

from __future__ import annotations

import struct
import time
from typing import TYPE_CHECKING, Any, TypeAlias

from actors import headers as reserved_headers
from actors.values import EMPTY, Outgoing, ToDead, ToQueue, ToReply, ToRetry, ToTopic
from eventbus.transports._rabbit_headers import LIFE_LEFT
from eventbus.transports.amqp import _frames, _headers, _properties
from eventbus.transports.amqp._frames import BODY, END, HEAD, HEADER, METHOD, OVERHEAD
from eventbus.transports.amqp._tables import short

if TYPE_CHECKING:
    from collections import deque
    from collections.abc import Callable

    from eventbus.transports._stream import Chunk

Entry: TypeAlias = tuple[int, Outgoing]
"""A publish, with the number that its channel gave it."""

_MOST_CACHED = 2048
_SMALL = 4000  # Fits the smallest frame, and is cheaper to copy than to keep apart.
_CONTENT = struct.Struct(">BHIHHQ")
_CAUSE = (
    reserved_headers.TOPIC,
    reserved_headers.DEAD_GROUP,
    reserved_headers.DEAD_REASON,
    reserved_headers.DEAD_ERROR,
    reserved_headers.DEAD_ATTEMPTS,
)


class AmqpEncoder:
    """Frames the publishes of one channel."""

    def __init__(self, channel: int, frame_size: int) -> None:
        self._channel = channel
        self._most = frame_size - OVERHEAD
        self._shapes: dict[
            tuple[str, str | None, bool], tuple[Callable[..., bytes], bytes, bytes]
        ] = {}
        """By topic, content type and persist: a packer, and the bytes around the body's size."""

    def many(self, backlog: deque[Entry], taken: list[Entry]) -> bytes:
        """Move entries from the front of `backlog` to `taken`, while each is like one that `one`
        has framed but for its id, time and small body. Returns their frames.
        """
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
        self, outgoing: Outgoing, exchange: str, key: str, *, mandatory: bool, learn: bool
    ) -> list[Chunk]:
        """The frames of any publish; a large body is not copied. With `learn`, `many` will take
        its like. Raises `ValueError` for what cannot travel.
        """
        message = outgoing.message
        body = message.body
        method = _frames.PUBLISH + b"\0\0" + short(exchange) + short(key) + bytes([mandatory])
        properties = self._properties(outgoing, key)
        before = _frames.frame(METHOD, self._channel, method)
        before += _CONTENT.pack(HEADER, self._channel, 12 + len(properties), 60, 0, len(body))
        if learn and not mandatory and _is_regular(outgoing, properties):
            self._learn(outgoing, before[:-8], properties[:-40])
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
        ttl = None if message.expires is None else message.expires - time.monotonic()
        headers: dict[str, Any] = _headers.outbound(
            message,
            message.topic if isinstance(target, ToReply) else key,
            copy=isinstance(target, ToQueue | ToRetry | ToDead),
        )
        if isinstance(target, ToRetry):
            if ttl is not None and ttl < _properties.LONGEST_TTL:
                headers[LIFE_LEFT] = round((ttl - target.delay) * 1000)
            ttl = target.delay
            headers[reserved_headers.TOPIC] = message.topic  # It comes back under yet another key.
        try:
            return self._fitted(_properties.encode(message, headers, ttl))
        except ValueError:
            if not isinstance(target, ToDead):
                raise
        # Better a dead letter without its headers than an event that can never be settled.
        cause = {name: headers[name] for name in _CAUSE if name in headers}
        return self._fitted(_properties.encode(message, cause, ttl))

    def _fitted(self, properties: bytes) -> bytes:
        if 12 + len(properties) > self._most:
            raise ValueError(
                f"its headers take {len(properties)} bytes, and the broker's frames hold "
                f"{self._most}. Move data into the body"
            )
        return properties

    def _learn(self, outgoing: Outgoing, before: bytes, after: bytes) -> None:
        if len(self._shapes) >= _MOST_CACHED:
            self._shapes.clear()
        message = outgoing.message
        pack = struct.Struct(f">{len(before)}sQ{len(after)}s32sQ4sI").pack
        self._shapes[message.topic, message.content_type, message.persist] = pack, before, after


def _is_regular(outgoing: Outgoing, properties: bytes) -> bool:
    """Whether its properties are at most a content type, a mode, a 32-byte id and a timestamp."""
    return (
        type(outgoing.target) is ToTopic
        and properties[0] & 0x7F == 0x10
        and _properties.ends_with_stamp(properties)
        and len((outgoing.message.id or "").encode()) == 32
    )

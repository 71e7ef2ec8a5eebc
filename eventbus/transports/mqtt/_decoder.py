"""From a PUBLISH packet to the message that it holds for one source, if it holds any."""

from __future__ import annotations

import enum
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from actors.values import DeadLetterCause, Message
from eventbus._topics import Trie, from_slashed
from eventbus.transports.mqtt import _filters, _names, _properties
from eventbus.transports.mqtt._packets import CLIPPED, MalformedPacket, payload_at

if TYPE_CHECKING:
    from actors.values import QueueSpec

_Read: TypeAlias = tuple[Message | None, DeadLetterCause | None]


class _Form(enum.Enum):
    EVENT = enum.auto()
    COPY = enum.auto()
    """On a private topic, so it may name its own."""
    WRAPPED = enum.auto()
    UNWANTED = enum.auto()


class MqttDecoder:
    """For one connection of one source."""

    def __init__(self, spec: QueueSpec, *, v5: bool, max_size: int) -> None:
        self._spec = spec
        self._v5 = v5
        self._max_size = max_size
        self._filters = _filters.cover(binding.key for binding in spec.bindings)
        self._patterns: Trie[bool] = Trie()
        for binding in spec.bindings:
            self._patterns.add(binding.key, True)
        self._route = lru_cache(maxsize=4096)(self._find_route)

    def decode(self, first: int, body: bytes, raw_topic: bytes, at: int) -> _Read:
        """The message, or None if the source does not want it; and what is wrong with it."""
        route = self._route if len(raw_topic) < 512 else self._find_route
        topic, form = route(raw_topic)
        if form is _Form.UNWANTED:
            return None, None
        persist = bool(first & 6)
        try:
            if form is _Form.WRAPPED:
                message = _properties.unwrap(body, payload_at(body, at, self._v5))
            elif self._v5:
                message = _properties.read(topic, body, at, persist)
                if message.topic is not topic and form is _Form.EVENT:
                    message = message._replace(topic=topic)  # The one that the broker authorised.
            else:
                message = Message(topic, body[at:], persist=persist)
        except MalformedPacket as error:
            cause = DeadLetterCause("undecodable", f"The event cannot be read: {error}.")
            return Message(topic, self._payload(body, at), persist=persist), cause
        if first & CLIPPED:
            text = f"The event is over max_size, {self._max_size} bytes, so its body was dropped."
            return message._replace(body=b""), DeadLetterCause("undecodable", text)
        return message, None

    def _payload(self, body: bytes, at: int) -> bytes:
        try:
            return body[payload_at(body, at, self._v5) :]
        except MalformedPacket:
            return body[at:]

    def _find_route(self, raw: bytes) -> tuple[str, _Form]:
        spec, text = self._spec, raw.decode(errors="replace")
        if spec.kind == "replies":
            return "", _Form.COPY
        if text.startswith((_names.PRIVATE, _names.QUEUES)):
            if not self._is_for_us(text):
                return "", _Form.UNWANTED
            wrapped = text.count("/") > 1 and text.endswith(_names.WRAPPED)
            return spec.name, _Form.WRAPPED if wrapped else _Form.COPY
        topic = from_slashed(text)
        # What passes no filter came by an earlier pattern, and is the subscription's to judge.
        widened = any(_filters.overlap(text, wide) for wide in self._filters)
        return topic, _Form.UNWANTED if widened and not self._patterns.match(topic) else _Form.EVENT

    def _is_for_us(self, private_topic: str) -> bool:
        """A wildcard also reaches the topics of queues, and on RabbitMQ all private ones."""
        spec, words = self._spec, private_topic.split("/")
        if not spec.dedicated or words[1] != _names.word(spec.name) or _names.is_end(private_topic):
            return False
        if private_topic.startswith(_names.QUEUES):
            return not spec.dead
        return words[3:4] == ["in"] and (words[2] == "dead") == spec.dead

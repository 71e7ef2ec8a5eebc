"""Encodes outgoing events as PUBLISH packets, and decodes such packets into messages."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Literal, TypeAlias

from actors.model import (
    EMPTY,
    DeadLetterCause,
    Message,
    Outgoing,
    QueueSpec,
    ToDead,
    ToQueue,
    ToReply,
    ToTopic,
)
from actors.promise import Failure
from actors.supervision._clock import monotonic
from eventbus._errors import BusError, TooLarge
from eventbus._topics import UNFIT, Trie, from_slashed, slashed
from eventbus.transports.mqtt import _packets, _properties, _topology
from eventbus.transports.mqtt._packets import MalformedPacket, counted, payload_at, two_bytes
from eventbus.transports.mqtt._paho import Connack
from eventbus.transports.mqtt._topology import PrivateTopics

Numbered: TypeAlias = tuple[int, Outgoing]
"""An event and its number in its channel. The number is 0 once that channel has ended."""
_Form: TypeAlias = Literal["event", "direct", "wrapped", "unwanted"]
"""How to read a PUBLISH, as its topic tells. A direct one came on a private topic, so its
properties may name the topic that it was published to."""


class Unsendable(Exception):
    """One event cannot be sent. Its publish fails, and the connection goes on."""

    def __init__(
        self,
        text: str,
        kind: Literal["refused", "too_large", "expired"] = "refused",
        *,
        unavailable: bool = False,
    ):
        self.failure = Failure(kind, text, unavailable)


class MqttEncoder:
    """Encodes events within the limits that one connection's CONNACK gave.

    `topic_of` gives the topic that reaches a group or a queue, or None until it is declared.
    """

    def __init__(
        self,
        label: str,
        connack: Connack,
        topic_of: Callable[[QueueSpec], str | None],
        private: PrivateTopics = _topology.DEFAULT,
        *,
        v5: bool,
    ) -> None:
        self._label = label
        self._connack = connack
        self._topic_of = topic_of
        self._private = private
        self._v5 = v5
        self._format = lru_cache(maxsize=1024)(self._make_format)
        self._start = lru_cache(maxsize=1024)(self._make_start)

    def encode(self, outgoing: Outgoing, packet_id: int) -> bytes | None:
        """Encode one event, at QoS 1 if it has a packet id. Raises `Unsendable`.

        Returns None if the event is for a queue that has yet to be declared.
        """
        target, message = outgoing.target, outgoing.message
        if message.expires is not None and message.expires <= monotonic():
            raise Unsendable("Its ttl ran out before it could be sent.", "expired")
        try:
            if type(target) is ToTopic:
                topic, body = _event_topic(name := message.topic), message.body
                block = _properties.write(message, name) if self._v5 else b""
            elif (parts := self._addressed(outgoing)) is not None:
                topic, block, body = parts
            else:
                return None
        except TooLarge as error:
            raise Unsendable(str(error), "too_large") from None
        except BusError as error:
            raise Unsendable(str(error)) from None
        number = two_bytes(packet_id) if packet_id else b""
        size = len(topic) + len(number) + len(block) + len(body)
        start = self._start(size, packet_id > 0, message.retain and type(target) is ToTopic)
        return b"".join((start, topic, number, block, body))

    def encode_usual(
        self, waiting: deque[Numbered], ids: Iterator[int], most: int, space: int
    ) -> tuple[list[bytes], list[tuple[int, Numbered]]]:
        """The fast path: remove and encode the leading events of `waiting` that are usual.

        A usual event is for a topic, at QoS 1, with no ttl and on version 5 no other extras. Its
        packet is what `encode` gives, in a third of the time, and stays valid however long it
        waits. Encoding stops at `most` packets, or once they have used up `space` bytes.
        """
        packets, events = [], []
        v5, is_usual = self._v5, _properties.is_usual
        start_of, format_of = self._start, self._format
        for event in islice(waiting, most):
            message = (outgoing := event[1]).message
            body, id_ = message.body, message.id or ""
            if type(outgoing.target) is not ToTopic or not message.persist or space <= 0:
                break
            if not (is_usual(message) if v5 else message.expires is None):
                break
            try:
                form, size = format_of(message.topic, message.content_type)
                start = start_of(size := size + len(body), True, message.retain)
            except (Unsendable, BusError):
                break  # `encode` says why.
            number = two_bytes(packet_id := next(ids))
            if v5:
                packets.append(form % (start, number, id_.encode(), message.time, body))
            else:
                packets.append(form % (start, number, body))
            events.append((packet_id, event))
            space -= size
        for _ in packets:
            waiting.popleft()
        return packets, events

    def _make_format(self, topic: str, content_type: str | None) -> tuple[bytes, int]:
        """A `%` format for this topic's usual packets, and their length without a body."""
        name = _event_topic(topic)
        block = _properties.usual_format(content_type) if self._v5 else b""
        size = len(name) + 2 + (len(block % (bytes(32), 1e9)) if block else 0)
        return b"%b" + name.replace(b"%", b"%%") + b"%b" + block + b"%b", size

    def _make_start(self, size: int, acked: bool, retain: bool) -> bytes:
        """A PUBLISH's fixed header. Raises `Unsendable` if the broker takes no such packet."""
        label, connack = self._label, self._connack
        first = _packets.PUBLISH | _packets.QOS_1 * acked | _packets.RETAIN * retain
        start = first.to_bytes() + _packets.varint(size)
        if (whole := len(start) + size) > (largest := connack.largest_packet):
            text = f"The event takes {whole} bytes, and {label} accepts packets of up to {largest}."
            raise Unsendable(text, "too_large")
        if retain and not connack.retains:
            raise Unsendable(f"{label} keeps no retained events. Publish without retain.")
        if acked and not connack.qos:
            raise Unsendable(f"{label} offers only QoS 0. Publish with persist=False.")
        return start

    def _addressed(self, outgoing: Outgoing) -> tuple[bytes, bytes, bytes] | None:
        """The topic field, property block and payload of a reply, or of an event for a queue."""
        target, message, v5 = outgoing.target, outgoing.message, self._v5
        if isinstance(target, ToReply):
            block = _properties.write(message, message.topic) if v5 else b""
            return _reply_topic(target.address, self._private), block, message.body
        if not isinstance(target, ToQueue | ToDead):
            raise Unsendable("MQTT has no exchanges. Publish to a topic.")
        spec = target.queue._replace(dead=isinstance(target, ToDead))
        if (topic := self._topic_of(spec)) is None:
            return None
        if spec.kind == "queue" and not spec.dead:
            bare = message.topic == spec.name and message.headers is EMPTY and not message.attempt
            if v5 or bare:
                block = _properties.write(message, spec.name) if v5 else b""
                return counted(topic.encode()), block, message.body
        return counted((topic + _topology.WRAPPED).encode()), b"\0" * v5, _properties.wrap(message)


@lru_cache(maxsize=4096)
def _event_topic(topic: str) -> bytes:
    if not topic:
        raise Unsendable("MQTT has no empty topic.")
    return counted(slashed(topic).encode())


def _reply_topic(address: str, private: PrivateTopics) -> bytes:
    """Check and encode a reply_to: another client chose it, and brokers hang up over a bad one."""
    reserved = private.split(address) or _topology.is_shared(address)
    allowed = not reserved or address.startswith((private.replies, _topology.DEFAULT.replies))
    fit = "+" not in address and "#" not in address and not UNFIT.search(address)
    if allowed and fit and 0 < len(address.encode()) <= _packets.LARGEST_FIELD:
        return counted(address.encode())
    raise Unsendable(f"The reply_to {address[:100]!r} is no topic for a reply.")


class MqttDecoder:
    """Decodes the deliveries of one subscription, and drops any that it did not ask for."""

    def __init__(
        self,
        spec: QueueSpec,
        private: PrivateTopics = _topology.DEFAULT,
        *,
        v5: bool,
        max_size: int,
    ) -> None:
        self._spec = spec
        self._private = private
        self.v5 = v5
        self._max_size = max_size
        self._filters = _topology.cover(binding.key for binding in spec.bindings)
        self._wild = [text for text in self._filters if text.startswith(("#", "+"))]
        self._patterns: Trie[bool] = Trie()
        for binding in spec.bindings:
            self._patterns.add(binding.key, True)
        self._route = lru_cache(maxsize=4096)(self._find_route)

    def decode(
        self, first: int, body: bytes, raw_topic: bytes, at: int
    ) -> tuple[Message | None, DeadLetterCause | None]:
        """Return the message, or None if it is not wanted; and what is wrong with it, if any."""
        route = self._route if len(raw_topic) < 512 else self._find_route
        topic, form = route(raw_topic)
        if form == "unwanted":
            return None, None
        persist = bool(first & 6)
        try:
            if form == "wrapped":
                message = _properties.unwrap(body, payload_at(body, at, self.v5))
            elif self.v5:
                message = _properties.read(topic, body, at, persist)
                if message.topic is not topic and form == "event":
                    message = message._replace(topic=topic)  # The one that the broker authorised.
            else:
                message = Message(topic, body[at:], persist=persist)
        except MalformedPacket as error:
            cause = DeadLetterCause("undecodable", f"The event cannot be read: {error}.")
            with suppress(MalformedPacket):
                at = payload_at(body, at, self.v5)
            return Message(topic, body[at:], persist=persist), cause
        if first & _packets.CLIPPED:
            text = f"The event is over max_size, {self._max_size} bytes, so its body was dropped."
            return message._replace(body=b""), DeadLetterCause("undecodable", text)
        return message, None

    def _find_route(self, raw: bytes) -> tuple[str, _Form]:
        spec, text = self._spec, raw.decode(errors="replace")
        if spec.kind == "replies":
            return "", "direct"
        if private := self._private.split(text):
            of_queue, words = private
            if not self._is_for_us(of_queue, words) or _topology.is_end_marker(text):
                return "", "unwanted"
            wrapped = len(words) > 1 and text.endswith(_topology.WRAPPED)
            return spec.name, "wrapped" if wrapped else "direct"
        topic = from_slashed(text)
        # Filters can be wider than their patterns, so drop what passes a filter but no pattern.
        # What passes no filter came by an earlier pattern, and the subscription decides on it.
        widened = any(_topology.overlap(text, wide) for wide in self._filters)
        if not widened and any(_topology.overlap(f"_{text}", wide) for wide in self._wild):
            return "", "unwanted"  # NATS and RabbitMQ let a wildcard match a first word with a `$`.
        return topic, "unwanted" if widened and not self._patterns.match(topic) else "event"

    def _is_for_us(self, of_queue: bool, words: list[str]) -> bool:
        """Whether a private topic is ours. A wildcard can bring other groups' private topics."""
        spec = self._spec
        if not spec.dedicated or words[0] != _topology.word(spec.name):
            return False
        if of_queue:
            return not spec.dead
        return words[2:3] == ["in"] and (words[1] == "dead") == spec.dead

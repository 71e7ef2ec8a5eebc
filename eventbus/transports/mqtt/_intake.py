"""Between a session and its flow: which deliveries go on, and when their acks may go out.

Neither class has a thread or a socket.
"""

from __future__ import annotations

import enum
from collections import deque
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from actors.values import Delivery, Flaw, Message
from eventbus._topics import Trie, from_slashed
from eventbus.transports.mqtt import _filters, _names, _properties
from eventbus.transports.mqtt._dead import is_end
from eventbus.transports.mqtt._packets import (
    CLIPPED,
    DUP,
    PUBACK,
    RETAIN,
    Malformed,
    block_at,
    puback,
    read_publish,
)

if TYPE_CHECKING:
    from actors.messages import Acks
    from actors.ports import Flow
    from actors.values import Source
    from eventbus.transports.mqtt._packets import Packet

MOST_HELD = 32 * 1024 * 1024
"""How many bytes may wait beyond the window. Then QoS 0 is dropped, or reading stops."""
_OVERHEAD = 160
_new = tuple.__new__
_BARE = [Message("", b"", persist=persist)[2:] for persist in (False, True)]
"""The fields after the body, where there are no properties."""

_Read: TypeAlias = tuple[Message | None, Flaw | None]


class _Form(enum.Enum):
    EVENT = enum.auto()
    COPY = enum.auto()
    """On a private topic, so it may name its own."""
    WRAPPED = enum.auto()
    UNWANTED = enum.auto()


class Reader:
    """Turns a source's packets into messages."""

    def __init__(self, source: Source, *, v5: bool, max_size: int) -> None:
        self._source = source
        self._v5 = v5
        self._max_size = max_size
        self._filters = _filters.cover(binding.key for binding in source.bindings)
        self._patterns: Trie[bool] = Trie()
        for binding in source.bindings:
            self._patterns.add(binding.key, True)
        self._route = lru_cache(maxsize=4096)(self._find_route)

    def read(self, first: int, body: bytes, raw_topic: bytes, at: int) -> _Read:
        """The message, or None if the source does not want it; and what is wrong with it."""
        route = self._route if len(raw_topic) < 512 else self._find_route
        topic, form = route(raw_topic)
        if form is _Form.UNWANTED:
            return None, None
        persist = bool(first & 6)
        try:
            if form is _Form.WRAPPED:
                message = _properties.unwrap(body, block_at(body, at)[1] if self._v5 else at)
            elif self._v5:
                message = _properties.read(topic, body, at, persist)
                if message[0] is not topic and form is _Form.EVENT:
                    message = message._replace(topic=topic)  # The one that the broker authorised.
            else:
                message = _new(Message, (topic, body[at:]) + _BARE[persist])
        except Malformed as error:
            flaw = Flaw("undecodable", f"The event cannot be read: {error}.")
            return Message(topic, self._payload(body, at), persist=persist), flaw
        if first & CLIPPED:
            text = f"The event is over max_size, {self._max_size} bytes, so its body was dropped."
            return message._replace(body=b""), Flaw("undecodable", text)
        return message, None

    def _payload(self, body: bytes, at: int) -> bytes:
        try:
            return body[block_at(body, at)[1] if self._v5 else at :]
        except Malformed:
            return body[at:]

    def _find_route(self, raw: bytes) -> tuple[str, _Form]:
        source, text = self._source, raw.decode(errors="replace")
        if source.kind == "replies":
            return "", _Form.COPY
        if text.startswith((_names.PRIVATE, _names.QUEUES)):
            if not self._is_for_us(text):
                return "", _Form.UNWANTED
            wrapped = text.count("/") > 1 and text.endswith(_names.WRAPPED)
            return source.name, _Form.WRAPPED if wrapped else _Form.COPY
        topic = from_slashed(text)
        # What passes no filter came by an earlier pattern, and is the subscription's to judge.
        widened = any(_filters.overlap(text, wide) for wide in self._filters)
        return topic, _Form.UNWANTED if widened and not self._patterns.match(topic) else _Form.EVENT

    def _is_for_us(self, private_topic: str) -> bool:
        """A wildcard also reaches the topics of queues, and on RabbitMQ all private ones."""
        source, words = self._source, private_topic.split("/")
        if not source.dedicated or words[1] != _names.word(source.name) or is_end(private_topic):
            return False
        if private_topic.startswith(_names.QUEUES):
            return not source.dead
        return words[3:4] == ["in"] and (words[2] == "dead") == source.dead


class Intake:
    """Holds what is beyond the flow's window, and acks in the order of arrival."""

    def __init__(self, reader: Reader, *, retained: bool, replayed: bool) -> None:
        """`replayed` says that the retained events which this connect brings were seen before."""
        self.window = 0
        self.held: deque[Packet] = deque()
        self._held_bytes = 0
        self._may_shed = False
        self._reader = reader
        self._unwanted_flags: tuple[int, ...] = (RETAIN,) if replayed else ()
        if not retained:
            self._unwanted_flags = (RETAIN, RETAIN | DUP)
        self._tag = 0
        self._through = 0
        self._settled_early: set[int] = set()
        self._unacked: deque[tuple[int, int]] = deque()
        """A tag and a packet id. One that was not wanted has the tag of the one before it."""

    @property
    def is_full(self) -> bool:
        """Whether no more should be read."""
        return self._held_bytes > MOST_HELD

    def hold(self, packets: list[Packet]) -> None:
        """Keep what was read for `release`."""
        self.held.extend(packets)
        self._may_shed = self._may_shed or not all(first & 6 for first, _ in packets)
        self._held_bytes += sum([len(body) for _, body in packets]) + _OVERHEAD * len(packets)

    def shed(self) -> int:
        """Make room by dropping the oldest QoS 0 events, which no window holds back."""
        held, kept, dropped = self.held, [], 0
        while self._may_shed and held and self._held_bytes > MOST_HELD * 0.9:
            packet = held.popleft()
            if packet[0] & 6:
                kept.append(packet)
            else:
                self._held_bytes -= len(packet[1]) + _OVERHEAD
                dropped += 1
        self._may_shed &= bool(held)
        held.extendleft(reversed(kept))
        return dropped

    def release(self, flow: Flow) -> list[Delivery]:
        """The deliveries that fit in the window. Raises `Malformed`."""
        held, read, unacked, unwanted = (
            self.held,
            self._reader.read,
            self._unacked,
            self._unwanted_flags,
        )
        tag, last = self._tag, self._through + len(self._settled_early) + self.window
        deliveries, freed = [], 0
        while held and tag < last:
            first, body = held.popleft()
            freed += len(body) + _OVERHEAD
            if first == PUBACK:
                continue
            topic, packet_id, at = read_publish(first, body)
            if first & (RETAIN | DUP) not in unwanted:
                message, flaw = read(first, body, topic, at)
                if message is not None:
                    tag += 1
                    again, retained = first & DUP > 0, first & RETAIN > 0
                    deliveries.append(_new(Delivery, (flow, tag, message, again, retained, flaw)))
            if packet_id:
                unacked.append((tag, packet_id))
        self._tag = tag
        self._held_bytes -= freed
        return deliveries

    def settle(self, acks: Acks) -> None:
        """A tag settled behind an open one frees its place in the window, but its ack waits."""
        early = self._settled_early
        early.update(acks.singles, acks.rejects)
        self._through = max(self._through, acks.through)
        if early:
            while self._through + 1 in early:
                self._through += 1
            if acks.through or min(early) <= self._through:
                self._settled_early = {tag for tag in early if tag > self._through}

    def due_acks(self) -> bytes:
        """The PUBACKs that may go out now."""
        unacked, through, acks = self._unacked, self._through, []
        while unacked and unacked[0][0] <= through:
            acks.append(puback(unacked.popleft()[1]))
        return b"".join(acks)

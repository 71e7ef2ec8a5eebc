"""The driver that consumes a queue whose patterns change.

Each pattern has its own filter, so nothing wider is asked of the broker. Where filters overlap, a
broker may send one copy or one for each, so every delivery names the patterns that it is for.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from actors.messages import ChannelHandle
from actors.model import DeadLetterCause, Delivery, MatchedDelivery, Message, QueueSpec
from actors.ports import DriverListener, Wait
from eventbus._topics import matches
from eventbus.transports.mqtt import _packets, _topology
from eventbus.transports.mqtt._codec import MqttDecoder
from eventbus.transports.mqtt._consumer import ConsumingDriver, ReceiveWindow
from eventbus.transports.mqtt._paho import ALWAYS, NEVER, Filter, reason_name
from eventbus.transports.mqtt._state import MqttState


class _Subscribed(NamedTuple):
    """How one pattern is subscribed to. Patterns that need the same filter share its identifier."""

    filter: str
    identifier: int
    retained: set[str] | None
    """The topics whose retained event the pattern has had. None if all came before a reconnect."""


class _MatchingWindow(ReceiveWindow):
    """Gives each delivery its patterns, and drops a packet that is for none."""

    def __init__(self, decoder: MqttDecoder, patterns: dict[str, _Subscribed]) -> None:
        super().__init__(decoder, retained=True, replayed=False)
        self._patterns = patterns
        self._matched: list[tuple[str, ...]] = []
        self._decode = self._match

    def release(self, handle: ChannelHandle) -> list[Delivery]:
        self._matched.clear()
        pairs = zip(super().release(handle), self._matched, strict=True)
        return [MatchedDelivery.of(delivery, patterns) for delivery, patterns in pairs]

    def _match(
        self, first: int, body: bytes, raw_topic: bytes, at: int
    ) -> tuple[Message | None, DeadLetterCause | None]:
        message, cause = self._decoder.decode(first, body, raw_topic, at)
        if message is None:
            return None, None
        named = set(_identifiers(body, at)) if self._decoder.v5 else ()
        patterns = [
            pattern
            for pattern, its in self._patterns.items()
            if (not named or its.identifier in named) and matches(pattern, message.topic)
        ]
        if first & _packets.RETAIN:
            patterns = self._claim_retained(patterns, message.topic)
        if not patterns:
            return None, None
        self._matched.append(tuple(patterns))
        return message, cause

    def _claim_retained(self, patterns: list[str], topic: str) -> list[str]:
        """Give a retained event to the newest of these patterns that has not had it.

        Each SUBSCRIBE brings its own copy, so one copy is never for several patterns.
        """
        for pattern in reversed(patterns):
            if (had := self._patterns[pattern].retained) is not None and topic not in had:
                had.add(topic)
                return [pattern]
        return []


class RebindingDriver(ConsumingDriver):
    """Connects with no filter, then subscribes and unsubscribes as its channel asks."""

    def __init__(
        self, state: MqttState, listener: DriverListener, spec: QueueSpec, connection_name: str
    ) -> None:
        super().__init__(state, listener, spec, connection_name)
        self._patterns: dict[str, _Subscribed] = {}
        self._numbers = itertools.count(1)
        self._asked: tuple[int, str] | None = None
        """The packet id of the SUBSCRIBE that has no answer yet, and its pattern."""

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        if handle != self._handle:
            return
        if not wanted:
            self._remove(pattern)
            handle.bound()
            return
        client, (text,) = self._client, _topology.cover([pattern])
        number = self._identifier_of(text) or next(self._numbers)
        seen = self._state.was_opened(self._state_key(pattern), self._spec)
        self._patterns[pattern] = _Subscribed(text, number, None if seen else set())
        asked = Filter(text, retained=NEVER if seen else ALWAYS)
        identifier = number if client.connack.identifies else None
        self._asked = client.protocol.subscribe([asked], identifier), pattern

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        for pattern in list(self._patterns) if handle == self._handle else ():
            self._remove(pattern)
        super().close(handle, last_tag)

    def _make_window(self, decoder: MqttDecoder, replayed: bool) -> ReceiveWindow:
        return _MatchingWindow(decoder, self._patterns)

    def _turn(self) -> Wait:
        wait, answers = super()._turn(), self._client.protocol.answers
        if self._handle is not None and self._asked is not None and self._asked[0] in answers:
            (packet_id, pattern), self._asked = self._asked, None
            if (code := max(answers.pop(packet_id), default=0)) < _packets.FIRST_FAILURE:
                self._state.set_opened(self._state_key(pattern), self._spec)
                self._handle.bound()
            else:
                del self._patterns[pattern]
                self._handle.bound(reason_name(code))
        answers.clear()  # Nothing waits for an UNSUBACK, and its packet id will be used again.
        return wait

    def _remove(self, pattern: str) -> None:
        text = self._patterns.pop(pattern).filter
        self._state.set_opened(self._state_key(pattern), None)
        if not self._identifier_of(text):
            self._client.unsubscribe([text], wait=False)

    def _identifier_of(self, text: str) -> int | None:
        return next((its.identifier for its in self._patterns.values() if its.filter == text), None)

    def _state_key(self, pattern: str) -> str:
        return f"{self._connection_name} {pattern}"


def _identifiers(body: bytes, at: int) -> Iterator[int]:
    """The subscription identifiers of a version 5 PUBLISH. A malformed packet has none."""
    with suppress(_packets.MalformedPacket):
        known, _ = _packets.read_properties(body, *_packets.block_at(body, at))
        numbers, at = known.get(_packets.SUBSCRIPTION_ID, b""), 0
        while at < len(numbers):
            number, at = _packets.read_varint(numbers, at)
            yield number

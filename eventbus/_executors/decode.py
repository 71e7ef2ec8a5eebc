"""Turns deliveries into events, decoded to the type that the handler's annotation asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import msgspec

from actors import headers as reserved
from actors.cloudevents import VERSION_HEADERS
from actors.model import EMPTY, NOWHERE, Caught, DeadLetterCause, Delivery, Message
from actors.supervision._clock import monotonic
from eventbus._codecs import Format, Reader
from eventbus._codecs._media import known_charset
from eventbus._event import DeadLetter, Event, Settler
from eventbus._executors.tracebacks import formatted
from eventbus._topics import matches, spelled

_CACHED = 4096
_PLAIN = frozenset(("", "identity", "binary", "utf-8", "utf8", "ascii", "us-ascii", "7bit", "8bit"))
_AMQP_SECTIONS = (b"\x00\x53\x76", b"\x00\x53\x77")
"""The first bytes of a map or a list from an AMQP 1.0 client, over any protocol."""
_DESCRIBE_BODY = VERSION_HEADERS | {"compression"}
"""The headers that change how a message is read."""


class Pattern(NamedTuple):
    """A subscription's pattern, and how it was spelled."""

    dotted: str
    slash: bool
    text: str = ""
    """The pattern as it was given, with the name of any connector."""


class Decoding(NamedTuple):
    """How a subscription reads its events."""

    patterns: tuple[Pattern, ...] = ()
    """An event that matches none of these is a dead letter. With no patterns, any topic will do."""
    forced: Format | None = None
    known: tuple[Format, ...] = ()
    assumed: Format | None = None
    """The format of events with no content type, on a protocol that cannot carry one."""
    data_type: object | None = None
    lenient: bool = False
    """Whether data that cannot be decoded is given as bytes, as it is for dead letters."""
    queues: frozenset[str] = frozenset()
    """The names of the subscription's queues. An event sent straight to one has it as its topic."""


class EventDecoder:
    """Makes the events of one subscription from its deliveries. Thread-safe."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        self.subscription: str | None = None
        forced, known, data_type = decoding.forced, decoding.known, decoding.data_type
        self._reader = Reader(forced, known, data_type)
        assumed = None if forced else decoding.assumed
        self._bare = Reader(assumed, known, data_type) if assumed else self._reader
        self._topics: dict[str, str] = {}
        self._decoders: dict[str | None, Callable[[Any], Any]] = {}
        """The cached decoder of each content type that is never an envelope."""
        self._untyped = self._bare.decoder(None)

    def name(self, subscription: str) -> None:
        """Set the subscription name that the decoded events carry."""
        self.subscription = subscription

    def event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        """Decode a delivery. Returns the event, why it is a dead letter, or None if it expired."""
        message = delivery.message
        if message.headers is EMPTY and message.expires is None and not message.content_encoding:
            topic = self._topics.get(message.topic)
            decode = self._decoders.get(message.content_type)
            if decode is None and message.content_type is None:  # As on MQTT 3.1.1.
                decode = None if self._bare.wraps(None, message.body) else self._untyped
            if topic is not None and decode is not None:
                try:
                    data = decode(message.body)
                    return Event(topic, data, delivery, serial, by, self.subscription)
                except Exception as error:
                    return self._recovered(topic, delivery, serial, by, decode, error)
        return self._any_event(serial, delivery, by)

    def detached(self, message: Message, *, has_topic: bool = False) -> Event[Any]:
        """Decode a message that is not being delivered. The decoding must be `lenient`.

        Without `has_topic`, the message's topic may really be a queue's name or an exchange's key.
        """
        event = self.event(0, Delivery(NOWHERE, 0, message._replace(expires=None)), None)
        assert isinstance(event, Event)
        if has_topic:
            return msgspec.structs.replace(event, topic=spelled(message.topic, slash=False))
        return event

    def dead_letter(self, group: str, message: Message, *, has_topic: bool) -> DeadLetter:
        """Decode a message that `as_dead` has made. The conditions of `detached` apply."""
        event = self.detached(reserved.replayed(message), has_topic=has_topic)
        reason, error = reserved.reason_of(message), reserved.error_of(message)
        attempts = reserved.count(message.headers.get(reserved.DEAD_ATTEMPTS))
        time, traceback = reserved.time_of(message), reserved.traceback_of(message)
        return DeadLetter(event, group, reason, error, attempts, time, traceback)

    def opened(self, message: Message) -> Message:
        """Unwrap a message if it is a CloudEvent. Any exception means that it is undecodable."""
        return self._reader_for(message).opened(message)

    def _reader_for(self, message: Message) -> Reader:
        return self._reader if message.content_type else self._bare

    def _any_event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        message = delivery.message
        if message.expires is not None and message.expires < monotonic():
            return None
        topic = self._topics.get(message.topic) or self._shown_topic(message.topic)
        if topic is None:
            return DeadLetterCause(
                "unmatched", f"{message.topic!r} matches none of the group's patterns."
            )
        decode = self._decoders.get(message.content_type)
        try:
            if (message.content_encoding and message.content_encoding.lower() not in _PLAIN) or (
                message.headers is not EMPTY and not _DESCRIBE_BODY.isdisjoint(message.headers)
            ):
                opened, decode = self._described(message)
            elif decode is None:
                opened = self.opened(message)
                decode = self._decoder(opened.content_type, remember=opened is message)
            else:
                opened = message
        except Exception as error:
            return self._undecodable(topic, delivery, serial, by, error)
        if opened is not message:
            delivery = delivery._replace(message=opened, envelope=message)
        try:
            return Event(topic, decode(opened.body), delivery, serial, by, self.subscription)
        except Exception as error:
            return self._recovered(topic, delivery, serial, by, decode, error)

    def _described(self, message: Message) -> tuple[Message, Callable[[Any], Any]]:
        """Unwrap a message whose encoding or headers describe its body, and choose its decoder."""
        reader, content_type = self._reader_for(message), message.content_type
        if claim := _compression(message):
            if not reader.passes_on(content_type):
                raise ValueError(
                    f"The body claims to be compressed ({claim}), and is not inflated. To inflate "
                    "it yourself, annotate the handler with Event[bytes], or give codec= a Codec."
                )
            return message, reader.decoder(content_type)
        # Spring names the charset in the content encoding. One in the content type comes first.
        encoding = (message.content_encoding or "").strip().lower()
        charset = "" if encoding in _PLAIN else f"; charset={encoding}"
        labelled = message._replace(content_type=f"{content_type or ''}{charset}" or None)
        opened = reader.opened(labelled)
        if opened.content_type != labelled.content_type:
            return opened, self._decoder(opened.content_type, remember=False)
        return opened._replace(content_type=content_type), reader.decoder(opened.content_type)

    def _recovered(
        self,
        topic: str,
        delivery: Delivery,
        serial: int,
        by: Settler | None,
        decode: Callable[[Any], Any],
        error: Exception,
    ) -> Event[Any] | DeadLetterCause:
        body = delivery.message.body
        try:
            if self.decoding.data_type and type(body) is bytes and body.startswith(_AMQP_SECTIONS):
                from eventbus.transports._amqp1_values import body_value

                data = self._reader.convert(body_value(body))
            else:
                data = self._reader.recover(decode, body, error)
        except Exception as last:
            return self._undecodable(topic, delivery, serial, by, last)
        return Event(topic, data, delivery, serial, by, self.subscription)

    def _undecodable(
        self, topic: str, delivery: Delivery, serial: int, by: Settler | None, error: Exception
    ) -> Event[Any] | DeadLetterCause:
        if self.decoding.lenient:
            return Event(topic, delivery.message.body, delivery, serial, by, self.subscription)
        name = type(error).__name__
        text = " - ".join((f"{name}: {error}", *getattr(error, "__notes__", ())))
        caught = Caught(error, Context())
        return DeadLetterCause("undecodable", text, name, caught, formatted(error))

    def _decoder(self, content_type: str | None, *, remember: bool) -> Callable[[Any], Any]:
        if not content_type or not content_type.strip():
            return self._untyped
        decode = self._reader.decoder(content_type)
        if remember and len(self._decoders) < _CACHED:
            self._decoders[content_type] = decode
        return decode

    def _reads(self, dotted: str) -> bool:
        return any(matches(pattern.dotted, dotted) for pattern in self.decoding.patterns)

    def _shown_topic(self, dotted: str) -> str | None:
        patterns = self.decoding.patterns or (Pattern("#", slash=False),)
        pattern = next((p for p in patterns if matches(p.dotted, dotted)), None)
        if pattern is None:
            return None
        if len(self._topics) >= _CACHED:
            self._topics.clear()
        # A queue's name or an exchange's key is shown as it is, unlike a topic sent on to a queue.
        queues = self.decoding.queues
        as_is = "/" in dotted and (dotted in queues if queues else not self.decoding.patterns)
        topic = self._topics[dotted] = dotted if as_is else spelled(dotted, pattern.slash)
        return topic


class TopicDecoder(EventDecoder):
    """Decodes each event for every handler that matches it, to the type for its topic.

    Each handler has a list of decoders, and the first that matches the topic is used. All decoding
    is done before any handler runs. A handler that wants the same type as the first handler costs
    no decoding.
    """

    def __init__(self, decoding: Decoding, handlers: Sequence[Sequence[EventDecoder]]) -> None:
        super().__init__(decoding)
        self._handlers = handlers
        self._matching: dict[str, tuple[EventDecoder, list[EventDecoder]]] = {}

    def name(self, subscription: str) -> None:
        for decoders in self._handlers:
            for decoder in decoders:
                decoder.name(subscription)

    def event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        topic = delivery.message.topic
        first, others = self._matching.get(topic) or self._match(topic)
        event = first.event(serial, delivery, by)
        if not others or not isinstance(event, Event):
            return event
        readings: list[tuple[str] | tuple[str, Any]] = []
        for decoder in others:
            if decoder.decoding.data_type == first.decoding.data_type:
                readings.append((decoder._shown_topic(topic) or topic,))
            elif isinstance(other := decoder.event(serial, delivery, by), Event):
                readings.append((other.topic, other.data))
            else:
                return other
        return msgspec.structs.replace(event, _readings=tuple(readings))

    def _match(self, topic: str) -> tuple[EventDecoder, list[EventDecoder]]:
        each = (next((d for d in one if d._reads(topic)), None) for one in self._handlers)
        # Any decoder says of an event that nobody matches that it is `unmatched`.
        first, *others = list(filter(None, each)) or self._handlers[0][:1]
        if len(self._matching) >= _CACHED:
            self._matching.clear()
        self._matching[topic] = first, others
        return first, others


def _compression(message: Message) -> str | None:
    encoding = message.content_encoding or ""
    if encoding.strip().lower() not in _PLAIN and not known_charset(encoding):
        return repr(encoding[:40])
    claim = None if message.headers is EMPTY else message.headers.get("compression")
    # This is how kombu says so.
    return repr(claim[:40]) if isinstance(claim, str) and claim.startswith("application/") else None

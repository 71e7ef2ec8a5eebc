"""Turns deliveries into events, on the worker's thread."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from actors.ports import NOWHERE
from actors.values import EMPTY, DeadLetterCause, Delivery, Message
from eventbus._codecs import BYTES, Format, Reader
from eventbus._event import Event
from eventbus._topics import matches, spelled

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from eventbus._event import Settler

_CACHED = 4096
_PLAIN = frozenset(("", "identity", "binary", "utf-8", "utf8", "ascii", "us-ascii", "7bit", "8bit"))


class Pattern(NamedTuple):
    """A subscription's pattern, and how it was spelled."""

    dotted: str
    slash: bool


class Decoding(NamedTuple):
    """How a subscription reads its events."""

    patterns: tuple[Pattern, ...] = ()
    """An event that matches none is a dead letter. With none, any topic will do."""
    forced: Format | None = None
    known: tuple[Format, ...] = ()
    assumed: Format | None = None
    """For events with no content type, on a protocol that cannot carry one."""
    data_type: object | None = None
    lenient: bool = False
    """For dead letters: what cannot be decoded is given as bytes."""
    queues: frozenset[str] = frozenset()
    """The queues that it reads. What is sent straight to one has that name for its topic."""


class EventDecoder:
    """Safe from any thread."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        forced, known, data_type = decoding.forced, decoding.known, decoding.data_type
        self._reader = Reader(forced, known, data_type)
        self._bare = Reader(forced or decoding.assumed, known, data_type)
        self._raw = forced is not None and forced.content_type == BYTES
        self._topics: dict[str, str] = {}
        self._decoders: dict[str | None, Callable[[Any], Any]] = {}
        """For the content types that never are an envelope."""
        self._untyped = self._bare.decoder(None)

    def event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        """The event, or why there is none. None if its ttl has run out."""
        message = delivery.message
        if message.headers is EMPTY and message.expires is None and not message.content_encoding:
            topic = self._topics.get(message.topic)
            decode = self._decoders.get(message.content_type)
            if topic is not None and decode is not None:
                try:
                    return Event(topic, decode(message.body), delivery, serial, by)
                except Exception as error:
                    return self._undecodable(topic, delivery, serial, by, error)
        return self._any_event(serial, delivery, by)

    def detached(self, message: Message, *, has_topic: bool = False) -> Event[Any]:
        """The event in a message that is not being delivered. For a lenient intake.

        Unless it surely `has_topic`, what stands there may be a queue's name or an exchange's key.
        """
        event = self.event(0, Delivery(NOWHERE, 0, message._replace(expires=None)), None)
        assert isinstance(event, Event)
        if has_topic:
            return msgspec.structs.replace(event, topic=spelled(message.topic, slash=False))
        return event

    def identify(self, message: Message) -> Hashable | None:
        """What all copies of an event have in common."""
        if message.id is None:
            try:
                message = self.opened(message)
            except Exception:
                return None
        return None if message.id is None else (message.id, message.topic)

    def opened(self, message: Message) -> Message:
        """The message inside, if this one is an envelope. Any exception means undecodable."""
        reader = self._reader if message.content_type else self._bare
        wrapped = reader.wraps(message.content_type, message.body)
        return reader.unwrap(message) if wrapped else message

    def _any_event(
        self, serial: int, delivery: Delivery, by: Settler | None
    ) -> Event[Any] | DeadLetterCause | None:
        message = delivery.message
        if message.expires is not None and message.expires < monotonic():
            return None
        topic = self._topics.get(message.topic) or self._spell(message.topic)
        if topic is None:
            return DeadLetterCause(
                "unmatched", f"{message.topic!r} matches none of the group's patterns."
            )
        try:
            if not self._raw and (claim := _compression(message)):
                raise ValueError(
                    f"The body claims to be compressed ({claim}), and is not inflated."
                )
            decode = self._decoders.get(message.content_type)
            if decode is None:
                opened = self.opened(message)
                decode = self._decoder(opened.content_type, remember=opened is message)
                if opened is not message:
                    delivery, message = delivery._replace(message=opened), opened
            return Event(topic, decode(message.body), delivery, serial, by)
        except Exception as error:
            return self._undecodable(topic, delivery, serial, by, error)

    def _undecodable(
        self, topic: str, delivery: Delivery, serial: int, by: Settler | None, error: Exception
    ) -> Event[Any] | DeadLetterCause:
        if self.decoding.lenient:
            return Event(topic, delivery.message.body, delivery, serial, by)
        return DeadLetterCause("undecodable", f"{type(error).__name__}: {error}")

    def _decoder(self, content_type: str | None, *, remember: bool) -> Callable[[Any], Any]:
        if not content_type or not content_type.strip():
            return self._untyped
        decode = self._reader.decoder(content_type)
        if remember and len(self._decoders) < _CACHED:
            self._decoders[content_type] = decode
        return decode

    def _spell(self, dotted: str) -> str | None:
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


def _compression(message: Message) -> str | None:
    encoding = message.content_encoding
    if encoding is not None and encoding.lower() not in _PLAIN:
        return repr(encoding[:40])
    claim = None if message.headers is EMPTY else message.headers.get("compression")
    # This is how kombu says so.
    return repr(claim[:40]) if isinstance(claim, str) and claim.startswith("application/") else None

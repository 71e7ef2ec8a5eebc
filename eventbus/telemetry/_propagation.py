"""Reads and writes the trace context in an event's headers, through the global propagator."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import propagate
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace import Link, SpanContext, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pyrsistent.typing import PMap

from actors.model import EMPTY, Message
from eventbus.telemetry._conventions import Attributes, Convention
from eventbus.telemetry._globals import parts_of

NO_CONTEXT = Context()
_W3C = {TraceContextTextMapPropagator}, {TraceContextTextMapPropagator, W3CBaggagePropagator}
_TRACEPARENT = re.compile("00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


def inject(context: Context | None) -> dict[str, str]:
    """A context, or the current one, as headers."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, context)
    return carrier


class _Carrier(dict[str, str]):
    """An event's headers as text, which a propagator may ask for by a name in any case."""

    def __init__(self, headers: PMap[str, Any]) -> None:
        self._folded: dict[str, str] = {}
        for name, value in headers.iteritems():
            if isinstance(value, bytes):
                value = value.decode(errors="replace")
            if isinstance(value, str):
                self[name] = self._folded[name.lower()] = value
                if name[:1].isupper():  # Some go through the names, for a prefix in lower case.
                    self.setdefault(name.lower(), value)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else self._folded.get(name.lower(), default)


def extract(headers: PMap[str, Any]) -> Context:
    """The context that came with an event."""
    if headers is EMPTY:
        return NO_CONTEXT
    try:
        return propagate.extract(_Carrier(headers), NO_CONTEXT)
    except Exception:  # Anybody may have written these headers.
        return NO_CONTEXT


def holds_only_a_span(headers: PMap[str, Any]) -> bool:
    """Whether it is certain that `extract` would find no more than the publisher's span."""
    if headers is EMPTY:
        return True
    if not _is_w3c(propagate.get_global_textmap()):
        return False
    return all(name.lower() != "baggage" for name, _ in headers.iteritems())


def publish_span_in(headers: PMap[str, Any]) -> SpanContext:
    """The publish span in headers that `holds_only_a_span` accepts.

    A plain `traceparent` is parsed here, with no propagator.
    """
    found = [one for one in headers.iteritems() if one[0].lower().startswith("trace")]
    match found:
        case [("traceparent", str(text))] if parts := _TRACEPARENT.fullmatch(text):
            flags = TraceFlags(int(parts[3], 16))
            return SpanContext(int(parts[1], 16), int(parts[2], 16), True, flags)
    return get_current_span(extract(headers)).get_span_context()


_last_propagator: tuple[object, bool] = None, False


def _is_w3c(propagator: object) -> bool:
    global _last_propagator  # noqa: PLW0603
    known, answer = _last_propagator
    if known is not propagator:
        parts = parts_of(propagator) if type(propagator) is CompositePropagator else [propagator]
        answer = set(map(type, parts)) in _W3C
        _last_propagator = propagator, answer
    return answer


class DeliverLinks(Sequence[Link]):
    """A deliver span's links, made when first read. Most samplers drop a span without reading."""

    __slots__ = ("_given", "_made")

    def __init__(
        self,
        convention: Convention,
        message: Message,
        tag: int,
        exchange: str,
        remote: Context | None,
    ) -> None:
        self._given = convention, message, tag, exchange, remote
        self._made: tuple[list[Link], Attributes, SpanContext] | None = None

    def made(self) -> tuple[list[Link], Attributes, SpanContext]:
        """The links, the message's attributes, and the context of its publish span."""
        if self._made is None:
            convention, message, tag, exchange, remote = self._given
            if remote is None:
                published = publish_span_in(message.headers)
            else:
                published = get_current_span(remote).get_span_context()
            identity = convention.identity(message, tag, exchange)
            self._made = convention.deliver_links(identity, published), identity, published
        return self._made

    def __bool__(self) -> bool:
        return True  # The SDK asks this before it samples.

    def __len__(self) -> int:
        return len(self.made()[0])

    def __iter__(self) -> Iterator[Link]:
        return iter(self.made()[0])

    def __getitem__(self, index: Any) -> Any:
        return self.made()[0][index]

"""The Tracer's port: it ends spans and makes settle spans, on the Tracer's thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opentelemetry.trace import NonRecordingSpan, SpanKind, StatusCode, set_span_in_context

from eventbus.telemetry import _conventions as conventions
from eventbus.telemetry._propagation import NO_CONTEXT

if TYPE_CHECKING:
    from collections.abc import Sequence

    from opentelemetry.trace import Span, SpanContext, Tracer

    from actors.tracer import Settlement

_MOST_SETTLED = 64
"""At two links for each message, a settle span stays within the SDK's 128."""


@dataclass(slots=True)
class DeliveryRecord:
    """All that is kept of a delivery for its settle span. It holds neither body nor span."""

    shape: conventions.Shape
    topic: str
    about: conventions.Attributes
    published: SpanContext
    own: SpanContext
    began: int
    returned: int = 0


class SpanPort:
    """The `Spans` of one tracer."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def end(self, span: Span, at: int) -> None:
        """See `Spans.end`."""
        span.end(at)

    def settle(self, settlement: Settlement, deliveries: Sequence[DeliveryRecord]) -> None:
        """See `Spans.settle`."""
        if len(deliveries) == 1:
            self._span(settlement, deliveries)
            return
        by_shape: dict[conventions.Shape, list[DeliveryRecord]] = {}
        for one in deliveries:
            by_shape.setdefault(one.shape, []).append(one)
        for alike in by_shape.values():
            for at in range(0, len(alike), _MOST_SETTLED):
                self._span(settlement, alike[at : at + _MOST_SETTLED])

    def _span(self, settlement: Settlement, deliveries: Sequence[DeliveryRecord]) -> None:
        kind, first, several = settlement.kind, deliveries[0], len(deliveries) > 1
        shape, parent = first.shape, NO_CONTEXT
        if several:
            name, attributes = shape.settle(kind, "", {})
            attributes[conventions.BATCH_COUNT] = len(deliveries)
        else:
            name, attributes = shape.settle(kind, first.topic, first.about)
            parent = set_span_in_context(NonRecordingSpan(first.own), NO_CONTEXT)
        attributes.update(conventions.settlement(kind, settlement.requeue))
        if failed := shape.is_error(kind):
            attributes[conventions.ERROR_TYPE] = kind
        links, start, end = [], settlement.start, settlement.end
        for one in deliveries:
            links += shape.settle_links(one.published, one.own, one.about, several)
            # A Subscription dates all that it decides in one turn from the start of that turn.
            start = max(start, one.returned if 0 < one.returned <= end else one.began)
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes, links, start)
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end(max(start, end))

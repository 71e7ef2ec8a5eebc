"""The span and the metrics of one publish."""

from __future__ import annotations

import contextlib
from time import monotonic, time_ns
from typing import TYPE_CHECKING

from opentelemetry.trace import INVALID_SPAN, SpanKind, StatusCode, set_span_in_context

from actors.values import Failure
from eventbus._errors import error_for
from eventbus.telemetry._conventions import ERROR_TYPE
from eventbus.telemetry._propagation import carrier_of, context_in

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from actors.plan import BrokerClient
    from actors.values import Message, Outgoing
    from eventbus.telemetry._conventions import Shape
    from eventbus.telemetry._recorder import Recorder


class Passing:
    """The `PublishObserver` and `Sending` of a handler's child process, which needs no SDK of its
    own.

    It hands its context to the parent, which makes the span.
    """

    def __init__(self) -> None:
        self.carrier: dict[str, str] = {}

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> Passing:
        """See `PublishObserver.begin`."""
        with contextlib.suppress(Exception):
            self.carrier = carrier_of(None)
        return self

    def end(self, outcome: object) -> None:
        """See `Sending.end`."""


class PublishSpan:
    """A `Sending`. It starts on the publisher's thread, under the span that is current there."""

    __slots__ = ("_began", "_recorder", "_shape", "_span", "carrier")

    def __init__(self, recorder: Recorder, shape: Shape, message: Message, relayed: bool) -> None:
        self._recorder = recorder
        self._shape = shape
        self._began = monotonic()
        self._span: Span = INVALID_SPAN
        self.carrier: dict[str, str] = {}
        if (tracer := recorder.tracer) is None:
            return
        try:
            name, attributes = shape.publish(message.topic, shape.about(message, 0))
            parent = context_in(message.headers) if relayed else None
            self._span = tracer.start_span(name, parent, SpanKind.PRODUCER, attributes)
            self.carrier = carrier_of(set_span_in_context(self._span, parent))
        except Exception:
            recorder.complain()

    def end(self, outcome: object) -> None:
        """See `Sending.end`."""
        recorder, span = self._recorder, self._span
        if isinstance(outcome, Failure):
            outcome = error_for(outcome)
        error = type(outcome).__name__ if isinstance(outcome, BaseException) else None
        try:
            if span.is_recording():
                if error is not None:
                    span.set_status(StatusCode.ERROR)
                    span.set_attribute(ERROR_TYPE, error)
                recorder.end(span, time_ns())
            if recorder.meters is not None:
                recorder.meters.published(self._shape, monotonic() - self._began, error)
        except Exception:
            recorder.complain()

"""The spans and metrics of a subscription's calls and settlements."""

from __future__ import annotations

from time import monotonic, sleep, time_ns
from typing import TYPE_CHECKING

from opentelemetry.context import attach, detach
from opentelemetry.trace import (
    INVALID_SPAN,
    SpanKind,
    StatusCode,
    get_current_span,
    set_span_in_context,
)

from actors.tracer import MOST_WAITING, Began, Settlement
from actors.values import EMPTY, Flaw
from eventbus._links import SYSTEM
from eventbus.telemetry import _sites
from eventbus.telemetry._conventions import ERROR_TYPE, attempt
from eventbus.telemetry._propagation import NO_CONTEXT, carrier_of, context_in
from eventbus.telemetry._settling import Delivered

if TYPE_CHECKING:
    from collections.abc import Sequence

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

    from actors.effects import Verdict
    from actors.lease import Job
    from actors.ports import Flow
    from actors.values import Delivery, Message
    from eventbus._handling._calls import Calls
    from eventbus.telemetry._conventions import Shape
    from eventbus.telemetry._recorder import Recorder

_MOST_SETTLED = 64
"""At two links for each message, a settle span stays within the SDK's 128."""
_FLOWS = 256
_BEHIND = 200
_TURN_EVERY = 16
_new = tuple.__new__


class Handling:
    """One delivery, while its call runs."""

    __slots__ = ("context", "delivered", "flaw", "serial", "shape", "span")

    def __init__(self, serial: int, shape: Shape) -> None:
        self.serial = serial
        self.shape = shape
        self.span: Span = INVALID_SPAN
        self.context: Context | None = None
        self.delivered: Delivered | None = None
        self.flaw: Flaw | None = None


class Deliveries:
    """An `Observer`."""

    def __init__(self, recorder: Recorder, calls: Calls) -> None:
        self.recorder = recorder
        self.running: dict[int, Handling] = {}
        self._calls = calls
        self._key = object()  # What the Tracer holds must not keep the handler alive.
        self._shapes: dict[Flow, Shape | None] = {}

    def watch(self, jobs: Sequence[Job]) -> Call | None:
        """See `Calls.watch`."""
        recorder, handlings = self.recorder, []
        for serial, delivery in jobs:
            if (shape := self._shape(delivery.flow)) is None:
                continue
            self.running[serial] = handling = Handling(serial, shape)
            handlings.append(handling)
            if recorder.tracer is not None:
                try:
                    self._start(recorder.tracer, handling, delivery)
                except Exception:
                    recorder.complain()
        return Call(self, handlings) if handlings else None

    def skipped(self, serial: int, flaw: Flaw) -> None:
        """See `Observer.skipped`."""
        if (handling := self.running.get(serial)) is not None:
            handling.flaw = flaw

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """See `Handler.settled`."""
        seconds, end = monotonic() - decided, time_ns()
        times = decided, end - int(seconds * 1e9), end
        try:
            for verdict in verdicts:
                self._settled(verdict, seconds, times)
        except Exception:
            self.recorder.complain()

    def _settled(self, verdict: Verdict, seconds: float, times: tuple[float, int, int]) -> None:
        recorder, (kind, jobs, requeue) = self.recorder, verdict
        # The ledger acks many calls at a time, which is no decision of the handler's.
        together = kind != "ack" or self._calls.options.batch is not None
        by_shape: dict[Shape, list[int]] = {}
        for serial, delivery in jobs:
            shape = self._shape(delivery.flow)
            if shape is not None and _is_settled(shape, delivery):
                by_shape.setdefault(shape, []).append(serial)
        for shape, serials in by_shape.items():
            for at in range(0, len(serials), _MOST_SETTLED) if recorder.tracer else ():
                some = tuple(serials[at : at + _MOST_SETTLED])
                recorder.trail.offer(Settlement(self._key, some, kind, requeue, together, *times))
            if recorder.meters is not None:
                for _ in range(1 if together else len(serials)):
                    recorder.meters.settled(shape, seconds, kind)

    def _start(self, tracer: Tracer, handling: Handling, delivery: Delivery) -> None:
        recorder, shape, message = self.recorder, handling.shape, self._opened(delivery.message)
        came = parent = context_in(message.headers)
        published = get_current_span(came).get_span_context()
        if published.is_valid and not recorder.settings.parent:
            # Samplers and processors may read the baggage, so only the span is taken out.
            parent = set_span_in_context(INVALID_SPAN, came) if len(came) > 1 else NO_CONTEXT
        about = shape.about(message, delivery.tag)
        name, attributes = shape.deliver(message.topic, about)
        attributes.update(attempt(message.attempt or 1, delivery.redelivered))
        links, now = shape.deliver_links(published, about), time_ns()
        handling.span = span = tracer.start_span(
            name, parent, SpanKind.CONSUMER, attributes, links, now
        )
        handling.context = set_span_in_context(span, came)
        if span.is_recording() and _is_settled(shape, delivery):
            own, trail = span.get_span_context(), recorder.trail
            handling.delivered = one = Delivered(shape, message.topic, about, published, own, now)
            deadline = monotonic() + recorder.settings.settle_timeout
            trail.offer(_new(Began, (self._key, handling.serial, deadline, one)))
            if not handling.serial % _TURN_EVERY and _BEHIND < len(trail.items) < MOST_WAITING:
                # The Tracer has more work for an event than a quick handler has, and would fall
                # behind on an even share of the GIL. This offers it a turn, and waits for nothing.
                # The offer is a system call, and one turn is enough for dozens of events.
                sleep(0)

    def _opened(self, message: Message) -> Message:
        """On MQTT 3.1.1 the id and the context are inside the envelope."""
        if message.headers is not EMPTY:
            return message
        try:
            return self._calls.intake._opened(message)
        except Exception:  # Decoding will say what is wrong with it.
            return message

    def _shape(self, flow: Flow) -> Shape | None:
        """None for the bus's own subscriptions."""
        try:
            return self._shapes[flow]
        except KeyError:
            shape = None
        if flow.link != SYSTEM and (flow.source is None or flow.source.kind != "replies"):
            site = _sites.consuming(self.recorder.core, self._calls.name, flow)
            shape = self.recorder.shape(site)
        if len(self._shapes) >= _FLOWS:
            self._shapes.clear()
        return self._shapes.setdefault(flow, shape)


class Call:
    """A `Watch`. Each event of a batch has its own span, and the first one's is current."""

    __slots__ = ("_began", "_context", "_deliveries", "_handlings", "_token")

    def __init__(self, deliveries: Deliveries, handlings: list[Handling]) -> None:
        self._deliveries = deliveries
        self._handlings = handlings
        self._context = context = handlings[0].context
        self._token = None if context is None else attach(context)
        self._began = monotonic()

    def carrier(self) -> dict[str, str]:
        """See `Watch.carrier`."""
        try:
            return {} if self._context is None else carrier_of(self._context)
        except Exception:
            self._deliveries.recorder.complain()
            return {}

    def end(self, error: BaseException | Flaw | None) -> None:
        """See `Watch.end`."""
        seconds, now, recorder = monotonic() - self._began, time_ns(), self._deliveries.recorder
        for handling in self._handlings:
            self._deliveries.running.pop(handling.serial, None)
            cause, span = handling.flaw or error, handling.span
            kind = None if cause is None else _error_type(cause)
            if handling.delivered is not None:
                handling.delivered.returned = now
            try:
                if recorder.meters is not None:
                    recorder.meters.processed(handling.shape, seconds, kind)
                if span.is_recording():
                    if cause is not None:
                        _record(span, cause, now)
                    recorder.end(span, now)
            except Exception:
                recorder.complain()
        if self._token is not None:
            detach(self._token)


def _is_settled(shape: Shape, delivery: Delivery) -> bool:
    """Nothing is acknowledged at QoS 0."""
    return delivery.message.persist or shape.site.system != "mqtt"


def _error_type(cause: BaseException | Flaw) -> str:
    if not isinstance(cause, Flaw):
        return type(cause).__name__
    name = cause.error.partition(":")[0]
    if cause.reason in ("failed", "undecodable") and name.isidentifier():
        return name
    return "Reject" if cause.reason == "rejected" else cause.reason


def _record(span: Span, cause: BaseException | Flaw, at: int) -> None:
    kind = _error_type(cause)
    span.set_status(StatusCode.ERROR)
    span.set_attribute(ERROR_TYPE, kind)
    if isinstance(cause, Flaw):
        # A decoder's words may quote the body.
        text = "The body cannot be decoded." if cause.reason == "undecodable" else cause.error
        span.add_event("exception", {"exception.type": kind, "exception.message": text}, at)
        return
    try:
        span.record_exception(cause, timestamp=at)
    except Exception:  # Its `__str__` raises.
        span.add_event("exception", {"exception.type": kind}, at)

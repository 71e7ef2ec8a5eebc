"""The spans and metrics of publishes, handler calls and settlements."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from operator import itemgetter
from time import monotonic, sleep, time_ns
from typing import TYPE_CHECKING

from opentelemetry.context import attach, detach
from opentelemetry.trace import (
    INVALID_SPAN,
    NonRecordingSpan,
    SpanKind,
    StatusCode,
    get_current_span,
    set_span_in_context,
)

from actors.model import EMPTY, DeadLetterCause
from actors.promise import Failure
from actors.tracer import BEHIND, MOST_WAITING, Began, Settlement
from eventbus._errors import error_for
from eventbus._runtime.brokers import SYSTEM
from eventbus.telemetry import _conventions
from eventbus.telemetry import _conventions as conventions
from eventbus.telemetry._conventions import (
    ATTEMPT,
    ERROR_TYPE,
    NO_CONTEXT,
    REDELIVERED,
    carrier_of,
    context_in,
)

if TYPE_CHECKING:
    from collections.abc import Sequence

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, SpanContext, Tracer

    from actors.model import Delivery, Job, Message, Origin, Outgoing
    from actors.ports import BrokerClient
    from actors.subscription.tracker import Verdict
    from eventbus._executors.invoke import HandlerInvoker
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


_CONSUMER = SpanKind.CONSUMER
_TURN_EVERY = 16
_new = tuple.__new__


class Deliveries:
    """An `SubscriptionObserver`."""

    def __init__(self, recorder: Recorder, invoker: HandlerInvoker) -> None:
        self.recorder = recorder
        self.causes: dict[int, DeadLetterCause | None] = {}
        """For each delivery that is watched now, why it never reached the handler."""
        self._invoker = invoker
        self._key = object()  # What the Tracer holds must not keep the handler alive.
        self._shapes: dict[Origin, Shape | None] = {}

    def begin(self, jobs: Sequence[Job]) -> DeliverSpan | None:
        """See `HandlerInvoker.watch`."""
        first = None
        for serial, delivery in jobs:
            if (shape := self._shapes.get(delivery.origin) or self._shape(delivery.origin)) is None:
                continue
            call = DeliverSpan(self, serial, shape)
            if (tracer := self.recorder.tracer) is not None:
                try:
                    self._start(tracer, call, delivery)
                except Exception:
                    self.recorder.complain()
            if first is None:
                first = call
            else:
                first.others.append(call)
        if first is not None:
            first.enter()
        return first

    def skipped(self, serial: int, cause: DeadLetterCause) -> None:
        """See `SubscriptionObserver.skipped`."""
        if serial in self.causes:
            self.causes[serial] = cause

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """See `Handler.settled`."""
        recorder, seconds, end = self.recorder, monotonic() - decided, time_ns()
        times = decided, end - int(seconds * 1e9), end
        try:
            for kind, jobs, requeue in verdicts:
                # The delivery tracker acks many calls at a time, which is no decision of the
                # handler's.
                together = kind != "ack" or self._invoker.options.batch is not None
                if recorder.tracer is not None:
                    serials = tuple(map(itemgetter(0), jobs))
                    recorder.buffer.offer(
                        Settlement(self._key, serials, kind, requeue, together, *times)
                    )
                if recorder.meters is not None:
                    for shape, count in self._acknowledged(jobs).items():
                        recorder.meters.settled(shape, seconds, kind, 1 if together else count)
        except Exception:
            recorder.complain()

    def _acknowledged(self, jobs: Sequence[Job]) -> dict[Shape, int]:
        counts: dict[Shape, int] = {}
        for _, delivery in jobs:
            shape = self._shape(delivery.origin)
            if shape is not None and (shape.settles_all or delivery.message.persist):
                counts[shape] = counts.get(shape, 0) + 1
        return counts

    def _start(self, tracer: Tracer, call: DeliverSpan, delivery: Delivery) -> None:
        recorder, shape, message = self.recorder, call.shape, delivery.message
        if message.headers is EMPTY:
            message = self._opened(message)
        came = parent = context_in(message.headers)
        published = get_current_span(came).get_span_context()
        if published.is_valid and not recorder.settings.parent:
            # Samplers and processors may read the baggage, so only the span is taken out.
            parent = set_span_in_context(INVALID_SPAN, came) if len(came) > 1 else NO_CONTEXT
        about = shape.about(message, delivery.tag)
        name, attributes = shape.deliver(message.topic, about)
        attributes[ATTEMPT] = message.attempt or 1
        attributes[REDELIVERED] = delivery.redelivered
        links, now = shape.deliver_links(published, about), time_ns()
        span = tracer.start_span(name, parent, _CONSUMER, attributes, links, now)
        call.context = set_span_in_context(span, came)
        if not span.is_recording():
            return
        call.span = span
        if shape.settles_all or message.persist:
            own, buffer = span.get_span_context(), recorder.buffer
            call.delivered = one = DeliveryRecord(shape, message.topic, about, published, own, now)
            deadline = monotonic() + recorder.settings.settle_timeout
            buffer.offer(_new(Began, (self._key, call.serial, deadline, one)))
            if not call.serial % _TURN_EVERY and BEHIND < len(buffer.mailbox) < MOST_WAITING:
                # The Tracer has more work for an event than a quick handler has, and would fall
                # behind on an even share of the GIL. This offers it a turn, and waits for nothing.
                # The offer is a system call, and one turn is enough for dozens of events.
                sleep(0)

    def _opened(self, message: Message) -> Message:
        """On MQTT 3.1.1 the id and the context are inside the envelope."""
        try:
            return self._invoker.decoder.opened(message)
        except Exception:  # Decoding will say what is wrong with it.
            return message

    def _shape(self, handle: Origin) -> Shape | None:
        """None for the bus's own subscriptions."""
        try:
            return self._shapes[handle]
        except KeyError:
            shape = None
        if handle.broker != SYSTEM and (handle.queue is None or handle.queue.kind != "replies"):
            site = _conventions.consuming(self.recorder.core, self._invoker.name, handle)
            shape = self.recorder.shape(site)
        self._shapes = {
            old: its
            for old, its in self._shapes.copy().items()
            if old.channel and old.channel.is_alive()
        }
        return self._shapes.setdefault(handle, shape)


class DeliverSpan:
    """A `CallObserver` on one delivery. In a batch, the first is current, and ends the `others`."""

    # fmt: off
    __slots__ = (
        "_began", "_deliveries", "_token", "context", "delivered", "others", "serial", "shape",
        "span",
    )
    # fmt: on

    def __init__(self, deliveries: Deliveries, serial: int, shape: Shape) -> None:
        self._deliveries = deliveries
        self.serial = serial
        self.shape = shape
        self.others: list[DeliverSpan] = []
        self.context: Context | None = None
        self.span: Span | None = None
        """Only one that records."""
        self.delivered: DeliveryRecord | None = None
        deliveries.causes[serial] = None

    def enter(self) -> None:
        """The handler is about to be called."""
        self._token = None if self.context is None else attach(self.context)
        self._began = monotonic()

    def carrier(self) -> dict[str, str]:
        """See `CallObserver.carrier`."""
        try:
            return {} if self.context is None else carrier_of(self.context)
        except Exception:
            self._deliveries.recorder.complain()
            return {}

    def end(self, error: BaseException | DeadLetterCause | None) -> None:
        """See `CallObserver.end`."""
        seconds, now, deliveries = monotonic() - self._began, time_ns(), self._deliveries
        recorder = deliveries.recorder
        for call in (self, *self.others):
            cause = deliveries.causes.pop(call.serial, None) or error
            if call.delivered is not None:
                call.delivered.returned = now
            try:
                if recorder.meters is not None:
                    kind = None if cause is None else _error_type(cause)
                    recorder.meters.processed(call.shape, seconds, kind)
                if call.span is not None and call.span.is_recording():
                    if cause is not None:
                        _record(call.span, cause, now)
                    recorder.end(call.span, now)
            except Exception:
                recorder.complain()
        if self._token is not None:
            detach(self._token)


def _error_type(cause: BaseException | DeadLetterCause) -> str:
    if not isinstance(cause, DeadLetterCause):
        return type(cause).__name__
    name = cause.error.partition(":")[0]
    if cause.reason in ("failed", "undecodable") and name.isidentifier():
        return name
    return "Reject" if cause.reason == "rejected" else cause.reason


def _record(span: Span, cause: BaseException | DeadLetterCause, at: int) -> None:
    kind = _error_type(cause)
    span.set_status(StatusCode.ERROR)
    span.set_attribute(ERROR_TYPE, kind)
    if isinstance(cause, DeadLetterCause):
        # A decoder's words may quote the body.
        text = "The body cannot be decoded." if cause.reason == "undecodable" else cause.error
        span.add_event("exception", {"exception.type": kind, "exception.message": text}, at)
        return
    try:
        span.record_exception(cause, timestamp=at)
    except Exception:  # Its `__str__` raises.
        span.add_event("exception", {"exception.type": kind}, at)

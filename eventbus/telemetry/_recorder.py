"""Records the spans and metrics of publishes, handler calls and settlements."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from time import sleep, time_ns
from typing import TypeAlias

from opentelemetry import metrics, trace
from opentelemetry.context import Context, attach, detach
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context

from actors.model import EMPTY, DeadLetterCause, Delivery, Job, Origin, Outgoing, Target
from actors.plan import ServiceSpec
from actors.ports import BrokerClient
from actors.promise import Failure
from actors.subscription.effects import Verdict
from actors.supervision._clock import monotonic
from actors.tracer import BEHIND, Settlement, SpanBegan, SpanEnded, TraceBuffer, Tracer, Unacked
from eventbus._errors import error_for
from eventbus._executors.invoke import HandlerInvoker
from eventbus._runtime import Core
from eventbus._runtime.brokers import SYSTEM
from eventbus._runtime.runtime import BusState
from eventbus.telemetry import Telemetry, _conventions
from eventbus.telemetry._conventions import ERROR_TYPE, Convention, DeliveryRecord
from eventbus.telemetry._histograms import Series, producers_of
from eventbus.telemetry._metrics import BusMetrics
from eventbus.telemetry._propagation import (
    NO_CONTEXT,
    DeliverLinks,
    extract,
    holds_only_a_span,
    inject,
)

log = logging.getLogger("eventbus")

_CONVENTIONS = {"links": _conventions.LinkConvention, "semconv": _conventions.SemanticConvention}
_NO_TRACER = (BusState.NEW, BusState.FORKED)
_CACHED_SITES = 1024
_SHUTDOWN = 2.0
_LAST_SPANS_TIMEOUT = 1.0
_YIELD_EVERY = 16
_MAX_SETTLED = 64
"""The most messages in one settle span. Each has two links, and the SDK allows 128."""
_SUBSCRIPTION_NUMBERS = itertools.count()

Observed: TypeAlias = tuple[int, Convention, Span, Context | None]
"""A delivery in a running call: its serial, its convention, its span and the handler's context."""


class Recorder:
    """One bus's `PublishObserver`. Thread-safe. `tracer` and `metrics` may each come later."""

    def __init__(self, settings: Telemetry, core: Core) -> None:
        self.settings = settings
        self.core = core
        self.tracer: trace.Tracer | None = None
        self.metrics: BusMetrics | None = None
        self.buffer = TraceBuffer()
        self.convention_for = _CONVENTIONS[settings.convention]
        self._conventions: dict[tuple[BrokerClient, Target], Convention] = {}
        self._failure_logged = False

    def use(
        self, tracing: trace.TracerProvider | None, metering: metrics.MeterProvider | None
    ) -> None:
        """Start using the providers that are new. Hold the runtime's lock."""
        runtime = self.core.runtime
        if self.tracer is None and tracing is not None:
            tracer = tracing.get_tracer("eventbus")
            if not isinstance(tracer, trace.NoOpTracer):
                self._new_actor = partial(Tracer, self.buffer, partial(_record_settlement, tracer))
                runtime.add_service(ServiceSpec("Tracer", _SHUTDOWN), self._new_actor)
                runtime.on_stopped.append(self._end_last_spans)
                self.tracer = tracer
        if self.metrics is None and metering is not None:
            meter = metering.get_meter("eventbus")
            if not isinstance(meter, metrics.NoOpMeter):
                self.metrics = BusMetrics(meter, runtime, self.buffer, producers_of(metering))

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> PublishSpan:
        key = broker, outgoing.target
        if (convention := self._conventions.get(key)) is None:
            if len(self._conventions) >= _CACHED_SITES:
                self._conventions.clear()
            site = _conventions.publish_site(self.core, *key)
            convention = self._conventions[key] = self.convention_for(site)
        return PublishSpan(self, convention, outgoing, relayed)

    @contextlib.contextmanager
    def inline_call(self, name: str, delivery: Delivery) -> Iterator[None]:
        """Record an inline call, under the caller's span. It ends here, as no Tracer need run."""
        convention = self.convention_for(_conventions.inline_site(self.core, name))
        span: Span = INVALID_SPAN
        message, began = delivery.message, monotonic()
        try:
            if self.tracer is not None:
                caller = trace.get_current_span().get_span_context()
                title, attributes = convention.deliver(message, 0, "")
                links = convention.deliver_links(convention.identity(message, 0, ""), caller)
                span = self.tracer.start_span(title, None, SpanKind.CONSUMER, attributes, links)
        except Exception:
            self.log_failure()
        token = None if span is INVALID_SPAN else attach(set_span_in_context(span))
        try:
            yield
        except BaseException as error:
            self._end_inline_call(convention, span, began, error)
            raise
        else:
            self._end_inline_call(convention, span, began, None)
        finally:
            if token is not None:
                detach(token)

    def subscription(self, invoker: HandlerInvoker) -> SubscriptionRecorder:
        """A new observer for the calls of one handler."""
        return SubscriptionRecorder(self, invoker)

    def end_span(self, span: Span, at: int, delivery: tuple[int, int] | None = None) -> None:
        """Have the Tracer end a span, since that is when exporters run."""
        if self.core.runtime.state in _NO_TRACER:
            span.end(at)
        else:
            self.buffer.offer(SpanEnded(id(span), at, delivery), span)

    def log_failure(self) -> None:
        """Log the first exception from a provider. None may affect an event."""
        if not self._failure_logged:
            log.exception("Telemetry failed. Further failures are not logged.")  # noqa: LOG004
        self._failure_logged = True

    def _end_inline_call(
        self, convention: Convention, span: Span, began: float, error: BaseException | None
    ) -> None:
        try:
            if self.metrics is not None:
                kind = None if error is None else _error_type(error)
                self.metrics.processed(convention, kind).add(monotonic() - began)
            if error is not None and span.is_recording():
                _record_error(span, error, time_ns())
            span.end()
        except Exception:
            self.log_failure()

    def _end_last_spans(self) -> None:
        """End the spans of publishes that a stop has failed, which come after the tree's end."""
        if len(self.buffer.mailbox):
            actor = self._new_actor()
            actor.spawn()
            actor.stop()
            actor.join(_LAST_SPANS_TIMEOUT)


class PublishSpan:
    """An `ObservedPublish`. It starts on the publisher's thread, under the span that is current."""

    __slots__ = ("_began", "_convention", "_recorder", "_span", "carrier")

    def __init__(
        self, recorder: Recorder, convention: Convention, outgoing: Outgoing, relayed: bool
    ) -> None:
        self._recorder = recorder
        self._convention = convention
        self._began = monotonic()
        self._span: Span = INVALID_SPAN
        self.carrier: dict[str, str] = {}
        if (tracer := recorder.tracer) is None:
            return
        try:
            name, attributes, _ = convention.publish(outgoing.message)
            parent = extract(outgoing.message.headers) if relayed else None
            self._span = tracer.start_span(name, parent, SpanKind.PRODUCER, attributes)
            self.carrier = inject(set_span_in_context(self._span, parent))
        except Exception:
            recorder.log_failure()

    def end(self, outcome: object) -> None:
        recorder, span = self._recorder, self._span
        if isinstance(outcome, Failure):
            outcome = error_for(outcome)
        error = type(outcome).__name__ if isinstance(outcome, BaseException) else None
        try:
            if span.is_recording():
                if error is not None:
                    span.set_status(StatusCode.ERROR)
                    span.set_attribute(ERROR_TYPE, error)
                recorder.end_span(span, time_ns())
            if recorder.metrics is not None:
                recorder.metrics.published(self._convention, error).add(monotonic() - self._began)
        except Exception:
            recorder.log_failure()


class ContextPropagator:
    """The `PublishObserver` and `ObservedPublish` of a worker process, which needs no SDK.

    It passes the current context to the parent, which makes the span.
    """

    def __init__(self) -> None:
        self.carrier: dict[str, str] = {}

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> ContextPropagator:
        with contextlib.suppress(Exception):
            self.carrier = inject(None)
        return self

    def end(self, outcome: object) -> None:
        pass

    def inline_call(self, name: str, delivery: Delivery) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class SubscriptionRecorder:
    """The `SubscriptionObserver` of one handler."""

    def __init__(self, recorder: Recorder, invoker: HandlerInvoker) -> None:
        self.recorder = recorder
        self.number = next(_SUBSCRIPTION_NUMBERS)
        self.causes: dict[int, DeadLetterCause | None] = {}
        """For each delivery of a running call, why it never reached the handler."""
        self._invoker = invoker
        self._conventions: dict[Origin, Convention | None] = {}
        self._last: tuple[Origin | None, Series | None] = None, None
        """The origin that `handled` saw last, and its durations."""

    @property
    def traces(self) -> bool:
        return self.recorder.tracer is not None

    def handled(self, origin: Origin, seconds: float) -> None:
        known, series = self._last
        try:
            if origin is not known:
                convention, metrics = self._convention(origin), self.recorder.metrics
                series = metrics.processed(convention, None) if metrics and convention else None
                self._last = origin, series
            if series is not None:
                series.add(seconds)
        except Exception:
            self.recorder.log_failure()

    def begin(self, jobs: Sequence[Job], began: float | None = None) -> CallSpans | None:
        observed: list[Observed] = []
        for serial, delivery in jobs:
            if (convention := self._convention(delivery.origin)) is None:
                continue
            self.causes[serial] = None
            one: Observed = serial, convention, INVALID_SPAN, None
            if (tracer := self.recorder.tracer) is not None:
                try:
                    one = self._start_span(tracer, serial, convention, delivery)
                except Exception:
                    self.recorder.log_failure()
            observed.append(one)
        return CallSpans(self, observed, began or monotonic()) if observed else None

    def skipped(self, serial: int, cause: DeadLetterCause) -> None:
        if serial in self.causes:
            self.causes[serial] = cause

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        recorder, seconds, end = self.recorder, monotonic() - decided, time_ns()
        times = decided, end - int(seconds * 1e9), end
        try:
            for kind, jobs, requeue in verdicts:
                # The tracker acks many calls at a time, which is no decision of the handler's.
                together = kind != "ack" or self._invoker.batch
                if recorder.tracer is not None:
                    serials = tuple(map(itemgetter(0), jobs))
                    settlement = Settlement(self.number, serials, kind, requeue, together, *times)
                    recorder.buffer.offer(settlement)
                if recorder.metrics is not None:
                    for convention, count in self._acknowledged(jobs).items():
                        points = 1 if together else count
                        recorder.metrics.settled(convention, kind).add(seconds, points)
        except Exception:
            recorder.log_failure()

    def _acknowledged(self, jobs: Sequence[Job]) -> dict[Convention, int]:
        counts: dict[Convention, int] = {}
        for origin, alike in itertools.groupby(map(itemgetter(1), jobs), attrgetter("origin")):
            if (convention := self._convention(origin)) is None:
                continue
            acked = list(alike)
            if not convention.settles_all:
                acked = [one for one in acked if one.message.persist]
            if acked:
                counts[convention] = counts.get(convention, 0) + len(acked)
        return counts

    def _start_span(
        self, tracer: trace.Tracer, serial: int, convention: Convention, delivery: Delivery
    ) -> Observed:
        settings, buffer, message = self.recorder.settings, self.recorder.buffer, delivery.message
        if message.headers is EMPTY:  # On MQTT 3.1.1 the id and the context are in the envelope.
            try:
                message = self._invoker.decoder.opened(message)
            except Exception:  # Decoding will say what is wrong with it.
                pass
        remote, parent = None, NO_CONTEXT
        if settings.parent or not holds_only_a_span(message.headers):
            remote = parent = extract(message.headers)
            if not settings.parent and trace.get_current_span(remote).get_span_context().is_valid:
                # Samplers and processors may read the baggage, so only the span is taken out.
                parent = set_span_in_context(INVALID_SPAN, remote)
        exchange, now = convention.exchange_of(delivery), time_ns()
        name, attributes = convention.deliver(message, delivery.tag, exchange)
        links = DeliverLinks(convention, message, delivery.tag, exchange, remote)
        attributes["eventbus.attempt"] = message.attempt or 1
        attributes["eventbus.redelivered"] = delivery.redelivered
        span = tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, links, now)
        if span.is_recording() and (convention.settles_all or message.persist):
            delivered, deadline = span.get_span_context(), monotonic() + settings.settle_timeout
            route, (_, identity, published) = (exchange, message.topic), links.made()
            record = DeliveryRecord(convention, *route, identity, published, delivered, now)
            sent = buffer.offer(SpanBegan(id(record), (self.number, serial), deadline), record)
            if sent and not serial % _YIELD_EVERY and len(buffer.mailbox) > BEHIND:
                # The Tracer has more work for an event than a quick handler has, and would fall
                # behind on an even share of the GIL. This offers it a turn, and waits for nothing.
                # The offer is a system call, and one turn is enough for dozens of events.
                sleep(0)
        return serial, convention, span, set_span_in_context(span, remote or NO_CONTEXT)

    def _convention(self, origin: Origin) -> Convention | None:
        """An origin's convention. None for announcements and replies, which are not recorded."""
        try:
            return self._conventions[origin]
        except KeyError:
            convention = None
        if origin.broker != SYSTEM and (origin.queue is None or origin.queue.kind != "replies"):
            site = _conventions.consume_site(self.recorder.core, self._invoker.name, origin)
            convention = self.recorder.convention_for(site)
        known = self._conventions.copy()
        live = [old for old in known if old.channel and old.channel.is_alive()]
        self._conventions = {old: known[old] for old in live}
        return self._conventions.setdefault(origin, convention)


class CallSpans:
    """A `CallObserver`, with a deliver span for each event. The first is current in the handler."""

    __slots__ = ("_began", "_context", "_observed", "_subscription", "_token")

    def __init__(
        self, subscription: SubscriptionRecorder, observed: list[Observed], began: float
    ) -> None:
        self._subscription = subscription
        self._observed = observed
        self._context = observed[0][-1]
        self._token = None if self._context is None else attach(self._context)
        self._began = began

    def carrier(self) -> dict[str, str]:
        try:
            return {} if self._context is None else inject(self._context)
        except Exception:
            self._subscription.recorder.log_failure()
            return {}

    def end(self, error: BaseException | DeadLetterCause | None, ended: float = 0.0) -> None:
        seconds, now = (ended or monotonic()) - self._began, time_ns()
        subscription = self._subscription
        recorder = subscription.recorder
        for serial, convention, span, _ in self._observed:
            cause = subscription.causes.pop(serial, None) or error
            try:
                if recorder.metrics is not None:
                    kind = None if cause is None else _error_type(cause)
                    recorder.metrics.processed(convention, kind).add(seconds)
                if span.is_recording():
                    if cause is not None:
                        _record_error(span, cause, now)
                    recorder.end_span(span, now, (subscription.number, serial))
            except Exception:
                recorder.log_failure()
        if self._token is not None:
            detach(self._token)


def _record_settlement(
    tracer: trace.Tracer, settlement: Settlement, deliveries: Sequence[Unacked]
) -> None:
    """Make a settle span for each site that the deliveries came from. On the Tracer's thread."""
    if len(deliveries) == 1:
        _settle_span(tracer, settlement, deliveries)
        return
    by_site: dict[Convention, list[Unacked]] = {}
    for one in deliveries:
        by_site.setdefault(one.record.convention, []).append(one)
    for alike in by_site.values():
        for at in range(0, len(alike), _MAX_SETTLED):
            _settle_span(tracer, settlement, alike[at : at + _MAX_SETTLED])


def _settle_span(tracer: trace.Tracer, settlement: Settlement, covered: Sequence[Unacked]) -> None:
    kind, start, end = settlement.kind, settlement.start, settlement.end
    records: list[DeliveryRecord] = []
    for one in covered:
        records.append(one.record)
        # A Subscription dates all that it decides in one turn from the start of that turn.
        start = max(start, one.returned if 0 < one.returned <= end else one.record.began)
    convention, parent = records[0].convention, NO_CONTEXT
    name, attributes, links = convention.settle(kind, records)
    if len(records) > 1:
        attributes["messaging.batch.message_count"] = len(records)
    else:
        parent = set_span_in_context(trace.NonRecordingSpan(records[0].delivered), parent)
    attributes["eventbus.settle.type"] = kind
    if kind in ("nack", "nackAll", "reject"):
        attributes["eventbus.settle.requeue"] = settlement.requeue
    if kind in ("ackAll", "nackAll"):
        attributes["eventbus.settle.all_up_to"] = True
    if failed := kind in convention.errors:
        attributes[ERROR_TYPE] = kind
    span = tracer.start_span(name, parent, SpanKind.CLIENT, attributes, links, start)
    if failed:
        span.set_status(StatusCode.ERROR)
    span.end(max(start, end))


def _error_type(cause: BaseException | DeadLetterCause) -> str:
    if not isinstance(cause, DeadLetterCause):
        return type(cause).__name__
    return cause.error_type or ("Reject" if cause.reason == "rejected" else cause.reason)


def _record_error(span: Span, cause: BaseException | DeadLetterCause, at: int) -> None:
    kind = _error_type(cause)
    span.set_status(StatusCode.ERROR)
    span.set_attribute(ERROR_TYPE, kind)
    if isinstance(cause, DeadLetterCause):
        # A decoder's message may quote the body.
        text = "The body cannot be decoded." if cause.reason == "undecodable" else cause.error
        span.add_event("exception", {"exception.type": kind, "exception.message": text}, at)
        return
    try:
        span.record_exception(cause, timestamp=at)
    except Exception:  # Its `__str__` raises.
        span.add_event("exception", {"exception.type": kind}, at)

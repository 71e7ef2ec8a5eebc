"""Records the spans and metrics of publishes, handler calls and settlements."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from time import sleep, time_ns
from typing import Any, TypeAlias

from opentelemetry import metrics, propagate, trace
from opentelemetry.context import Context, attach, detach
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context
from pyrsistent.typing import PMap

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
from eventbus.telemetry._metrics import BusMetrics

log = logging.getLogger("eventbus")

_CONVENTIONS = {"links": _conventions.LinkConvention, "semconv": _conventions.SemanticConvention}
_NO_CONTEXT = Context()
_NO_TRACER = (BusState.NEW, BusState.FORKED)
_CACHED_SITES = 1024
_SHUTDOWN = 2.0
_LAST_SPANS_TIMEOUT = 1.0
_YIELD_EVERY = 16
_MOST_SETTLED = 64
"""At two links for each message, a settle span stays within the SDK's 128."""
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
                self.metrics = BusMetrics(meter, runtime, self.buffer)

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
        """Its span is a child of the caller's, and is ended here, as no Tracer need be running."""
        convention = self.convention_for(_conventions.inline_site(self.core, name))
        span: Span = INVALID_SPAN
        message, began = delivery.message, monotonic()
        try:
            if self.tracer is not None:
                caller = trace.get_current_span().get_span_context()
                identity = convention.identity(message, 0, "")
                title, attributes, links = convention.deliver(("", message.topic), identity, caller)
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
        """Call this for an exception from a provider, which must never reach an event."""
        if not self._failure_logged:
            log.exception("Telemetry failed. Further failures are not logged.")  # noqa: LOG004
        self._failure_logged = True

    def _end_inline_call(
        self, convention: Convention, span: Span, began: float, error: BaseException | None
    ) -> None:
        try:
            if self.metrics is not None:
                kind = None if error is None else _error_type(error)
                self.metrics.processed(convention, monotonic() - began, kind)
            if error is not None and span.is_recording():
                _record_error(span, error, time_ns())
            span.end()
        except Exception:
            self.log_failure()

    def _end_last_spans(self) -> None:
        """Publishes that a stop has failed get their outcomes after the tree has ended."""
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
            parent = _extract(outgoing.message.headers) if relayed else None
            self._span = tracer.start_span(name, parent, SpanKind.PRODUCER, attributes)
            self.carrier = _inject(set_span_in_context(self._span, parent))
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
                recorder.metrics.published(self._convention, monotonic() - self._began, error)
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
            self.carrier = _inject(None)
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

    def begin(self, jobs: Sequence[Job]) -> CallSpans | None:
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
        return CallSpans(self, observed) if observed else None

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
                        recorder.metrics.settled(convention, seconds, kind, points)
        except Exception:
            recorder.log_failure()

    def _acknowledged(self, jobs: Sequence[Job]) -> dict[Convention, int]:
        counts: dict[Convention, int] = {}
        for _, delivery in jobs:
            convention = self._convention(delivery.origin)
            if convention is not None and (convention.settles_all or delivery.message.persist):
                counts[convention] = counts.get(convention, 0) + 1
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
        remote = parent = _extract(message.headers)
        published = trace.get_current_span(remote).get_span_context()
        if published.is_valid and not settings.parent:
            # Samplers and processors may read the baggage, so only the span is taken out.
            parent = set_span_in_context(INVALID_SPAN, remote) if len(remote) > 1 else _NO_CONTEXT
        route, now = (convention.exchange_of(delivery), message.topic), time_ns()
        identity = convention.identity(message, delivery.tag, route[0])
        name, attributes, links = convention.deliver(route, identity, published)
        attributes["eventbus.attempt"] = message.attempt or 1
        attributes["eventbus.redelivered"] = delivery.redelivered
        span = tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, links, now)
        if span.is_recording() and (convention.settles_all or message.persist):
            delivered, deadline = span.get_span_context(), monotonic() + settings.settle_timeout
            record = DeliveryRecord(convention, *route, identity, published, delivered, now)
            sent = buffer.offer(SpanBegan(id(record), (self.number, serial), deadline), record)
            if sent and not serial % _YIELD_EVERY and len(buffer.mailbox) > BEHIND:
                # The Tracer has more work for an event than a quick handler has, and would fall
                # behind on an even share of the GIL. This offers it a turn, and waits for nothing.
                # The offer is a system call, and one turn is enough for dozens of events.
                sleep(0)
        return serial, convention, span, set_span_in_context(span, remote)

    def _convention(self, origin: Origin) -> Convention | None:
        """None for announcements and replies, which are not recorded."""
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

    def __init__(self, subscription: SubscriptionRecorder, observed: list[Observed]) -> None:
        self._subscription = subscription
        self._observed = observed
        self._context = observed[0][-1]
        self._token = None if self._context is None else attach(self._context)
        self._began = monotonic()

    def carrier(self) -> dict[str, str]:
        try:
            return {} if self._context is None else _inject(self._context)
        except Exception:
            self._subscription.recorder.log_failure()
            return {}

    def end(self, error: BaseException | DeadLetterCause | None) -> None:
        seconds, now, subscription = monotonic() - self._began, time_ns(), self._subscription
        recorder = subscription.recorder
        for serial, convention, span, _ in self._observed:
            cause = subscription.causes.pop(serial, None) or error
            try:
                if recorder.metrics is not None:
                    kind = None if cause is None else _error_type(cause)
                    recorder.metrics.processed(convention, seconds, kind)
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
        for at in range(0, len(alike), _MOST_SETTLED):
            _settle_span(tracer, settlement, alike[at : at + _MOST_SETTLED])


def _settle_span(tracer: trace.Tracer, settlement: Settlement, covered: Sequence[Unacked]) -> None:
    kind, start, end = settlement.kind, settlement.start, settlement.end
    records: list[DeliveryRecord] = []
    for one in covered:
        records.append(one.record)
        # A Subscription dates all that it decides in one turn from the start of that turn.
        start = max(start, one.returned if 0 < one.returned <= end else one.record.began)
    convention, parent = records[0].convention, _NO_CONTEXT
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


def _inject(context: Context | None) -> dict[str, str]:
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


def _extract(headers: PMap[str, Any]) -> Context:
    """The context that came with an event."""
    if headers is EMPTY:
        return _NO_CONTEXT
    try:
        return propagate.extract(_Carrier(headers), _NO_CONTEXT)
    except Exception:  # Anybody may have written these headers.
        return _NO_CONTEXT

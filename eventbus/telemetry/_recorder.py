"""One bus's telemetry, once it is on."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from opentelemetry.metrics import NoOpMeter
from opentelemetry.trace import NoOpTracer

from actors.plan import ServiceSpec
from actors.tracer import Over, TraceBuffer, Tracer
from eventbus._runtime.runtime import BusState
from eventbus.telemetry import _conventions, _metrics
from eventbus.telemetry._conventions import SHAPES, Shape
from eventbus.telemetry._spans import Deliveries, PublishSpan, SpanPort

if TYPE_CHECKING:
    from opentelemetry import metrics, trace

    from actors.model import Outgoing, Target
    from actors.ports import BrokerClient
    from eventbus._executors.invoke import HandlerInvoker
    from eventbus._runtime import Core
    from eventbus._runtime.runtime import BusState
from eventbus.telemetry import Telemetry

log = logging.getLogger("eventbus")

_SCOPE = "eventbus"
_SITES = 1024
_SHUTDOWN = 2.0
_LAST_SPANS = 1.0


class Recorder:
    """Safe from any thread. Either of `tracer` and `meters` may be missing, or come later."""

    def __init__(self, settings: Telemetry, core: Core) -> None:
        self.settings = settings
        self.core = core
        self.tracer: trace.Tracer | None = None
        self.meters: _metrics.Meters | None = None
        self.buffer = TraceBuffer()
        self.shape = SHAPES[settings.convention]
        self._shapes: dict[tuple[BrokerClient, Target], Shape] = {}
        self._complained = False

    def use(
        self, tracing: trace.TracerProvider | None, metering: metrics.MeterProvider | None
    ) -> None:
        """Take up providers that are new. Hold the runtime's lock."""
        if self.tracer is None and tracing is not None:
            tracer = tracing.get_tracer(_SCOPE)
            if not isinstance(tracer, NoOpTracer):
                self._port = SpanPort(tracer)
                self.core.runtime.add_service(ServiceSpec("Tracer", _SHUTDOWN), self._new_actor)
                self.core.runtime.on_stopped.append(self._end_last_spans)
                self.tracer = tracer
        if self.meters is None and metering is not None:
            meter = metering.get_meter(_SCOPE)
            if not isinstance(meter, NoOpMeter):
                self.meters = _metrics.Meters(meter)
                _metrics.report(meter, self)

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> PublishSpan:
        """See `PublishObserver.begin`."""
        key = broker, outgoing.target
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _SITES:
                self._shapes.clear()
            shape = self._shapes[key] = self.shape(_conventions.publishing(self.core, *key))
        return PublishSpan(self, shape, outgoing.message, relayed)

    def observer(self, invoker: HandlerInvoker) -> Deliveries:
        """What records the calls of one handler."""
        return Deliveries(self, invoker)

    def end(self, span: trace.Span, at: int) -> None:
        """Have a span ended, which is when exporters run."""
        if self.core.runtime.state in (BusState.NEW, BusState.FORKED):
            span.end(at)  # There is no Tracer to do it.
        else:
            self.buffer.offer(tuple.__new__(Over, (span, at)))

    def complain(self) -> None:
        """Call this for an exception from a provider, which must never reach an event."""
        if not self._complained:
            log.exception("Telemetry failed. Further failures are not logged.")  # noqa: LOG004
        self._complained = True

    def _new_actor(self) -> Tracer:
        return Tracer(self.buffer, self._port)

    def _end_last_spans(self) -> None:
        """Publishes that a stop has failed get their outcomes after the tree has ended."""
        if len(self.buffer.mailbox):
            actor = self._new_actor()
            actor.spawn()
            actor.stop()
            actor.join(_LAST_SPANS)

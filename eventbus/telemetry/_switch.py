"""Turns a bus's telemetry on when there is a provider. Until then OpenTelemetry is not imported."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakMethod

from eventbus._context import parent_process
from eventbus._executors.invoke import HandlerInvoker, SubscriptionObserver
from eventbus._runtime import Core
from eventbus._runtime.hooks import PublishObserver
from eventbus.telemetry import Telemetry
from eventbus.telemetry._globals import (
    depth_methods,
    load_from_environment,
    providers,
    unless_proxy,
)

if TYPE_CHECKING:
    from eventbus.telemetry._depth import Depth
    from eventbus.telemetry._recorder import Recorder

log = logging.getLogger("eventbus")


def install(telemetry: Telemetry | None, core: Core, depth: Callable[[], Depth]) -> None:
    """Give a new bus its telemetry. `depth` is a method that blocks, and reads its queues."""
    depth_methods[core.runtime] = WeakMethod(depth)
    load_from_environment()
    switch = Switch(telemetry or Telemetry(), core)
    core.publisher.observer = switch.publish_observer
    core.subscriber.on_invoker.append(switch.observe)
    core.runtime.on_starting.append(switch.recorder)
    switch.recorder()


class Switch:
    """Gives out a bus's `Recorder` from the moment that there is a provider. Thread-safe."""

    def __init__(self, settings: Telemetry, core: Core) -> None:
        self._settings = settings
        self._core = core
        self._runtime = core.runtime
        given = settings.tracer_provider is not None or settings.meter_provider is not None
        self._seen: tuple[object, ...] = () if given else (None, None)
        self._made: Recorder | None = None
        self._active: Recorder | None = None

    def recorder(self) -> Recorder | None:
        """The bus's `Recorder`, or None while telemetry is off."""
        if providers() != self._seen:
            self._follow_providers()
        return self._active

    def publish_observer(self) -> PublishObserver | None:
        """The observer for the next publish, or None while telemetry is off."""
        if not self._runtime.running and parent_process() is not None:
            from eventbus.telemetry._recorder import ContextPropagator

            return ContextPropagator()
        if providers() != self._seen:  # `recorder`, inlined for the hottest path.
            self._follow_providers()
        return self._active

    def observe(self, invoker: HandlerInvoker) -> None:
        """Have a handler's calls recorded whenever telemetry is on."""
        made: list[SubscriptionObserver] = []

        def observer() -> SubscriptionObserver | None:
            if (recorder := self.recorder()) is None:
                return None
            if not made:
                made.append(recorder.subscription(invoker))
            return made[0]  # Two threads that race use the same observer.

        invoker.observer = observer

    def _follow_providers(self) -> None:
        from eventbus.telemetry._recorder import Recorder

        settings = self._settings
        with self._runtime.lock:
            tracing, metering = seen = providers()
            recorder = self._made = self._made or Recorder(settings, self._core)
            try:
                recorder.use(
                    unless_proxy(settings.tracer_provider) or tracing,
                    unless_proxy(settings.meter_provider) or metering,
                )
            except Exception:
                log.exception("A telemetry provider failed, and is not used")
            self._active = recorder if recorder.tracer or recorder.metrics else None
            self._seen = seen

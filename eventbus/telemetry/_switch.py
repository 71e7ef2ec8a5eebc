"""Turns a bus's telemetry on when there is a provider. Until then OpenTelemetry is not imported."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from eventbus._context import parent_process
from eventbus.telemetry import Telemetry
from eventbus.telemetry._globals import load_from_environment, own, providers

if TYPE_CHECKING:
    from eventbus._executors.invoke import HandlerInvoker, SubscriptionObserver
    from eventbus._runtime import Core
    from eventbus._runtime.publish import PublishObserver
    from eventbus.telemetry._recorder import Recorder

log = logging.getLogger("eventbus")


def install(telemetry: Telemetry | None, core: Core) -> None:
    """Give a new bus its telemetry."""
    load_from_environment()
    switch = Switch(telemetry or Telemetry(), core)
    core.publisher.observer = switch.observer
    core.subscriber.on_invoker.append(switch.observe)
    core.runtime.on_starting.append(switch.recorder)
    switch.recorder()


class Switch:
    """Safe from any thread."""

    def __init__(self, settings: Telemetry, core: Core) -> None:
        self._settings = settings
        self._core = core
        self._runtime = core.runtime
        given = settings.tracer_provider is not None or settings.meter_provider is not None
        self._seen: tuple[object, ...] = () if given else (None, None)
        self._made: Recorder | None = None
        self._on: Recorder | None = None

    def recorder(self) -> Recorder | None:
        """None while telemetry is off."""
        if providers() != self._seen:
            self._follow_providers()
        return self._on

    def observer(self) -> PublishObserver | None:
        """What a publish is shown to."""
        if not self._runtime.running and parent_process() is not None:
            from eventbus.telemetry._spans import Passing

            return Passing()
        if providers() != self._seen:  # As in `recorder`, less a call on the hottest path.
            self._follow_providers()
        return self._on

    def observe(self, invoker: HandlerInvoker) -> None:
        """Have a handler's calls recorded whenever telemetry is on."""
        made: list[SubscriptionObserver] = []

        def observer() -> SubscriptionObserver | None:
            if (recorder := self.recorder()) is None:
                return None
            if not made:
                made.append(recorder.observer(invoker))
            return made[0]  # Of two threads that race, both use the first one's.

        invoker.observer = observer

    def _follow_providers(self) -> None:
        from eventbus.telemetry._recorder import Recorder

        settings = self._settings
        with self._runtime.lock:
            tracing, metering = seen = providers()
            recorder = self._made = self._made or Recorder(settings, self._core)
            try:
                recorder.use(
                    own(settings.tracer_provider) or tracing,
                    own(settings.meter_provider) or metering,
                )
            except Exception:
                log.exception("A telemetry provider failed, and is not used")
            self._on = recorder if recorder.tracer or recorder.meters else None
            self._seen = seen

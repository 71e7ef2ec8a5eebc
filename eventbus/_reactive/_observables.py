"""Events as a ReactiveX `Observable`."""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import TYPE_CHECKING, Any

from eventbus._errors import BusError, Closed, ConfigError
from eventbus._reactive._tap import options_for

if TYPE_CHECKING:
    from collections.abc import Callable

    from reactivex import Observable
    from reactivex.abc import DisposableBase, ObserverBase

    from eventbus._core import Core
    from eventbus._event import Event
    from eventbus._subscribing._options import Options

log = logging.getLogger("eventbus")

_UNFIT = ("workers", "processes", "timeout")


def observable(core: Core, address: object, options: dict[str, Any]) -> Observable[Event[Any]]:
    """See `Bus.observable`."""
    try:
        from reactivex import Observable
        from reactivex.disposable import Disposable
        from reactivex.scheduler import CurrentThreadScheduler
    except ImportError as error:
        raise ConfigError(
            "observable needs the reactivex package. Run: pip install 'eventbus-actors[rx]'"
        ) from error
    checked = options_for("An observable", options, _UNFIT, "observers take one event at a time")
    core.subscriber._locate(address, checked)

    def subscribe(observer: ObserverBase[Event[Any]], _: object = None) -> DisposableBase:
        feeder = _Feeder(core, observer)
        # This runs once the whole chain of operators is joined. Before that, one that has had
        # enough could not dispose of us, and would drop events that we then ack.
        CurrentThreadScheduler.singleton().schedule(lambda *_: feeder.open(address, checked))
        return Disposable(feeder.dispose)

    return Observable(subscribe)


class _Feeder:
    """One observer's subscription. `on_next` is the handler, so a slow one gives backpressure."""

    def __init__(self, core: Core, observer: ObserverBase[Any]) -> None:
        self._core = core
        self._observer = observer
        self._cancel: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._calling = self._over = False
        self._farewell: Callable[[], None] | None = None

    def open(self, address: object, options: Options) -> None:
        engine = self._core.engine
        try:
            with engine.lock:
                if not self._over:
                    subscription = self._core.subscriber.subscribe(
                        address, self._next, options, None
                    )
                    self._cancel = subscription._cancel
                    engine.on_stopped.append(self._stopped)
        except BusError as error:
            self._observer.on_error(error)

    def dispose(self) -> None:
        # It never waits: operators dispose while they hold locks that `on_next` needs.
        self._over = True
        engine = self._core.engine
        with engine.lock, contextlib.suppress(ValueError):
            self._cancel()
            engine.on_stopped.remove(self._stopped)

    def _next(self, given: Any) -> None:
        with self._lock:
            self._calling = wanted = not self._over
        if not wanted:
            for event in given if isinstance(given, list) else [given]:
                event.nack()
            return
        try:
            self._observer.on_next(given)
        finally:
            with self._lock:
                self._calling, farewell = False, self._farewell
            if farewell is not None:
                farewell()

    def _stopped(self) -> None:
        runtime = self._core.engine.runtime
        fatal = None if runtime is None else runtime.health.fatal

        def farewell() -> None:
            try:
                if fatal:
                    self._observer.on_error(Closed(fatal))
                else:
                    self._observer.on_completed()
            except Exception:
                log.exception("An observer failed as its stream ended")

        self.dispose()
        with self._lock:
            if self._calling:  # It has outlasted the stop, and calls must not overlap.
                self._farewell = farewell
                return
        farewell()

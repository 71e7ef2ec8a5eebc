"""ReactiveX observables, in which each observer has a subscription of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eventbus._errors import BusError, Closed, ConfigError
from eventbus._event import Event
from eventbus._options import SubscribeOptions
from eventbus._runtime import Core
from eventbus._streams import NOT_FOR_OBSERVERS, checked_options

if TYPE_CHECKING:
    from reactivex import Observable
    from reactivex.abc import DisposableBase, ObserverBase

log = logging.getLogger("eventbus")


def observable(core: Core, address: object, options: dict[str, Any]) -> Observable[Event[Any]]:
    """Make the `Observable` of `Bus.observable`, in which each observer has a subscription."""
    try:
        from reactivex import Observable
        from reactivex.disposable import Disposable
        from reactivex.scheduler import CurrentThreadScheduler
    except ImportError as error:
        raise ConfigError(
            "observable needs the reactivex package. Run: pip install 'eventbus-actors[rx]'"
        ) from error
    why = "observers take one event at a time"
    checked = checked_options("An observable", options, NOT_FOR_OBSERVERS, why)
    core.subscriber.locate(address, checked)

    def subscribe(observer: ObserverBase[Event[Any]], _: object = None) -> DisposableBase:
        subscription = _ObserverSubscription(core, observer)
        # This runs once the whole chain of operators is joined. Before that, an operator such
        # as `take` could not unsubscribe, and would drop events that are then acked.
        CurrentThreadScheduler.singleton().schedule(lambda *_: subscription.open(address, checked))
        return Disposable(subscription.dispose)

    return Observable(subscribe)


class _ObserverSubscription:
    """One observer's subscription. `on_next` is the handler, so a slow one gives backpressure."""

    def __init__(self, core: Core, observer: ObserverBase[Any]) -> None:
        self._core = core
        self._observer = observer
        self._cancel: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._calling = self._disposed = False
        self._after_call: Callable[[], None] | None = None

    def open(self, address: object, options: SubscribeOptions) -> None:
        runtime = self._core.runtime
        try:
            with runtime.lock:
                if not self._disposed:
                    subscription = self._core.subscriber.subscribe(address, self._next, options)
                    self._cancel = subscription._cancel
                    runtime.on_stopped.append(self._stopped)
        except BusError as error:
            self._observer.on_error(error)

    def dispose(self) -> None:
        # It never waits: operators dispose while they hold locks that `on_next` needs.
        self._disposed = True
        runtime = self._core.runtime
        with runtime.lock, contextlib.suppress(ValueError):
            self._cancel()
            runtime.on_stopped.remove(self._stopped)

    def _next(self, given: Any) -> None:
        with self._lock:
            self._calling = wanted = not self._disposed
        if not wanted:
            for event in given if isinstance(given, list) else [given]:
                event.nack()
            return
        try:
            self._observer.on_next(given)
        finally:
            with self._lock:
                self._calling, after_call = False, self._after_call
            if after_call is not None:
                after_call()

    def _stopped(self) -> None:
        fatal = self._core.runtime.fatal

        def complete() -> None:
            try:
                if fatal:
                    self._observer.on_error(Closed(fatal))
                else:
                    self._observer.on_completed()
            except Exception:
                log.exception("An observer failed as its stream ended")

        self.dispose()
        with self._lock:
            if self._calling:  # `on_next` has outlasted the stop, and calls must not overlap.
                self._after_call = complete
                return
        complete()

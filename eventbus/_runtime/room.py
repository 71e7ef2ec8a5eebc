"""Reports a stall while a publish waits, with no timeout, for room that nothing is making."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actors import stall
from actors.health import ComponentState, Readiness
from actors.log import DEFERRED
from actors.model import Outgoing
from actors.ports import BrokerClient
from actors.supervision._clock import monotonic
from eventbus._runtime.runtime import Runtime

log = logging.getLogger("eventbus")

_KEY = "publish"
_UNREAD = (
    "It waits for room in the queue {!r}, which nothing consumes. Subscribe to that queue, or "
    "give the Queue a limit, past which its oldest events become dead letters."
)
_STORE_FULL = (
    "It waits for room in the store, and nothing consumes most of what is in it. Subscribe to "
    "its queues, discard dead letters, or raise max_bytes."
)


class RoomMonitor:
    """Keeps the bus not ready for as long as any publisher is stalled. Thread-safe.

    Publishers are not actors, so each looks for its own stall while it waits.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self._causes: dict[object, str] = {}
        """Why each stalled publisher is stalled, the earliest first."""

    @contextmanager
    def waiting(self, timeout: float) -> Iterator[Callable[[BrokerClient, Outgoing], None]]:
        """A block for one wait. It yields a function to call with each copy that finds no room."""
        waiter = object()
        stalls_at = monotonic() + stall.STALL_AFTER if timeout == math.inf else math.inf

        def check(broker: BrokerClient, outgoing: Outgoing) -> None:
            if monotonic() >= stalls_at:
                self._report(waiter, self._cause(broker, outgoing))

        try:
            yield check
        finally:
            self._report(waiter, None)

    def _cause(self, broker: BrokerClient, outgoing: Outgoing) -> str | None:
        """Why there will be no room. A consumer or a broker that is at fault reports itself."""
        runtime = self._runtime
        if (name := broker.producer.unread_queue(outgoing)) is not None:
            return _UNREAD.format(name)
        if runtime.pending or not broker.producer.waits_for_store(outgoing):
            return None
        return None if runtime.brokers.local.producer.drains_store() else _STORE_FULL

    def _report(self, waiter: object, cause: str | None) -> None:
        if cause is None and waiter not in self._causes:
            return
        with self._lock:
            if cause is None:
                del self._causes[waiter]
            else:
                self._causes[waiter] = cause
            if (health := self._runtime.health) is None:
                return
            if (first := next(iter(self._causes.values()), None)) is None:
                health.set(_KEY, Readiness.READY)
                health.remove(_KEY)
                return
            if _KEY not in health.components:
                health.add(ComponentState(_KEY, "Publish"))
            changed = health.set(_KEY, Readiness.STALLED, first)
        if changed:
            log.warning("A publish is stalled: %s", first, extra=DEFERRED)

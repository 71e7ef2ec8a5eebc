"""What the page shows, read once for all the pages that are open."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, TypeAlias

from actors.supervision._clock import monotonic
from eventbus._bus import Bus
from eventbus._runtime.waiting import components_of
from eventbus._status import Node

INTERVAL = 2.0
"""The seconds between two points of a chart."""
_POINTS = 300
_MAX_PAUSE = 20.0
_COUNTERS = ("acked", "failed", "dead", "in_flight")
_Plain: TypeAlias = dict[str, Any]
_Point: TypeAlias = tuple[float, dict[str, float]]


class QueueReader:
    """Reads the queues from the brokers, one reading at a time however many ask. Thread-safe."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._running: Future[list[_Plain]] | None = None
        self._due = 0.0
        self._queues: list[_Plain] | None = None
        self._error: str | None = None
        self._began = self._read_at = 0.0
        self.depths: deque[_Point] = deque(maxlen=_POINTS)

    def read(self) -> Future[list[_Plain]]:
        """The reading that is under way, or else a new one."""
        with self._lock:
            if self._running is None:
                reading: Future[list[_Plain]] = Future()
                reading.set_running_or_notify_cancel()  # So that no one client can cancel it.
                threading.Thread(
                    target=self._read, args=(reading,), name="eventbus-queues", daemon=True
                ).start()
                self._running, self._began, self._due = reading, monotonic(), float("inf")
            return self._running

    def latest(self) -> _Plain:
        """Return the last reading without waiting, and begin the next one if it is due."""
        if monotonic() >= self._due:
            self.read()
        with self._lock:
            now = monotonic()
            return {
                "rows": self._queues,
                "error": self._error,
                "age": None if self._queues is None else now - self._read_at,
                "waited": 0 if self._running is None else now - self._began,
            }

    def expire(self) -> None:
        """The queues have changed, so the next reading is due now."""
        with self._lock:
            self._due = 0.0

    def _read(self, reading: Future[list[_Plain]]) -> None:
        try:
            queues = [queue.as_dict() for queue in self._bus.queues()]
        except Exception as error:
            self._finish(None, str(error))
            reading.set_exception(error)
        else:
            self._finish(queues, None)
            reading.set_result(queues)

    def _finish(self, queues: list[_Plain] | None, error: str | None) -> None:
        with self._lock:
            now = monotonic()
            # A broker that needs long to answer is asked less often.
            pause = INTERVAL if queues is None else min(50 * (now - self._began), _MAX_PAUSE)
            self._due = min(self._due, now + max(pause, INTERVAL - 0.5))
            self._running, self._error = None, error
            if queues is not None:
                self._queues, self._read_at = queues, now
                if not self.depths or now - self.depths[-1][0] >= INTERVAL / 2:
                    self.depths.append((now, _totals(queues)))


def _totals(queues: list[_Plain]) -> dict[str, float]:
    known = {
        name: [queue[name] for queue in queues if queue[name] is not None]
        for name in ("waiting", "retrying")
    }
    return {name: sum(counts) for name, counts in known.items() if counts}


class RateHistory:
    """The bus's rates, and its events in flight, over the last minutes. Thread-safe."""

    def __init__(self, bus: Bus) -> None:
        self._runtime = bus._runtime
        self._lock = threading.Lock()
        self._last: tuple[float, dict[tuple[str, str], int]] | None = None
        self.points: deque[_Point] = deque(maxlen=_POINTS)

    def sample(self) -> None:
        """Add a point, unless the last one is recent."""
        with self._lock:
            now = monotonic()
            then, before = self._last or (None, {})
            if then is not None and now - then < 0.9 * INTERVAL:
                return
            self._last = now, (counts := self._counts())
            if then is None or now - then > 3 * _MAX_PAUSE:
                return
            rates = dict.fromkeys(_COUNTERS, 0.0)
            for (part, name), count in counts.items():
                gain = max(count - before.get((part, name), 0), 0) / (now - then)
                rates[name] = rates.get(name, 0) + (count if name == "in_flight" else gain)
            self.points.append((now, rates))

    def _counts(self) -> dict[tuple[str, str], int]:
        """Read the counters. This runs with no page open too, so it avoids the cost of `status`."""
        runtime, counts = self._runtime, {}
        for key, spec in runtime.plan.subscriptions.items():
            control = runtime.resources.controls.get(key)
            if control is not None and spec.kind in ("handler", "forwarder"):
                for name in _COUNTERS:
                    counts[key, name] = control.counters[name]
        for key, component in components_of(runtime).items():
            if component.role == "Outbox":
                counts[key, "published"] = component.counters["published"]
        return counts


class Overview:
    """All that the page shows without the token. Thread-safe."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._status: _Plain = {}
        self._due = self._read_at = 0.0
        self.queues = QueueReader(bus)
        self.rates = RateHistory(bus)

    def read(self) -> _Plain:
        """The overview as plain values, ready for JSON. This never waits for a broker."""
        self.rates.sample()
        with self._lock:
            if monotonic() >= self._due:
                began = time.thread_time()
                self._status = self._read_status()
                # With a thousand subscriptions, this holds the status to 1% of a core.
                pause = min(100 * (time.thread_time() - began), _MAX_PAUSE)
                self._read_at = monotonic()
                self._due = self._read_at + max(pause, INTERVAL / 2)
        in_memory = self._bus._subscriber.dead_letters.copy()
        return self._status | {
            "age": monotonic() - self._read_at,
            "queues": self.queues.latest(),
            "dead_in_memory": [[name, len(kept)] for name, kept in in_memory.items() if kept],
            "rates": _by_age(self.rates.points),
            "depths": _by_age(self.queues.depths),
        }

    def _read_status(self) -> _Plain:
        status = self._bus.status()
        plain = status.as_dict()
        actors = status._tree[: len(status._tree) - len(status.schedules)]
        return {
            **{name: plain[name] for name in ("ready", "live", "message", "pending", "schedules")},
            "name": self._bus.name,
            "tree": [_actor(node) for node in actors],
            "partitions": {
                name: one["partitions"]
                for name, one in plain["subscriptions"].items()
                if "partitions" in one
            },
        }


def _actor(node: Node) -> _Plain:
    """A node of the status tree as plain values."""
    return {
        "label": node.label,
        "message": node.message or "",
        "state": node.state and node.state.name.lower(),
        "counters": {name: count for name, count in node.counters.items() if count},
        "children": [_actor(child) for child in node.children],
    }


def _by_age(points: deque[_Point]) -> list[_Plain]:
    """The recent points with ages in place of times, so the browser's clock does not matter."""
    now = monotonic()
    return [
        {"age": round(now - at, 1), **{name: round(value, 2) for name, value in values.items()}}
        for at, values in points.copy()
        if now - at <= _POINTS * INTERVAL
    ]

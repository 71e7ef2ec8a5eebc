"""The event, the handler and the meter that every contender shares."""

import asyncio
import contextlib
import functools
import itertools
import json
import statistics
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import psutil

from tests.benchmarks.comparison import Figures

TIMEOUT = 300
TOPIC = "orders.created"
PATTERN = "orders.#"
PREFETCH = 500
REST = 0.002  # Between round trips, so that each finds the client and the broker idle.

broker_pids: list[int] = []  # The processes of this measurement's broker.

# Peers use the standard library's JSON, as they do by default.
_encode = json.JSONEncoder(separators=(",", ":")).encode

EVENT = {
    "id": 1234567,
    "customer": "c-000042",
    "status": "created",
    "total": 149.95,
    "currency": "EUR",
    "paid": False,
    "items": [{"sku": "A-1001", "quantity": 2}, {"sku": "B-2002", "quantity": 1}],
    "note": "",
}
EVENT["note"] = "x" * (250 - len(_encode(EVENT)))


def encode(data: object) -> bytes:
    return _encode(data).encode()


class Meter:
    """Wall time from construction, and the CPU time of this process and of its broker."""

    def __init__(self, children: bool = False) -> None:
        found = psutil.Process().children(recursive=True) if children else []
        self._children = [child.pid for child in found]
        self.restart()

    def restart(self) -> None:
        self._began = self._clocks()

    def read(self, events: int) -> Figures:
        wall, cpu, broker = (b - a for a, b in zip(self._began, self._clocks(), strict=True))
        figures = {"rate": events / wall, "cpu": cpu / events * 1e6}
        return figures | ({"broker": broker / events * 1e6} if broker_pids else {})

    def _clocks(self) -> tuple[float, float, float]:
        ours = time.process_time() + sum(map(cpu_time, self._children))
        return time.perf_counter(), ours, sum(map(cpu_time, broker_pids))


class ForkingMeter(Meter):
    """For a broker that has a process for each connection, as PostgreSQL does."""

    def _clocks(self) -> tuple[float, float, float]:
        wall, ours, broker = super()._clocks()
        return wall, ours, broker + sum(map(_cpu_time_of_children, broker_pids))


def _cpu_time_of_children(pid: int) -> float:
    """Of the living and of those that have ended. If one ends meanwhile, it counts again."""
    parent = psutil.Process(pid)
    while True:
        with contextlib.suppress(OSError):
            children = parent.children()
            times = parent.cpu_times()
            living = sum(cpu_time(child.pid) for child in children)
            return living + times.children_user + times.children_system


def cpu_time(pid: int) -> float:
    """By the clock that Linux's clock_getcpuclockid names, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_memory(pid: int | str = "self") -> float:
    """The most that the process has had resident, in MB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Trips:
    """Each turn of a loop over it begins a trip, and `arrived` ends it. The first 50 warm up."""

    def __init__(self, events: int) -> None:
        self._events = events
        self._seconds: list[float] = []
        self.figures: Figures = {}

    def __iter__(self) -> Iterator[None]:
        yield from self._begin(50)
        self._seconds.clear()
        meter = Meter()
        yield from self._begin(self._events)
        cost = meter.read(self._events)
        del cost["rate"]  # Which the rests decide.
        cuts = statistics.quantiles(self._seconds, n=100, method="inclusive")
        self.figures = {"median": cuts[49] * 1e6, "p99": cuts[98] * 1e6, **cost}

    def arrived(self, data: object, when: float) -> None:
        assert data == EVENT, f"What arrived was {data!r}."
        self._seconds.append(when - self._began)

    def _begin(self, trips: int) -> Iterator[None]:
        for _ in range(trips):
            self._began = time.perf_counter()
            yield


class Tally:
    """Counts calls of `tick(data)`, from any thread, up to `events`."""

    def __init__(self, events: int, on_first: Callable[[], None] = lambda: None) -> None:
        self.done = done = threading.Event()
        calls = itertools.count(1)

        def tick(data: object) -> None:
            call = next(calls)
            if call == 1:
                on_first()
            if call == events:
                assert data == EVENT, f"The handler got {data!r}."
                done.set()

        self.tick = tick
        self.handler = lambda event: tick(event.data)

    def wait(self) -> None:
        if not self.done.wait(TIMEOUT):
            raise TimeoutError("Not every event reached the handler.")


def in_loop(measure: Callable[..., Awaitable[Figures]]) -> Callable[..., Figures]:
    return functools.wraps(measure)(lambda *args, **how: asyncio.run(measure(*args, **how)))


async def pipelined(publish: Callable[[], Awaitable], events: int, window: int) -> Figures:
    """For a `publish` that returns with its confirm: `window` tasks share the events."""
    turns = iter(range(events))

    async def keep_publishing() -> None:
        for _ in turns:
            await publish()

    meter = Meter()
    await asyncio.gather(*(keep_publishing() for _ in range(window)))
    return meter.read(events)

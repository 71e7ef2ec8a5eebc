"""The event, the handler and the meter that every contender shares."""

import itertools
import json
import threading
import time
from collections.abc import Callable

import psutil

from tests.benchmarks.comparison import Figures

PATIENCE = 300
TOPIC = "orders.created"
PATTERN = "orders.#"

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
    """Wall and CPU time from construction. The CPU includes child processes, but no broker."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._cpu = _children_cpu() + time.process_time()
        self._wall = time.perf_counter()

    def read(self, events: int) -> Figures:
        wall = time.perf_counter() - self._wall
        cpu = time.process_time() + _children_cpu() - self._cpu
        return {"rate": events / wall, "cpu": cpu / events * 1e6}


def _children_cpu() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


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
        if not self.done.wait(PATIENCE):
            raise TimeoutError("Not every event reached the handler.")

"""How much a process is held up by a busy machine. A stalled one sleeps, and is not."""

import contextlib
import os
import time
from pathlib import Path


class Starvation:
    """Reads the kernel's count of how long each thread has waited for a processor."""

    def __init__(self) -> None:
        self._parents: dict[str, int] = {}
        self._time, self._waits = time.monotonic(), self._read()

    def cpu(self) -> float:
        """The part of the time since the last call in which the worst-off thread did not wait."""
        then, before = self._time, self._waits
        self._time, self._waits = time.monotonic(), self._read()
        longest = max((wait - before.get(task, 0) for task, wait in self._waits.items()), default=0)
        return round(max(1 - longest / (self._time - then), 0), 2)

    def _read(self) -> dict[str, float]:
        """Of this process's threads, and the main threads of its children."""
        pids = filter(str.isdigit, os.listdir("/proc"))
        self._parents = {p: self._parents[p] if p in self._parents else _parent(p) for p in pids}
        me = os.getpid()
        children = [pid for pid, parent in self._parents.items() if parent == me]
        waits = {}
        for task in os.listdir("/proc/self/task") + children:
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"/proc/{task}/schedstat", "rb", 0) as file,
            ):
                waits[task] = int(file.read(100).split()[1]) / 1e9
        return waits


def _parent(pid: str) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0

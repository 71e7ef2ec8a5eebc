"""What a process holds, and whether that stays flat over its life."""

import gc
import os
import sys
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

SHORTEST_LIFE = 600
"""A process that lives for less is not judged: its caches and its heap are still filling."""


class Usage(NamedTuple):
    megabytes: float
    """Resident, which includes what the allocators keep from the largest backlog so far."""
    objects: int
    """Python's live allocations. Unlike resident memory, they fall again after a backlog."""
    threads: int
    sockets: int


FLAT = Usage(megabytes=4, objects=2000, threads=1, sockets=0)
"""The most that each may grow."""


def measure() -> Usage:
    sockets = 0
    for name in os.listdir("/proc/self/fd"):
        try:
            sockets += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
        except OSError:
            continue
    threads = len(os.listdir("/proc/self/task"))
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    gc.collect()
    return Usage(
        pages * os.sysconf("SC_PAGE_SIZE") / 1e6, sys.getallocatedblocks(), threads, sockets
    )


def early_and_late(samples: list[Usage]) -> tuple[Usage, Usage]:
    """The medians of the second fifth of a life, and of the last. The first is its warm-up."""
    fifth = len(samples) // 5
    early, late = samples[fifth : 2 * fifth], samples[-fifth:]
    return tuple(Usage(*map(median_low, zip(*part, strict=True))) for part in (early, late))


def growth(samples: list[Usage]) -> list[str]:
    rows = zip(Usage._fields, *early_and_late(samples), FLAT, strict=True)
    return [f"from {old:g} to {new:g} {what}" for what, old, new, most in rows if new > old + most]

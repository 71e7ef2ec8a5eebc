"""What a process holds, and whether that stays flat over its life."""

import ctypes
import gc
import linecache
import os
import sys
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

SHORTEST_LIFE = 1200
"""A process that lives for less is not judged: a backlog would pass for a leak."""
_LIBC = ctypes.CDLL(None)


class Usage(NamedTuple):
    resident: float
    """Megabytes, with what the allocators keep of the largest backlog so far."""
    heap: float
    """Megabytes that `malloc` has handed out, and not been given back."""
    objects: int
    """Python's live allocations, most of which are too small to show in `heap`."""
    threads: int
    sockets: int


FLAT = Usage(resident=6, heap=1, objects=1000, threads=4, sockets=0)
"""The most that each may grow. A pool that has been idle starts its four workers at a burst."""


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_arenas", "g", "h")
    ]


def measure() -> Usage:
    sockets = 0
    for name in os.listdir("/proc/self/fd"):
        try:
            sockets += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
        except OSError:
            continue
    threads = len(os.listdir("/proc/self/task"))
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # Two of Python's own caches take many minutes to fill: source lines, and attributes' names.
    linecache.clearcache()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    return Usage(resident / 1e6, _heap() / 1e6, sys.getallocatedblocks(), threads, sockets)


def _heap() -> int:
    """0 without glibc."""
    if (mallinfo := getattr(_LIBC, "mallinfo2", None)) is None:
        return 0
    mallinfo.restype = _Mallinfo
    found = mallinfo()
    return found.mapped + found.in_arenas


def early_and_late(samples: list[Usage]) -> tuple[Usage, Usage]:
    """The medians of the second fifth of a life, and of the last. The first is its warm-up."""
    fifth = len(samples) // 5
    early, late = samples[fifth : 2 * fifth], samples[-fifth:]
    return tuple(Usage(*map(median_low, zip(*part, strict=True))) for part in (early, late))


def growth(samples: list[Usage]) -> list[str]:
    rows = zip(Usage._fields, *early_and_late(samples), FLAT, strict=True)
    return [f"from {old:g} to {new:g} {what}" for what, old, new, most in rows if new > old + most]

"""Notices that the process has forked, also if a server did that in C and did not tell Python."""

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Callable

_MADV_WIPEONFORK = 18

after_fork: list[Callable[[], object]] = []
"""Called in a forked child: at once if Python made the fork, or else by `check_fork`."""


class _PidFlag:
    """A flag that a fork clears, where the kernel offers none. Each read costs a system call."""

    _pid = 0

    def __getitem__(self, _: int) -> int:
        return self._pid == os.getpid()

    def __setitem__(self, _: int, value: int) -> None:
        self._pid = os.getpid()


def _make_flag() -> mmap.mmap | _PidFlag:
    flag: mmap.mmap | _PidFlag = _PidFlag()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            page = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            flag = page
    flag[0] = 1
    return flag


same_process = _make_flag()
"""A flag: item 0 is false from a fork until `after_fork` has run. A read takes some 20 ns."""
_lock = threading.RLock()


def check_fork() -> None:
    """Run `after_fork` if that is due. Call this before using what a parent process has made."""
    if not same_process[0]:
        with _lock:
            if not same_process[0]:
                _forked()


def _forked() -> None:
    for callback in after_fork:
        callback()
    same_process[0] = 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)

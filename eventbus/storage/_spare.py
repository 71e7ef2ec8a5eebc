"""Disk space that a store sets aside, so that it can still remove events from a full disk."""

from __future__ import annotations

import errno
import os
import tempfile
from typing import IO

_STEP = 256 << 10


class Spare:
    """A file with no name, so the space comes back when the process dies.

    A removal is written to the log. On a full disk that works only if the log can first be written
    back and used again, for which the main file has to grow.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._size = 0

    def hold(self, size: int) -> None:
        """Have this much and a margin. Raises `OSError` if the disk is too full."""
        if size + _STEP <= self._size or not hasattr(os, "posix_fallocate"):
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, size + 2 * _STEP)
        except OSError as error:
            # Some file systems cannot set space aside, and a store works on those too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.release()
                raise
        self._size = size + 2 * _STEP

    def release(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            file.close()

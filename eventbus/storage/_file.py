"""What a store holds beside its SQLite file: its lock, and the disk space that it reserves."""

import errno
import os
import socket
import sys
import tempfile
from contextlib import suppress
from typing import IO

from eventbus._errors import StoreError

_RESERVE_STEP = 256 << 10


class FileLock:
    """Keeps a store to one bus, by an `flock` on a file beside it that ends with the process.

    Unlike SQLite's own locks, it also tells two buses of one process apart.
    """

    def __init__(self, store: str) -> None:
        self._store = store
        self._path = store + "-lock"
        self._fd: int | None = None

    def acquire(self) -> None:
        import fcntl

        while self._fd is None:
            self._fd = fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                holder = os.pread(fd, 300, 0).decode(errors="replace")
                self.abandon()
                if not isinstance(error, BlockingIOError):
                    raise
                if holder == _this_process():
                    holder = f"another bus in this {holder}"
                raise StoreError(
                    f"The store {self._store} is held by {holder or 'another process'}. "
                    "Stop that one first, or give each bus a store of its own. To see its queues "
                    "and dead letters while it runs, use the routes of its --listen or "
                    "eventbus.web: eventbus dead list GROUP --url HOST:PORT"
                ) from None
            if not os.fstat(fd).st_nlink:
                # The last holder removed this file between our opening and our locking it.
                self.abandon()
        # A full disk must not keep a store from being drained.
        with suppress(OSError):
            os.ftruncate(self._fd, 0)
            os.write(self._fd, _this_process().encode(errors="replace"))

    def release(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.unlink(self._path)
            self.abandon()

    def abandon(self) -> None:
        """Close this process's handle alone. After a fork, the parent keeps the lock."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _this_process() -> str:
    # The arguments are left out, as they may hold a secret.
    program = os.path.basename(sys.argv[0] if sys.argv else "")[:100]
    named = "" if program in ("", "-c") else f" ({program})"
    return f"process {os.getpid()}{named} on {socket.gethostname()}"


class ReservedSpace:
    """Sets disk space aside in a nameless file, so that a store on a full disk can be drained.

    Even a removal is written to SQLite's write-ahead log. On a full disk that works only if the log
    can first be checkpointed and reused, for which the main file has to grow.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._size = 0

    def hold(self, size: int) -> None:
        """Reserve this many bytes and a margin. Raises `OSError` if the disk is too full."""
        if size + _RESERVE_STEP <= self._size or not hasattr(os, "posix_fallocate"):
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, size + 2 * _RESERVE_STEP)
        except OSError as error:
            # Some file systems cannot set space aside, and a store works on those too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.release()
                raise
        self._size = size + 2 * _RESERVE_STEP

    def release(self) -> None:
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            file.close()

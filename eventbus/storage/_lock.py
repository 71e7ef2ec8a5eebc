"""The lock that keeps a store to one bus, and says which."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

from eventbus._errors import StoreError


class Lock:
    """An `flock` on a file beside the store, so the system lets go of it when the process dies.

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
                raise StoreError(self._refusal(holder)) from None
            if not os.fstat(fd).st_nlink:
                # The last holder removed this file between our opening and our locking it.
                self.abandon()
        # A full disk must not keep a store from being drained.
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, 0)
            os.write(self._fd, _this_process().encode(errors="replace"))

    def release(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self.abandon()

    def abandon(self) -> None:
        """Close this process's handle alone. After a fork, the parent keeps the lock."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _refusal(self, holder: str) -> str:
        if holder == _this_process():
            holder = f"another bus in this {holder}"
        return (
            f"The store {self._store} is held by {holder or 'another process'}. "
            "Stop that one first, or give each bus a store of its own."
        )


def _this_process() -> str:
    # The arguments are left out, as they may hold a secret.
    program = os.path.basename(sys.argv[0] if sys.argv else "")[:100]
    named = "" if program in ("", "-c") else f" ({program})"
    return f"process {os.getpid()}{named} on {socket.gethostname()}"

"""One child process, as its parent holds it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

from eventbus._handling._processes._pipe import Pipe

_PROGRAM = (
    "import sys; ours, sys.path[:] = sys.argv[1:5], sys.argv[5:]; "
    "from eventbus._handling._processes._child import main; main(*map(int, ours))"
)


class Process:
    """A new interpreter, because a fork would inherit the locks that other threads hold.

    It leads a session of its own, so a terminal's Ctrl-C does not reach it, and whatever it starts
    can be killed with it.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pipes, fds = [], []
            for _ in range(2):
                near, far = socket.socketpair()
                pipes.append(Pipe(ours.enter_context(near)))
                fds.append(theirs.enter_context(far).fileno())
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, self._lifeline)
            fds.append(lifeline)
            python = [sys.executable, *["-O"] * sys.flags.optimize, "-c", _PROGRAM]
            self._child = subprocess.Popen(
                [*python, *map(str, (*fds, os.getpid(), *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
            ours.pop_all()
        self.calls, self.requests = pipes
        self.pid = self._child.pid
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._killed = False

    def kill(self) -> None:
        """From any thread, without waiting."""
        with self._lock:
            if not self._killed:  # Only once: after it is reaped, its id may be another's.
                self._killed = True
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                os.close(self._lifeline)

    def reap(self) -> int:
        """Kill what is left of it, and wait. Returns its exit status, or minus a signal."""
        self.kill()
        status = self._child.wait()
        self.calls.shut()
        self.requests.shut()
        self.ended.set()
        return status


def fate(status: int) -> str:
    """An exit status in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"

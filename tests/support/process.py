"""Child processes that cannot outlive the tests."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# The shell leaves a watcher in the new process group, then becomes the command. The watcher reads
# a pipe that only we hold, and kills the group when it closes, however we end. Unlike
# PR_SET_PDEATHSIG, this covers grandchildren, survives setuid and is tied to no thread.
_GUARD = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


class Process:
    """Run `command` in a process group of its own, appending its output to `log` if given."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        with log.open("ab") if log else contextlib.nullcontext() as output:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "guard", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def wait(self, timeout: float | None = None) -> int:
        return self._child.wait(timeout)

    def stop(self, timeout: float = 30) -> None:
        """Send SIGTERM and wait for the command to end; then kill whatever is left."""
        self._child.terminate()
        try:
            self._child.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the whole group."""
        lifeline = self._child.stdin
        if not lifeline.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            lifeline.close()
        self._child.wait()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

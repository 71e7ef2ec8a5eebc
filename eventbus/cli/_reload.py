"""`run --reload`: runs the same command in a child process, and replaces it when code changes.

The watcher holds one end of a pipe, the lifeline, and the child stops as on SIGTERM when that end
closes. So the child stops even if the watcher is killed.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator
from importlib.util import cache_from_source

from eventbus._errors import ConfigError
from eventbus._runtime.host import needs_unix

log = logging.getLogger("eventbus")

_LIFELINE = "_EVENTBUS_RELOAD_LIFELINE"
"""The environment variable that marks the child, and holds its descriptor of the lifeline."""
_EXIT_GRACE = 5
"""The seconds that a child has to close its connections and exit, after its time to drain."""


def follow_watcher() -> bool:
    """Whether a watcher started this process. If so, it gets SIGTERM when the lifeline closes."""
    if _LIFELINE not in os.environ:
        return False
    lifeline = int(os.environ.pop(_LIFELINE))
    os.set_inheritable(lifeline, False)

    def wait() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="eventbus-lifeline", daemon=True).start()
    return True


def watch(stop_timeout: float) -> None:
    """Run the child, and restart it at each change, until SIGTERM or SIGINT."""
    if problems := needs_unix("--reload", "Use WSL, or leave the option out."):
        raise ConfigError(*problems)
    stopping = False

    def on_signal(*_: object) -> None:
        nonlocal stopping
        if stopping:
            raise KeyboardInterrupt
        stopping = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    with contextlib.closing(_changes()) as changes:
        next(changes)  # Only now is the folder watched, so the child can miss no save.
        log.info("Watching the Python files in %s", os.getcwd())
        while not stopping:
            changed: list[str] = []
            with contextlib.closing(_Program(stop_timeout)) as child:
                while not (stopping or changed):
                    child.report_exit()
                    changed = next(changes)
                if not stopping:
                    log.info("Reloading: %s changed", ", ".join(changed))
            # Python trusts bytecode whose source has the same size and the same whole second.
            # This comes after the stop, since the old child could write the bytecode again.
            for path in changed:
                with contextlib.suppress(OSError):
                    os.remove(cache_from_source(os.path.abspath(path)))


def _changes() -> Generator[list[str]]:
    """Yield the Python files that have changed, often none, a few times a second."""
    import watchfiles

    folder, wanted = os.getcwd(), watchfiles.PythonFilter()
    # Given the filter, watchfiles would yield nothing while a log is being written, and would
    # ignore the whole of a project that lies below a folder such as `.tox`.
    for batch in watchfiles.watch(
        folder,
        watch_filter=None,
        debounce=400,
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        relative = ((change, os.path.relpath(path, folder)) for change, path in batch)
        yield sorted({path for change, path in relative if wanted(change, path)})


class _Program:
    """One run of the program, started as this process was."""

    def __init__(self, stop_timeout: float) -> None:
        self._timeout = stop_timeout + _EXIT_GRACE
        theirs, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                env=os.environ | {_LIFELINE: str(theirs)},
                pass_fds=[theirs],
                # Or Ctrl-C would reach it too, and a second signal cuts a drain short.
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def report_exit(self) -> None:
        """If the program has ended by itself, say so once."""
        if self._process.returncode is None and (code := self._process.poll()) is not None:
            self._kill_group()
            log.warning("The program exited with code %d. Save a file to start it again.", code)

    def close(self) -> None:
        """Let the program drain, and return when it has ended."""
        os.close(self._lifeline)
        if self._process.returncode is not None:
            return
        try:
            self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            log.warning("The program did not stop in %g s, and is killed.", self._timeout)
        finally:
            self._kill_group()

    def _kill_group(self) -> None:
        """End what is left of the program, and of the processes that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

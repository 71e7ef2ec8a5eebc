"""What all private brokers share: a scratch folder, ports and a life cycle."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from tests.support.ports import HOST, free_port, is_listening, release_port
from tests.support.process import Process
from tests.support.waiting import wait_until


class Server(ABC):
    """A broker that keeps its ports and data from construction until `close`.

    As a context manager it starts on entry and closes on exit.
    """

    host = HOST

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"eventbus-{type(self).__name__.lower()}-"))
        self._log_file = self.folder / "output.log"
        self._process: Process | None = None
        self._ports: list[int] = []
        self.port = self._claim_port()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def pid(self) -> int:
        assert self._process, "The broker was never started."
        return self._process.pid

    def log(self) -> str:
        """Everything that the broker has logged, over all its restarts."""
        return self._log_file.read_text(errors="replace") if self._log_file.exists() else ""

    def start(self, wait: bool = True) -> Self:
        """Start, unless running already, and by default wait until clients can connect."""
        if not self.running:
            self.kill()
            self._process = self._launch()
        if wait:
            wait_until(self._has_started, 100, lambda: self._failure("did not start"))
        return self

    def stop(self) -> None:
        """Shut down in good order, as an operator would."""
        if self._process:
            self._process.stop()

    def kill(self) -> None:
        """Crash, by SIGKILL."""
        if self._process:
            self._process.kill()

    def restart(self, kill: bool = False) -> None:
        if kill:
            self.kill()
        else:
            self.stop()
        self.start()

    def close(self) -> None:
        """Kill the broker and remove its data."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        while self._ports:
            release_port(self._ports.pop())

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def _launch(self) -> Process: ...

    def _is_ready(self) -> bool:
        return all(map(is_listening, self._ports))

    def _has_started(self) -> bool:
        if not self.running:
            raise RuntimeError(self._failure("ended while starting"))
        return self._is_ready()

    def _failure(self, what: str) -> str:
        log = self.log()
        excerpt = log if len(log) < 4000 else f"{log[:1500]}\n[...]\n{log[-2500:]}"
        return f"{type(self).__name__} {what}. Its log:\n{excerpt}"

    def _claim_port(self) -> int:
        self._ports.append(free_port())
        return self._ports[-1]

    def _write(self, name: str, *lines: str) -> Path:
        path = self.folder / name
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

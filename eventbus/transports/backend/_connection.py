"""Calls a backend, turns its exceptions into setbacks, and watches for a call that hangs."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from actors.ports import Outage, Refusal
from actors.stall import STALL_AFTER
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from actors.supervision._threads import Lock, Thread
from eventbus._broker import Broker
from eventbus.transports.backend import Backend

_CHECK_EVERY = 0.5
_BEHIND_A_HANDLER = "It may be waiting for a handler's transaction. In one, pass transaction=."


class BackendConnection:
    """One backend, with a thread that reports a slow call and aborts it after `timeout` seconds.

    A wait that the backend calls no obstacle, as for a handler's transaction, is aborted only if
    `strict`. That is for callers for whom the handler may itself be waiting.
    """

    def __init__(
        self,
        backend: Backend,
        broker: Broker,
        timeout: float,
        report: Callable[[str | None], None] = lambda why: None,
        *,
        strict: bool = False,
    ) -> None:
        self.backend = backend
        self._broker = broker
        self._timeout = timeout
        self._report = report
        self._strict = strict
        self._began: float | None = None
        self._aborted_for: str | None = None
        self._connected = False
        self._reporting = Lock()
        self._closing = False
        self._closed = threading.Event()

    def open(self, connect: Callable[[], None] | None = None) -> None:
        """Call `connect`, by default the backend's. Call `close` afterwards, even if it raises."""
        try:
            Thread(target=self._watch, name="eventbus-watchdog", daemon=True).start()
        except RuntimeError as error:
            raise Outage(f"No thread is left for a connection: {error}") from None
        with self.calling() as backend:
            (connect or backend.connect)()
        self._connected = True

    @contextlib.contextmanager
    def calling(self) -> Iterator[Backend]:
        """A block for one call of the backend. It raises nothing but a `Setback`."""
        self._began = monotonic()
        try:
            yield self.backend
        except Exception as error:
            if isinstance(error, Setback) and self._aborted_for is None:
                raise
            verb = "Lost the connection to" if self._connected else "Cannot connect to"
            why = self._aborted_for or self._broker._without_secrets(str(error) or repr(error))
            kind = Refusal if isinstance(error, PermissionError) else Outage
            raise kind(f"{verb} {self._broker._label}: {why}") from None
        finally:
            self._began = None

    def close(self, timeout: float) -> None:
        """Close the backend, and abort the attempt after `timeout` seconds. Never raises."""
        with self._reporting:
            self._closing, self._timeout = True, timeout
        with contextlib.suppress(Setback), self.calling() as backend:
            backend.close()
        self._closed.set()

    def _watch(self) -> None:
        reported = None
        while not self._closed.wait(_CHECK_EVERY):
            began, why = self._began, None
            waited = 0.0 if began is None else monotonic() - began
            if waited > min(STALL_AFTER, self._timeout):
                why = self.backend.obstacle()
            if self._strict and waited > self._timeout:
                why = why or f"A call has taken over {self._timeout:g} s. {_BEHIND_A_HANDLER}"
            if waited > self._timeout and (why or self._closing):
                self._aborted_for = why
                self.backend.abort()
            with self._reporting:
                if why != reported and self._connected and not self._closing:
                    self._report(why and f"{self._broker._label} is held up. {why}")
                    reported = why

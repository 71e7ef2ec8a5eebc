"""Making sessions exist, which takes connections of their own and so a thread of its own."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Refusal
from actors.supervision._threads import Thread
from actors.values import Failure
from eventbus.transports._dial import Dialer
from eventbus.transports.mqtt._encoder import Unsendable
from eventbus.transports.mqtt._sessions import Entry, Sessions
from eventbus.transports.mqtt._wire import BaseWire

if TYPE_CHECKING:
    from actors.ports import Flow, Host, Wait
    from actors.values import Source
    from eventbus._brokers._broker import Endpoint
    from eventbus.transports.mqtt._memory import Memory

_TRUST_SECONDS = 30.0
"""How long a session is taken to exist. On 3.1.1 nothing tells that somebody has deleted it."""


class Declaration:
    """Starts `Sessions.ensure`, and wakes the host when it has ended."""

    def __init__(
        self, memory: Memory, endpoint: Endpoint, host: Host, source: Source, *, private: bool
    ) -> None:
        self._dialer = Dialer(memory.broker)
        self._outcome: str | Exception | None = None
        sessions = Sessions(memory, self._dialer, endpoint)

        def run() -> None:
            try:
                self._outcome = sessions.ensure(source, private=private)
            except Exception as error:
                self._outcome = error
            host.wake()

        self._thread = Thread(target=run, name="Declaration", daemon=True)
        self._thread.start()

    def inbox(self) -> str | None:
        """The session's inbox, or None so far. Raises what went wrong."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def abort(self) -> None:
        """End it, and its thread."""
        self._dialer.abort()
        self._thread.join(0.5)


class Inboxes:
    """The topics that reach the sessions which a wire publishes to. It makes those first."""

    def __init__(self, memory: Memory, endpoint: Endpoint, host: Host) -> None:
        self._memory = memory
        self._endpoint = endpoint
        self._host = host
        self._running: tuple[Source, Declaration] | None = None
        self._refusal: tuple[str, Failure, float] | None = None

    def find(self, source: Source) -> str | None:
        """None so far: the host is woken when it is time to ask again. Raises `Unsendable`."""
        if self._running is not None and not self._has_ended(*self._running):
            return None
        inbox, until = self._memory.inboxes.get((source.name, source.dead), ("", 0.0))
        if (now := monotonic()) < until:
            return inbox
        if self._refusal and self._refusal[0] == source.name and now < self._refusal[2]:
            raise Unsendable(self._refusal[1])
        started = Declaration(self._memory, self._endpoint, self._host, source, private=True)
        self._running = source, started
        return None

    def call_off(self) -> None:
        """End the declaration that is running, if one is."""
        if self._running is not None:
            self._running[1].abort()
            self._running = None

    def _has_ended(self, source: Source, declaration: Declaration) -> bool:
        try:
            if (inbox := declaration.inbox()) is None:
                return False
            self._memory.inboxes[source.name, source.dead] = inbox, monotonic() + _TRUST_SECONDS
        except Refusal as refusal:
            self._refusal = source.name, Failure("refused", str(refusal)), monotonic() + 1
        self._running = None
        return True


class DeclaringWire(BaseWire):
    """Serves all flows that only declare. Its idle connection notices when the broker restarts."""

    def __init__(self, memory: Memory, host: Host) -> None:
        super().__init__(memory, host)
        self._flows: deque[Flow] = deque()
        self._running: tuple[Flow, Declaration] | None = None
        self._closing = False

    def open(self, flow: Flow) -> None:
        self._flows.append(flow)

    def close(self, flow: Flow) -> None:
        if self._running is not None and self._running[0] is flow:
            self._closing = True  # Or it could make the session again after a `delete`.
            return
        if flow in self._flows:
            self._flows.remove(flow)
        flow.ended()

    def disconnect(self, *, graceful: bool) -> None:
        if self._running is not None:
            self._running[1].abort()
        super().disconnect(graceful=graceful)

    def _enter(self, sessions: Sessions) -> Entry:
        return Entry(sessions.connect(), "")

    def _turn(self) -> Wait:
        client = self._entry.client
        client.read()
        client.take()
        if self._running is not None and self._has_ended(*self._running):
            self._running, self._closing = None, False
        if self._running is None and self._flows:
            flow = self._flows.popleft()
            assert flow.source is not None
            started = Declaration(
                self._memory, self._endpoint, self._host, flow.source, private=False
            )
            self._running = flow, started
        return client.finish_turn()

    def _has_ended(self, flow: Flow, declaration: Declaration) -> bool:
        try:
            if declaration.inbox() is None:
                return False
        except Refusal as refusal:
            flow.ended(None if self._closing else refusal)
            return True
        if self._closing:
            flow.ended()
        else:
            flow.opened()
        return True

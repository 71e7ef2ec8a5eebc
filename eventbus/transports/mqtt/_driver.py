"""What the three kinds of driver have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from actors.model import Failure
from actors.ports import Refusal, Wait
from actors.supervision._threads import Thread
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt._client_id_lock import in_use
from eventbus.transports.mqtt._codec import Unsendable
from eventbus.transports.mqtt._connection import Hangup
from eventbus.transports.mqtt._packets import MalformedPacket
from eventbus.transports.mqtt._sessions import Entry, Sessions

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.model import Outgoing, QueueSpec
    from actors.ports import ChannelHandle, DriverListener
    from actors.supervision import Setback
    from eventbus._broker import Endpoint
    from eventbus.transports.mqtt._client_id_lock import MqttState


class BaseDriver(ABC):
    """See `ConnectionDriver`. A subclass overrides the calls that its channels make."""

    _entry: Entry
    _endpoint: Endpoint

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        self._state = state
        self._listener = listener
        self._dialer = Dialer(state.broker)
        self._connected = False
        self._rivalled = False

    def connect(self) -> str:
        self._entry = self._dialer.first(self._attempt)
        self._connected = True
        return self._endpoint.label

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._entry.client.stream.fileno()

    def turn(self) -> Wait:
        try:
            wait = self._turn()
        except MalformedPacket as error:
            raise self._entry.client.protocol_error(error) from None
        except Hangup as hangup:
            raise self._judge(hangup) from None
        if (holder := self._entry.holder) is None:
            return wait
        left = holder.rivalled_for
        if self._rivalled != bool(left):
            self._rivalled = bool(left)
            self._listener.hindered(self._rivalry() if left else None)
        if left and (wait.timeout is None or left < wait.timeout):
            return wait._replace(timeout=left)
        return wait

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        raise TypeError(f"{type(self).__name__} does not publish")

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        raise TypeError(f"{type(self).__name__} delivers nothing")

    def resize(self, handle: ChannelHandle, window: int) -> None:
        raise TypeError(f"{type(self).__name__} delivers nothing")

    def probe(self, answer: Callable[[float | None], None]) -> None:
        answer(None)

    def disconnect(self, *, graceful: bool) -> None:
        if self._connected:
            self._connected = False
            if graceful:
                self._entry.queue_disconnect()
                self._entry.client.leave()
            self._entry.client.close()

    @abstractmethod
    def _enter(self, sessions: Sessions) -> Entry:
        """Connect to one host."""

    @abstractmethod
    def _turn(self) -> Wait:
        """As `turn`. It may also raise `MalformedPacket`."""

    def _judge(self, hangup: Hangup) -> Setback:
        return self._state.takeovers.judge(self._entry.client_id, hangup, guess=self._entry.guess)

    def _rivalry(self) -> str:
        return in_use(self._entry.client_id)

    def _attempt(self, endpoint: Endpoint) -> Entry:
        self._endpoint = endpoint
        return self._enter(Sessions(self._state, self._dialer, endpoint))


_TRUST_SECONDS = 30.0
"""How long a session is taken to exist. On 3.1.1 nothing tells that somebody has deleted it."""


class Declaration:
    """Starts `Sessions.declare`, and wakes the host when it has ended."""

    def __init__(
        self,
        state: MqttState,
        endpoint: Endpoint,
        listener: DriverListener,
        spec: QueueSpec,
        *,
        private: bool,
    ) -> None:
        self._dialer = Dialer(state.broker)
        self._outcome: str | Exception | None = None
        sessions = Sessions(state, self._dialer, endpoint)

        def run() -> None:
            try:
                self._outcome = sessions.declare(spec, private=private)
            except Exception as error:
                self._outcome = error
            listener.wake()

        self._thread = Thread(target=run, name="Declaration", daemon=True)
        self._thread.start()

    def direct_topic(self) -> str | None:
        """The session's direct_topic, or None so far. Raises what went wrong."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def abort(self) -> None:
        """End it, and its thread."""
        self._dialer.abort()
        self._thread.join(0.5)


class Inboxes:
    """The topics that reach the sessions which a driver publishes to. It makes those first."""

    def __init__(self, state: MqttState, endpoint: Endpoint, listener: DriverListener) -> None:
        self._state = state
        self._endpoint = endpoint
        self._listener = listener
        self._running: tuple[QueueSpec, Declaration] | None = None
        self._refusal: tuple[str, Failure, float] | None = None

    def find(self, spec: QueueSpec) -> str | None:
        """None so far: the host is woken when it is time to ask again. Raises `Unsendable`."""
        if self._running is not None and not self._has_ended(*self._running):
            return None
        direct_topic, until = self._state.declared.get((spec.name, spec.dead), ("", 0.0))
        if (now := monotonic()) < until:
            return direct_topic
        if self._refusal and self._refusal[0] == spec.name and now < self._refusal[2]:
            raise Unsendable(self._refusal[1])
        started = Declaration(self._state, self._endpoint, self._listener, spec, private=True)
        self._running = spec, started
        return None

    def call_off(self) -> None:
        """End the declaration that is running, if one is."""
        if self._running is not None:
            self._running[1].abort()
            self._running = None

    def _has_ended(self, spec: QueueSpec, declaration: Declaration) -> bool:
        try:
            if (direct_topic := declaration.direct_topic()) is None:
                return False
            self._state.declared[spec.name, spec.dead] = direct_topic, monotonic() + _TRUST_SECONDS
        except Refusal as refusal:
            self._refusal = spec.name, Failure("refused", str(refusal)), monotonic() + 1
        self._running = None
        return True


class DeclaringDriver(BaseDriver):
    """Serves all channels that only declare. Its idle connection notices when the broker
    restarts.
    """

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        super().__init__(state, listener)
        self._handles: deque[ChannelHandle] = deque()
        self._running: tuple[ChannelHandle, Declaration] | None = None
        self._closing = False

    def open(self, handle: ChannelHandle) -> None:
        self._handles.append(handle)

    def close(self, handle: ChannelHandle) -> None:
        if self._running is not None and self._running[0] is handle:
            self._closing = True  # Or it could make the session again after a `delete`.
            return
        if handle in self._handles:
            self._handles.remove(handle)
        handle.ended()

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
        if self._running is None and self._handles:
            handle = self._handles.popleft()
            assert handle.queue is not None
            started = Declaration(
                self._state, self._endpoint, self._listener, handle.queue, private=False
            )
            self._running = handle, started
        return client.finish_turn()

    def _has_ended(self, handle: ChannelHandle, declaration: Declaration) -> bool:
        try:
            if declaration.direct_topic() is None:
                return False
        except Refusal as refusal:
            handle.ended(None if self._closing else refusal)
            return True
        if self._closing:
            handle.ended()
        else:
            handle.opened()
        return True

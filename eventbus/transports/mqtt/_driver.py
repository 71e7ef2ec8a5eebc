"""What all MQTT drivers have in common, and the driver that only declares."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from actors.messages import Acks, ChannelHandle
from actors.model import Outgoing, QueueSpec
from actors.ports import DriverListener, Outage, Refusal, Wait
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from actors.supervision._threads import Thread
from eventbus._broker import Endpoint
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt import _sessions
from eventbus.transports.mqtt._client_id_lock import ClientIdInUse, LockHolder
from eventbus.transports.mqtt._connection import (
    Hangup,
    MqttClient,
    MqttContext,
    require_several_connections,
)
from eventbus.transports.mqtt._packets import MalformedPacket
from eventbus.transports.mqtt._state import MqttState

_TAKEN_OVER = 0x8E
_INFERRED_TAKEOVERS = 4
"""This many plain closes in a short time count as a conflict over the client id."""


def no_later_than(wait: Wait, deadline: float) -> Wait:
    """Shorten a wait so that it ends by `deadline`, a time on `time.monotonic`."""
    left = max(deadline - monotonic(), 0.0)
    return wait._replace(timeout=left) if wait.timeout is None or left < wait.timeout else wait


class Declaration:
    """Runs `_sessions.declare`, which blocks, on a thread. Wakes the listener when it has ended."""

    def __init__(
        self, context: MqttContext, listener: DriverListener, spec: QueueSpec, *, private: bool
    ) -> None:
        self.spec = spec
        self._context = context._replace(dialer=Dialer(context.state.broker))
        self._outcome: str | Exception | None = None

        def run() -> None:
            try:
                self._outcome = _sessions.declare(self._context, spec, private=private)
            except Exception as error:
                self._outcome = error
            listener.wake()

        self._thread = Thread(target=run, name="Declaration", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise Outage(f"No thread is left to declare {spec.name!r}: {error}.") from None

    def result(self) -> str | Refusal | None:
        """The topic that reaches the session, a refusal, or None so far. Raises any other error."""
        if (outcome := self._outcome) is None or isinstance(outcome, str | Refusal):
            return outcome
        raise outcome

    def abort(self) -> None:
        """End the declaration and its thread."""
        self._context.dialer.abort()
        self._thread.join(0.5)


class BaseDriver(ABC):
    """Implements `ConnectionDriver`. A subclass overrides the calls that its channels make."""

    _client: MqttClient
    _subscribes = True

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        self._state = state
        self._listener = listener
        self._dialer = Dialer(state.broker)
        self._declaration: Declaration | None = None
        self._connected = False
        self._obstacle: str | None = None
        """Why a subclass cannot go on, though it is connected."""
        self._blocked: str | None = None

    def connect(self) -> str:
        def attempt(endpoint: Endpoint) -> MqttClient:
            context = MqttContext(self._state, self._dialer, endpoint, self._listener)
            require_several_connections(context, subscribes=self._subscribes)
            return self._connect(context)

        self._client = self._dialer.first(attempt)
        self._connected = True
        return self._client.label + self._client.remark

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._client.socket.fileno()

    def turn(self) -> Wait:
        client = self._client
        try:
            wait = self._turn()
        except MalformedPacket as error:
            raise client.protocol_error(error) from None
        except Hangup as hangup:
            raise self._classify(hangup) from None
        why = self._obstacle
        until = client.conflict_until if isinstance(client, LockHolder) else 0.0
        if until and monotonic() < until:
            why, wait = self._conflict_text(), no_later_than(wait, until)
        if why != self._blocked:
            self._blocked = why
            self._listener.set_blocked(why)
        return wait

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        raise TypeError(f"{type(self).__name__} does not publish")

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        raise TypeError(f"{type(self).__name__} delivers nothing")

    def resize(self, handle: ChannelHandle, window: int) -> None:
        raise TypeError(f"{type(self).__name__} delivers nothing")

    def count_members(self, handle: ChannelHandle) -> None:
        handle.counted(others=False)  # Each member has a session of its own.

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        raise TypeError(f"{type(self).__name__} has no queue that rebinds")

    def probe(self, answer: Callable[[float | None], None]) -> None:
        answer(None)

    def disconnect(self, *, graceful: bool) -> None:
        self._abort_declaration()
        if self._connected:
            self._connected = False
            if graceful:
                self._client.disconnect()
            self._client.close()

    def _connect(self, context: MqttContext) -> MqttClient:
        return MqttClient(context)

    @abstractmethod
    def _turn(self) -> Wait:
        """Do the work of `turn`. It may also raise `MalformedPacket`."""

    def _abort_declaration(self) -> None:
        if self._declaration is not None:
            self._declaration.abort()
            self._declaration = None

    def _classify(self, hangup: Hangup, *, infer: bool = True) -> Setback:
        """Decide what a hang-up means. One session takeover is an outage, and more are a conflict.

        Most brokers just close the older connection, so with `infer` such closes may count too.
        """
        client_id, told = self._client.options.client_id, hangup.code == _TAKEN_OVER
        inferred = infer and self._client.infer_takeovers and hangup.orderly and hangup.code is None
        takeovers = self._state.count_takeover(client_id, suspected=told or inferred)
        if takeovers < (2 if told else _INFERRED_TAKEOVERS):
            return hangup
        return ClientIdInUse(
            f"{hangup} That keeps happening, so another client {'is' if told else 'seems to be'} "
            f"taking over the client id {client_id!r}. Give each process a client_id of its own."
        )

    def _conflict_text(self) -> str:
        return _sessions.in_use(self._client.options.client_id)


class DeclaringDriver(BaseDriver):
    """Serves the channels that only declare. Its idle connection notices a broker's restart."""

    def __init__(self, state: MqttState, listener: DriverListener) -> None:
        super().__init__(state, listener)
        self._handles: deque[ChannelHandle] = deque()
        """The channels that have yet to open. A running declaration is for the first."""
        self._closing = False

    def open(self, handle: ChannelHandle) -> None:
        self._handles.append(handle)

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if self._declaration is not None and self._handles[0] is handle:
            self._closing = True  # It must end first, or it could undo a `delete` that follows.
            return
        if handle in self._handles:
            self._handles.remove(handle)
        handle.ended()

    def _turn(self) -> Wait:
        client = self._client
        client.read()
        client.take()
        if self._declaration is not None and (result := self._declaration.result()) is not None:
            handle = self._handles.popleft()
            if self._closing:
                handle.ended()
            elif isinstance(result, Refusal):
                handle.ended(result)
            else:
                handle.opened()
            self._declaration, self._closing = None, False
        if self._declaration is None and self._handles:
            spec = self._handles[0].queue
            assert spec is not None
            self._declaration = Declaration(client.context, self._listener, spec, private=False)
        return client.finish_turn()

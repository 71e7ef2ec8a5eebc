"""What the three kinds of driver have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from actors.ports import Wait
from eventbus.transports._dial import Dialer
from eventbus.transports.mqtt._client import Hangup
from eventbus.transports.mqtt._packets import MalformedPacket
from eventbus.transports.mqtt._rivals import in_use
from eventbus.transports.mqtt._sessions import Entry, Sessions

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Acks
    from actors.ports import ChannelHandle, DriverListener
    from actors.supervision import Setback
    from actors.values import Outgoing
    from eventbus._brokers._broker import Endpoint
    from eventbus.transports.mqtt._memory import Memory


class BaseDriver(ABC):
    """See `ConnectionDriver`. A subclass overrides the calls that its channels make."""

    _entry: Entry
    _endpoint: Endpoint

    def __init__(self, memory: Memory, listener: DriverListener) -> None:
        self._memory = memory
        self._listener = listener
        self._dialer = Dialer(memory.broker)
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
            raise self._entry.client.garbled(error) from None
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
                self._entry.say_goodbye()
                self._entry.client.leave()
            self._entry.client.close()

    @abstractmethod
    def _enter(self, sessions: Sessions) -> Entry:
        """Connect to one host."""

    @abstractmethod
    def _turn(self) -> Wait:
        """As `turn`. It may also raise `MalformedPacket`."""

    def _judge(self, hangup: Hangup) -> Setback:
        return self._memory.takeovers.judge(self._entry.client_id, hangup, guess=self._entry.guess)

    def _rivalry(self) -> str:
        return in_use(self._entry.client_id)

    def _attempt(self, endpoint: Endpoint) -> Entry:
        self._endpoint = endpoint
        return self._enter(Sessions(self._memory, self._dialer, endpoint))

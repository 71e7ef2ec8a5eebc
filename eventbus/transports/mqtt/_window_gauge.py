"""Measures how many unacked events a broker sends, where it does not announce that.

A subscription that gets nothing more cannot otherwise tell a full window from a lack of events.
"""

import contextlib
import math
import secrets

from actors.messages import ChannelHandle
from actors.ports import Wait
from actors.supervision import Actor, Setback
from actors.supervision._clock import monotonic
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt import _topology
from eventbus.transports.mqtt._connection import MqttClient, MqttContext
from eventbus.transports.mqtt._driver import no_later_than
from eventbus.transports.mqtt._packets import PUBACK
from eventbus.transports.mqtt._paho import ConnectOptions, Filter

_QUIET = 1.0
"""After so many seconds with no delivery, a window may be full."""
_LATE = 2.0
"""A test event that takes longer than this counts as held back."""
_LEAST, _MOST = 64, 65_535
_AT_ONCE = 10


class WindowGauge:
    """Has the limit measured when one consuming connection may have reached it."""

    def __init__(self, context: MqttContext, handle: ChannelHandle) -> None:
        self._context, self._handle = context, handle
        self._test: _WindowTest | None = None
        self._unacked, self._since = 0, 0.0

    def turn(self, unacked: int, wait: Wait) -> Wait:
        """Take the count of unacked events. Returns the wait, shortened to the next check."""
        if unacked < (self._test.again_from if self._test else 2):
            return wait
        if unacked != self._unacked:
            self._unacked, self._since = unacked, monotonic()
        elif monotonic() >= self._since + _QUIET:
            self._since = monotonic()
            if self._test is None or not self._test.ref.is_alive():
                size = min(max(2 * unacked, _LEAST), _MOST)
                self._test = _WindowTest(self._context, self._handle, size)
                with contextlib.suppress(RuntimeError):  # No thread is left.
                    self._test.spawn()
        return no_later_than(wait, self._since + _QUIET)

    def close(self) -> None:
        """Call off a test that is under way."""
        if self._test:
            self._test.interrupt()


class _WindowTest(Actor):
    """Sends itself `size` empty events in a clean session, acks none, and counts what comes."""

    def __init__(self, context: MqttContext, handle: ChannelHandle, size: int) -> None:
        super().__init__()
        self.again_from: float = size
        """From how many unacked events its result says too little."""
        self._context = context._replace(dialer=Dialer(context.state.broker), listener=None)
        self._handle, self._size = handle, size

    def on_start(self) -> None:
        count = 0
        with contextlib.suppress(Setback):
            count = self._measure()
        if count < self._size or count == _MOST:
            self.again_from = math.inf
        if count:  # With none, the topic is forbidden.
            self._handle.capped(count if count < self._size else _MOST)
        self.stop()

    def interrupt(self) -> None:
        self._context.dialer.abort()

    def _measure(self) -> int:
        state = self._context.state
        topic = f"{state.private.root}~window/{secrets.token_hex(8)}/in{_topology.END}"
        sent = delivered = confirmed = 0

        def has_all() -> bool:
            nonlocal delivered, confirmed
            for first, _ in client.take():
                confirmed += first == PUBACK
                delivered += first != PUBACK
            return delivered >= sent and confirmed >= sent

        with MqttClient(self._context, ConnectOptions(state.client_id(), window=_MOST)) as client:
            client.subscribe([Filter(topic)])
            while sent < self._size and delivered >= sent:
                for _ in range(min(_AT_ONCE, self._size - sent)):
                    client.publish(topic, b"", sent := sent + 1)
                client.expect(lambda: has_all() or confirmed >= sent)
                if not client.until(has_all, _LATE):
                    client.round_trip()  # The broker may only have paused.
                    has_all()
        return delivered

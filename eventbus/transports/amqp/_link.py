"""One logged-in connection: splits what arrives into frames, and shares it among channels."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from typing import TYPE_CHECKING

from actors.ports import Outage, Wait
from eventbus.transports._amqp_limits import FRAME_SIZE, Malformed
from eventbus.transports._stream import BULK, Chunk, SocketStream, lost, silent
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._channel import AmqpChannel, Listener
from eventbus.transports.amqp._coalescing import ReadCoalescer
from eventbus.transports.amqp._frames import BEAT, HEAD, HEADER, METHOD, CloseReason
from eventbus.transports.amqp._heartbeat import Heartbeat

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus.transports.amqp._kombu import Login

# A header frame can be over the agreed size, as the broker adds to it and never splits it.
# What is past this is skipped, which spoils that one message and not the connection.
_LONGEST_HEADER = 2 * FRAME_SIZE


class HungUp(Outage):
    """The broker closed the connection, and said why."""

    def __init__(self, label: str, fault: CloseReason) -> None:
        super().__init__(f"{label} closed the connection: {fault.text}")
        self.fault = fault


class AmqpConnection:
    """Nothing here blocks but `persist` and `leave`."""

    def __init__(self, login: Login, hindered: Callable[[str | None], None]) -> None:
        self.login = login
        self.out: deque[Chunk] = deque()
        """What waits to be written."""
        self.channels: dict[int, AmqpChannel] = {}
        self.reserved = min(max(login.channel_max // 64, 1), 32)
        """How many channels are kept for the `AdminChannels`."""
        self._spare = list(range(self.reserved, 0, -1))
        self._freed: deque[int] = deque()
        self._highest = self.reserved
        self._hindered = hindered
        self.coalescer = ReadCoalescer()
        self._stream = SocketStream(login.sock)
        self._heartbeat = Heartbeat(login.heartbeat, time.monotonic())
        self._has_read = False
        """Whether the last turn did. If writes alone put reading off, it is for one turn."""
        self._rest = b""
        self._skip = 0
        """How many bytes of an overlong header frame are still to come."""
        self._touched: dict[AmqpChannel, None] = {}
        self._ended = False

    def open(self, listener: Listener, *, reserved: bool = False) -> AmqpChannel | None:
        """A channel that can be used at once, or None if all are taken."""
        if reserved:
            number = self._spare.pop() if self._spare else 0
        elif self._freed:
            number = self._freed.popleft()
        elif self._highest < self.login.channel_max:
            number = self._highest = self._highest + 1
        else:
            number = 0
        if not number:
            return None
        channel = self.channels[number] = AmqpChannel(number, self.out, listener, self._release)
        return channel

    def exchange(self) -> None:
        """Write what is queued, take in what has arrived, and write what that led to."""
        # A turn with something to write was not caused by the socket, which will cause its own.
        early = (self.out and self._has_read) or time.monotonic() < self.coalescer.rest_until
        self._has_read = self._stream.unread or not early
        try:
            self._write()
        except Outage:
            self._receive()  # The broker may have said why.
            raise
        if self._has_read:
            self._receive()
            self._write()

    def wait(self, due: float | None) -> Wait:
        """Keep the heartbeat, and say how long to wait: until `due` at the latest."""
        now, heartbeat, stream = time.monotonic(), self._heartbeat, self._stream
        if heartbeat.missed:
            raise silent(self.login.label, heartbeat.timeout)
        if heartbeat.owed(now):
            heartbeat.spoke = now
            if not (stream.unwritten or self.out):
                self.out.append(_frames.HEARTBEAT)
                self._write()
        if (beat := heartbeat.due) is not None and (due is None or beat < due):
            due = beat
        if resting := now < (rested := self.coalescer.rest_until):
            due = rested if due is None else min(due, rested)
        timeout = 0 if stream.unread else None if due is None else max(due - now, 0)
        return Wait(timeout, not resting, bool(stream.unwritten or self.out))

    def persist(self, done: Callable[[], object], deadline: float) -> bool:
        """Block, and go on exchanging, until `done` or the deadline. Returns whether it is done."""
        self.exchange()
        while not done():
            if time.monotonic() >= deadline:
                return False
            self._stream.block(self.wait(deadline))
            self.exchange()
        return True

    def leave(self, deadline: float) -> None:
        """Write what is queued, and take leave."""
        # Closing the connection would cut off what its channels have yet to work through.
        for channel in self.channels.values():
            channel.listener = Listener()
            channel.close()
        self.persist(lambda: not self.channels, deadline)
        self.out.append(_frames.frame(METHOD, 0, _frames.GOODBYE.method))
        self.persist(lambda: self._ended, deadline)

    def close(self) -> None:
        """Release the socket and the buffers now: channels and their users refer to each other."""
        self._stream.close()
        self.out.clear()
        self.channels.clear()
        self._rest = b""

    def _release(self, channel: AmqpChannel) -> None:
        del self.channels[channel.number]
        (self._spare if channel.number <= self.reserved else self._freed).append(channel.number)

    def _write(self) -> None:
        if self.out or self._stream.unwritten:
            self._heartbeat.spoke = time.monotonic()
            try:
                self._stream.write(self._gather)
            except OSError as error:
                raise lost(self.login.label, error) from None

    def _gather(self) -> Chunk:
        chunks, size = [], 0
        while self.out and size < BULK:
            chunks.append(self.out.popleft())
            size += len(chunks[-1])
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)

    def _receive(self) -> None:
        now = time.monotonic()
        try:
            fresh = self._stream.read()
        except OSError as error:
            raise lost(self.login.label, error) from None
        self._heartbeat.listened(now, heard=bool(fresh))
        if fresh:
            data = self._rest + fresh
            try:
                at = self._split(data)
                self._rest, self._skip = data[at:], max(at - len(data), 0)
            except Malformed as error:
                raise Outage(f"{self.login.label} broke the protocol: {error}.") from None
            finally:
                touched, self._touched = self._touched, {}
                for channel in touched:
                    channel.listener.on_lull()

    def _split(self, data: bytes) -> int:
        """Pass on the whole frames. Returns where the next starts, perhaps past the data."""
        at = self._skip
        while len(data) - at > 7:
            kind, number, size = HEAD.unpack_from(data, at)
            if size > (most := self.login.frame_size) and kind != HEADER:
                raise Malformed(f"a frame has {size} bytes, and {most} were agreed")
            kept = min(size, _LONGEST_HEADER) if kind == HEADER else size
            end = at + 7 + kept
            if end >= len(data):
                break
            if data[end] != 0xCE and kept == size:
                raise Malformed("a frame does not end where it says")
            if channel := self.channels.get(number):
                self._touched[channel] = None
                if kind == METHOD and (stop := channel.listener.on_bulk(data, at)) != at:
                    at = stop
                    continue
                channel.receive(kind, data[at + 7 : end])
            elif number == 0 and kind != BEAT:
                self._on_method(data[at + 7 : end])
            at += size + _frames.OVERHEAD
        return at

    def _on_method(self, method: bytes) -> None:
        code = method[:4]
        if code == _frames.CONNECTION_CLOSE:
            self.out.append(_frames.frame(METHOD, 0, _frames.CONNECTION_CLOSE_OK))
            with contextlib.suppress(Outage):
                self._write()
            raise HungUp(self.login.label, CloseReason.of(method))
        if code == _frames.CONNECTION_CLOSE_OK:
            self._ended = True
        elif code == _frames.BLOCKED:
            why = _frames.texts(method, 4, 1)[0].decode(errors="replace")
            self._hindered(f"Publishing is blocked by an alarm on the broker: {why}.")
        elif code == _frames.UNBLOCKED:
            self._hindered(None)

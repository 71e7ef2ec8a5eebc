"""One logged-in connection: splits what arrives into frames, and passes them to its channels."""

from __future__ import annotations

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from actors.ports import Outage, Wait
from actors.supervision._clock import monotonic
from eventbus.transports._amqp_common import FRAME_SIZE, LARGEST_BODY, Malformed
from eventbus.transports._network import BULK, Chunk, SocketStream, lost, silent
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import BEAT, BODY, HEAD, HEADER, METHOD, AmqpCall, CloseReason

# A header frame can be over the agreed size, as the broker adds to it and never splits it.
# What is past this is skipped, which spoils that one message and not the connection.
_LONGEST_HEADER = 2 * FRAME_SIZE
_WITH_CONTENT = (_frames.DELIVER, _frames.RETURN, _frames.GET_OK)
_CONFIRMS = (_frames.ACK, _frames.NACK)
_CONFIRM_SIZE = 13

REPLY_TIMEOUT = 30.0
"""How many seconds an admin operation waits for each reply."""
READ_DELAY = 0.001
"""How many seconds deliveries gather in the socket during a burst."""
MIN_BURST = 16
"""How many deliveries within `READ_DELAY` make a burst."""
MIN_WINDOW = 256
"""The least window for which reads are delayed. The broker could fill a smaller one, and idle."""

TOO_FEW_CHANNELS = "The broker allows too few channels. Raise its channel_max."

OnReplies: TypeAlias = Callable[[list[bytes]], object]


class Login(NamedTuple):
    """An open socket, and what was agreed for its connection at the login."""

    sock: socket.socket
    label: str
    heartbeat: int
    frame_size: int
    channel_max: int
    user: str | None = None
    rabbitmq_version: tuple[int, ...] = ()
    """The major and minor version. It is empty for other brokers."""


class ConnectionClosed(Outage):
    """The broker closed the connection, and said why."""

    def __init__(self, label: str, reason: CloseReason) -> None:
        super().__init__(f"{label} closed the connection: {reason.text}")
        self.reason = reason


def unanswered(label: str) -> Outage:
    """Return the error for a reply that did not come within `REPLY_TIMEOUT`."""
    return Outage(f"{label} did not answer within {REPLY_TIMEOUT:.0f} s.")


class Listener:
    """The user of a channel. Its methods are called on the connection's thread."""

    def on_bulk(self, data: bytes, at: int) -> int:
        """Take whole frames from the method frame at `at`, as a fast path. Returns their end."""
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        """Take a delivery, a returned publish, or the message of a basic.get-ok."""

    def on_confirm(self, method: bytes) -> None:
        """Take a basic.ack or a basic.nack."""

    def on_cancel(self) -> None:
        """The broker has cancelled a consumer."""

    def flush(self) -> None:
        """Pass on what was gathered. Called at the end of a read, and before a reply or close."""

    def on_closed(self, reason: CloseReason | None) -> None:
        """The channel is gone, and its number is free. `reason` is None if this side closed it."""


class AmqpChannel:
    """One channel, which opens as it is made. RabbitMQ lets calls follow without waiting."""

    def __init__(self, connection: AmqpConnection, number: int, listener: Listener) -> None:
        self.number = number
        self.listener = listener
        self.closing = False
        self.closed_by_broker = False
        self.replies = 0
        """How many replies the broker has sent."""
        self._out, self._release = connection.out, connection._release
        self._on_refusal = connection.on_refusal
        self._batches: deque[tuple[int, list[bytes], OnReplies | None]] = deque()
        """For calls that were sent together: how many replies are due, those so far, and `done`."""
        self._method = b""
        self._properties: bytes | None = None
        self._pieces: list[bytes] = []
        self._missing = 0
        self.call([_frames.OPEN_CHANNEL])

    @property
    def awaits_reply(self) -> bool:
        """Whether any call is unanswered."""
        return bool(self._batches)

    def call(self, calls: Sequence[AmqpCall], done: OnReplies | None = None) -> list[bytes]:
        """Send at least one call. Returns the list that fills with their replies.

        Replies are counted and not matched, since RabbitMQ lets some overtake a consume-ok.
        """
        self._out.append(b"".join([_frames.frame(METHOD, self.number, c.method) for c in calls]))
        self._batches.append((sum(not call.nowait for call in calls), [], done))
        return self._batches[-1][1]

    def close(self) -> None:
        """Ask the broker to close the channel. From now on the listener gets only `on_closed`."""
        if not self.closing:
            self.closing = True
            self._out.append(_frames.frame(METHOD, self.number, _frames.CLOSE_CHANNEL.method))

    def receive(self, kind: int, payload: bytes) -> None:
        """Take a frame. Raises `Malformed` if the protocol does not allow it here."""
        if kind == METHOD and not self._method:
            if payload[:4] in _WITH_CONTENT:
                self._method = payload
            else:
                self._on_method(payload)
            return
        if kind == HEADER and self._method and self._properties is None:
            self._missing, self._properties = int.from_bytes(payload[4:12]), payload[12:]
            if self._missing > LARGEST_BODY:
                raise Malformed(f"a body has {self._missing} bytes, over {LARGEST_BODY}")
        elif kind == BODY and self._properties is not None and len(payload) <= self._missing:
            self._pieces += [payload] if payload else ()
            self._missing -= len(payload)
        else:
            raise Malformed("a frame is out of turn")
        if not self._missing:
            method, properties, pieces = self._method, self._properties, self._pieces
            self._method, self._properties, self._pieces = b"", None, []
            if not self.closing:
                self.listener.on_content(method, properties, b"".join(pieces))
                if method[:4] == _frames.GET_OK:
                    self._on_reply(method)

    def _on_method(self, method: bytes) -> None:
        code = method[:4]
        if code == _frames.CHANNEL_CLOSE:
            self.closed_by_broker = True
            self.listener.flush()  # It may write, which after the close-ok would be an error.
            self._out.append(_frames.frame(METHOD, self.number, _frames.CHANNEL_CLOSE_OK))
            if not self.closing:  # If two closes have crossed, ours is still answered.
                self._on_refusal(reason := CloseReason.of(method))
                self._end(reason)
        elif code == _frames.CHANNEL_CLOSE_OK:
            self.listener.flush()
            self._end(None)
        elif self.closing:
            return
        elif code in _CONFIRMS:
            if len(method) != _CONFIRM_SIZE:
                raise Malformed("a confirm has the wrong size")
            self.listener.on_confirm(method)
        elif code == _frames.CANCEL:
            self.listener.on_cancel()
        else:
            self._on_reply(method)

    def _on_reply(self, method: bytes) -> None:
        self.replies += 1
        if self._batches:
            size, replies, done = self._batches[0]
            replies.append(method)
            if len(replies) == size:
                self._batches.popleft()
                if done:
                    self.listener.flush()
                    done(replies)

    def _end(self, reason: CloseReason | None) -> None:
        self.closing = True
        self._batches.clear()
        self._release(self)
        self.listener.on_closed(reason)


class ReadCoalescer:
    """Decides when to let deliveries gather in the socket. It does no I/O, and reads no clock.

    RabbitMQ writes about four small deliveries at a time, and a write that has to wake the reader
    costs both sides more than the deliveries do. A lone event, or a burst of a few, never waits.
    """

    def __init__(self) -> None:
        self.next_read = 0.0
        """The monotonic time before which nothing is read."""
        self._since = 0.0
        self._count = 0

    def note(self, count: int, window: int, now: float) -> None:
        """Count the deliveries that a read has brought for a consumer with this window."""
        if window < MIN_WINDOW:
            return
        if now - self._since > READ_DELAY:
            self._since, self._count = now, 0
        self._count += count
        if self._count >= MIN_BURST:
            self.next_read = now + READ_DELAY


class AmqpConnection:
    """Drives the socket and its channels. Only the methods that use `run_until` block."""

    def __init__(
        self,
        login: Login,
        set_blocked: Callable[[str | None], None],
        on_refusal: Callable[[CloseReason], None] = lambda _: None,
    ) -> None:
        self.login = login
        self.on_refusal = on_refusal
        """Called before the listener when the broker closes a channel. It may raise a `Setback`."""
        self.out: deque[Chunk] = deque()
        """The frames that wait to be written."""
        self.channels: dict[int, AmqpChannel] = {}
        self.reserved = min(max(login.channel_max // 64, 1), 32)
        """How many channels are kept for declarations."""
        self._spare = list(range(self.reserved, 0, -1))
        self._freed: deque[int] = deque()
        self._last_resort: deque[int] = deque()
        """The numbers of channels that the broker has closed. RabbitMQ may still write deliveries
        for such a channel, which would shift the tags of a new one with its number."""
        self._unused = iter(range(self.reserved + 1, login.channel_max + 1))
        self._set_blocked = set_blocked
        self.coalescer = ReadCoalescer()
        self._stream = SocketStream(login.sock)
        self._last_sent = self._last_received = self._last_read = monotonic()
        self._has_read = False
        """Whether the last turn read. Writes put reading off for one turn at most."""
        self._partial = b""
        self._skip = 0
        """How many bytes of an overlong header frame are still to come."""
        self._touched: dict[AmqpChannel, None] = {}
        self._close_confirmed = False

    def open(self, listener: Listener, *, reserved: bool = False) -> AmqpChannel | None:
        """Open a channel that can be used at once. Returns None if all numbers are taken."""
        if reserved:
            number = self._spare.pop() if self._spare else 0
        else:
            number = self._freed.popleft() if self._freed else next(self._unused, 0)
            if not number and self._last_resort:
                number = self._last_resort.popleft()
        if not number:
            return None
        channel = self.channels[number] = AmqpChannel(self, number, listener)
        return channel

    def exchange(self) -> None:
        """Write what is queued, take in what has arrived, and write what that led to."""
        # A turn with something to write skips the read, unless the last turn skipped it too. A
        # readable socket causes another turn.
        early = (self.out and self._has_read) or monotonic() < self.coalescer.next_read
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
        now, stream = monotonic(), self._stream
        if period := self.login.heartbeat:
            # RabbitMQ goes on sending heartbeats while an alarm stops it from reading, so only
            # silence counts. Time in which this process did not read is no silence.
            if self._last_read - self._last_received > 2 * period:
                raise silent(self.login.label, 2 * period)
            if now - self._last_sent >= period / 2:
                self._last_sent = now
                if not (stream.unwritten or self.out):
                    self.out.append(_frames.HEARTBEAT)
                    self._write()
            beat = min(self._last_sent + period / 2, self._last_received + 2 * period)
            due = beat if due is None else min(due, beat)
        if delayed := now < (next_read := self.coalescer.next_read):
            due = next_read if due is None else min(due, next_read)
        timeout = 0 if stream.unread else None if due is None else max(due - now, 0)
        return Wait(timeout, not delayed, bool(stream.unwritten or self.out))

    def run_until(self, done: Callable[[], object], deadline: float) -> bool:
        """Block, and go on exchanging, until `done` or the deadline. Returns whether it is done."""
        self.exchange()
        while not done():
            if monotonic() >= deadline:
                return False
            self._stream.block(self.wait(deadline))
            self.exchange()
        return True

    def wait_for(self, reply: Callable[[], object]) -> None:
        """Do `run_until` for an admin operation. Raises `Outage` after `REPLY_TIMEOUT`."""
        if not self.run_until(reply, monotonic() + REPLY_TIMEOUT):
            raise unanswered(self.login.label)

    def close_gracefully(self, deadline: float) -> None:
        """Write what is queued, close the channels, and then close the connection."""
        # Closing the connection would cut off what its channels have yet to work through.
        for channel in self.channels.values():
            channel.listener = Listener()
            channel.close()
        self.run_until(lambda: not self.channels, deadline)
        self.out.append(_frames.frame(METHOD, 0, _frames.CLOSE_CONNECTION.method))
        self.run_until(lambda: self._close_confirmed, deadline)

    def close(self) -> None:
        """Release the socket and the buffers now: channels and their users refer to each other."""
        self._stream.close()
        self.out.clear()
        self.channels.clear()
        self._partial = b""

    def _release(self, channel: AmqpChannel) -> None:
        del self.channels[channel.number]
        if channel.number <= self.reserved:
            self._spare.append(channel.number)
        else:
            (self._last_resort if channel.closed_by_broker else self._freed).append(channel.number)

    def _write(self) -> None:
        if self.out or self._stream.unwritten:
            self._last_sent = monotonic()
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
        self._last_read = monotonic()
        try:
            fresh = self._stream.read()
        except OSError as error:
            raise lost(self.login.label, error) from None
        if fresh:
            self._last_received = self._last_read
            data = self._partial + fresh
            try:
                at = self._split(data)
                self._partial, self._skip = data[at:], max(at - len(data), 0)
            except Malformed as error:
                raise Outage(f"{self.login.label} broke the protocol: {error}.") from None
            finally:
                touched, self._touched = self._touched, {}
                for channel in touched:
                    channel.listener.flush()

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
            raise ConnectionClosed(self.login.label, CloseReason.of(method))
        if code == _frames.CONNECTION_CLOSE_OK:
            self._close_confirmed = True
        elif code == _frames.BLOCKED:
            why = _frames.short_strings(method, 4, 1)[0].decode(errors="replace")
            self._set_blocked(f"Publishing is blocked by an alarm on the broker: {why}.")
        elif code == _frames.UNBLOCKED:
            self._set_blocked(None)

"""One AMQP channel: pipelined calls, the assembly of contents, and closing from either side."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from eventbus.transports._amqp_limits import LARGEST_BODY, Malformed
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import BODY, HEADER, METHOD, AmqpCall, CloseReason

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from eventbus.transports._stream import Chunk

_WITH_CONTENT = (_frames.DELIVER, _frames.RETURN, _frames.GET_OK)
_NOTICES = (_frames.ACK, _frames.NACK, _frames.CANCEL)
_CONFIRM_SIZE = 13


class Listener:
    """Whoever uses a channel. All of these run on the connection's thread."""

    def on_bulk(self, data: bytes, at: int) -> int:
        """Take whole frames from a method frame at `at`, if that is quicker. Returns their end."""
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        """A delivery, a return, or what a get gave."""

    def on_notice(self, method: bytes) -> None:
        """An ack, a nack, or the cancelling of a consumer."""

    def on_lull(self) -> None:
        """Pass on what has been gathered: the read is used up, or something else comes next."""

    def on_closed(self, fault: CloseReason | None) -> None:
        """The channel is gone, and its number is free. No fault answers `AmqpChannel.close`."""


class _CallBatch(NamedTuple):
    size: int
    replies: list[bytes]
    done: Callable[[list[bytes]], None] | None


class AmqpChannel:
    """Opens as it is made. RabbitMQ lets calls follow without waiting for that."""

    def __init__(
        self,
        number: int,
        out: deque[Chunk],
        listener: Listener,
        release: Callable[[AmqpChannel], None],
    ) -> None:
        self.number = number
        self.listener = listener
        self.closing = False
        self._out = out
        self._release = release
        self._batches: deque[_CallBatch] = deque()
        self._method = b""
        self._properties: bytes | None = None
        self._pieces: list[bytes] = []
        self._missing = 0
        self.call([_frames.OPEN])

    def call(
        self, calls: Sequence[AmqpCall], done: Callable[[list[bytes]], None] | None = None
    ) -> list[bytes]:
        """Send at least one call. Returns the list that fills with their replies.

        Replies are counted and not matched, since RabbitMQ lets some overtake a consume-ok.
        """
        self._out.append(b"".join([_frames.frame(METHOD, self.number, c.method) for c in calls]))
        self._batches.append(_CallBatch(sum(not call.silent for call in calls), [], done))
        return self._batches[-1].replies

    def close(self) -> None:
        """From now on the listener hears nothing but `on_closed`."""
        if not self.closing:
            self.closing = True
            self._out.append(_frames.frame(METHOD, self.number, _frames.CLOSE.method))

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
            self.listener.on_lull()  # It may write, which after the close-ok would be an error.
            self._out.append(_frames.frame(METHOD, self.number, _frames.CHANNEL_CLOSE_OK))
            if not self.closing:  # If two closes have crossed, ours is still answered.
                self._end(CloseReason.of(method))
        elif code == _frames.CHANNEL_CLOSE_OK:
            self.listener.on_lull()
            self._end(None)
        elif self.closing:
            return
        elif code in _NOTICES:
            if code != _frames.CANCEL and len(method) != _CONFIRM_SIZE:
                raise Malformed("a confirm has the wrong size")
            self.listener.on_notice(method)
        else:
            self._on_reply(method)

    def _on_reply(self, method: bytes) -> None:
        if self._batches:
            size, replies, done = self._batches[0]
            replies.append(method)
            if len(replies) == size:
                self._batches.popleft()
                if done:
                    self.listener.on_lull()
                    done(replies)

    def _end(self, fault: CloseReason | None) -> None:
        self.closing = True
        self._batches.clear()
        self._release(self)
        self.listener.on_closed(fault)

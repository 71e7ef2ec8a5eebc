"""What a parent and its child say to each other, over socket pairs that nobody else holds.

One pair carries the calls. The other carries the child's requests, which any of its threads may
make at any time.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import select
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from eventbus._handling._invoker import describe

if TYPE_CHECKING:
    from actors.messages import Decided
    from actors.values import Failure, Message, Target

CHILD_MAIN = "__mp_main__"
"""What the parent's script is called in a child, as it is under `multiprocessing`."""


class Setup(NamedTuple):
    """The first message to a child, which answers with None or a `Thrown`."""

    argv: list[str]
    files: dict[str, tuple[str, str | None]]
    """The file and package of modules that an import may not find."""
    callables: bytes
    """The handler and its middleware. Unpickling them runs the application's imports."""
    batch: bool


class CallRequest(NamedTuple):
    """The child answers with an empty frame at once, and later with a `Done` or a `Thrown`."""

    events: list[tuple[str, Any, Message, bool, bool, int]]
    """Topic, data, message, redelivered, retained and serial."""
    carrier: dict[str, str]


class Done(NamedTuple):
    """A call has returned."""

    value: object
    pending_publishes: tuple[int, ...]
    """The numbers of the `PublishRequest` requests that must be safe before the ack."""


class Thrown(NamedTuple):
    """An exception as text, since many cannot be pickled."""

    lineage: tuple[tuple[str, str], ...]
    """The module and name of its class, then of each base."""
    text: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Thrown:
        """What there is to tell about an exception."""
        text = describe(error).partition(": ")[2]
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(tuple(map(_named, type(error).__mro__)), text, trace)

    def is_a(self, kinds: type | tuple[type, ...]) -> bool:
        """`isinstance`, by name."""
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        return any(_named(kind) in self.lineage for kind in kinds)


class BusName(NamedTuple):
    """How a parent can tell which of its buses a child has a copy of."""

    variables: tuple[tuple[str, str], ...]
    """The modules and global names that hold it."""
    brokers: tuple[str, ...]


class PublishRequest(NamedTuple):
    """A request. A `Resolved` follows the answer."""

    bus: BusName
    brokers: tuple[str, ...] | None
    """None for the bus's own brokers."""
    target: Target
    message: Message
    mandatory: bool
    timeout: float | None


class Settle(NamedTuple):
    """A request."""

    decision: Decided
    pending_publishes: tuple[int, ...]


class Answer(NamedTuple):
    """To the request that came with this number."""

    number: int
    error: Exception | None


class Resolved(NamedTuple):
    """What became of a `PublishRequest`."""

    number: int
    outcome: Failure | Literal[True]


class Pipe:
    """Frames on a blocking socket, for one reader and one writer at a time."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._socket = end

    def send(self, frame: bytes) -> None:
        """Raises `EOFError` if the other side has gone."""
        try:
            self._socket.sendall(len(frame).to_bytes(8) + frame, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            raise EOFError from None

    def receive(self) -> bytes:
        """Raises `EOFError` if the other side has gone."""
        return self._read(int.from_bytes(self._read(8)))

    def wait(self, timeout: float) -> bool:
        """Whether `receive` has something to do."""
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLIN)
        except ValueError:
            return True
        return bool(poll.poll(timeout * 1000))

    def shut(self) -> None:
        """Wake both sides, from any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Give up the descriptor."""
        self._socket.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                part = self._socket.recv(size, socket.MSG_WAITALL)
            except OSError:
                raise EOFError from None
            if not part:
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


class _FromChild(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(parents_name(module), name)


def pack(message: object) -> bytes:
    """A frame."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def unpack(frame: bytes) -> Any:
    """What one of our own children has packed. Nothing from a broker is ever unpickled."""
    return _FromChild(io.BytesIO(frame)).load()


def parents_name(module: str) -> str:
    """What the parent calls a module."""
    return "__main__" if module == CHILD_MAIN else module


def flush_output() -> None:
    """What a handler has printed must not be lost if its process is killed later."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _named(kind: type) -> tuple[str, str]:
    return parents_name(kind.__module__), kind.__qualname__

"""What a parent and its worker process say to each other, and how they name code and buses.

They talk over two socket pairs that nobody else holds. One carries the calls. The other carries
the worker's requests, which any of its threads may make at any time. A handler travels by name, so
the worker imports its module anew, and so makes its own copy of each bus there.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import select
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from actors.messages import Decided
from actors.model import Message
from actors.promise import Failure
from eventbus._context import BusBase, RelayedEvent, RelayingBus
from eventbus._errors import Closed
from eventbus._event import Event
from eventbus._executors.invoke import text_of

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
    """Asks for a call. The child answers with an empty frame at once, then `Done` or `Thrown`."""

    events: list[tuple[str, Any, Message, bool, bool, int]]
    """Topic, data, message, redelivered, retained and serial."""
    carrier: dict[str, str]

    @classmethod
    def of(cls, events: Sequence[Event[Any]], carrier: dict[str, str]) -> CallRequest:
        """The request to handle these events, in the trace context of `carrier`."""
        fields = [
            (e.topic, e.data, e._delivery.message, e.redelivered, e.retained, e._serial)
            for e in events
        ]
        return cls(fields, carrier)


class Done(NamedTuple):
    """A call has returned."""

    value: object
    publishes: tuple[int, ...]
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
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(tuple(map(_named, type(error).__mro__)), text_of(error), trace)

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
    """Asks the parent to publish. A `Resolved` follows the answer."""

    bus: BusName
    event: RelayedEvent


class SettleRequest(NamedTuple):
    """Asks the parent to settle an event, once these of its `PublishRequest`s are safe."""

    decision: Decided
    publishes: tuple[int, ...]


class Answer(NamedTuple):
    """The answer to the request that came with this number."""

    number: int
    error: Exception | None


class Resolved(NamedTuple):
    """What became of a `PublishRequest`."""

    number: int
    failure: Failure | None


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


def _named(kind: type) -> tuple[str, str]:
    return parents_name(kind.__module__), kind.__qualname__


FIX = "Define it at the top level of a module or a script, outside `if __name__ == '__main__':`."


def import_problems(role: str, function: Callable[..., Any]) -> list[str]:
    """Why a child could not get this, as far as the parent can tell."""
    module = getattr(function, "__module__", None)
    why = None
    if module == "__main__" and file_of("__main__") is None:
        why = "it is not in a file"
    elif isinstance(function, FunctionType):
        # Under `@bus.on` its name is not bound yet, so it cannot be pickled yet.
        if "<" in function.__qualname__:
            why = "it is a lambda, or is defined inside a function"
    else:
        try:
            pack(function)
        except Exception as error:
            why = f"it cannot be pickled ({error})"
    if why is None:
        return []
    name = getattr(function, "__qualname__", type(function).__name__)
    return [f"With processes=True the {role} {name!r} must be importable, but {why}. {FIX}"]


def setup_for(callables: Sequence[Callable[..., Any]], *, batch: bool) -> Setup:
    """What a child needs to load a handler and its middleware."""
    names = {"__main__", *(getattr(one, "__module__", "") for one in callables)}
    files = {name: file for name in names if (file := file_of(name))}
    return Setup(sys.argv, files, pack(callables), batch)


def file_of(name: str) -> tuple[str, str | None] | None:
    module = sys.modules.get(name)
    # A script loses its __file__ after its last line, and a worker may start later than that.
    loader = getattr(module, "__loader__", None)
    path = getattr(module, "__file__", None) or getattr(loader, "path", None)
    if module is None or path is None or not os.path.isfile(path):
        return None
    return os.path.abspath(path), module.__package__


def name_of(bus: RelayingBus) -> BusName:
    """In the child: the global variables that hold a bus.

    They are looked for in the modules that made it, and in those that these import by name.
    """
    made = [sys.modules[name] for name in bus.modules if name in sys.modules]
    imported = [v for module in made for v in [*vars(module).values()] if type(v) is ModuleType]
    variables = [
        (parents_name(module.__name__), name)
        for module in dict.fromkeys(made + imported)
        for name, value in vars(module).copy().items()
        if _bus_in(value) is bus
    ]
    return BusName(tuple(variables), bus.broker_labels())


def find_bus(name: BusName, own: RelayingBus) -> RelayingBus:
    """In the parent: the started bus in the same global variable, or else the handler's `own`."""
    for module, variable in name.variables:
        bus = _bus_in(getattr(sys.modules.get(module), variable, None))
        if bus is not None and bus.was_started:
            return bus
    if name.brokers not in ((), own.broker_labels()):
        raise Closed(
            "The handler published on a bus that runs neither in its worker process nor in the "
            "parent. Keep that bus in a global variable, and start it in the parent."
        )
    return own


def _bus_in(value: Any) -> RelayingBus | None:
    # Not `isinstance`, which would wake a lazy proxy such as Flask's or Django's.
    return value._publisher if issubclass(type(value), BusBase) else None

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

from msgspec.structs import astuple

from actors.messages import Decided
from actors.model import NOWHERE, Delivery, Message
from actors.promise import Failure
from eventbus._context import BusBase, RelayedEvent, RelayingBus
from eventbus._errors import Closed, Full, Reject
from eventbus._event import Defer, Event, Settler
from eventbus._executors.handlers import functions_of
from eventbus._executors.invoke import Invoker, describe, text_of

CHILD_MAIN = "__mp_main__"
"""What the parent's script is called in a child, as it is under `multiprocessing`."""
_USUAL = astuple(Message("", b""))[5:]
"""The default values of the `Message` fields that follow `time`. They need not be sent."""


class LogSettings(NamedTuple):
    """What a child must know of its parent's logging."""

    levels: dict[str, int]
    """The level of each logger that has one. The root's name is empty."""
    handlers: frozenset[tuple[str, str, str]]
    """The logger, class and destination of each handler."""


class Setup(NamedTuple):
    """The first message to a child, which answers with None, a `Thrown` or a `NoRoom`."""

    argv: list[str]
    files: dict[str, tuple[str, str | None]]
    """The file and package of modules that an import may not find."""
    callables: bytes
    """The handler and its middleware. Unpickling them runs the application's imports."""
    initializer: bytes
    batch: bool
    logging: LogSettings
    subscription: str
    bus: bytes | str
    """A function that makes a copy of the bus, for `current_bus`; or why there is none."""


class CallRequest(NamedTuple):
    """Asks for a call. The child answers with an empty frame at once.

    Then comes `Done` or `Thrown`, or another empty frame if it has returned with nothing to tell.
    """

    events: list[bytes]
    """The call's events, each packed by `pack_event`."""
    carrier: dict[str, str]
    logging: LogSettings | None
    """The parent's logging settings, if they have changed."""
    following: list[bytes]
    """The events of further calls, as `slices` describes. The answer is about the last call."""
    until: float | None
    """The monotonic time from which none of the `following` calls may start."""
    timed: bool
    """Whether the child must send the start times of the `following` calls before its answer."""


class Done(NamedTuple):
    """The child's answer for a call that has returned."""

    value: object
    publishes: tuple[int, ...]
    """The number of each `PublishRequest` that must be safe before the ack."""


class Thrown(NamedTuple):
    """An exception as text, since many cannot be pickled."""

    mro: tuple[tuple[str, str], ...]
    """The module and name of the exception's class, then of each base."""
    text: str
    trace: str
    defers: float | None = None
    """The seconds of a `Defer`."""

    @classmethod
    def of(cls, error: BaseException) -> Thrown:
        """Describe an exception, in a form that can be sent to the parent."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        defers = error.seconds if isinstance(error, Defer) else None
        return cls(tuple(map(_named, type(error).__mro__)), text_of(error), trace, defers)

    def is_a(self, kinds: type | tuple[type, ...]) -> bool:
        """Whether the exception is an instance of one of these classes, judged by their names."""
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        return any(_named(kind) in self.mro for kind in kinds)

    def as_exception(self) -> BaseException:
        """An exception with the name, the text and the traceback of the child's."""
        if self.defers is not None:
            return Defer(self.defers)
        base = next((kind for kind in (Reject, Full, Closed) if self.is_a(kind)), Exception)
        module, name = self.mro[0]
        kind = type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})
        error: BaseException = kind(self.text)
        error.add_note(f"In the worker process:\n{self.trace}")
        return error


class BusName(NamedTuple):
    """Identifies a child's copy of a bus, so that the parent can find its own."""

    variables: tuple[tuple[str, str], ...]
    """The module and name of each global variable that holds the bus."""
    brokers: tuple[str, ...]


class PublishRequest(NamedTuple):
    """Asks the parent to publish. A `Resolved` follows the answer."""

    bus: BusName
    event: RelayedEvent


class CancelRequest(NamedTuple):
    """Asks the parent to cancel delayed events."""

    bus: BusName
    id: str


class SettleRequest(NamedTuple):
    """Asks the parent to settle an event, once these of its `PublishRequest`s are safe."""

    decision: Decided
    publishes: tuple[int, ...]


class LogRequest(NamedTuple):
    """Asks the parent to handle a log record."""

    attributes: dict[str, object]
    """The record's attributes. One that is not a simple value is given as its `repr`."""
    pickled: dict[str, bytes]
    """The real values of the attributes given as a `repr`, where they can be pickled."""
    thrown: Thrown | None
    handled: bool
    """Whether a handler that only the child has took the record too."""


class Answer(NamedTuple):
    """The answer to the request that came with this number."""

    number: int
    error: Exception | None
    cancelled: bool = False
    """What a `CancelRequest` has returned."""


class Resolved(NamedTuple):
    """Tells the child the outcome of a `PublishRequest`."""

    number: int
    failure: Failure | None


class Pipe:
    """Frames on a blocking socket, for one reader and one writer at a time."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._socket = end

    def send(self, frame: bytes) -> None:
        """Write one frame, after its length. Raises `EOFError` if the other side has gone."""
        try:
            self._socket.sendall(len(frame).to_bytes(8) + frame, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            raise EOFError from None

    def receive(self) -> bytes:
        """Wait for the next frame, and return it. Raises `EOFError` if the other side has gone."""
        return self._read(int.from_bytes(self._read(8)))

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` for data or the end of the stream. Returns whether either came."""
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
        """Close the socket."""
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
    """Pickle a message as one frame."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def unpack(frame: bytes) -> Any:
    """Unpickle a frame from our own parent or child. Nothing from a broker is ever unpickled."""
    return _FromChild(io.BytesIO(frame)).load()


def parents_name(module: str) -> str:
    """A module's name in the parent, where the child's `__mp_main__` is `__main__`."""
    return "__main__" if module == CHILD_MAIN else module


def pack_event(event: Event[Any]) -> bytes:
    """Pickle what a child needs of an event, mostly as built-in types, which are quickest."""
    delivery = event._delivery
    fields = astuple(message := delivery.message)
    usual = type(message) is Message and fields[5:] == _USUAL
    shown = delivery.redelivered, delivery.retained, delivery.envelope, delivery.fence
    own = event.topic, event.data, event._serial, event._readings
    return pack((*own, fields[:5] if usual else message, *shown))


def event_of(fields: tuple[Any, ...], settler: Settler, subscription: str) -> Event[Any]:
    """In the child: the event, from what `pack_event` has packed."""
    topic, data, serial, readings, message, redelivered, retained, envelope, fence = fields
    if type(message) is tuple:
        message = Message(*message)
    delivery = Delivery(
        NOWHERE, 0, message, redelivered, retained=retained, envelope=envelope, fence=fence
    )
    return Event(topic, data, delivery, serial, settler, subscription, readings)


def _named(kind: type) -> tuple[str, str]:
    return parents_name(kind.__module__), kind.__qualname__


FIX = "Define it at the top level of a module or a script, outside `if __name__ == '__main__':`."


def import_problems(role: str, function: Callable[..., Any], fix: str = FIX) -> list[str]:
    """The problems that would keep a child from importing a function, as far as can be told."""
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
    return [f"With processes=True the {role} {name!r} must be importable, but {why}. {fix}"]


def setup_for(
    callables: Sequence[Callable[..., Any]],
    invoker: Invoker,
    bus: RelayingBus,
    logging: LogSettings,
) -> Setup:
    """Build the `Setup` that a child needs to load a handler and its middleware."""
    initializer, functions = invoker.options.initializer, functions_of(callables[0], callables[1:])
    names = {"__main__", *(getattr(one, "__module__", "") for one in (*functions, initializer))}
    files = {name: file for name in names if (file := file_of(name))}
    try:
        copier: bytes | str = pack(bus.copier())
    except Exception as error:
        copier = describe(error)
    layers = pack(callables), pack(initializer)
    return Setup(sys.argv, files, *layers, invoker.batch, logging, invoker.name, copier)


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

"""What a parent and its child say to each other, over socket pairs that nobody else holds.

One pair carries the calls. The other carries the child's requests, which any of its threads may
make at any time.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import select
import socket
import sys
import traceback
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from eventbus._core import Core
from eventbus._errors import Closed, ConfigError
from eventbus._executors.invoke import describe
from eventbus._requests import Answerer
from eventbus._runtime.lifecycle import Engine

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.messages import Decided
    from actors.model import Failure, Message, Target
    from eventbus._executors.invoke import Invoker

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


FIX = "Define it at the top level of a module or a script, outside `if __name__ == '__main__':`."
_UNGUARDED = (
    "A worker process imports the handler's module, and that starts a bus. "
    "Put the code that starts it under `if __name__ == '__main__':`."
)


def import_problems(role: str, function: Callable[..., Any]) -> list[str]:
    """Why a child could not get this, as far as the parent can tell."""
    module = getattr(function, "__module__", None)
    why = None
    if module == "__main__" and _file_of("__main__") is None:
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
    files = {name: file for name in names if (file := _file_of(name))}
    return Setup(sys.argv, files, pack(callables), batch)


class Loader:
    """Unpickles in a child. The parent's script runs only if something refers to it."""

    def __init__(self, setup: Setup) -> None:
        self._files = dict(setup.files)

    def load(self, frame: bytes) -> Any:
        """What the parent has packed."""
        return _FromParent(frame, self._import).load()

    def _import(self, name: str) -> None:
        if name in sys.modules and name not in self._files:
            return
        file = self._files.pop(name, None)
        with _no_bus_starts():
            if name == "__main__" and file is not None:
                _execute((CHILD_MAIN, name), *file)
                return
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if file is None or not f"{name}.".startswith(f"{error.name}."):
                    raise
                _execute((name,), *file)


class _FromParent(pickle.Unpickler):
    def __init__(self, frame: bytes, prepare: Callable[[str], None]) -> None:
        super().__init__(io.BytesIO(frame))
        self._prepare = prepare

    def find_class(self, module: str, name: str) -> Any:
        self._prepare(module)
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part)
        return found


def _file_of(name: str) -> tuple[str, str | None] | None:
    module = sys.modules.get(name)
    # A script loses its __file__ after its last line, and a worker may start later than that.
    loader = getattr(module, "__loader__", None)
    path = getattr(module, "__file__", None) or getattr(loader, "path", None)
    if module is None or path is None or not os.path.isfile(path):
        return None
    return os.path.abspath(path), module.__package__


def _execute(names: Sequence[str], path: str, package: str | None) -> None:
    module = ModuleType(names[0])
    module.__file__, module.__package__ = path, package
    sys.modules.update(dict.fromkeys(names, module))
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


@contextlib.contextmanager
def _no_bus_starts() -> Iterator[None]:
    """A bus that started here would take events, and start children of its own without end."""

    def refuse(_: Engine) -> NoReturn:
        raise ConfigError(_UNGUARDED)

    start = Engine.start
    Engine.start = refuse  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Engine.start = start  # type: ignore[method-assign]


def name_of(engine: Engine) -> BusName:
    """In the child."""
    variables = [
        (parents_name(module_name), name)
        for module_name, module in sys.modules.copy().items()
        for name, value in dict(getattr(module, "__dict__", {})).items()
        if (core := _core_of(value)) is not None and core.engine is engine
    ]
    return BusName(tuple(dict.fromkeys(variables)), _brokers_of(engine))


def named(bus: BusName, invoker: Invoker) -> Core:
    """In the parent: the started bus in the same global variable, or else the handler's own."""
    for module, name in bus.variables:
        core = _core_of(getattr(sys.modules.get(module), name, None))
        if core is not None and core.engine.state != "new":
            return core
    own = invoker.answers.core if isinstance(invoker.answers, Answerer) else None
    if own is None or bus.brokers not in ((), _brokers_of(own.engine)):
        raise Closed(
            "The handler published on a bus that runs neither in its worker process nor in the "
            "parent. Keep that bus in a global variable, and start it in the parent."
        )
    return own


def _core_of(value: Any) -> Core | None:
    """The parts of a bus, or of a front on one. None for any other value, which is not touched."""
    if not any(str(kind.__module__).startswith("eventbus.") for kind in type(value).__mro__):
        return None
    core = getattr(getattr(value, "_bus", value), "_core", None)
    return core if isinstance(core, Core) else None


def _brokers_of(engine: Engine) -> tuple[str, ...]:
    """Where a bus publishes, without secrets."""
    return tuple(
        engine.brokers.settings[one.name]._label for one in engine.brokers.main if one.buffer
    )

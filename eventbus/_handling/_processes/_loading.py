"""How a handler gets into a child: by name, so the child imports its module anew."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from eventbus._errors import ConfigError
from eventbus._handling._processes._pipe import CHILD_MAIN, Setup, pack
from eventbus._life._engine import Engine

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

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

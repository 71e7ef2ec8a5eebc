"""Reads from a handler's annotation what type its events' data should have."""

from __future__ import annotations

import builtins
import functools
import inspect
import re
import sys
import types
import typing
from collections import ChainMap, abc
from typing import Annotated, Any, TypeVar, get_args, get_origin

from eventbus._errors import ConfigError
from eventbus._event import Event

_UNIONS = (typing.Union, types.UnionType)
_TYPED_EVENT = re.compile(r"\bEvent\s*\[")


def data_type(handler: abc.Callable[..., object], *, batch: bool) -> object | None:
    """The `T` of `Event[T]`, or of `list[Event[T]]` for a batch. None means plain data."""
    annotation = _annotation(handler)
    if annotation is None:
        return None
    function = _function(handler)
    name = getattr(function, "__qualname__", type(handler).__name__)
    try:
        hint = _bare(_resolved(annotation, function))
    except Exception as error:
        if not _TYPED_EVENT.search(str(annotation)):
            return None
        raise ConfigError(
            f"The handler {name} takes {annotation}, which cannot be resolved: {error}. Events "
            "are decoded to that type, so define it at module level before subscribing, and "
            "import it outside `if TYPE_CHECKING:`."
        ) from None
    origin, members = get_origin(hint), get_args(hint)
    several = isinstance(origin, type) and issubclass(list, origin) and bool(members)
    event = _bare(members[0]) if several else hint
    if get_origin(event) is not Event:
        return None
    if several != batch:
        fix = "Annotate it as list[Event[...]]" if batch else "Give batch=Batch(...)"
        given = "a list of events" if batch else "one event"
        raise ConfigError(f"The handler {name} takes {annotation}, but is given {given}. {fix}.")
    (wanted,) = get_args(event)
    return None if wanted is Any or isinstance(wanted, TypeVar) else wanted


def _annotation(handler: abc.Callable[..., object]) -> object | None:
    try:
        first = next(iter(inspect.signature(handler).parameters.values()), None)
    except (TypeError, ValueError):  # Many built-ins have no signature.
        return None
    return None if first is None or first.annotation is first.empty else first.annotation


def _function(handler: Any) -> Any:
    """The function in whose source the annotation stands."""
    handler = inspect.unwrap(handler)
    if isinstance(handler, functools.partial):
        return _function(handler.func)
    if isinstance(handler, types.MethodType):
        return _function(handler.__func__)
    if isinstance(handler, types.FunctionType):
        return handler
    call = inspect.getattr_static(
        *((handler, "__init__") if isinstance(handler, type) else (type(handler), "__call__"))
    )
    return _function(call) if isinstance(call, types.FunctionType) else handler


def _resolved(annotation: object, function: Any) -> object:
    module = getattr(function, "__globals__", {})
    names = ChainMap(*_enclosing(function, module), module, vars(builtins), _usual_names())
    holder = types.SimpleNamespace(__annotations__={"event": annotation})
    return typing.get_type_hints(holder, {}, names, include_extras=True)["event"]


def _enclosing(function: Any, module: dict[str, Any]) -> list[dict[str, Any]]:
    """The scopes around a function, as far as they still exist."""
    if not isinstance(function, types.FunctionType):
        return []
    scopes = [{kind.__name__: kind for kind in getattr(function, "__type_params__", ())}]
    path = function.__code__.co_qualname
    owner = module.get(path.partition(".")[0])
    if isinstance(owner, type):
        scopes.append({k: v for k, v in vars(owner).items() if isinstance(v, type)})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scopes[0][name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            pass
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is module and path.startswith(f"{frame.f_code.co_qualname}."):
            scopes.append(dict(frame.f_locals))
        frame = frame.f_back
    return scopes


@functools.cache
def _usual_names() -> dict[str, Any]:
    """What programs import under TYPE_CHECKING, and can mean only one thing."""
    collections = (abc.Sequence, abc.Iterable, abc.Collection, abc.Mapping)
    names: dict[str, Any] = {kind.__name__: kind for kind in collections}
    return names | {"Event": Event, "Any": Any, "eventbus": sys.modules["eventbus"]}


def _bare(hint: Any) -> Any:
    """Without what does not change the meaning: an alias, `Annotated`, `| None`."""
    if type(hint).__name__ == "TypeAliasType":
        return _bare(hint.__value__)
    members = [member for member in get_args(hint) if member is not types.NoneType]
    if get_origin(hint) is Annotated or (get_origin(hint) in _UNIONS and len(members) == 1):
        return _bare(members[0])
    return hint

"""Reads from a handler's annotation what it wants to be given, and of which type."""

import builtins
import contextlib
import dataclasses
import functools
import inspect
import logging
import re
import sys
import types
import typing
from collections import ChainMap, abc
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from eventbus._codecs import is_model
from eventbus._errors import ConfigError
from eventbus._event import Event
from eventbus._executors.middleware import signature_of

log = logging.getLogger("eventbus")

_UNIONS = (typing.Union, types.UnionType)
_TYPED_EVENT = re.compile(r"\bEvent\s*\[")
_DEFINE = "define it at module level before subscribing, and import it outside `if TYPE_CHECKING:`."


class Parameter(NamedTuple):
    """What a handler's annotation says of its parameter."""

    data_type: object | None = None
    """The type to decode the data to; None for plain data."""
    takes_data: bool = False
    """Whether the handler takes the data in place of the event."""


def parameter_of(
    handler: abc.Callable[..., object], *, batch: bool, classes: abc.Collection[type] = ()
) -> Parameter:
    """Read a handler's annotation: `Event[T]` or a record class `T`, or a list of either.

    A list is for a batch. `classes` are the classes in the handler's address. Raises `ConfigError`.
    """
    annotation = _annotation(handler)
    if annotation is None:
        return Parameter()
    function = function_of(handler)
    name = getattr(function, "__qualname__", type(handler).__name__)
    try:
        hint = _bare(_resolved(annotation, function, classes))
    except Exception as error:
        text = f"The handler {name} takes {annotation}, which cannot be resolved: {error}."
        if _TYPED_EVENT.search(str(annotation)):
            raise ConfigError(f"{text} Events are decoded to that type, so {_DEFINE}") from None
        log.warning("%s It is given the Event. If that is its data's class, %s", text, _DEFINE)
        return Parameter()
    origin, members = get_origin(hint), get_args(hint)
    several = isinstance(origin, type) and issubclass(list, origin) and bool(members)
    one = _bare(members[0]) if several else hint
    if get_origin(one) is Event:
        (wanted,) = get_args(one)
        found = Parameter(None if wanted is Any or isinstance(wanted, TypeVar) else wanted)
    elif (kinds := _choices(one)) and all(_is_record(kind) or kind in classes for kind in kinds):
        if not classes and _is_given_by_decorator(handler):
            return Parameter()
        found = Parameter(one, takes_data=True)
    else:
        return Parameter()
    if several != batch:
        listed = "list[...]" if found.takes_data else "list[Event[...]]"
        fix = f"Annotate it as {listed}" if batch else "Give batch=Batch(...)"
        given = "a list of events" if batch else "one event"
        raise ConfigError(f"The handler {name} takes {annotation}, but is given {given}. {fix}.")
    for kind in classes:
        if found.data_type is not None and not _may_be(kind, found.data_type):
            raise ConfigError(
                f"The handler {name} takes {annotation}, but its data is decoded to "
                f"{kind.__name__}. Change the annotation, or subscribe to the topic by its name."
            )
    return found


def _is_given_by_decorator(handler: abc.Callable[..., object]) -> bool:
    """Whether a decorator seems to take the event, and to give its function something else.

    It does if that function needs more arguments, or if it has another name for the first.
    """
    outer, inner = (
        [*signature_of(handler, follow_wrapped=follow).parameters.values()]
        for follow in (False, True)
    )
    needed = [one for one in inner if one.default is one.empty and one.kind < one.VAR_POSITIONAL]
    renamed = (
        bool(outer) and outer[0].kind < outer[0].VAR_POSITIONAL and outer[0].name != inner[0].name
    )
    return len(needed) > 1 or renamed


def _choices(hint: Any) -> list[Any]:
    """The classes of a union, or else the one class, without their type arguments."""
    members = get_args(hint) if get_origin(hint) in _UNIONS else (hint,)
    return [get_origin(bare) or bare for one in members if (bare := _bare(one)) is not type(None)]


def _is_record(kind: Any) -> bool:
    """Whether a class is a dataclass, struct, `TypedDict` or pydantic model, other than `Event`."""
    if not isinstance(kind, type) or issubclass(kind, Event):
        return False
    typed_dict = issubclass(kind, dict) and hasattr(kind, "__required_keys__")
    struct = issubclass(kind, msgspec.Struct)
    return typed_dict or struct or dataclasses.is_dataclass(kind) or is_model(kind)


def _may_be(kind: type, hint: object) -> bool:
    """Whether an instance of a class may fit an annotation. False only if it surely does not."""
    with contextlib.suppress(TypeError):  # Such as for a protocol.
        return any(one is kind or issubclass(kind, one) for one in _choices(hint))
    return True


def _annotation(handler: abc.Callable[..., object]) -> object | None:
    try:
        first = next(iter(signature_of(handler, follow_wrapped=True).parameters.values()), None)
    except (TypeError, ValueError):  # Many built-ins have no signature.
        return None
    return None if first is None or first.annotation is first.empty else first.annotation


def function_of(handler: Any) -> Any:
    """Unwrap a handler to the function in whose source its annotation stands."""
    handler = inspect.unwrap(handler)
    if isinstance(handler, functools.partial):
        return function_of(handler.func)
    if isinstance(handler, types.MethodType):
        return function_of(handler.__func__)
    if isinstance(handler, types.FunctionType):
        return handler
    call = inspect.getattr_static(
        *((handler, "__init__") if isinstance(handler, type) else (type(handler), "__call__"))
    )
    return function_of(call) if isinstance(call, types.FunctionType) else handler


def _resolved(annotation: object, function: Any, classes: abc.Collection[type]) -> object:
    module = getattr(function, "__globals__", {})
    subscribed = {kind.__name__: kind for kind in classes}
    scopes = *_enclosing(function, module), module, vars(builtins), _usual_names(), subscribed
    names = ChainMap(*scopes)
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
    """Names that programs often import under TYPE_CHECKING, and that can mean only one thing."""
    collections = (abc.Sequence, abc.Iterable, abc.Collection, abc.Mapping)
    names: dict[str, Any] = {kind.__name__: kind for kind in collections}
    return names | {"Event": Event, "Any": Any, "eventbus": sys.modules["eventbus"]}


def _bare(hint: Any) -> Any:
    """Strip a type hint of what does not change its meaning: an alias, `Annotated`, `| None`."""
    if type(hint).__name__ == "TypeAliasType":
        return _bare(hint.__value__)
    members = [member for member in get_args(hint) if member is not types.NoneType]
    if get_origin(hint) is Annotated or (get_origin(hint) in _UNIONS and len(members) == 1):
        return _bare(members[0])
    return hint

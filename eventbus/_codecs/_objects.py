"""The values that msgspec does not know: pyrsistent's, pydantic's, and other collections."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence, Set
from itertools import islice
from typing import TYPE_CHECKING, Any, get_origin

import msgspec
import pyrsistent

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_DEEPEST_REPORT = 32
_WIDEST_REPORT = 100_000


def is_model(kind: object) -> bool:
    """Whether it is a pydantic model's class, told without importing pydantic."""
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def plain(value: Any) -> object:
    """msgspec's `enc_hook`."""
    if isinstance(value, dict | list | tuple | frozenset):
        # msgspec knows these, and asks about one only where it is a key in JSON.
        raise TypeError("its keys must be strings or numbers")
    if isinstance(value, Mapping):
        return dict(value.items())
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Sequence | Set | deque | pyrsistent.PBag):
        return list(value)
    if isinstance(value, pyrsistent.PClass):
        return value.serialize()
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(
        f"the type {type(value).__name__} is not supported. Use JSON values, dataclasses, "
        "pyrsistent values, or msgspec or pydantic models"
    )


def build(kind: Any, value: Any) -> object:
    """msgspec's `dec_hook`."""
    kind = get_origin(kind) or kind
    if isinstance(value, kind):
        return value
    if is_model(kind):
        return kind.model_validate(value)
    if issubclass(kind, pyrsistent.CheckedType):
        return kind.create(value)
    if kind.__module__.startswith("pyrsistent"):
        frozen = pyrsistent.freeze(value)
        if type(frozen).__name__.endswith(kind.__name__):
            return frozen
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


def build_from_json(kind: Any, value: Any) -> object:
    """As `build`. A strict pydantic model takes dates and the like only from JSON text."""
    if is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(value))
    return build(kind, value)


def build_from_msgpack(kind: Any, value: Any) -> object:
    """As `build`. Models are packed with their dates as text, so strictness cannot apply."""
    return kind.model_validate(value, strict=False) if is_model(kind) else build(kind, value)


def locate(data: object, encode: Callable[[object], bytes]) -> str:
    """The path to the innermost part of `data` that cannot be encoded, such as `data['a'][0]`."""
    path = "data"
    for _ in range(_DEEPEST_REPORT):
        for step, part in islice(_parts(data), _WIDEST_REPORT):
            try:
                encode(part)
            except Exception:
                path, data = path + step, part
                break
        else:
            break
    return path


def _parts(value: Any) -> Iterable[tuple[str, object]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r:.60}]", part) for key, part in value.items())
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ((f"[{index}]", part) for index, part in enumerate(value))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif is_model(type(value)):
        names = list(type(value).model_fields)
    else:
        names = getattr(value, "__struct_fields__", [])
    return ((f".{name}", getattr(value, name, None)) for name in names)

"""Adds to msgspec: more types to encode, paths in errors, looser JSON and a nesting limit."""

import contextlib
import dataclasses
import json
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cache, partial
from itertools import accumulate, islice
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

import msgspec
import pyrsistent

T = TypeVar("T")
_Parser: TypeAlias = Callable[[bytes], T]

_DEEPEST_REPORT = 32
_WIDEST_REPORT = 100_000
_DEEPEST = 1000
_SAFE_RECURSION_LIMIT = 5000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_STRING = re.compile(rb'"[^"]*"?')
_NOT_CONTAINERS = bytes((*range(0x80), *range(0xA0, 0xDC), *range(0xE0, 0x100)))
# For msgpack's tags from 0xC4 to 0xDF: the width of a length field, and further bytes to skip.
_WIDTHS = (1, 2, 4, 1, 2, 4, *[0] * 15, 1, 2, 4, 2, 4, 2, 4)
_EXTRAS = (0, 0, 0, 1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17, *[0] * 7)
_published_models: WeakSet[type] = WeakSet()


def is_model(kind: object) -> bool:
    """Whether `kind` is a pydantic model's class, told without importing pydantic."""
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


@cache
def pydantic_support() -> Any:
    """The module that needs pydantic, which only a program that has such types must import."""
    from eventbus._codecs import _pydantic

    return _pydantic


def plain(value: Any) -> object:
    """Turn a value that msgspec cannot encode into one that it can. This is its `enc_hook`."""
    if type(value) in _published_models:
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, dict | list | tuple | frozenset):
        # msgspec knows these, and asks about one only where it is a key in JSON.
        raise TypeError("its keys must be strings or numbers")
    if isinstance(value, Mapping):
        return dict(value.items())
    if is_model(type(value)):
        dumped = value.model_dump(mode="json", by_alias=True)
        _published_models.add(type(value))
        with contextlib.suppress(Exception):  # A warning must not cost the event.
            pydantic_support().warn_of_losses(value, dumped)
        return dumped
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


def loads(body: bytes) -> Any:
    """Parse JSON as the standard library does, within msgspec's limits on nesting and digits."""
    text = body.decode(json.detect_encoding(body), "surrogatepass")
    parse = partial(json.loads, parse_int=msgspec.json.decode)
    return guarded(parse, deep_json)(text.encode(errors="surrogatepass"))


def guarded(decode: _Parser[T], too_deep: _Parser[bool]) -> _Parser[T]:
    """Keep a deeply nested body from overflowing the C stack in `decode`.

    msgspec counts on the interpreter to stop it. From Python 3.12 that always works; before, it
    does only while the program leaves the recursion limit low.
    """
    if sys.version_info[:2] > (3, 11) or sys.getrecursionlimit() <= _SAFE_RECURSION_LIMIT:
        return decode

    def checked(body: bytes) -> T:
        if len(body) > _DEEPEST and too_deep(body):
            raise RecursionError(f"The body is nested over {_DEEPEST} deep.")
        return decode(body)

    return checked


def deep_json(body: bytes) -> bool:
    """Whether a JSON body is nested too deep to parse."""
    bare = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depths = accumulate(map(_STEPS.__getitem__, _STRING.sub(b"", bare)))
    return any(map(_DEEPEST.__lt__, depths))


def deep_msgpack(body: bytes) -> bool:
    """Whether a MessagePack body is nested too deep to parse."""
    if len(body.translate(None, _NOT_CONTAINERS)) <= _DEEPEST:
        return False
    unread = [1]  # For each open container.
    at = 0
    while unread and at < len(body):
        tag = body[at]
        at += 1
        items = 0
        if 0x80 <= tag < 0xA0:
            items = (tag & 0x0F) * (2 if tag < 0x90 else 1)
        elif 0xA0 <= tag < 0xC0:
            at += tag & 0x1F
        elif 0xC4 <= tag < 0xE0:
            width = _WIDTHS[tag - 0xC4]
            length = int.from_bytes(body[at : at + width])
            at += width + _EXTRAS[tag - 0xC4]
            if tag < 0xDC:
                at += length
            else:
                items = length * (1 if tag < 0xDE else 2)
        unread[-1] -= 1
        unread.append(items)
        if len(unread) > _DEEPEST + 2:
            return True
        while unread and not unread[-1]:
            unread.pop()
    return False

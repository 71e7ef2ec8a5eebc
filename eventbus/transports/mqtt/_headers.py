"""Headers as user properties, which hold nothing but text.

Text goes as it is. Any other value goes as JSON or, if it holds bytes, as MessagePack in base64,
and one more property says which. Brokers store this form, so it never changes.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from pyrsistent import pmap

from eventbus._errors import EncodeError
from eventbus._topics import UNFIT

TYPES = "eventbus-types"
_DEEPEST = 8


def to_pairs(headers: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The user properties for these headers. Raises `EncodeError`."""
    pairs, types = [], {}
    for name, value in headers.items():
        if UNFIT.search(name):
            raise EncodeError(
                f"The header name {name!r} holds a control character, over which MQTT brokers "
                "hang up. Remove it."
            )
        if not isinstance(value, str) or UNFIT.search(value):
            types[name], value = _as_text(name, value)
        pairs.append((name, value))
    if types:
        pairs.append((TYPES, _to_json(types)))
    return pairs


def from_pairs(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """The headers in these user properties. A name that repeats has a tuple of its values."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    types = _from_text("json", values.pop(TYPES)[-1]) if TYPES in values else None
    if not isinstance(types, Mapping):
        types = {}
    return {
        name: tuple(texts) if len(texts) > 1 else _from_text(types.get(name), texts[0])
        for name, texts in values.items()
    }


def _as_text(name: str, value: object) -> tuple[str, str]:
    try:
        return "json", _to_json(value)
    except TypeError:
        pass
    try:
        packed = msgspec.msgpack.encode(value, enc_hook=_thawed)
    except (TypeError, ValueError, OverflowError) as error:
        raise EncodeError(f"The header {name!r} cannot be encoded: {error}.") from None
    return "msgpack", base64.b64encode(packed).decode()


def _from_text(kind: object, text: str) -> Any:
    """The value, or the text itself if it is not what its sender says."""
    try:
        if kind == "json":
            return _frozen(json.loads(text), 0)
        if kind == "msgpack":
            return _frozen(msgspec.msgpack.decode(base64.b64decode(text, validate=True)), 0)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        pass
    return text


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_thawed)


def _thawed(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    raise TypeError(f"{type(value).__name__} has no place in a header")


def _frozen(value: object, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if depth < _DEEPEST:
        if isinstance(value, list):
            return tuple(_frozen(item, depth + 1) for item in value)
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return pmap({key: _frozen(item, depth + 1) for key, item in value.items()})
    raise ValueError("not a header's value")
